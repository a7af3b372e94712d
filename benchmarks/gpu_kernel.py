"""The Triton probe beside a plain copy and torch's reductions: `python -m benchmarks.gpu_kernel`.

Times are from CUDA events. The copy moves each byte twice, so half its time is what one read
takes at the card's measured bandwidth.
"""

import statistics
from collections.abc import Callable, Iterator

import torch

from benchmarks.report import Result, print_table
from tensortap._core.step import ALL_ROWS
from tensortap.tensors.probes.cuda_driver import driver_for
from tensortap.tensors.probes.layout import view_of
from tensortap.tensors.probes.record import WORDS

CALLS, ROUNDS = 10, 7


def microseconds(call: Callable[[], object]) -> float:
    """Replayed from a graph, so that the host's launch cost stays out of it."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    times = []
    for _ in range(ROUNDS):
        start, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / CALLS)
    return statistics.median(times)


def probe_microseconds(tensor: torch.Tensor) -> float:
    driver, view = driver_for("cuda:0"), view_of(tensor)
    table = torch.zeros(WORDS, dtype=torch.int64, device="cuda")
    live_rows = torch.tensor([ALL_ROWS], device="cuda")
    bounds = torch.tensor([-1e18, 1e18], dtype=torch.float64, device="cuda")
    out, live, limits = table.data_ptr(), live_rows.data_ptr(), bounds.data_ptr()
    return microseconds(lambda: driver.probe(view, out, live, limits, 1, driver.stream()))


def noise(megabytes: int, dtype: torch.dtype) -> torch.Tensor:
    rows = megabytes * 2**20 // dtype.itemsize // 4096
    return torch.randn(rows, 4096, device="cuda").to(dtype)


def compare(what: str, tensor: torch.Tensor, read_rate: float, usual: bool) -> Iterator[Result]:
    ours, what = probe_microseconds(tensor), f"GPU probe of {tensor.nbytes >> 20} MB of {what}"
    floor = tensor.nbytes / read_rate
    yield Result(what, "µs", ours, "one read at copy speed", floor, 0.85 if usual else None)
    if tensor.itemsize > 1:
        four = microseconds(lambda: (tensor.min(), tensor.max(), tensor.mean(), tensor.norm()))
        yield Result(what, "µs", ours, "torch min, max, mean, norm", four, 3 if usual else None)


def run() -> Iterator[Result]:
    source = noise(2048, torch.float32)
    target = torch.empty_like(source)
    # An elementwise kernel, because a captured `copy_` becomes a much slower memcpy node.
    rate = 2 * source.nbytes / microseconds(lambda: torch.neg(source, out=target))
    print(f"{torch.cuda.get_device_name()}: a 2 GB copy moves {rate / 1e6:.2f} TB/s")
    usual = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
    for name, dtype in usual.items():
        for megabytes in (256, 2048):
            yield from compare(name, noise(megabytes, dtype), rate, True)
    yield from compare("fp64", noise(256, torch.float64), rate, False)
    yield from compare("fp8 e4m3", noise(256, torch.float8_e4m3fn), rate, False)
    yield from compare("bf16, strided", noise(512, torch.bfloat16)[:, :2048], rate, False)
    yield from compare("bf16, all NaN", noise(256, torch.bfloat16).fill_(torch.nan), rate, False)


if __name__ == "__main__":
    print_table(run())

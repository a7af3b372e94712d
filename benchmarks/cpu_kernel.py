"""`tap.stats` beside torch's reductions, on one core and a tensor far larger than the caches.

python -m benchmarks.cpu_kernel
"""

import statistics
import time
from collections.abc import Callable, Iterator

import torch

import tensortap as tap
from benchmarks.report import Result, print_table

MEGABYTES = 128
ROUNDS = 9


def milliseconds(*calls: Callable[[], object]) -> list[float]:
    """Median CPU time of each. They take turns, so that they share whatever else is running."""
    spent: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + ROUNDS):
        for call, times in zip(calls, spent, strict=True):
            start = time.process_time()
            call()
            times.append((time.process_time() - start) * 1e3)
    return [statistics.median(times[1:]) for times in spent]  # the first round compiles


def compare(what: str, tensor: torch.Tensor, *, targets: bool = False) -> Iterator[Result]:
    ours, four, one = milliseconds(
        lambda: tap.stats(tensor),
        lambda: (tensor.min(), tensor.max(), tensor.mean(), tensor.norm()),
        tensor.sum,
    )
    what = f"tap.stats of {MEGABYTES} MB of {what}"
    yield Result(what, "ms", ours, "torch min, max, mean, norm", four, 2.5 if targets else None)
    yield Result(what, "ms", ours, "torch sum", one, round(1 / 1.8, 3) if targets else None)


def run() -> Iterator[Result]:
    torch.set_num_threads(1)
    torch.manual_seed(0)

    def noise(dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(MEGABYTES * 2**20 // dtype.itemsize).to(dtype)

    yield from compare("fp32", noise(torch.float32), targets=True)
    yield from compare("bf16", noise(torch.bfloat16))
    yield from compare("fp16", noise(torch.float16))
    scores = noise(torch.float32)
    yield from compare("fp32, 99.9% -inf", scores.masked_fill_(scores < 3.1, -torch.inf))


if __name__ == "__main__":
    print_table(run())

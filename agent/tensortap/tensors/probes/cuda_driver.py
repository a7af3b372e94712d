"""Makes every CUDA call of probes and checksums, and turns a tensor's layout into launches."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from tensortap._base.gpus import note_probed
from tensortap.tensors.checksums import gpu as gpu_checksum
from tensortap.tensors.checksums.reference import Region
from tensortap.tensors.probes import gpu
from tensortap.tensors.probes.known_answers import Kernels
from tensortap.tensors.probes.layout import DType, Layout, View

_STRIDED_DIMS = 4
# An fp32 accumulator takes one term a round, and more than this would drift past 1e-5.
_MOST_ROUNDS = 64
PROGRAMS_PER_SM = 4  # as many as its registers hold at once

_ELEMENTS = {
    "float64": tl.float64,
    "float32": tl.float32,
    "float16": tl.float16,
    "bfloat16": tl.uint16,
    "int64": tl.int64,
    "int32": tl.int32,
    "int16": tl.int16,
    "int8": tl.int8,
}


class Launch(NamedTuple):
    programs: int
    offset: int  # in bytes, from the tensor's address
    arguments: tuple[Any, ...]  # those of `gpu.probe` after `tick`


def constants(dtype: DType, dense: bool) -> tuple[Any, ...]:
    """The arguments that choose a compiled variant."""
    return dtype.name, _ELEMENTS.get(dtype.name, tl.uint8), dense


@functools.lru_cache(maxsize=4096)
def plan(layout: Layout, dtype: DType, dense: bool, multiprocessors: int) -> tuple[Launch, ...]:
    """One launch, unless a row has more strided dimensions than the kernel takes.

    `dense` must be false unless the layout is dense and the address is a multiple of 16.
    """
    by_size = sorted(layout.inner)
    looped = by_size[:-_STRIDED_DIMS]
    inner = by_size[-_STRIDED_DIMS:] if looped else list(layout.inner)
    row_size = math.prod(size for size, _ in inner)
    size = layout.rows * row_size

    width = 16 // dtype.size
    body = size - size % width if dense else size
    one_round = gpu.VECTORS.value * width
    rounds = math.ceil(body / (one_round * multiprocessors * PROGRAMS_PER_SM))
    chunk = one_round * min(max(rounds, 1), _MOST_ROUNDS)
    programs = -(-body // chunk) + (body < size or size == 0)

    dims = [(1, 0)] * (_STRIDED_DIMS - len(inner)) + inner
    strided = [n for size, stride in dims for n in (size, stride // dtype.size)][1:]
    shape = (chunk, layout.rows, row_size, layout.row_stride // dtype.size, *strided)
    offsets = itertools.product(*([i * stride for i in range(size)] for size, stride in looped))
    return tuple(
        Launch(programs, sum(offset), (int(n == 0), *shape, *constants(dtype, dense)))
        for n, offset in enumerate(offsets)
    )


_USUAL_BANDWIDTH = 1e12  # for a torch that does not tell


class Driver:
    """One GPU and the kernels that are loaded on it."""

    def __init__(self, index: int) -> None:
        self._index = index
        properties = torch.cuda.get_device_properties(index)
        note_probed(properties)
        self._multiprocessors = properties.multi_processor_count
        kilohertz = getattr(properties, "memory_clock_rate", 0)
        peak = 2 * kilohertz * 1e3 * getattr(properties, "memory_bus_width", 0) / 8
        self.bandwidth: float = 0.75 * peak or _USUAL_BANDWIDTH  # bytes a second
        self._current_stream = triton.runtime.driver.active.get_current_stream
        self._loaded: dict[object, Any] = {}
        self.kernels = Kernels(self, f"cuda:{index}")
        # Most CUDA errors are sticky, and retrying would only repeat them in every step.
        self.failed = False

    def stream(self) -> int:
        stream: int = self._current_stream(self._index)
        return stream

    def capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def wait(self) -> None:
        torch.cuda.current_stream(self._index).record_event().synchronize()

    def wait_for_all(self) -> None:
        torch.cuda.synchronize(self._index)

    def allocate(self, words: int) -> tuple[object, int]:
        """Zeroed device memory: what keeps it alive, and its address."""
        memory = torch.zeros(words, dtype=torch.int64, device=f"cuda:{self._index}")
        return memory, memory.data_ptr()

    def allocate_pinned(self, words: int) -> NDArray[np.uint64]:
        memory = torch.zeros(words, dtype=torch.int64, device="cpu", pin_memory=True)
        return memory.numpy().view(np.uint64)

    def upload(self, array: NDArray[Any]) -> tuple[object, int]:
        """A copy of a contiguous array on the device: what keeps it alive, and its address."""
        memory = torch.from_numpy(array.view(np.uint8)).to(f"cuda:{self._index}")
        return memory, memory.data_ptr()

    def checksum(self, region: Region, start: int, stop: int, out: int, on: int) -> None:
        launch = gpu_checksum.launch_of(region, start, stop, out, self._multiprocessors)
        kernel, programs, arguments = launch
        self._launch(kernel, ("checksum", bool(region.dimensions)), programs, arguments, on)

    def probe(self, view: View, out: int, live_rows: int, bounds: int, tick: int, on: int) -> None:
        """`out`, `live_rows` and `bounds` are device addresses, and `on` is a stream."""
        dense = view.layout.dense and view.address % 16 == 0
        for launch in plan(view.layout, view.dtype, dense, self._multiprocessors):
            arguments = (view.address + launch.offset, out, live_rows, bounds, tick)
            variant = (view.dtype, dense)
            self._launch(gpu.probe, variant, launch.programs, arguments + launch.arguments, on)

    def configure(self, control: int, live_rows: int, bounds: int, words: int, on: int) -> None:
        self._launch(gpu.configure, "configure", 1, (control, live_rows, bounds, words), on)

    def collect(self, table: int, host: int, seal: int, control: int, count: int, on: int) -> None:
        self._launch(gpu.collect, "collect", count, (table, host, seal, control), on)

    def _launch(
        self, kernel: Any, variant: object, programs: int, arguments: tuple[Any, ...], on: int
    ) -> None:
        # Triton launches on the current device, whichever one the addresses belong to.
        if torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self._launch(kernel, variant, programs, arguments, on)
        if (loaded := self._loaded.get(variant)) is None:
            # A kernel that does not compile is turned off alone, by its known-answer test.
            self._loaded[variant] = kernel[(programs,)](*arguments, **gpu.OPTIONS)
            return None
        try:
            # Going round the JIT skips its argument binding, and it cannot compile again.
            loaded[programs, 1, 1](*arguments, stream=on)
        except Exception:
            self.failed = True
            raise


@functools.cache
def driver_for(device: str) -> Driver:
    return Driver(torch.device(device).index)

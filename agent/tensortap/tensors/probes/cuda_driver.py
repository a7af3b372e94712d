"""The only code that calls CUDA."""

import functools
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from tensortap.tensors.checksums import gpu as gpu_checksum
from tensortap.tensors.checksums.reference import BLOCK_BYTES, Region, regions
from tensortap.tensors.probes import gpu, gpu_plan
from tensortap.tensors.probes.layout import DType, View, layout_of
from tensortap.tensors.probes.record import WORDS

_USUAL_BANDWIDTH = 1e12  # for a torch that does not tell


class Driver:
    """One GPU and the kernels that are loaded on it."""

    def __init__(self, index: int) -> None:
        self._index = index
        properties = torch.cuda.get_device_properties(index)
        self._multiprocessors = properties.multi_processor_count
        kilohertz = getattr(properties, "memory_clock_rate", 0)
        peak = 2 * kilohertz * 1e3 * getattr(properties, "memory_bus_width", 0) / 8
        self.bandwidth: float = 0.75 * peak or _USUAL_BANDWIDTH  # bytes a second
        self._current_stream = triton.runtime.driver.active.get_current_stream
        self._loaded: dict[object, Any] = {}
        self.prepared: set[DType] = set()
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

    def prepare(self, dtype: DType) -> None:
        """Really launch each variant, since compiling alone does not load it."""
        if dtype in self.prepared:
            return
        _scratch, at = self.allocate(2 * WORDS)
        control, stream = at + WORDS * 8, self.stream()
        for stride in (dtype.size, 2 * dtype.size):
            view = View(control, dtype, layout_of([2], [stride], dtype.size), "", ())
            self.probe(view, at, control, control, 0, stream)
        self.collect(at, control, 0, 0, 1, stream)
        self.prepared.add(dtype)

    def prepare_checksums(self) -> None:
        _scratch, at = self.allocate(BLOCK_BYTES // 8 + 2)
        out, stream = at + BLOCK_BYTES + 8, self.stream()
        for region in regions(at, [BLOCK_BYTES + 1], [1], 1, on_host=False):  # one for each kernel
            self.checksum(region, 0, 1, out, stream)
        self.collect(at, at + WORDS * 8, 0, 0, 1, stream)

    def checksum(self, region: Region, start: int, stop: int, out: int, on: int) -> None:
        launch = gpu_checksum.launch_of(region, start, stop, out, self._multiprocessors)
        kernel, programs, arguments = launch
        self._launch(kernel, ("checksum", bool(region.dimensions)), programs, arguments, on)

    def probe(self, view: View, out: int, live_rows: int, bounds: int, tick: int, on: int) -> None:
        """`out`, `live_rows` and `bounds` are device addresses, and `on` is a stream."""
        dense = view.layout.dense and view.address % 16 == 0
        for launch in gpu_plan.plan(view.layout, view.dtype, dense, self._multiprocessors):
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
        try:
            if loaded := self._loaded.get(variant):
                # Going round the JIT skips its argument binding, and it cannot compile again.
                loaded[programs, 1, 1](*arguments, stream=on)
            else:
                self._loaded[variant] = kernel[(programs,)](*arguments, **gpu.OPTIONS)
        except Exception:
            self.failed = True
            raise


@functools.cache
def driver_for(device: str) -> Driver:
    return Driver(torch.device(device).index)

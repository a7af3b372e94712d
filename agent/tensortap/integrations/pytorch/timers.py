"""Times GPU work between two pooled CUDA events. Nothing here waits for the GPU."""

import ctypes
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any

import torch

from tensortap._base.guard import Guard, count
from tensortap.tensors.step_times import Gpu

_MOST_PAIRS = 4096  # for each GPU
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

_cuda: Any = torch.cuda


class _Pool:
    """One GPU's events. None is ever destroyed, since that is a CUDA call as well."""

    def __init__(self) -> None:
        self.free: deque[tuple[Any, Any]] = deque()
        self._all: list[tuple[Any, Any]] = []

    def take(self) -> tuple[Any, Any] | None:
        try:
            return self.free.pop()
        except IndexError:
            if len(self._all) >= _MOST_PAIRS:
                return None
        pair = _cuda.Event(enable_timing=True), _cuda.Event(enable_timing=True)
        self._all.append(pair)
        return pair


_pools: defaultdict[int, _Pool] = defaultdict(_Pool)
# Keeps a CUDA error from the worker, and stops timing: most such errors are sticky.
_guard = Guard("the timing of GPU work", expected=(RuntimeError,))


class Timer:
    """Times a stream between two events, which go back to the pool when it is dropped."""

    def __init__(self, stream: Any, pool: _Pool, pair: tuple[Any, Any]) -> None:
        self.stream: Hashable = (stream.device_index, stream.cuda_stream)
        self._on, self._pool, self._pair = stream, pool, pair

    def __del__(self) -> None:
        self._pool.free.append(self._pair)

    def stop(self) -> bool:
        with _guard:
            if _may_call() and not self._stream_is_captured():
                self._pair[1].record(self._on)
                return True
        count("device_times.skipped")
        return False

    def read(self) -> int | None:
        begin, end = self._pair
        with _guard:
            if _may_call():
                # In the default mode, a query would break a capture on any other thread.
                exchange, mode = _capture_mode_exchange(), ctypes.c_int(_RELAXED)
                exchange(ctypes.byref(mode))
                try:
                    if end.query():
                        return int(begin.elapsed_time(end) * 1e6)
                finally:
                    exchange(ctypes.byref(mode))
        return None

    def _stream_is_captured(self) -> bool:
        """An event may end on another thread or stream than it began on."""
        if _cuda.current_stream(self._on.device_index) == self._on:
            return False
        with _cuda.stream(self._on):
            return bool(_cuda.is_current_stream_capturing())


def gpu_named(device: str) -> Gpu | None:
    """What times a model's steps on a device. This never initialises CUDA."""
    with _guard:
        if device.startswith("cuda") and _cuda.is_initialized():
            return Gpu(_cuda.get_device_name(device), functools.partial(start, device))
    return None


def start(device: str | None = None) -> Timer | None:
    """Start timing the current stream of `device`, or of the current one."""
    with _guard:
        if _may_call():
            stream = _cuda.current_stream(device)
            pool = _pools[stream.device_index]
            if pair := pool.take():
                timer = Timer(stream, pool, pair)
                pair[0].record(stream)
                return timer
    count("device_times.skipped")
    return None


def _may_call() -> bool:
    # CUDA does not count as initialised in a forked child.
    return not _guard.failed and _cuda.is_initialized() and not _cuda.is_current_stream_capturing()


@functools.cache
def _capture_mode_exchange() -> Callable[[object], object]:
    """Return the driver's call that swaps this thread's capture mode, which torch lacks."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    except OSError:  # Not NVIDIA's driver.
        return lambda mode: None

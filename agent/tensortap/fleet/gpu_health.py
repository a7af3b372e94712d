"""The health of the worker's GPUs, through NVML, which does not initialise CUDA.

It has a thread of its own, because NVML can block for a long time on a GPU that is failing.
"""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from tensortap._base import clock
from tensortap._base.guard import guard
from tensortap._base.records import LogRecord, Severity
from tensortap._core.agent import beat_soon
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Gpu, Xid

_POLL = 1.0
_POLLS_PER_READING = 5
_XIDS_KEPT = 8
_XIDS_PER_POLL = 64
_MEANINGS = {
    13: "graphics engine exception",
    31: "memory page fault",
    43: "stopped processing",
    45: "work was cleaned up after an earlier error or a killed process",
    48: "double-bit ECC error",
    63: "a memory row or page is marked for retirement",
    64: "a memory row or page could not be retired",
    74: "NVLink error",
    79: "fallen off the bus",
    92: "high rate of single-bit ECC errors",
    94: "contained memory error",
    95: "uncontained memory error",
    119: "GSP timeout",
    120: "GSP error",
}


class Gpus:
    """`report` gets an error record for each Xid."""

    def __init__(self, uuids: Sequence[str], report: Callable[[LogRecord], None]) -> None:
        self._uuids, self._report = uuids, report
        self._nvml: Any = sys.modules.get("pynvml")  # Whoever found `uuids` imported it.
        self._readings: dict[str, Gpu] = {uuid: Gpu(uuid=uuid) for uuid in uuids}
        self._xids: dict[str, deque[Xid]] = {uuid: deque(maxlen=_XIDS_KEPT) for uuid in uuids}
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, is_worker: Callable[[], bool]) -> None:
        """NVML is left alone until `is_worker` returns True."""
        if self._uuids and self._nvml:
            self._thread = threading.Thread(
                target=self._run, args=(is_worker,), name="tensortap-gpus", daemon=True
            )
            self._thread.start()

    def stop(self, deadline: float) -> None:
        self._stopped.set()
        if self._thread:
            self._thread.join(max(deadline - time.monotonic(), 0))

    def latest(self) -> list[Gpu]:
        gpus = [Gpu(xids=tuple(self._xids[uuid])) for uuid in self._uuids]
        for gpu, uuid in zip(gpus, self._uuids, strict=True):
            gpu.MergeFrom(self._readings[uuid])
        return gpus

    def _run(self, is_worker: Callable[[], bool]) -> None:
        while not is_worker():
            if self._stopped.wait(_POLL):
                return
        nvml = self._nvml
        with guard, self._optional(), contextlib.ExitStack() as stack:
            nvml.nvmlInit()
            stack.callback(nvml.nvmlShutdown)
            handles, events = {}, None
            with self._optional():
                events = nvml.nvmlEventSetCreate()
                stack.callback(nvml.nvmlEventSetFree, events)
            for uuid in self._uuids:
                with self._optional():
                    handle = handles[uuid] = nvml.nvmlDeviceGetHandleByUUID(uuid)
                    if events is not None:
                        kinds = nvml.nvmlEventTypeXidCriticalError
                        nvml.nvmlDeviceRegisterEvents(handle, kinds, events)
            self._follow(handles, events)

    def _follow(self, handles: dict[str, Any], events: object) -> None:
        polls = 0
        while not self._stopped.is_set():
            if events is not None:
                with self._optional():  # "Timed out" ends the loop.
                    for _ in range(_XIDS_PER_POLL):
                        self._on_xid(self._nvml.nvmlEventSetWait(events, 0), handles)
            if polls % _POLLS_PER_READING == 0:
                for uuid, handle in handles.items():
                    self._readings[uuid] = self._read(uuid, handle)
            if not polls:
                beat_soon()
            polls += 1
            self._stopped.wait(_POLL)

    def _read(self, uuid: str, handle: object) -> Gpu:
        nvml, gpu = self._nvml, Gpu(uuid=uuid, model=self._readings[uuid].model)
        with self._optional():
            gpu.model = gpu.model or nvml.nvmlDeviceGetName(handle)
        with self._optional():
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            gpu.memory_used_bytes, gpu.memory_total_bytes = memory.used, memory.total
        with self._optional():
            sensor = nvml.NVML_TEMPERATURE_GPU
            gpu.temperature_celsius = nvml.nvmlDeviceGetTemperature(handle, sensor)
        with self._optional():
            gpu.ecc_corrected, gpu.ecc_uncorrected = (
                nvml.nvmlDeviceGetTotalEccErrors(handle, kind, nvml.NVML_VOLATILE_ECC)
                for kind in (
                    nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
                    nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
                )
            )
        return gpu

    def _on_xid(self, event: Any, handles: dict[str, Any]) -> None:
        code, now = event.eventData & 0xFFFFFFFF, clock.now_ns()
        title = f"GPU error Xid {code}" + (f": {_MEANINGS[code]}" if code in _MEANINGS else "")
        attributes: dict[str, Any] = {
            names.CATEGORY: "tensortap.gpu",
            names.FINGERPRINT: ("xid", str(code)),
        }
        # Handles are pointers. A GPU that has fallen off the bus can no longer tell its UUID.
        for uuid, handle in handles.items():
            if bytes(handle) == bytes(event.device):
                attributes[names.GPU_ID] = uuid
                self._xids[uuid].append(Xid(code=code, time_unix_micro=now // 1000))
        self._report(LogRecord(now, Severity.ERROR, title, attributes))
        beat_soon()

    def _optional(self) -> contextlib.AbstractContextManager[None]:
        """Each kind of GPU, and each container, lacks some of NVML."""
        return contextlib.suppress(self._nvml.NVMLError)

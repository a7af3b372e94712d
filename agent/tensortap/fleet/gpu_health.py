"""The health of the worker's GPUs, through NVML, which does not initialise CUDA.

It has a thread of its own, because NVML can block for a long time on a GPU that is failing.
"""

import contextlib
import heapq
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensortap._base import clock, gpus
from tensortap._base.guard import guard
from tensortap._base.records import LogRecord, Severity
from tensortap._core import checks
from tensortap._core.agent import beat_soon
from tensortap.fleet.gpu_readings import ReadingHistory, take_reading
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Check, Gpu, Xid
from tensortap_proto.xids import APPLICATION_XIDS

_POLL = 1.0
_POLLS_PER_READING = 5
_XIDS_PER_POLL = 256
_MAX_PROCESSES = 8
_WARNING_GAP = 60.0  # between warnings of one application Xid on one GPU
_GPU_IS_LOST = 15  # NVML's code
_OFF_THE_BUS = 79  # the Xid that says the same
_NO_INSTANCE = 0xFFFFFFFF
_MEANINGS = {
    13: "graphics engine exception",
    31: "memory page fault",
    43: "stopped processing",
    45: "work was cleaned up after an earlier error or a killed process",
    48: "double-bit ECC error",
    63: "a memory row or page is marked for retirement",
    64: "a memory row or page could not be retired",
    68: "video decoder exception",
    74: "NVLink error",
    79: "fallen off the bus",
    92: "high rate of single-bit ECC errors",
    94: "contained memory error",
    95: "uncontained memory error",
    109: "context switch timeout",
    119: "GSP timeout",
    120: "GSP error",
}


@dataclass(slots=True)
class _Health:
    """What is known of one GPU or MIG instance."""

    reading: Gpu
    handle: Any = None
    card: Any = None  # the handle of the whole GPU
    instance: tuple[int, int] | None = None  # of MIG: the GPU instance and the compute instance
    # When each code was last seen, so that no flood of one pushes out another.
    xids: dict[int, int] = field(default_factory=dict)
    warned: dict[int, float] = field(default_factory=dict)
    is_lost: bool = False
    history: ReadingHistory = field(default_factory=ReadingHistory)

    def is_hit_by(self, event: Any) -> bool:
        # Handles are pointers. A GPU that has fallen off the bus can no longer tell its UUID.
        if self.card is None or bytes(self.card) != bytes(event.device):
            return False
        if self.instance is None:
            return True
        hit = (event.gpuInstanceId, event.computeInstanceId)
        return all(one in (own, _NO_INSTANCE) for one, own in zip(hit, self.instance, strict=True))


class Gpus:
    """Watches the GPUs of `assignment`, which is None where there is no GPU.

    `report` gets a record for each Xid, and `rename` the resource's attributes once they are known.
    """

    def __init__(
        self,
        assignment: gpus.Assignment | None,
        report: Callable[[LogRecord], None],
        rename: Callable[[Mapping[str, str | None]], None],
    ) -> None:
        self._assignment, self._report, self._rename = assignment, report, rename
        self._nvml: Any = sys.modules.get("pynvml")  # Whoever made `assignment` imported it.
        self._named: list[str] | None = None  # what the resource was last told
        self._known: dict[str, _Health] = {}  # by the UUID as it was asked for
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, is_worker: Callable[[], bool]) -> None:
        """NVML is left alone until `is_worker` returns True."""
        if self._assignment and self._nvml:
            self._thread = threading.Thread(
                target=self._run, args=(is_worker,), name="tensortap-gpus", daemon=True
            )
            self._thread.start()

    def stop(self, deadline: float) -> None:
        """The thread reports the Xids that are waiting, and ends."""
        self._stopped.set()
        if self._thread:
            self._thread.join(max(deadline - time.monotonic(), 0))

    def latest(self) -> list[Gpu]:
        found = []
        for uuid in self._wanted():
            health = self._known.get(uuid) or _Health(Gpu(uuid=uuid))
            xids = sorted(health.xids.copy().items(), key=lambda pair: pair[1])
            found.append(Gpu(xids=[Xid(code=code, time_unix_micro=at) for code, at in xids]))
            found[-1].MergeFrom(health.reading)
        return found

    def _wanted(self) -> list[str]:
        return self._assignment.current()[0] if self._assignment else []

    def _run(self, is_worker: Callable[[], bool]) -> None:
        while not (is_worker() and self._wanted()):
            if self._stopped.wait(_POLL):
                return
        nvml = self._nvml
        with guard, self._for_xids(), contextlib.ExitStack() as stack:
            nvml.nvmlInit()
            stack.callback(nvml.nvmlShutdown)
            events = None
            with self._for_xids():
                events = nvml.nvmlEventSetCreate()
                stack.callback(nvml.nvmlEventSetFree, events)
            self._follow(events)

    def _follow(self, events: object) -> None:
        polls = 0
        while True:
            is_last, wanted = self._stopped.is_set(), self._wanted()
            new = [uuid for uuid in wanted if uuid not in self._known]
            for uuid in new:
                self._known[uuid] = _Health(Gpu(uuid=uuid))
            watched = [self._known[uuid] for uuid in wanted]
            is_due = bool(new) or polls % _POLLS_PER_READING == 0
            for health in watched:
                if is_due and health.card is None:
                    self._open(health, events)
            self._correct_resource()
            is_any_lost = events is not None and self._poll(events, watched)
            if is_due or is_any_lost or is_last:
                for health in watched:
                    self._read(health)
            if is_any_lost and len(self._known) == 1:
                for health in watched:
                    self._on_lost(health)
            if is_last:
                return
            if new:
                beat_soon()
            polls += 1
            self._stopped.wait(_POLL)

    def _correct_resource(self) -> None:
        uuids, is_certain = self._assignment.current() if self._assignment else ([], False)
        if is_certain and uuids != self._named:
            self._named = uuids
            with self._optional():
                own = gpus.find(self._nvml, uuids[0]) if len(uuids) == 1 else None
                self._rename(gpus.attributes(self._nvml, own))
                beat_soon()

    def _open(self, health: _Health, events: object) -> None:
        nvml, uuid = self._nvml, health.reading.uuid
        with self._for_xids(), self._noticing_loss(health):
            # The second gives the reason why the first finds nothing.
            device = gpus.find(nvml, uuid) or gpus.Device(
                uuid, "", nvml.nvmlDeviceGetHandleByUUID(uuid)
            )
            health.reading = Gpu(uuid=device.uuid, model=device.model)
            if device.uuid.startswith("MIG-"):
                health.instance = (
                    nvml.nvmlDeviceGetGpuInstanceId(device.handle),
                    nvml.nvmlDeviceGetComputeInstanceId(device.handle),
                )
            health.handle, health.card = device.handle, gpus.card_of(nvml, device)
            if events is not None:
                kinds = nvml.nvmlEventTypeXidCriticalError
                nvml.nvmlDeviceRegisterEvents(health.card, kinds, events)

    def _poll(self, events: object, watched: list[_Health]) -> bool:
        """Return whether NVML says that a GPU is lost. It does not say which."""
        try:
            for _ in range(_XIDS_PER_POLL):
                event = self._nvml.nvmlEventSetWait(events, 0)
                for health in watched:
                    if health.is_hit_by(event):
                        self._on_xid(health, event.eventData & 0xFFFFFFFF)
        except self._nvml.NVMLError as error:  # Usually "timed out": there are no more.
            return _means_lost(error)
        return False

    def _read(self, health: _Health) -> None:
        if health.card is None:
            return
        nvml, gpu = self._nvml, Gpu(uuid=health.reading.uuid, model=health.reading.model)
        with self._optional(), self._noticing_loss(health):
            memory = nvml.nvmlDeviceGetMemoryInfo(health.handle)
            gpu.memory_used_bytes, gpu.memory_total_bytes = memory.used, memory.total
        with self._optional(), self._noticing_loss(health):
            sensor = nvml.NVML_TEMPERATURE_GPU
            gpu.temperature_celsius = nvml.nvmlDeviceGetTemperature(health.card, sensor)
        with self._optional(), self._noticing_loss(health):
            gpu.ecc_corrected, gpu.ecc_uncorrected = (
                nvml.nvmlDeviceGetTotalEccErrors(health.card, kind, nvml.NVML_VOLATILE_ECC)
                for kind in (
                    nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
                    nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
                )
            )
        with self._optional(), self._noticing_loss(health):
            running = nvml.nvmlDeviceGetComputeRunningProcesses(health.handle)
            for one in heapq.nlargest(_MAX_PROCESSES, running, lambda one: one.usedGpuMemory or 0):
                gpu.processes.add(pid=one.pid, used_bytes=one.usedGpuMemory)
        with self._optional(), self._noticing_loss(health):
            gpu.index = nvml.nvmlDeviceGetIndex(health.card)
        if health.is_lost and health.reading.HasField("index"):  # Whoever drains it needs that.
            gpu.index = health.reading.index
        health.history.add(take_reading(nvml, health.card), time.monotonic())
        health.history.describe(gpu)
        health.reading = gpu

    def _on_lost(self, health: _Health) -> None:
        self._on_xid(health, _OFF_THE_BUS)

    def _on_xid(self, health: _Health, code: int) -> None:
        now = clock.now_ns()
        title = f"Xid {code}" + (f": {_MEANINGS[code]}" if code in _MEANINGS else "")
        attributes: dict[str, Any] = {
            names.CATEGORY: "tensortap.gpu",
            names.GPU_ID: health.reading.uuid,
        }
        if code in APPLICATION_XIDS:
            # NVML does not say whose. If it is this worker's, CUDA raises an error of its own.
            if time.monotonic() >= health.warned.get(code, 0):
                health.warned[code] = time.monotonic() + _WARNING_GAP
                message = f"A program on this GPU caused {title}"
                self._report(LogRecord(now, Severity.WARNING, message, attributes))
            return
        if code == _OFF_THE_BUS:
            if health.is_lost:  # Every later call says so again.
                return
            health.is_lost = True
        health.xids[code] = now // 1000
        attributes[names.FINGERPRINT] = ("xid", str(code))
        self._report(LogRecord(now, Severity.ERROR, f"GPU error {title}", attributes))
        beat_soon()

    @contextlib.contextmanager
    def _noticing_loss(self, health: _Health) -> Iterator[None]:
        try:
            yield
        except self._nvml.NVMLError as error:
            if not _means_lost(error):
                raise
            self._on_lost(health)

    @contextlib.contextmanager
    def _for_xids(self) -> Iterator[None]:
        """Around what Xids depend on, so that their absence is not taken for health."""
        try:
            yield
        except self._nvml.NVMLError as error:
            checks.note("xids", Check.UNAVAILABLE, f"NVML gives no events: {error}")

    def _optional(self) -> contextlib.AbstractContextManager[None]:
        """Each kind of GPU, and each container, lacks some of NVML."""
        return contextlib.suppress(self._nvml.NVMLError)


def _means_lost(error: Exception) -> bool:
    return getattr(error, "value", None) == _GPU_IS_LOST

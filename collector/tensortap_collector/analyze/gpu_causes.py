"""Tells what in a slow worker's GPUs can explain it: throttling, clocks, power limit and links.

Only a difference counts. Busy GPUs sit at their power cap, and idle ones lower their clocks and
their PCIe speed, so busy readings are compared with those of the peers' GPUs of the same kind. With
no such peer, they are compared with the GPU's own usual reading.
"""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensortap_proto.fleet_pb2 import Gpu, GpuReading, Heartbeat
from tensortap_proto.gpu_readings import THROTTLE_REASONS, is_busy

LINKS = ("gpu_pcie", "gpu_nvlink")  # the codes that are not about the GPU's own speed

_LATEST = 3  # readings, so that a change shows after two
_MAX_PEERS = 32  # GPUs, which bounds the work
_LOWER = 0.85  # Sound GPUs' clocks differ by some percent.
_MANY_ERRORS = 100  # over the readings; a sound link has a few now and then
_TIMES_MORE_ERRORS = 10
# These divide the clock in hardware, which the clock that NVML reports need not show.
_BRAKES = {
    "hardware_thermal": ("gpu_thermal", "is slowed by its hardware for heat"),
    "power_brake": ("gpu_power_brake", "is slowed by the host's power brake"),
    "hardware_slowdown": ("gpu_hardware_slowdown", "is slowed by its hardware, for heat or power"),
}


class GpuCause(NamedTuple):
    code: str  # for programs, such as gpu_thermal
    text: str  # a sentence with the figures
    gpu: str  # its UUID


def explain(culprit: Heartbeat, peers: Iterable[Heartbeat]) -> list[GpuCause]:
    """Empty if no GPU differs. Pass no peers where the culprit is slower than its own past."""
    own = {gpu.uuid for gpu in culprit.gpus}
    others = {gpu.uuid: gpu for peer in peers for gpu in peer.gpus if gpu.uuid not in own}
    causes = []
    for gpu in culprit.gpus:
        alike = [one for one in others.values() if one.model == gpu.model and _busy(one)]
        name = f"GPU {gpu.index} ({gpu.uuid})" if gpu.HasField("index") else f"GPU {gpu.uuid}"
        for code, text in _Comparison(gpu, alike[:_MAX_PEERS]).causes():
            causes.append(GpuCause(code, f"{name} {text}.", gpu.uuid))
    return causes


def throttled_share(readings: Sequence[GpuReading], reason: str) -> float:
    bit = THROTTLE_REASONS[reason]
    return sum(1 for one in readings if one.throttle_reasons & bit) / max(len(readings), 1)


def _busy(gpu: Gpu) -> list[GpuReading]:
    """None if it was busy only once, which may have caught its clocks on their way up."""
    busy = [reading for reading in gpu.readings[-_LATEST:] if is_busy(reading)]
    return busy if len(busy) > 1 else []


class _Comparison:
    """One GPU against its baseline."""

    def __init__(self, gpu: Gpu, peers: Sequence[Gpu]) -> None:
        self._gpu, self._peers = gpu, peers
        self._ours = _busy(gpu)
        self._theirs = [reading for peer in peers for reading in _busy(peer)]
        if not peers and gpu.HasField("usual"):
            self._theirs = [gpu.usual]
        self._where = "on its peers" if peers else "earlier"

    def causes(self) -> Iterator[tuple[str, str]]:
        if not (self._ours and self._theirs):
            return
        if throttling := self._throttling():
            yield throttling
        if memory := self._lower("memory_clock_mhz", "{} MHz"):
            yield "gpu_clock", f"has a memory clock of {memory}"
        if width := self._lower("pcie_width", "x{}"):
            yield "gpu_pcie", f"has a PCIe link of width {width}"
        if generation := self._lower("pcie_generation", "{}"):
            yield "gpu_pcie", f"has a PCIe link of generation {generation}"
        if links := self._lower("nvlinks", "{}", below=1):
            yield "gpu_nvlink", f"has fewer NVLinks up: {links}"
        if replays := self._errors("pcie_replays"):
            yield "gpu_pcie", f"has just had {replays:,} PCIe replays"
        if errors := self._errors("nvlink_errors"):
            yield "gpu_nvlink", f"has just had {errors:,} NVLink errors"

    def _throttling(self) -> tuple[str, str] | None:
        clock = self._lower("sm_clock_mhz", "{} MHz")
        for reason, (code, text) in _BRAKES.items():
            if self._only_ours(reason):
                return code, f"{text}, and runs at {clock}" if clock else text
        if not clock:
            return None
        if self._only_ours("thermal"):
            return "gpu_thermal", f"is throttled for heat, and runs at {clock}"
        if throttled_share(self._ours, "power_cap") > 0.5:
            if limit := self._lower("power_limit_watts", "{} W", below=0.95):
                return "gpu_power_limit", f"is held to a power limit of {limit}, and to {clock}"
            if self._only_ours("power_cap"):  # Larger batches draw more, and so reach the cap.
                return None
        if self._only_ours("clock_setting"):
            return "gpu_clock", f"has its clock set to {clock}"
        return "gpu_clock", f"runs at {clock}"

    def _only_ours(self, reason: str) -> bool:
        return throttled_share(self._ours, reason) > 0.5 > throttled_share(self._theirs, reason)

    def _lower(self, field: str, form: str, *, below: float = _LOWER) -> str | None:
        """Both figures in words, if ours is the lower."""
        ours, theirs = (
            [getattr(one, field) for one in readings if one.HasField(field)]
            for readings in (self._ours, self._theirs)
        )
        if not (ours and theirs):
            return None
        own, usual = statistics.median_high(ours), statistics.median_low(theirs)
        if own >= below * usual:
            return None
        return f"{form.format(own)} against {form.format(usual)} {self._where}"

    def _errors(self, field: str) -> int:
        """The new ones, if they are many. A total says nothing, since it may be months old."""
        ours = _rise(self._gpu, field)
        theirs = statistics.median([_rise(peer, field) for peer in self._peers] or [0])
        return ours if ours >= max(_MANY_ERRORS, _TIMES_MORE_ERRORS * theirs) else 0


def _rise(gpu: Gpu, field: str) -> int:
    totals = [getattr(one, field) for one in gpu.readings if one.HasField(field)]
    return max(totals[-1] - totals[0], 0) if totals else 0

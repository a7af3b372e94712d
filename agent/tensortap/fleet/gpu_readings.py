"""Reads what decides a GPU's speed from NVML, and keeps the latest readings and a usual one."""

import contextlib
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from tensortap_proto.fleet_pb2 import Gpu, GpuReading
from tensortap_proto.gpu_readings import is_busy

_RECENT = 4
_PAST, _PAST_GAP = 60, 60.0  # so many busy readings, so many seconds apart
_UNSIGNED_INT = 1  # NVML's code for a field's type; its other counters have 64 bits
# NVML_FI_DEV_NVLINK_*, by number, since older bindings lack some names. Which of them a GPU has
# depends on its generation, and the first group that it answers counts.
_ERRORS_OF_A_LINK = (
    (161, 162),  # ERROR_DL_REPLAY, ERROR_DL_RECOVERY
    (208, 215),  # COUNT_RCV_ERRORS, COUNT_LINK_RECOVERY_EVENTS
)
_ERRORS_OF_ALL_LINKS = (52, 59)  # REPLAY_ERROR_COUNT_TOTAL, RECOVERY_ERROR_COUNT_TOTAL


class ReadingHistory:
    """A GPU's latest readings, and busy ones from the last hour, whose median is the usual one."""

    def __init__(self) -> None:
        self._recent: deque[GpuReading] = deque()
        self._past: deque[GpuReading] = deque(maxlen=_PAST)
        self._kept_at = -math.inf

    def add(self, reading: GpuReading, now: float) -> None:
        self._recent.append(reading)
        if len(self._recent) > _RECENT:
            oldest = self._recent.popleft()
            if is_busy(oldest) and now - self._kept_at >= _PAST_GAP:
                self._past.append(oldest)
                self._kept_at = now

    def describe(self, gpu: Gpu) -> None:
        if any(reading.ByteSize() for reading in self._recent):
            gpu.readings.extend(self._recent)
        if self._past:
            by_clock = sorted(self._past, key=lambda reading: reading.sm_clock_mhz)
            gpu.usual.CopyFrom(by_clock[len(by_clock) // 2])


def take_reading(nvml: Any, card: Any) -> GpuReading:
    """`card` is the handle of a whole GPU."""
    links = _link_states(nvml, card)
    figures: dict[str, Callable[[], int | None]] = {
        "utilization_percent": lambda: nvml.nvmlDeviceGetUtilizationRates(card).gpu,
        "throttle_reasons": lambda: _throttle_reasons(nvml, card),
        "sm_clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM),
        "memory_clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_MEM),
        "power_watts": lambda: round(nvml.nvmlDeviceGetPowerUsage(card) / 1000),
        "power_limit_watts": lambda: round(nvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1000),
        "pcie_generation": lambda: nvml.nvmlDeviceGetCurrPcieLinkGeneration(card),
        "pcie_width": lambda: nvml.nvmlDeviceGetCurrPcieLinkWidth(card),
        "pcie_replays": lambda: nvml.nvmlDeviceGetPcieReplayCounter(card),
        "nvlinks": lambda: sum(links.values()) if links else None,
        "nvlink_errors": lambda: _link_errors(nvml, card, list(links)) if links else None,
    }
    reading = GpuReading()
    for name, read in figures.items():
        with _optional(nvml):
            if (value := read()) is not None:
                setattr(reading, name, value)
    return reading


def _throttle_reasons(nvml: Any, card: Any) -> int:
    with _optional(nvml):
        return int(nvml.nvmlDeviceGetCurrentClocksEventReasons(card))
    return int(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(card))  # its name in older drivers


def _link_states(nvml: Any, card: Any) -> dict[int, bool]:
    """Whether each NVLink is up. The numbers that a GPU uses may have gaps."""
    states = {}
    for link in range(getattr(nvml, "NVML_NVLINK_MAX_LINKS", 0)):
        with _optional(nvml):
            states[link] = nvml.nvmlDeviceGetNvLinkState(card, link) == 1
    return states


def _link_errors(nvml: Any, card: Any, links: list[int]) -> int | None:
    groups = [[(field, link) for field in group for link in links] for group in _ERRORS_OF_A_LINK]
    for fields in (*groups, [(field, 0) for field in _ERRORS_OF_ALL_LINKS]):
        with _optional(nvml):
            counts: list[int] = [
                one.value.uiVal if one.valueType == _UNSIGNED_INT else one.value.ullVal
                for one in nvml.nvmlDeviceGetFieldValues(card, fields)
                if one.nvmlReturn == 0
            ]
            if counts:
                return sum(counts) % 2**64
    return None


def _optional(nvml: Any) -> contextlib.AbstractContextManager[None]:
    """Each kind of GPU, driver and binding lacks some of these."""
    return contextlib.suppress(nvml.NVMLError, AttributeError)

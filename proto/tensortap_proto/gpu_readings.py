"""What a `GpuReading` means: why the GPU is throttled, and whether it is busy."""

from tensortap_proto.fleet_pb2 import GpuReading

# NVML's bits, by the names that the API and the metrics use.
THROTTLE_REASONS = {
    "clock_setting": 0x2,
    "power_cap": 0x4,
    "hardware_slowdown": 0x8,
    "sync_boost": 0x10,
    "thermal": 0x20,
    "hardware_thermal": 0x40,
    "power_brake": 0x80,
    "display_clock": 0x100,
    "board_limit": 0x200,
    "reliability": 0x400,
}
_IDLE = 0x1
_BUSY_PERCENT = 30


def throttle_reasons(reading: GpuReading) -> list[str]:
    return [name for name, bit in THROTTLE_REASONS.items() if reading.throttle_reasons & bit]


def is_busy(reading: GpuReading) -> bool:
    """A GPU with little to do lowers its clocks and its PCIe speed, which is no fault."""
    if reading.throttle_reasons & _IDLE:
        return False
    if reading.HasField("utilization_percent"):
        return reading.utilization_percent >= _BUSY_PERCENT
    return reading.HasField("throttle_reasons")  # A GPU in MIG mode tells no utilization.

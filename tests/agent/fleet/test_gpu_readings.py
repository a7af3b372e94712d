import pytest

from tensortap.fleet.gpu_readings import ReadingHistory, take_reading
from tensortap_proto.fleet_pb2 import Gpu, GpuReading
from tests.support.nvml import LOST, fail, fake_nvml


def read(nvml):
    return take_reading(nvml, nvml.nvmlDeviceGetHandleByIndex(0))


def test_a_reading_has_every_figure_in_its_unit():
    nvml = fake_nvml()
    nvml.state[0]["links"] = (1, 0, 1, 1)
    assert read(nvml) == GpuReading(
        **{"utilization_percent": 97, "throttle_reasons": 4},
        **{"sm_clock_mhz": 1755, "memory_clock_mhz": 2619},
        **{"power_watts": 698, "power_limit_watts": 700},
        **{"pcie_generation": 5, "pcie_width": 16, "pcie_replays": 2},
        **{"nvlinks": 3, "nvlink_errors": 4},
    )


@pytest.mark.parametrize(
    ("fields", "errors"),
    [({161: 1, 162: 2, 52: 54}, 54), ({208: 2, 215: 1}, 54), ({52: 5, 59: 1}, 6), ({}, None)],
)
def test_nvlink_errors_count_once_whichever_fields_a_gpu_has(fields, errors):
    nvml = fake_nvml()
    nvml.state[0]["fields"] = fields
    reading = read(nvml)
    assert (reading.nvlink_errors if reading.HasField("nvlink_errors") else None) == errors


def test_what_a_gpu_a_driver_or_a_binding_lacks_is_left_out():
    nvml = fake_nvml()
    nvml.state[0]["links"] = ()
    nvml.nvmlDeviceGetCurrentClocksEventReasons = nvml.nvmlDeviceGetUtilizationRates = fail
    del nvml.nvmlDeviceGetPcieReplayCounter
    reading = read(nvml)
    lacking = {one.name for one in GpuReading.DESCRIPTOR.fields if not reading.HasField(one.name)}
    assert lacking == {"utilization_percent", "pcie_replays", "nvlinks", "nvlink_errors"}
    card = nvml.nvmlDeviceGetHandleByIndex(0)
    nvml.errors[0] = LOST
    assert take_reading(nvml, card) == GpuReading()


def test_the_usual_reading_outlasts_idleness_and_ten_slow_minutes():
    history, gpu = ReadingHistory(), Gpu()
    for tick, (percent, mhz) in enumerate(
        [(95, 1700)] * 240 + [(0, 210)] * 2000 + [(99, 800)] * 120
    ):
        history.add(GpuReading(utilization_percent=percent, sm_clock_mhz=mhz), 5.0 * tick)
    history.describe(gpu)
    assert (gpu.usual.sm_clock_mhz, [one.sm_clock_mhz for one in gpu.readings]) == (1700, [800] * 4)

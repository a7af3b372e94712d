import time

import pytest
import torch

from tensortap._base import gpus
from tensortap.fleet.gpu_readings import take_reading
from tensortap_collector.analyze.gpu_causes import explain
from tensortap_proto.fleet_pb2 import Gpu, Heartbeat
from tensortap_proto.gpu_readings import is_busy


def test_a_gpu_at_work_reads_as_busy_and_does_not_differ_from_itself():
    nvml = pytest.importorskip("pynvml")
    nvml.nvmlInit()
    try:
        device = gpus.find(nvml, f"GPU-{torch.cuda.get_device_properties(0).uuid}")
        matrix, readings = torch.randn(4096, 4096, device="cuda"), []
        for _ in range(4):
            until = time.monotonic() + 1.5  # NVML averages utilization over up to a second.
            while time.monotonic() < until:
                torch.cuda.synchronize()
                for _ in range(20):
                    matrix @ matrix
            readings.append(take_reading(nvml, gpus.card_of(nvml, device)))
    finally:
        nvml.nvmlShutdown()
    last = readings[-1]
    assert all(map(is_busy, readings))
    assert last.HasField("throttle_reasons")
    assert 200 < last.sm_clock_mhz < 5000
    assert 10 < last.power_watts < 2 * last.power_limit_watts < 5000
    assert last.pcie_width in (1, 2, 4, 8, 16, 32)
    assert last.HasField("nvlink_errors") or not last.nvlinks
    assert explain(Heartbeat(gpus=[Gpu(readings=readings, usual=readings[0])]), []) == []

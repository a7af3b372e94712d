import sys
import threading

import pytest

import tensortap as tap
from tensortap._base import resource
from tensortap.fleet import gpu_health
from tensortap_proto import attributes as names
from tests.support.nvml import GPUS, fail, fake_nvml
from tests.support.otlp_sink import attributes


@pytest.fixture
def nvml(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", *resource._LOCAL_RANKS):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(gpu_health, "_POLL", 0.01)
    monkeypatch.setitem(sys.modules, "pynvml", fake_nvml())
    return sys.modules["pynvml"]


def latest(fleet, condition):
    fleet.wait_for(lambda: fleet.heartbeats and condition(fleet.heartbeats[-1].gpus))
    return fleet.heartbeats[-1].gpus


def test_a_heartbeat_has_the_health_of_the_workers_own_gpu(nvml, fleet, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    tap.init(endpoint=fleet.endpoint)
    (gpu,) = latest(fleet, lambda found: found[0].model)
    assert (gpu.uuid, gpu.model, gpu.temperature_celsius) == ("GPU-b", "H100", 61)
    assert (gpu.memory_used_bytes, gpu.memory_total_bytes) == (3 << 30, 80 << 30)
    assert (gpu.ecc_corrected, gpu.ecc_uncorrected) == (7, 1)
    assert nvml.registered == {"GPU-b"}


def test_what_a_gpu_cannot_tell_is_left_out(nvml, fleet):
    nvml.nvmlDeviceGetTotalEccErrors = nvml.nvmlEventSetCreate = fail
    tap.init(endpoint=fleet.endpoint)
    found = latest(fleet, lambda found: found[-1].model)
    assert [gpu.uuid for gpu in found] == GPUS
    assert found[0].HasField("temperature_celsius")
    assert not found[0].HasField("ecc_corrected")


def test_an_xid_is_an_error_and_shows_on_its_gpu_even_when_that_is_lost(nvml, fleet):
    tap.init(endpoint=fleet.endpoint)
    latest(fleet, lambda found: found[-1].model)
    nvml.nvmlDeviceGetUUID = nvml.nvmlDeviceGetMemoryInfo = fail
    nvml.xids.append((2, 79))
    found = latest(fleet, lambda found: found[2].xids)
    assert [[xid.code for xid in gpu.xids] for gpu in found] == [[], [], [79]]
    (record,) = fleet.wait_for(lambda: fleet.logs)
    assert record.severity_text == "ERROR"
    assert record.body.string_value == "GPU error Xid 79: fallen off the bus"
    assert attributes(record)[names.FINGERPRINT] == ["xid", "79"]
    assert attributes(record)[names.GPU_ID] == "GPU-c"


def test_a_driver_that_hangs_does_not_stop_heartbeats(nvml, fleet):
    hung, recovered = threading.Event(), threading.Event()
    nvml.nvmlDeviceGetTemperature = lambda *arguments: (hung.set(), recovered.wait(30), 60)[-1]
    tap.init(endpoint=fleet.endpoint)
    assert hung.wait(20)
    seen = len(fleet.heartbeats)
    fleet.wait_for(lambda: len(fleet.heartbeats) > seen + 2)
    recovered.set()

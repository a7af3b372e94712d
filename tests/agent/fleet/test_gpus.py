import sys
import threading
from types import SimpleNamespace

import pytest

import tensortap as tap
from tensortap._base import gpus
from tensortap.engines.engine import start_agent
from tensortap.fleet import gpu_health
from tensortap_proto import attributes as names
from tests.support.nvml import GPUS, LOST, VARIABLES, NVMLError, fail, fake_nvml
from tests.support.otlp_sink import attributes


@pytest.fixture
def nvml(monkeypatch):
    for name in VARIABLES:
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
    (gpu,) = latest(fleet, lambda found: found[0].temperature_celsius)
    assert (gpu.uuid, gpu.model, gpu.temperature_celsius) == ("GPU-b", "H100", 61)
    assert (gpu.memory_used_bytes, gpu.memory_total_bytes) == (3 << 30, 80 << 30)
    assert (gpu.ecc_corrected, gpu.ecc_uncorrected) == (7, 1)
    assert (gpu.index, gpu.readings[-1].sm_clock_mhz) == (1, 1755)
    assert [(one.pid, one.used_bytes) for one in gpu.processes] == [(4242, 3 << 30)]
    assert nvml.registered == {"GPU-b"}


def test_what_a_gpu_cannot_tell_is_left_out(nvml, fleet):
    nvml.nvmlDeviceGetTotalEccErrors = nvml.nvmlEventSetCreate = fail
    tap.init(endpoint=fleet.endpoint)
    found = latest(fleet, lambda found: found[-1].temperature_celsius)
    assert [gpu.uuid for gpu in found] == GPUS
    assert found[0].HasField("temperature_celsius")
    assert not found[0].HasField("ecc_corrected")
    assert [check.name for check in fleet.heartbeats[-1].checks] == ["xids"]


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


def watched(fleet, expected):
    """Wait until just these GPUs have readings."""

    def read(found):
        return [gpu.uuid for gpu in found if gpu.temperature_celsius] == expected

    return latest(fleet, lambda found: len(found) == len(expected) and read(found))


def reported(fleet):
    assert tap.shutdown(20)
    return [
        (log.severity_text, int(log.body.string_value.split("Xid ")[1].split(":")[0]), gpu)
        for log in fleet.logs
        if (gpu := attributes(log).get(names.GPU_ID))
    ]


def test_an_applications_xid_is_one_warning_and_no_flood_pushes_out_a_fault(nvml, fleet):
    tap.init(endpoint=fleet.endpoint)
    watched(fleet, GPUS)
    applications = (13, 31, 43, 45, 68, 109)
    nvml.xids.extend([(1, 79), *[(1, 94)] * 9, *[(0, code) for code in applications] * 9])
    fleet.wait_for(lambda: not nvml.xids and fleet.heartbeats)
    records = reported(fleet)
    found = fleet.heartbeats[-1].gpus
    assert [[xid.code for xid in gpu.xids] for gpu in found] == [[], [79, 94], []]
    assert [each for each in records if each[2] == "GPU-a"] == [
        ("WARNING", code, "GPU-a") for code in applications
    ]


@pytest.mark.parametrize("with_event", [False, True])
def test_a_lost_gpu_is_reported_once_and_the_others_are_still_read(with_event, nvml, fleet):
    tap.init(endpoint=fleet.endpoint)
    watched(fleet, GPUS)
    nvml.errors[1] = LOST
    nvml.xids.extend([(1, 79)] * with_event)
    found = latest(fleet, lambda found: found[1].xids and not found[1].temperature_celsius)
    assert [gpu.temperature_celsius for gpu in found] == [61, 0, 61]
    assert [gpu.index for gpu in found] == [0, 1, 2]
    assert reported(fleet) == [("ERROR", 79, "GPU-b")]


def test_a_loss_that_only_the_wait_for_events_tells_of_is_reported(nvml, fleet, monkeypatch):
    def wait(events, timeout):
        raise NVMLError(LOST)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    nvml.nvmlEventSetWait = wait
    tap.init(endpoint=fleet.endpoint)
    latest(fleet, lambda found: found[0].xids)
    assert reported(fleet) == [("ERROR", 79, "GPU-c")]


def test_a_gpu_that_does_not_answer_costs_only_itself(nvml, fleet):
    nvml.errors[0] = LOST
    tap.init(endpoint=fleet.endpoint)
    assert watched(fleet, GPUS[1:])


def test_the_xid_that_ends_a_worker_is_not_lost(nvml, fleet, monkeypatch):
    monkeypatch.setattr(gpu_health, "_POLL", 600)
    monkeypatch.setattr("tensortap.fleet.services._LAST_XIDS_TIME", 10)
    tap.init(endpoint=fleet.endpoint)
    watched(fleet, GPUS)
    nvml.xids.append((0, 48))
    assert reported(fleet) == [("ERROR", 48, "GPU-a")]


def test_a_mig_instance_gets_its_own_xids_and_those_of_the_whole_gpu(nvml, fleet, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", nvml := fake_nvml(mig=["MIG-x", "MIG-y"]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-y")
    tap.init(endpoint=fleet.endpoint)
    watched(fleet, ["MIG-y"])
    nvml.xids.extend([(0, 48, 0, 0), (0, 94, 1, 0), (0, 95)])
    latest(fleet, lambda found: len(found[0].xids) == 2)
    assert reported(fleet) == [("ERROR", 94, "MIG-y"), ("ERROR", 95, "MIG-y")]


def test_a_worker_narrows_its_watch_to_the_gpus_that_it_probes(nvml, fleet):
    tap.init(endpoint=fleet.endpoint)
    watched(fleet, GPUS)
    gpus.note_probed(SimpleNamespace(uuid="c"))
    watched(fleet, ["GPU-c"])
    nvml.xids.extend([(0, 48), (2, 74)])
    latest(fleet, lambda found: found[0].xids)
    assert reported(fleet) == [("ERROR", 74, "GPU-c")]


@pytest.mark.parametrize(
    ("given", "probed", "expected"), [(None, "c", "GPU-c"), (None, "ac", None), ("0", "c", "0")]
)
def test_the_probed_gpu_replaces_a_guess(given, probed, expected, nvml, fleet, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    tap.init(endpoint=fleet.endpoint, resource={names.GPU_ID: given})
    watched(fleet, ["GPU-b"])
    gpus.probed.update(f"GPU-{letter}" for letter in probed)
    watched(fleet, sorted(gpus.probed))
    tap.capture_exception(ValueError("late"))
    assert tap.shutdown(20)
    assert fleet.resources[-1].get(names.GPU_ID) == expected


@pytest.mark.parametrize("started_by_program", [False, True])
def test_in_an_engine_only_a_rank_watches_a_gpu(started_by_program, nvml, fleet, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", fleet.endpoint)
    if started_by_program:
        tap.init()
    start_agent("vllm", {})
    watched(fleet, [])
    start_agent("vllm", {names.RANK: 1, names.GPU_ID: "GPU-b"})
    watched(fleet, ["GPU-b"])
    tap.capture_exception(ValueError("late"))
    assert tap.shutdown(20)
    assert fleet.resources[-1][names.GPU_ID] == "GPU-b"


def test_a_driver_that_hangs_does_not_stop_heartbeats(nvml, fleet):
    hung, recovered = threading.Event(), threading.Event()
    nvml.nvmlDeviceGetTemperature = lambda *arguments: (hung.set(), recovered.wait(30), 60)[-1]
    tap.init(endpoint=fleet.endpoint)
    assert hung.wait(20)
    seen = len(fleet.heartbeats)
    fleet.wait_for(lambda: len(fleet.heartbeats) > seen + 2)
    recovered.set()

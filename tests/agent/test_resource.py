import socket
import sys

import pytest

import tensortap as tap
from tensortap._base import guard
from tensortap_proto import attributes as names
from tests.support.nvml import LOST, NO_PERMISSION, VARIABLES, fail, fake_nvml


@pytest.fixture
def nvml(monkeypatch):
    module = fake_nvml()
    monkeypatch.setitem(sys.modules, "pynvml", module)
    return module


@pytest.fixture
def resource(sink, monkeypatch):
    """Returns the resource that arrives from an agent with these variables."""
    pods = ("K8S_POD_NAME", "POD_NAME", "KUBERNETES_SERVICE_HOST")
    for name in (*pods, *VARIABLES):
        monkeypatch.delenv(name, raising=False)

    def resource(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        tap.init(endpoint=sink.endpoint)
        tap.begin("op", "any").end()
        assert tap.shutdown(20)
        return sink.resources[-1]

    return resource


def test_the_pod_is_named_only_in_kubernetes_and_settings_beat_detection(resource):
    assert names.POD_NAME not in resource()
    assert resource(KUBERNETES_SERVICE_HOST="set")[names.POD_NAME] == socket.gethostname()
    assert resource(POD_NAME="llm-0")[names.POD_NAME] == "llm-0"
    assert resource(OTEL_RESOURCE_ATTRIBUTES=f"{names.POD_NAME}=mine")[names.POD_NAME] == "mine"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"LOCAL_RANK": "1"}, "GPU-b"),
        ({"LOCAL_RANK": "3"}, None),
        ({"CUDA_VISIBLE_DEVICES": "2", "LOCAL_RANK": "5"}, "GPU-c"),
        ({"CUDA_VISIBLE_DEVICES": "2, 0", "SLURM_LOCALID": "1"}, "GPU-a"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-b"}, "GPU-b"),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, None),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
        ({"CUDA_VISIBLE_DEVICES": "-1,1"}, None),
        ({"CUDA_VISIBLE_DEVICES": "7"}, None),
        ({"CUDA_VISIBLE_DEVICES": "1,7,2"}, "GPU-b"),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}, None),
        ({"SLURM_LOCALID": "0"}, None),
        ({"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "1"}, None),
        ({"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "3(x2)"}, "GPU-a"),
        ({"SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "3,2"}, None),
        ({"SLURM_LOCALID": "1", "SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=3"}, None),
        ({"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "1", "LOCAL_RANK": "2"}, "GPU-c"),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, None),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, "GPU-a"),
        ({"LOCAL_RANK": "0", "OTEL_RESOURCE_ATTRIBUTES": "hw.id=GPU-c"}, "GPU-c"),
    ],
)
def test_a_gpu_is_named_only_when_it_is_certain(variables, expected, nvml, resource):
    found = resource(**variables)
    assert found.get(names.GPU_ID) == expected
    if expected:
        assert (found[names.GPU_MODEL], found[names.GPU_DRIVER]) == ("H100", "570.1")


@pytest.mark.parametrize(
    ("host", "variables", "expected"),
    [
        ({"models": ["T4", "H100", "H100"]}, {"CUDA_VISIBLE_DEVICES": "0"}, None),
        ({"models": ["T4", "H100", "H100"]}, {"LOCAL_RANK": "1"}, None),
        (
            {"models": ["T4", "H100", "H100"]},
            {"LOCAL_RANK": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
            "GPU-b",
        ),
        ({"errors": {0: NO_PERMISSION}}, {"CUDA_VISIBLE_DEVICES": "0"}, "GPU-b"),
        ({"errors": {0: NO_PERMISSION, 1: NO_PERMISSION}}, {}, "GPU-c"),
        ({"errors": {1: LOST}}, {"CUDA_VISIBLE_DEVICES": "0"}, "GPU-a"),
        ({"errors": {1: LOST}}, {"CUDA_VISIBLE_DEVICES": "2"}, None),
        ({"errors": {1: LOST}}, {"CUDA_VISIBLE_DEVICES": "GPU-c"}, "GPU-c"),
        ({"uuids": ["GPU-a1", "GPU-b1", "GPU-b2"]}, {"CUDA_VISIBLE_DEVICES": "GPU-a"}, "GPU-a1"),
        ({"uuids": ["GPU-a1", "GPU-b1", "GPU-b2"]}, {"CUDA_VISIBLE_DEVICES": "GPU-b"}, None),
        ({"mig": ["MIG-x", "MIG-y"]}, {"CUDA_VISIBLE_DEVICES": "MIG-y"}, "MIG-y"),
        ({"mig": ["MIG-x", "MIG-y"]}, {"CUDA_VISIBLE_DEVICES": "1"}, None),
        ({"mig": ["MIG-x", "MIG-y"]}, {"OTEL_RESOURCE_ATTRIBUTES": "hw.id=GPU-y"}, "MIG-y"),
        (
            {"mig": ["MIG-x", "MIG-y"]},
            {"OTEL_RESOURCE_ATTRIBUTES": "hw.id=GPU-a", "CUDA_VISIBLE_DEVICES": "MIG-y"},
            "MIG-y",
        ),
        ({"mig": ["MIG-x"], "uuids": ["GPU-a"]}, {}, "MIG-x"),
    ],
)
def test_cudas_numbers_are_not_taken_for_nvmls(host, variables, expected, resource, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", fake_nvml(**host))
    assert resource(**variables).get(names.GPU_ID) == expected


def test_neither_a_missing_driver_nor_broken_bindings_stop_init(nvml, resource):
    nvml.nvmlInit = fail
    assert names.GPU_ID not in resource(LOCAL_RANK="0")
    del nvml.nvmlInit
    assert names.GPU_ID not in resource()
    assert "nvmlInit" in guard.guard.swallowed.pop()


def test_the_defaults_and_the_detectors_are_those_of_opentelemetry(resource):
    plain = resource()
    assert plain[names.SERVICE_NAME].startswith("unknown_service:")
    assert plain["telemetry.sdk.language"] == "python"
    assert "process.runtime.name" not in plain
    assert "process.runtime.name" in resource(OTEL_EXPERIMENTAL_RESOURCE_DETECTORS="process")

"""A GPU kernel that is wrong, or cannot run, is turned off where users see it."""

import sys
import types

import pytest
import torch

import tensortap as tap
from tensortap.integrations.pytorch import parameters, plan
from tensortap.tensors import runner
from tensortap.tensors.checksums import scan
from tensortap.tensors.probes import devices, layout
from tensortap_proto.fleet_pb2 import Check
from tests.tensors.fake_gpu import FakeGpu
from tests.tensors.models import batch, changed_weights, described, net, titles


@pytest.fixture(autouse=True)
def _all_seems_to_be_on_a_gpu(monkeypatch):
    def place(storage, device, *rest):
        return scan.Place(storage, "cuda:0", *rest)

    dtypes = plan.Plan.dtypes
    monkeypatch.setattr(parameters, "Place", place)
    monkeypatch.setattr(runner, "view_of", lambda x: layout.view_of(x)._replace(device="cuda:0"))
    monkeypatch.setattr(plan.Plan, "dtypes", lambda self: {"cuda:0": dtypes(self)["cpu"]})
    monkeypatch.setattr("tensortap.integrations.pytorch.sites.new_tag", lambda _: torch.empty(1))


@pytest.fixture
def gpu(monkeypatch):
    gpu = FakeGpu()
    for module in (devices, scan):
        monkeypatch.setattr(module, "open_driver", lambda _: gpu)
    return gpu


def impaired(watch):
    kernels = ("probes", "checksums")
    checks = {check.name: check for check in watch._runner.checks() if check.name in kernels}
    return {name: check.reason for name, check in checks.items() if check.state != Check.ON}


def spoil(gpu, kernel, argument, change):
    sound = getattr(gpu, kernel)

    def launch(*arguments):
        sound(*arguments[:argument], change(arguments[argument]), *arguments[argument + 1 :])

    setattr(gpu, kernel, launch)


def does_not_compile(_):
    raise RuntimeError("def kernel():\nno such instruction")


def test_sound_kernels_are_on(agent, gpu):
    with tap.watch(net()) as watch:
        assert impaired(watch) == {}
    assert list(gpu.kernels.faults.values()) == [""] * 4


@pytest.mark.parametrize(
    ("kernel", "argument", "change", "off", "reason"),
    [
        ("checksum", 2, lambda stop: stop - 1, ["checksums"], "failed its known-answer test"),
        ("checksum", 2, does_not_compile, ["checksums"], "(RuntimeError: no such instruction)"),
        ("probe", 4, lambda tick: 0, ["probes"], "failed its known-answer test"),
        ("configure", 1, lambda rows: rows + 1, ["probes"], "failed its known-answer test"),
        ("collect", 2, lambda seal: 0, ["probes", "checksums"], "failed its known-answer test"),
    ],
)
def test_a_faulty_kernel_is_off_from_the_start_and_the_others_work(
    agent, gpu, caplog, kernel, argument, change, off, reason
):
    spoil(gpu, kernel, argument, change)
    model = net()
    with tap.watch(model) as watch:
        assert list(impaired(watch)) == off
        assert all(text.endswith(reason) for text in impaired(watch).values())
        assert reason in caplog.text
        assert bool(described(watch).weights.digest) == ("checksums" not in off)
        model(batch(nan_rows=[0]))
        gpu.run()
    assert titles(agent) == ([] if "probes" in off else ["NaN in input"])
    assert changed_weights(agent) == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_wrong_variant_turns_off_only_its_dtype(agent, gpu, dtype):
    def misread(view):
        wrong = view.dtype.name == "bfloat16"
        return view._replace(dtype=layout.DTYPES["float16"]) if wrong else view

    spoil(gpu, "probe", 0, misread)
    model = net().to(dtype)
    with tap.watch(model) as watch:
        model(batch(nan_rows=[0]).to(dtype))
        gpu.run()
        assert bool(impaired(watch)) == (dtype == torch.bfloat16)
    assert titles(agent) == ([] if dtype == torch.bfloat16 else ["NaN in input"])


@pytest.mark.parametrize(
    ("triton", "reason"),
    [(None, "Triton is missing"), (types.SimpleNamespace(__version__="3.3.1+git0"), "is 3.3.1")],
)
def test_without_a_triton_that_serves_the_model_runs_and_the_checks_say_why(
    agent, monkeypatch, triton, reason
):
    model = net()
    monkeypatch.setitem(sys.modules, "triton", triton)
    with tap.watch(model) as watch:
        assert model(batch()).shape == (4, 5)
        assert [reason in text for text in impaired(watch).values()] == [True, True]

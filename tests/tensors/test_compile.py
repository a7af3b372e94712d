import functools

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.tensor import init_device_mesh, parallel

import tensortap as tap
from tensortap_proto import attributes as names
from tests.tensors.models import WIDTH, Block, batch, corrupted, net, summaries, titles


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def whole_model(model, **options):
    return torch.compile(model, **options)


def in_place(model, **options):
    model.compile(**options)
    return model


def inside_a_function(model, **options):
    return torch.compile(lambda x: model(x), **options)


@pytest.mark.parametrize(
    ("compile_it", "backend"),
    [
        pytest.param(whole_model, "inductor", marks=pytest.mark.slow),  # a minute of C++
        (whole_model, "aot_eager"),
        (in_place, "aot_eager"),
        (inside_a_function, "aot_eager"),
    ],
)
def test_probes_survive_in_one_graph_that_never_recompiles(agent, compile_it, backend):
    model, x, seen = net(), batch(), []
    expected, graphs = model(x), CompileCounterWithBackend(backend)
    with tap.watch(model, on_anomaly=seen.append, window=900) as watch, torch.inference_mode():
        compiled = compile_it(model, backend=graphs, fullgraph=True)
        for _ in range(3):
            torch.testing.assert_close(compiled(x), expected)
        with corrupted(model, "blocks.2.up.weight"):
            compiled(x)
            compiled(x)
        x[1] = torch.nan
        with watch.step(["a", "b", "c"], live_rows=3):
            compiled(x)
    assert graphs.frame_count == 1
    assert [anomaly.tensor for anomaly in seen] == ["blocks.2", "blocks.2", "input"]
    assert seen[-1].request_ids == ("b",)
    (window,) = summaries(agent)
    assert window.attributes[names.STEPS] == 3
    assert [tensor["count"] for tensor in window.tensors.values()] == [3 * 128] * 4 + [3 * 20]
    assert tap.counters() == {}


def test_the_compiled_wrapper_can_be_watched_before_its_first_call(agent):
    compiled = torch.compile(net(), backend="aot_eager", fullgraph=True, dynamic=True)
    with tap.watch(compiled):
        compiled(batch(3))
        compiled(batch(5, nan_rows=[0]))
    assert titles(agent) == ["NaN in input"]


def test_blocks_compiled_one_by_one_share_their_graph(agent):
    model, graphs = net(), CompileCounterWithBackend("aot_eager")
    with tap.watch(model), corrupted(model, "blocks.2.up.weight"):
        for block in model.blocks:
            block.compile(backend=graphs, fullgraph=True)
        model(batch())
        model(batch())
    assert graphs.frame_count == 1
    assert titles(agent) == ["NaN in blocks.2"] * 2


@pytest.mark.parametrize("compile_it", [in_place, whole_model, inside_a_function])
def test_many_blocks_share_a_graph_that_has_probes_in_it(agent, compile_it):
    model, graphs = net(), CompileCounterWithBackend("aot_eager")
    model.blocks.extend(Block().requires_grad_(False) for _ in range(8))  # past torch's limit
    with tap.watch(model, leaves=True), corrupted(model, "blocks.10.down.weight"):
        blocks = [compile_it(block, backend=graphs, fullgraph=True) for block in model.blocks]
        model.forward = lambda x: functools.reduce(lambda x, block: block(x), blocks, x)
        with torch.no_grad():
            model(batch())
    assert graphs.frame_count == 1
    assert titles(agent) == ["NaN in blocks.10.down"]


@pytest.fixture
def mesh():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("local", [False, True], ids=["DTensor", "local"])
def test_tensor_parallel_layers_run_and_are_checked(agent, mesh, local, compiled):
    model = nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH))
    plan = {
        "0": parallel.ColwiseParallel(use_local_output=local),
        "1": parallel.RowwiseParallel(use_local_output=local),
    }
    parallel.parallelize_module(model, mesh, plan)
    with tap.watch(model, checksums=False), torch.no_grad():
        for weight in model.parameters():
            weight.to_local().fill_(0.1)  # A fake group scatters nothing.
        run = whole_model(model, backend="aot_eager", fullgraph=True) if compiled else model
        run(batch())
        model[1].weight.to_local().fill_(torch.nan)
        run(batch())
    assert titles(agent) == ["NaN in 1"]
    assert list(summaries(agent)[0].tensors) == ["0", "1", "output"]
    assert tap.counters() == {}


@pytest.mark.parametrize("kind", ["subclass", "jagged", "vmap"])
def test_unusual_tensors_do_not_make_a_compiled_model_raise(agent, kind):
    from torch.testing._internal.two_tensor import TwoTensor

    model, x = nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh()), batch(nan_rows=[1])
    if kind == "subclass":
        x = TwoTensor(x, x.clone())
    elif kind == "jagged":
        x = torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged)
    run = torch.vmap(lambda x: model(x)) if kind == "vmap" else model
    with tap.watch(model), torch.no_grad():
        assert torch.compile(run, backend="aot_eager", fullgraph=True)(x).size(-1) == 8
    assert titles(agent) == (["NaN in input"] if kind == "jagged" else [])


@pytest.mark.parametrize("old_torch", [False, True])
def test_probes_are_compiled_but_not_exported(agent, monkeypatch, old_torch):
    model = net()
    if old_torch:
        from tensortap.integrations.pytorch import compiled

        monkeypatch.setattr(compiled, "_torch_is_exporting", None)
    with tap.watch(model):
        exported = torch.export.export(model, (batch(),), strict=True)
        whole_model(model, backend="eager", fullgraph=True)(batch(nan_rows=[0]))
    assert "tensortap" not in exported.graph_module.code
    assert titles(agent) == ["NaN in input"]


def test_a_watch_attached_after_compiling_says_so(agent, caplog):
    model = net()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    compiled(batch())
    with tap.watch(model, name="late"):
        compiled(batch())
        compiled(batch())
    assert caplog.text.count("no layer probe of 'late' fired") == 1
    assert tap.counters()["tensors.steps_without_probes"] == 2


def test_compiled_probes_do_nothing_after_close(agent):
    model = net()
    compiled = inside_a_function(model, backend="aot_eager", fullgraph=True)
    with tap.watch(model):
        compiled(batch())
    compiled(batch(nan_rows=[0]))
    assert titles(agent) == []


def test_observe_works_in_compiled_code(agent):
    graphs = CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=graphs, fullgraph=True)
    def logarithm(x):
        tap.observe("log", y := x.log())
        return y + 1

    logarithm(torch.ones(3))
    logarithm(-torch.ones(3))
    assert graphs.frame_count == 1
    assert summaries(agent)[0].tensors["log"]["zeros"] == 3
    assert titles(agent) == ["NaN in log"]

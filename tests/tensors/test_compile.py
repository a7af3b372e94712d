import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tensortap as tap
from tensortap_proto import attributes as names
from tests.tensors.models import batch, corrupted, net, summaries, titles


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
        (whole_model, "inductor"),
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
    assert [anomaly.tensor for anomaly in seen] == ["blocks.2", "blocks.2", "blocks.0"]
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
    assert titles(agent) == ["NaN in blocks.0"]


def test_blocks_compiled_one_by_one_share_their_graph(agent):
    model, graphs = net(), CompileCounterWithBackend("aot_eager")
    with tap.watch(model), corrupted(model, "blocks.2.up.weight"):
        for block in model.blocks:
            block.compile(backend=graphs, fullgraph=True)
        model(batch())
        model(batch())
    assert graphs.frame_count == 1
    assert titles(agent) == ["NaN in blocks.2"] * 2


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

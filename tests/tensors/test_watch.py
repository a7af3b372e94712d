"""What a watch probes and sends, and that it leaves the model as it was."""

import contextvars
import copy
import dataclasses
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

import tensortap as tap
from tensortap.testing import record
from tensortap_proto import attributes as names
from tests.support.memory import is_freed
from tests.tensors.models import anomalies, batch, corrupted, hooks_on, net, summaries, titles

BLOCKS = [f"blocks.{n}" for n in range(4)]


@pytest.mark.parametrize("later_scale", [0.5, 5])  # nothing new to learn from later steps, or much
def test_healthy_steps_fold_into_one_span_of_blocks_and_outputs(agent, later_scale):
    model, inputs = net(), [batch() * (1 if n < 20 else later_scale) for n in range(40)]
    with tap.watch(model, name="net", version=3):
        outputs = torch.stack([model(x) for x in inputs])
    (window,) = summaries(agent)
    assert window.attributes == {
        names.MODEL_NAME: "net",
        names.MODEL_VERSION: "3",
        names.STEPS: 40,
        names.STEP_KIND: "up to 32 values a row",
    }
    assert list(window.tensors) == [*BLOCKS, "output"]
    output = window.tensors["output"]
    assert (output["min"], output["max"]) == (outputs.min(), outputs.max())
    assert output["count"] == outputs.numel()
    assert output["mean"] == pytest.approx(outputs.mean().item(), rel=1e-4)
    assert output["l2norm"] == pytest.approx(outputs.norm().item() / 40**0.5, rel=1e-5)
    assert anomalies(agent) == []


def test_a_window_goes_out_with_no_further_step(sink, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    tap.init(endpoint=sink.endpoint)
    model = net()
    with tap.watch(model, window=0.05):
        model(batch())
        sink.wait_for(lambda: sink.named("tensor.stats"))
    tap.shutdown()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"modules": ["blocks.[02].up"]}, ["blocks.0.up", "blocks.2.up", "output"]),
        ({"modules": "head"}, ["head", "output"]),
        (
            {"leaves": True},
            ["stem"]
            + [block + leaf for block in BLOCKS for leaf in (".up", ".act", ".down", "")]
            + ["head", "output"],
        ),
    ],
)
def test_options_choose_the_layers(agent, options, expected):
    model = net()
    with tap.watch(model, **options):
        model(batch())
    assert list(summaries(agent)[0].tensors) == expected


def test_a_model_without_blocks_has_its_children_probed(agent):
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 2))
    with tap.watch(model), torch.inference_mode():
        model(torch.randn(50, 3))
    tensors = summaries(agent)[0].tensors
    assert list(tensors) == ["0", "1", "2", "output"]
    assert tensors["0"]["min"] < 0 == tensors["1"]["min"]


def test_what_computes_a_weight_is_no_block(agent):
    model = net()
    nn.utils.parametrizations.weight_norm(model.head)
    with tap.watch(model):
        model(batch())
    assert list(summaries(agent)[0].tensors) == [*BLOCKS, "output"]


def test_every_nth_step_is_checked_with_the_chosen_statistics(agent):
    model = net()
    with tap.watch(model, every=3, statistics=["count"]):
        for _ in range(7):
            model(batch(1))
    (window,) = summaries(agent)
    assert window.attributes[names.STEPS] == 3
    assert window.tensors["output"]["count"] == 15
    assert "min" not in window.tensors["output"]
    assert tap.counters() == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modules": ["blcks.*"]}, r"no module matches 'blcks\.\*'; names look like blocks\.0"),
        ({"every": 0}, "every must be"),
        ({"explosion": 0.5}, "explosion must be"),
        ({"overflow": 2}, "overflow must be"),
        ({"window": 0}, "window must be"),
    ],
)
def test_a_bad_option_is_named_and_leaves_no_hook(options, message):
    model = net()
    with pytest.raises(ValueError, match=message):
        tap.watch(model, **options)
    assert hooks_on(model) == 0


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extras: dict


class Nested(nn.Module):
    def forward(self, x):
        extras = {"ids": x.long(), "pair": (None, x * 2), "cache": (x,), "opaque": object()}
        return Result(x + 1, extras)


def test_activations_are_found_in_tuples_dicts_and_dataclasses(agent):
    model = Nested()
    with tap.watch(model):
        model(torch.ones(2))
    tensors = summaries(agent)[0].tensors
    assert list(tensors) == ["output.scores", "output.extras.pair[1]"]
    assert tap.counters() == {}


def test_outputs_and_gradients_are_unchanged(agent):
    def run():
        x = torch.ones(2, 32, requires_grad=True)
        output = model(x)
        output.sum().backward()
        return output, x.grad

    model = net()
    before = run()
    with tap.watch(model, leaves=True):
        assert all(map(torch.equal, run(), before))


def test_copies_and_pickles_work_and_are_not_watched(agent):
    model, x = net(), batch()
    with tap.watch(model):
        for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.equal(clone(x), model(x))
            clone(batch(nan_rows=[0]))
    assert summaries(agent)[0].attributes[names.STEPS] == 2
    assert anomalies(agent) == []


def test_close_leaves_no_hook_even_after_an_anomaly(agent):
    model = net()
    watch = tap.watch(model)
    standing = hooks_on(model)
    with corrupted(model, "blocks.1.up.weight"):
        model(batch())
        model(batch())
    assert hooks_on(model) > standing
    watch.close()
    watch.close()
    assert hooks_on(model) == 0
    with watch.step(["late"]):
        model(batch(nan_rows=[0]))
    assert len(anomalies(agent)) == 2


def test_a_watch_records_only_while_the_agent_runs(sink):
    model, seen = net(), []
    with tap.watch(model, on_anomaly=seen.append):
        model(batch(nan_rows=[0]))
        assert seen == []
        tap.init(endpoint=sink.endpoint)
        model(batch(nan_rows=[0]))
        tap.shutdown()
    assert len(seen) == len(sink.named("tensor.stats")) == 1


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_call_that_raises_is_still_checked_and_so_is_the_next(agent, error):
    def fail(*_):
        handle.remove()
        raise error

    model = net()
    handle = model.head.register_forward_pre_hook(fail)
    with tap.watch(model):
        with corrupted(model, "blocks.1.up.weight"), pytest.raises(error):
            model(batch())
        model(batch())
    assert titles(agent) == ["NaN in blocks.1"]
    assert summaries(agent)[0].attributes[names.STEPS] == 1


def test_an_exception_that_leaves_a_step_names_its_requests_and_model_and_counts_once():
    with record() as telemetry, tap.watch(net(), name="net") as watch:
        with pytest.raises(IndexError), tap.event("op", "batch"), watch.step(["a", "b"]):
            raise IndexError("index out of range in self")
        (error,) = telemetry.errors
    assert (error.request_ids, error.model) == (("a", "b"), "net")


def test_steps_that_overlap_on_threads_keep_their_own_requests(agent):
    def serve(name, nan_rows):
        with watch.step([f"{name}0", f"{name}1"]):
            model(batch(2, nan_rows=nan_rows))
            together.wait()

    model, seen, together = net(), [], threading.Barrier(3)
    with tap.watch(model, on_anomaly=seen.append) as watch:
        jobs = [("a", []), ("b", [1]), ("c", [])]
        threads = [threading.Thread(target=serve, args=job) for job in jobs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [anomaly.request_ids for anomaly in seen] == [("b1",)]
    assert summaries(agent)[0].attributes[names.STEPS] == 2


def test_a_call_that_skips_the_models_own_hooks_is_one_step(agent):
    model = net()
    with tap.watch(model):
        model.forward(batch())
        model.forward(batch(nan_rows=[0]))
    assert titles(agent) == ["NaN in the input of stem"]
    (window,) = summaries(agent)
    assert (list(window.tensors), window.attributes[names.STEPS]) == (["stem", *BLOCKS, "head"], 1)


def test_a_task_that_outlives_the_step_it_began_in_is_still_checked(agent):
    model = net()
    with tap.watch(model) as watch:
        with watch.step(["first"]):
            model(batch())
            inherited = contextvars.copy_context()
        inherited.run(model, batch(nan_rows=[0]))
        inherited.run(tap.observe, "x", batch(nan_rows=[0]))
    assert titles(agent) == ["NaN in input", "NaN in x"]


def test_a_watch_does_not_keep_its_model_alive(agent):
    model = net()
    watch, alive = tap.watch(model), weakref.ref(model.blocks[0].up.weight)
    model(batch(nan_rows=[0]))
    model(batch(nan_rows=[0]))
    del model
    assert is_freed(alive)
    watch.close()


def test_nested_tensors_of_a_transformer_encoder_are_checked(agent):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model, padding = nn.TransformerEncoder(layer, 3).eval(), torch.tensor([[0, 0], [0, 1]]).bool()
    with tap.watch(model), torch.no_grad(), corrupted(model, "layers.1.linear1.weight"):
        model(torch.ones(2, 2, 8), src_key_padding_mask=padding)
    assert titles(agent) == ["NaN in layers.1"]


def test_an_async_callback_is_refused():
    async def abort(anomaly):
        pass

    with pytest.raises(TypeError, match="plain function"):
        tap.watch(net(), on_anomaly=abort)


def test_a_layer_whose_output_changes_form_is_read_right_each_time(agent):
    model, wide = nn.Sequential(nn.Identity()), torch.arange(12.0).reshape(3, 4)
    inputs = [wide, wide + 1, wide[:2], wide.long(), wide.T.contiguous().T, wide[:, ::2], wide[:0]]
    with tap.watch(model):
        for x in inputs * 2:
            model(x)
    layer = summaries(agent)[0].tensors
    everything = torch.cat([x.flatten().float() for x in inputs if x.dtype == torch.float32])
    assert layer["0"]["count"] == 2 * everything.numel()
    assert layer["0"]["mean"] == pytest.approx(everything.mean().item())


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_tracing_a_watched_model_records_none_of_its_probes(agent):
    model, x = net(), batch()
    with tap.watch(model):
        expected = model(x)
        assert torch.equal(torch.jit.trace(model, x)(x), expected)


def test_a_window_gives_a_layers_latest_shape(agent):
    model, wide = nn.Sequential(nn.Identity()), torch.ones(3, 4)
    with tap.watch(model):
        for x in (wide, wide[:, ::2], wide):
            model(x)
    assert summaries(agent)[0].tensors["0"]["shape"] == [3, 4]


def test_warm_up_data_is_ignored(agent):
    model = net()
    with tap.watch(model) as watch:
        with watch.warmup():
            model(batch(nan_rows=[0]))
        model(batch())
    assert anomalies(agent) == []
    assert summaries(agent)[0].attributes[names.STEPS] == 1


def test_an_observation_inside_a_step_is_one_of_its_layers(agent):
    model = net()
    with tap.watch(model) as watch:
        for nan_rows in ([], [1]):
            with watch.step():
                tap.observe("probabilities", model(batch(nan_rows=nan_rows)).softmax(-1))
    assert list(summaries(agent)[0].tensors)[-1] == "probabilities"
    assert titles(agent) == ["NaN in input"]


def test_a_watch_that_never_saw_a_step_says_so(agent):
    tap.watch(net(), name="idle").close()
    assert tap.flush()
    assert "'idle' has seen no step" in agent.logs[0].body.string_value

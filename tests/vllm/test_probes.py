import gc
import weakref

import pytest
import torch

import tensortap as tap
from tensortap_proto import attributes as names
from tests.support.otlp_sink import attributes
from tests.vllm.standin import POISON, Engine, Multimodal

HEALTHY = {"prefill": [5, 6, 7, 8], "decode-1": [9], "decode-2": [4]}
# The worker moves the decodes to the front, so the poison is in row 3.
POISONED = {"prefill": [5, POISON, 7, 8], "decode-1": [9], "decode-2": [4]}
BOTH_MODES = pytest.mark.parametrize("mode", ["1", "layers"])


def anomalies(sink):
    assert tap.flush()
    found = map(attributes, sink.named(names.TENSOR_STATS_SPAN))
    return [one for one in found if names.ANOMALY_KIND in one]


def blame(sink):
    (one,) = anomalies(sink)
    assert one[names.ANOMALY_KIND] == "nan"
    return one[names.ANOMALY_TENSOR], one[names.ANOMALY_REQUEST_IDS], one[names.ANOMALY_ATTRIBUTED]


def window(sink):
    assert anomalies(sink) == []
    span = sink.span(names.TENSOR_STATS_SPAN)
    return attributes(span), {event.name: attributes(event) for event in span.events}


def spoil_logits(engine, row):
    def spoil(module, arguments, logits):
        logits[row, 5] = torch.nan

    engine.worker.get_model().lm_head.register_forward_hook(spoil)


@BOTH_MODES
def test_warm_up_dummy_runs_padding_and_masks_raise_nothing(enable, mode):
    expected = Engine().step(HEALTHY)
    sink = enable(mode)
    engine = Engine()
    for _ in range(3):
        assert engine.step(HEALTHY) == expected
        engine.worker.execute_dummy_batch()
    engine.worker.compile_or_warm_up_model()  # as when the expert group is resized

    summary, tensors = window(sink)
    assert summary[names.STEPS] == 3
    assert (summary[names.MODEL_NAME], summary[names.MODEL_VERSION]) == ("tiny", "v2")
    assert tensors["hidden_states"][names.TENSOR_STATISTICS["padding_nonfinite"]] == 3 * 2 * 8
    assert tensors["logits"][names.TENSOR_SHAPE] == [3, 32]
    assert tensors["logits"][names.TENSOR_STATISTICS["neginf"]] == 0
    assert tap.counters() == {}


def test_by_default_no_module_is_hooked(enable):
    sink = enable()
    engine = Engine()
    engine.step(HEALTHY)
    assert list(window(sink)[1]) == ["hidden_states", "logits"]
    modules = engine.worker.get_model().modules()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in modules)


@pytest.mark.parametrize(("mode", "tensor"), [("1", "hidden_states"), ("layers", "model.layers.1")])
def test_a_nan_is_one_anomaly_in_its_steps_trace_that_names_the_clients_id(enable, mode, tensor):
    sink = enable(mode)
    Engine().step({**POISONED, "prefill": [5, POISON, 7, POISON]})
    assert blame(sink) == (tensor, ["prefill"], True)
    assert anomalies(sink)[0][names.ANOMALY_ROWS] == [3, 5]
    assert sink.span(names.TENSOR_STATS_SPAN).trace_id == sink.span("vllm.step").trace_id


@BOTH_MODES
@pytest.mark.parametrize(("row", "owner"), [(0, "decode-1"), (2, "prefill")])
def test_a_row_of_logits_belongs_to_a_request_and_not_to_a_token(enable, mode, row, owner):
    sink = enable(mode)
    engine = Engine()
    spoil_logits(engine, row)
    engine.step(HEALTHY)
    assert blame(sink) == ("logits", [owner], True)


def test_logits_of_draft_tokens_belong_to_their_request(enable):
    sink = enable()
    engine = Engine()
    spoil_logits(engine, 1)
    engine.step({"a": [5, 6], "b": [7, 8, 9]}, drafts={"a": 1, "b": 2})
    assert blame(sink) == ("logits", ["a"], True)


def test_drafts_beside_a_prefill_get_no_guess_at_a_row_of_logits(enable):
    sink = enable()
    engine = Engine()
    spoil_logits(engine, 1)
    engine.step({"a": [5, 6], "b": [7, 8, 9]}, drafts={"a": 1})
    assert blame(sink) == ("logits", ["a", "b"], False)


def test_adaptive_verification_gets_no_guess_at_a_row(enable):
    sink = enable()
    engine = Engine(runner={"adaptive_verification": object()})
    engine.step({"a": [5, 6], "b": [POISON, 8]}, drafts={"a": 1, "b": 1})
    assert blame(sink) == ("hidden_states", ["a", "b"], False)


@pytest.mark.parametrize(
    ("plain", "given", "named"),
    [
        ("0", "job-0123abcd", "job-0123abcd"),
        ("1", "job-0123abcd", "job-0123abcd"),
        ("0", "1_chatcmpl-77", "chatcmpl-77"),
        ("0", "2026_batch", "2026_batch"),
    ],
)
def test_only_what_vllm_added_to_an_id_is_removed(enable, monkeypatch, plain, given, named):
    monkeypatch.setenv("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", plain)
    sink = enable()
    Engine().step({"other": [5], given: [POISON]})
    assert blame(sink)[1] == [named]


def test_a_pooling_models_hidden_states_are_checked(enable):
    sink = enable()
    Engine(pooling=True).step(POISONED)
    assert blame(sink) == ("hidden_states", ["prefill"], True)


def test_batch_sharded_sampling_says_that_logits_go_unchecked(enable, caplog):
    sink = enable()
    Engine(runner={"batch_sharder": object()}).step(HEALTHY)
    assert list(window(sink)[1]) == ["hidden_states"]
    assert "'logits' check is unavailable" in caplog.text


def test_an_earlier_pipeline_stage_checks_its_layers(enable):
    sink = enable("layers")
    Engine(runner={"is_last_pp_rank": False}).step(POISONED)
    assert blame(sink) == ("model.layers.1", ["prefill"], True)


def test_an_image_encoders_rows_are_not_taken_for_tokens(enable):
    sink = enable("layers")
    Engine(architecture=Multimodal).step(POISONED)
    assert blame(sink) == ("language_model.model.layers.1", ["prefill"], True)


def test_layers_are_probed_although_the_compile_cache_is_warm_and_stay_out_of_it(enable):
    cache = {}
    Engine(compile_cache=cache)
    unprobed = cache["graph"]
    torch.compiler.reset()  # as in a new process

    sink = enable("layers")
    Engine(compile_cache=cache).step(POISONED)
    assert blame(sink) == ("model.layers.1", ["prefill"], True)
    assert cache == {"graph": unprobed}
    torch.compiler.reset()


@pytest.mark.parametrize(
    "parallel",
    [
        {"use_ubatching": True},
        {"use_sequence_parallel_moe": True},
        {"prefill_context_parallel_size": 2},
    ],
)
def test_layers_whose_rows_are_not_the_batchs_are_left_out_with_a_warning(enable, caplog, parallel):
    sink = enable("layers")
    Engine(**parallel).step(POISONED)
    assert blame(sink) == ("hidden_states", ["prefill"], True)
    assert "'layers' check is unavailable" in caplog.text


def test_layers_are_left_out_if_something_turns_the_compile_cache_on_again(
    enable, monkeypatch, caplog
):
    sink = enable("layers")
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "0")
    Engine().step(POISONED)
    assert blame(sink)[0] == "hidden_states"
    assert "compile cache is on" in caplog.text


@BOTH_MODES
def test_the_weights_are_freed_when_the_worker_shuts_down(enable, mode):
    enable(mode)
    engine = Engine()
    engine.step(HEALTHY)
    weight = weakref.ref(engine.worker.get_model().lm_head.weight)
    engine.worker.shutdown()
    gc.collect()
    assert weight() is None

"""What vLLM on a CPU cannot show: padding, drafts, pooling, other kinds of parallelism, and sleep.

The adapter's hooks are attached to a bare worker, whose methods the tests call in vLLM's order.
"""

import enum
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

import tensortap as tap
from tensortap._core import checks, configuration
from tensortap._core.models import registry
from tensortap.engines.engine import Engine
from tensortap.engines.vllm import canary_rank
from tensortap.engines.vllm.canary_core import Turn
from tensortap.engines.vllm.worker import (
    LAYER_HOOKS,
    OLD_RUNNER,
    WEIGHT_HOOKS,
    WorkerAdapter,
)
from tensortap.tensors.checksums import schedule
from tensortap_proto import attributes as names
from tensortap_proto import fleet_pb2
from tests.support.memory import is_freed
from tests.tensors.models import (
    batch,
    changed_weights,
    flip,
    net,
    read_only_in_steps,
    summaries,
)

FlashBackend = type("FlashBackend", (), {})
GraphMode = enum.Enum("GraphMode", "NONE PIECEWISE FULL")
ATTENTION = SimpleNamespace(get_attn_backend=lambda: FlashBackend)
PADDING = 2  # rows, of NaN
TOKENS = {"decode": 1, "prefill": 3}


class Runner:
    batch_sharder = adaptive_verification = execute_model_state = None

    def __init__(self):
        self.model_state = SimpleNamespace(compute_sample_logits=lambda logits: logits)
        self.prepare_inputs = self._dummy_run = self.capture_model = lambda given, *_: given
        self.sample = self.pool = lambda *_: None


class Worker:
    def __init__(self, *, layers=False, model=None, runner=None, lacking=None, **parallel):
        usual = {
            "tensor_parallel_size": 4,
            "pipeline_parallel_size": 1,
            "data_parallel_size": 1,
            "prefill_context_parallel_size": 1,
            "use_ubatching": False,
            "use_sequence_parallel_moe": False,
            "enable_eplb": False,
        }
        self.vllm_config = SimpleNamespace(
            parallel_config=SimpleNamespace(**usual | parallel),
            offload_config=SimpleNamespace(prefetch=SimpleNamespace(offload_group_size=0)),
            cache_config=SimpleNamespace(block_size=16, user_specified_block_size=False),
            compilation_config=SimpleNamespace(static_forward_context={"attn": ATTENTION}),
        )
        self.rank, self.model, self.model_runner = 3, model or net(), runner or Runner()
        idle = {hook.method for hook in WEIGHT_HOOKS + LAYER_HOOKS if hook.owner == "worker"}
        idle |= {"load_model", "compile_or_warm_up_model", "shutdown"}
        vars(self).update({name: Mock(return_value=False) for name in idle - {lacking}})
        WorkerAdapter(self, Engine("vllm", ("tiny", "v2"))).attach(layers=layers)
        self.load_model()
        self.compile_or_warm_up_model()

    def get_model(self):
        return self.model

    def execute_model(self, scheduled, drafts, nan_rows):
        counts = scheduled.num_scheduled_tokens
        total = sum(counts.values())
        inputs = SimpleNamespace(
            req_ids=list(counts),
            num_tokens=total,
            num_draft_tokens=drafts,
            query_start_loc_np=np.cumsum([0, *counts.values(), 0]),
            has_prefill=False,
            num_scheduled_tokens=np.array([*counts.values()], np.int32),
            num_computed_tokens_np=np.full(len(counts), 100, np.int32),
        )
        self.model_runner.prepare_inputs(inputs, None, SimpleNamespace(cg_mode=GraphMode.FULL))
        rows = batch(total + PADDING, nan_rows=[*nan_rows, *range(total, total + PADDING)])
        state = SimpleNamespace(hidden_states=self.model(rows), input_batch=inputs)
        self.model_runner.execute_model_state = state

    def sample_tokens(self, ending, logits):
        runner, state = self.model_runner, self.model_runner.execute_model_state
        if ending == "sample":
            runner.sample(state.hidden_states, state.input_batch)
            runner.model_state.compute_sample_logits(logits).fill_(-torch.inf)  # as masks do
        elif ending == "pool":
            runner.pool()

    def step(self, tokens=TOKENS, *, drafts=0, nan_rows=(), nan_logits=(), ending="sample"):
        scheduled = SimpleNamespace(
            num_scheduled_tokens=tokens, scheduled_new_reqs=[], finished_req_ids=set()
        )
        self.execute_model(scheduled, drafts, nan_rows)
        self.sample_tokens(ending, batch(len(tokens) + drafts, nan_rows=nan_logits))


@pytest.fixture
def start(agent, vllm_settings):
    started = []
    yield lambda **options: started.append(Worker(**options)) or started[-1]
    for worker in started:
        worker.shutdown()


def blame(sink):
    (one,) = (summary.attributes for summary in summaries(sink, anomalous=True))
    return one[names.ANOMALY_TENSOR], one[names.ANOMALY_REQUEST_IDS], one[names.ANOMALY_ATTRIBUTED]


def unavailable():
    return {one.name for one in checks.with_noted([]) if one.state == one.UNAVAILABLE}


def test_a_preempted_request_is_counted_once_as_it_resumes(start):
    worker = start()
    worker.step()
    worker.step()
    for tokens, preempted in (({"decode": 1}, {"prefill"}), (TOKENS, None), (TOKENS, set())):
        scheduled = SimpleNamespace(scheduled_new_reqs=[], finished_req_ids=set())
        scheduled.num_scheduled_tokens, scheduled.preempted_req_ids = tokens, preempted
        worker.execute_model(scheduled, 0, ())
        worker.sample_tokens("sample", batch(len(tokens)))
    registry.watches()[0].describe(model := fleet_pb2.Model(), sent=())
    assert sum(one.preemptions for one in (*model.step_times.past, *model.step_times.recent)) == 1


def test_a_canarys_batches_are_read_between_steps_and_count_as_none(
    agent, vllm_settings, monkeypatch
):
    def ask(**canary):
        scheduled = SimpleNamespace(scheduled_new_reqs=[], finished_req_ids=set(), **canary)
        scheduled.num_scheduled_tokens = {"a": 2}
        worker.execute_model(scheduled, 0, ())
        worker.sample_tokens("sample", batch(1))
        return drawn.sampled_token_ids.item()

    def sample(*_):
        drawn.sampled_token_ids.zero_()
        return (drawn,)

    def attach(adapter, **options):
        canary_rank.CanaryReader(adapter._worker, adapter._engine).attach(layers=False)
        attach_adapter(adapter, **options)

    attach_adapter, drawn = WorkerAdapter.attach, SimpleNamespace(sampled_token_ids=torch.ones(1))
    monkeypatch.setattr(WorkerAdapter, "attach", attach)
    monkeypatch.setattr(canary_rank, "is_possible", lambda config: True)
    monkeypatch.setattr(canary_rank, "_coarsest", lambda config: "float32")
    runner = type("OnGpu", (Runner,), {"__module__": canary_rank.RUNNER})()
    runner.sample, runner.model = sample, SimpleNamespace(compute_logits=lambda rows: rows)
    worker = Worker(runner=runner)
    hooked = worker.sample_tokens, runner.sample
    turn = Turn("canary", [1, 2, 3, 4], is_text=False, rows=2)
    for _ in range(2):
        assert [ask(tensortap_canary=turn), ask()] == [3, 0]  # Only the canary's token is forced.
        assert (worker.sample_tokens, runner.sample) == hooked
    assert (registry.watches()[0].steps, unavailable()) == (2, set())
    worker.shutdown()


def test_the_chosen_back_end_is_reported_and_a_block_size_that_may_yet_change_is_not(start):
    start()
    assert configuration.noted == {
        "vllm.attention.chosen_backends": "FlashBackend",
        "vllm.cache.block_size": "None",
    }


@pytest.mark.parametrize("layers", [False, True])
def test_padding_masks_and_dummy_runs_raise_nothing(start, agent, layers):
    runner = Runner()
    runner._dummy_run = runner.capture_model = lambda: worker.model(batch(2, nan_rows=[0, 1]))
    worker = start(layers=layers, runner=runner)
    for dummy_run in (runner._dummy_run, runner.capture_model):
        worker.step()
        dummy_run()
    assert summaries(agent, anomalous=True) == []
    assert sum(one.attributes[names.STEPS] for one in summaries(agent)) == 2
    assert tap.counters() == {}


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"nan_logits": [1]}, ("logits", ["b"], True)),
        ({"nan_logits": [1], "drafts": 3}, ("logits", ["a"], True)),  # a row for each token
        ({"nan_logits": [1], "drafts": 1}, ("logits", ["a", "b"], False)),  # beside a prefill
        ({"nan_rows": [2], "ending": "pool"}, ("hidden_states", ["b"], True)),
    ],
)
def test_a_bad_row_names_its_request_where_that_is_known(start, agent, step, expected):
    start().step({"a": 2, "b": 3}, **step)
    assert blame(agent) == expected


def test_adaptive_verification_gets_no_guess_at_a_row(start, agent):
    worker = start()
    worker.model_runner.adaptive_verification = object()
    worker.step({"a": 2, "b": 2}, drafts=2, nan_rows=[2])
    assert blame(agent) == ("hidden_states", ["a", "b"], False)


def test_an_earlier_pipeline_stage_checks_its_layers(start, agent):
    start(layers=True).step(nan_rows=[2], ending=None)
    assert blame(agent) == ("blocks.0", ["prefill"], True)


def test_an_image_encoders_rows_are_not_taken_for_tokens(start, agent):
    class Multimodal(nn.Module):
        def __init__(self):
            super().__init__()
            self.visual, self.language = net(), net()

        def get_language_model(self):
            return self.language

        def forward(self, rows):
            self.visual(batch(40, nan_rows=[0]))
            return self.language(rows)

    start(layers=True, model=Multimodal()).step(nan_rows=[2])
    assert blame(agent) == ("language.blocks.0", ["prefill"], True)


@pytest.mark.parametrize(
    "obstacle",
    [
        {"use_ubatching": True},
        {"use_sequence_parallel_moe": True},
        {"prefill_context_parallel_size": 2},
        {"lacking": "determine_available_memory"},
        {},  # Something has turned the compile cache on again.
    ],
    ids=str,
)
def test_layers_that_cannot_be_trusted_are_unavailable(start, agent, vllm_settings, obstacle):
    vllm_settings.VLLM_DISABLE_COMPILE_CACHE = bool(obstacle)
    start(layers=True, **obstacle).step(nan_rows=[2])
    assert (blame(agent), unavailable()) == (("hidden_states", ["prefill"], True), {"layers"})


def test_batch_sharded_sampling_says_that_logits_go_unchecked(start):
    start(runner=type("Sharded", (Runner,), {"batch_sharder": object()})())
    assert unavailable() == {"logits"}


def test_on_the_old_model_runner_probes_are_unavailable_and_steps_go_on(start, agent):
    start(layers=True, runner=type("Old", (Runner,), {"__module__": OLD_RUNNER})()).step()
    assert unavailable() == {"probes", "logits", "layers"}
    assert tap.flush()
    assert agent.span("vllm.step")


def test_the_weights_are_freed_when_the_worker_shuts_down(start):
    worker = start(layers=True)
    worker.step()
    weight, worker.model = weakref.ref(next(worker.model.parameters())), None
    worker.shutdown()
    assert is_freed(weight)


@pytest.fixture
def _long_slices(monkeypatch):
    monkeypatch.setattr(schedule, "INTERVAL_NS", 0)
    monkeypatch.setattr("tensortap.tensors.runner.SHARE", 1e6)
    read_only_in_steps(monkeypatch)


def weights():
    model = fleet_pb2.Model()
    registry.watches()[-1].describe(model, sent=())
    return model.weights


def serve(worker):
    for _ in range(6):
        worker.step()


@pytest.mark.usefixtures("_long_slices")
def test_a_flipped_bit_is_reported_in_a_shard_of_any_layout(start, agent):
    worker = start(data_parallel_size=2, data_parallel_rank=1)
    assert (weights().shard, weights().revision) == ("rank 3 of tp 4, pp 1, dp 1 of 2", "")
    name, weight = next(worker.model.named_parameters())
    flip(weight)
    serve(worker)
    assert changed_weights(agent) == [name]


@pytest.mark.usefixtures("_long_slices")
def test_sleeping_weights_are_not_read_and_wake_as_the_same_revision(start, agent):
    worker = start()
    before, weight = weights(), next(worker.model.parameters()).data
    kept = weight.clone()
    worker.sleep(1)
    weight.zero_()
    registry.watches()[-1].tick()
    assert weights().updating
    weight.copy_(kept)
    serve(worker)
    assert (weights(), changed_weights(agent)) == (before, [])


@pytest.mark.usefixtures("_long_slices")
def test_a_weight_transfer_is_an_update_even_with_steps_in_it(start, agent):
    worker = start()
    worker.start_weight_update()
    worker.has_incomplete_weight_update.return_value = True
    serve(worker)
    next(worker.model.parameters()).data.mul_(1.1)
    serve(worker)
    worker.has_incomplete_weight_update.return_value = False
    serve(worker)
    assert weights().revision
    assert weights().digest
    assert changed_weights(agent) == []


@pytest.mark.parametrize("cause", [{}, {"enable_eplb": True}, {"lacking": "sleep"}], ids=str)
def test_weights_that_may_change_unannounced_get_no_checksums(start, monkeypatch, cause):
    monkeypatch.setenv("TENSORTAP_VLLM_CHECKSUMS", "" if cause else "0")
    serve(start(**cause))
    assert (weights().digest, weights().updating) == (0, False)
    assert unavailable() == ({"checksums"} if cause else set())


def test_a_steps_time_is_kept_with_its_context_and_its_graph(start):
    worker = start()
    worker.step(), worker.step()
    registry.watches()[0].describe(model := fleet_pb2.Model(), sent=())
    ((one,),) = (window.buckets for window in model.step_times.recent)
    assert (one.tokens, one.sequences, one.context) == (4, 2, 101 + 103)
    assert (one.attended, one.steps, one.graph_steps) == (101 + 3 * 103, 1, 1)


def test_a_rank_names_its_group_though_its_steps_replay_graphs(start):
    start().step()
    (watch,) = registry.watches()
    watch.describe(model := fleet_pb2.Model(), sent=())
    assert model.rank_group == [0, 1, 2, 3]

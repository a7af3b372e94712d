"""When the engine core runs a canary, and what it leaves. tests/engines has the real engine."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tensortap._core import checks
from tensortap.engines.vllm.canary_core import CanaryDriver, is_possible, turn_of
from tensortap.tensors.canary.pace import RUNS, Pace

TOKENS = list(range(100, 132))


class Request:
    def __init__(self, request_id, prompt, params, *_, **__):
        self.request_id, self.prompt, self.left = request_id, prompt, params.max_tokens
        self.num_computed_tokens = 0

    def is_finished(self):
        return not self.left


class Scheduler:
    policy, has_mamba_layers, collect_stats, finished_req_ids_dict = None, False, True, None
    max_num_running_reqs, num_waiting_for_streaming_input, has_room = 2, 0, True

    def __init__(self):
        self.running, self.waiting, self.kv_holding_waiting = [], [], []
        self.dropped_streaming_updates = []
        self.kv_cache_manager = SimpleNamespace(coordinator=SimpleNamespace(cache_blocks=print))

    def add_request(self, request):
        self.waiting.append(request)

    def has_requests(self):
        return bool(self.running or self.waiting)

    has_unfinished_requests = should_schedule = has_requests

    def finish_requests(self, request_id, status):
        self.waiting.pop().left = 0

    def schedule(self):
        while self.waiting and self.has_room and len(self.running) < self.max_num_running_reqs:
            self.running.append(self.waiting.pop(0))
        rows = {}
        for one in self.running:
            rows[one.request_id] = 1 if one.num_computed_tokens else len(one.prompt)
            one.num_computed_tokens += rows[one.request_id]
            one.left -= 1
        self.running = [one for one in self.running if one.left]
        return SimpleNamespace(rows=rows, total_num_scheduled_tokens=sum(rows.values()))


class Core:
    """`batches` gets each batch: a canary's as its position and rows, and others as their ids."""

    collect_stats, request_block_hasher, sleeping = True, None, False

    def __init__(self, load_format="auto"):
        self.vllm_config = SimpleNamespace(load_config=SimpleNamespace(load_format=load_format))
        self.scheduler, self.batch_queue, self.batches = Scheduler(), [], []
        self.model_executor = Mock(**{"collective_rpc.return_value": [False]})
        self.collective_rpc = self.resume_scheduler = self.shutdown = lambda *_: None
        self._handle_inputs_while_waiting, self.aborts = None, set()
        CanaryDriver(self, TOKENS, is_text=True).attach()

    def is_sleeping(self):
        return self.sleeping

    def _process_aborts_queue(self):
        running = self.scheduler.running
        running[:] = [one for one in running if one.request_id not in self.aborts]
        self.aborts.clear()

    def step_fn(self):
        if not self.scheduler.should_schedule():
            return self.batch_queue.pop(), False
        batch = self.scheduler.schedule()
        if turn := turn_of(batch):
            assert not any([self.collect_stats, self.scheduler.collect_stats, self.batch_queue])
        self.batches.append((turn.position, turn.rows) if turn else list(batch.rows))
        self._process_aborts_queue()
        return "outputs", True

    def ask(self, request_id, tokens=9):
        self.scheduler.add_request(Request(request_id, [1], SimpleNamespace(max_tokens=tokens)))
        return self


ROUND = [(0, 30), (30, 1), (31, 1)] * RUNS


@pytest.fixture(autouse=True)
def vllm(agent, monkeypatch):
    modules = {
        "vllm": SimpleNamespace(SamplingParams=SimpleNamespace),
        "vllm.v1.request": SimpleNamespace(Request=Request, RequestStatus=Mock()),
        "vllm.v1.core.sched.request_queue": SimpleNamespace(create_request_queue=lambda _: []),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)


def test_a_round_has_its_batches_to_itself_and_leaves_the_core_as_it_was():
    core = Core().ask("a")
    names = {*vars(core)}, {*vars(core.scheduler)}
    assert [core.step_fn(), core.step_fn()] == [("outputs", True)] * 2
    assert core.batches == [*ROUND, ["a"], ["a"]]
    assert ({*vars(core)}, {*vars(core.scheduler)}) == names
    assert core.scheduler.kv_cache_manager.coordinator.cache_blocks is print


def test_a_request_with_the_canarys_name_is_a_clients():
    core = Core().ask("tensortap-canary-0")
    core.step_fn()
    assert core.batches == [*ROUND, ["tensortap-canary-0"]]


def test_batches_under_way_end_first_and_their_outputs_are_passed_on():
    core = Core().ask("a")
    core.batch_queue.append("earlier outputs")
    assert (core.step_fn(), core.batches) == (("earlier outputs", False), [])
    core.step_fn()
    assert core.batches == [*ROUND, ["a"]]


def test_a_full_engine_runs_it_in_the_first_place_that_comes_free(monkeypatch):
    core = Core().ask("a", 2).ask("b").ask("c")
    core.step_fn()
    core.batches.clear()
    monkeypatch.setattr(Pace, "due", lambda *_: True)
    core.step_fn()
    core.step_fn()
    assert core.batches == [["a", "b"], *ROUND, ["b", "c"]]


def test_an_abort_waits_for_the_round_to_end(monkeypatch):
    core = Core().ask("a")
    core.step_fn()
    monkeypatch.setattr(Pace, "due", lambda *_: True)
    core.aborts.add("a")
    core.step_fn()
    assert (core.batches, core.scheduler.running) == ([*ROUND, ["a"]] * 2, [])


def test_a_canary_that_finds_the_cache_full_gives_up():
    core = Core().ask("a")
    core.scheduler.has_room = False
    core.step_fn()
    assert core.batches == [*[(0, 0)] * RUNS, []]
    assert [one.request_id for one in core.scheduler.waiting] == ["a"]


@pytest.mark.parametrize("cause", ["dummy", "resume_scheduler", "collective_rpc"])
def test_weights_that_may_be_half_written_wait_for_a_clients_step(cause):
    core = Core(load_format=cause).ask("a")
    if cause != "dummy":
        getattr(core, cause)("write_weights")
    core.step_fn()
    core.step_fn()
    assert core.batches == [["a"], *ROUND, ["a"]]


def test_none_runs_in_a_pause_or_an_update():
    paused, updating = Core().ask("a"), Core().ask("a")
    paused.sleeping, updating.model_executor.collective_rpc.return_value = True, [False, True]
    for core in (paused, updating):
        core.step_fn()
        assert core.batches == [["a"]]


def test_a_core_that_lacks_a_name_is_left_alone(monkeypatch):
    core = Core().ask("a")
    del core.scheduler.kv_holding_waiting
    monkeypatch.setattr("tensortap.engines.vllm.canary_core.CANARY.failed", False)
    core.step_fn()
    assert (core.batches, core.collect_stats) == ([["a"]], True)
    (check,) = (one for one in checks.with_noted([]) if one.name == "canary")
    assert (check.state, "kv_holding_waiting" in check.reason) == (check.UNAVAILABLE, True)


USUAL = {
    "model_config.runner_type": "generate",
    "model_config.is_encoder_decoder": False,
    "model_config.is_diffusion": False,
    "model_config.max_model_len": 512,
    "aux_output_config.enabled": False,
    "cache_config.kv_sharing_fast_prefill": False,
    "parallel_config.data_parallel_size": 1,
    "parallel_config.prefill_context_parallel_size": 1,
    "scheduler_config.get_scheduler_cls.return_value.__module__": "vllm.v1.core.sched.scheduler",
    **dict.fromkeys(["kv_transfer_config", "ec_transfer_config", "lora_config"]),
    **dict.fromkeys(["is_mm_encoder_only", "gpu_iteration_timing"], False),
}


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"model_config.runner_type": "pooling"}, "token by token"),
        ({"model_config.max_model_len": 16}, "64 tokens"),
        ({"kv_transfer_config": "nixl"}, "connector"),
        ({"parallel_config.data_parallel_size": 2}, "data-parallel"),
        ({"parallel_config.distributed_executor_backend": "external_launcher"}, "of its own"),
        ({"lora_config": SimpleNamespace(target_modules=["lm_head"])}, "adapters"),
    ],
)
def test_where_it_may_be_unsafe_the_check_says_why(change, word):
    assert is_possible(Mock(**USUAL))
    assert not is_possible(Mock(**USUAL | change))
    (check,) = (one for one in checks.with_noted([]) if one.name == "canary")
    assert (check.state, word in check.reason) == (check.UNAVAILABLE, True)


@pytest.mark.parametrize("variable", ["TENSORTAP_CANARY", "TENSORTAP_VLLM_CHECKSUMS"])
def test_a_variable_turns_it_off(monkeypatch, variable):
    monkeypatch.setenv(variable, "0")
    assert not is_possible(Mock(**USUAL))

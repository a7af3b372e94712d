import re
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tensortap as tap
from tensortap._base import clock, redaction
from tensortap._core.models import registry
from tensortap._core.step import Step, UsualTime
from tensortap.engines.vllm.worker import WorkerAdapter
from tensortap.fleet.stuck_steps import StuckSteps
from tensortap.tensors.step_times import Row, StepHistory, load_of
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Hang, Heartbeat, Position
from tensortap_proto.step_times import Load
from tests.support.otlp_sink import attributes
from tests.support.threads import on_another_thread


def begun(seconds_ago, thread):
    """With no thread, it has ended on the host and waits for its GPU."""
    step = Step()
    step.start()
    step.start_ns = clock.now_ns() - int(seconds_ago * 1e9)
    step.thread, step.ended = thread, thread is None
    return step


class Waiting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.go_on = torch.nn.Linear(2, 2), threading.Event()

    def forward(self, x):
        self.go_on.wait(30)
        return self.layer(x)


def test_a_step_that_hangs_is_reported_once_with_every_threads_stack(fleet):
    def serve():
        with tap.event("session", "generate", request_id="r1"):
            model(torch.ones(1, 2))

    tap.init(endpoint=fleet.endpoint, stuck_step=0.2)
    model = Waiting()
    with tap.watch(model, name="slow", version="2"):
        thread = threading.Thread(target=serve, name="server")
        thread.start()
        fleet.wait_for(lambda: fleet.logs)
        time.sleep(0.6)
        model.go_on.set()
        thread.join()
    assert tap.flush(20)
    (record,) = fleet.logs
    found = attributes(record)
    assert record.body.string_value.startswith("A step of slow is stuck")
    assert (found[names.FINGERPRINT], found[names.ISSUE_KIND]) == (["stuck", "slow"], "stuck")
    assert (found[names.REQUEST_ID], found[names.MODEL_VERSION]) == (["r1"], "2")
    assert record.trace_id == fleet.span("generate").trace_id
    own, others = found[names.EXCEPTION_STACKTRACE].split("\nThread ", 1)
    assert own.startswith("Thread server (in the step)")
    assert "self.go_on.wait(30)" in own
    assert "MainThread" in others


def test_steps_that_a_gpu_never_finishes_are_one_report(watch_stub):
    records, model = [], watch_stub("gpt2")
    stuck = StuckSteps(60, records.append)
    model.open = [begun(30, None)]
    stuck.tick()
    assert not records
    for seconds in (90, 80, 70):
        model.open.append(begun(seconds, None))
        stuck.tick()
    (record,) = records
    assert record.message == "A step of gpt2 is stuck: its GPU has not finished it after 90 s"


def test_a_step_that_compiles_gets_ten_times_as_long(watch_stub):
    records, model = [], watch_stub("gpt2")
    stuck = StuckSteps(60, records.append)
    compiler = compile("on_another_thread(stuck.tick)", "/torch/_dynamo/convert_frame.py", "exec")
    model.open = [begun(500, threading.get_ident())]
    exec(compiler)
    on_another_thread(stuck.tick)  # Nor is it stuck the moment that the compiler is done.
    assert not records
    model.open = [begun(700, threading.get_ident())]
    exec(compiler)
    assert len(records) == 1


def test_a_step_left_open_by_a_thread_that_ended_is_not_stuck(watch_stub):
    records = []
    watch_stub("gpt2").open = [begun(90, thread=-1)]
    StuckSteps(60, records.append).tick()
    assert not records


class Worker:
    """With the default limits, steps that take 5 ms, and a clock that only `run` moves."""

    def __init__(self, watch, monkeypatch, **options):
        self.watch, self.records, self.now = watch, [], clock.now_ns()
        watch.usual = UsualTime(0.005, 0.05)
        monkeypatch.setattr(clock, "now_ns", lambda: self.now)
        self.stuck = StuckSteps(60, self.records.append, floor=5, **options)

    def open(self):
        step = begun(0, threading.get_ident())
        step.start_ns, step.request_ids = self.now, ("r1",)
        self.watch.open.append(step)
        return step

    def run(self, seconds):
        for _ in range(round(2 * seconds)):
            self.now += 500_000_000
            on_another_thread(self.stuck.tick)
        on_another_thread(self.stuck.describe, heartbeat := Heartbeat())
        return heartbeat


@pytest.fixture
def worker(watch_stub, monkeypatch):
    return Worker(watch_stub("gpt2"), monkeypatch)


@pytest.fixture
def rank(watch_stub, monkeypatch):
    made = Worker(watch_stub("gpt2"), monkeypatch, is_rank=True)
    made.stuck.collector = SimpleNamespace(
        wanted=threading.Event(), compares_ranks=True, taken_hang=0
    )
    return made


def test_a_hang_that_was_reported_while_the_gil_was_held_is_not_found_again(worker):
    worker.open()
    worker.run(0.5)
    worker.now += 63 * 10**9
    noticed = worker.now // 1000 - 3 * 10**6
    left = [Hang(noticed_unix_micro=noticed, reported=True)]
    worker.stuck.take_hang = lambda: left.pop() if left else None
    assert worker.run(2).hang.noticed_unix_micro == noticed
    assert not worker.records


def test_a_step_far_longer_than_its_like_is_stuck_in_5_s_and_unfit_in_60(worker):
    step = worker.open()
    assert not worker.run(4.5).stuck
    assert worker.run(0.5).stuck
    said = "A step of gpt2 is stuck: it has not ended after 5 s\nComparable steps take 5 ms."
    worker.run(54.5)
    assert not step.stuck  # which an engine's health check reads
    worker.run(0.5)
    assert step.stuck
    assert [record.message for record in worker.records] == [said]


@pytest.mark.parametrize(
    ("usual", "seconds"),
    [(None, 60), (UsualTime(3, 30), 30), (UsualTime(0.1, 1, is_bound=True), 20)],
)
def test_a_new_load_or_a_long_prefill_has_longer(worker, usual, seconds):
    worker.watch.usual = usual
    worker.open()
    assert not worker.run(seconds - 0.5).stuck
    assert worker.run(0.5).stuck


@pytest.mark.parametrize("seen_for", [0, 1])
@pytest.mark.parametrize("pause", [40, 75])
def test_a_pause_of_the_whole_process_is_no_hang(worker, seen_for, pause):
    step = worker.open()
    worker.run(seen_for)
    worker.now += pause * 10**9
    assert not worker.run(2).HasField("hang")
    assert not step.stuck
    assert worker.run(58).stuck
    assert step.stuck


def test_a_step_that_holds_the_gil_again_and_again_is_stuck(worker):
    step = worker.open()
    for _ in range(7):
        worker.now += 10 * 10**9
        on_another_thread(worker.stuck.tick)
    assert step.stuck


def test_a_step_that_keeps_calling_its_model_is_only_long(worker):
    step = worker.open()
    for _ in range(20):
        step.calls += 1
        assert not worker.run(2).stuck


def test_zero_means_never(watch_stub):
    records = []
    watch_stub("gpt2").open = [begun(10**6, threading.get_ident())]
    on_another_thread(StuckSteps(float("inf"), records.append, floor=0).tick)
    assert not records


def test_the_end_of_a_hang_is_told_and_the_next_one_is_reported(worker):
    for count in (1, 2):
        worker.open()
        assert not worker.run(6).hang.HasField("ended_age_millis")
        worker.watch.open.clear()
        heartbeat = worker.run(2.5)
        assert (heartbeat.stuck, heartbeat.hang.ended_age_millis) == (False, 2000)
        assert len(worker.records) == count
        worker.run(1)
    assert not worker.run(121).HasField("hang")


@pytest.mark.parametrize("is_taken", [True, False])
def test_a_rank_reports_its_hang_itself_only_if_no_collector_takes_it(rank, is_taken):
    rank.open()
    hang = rank.run(5).hang
    assert (list(hang.position.request_ids), rank.records) == (["r1"], [])
    rank.stuck.collector.taken_hang = hang.noticed_unix_micro * is_taken
    assert rank.run(3).hang.reported is not is_taken
    assert len(rank.records) == (not is_taken)


def test_a_rank_says_once_where_it_stands_when_its_steps_stop(rank):
    rank.watch.thread, wanted = threading.get_ident(), rank.stuck.collector.wanted
    for _ in range(5):
        rank.watch.steps += 1
        assert not rank.run(1).HasField("standstill")
    assert not wanted.is_set()
    position = rank.run(2).standstill
    assert (position.state, position.steps, wanted.is_set()) == (Position.BETWEEN_STEPS, 12, True)
    assert "rank.run(2)" in position.stack
    wanted.clear()
    rank.run(30)
    assert not wanted.is_set()


def test_steps_are_alike_in_phase_and_size_and_roughly_in_length():
    history = StepHistory()
    for at in range(5):
        history.add(Row(at, 0.01, "decode", Load(8, 8, 1000)))
    assert history.usual_time("decode", False, Load(7, 7, 1500))[:2] == pytest.approx((0.01, 0.1))
    assert history.usual_time("prefill", False, Load(8, 8, 1000)) is None
    assert history.usual_time("decode", False, Load(64, 8, 1000)) is None
    assert history.usual_time("decode", False, Load(8, 8, 100_000)) is None
    for at in range(5):
        history.add(Row(at, 1.0, "decode", Load(8, 8, 1000)))
    assert history.usual_time("decode", False, Load(8, 8, 1000)).longest > 60


def test_the_quickest_of_the_larger_loads_bounds_a_new_one():
    history = StepHistory()
    for tokens in (1, 64, 512) * 5:
        history.add(Row(0, tokens / 1000, "decode", Load(tokens, tokens, 1000)))
    usual = history.usual_time("decode", False, Load(8, 8, 100))
    assert (usual.typical, usual.is_bound) == (pytest.approx(0.064), True)
    assert not history.usual_time("decode", False, Load(64, 64, 1000)).is_bound


def test_a_hangs_request_ids_are_redacted_in_its_heartbeat(rank, monkeypatch):
    monkeypatch.setattr(redaction, "patterns", [re.compile(r"user-\d+")])
    rank.open().request_ids = ("a/user-17", "b")
    first, second = rank.run(5).hang.position.request_ids
    assert (first[:2], "user-17" in first, second) == ("a/", False, "b")


def test_a_step_that_was_not_sampled_for_timing_has_its_like_too(agent):
    model, found = torch.nn.Sequential(torch.nn.Linear(2, 2)), []
    with tap.watch(model):
        (watch,) = registry.watches()
        for _ in range(5):
            model(torch.ones(1, 2))
        watch.times.begin = lambda step: None
        model[0].register_forward_pre_hook(
            lambda *_: found.extend(map(watch.usual_time, watch.open_steps()))
        )
        model(torch.ones(1, 2))
        model(torch.ones(500, 2))
    assert [usual is not None for usual in found] == [True, False]


def test_a_step_of_vllm_that_is_not_timed_has_its_load():
    step = Step(load=3, shared_cache=True)
    batch = SimpleNamespace(
        num_scheduled_tokens=np.array([1, 2]), num_computed_tokens_np=np.array([9, 0])
    )
    WorkerAdapter(None, SimpleNamespace(step=step)).prepared(batch, None)
    assert load_of(step) == Load(3, 2, 12, 14)

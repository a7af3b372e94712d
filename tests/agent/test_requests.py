"""The agent's records of requests, checked against counting each step one by one."""

import random
import threading
import tracemalloc
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest

from tensortap._base import clock
from tensortap._core import requests
from tensortap._core.requests import RequestRecorder
from tensortap._core.step import Step
from tensortap_proto import attributes as names
from tensortap_proto import request_records as wire
from tensortap_proto.fleet_pb2 import Model

SECOND = 10**9
TRACE = bytes(range(16))


class Row(NamedTuple):
    id: str
    start: int
    end: int
    trace_id: bytes
    steps: int
    batch_sum: int
    largest: int
    usage: wire.Usage
    model: str
    flags: int


class Rig:
    def __init__(self):
        self.spans, self.now = [], 1000 * SECOND
        self.recorder = RequestRecorder(send=self.spans.append, wake=lambda: None)

    def step(self, *ids, model="m", failed=False):
        start, self.now = self.now, self.now + 5_000_000
        step = Step(ids, model=(model, None), start_ns=start, end_ns=self.now, failed=failed)
        self.recorder.add_step(step)

    def tick(self, seconds=0):
        self.now += seconds * SECOND
        return self.recorder.tick()

    def take(self):
        rows = []
        for span in self.spans:
            labels = ["", *span.attributes[names.REQUESTS_LABELS]]
            packed = wire.ROW.iter_unpack(span.attributes[names.REQUESTS_ROWS])
            for request_id, row in zip(span.attributes[names.REQUESTS_IDS], packed, strict=True):
                usage = wire.Usage(*row[6:12], labels[row[12]])
                rows.append(Row(request_id, *row[:6], usage, labels[row[13]], row[14]))
        self.spans.clear()
        return rows

    def flush(self, **options):
        self.recorder.release(**options)
        return self.take()


@pytest.fixture
def rig(monkeypatch):
    rig = Rig()
    monkeypatch.setattr(clock, "now_ns", lambda: rig.now)
    monkeypatch.setattr(requests, "PERIOD", 0)
    return rig


@pytest.mark.parametrize("seed", range(5))
def test_rows_add_up_to_each_requests_steps_however_they_are_cut(rig, seed):
    chance, sizes, rows = random.Random(seed), defaultdict(list), []
    for number in range(1500):
        ids = chance.sample(range(number // 20, number // 20 + 12), chance.randint(1, 12))
        for _ in range(chance.randint(1, 3)):
            rig.step(*(f"r{n}" for n in ids * 2), model=chance.choice("ab"))
            for n in ids:
                sizes[f"r{n}"].append(len(ids))
        if chance.random() < 0.01:
            chance.choice([rig.recorder.release, rig.tick, lambda: rig.tick(5)])()
    rows = rig.flush(final=True)
    for request_id, expected in sizes.items():
        own = [row for row in rows if row.id == request_id]
        assert sum(row.steps for row in own) == len(expected)
        assert sum(row.batch_sum for row in own) == sum(expected)
        assert max(row.largest for row in own) == max(expected)
        assert not own[-1].flags & wire.RUNNING
    assert not rig.recorder


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_may_take_new_requests_in_any_place_and_any_number_of_times(rig, seed):
    chance, ids, steps = random.Random(seed), [], Counter()
    for _ in range(500):
        ids = [one for one in ids if chance.random() < 0.8]
        for _ in range(chance.randint(0, 3)):
            ids.insert(chance.choice([0, 1, 99, 99, 99]), f"r{chance.randrange(20)}")
        rig.step(*ids)
        steps.update(set(ids))
    assert {row.id: row.steps for row in rig.flush(final=True)} == steps


def test_a_request_is_sent_once_soon_after_its_last_step(rig):
    for _ in range(100):
        rig.step("r1")
    assert rig.tick()
    assert rig.take() == []
    assert not rig.tick(2)
    ((_, start, end, _, steps, *_, model, flags),) = rig.take()
    assert (end - start, steps, model, flags) == (SECOND // 2, 100, "m", 0)


def test_a_flush_calls_only_those_in_the_latest_step_running(rig):
    rig.step("left", "stays", "finished")
    rig.step("stays", "finished")
    assert [row.id for row in rig.flush() if not row.flags] == ["left"]
    rig.recorder.finish("finished", wire.Usage.of(output_tokens=2, finish_reason="stop"))
    rows = {row.id: row for row in rig.flush()}
    assert {name: row.flags for name, row in rows.items()} == {
        "stays": wire.RUNNING,
        "finished": 0,
    }
    assert rows["finished"].usage == wire.Usage(output_tokens=2, finish_reason="stop")


def test_under_an_engine_a_preempted_request_is_still_running(rig):
    rig.step("preempted", "finished")
    rig.recorder.finish("finished")
    rig.tick(10)
    assert {row.id: row.flags for row in rig.take()} == {"finished": 0, "preempted": wire.RUNNING}


def test_an_event_that_was_cut_short_or_cancelled_says_so(rig):
    rig.recorder.add_event("r1", TRACE, 1, 5, {names.UNFINISHED: True})
    rig.recorder.add_event("r2", TRACE, 1, 5, {names.ERROR_TYPE: "CancelledError"})
    found = [(row.flags, row.usage.finish_reason) for row in rig.flush()]
    assert found == [(wire.UNFINISHED, ""), (0, "CancelledError")]


def test_a_long_request_shows_before_it_ends_and_then_seldom(rig):
    work = [("r1", rig.now, TRACE)]
    rig.recorder.in_progress.append(lambda: work)
    rig.recorder.expect()
    for _ in range(20):
        assert rig.tick(2)
    assert [(row.flags, row.trace_id) for row in rig.take()] == [(wire.RUNNING, TRACE)] * 2
    _, start, _ = work.pop()
    rig.recorder.add_event("r1", TRACE, start, rig.now, {})
    assert not rig.tick()
    assert [(row.end - row.start, row.flags) for row in rig.take()] == [(40 * SECOND, 0)]


def test_an_event_gives_its_trace_model_usage_and_failure(rig):
    attributes = {
        names.MODEL_NAME: "gpt2",
        "gen_ai.usage.input_tokens": 9,
        "gen_ai.usage.output_tokens": "many",
        "gen_ai.response.finish_reasons": ("stop",),
    }
    rig.recorder.add_event("r1", TRACE, 1, 5, attributes, failed=True)
    usage = wire.Usage(input_tokens=9, finish_reason="stop")
    assert rig.flush() == [Row("r1", 1, 5, TRACE, 0, 0, 0, usage, "gpt2", wire.FAILED)]


def test_a_plain_event_gives_the_rows_that_one_with_a_record_does(rig):
    found = []
    for attributes in ({}, {"gen_ai.usage.input_tokens": "unknown"}):
        chance = random.Random(1)
        rig.now = 1000 * SECOND
        for _ in range(700):
            request_id = f"r{chance.randrange(900)}" * chance.choice([1, 1, 1, 100])
            start = rig.now
            if chance.random() < 0.2:
                rig.step(request_id)
            trace_id = chance.choice([b"", chance.randbytes(16)])
            rig.recorder.add_event(request_id, trace_id, start, rig.now, attributes)
            if chance.random() < 0.1:
                rig.recorder.add_failure([request_id])
        rig.recorder.release(final=True)
        found.append(sorted(rig.take()))
    assert len(found[0]) > 500
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("failing", "recent_failed"), [(range(0, 400, 4), 25), (range(100), 0), (range(300, 400), 100)]
)
def test_a_models_recent_requests_are_the_last_to_end(rig, failing, recent_failed):
    model = Model(name="m")
    rig.recorder.outcomes.describe([model])
    for number in range(400):
        rig.recorder.add_event(f"r{number}", TRACE, 1, 2 + number, {}, failed=number in failing)
    rig.flush()
    rig.recorder.outcomes.describe([model])
    counts = model.requests
    assert (counts.ended, counts.failed, counts.recent_failed) == (400, 100, recent_failed)


def test_long_ids_do_not_wait_whole_to_be_sent(rig, monkeypatch):
    monkeypatch.setattr(requests, "PERIOD", 1000)
    tracemalloc.start()
    try:
        for number in range(100):
            rig.recorder.add_event(f"{number:060000}", TRACE, 1, 2, {})
        rig.tick()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1_000_000
    assert len(rig.flush()) == 100


def test_a_late_failure_does_not_stretch_a_request(rig):
    rig.step("r1")
    rig.tick(2)
    rig.recorder.add_failure(["r1"])
    assert [row.flags for row in rig.flush()] == [0, wire.FAILED | wire.UNTIMED]


def test_too_many_traces_are_marked(rig):
    for number in range(1, 20):
        rig.recorder.add_event("r1", number.to_bytes(16), 1, 2, {})
    assert [row.flags for row in rig.flush()] == [wire.TRACES_DROPPED] * requests.MAX_TRACES


def test_a_flood_is_sent_early_and_loses_nothing(rig):
    def serve(thread):
        for number in range(10_000):
            rig.recorder.add_event(f"{thread}-{number}", TRACE, 1, 2, {})

    serve("main")
    assert len(rig.take()) >= requests.MAX_RECORDS
    rig.flush()
    threads = [threading.Thread(target=serve, args=(n,)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    rig.recorder.release()
    dropped = sum(span.attributes.get(names.REQUESTS_DROPPED, 0) for span in rig.spans)
    assert len({row.id for row in rig.take()}) + dropped == 30_000


def test_a_step_beyond_the_bound_says_how_many_it_dropped(rig, monkeypatch):
    monkeypatch.setattr(requests, "MAX_IN_STEP", 2)
    rig.step("a", "b", "c")
    rig.recorder.release()
    assert rig.spans[0].attributes[names.REQUESTS_DROPPED] == 1
    assert sorted(row.id for row in rig.take()) == ["a", "b"]

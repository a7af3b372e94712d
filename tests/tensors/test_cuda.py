"""The host's side of a GPU, against a fake one. tests/gpu has the real thing."""

import threading
from unittest.mock import Mock

import numpy as np
import pytest

import tensortap as tap
from tensortap._core.step import Step
from tensortap.tensors import runner
from tensortap.tensors.baseline import LEARNING_STEPS
from tensortap.tensors.probes import cuda, layout, record
from tensortap.tensors.probes.cuda import Ring
from tensortap.tensors.probes.devices import ANALYZED_TOGETHER, Devices, gather, gather_heads
from tensortap_proto import attributes as names
from tests.tensors.fake_gpu import FakeGpu
from tests.tensors.models import batch, net, summaries, titles


@pytest.fixture
def gpu(monkeypatch):
    """Every tensor that a watch sees seems to be on it."""
    gpu = FakeGpu()
    monkeypatch.setattr(runner, "view_of", lambda x: layout.view_of(x)._replace(device="cuda:0"))
    monkeypatch.setattr(Devices, "_open_gpu", lambda self, _: cuda.CudaDevice(gpu, self._slots))
    return gpu


@pytest.fixture
def seen():
    return []


@pytest.fixture
def model():
    return net()


@pytest.fixture
def watch(agent, gpu, model, seen):
    def note(anomaly):
        seen.append((anomaly.request_ids, threading.current_thread()))

    with tap.watch(model, on_anomaly=note) as watch:
        with watch.warmup():
            model(batch())
        yield watch
        gpu.run()


def test_the_background_thread_reports_without_calling_cuda(agent, gpu, watch, model, seen):
    with watch.step(["a", "b"]):
        model(batch(2, nan_rows=[1]))
    assert not tap.flush(timeout=0.3)
    assert agent.named("tensor.stats") == []
    gpu.run()
    agent.wait_for(lambda: agent.named("tensor.stats"))
    assert gpu.callers == {threading.current_thread()}
    assert seen == []  # a callback may use the GPU, so it waits for one of the model's threads
    watch.poll()
    assert seen == [(("b",), threading.current_thread())]


def test_a_replay_takes_its_live_rows_from_the_step(agent, gpu, watch, model, seen):
    with watch.warmup(), gpu.capture() as replay:
        model(batch(4, nan_rows=[2]))
    for ids in ("ab", "cde", "f"):
        with watch.step(list(ids), live_rows=len(ids)):
            replay()
    gpu.run()
    watch.poll()
    assert [ids for ids, _ in seen] == [("e",)]
    assert summaries(agent)[0].tensors["output"]["padding_nonfinite"] == 10


def test_a_replay_outside_any_step_is_not_blamed_on_the_next(agent, gpu, watch, model, seen):
    with watch.warmup(), gpu.capture() as healthy:
        model(batch())
    with watch.warmup(), gpu.capture() as dummy:
        model(batch(nan_rows=[1]))
    for _ in range(2):
        with watch.step(list("abcd")):
            healthy()
        dummy()
    gpu.run()
    assert titles(agent) == []


@pytest.mark.parametrize(("stream", "readbacks"), [(0, 1), (1, 2)])
def test_an_engines_replay_shares_its_table_only_with_probes_on_its_stream(
    agent, gpu, watch, model, seen, stream, readbacks
):
    with watch.warmup(), gpu.capture() as sound:
        model(batch(nan_rows=[3]))  # in padding
    with watch.warmup(), gpu.capture() as bad:
        model(batch(nan_rows=[0]))
    gpu.collect = Mock(wraps=gpu.collect)
    for ids, replay, nan_logits in [("abc", sound, [1]), ("def", sound, []), ("ghi", bad, [])]:
        gpu.current_stream = 0
        watch._runner.begin(step := Step(tuple(ids), live_rows=3, graph=True))
        replay()
        gpu.current_stream = stream
        tap.observe("logits", batch(3, nan_rows=nan_logits))
        watch._runner.end(step)
        bad()  # outside any step
    gpu.run()
    watch.poll()
    assert [ids for ids, _ in seen] == [("b",), ("g",)]
    assert gpu.collect.call_count == 3 * readbacks


def test_a_table_moves_to_another_stream_only_once_it_is_cleared(agent, gpu, watch, model, seen):
    for gpu.current_stream, nan_rows in [(1, [0]), (2, [])]:
        with watch.step([f"stream {gpu.current_stream}"]):
            model(batch(nan_rows=nan_rows))
    gpu.run(2)
    gpu.run(1)
    watch.poll()
    assert [ids for ids, _ in seen] == [("stream 1",)]
    assert summaries(agent)[0].tensors["output"]["count"] == 20


def test_steps_beyond_the_ring_are_counted_and_spoil_nothing(agent, gpu, model, monkeypatch):
    monkeypatch.setattr(cuda, "_RING_RECORDS", 0)
    monkeypatch.setattr("tensortap.integrations.pytorch.plan._SPARE_SLOTS", 0)
    monkeypatch.setattr("tensortap.integrations.pytorch.plan._MOST_LIVE_LEAVES", 0)
    with tap.watch(model):
        for _ in range(20):
            model(batch())
        gpu.run()
        assert tap.flush()
        model(batch())
        gpu.run()
    windows = summaries(agent)
    unread = tap.counters()["tensors.steps_unread"]
    assert 0 < unread == 21 - sum(window.attributes[names.STEPS] for window in windows)
    assert windows[-1].tensors["output"]["count"] == 20


def test_nothing_compiles_after_warm_up_or_runs_after_a_cuda_error(
    agent, gpu, watch, model, caplog
):
    model.double()(batch().double())
    assert "no kernel for float64 on cuda:0 was compiled in warm-up" in caplog.text
    gpu.failed = True
    model.float()(batch(nan_rows=[0]))
    assert caplog.text.count("after a CUDA error") == 1
    assert tap.counters()["tensors.skipped"] == 10
    assert titles(agent) == []


def replaying(gpu, watch, model, **spoiled):
    """What takes an engine's step: a graph, a probe outside it, and the GPU one step behind."""
    with watch.warmup():
        model(batch())  # which opens the GPU, as no capture may
    with watch.warmup(), gpu.capture() as replay:
        model(batch(**spoiled))

    def step(request_ids="abcd", logits=None):
        gpu.run()
        with watch.step(list(request_ids)):
            replay()
            tap.observe("logits", batch() if logits is None else logits)

    return step


@pytest.mark.parametrize("row", [0, 3])
@pytest.mark.parametrize("where", ["graph", "logits"])
def test_a_nan_among_quiet_steps_is_reported_by_the_end_of_the_next(agent, gpu, model, where, row):
    with tap.watch(model) as watch:
        sound, bad = replaying(gpu, watch, model), replaying(gpu, watch, model, nan_rows=[row])
        for _ in range(LEARNING_STEPS + 8):
            sound()
        bad("wxyz") if where == "graph" else sound("wxyz", batch(nan_rows=[row]))
        reported = watch._runner._analyzer._reporter.anomaly = Mock()
        sound()
        assert reported.call_args.args[0].request_ids == ("wxyz"[row],)
        gpu.run()


def test_a_nan_in_the_last_step_before_a_pause_is_reported_at_the_next_tick(agent, gpu, model):
    with tap.watch(model) as watch:
        step = replaying(gpu, watch, model)
        for _ in range(LEARNING_STEPS + 8):
            step()
        reported = watch._runner._analyzer._reporter.anomaly = Mock()
        step("wxyz", batch(nan_rows=[2]))
        gpu.run()
        watch._runner.tick()
        with watch._runner._readbacks.lock:  # The agent's own thread may have been first.
            assert [call.args[0].request_ids for call in reported.call_args_list] == [("y",)]


@pytest.mark.parametrize("ring", [0, 8192])
def test_quiet_steps_all_count_and_zeros_among_them_are_found(agent, gpu, model, monkeypatch, ring):
    monkeypatch.setattr(cuda, "_RING_RECORDS", ring)
    monkeypatch.setattr("tensortap.integrations.pytorch.plan._SPARE_SLOTS", 1)
    monkeypatch.setattr("tensortap.integrations.pytorch.plan._MOST_LIVE_LEAVES", 0)
    steps = LEARNING_STEPS + ANALYZED_TOGETHER + 8
    with tap.watch(model) as watch:
        step = replaying(gpu, watch, model)
        with model.register_forward_hook(lambda *given: given[-1] * 0, prepend=True):
            blank = replaying(gpu, watch, model)
        for number in range(steps + 1):
            blank("wxyz") if number == steps - 3 else step()
        gpu.run()
    (anomaly,) = summaries(agent, anomalous=True)
    assert anomaly.attributes[names.ANOMALY_REQUEST_IDS] == list("wxyz")
    assert sum(one.attributes[names.STEPS] for one in summaries(agent)) == steps
    assert tap.counters() == {}


def test_heads_taken_together_are_those_of_records_taken_one_by_one():
    def arrive(tables):
        ring, steps = Ring(np.zeros(200 * record.WORDS, np.uint64), 1), []
        for step in tables:
            steps.append([])
            for table in step:
                readback, address, seal = ring.reserve(len(table))
                start = (address - ring.records.ctypes.data) // record.BYTES
                sealed = ring.records[start : start + len(table)]
                sealed[:] = table
                sealed[:, record.SEAL] = np.uint64(seal) - table.sum(axis=1)
                steps[-1].append(readback)
        return ring, steps

    chance = np.random.default_rng(0)
    tables = np.zeros((5, 2, 3, record.WORDS), np.uint64)
    tables.view(np.float64)[..., record.ADDED] = chance.random((5, 2, 3, 12))
    tables[..., record.LOW : record.FIRST_FLAGGED] = chance.integers(2**63, size=(5, 2, 3, 4))
    ring, steps = arrive(tables)
    assert all(one.glance() for step in steps for one in step)
    ring.records[7, record.SUM] += 1  # half written
    assert (gather_heads(steps), sum(ring.busy)) == (None, 30)
    ring.records[7, record.SUM] -= 1
    together = [record.from_heads(heads) for heads in gather_heads(steps)]
    assert np.array_equal(together, [gather(step) for step in arrive(tables)[1]])
    assert not any(ring.busy)


def test_a_step_is_not_taken_for_quiet_before_its_every_record_has_arrived():
    ring = Ring(np.zeros(4 * record.WORDS, np.uint64), 1)
    for _ in range(2):  # The second time, the ring holds the records of the first.
        readback, _, seal = ring.reserve(3)
        for index, flagged in [(2, 0), (1, 0), (0, record.ONES - 7)]:
            assert readback.glance() is None
            ring.records[index] = 0
            ring.records[index, record.FIRST_FLAGGED] = flagged
            ring.records[index, record.SEAL] = (seal - flagged) & record.ONES
        assert readback.glance() is False
        assert readback.records()[:, record.FIRST_FLAGGED].any()


def test_records_that_were_taken_alone_are_not_taken_again_with_others():
    ring, steps = Ring(np.zeros(3 * record.WORDS, np.uint64), 1), []
    for index in range(2):
        readback, _, seal = ring.reserve(1)
        ring.records[index] = 0
        ring.records[index, record.SEAL] = seal
        steps.append([readback])
    assert gather(steps[0]) is not None
    assert ring.reserve(1)[0]  # in the first one's place, which a second release would give away
    assert (gather_heads(steps), sum(ring.busy)) == (None, 2)


def test_half_written_and_old_records_have_not_arrived():
    pinned = np.zeros(3 * record.WORDS, np.uint64)
    ring, target = Ring(pinned, 1), pinned.reshape(3, -1)[1:]
    for _ in range(2):
        readback, address, seal = ring.reserve(2)
        assert address == target.ctypes.data
        assert readback.records() is None
        target[:] = 0
        target[:, record.SEAL] = seal - 7
        target[0, record.ROWS] = 7
        assert readback.records() is None
        target[1, record.ROWS] = 7
        assert readback.records()[:, record.ROWS].tolist() == [7, 7]

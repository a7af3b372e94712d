"""The host's side of a GPU, against a fake one. tests/gpu has the real thing."""

import threading

import numpy as np
import pytest

import tensortap as tap
from tensortap.tensors import runner
from tensortap.tensors.probes import cuda, layout, record
from tensortap.tensors.probes.cuda import Ring
from tensortap.tensors.probes.devices import Devices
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

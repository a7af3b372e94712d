"""Which steps are timed, by which clock, and with what load."""

import contextlib
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import tensortap as tap
from tensortap._core.step import Step
from tensortap.engines.sglang.scheduler import SchedulerAdapter
from tensortap.integrations.pytorch import hooks
from tensortap.tensors import runner, step_times
from tensortap.tensors.input_size import note_input
from tensortap.tensors.step_times import Row, StepHistory, load_of
from tensortap_proto.fleet_pb2 import Check, Model, StepTimes
from tensortap_proto.step_times import Load
from tests.agent.test_device_event import cuda  # noqa: F401
from tests.support.memory import is_freed
from tests.tensors.models import batch, net

SECOND = 10**9


def described(watch):
    watch._runner.describe(model := Model(), sent=())
    return model.step_times


def buckets(watch):
    times = described(watch)
    return [one for window in (*times.past, *times.recent) for one in window.buckets]


def check_of(watch):
    return next(one for one in watch._runner.checks() if one.name == "step_times")


@pytest.fixture
def clock(monkeypatch):
    """It stands still until a test moves it."""
    clock = SimpleNamespace(ns=0)
    for module in ("tensortap._core.step", runner.__name__, step_times.__name__):
        monkeypatch.setattr(f"{module}.now_ns", lambda: clock.ns)
    return clock


def test_only_ordinary_steps_are_timed(agent, clock):
    model = net()

    def call(ms):
        model(batch(4))
        clock.ns += ms * 10**6

    with tap.watch(model) as watch:
        for ms in (900, 10, 40):  # The first of a load may compile.
            with watch.step(phase="decode", load=4, context=400):
                call(ms)
        with watch.warmup():
            call(500)
        with contextlib.suppress(KeyError), watch.step(phase="decode", load=4, context=400):
            call(500)
            raise KeyError
        # All that a profiler shows of itself; a real one takes seconds to start.
        profiling = mock.patch.object(torch.autograd.profiler, "_is_profiler_enabled", True)
        with watch.step(phase="decode", load=4, context=400), profiling:
            call(500)
        (one,) = buckets(watch)
        assert described(watch).hardware == step_times.cpu_name()
    assert (one.phase, one.tokens, one.sequences, one.context) == ("decode", 4, 4, 400)
    assert (one.steps, one.eager_steps, one.on_device, one.from_shape) == (2, 2, False, False)
    assert (one.typical_seconds, one.mean_seconds) == pytest.approx((0.020, 0.025))


def test_a_plain_calls_load_is_its_inputs_size(agent):
    model = net()
    with tap.watch(model) as watch:
        for rows in (2, 2, 8, 8):
            model(batch(rows))
        found = {(one.from_shape, one.sequences, one.tokens) for one in buckets(watch)}
    assert found == {(True, rows, batch(rows).numel()) for rows in (2, 8)}


def test_an_onnx_runs_load_is_its_inputs_size(agent):
    ort, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[N,3] x) => (float[N,3] y) {y=Relu(x)}'
    session = ort.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    with tap.watch(session) as watch:
        for _ in range(2):
            session.run(None, {"x": np.ones((5, 3), np.float32)})
        (one,) = buckets(watch)
        assert described(watch).hardware == step_times.cpu_name()
    assert (one.from_shape, one.sequences, one.tokens) == (True, 5, 15)


CACHE = SimpleNamespace(layers=[SimpleNamespace(keys=torch.empty(2, 4, 99, 8))])


@pytest.mark.parametrize(
    ("arguments", "keywords", "load"),
    [
        ((), {"attention_mask": torch.ones(2, 9), "input_ids": torch.ones(2, 1)}, (2, 2, 18, 0)),
        ((torch.ones(2, 1),), {"past_key_values": CACHE}, (2, 2, 200, 0)),
        (([torch.ones(3, 4), torch.ones(3, 6)],), {}, (30, 2, 30, 0)),
        (({"x": torch.ones(3, 4)},), {}, (12, 3, 12, 0)),
        (("text", torch.tensor(1.0), torch.Tensor), {}, (0, 0, 0, 0)),
    ],
)
def test_the_size_of_an_input(arguments, keywords, load):
    note_input(step := Step(), arguments, keywords)
    assert load_of(step) == load


@pytest.mark.parametrize(
    ("phase", "total", "load"),
    [("prefill", 108, (8, 2, 108, 3 * 103 + 5 * 5)), ("decode", None, (8, 2, 60, 240))],
)
def test_the_load_of_one_of_sglangs_batches(phase, total, load):
    lengths = {"extend_seq_lens_cpu": [3, 5], "extend_prefix_lens_cpu": [100, 0]}
    adapter = SimpleNamespace(_batch=[SimpleNamespace(seqlen=30)] * 2)
    step = Step(phase=phase, load=8, live_rows=8, shared_cache=True)
    given = SimpleNamespace(batch_size=2, seq_lens_sum=total, **lengths)
    SchedulerAdapter._measure(adapter, step, given)
    assert load_of(step) == load


def test_unknown_load_is_marked_and_said(agent):
    assert load_of(Step(load=8, shared_cache=True)) == Load()  # an engine's, without its context
    with tap.watch(model := net(), modules=[]) as watch:
        for _ in range(2):
            with watch.step(["a", "b"]):
                pass
        assert [one.ranges for one in buckets(watch)] == [bytes(4)]
        assert check_of(watch).state == Check.OFF
        model(batch())


def test_fast_steps_are_sampled(agent, clock):
    with tap.watch(model := net(), modules=[]) as watch:
        model(batch())
        clock.ns = 10 * SECOND
        for _ in range(1000):
            with watch.step(load=1):
                clock.ns += 100_000
        assert sum(one.steps for one in buckets(watch)) == pytest.approx(100 + 5, abs=2)


def test_a_gpus_time_is_read_later_with_no_wait(agent, cuda, monkeypatch):  # noqa: F811
    cuda.get_device_name = lambda device: "H100"
    monkeypatch.setattr(hooks, "_device_finder", lambda *_: lambda: "cuda:0")
    with tap.watch(model := net()) as watch:

        def step(ms):
            with watch.step(load=8):
                model(batch())
                cuda.launch(ms)

        for _ in range(3):
            step(30)
        assert buckets(watch) == []
        cuda.finish()
        step(900)  # which the GPU never finishes
        found = buckets(watch)
        assert described(watch).hardware == "H100"
    assert sum(one.steps for one in found) == 2
    assert (found[0].on_device, found[0].typical_seconds) == (True, pytest.approx(0.030))


def test_a_device_that_cannot_be_timed_is_not_timed_by_its_host(agent):
    with tap.watch(model := torch.nn.Linear(2, 2, device="meta")) as watch:
        for _ in range(3):
            model(torch.ones(1, 2, device="meta"))
        assert buckets(watch) == []
        assert check_of(watch).reason == "cannot time work on meta"


def test_timing_does_not_keep_a_model_alive(agent):
    with tap.watch(model := torch.nn.Linear(2, 2)) as watch:
        model(torch.ones(1, 2))
        gone = weakref.ref(model)
    del model, watch
    assert is_freed(gone)


def test_steps_pass_from_short_windows_to_long_ones_and_none_is_lost():
    history = StepHistory()
    for second in range(1501):
        history.add(Row(second * SECOND, 0.01, "decode", Load(4, 4, 400, 400)))
    history.describe(times := StepTimes(), 1502 * SECOND)
    assert [(one.age_millis, one.millis) for one in times.recent] == [
        *((age, 5000) for age in (12_000, 7000, 2000)),
        (0, 2000),
    ]
    assert [one.millis for one in times.past] == [1_200_000, 285_000]
    assert sum(one.buckets[0].steps for one in (*times.past, *times.recent)) == 1500
    history.describe(idle := StepTimes(), 9999 * SECOND)
    assert not idle.recent
    assert sum(one.buckets[0].steps for one in idle.past) == 1500


def test_a_summary_stays_small_under_any_load():
    history, loads = StepHistory(), 2 ** np.random.default_rng(0).integers(20, 26, (9000, 4))
    ends = [*np.linspace(0, 4700, 8000), *np.linspace(4701, 4719, 1000)]
    for end, load in zip(ends, loads.tolist(), strict=True):
        history.add(Row(int(end * SECOND), 0.01, "prefill", Load(*load), True, True, True))
    history.describe(times := StepTimes(), 4719 * SECOND)
    assert times.ByteSize() < 14_000
    assert all(one.other_steps for one in (*times.past, *times.recent))

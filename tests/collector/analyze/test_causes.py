"""Which cause is named for a slowdown, on simulated steps."""

import math
import random

import pytest

from tensortap._base.scheduling import ThreadTimes
from tensortap._core.stalls import StepStalls
from tensortap.tensors.step_times import Row, StepHistory
from tensortap_collector.analyze import causes
from tensortap_proto.fleet_pb2 import StepTimes, StepWindow
from tensortap_proto.stalls import Cause
from tensortap_proto.step_times import Load

GC, STARVED = Cause.GC, Cause.CPU_STARVED


def windows(work=1.0, lost=lambda step: {}, *, graph=None, host=None, seed=0):
    """Times are in usual steps. With `host`, the device timed them, and the host took that long."""
    history, chance = StepHistory(), random.Random(seed)
    for step in range(400):
        stalls = {cause: amount * 1e7 for cause, amount in lost(step).items()}
        ns = work * 1e7 * chance.lognormvariate(0, 0.1) + sum(stalls.values())
        ends = (ThreadTimes(1, int(at), 0, 0, 0) for at in (0, host * 1e7 if host else ns))
        row = Row(step * 10**8, ns / 1e9, "decode", Load(8), graph, host is not None)
        history.add(row._replace(stalls=StepStalls(*ends, stalls)))
    history.describe(times := StepTimes(), 400 * 10**8)
    return [*times.past, *times.recent]


def named(ours, baseline=None):
    return [one.cause for one in causes.explain(ours, baseline or windows(seed=1))]


def always(cause, amount):
    return lambda step: {cause: amount}


def rarely(cause, amount):
    return lambda step: {cause: amount * (step % 100 == 50)}


@pytest.mark.parametrize("cause", [one for one in Cause if one != Cause.PREEMPTED])
def test_a_cause_is_named_whether_it_slows_every_step_or_a_few(cause):
    (found,) = causes.explain(windows(lost=always(cause, 0.3)), windows(seed=1))
    assert (found.cause, found.part) == (cause, pytest.approx(1, abs=0.1))
    assert "lost 23% of their time" in found.sentence
    assert named(windows(lost=rarely(cause, 50))) == [cause]


def test_two_real_causes_are_both_named():
    assert named(windows(lost=lambda step: {GC: 0.4, STARVED: 0.6})) == [STARVED, GC]


def test_on_a_busy_host_the_cause_of_more_work_is_named_and_not_its_queueing():
    baseline = windows(lost=always(STARVED, 5))
    assert named(windows(lost=lambda step: {GC: 13, STARVED: 75}), baseline) == [GC]


def test_what_does_not_account_for_the_slowdown_is_not_named():
    assert named(windows()) == []
    assert named(windows(1.5, always(GC, 0.1))) == []
    assert named(windows(1.4, rarely(GC, 200))) == []  # It leaves the typical step unexplained.
    # Twice the work meets twice the queueing, on a host that is no busier than its peer.
    assert named(windows(2, always(STARVED, 2)), windows(1, always(STARVED, 1))) == []


def test_a_stall_that_a_busy_device_may_have_hidden_is_not_named():
    baseline = windows(host=0.1)
    assert named(windows(1, always(GC, 0.5), host=0.6), baseline) == []
    assert named(windows(1, always(GC, 5), host=5.1), baseline) == [GC]


def test_a_fall_to_eager_is_named_unless_stalls_explain_the_time():
    graphs = windows(graph=True)
    assert named(windows(2, graph=False), graphs) == [causes.EAGER]
    assert named(windows(2, graph=False), windows(graph=False)) == []
    assert named(windows(2), graphs) == []
    assert named(windows(1, always(GC, 1), graph=False), graphs) == [GC]


@pytest.mark.parametrize("figure", [0, -1, math.nan, math.inf])
def test_without_believable_evidence_on_both_sides_the_cause_is_unknown(figure):
    slow, baseline = windows(lost=always(GC, 1)), windows()
    for window in baseline:
        window.examined_seconds = figure
    assert named(slow, baseline) == []
    for window in slow:
        window.stalls[0].seconds = figure
    assert named(slow) == []


def test_preemptions_are_mentioned_only_if_they_stand_out():
    ours = [StepWindow(millis=20_000, preemptions=30)]
    assert "30 requests in 20 s, against 2" in causes.preemptions(
        ours, [StepWindow(millis=60_000, preemptions=6)]
    )
    assert causes.preemptions(ours, [StepWindow(millis=60_000, preemptions=60)]) == ""
    assert causes.preemptions(ours, []) == ""

"""The drill's schedule, scoring and report, with no replica."""

import dataclasses
import json

import pytest

from drill.engine_signals import growth, metric_signs
from drill.kinds import KINDS, Family, Service
from drill.report import Report, Row
from drill.schedule import Incident, Interlude, schedule
from drill.scoring import Issue, Score, Truth, score

R1, R2 = "r00000000000a", "r00000000000b"
TRUTH = Truth(replica={"front", "rank-0", "rank-1"}, culprits={"rank-1"}, touched={R1})
RIGHT = Issue(
    id="a",
    service="sharded",
    kind="canary",
    title="Canary differs",
    workers=frozenset({"rank-1"}),
    layer="",
    text="",
    request_ids=frozenset({f"cmpl-{R1}", f"chatcmpl-{R2}"}),
)


def incidents(seed):
    return [one for one in schedule(KINDS.values(), seed) if isinstance(one, Incident)]


def scored(*others, seconds=None, **changes):
    (incident,) = schedule([KINDS["rank-miscomputes"]], 1)
    issue = dataclasses.replace(RIGHT, **{"layer": incident.answer.layer} | changes)
    return score(incident, TRUTH, [*others, issue], {"a": 7} if seconds is None else seconds)


def test_a_seed_fixes_the_whole_run_and_another_changes_it():
    assert schedule(KINDS.values(), 1) == schedule(reversed(KINDS.values()), 1)
    first, second = ({one.kind.name: one for one in incidents(seed)} for seed in (1, 2))
    assert list(first) != list(second)
    assert sum(first[name] != second[name] for name in KINDS) > len(KINDS) / 2


@pytest.mark.parametrize("seed", range(20))
def test_a_run_has_each_kind_once_and_needs_no_vllm_that_it_has_ended(seed):
    drawn = incidents(seed)
    assert sorted(one.kind.name for one in drawn) == sorted(KINDS)
    assert len(drawn) >= 20
    assert {one.kind.family for one in drawn} == set(Family)
    assert set(Interlude) == {one for one in schedule(KINDS.values(), seed) if isinstance(one, str)}
    for service in (Service.CHAT, Service.SHARDED):
        fatal = [one.kind.is_fatal for one in drawn if one.kind.service is service]
        assert fatal == [False] * (len(fatal) - 1) + [True]
    assert {one.victim for one in drawn if one.kind.service is Service.CHAT} == {0, 1, 2}


def test_the_right_issue_scores_in_full_with_its_touched_requests():
    assert scored() == Score(True, True, True, 2, 1, 7, "Canary differs")


@pytest.mark.parametrize("workers", [{"rank-0"}, {"rank-0", "rank-1"}])
def test_another_rank_is_a_wrong_culprit(workers):
    result = scored(workers=frozenset(workers))
    assert (result.found, result.right_culprit, result.false) == (True, False, ())


def test_a_sound_replica_beside_the_culprit_is_wrong_and_a_false_alarm():
    result = scored(workers=frozenset({"rank-1", "peer"}))
    assert (result.right_culprit, len(result.false)) == (False, 1)


@pytest.mark.parametrize("change", [{"workers": frozenset({"peer"})}, {"kind": "slow"}])
def test_an_issue_of_another_replica_or_family_is_a_miss_and_false(change):
    result = scored(**change)
    assert (result.found, result.right_culprit, len(result.false)) == (False, False, 1)


def test_a_layer_is_right_only_as_a_whole_name():
    (incident,) = schedule([KINDS["rank-miscomputes"]], 1)
    assert scored(layer=f"{incident.answer.layer}.mlp").right_cause
    assert not scored(layer=f"{incident.answer.layer}1").right_cause
    assert not scored(layer="").right_cause


def test_a_second_true_issue_is_one_too_many():
    result = scored(dataclasses.replace(RIGHT, id="b"), seconds={"a": 7, "b": 9})
    assert (result.right_cause, result.seconds, len(result.extra), result.false) == (True, 7, 1, ())


def test_an_issue_that_comes_after_the_repair_is_a_miss():
    assert scored(seconds={}) == Score(instead="canary in sharded: Canary differs")


@pytest.mark.parametrize(
    ("name", "kind", "is_true"),
    [
        ("segfault", "error", True),
        ("unknown-token", "crash", False),
        ("attention-scale", "divergence", True),
        ("broken-sampler", "canary", False),
        ("bit-flip", "output", False),
        ("rank-stopped", "vanished", True),
        ("deadlock", "vanished", False),
    ],
)
def test_another_issue_of_the_victim_is_false_unless_the_fault_explains_it(name, kind, is_true):
    (incident,) = schedule([KINDS[name]], 1)
    result = score(incident, TRUTH, [dataclasses.replace(RIGHT, kind=kind)], {"a": 7})
    assert (result.found, bool(result.instead), bool(result.false)) == (False, is_true, not is_true)


@pytest.mark.parametrize(
    ("misses", "false", "complete", "passed"),
    [(1, [], True, True), (2, [], True, False), (0, ["x"], True, False), (0, [], False, False)],
)
def test_only_a_whole_run_with_95_percent_and_no_false_issue_passes(
    tmp_path, misses, false, complete, passed
):
    report = Report(tmp_path, 1, 20, {})
    for number, one in enumerate(incidents(1)[:20]):
        result = Score() if number < misses else scored()
        report.add(Row(one.kind.name, one.kind.family, "v", one.fault, one.answer, result, None))
    report.add_sound("rollout", 30, false)
    if complete:
        report.complete(100)
    written = json.loads((tmp_path / "report.json").read_text())
    assert (report.passed, written["passed"], len(written["incidents"])) == (passed, passed, 20)
    assert (tmp_path / "report.md").read_text().count("| NO | NO | NO |") == misses


def test_vllm_gets_credit_for_errors_and_for_latency_above_its_peers():
    def counts(seconds, tokens, errors=0):
        name = "vllm:inter_token_latency_seconds"
        return {f"{name}_sum": seconds, f"{name}_count": tokens, "errors": errors}

    before, peers = counts(10, 100, 3), [counts(5, 50), counts(1, 10)]
    assert metric_signs(growth(before, counts(21, 200, 3)), peers) == []
    assert metric_signs(growth(before, counts(30, 200, 5)), peers) == [
        "2 errors",
        "token latency 2.0x",
    ]


def test_an_earlier_hang_does_not_cost_vllm_the_credit_for_a_slowdown():
    def counts(seconds, *buckets):
        name = "vllm:inter_token_latency_seconds"
        bounds = (f"{name}_bucket{bound}" for bound in ("0.1", "0.2", "0.3", "+Inf"))
        totals = {f"{name}_sum": seconds, f"{name}_count": buckets[-1]}
        return totals | dict(zip(bounds, buckets, strict=True))

    with_hang = counts(15 + 60, 0, 100, 100, 101)
    assert metric_signs(counts(25, 0, 0, 100, 100), [with_hang]) == ["token latency 1.7x"]
    assert metric_signs(counts(15, 0, 100, 100, 100), [with_hang]) == []
    assert metric_signs(counts(0, 0, 0, 0, 0), [with_hang]) == []

"""Which rank is blamed, from simulated ranks that wait for each other."""

import math
import random

import pytest

from tensortap.tensors.step_times import Row, StepHistory
from tensortap_collector.analyze.late_rank import RankSteps, late_rank
from tensortap_proto.fleet_pb2 import StepTimes
from tensortap_proto.step_times import Load


def group(work, *, start=None, after=None, link=1.0, first=0, graph=False, seed=0, steps=30):
    """Each rank starts late, works, waits for the last one and the link, and works again."""
    chance, nothing = random.Random(f"{seed} {work} {start}"), [0] * len(work)
    start, after = start or nothing, after or nothing
    histories = [StepHistory() for _ in work]
    for _ in range(steps):
        own = [ms * chance.lognormvariate(0, 0.1) for ms in work]
        met = max(map(sum, zip(start, own, strict=True))) + link * chance.lognormvariate(0, 0.3)
        for rank, history in enumerate(histories):
            ms = met - start[rank] + after[rank]
            stretch = None if graph else math.log(ms / (own[rank] + after[rank]))
            history.add(Row(0, ms / 1000, "decode", Load(8, 8, 800, 800), stretch=stretch))
    ranks, found = range(first, first + len(work)), []
    for rank, history in zip(ranks, histories, strict=True):
        history.describe(times := StepTimes(), 60 * 10**9)
        found.append((str(rank), tuple(ranks), times.past))
    return found


def judge(slow, usual, factor):
    before = {name: windows for name, _, windows in usual}
    return late_rank([RankSteps(*one, before.get(one[0], [])) for one in slow], factor)


def blamed(*arguments):
    found = judge(*arguments)
    assert bool(found.rank) != ("unknown" in found.evidence)
    return found.rank and int(found.rank.name)


@pytest.mark.parametrize(("size", "late"), [(2, 0), (2, 1), (8, 5)])
def test_the_rank_that_works_longer_or_starts_later_is_named(size, late):
    usual, extra = group([10] * size), [6 * (rank == late) for rank in range(size)]
    assert blamed(group([10 + ms for ms in extra]), usual, 1.45) == late
    assert blamed(group([10] * size, start=extra), usual, 1.45) == late


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("slow", "factor"),
    [
        ({"work": [21, 15]}, 1.5),  # all of it
        ({"work": [24, 20]}, 1.7),  # what the ranks share
        ({"work": [14, 10], "link": 9}, 1.5),
        ({"work": [14, 10], "after": [8, 8]}, 1.5),
    ],
)
def test_a_rank_that_does_more_by_design_is_not_blamed_for_that(slow, factor, seed):
    assert blamed(group(**slow, seed=seed), group([14, 10], seed=seed), factor) is None


def test_beside_a_rank_that_does_more_either_can_be_late():
    assert blamed(group([30, 10]), group([12, 10]), 2.4) == 0
    assert blamed(group([12, 20]), group([12, 10]), 1.6) == 1


def test_stages_are_not_compared_but_the_ranks_of_each_are():
    usual = group([10, 10]) + group([30, 30], first=2)
    assert blamed(group([10, 10]) + group([60, 60], first=2), usual, 2) is None
    assert blamed(group([10, 10]) + group([30, 60], first=2), usual, 2) == 3
    assert blamed(group([20, 10]) + group([30, 60], first=2), usual, 2) is None
    assert blamed(group([10]) + group([60], first=1), group([10]) + group([30], first=1), 2) is None


def test_inside_a_graph_only_a_late_start_among_three_or_more_shows():
    def in_graph(work, **late):
        return blamed(group(work, graph=True, **late), group([10] * len(work), graph=True), 2)

    assert in_graph([10] * 4, start=[0, 0, 12, 0]) == 2
    assert in_graph([10, 10, 22, 10]) is None
    assert in_graph([10] * 4, after=[12, 0, 0, 0]) is None
    assert in_graph([10] * 2, after=[12, 0]) is None


def test_too_little_evidence_names_nobody():
    usual = group([10] * 3)
    assert blamed(group([10, 30, 10]), usual, 3) == 1
    assert blamed(group([10, 30, 10], steps=4), usual, 3) is None
    assert blamed(group([10, 30, 10])[:2], usual, 3) is None
    assert blamed(group([10, 30, 10]), [], 3) is None
    assert blamed(group([10, 30, 30]), usual, 3) is None
    assert judge(group([30]), group([10]), 3).evidence == ""


@pytest.mark.parametrize("value", [math.nan, math.inf, -1e30, 1e30])
def test_figures_that_no_agent_sends_name_nobody(value):
    slow = group([10, 30])
    slow[0][-1][0].waits.stretch = value
    assert blamed(slow, group([10, 10]), 3) is None

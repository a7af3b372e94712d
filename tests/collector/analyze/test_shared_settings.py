import math
import random
from collections import Counter

import pytest

from tensortap_collector.analyze.blame import Spread, blame
from tensortap_collector.analyze.census import LiveWorker, take_census
from tensortap_collector.analyze.configuration import combined, differences, in_words, shared_by
from tensortap_collector.analyze.shared_settings import ConfiguredWorker
from tensortap_proto.stored_pb2 import Worker

USUAL = {"dtype": "bf16", "torch": "2.8"}
HALF = USUAL | {"dtype": "fp16"}
HALF_WORDS = "dtype=fp16 (others: bf16)"


def member(n, settings, *, models=("m",), pace=1.0, **fields):
    return ConfiguredWorker(
        worker=Worker(id=f"w{n}", **fields),
        models=models,
        settings=settings,
        pace=pace,
        started=0,
        ended=math.inf,
    )


def judge(fleet, hits, *, kind="error", listed=None):
    fleet = [member(n, one) if isinstance(one, dict) else one for n, one in enumerate(fleet)]
    counts = {"worker": dict(Counter(f"w{n}" for n in hits).most_common(listed))}
    counts["host"] = Counter(filter(None, (fleet[n].worker.host for n in hits)))
    live = take_census(LiveWorker(one.worker, (), one.pace) for one in fleet).replicas
    occurrences = Spread(total=len(hits), counts=counts)
    return blame(occurrences, live, kind=kind, workers=len(set(hits)), configured=fleet)


def test_a_setting_is_the_culprit_where_nothing_else_stands_out():
    found = judge([HALF] * 6 + [USUAL] * 14, [*range(6)] * 9)
    assert found.sentence == f"The 6 workers that have it share {HALF_WORDS}, unlike the other 14"
    assert (found.culprit.dimension, found.culprit.values) == ("setting", ["dtype=fp16"])


def test_one_verdict_names_how_its_replica_differs():
    found = judge([HALF, USUAL, USUAL], [0], kind="canary")
    assert found.culprit.dimension == "worker"
    assert found.sentence.endswith(
        f"The worker that has it runs with {HALF_WORDS}, unlike the other 2"
    )


def test_not_all_that_have_the_setting_need_have_failed_yet_and_strays_do_no_harm():
    found = judge([HALF] * 10 + [USUAL] * 90, [*range(7)] * 40 + [50, 60])
    assert found.sentence.endswith(
        f"The 7 workers that have it most share {HALF_WORDS}, like only 3 of the other 93"
    )


def test_many_differences_are_counted_and_none_is_picked():
    usual, odd = ({f"s{n}": value for n in range(9)} for value in "ab")
    found = judge([odd] * 5 + [usual] * 15, [*range(5)] * 9)
    assert found.sentence.endswith("share 9 distinct settings, unlike the other 15")
    assert (found.culprit, len(found.settings)) == (None, 9)


def test_the_ranks_of_a_replica_count_as_one_with_its_front_end():
    fleet = [
        member(3 * n + part, settings if part else {"python": "3"}, replica=f"r{n}", role=role)
        for n, settings in enumerate([HALF, USUAL, USUAL, USUAL])
        for part, role in enumerate(["frontend", "rank", "rank"])
    ]
    assert (
        f"replica that has it runs with {HALF_WORDS}, unlike the other 3"
        in judge(fleet, [0] * 9).sentence
    )


ON_HOSTS = [member(n, HALF if n < 32 else USUAL, host=f"h{n // 8}") for n in range(64)]


@pytest.mark.parametrize(
    ("fleet", "hits"),
    [
        pytest.param([HALF] + [USUAL] * 3, [0], id="one error"),
        pytest.param([HALF, USUAL], [0] * 99, id="two replicas"),
        pytest.param([HALF] * 4 + [USUAL] * 4, [*range(8)] * 9, id="everywhere"),
        pytest.param([HALF] * 4 + [USUAL] * 4, [0] * 99, id="its likes are sound"),
        pytest.param(ON_HOSTS, [*range(8)] * 9, id="a host explains it"),
        pytest.param([{"n": str(n)} for n in range(9)], [0] * 99, id="differs by nature"),
        pytest.param(
            [{f"s{m}": str(m == n) for m in range(8)} for n in range(8)], [0] * 99, id="all are odd"
        ),
        pytest.param([HALF, {}] + [USUAL] * 6, [0, 1] * 99, id="an odd one is unknown"),
        pytest.param([USUAL | {"x": "1"}] + [USUAL] * 6, [0] * 99, id="others do not say"),
        pytest.param([member(0, HALF, models=("n",))] + [USUAL] * 6, [0] * 99, id="other model"),
        pytest.param([member(0, HALF, pace=999)] + [USUAL] * 6, [0] * 20, id="does all the work"),
    ],
)
def test_nothing_is_named_where_it_could_be_wrong(fleet, hits):
    assert not judge(fleet, hits).settings


def test_a_partial_list_of_workers_names_a_setting_only_if_it_can_cover_them_all():
    fleet = [HALF] * 300 + [USUAL] * 700
    assert judge(fleet, [*range(300)] * 2, listed=100).settings
    assert not judge(fleet, [*range(300), *range(1000)], listed=100).settings


def test_faults_that_fall_at_random_on_a_mixed_fleet_hardly_ever_name_a_setting():
    chance, named = random.Random(1), 0
    for _ in range(300):
        pools = [{name: chance.choice("aab") for name in "pqrs"} for _ in range(4)]
        fleet = chance.choices(pools, k=chance.choice([20, 50]))
        faulty = chance.sample(range(len(fleet)), chance.choice([1, 2, 3, 8]))
        named += bool(judge(fleet, faulty * 30).settings)
    assert named <= 6


def test_two_sets_differ_in_any_value_but_share_only_what_the_others_lack():
    ours = [HALF | {"env.FAST": "1", "own": "1"}, HALF | {"env.FAST": "1", "torch": "2.9"}]
    *found, partly = differences(ours, [USUAL, {}])
    assert in_words([partly]) == "torch=2.8 or 2.9 (others: 2.8)"
    assert not differences([{"slot": str(n)} for n in range(9)], [{"slot": "1"}])
    assert in_words(found) == f"{HALF_WORDS} and env.FAST=1 (others: unset)"
    assert shared_by(ours, [USUAL]) == found
    assert [one.name for one in shared_by([USUAL], ours)] == ["dtype", "env.FAST"]
    assert shared_by([HALF, USUAL | {"dtype": "fp8"}], [USUAL]) == []


def test_parts_are_combined_without_what_they_dispute():
    assert combined([("m", USUAL), ("m", HALF)]) == {"torch": "2.8"}
    assert combined([("m", USUAL), ("n", HALF)])["n: dtype"] == "fp16"

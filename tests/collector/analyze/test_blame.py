import random
from collections import Counter, defaultdict

import pytest

from tensortap_collector.analyze.blame import Spread, blame

FLEET = [
    {
        "worker": f"w{n}",
        "gpu": f"G{n}",
        "host": f"gpu-{n // 4}",
        "rank": str(n % 4),
        "gpu_driver": "570" if n >= 160 else "550",
    }
    for n in range(200)
]


def spread(workers):
    counts = defaultdict(Counter)
    for worker in workers:
        for dimension, value in worker.items():
            counts[dimension][value] += 1
    return Spread(total=len(workers), counts=counts)


def judge(hits, *, live=FLEET, kind="error"):
    occurrences = spread([FLEET[n] for n in hits])
    return blame(occurrences, spread(live), kind=kind, workers=len(set(hits)))


@pytest.mark.parametrize(
    ("hits", "sentence"),
    [
        ([68, 69, 70, 71] * 24 + [68, 1, 2, 3], "97% on host gpu-17, which runs 2% of the workers"),
        ([69] * 9, "100% on GPU G69, which runs 0.5% of the workers"),
        ([*range(160, 200)], "100% on driver 570, which runs 20% of the workers"),
        ([*range(3, 200, 4)], "100% on rank 3, which runs 25% of the workers"),
        ([*range(8)] * 5, "100% on hosts gpu-0 and gpu-1, which run 4% of the workers"),
        ([68, 69] * 9, "100% on host gpu-17, which runs 2% of the workers"),
        ([69] * 999 + [1], "99% on GPU G69, which runs 0.5% of the workers"),
        ([69], "Only on worker w69 so far, with 200 live workers in the service"),
        ([*range(200)], "On 200 workers, with 200 live; no host, GPU or version stands out"),
    ],
)
def test_the_narrowest_part_of_the_fleet_that_explains_an_issue_is_blamed(hits, sentence):
    assert judge(hits).sentence == sentence


def test_failures_that_fall_at_random_hardly_ever_blame_anything():
    chance = random.Random(1)
    sizes = [1, 2, 3, 5, 10, 50] * 100
    blamed = [judge(chance.choices(range(200), k=size)).culprit for size in sizes]
    assert sum(culprit is not None for culprit in blamed) <= len(sizes) / 100


def test_a_verdict_on_a_worker_needs_no_repetition():
    assert judge([7], kind="weights").sentence == "100% on worker w7, out of 200 live workers"


def test_vanished_workers_blame_their_host_only_when_it_took_several():
    alone = judge([0], live=FLEET[4:], kind="vanished")
    together = judge([0, 1, 2, 3], live=FLEET[4:], kind="vanished")
    assert alone.sentence == "100% on worker w0, which is no longer live"
    assert together.sentence == "100% on host gpu-0, which runs none of the live workers"


def test_a_fleet_of_one_or_none_has_no_culprit():
    assert judge([0] * 50, live=FLEET[:1]).culprit is None
    assert "no live worker" in judge([0] * 50, live=[]).sentence


def test_scattered_verdicts_single_nobody_out():
    hits = [0, 41, 82, 123, 164]
    live = [worker for n, worker in enumerate(FLEET) if n not in hits]
    assert judge(hits, live=live, kind="vanished").culprit is None
    assert judge(hits, kind="stuck").culprit is None


def test_a_restart_does_not_blame_some_workers_for_what_they_all_had():
    restarted = [worker | {"worker": f"new-{worker['worker']}"} for worker in FLEET[:4]]
    assert judge([0, 1, 2, 3] * 50, live=restarted).culprit is None

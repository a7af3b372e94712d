"""What silence means. Times here are in seconds, and heartbeats come every ten."""

import pytest

from tensortap_collector.fleet.silence import Route, judge
from tensortap_collector.store.heartbeats import HeartbeatHeader, State


def header(worker, seen, *, since=1, state=State.LIVE, collector="a", relay=""):
    return HeartbeatHeader(
        service="llm",
        worker=worker,
        started=0,
        state=state,
        seen=seen * 1000,
        since=since * 1000,
        interval=10_000,
        collector=collector,
        relay=relay,
    )


def many(count, last, **options):
    """Workers whose last heartbeats are spread over the interval before `last`."""
    return [header(f"w{n}", last - n % 10, **options) for n in range(count)]


def verdicts(headers, now, **up_since):
    """Collector `a` judges. By default it is the only one, and has always been up."""
    up_since = {name: since * 1000 for name, since in ({"a": 0} | up_since).items()}
    found = judge(headers, now=now * 1000, watching_since=up_since["a"], up_since=up_since)
    return (
        sorted(one.worker for one in found.vanished),
        [(cut.route, len(cut.headers)) for cut in found.cuts],
    )


NOTHING = ([], [])


def test_a_worker_vanishes_after_three_missed_heartbeats():
    assert verdicts([header("dead", 100), *many(20, 131)], 131) == NOTHING
    assert verdicts([header("dead", 100), *many(20, 133)], 133) == (["dead"], [])


@pytest.mark.parametrize("relay", ["", "sidecar"])
def test_a_lone_worker_vanishes_too(relay):
    assert verdicts([header("dead", 100, relay=relay)], 133) == (["dead"], [])


@pytest.mark.parametrize("state", [State.LEFT, State.VANISHED])
def test_a_worker_that_has_ended_is_not_judged(state):
    assert verdicts([header("w", 100, state=state)], 1000) == NOTHING


def test_a_dead_hosts_workers_are_each_named():
    assert len(verdicts(many(8, 100), 133)[0]) == 8
    assert len(verdicts([*many(100, 100), header("alive", 133)], 133)[0]) == 100


def test_one_servers_workers_vanish_and_their_sidecar_is_not_blamed():
    workers = many(4, 100, relay="sidecar")
    times = {"now": 133_000, "watching_since": 0, "up_since": {"a": 0}}
    assert judge(workers, replicas=dict.fromkeys(workers, "server"), **times).vanished == workers
    assert judge(workers, **times).vanished == []


def test_silence_during_an_outage_does_not_count():
    assert verdicts(many(100, 100), 1030, a=1000) == NOTHING
    returned = many(100, 1045, since=1005)
    assert verdicts([header("dead", 100), *returned], 1045, a=1000) == (["dead"], [])


def test_another_collectors_outage_does_not_count_either():
    assert verdicts(many(3, 100, collector="b"), 150, b=140) == NOTHING


def test_the_workers_of_a_dead_collector_get_time_to_move_and_are_then_one_fact():
    stranded = many(3, 100, collector="b")
    assert verdicts(stranded, 160) == NOTHING
    assert verdicts(stranded, 170) == ([], [(Route("collector", "b"), 3)])


@pytest.mark.parametrize(("relay", "route"), [("r", ("relay", "r")), ("", ("collector", "a"))])
def test_a_route_that_goes_silent_is_one_fact_at_no_moment_many(relay, route):
    fleet = many(100, 100, relay=relay)
    assert all(verdicts(fleet, now) == NOTHING for now in range(100, 133))
    assert verdicts(fleet, 133) == ([], [(route, 100)])
    assert verdicts(many(100, 100, relay=relay, state=State.UNREACHABLE), 5000) == NOTHING


def test_a_worker_that_does_not_return_with_its_relay_has_vanished():
    dead = header("dead", 100, relay="r", state=State.UNREACHABLE)
    assert verdicts([dead, header("back", 510, since=500, relay="r")], 510) == NOTHING
    assert verdicts([dead, header("back", 540, since=500, relay="r")], 540) == (["dead"], [])


def test_short_lived_neighbours_cannot_put_off_a_verdict_for_ever():
    assert verdicts([header("dead", 100), header("new", 300, since=300)], 300) == (["dead"], [])

from tensortap_collector.analyze.facts import FROM_SPAN, RequestPart, Sender
from tensortap_collector.query.timeline import lanes
from tensortap_proto.request_records import FAILED, RUNNING, UNTIMED, Usage

GATEWAY, FRONT, RANK = Sender("gate", "g", ""), Sender("llm", "f", ""), Sender("llm", "r", "0")


def part(start, end, flags=0, *, times=(), **fields):
    return RequestPart("r", start * 10**6, end * 10**6, flags, usage=Usage.of(*times), **fields)


def phases(parts):
    return {
        sender: [(one["name"], one["at"], one["at"] + one["seconds"]) for one in lane["phases"]]
        for sender, lane in lanes(parts, 0).items()
    }


def test_a_rank_takes_its_engines_phases_and_a_gateway_has_none():
    expected = {
        GATEWAY: [("active", 0, 11)],
        FRONT: [("queue", 1, 3), ("prefill", 3, 5), ("decode", 5, 10)],
        RANK: [("prefill", 3, 5), ("decode", 5, 9)],
    }
    gateway = {GATEWAY: [part(0, 11, FROM_SPAN)]}
    by_front_end = {FRONT: [part(1, 10, times=(2, 4))], RANK: [part(3, 9, steps=5)]}
    by_scheduler = {FRONT: [part(1, 10)], RANK: [part(3, 9, steps=5, times=(2, 4))]}
    assert phases(gateway | by_front_end) == phases(gateway | by_scheduler) == expected


def test_only_the_phases_that_were_timed_are_named():
    assert phases({FRONT: [part(0, 4, times=(None, 1))]})[FRONT] == [
        ("queue and prefill", 0, 1),
        ("decode", 1, 4),
    ]
    assert phases({FRONT: [part(0, 4, times=(1,))]})[FRONT] == [("queue", 0, 1), ("active", 1, 4)]
    assert phases({FRONT: [part(0, 4, times=(9, 8))]})[FRONT] == [("queue", 0, 4)]


def test_a_retry_has_its_own_phases_and_a_running_requests_records_join():
    assert phases({FRONT: [part(0, 2, times=(0, 1)), part(5, 9, times=(0, 3))]})[FRONT] == [
        ("prefill", 0, 1),
        ("decode", 1, 2),
        ("prefill", 5, 8),
        ("decode", 8, 9),
    ]
    assert phases({RANK: [part(0, 3, RUNNING), part(4, 9)]})[RANK] == [("active", 0, 9)]


def test_a_failure_is_marked_once_on_the_worker_that_met_it():
    met = [part(at, at, FAILED | UNTIMED, link="abc") for at in (2, 3)]
    found = lanes({FRONT: [part(0, 5)], RANK: [part(0, 4, FAILED), *met]}, 0)
    assert found[FRONT]["failures"] == []
    assert found[RANK]["failures"] == [{"at": 2, "issue_id": "abc"}]

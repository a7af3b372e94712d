"""The detector of hangs, on heartbeats whose times are given."""

from dataclasses import replace

import pytest

from tensortap_collector.analyze.grouping import by_fingerprint
from tensortap_collector.fleet import hangs, silence
from tensortap_collector.fleet.findings import FleetSummary
from tensortap_collector.store.heartbeats import HeartbeatHeader, State, StoredHeartbeat
from tensortap_proto.fleet_pb2 import Hang, Heartbeat, Position
from tensortap_proto.stored_pb2 import Worker
from tests.support.collector import running_collector, wait_for
from tests.support.heartbeats import beat, heartbeat

BEGAN = 10**9  # when the step began
MODEL = ("/app/model.py", 10, "forward")
COLLECTIVE = [MODEL, ("/lib/torch/distributed/distributed_c10d.py", 7, "all_reduce")]
POLLING = [MODEL, ("/lib/torch/distributed/distributed_c10d.py", 9, "all_reduce")]
LOADING = [MODEL, ("/app/experts.py", 3, "load")]
SAMPLING = [MODEL, ("/app/sampler.py", 5, "pick")]
IDLE = [("/app/serve.py", 2, "main"), ("/lib/vllm/distributed/shm_broadcast.py", 4, "dequeue")]


def at(frames, steps=100, state=Position.IN_STEP, **fields):
    lines = "".join(f'  File "{path}", line {line}, in {name}\n' for path, line, name in frames)
    stack = f"Thread MainThread (most recent call last):\n{lines}"
    return Position(model="m", steps=steps, state=state, stack=stack, **fields)


def stuck(frames, steps=100, state=Position.IN_STEP, heard=5000, **fields):
    position = at(frames, steps, state, millis=5000, request_ids=["r1"])
    fields = {"usual_seconds": 0.005, "age_millis": heard - 5000} | fields
    return heard, {"hang": Hang(position=position, noticed_unix_micro=77, **fields)}


def still(frames, steps=100, state=Position.IN_STEP, heard=2500, **fields):
    return heard, {"standstill": at(frames, steps, state, **fields)}


def between(steps, heard=2500):
    return still(IDLE, steps, Position.BETWEEN_STEPS, heard)


def busy(heard):
    return heard, {}


def fleet(*ranks, now=6000):
    members = []
    for rank, (heard, fields) in enumerate(ranks):
        header = HeartbeatHeader(
            service="llm",
            worker=f"w{rank}",
            started=1,
            state=State.LIVE,
            seen=BEGAN + heard,
            since=0,
            interval=10_000,
            collector="c",
            relay="",
        )
        worker = Worker(service="llm", id=f"w{rank}", replica="a", role="rank", rank=str(rank))
        members.append(StoredHeartbeat(header, worker, Heartbeat(resource=b"%d" % rank, **fields)))
    return FleetSummary(
        now=BEGAN + now,
        collector="c",
        up_since={"c": 0},
        headers=[one.header for one in members],
        overdue={one.header: one for one in members},
        hung=members,
    )


WAITS, ON_GPU = stuck(COLLECTIVE), stuck([], state=Position.ON_DEVICE)


@pytest.mark.parametrize(
    ("ranks", "named", "said"),
    [
        ([WAITS, busy(-3000)], "1", "Rank 1 is silent: it was last heard 9 s ago."),
        ([WAITS, busy(-10), busy(-9000)], "12", "Rank 2 is silent"),
        ([WAITS, between(99, heard=-3000)], "1", "Rank 1 is silent or has not begun the step"),
        ([WAITS, between(99)], "1", "Rank 1 is behind, between steps, in dequeue"),
        ([ON_GPU, ON_GPU, between(99)], "2", "The 2 other ranks are waiting for the GPU"),
        ([WAITS, ON_GPU, between(99)], "2", "1 of the 2 other ranks is in all_reduce"),
        ([WAITS, between(100)], "1", "Rank 1 is elsewhere in the code, between steps"),
        ([stuck(LOADING), between(100)], "0", "Rank 0 is behind, in load (experts.py:3)"),
        ([WAITS, stuck(LOADING)], "1", "Rank 1 is elsewhere in the code, in load"),
        ([WAITS, still(LOADING)], "1", "Rank 1 is elsewhere"),
        ([stuck(COLLECTIVE, 99), stuck(LOADING)], "1", "Rank 1 is elsewhere"),
        ([stuck(SAMPLING), stuck(LOADING), stuck(SAMPLING)], "1", "Rank 1 is elsewhere"),
        ([WAITS, still(LOADING, holds_gil=True)], "1", "Rank 1 holds the GIL, in load"),
        ([WAITS, WAITS, stuck(POLLING)], "012", "All 3 ranks are in the same place"),
        ([ON_GPU, ON_GPU], "01", "in the same place, waiting for the GPU, so none is blamed"),
        ([stuck(SAMPLING), stuck(LOADING)], "01", "different places, and none stands out"),
        ([WAITS, busy(4000)], "0", "It is not known what it waits for"),
        # These two serve apart.
        ([stuck(LOADING), busy(4000)], "0", "Rank 0 is in load"),
        ([stuck(LOADING), between(40)], "0", "Rank 0 is"),
    ],
)
def test_a_replica_has_one_finding_on_the_ranks_that_it_waits_for(ranks, named, said):
    (finding,) = hangs.detect(fleet(*ranks))
    assert b"".join([finding.resource, *finding.fellows]).decode() == named
    assert said in finding.evidence
    assert (finding.fingerprint, finding.request_ids) == (("stuck", "m"), ["r1"])


def test_a_process_that_left_before_it_had_a_role_is_no_rank():
    summary = fleet(WAITS, between(99), busy(-8000))
    *ranks, early = summary.hung
    worker = Worker(service="llm", id="w2", replica="a")
    early = replace(early, worker=worker, header=replace(early.header, state=State.LEFT))
    (finding,) = hangs.detect(replace(summary, hung=[*ranks, early]))
    assert (finding.resource, finding.fellows) == (b"1", [])


def test_the_other_ranks_have_a_second_to_be_heard():
    assert not hangs.detect(fleet(WAITS, busy(-3000), now=5900))


def test_a_quiet_rank_is_not_blamed_early_by_one_that_does_not_wait():
    assert not hangs.detect(fleet(stuck(LOADING), busy(-3000)))
    assert hangs.detect(fleet(stuck(LOADING), busy(-3000), now=9100))[0].resource == b"1"


def test_to_wait_for_a_rank_that_compiles_is_no_hang():
    def after(millis, **fields):
        compiles = still(LOADING, heard=millis, compiling=True)
        return hangs.detect(fleet(stuck(COLLECTIVE, heard=millis, **fields), compiles, now=millis))

    assert not after(90_000)
    assert not after(90_000, ended_age_millis=500)
    assert after(601_000)


def test_a_hang_keeps_its_key_while_ranks_join_it_and_after_it_ends():
    first = stuck(COLLECTIVE, usual_seconds=0)
    later = stuck(LOADING, heard=7000)
    later[1]["hang"].noticed_unix_micro = 99
    over = stuck(COLLECTIVE, usual_seconds=0, heard=9000, ended_age_millis=10)
    fleets = fleet(first, busy(0)), fleet(first, later, now=8000), fleet(over, busy(0), now=9000)
    assert len({hangs.detect(one)[0].key for one in fleets}) == 1


def test_a_worker_that_has_reported_itself_is_not_reported_again():
    assert not hangs.detect(fleet(stuck(LOADING, reported=True)))


def test_a_rank_that_falls_silent_in_a_hang_makes_no_issue_of_vanishing():
    (quiet,) = silence.detect(fleet(stuck(COLLECTIVE, heard=40_000), busy(-3000), now=40_000))
    over = stuck(COLLECTIVE, heard=40_000, ended_age_millis=30_000)
    (loud,) = silence.detect(fleet(over, busy(-3000), now=40_000))
    assert (quiet.is_explained, loud.is_explained) == (True, False)


def test_a_silent_rank_does_not_vanish_while_a_step_that_waits_for_it_may_become_stuck():
    def found(now, state=Position.IN_STEP):
        waiting = still(COLLECTIVE, state=state, heard=now, millis=now)
        return silence.detect(fleet(waiting, busy(-3000), now=now))

    assert not found(40_000)
    for (finding,) in found(91_000), found(40_000, Position.BETWEEN_STEPS):
        assert (finding.resource, finding.is_explained) == (b"1", False)


def test_the_stack_of_a_rank_that_holds_the_gil_is_waited_for_a_moment():
    held = 4000, {"standstill": Position(steps=100, holds_gil=True, millis=4000)}
    assert not hangs.detect(fleet(WAITS, held))
    assert "Rank 1 holds the GIL" in hangs.detect(fleet(WAITS, held, now=7000))[0].evidence


def test_a_lone_ranks_hang_that_is_over_says_how_long_it_lasted():
    (found,) = hangs.detect(fleet(stuck(LOADING, heard=9000, ended_age_millis=1000), now=9000))
    assert found.evidence.startswith("The hang lasted 8 s in all.")


def test_an_issue_has_recovered_once_all_its_hangs_have_ended():
    over = stuck(COLLECTIVE, heard=9000, ended_age_millis=1000)
    issue = by_fingerprint("llm", ["stuck", "m"]).issue_id
    assert hangs.recoveries(fleet(over, WAITS, now=9000)) == {}
    assert hangs.recoveries(fleet(over, over, now=9000)) == {issue: BEGAN + 8000}


def test_a_collector_counts_a_hang_once_and_shows_its_recovery_until_the_next():
    def hear(noticed, **fields):
        for rank in range(2):
            resource = {"tensortap.replica": "a", "tensortap.role": "rank", "tensortap.rank": rank}
            hang = stuck(COLLECTIVE, **fields)[1]["hang"]
            hang.noticed_unix_micro, hang.position.millis = noticed, 0
            assert beat(
                collector, heartbeat(f"w{rank}", resource=resource, hang=hang)
            ).compares_ranks
        return collector.api("issues", kind="stuck")["issues"]

    with running_collector(config="heartbeat_seconds = 0.5") as collector:
        hear(1)
        (issue,) = wait_for(lambda: hear(1, age_millis=2000))
        assert (issue["count"], issue["workers"], issue["recovered_at"]) == (1, 2, None)
        wait_for(lambda: hear(1, ended_age_millis=0)[0]["recovered_at"])
        assert "recovered" in collector.client.get(f"/issues/{issue['id']}").text
        hear(2)
        wait_for(lambda: not hear(2, age_millis=2000)[0]["recovered_at"])

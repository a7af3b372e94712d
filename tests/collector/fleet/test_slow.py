"""The detector of slow replicas, on recorded step times and a simulated clock."""

import math
import re
from types import SimpleNamespace

import pytest

from tensortap.tensors.step_times import cpu_name
from tensortap_collector.analyze.paces import PaceMemory
from tensortap_collector.fleet import slow
from tensortap_collector.fleet.checks import FleetChecks
from tensortap_collector.fleet.findings import resource_of
from tensortap_collector.otlp.batch import Batch
from tensortap_collector.receive.heartbeats import Heartbeats
from tensortap_proto.fleet_pb2 import Model, Weights
from tests.support.batches import opened
from tests.support.heartbeats import heartbeat
from tests.support.timed_fleet import EPOCH, TimedFleet, TimedWorker, traffic

GENERATING = traffic("distilgpt2")


def fleet_of(count, drawn=GENERATING, **model):
    workers = [TimedWorker(f"w{n}", drawn, **model) for n in range(count)]
    return TimedFleet(workers, round_seconds=10)


def said(fleet, worker="w0"):
    """The factor and the sentences of the fleet's only finding."""
    assert list(fleet.findings) == [worker]
    evidence = fleet.findings[worker][1].evidence
    return float(re.search(r"take ([\d.]+) times", evidence)[1]), evidence


@pytest.mark.parametrize(
    ("count", "factor", "compared"),
    [(4, 1.3, "its 3 peers'"), (2, 1.5, "its only peer's"), (1, 1.3, "earlier"), (3, 5, "peers")],
)
def test_a_slowdown_is_found_within_30_seconds(count, factor, compared):
    fleet = TimedFleet(fleet_of(count).workers).run(60)
    fleet.workers[0].factor = factor
    found, evidence = said(fleet.run(30))
    assert found == pytest.approx(factor, rel=0.12)
    assert compared in evidence
    assert "The cause is not known." in evidence


def test_the_finding_has_the_cause_the_preemptions_and_the_stacks():
    fleet = fleet_of(3)

    def with_evidence(worker, share):
        plain = worker.times

        def times(now, into):
            for window in plain(now, into).recent:
                window.examined_seconds, window.preemptions = 1, int(10 * share)
                log = -(1 - share) * math.log(1 - share)
                window.stalls.add(cause="gc", seconds=share, log_seconds=log)
            into.stack_samples = 40
            into.stacks.add(frames=["a.py:3 in inner", "a.py:9 in outer"], samples=31)

        worker.times, worker.factor = times, 1 / (1 - share)

    for worker, share in zip(fleet.workers, (0.5, 0.01, 0.01), strict=True):
        with_evidence(worker, share)
    _, evidence = said(fleet.run(70))
    assert "lost 50% of their time to garbage collection, against 1%" in evidence
    assert "also preempted" in evidence
    assert "not known" not in evidence
    assert fleet.findings["w0"][1].stack == (
        "31 of 40 samples of its steps (most recent call last):\n"
        "  a.py:9 in outer\n  a.py:3 in inner"
    )


@pytest.mark.parametrize("count", [1, 3])
def test_a_cpus_drift_is_no_fault_but_a_larger_slowdown_is(count):
    fleet = fleet_of(count)
    for one in fleet.workers:
        one.hardware = cpu_name()
    for factor, expected in ((1, 0), (1.3, 0), (3.2, 0), (6, count)):
        for one in fleet.workers:
            one.factor = factor
        assert len(fleet.run(70).findings) == len(fleet.slow_now) == expected


def test_a_slow_replica_among_drifting_ones_is_the_culprit():
    fleet = fleet_of(3)
    for one in fleet.workers:
        one.hardware = cpu_name()
    for one, factor in zip(fleet.run(60).workers, (3, 1.3, 1.3), strict=True):
        one.factor = factor
    assert [(name, one.shared) for name, one in fleet.run(50).slow_now.items()] == [("w0", False)]


def test_on_a_cpu_peers_show_a_doubling():
    among_peers = fleet_of(3)
    for one in among_peers.workers:
        one.hardware = cpu_name()
    among_peers.run(60).workers[0].factor = 1.4
    assert not among_peers.run(60).findings
    among_peers.workers[0].factor = 2.5
    assert "peers" in said(among_peers.run(30))[1]


@pytest.mark.parametrize(("part", "is_found"), [(1, True), (0.5, False)])
def test_on_a_cpu_a_cause_shows_a_mild_slowdown_if_it_is_enough_by_itself(part, is_found):
    alone = fleet_of(1)
    (worker,) = alone.workers
    worker.hardware, plain = cpu_name(), worker.times

    def times(now, into):
        share = 1 - 1 / worker.factor**part
        for window in (*plain(now, into).recent, *into.past):
            window.examined_seconds = 1
        for window in into.recent:
            log = -(1 - share) * math.log(1 - share)
            window.stalls.add(cause="gc", seconds=share, log_seconds=log)

    worker.times = times
    alone.run(60).workers[0].factor = 1.35
    assert len(alone.run(40).findings) == is_found
    assert not is_found or "garbage collection" in said(alone)[1]


def test_a_round_looks_for_few_causes_but_has_room_for_a_new_replica(monkeypatch):
    monkeypatch.setattr(slow, "_MAX_EXPLAINED", 1)
    fleet = fleet_of(7)
    fleet.workers[0].factor = fleet.workers[1].factor = 2
    skipped = ["Too many" in one.evidence for one in slow.detect(fleet.run(60).summary())]
    assert sorted(skipped) == [False, True]
    fleet.workers[6].factor = 2
    assert "The cause is not known." in fleet.run(30).findings["w6"][1].evidence


def test_a_replica_that_was_always_slow_is_found_and_all_have_a_pace():
    fleet = fleet_of(4)
    fleet.workers[0].factor = 1.4
    assert said(fleet.run(60))[0] == pytest.approx(1.4, rel=0.1)
    factors = [one.factor for one in fleet.memory.paces]
    assert factors == pytest.approx([1.4, 1, 1, 1], rel=0.1)


def test_half_a_fleet_is_slow_and_one_fast_replica_blames_nobody():
    half, lucky = fleet_of(4), fleet_of(3)
    half.workers[0].factor = half.workers[1].factor = 1.4
    lucky.workers[0].factor = 0.6
    assert sorted(half.run(60).findings) == ["w0", "w1"]
    assert not lucky.run(80).findings


def test_the_phase_that_is_slow_is_named():
    fleet = fleet_of(3).run(40)
    fleet.workers[0].seconds = lambda row, _: row.seconds * (2 if row.phase == "decode" else 1)
    assert said(fleet.run(30))[1].startswith("Its decode steps take")


def test_frequent_stalls_count_though_the_typical_step_is_as_fast():
    fleet = fleet_of(2, traffic("minilm_onnx")).run(30)
    fleet.workers[0].stalls = 1, 0.35
    factor, evidence = said(fleet.run(30))
    assert factor == pytest.approx(1 / 0.65, rel=0.1)
    assert "stalls often" in evidence


def test_few_steps_add_up_over_time():
    fleet = fleet_of(3)
    fleet.workers[0].factor, fleet.workers[0].busy = 1.5, 0.1
    assert said(fleet.run(200))[0] == pytest.approx(1.5, rel=0.15)


@pytest.mark.parametrize("part", ["tokens", "context"])
def test_heavier_traffic_is_not_slowness(part):
    fleet = fleet_of(3, traffic("distilgpt2", part, -1))
    fleet.workers[0].traffic = traffic("distilgpt2", part, 1)
    fleet.run(60).workers[1].traffic = traffic("distilgpt2", part, 2)
    assert not fleet.run(80).findings


def test_another_gpu_dtype_or_parallel_size_is_no_peer_but_eager_mode_is():
    fleet = fleet_of(13)
    for one in fleet.workers[:6]:
        one.factor = 2
    eager, gpu, dtype, autocast, parallel, unknown = fleet.workers[:6]
    eager.settings = {"vllm.model.enforce_eager": "True"}
    gpu.hardware, unknown.hardware = "A100", ""
    dtype.settings = {"model.dtype": "float32"}
    autocast.model.canary.dtype = "float32"
    parallel.settings = {"sglang.tp_size": "1"}
    assert said(fleet.run(50))[0] == pytest.approx(2, rel=0.1)


def test_warm_up_a_short_burst_and_a_hang_that_ended_raise_nothing():
    fleet = fleet_of(4)
    warming, bursting, hanging, _ = fleet.workers
    warming.seconds = lambda row, now: row.seconds * (1 + 2 * math.exp(-now / 20))
    bursting.seconds = lambda row, now: row.seconds * (4 if 52 < now < 59 else 1)
    fleet.run(50)
    hanging.hang(25)
    assert not fleet.run(100).findings


def test_a_replica_that_is_stuck_is_not_also_slow():
    fleet = fleet_of(3).run(30)
    fleet.workers[0].factor, fleet.workers[0].stuck = 3, True
    assert not fleet.run(40).findings


def test_a_replica_stays_slow_through_a_change_of_collector_and_until_it_recovers():
    fleet = fleet_of(1).run(60)
    fleet.workers[0].factor = 1.5
    fleet.run(40).memory = PaceMemory(baselines=fleet.memory.baselines)
    assert fleet.run(400).slow_now["w0"].factor == pytest.approx(1.5, rel=0.1)
    fleet.workers[0].factor = 1
    assert not fleet.run(30).slow_now
    assert [len(keys) for keys in fleet.issues.values()] == [1]


def test_a_silent_rank_is_not_judged_by_its_stale_steps():
    fleet = fleet_of(3)
    for one in fleet.workers:
        one.factor = 1.6
    fleet.run(50).workers[0].due = math.inf
    fleet.workers[1].factor = fleet.workers[2].factor = 1
    assert not fleet.run(30).findings


def test_a_past_of_a_few_steps_is_not_frozen():
    worker = TimedWorker("w0", ([GENERATING[0][0]._replace(seconds=5)], [1]))
    worker.seconds = lambda row, now: row.seconds * (1 if now < 40 else 1.4)
    fleet = TimedFleet([worker], round_seconds=10)
    assert not any(fleet.run(10).memory.baselines for _ in range(7))


def resolve(fleet):
    fleet.memory.resolved = {("llm", "gpt2"): (EPOCH + fleet.now + 1) * 1000}


def update_weights(fleet):
    fleet.workers[0].loaded = fleet.now


@pytest.mark.parametrize("accept", [resolve, update_weights])
def test_a_new_speed_is_accepted_and_later_is_the_baseline(accept):
    worker = TimedWorker("w0", ([GENERATING[0][0]._replace(seconds=0.5)], [1]))
    fleet = TimedFleet([worker], round_seconds=10).run(100)
    worker.factor = 1.5
    assert fleet.run(40).slow_now
    accept(fleet)
    assert not any(fleet.run(10).slow_now for _ in range(5))
    # The rounds in between are skipped, until the worker has begun its next long window.
    fleet.now, worker.due = 1400, 1401
    assert not fleet.run(20).slow_now
    worker.factor = 3
    assert fleet.run(40).slow_now["w0"].factor == pytest.approx(2, rel=0.1)


def test_an_accepted_speed_outlasts_an_idle_hour():
    worker = TimedWorker("w0", ([GENERATING[0][0]._replace(seconds=0.5)], [1]))
    fleet = TimedFleet([worker], round_seconds=10).run(400)
    worker.factor = 1.5
    resolve(fleet.run(40))
    fleet.run(10).workers[0].busy = 0
    fleet.now, worker.due = 5000, 5001
    fleet.run(20).workers[0].busy = 1
    assert not fleet.run(40).slow_now


def test_slowing_down_again_after_a_repair_is_a_new_finding():
    fleet = fleet_of(1).run(60)
    fleet.workers[0].factor = 1.5
    fleet.run(40).workers[0].factor = 1
    resolve(fleet.run(30))
    fleet.run(10).workers[0].factor = 1.5
    assert fleet.run(50).slow_now
    assert [len(keys) for keys in fleet.issues.values()] == [2]


def test_a_replica_that_is_no_slower_than_its_peers_is_not_one_to_drain():
    fleet = fleet_of(4)
    for one in fleet.workers[1:]:
        one.factor = 1.6
    fleet.run(60).workers[0].factor = 1.6
    assert "Its peers take as long" in said(fleet.run(40))[1]
    assert fleet.slow_now["w0"].shared


def test_a_drained_replica_is_no_longer_slow():
    fleet = fleet_of(3)
    fleet.workers[0].factor = 2
    assert list(fleet.run(50).slow_now) == ["w0"]
    fleet.workers[0].busy = 0
    assert not fleet.run(100).slow_now


def test_a_replicas_ranks_count_once():
    fleet = TimedFleet(
        [
            TimedWorker(
                f"{name}{rank}", GENERATING, replica=name, rank=rank, weights=Weights(shard=rank)
            )
            for name in "abc"
            for rank in "01"
        ],
        round_seconds=10,
    )
    for one in fleet.workers:  # The second stage of each is the longer.
        one.factor = (1 + int(one.worker.rank)) * (1.5 if one.worker.replica == "a" else 1)
    assert "its 2 peers'" in said(fleet.run(60), "a0")[1]
    finding = fleet.findings["a0"][1]  # Neither is known to be late, so it names both.
    assert {finding.resource, *finding.fellows} == {resource_of("llm", one) for one in ("a0", "a1")}
    assert [len(keys) for keys in fleet.issues.values()] == [1]


def test_replicas_with_fewer_ranks_are_no_peers():
    sizes = {"a": "0", "b": "01", "c": "01"}
    workers = [
        TimedWorker(name + rank, GENERATING, replica=name, rank=rank)
        for name, ranks in sizes.items()
        for rank in ranks
    ]
    workers[0].factor = 2
    fleet = TimedFleet(workers, round_seconds=10).run(50)
    assert [(one.replica, one.slow) for one in fleet.memory.paces] == [("b", None), ("c", None)]


def test_all_replicas_at_once_are_one_issue():
    fleet = fleet_of(4).run(60)
    for one in fleet.workers:
        one.factor = 1.5
    assert [len(keys) for keys in fleet.run(40).issues.values()] == [4]
    assert [(one.basis, one.shared) for one in fleet.slow_now.values()] == [("past", True)] * 4


@pytest.mark.parametrize(
    ("factor", "dtype", "issues"), [(1.4, "", 1), (1, "", 0), (0.6, "", 0), (2, "float32", 0)]
)
def test_a_slower_version_is_one_issue(factor, dtype, issues):
    fleet = fleet_of(2).run(70)
    for n in range(2):
        fleet.workers.append(new := TimedWorker(f"new{n}", GENERATING, start=70, version="2"))
        new.factor, new.model.canary.dtype = factor, dtype
    assert len(fleet.run(60).issues) == issues
    assert sorted(fleet.findings) == ["new0", "new1"] * issues
    for _, finding in fleet.findings.values():
        assert finding.title == "Steps of gpt2 are slower in 2"
        assert "as long as in version 1" in finding.evidence


@pytest.mark.parametrize("value", [math.nan, 0, 1e30])
def test_figures_that_no_agent_would_send_blind_nothing(value):
    fleet = fleet_of(4)
    fleet.workers[0].factor = 2
    summary = fleet.run(40).summary()
    for window in summary.live["llm", "w1"].heartbeat.models[0].step_times.recent:
        fields = ["typical_seconds", "mean_seconds", "spread", "tokens"]
        for bucket, field in zip(window.buckets, fields, strict=False):
            setattr(bucket, field, value)
    assert [one.workers[0].id for one in slow.detect(summary)] == ["w0"]


def test_a_fleet_without_steps_has_no_pace():
    fleet = fleet_of(0)
    assert slow.detect(fleet.summary()) == []
    assert fleet.memory.paces == []


@pytest.mark.parametrize("replicas", ["abc", "a"])
def test_the_culprit_is_the_rank_that_starts_late_though_only_the_other_looks_slow(replicas):
    def stretched(stretch):
        return [row._replace(stretch=stretch) for row in GENERATING[0]], GENERATING[1]

    workers = [
        TimedWorker(f"{name}{rank}", stretched(0.1), replica=name, rank=rank, rank_group=[0, 1])
        for name in replicas
        for rank in "01"
    ]
    fleet = TimedFleet(workers, round_seconds=10).run(60)
    workers[0].factor, workers[0].traffic = 1.5, stretched(0.1 + math.log(1.5))
    assert "Rank 1 is late" in said(fleet.run(30), "a0")[1]
    assert fleet.slow_now["a"].culprit == "a1"
    finding = fleet.findings["a0"][1]
    assert [finding.resource, *finding.fellows] == [resource_of("llm", "a1")]


@pytest.mark.anyio
async def test_resolving_the_issue_ends_the_mark(server):
    worker = TimedWorker("w0", GENERATING)

    async def keep(signal, data):
        await api.add(Batch.decode(signal, data))

    async def is_marked(now):
        worker.times(now, (model := Model(name="gpt2")).step_times)
        receiver = Heartbeats(api.store, collector="c", interval_seconds=600)
        await receiver.beat(heartbeat("w0", models=[model]))
        await running.round()
        return any(one.slow for one in await api.store.fleet.paces.read("llm"))

    async with opened(server.url) as api:
        keeper = SimpleNamespace(keep=keep)
        running = FleetChecks(api.store, keeper, collector="c", interval_seconds=600, misses=int)
        assert not await is_marked(60)
        worker.factor = 2
        assert await is_marked(81)
        (issue,) = await api.all("issues")
        await api.set_status(issue["id"], "muted")
        assert await is_marked(82)
        await api.set_status(issue["id"], "resolved")
        assert not await is_marked(83)
        assert not await is_marked(110)
        assert [one["status"] for one in await api.all("issues", status="resolved")] == ["resolved"]


@pytest.mark.anyio
async def test_the_mark_and_the_baseline_are_stored_for_the_next_collector(server):
    worker = TimedWorker("w0", GENERATING)

    async def keep(signal, data):
        await api.add(Batch.decode(signal, data))

    async def marks(now, **options):
        """After a heartbeat, and a round by a collector that has just started."""
        worker.times(now, (model := Model(name="gpt2")).step_times)
        receiver = Heartbeats(api.store, collector="c", interval_seconds=600)
        await receiver.beat(heartbeat("w0", models=[model]))
        keeper = SimpleNamespace(keep=keep)
        await FleetChecks(
            api.store, keeper, collector="c", interval_seconds=600, misses=int, **options
        ).round()
        return [one.slow[:2] for one in await api.store.fleet.paces.read("llm")]

    async with opened(server.url) as api:
        assert await marks(60) == []
        worker.factor = 2
        assert await marks(80, disabled=["slow"]) == []
        for now in (81, 300):
            assert await marks(now) == [(pytest.approx(2, rel=0.1), "past")]
        worker.factor = 1
        assert await marks(325) == []
        (issue,) = await api.all("issues")
    assert (issue["kind"], issue["title"], issue["count"]) == ("slow", "Steps of gpt2 are slow", 1)


def test_a_load_that_only_a_far_faster_replica_shares_does_not_make_one_slow():
    light, heavy = (traffic("distilgpt2", "context", lean) for lean in (-2, 2))
    mixes = GENERATING, light, heavy
    fleet = TimedFleet(
        [TimedWorker(f"w{n}", drawn) for n, drawn in enumerate(mixes)], round_seconds=10
    )
    fleet.workers[2].factor = 1 / 1.6
    assert fleet.run(120).findings == {}

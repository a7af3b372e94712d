"""Which GPU the API and the metrics tell a scheduler to drain."""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tensortap_collector.analyze.paces import Pace, PaceMemory, Slowdown
from tensortap_collector.metrics import Reporter
from tensortap_collector.metrics import replicas as replica_metrics
from tensortap_collector.query import replicas as replica_query
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Gpu, GpuReading, Hang, Position, Xid
from tests.collector.query.test_replicas import hear, replicas
from tests.support.batches import error
from tests.support.heartbeats import model

pytestmark = pytest.mark.anyio

BUSY = {"utilization_percent": 95, "throttle_reasons": 4, "sm_clock_mhz": 1700, "pcie_width": 16}
HOT = {"throttle_reasons": 0x20, "sm_clock_mhz": 800}


def rank(replica, number):
    resource = {names.REPLICA: replica, names.ROLE: "rank", names.RANK: str(number)}
    resource |= {names.HOST_NAME: f"node-{replica}{number}", names.POD_NAME: f"pod-{replica}"}
    return {"worker": f"{replica}{number}", "resource": resource}


async def run(api, replica, number, *, reading=None, version="1", xids=(), **fields):
    readings = [GpuReading(**BUSY | (reading or {}))] * 3
    gpu = Gpu(uuid=f"GPU-{replica}{number}", index=number, readings=readings, xids=xids)
    await hear(api, rank(replica, number), gpus=[gpu], models=[model(version=version)], **fields)


async def start(api, fleet="abcd", **fields):
    for replica in fleet:
        for number in (0, 1):
            await run(api, replica, number, **fields)


async def slow(api, fleet, *, late=None, shared=False):
    def pace(replica):
        culprit = "" if late is None else f"{replica}{late}"
        found = Slowdown(1.5, "peers", "", shared, culprit, "it is slow")
        return Pace("llm", replica, f"{replica}0", "gpt2", "1", 1.5, 3, found)

    memory = PaceMemory(paces=list(map(pace, fleet)))
    await api.store.fleet.paces.write(memory, expires=time.time_ns() // 10**6 + 600_000)


async def scrape(api):
    reporter = Reporter(api.store)
    async with reporter.running():
        families = text_string_to_metric_families((await reporter.text()).decode())
    return {one.name.removeprefix("tensortap_"): one.samples for one in families}


async def culprits(api):
    """Each GPU and reason with whether to drain it, on which the API and the metrics agree."""
    listed = {
        (one["gpu"]["uuid"], one["reason"]): one["drain"]
        for replica in (await replicas(api)).values()
        for one in replica["culprits"]
    }
    samples = (await scrape(api)).get("replica_culprit", ())
    assert {(one.labels["gpu"], one.labels["reason"]): one.value for one in samples} == listed
    return listed


async def test_the_late_ranks_gpu_is_drained_and_not_that_of_the_rank_that_waits(api):
    await start(api)
    await slow(api, "b", late=1)
    (found,) = (await replicas(api, health="degraded")).values()
    assert (found["step_time_ratio"], found["reasons"][0]["code"]) == (1.5, "slow")
    place = {"rank": "1", "host": "node-b1", "pod": "pod-b"}
    gpu = {"uuid": "GPU-b1", "index": 1}
    assert found["culprits"] == [
        {"worker": "b1", **place, "gpu": gpu, "reason": "slow", "drain": True}
    ]
    metrics = await scrape(api)
    (culprit,) = metrics["replica_culprit"]
    assert culprit.value == 1
    assert culprit.labels.items() >= (place | {"gpu": "GPU-b1", "gpu_index": "1"}).items()
    assert {one.labels["health"]: one.value for one in metrics["replicas"]} == {
        "degraded": 1,
        "healthy": 3,
    }
    assert len(metrics["replica_health"]) == 8
    assert [one.value for one in metrics["replica_step_time_ratio"]] == [1.5]
    assert {one.value for one in metrics["gpu_sm_clock_hertz"]} == {1.7e9}
    assert {one.labels["reason"] for one in metrics["gpu_throttled_ratio"]} == {"power_cap"}
    await slow(api, "")
    assert await culprits(api) == {}


async def hang(api, replica, steps):
    """Each rank is stuck on one line, having begun so many steps."""
    for number, begun in enumerate(steps):
        at = Position(steps=begun, state=Position.IN_STEP, millis=8000)
        stuck = Hang(position=at, noticed_unix_micro=1, age_millis=5000)
        await run(api, replica, number, stuck=True, hang=stuck, standstill=at)


async def test_of_a_hung_replica_only_the_rank_that_is_behind_is_drained(api):
    await start(api)
    await hang(api, "b", [100, 99])
    assert await culprits(api) == {("GPU-b1", "stuck"): True}
    (reason,) = (await replicas(api, health="unhealthy"))["b"]["reasons"]
    assert (reason["code"], reason["worker"]) == ("stuck", "b1")
    await hang(api, "c", [100, 100])
    assert await culprits(api) == {("GPU-b1", "stuck"): False}  # Half the version hangs.
    await start(api, "bc")
    assert list(await replicas(api, health="healthy")) == list("abcd")


async def test_replicas_are_found_by_host_and_gpu(api):
    await start(api, "ab")
    assert list(await replicas(api, host="node-b0")) == ["b"]
    assert list(await replicas(api, gpu="GPU-a1")) == ["a"]
    assert list(await replicas(api, host="node-a0", gpu="GPU-a1")) == []


async def test_with_no_late_rank_only_a_throttled_gpu_singles_one_out(api):
    await start(api)
    await run(api, "b", 0, reading={"pcie_width": 8})
    await run(api, "c", 0, reading=HOT)  # Its replica is not slow.
    await slow(api, "b")
    assert await culprits(api) == {}
    await run(api, "b", 1, reading=HOT)
    assert await culprits(api) == {("GPU-b1", "gpu_thermal"): True}


async def test_a_slowdown_that_many_share_drains_nothing(api):
    await start(api, "abcdefgh")
    for fleet, drain in (("ab", True), ("abc", False), ("abcdefgh", False)):
        await slow(api, fleet, late=0)
        assert await culprits(api) == {(f"GPU-{one}0", "slow"): drain for one in fleet}
    await slow(api, "a", late=0, shared=True)
    assert await culprits(api) == {}
    assert (await replicas(api))["a"]["reasons"][0]["code"] == "slow_version"


@pytest.mark.parametrize("new", ["x", "xy"])
async def test_a_bad_version_on_few_replicas_drains_nothing(api, new):
    await start(api, "abcdefgh")
    await start(api, new, version="2")
    verdict = error("Wrong", attributes={names.ISSUE_KIND: "canary", names.FINGERPRINT: "c"})
    for replica in new:
        await api.send(verdict, **rank(replica, 0))
    assert await culprits(api) == {(f"GPU-{one}0", "canary"): False for one in new}


async def test_a_verdict_on_several_ranks_blames_none(api):
    await start(api)
    verdict = error("Wrong", attributes={names.ISSUE_KIND: "canary", names.FINGERPRINT: "c"})
    await api.send(verdict, **rank("a", 1))
    assert await culprits(api) == {("GPU-a1", "canary"): True}
    await api.send(verdict, **rank("a", 0))
    assert await culprits(api) == {}


async def test_a_broken_gpu_is_drained_also_for_a_while_after_it_has_ended_its_replica(
    api, monkeypatch
):
    await run(api, "a", 0, xids=[Xid(code=63)], goodbye=True, crashed=True)
    await run(api, "a", 1, xids=[Xid(code=79)], goodbye=True, crashed=True)
    assert await culprits(api) == {("GPU-a1", "gpu_fault"): True}
    monkeypatch.setattr(replica_query, "_PRESENT", -(10**6))
    assert await culprits(api) == {}
    assert not (await scrape(api)).get("replica_health")


async def test_the_limit_keeps_the_least_healthy_and_says_what_it_cut(api, monkeypatch):
    monkeypatch.setattr(replica_metrics, "_MAX_SERIES", 2)
    await start(api)
    await slow(api, "d")
    metrics = await scrape(api)
    assert [one.labels["gpu"] for one in metrics["replica_health"]] == ["GPU-d0", "GPU-d1"]
    cut = {one.labels["metric"]: one.value for one in metrics["replica_series_left_out"]}
    assert (cut["tensortap_replica_health"], sum(cut.values())) == (6, 6)

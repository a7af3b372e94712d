"""Counting, blame and health by replica."""

import random
import time

import pytest
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from tensortap_collector.analyze.resource import origin_of
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Check, Gpu, Xid
from tests.support.batches import SECOND, anomaly, batch, error, log
from tests.support.heartbeats import heartbeat

pytestmark = pytest.mark.anyio

PARTS = ("frontend", "core", "rank0", "rank1")
NOW = time.time_ns()


@pytest.fixture(autouse=True)
def _now(monkeypatch):
    """Tests run minutes after they are collected, and what is that old is no longer recent."""
    monkeypatch.setitem(globals(), "NOW", time.time_ns())


def member(replica, part, **more):
    role, rank = part.rstrip("0123456789"), part.removeprefix("rank")
    resource = {names.REPLICA: replica, names.ROLE: role, names.HOST_NAME: "node"}
    resource |= {names.RANK: rank} if role == "rank" else {names.PROCESS_PID: 7}
    return {"worker": f"{replica}.{part}", "resource": resource} | more


async def hear(api, who, **fields):
    beat = heartbeat(**who, **fields)
    worker = origin_of(Resource.FromString(beat.resource)).worker
    await api.store.fleet.heartbeats.add(worker, beat, interval=10_000, collector="c")


async def start(api, replicas="abcd", parts=PARTS):
    for replica in replicas:
        for part in parts:
            await hear(api, member(replica, part))


def failing(*request_ids, seconds=0, **more):
    named = {names.REQUEST_ID: list(request_ids)} if request_ids else {}
    return error(at=NOW + int(seconds * SECOND) + 1, attributes=named | more)


async def the_issue(api):
    (issue,) = await api.all("issues")
    return await api.get(f"issues/{issue['id']}")


def counts(issue, dimension):
    return {one["value"]: one["count"] for one in issue["breakdowns"][dimension]["values"]}


async def replicas(api, **filters):
    return {one["id"]: one for one in await api.all("replicas", limit=2, **filters)}


async def test_a_fault_that_ranks_share_counts_once_and_blames_their_replica(api):
    await start(api)
    for step in range(70):
        for part in ("rank0", "rank1"):  # The same one is always first.
            nan = anomaly("h.3", at=NOW + step, attributes={names.ANOMALY_REQUEST_IDS: ["r"]})
            await api.send(nan, **member("b", part))
    issue = await the_issue(api)
    assert (issue["count"], issue["workers"], issue["requests"]) == (70, 2, 1)
    assert sum(issue["trend"]["counts"]) == 70
    assert issue["blame"] == "100% on replica b, out of 4 replicas"
    assert (issue["live_workers"], issue["live_replicas"]) == (16, 4)
    assert counts(issue, "replica") == {"b": 70}
    assert counts(issue, "rank") == {"0": 70, "1": 70}
    found = await replicas(api, health="degraded")
    assert list(found) == ["b"]
    assert [one["issue"] for one in found["b"]["reasons"]] == [issue["id"]]


@pytest.mark.parametrize("seed", range(3))
async def test_shared_failures_count_once_in_any_order_and_with_retries(api, seed):
    chance = random.Random(seed)
    times = sorted(chance.sample(range(-500, 0, 7), 12))
    queues = {f"rank{n}": [failing(seconds=at + n / 10) for at in times] for n in range(3)}
    while waiting := [part for part, queue in queues.items() if queue]:
        part, size = chance.choice(waiting), chance.randint(1, 3)
        sent, queues[part] = batch(*queues[part][:size], **member("a", part)), queues[part][size:]
        for _ in range(chance.randint(1, 2)):
            await api.add(sent)
    assert (await the_issue(api))["count"] == 12


async def test_a_storm_counts_once_however_each_rank_folds_it(api):
    for part, sizes in (("rank0", (40, 60)), ("rank1", (10, 75, 15))):
        for second, size in enumerate(sizes):
            folded = failing(f"{part}-{second}", seconds=-second, **{names.ERROR_COUNT: size})
            await api.send(folded, **member("a", part))
    assert (await the_issue(api))["count"] == 100


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((failing("r1"), member("a", "rank0")), (failing("r2"), member("a", "rank1"))),
        ((failing(seconds=-90), member("a", "rank0")), (failing(), member("a", "rank1"))),
        ((failing(), member("a", "rank0")), (failing(), member("b", "rank1"))),
        ((failing(), member("a", "rank0")), (failing(seconds=-1), member("a", "rank0"))),
        ((failing(), member("a", "frontend1")), (failing(), member("a", "frontend2"))),
        ((failing(), {"worker": "old-1"}), (failing(), {"worker": "old-2"})),
    ],
    ids=["requests", "times", "replicas", "one rank", "front ends", "no replica"],
)
async def test_separate_failures_each_count(api, first, second):
    for record, who in (first, second):
        await api.send(record, **who)
    assert (await the_issue(api))["count"] == 2


@pytest.mark.parametrize(
    ("where", "sentence"),
    [
        (["b.rank1"], "100% on worker b.rank1 (rank 1 of b), out of 4 replicas"),
        (["b.frontend"], "100% on replica b, out of 4 replicas"),
        (
            [f"{replica}.core" for replica in "abcd"],
            "On 4 replicas, with 4 live; no host, GPU or version stands out",
        ),
    ],
)
async def test_other_roles_neither_dilute_blame_nor_draw_it(api, where, sentence):
    await start(api)
    for worker in where:
        errors = (failing(f"{worker}-{n}") for n in range(20))
        await api.send(*errors, **member(*worker.split(".")))
    assert (await the_issue(api))["blame"] == sentence


async def test_a_pod_is_blamed_across_its_replicas_restarts(api):
    def in_pod(replica, pod):
        who = member(replica, "rank0")
        who["resource"] |= {names.POD_NAME: pod, names.HOST_NAME: pod}
        return who

    for n in range(4):
        await hear(api, in_pod(f"new-{n}", f"llm-{n}"))
    for run in range(8):
        await api.send(failing(), **in_pod(f"run-{run}", "llm-2"))
        await hear(api, in_pod(f"run-{run}", "llm-2"), goodbye=True)
    assert (await the_issue(api))["blame"] == "100% on pod llm-2, out of 4 replicas"


async def test_replicas_are_listed_with_their_workers_and_checks(api):
    await start(api, "a")
    for part, state in (("rank0", Check.ON), ("rank1", Check.PARTIAL)):
        checks = [Check(name="probes"), Check(name="checksums", state=state, reason=part)]
        await hear(api, member("a", part), checks=checks)
    await start(api, ["s/dp0", "s/dp1"], ["rank0"])
    await start(api, "s", ["frontend"])
    await start(api, ["loading"], ["frontend"])
    await hear(api, {"worker": "older"})
    await api.send(log(), worker="stock")
    found = await replicas(api, service="llm")
    assert {name: (one["health"], one["workers"]) for name, one in found.items()} == {
        "a": ("healthy", ["a.core", "a.frontend", "a.rank0", "a.rank1"]),
        "loading": ("unknown", ["loading.frontend"]),
        "older": ("healthy", ["older"]),
        "s/dp0": ("healthy", ["s.frontend", "s/dp0.rank0"]),
        "s/dp1": ("healthy", ["s.frontend", "s/dp1.rank0"]),
        "stock": ("unknown", ["stock"]),
    }
    named = [one["name"] for one in found["a"]["members"]]
    assert named == ["a/core", "a/frontend-7", "a/rank-0", "a/rank-1"]
    assert found["a"]["checks"] == [
        {"name": "checksums", "state": "partial", "reason": "rank1"},
        {"name": "probes", "state": "on", "reason": None},
    ]
    assert await replicas(api, service="other") == {}


async def test_health_follows_a_replica_through_faults_and_a_restart(api):
    async def health():
        (found,) = (await replicas(api)).values()
        return found["health"], *(one["text"] for one in found["reasons"])

    await start(api, "a")
    await hear(api, member("a", "rank1"), stuck=True)
    assert await health() == ("unhealthy", "a step of rank 1 is stuck")
    await hear(api, member("a", "rank1"))
    assert await health() == ("healthy",)

    verdict = {names.ISSUE_KIND: "weights", names.FINGERPRINT: "w"}
    await api.send(error("A weight differs", attributes=verdict), **member("a", "rank0"))
    assert await health() == ("unhealthy", "A weight differs")
    await api.set_status((await the_issue(api))["id"], "resolved")
    await hear(api, member("a", "core"), goodbye=True, crashed=True)
    assert await health() == ("unhealthy", "core has crashed or was killed")

    again = {"started_unix_micro": time.time_ns() // 1000}
    for part in PARTS:
        await hear(api, member("a", part), goodbye=True, crashed=part == "core")
        await hear(api, member("a", part, worker=f"new-{part}"), **again)
    assert await health() == ("healthy",)
    assert len((await replicas(api))["a"]["workers"]) == 4
    for part in PARTS:
        await hear(api, member("a", part, worker=f"new-{part}"), goodbye=True, **again)
    assert await health() == ("stopped",)


async def not_healthy(api):
    found = await api.all("replicas", health="degraded,unhealthy")
    return {one["id"]: [reason["code"] for reason in one["reasons"]] for one in found}


@pytest.mark.parametrize(
    ("errors", "age", "degraded", "marked"),
    [
        ({"b": 20}, 0, "b", "b"),
        ({"b": 60, "c": 1}, 0, "b", "bc"),
        ({"b": 4}, 0, "", "b"),
        ({"a": 20, "b": 30, "c": 15, "d": 25}, 0, "", "abcd"),
        ({"b": 500}, 400, "", "b"),
        ({"b": 500}, 1000, "", ""),
    ],
)
async def test_only_an_error_that_singles_a_replica_out_now_degrades_it(
    api, errors, age, degraded, marked
):
    await start(api, parts=["rank0"])
    for replica, count in errors.items():
        await api.send(
            failing(seconds=-age, **{names.ERROR_COUNT: count}), **member(replica, "rank0")
        )
    assert await not_healthy(api) == {name: ["error"] for name in degraded}
    assert "".join(await replicas(api, mark="issues")) == marked


async def test_an_old_storm_fades_and_a_regression_spares_the_repaired(api):
    await start(api, parts=["rank0"])
    await api.send(failing(seconds=-3000, **{names.ERROR_COUNT: 800}), **member("a", "rank0"))
    await api.send(failing(), **member("a", "rank0"))
    assert await not_healthy(api) == {}
    await api.set_status((await the_issue(api))["id"], "resolved")
    assert await replicas(api, mark="issues") == {}
    await api.send(error(at=time.time_ns() + SECOND), **member("b", "rank0"))
    assert list(await replicas(api, mark="issues")) == ["b"]
    assert await api.store.issues.by_worker.of_worker("llm", "a.rank0") == []


async def test_a_verdict_ends_with_its_process_though_the_workers_id_stays(api):
    await start(api, "ab", ["rank0"])
    who, verdict = member("a", "rank0"), {names.ISSUE_KIND: "weights", names.FINGERPRINT: "w"}
    await api.send(error(at=NOW - 120 * SECOND, attributes=verdict), **who)
    assert await not_healthy(api) == {"a": ["weights"]}
    await hear(api, who, goodbye=True)
    await hear(api, who, started_unix_micro=(NOW - 60 * SECOND) // 1000)
    found = (await replicas(api))["a"]
    assert (found["health"], found["culprits"], found["open_issues"]) == ("healthy", [], 1)
    await api.send(error(at=NOW, attributes=verdict), **who)
    assert await not_healthy(api) == {"a": ["weights"]}


async def test_no_number_of_issues_or_workers_hides_a_verdict(api):
    def verdict(name, at):
        return error(name, at=at, attributes={names.ISSUE_KIND: "weights", names.FINGERPRINT: name})

    workers = [f"w{n:03}" for n in range(110)]
    for worker in workers:
        await hear(api, {"worker": worker})
        await api.send(verdict("old", NOW - 7200 * SECOND), worker=worker)
    await api.send(*(verdict(f"new {n}", NOW) for n in range(210)), worker="w000")
    assert list(await not_healthy(api)) == workers
    of_worker = api.store.issues.by_worker.of_worker
    assert [len(await of_worker("llm", worker)) for worker in ("w000", "w109")] == [211, 1]
    (first,) = (await api.get("replicas", sort="issues", limit=1))["replicas"]
    assert (first["id"], first["open_issues"], len(first["issues"])) == ("w000", 211, 20)


async def test_replicas_are_sorted_and_searched(api):
    for worker, host, degrees, xids in (
        ("worker-0048", "gpu-1", 60, [79]),
        ("worker-0049", "gpu-17", 70, [48]),
        ("worker-0050", "gpu-18", 97, []),
        ("worker-0051", "gpu-18", 89, []),
    ):
        gpu = Gpu(
            uuid=worker, index=3, temperature_celsius=degrees, xids=[Xid(code=n) for n in xids]
        )
        await hear(api, {"worker": worker, "resource": {names.HOST_NAME: host}}, gpus=[gpu])

    async def found(**filters):
        return [int(name[-2:]) for name in await replicas(api, **filters)]

    assert await found(q="Xid 48") == await found(q="xid48") == [49]
    assert await found(q="Xid 4") == []
    assert await found(q="gpu-1") == [48]
    assert await found(q="worker-005") == [50, 51]
    assert await found(sort="temperature") == [50, 51, 49, 48]
    (hot,) = (await replicas(api, mark="hot")).values()
    assert [one["text"] for one in hot["reasons"]] == ["GPU 3 of the worker is at 97 °C"]
    assert (hot["health"], hot["culprits"]) == ("degraded", [])

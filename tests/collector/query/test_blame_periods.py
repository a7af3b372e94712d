"""Which occurrences an issue's blame covers, and which one it opens on."""

import time

import pytest

from tensortap_collector.analyze import analyze
from tensortap_proto import attributes as names
from tests.support.batches import SECOND, batch, error, log, opened

pytestmark = pytest.mark.anyio

HOUR = 3600 * SECOND


async def fail(api, host, count=1, *, ago=0, worker=None):
    """As it arrives at the time, so that no clock seems wrong."""
    at = time.time_ns() - ago
    record = error("boom", at=at, attributes={names.ERROR_COUNT: count})
    sent = batch(record, worker=worker or f"w-{host}", resource={names.HOST_NAME: host})
    await api.store.add(sent, analyze(sent, at))


async def read(api, **query):
    (issue,) = await api.all("issues")
    return await api.get(f"issues/{issue['id']}", **query)


def hosts(issue):
    return counts(issue["blame_covers"]["breakdowns"]["host"])


def counts(breakdown):
    return {one["value"]: one["count"] for one in breakdown["values"]}


def featured(issue):
    return issue["samples"][issue["featured_sample"]]


@pytest.fixture
async def fleet(api):
    for host in "abcdefghij":
        await api.send(log(), worker=f"w-{host}", resource={names.HOST_NAME: host})


@pytest.mark.usefixtures("fleet")
async def test_a_regressed_issue_blames_only_what_came_since_the_resolve(api):
    await fail(api, "a", 800)
    issue_id = (await read(api))["id"]
    await api.store.issues.set_status(issue_id, "resolved")
    assert hosts(await read(api)) == {"a": 800}
    await fail(api, "b", 80)
    await fail(api, "a", 500, ago=10 * SECOND)  # from the repaired host's spool

    for status in (None, "muted", "open"):
        if status:
            await api.store.issues.set_status(issue_id, status)
        issue = await read(api)
        assert issue["blame"] == "100% on host b, which runs 10% of the workers"
        assert (hosts(issue), featured(issue)["host"], issue["count"]) == ({"b": 80}, "b", 1380)
        assert issue["blame_covers"]["since_resolve"]
        assert counts(issue["breakdowns"]["host"]) == {"a": 1300, "b": 80}  # as `count` is
    assert hosts(await read(api, trend="all")) == {"a": 1300, "b": 80}


@pytest.mark.usefixtures("fleet")
@pytest.mark.parametrize("step", [1, -1])
async def test_blame_follows_the_period_in_any_order_of_arrival(api, step):
    history = [("a", 50_000, 1000), ("b", 5000, 100), ("c", 500, 3), ("d", 50, 0)]
    for host, count, hours in history[::step]:
        await fail(api, host, count, ago=hours * HOUR)

    for oldest, period in enumerate(["all", "30d", "24h", "1h"]):
        issue = await read(api, trend=period)
        assert hosts(issue) == {host: count for host, count, _ in history[oldest:]}
        assert issue["blame_covers"]["count"] == sum(hosts(issue).values())
        assert issue["culprit"]["values"] == [featured(issue)["host"]] == [history[oldest][0]]
    assert (await read(api))["blame_covers"]["period"] == "1h"


async def test_a_period_with_too_little_gives_way_to_a_longer_one(api):
    await fail(api, "a", 30, ago=3 * HOUR)
    assert (await read(api, trend="1h"))["blame_covers"]["period"] == "24h"
    await fail(api, "b")
    assert hosts(await read(api)) == {"a": 30, "b": 1}
    assert hosts(await read(api, trend="1h")) == {"b": 1}


@pytest.mark.usefixtures("fleet")
async def test_an_issue_opens_on_a_culprit_that_has_neither_its_first_nor_its_latest(api):
    await fail(api, "a", ago=HOUR // 2)
    await fail(api, "b", 500, ago=HOUR // 3)
    for host in "cdefghijcdefghij":
        await fail(api, host)
    issue = await read(api)
    assert issue["culprit"]["values"] == [featured(issue)["host"]] == ["b"]
    assert [one["host"] for one in issue["samples"]] == list("ajihgb")  # six at most


@pytest.mark.usefixtures("fleet")
async def test_a_verdict_with_no_culprit_opens_on_its_latest(api):
    slow = {names.ISSUE_KIND: "slow", names.FINGERPRINT: "slow"}
    for days, host in reversed(list(enumerate("abcdefgh"))):
        at = time.time_ns() - 24 * days * HOUR
        record = error("Steps are slow", at=at, attributes=slow)
        sent = batch(record, worker=f"w-{host}", resource={names.HOST_NAME: host})
        await api.store.add(sent, analyze(sent, at))
    issue = await read(api)
    assert (issue["culprit"], featured(issue)["host"]) == (None, "a")


async def test_a_period_does_not_pass_the_workers_that_it_kept_off_as_all(server):
    async with opened(server.url) as api:
        await api.send(log())
        await fail(api, "a", ago=3 * HOUR)
        for n in range(120):
            await fail(api, f"h{n}")
        assert (await read(api))["blame"].startswith("On up to 121 workers")


async def test_an_issue_names_the_gpu_of_each_occurrence_and_finds_a_requests_own(api):
    now = time.time_ns()
    for n in range(30):
        described = {names.GPU_ID: f"GPU-{n}", names.REQUEST_ID: f"r{n}"}
        record = error(f"boom {n}", at=now - (30 - n) * 1000, attributes=described)
        await api.send(record, worker=f"w{n}", resource={names.GPU_ID: "GPU-own"})

    kept = await read(api, request_id="r28")
    sample = featured(kept)
    assert (sample["message"], sample["gpus"]) == ("boom 28", [{"uuid": "GPU-28", "index": None}])
    assert kept["request"]["kept"]
    gone = (await read(api, request_id="r3"))["request"]
    assert (gone["kept"], gone["worker"]) == (False, "w3")
    assert (await read(api, request_id="stranger"))["request"]["time"] is None


async def test_earlier_slices_merge_and_give_their_bytes_back(server):
    async with opened(server.url) as api:
        (shard,) = api.store._shards
        for n in range(110):
            await fail(api, "a", worker=f"w{n}")
        key = f"{shard.prefix}issue:{(await read(api))['id']}"
        before = int(await shard.command("HGET", key, "bytes"))
        for _ in range(3):  # Each resolve seals a slice, and the next one no longer parts it off.
            await api.store.issues.set_status(key.rpartition(":")[2], "resolved")
            await fail(api, "b")

        assert hosts(await read(api, trend="all")) == {"a": 110, "b": 3}
        assert hosts(await read(api)) == {"b": 1}
        fields = await shard.command("HKEYS", key)
        # One, and another if the clock passed a slice's end meanwhile.
        assert sum(field.startswith(b"slice:") for field in fields) in (1, 2)
        assert 0 < int(await shard.command("HGET", key, "bytes")) < before

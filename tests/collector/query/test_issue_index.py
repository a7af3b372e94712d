import itertools
import random
import time

import pytest

from tensortap_collector.store import issue_index, issue_list
from tensortap_proto import attributes as names
from tests.support.batches import SECOND, START, error, opened

pytestmark = pytest.mark.anyio

TITLES = ("disk full", "Straße closed", "ÉCHEC of NCCL", "disk slow " + "x" * 150)


def failure(chance, number, at):
    attributes = {names.FINGERPRINT: f"f{number}", names.ISSUE_KIND: ("stuck", "crash")[number % 2]}
    return error(chance.choice(TITLES), at=at, attributes=attributes)


async def crowd(api):
    """Newer issues than any other, so that a search has to look beyond them."""
    newer = {"at": START + 999 * SECOND}
    await api.send(*(error("crowd", **newer, attributes=named(f"c{n}")) for n in range(3)))


def named(fingerprint):
    return {names.FINGERPRINT: fingerprint}


async def titles(api, **search):
    return [issue["title"] for issue in (await api.get("issues", limit=1, **search))["issues"]]


async def test_a_search_follows_what_another_collector_changes(api, server):
    async with opened(server.url) as other:
        await crowd(other)
        assert await titles(api, q="disk") == []
        await other.send(error("disk full", at=START + SECOND, attributes=named("f")))
        assert await titles(api, q="disk") == ["disk full"]
        await other.send(error("no space", at=START, attributes=named("f")))
        assert await titles(api, q="space") == ["no space"]

        (issue,) = await other.all("issues", q="space")
        await other.set_status(issue["id"], "resolved")
        assert await titles(api, status="resolved") == ["no space"]
        assert await titles(api, status="regressed") == []
        await other.send(error("no space", at=time.time_ns(), attributes=named("f")))
        await other.send(*(error("later", at=time.time_ns(), attributes=named(n)) for n in "abc"))
        assert await titles(api, status="regressed") == ["no space"]


async def test_a_change_through_any_collector_costs_no_scan(api, server, monkeypatch):
    monkeypatch.setattr(issue_index, "_STEP", 2)
    await crowd(api)
    issue = (await api.all("issues"))[-1]
    await api.set_status(issue["id"], "open")  # which reaches every shard
    assert await titles(api, q="disk") == []

    monkeypatch.delattr(issue_index._ChangeLog, "scan")
    async with opened(server.url) as other:
        await other.send(error("disk full", at=START, attributes=named("f")))
        for status in ("resolved", "muted"):
            await other.set_status(issue["id"], status)
    assert await titles(api, q="disk") == ["disk full"]
    assert await titles(api, status="muted") == ["crowd"]


async def test_a_search_follows_more_changes_than_are_kept(api, server):
    server.client.config_set("stream-node-max-entries", 1)  # so that no spare ones are
    await crowd(api)
    issue = (await api.all("issues"))[-1]
    assert await titles(api, q="disk") == []
    await api.send(error("disk full", at=START, attributes=named("f")))
    for _ in range(5):
        await api.set_status(issue["id"], "muted")
    assert max(map(server.client.xlen, server.client.keys("*issues:changes"))) <= 4
    assert await titles(api, q="disk") == ["disk full"]


async def test_a_search_follows_a_redis_that_lost_its_latest_writes_or_everything(api, server):
    await crowd(api)
    await api.send(error("disk full", at=START + SECOND, attributes=named("f")))
    saved = {key: server.client.dump(key) for key in server.client.keys("*")}
    await api.send(error("no space", at=START, attributes=named("f")))
    assert await titles(api, q="space") == ["no space"]

    server.client.flushall()
    for key, value in saved.items():
        server.client.restore(key, 0, value)
    assert await titles(api, q="disk") == ["disk full"]

    server.client.flushall()
    await crowd(api)
    await api.send(error("quota", at=START, attributes=named("f")))
    assert (await titles(api, q="quota"), await titles(api, q="disk")) == (["quota"], [])


async def test_a_search_finds_issues_that_were_stored_without_a_log_of_changes(api, server):
    await crowd(api)
    await api.send(error("disk full", at=START, attributes=named("f")))
    server.client.delete(*server.client.keys("*issues:changes"))
    assert await titles(api, q="disk") == ["disk full"]
    await api.send(error("quota", at=START, attributes=named("g")))
    assert await titles(api, q="quota") == ["quota"]


async def test_a_store_without_a_log_that_loses_all_its_issues_has_none(api, server):
    await crowd(api)
    server.client.delete(*server.client.keys("*issues:changes"))
    assert (await api.get("issues"))["total"] == 3
    server.client.delete(*server.client.keys("*:issue*"))
    assert (await api.get("issues"))["total"] == 0


@pytest.mark.parametrize("round_size", [4, 500], ids=["many pass", "few pass"])
async def test_the_index_changes_no_answer_when_shards_disagree(
    api, server, monkeypatch, round_size
):
    monkeypatch.setattr(issue_list, "_FEW", round_size)
    monkeypatch.setattr(issue_index, "_STEP", 50)
    server.client.config_set("zset-max-listpack-entries", 0)  # or a scan takes one step
    chance = random.Random(1)
    for _ in range(12):
        some = chance.sample(range(80), 20)
        await api.send(*(failure(chance, n, START + chance.randrange(999) * SECOND) for n in some))
    for issue in chance.sample(await api.all("issues"), 40):
        await api.set_status(issue["id"], chance.choice(["resolved", "resolved", "muted"]))
        # One of the shards misses the change.
        key = chance.choice(sorted(server.client.keys(f"*:issue:{issue['id']}")))
        if chance.random() < 0.5:
            server.client.hdel(key, "status", "status_at")
    await api.send(*(failure(chance, n, time.time_ns()) for n in range(0, 80, 3)))
    everything = await api.all("issues")
    assert {issue["status"] for issue in everything} == {"open", "regressed", "resolved", "muted"}

    searches = [{}, {"q": "DISK slow"}, {"q": "strasse"}, {"q": "échec", "kind": "crash"}]
    searches += [{"q": everything[-1]["id"][:6]}, {"q": "stuck"}]
    statuses = ["", "open,regressed", "regressed", "resolved", "muted"]
    for search, status in itertools.product(searches, statuses):
        words = search.get("q", "").casefold().split()
        expected = [
            issue["id"]
            for issue in everything
            if all(word in issue["title"].casefold() or word == issue["id"][:6] for word in words)
            and issue["kind"] == search.get("kind", issue["kind"])
            and (not status or issue["status"] in status)
        ]
        found = await api.all("issues", limit=10, status=status, **search)
        assert [issue["id"] for issue in found] == expected, (search, status)
        assert (await api.get("issues", limit=1, status=status, **search))["total"] == len(expected)

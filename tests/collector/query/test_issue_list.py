"""The orders of the list of issues, its rates and totals, and paging while issues recur."""

import random
import time

import pytest

from tensortap_collector.analyze.paces import Pace, PaceMemory, Slowdown
from tensortap_collector.store import issue_cursors, issue_list
from tensortap_collector.store.issue_parts import pack_trend, rate_of
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker
from tests.support.batches import SECOND, anomaly, error, opened
from tests.support.heartbeats import heartbeat

pytestmark = pytest.mark.anyio

MINUTE = 60 * SECOND


def failure(title, count=1, *, ago=0, kind=None):
    attributes = {names.FINGERPRINT: title, names.ERROR_COUNT: count}
    attributes |= {names.ISSUE_KIND: kind} if kind else {}
    return error(title, at=time.time_ns() - ago, attributes=attributes)


async def listed(api, **query):
    return {issue["title"]: issue for issue in await api.all("issues", **query)}


async def refusal(api, **query):
    response = await api.http.get("issues", params=query)
    assert response.status_code == 400
    return response.json()["error"]


async def hear(api, worker, **fields):
    beat = heartbeat(worker, **fields)
    await api.store.fleet.heartbeats.add(
        Worker(id=worker, service="llm"), beat, interval=10_000, collector="c"
    )


@pytest.mark.parametrize("second", [0, 15, 59])
def test_a_steady_rate_reads_the_same_all_through_a_minute(second):
    minutes = dict.fromkeys(range(940, 1000), 3000) | {1000: 50 * second}
    assert rate_of([pack_trend(minutes)], 60_000 + second) == pytest.approx(3000)
    assert rate_of([pack_trend(minutes)], 60_000 + 360 + second) == 0


async def test_the_rate_is_of_the_last_minutes_and_counts_are_of_the_period(api):
    await api.send(failure("over", 90_000, ago=20 * MINUTE), failure("over", 7, ago=120 * MINUTE))
    for minute in (1, 2):  # in several shards
        await api.send(failure("storm", 7_500, ago=minute * MINUTE))
    await api.send(failure("drip", 5))

    assert list(await listed(api)) == ["drip", "storm", "over"]
    found = await listed(api, sort="rate", limit=2)
    figures = [(title, one["rate"], one["period_count"]) for title, one in found.items()]
    assert figures == [("storm", 3000, 15_000), ("drip", 1, 5), ("over", 0, 90_000)]
    found = await listed(api, trend="24h")
    assert (found["over"]["period_count"], found["storm"]["rate"]) == (90_007, 3000)
    assert "sort must be" in await refusal(api, sort="loud")


async def test_a_replica_that_is_still_slow_hung_or_wrong_comes_before_any_noise(api):
    for n, kind in enumerate(("canary", "slow", "stuck")):
        await hear(api, kind)
        await api.send(failure(kind, kind=kind, ago=(30 + n) * MINUTE), worker=kind)
    slow = Pace("llm", "r", "slow", "gpt2", "1", 1.5, 3, Slowdown(1.5, "peers", "", False, "", ""))
    paces, later = api.store.fleet.paces, time.time_ns() // 10**6 + 600_000
    await paces.write(PaceMemory(paces=[slow]), expires=later)
    await api.send(failure("storm", 15_000), failure("noise", 100), failure("muted", 99_000))
    await api.send(failure("crash", kind="crash", ago=MINUTE))
    await api.send(anomaly("h.3", at=time.time_ns()))
    xid = {names.FINGERPRINT: ["xid", "48"]}
    await api.send(error("Xid 48", at=time.time_ns() - 2 * MINUTE, attributes=xid))
    await api.send(failure("quiet", ago=10 * MINUTE))
    await api.set_status((await listed(api))["muted"]["id"], "muted")

    found = await listed(api, sort="worst", limit=4)
    rest = ["storm", "nan in h.3", "crash", "Xid 48", "noise", "muted", "quiet"]
    assert list(found) == ["canary", "slow", "stuck", *rest]
    assert [one["ongoing"] for one in found.values()] == [True] * 3 + [False] * 7

    await hear(api, "canary", goodbye=True)
    await hear(api, "canary", started_unix_micro=time.time_ns() // 1000)  # a restart
    await paces.write(PaceMemory(), expires=later)
    await api.store.issues.note_recovery(found["stuck"]["id"], time.time_ns() // 1000)
    found = await listed(api, sort="worst")
    assert list(found) == [*rest, "canary", "slow", "stuck"]
    assert not any(one["ongoing"] for one in found.values())


@pytest.mark.parametrize(
    ("replica", "worker", "ongoing"), [("a", "a0", True), ("a", "a1", True), ("b", "b0", False)]
)
async def test_a_slow_issue_goes_on_only_with_its_own_replica(api, replica, worker, ongoing):
    for name in ("a0", "a1", "b0"):
        who = Worker(id=name, service="llm", replica=name[0])
        await api.store.fleet.heartbeats.add(who, heartbeat(name), interval=10_000, collector="c")
    await api.send(failure("slow", kind="slow", ago=30 * MINUTE), worker="a0")
    slow = Slowdown(1.5, "peers", "", False, "", "")
    memory = PaceMemory(paces=[Pace("llm", replica, worker, "gpt2", "1", 1.5, 3, slow)])
    await api.store.fleet.paces.write(memory, expires=time.time_ns() // 10**6 + 600_000)
    assert (await listed(api, sort="worst"))["slow"]["ongoing"] is ongoing


async def test_totals_follow_the_filters(api):
    await api.send(*(failure(f"disk {n}", ago=n * 10 * MINUTE) for n in range(4)), failure("net"))
    await api.send(failure("disk"), service="asr")
    await api.set_status((await listed(api))["disk 0"]["id"], "muted")
    page = await api.get("issues", service="llm", q="disk", since="25m", status="open", limit=1)
    assert page["total"] == 2
    assert page["by_status"] == {"open": 2, "regressed": 0, "resolved": 0, "muted": 1}


@pytest.mark.parametrize("sort", ["recent", "rate", "worst"])
async def test_pages_skip_and_repeat_nothing_while_issues_recur(api, server, monkeypatch, sort):
    monkeypatch.setattr(issue_cursors, "_MAX_NAMED", 10)
    monkeypatch.setattr(issue_list, "_FEW", 20)
    chance, titles = random.Random(3), [f"cause {n}" for n in range(50)]
    await api.send(*(failure(one, ago=chance.randrange(1, 12) * MINUTE) for one in titles))
    seen, cursor = [], ""
    async with opened(server.url) as other:
        while cursor is not None:
            page = await chance.choice([api, other]).get(
                "issues", sort=sort, limit=7, cursor=cursor
            )
            seen += [issue["title"] for issue in page["issues"]]
            cursor = page["next_cursor"]
            assert len(cursor or "") < 150
            recurring = (
                failure(one, chance.randrange(1, 999)) for one in chance.sample(titles, 15)
            )
            await api.send(*recurring, *(failure(f"new {len(seen)} {n}") for n in range(8)))
    assert sorted(seen) == sorted(titles)


async def test_cursors_take_bounded_room_and_paging_needs_no_write(api, server, monkeypatch):
    monkeypatch.setattr(issue_cursors, "_MAX_NAMED", 0)
    monkeypatch.setattr(issue_cursors, "_MAX_BYTES", 500)
    await api.send(*(failure(f"cause {n}") for n in range(6)))
    first, *_, last = [(await api.get("issues", limit=n))["next_cursor"] for n in range(1, 6)]
    assert len((await api.get("issues", cursor=last))["issues"]) == 1
    assert "too old" in await refusal(api, cursor=first)

    server.client.config_set("min-replicas-to-write", 1)
    try:
        assert len(await listed(api, limit=2)) == 6
    finally:
        server.client.config_set("min-replicas-to-write", 0)

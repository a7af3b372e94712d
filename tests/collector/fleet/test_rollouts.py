"""Rollouts, from heartbeats through the store to the comparison and the issues."""

import math
import random
import time
from types import SimpleNamespace

import pytest

from tensortap_collector.analyze.releases import Member, ReleaseKey, matching, names_of, updated
from tensortap_collector.fleet import rollouts
from tensortap_collector.fleet.checks import FleetChecks
from tensortap_collector.fleet.findings import FleetSummary
from tensortap_collector.otlp.batch import Batch
from tensortap_collector.receive.heartbeats import Heartbeats
from tensortap_collector.store import releases as kept
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Check, Model
from tensortap_proto.stored_pb2 import Worker
from tests.support.batches import error, opened
from tests.support.heartbeats import heartbeat
from tests.support.redis_server import RedisServer
from tests.support.releases import HOUR, MODEL, served

pytestmark = pytest.mark.anyio

TUNED = (1, 7, 8)
FAULTS = {
    "canary": {"loss": 5.5},
    "output": {"answers": (120, 200)},
    "error": {"requests": (160, 400)},
}


class Fleet:
    def __init__(self, api):
        self.api = api
        self._heartbeats = Heartbeats(api.store, collector="c", interval_seconds=600)

    async def beat(self, worker, *models, **fields):
        await self._heartbeats.beat(heartbeat(worker, models=models, **fields))

    async def start(self, version, replicas=3, *, service="llm", build="", **state):
        resource = {names.SERVICE_VERSION: build} if build else {}
        for n in range(replicas):
            worker = f"{build or version}-{n}"
            await self.beat(worker, served(version, **state), service=service, resource=resource)

    async def stop(self, version, replicas=3):
        for n in range(replicas):
            await self.beat(f"{version}-{n}", Model(name=MODEL, version=version), goodbye=True)

    async def check(self):
        """By a collector that has just started. Returns each issue's kind and workers."""

        async def keep(signal, data):
            await self.api.add(Batch.decode(signal, data))

        keeper = SimpleNamespace(keep=keep)
        checks = FleetChecks(self.api.store, keeper, collector="c", interval_seconds=1, misses=int)
        await checks.round()
        found = []
        for issue in await self.api.all("issues"):
            whole = await self.api.get(f"issues/{issue['id']}")
            workers = sorted(one["value"] for one in whole["breakdowns"]["worker"]["values"])
            found.append((issue["kind"], workers))
        return found

    async def compare(self, a="v1", b="v2", **more):
        answer = await self.api.get("compare", model=MODEL, a=a, b=b, **more)
        rows = {row["name"]: row for row in answer["rows"]}
        return SimpleNamespace(**answer | {"rows": rows})

    async def refusal(self, **given):
        response = await self.api.http.get("compare", params={"model": MODEL} | given)
        return response.status_code, response.json()["error"]


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as running:
        yield running


@pytest.fixture
async def fleet(redis, caplog):
    redis.client.flushall()
    async with opened(redis.url) as api:
        yield Fleet(api)
    assert not [one for one in caplog.get_records("call") if one.levelname == "ERROR"]


async def test_two_versions_are_put_side_by_side(fleet):
    await fleet.start("v1", age=HOUR)
    await fleet.start("v2", 2, checksums=TUNED, dtype="float16", seconds=0.03, requests=(1, 400))
    found = await fleet.compare()
    assert (found.a["live_replicas"], found.b["live_replicas"]) == (3, 2)
    assert [row["verdict"] for row in found.rows.values()] == [
        *("alike", "worse", "alike", "different", "different", "different")
    ]
    assert found.rows["error rate"]["b"]["text"] == "0.25% (2 of 800)"
    assert found.rows["step time"]["b"]["ratio"] == pytest.approx(1.5)
    assert found.rows["canary"]["reason"] == "The results differ from h.1 on."
    assert found.rows["weights"]["differences"] == [{"name": "h.1.weight"}, {"name": "h.2.weight"}]
    assert found.rows["settings"]["differences"] == [
        {"name": "model.dtype", "a": ["float32"], "b": ["float16"]}
    ]
    assert found.sentence == "Version v2 is worse than v1 in step time."
    assert (
        await fleet.compare("v2", "v1")
    ).sentence == "Version v1 is better than v2 in step time."
    assert await fleet.check() == []


async def test_a_change_on_only_some_replicas_is_not_called_equal(fleet):
    await fleet.start("v1")
    await fleet.start("v2")
    await fleet.start("v2", 1, dtype="float16", checksums=TUNED)
    rows = (await fleet.compare()).rows
    assert rows["settings"]["differences"] == [
        {"name": "model.dtype", "a": ["float32"], "b": ["float16", "float32"]}
    ]
    assert rows["weights"]["reason"] == "The commonest are equal, but some workers have others."


@pytest.mark.parametrize(("failed", "verdict"), [(400, "worse"), (200, "different")])
async def test_failing_always_is_worse_than_failing_often(fleet, failed, verdict):
    await fleet.start("v1", 1, age=HOUR, requests=(100, 400))
    await fleet.start("v2", 1, requests=(failed, 400))
    assert (await fleet.compare()).rows["error rate"]["verdict"] == verdict


async def test_a_build_keeps_its_name_beside_versions_that_begin_with_it(fleet):
    for version, build in (("4a", "4"), ("4b", "4"), ("4a", "5")):
        await fleet.beat(version + build, served(version), resource={names.SERVICE_VERSION: build})
    assert (await fleet.compare("4", "5")).a["name"] == "4"


async def test_what_is_unknown_says_why(fleet):
    await fleet.start("v1")
    off = Check(name="canary", state=Check.OFF, reason="TENSORTAP_CANARY is 0")
    await fleet.beat("bare", Model(name=MODEL, version="v2"), checks=[off])
    found = await fleet.compare()
    assert {row["verdict"] for row in found.rows.values()} == {"unknown"}
    assert found.rows["canary"]["reason"] == "No canary has run in v2: TENSORTAP_CANARY is 0."
    assert found.sentence == "Too little is known to compare version v2 with v1."

    await fleet.beat("bare", served("v2", requests=(3, 5), answers=(0, 3), load=20, tokenizer=2))
    assert (await fleet.compare()).sentence == (
        "Version v2 is like v1 in weights and settings;"
        " error rate, step time, output health and canary could not be compared."
    )


@pytest.mark.parametrize("state", [{"loss": math.nan}, {"loss": 10.8, "tokenizer": 2}])
async def test_a_canary_that_has_broken_down_is_worse_with_any_tokenizer(fleet, state):
    await fleet.start("v1", 1)
    await fleet.start("v2", 1, **state)
    assert (await fleet.compare()).sentence == "Version v2 is worse than v1 in canary."


async def test_a_version_outlives_its_workers_and_their_heartbeats(fleet, monkeypatch, redis):
    await fleet.start("v1", 12, age=HOUR)
    await fleet.check()
    await fleet.stop("v1", 12)  # These goodbyes say nothing but the model's name.
    await fleet.check()
    monkeypatch.setattr(kept, "_JUST_ENDED_MS", 0)
    await fleet.start("v2", checksums=TUNED, loss=5.5)
    found = await fleet.compare()
    assert (found.a["replicas"], found.a["live_replicas"]) == (8, 0)
    assert "unknown" not in {row["verdict"] for row in found.rows.values()}
    assert found.rows["weights"]["reason"] == "Changed: 2 of 3."
    assert found.sentence == "Version v2 is worse than v1 in canary."
    assert await fleet.check() == [("canary", ["v2-0", "v2-1", "v2-2"])]

    monkeypatch.setattr("tensortap_collector.store.fleet.KEPT_SECONDS", -1)
    await fleet.api.store.fleet.trim()
    assert (await fleet.refusal(a="v1", b="v2"))[0] == 404
    (state,) = redis.client.keys("*:state")
    assert int(redis.client.hget(state, "releases_bytes")) == 0


async def test_a_worker_may_swap_its_model(fleet):
    await fleet.beat("w", served("v1", age=HOUR))
    await fleet.check()
    await fleet.beat("w", served("v2", checksums=TUNED, **FAULTS["error"]))
    assert (await fleet.compare()).sentence == "Version v2 is worse than v1 in error rate."
    assert await fleet.check() == [("error", ["w"])]


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("by", ["version", "build"])
async def test_a_worse_version_is_one_issue_that_names_its_bad_replicas(fleet, kind, by):
    def start(name, replicas, **state):
        if by == "build":
            return fleet.start("", replicas, build=name, **state)
        return fleet.start(name, replicas, **state)

    await start("v1", 2, age=HOUR, checksums=(4, 5, 6))
    for replicas in (2, 3):  # as in a rolling update
        await start("v2", replicas, **FAULTS[kind])
        assert await fleet.check() == [(kind, [f"v2-{n}" for n in range(replicas)])]
    assert (await fleet.compare()).sentence.startswith("Version v2 is worse than v1 in ")


async def test_a_version_with_every_symptom_is_one_issue(fleet):
    await fleet.start("v1", age=HOUR)
    for loss in (10.8, 10.9):
        await fleet.start("v2", checksums=TUNED, loss=loss, answers=(200, 200), requests=(99, 99))
        assert await fleet.check() == [("canary", ["v2-0", "v2-1", "v2-2"])]


@pytest.mark.parametrize(("logged", "issues"), [(100, 1), (3, 2)])
async def test_failures_that_have_an_issue_get_no_second_one(fleet, logged, issues):
    await fleet.start("v1", age=HOUR)
    await fleet.start("v2", **FAULTS["error"])
    folded = {names.ERROR_COUNT: logged}
    await fleet.api.send(error("boom", at=time.time_ns(), attributes=folded), worker="v2-0")
    assert len(await fleet.check()) == issues


async def test_an_engines_front_end_and_ranks_count_a_request_once(fleet):
    for version, age, failed in (("v1", HOUR, 0), ("v2", 0, 160)):
        whole = served(version, age=age, requests=(failed, 400))
        front = Model(name=MODEL, version=version, requests=whole.requests, outputs=whole.outputs)
        resource = {names.REPLICA: version, names.ROLE: "frontend"}
        await fleet.beat(f"{version}-front", front, resource=resource)
        for number in range(4):  # two data-parallel replicas of two ranks
            rank = served(version, age=age, requests=(0, 200), answers=None)
            rank.weights.shard = str(number % 2)
            resource = {names.REPLICA: f"{version}/dp{number // 2}", names.ROLE: "rank"}
            await fleet.beat(f"{version}-{number}", rank, resource=resource | {names.RANK: number})
    found = await fleet.compare()
    assert found.b["replicas"] == 2
    assert [found.rows["error rate"][side]["text"] for side in "ab"] == [
        *("0% (0 of 400)", "40% (160 of 400)")
    ]
    assert found.rows["output health"]["b"]["judged"] == 200
    assert found.rows["weights"]["b"]["text"] == "2 shards"
    assert await fleet.check() == [("error", ["v2-front"])]


async def test_one_bad_replica_is_not_its_version(fleet):
    await fleet.start("v1", age=HOUR)
    await fleet.start("v2")
    await fleet.start("v2", 1, requests=(400, 400))
    found = await fleet.compare()
    assert "only 1 of the 3 replicas of v2" in found.rows["error rate"]["reason"]
    assert await fleet.check() == []


async def test_names_that_are_unknown_or_unclear_get_those_that_are_known(fleet):
    old, new = "ab12" + "0" * 36, "ab34" + "0" * 36
    await fleet.start(old)
    await fleet.start(new)
    await fleet.start("v9", service="batch")
    found = await fleet.compare("ab1", "ab3")
    assert (found.service, found.a["name"], found.b["name"]) == ("llm", old, new)
    assert found.sentence.startswith("Version ab3400000000 is like ab1200000000 in ")
    for given, status, words in (
        ({"a": "ab", "b": "ab3"}, 400, f"begins several versions: {old}, {new}"),
        ({"a": "ab1", "b": "cd"}, 404, f"has no version 'cd'; known: {old}, {new}"),
        ({"a": "ab1", "b": "v9"}, 404, f"{new} in llm, v9 in batch"),
        ({"a": "ab1", "b": old}, 400, "have workers in common"),
        ({"a": "ab1"}, 400, "two of its versions"),
        ({"a": "1", "b": "2", "model": "gpt"}, 404, f"a model 'gpt'; known: {MODEL}"),
    ):
        code, message = await fleet.refusal(**given)
        assert (code, words in message) == (status, True), message
    await fleet.start(old, service="batch")
    await fleet.start(new, 1, service="batch")
    assert "say which: batch, llm" in (await fleet.refusal(a=old, b=new))[1]
    assert (await fleet.compare(old, new, service="batch")).b["replicas"] == 1


def test_each_release_has_a_name_that_stands_for_it_alone():
    chance, parts = random.Random(1), ("", "1", "12", "2", "v1")
    every = [ReleaseKey("llm", MODEL, version, build) for version in parts for build in parts]
    for _ in range(300):
        keys = chance.sample(every, chance.randint(1, 6))
        for key, name in names_of(keys).items():
            assert matching(name, keys) == [[key]], (name, keys)


def findings(old, new, *, old_ended=None):
    """Of replicas' models, with no store. `old_ended` is so many milliseconds ago."""
    now, live, members = 100 * 24 * HOUR, {}, []
    for n, one in enumerate([*old, *new]):
        worker, ago = Worker(id=f"w{n}", service="llm"), old_ended if n < len(old) else None
        seen, is_live = now - (ago or 0), ago is None
        members.append(
            Member(worker=worker, started=1, seen=seen, is_live=is_live, model=one, settings={})
        )
        header = SimpleNamespace(member=worker.id.encode())
        live["llm", worker.id] = SimpleNamespace(header=header, heartbeat=heartbeat())
    releases = updated([], members)
    summary = FleetSummary(now=now, collector="c", up_since={}, live=live, releases=releases)
    return rollouts.detect(summary)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param({}, {"checksums": TUNED, "loss": 3.4}, id="a fine-tune"),
        pytest.param({"loss": 3.2}, {"dtype": "int4", "loss": 5.9}, id="a weak model, quantised"),
        pytest.param({"loss": 0.8}, {"tokenizer": 2, "loss": 4.0}, id="another tokenizer"),
        pytest.param({}, {"seconds": 0.2}, id="slower"),
        pytest.param({}, {"requests": (9, 9), "answers": (1, 1)}, id="few requests"),
        pytest.param({"requests": (0, 5)}, {"requests": (100, 400)}, id="few earlier requests"),
        pytest.param({}, {"requests": (200, 400), "recent": (0, 100)}, id="a bad start, over"),
        pytest.param(
            {"requests": (60, 10**6), "recent": (60, 100)},
            {"requests": (240, 400)},
            id="an outage of both",
        ),
        *(pytest.param(fault, {}, id=f"a fix of {kind}") for kind, fault in FAULTS.items()),
        *(pytest.param(fault, fault, id=f"the same {kind}") for kind, fault in FAULTS.items()),
    ],
)
def test_a_version_that_is_merely_different_raises_nothing(old, new):
    assert not findings([served("v1", age=HOUR, **old)] * 3, [served("v2", **new)] * 3)


@pytest.mark.parametrize(("kind", "minutes"), [("error", 10), ("output", 60), ("canary", 24 * 60)])
def test_a_version_that_has_ended_is_a_baseline_for_a_time(kind, minutes):
    old, new = [served("v1", age=HOUR)], [served("v2", **FAULTS[kind])]
    (found,) = findings(old, new, old_ended=(minutes - 1) * 60_000)
    assert (found.kind, "its only replica" in found.evidence) == (kind, True)
    assert not findings(old, new, old_ended=(minutes + 1) * 60_000)


@pytest.mark.parametrize("kind", FAULTS)
def test_a_version_that_stands_idle_is_a_baseline_only_for_the_canary(kind):
    old = served("v1", age=3 * HOUR)
    old.step_times.recent[0].age_millis = 2 * HOUR
    assert bool(findings([old], [served("v2", **FAULTS[kind])])) == (kind == "canary")


def test_a_version_that_degenerates_has_examples():
    new = served("v2", **FAULTS["output"])
    new.outputs.examples.append("r7")
    (found,) = findings([served("v1", age=HOUR)], [new])
    assert found.request_ids == ["r7"]


def test_sound_rollouts_with_unlike_traffic_raise_nothing():
    chance = random.Random(17)

    def version(name, age, failing, looping):
        def drawn(share, most):
            count = int(most ** chance.random())
            share *= chance.uniform(0.7, 1.4)  # Each replica has its own clients.
            return sum(chance.random() < share for _ in range(count)), count

        loss = chance.uniform(1.4, 3.5)
        return [
            served(
                name,
                age=age,
                loss=loss,
                requests=(requests := drawn(failing, 100)),
                recent=requests,
                answers=drawn(looping, 200),
            )
            for _ in range(chance.choice((1, 1, 2, 5)))
        ]

    for _ in range(150):
        shares = chance.choice((0, 0.01, 0.05, 0.2)), chance.choice((0, 0.02, 0.08))
        assert not findings(version("v1", HOUR, *shares), version("v2", 0, *shares))

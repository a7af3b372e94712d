"""A fault that returns is reported again, and one that lasts or flickers is not."""

from types import SimpleNamespace

import pytest

from tensortap_collector.fleet.checks import FleetChecks
from tensortap_collector.otlp.batch import Batch
from tensortap_collector.receive.heartbeats import Heartbeats
from tensortap_proto.fleet_pb2 import AnswerCounts, Layer, Model
from tests.support.batches import opened
from tests.support.heartbeats import heartbeat, model
from tests.support.redis_server import RedisServer
from tests.support.releases import HOUR, served
from tests.support.timed_fleet import TimedWorker, traffic

pytestmark = pytest.mark.anyio


# Each of these gives a fleet's models by worker, and the fault is in w0.
def weights(is_faulty, *, culprits=("w0",)):
    return {w: model(1, 2, 3 + (is_faulty and w in culprits)) for w in ("w0", "w1", "a", "b", "c")}


def canary(is_faulty):
    return {"w0": served("v1", loss=11 if is_faulty else 1.6)}


def layers(is_faulty):
    def with_factor(factor):
        rms = [Layer(name=f"h.{n}", rms=[factor if n > 2 else 1] * 3) for n in range(6)]
        return model(1, layers=rms, step_kind="decode")

    return {"w0": with_factor(30 if is_faulty else 1), "a": with_factor(1), "b": with_factor(1)}


def outputs(is_faulty):
    return {"w0": served("v1", answers=(200 * is_faulty, 200))}


def rollouts(is_faulty):
    failing = served("v2", requests=(160, 400), recent=(40 * is_faulty, 100))
    return {"a": served("v1", age=HOUR), "w0": failing}


def slow_against_peers():
    workers = [TimedWorker(name, traffic("distilgpt2")) for name in ("w0", "a", "b")]
    clock = iter(range(60, 600, 30))

    def models(is_faulty):
        workers[0].factor, now = 1 + is_faulty, next(clock)
        found = {name: Model(name="gpt2") for name in ("w0", "a", "b")}
        for worker, one in zip(workers, found.values(), strict=True):
            worker.times(now, one.step_times)
        return found

    return models


class Fleet:
    def __init__(self, api, redis):
        self._api, self._redis = api, redis
        self._heartbeats = Heartbeats(api.store, collector="c", interval_seconds=600)
        self.change_collector()

    def change_collector(self):
        async def keep(signal, data):
            await self._api.add(Batch.decode(signal, data))

        self._checks = FleetChecks(
            self._api.store,
            SimpleNamespace(keep=keep),
            collector="c",
            interval_seconds=10,
            misses=int,
        )

    async def shows(self, models):
        """The status and count of the only issue, after heartbeats and a round."""
        for worker, one in models.items():
            await self._heartbeats.beat(heartbeat(worker, models=[one]))
        await self._checks.round()
        (self._issue,) = await self._api.all("issues")
        return self._issue["status"], self._issue["count"]

    async def set_status(self, status):
        await self._api.set_status(self._issue["id"], status)

    def wait(self, seconds):
        """As Redis would remember it."""
        for key in self._redis.keys("*reports:used"):
            for field in self._redis.zrange(key, 0, -1):
                self._redis.zincrby(key, -1000 * seconds, field)


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as running:
        yield running


@pytest.fixture
async def fleet(redis, caplog):
    redis.client.flushall()
    async with opened(redis.url) as api:
        yield Fleet(api, redis.client)
    assert not [one for one in caplog.get_records("call") if one.levelname == "ERROR"]


@pytest.mark.parametrize("fault", [weights, canary, layers, outputs, rollouts, slow_against_peers])
async def test_a_fault_that_returns_after_its_issue_was_resolved_regresses_it(fleet, fault):
    models = fault() if fault is slow_against_peers else fault
    assert await fleet.shows(models(True)) == ("open", 1)
    assert await fleet.shows(models(False)) == ("open", 1)
    await fleet.set_status("resolved")
    assert await fleet.shows(models(False)) == ("resolved", 1)
    assert await fleet.shows(models(True)) == ("regressed", 2)
    assert await fleet.shows(models(True)) == ("regressed", 2)


@pytest.mark.parametrize(
    ("status", "absent", "then"),
    [
        ("open", 300, ("open", 1)),
        ("muted", 300, ("muted", 1)),
        ("open", 600, ("open", 2)),
        ("resolved", 0, ("resolved", 1)),
        ("resolved", 60, ("regressed", 2)),
    ],
)
@pytest.mark.parametrize("changes_collector", [False, True])
async def test_a_short_absence_is_no_end(fleet, status, absent, then, changes_collector):
    await fleet.shows(weights(True))
    await fleet.set_status(status)
    assert await fleet.shows(weights(True)) == (status, 1)
    await fleet.shows(weights(False))
    fleet.wait(absent)
    if changes_collector:
        fleet.change_collector()
    assert await fleet.shows(weights(True)) == then


async def test_a_fault_that_lasts_is_quiet_at_each_new_collector(fleet):
    await fleet.shows(weights(True))
    await fleet.set_status("resolved")
    for _ in range(4):
        fleet.wait(20)
        fleet.change_collector()
        assert await fleet.shows(weights(True)) == ("resolved", 1)


async def test_a_relapse_joins_an_issue_that_another_replica_has_regressed(fleet):
    await fleet.shows(weights(True))
    await fleet.shows(weights(False))
    await fleet.set_status("resolved")
    assert await fleet.shows(weights(True, culprits=["w1"])) == ("regressed", 2)
    assert await fleet.shows(weights(True, culprits=["w0", "w1"])) == ("regressed", 3)


async def test_old_answers_neither_make_a_relapse_nor_hide_one(fleet):
    def answers(recent, earlier):
        own = served("v1", answers=(recent, 200))
        own.outputs.earlier.add(decoding=AnswerCounts.SAMPLED, collapsed=earlier, judged=400)
        return {"w0": own, "a": served("v1"), "b": served("v1")}

    assert await fleet.shows(answers(200, 200)) == ("open", 1)
    assert await fleet.shows(answers(0, 400)) == ("open", 1)
    await fleet.shows(answers(0, 0))
    await fleet.set_status("resolved")
    assert await fleet.shows(answers(0, 400)) == ("resolved", 1)
    assert await fleet.shows(answers(200, 400)) == ("regressed", 2)

"""The fleet checks of real collectors, with heartbeats made here."""

import asyncio
import contextlib
import json
import signal
import threading
import time
from types import SimpleNamespace

import httpx
import pytest

from tensortap_collector.fleet import checks
from tensortap_collector.fleet.findings import FleetFinding, resource_of
from tensortap_collector.otlp.batch import Batch
from tensortap_proto import attributes as names
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.stored_pb2 import Worker
from tests.support.batches import anomaly, error, opened
from tests.support.collector import running_collector, wait_for
from tests.support.heartbeats import beat, heartbeat, model
from tests.support.redis_server import RedisServer

QUICK = "heartbeat_seconds = 0.2"


@contextlib.contextmanager
def beating(collector, workers):
    """Keeps sending a heartbeat for each of `workers`, which maps ids to heartbeats' fields."""
    done = threading.Event()

    def run():
        while not done.wait(0.1):
            for worker, fields in workers.items():
                with contextlib.suppress(httpx.HTTPError):
                    beat(collector, heartbeat(worker, **fields))

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def states(collector):
    return {worker["id"]: worker["state"] for worker in collector.api("workers")["workers"]}


def culprits(collector):
    found = []
    for issue in collector.api("issues")["issues"]:
        workers = collector.api(f"issues/{issue['id']}")["breakdowns"]["worker"]["values"]
        found += [(issue["kind"], one["value"], one["count"]) for one in workers]
    return sorted(found)


def test_two_collectors_report_each_fault_once_and_nothing_else():
    replicas = {f"w{n}": {"models": [model(1, 2, 3 + (n == 3))]} for n in range(4)}
    replicas |= {
        f"c{n}": {"models": [model(*[7 + (n == 2)] * 4, name="other", weights_age_millis=0)]}
        for n in range(3)
    }
    with RedisServer() as redis:
        redis.client.set("tensortap:format", json.dumps({"version": 1, "shards": 4}))
        with (
            running_collector(redis=redis.url, config=QUICK) as first,
            running_collector(redis=redis.url, config=QUICK) as second,
            beating(second, replicas),
        ):
            wait_for(lambda: len(states(second)) == 7)
            beat(second, heartbeat("dead", steps=1234))
            beat(second, heartbeat("polite", goodbye=True))
            beat(second, heartbeat("restarted", started_unix_micro=1))
            beat(second, heartbeat("restarted", started_unix_micro=2, goodbye=True))
            for n in range(20):
                beat(second, heartbeat(f"behind-{n}", relay="rack-7"))
            expected = [
                ("vanished", "dead", 1),
                ("vanished", "rack-7", 1),
                ("vanished", "restarted", 1),
                ("weights", "c2", 1),
                ("weights", "w3", 1),
            ]
            wait_for(lambda: len(culprits(second)) >= len(expected))

            # The other collector takes over the lease, and finds the same outlier.
            first.stop(signal.SIGKILL)
            beat(second, heartbeat("last"))
            wait_for(lambda: states(second)["last"] == "vanished")
            assert culprits(second) == sorted([*expected, ("vanished", "last", 1)])
            known = states(second)
            assert [known[name] for name in ("w3", "dead", "polite", "behind-0")] == [
                *("live", "vanished", "left", "unreachable")
            ]
            (record,) = second.api("logs", worker="dead")["logs"]
            assert "1,234 steps" in record["message"]
            beat(second, heartbeat("dead"))
            assert states(second)["dead"] == "live"


def test_a_vanished_issue_has_recovered_once_all_its_workers_are_heard_again():
    def issue():
        (found,) = collector.api("issues")["issues"]
        return found

    with running_collector(config=QUICK) as collector, beating(collector, {"sound": {}}):
        for worker in ("w1", "w2"):
            beat(collector, heartbeat(worker))
        wait_for(lambda: len(culprits(collector)) == 2)
        with beating(collector, {"w1": {}}):
            wait_for(lambda: states(collector)["w1"] == "live")
            time.sleep(0.5)  # several rounds
            assert not issue()["recovered_at"]
            with beating(collector, {"w2": {}}):
                wait_for(lambda: issue()["recovered_at"])
            wait_for(lambda: issue()["count"] == 3)
            assert not issue()["recovered_at"]


def test_an_outage_of_redis_or_of_the_collector_makes_nobody_vanish():
    @contextlib.contextmanager
    def without_redis():
        redis.kill()
        with pytest.raises(httpx.HTTPStatusError, match="503"):
            beat(collector, heartbeat("w1"))
        yield
        redis.start()

    @contextlib.contextmanager
    def frozen():
        collector.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            collector.process.send_signal(signal.SIGCONT)

    with (
        RedisServer("--appendonly", "yes", "--appendfsync", "always") as redis,
        running_collector(redis=redis.url, config=QUICK) as collector,
    ):
        for outage in (without_redis, frozen):
            for worker in ("w1", "w2"):
                beat(collector, heartbeat(worker))
            with outage():
                time.sleep(2.8)  # longer than a worker may be silent
            wait_for(lambda: collector.client.get("/readyz").is_success)
            time.sleep(0.4)  # several rounds, before any worker has returned
            assert states(collector) == {"w1": "live", "w2": "live"}
        assert culprits(collector) == []


@pytest.mark.anyio
async def test_a_new_detector_is_recorded_once_and_a_broken_one_stops_no_other(
    server, monkeypatch, caplog
):
    def lonely(fleet):
        finding = FleetFinding(
            key="lonely",
            kind=IssueKind.STUCK,
            fingerprint=["lonely"],
            title="No worker at all",
            evidence=f"There are {len(fleet.headers)}.",
            resource=resource_of("llm", "nobody"),
        )
        return [finding]

    async def keep(signal, payload):
        await api.add(Batch.decode(signal, payload))

    table = [checks.Detector("broken", lambda _: 1 / 0, True), checks.Detector("new", lonely, True)]
    monkeypatch.setattr(checks, "DETECTORS", table)
    async with opened(server.url) as api:
        for _ in range(2):  # The second stands for a restart.
            running = checks.FleetChecks(
                api.store, SimpleNamespace(keep=keep), collector="a", interval_seconds=1, misses=int
            )
            await running.round()
            await running.round()
        (issue,) = await api.all("issues")
    assert (issue["title"], issue["kind"], issue["count"]) == ("No worker at all", "stuck", 1)
    assert caplog.text.count("The fleet detector broken failed") == 2


@pytest.mark.anyio
async def test_silence_is_watched_while_a_comparison_lasts(server, monkeypatch):
    comparing, watched, rounds = threading.Event(), threading.Event(), []

    def watch(_):
        if comparing.is_set():
            rounds.append(None)
        if len(rounds) == 2:
            watched.set()
        return []

    def compare(_):
        comparing.set()
        watched.wait(60)
        return []

    table = [checks.Detector("watch", watch, False), checks.Detector("compare", compare, True)]
    monkeypatch.setattr(checks, "DETECTORS", table)
    async with opened(server.url) as api:
        running = checks.FleetChecks(
            api.store, SimpleNamespace(keep=print), collector="a", interval_seconds=0.5, misses=int
        )
        task = asyncio.create_task(running.keep_checking())
        try:
            assert await asyncio.to_thread(watched.wait, 30)
        finally:
            watched.set()
            task.cancel()
            await asyncio.wait([task])


@pytest.mark.anyio
async def test_one_incident_makes_one_issue(server, monkeypatch):
    def naming(kind, *groups):
        def detect(fleet):
            return [
                FleetFinding(
                    key=f"{kind} {group}",
                    kind=kind,
                    fingerprint=[kind, group],
                    title=f"{kind} of {group}",
                    evidence="",
                    resource=resource_of("llm", group.split()[0]),
                    model=model(1, name="draft" if (kind, group) == ("canary", "two") else "gpt2"),
                    workers=[fleet.live["llm", name].worker for name in group.split()],
                    is_early=(kind, group) == ("canary", "early"),
                )
                for group in groups
            ]

        return detect

    async def keep(signal, payload):
        await api.add(Batch.decode(signal, payload))

    damage = {IssueKind.WEIGHTS, IssueKind.TENSOR}
    canary = naming(IssueKind.CANARY, "rank-0", "nan", "restarted", "odd", "early", "two")
    output = naming(IssueKind.OUTPUT, "odd", "early", "loops", "odd nan other", "odd other", "two")
    table = [
        checks.Detector("canary", canary, True, damage),
        checks.Detector("output", output, True, damage | {IssueKind.CANARY}),
    ]
    monkeypatch.setattr(checks, "DETECTORS", table)
    now = time.time_ns()
    changed = {names.ISSUE_KIND: "weights", names.FINGERPRINT: "w"}
    async with opened(server.url) as api:
        for name in "rank-0 rank-1 nan restarted odd loops other early two".split():  # noqa: SIM905
            worker = Worker(id=name, service="llm", replica="split" if "rank" in name else "")
            started = now // 1000 + (10**8 if name == "restarted" else -(10**8))
            sent = heartbeat(name, started_unix_micro=started)
            await api.store.fleet.heartbeats.add(worker, sent, interval=60_000, collector="a")
        for name in ("rank-1", "restarted"):
            await api.send(error("changed", at=now, attributes=changed), worker=name)
        await api.send(anomaly("h.3", at=now), worker="nan")
        # A worker's third model has these, which say nothing of its other two.
        await api.send(anomaly("h.3", model="reranker", at=now), worker="two")
        elsewhere = changed | {names.FINGERPRINT: "r", names.MODEL_NAME: "reranker"}
        await api.send(error("changed", at=now, attributes=elsewhere), worker="two")
        own = {issue["id"] for issue in await api.all("issues")}
        for _ in range(2):  # Nor do they follow once the others are resolved.
            await checks.FleetChecks(
                api.store, SimpleNamespace(keep=keep), collector="a", interval_seconds=1, misses=int
            ).round()
            for issue_id in own:
                await api.set_status(issue_id, "resolved")
        found = [issue["title"] for issue in await api.all("issues") if issue["id"] not in own]
    assert sorted(found) == [
        *("canary of odd", "canary of restarted", "canary of two"),
        *("output of loops", "output of odd other", "output of two"),
    ]

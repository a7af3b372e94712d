"""A destination's trouble stays its own: its backlog moves to the disk, and comes back whole."""

import asyncio
import contextlib
import dataclasses
import errno
import os

import grpc
import pytest
from prometheus_client import CollectorRegistry

from tensortap_collector import store as storage
from tensortap_collector.export import backlog, pump
from tensortap_collector.export.disk import Disk, Space
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.receive.admission import Full
from tensortap_collector.receive.ingest import Ingest
from tensortap_collector.settings import Destination, Settings, StartupError
from tensortap_proto import otlp
from tests.support.batches import batch, bulky_span, log
from tests.support.otlp_sink import Sink
from tests.support.redis_server import RedisServer, redis_cluster

pytestmark = pytest.mark.anyio

BUDGET = 400_000
COUNT = 120  # batches of 5 kB, which exceed the budget


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr(otlp, "LONGEST_BACKOFF", 0.05)
    monkeypatch.setattr(pump, "_FINISH_SECONDS", 0)
    for name in ("BUSY_CHECK", "IDLE_CHECK", "REFUSED_RETRY"):
        monkeypatch.setattr(backlog, f"_{name}_SECONDS", 0.02)


@pytest.fixture
def url():
    with RedisServer() as redis:
        yield redis.url


class Rig:
    def __init__(self, store, destinations, space):
        self.store, self.destinations, self.space = store, destinations, space
        self.issues, self.sent = [], []
        self._tasks = []

    @contextlib.asynccontextmanager
    async def exporting(self, *, alone=True, **space):
        async def raise_issue(title, evidence):
            self.issues.append(f"{title}. {evidence}")
            return True

        options = {"space": dataclasses.replace(self.space, **space), "raise_issue": raise_issue}
        registry = CollectorRegistry()
        async with pump.exporting(
            self.store, self.destinations, registry, alone=alone, **options
        ) as tasks:
            self._tasks.append(tasks)
            yield
            self._tasks.remove(tasks)

    async def send(self, count=COUNT, signal=Signal.TRACES):
        for _ in range(count):
            self.sent.append(name := str(len(self.sent)))
            padding = {"attributes": {"padding": os.urandom(5000).hex()}}
            record = bulky_span() if signal is Signal.TRACES else log(name, **padding)
            if signal is Signal.TRACES:
                record.name = name
            payload = batch(record).request.SerializeToString()

            async def is_kept(payload=payload):
                with contextlib.suppress(Full):
                    return await Ingest(self.store, CollectorRegistry()).keep(signal, payload), 1

            await self.until(is_kept)

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not await condition():
                for task in (task for tasks in self._tasks for task in tasks if task.done()):
                    task.result()
                await self.store.trim()
                await asyncio.sleep(0.03)

    async def counts(self, name="dead"):
        (found,) = (d for d in (await self.store.status()).destinations if d.name == name)
        return {key: n for key, n in dataclasses.asdict(found).items() if type(n) is int and n}

    async def drained(self, name="dead"):
        async def is_empty():
            return "backlog" not in await self.counts(name)

        await self.until(is_empty)
        return await self.counts(name)

    async def issue(self):
        async def is_raised():
            return self.issues

        await self.until(is_raised)
        return self.issues[0]


@contextlib.asynccontextmanager
async def rigged(url, folder, *, budget=BUDGET, grace=600, **sinks):
    destinations = [
        Destination(name=name, endpoint=f"grpc://{sink.endpoint}", signals=["traces", "logs"])
        for name, sink in sinks.items()
    ]
    routes = [storage.Destination(name=each.name, signals=each.signals) for each in destinations]
    retention = storage.Retention(max_bytes=budget, destination_grace=grace)
    store = await storage.Store.open(url, retention=retention, destinations=routes)
    try:
        yield Rig(store, destinations, Space(folder, 1 << 30))
    finally:
        await store.close()


def names(sink):
    return sorted((span.name for span in sink.spans), key=int)


TROUBLES = {
    "unavailable": lambda sink: sink.refuse(),
    "hung": lambda sink: sink.stall(),
    "expired token": lambda sink: sink.refuse(grpc.StatusCode.UNAUTHENTICATED),
    "internal error": lambda sink: sink.refuse(grpc.StatusCode.INTERNAL),
    "no such service": lambda sink: sink.refuse(grpc.StatusCode.UNIMPLEMENTED),
}


@pytest.mark.parametrize("trouble", TROUBLES)
async def test_a_destination_in_trouble_holds_up_nothing_and_later_gets_everything(
    url, tmp_path, sink, trouble
):
    with Sink() as dead:
        TROUBLES[trouble](dead)
        async with rigged(url, tmp_path, dead=dead, sound=sink) as rig:
            async with rig.exporting():
                await rig.send()
                assert await rig.drained("sound") == {"exported": COUNT}
                assert (await rig.counts()).keys() <= {"backlog", "parked"}
            dead.accept()
            await rig.store.parked.release("retry")
            async with rig.exporting():
                assert await rig.drained() == {"exported": COUNT}
    assert (names(sink), set(names(dead)), rig.issues) == (rig.sent, set(rig.sent), [])
    assert list(tmp_path.iterdir()) == []


async def test_two_dead_destinations_of_logs_on_a_cluster_lose_nothing(tmp_path, sink, monkeypatch):
    monkeypatch.setattr(backlog, "_BUSY_CHECK_SECONDS", 0.1)  # for each of 64 queues
    with redis_cluster() as masters, Sink() as other:
        sink.stall()
        other.stall()
        options = {"budget": 16 * 100_000, "dead": sink, "other": other}
        async with rigged(masters[0].url, tmp_path, **options) as rig, rig.exporting():
            await rig.send(300, Signal.LOGS)
            sink.accept()
            assert await rig.drained() == {"exported": 300}
            other.accept()
            assert await rig.drained("other") == {"exported": 300}
    for each in (sink, other):
        assert {record.body.string_value for record in each.logs} == set(rig.sent)


async def test_past_the_bound_the_oldest_are_dropped_counted_and_raised(url, tmp_path, sink):
    sink.refuse(grpc.StatusCode.UNAUTHENTICATED)
    async with rigged(url, tmp_path, dead=sink) as rig, rig.exporting(max_bytes=200_000):
        await rig.send()
        assert (await rig.issue()).startswith("Export to dead is dropping its oldest data")
        assert max(path.stat().st_size for path in tmp_path.glob("*.sqlite")) <= 250_000
        sink.accept()
        counts = await rig.drained()
    assert counts["exported"] == len(sink.spans) == COUNT - counts["dropped"] - counts["parked"]
    assert names(sink)[-15:] == rig.sent[-15:]


async def test_a_collector_adopts_the_file_of_one_that_has_stopped(url, tmp_path, sink):
    sink.refuse()
    async with rigged(url, tmp_path, dead=sink) as rig, contextlib.AsyncExitStack() as first:
        await first.enter_async_context(rig.exporting())
        await rig.send()
        async with rig.exporting():
            assert len(list(tmp_path.glob("*.sqlite"))) == 2
            await first.aclose()
            sink.accept()
            assert await rig.drained() == {"exported": COUNT}
    assert set(names(sink)) == set(rig.sent)


async def test_a_missing_file_counts_as_dropped_until_it_is_back(url, tmp_path, sink):
    sink.refuse()
    async with rigged(url, tmp_path / "a", dead=sink) as rig, rig.exporting():
        await rig.send()
    sink.accept()
    async with rigged(url, tmp_path / "b", grace=0.2, dead=sink) as rig, rig.exporting():
        counts = await rig.drained()
        assert f"{counts['dropped']} spans" in await rig.issue()
    async with rigged(url, tmp_path / "a", dead=sink) as rig, rig.exporting():

        async def has_all():
            return await rig.counts() == {"exported": COUNT}

        await rig.until(has_all)
    assert len(sink.spans) == COUNT


@pytest.mark.parametrize("at", [0, 0.5], ids=["header", "middle"])
async def test_a_damaged_file_costs_at_most_its_batches_which_are_counted(url, tmp_path, sink, at):
    sink.refuse()
    async with rigged(url, tmp_path, dead=sink) as rig:
        async with rig.exporting():
            await rig.send()
        (path,) = tmp_path.glob("*.sqlite")
        with path.open("r+b") as file:
            file.seek(int(path.stat().st_size * at))
            file.write(b"\xff" * 20_000)
        sink.accept()
        async with rig.exporting():
            counts = await rig.drained()
            assert await rig.issue()
    expected = {"exported": len(sink.spans), "dropped": COUNT - len(sink.spans)}
    assert {"exported": 0} | counts == expected


async def test_a_full_disk_stops_no_ingest_and_is_named(url, tmp_path, sink, monkeypatch):
    def add(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Disk, "add", add)
    sink.refuse()
    async with rigged(url, tmp_path, dead=sink) as rig, rig.exporting():
        await rig.send()
        assert "No space left on device" in await rig.issue()


async def test_a_small_backlog_leaves_redis_when_trimming_reaches_it(url, tmp_path, sink):
    sink.stall(lambda request: request.signal == "logs")
    async with rigged(url, tmp_path, dead=sink) as rig, rig.exporting():
        await rig.send(1, Signal.LOGS)
        await rig.send()

        async def is_trimmed():
            await rig.send(1)
            return not (await rig.store.status()).held[Signal.LOGS]

        await rig.until(is_trimmed)
        sink.accept()
        assert await rig.drained() == {"exported": len(rig.sent)}
    assert sink.logs


async def test_a_destination_that_was_removed_soon_stops_holding_back_trimming(url, tmp_path, sink):
    async with rigged(url, tmp_path, dead=sink) as rig:
        await rig.send(10)
    async with rigged(url, tmp_path) as rig:
        (shard,) = rig.store._shards
        await shard.command("HINCRBY", f"{shard.prefix}state", "clock", 20_000)
        await rig.send()
        assert (await rig.counts())["dropped"]


async def test_a_folder_that_cannot_be_made_stops_the_start(url, tmp_path, sink):
    (tmp_path / "file").touch()
    async with rigged(url, tmp_path / "file", dead=sink) as rig:
        with pytest.raises(StartupError, match="Set `backlog_dir`"):
            await rig.exporting().__aenter__()


@pytest.mark.parametrize("trouble", ["unavailable", "expired token"])
async def test_without_an_optional_folder_the_backlog_waits_in_redis(
    url, tmp_path, sink, trouble, monkeypatch, caplog
):
    monkeypatch.setattr(pump, "_ABANDONED_SECONDS", 0.2)
    monkeypatch.setattr(backlog, "_RECLAIM_EVERY_SECONDS", 0.05)
    (tmp_path / "file").touch()
    TROUBLES[trouble](sink)
    async with (
        rigged(url, tmp_path / "file", dead=sink) as rig,
        rig.exporting(alone=False, is_optional=True),
    ):
        await rig.send(35)  # more than its share of Redis, and than can be parked

        async def has_failed():
            return "failed and will be retried" in caplog.text

        await rig.until(has_failed)
        sink.accept()
        await rig.drained()
        await rig.store.parked.release("retry")
        assert await rig.drained() == {"exported": 35}
    assert (set(names(sink)), rig.issues) == (set(rig.sent), [])
    assert "Set `backlog_dir`" in caplog.text


def test_each_store_has_a_default_folder_of_its_own_whatever_its_password():
    urls = [None, "redis://a:1", "redis://:secret@a:1", "redis://a:1/2"]
    private, first, same, other = (Settings(redis=url).backlog_folder for url in urls)
    assert first == same
    assert len({private, first, other}) == 3

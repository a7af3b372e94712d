"""A collector with 2,000 simulated workers, and then one with 200 for a quarter of the time.

Each worker sends what a rank of a busy engine does with every default on, for a model of 32 layers.
Every 5 s that is a batch with the records of 2 requests a second. Every other batch also has a
window of 33 tensors and a trace of 2 spans. Every 10 s it sends a heartbeat with step times,
canaries, layers, answers, the digests of weights and settings, and a GPU's readings. Every minute
it sends its inventory and an error. 12% of the workers are in replicas of 4 ranks, and a tenth of
the rest run a newer version, which has no errors. Each kind of message has a gRPC connection of its
own, and is retried as the agent does. A collector has two processes, runs its private Redis,
exports nothing, and is scraped every 15 s.

Records are kept for an eighth of the run, and the index of requests for twice that, so Redis is in
its steady state after two fifths. CPU time is taken from then on, and memory's growth is that of
its mean from the third fifth to the last. Then one fault is planted for each detector, and the load
goes on until all are found, for 50 to 150 s. Each fault must be one issue on the right workers, and
there must be no other.

No loss: the store counts each span and log once, the issues count each error, and each row about a
request is read back from Redis before it expires.

A batch is known again only while it is kept. So if a message waits for longer than the short
retention here, the run counts as a miss and begins again with three quarters of the workers.

It takes about 7 minutes, and prints its progress to stderr. The load is made on the same machine.
`python -m benchmarks.fleet --seconds 60 --workers 400` is a quick look, which is too short for
memory to settle.
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import httpx
import psutil
import redis
import uvloop

from benchmarks.report import Result, print_table
from tensortap_collector.store.requests import Chunk
from tests.support.collector import WITH_SLOW, Collector, running_collector
from tests.support.simulated_engine import FAULTS, REQUEST_PREFIX
from tests.support.simulated_load import INTERVAL, SteadyLoad

WORKERS, SECONDS, PROCESSES = 2000, 230, 2
_FAULT_SECONDS, _LONGEST_FAULT_SECONDS = 50, 150  # A worker is missed after 32.
_FEWEST = 50  # workers, for each fault to have its own and enough peers
_SHORTEST = 20  # seconds, for all to have joined and sent
_SAMPLE_SECONDS = 0.25  # Memory doubles while the detectors compare, so it is sampled densely.
_READ_SECONDS, _LOOK_SECONDS, _SCRAPE_SECONDS, _PROGRESS_SECONDS = 2, 5, 15, 30
_REDIS_SECONDS = 60  # for an answer
_SETTLED = 0.4  # of the run
_FLAT = 0.05  # the most growth that counts as none
_LINEAR = 1.1  # the most that a worker may cost in the large fleet, against the small
_PROCESSES = {"collector's": "collector_cpu", "Redis's": "redis_cpu", "load's": "load_cpu"}
_ROLLOUT = "fail far more often"  # in the one title of its kind that no worker has sent

Issue = Mapping[str, Any]  # as the API lists it
Planted = Mapping[str, Set[str]]  # the workers at fault, by the kind of issue


@dataclass(frozen=True, slots=True)
class Sample:
    at: float  # seconds into the run
    collector_cpu: float
    redis_cpu: float
    load_cpu: float  # of this process
    collector_memory: int  # resident
    redis_memory: int  # as Redis counts it
    sent_bytes: int


@dataclass
class Course:
    """How one fleet's run went."""

    size: int
    seconds: int  # before the faults
    samples: list[Sample] = field(default_factory=list)
    sent: Counter[str] = field(default_factory=Counter)
    longest_delay: float = 0
    failed_scrapes: int = 0
    lost: Mapping[str, int] = field(default_factory=dict)  # or, below 0, counted twice
    misjudged: list[str] = field(default_factory=list)

    @property
    def retention(self) -> int:
        return max(15, self.seconds // 8)

    def per_worker_second(self, total: Callable[[Sample], float]) -> float:
        first, *_, last = self._between(_SETTLED, 1)
        return (total(last) - total(first)) / (last.at - first.at) / self.size

    def megabytes(self, memory: Callable[[Sample], int], fifth: int) -> float:
        return statistics.fmean(map(memory, self._between((fifth - 1) / 5, fifth / 5))) / 1e6

    def _between(self, start: float, end: float) -> list[Sample]:
        return [one for one in self.samples if start <= one.at / self.seconds <= end]


class StoredRows:
    """Counts the rows about requests in Redis, reading each chunk once."""

    def __init__(self, client: redis.Redis) -> None:
        self.count = 0
        self._client: Any = client  # whose replies may be text, by its types
        self._lists: list[bytes] = []  # of segments, one on each shard
        self._read: Counter[bytes] = Counter()

    def catch_up(self) -> None:
        client = self._client
        self._lists = self._lists or client.keys("*requests:segments")
        for segments in self._lists:
            for name in client.hkeys(segments):
                key = segments.removesuffix(b"segments") + name + b":chunks"
                if new := range(self._read[key], client.hlen(key)):
                    self._read[key] = new.stop
                    for data in filter(None, client.hmget(key, list(new))):
                        self.count += sum(i.startswith(REQUEST_PREFIX) for i in Chunk(data).ids)


class Observer:
    """Watches one collector. Its methods block, so each runs in a thread."""

    def __init__(self, course: Course, collector: Collector, load: SteadyLoad) -> None:
        self._course, self._collector, self._load = course, collector, load
        first = psutil.Process(collector.process.pid)
        (self._server,) = (one for one in first.children() if "-server" in one.name())
        self._processes = [first, *(one for one in first.children() if one != self._server)]
        (socket,) = {one.laddr for one in self._server.net_connections("unix") if one.laddr}
        self._client = redis.Redis(unix_socket_path=socket, socket_timeout=_REDIS_SECONDS)
        self._rows = StoredRows(self._client)
        self.is_over = False

    def watch(self) -> None:
        start = read = time.monotonic()
        with self._client:
            told = self._sample(0)
            while not self.is_over:
                self._course.samples.append(sample := self._sample(time.monotonic() - start))
                if time.monotonic() - read > _READ_SECONDS:
                    self._rows.catch_up()
                    read = time.monotonic()
                if sample.at - told.at > _PROGRESS_SECONDS:
                    self._print_progress(told, sample)
                    told = sample
                time.sleep(_SAMPLE_SECONDS)
            self._rows.catch_up()

    def scrape(self) -> None:
        for second in itertools.count():
            if self.is_over:
                return
            if second % _SCRAPE_SECONDS == 0:
                try:
                    self._collector.client.get("/metrics").raise_for_status()
                except httpx.HTTPError:
                    self._course.failed_scrapes += 1
            time.sleep(1)

    def has_found(self, planted: Planted) -> bool:
        try:
            counts = {one["kind"]: one["count"] for one in self._issues() if _is_finding(one)}
        except httpx.HTTPError:
            return False
        return all(counts.get(kind, 0) >= len(workers) for kind, workers in planted.items())

    def conclude(self, planted: Planted) -> None:
        course, api, sent = self._course, self._collector.api, self._load.sent
        before, stored = None, api("status")["stored"]
        while stored != before:  # A detector may still be recording its findings, one at a time.
            before, issues, stored = stored, self._issues(), api("status")["stored"]
        found = list(filter(_is_finding, issues))
        logs, findings = (sum(one["count"] for one in some) for some in (issues, found))
        course.sent, course.longest_delay = sent, self._load.longest_delay
        course.lost = {
            "spans": sent["spans"] - stored["spans"],
            "rows": sent["rows"] - self._rows.count,
            "logs": sent["errors"] + findings - stored["logs"],
            "occurrences": sent["errors"] + findings - logs,
        }
        awaited = dict(planted)
        for issue in found:
            workers = awaited.get(issue["kind"], set())
            listed = api(f"issues/{issue['id']}")["breakdowns"]["worker"]["values"]
            if issue["count"] == len(workers) and {one["value"] for one in listed} <= workers:
                del awaited[issue["kind"]]
            else:
                course.misjudged.append(f"raised {issue['title']!r} {issue['count']} times")
        course.misjudged += (f"the detector {FAULTS[kind]} missed its fault" for kind in awaited)

    def _issues(self) -> list[Issue]:
        return list(self._collector.api("issues")["issues"])

    def _print_progress(self, first: Sample, last: Sample) -> None:
        load = self._load
        cores = (
            f"{whose} {(getattr(last, name) - getattr(first, name)) / (last.at - first.at):.2f}"
            for whose, name in _PROCESSES.items()
        )
        print(
            f"{self._course.size:,} workers at {last.at:.0f} s: cores {', '.join(cores)};"
            f" {last.collector_memory / 1e6:.0f} MB and {last.redis_memory / 1e6:.0f} MB in Redis;"
            f" {load.sent['retries']:,} retries; longest wait {load.longest_delay:.1f} s",
            file=sys.stderr,
        )

    def _sample(self, at: float) -> Sample:
        return Sample(
            at,
            collector_cpu=sum(sum(one.cpu_times()[:2]) for one in self._processes),
            # With its children's time, since they rewrite the append-only file.
            redis_cpu=sum(self._server.cpu_times()[:4]),
            load_cpu=time.process_time(),
            collector_memory=sum(one.memory_info().rss for one in self._processes),
            redis_memory=self._client.info("memory")["used_memory"],
            sent_bytes=self._load.sent["bytes"],
        )


def _is_finding(issue: Issue) -> bool:
    return bool(issue["kind"] != "error" or _ROLLOUT in issue["title"])


class FellBehind(Exception):
    """A message has waited for longer than batches are kept, so a retry may count twice."""


async def drive(course: Course, collector: Collector, load: SteadyLoad) -> None:
    async def keep_up(seconds: float) -> None:
        for _ in range(round(seconds)):
            await asyncio.sleep(1)
            if load.longest_delay > course.retention:
                raise FellBehind

    observer = Observer(course, collector, load)
    joining = INTERVAL * max(1, course.seconds // (7 * INTERVAL))
    watching = asyncio.gather(*map(asyncio.to_thread, (observer.watch, observer.scrape)))
    running = asyncio.create_task(load.run(joining=joining))
    try:
        await keep_up(course.seconds + 1)
        planted, deadline = load.plant_faults(), time.monotonic() + _LONGEST_FAULT_SECONDS
        await keep_up(_FAULT_SECONDS)
        while time.monotonic() < deadline:
            if await asyncio.to_thread(observer.has_found, planted):
                break
            await keep_up(_LOOK_SECONDS)
        load.stop()
        await asyncio.wait_for(running, course.retention)
        await keep_up(1)  # The last to be acknowledged may have waited the longest.
    except TimeoutError:
        raise FellBehind from None
    finally:
        observer.is_over = True
        running.cancel()
        await watching
    await asyncio.to_thread(observer.conclude, planted)


def measure(size: int, seconds: int, processes: int) -> Course:
    """Raises FellBehind."""
    course = Course(max(size, _FEWEST), seconds)
    env = {"TENSORTAP_RETENTION_SECONDS": str(course.retention)} | WITH_SLOW
    running = running_collector("--workers", str(processes), env=env)
    with contextlib.redirect_stdout(sys.stderr), running as collector:  # It prints its log.
        load = SteadyLoad(collector.grpc, size=course.size)
        gc.freeze()
        uvloop.run(drive(course, collector, load))
    return course


def results(large: Course, small: Course) -> Iterator[Result]:
    fleet, beside = f"{large.size:,} workers for {large.seconds} s", f"{small.size} workers"
    sent = large.sent
    note = (
        f"Of {sent['rows']:,} rows about requests, {sent['spans']:,} spans and {sent['errors']:,}"
        f" errors, beside {sent['heartbeats']:,} heartbeats, with {sent['retries']:,} retries."
    )
    ours, peer = (sum(map(abs, one.lost.values())) for one in (large, small))
    if ours or peer:
        note += f" Lost: {large.lost}, and beside it {small.lost}."
    if failed := large.failed_scrapes + small.failed_scrapes:
        note += f" {failed} scrapes failed."
    yield Result(f"{fleet}: lost", "records", ours, beside, peer, limit=0, note=note)
    wrong = [f"With {one.size:,}, {what}." for one in (large, small) for what in one.misjudged]
    yield Result(
        f"{fleet}: of {len(FAULTS)} faults, missed, and false issues",
        "",
        len(large.misjudged),
        beside,
        len(small.misjudged),
        limit=0,
        note=" ".join(wrong),
    )
    what = f"{fleet}: longest wait for an acknowledgement"
    yield Result.multiple(what, "s", large.longest_delay, beside, small.longest_delay)

    def cost(
        what: str, unit: str, total: Callable[[Sample], float], most: float | None = None
    ) -> Result:
        ours, peer = large.per_worker_second(total), small.per_worker_second(total)
        return Result.multiple(f"{fleet}: {what}, per worker", unit, ours, beside, peer, most=most)

    yield cost("CPU", "µs/s", lambda at: (at.collector_cpu + at.redis_cpu) * 1e6, most=_LINEAR)
    yield cost("Redis's part of it", "µs/s", lambda at: at.redis_cpu * 1e6)
    for whose, name in _PROCESSES.items():
        cores = large.per_worker_second(attrgetter(name)) * large.size
        yield Result(f"{fleet}: {whose} CPU in all", "cores", cores)
    yield cost("received", "B/s", attrgetter("sent_bytes"))
    for whose, name in (("collector's", "collector_memory"), ("Redis's", "redis_memory")):
        late, early = (large.megabytes(attrgetter(name), fifth) for fifth in (5, 3))
        what = f"{fleet}: {whose} memory in the last fifth"
        yield Result.overhead(what, "MB", late, "the third fifth", early, most=_FLAT)
    high, low = (max(at.collector_memory for at in one.samples) / 1e6 for one in (large, small))
    yield Result.multiple(f"{fleet}: collector's memory at its peak", "MB", high, beside, low)


def run(
    *, seconds: int = SECONDS, workers: int = WORKERS, processes: int = PROCESSES
) -> Iterator[Result]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # three connections a worker
    while True:
        try:
            large = measure(workers, seconds, processes)
            break
        except FellBehind:
            if workers <= _FEWEST:
                raise
            print(f"The collector fell behind with {workers:,} workers.", file=sys.stderr)
            yield Result(f"{workers:,} workers: runs that fell behind", "", 1, limit=0)
            workers = workers * 3 // 4
    # Not at the same time, since the large fleet and its load may need all of a small machine.
    yield from results(large, measure(workers // 10, max(seconds // 4, _SHORTEST), processes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=SECONDS, help="before the faults")
    parser.add_argument("--workers", type=int, default=WORKERS, help="in the larger fleet")
    parser.add_argument("--processes", type=int, default=PROCESSES, help="of each collector")
    print_table(run(**vars(parser.parse_args())))

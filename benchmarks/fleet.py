"""A collector with 2,000 simulated workers, beside one with 200, at the same time.

Every 10 s a worker sends a heartbeat, and a batch with a window of 7 tensors and a request of 2
spans. Every minute it sends its inventory and an error. Each kind has a gRPC connection of its
own, and is retried as the agent does. Workers join over the first tenth of the run. Each collector
runs its private Redis, exports nothing, and is scraped every 15 s.

No loss: the store counts each record once, the issues count each error, and no worker was taken
for dead. Batches are kept for a fifth of the run (15 s at least), so Redis is
in its steady state after two fifths. CPU time is taken from then on, and memory's growth is that of
its mean from the third fifth to the last.

It takes 10 minutes; `python -m benchmarks.fleet --seconds 60` is a quick look.
"""

import argparse
import asyncio
import contextlib
import gc
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

import psutil
import redis
import uvloop

from benchmarks.report import Result, print_table
from tests.support.collector import WITH_SLOW, Collector, running_collector
from tests.support.simulated_load import SteadyLoad

WORKERS, SECONDS = 2000, 600
_SAMPLE_SECONDS, _SCRAPE_SECONDS = 2, 15
_PATIENCE = 60  # seconds after the end, for what is still being retried
_SETTLED = 0.4  # of the run
_FLAT = 0.05  # the most growth that counts as none
_LINEAR = 1.1  # the most that a worker may cost in the large fleet, against the small


@dataclass(frozen=True, slots=True)
class Sample:
    at: float  # seconds into the run
    collector_cpu: float
    redis_cpu: float
    collector_memory: int  # resident
    redis_memory: int  # as Redis counts it
    sent_bytes: int


@dataclass
class Course:
    """How one fleet's run went."""

    size: int
    seconds: int
    samples: list[Sample] = field(default_factory=list)
    sent: Counter[str] = field(default_factory=Counter)
    lost: int = 0

    def per_worker_second(self, total: Callable[[Sample], float]) -> float:
        first, *_, last = self._between(_SETTLED, 1)
        return (total(last) - total(first)) / (last.at - first.at) / self.size

    def megabytes(self, memory: Callable[[Sample], int], fifth: int) -> float:
        return statistics.fmean(map(memory, self._between((fifth - 1) / 5, fifth / 5))) / 1e6

    def _between(self, start: float, end: float) -> list[Sample]:
        return [one for one in self.samples if start <= one.at / self.seconds <= end]


def observe(course: Course, collector: Collector, load: SteadyLoad) -> None:
    process = psutil.Process(collector.process.pid)
    (server,) = (child for child in process.children() if "-server" in child.name())
    (socket,) = {one.laddr for one in server.net_connections("unix") if one.laddr}
    start = scraped = time.monotonic()
    with redis.Redis(unix_socket_path=socket) as client:
        while (now := time.monotonic()) < start + course.seconds:
            # With its children's time, since they rewrite the append-only file.
            cpu = sum(process.cpu_times()[:2]), sum(server.cpu_times()[:4])
            memory = process.memory_info().rss, client.info("memory")["used_memory"]
            course.samples.append(Sample(now - start, *cpu, *memory, load.sent["bytes"]))
            if now - scraped > _SCRAPE_SECONDS:
                scraped = now
                collector.client.get("/metrics").raise_for_status()
            time.sleep(_SAMPLE_SECONDS)


def count_lost(collector: Collector, load: SteadyLoad) -> int:
    """The records that the store or the issues lack, or have twice."""
    issues = collector.api("issues")["issues"]
    if others := [issue["title"] for issue in issues if issue["kind"] != "error"]:
        raise RuntimeError(f"a healthy fleet was reported: {others}")
    stored = collector.api("status")["stored"]
    return int(
        abs(load.sent["traces"] - stored["spans"])
        + abs(load.sent["logs"] - stored["logs"])
        + abs(load.sent["logs"] - sum(issue["count"] for issue in issues))
    )


async def drive(course: Course, collector: Collector, load: SteadyLoad) -> None:
    sending = asyncio.wait_for(load.run(course.seconds), course.seconds + _PATIENCE)
    try:
        await asyncio.gather(sending, asyncio.to_thread(observe, course, collector, load))
    except TimeoutError:
        raise RuntimeError(
            f"one collector process did not keep up with {course.size} workers: {dict(load.sent)}"
        ) from None
    course.lost = await asyncio.to_thread(count_lost, collector, load)
    course.sent = load.sent


def measure(seconds: int, workers: int) -> list[Course]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # three connections a worker
    courses = [Course(workers, seconds), Course(workers // 10, seconds)]
    retention = {"TENSORTAP_RETENTION_SECONDS": str(max(15, seconds // 5))}
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:  # their logs
        drives = []
        for course in courses:
            collector = stack.enter_context(running_collector(env=retention | WITH_SLOW))
            drives.append(drive(course, collector, SteadyLoad(collector.grpc, size=course.size)))

        async def side_by_side() -> None:
            await asyncio.gather(*drives)

        gc.freeze()
        uvloop.run(side_by_side())
    return courses


def results(large: Course, small: Course) -> Iterator[Result]:
    fleet, beside = f"{large.size:,} workers for {large.seconds} s", f"{small.size} workers"
    sent = large.sent
    note = (
        f"Of {sent['traces']:,} spans and {sent['logs']:,} errors, beside {sent['heartbeats']:,}"
        f" heartbeats, with {sent['retries']:,} retries."
    )
    yield Result(f"{fleet}: lost", "records", large.lost, beside, small.lost, limit=0, note=note)

    def cost(
        what: str, unit: str, total: Callable[[Sample], float], most: float | None = None
    ) -> Result:
        ours, peer = large.per_worker_second(total), small.per_worker_second(total)
        return Result.multiple(f"{fleet}: {what}, per worker", unit, ours, beside, peer, most=most)

    yield cost("CPU", "µs/s", lambda at: (at.collector_cpu + at.redis_cpu) * 1e6, most=_LINEAR)
    yield cost("Redis's part of it", "µs/s", lambda at: at.redis_cpu * 1e6)
    yield cost("received", "B/s", attrgetter("sent_bytes"))
    for whose, name in (("collector's", "collector_memory"), ("Redis's", "redis_memory")):
        late, early = (large.megabytes(attrgetter(name), fifth) for fifth in (5, 3))
        what = f"{fleet}: {whose} memory in the last fifth"
        yield Result.overhead(what, "MB", late, "the third fifth", early, most=_FLAT)


def run(*, seconds: int = SECONDS, workers: int = WORKERS) -> Iterator[Result]:
    return results(*measure(seconds, workers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=SECONDS)
    parser.add_argument("--workers", type=int, default=WORKERS, help="in the larger fleet")
    print_table(run(**vars(parser.parse_args())))

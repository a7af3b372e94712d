"""A collector with a large live fleet and hundreds of issues, of which a few matter.

    with busy_collector() as busy:
        busy.client.get(f"/issues/{busy.planted['storm'].id}")

A thread keeps the workers heard and the rates up. It counts by the time that has passed, so a
loaded machine changes no rate. The seed fixes everything but the times.
"""

import asyncio
import contextlib
import itertools
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tensortap_collector.fleet.checks import FleetChecks
from tensortap_collector.store import Store
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Position, Xid
from tensortap_proto.request_records import FAILED, Usage
from tests.support import simulated_events as events
from tests.support.batches import SECOND, request_row, request_summary
from tests.support.collector import WITH_SLOW, running_collector
from tests.support.redis_server import RedisServer
from tests.support.simulated_fleet import MAIN, NEXT, SHARDED, SimulatedFleet
from tests.support.simulated_worker import ERROR, INFO, MODEL, Deployment, SimulatedWorker

EMBED, RERANK = Deployment(service="embed"), Deployment(service="rerank")
STORM_A_MINUTE, TRICKLE_A_MINUTE = 3000, 1

_TICK_SECONDS = 5
_PAST_MINUTES = 20  # for which the storm and the trickle have gone on
_STORM_LAG = 15 * SECOND  # so that other issues are always more recent
_RECURRING = 60  # of the minor issues, one in each tick
_STUCK_IN = "load_adapter", "all_reduce"
# A fault's title by its name. No two have a word in common with a minor issue.
_TITLES = {
    "storm": "KV cache transfer timed out",
    "trickle": "tokenizer cache was evicted",
    "one_host": "NCCL watchdog caught a collective timeout",
    "widespread": "feature store refused the connection",
    "failed_requests": "sampling produced no token",
    "xid": "Xid 48",
    "nan": "NaN in",
    "stuck": "is stuck",
    "slow": "are slow",
}
_PARTS = "adapter allocator batcher cache decoder encoder gateway grammar loader planner".split()  # noqa: SIM905
_STAGES = "admit bind close drain fetch flush merge parse probe resume".split()  # noqa: SIM905
_THINGS = "block budget handle header lease manifest prefix schema shard table".split()  # noqa: SIM905
_FAULTS = "empty expired locked missing".split()  # noqa: SIM905


@dataclass
class Fault:
    """`workers` are those that its issue names, with the culprits first."""

    workers: list
    id: str = ""
    title: str = ""


class BusyWorker(SimulatedWorker):
    def __init__(self, number, deployment, seed):
        super().__init__(number, deployment, seed)
        self.index = number % 8
        self.temperature = None
        self.more_gpus = []  # UUIDs, from index 1
        self.xid_gpu = 0
        self.hung_since = self.hung_stack = None
        self.requests = self.failures = 0

    def serve(self):
        """A window, and a request with its record."""
        first = len(self.spans)
        super().serve()
        span = self.spans[first]
        (request_id,) = (one.value for one in span.attributes if one.key == names.REQUEST_ID)
        self._record(request_id.string_value, span, self.chance.randrange(2, 10))

    def answer(self, seconds, *, failure=None, request_id=None):
        """A request with its record, trace and logs. Returns its id."""
        request_id = request_id or f"req-{self.chance.getrandbits(48):012x}"
        span = self.span("generate", self.labels | {names.REQUEST_ID: request_id})
        span.start_time_unix_nano = span.end_time_unix_nano - int(seconds * SECOND)
        self.span("decode", parent=span)
        tokens = self.chance.randrange(8, 200)
        if failure:
            span.status.CopyFrom(Status(code=Status.STATUS_CODE_ERROR, message=failure))
        self.log(failure or f"generated {tokens} tokens", ERROR if failure else INFO, span=span)
        self._record(request_id, span, tokens, failed=bool(failure))
        return request_id

    def _record(self, request_id, span, tokens, *, failed=False):
        seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / SECOND
        prompt, reason = self.chance.randrange(20, 2000), "error" if failed else "stop"
        row = request_row(
            request_id,
            span.start_time_unix_nano,
            span.end_time_unix_nano,
            sizes=[self.batch] * tokens,
            trace=int.from_bytes(span.trace_id),
            flags=FAILED if failed else 0,
            usage=Usage.of(seconds / 20, seconds / 8, prompt, tokens, reason),
            model=MODEL,
        )
        summary = request_summary(row)
        summary.start_time_unix_nano = summary.end_time_unix_nano = span.end_time_unix_nano
        self.spans.append(summary)
        self.requests += 1
        self.failures += failed

    def fail(self, message, count=1, *, ago=0, attributes=None):
        folded = {names.ERROR_COUNT: count} if count > 1 else {}
        self.log(message, attributes=folded | (attributes or {}))
        self.logs[-1].time_unix_nano -= ago

    def heartbeat(self):
        beat = super().heartbeat()
        beat.started_unix_micro -= 3600 * 10**6
        first, (model,) = beat.gpus[0], beat.models
        first.index = 0 if self.more_gpus else self.index
        first.ClearField("xids")
        for index, uuid in enumerate(self.more_gpus, start=1):
            beat.gpus.append(first)
            beat.gpus[-1].uuid, beat.gpus[-1].index = uuid, index
        beat.gpus[self.xid_gpu].xids.extend(self.xids)
        first.temperature_celsius = self.temperature or first.temperature_celsius
        counts = model.requests
        counts.ended = counts.recent = self.requests
        counts.failed = counts.recent_failed = self.failures
        for check in ("probes", "layers", "checksums"):
            beat.checks.add(name=check, model=MODEL)
        if self.service == RERANK.service:
            beat.checks[-1].state, beat.checks[-1].reason = beat.checks[-1].OFF, "checksums=False"
        if self.hung_since:
            self._describe_hang(beat)
        return beat

    def _describe_hang(self, beat):
        millis, limit = (time.time_ns() - self.hung_since) // 10**6, 30_000
        at = Position(model=MODEL, version=self.version, steps=9000, state=Position.IN_STEP)
        at.millis, at.stack = millis, self.hung_stack
        beat.standstill.CopyFrom(at)
        at.millis = limit
        beat.hang.position.CopyFrom(at)
        beat.hang.noticed_unix_micro = self.hung_since // 1000 + limit * 1000
        beat.hang.age_millis, beat.hang.usual_seconds, beat.stuck = millis - limit, 0.012, True


class BusyFleet(SimulatedFleet):
    """Of 500 workers, 320 serve llm, 120 llm-large in replicas of 4, 40 embed and 20 rerank."""

    def __init__(self, address, *, size, issues, seed):
        workers = [BusyWorker(n, _deployment(n, size), seed) for n in range(size)]
        super().__init__(address, seed=seed, workers=workers)
        sent_digests = set()
        for worker in workers:  # The collector needs each list of checksums only once.
            worker.sent_digests = sent_digests
        self.sound = workers[48]
        self._free.remove(self.sound)
        self.lock = threading.Lock()
        self._issues, self._nan_at = issues, time.monotonic()
        self._turns, self._beats = itertools.count(), itertools.cycle(workers)

    def flush(self, workers, *, beat=False):
        """Sends what these workers have recorded."""
        for worker in workers:
            self._export_records(worker)
            if beat:
                self._call(self._beat, worker.heartbeat(), worker, {"heartbeats": 1})
        self._finish_calls()

    def plant(self):
        faults = self.planted = {"one_host": self._one_host()}
        for worker in self.workers:
            worker.fill_history()
            worker.serve()
            if worker.rank == 0:
                worker.answer(worker.chance.uniform(0.2, 3))
        faults["storm"], faults["trickle"] = Fault(self.pick(4)), Fault(self.pick(1))
        faults["nan"] = Fault(events.nan_in_a_layer(self).workers)
        faults["slow"] = Fault(events.slow_replica(self).workers)
        faults |= {"xid": self._xid(), "stuck": self._stuck(), "widespread": self._widespread()}
        (self.hot,) = self.pick()
        self.hot.temperature = 97
        (slow,), (failing,) = faults["slow"].workers, self.pick()
        self.slow_requests = [slow.answer(seconds) for seconds in (48, 31, 19)]
        failure = _TITLES["failed_requests"]
        self.failed_requests = [failing.answer(0.4, failure=failure) for _ in range(12)]
        faults["failed_requests"] = Fault([failing])

        self._minor = list(zip(self._minor_titles(), itertools.cycle(self._free), strict=False))
        for title, worker in self._minor:
            ago = self.chance.randrange(60, 3000) * SECOND
            worker.fail(title, self.chance.randrange(1, 6), ago=ago)
        now = time.time_ns()
        self._counted = self._began = now - _PAST_MINUTES * 60 * SECOND
        for until in range(self._counted, now + 1, 10 * SECOND):
            self._keep_rates(until)
        for _ in range(_RECURRING):
            self._recur()
        for worker in self.workers:  # Else the old records would pass for a clock that is behind.
            worker.log("ready", INFO)
        self.flush(self.workers, beat=True)

    def tick(self, *, beats, requests):
        """The rates since the last tick, a minor issue, some requests and some heartbeats."""
        with self.lock:
            self._keep_rates(time.time_ns())
            senders = [*self.planted["storm"].workers, *self.planted["trickle"].workers]
            senders.append(self._recur())
            if time.monotonic() - self._nan_at > 60:  # or its replica would soon count as healthy
                self._nan_at = time.monotonic()
                senders += events.nan_in_a_layer(self, *self.planted["nan"].workers).workers
            for worker in self.chance.sample(self._free, requests):
                worker.answer(worker.chance.uniform(0.2, 3))
                senders.append(worker)
            self.flush(senders)
            self.flush(itertools.islice(self._beats, beats), beat=True)

    def work(self, count):
        """The next workers in turn each send a window, a request and a heartbeat."""
        with self.lock:
            workers = list(itertools.islice(self._beats, count))
            for worker in (one for one in workers if not one.hung_since):
                worker.serve()
            self.flush(workers, beat=True)

    def _keep_rates(self, until):
        for name, rate in ("storm", STORM_A_MINUTE), ("trickle", TRICKLE_A_MINUTE):
            before, after = (
                (at - self._began) * rate // (60 * SECOND) for at in (self._counted, until)
            )
            if after > before:
                ago = time.time_ns() - until + (_STORM_LAG if name == "storm" else 0)
                worker = self.chance.choice(self.planted[name].workers)
                worker.fail(_TITLES[name], after - before, ago=ago)
                worker.log("retrying", INFO)
        self._counted = until

    def _recur(self):
        title, worker = self._minor[next(self._turns) % _RECURRING]
        worker.fail(title)
        return worker

    def _minor_titles(self):
        words = list(itertools.product(_PARTS, _STAGES, _THINGS, _FAULTS))
        chosen = self.chance.sample(words, self._issues - len(_TITLES))
        return ["{} could not {}: the {} is {}".format(*each) for each in chosen]

    def _one_host(self):
        """97 in 100 are on gpu-17, but not the first nor the latest."""
        culprits = [worker for worker in self.workers if worker.host == "gpu-17"]
        self._free = [worker for worker in self._free if worker not in culprits]
        others = self.pick(3)
        for n in range(194):
            culprits[n % len(culprits)].fail(_TITLES["one_host"], ago=(400 - n) * SECOND)
        for worker, seconds in itertools.product(others, (500, 100)):
            worker.fail(_TITLES["one_host"], ago=seconds * SECOND)
        return Fault(culprits + others)

    def _widespread(self):
        workers = [one for one in self.live() if one is not self.sound][::2]
        for worker in workers:
            worker.fail(_TITLES["widespread"], ago=self.chance.randrange(300, 900) * SECOND)
        return Fault(workers)

    def _xid(self):
        (worker,) = self.pick()
        worker.more_gpus = [f"GPU-{worker.chance.getrandbits(64):016x}" for _ in range(3)]
        worker.xid_gpu = 3
        worker.xids.append(Xid(code=48, time_unix_micro=time.time_ns() // 1000))
        described = {names.CATEGORY: "tensortap.gpu", names.GPU_ID: worker.more_gpus[-1]}
        described[names.FINGERPRINT] = ["xid", "48"]
        worker.fail("GPU error Xid 48: double-bit ECC error", attributes=described)
        return Fault([worker])

    def _stuck(self):
        """Three ranks wait in a collective for rank 2."""
        ranks = sorted(self.pick_replica(), key=lambda worker: worker.rank != 2)
        since = time.time_ns() - 90 * SECOND
        late, waiting = (events.traceback_of(ranks[0], at, "") for at in _STUCK_IN)
        for worker in ranks:
            worker.hung_since, worker.hung_stack = since, late if worker.rank == 2 else waiting
        return Fault(ranks)


@contextlib.contextmanager
def busy_collector(*, size=500, issues=300, seed=19, heartbeat_seconds=600, ticking=True):
    """Yields a `Collector` with a `fleet`, and `planted`: a `Fault` for each name in `_TITLES`.

    The fleet has `hot`, the worker at 97 °C, `sound`, which is worker-0048, and the ids of its
    `slow_requests`, slowest first, and `failed_requests`. Nothing is sent while its `lock` is held.
    The destination "archive" is dead. By default a worker is missed only after half an hour.
    """
    with contextlib.ExitStack() as stack:
        dead = stack.enter_context(socket.socket())  # bound, so that nothing else listens there
        dead.bind(("127.0.0.1", 0))
        config = f"""
            heartbeat_seconds = {heartbeat_seconds}
            [[export]]
            name = "archive"
            endpoint = "http://127.0.0.1:{dead.getsockname()[1]}"
        """
        redis = stack.enter_context(RedisServer())
        busy = stack.enter_context(running_collector(redis=redis.url, config=config, env=WITH_SLOW))
        busy.redis = redis
        busy.fleet = stack.enter_context(BusyFleet(busy.grpc, size=size, issues=issues, seed=seed))
        busy.fleet.plant()
        threads = stack.enter_context(ThreadPoolExecutor(1))  # Playwright has this thread's loop.
        threads.submit(asyncio.run, _check_now(busy, heartbeat_seconds)).result()
        busy.planted = busy.fleet.planted
        for name, fault in busy.planted.items():
            found = busy.api("issues", q=_TITLES[name])["issues"]
            issue = next((one for one in found if _TITLES[name] in one["title"]), None)
            assert issue, f"the fault {name} has raised no issue"
            fault.id, fault.title = issue["id"], issue["title"]
        stopped = threading.Event()
        ticks = threads.submit(_keep_ticking, busy.fleet, stopped) if ticking else None
        stack.callback(stopped.set)
        yield busy
    if ticks:
        ticks.result()


def _keep_ticking(fleet, stopped):
    while not stopped.wait(_TICK_SECONDS):
        fleet.tick(beats=5, requests=1)


async def _check_now(busy, heartbeat_seconds):
    """A round in the collector's name, since its own next one is minutes away."""

    async def keep(_signal, payload):
        headers = {"content-type": "application/x-protobuf"}
        busy.client.post("/v1/logs", content=payload, headers=headers).raise_for_status()

    store = await Store.open(busy.redis.url, destinations=None)
    try:
        await FleetChecks(
            store,
            SimpleNamespace(keep=keep),
            collector=f"{socket.gethostname()}:{busy.grpc.rpartition(':')[2]}",
            interval_seconds=heartbeat_seconds,
            misses=int,
        ).round()
    finally:
        await store.close()


def _deployment(number, size):
    percent = number * 100 // size
    if percent < 64:
        return NEXT if number % 10 == 9 else MAIN
    return SHARDED if percent < 88 else EMBED if percent < 96 else RERANK

"""Simulated workers as a steady load: each keeps its own pace and connections, as an agent does.

A worker's messages are built once and then only restamped, so thousands fit in a part of a core.
"""

import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tensortap_collector.otlp.batch import SERVICES, Signal
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import HeartbeatReply
from tests.support.batches import pairs
from tests.support.simulated_connection import Connection
from tests.support.simulated_fleet import BEAT, deployment_of
from tests.support.simulated_worker import MODEL, SimulatedWorker

INTERVAL = 10  # seconds between windows, and between heartbeats, by default
ERROR_SECONDS = 60
_CALL_SECONDS = 10
_BATCH_BACKOFF, _BEAT_BACKOFF = (0.1, 5.0), (0.5, 4.0)  # the first and the longest
_ASKED_DELAY = 1  # the collector's, when it is overloaded
_CAUSES = (
    "CUDA out of memory. Tried to allocate {}.00 MiB",
    "prompt of {} tokens exceeds the context",
    "no free block for sequence {}",
    "the KV transfer timed out after {} ms",
)


class SteadyLoad:
    """`sent` counts the acknowledged "traces" and "logs" records, "heartbeats" and "bytes".

    It also counts "retries". A sender that falls behind catches up, so the load is never less.
    """

    def __init__(self, address, *, size, seed=0):
        self.sent = Counter()
        self._address = address
        self._scripts = [
            _Script(SimulatedWorker(number, deployment_of(number, size), seed))
            for number in range(size)
        ]

    async def run(self, seconds):
        """Returns when all is acknowledged. Every refusal is retried, so give it a timeout.

        The workers join one by one, over about a tenth of the run.
        """
        start = time.monotonic()
        joining = INTERVAL * max(1, seconds // (10 * INTERVAL))
        async with asyncio.TaskGroup() as group:
            for number, script in enumerate(self._scripts):
                phase = number / len(self._scripts)
                joined = start + phase * joining
                windows = _times(start, seconds, INTERVAL, phase * joining)
                errors = _times(start, seconds, ERROR_SECONDS, phase * max(joining, ERROR_SECONDS))
                group.create_task(self._export(Signal.TRACES, script.window, joined, windows))
                group.create_task(self._export(Signal.LOGS, script.error, joined, errors))
                group.create_task(self._beat(script, joined, start + seconds))

    async def _export(self, signal, build, joined, times):
        path = f"/{SERVICES[signal].name}/Export"
        with contextlib.closing(_Line(self._address, path, self.sent)) as line:
            # Not at its first error, or a short run's memory would grow with new connections.
            await asyncio.sleep(joined - time.monotonic())
            with contextlib.suppress(OSError):
                await line.connect()
            for due in times:
                await asyncio.sleep(due - time.monotonic())
                payload, records = build()
                await line.deliver(payload, _BATCH_BACKOFF)
                self.sent[signal.value] += records

    async def _beat(self, script, due, end):
        with contextlib.closing(_Line(self._address, BEAT, self.sent)) as line:
            while due < end:
                await asyncio.sleep(due - time.monotonic())
                reply = await line.deliver(script.heartbeat(), _BEAT_BACKOFF)
                self.sent["heartbeats"] += 1
                due += HeartbeatReply.FromString(reply).interval_millis / 1000


class _Line:
    """One connection, which is made afresh when it fails, times out or is told to go away."""

    def __init__(self, address, path, sent):
        self._address, self._path, self._sent = address, path, sent
        self._connection = None

    async def deliver(self, payload, backoffs):
        backoff, longest = backoffs
        while True:
            asked = _ASKED_DELAY * random.uniform(1, 1.2)
            try:
                if (reply := await self._attempt(payload)) is not None:
                    self._sent["bytes"] += len(payload)
                    return reply
            except OSError:  # or a timeout
                self.close()
                asked = 0
            self._sent["retries"] += 1
            await asyncio.sleep(max(asked, backoff * random.uniform(0.5, 1)))
            backoff = min(2 * backoff, longest)

    async def connect(self):
        if not (self._connection and self._connection.usable):
            self.close()
            self._connection = await Connection.open(self._address, self._path)

    def close(self):
        if self._connection:
            self._connection.close()

    async def _attempt(self, payload):
        async with asyncio.timeout(_CALL_SECONDS):
            await self.connect()
            return await self._connection.call(payload)


class _Script:
    """One worker's messages. Fresh times and ids keep each batch from being taken for a retry."""

    def __init__(self, worker):
        self._chance = worker.chance
        worker.fill_history()
        worker.serve()
        loaded = Span.Event(name=MODEL, attributes=pairs(worker.labels))
        worker.span(names.INVENTORY_SPAN, events=[loaded])
        worker.logs.clear()
        worker.log("")
        requests = dict(worker.take_batches())
        self._logs, self._with_inventory = requests[Signal.LOGS], requests[Signal.TRACES]
        self._traces = Signal.TRACES.request_type()
        self._traces.CopyFrom(self._with_inventory)
        del self._traces.resource_spans[0].scope_spans[0].spans[-1]
        self._windows = itertools.count()
        # Only the first has the parameters.
        self._first_beat, self._beat = worker.heartbeat().SerializeToString(), worker.heartbeat()

    def window(self):
        listing = next(self._windows) % (names.INVENTORY_SECONDS // INTERVAL) == 0
        batch = self._with_inventory if listing else self._traces
        spans, now = batch.resource_spans[0].scope_spans[0].spans, time.time_ns()
        for span in spans:
            span.trace_id, span.span_id = self._chance.randbytes(16), self._chance.randbytes(8)
            span.start_time_unix_nano, span.end_time_unix_nano = now - 10**8, now
        request, decode, *_ = spans
        decode.trace_id, decode.parent_span_id = request.trace_id, request.span_id
        return batch.SerializeToString(), len(spans)

    def error(self):
        (record,) = self._logs.resource_logs[0].scope_logs[0].log_records
        record.time_unix_nano = time.time_ns()
        record.trace_id, record.span_id = self._chance.randbytes(16), self._chance.randbytes(8)
        cause = self._chance.choice(_CAUSES)
        record.body.string_value = cause.format(self._chance.randrange(1000, 9000))
        return self._logs.SerializeToString(), 1

    def heartbeat(self):
        if first := self._first_beat:
            self._first_beat = None
            return first
        self._beat.sequence += 1
        self._beat.steps += 200
        self._beat.models[0].steps += 200
        return self._beat.SerializeToString()


def _times(start, seconds, period, first):
    offsets = itertools.count(first, period)
    return (start + at for at in itertools.takewhile(lambda at: at < seconds, offsets))

"""Simulated workers as a steady load: each keeps its own pace and connections, as an agent does."""

import asyncio
import contextlib
import itertools
import math
import random
import time
from collections import Counter

from tensortap_collector.otlp.batch import SERVICES, Signal
from tensortap_proto.fleet_pb2 import HeartbeatReply
from tests.support.simulated_connection import Connection
from tests.support.simulated_engine import BATCH_SECONDS, FAULTS, EngineWorker
from tests.support.simulated_fleet import BEAT, MAIN, NEXT, deployment_of

INTERVAL = 10  # seconds between heartbeats, by default
ERROR_SECONDS = 60
_CALL_SECONDS = 10
_BATCH_BACKOFF, _BEAT_BACKOFF = (0.1, 5.0), (0.5, 4.0)  # the first and the longest
_EARLY = 0.002  # uvloop's timers count whole milliseconds
_ASKED_DELAY = 1  # the collector's, when it is overloaded


class SteadyLoad:
    """`sent` counts the acknowledged "spans", "rows" of requests, "errors" and "heartbeats".

    It also counts "bytes" and "retries". A sender that falls behind catches up, so the load is
    never less. `longest_delay` is the most seconds from a message's time to its acknowledgement.
    """

    def __init__(self, address, *, size, seed=0):
        self.sent, self.longest_delay = Counter(), 0.0
        self._address, self._end = address, math.inf
        self.workers = [EngineWorker(n, deployment_of(n, size), seed) for n in range(size)]

    def plant_faults(self):
        """One for each detector. Returns the ids of the workers at fault, by the kind of issue."""
        usual, updated = (
            [one for one in self.workers if (one.service, one.version) == (of.service, of.version)]
            for of in (MAIN, NEXT)
        )
        planted = {kind: updated if kind == "error" else [usual.pop()] for kind in FAULTS}
        for kind, workers in planted.items():
            for worker in workers:
                worker.fault = kind
        return {kind: {one.id for one in workers} for kind, workers in planted.items()}

    async def run(self, *, joining=INTERVAL):
        """Returns after `stop`, once all is acknowledged. Every refusal is retried until then.

        The workers join one by one, over the first `joining` seconds.
        """
        start = time.monotonic()
        async with asyncio.TaskGroup() as group:
            for number, worker in enumerate(self.workers):
                phase = number / len(self.workers)
                joined = start + phase * joining
                batches = itertools.count(joined, BATCH_SECONDS)
                errors = itertools.count(start + phase * max(joining, ERROR_SECONDS), ERROR_SECONDS)
                if worker.version == NEXT.version:
                    errors = ()  # Their issues would explain the failures that are planted there.
                group.create_task(self._export(Signal.TRACES, worker.traces, joined, batches))
                group.create_task(self._export(Signal.LOGS, worker.error, joined, errors))
                group.create_task(self._beat(worker, joined))

    def stop(self):
        """What was due before now is still sent."""
        self._end = time.monotonic()

    async def _export(self, signal, build, joined, times):
        path = f"/{SERVICES[signal].name}/Export"
        with contextlib.closing(_RetryingClient(self._address, path, self.sent)) as client:
            # Not at its first error, or a short run's memory would grow with new connections.
            await self._reaches(joined)
            with contextlib.suppress(OSError):
                await client.connect()
            for due in times:
                if not await self._reaches(due):
                    return
                payload, records = build()
                await client.deliver(payload, _BATCH_BACKOFF)
                self._note(records, due)

    async def _beat(self, worker, due):
        with contextlib.closing(_RetryingClient(self._address, BEAT, self.sent)) as client:
            while await self._reaches(due) and worker.fault != "vanished":
                reply = await client.deliver(worker.heartbeat().SerializeToString(), _BEAT_BACKOFF)
                self._note({"heartbeats": 1}, due)
                due += HeartbeatReply.FromString(reply).interval_millis / 1000

    async def _reaches(self, due):
        """Waits for that time, and returns False if the load stops before it."""
        while due < self._end and (left := due - time.monotonic()) > _EARLY:
            await asyncio.sleep(min(left, INTERVAL))
        return due < self._end

    def _note(self, records, due):
        self.sent.update(records)
        self.longest_delay = max(self.longest_delay, time.monotonic() - due)


class _RetryingClient:
    """Calls one method, and reconnects when a call fails, times out or is told to go away."""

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

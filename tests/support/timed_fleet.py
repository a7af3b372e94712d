"""Replicas that replay recorded step times through the agent's summaries into the slow detector."""

import functools
import random
from collections import defaultdict

import numpy as np

from tensortap.tensors.step_times import StepHistory
from tensortap_collector.analyze.paces import PaceMemory
from tensortap_collector.analyze.releases import Member, updated
from tensortap_collector.fleet import slow
from tensortap_collector.fleet.findings import FleetSummary, resource_of
from tensortap_collector.store.heartbeats import HeartbeatHeader, State, StoredHeartbeat
from tensortap_proto.fleet_pb2 import Heartbeat, Model
from tensortap_proto.stored_pb2 import Worker
from tests.support.step_times import recorded

HEARTBEAT_SECONDS, ROUND_SECONDS = 10, 2
EPOCH = 1_750_000_000


@functools.cache
def traffic(model, part="tokens", lean=0, clock="cpu_seconds"):
    """Recorded steps, with weights for drawing them. A `lean` of 1 favours much of a part of the
    load, -1 little, and 2 or -2 take only the heavier or lighter half."""
    rows = sorted(recorded(model, clock), key=lambda row: getattr(row.load, part))
    rank = (np.arange(len(rows)) + 0.5) / len(rows)
    weights = {0: rank * 0 + 1, 1: rank, -1: 1 - rank, 2: rank > 0.5, -2: rank < 0.5}[lean]
    return rows, np.cumsum(weights).tolist()


class TimedWorker:
    """A worker that draws its steps from `traffic`, on a simulated clock.

    `seconds(row, now)` gives a step's time. By default that is `factor` times the recorded one.
    """

    def __init__(self, name, drawn, seed=0, *, start=0, replica="", rank="", **model):
        self.worker = Worker(id=name, service="llm", replica=replica, rank=rank)
        self.worker.role = "rank" if replica else ""
        self.chance, self.traffic = random.Random(f"{seed} {name}"), drawn
        self.model = Model(**{"name": "gpt2", "version": "1"} | model)
        self.hardware, self.settings = "H100", {}
        self.factor, self.busy, self.stuck = 1.0, 1.0, False
        self.seconds = lambda row, now: row.seconds * self.factor
        self.stalls = None  # their period and their length
        self._history, self._offset = StepHistory(), self.chance.uniform(0, 5)
        self.loaded = self._now = self._stalled = start
        self.due = start + self.chance.uniform(0, HEARTBEAT_SECONDS)
        self._running = None

    def hang(self, seconds):
        end, row = self._running
        self._running = end + seconds, row._replace(seconds=row.seconds + seconds)

    def run(self, until):
        while self.busy:
            end, row = self._running = self._running or self._begin()
            if end > until:
                return
            self._history.add(row._replace(end_ns=int((end + self._offset) * 1e9)))
            rest = row.seconds * (1 / self.busy - 1) * self.chance.expovariate(1)
            self._now, self._running = end + rest, None
        self._now, self._running = until, None

    def _begin(self):
        rows, weights = self.traffic
        (row,) = self.chance.choices(rows, cum_weights=weights)
        seconds = self.seconds(row, self._now)
        if self.stalls and self._now + seconds - self._stalled >= self.stalls[0]:
            seconds += self.stalls[1]
            self._stalled = max(self._stalled + self.stalls[0], self._now - self.stalls[0])
        return self._now + seconds, row._replace(seconds=seconds)

    def times(self, now, into):
        self.run(now)
        into.hardware = self.hardware
        self._history.describe(into, int((now + self._offset) * 1e9))
        return into

    def beat(self):
        now, self.due = self.due, self.due + HEARTBEAT_SECONDS
        resource = resource_of("llm", self.worker.id)
        heartbeat = Heartbeat(models=[self.model], stuck=self.stuck, resource=resource)
        model, seen = heartbeat.models[0], int((EPOCH + now) * 1000)
        model.weights_age_millis = int((now - self.loaded) * 1000)
        self.times(now, model.step_times)
        header = HeartbeatHeader(
            **{"service": "llm", "worker": self.worker.id, "collector": "", "relay": ""},
            **{"started": 1, "state": State.LIVE, "seen": seen, "since": 0, "interval": 10_000},
        )
        member = Member(
            worker=self.worker,
            started=1,
            seen=seen,
            is_live=True,
            model=model,
            settings=self.settings,
        )
        return StoredHeartbeat(header, self.worker, heartbeat), member


class TimedFleet:
    """Runs the slow detector on its workers' heartbeats.

    `findings` has the time and the first finding of each replica, by its first worker.
    """

    def __init__(self, workers, *, round_seconds=ROUND_SECONDS):
        self.workers, self.now, self._round_seconds = list(workers), 0, round_seconds
        self.memory, self.findings, self.issues = PaceMemory(), {}, defaultdict(set)
        self._heard = {}

    @property
    def slow_now(self):
        return {one.replica: one.slow for one in self.memory.paces if one.slow}

    def run(self, seconds):
        for _ in range(seconds // self._round_seconds):
            self.now += self._round_seconds
            due = [one for one in self.workers if one.due <= self.now]
            self._heard |= {("llm", one.worker.id): one.beat() for one in due}
            for finding in slow.detect(self.summary()) if due else ():
                self.findings.setdefault(finding.workers[0].id, (self.now, finding))
                self.issues[finding.fingerprint].add(finding.key)
        for one in self.workers:  # so that a change of its attributes takes effect now
            one.run(self.now)
        return self

    def summary(self):
        return FleetSummary(
            now=(EPOCH + self.now) * 1000,
            collector="",
            up_since={},
            live={name: stored for name, (stored, _) in self._heard.items()},
            releases=updated((), [member for _, member in self._heard.values()]),
            paces=self.memory,
        )

"""The fleet page's data, which is cached when the fleet is large."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensortap_collector.analyze.variants import Lists
from tensortap_collector.console import pace_plot
from tensortap_collector.console.pace_plot import PacePlot
from tensortap_collector.query import fleet, replicas
from tensortap_collector.query.fleet import FleetWorker, WorkerList
from tensortap_collector.query.replicas import FleetReplica
from tensortap_collector.store import Store, StoreError

_LIFETIMES: fleet.Lifetimes = ((250, 6), (1000, 60))


class Totals(NamedTuple):
    """The figures above and below the list of replicas, for one service or for all."""

    in_state: Counter[str]
    crashed: int
    dropped: Sequence[int]  # by each worker that has
    spooled: int
    models: Sequence[fleet.ModelTotal]
    gpus: Sequence[fleet.GpuTotal]
    causes: Sequence[tuple[str, int, int]]
    checks: Mapping[str, Counter[str]]  # live workers, by check and state
    in_health: Counter[str]
    marked: Counter[str]
    paces: PacePlot


@dataclass(frozen=True, slots=True)
class Snapshot:
    """All workers and replicas, as read at one time."""

    everyone: Sequence[FleetWorker] = ()
    replicas: Sequence[FleetReplica] = ()
    taken_at: float = 0  # by the monotonic clock
    totals: dict[str | None, Totals] = field(default_factory=dict)  # by service

    @property
    def age(self) -> float:
        return time.monotonic() - self.taken_at

    @property
    def lifetime(self) -> float:
        return fleet.lifetime_of(len(self.everyone), _LIFETIMES)


class Overview:
    """Caches a `Snapshot`.

    Once a third of its lifetime has passed, a visit starts a renewal in the background. Once all
    of it has, the visit waits for one.
    """

    def __init__(self, store: Store, workers: WorkerList) -> None:
        self._store, self._workers = store, workers
        self._kept = Snapshot()
        self._reading = asyncio.Lock()
        self._renewal: asyncio.Task[None] | None = None

    async def snapshot(self) -> Snapshot:
        if self._kept.age >= self._kept.lifetime:
            await self._renew()
        elif self._is_due() and (self._renewal is None or self._renewal.done()):
            self._renewal = asyncio.create_task(self._renew_quietly())
        return self._kept

    async def totals(self, snapshot: Snapshot, service: str | None) -> Totals:
        if (totals := snapshot.totals.get(service)) is None:
            members = [one for one in snapshot.everyone if service in (None, one.worker.service)]
            units = [one for one in snapshot.replicas if service in (None, one.service)]
            lists = await fleet.lists_to_compare(self._store, fleet.replicas_of(members))
            totals = await asyncio.to_thread(_totals, members, units, lists)
            if members:  # An address can name any number of other services.
                snapshot.totals[service] = totals
        return totals

    def _is_due(self) -> bool:
        return self._kept.age >= self._kept.lifetime / 3

    async def _renew(self) -> None:
        async with self._reading:
            if self._is_due():
                started, everyone = time.monotonic(), await self._workers.members()
                self._kept = Snapshot(
                    everyone, await replicas.read(self._store, everyone, None), started
                )

    async def _renew_quietly(self) -> None:
        with contextlib.suppress(StoreError):  # The visit that has to wait reports it.
            await self._renew()
            await self.totals(self._kept, None)


def _totals(members: Sequence[FleetWorker], units: Sequence[FleetReplica], lists: Lists) -> Totals:
    live = [one for one in members if one.state == "live"]
    checks: dict[str, Counter[str]] = defaultdict(Counter)
    for one in live:
        for name, state in {(each.name, fleet.state_of(each)) for each in one.heartbeat.checks}:
            checks[name][state] += 1
    return Totals(
        in_state=Counter(one.state for one in members),
        crashed=sum(one.heartbeat.crashed for one in members),
        dropped=[one.heartbeat.dropped for one in members if one.heartbeat.dropped],
        spooled=sum(one.heartbeat.spool_bytes for one in live),
        models=fleet.model_totals(members, lists),
        gpus=fleet.gpu_totals(members),
        causes=fleet.drop_totals(members),
        checks=dict(sorted(checks.items())),
        in_health=Counter(one.health for one in units),
        marked=Counter(mark for one in units for mark in one.marks),
        paces=pace_plot.plot(units),
    )

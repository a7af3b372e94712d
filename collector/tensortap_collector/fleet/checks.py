"""Runs the fleet's detectors in the collector that holds the lease, and records their findings."""

import asyncio
import dataclasses
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Set
from dataclasses import dataclass

from tensortap_collector.analyze.canary_verdicts import digests_to_read
from tensortap_collector.analyze.paces import PaceMemory
from tensortap_collector.analyze.variants import disputed_digests
from tensortap_collector.fleet import (
    canaries,
    hangs,
    layers,
    outputs,
    rollouts,
    silence,
    slow,
    weights,
)
from tensortap_collector.fleet.findings import FleetFinding, FleetSummary
from tensortap_collector.fleet.incidents import Incidents
from tensortap_collector.fleet.recorder import FindingRecorder
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.query.canaries import subjects_of
from tensortap_collector.receive.admission import Keeper, Refusal
from tensortap_collector.store import Store, StoreError
from tensortap_collector.store.heartbeats import CheckIn, HeartbeatHeader, StoredHeartbeat
from tensortap_proto.issue_kinds import IssueKind

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Detector:
    """A pure function from the fleet's summary to the faults that it shows."""

    name: str
    detect: Callable[[FleetSummary], list[FleetFinding]]
    compares_peers: bool  # it needs the live workers' whole heartbeats, so it runs less often
    # The kinds of issue that say more exactly what is wrong with a replica, and so speak for it.
    yields_to: Set[str] = frozenset()


# Wrong results: each of these is more exact than the one after it.
_DAMAGE = frozenset({IssueKind.WEIGHTS, IssueKind.TENSOR})
_WRONG_CANARY = _DAMAGE | {IssueKind.CANARY}
_WRONG_ANSWERS = _WRONG_CANARY | {IssueKind.OUTPUT}

# A detector comes after those that it yields to.
DETECTORS = (
    Detector("hangs", hangs.detect, compares_peers=False),
    Detector("silence", silence.detect, compares_peers=False),
    Detector("weights", weights.detect, compares_peers=True),
    # Where the layers' rms has been quicker, it has named the same replica and layer.
    Detector("canaries", canaries.detect, True, yields_to=_DAMAGE | {IssueKind.DIVERGENCE}),
    Detector("layers", layers.detect, compares_peers=True, yields_to=_WRONG_CANARY),
    Detector("outputs", outputs.detect, compares_peers=True, yields_to=_WRONG_CANARY),
    Detector("rollouts", rollouts.detect, compares_peers=True, yields_to=_WRONG_ANSWERS),
    # It passes over a replica that is stuck now. An old `stuck` issue must not hide a slowdown.
    Detector("slow", slow.detect, compares_peers=True),
)

_ROUNDS_PER_HEARTBEAT = 5
_SHORTEST_PAUSE = 0.1
_REST = 4  # times what a round took, so that a large fleet leaves the collector time to receive
_COMPARISON_REST = 50  # times what it took, but at most until every worker has been heard again


class FleetChecks:
    """One collector's part: it checks in, and runs the detectors while it holds the lease."""

    def __init__(
        self,
        store: Store,
        keeper: Keeper,
        *,
        collector: str,
        interval_seconds: float,
        misses: Callable[[], int],
        disabled: Collection[str] = (),
    ) -> None:
        """`misses` counts the heartbeats that this collector has had to turn away."""
        self._store = store
        self._fleet = store.fleet
        self._collector = collector
        self._pause = max(interval_seconds / _ROUNDS_PER_HEARTBEAT, _SHORTEST_PAUSE)
        self._lapse = round(interval_seconds * 1000) + 1000
        self._interval = interval_seconds
        self._summaries: asyncio.Queue[FleetSummary] = asyncio.Queue(1)  # for the comparisons
        self._misses = misses
        self._misses_told = -1  # a start is a disturbance too, however quick
        self._overdue: dict[HeartbeatHeader, StoredHeartbeat] = {}
        self._hung = hangs.HungReplicas(store)
        self._silent = silence.SilentWorkers(store)
        send = functools.partial(keeper.keep, Signal.LOGS)
        self._recorder = FindingRecorder(store, send, handover=2 * self._lapse)
        self._broken: set[str] = set()
        self._detectors = [one for one in DETECTORS if one.name not in disabled]
        self._paces: PaceMemory | None = None  # while it holds the lease

    async def announce(self) -> None:
        """Call it before serving, or the first workers would seem to predate an outage."""
        await self._try(self._check_in)

    async def keep_checking_in(self) -> None:
        """Apart from the rounds, so that a long one does not look like an outage."""
        while True:
            await asyncio.sleep(self._pause)
            await self.announce()

    async def keep_checking(self) -> None:
        """Comparing a large fleet takes seconds, for which silence and hangs must not wait."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_watching())
            group.create_task(self._keep_comparing())

    async def _keep_watching(self) -> None:
        async def watch() -> None:
            if summary := await self._watch():
                self._drop_summary()
                self._summaries.put_nowait(summary)

        failing = False
        while True:
            started = time.monotonic()
            failing = _has_failed(await self._try(watch), "check the fleet", before=failing)
            rest = 0 if failing else _REST * (time.monotonic() - started)
            await asyncio.sleep(max(self._pause, min(rest, self._lapse / 1000)))

    async def _keep_comparing(self) -> None:
        failing = False
        while True:
            summary = await self._summaries.get()
            started = time.monotonic()
            problem = await self._try(functools.partial(self._compare, summary))
            failing = _has_failed(problem, "compare the replicas", before=failing)
            took = 0 if failing else time.monotonic() - started
            due = min(_COMPARISON_REST * took, self._interval) - took
            await asyncio.sleep(max(due, min(_REST * took, self._lapse / 1000)))
            self._drop_summary()  # Its time and its lease are those of an earlier moment.

    def _drop_summary(self) -> None:
        if self._summaries.full():
            self._summaries.get_nowait()

    async def round(self) -> None:
        """Safe to repeat, and to run beside another collector's when a lease has run out."""
        if summary := await self._watch():
            await self._compare(summary)

    async def _watch(self) -> FleetSummary | None:
        """Looks for silence and hangs, if this collector holds the lease."""
        check_in = await self._check_in()
        if check_in is None:
            return None
        if not check_in.leads:
            self._paces = None
            self._recorder.forget()
            self._silent.forget()
            return None
        await self._fleet.trim()
        summary = await self._summarise(check_in)
        await self._run_detectors(summary, comparing=False)
        await self._hung.note_recoveries(summary)
        await self._silent.note_recoveries(summary)
        return summary

    async def _compare(self, summary: FleetSummary) -> None:
        summary = await self._with_peers(summary)
        if self._paces is None:
            self._paces = PaceMemory(baselines=await self._fleet.paces.baselines())
        memory, had_paces = self._paces, bool(self._paces.paces)
        memory.resolved = await slow.resolutions(self._store, memory)
        memory.paces = ()  # in case the detector fails
        await self._run_detectors(dataclasses.replace(summary, paces=memory), comparing=True)
        if had_paces or memory.paces or memory.baselines:
            await self._fleet.paces.write(memory, expires=summary.now + 3 * self._lapse + 30_000)

    async def _check_in(self) -> CheckIn | None:
        # With any shard away, some heartbeats cannot be stored, and that must count as an outage.
        if not await self._store.ready():
            return None
        misses = self._misses()
        check_in = await self._fleet.coordination.check_in(
            self._collector, lapse=self._lapse, disturbed=misses != self._misses_told
        )
        self._misses_told = misses
        return check_in

    async def _summarise(self, check_in: CheckIn) -> FleetSummary:
        headers = await self._fleet.heartbeats.headers()
        overdue = {header for header in headers if silence.is_overdue(header, check_in.now)}
        # A heartbeat changes only with its header, and unreachable workers stay overdue for long.
        known = {header: self._overdue[header] for header in overdue & self._overdue.keys()}
        read = await self._fleet.heartbeats.details(overdue - known.keys())
        self._overdue = known | {stored.header: stored for stored in read}
        return FleetSummary(
            now=check_in.now,
            collector=self._collector,
            up_since=check_in.up_since,
            headers=headers,
            overdue=self._overdue,
            hung=await self._hung.read(headers, check_in.now),
        )

    async def _with_peers(self, summary: FleetSummary) -> FleetSummary:
        stored = await self._fleet.heartbeats.live(layers=True)
        live = {(one.worker.service, one.worker.id): one for one in stored}
        releases = await self._fleet.releases.keep_up(stored, summary.headers, summary.now)
        summary = dataclasses.replace(summary, live=live, releases=releases)
        digests = await asyncio.to_thread(disputed_digests, summary.replicas)
        digests |= await asyncio.to_thread(
            lambda: digests_to_read(subjects_of(stored, summary.now))
        )
        if not digests:
            return summary
        return dataclasses.replace(summary, parameters=await self._fleet.parameters.read(digests))

    async def _run_detectors(self, summary: FleetSummary, *, comparing: bool) -> None:
        incidents = Incidents(self._store, summary)
        for detector in (each for each in self._detectors if each.compares_peers == comparing):
            try:
                findings = await asyncio.to_thread(detector.detect, summary)
            except Exception:  # one detector's fault must not blind the others
                if detector.name not in self._broken:
                    log.exception("The fleet detector %s failed", detector.name)
                self._broken.add(detector.name)
            else:
                self._broken.discard(detector.name)
                await self._recorder.record(
                    detector.name,
                    findings,
                    now=summary.now,
                    incidents=incidents,
                    yields_to=detector.yields_to,
                )
                incidents.add(findings)

    async def _try(self, work: Callable[[], Awaitable[object]]) -> Exception | None:
        try:
            await work()
        except Exception as error:  # noqa: BLE001
            # Any at all: a heartbeat that broke the checks would stop each collector in turn.
            return error
        return None


def _has_failed(problem: Exception | None, work: str, *, before: bool) -> bool:
    """Logs only the first of a run of failures."""
    if problem and not before:
        trace = None if isinstance(problem, StoreError | Refusal) else problem
        log.warning("Cannot %s: %s", work, problem, exc_info=trace)
    return problem is not None

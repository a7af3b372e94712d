"""The patrol's rounds. Every collector checks in, and the one with the lease looks at the fleet."""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable

from tensortap_collector.analyze.replicas import (
    Outlier,
    Replica,
    differing_weights,
    disputed_digests,
    diverging_layers,
)
from tensortap_collector.batch import Signal
from tensortap_collector.patrol import records, silence
from tensortap_collector.receive.receiver import Keeper
from tensortap_collector.receive.refusal import Refusal
from tensortap_collector.store import Store, StoreError
from tensortap_collector.store.fleet_beats import State
from tensortap_collector.store.fleet_patrol import CheckIn

log = logging.getLogger(__name__)

_ROUNDS_PER_HEARTBEAT = 5
_SHORTEST_PAUSE = 0.1
_REST = 4  # times what a round took, so that a large fleet leaves the collector time to receive
_COMPARISON_REST = 50  # times what it took, but at most until every worker has been heard again
_RENEW_SECONDS = 60  # how often Redis is told that an outlier still differs


class Patrol:
    def __init__(
        self,
        store: Store,
        keeper: Keeper,
        *,
        collector: str,
        interval_seconds: float,
        misses: Callable[[], int],
    ) -> None:
        """`misses` counts the heartbeats that this collector has had to turn away."""
        self._store = store
        self._fleet = store.fleet
        self._send = functools.partial(keeper.keep, Signal.LOGS)
        self._collector = collector
        self._pause = max(interval_seconds / _ROUNDS_PER_HEARTBEAT, _SHORTEST_PAUSE)
        self._lapse = round(interval_seconds * 1000) + 1000
        self._interval = interval_seconds
        self._comparison_due = -math.inf
        self._misses = misses
        self._misses_told = -1  # a start is a disturbance too, however quick
        self._renewed: dict[str, float] = {}

    async def announce(self) -> None:
        """Call it before serving, or the first workers would seem to predate an outage."""
        await self._try(self._check_in)

    async def keep_checking_in(self) -> None:
        """Apart from the rounds, so that a long one does not look like an outage."""
        while True:
            await asyncio.sleep(self._pause)
            await self.announce()

    async def keep_patrolling(self) -> None:
        failing = False
        while True:
            started = time.monotonic()
            compare = started >= self._comparison_due
            problem = await self._try(functools.partial(self.round, compare=compare))
            if problem and not failing:
                trace = None if isinstance(problem, StoreError | Refusal) else problem
                log.warning("Cannot patrol the fleet: %s", problem, exc_info=trace)
            failing = problem is not None
            rest = 0 if failing else _REST * (time.monotonic() - started)
            await asyncio.sleep(max(self._pause, min(rest, self._lapse / 1000)))

    async def round(self, *, compare: bool = True) -> None:
        """Safe to repeat, and to run beside another collector's when a lease has run out."""
        check_in = await self._check_in()
        if check_in is None or not check_in.leads:
            return
        await self._fleet.trim()
        await self._look_for_silence(check_in)
        if compare:
            started = time.monotonic()
            await self._compare_replicas(check_in.now)
            took = time.monotonic() - started
            self._comparison_due = started + min(_COMPARISON_REST * took, self._interval)

    async def _check_in(self) -> CheckIn | None:
        # With any shard away, some heartbeats cannot be stored, and that must count as an outage.
        if not await self._store.ready():
            return None
        misses = self._misses()
        check_in = await self._fleet.patrol.check_in(
            self._collector, lapse=self._lapse, disturbed=misses != self._misses_told
        )
        self._misses_told = misses
        return check_in

    async def _look_for_silence(self, check_in: CheckIn) -> None:
        beats, now = self._fleet.beats, check_in.now
        verdicts = silence.judge(
            await beats.pulses(),
            now=now,
            watching_since=check_in.up_since[self._collector],
            up_since=check_in.up_since,
        )
        # The state changes last, so that a crash in between leaves the finding to be made again.
        for cut in verdicts.cuts:
            await self._report(records.cut_off(cut, now))
            for pulse in cut.pulses:
                await beats.mark(pulse, State.UNREACHABLE)
        for beat in await beats.details(verdicts.vanished):
            await self._report(records.vanished(beat, now))
            await beats.mark(beat.pulse, State.VANISHED)

    async def _compare_replicas(self, now: int) -> None:
        live = await self._fleet.beats.live(layers=True)
        replicas = [Replica(beat.worker, model) for beat in live for model in beat.heartbeat.models]
        if not replicas:
            return
        digests = await asyncio.to_thread(disputed_digests, replicas)
        parameters = await self._fleet.parameters.read(digests)

        def compare() -> list[Outlier]:
            return differing_weights(replicas, parameters) + diverging_layers(replicas)

        pulses = {(beat.worker.service, beat.worker.id): beat.pulse for beat in live}
        renewed = {}
        for outlier in await asyncio.to_thread(compare):
            pulse = pulses[outlier.replica.worker.service, outlier.replica.worker.id]
            key = records.outlier_key(outlier, pulse)
            renewed[key] = self._renewed.get(key, -math.inf)
            if time.monotonic() - renewed[key] > _RENEW_SECONDS:
                for beat in await self._fleet.beats.details([pulse]):
                    await self._report(records.outlying(outlier, beat, now))
                renewed[key] = time.monotonic()
        self._renewed = renewed

    async def _report(self, report: records.Report) -> None:
        await self._fleet.patrol.report_once(report.key, report.payload, self._send)

    async def _try(self, work: Callable[[], Awaitable[object]]) -> Exception | None:
        try:
            await work()
        except Exception as error:  # noqa: BLE001
            # Any at all: a heartbeat that broke the patrol would stop each collector in turn.
            return error
        return None

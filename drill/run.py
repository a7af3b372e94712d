"""Plays a schedule: plants each fault, waits for its issue, repairs it, and scores the issues."""

import contextlib
import io
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from drill.engine_signals import EngineSignals
from drill.fleet import Fleet, Replica
from drill.issues import Api
from drill.kinds import Family, Service
from drill.planting import Planted, planted
from drill.report import Report, Row
from drill.schedule import REPLICAS, Incident, Interlude
from drill.scoring import Truth, describe, is_expected, score
from drill.traffic import Traffic
from tests.support.collector import WITH_SLOW, running_collector

# All in seconds.
_PATIENCE = 240  # after which an incident is missed. Two ranks on a CPU run a canary every 110.
_AFTER_ISSUE = 8  # for which a fault goes on, so that further issues and vLLM's signals can show
_QUIET = 4  # in which no issue may grow before they are read: two rounds of the fleet's checks
_LONGEST_RECOVERY = 90
_WARM_UP = 30  # A replica's first 20 s of steps are not judged.
_LEAD_IN = 20  # in which a CPU takes enough steps for later ones to be timed against
_SOUND = 25
_AFTER_STOP = 36  # A worker that left without a goodbye would have vanished by then.
_POLL, _ENGINE_POLL = 0.5, 1


def play(steps: Sequence[Incident | Interlude], seed: int, directory: Path, report: Report) -> None:
    counts = {
        one.kind.service: REPLICAS[one.kind.service] for one in steps if isinstance(one, Incident)
    }
    if Interlude.SCALE_DOWN in steps:
        counts[Service.WRITER] = REPLICAS[Service.WRITER] + 1
    with (
        _collector(directory) as collector,
        Fleet(directory, f"http://{collector.grpc}") as fleet,
        Traffic(fleet, seed) as traffic,
    ):
        print(f"Starting {sum(counts.values())} replicas. The console is at {collector.url}")
        run = _Run(fleet, traffic, Api(collector), directory, report)
        run.sound("start", lambda: fleet.start(counts), _WARM_UP)
        for step in steps:
            match step:
                case Incident(kind=kind):
                    if kind.family in (Family.SLOW, Family.HUNG):
                        run.sound("rush hour", lambda: None, _LEAD_IN, rush=kind.service)
                    run.incident(step)
                case Interlude.SOUND:
                    run.sound(step, lambda: None, _SOUND)
                case Interlude.SCALE_DOWN:
                    run.sound(step, fleet.scale_down, _AFTER_STOP)
                case Interlude.ROLLOUT:
                    run.sound(step, fleet.roll_out, _SOUND, rush=Service.WRITER)
        run.sound("shutdown", lambda: fleet.stop(*fleet), _AFTER_STOP)
        report.complete(len(traffic.requests))


@contextlib.contextmanager
def _collector(directory: Path) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        collector = stack.enter_context(running_collector(env=WITH_SLOW))
        try:
            yield collector
        finally:
            with contextlib.redirect_stdout(io.StringIO()) as log:  # It prints its log as it ends.
                stack.close()
            (directory / "collector.log").write_text(log.getvalue())


class _Run:
    """Each step ends by taking all unresolved issues, so every issue is judged in just one."""

    def __init__(
        self, fleet: Fleet, traffic: Traffic, api: Api, directory: Path, report: Report
    ) -> None:
        self._fleet, self._traffic, self._api, self._report = fleet, traffic, api, report
        self._directory, self._numbers = directory, itertools.count()

    def sound(
        self, name: str, action: Callable[[], None], seconds: float, rush: Service | None = None
    ) -> None:
        began, self._traffic.rush = time.time(), rush
        action()
        time.sleep(seconds)
        false = list(map(describe, self._api.take(began, self._copy(name))))
        self._report.add_sound(name, time.time() - began, false)
        print(f"{name}: {'; '.join(false) or 'no issue'}")

    def incident(self, incident: Incident) -> None:
        began, kind = time.time(), incident.kind
        self._traffic.rush = kind.service
        others = list(self._fleet.replicas[kind.service])
        chosen = others.pop(incident.victim)
        signals = EngineSignals(chosen, others) if chosen.is_vllm else None
        with planted(incident, self._fleet, self._traffic, self._api) as fault:
            seconds = self._watch(incident, fault, signals)
            shown = signals.shown() if signals else None
        victim, repaired = fault.victim, time.time()
        self._recover(victim)
        touched = {
            one.id
            for one in self._traffic.of(victim)
            if one.sent < repaired and one.ended > fault.at and incident.answer.word in one.text
        }
        truth = Truth(self._api.workers(victim), self._api.workers(victim, incident.rank), touched)
        result = score(incident, truth, self._api.take(began, self._copy(kind.name)), seconds)
        name = victim.name if incident.rank is None else f"{victim.name}, rank {incident.rank}"
        row = Row(kind.name, kind.family, name, incident.fault, incident.answer, result, shown)
        print(self._report.add(row), *(f"\n  false: {one}" for one in result.false))

    def _watch(
        self, incident: Incident, fault: Planted, signals: EngineSignals | None
    ) -> dict[str, float]:
        """The seconds until each issue named the victim, by its id."""
        seconds: dict[str, float] = {}
        end, polled = float(_PATIENCE), 0.0
        # vLLM may be slow to answer, which must not delay the look at the issues.
        with ThreadPoolExecutor(1) as pool:
            polling = pool.submit(lambda: None)
            while (age := time.time() - fault.at) < end:
                for issue in self._api.listed():
                    if issue["id"] not in seconds and self._api.names(issue["id"], fault.victim):
                        seconds[issue["id"]] = took = time.time() - fault.at
                        if is_expected(incident, issue["service"], issue["kind"]):
                            end = min(end, took + _AFTER_ISSUE)
                if signals and polling.done() and age - polled >= _ENGINE_POLL:
                    polling.result()
                    waiting = bool(self._traffic.in_flight(fault.victim))
                    polling, polled = pool.submit(signals.poll, has_requests=waiting), age
                time.sleep(_POLL)
        return seconds

    def _recover(self, victim: Replica) -> None:
        """Wait until the victim serves again, and the issues have come to rest."""
        began = changed = time.time()
        counts: dict[str, int] = {}
        while (now := time.time()) - began < _LONGEST_RECOVERY:
            latest = {one["id"]: one["count"] for one in self._api.listed()}
            if latest != counts:
                counts, changed = latest, now
            serves = not victim.takes_traffic or any(
                one.sent > began and one.status == 200 for one in self._traffic.of(victim)
            )
            if serves and now - changed >= _QUIET and self._api.is_calm():
                return
            time.sleep(_POLL)

    def _copy(self, name: str) -> Path:
        return self._directory / f"issues-{next(self._numbers):02}-{name.replace(' ', '-')}.json"

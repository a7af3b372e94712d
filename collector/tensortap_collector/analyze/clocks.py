"""Learns which workers' clocks are wrong, so that their errors take their true place in time.

A batch's lag is its arrival less its latest record's time. Nothing arrives before it happens, so a
negative lag is a clock that is ahead. A long lag is a clock that is behind, or a late delivery. The
clock's lag stays the same as time passes, while a backlog comes faster than it was made.

Each collector process learns this for itself, and a single late batch keeps its times. Only an
issue's times, trend and regression are corrected: samples, logs, spans and requests are not.
"""

import dataclasses
from collections import OrderedDict
from dataclasses import dataclass

from tensortap_collector.analyze.facts import Facts
from tensortap_collector.analyze.occurrences import fold

_SECOND = 10**6
_USUAL_LAG = 20 * _SECOND  # Senders hold records for seconds, to batch them.
# A lag counts as steady once it has held for so long, or for so many batches.
_STEADY_TIME, _STEADY_BATCHES = _SECOND // 4, 6
_LEAD_HOLDS = 60 * _SECOND  # Till then a smaller lead is a late batch, and not a clock put right.
_MAX_WORKERS = 20_000


@dataclass(slots=True)
class _Run:
    """A worker's latest batches that all had about the same lag."""

    since: int
    least: int
    batches: int = 1


class Clocks:
    """The skew of each worker, as one collector process has learnt it from its batches."""

    def __init__(self) -> None:
        self._runs: OrderedDict[tuple[str, str], _Run] = OrderedDict()

    def corrected(self, facts: Facts) -> Facts:
        """With issues' times by the collector's clock. Samples keep their own, as logs do."""
        skews = {
            worker: skew
            for worker, latest in facts.latest.items()
            if (skew := self._skew(worker, facts.received - latest, facts.received))
        }
        if not (skews and facts.issues):
            return facts
        findings = [finding for issue in facts.issues for finding in issue.findings]
        for finding in findings:
            skew = skews.get((finding.worker.service, finding.worker.id), 0)
            time = finding.occurrence.time_unix_micro
            finding.skew = min(skew, facts.received - time)
            if time == facts.received or (finding.first_time or time) + skew <= 0:
                finding.skew = 0  # It had no believable time to correct.
        return dataclasses.replace(facts, issues=fold(findings))

    def _skew(self, worker: tuple[str, str], lag: int, now: int) -> int:
        run = self._runs.pop(worker, None)
        if abs(lag) <= _USUAL_LAG:
            return 0
        if run and abs(lag - run.least) <= min((now - run.since) // 2, _USUAL_LAG):
            run.least, run.batches = min(run.least, lag), run.batches + 1
        elif not (run and run.least < lag < 0 and now - run.since < _LEAD_HOLDS):
            run = _Run(now, lag)
        self._runs[worker] = run
        if len(self._runs) > _MAX_WORKERS:
            self._runs.popitem(last=False)
        is_steady = now - run.since >= _STEADY_TIME or run.batches >= _STEADY_BATCHES
        return run.least if lag < 0 or is_steady else 0

"""Sets what the workers made against what Redis counted and what the destination got."""

from dataclasses import dataclass

from tests.chaos.workload import FAILURE


@dataclass(frozen=True)
class Tally:
    made: int
    lost: int
    twice: int  # counted by the collector more than once
    unexcused: int  # of the lost, those that the fault was not allowed to take
    exported_again: int = 0  # which is allowed: export is at least once


@dataclass(frozen=True)
class Ledger:
    spans: Tally
    logs: Tally
    occurrences: Tally
    crashes: int
    backlog: int
    repeated_batches: int

    def breaches(self, *, crashes):
        """The promises that these counts break, in words."""
        found = []
        for name in ("spans", "logs", "occurrences"):
            tally = getattr(self, name)
            if tally.unexcused:
                found.append(f"{tally.unexcused} of {tally.made} {name} were lost")
            if tally.twice:
                found.append(f"{tally.twice} {name} were counted twice")
        if self.crashes != crashes:
            found.append(f"{self.crashes} crashes were reported, not {crashes}")
        if self.backlog:
            found.append(f"{self.backlog} records still wait for export")
        return found


def read_ledger(collector, destination, workers):
    status = collector.api("status")
    spans, logs = (
        tally_records(workers, destination.arrivals(kind), status["stored"][kind], kind=kind)
        for kind in ("spans", "logs")
    )
    return Ledger(
        spans=spans,
        logs=logs,
        occurrences=tally_occurrences(workers, count_occurrences(collector)),
        crashes=sum(issue["count"] for issue in _issues(collector) if issue["kind"] == "crash"),
        backlog=sum(each["backlog"] for each in status["destinations"]),
        repeated_batches=status["repeated_batches"],
    )


def count_occurrences(collector):
    return sum(issue["count"] for issue in _issues(collector) if FAILURE in issue["title"])


def _issues(collector):
    return collector.api("issues", limit=1000)["issues"]


def tally_records(workers, arrivals, stored, *, kind):
    """Records are followed one by one, so a repeat cannot hide one that never arrived."""
    made, excused = set(), set()
    for worker in workers:
        made |= {(worker.name, number) for number in range(worker.made)}
        kept = set(worker.failed) if kind == "logs" and not worker.errors_at_risk else set()
        excused |= {(worker.name, number) for number in worker.at_risk if number not in kept}
    missing = made - arrivals.keys()
    # Redis can forget a batch that it has exported, and only its total shows that.
    forgotten = max(len(arrivals) - stored, 0)
    return Tally(
        made=len(made),
        lost=len(missing) + forgotten,
        twice=max(stored - len(arrivals), 0),
        unexcused=len(missing - excused) + max(forgotten - len(excused - missing), 0),
        exported_again=arrivals.total() - len(arrivals),
    )


def tally_occurrences(workers, counted):
    made = sum(len(worker.failed) for worker in workers)
    excused = sum(n in w.at_risk for w in workers if w.errors_at_risk for n in w.failed)
    lost = max(made - counted, 0)
    return Tally(
        made=made, lost=lost, twice=max(counted - made, 0), unexcused=max(lost - excused, 0)
    )

"""Merges the shards' counters of each destination, and tells whether it is down."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensortap_collector.otlp.batch import Signal
from tensortap_proto.otlp import Objection

_PATIENCE = 3  # failures in a row, since one may be a hiccup or a bad batch
_AT_ONCE = (Objection.CREDENTIALS.name, Objection.SIGNAL.name)  # Any request would meet these.


@dataclass(frozen=True, slots=True)
class Outage:
    since: int  # in microseconds
    reason: str  # of the latest failure
    signals: Sequence[Signal]


@dataclass(frozen=True, slots=True)
class DestinationStatus:
    """A destination's progress, in items: spans, log records and data points."""

    name: str
    signals: Sequence[Signal]
    backlog: int
    exported: int
    parked: int
    lost: int
    dropped: int
    down: Outage | None = None
    parked_reason: str | None = None  # of the latest parked batch


class _Queue(NamedTuple):
    """One signal on one shard. Times are in milliseconds."""

    signal: Signal
    counts: Sequence[int]
    taken_at: int
    failures: int
    failing_since: int
    failed_at: int
    failure: str
    objection: str
    refusal: tuple[int, str] | None


def merge_destinations(rows: Iterable[Any]) -> list[DestinationStatus]:
    """`rows` are those of `read_status` in lua/export.lua, from all shards."""
    queues = defaultdict(list)
    for name, signal, counts, (*numbers, failure, objection), refusal in rows:
        taken_at, failures, since, failed_at = (int(number or 0) for number in numbers)
        queue = _Queue(
            Signal(signal.decode()),
            [int(count or 0) for count in counts],
            *(taken_at, failures, since, failed_at),
            *((failure or b"").decode(), (objection or b"").decode()),
            (int(refusal[0]), refusal[1].decode()) if any(refusal) else None,
        )
        queues[name.decode()].append(queue)
    return [_status(name, queues[name]) for name in sorted(queues)]


def _status(name: str, queues: Sequence[_Queue]) -> DestinationStatus:
    backlog, exported, parked, lost, dropped = map(
        sum, zip(*(one.counts for one in queues), strict=True)
    )
    signals = sorted({one.signal for one in queues})
    refusal = max((one.refusal for one in queues if one.refusal), default=None)
    down = _outage(queues, signals)
    return DestinationStatus(
        name, signals, backlog, exported, parked, lost, dropped, down, refusal and refusal[1]
    )


def _outage(queues: Sequence[_Queue], signals: Sequence[Signal]) -> Outage | None:
    failing: list[_Queue] = []
    starts = []
    for signal in signals:
        own = [one for one in queues if one.signal is signal]
        # A shard with nothing more to send does not learn that the destination is back.
        taken_at = max(one.taken_at for one in own)
        run = [one for one in own if one.failures and one.failed_at >= taken_at]
        if not taken_at and any(one.taken_at for one in queues):  # as Jaeger has no use for logs
            run = [one for one in run if one.objection != Objection.SIGNAL.name]
        is_certain = any(one.objection in _AT_ONCE for one in run)
        if is_certain or sum(one.failures for one in run) >= _PATIENCE:
            failing += run
            starts += [max(one.failing_since, taken_at) for one in run]
    if not failing:
        return None
    latest = max(failing, key=lambda one: one.failed_at)
    return Outage(min(starts) * 1000, latest.failure, sorted({one.signal for one in failing}))

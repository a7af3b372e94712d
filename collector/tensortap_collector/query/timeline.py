"""Lays a request's parts out in time: on each worker, its queue, prefill, decode and failures.

A worker reports the time in the queue and the time to the first token as lengths. Both are counted
here from the request's arrival, so work on the input before the queue shows as part of the prefill.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensortap_collector.analyze.facts import FROM_SPAN, RequestPart, Sender
from tensortap_collector.query.params import Json
from tensortap_proto import request_records as wire
from tensortap_proto.request_records import UNKNOWN

_MAX_STRETCHES = 50  # on one worker; more are shown as one


class _Stretch(NamedTuple):
    """A time in which the request was on a worker without a break."""

    start: int
    end: int

    def overlaps(self, other: "_Stretch") -> bool:
        return self.start <= other.end and other.start <= self.end


class _Attempt(NamedTuple):
    """One pass through an engine, as `sender` timed it. A retry under the same id is another."""

    sender: Sender
    during: _Stretch
    scheduled: int | None
    first_token: int | None

    def phases(self) -> Iterator[tuple[str, float]]:
        """Each with its end."""
        if self.scheduled is not None:
            yield "queue", self.scheduled
        if self.first_token is not None:
            yield "queue and prefill" if self.scheduled is None else "prefill", self.first_token
        yield "active" if self.first_token is None else "decode", float("inf")


def lanes(parts: Mapping[Sender, Sequence[RequestPart]], origin: int) -> dict[Sender, Json]:
    """Each worker's `timeline` in the API, with times in seconds after `origin`."""
    stretches = {sender: _stretches(own) for sender, own in parts.items()}
    attempts: dict[str, list[_Attempt]] = defaultdict(list)
    for attempt in _attempts(parts, stretches):
        attempts[attempt.sender.service].append(attempt)

    def at(time: float) -> float:
        return (time - origin) / 1e6

    found = {}
    for sender, own in parts.items():
        phases, first_tokens = [], set()
        for stretch in stretches[sender]:
            # A rank reports no times, and takes those of its engine. A gateway has no phases.
            near = [one for one in attempts[sender.service] if one.during.overlaps(stretch)]
            chosen = max(near, key=lambda one: one.sender == sender, default=None)
            phases += [
                {"name": name, "at": at(start), "seconds": (end - start) / 1e6}
                for name, start, end in _split(stretch, chosen)
            ]
            if chosen and stretch.start <= (chosen.first_token or -1) <= stretch.end:
                first_tokens.add(at(chosen.first_token or 0))
        found[sender] = {
            "phases": phases,
            "first_tokens": sorted(first_tokens),
            "failures": [{"at": at(time), "issue_id": issue} for issue, time in _failures(own)],
        }
    return found


def _stretches(parts: Iterable[RequestPart]) -> list[_Stretch]:
    found: list[_Stretch] = []
    was_running = False
    for part in sorted(parts, key=lambda part: (part.start, part.end)):
        if part.flags & wire.UNTIMED:
            continue
        if found and (was_running or part.start <= found[-1].end):
            found[-1] = _Stretch(found[-1].start, max(found[-1].end, part.end))
        else:
            found.append(_Stretch(part.start, part.end))
        if not part.flags & FROM_SPAN:
            was_running = bool(part.flags & wire.RUNNING)
    return [_Stretch(found[0].start, found[-1].end)] if len(found) > _MAX_STRETCHES else found


def _attempts(
    parts: Mapping[Sender, Sequence[RequestPart]], stretches: Mapping[Sender, Sequence[_Stretch]]
) -> Iterator[_Attempt]:
    for sender, own in parts.items():
        timed = (one for one in own if not one.flags & wire.UNTIMED and max(one.usage[:2]) >= 0)
        for part in sorted(timed, key=lambda part: -part.end)[:_MAX_STRETCHES]:
            during = _Stretch(part.start, part.end)
            if part.steps:  # A scheduler's record begins with its first step, after the queue.
                peers = (
                    stretch
                    for other, some in stretches.items()
                    for stretch in (some if other.service == sender.service else ())
                )
                arrival = min(one.start for one in peers if one.overlaps(during))
                during = _Stretch(arrival, part.end)
            scheduled, first_token = (
                None if micros == UNKNOWN else during.start + micros
                for micros in (part.usage.queue_micros, part.usage.first_token_micros)
            )
            if scheduled and first_token:
                scheduled = min(scheduled, first_token)
            yield _Attempt(sender, during, scheduled, first_token)


def _split(stretch: _Stretch, attempt: _Attempt | None) -> Iterator[tuple[str, float, float]]:
    if attempt is None or stretch.start == stretch.end:
        yield "active", stretch.start, stretch.end
        return
    start: float = stretch.start
    for name, until in attempt.phases():
        if (end := min(until, stretch.end)) > start:
            yield name, start, end
            start = end


def _failures(parts: Iterable[RequestPart]) -> Iterable[tuple[str | None, int]]:
    """The first time of each issue. A failure that has none counts only if no other has one."""
    first: dict[str | None, int] = {}
    for part in sorted(parts, key=lambda part: part.end):
        if part.flags & wire.FAILED:
            first.setdefault(part.issue_id or None, part.end)
    return [pair for pair in first.items() if pair[0] or len(first) == 1]

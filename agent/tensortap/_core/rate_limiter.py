"""Counts the errors of a storm exactly, with their request ids, in place of sending each.

The first error of each kind goes out on its own. Its repeats are added to an aggregate, which is
sent once a second as a copy of that first record. No stack is formatted for them.
"""

import dataclasses
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tensortap._base import clock
from tensortap._base.guard import count
from tensortap._base.records import LogRecord, Severity, SpanEvent, SpanRecord
from tensortap_proto import attributes as names
from tensortap_proto.request_ids import shortened

ErrorRecord: TypeAlias = LogRecord | SpanRecord
FailedRequest: TypeAlias = tuple[str, bytes]  # its id, and its trace's id or b""

MAX_REQUESTS = 16384  # that wait in all aggregates together
_WINDOW = 1.0
_REQUESTS_IN_RECORD = names.ERROR_MAX_REQUESTS // 2  # The longest ids still fit an attribute.
_MAX_EXAMPLE = 200

# Messages that differ only in ids and numbers are one family. Its first few members stay apart,
# then those with other short numbers, which may be error codes. The rest share an aggregate.
_ID_CHARACTERS = b"0123456789abcdef"
# As \b\d{1,3}\b, but a pattern that starts with a set of characters is searched much faster.
_short_numbers = re.compile(r"[0-9](?<!\w[0-9])[0-9]{0,2}\b", re.ASCII).findall
_NUMBERS_WITHIN = 512
_EXACT, _BY_NUMBERS = 8, 32

# These keep what a storm sends during an outage within the senders' queues.
_MAX_BYTES, _LEAST_BYTES = 1 << 20, 256
_MAX_MIXED = 64

_Key: TypeAlias = tuple[Hashable, ...]
_MIXED: _Key = ("mixed",)  # the group of the aggregates that take what fits nowhere else
_OF_ONE_OCCURRENCE = frozenset(
    {names.REQUEST_ID, names.ERROR_TRACE_IDS, names.ERROR_REQUESTS_DROPPED}
)


class Identity(NamedTuple):
    """What the repeats of an error share."""

    site: int  # a hash of all that keeps errors apart, other than their message
    message: str
    place: str  # names the site to people


class TokenBucket:
    """A token bucket that does not fill while `is_crowded`. A race only miscounts a token."""

    def __init__(self, burst: int, per_second: int, is_crowded: Callable[[], bool]) -> None:
        self.left = float(burst)
        self._burst, self._per_second, self._is_crowded = burst, per_second, is_crowded
        self._filled = time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        if (earned := (now - self._filled) * self._per_second) >= 1:
            self._filled = now
            if not self._is_crowded():
                self.left = min(self.left + earned, self._burst)
        if self.left < 1:
            return False
        self.left -= 1
        return True


@dataclass(slots=True, eq=False)
class Aggregate:
    """The repeats of one error since its last record."""

    group: Hashable
    size: int
    mixed_at: str | None  # the place whose errors these are, if they have nothing else in common
    sample: ErrorRecord | None = None  # the first occurrence, which went out on its own
    idle: bool = False
    count: int = 0
    first_ns: int = 0
    last_ns: int = 0
    requests: dict[str, bytes] = field(default_factory=dict)
    requests_dropped: int = 0

    def __bool__(self) -> bool:
        """Whether it has anything to send."""
        return bool(self.count or self.requests or self.requests_dropped)

    def take(self) -> Iterator[ErrorRecord]:
        """Yield the records for what it holds, and start again. Only the first has a count."""
        totals: dict[str, Any] = {names.ERROR_COUNT: self.count}
        if self.count:
            totals[names.ERROR_FIRST_TIME] = self.first_ns
        if self.requests_dropped:
            totals[names.ERROR_REQUESTS_DROPPED] = self.requests_dropped
        requests, self.requests = self.requests, {}
        self.count = self.requests_dropped = 0
        ids, traces = tuple(requests), tuple(map(bytes.hex, requests.values()))
        for start in range(0, len(ids) or 1, _REQUESTS_IN_RECORD):
            some = slice(start, start + _REQUESTS_IN_RECORD)
            if ids:
                totals[names.REQUEST_ID] = ids[some]
            if any(traces[some]):
                totals[names.ERROR_TRACE_IDS] = traces[some]
            yield self._record(totals)
            totals = {names.ERROR_COUNT: 0}

    def _record(self, totals: dict[str, Any]) -> ErrorRecord:
        sample, now = self.sample, self.last_ns
        assert sample is not None
        if self.mixed_at is not None:
            # An issue of their own, since it would be wrong to add them to the sample's.
            example = sample.message if isinstance(sample, LogRecord) else sample.error or ""
            message = (
                f"Error storm in {self.mixed_at}, with too many different messages to keep\n"
                f"One of them: {example[:_MAX_EXAMPLE]}"
            )
            own = {names.CATEGORY: "tensortap", names.FINGERPRINT: ("storm", self.mixed_at)}
            return LogRecord(now, Severity.ERROR, message, own | totals)
        attributes = _shared(sample)
        if isinstance(sample, LogRecord):
            return LogRecord(now, sample.severity, sample.message, attributes | totals)
        if names.ANOMALY_KIND in attributes:
            attributes[names.ANOMALY_REQUEST_IDS] = totals.get(names.REQUEST_ID, ())
            attributes[names.ANOMALY_ROWS] = ()
        if any(event.name == names.EXCEPTION_EVENT for event in sample.events):
            events = [SpanEvent(each.name, now, _shared(each) | totals) for each in sample.events]
        else:
            events = [dataclasses.replace(each, time_ns=now) for each in sample.events]
            attributes |= totals
        return SpanRecord(sample.name, now, now, None, attributes, events, sample.error)


def _shared(record: ErrorRecord | SpanEvent) -> dict[str, Any]:
    pairs = record.attributes.items()
    return {key: value for key, value in pairs if key not in _OF_ONE_OCCURRENCE}


def size_of(record: ErrorRecord) -> int:
    """Return about how many characters of text a record holds."""
    if isinstance(record, LogRecord):
        parts, size = [record.attributes], len(record.message)
    else:
        parts = [record.attributes, *(event.attributes for event in record.events)]
        size = len(record.error or "")
    return size + sum(len(value) for part in parts for value in part.values() if type(value) is str)


class RateLimiter:
    """Holds the aggregates. `send` gets their records, and `wake` asks for `tick` to be called."""

    def __init__(
        self,
        *,
        send: Callable[[ErrorRecord], None],
        is_crowded: Callable[[], bool],
        wake: Callable[[], None],
    ) -> None:
        self._send, self._is_crowded, self._wake = send, is_crowded, wake
        self._lock = threading.RLock()  # Reentrant, since a signal handler may log an error.
        self._aggregates: dict[_Key, Aggregate] = {}
        self._groups: Counter[Hashable] = Counter()
        self._bytes = self._requests = 0
        self._due = 0.0

    def __bool__(self) -> bool:
        """Whether `release` would send anything."""
        return any(tuple(self._aggregates.values()))

    def add(self, identity: Identity, requests: Iterable[FailedRequest]) -> tuple[Aggregate, bool]:
        """Count a repeat. Returns its aggregate, and whether the error is the first of its kind.

        The first is not counted here: send it, and give its record to `set_sample`.
        """
        with self._lock:
            aggregate, is_new = self._find(identity)
            if not is_new:
                aggregate.last_ns = time.monotonic_ns() + clock.offset_ns
                if not aggregate.count:
                    aggregate.first_ns = aggregate.last_ns
                aggregate.count += 1
                if requests:
                    self._name(aggregate, requests)
            return aggregate, is_new

    def add_requests(
        self, identity: Identity, sample: ErrorRecord, requests: Iterable[FailedRequest]
    ) -> None:
        """Name more requests that an error has failed, which has been counted already."""
        with self._lock:
            aggregate, _ = self._find(identity)
            self.set_sample(aggregate, sample)
            aggregate.last_ns = clock.now_ns()
            self._name(aggregate, requests)

    def set_sample(self, aggregate: Aggregate, sample: ErrorRecord) -> None:
        with self._lock:
            if aggregate.sample is None:
                size = size_of(sample)
                aggregate.sample, aggregate.size = sample, aggregate.size + size
                self._bytes += size

    def tick(self) -> bool:
        """Send what is due, and return whether any aggregate is left. In an outage they grow."""
        if self._aggregates and time.monotonic() >= self._due and not self._is_crowded():
            with self._lock:
                self._due = time.monotonic() + _WINDOW
                for key, aggregate in tuple(self._aggregates.items()):
                    if not aggregate and aggregate.idle and aggregate.sample is not None:
                        del self._aggregates[key]
                        self._bytes -= aggregate.size
                        self._groups[aggregate.group] -= 1
                    aggregate.idle = not aggregate
                self._groups = +self._groups
            self.release()
        return bool(self._aggregates)

    def release(self) -> None:
        """Send every aggregate now."""
        records: list[ErrorRecord] = []
        with self._lock:
            self._requests = 0
            for aggregate in tuple(self._aggregates.values()):
                if aggregate and aggregate.sample is not None:
                    if aggregate.count:
                        count("errors.folded", aggregate.count)
                    if aggregate.requests_dropped:
                        count("errors.requests_dropped", aggregate.requests_dropped)
                    records += aggregate.take()
            # Under the lock, so that a flush on another thread cannot overtake them.
            for record in records:
                self._send(record)

    def _name(self, aggregate: Aggregate, requests: Iterable[FailedRequest]) -> None:
        named = aggregate.requests
        for whole_id, trace_id in requests:
            request_id = shortened(whole_id)
            if request_id in named:
                named[request_id] = named[request_id] or trace_id
            elif self._requests < MAX_REQUESTS:
                named[request_id] = trace_id
                self._requests += 1
            else:
                aggregate.requests_dropped += 1

    def _find(self, identity: Identity) -> tuple[Aggregate, bool]:
        site, message, place = identity
        aggregate = self._aggregates.get((site, message))
        if aggregate is None:
            key, group = self._choose_key(site, message, place)
            if (aggregate := self._aggregates.get(key)) is None:
                return self._open(key, group), True
        return aggregate, False

    def _choose_key(self, site: int, message: str, place: str) -> tuple[_Key, _Key]:
        """Return the key of a message's aggregate, and the group in which it is counted."""
        family = message.encode("utf-8", "replace").translate(None, _ID_CHARACTERS)
        has_room = self._bytes < _MAX_BYTES
        if has_room and self._groups.get(group := ("exact", site, family), 0) < _EXACT:
            return (site, message), group
        key: _Key = (site, family, *_short_numbers(message, 0, _NUMBERS_WITHIN), "numbers")
        group = ("numbers", site, family)
        if key in self._aggregates or (has_room and self._groups.get(group, 0) < _BY_NUMBERS):
            return key, group
        if has_room or (site, family) in self._aggregates:
            return (site, family), ("rest",)
        if (place,) in self._aggregates or self._groups[_MIXED] < _MAX_MIXED:
            return (place,), _MIXED
        return ("many places",), _MIXED

    def _open(self, key: _Key, group: _Key) -> Aggregate:
        if not self._aggregates:
            self._due = time.monotonic() + _WINDOW
            self._wake()
        mixed_at = str(key[0]) if group is _MIXED else None
        aggregate = self._aggregates[key] = Aggregate(group, _LEAST_BYTES, mixed_at)
        self._groups[group] += 1
        self._bytes += aggregate.size
        return aggregate

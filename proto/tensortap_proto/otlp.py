"""OTLP's rules for a client, without I/O: what an answer means, when to retry, and how to split.

The agent, the relay, the collector's export and `tensortap export --to` all follow them. Each adds
only a transport and a loop:

    while part := delivery.next_part():
        if again := delivery.record(transport.send(part.payload)):
            sleep(backoff.next_delay(again))
"""

import enum
import math
import random
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tensortap_proto import wire
from tensortap_proto.wire import Batch, halves

GRPC_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "logs": "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
    "heartbeat": "/tensortap.fleet.v1.Fleet/Beat",
}

MAX_REQUEST_BYTES = 3 << 20  # Most gRPC servers take 4 MiB.
# Loki copies the resource onto each record, so about 6,800 exceed an inner limit of its own.
MAX_REQUEST_RECORDS = 4096
MAX_RESPONSE_BYTES = 4 << 20
LONGEST_REQUESTED_DELAY = 60.0  # seconds, whatever a receiver asks for


@dataclass(frozen=True, slots=True)
class Accepted:
    """The receiver has the request, apart from `rejected` records, which must not be resent."""

    rejected: int = 0
    reason: str = ""
    body: bytes = field(default=b"", compare=False, repr=False)  # the answer as it came


class Cause(enum.Enum):
    """Why a request has to be sent again."""

    UNREACHABLE = enum.auto()  # It never got to the receiver.
    THROTTLED = enum.auto()  # The receiver wants less traffic.
    FAILED = enum.auto()  # The receiver says that it could not keep it.
    UNANSWERED = enum.auto()  # It was sent, and may have been kept.


@dataclass(frozen=True, slots=True)
class TryAgain:
    """A failure that may pass."""

    reason: str
    cause: Cause = Cause.UNREACHABLE
    after: float = 0.0  # seconds, if the receiver asked for a delay

    @property
    def requested_delay(self) -> float:
        return min(max(self.after, 0), LONGEST_REQUESTED_DELAY)

    @property
    def may_be_the_payload(self) -> bool:
        return self.cause in (Cause.FAILED, Cause.UNANSWERED)


class Objection(enum.Enum):
    """What a refusal is about."""

    CONTENT = enum.auto()
    SIZE = enum.auto()
    SIGNAL = enum.auto()  # The receiver has no such service or path.
    CREDENTIALS = enum.auto()


@dataclass(frozen=True, slots=True)
class Refused:
    """A failure that the same request would meet again."""

    reason: str
    objection: Objection = Objection.CONTENT

    @property
    def unknown_method(self) -> bool:
        """Whether the receiver has no such service or path."""
        return self.objection is Objection.SIGNAL


Outcome: TypeAlias = Accepted | TryAgain | Refused

GrpcCode = enum.IntEnum(
    "GrpcCode",
    "OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS"
    " PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED"
    " INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED",
    start=0,
)
# Any other code or status is a refusal of the content.
_GRPC_CODES: dict[int, Cause | Objection] = {
    GrpcCode.CANCELLED: Cause.UNANSWERED,
    GrpcCode.DEADLINE_EXCEEDED: Cause.UNANSWERED,
    GrpcCode.ABORTED: Cause.FAILED,
    GrpcCode.OUT_OF_RANGE: Cause.FAILED,
    GrpcCode.UNAVAILABLE: Cause.FAILED,
    GrpcCode.DATA_LOSS: Cause.FAILED,
    GrpcCode.RESOURCE_EXHAUSTED: Objection.SIZE,
    GrpcCode.UNIMPLEMENTED: Objection.SIGNAL,
    GrpcCode.UNAUTHENTICATED: Objection.CREDENTIALS,
    GrpcCode.PERMISSION_DENIED: Objection.CREDENTIALS,
}
_HTTP_STATUSES: dict[int, Cause | Objection] = {
    429: Cause.THROTTLED,
    502: Cause.UNANSWERED,
    503: Cause.FAILED,
    504: Cause.UNANSWERED,
    401: Objection.CREDENTIALS,
    403: Objection.CREDENTIALS,
    413: Objection.SIZE,
    **dict.fromkeys((301, 302, 303, 307, 308, 404, 405, 501), Objection.SIGNAL),
}
# Tempo throttles with RESOURCE_EXHAUSTED and no delay. Rust's servers say OUT_OF_RANGE for size.
_THROTTLE = re.compile(
    r"rate.?limit|throttl|too many (\w+ )?requests|slow down|quota|overload"
    r"|concurren|memory (usage|limit)|queue is full|(try again|retry) later",
    re.IGNORECASE,
)
_SIZE = re.compile(r"large|too (big|long)|size|length|bytes", re.IGNORECASE)
# A gRPC limit behind the receiver, which Loki passes on as 503.
_INNER_SIZE = re.compile(r"message larger than max")
# The OpenTelemetry Collector and VictoriaLogs answer 400 where HTTP has a status of its own.
_BAD_REQUESTS = {
    Objection.SIZE: re.compile(r"request body too large|too big (decompressed )?data size"),
    Objection.SIGNAL: re.compile(r"unsupported path requested"),
}
# Loki's and Tempo's throttles give their bytes a second, and then the request's bytes.
_RATE_AND_SIZE = re.compile(r"(\d{1,18}) bytes.{0,200}?(?:adding|totaling) '?(\d{1,18})'? bytes")
# Loki answers 400 when it has kept all but some records: with their number, or with their faults.
_IGNORED = re.compile(r"total ignored: (\d{1,9}) out of")
_RECORD_FAULT = re.compile(
    r"(?:(\d{1,9}) errors like: )?(?:entry for stream '.{0,2000}?' has timestamp too (?:old|new)"
    r"|[Mm]ax entry size '\d+' bytes exceeded"
    r"|stream '.{0,2000}?' has (?:structured metadata too large|too many structured metadata))"
)


def accepted(body: bytes) -> Accepted:
    """Read the answer to a successful export. Every signal's has the same fields."""
    try:
        partial = b"".join(wire.contents(body, 1))
        rejected = wire.number(partial, 1)
        reason = b"".join(wire.contents(partial, 2)).decode(errors="replace")
    except ValueError:  # Some receivers answer with plain text; their status is what counts.
        return Accepted(body=body)
    return Accepted(max(rejected, 0), reason, body)


def grpc_failure(code: int, message: str, details: bytes = b"") -> TryAgain | Refused:
    """Interpret a status other than OK. `details` is the trailer grpc-status-details-bin."""
    reason = f"{GrpcCode(code).name if 0 <= code < len(GrpcCode) else code}: {message}"
    meaning = _GRPC_CODES.get(code, Objection.CONTENT)
    if _INNER_SIZE.search(message):
        return Refused(reason, Objection.SIZE)
    if isinstance(meaning, Cause) or code == GrpcCode.RESOURCE_EXHAUSTED:
        delay = _retry_info(details)
        if delay is not None or _THROTTLE.search(message):
            return _throttled(reason, delay or 0)
    if code == GrpcCode.OUT_OF_RANGE and _SIZE.search(message):
        return Refused(reason, Objection.SIZE)
    return TryAgain(reason, meaning) if isinstance(meaning, Cause) else Refused(reason, meaning)


def http_outcome(status: int, body: bytes, retry_after: str = "") -> Outcome:
    """Interpret an HTTP response and its Retry-After header."""
    if 200 <= status < 300:
        return accepted(body)
    reason = f"HTTP {status}: {_status_message(body)}".removesuffix(": ")
    meaning = _HTTP_STATUSES.get(status, Objection.CONTENT)
    if status == 400:
        if rejected := _left_out(reason):
            return Accepted(rejected, reason)
        meaning = next((key for key, said in _BAD_REQUESTS.items() if said.search(reason)), meaning)
    if _INNER_SIZE.search(reason):
        return Refused(reason, Objection.SIZE)
    if isinstance(meaning, Objection):
        return Refused(reason, meaning)
    delay = _retry_after(retry_after)
    if delay is not None or meaning is Cause.THROTTLED or _THROTTLE.search(reason):
        return _throttled(reason, delay or 0)
    return TryAgain(reason, meaning)


def _throttled(reason: str, delay: float) -> TryAgain:
    # A request of more than a second's allowance may exceed the burst too, and so never pass.
    figures = _RATE_AND_SIZE.search(reason)
    is_oversized = figures and 0 < int(figures[1]) < int(figures[2])
    return TryAgain(reason, Cause.FAILED if is_oversized else Cause.THROTTLED, delay)


def _left_out(message: str) -> int:
    counts = _IGNORED.findall(message) + _RECORD_FAULT.findall(message)
    return sum(int(count or 1) for count in counts)


def _retry_info(status: bytes) -> float | None:
    """Return the delay in a google.rpc.Status, whose classes the agent does not require."""
    try:
        for detail in wire.contents(status, 3):
            if b"".join(wire.contents(detail, 1)).endswith(b"/google.rpc.RetryInfo"):
                duration = b"".join(wire.contents(b"".join(wire.contents(detail, 2)), 1))
                return wire.number(duration, 1) + wire.number(duration, 2) / 1e9
    except ValueError:
        pass
    return None


def _status_message(body: bytes) -> str:
    try:
        body = b"".join(wire.contents(body, 2)) or body
    except ValueError:  # It is no google.rpc.Status, but a proxy's page, say.
        body = body.strip()
    return body[:10_000].decode(errors="replace")


def _retry_after(header: str) -> float | None:
    if header.strip().isdecimal():
        return float(header)
    from email.utils import parsedate_to_datetime  # slow to import

    try:
        return parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None


FIRST_BACKOFF, LONGEST_BACKOFF = 0.1, 5.0  # seconds
_jitter = random.SystemRandom()  # The worker's own generator must not notice the agent.


class Backoff:
    """The pauses between attempts: exponential, with jitter, and never less than was asked for."""

    def __init__(self) -> None:
        self.failures = 0  # since the receiver last took something

    def next_delay(self, again: TryAgain) -> float:
        own = min(FIRST_BACKOFF * 2.0 ** min(self.failures, 30), LONGEST_BACKOFF)
        self.failures += 1
        return max(own * _jitter.uniform(0.5, 1), again.requested_delay * _jitter.uniform(1, 1.2))

    def reset(self) -> None:
        self.failures = 0


_SMALL = 1024  # bytes; a receiver that finds this too large has another reason
_STUCK_AFTER = 3  # failures
_MOST_PARTS_IN_AN_OUTAGE = 16
_GIVE_UP_AFTER = 12  # failures of one record, with other requests accepted between them

Split: TypeAlias = Callable[[Batch], tuple[Batch, Batch] | None]


@dataclass(slots=True)
class _Part:
    """A batch or a piece of one that is still to be sent, with its failures so far."""

    batch: Batch
    failures: int = 0  # that may have been its own fault
    strikes: int = 0  # those of them that came after it was overtaken
    throttles: int = 0
    is_overtaken: bool = False  # whether another request was accepted since its last failure


class Delivery:
    """One batch on its way: the parts still to send, and what became of the others.

    A batch is halved when it is too large, and when it has failed `patience` times for no stated
    reason. The default is long, because a collector knows a repeat only by its bytes. A record is
    given up only if it keeps failing while other requests pass, so an outage loses nothing.
    After `throttles` of one part, further ones count as its failures.
    """

    def __init__(
        self,
        batch: Batch,
        *,
        patience: int = 16,
        throttles: float = math.inf,
        split: Split = lambda batch: halves(batch.payload),
    ) -> None:
        self.accepted = 0  # records
        self.rejected = 0  # records, by partial successes, which do not say which
        self.refused: list[tuple[Batch, Refused]] = []
        self.reason = ""  # for the latest rejection or refusal
        self._patience, self._throttles, self._split = patience, throttles, split
        self._parts = deque(map(_Part, self._capped(batch)))
        self._too_large: tuple[int, Refused] | None = None  # the least size that was refused
        self._record_too_large = math.inf  # the same, of a record by itself
        self._may_be_kept = False

    @property
    def lost(self) -> int:
        """How many records were rejected or refused."""
        return self.rejected + sum(batch.records for batch, _ in self.refused)

    @property
    def is_stuck(self) -> bool:
        """Whether to try another batch. If that is accepted, call `note_overtaken`."""
        return all(p.failures >= _STUCK_AFTER and not p.is_overtaken for p in self._parts)

    def next_part(self) -> Batch | None:
        """Return what to send now, or None when everything is settled."""
        while self._parts:
            batch = self._parts[0].batch
            if self._too_large is None or len(batch.payload) < self._too_large[0]:
                return batch
            if not self._too_large[0] or len(batch.payload) >= self._record_too_large:
                self._refuse(self._too_large[1])
            elif not self._halve():
                return batch  # Many small records may have met a limit that one large one does not.
        return None

    def record(self, outcome: Outcome) -> TryAgain | None:
        """Take the answer to `next_part`. Returns it if the next attempt has to wait."""
        if isinstance(outcome, TryAgain):
            if outcome.cause is Cause.THROTTLED:
                self._parts[0].throttles += 1
                if self._parts[0].throttles > self._throttles:
                    outcome = replace(outcome, cause=Cause.FAILED)
            if outcome.may_be_the_payload:
                self._fail(outcome)
            return outcome if self._parts else None
        if isinstance(outcome, Refused):
            if outcome.objection is Objection.SIZE:
                size = len(self._parts[0].batch.payload)
                self._too_large = size if size >= _SMALL else 0, outcome
                if self._parts[0].batch.records == 1:
                    self._record_too_large = size
            self._refuse(outcome)
            return None
        records = self._parts.popleft().batch.records
        rejected = min(outcome.rejected, records)
        self.accepted += records - rejected
        self.rejected += rejected
        self.reason = outcome.reason or self.reason
        self.note_overtaken()
        return None

    def note_overtaken(self) -> None:
        """The receiver has just accepted another request, so it is not simply away."""
        for part in self._parts:
            part.is_overtaken = True

    def _capped(self, batch: Batch) -> Iterator[Batch]:
        fits = len(batch.payload) <= MAX_REQUEST_BYTES and batch.records <= MAX_REQUEST_RECORDS
        if fits or not (both := self._split(batch)):
            yield batch
        else:
            for half in both:
                yield from self._capped(half)

    def _refuse(self, refusal: Refused) -> None:
        could_fit = refusal.objection is Objection.SIZE and self._too_large != (0, refusal)
        if not (could_fit and self._halve()):
            self.refused.append((self._parts.popleft().batch, refusal))
            self.reason = refusal.reason

    def _fail(self, again: TryAgain) -> None:
        part = self._parts[0]
        was_overtaken, part.is_overtaken = part.is_overtaken, False
        part.failures += 1
        part.strikes += was_overtaken
        self._may_be_kept |= again.cause is Cause.UNANSWERED
        if part.failures >= self._patience:
            may_guess = not self._may_be_kept and len(self._parts) < _MOST_PARTS_IN_AN_OUTAGE
            if (was_overtaken or may_guess) and self._halve():
                return
            if was_overtaken and part.strikes >= _GIVE_UP_AFTER:
                self._refuse(Refused(f"{again.reason} (each time, while other requests passed)"))
                return
        if part.failures >= _STUCK_AFTER:
            self._parts.rotate(-1)

    def _halve(self) -> bool:
        if both := self._split(self._parts[0].batch):
            whole = self._parts.popleft()
            self._parts.extendleft(replace(whole, batch=b, throttles=0) for b in reversed(both))
        return both is not None

"""The one way in for errors: logs, failed events, `Status` and tensor anomalies.

It decides whether a report is a new failure or a duplicate of one, whether it gets a record of its
own or only a count, and sees that every request that it failed is named once.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

from tensortap._base.guard import count
from tensortap._base.records import Attributes, EndedEvent, LogRecord, SpanRecord
from tensortap._base.values import cut_message
from tensortap._core import failure
from tensortap._core.failure import AGGREGATED, SENT, Failure
from tensortap._core.rate_limiter import (
    ErrorRecord,
    FailedRequest,
    Identity,
    RateLimiter,
    TokenBucket,
    size_of,
)
from tensortap_proto import attributes as names

BURST, _PER_SECOND = 500, 20
ANOMALY_BURST, _ANOMALIES_PER_SECOND = 64, 2  # Each holds the statistics of many tensors.
_DUPLICATE_BURST, _DUPLICATES_PER_SECOND = 8 * BURST, 16 * _PER_SECOND
_BYTES_PER_TOKEN = 2048
_SPANS_REMEMBERED = 1024
_REQUESTS_REMEMBERED = 4096  # for one exception, which a server may raise for every request

# What tells issues or their breakdowns apart, besides the message and the stack.
_DISTINCTIVE = frozenset(
    {
        names.FINGERPRINT,
        names.GPU_ID,
        names.MODEL_NAME,
        names.MODEL_VERSION,
        names.ERROR_TYPE,
        names.STATUS_OPERATOR,
        names.STATUS_NODE_NAME,
    }
)

Record = TypeVar("Record", LogRecord, SpanRecord)
# Makes an error's record from the description of its exception, if it has one. A span's events
# are then just that exception. It may be called for a record that is only copied, never sent.
Build: TypeAlias = Callable[[Failure | None], Record]
# Takes an error's attributes, exception and requests, and says whether it follows from a death.
Explains: TypeAlias = Callable[[Attributes, BaseException | None, Sequence[FailedRequest]], bool]


class _Mark(str):
    """An exception's mark, with what its duplicates need in order to join its issue."""

    __slots__ = ("identity", "named", "sample")

    identity: Identity
    sample: ErrorRecord | None
    named: set[FailedRequest]

    def __reduce__(self) -> tuple[Any, ...]:
        """An exception is pickled with its mark."""
        return str, (str.__str__(self),)


class ErrorReporter:
    """Owns the identity, the rate limit and the request ids of every error.

    `send` gets the records of aggregates, and `note_failed` the ids of all failed requests.
    `trace_of` returns the trace id of an open request, or b"". `wake` asks for `tick`.
    """

    def __init__(
        self,
        *,
        send: Callable[[ErrorRecord], None],
        note_failed: Callable[[Sequence[str]], None],
        trace_of: Callable[[str], bytes],
        is_crowded: Callable[[], bool],
        wake: Callable[[], None],
    ) -> None:
        self._note_failed, self._trace_of = note_failed, trace_of
        self.explains: Explains | None = None  # set in a process that shares a replica
        self.limiter = RateLimiter(send=send, is_crowded=is_crowded, wake=wake)
        self._errors = TokenBucket(BURST, _PER_SECOND, is_crowded)
        self._anomalies = TokenBucket(ANOMALY_BURST, _ANOMALIES_PER_SECOND, is_crowded)
        self._duplicates = TokenBucket(_DUPLICATE_BURST, _DUPLICATES_PER_SECOND, is_crowded)
        self._failed_within: OrderedDict[bytes, bool] = OrderedDict()

    def requests(self, named: object, trace_id: bytes = b"") -> Sequence[FailedRequest]:
        """Pair an id, or a tuple of ids, with their traces.

        `trace_id` is the error's own. It stands in for that of a single request that is not open.
        """
        if type(named) is str:
            return ((named, self._trace_of(named) or trace_id),)
        if type(named) is tuple:
            return [(one, self._trace_of(one)) for one in map(str, named)]
        return ()

    def report(
        self,
        place: str,
        details: Hashable,
        message: str,
        attributes: Attributes,
        error: BaseException | None,
        requests: Sequence[FailedRequest],
        build: Build[Record],
    ) -> Record | None:
        """Return the record for the caller to send, or None if the error needs none of its own.

        Errors stay apart by `place`, `details`, `message`, the origin of `error`, and the
        `attributes` that choose an issue. `build` is not called for a repeat in a storm.
        """
        if requests:
            self._note_failed([request_id for request_id, _ in requests])
        if self.explains and self.explains(attributes, error, requests):
            return self._report_consequence(error, build)
        mark = None if error is None else failure.mark_of(error)
        if mark or names.ERROR_ECHO in attributes:
            return self._report_duplicate(place, mark, error, requests, build)

        bucket = self._anomalies if names.ANOMALY_KIND in attributes else self._errors
        identity = _identify(place, details, message, attributes, error)
        aggregate = None
        if not bucket.take():
            aggregate, is_first = self.limiter.add(identity, requests)
            if not is_first:
                if error is not None:
                    _mark(error, AGGREGATED, identity, aggregate.sample, requests)
                return None
        record = build(None if error is None else failure.describe(error))
        if aggregate is None:
            bucket.left -= size_of(record) // _BYTES_PER_TOKEN
        else:
            self.limiter.set_sample(aggregate, record)
        if error is not None:
            _mark(error, SENT, identity, record, requests)
        return record

    def admits_failed_event(self, ended: EndedEvent) -> bool:
        """Whether to send a failed event. One with only an error status is reported here."""
        admitted = True
        if not any(event.name == names.EXCEPTION_EVENT for event in ended.events):
            aggregated = self._failed_within.get(ended.span_id)
            if aggregated is None and not any(
                names.ERROR_ECHO in event.attributes for event in ended.events
            ):
                admitted = self._report_status(ended)
            else:
                admitted = self._admits_duplicate(aggregated=bool(aggregated))
        if ended.parent_id:
            self.note_failure_within(ended.parent_id, aggregated=not admitted)
        return admitted

    def note_failure_within(self, span_id: bytes, *, aggregated: bool) -> None:
        """Something in this span has failed, so a mere error status on it is a duplicate."""
        self._failed_within[span_id] = aggregated
        if len(self._failed_within) > _SPANS_REMEMBERED:
            with suppress(KeyError):  # Other threads may have made room meanwhile.
                self._failed_within.popitem(last=False)

    def _report_status(self, ended: EndedEvent) -> bool:
        shape, message = ended.shape, ended.error or ""
        attributes = {names.CATEGORY: shape.category, **shape.attributes}
        requests = self.requests(attributes.get(names.REQUEST_ID), ended.trace_id)

        def build(_: Failure | None) -> SpanRecord:
            return SpanRecord(shape.name, 0, 0, None, attributes, (), message)

        found = self.report(shape.name, shape.category, message, attributes, None, requests, build)
        return found is not None

    def _report_duplicate(
        self,
        place: str,
        mark: str | None,
        error: BaseException | None,
        requests: Sequence[FailedRequest],
        build: Build[Record],
    ) -> Record | None:
        """A batching server hands one exception to many requests, and each must find its issue."""
        admitted = self._admits_duplicate(aggregated=mark == AGGREGATED)
        if isinstance(mark, _Mark) and mark.sample is not None:
            if new := [request for request in requests if request not in mark.named]:
                if len(mark.named) > _REQUESTS_REMEMBERED:
                    mark.named.clear()
                mark.named.update(new)
                self.limiter.add_requests(mark.identity, mark.sample, new)
        elif requests and error is not None and not admitted:
            # Its first record is not known here, as for an exception from another process.
            identity = _identify(place, names.ERROR_ECHO, "", {}, error)
            self.limiter.add_requests(identity, build(failure.describe_duplicate(error)), requests)
        if not admitted:
            return None
        return build(None if error is None else failure.describe_duplicate(error))

    def _report_consequence(
        self, error: BaseException | None, build: Build[Record]
    ) -> Record | None:
        """Report as a duplicate an error that another process's death has caused.

        The issue of that death has been given its requests already.
        """
        if error is not None and not failure.mark_of(error):
            failure.mark_reported(error)
        if not self._admits_duplicate(aggregated=False):
            return None
        if error is not None:
            return build(failure.describe_duplicate(error))
        record = build(None)
        if not isinstance(record, LogRecord):  # A failed event's own span could not be marked.
            return None
        return record._replace(attributes={**record.attributes, names.ERROR_ECHO: True})

    def _admits_duplicate(self, *, aggregated: bool) -> bool:
        if not aggregated and self._duplicates.take():
            return True
        count("errors.echoes_skipped")
        return False


def _identify(
    place: str, details: Hashable, message: str, attributes: Attributes, error: BaseException | None
) -> Identity:
    labels = origin = None
    if attributes and not _DISTINCTIVE.isdisjoint(attributes):
        labels = tuple(map(attributes.get, _DISTINCTIVE))
    if error is not None:
        origin = failure.origin(error)
        message = cut_message(f"{failure.whole_text(error)}\n{message}")
    # A named tuple's own constructor costs twice as much.
    return tuple.__new__(Identity, (hash((place, details, labels, origin)), message, place))


def _mark(
    error: BaseException,
    outcome: str,
    identity: Identity,
    sample: ErrorRecord | None,
    requests: Sequence[FailedRequest],
) -> None:
    mark = _Mark(outcome)
    mark.identity, mark.sample, mark.named = identity, sample, set(requests)
    failure.mark_reported(error, mark)

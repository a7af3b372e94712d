"""Gets batches to a destination by OTLP's rules, and counts and logs what became of them.

The counts are only as good as the answers. Loki's 400 may count the faults of just one of a
request's streams. VictoriaLogs acknowledges a record that is older than its retention, and then
drops it.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge

from tensortap_collector.export.client import THROTTLES, Transport, delivery_of
from tensortap_collector.export.disk import Disk
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.settings import Destination
from tensortap_collector.store import Part, QueuedBatch
from tensortap_proto.otlp import (
    MAX_REQUEST_BYTES,
    MAX_REQUEST_RECORDS,
    Backoff,
    Delivery,
    Objection,
    Refused,
    TryAgain,
)
from tensortap_proto.wire import Batch

log = logging.getLogger(__name__)

_QUIET_SECONDS = 60
_MERGED_BYTES = 1 << 20
_FEW_STUCK = 4  # requests; with more, batches are read only once each of them has been tried
_MOST_STUCK_BYTES = 16 << 20  # after which it is an outage, and none are read


class Counters:
    """The metrics of export, for all destinations."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.items = Counter(
            "tensortap_export_items",
            "Spans, log records and data points that a destination accepted or refused for good.",
            ["destination", "signal", "outcome"],
            registry=registry,
        )
        self.retries = Counter(
            "tensortap_export_retries",
            "Export requests that failed and were sent again.",
            ["destination", "signal"],
            registry=registry,
        )
        self._disk_bytes = Gauge(
            "tensortap_export_disk_bytes",
            "The size of a destination's backlog on this collector's disk.",
            ["destination"],
            registry=registry,
        )

    def watch_disk(self, destination: str, disk: Disk) -> None:
        self._disk_bytes.labels(destination).set_function(lambda: disk.bytes)


class Report:
    """Counts and logs what one destination does with one signal."""

    def __init__(self, destination: Destination, signal: Signal, counters: Counters) -> None:
        self._subject = f"Export of {signal} to {destination.name}"
        self._accepted = counters.items.labels(destination.name, signal.value, "accepted")
        self._refused = counters.items.labels(destination.name, signal.value, "refused")
        self._retries = counters.retries.labels(destination.name, signal.value)
        self._quiet_until: dict[Hashable, float] = {}
        self._outage_was_logged = False
        # A destination may quote a credential back, with or without its "Bearer".
        values = [value.get_secret_value() for value in destination.headers.values()]
        self._secrets = sorted({value.split()[-1] for value in values}, key=len, reverse=True)

    def accepted(self, items: int, *, rejected: int, message: str) -> None:
        self._accepted.inc(items - rejected)
        self._refused.inc(rejected)
        if self._outage_was_logged:
            self._outage_was_logged = False
            log.info("%s works again", self._subject)
        if rejected or message:
            self._warn("partial", f"was accepted with {rejected} rejected", message)

    def retrying(self, reason: str) -> None:
        self._retries.inc()
        self._outage_was_logged |= self._warn("retry", "failed and will be retried", reason)

    def refused(self, items: int, refusal: Refused, *, parked: bool) -> None:
        self._refused.inc(items)
        if refusal.objection is Objection.SIGNAL:
            news = "is not supported there; check the endpoint, or set the destination's `signals`"
            self._warn(refusal.objection, news, refusal.reason, quiet_seconds=math.inf)
        else:
            fate = "see `tensortap parked`" if parked else f"no room to park it, losing {items}"
            self._warn((refusal.objection, parked), f"was refused for good; {fate}", refusal.reason)

    def quote(self, answer: str) -> str:
        """A destination's words, fit to be logged or stored."""
        for secret in self._secrets:
            answer = answer.replace(secret, "***")
        return answer[:300]

    def _warn(
        self, topic: Hashable, news: str, answer: str, *, quiet_seconds: float = _QUIET_SECONDS
    ) -> bool:
        """Log unless this topic came up lately, and return whether it did."""
        now = time.monotonic()
        if now < self._quiet_until.get(topic, now):
            return False
        self._quiet_until[topic] = now + quiet_seconds
        log.warning("%s %s: %r", self._subject, news, self.quote(answer))
        return True


@dataclass(frozen=True, slots=True)
class Answered:
    """What became of some batches. The items that it does not mention were accepted."""

    batches: Sequence[QueuedBatch]
    rejected: int = 0  # items, by a partial success, which does not say which
    refusal: Refused | None = None
    part: Part | None = None  # what the refusal is of, if only of some halves of one batch


@dataclass(slots=True)
class _Request:
    """Stored batches that are sent as one. It is encoded when its turn first comes."""

    batches: Sequence[QueuedBatch]
    delivery: Delivery | None = None


class Sender:
    """Sends one signal's batches to one destination. It retries for as long as that takes."""

    def __init__(self, transport: Transport, signal: Signal, report: Report) -> None:
        self._transport = transport
        self._signal = signal
        self._report = report
        self._backoff = Backoff()
        self.retrying = False

    async def send(
        self,
        batches: Sequence[QueuedBatch],
        more: Callable[[], Awaitable[Sequence[QueuedBatch]]],
        failed: Callable[[str], Awaitable[None]],
    ) -> AsyncIterator[Answered]:
        """A batch that keeps failing lets the others pass, and then those that `more` gives.

        `failed` is told the reason for each retry.
        """
        waiting = deque(map(_Request, _merged(batches)))
        while waiting:
            request = waiting.popleft()
            merged, middle = request.batches, len(request.batches) // 2
            delivery = request.delivery = request.delivery or await self._begin(merged)
            again = await self._attempt(delivery, waiting)
            if again is None:
                objections = {refusal.objection for _, refusal in delivery.refused}
                if middle and objections & {Objection.CONTENT, Objection.SIZE}:
                    # Narrow down the culprit, so that its neighbours still arrive.
                    waiting.extendleft([_Request(merged[middle:]), _Request(merged[:middle])])
                else:
                    yield self._answered(merged, delivery)
                continue
            self._report.retrying(again.reason)
            await failed(self._report.quote(again.reason))
            if not (again.may_be_the_payload and delivery.is_stuck):
                waiting.appendleft(request)
            elif middle:
                waiting.extendleft(_Request([batch]) for batch in reversed(merged))
            else:
                if _has_room(waiting):
                    waiting.extend(map(_Request, _merged(await more())))
                waiting.append(request)
            await asyncio.sleep(self._backoff.next_delay(again))

    async def _begin(self, merged: Sequence[QueuedBatch]) -> Delivery:
        whole = Batch(b"".join(each.data() for each in merged), sum(each.items for each in merged))
        if len(merged) > 1:  # A refusal must be of one batch, so these are only sent apart.
            return Delivery(whole, throttles=THROTTLES, split=lambda batch: None)
        if len(whole.payload) > MAX_REQUEST_BYTES or whole.records > MAX_REQUEST_RECORDS:
            return await asyncio.to_thread(delivery_of, self._signal, whole)
        return delivery_of(self._signal, whole)

    async def _attempt(self, delivery: Delivery, others: Sequence[_Request]) -> TryAgain | None:
        again, before = None, delivery.accepted
        while not again and (part := delivery.next_part()):
            again = delivery.record(await self._transport.send(self._signal, part.payload))
        self.retrying = again is not None
        if delivery.accepted > before:
            self._backoff.reset()
            for other in others:
                if other.delivery:
                    other.delivery.note_overtaken()
        return again

    def _answered(self, batches: Sequence[QueuedBatch], delivery: Delivery) -> Answered:
        taken = delivery.accepted + delivery.rejected
        if taken or not delivery.refused:
            message = "" if delivery.refused and not delivery.rejected else delivery.reason
            self._report.accepted(taken, rejected=delivery.rejected, message=message)
        if not delivery.refused:
            return Answered(batches, delivery.rejected)
        parts, refusal = [part for part, _ in delivery.refused], delivery.refused[0][1]
        if not taken:
            return Answered(batches, refusal=refusal)
        # Only this is parked, so that a retry does not repeat the halves that were accepted.
        part = Part(b"".join(each.payload for each in parts), sum(each.records for each in parts))
        return Answered(batches, delivery.rejected, refusal, part)


def _has_room(waiting: Sequence[_Request]) -> bool:
    size = sum(batch.size for request in waiting for batch in request.batches)
    all_tried = all(request.delivery for request in waiting)
    return len(waiting) < _FEW_STUCK or (all_tried and size < _MOST_STUCK_BYTES)


def _merged(batches: Sequence[QueuedBatch]) -> Iterator[Sequence[QueuedBatch]]:
    """Yield the consecutive runs that fit into one request; a larger batch goes alone."""
    start = size = items = 0
    for index, batch in enumerate(batches):
        size, items = size + batch.size, items + batch.items
        if index > start and (size > _MERGED_BYTES or items > MAX_REQUEST_RECORDS):
            yield batches[start:index]
            start, size, items = index, batch.size, batch.items
    if batches:
        yield batches[start:]

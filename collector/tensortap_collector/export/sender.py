"""Gets batches to a destination by OTLP's rules, and counts and logs what became of them."""

import asyncio
import logging
import math
import random
import time
from collections.abc import AsyncIterator, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError
from prometheus_client import CollectorRegistry, Counter

from tensortap_collector.export.outcome import Accepted, Objection, Refused, Transport, TryLater
from tensortap_collector.otlp.batch import SERVICES, Signal, items_in
from tensortap_collector.settings import Destination
from tensortap_collector.store import Part, QueuedBatch


def group(batches: Sequence[QueuedBatch], max_bytes: int) -> Iterator[Sequence[QueuedBatch]]:
    """Yield consecutive runs of at most `max_bytes`; a larger batch goes alone."""
    start = size = 0
    for index, batch in enumerate(batches):
        if index > start and size + batch.size > max_bytes:
            yield batches[start:index]
            start, size = index, 0
        size += batch.size
    if batches:
        yield batches[start:]


def halve(signal: Signal, payload: bytes) -> list[tuple[bytes, int]]:
    """Return two requests that share the items, with the count in each; none for a single item."""
    requests = [signal.request_type.FromString(payload) for _ in range(2)]
    first: Any = requests[0]
    second: Any = requests[1]
    for field in SERVICES[signal].nesting:
        head, tail = getattr(first, field), getattr(second, field)
        if len(head) > 1:
            middle = len(head) // 2
            del head[middle:], tail[:middle]
            return [(half.SerializeToString(), items_in(signal, half)) for half in requests]
        if not head:
            break
        first, second = head[0], tail[0]
    return []


log = logging.getLogger(__name__)

_QUIET_SECONDS = 60


class Counters:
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


class Report:
    """One destination's record for one signal."""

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


# Well under the 4 MiB that most gRPC servers take.
_MERGED_BYTES = 1 << 20
# Below this, "too large" more likely means a quota, which more requests would only worsen.
_SMALLEST_HALVED_BYTES = 64 << 10

_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 10
_MAX_REQUESTED_DELAY_SECONDS = 300


@dataclass(frozen=True, slots=True)
class Answered:
    """What became of some batches. The items that it does not mention were accepted."""

    batches: Sequence[QueuedBatch]
    rejected: int = 0  # items, by a partial success, which does not say which
    refusal: Refused | None = None
    part: Part | None = None  # what the refusal is of, if only of some halves of one batch


class Sender:
    def __init__(self, transport: Transport, signal: Signal, report: Report) -> None:
        self._transport = transport
        self._signal = signal
        self._report = report
        self.retrying = False

    async def send(self, batches: Sequence[QueuedBatch]) -> AsyncIterator[Answered]:
        waiting = list(group(batches, _MERGED_BYTES))
        while waiting:
            merged = waiting.pop(0)
            payload = b"".join(batch.data() for batch in merged)
            answer = await self._answer(payload)
            if (
                len(merged) > 1
                and isinstance(answer, Refused)
                and answer.objection in (Objection.CONTENT, Objection.SIZE)
            ):
                # Narrow down the culprit, so that its neighbours still arrive.
                middle = len(merged) // 2
                waiting[:0] = merged[:middle], merged[middle:]
            else:
                whole = Part(payload, sum(batch.items for batch in merged))
                refused: list[tuple[Refused, Part]] = []
                rejected = await self._settle(answer, whole, refused)
                yield _answered(merged, whole, rejected, refused)

    async def _answer(self, payload: bytes) -> Accepted | Refused:
        """Retry for as long as it takes: the store bounds the backlog."""
        backoff = _FIRST_BACKOFF_SECONDS
        while isinstance(outcome := await self._transport.send(self._signal, payload), TryLater):
            self.retrying = True
            self._report.retrying(outcome.reason)
            requested = min(outcome.delay_seconds, _MAX_REQUESTED_DELAY_SECONDS)
            await asyncio.sleep(max(requested, backoff) * random.uniform(1, 1.5))
            backoff = min(2 * max(requested, backoff), _MAX_BACKOFF_SECONDS)
        self.retrying = False
        return outcome

    async def _settle(
        self, answer: Accepted | Refused, sent: Part, refused: list[tuple[Refused, Part]]
    ) -> int:
        """Return how many items a partial success rejected, and add to what was `refused`."""
        if isinstance(answer, Accepted):
            rejected, message = self._partial_success(answer)
            rejected = max(0, min(rejected, sent.items))
            self._report.accepted(sent.items, rejected=rejected, message=message)
            return rejected
        if (
            answer.objection is Objection.SIZE
            and len(sent.data) > _SMALLEST_HALVED_BYTES
            and (halves := halve(self._signal, sent.data))
        ):
            return sum(
                [await self._settle(await self._answer(h), Part(h, n), refused) for h, n in halves]
            )
        refused.append((answer, sent))
        return 0

    def _partial_success(self, answer: Accepted) -> tuple[int, str]:
        service = SERVICES[self._signal]
        try:
            partial = service.response_type.FromString(answer.response).partial_success
        except DecodeError:  # some receivers answer a success with text
            return 0, ""
        return getattr(partial, service.rejected_field), partial.error_message


def _answered(
    batches: Sequence[QueuedBatch], whole: Part, rejected: int, refused: list[tuple[Refused, Part]]
) -> Answered:
    if not refused:
        return Answered(batches, rejected)
    items = sum(part.items for _, part in refused)
    if items == whole.items:
        return Answered(batches, refusal=refused[0][0])
    # Only this is parked, so that a retry does not repeat the halves that were accepted.
    part = Part(b"".join(part.data for _, part in refused), items)
    return Answered(batches, rejected, refused[0][0], part)

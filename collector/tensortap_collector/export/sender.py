"""Gets batches to a destination by OTLP's rules: what to retry, when, and what to give up."""

import asyncio
import random
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from tensortap_collector.batch import Signal
from tensortap_collector.export.outcome import Accepted, Objection, Refused, Transport, TryLater
from tensortap_collector.export.report import Report
from tensortap_collector.export.resize import group, halve
from tensortap_collector.otlp_services import SERVICES
from tensortap_collector.store import Part, QueuedBatch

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

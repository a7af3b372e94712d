"""Gets batches to a destination by OTLP's rules: what to retry, when, and what to give up."""

import asyncio
import random
from collections.abc import AsyncIterator, Sequence

from google.protobuf.message import DecodeError

from tensortap_collector.batch import Signal
from tensortap_collector.export.outcome import Accepted, Objection, Refused, Transport, TryLater
from tensortap_collector.export.report import Report
from tensortap_collector.export.resize import group, halve
from tensortap_collector.otlp_services import SERVICES
from tensortap_collector.store import QueuedBatch

# Well under the 4 MiB that most gRPC servers take.
_MERGED_BYTES = 1 << 20
# Below this, "too large" more likely means a quota, which more requests would only worsen.
_SMALLEST_HALVED_BYTES = 64 << 10

_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 10
_MAX_REQUESTED_DELAY_SECONDS = 300


class Sender:
    def __init__(self, transport: Transport, signal: Signal, report: Report) -> None:
        self._transport = transport
        self._signal = signal
        self._report = report
        self.retrying = False

    async def send(
        self, batches: Sequence[QueuedBatch]
    ) -> AsyncIterator[tuple[Sequence[QueuedBatch], int]]:
        """Yield batches as they are settled, with how many of their items were refused for good."""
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
                yield merged, await self._settle(answer, payload, sum(b.items for b in merged))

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

    async def _settle(self, answer: Accepted | Refused, payload: bytes, items: int) -> int:
        """Return how many items are lost."""
        if isinstance(answer, Accepted):
            rejected, message = self._partial_success(answer)
            rejected = max(0, min(rejected, items))
            self._report.accepted(items, rejected=rejected, message=message)
            return rejected
        if (
            answer.objection is Objection.SIZE
            and len(payload) > _SMALLEST_HALVED_BYTES
            and (halves := halve(self._signal, payload))
        ):
            return sum([await self._settle(await self._answer(h), h, n) for h, n in halves])
        self._report.refused(items, answer)
        return items

    def _partial_success(self, answer: Accepted) -> tuple[int, str]:
        service = SERVICES[self._signal]
        try:
            partial = service.response_type.FromString(answer.response).partial_success
        except DecodeError:  # some receivers answer a success with text
            return 0, ""
        return getattr(partial, service.rejected_field), partial.error_message

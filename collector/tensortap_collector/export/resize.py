"""Merging small batches into one request, and halving a request that is too large."""

from collections.abc import Iterator, Sequence
from typing import Any

from tensortap_collector.batch import Signal
from tensortap_collector.otlp_services import SERVICES, items_in
from tensortap_collector.store import QueuedBatch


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

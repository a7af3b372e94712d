"""Each destination's backlog and loss as metrics. They are the store's, not this process's."""

import asyncio
import contextlib

from prometheus_client import CollectorRegistry, Gauge

from tensortap_collector.store import Store, StoreError

_STATES = ("backlog", "parked", "exported", "lost", "dropped")
_REFRESH_SECONDS = 2


async def publish_backlog(store: Store, registry: CollectorRegistry) -> None:
    """Runs until cancelled. While Redis is away, the last figures stand."""
    items = Gauge(
        "tensortap_destination_items",
        "Spans, log records and data points by what became of them, over all collectors.",
        ["destination", "state"],
        registry=registry,
    )
    size = Gauge(
        "tensortap_store_bytes", "What the store spends of its byte budget.", registry=registry
    )
    while True:
        with contextlib.suppress(StoreError):
            status = await store.status()
            size.set(status.bytes)
            items.clear()
            for destination in status.destinations:
                for state in _STATES:
                    items.labels(destination.name, state).set(getattr(destination, state))
        await asyncio.sleep(_REFRESH_SECONDS)

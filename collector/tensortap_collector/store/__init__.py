"""The hot window in Redis. Only this package knows a key; see docs/reference/storage.md."""

from tensortap_collector.store.export import ExportQueue, Parking, Part, QueuedBatch
from tensortap_collector.store.shard import (
    BatchTooLarge,
    Destination,
    Retention,
    StoreError,
    StoreFull,
    StoreIncompatible,
    StoreUnavailable,
)
from tensortap_collector.store.store import Status, Store

__all__ = [
    "BatchTooLarge",
    "Destination",
    "ExportQueue",
    "Parking",
    "Part",
    "QueuedBatch",
    "Retention",
    "Status",
    "Store",
    "StoreError",
    "StoreFull",
    "StoreIncompatible",
    "StoreUnavailable",
]

"""The hot window in Redis. Only this package knows a key; README.md lists them."""

from tensortap_collector.store.export import (
    ExportQueue,
    OnDisk,
    Parking,
    Part,
    Pressure,
    QueuedBatch,
)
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
    "OnDisk",
    "Parking",
    "Part",
    "Pressure",
    "QueuedBatch",
    "Retention",
    "Status",
    "Store",
    "StoreError",
    "StoreFull",
    "StoreIncompatible",
    "StoreUnavailable",
]

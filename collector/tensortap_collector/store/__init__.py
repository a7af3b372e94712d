"""The hot window in Redis. Only this package knows a key; see docs/reference/storage.md."""

from tensortap_collector.store.errors import (
    BatchTooLarge,
    StoreError,
    StoreFull,
    StoreIncompatible,
    StoreUnavailable,
)
from tensortap_collector.store.export_queue import ExportQueue, Parking, Part, QueuedBatch
from tensortap_collector.store.options import Destination, Retention
from tensortap_collector.store.store import Store

__all__ = [
    "BatchTooLarge",
    "Destination",
    "ExportQueue",
    "Parking",
    "Part",
    "QueuedBatch",
    "Retention",
    "Store",
    "StoreError",
    "StoreFull",
    "StoreIncompatible",
    "StoreUnavailable",
]

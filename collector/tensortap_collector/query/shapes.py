"""The JSON shapes that several routes share."""

import dataclasses
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from tensortap_collector.analyze import tensors, values
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.query.params import Json
from tensortap_collector.query.records import FoundLog, FoundTensor
from tensortap_collector.store import Status
from tensortap_collector.store.destinations import DestinationStatus
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import TensorSummary

_EPOCH = datetime.fromtimestamp(0, UTC)
_ITEMS = {Signal.TRACES: "spans", Signal.LOGS: "logs", Signal.METRICS: "metric_points"}
_BANDS = ("verbose", "verbose", "info", "warning", "error", "fatal")  # four numbers each


def status(found: Status) -> Json:
    return {
        "stored": _by_item(found.stored),
        "held": _by_item(found.held),
        "repeated_batches": found.repeated_batches,
        "issues_evicted": found.issues_evicted,
        "notices": {"sent": found.webhook_jobs_sent, "dropped": found.webhook_jobs_dropped},
        "abandoned": found.abandoned,
        "index_errors": found.index_errors,
        "storage": {
            "format": found.format,
            "shards": found.shards,
            "bytes": found.bytes,
            "max_bytes": found.max_bytes,
        },
        "retention": {
            "held_seconds": found.window.seconds,
            "max_seconds": found.window.max_seconds,
            "limited_by_bytes": found.window.is_cut_short,
        },
        "destinations": list(map(destination, found.destinations)),
    }


def destination(found: DestinationStatus) -> Json:
    shape = dataclasses.asdict(found)
    if found.down:
        shape["down"]["since"] = timestamp(found.down.since)
    return shape


def log(found: FoundLog) -> Json:
    record = found.record
    attributes = values.by_key(record.attributes)
    severity = values.severity_of(record)
    return {
        "time": timestamp(found.time),
        "service": found.worker.service,
        "worker": found.worker.id,
        "host": found.worker.host or None,
        "severity": _BANDS[(severity - 1) // 4] if severity else None,
        "severity_number": severity,
        "logger": values.text(attributes.get(names.CATEGORY)) or found.scope or None,
        "message": values.whole_text(record.body) or values.event_name(record, attributes),
        "event_name": values.event_name(record, attributes) or None,
        "trace_id": hex_id(record.trace_id),
        "span_id": hex_id(record.span_id),
        "attributes": {key: values.plain(value) for key, value in attributes.items()},
    }


def tensor(found: FoundTensor) -> Json:
    window = found.window
    return {
        "time": timestamp(window.end),
        "start": timestamp(window.start),
        **{part: value or None for part, value in window.source._asdict().items()},
        "steps": window.steps,
        "trace_id": hex_id(window.trace_id),
        "position": found.position,
        **summary(tensors.summary_of(found.event)),
    }


def summary(found: TensorSummary) -> Json:
    return {
        **texts(found, "name", "dtype", "device"),
        "shape": list(found.shape),
        **optionals(found, *names.TENSOR_STATISTICS),
    }


def texts(message: Any, *fields: str) -> Json:
    return {field: getattr(message, field) or None for field in fields}


def optionals(message: Any, *fields: str) -> Json:
    return {
        field: values.json_number(getattr(message, field)) if message.HasField(field) else None
        for field in fields
    }


def _by_item(counts: Mapping[Signal, int]) -> Json:
    return {_ITEMS[signal]: count for signal, count in counts.items()}


def hex_id(raw: bytes) -> str | None:
    return raw.hex() if any(raw) else None


def timestamp(microseconds: int) -> str:
    return (_EPOCH + timedelta(microseconds=microseconds)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

"""The JSON shapes of docs/api.md."""

import dataclasses
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from tensortap_collector.analyze import logs, tensors, values
from tensortap_collector.batch import Signal
from tensortap_collector.query.answers import Json
from tensortap_collector.query.records import FoundLog, FoundTensor
from tensortap_collector.store.issues import Issue, IssueDetails
from tensortap_collector.store.status import Status
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Anomaly, ErrorStatus, Occurrence, TensorSummary

_EPOCH = datetime.fromtimestamp(0, UTC)
_ITEMS = {Signal.TRACES: "spans", Signal.LOGS: "logs", Signal.METRICS: "metric_points"}
_BANDS = ("verbose", "verbose", "info", "warning", "error", "fatal")  # four numbers each


def status(found: Status) -> Json:
    return {
        "stored": _by_item(found.stored),
        "held": _by_item(found.held),
        "repeated_batches": found.repeated_batches,
        "issues_evicted": found.issues_evicted,
        "abandoned": found.abandoned,
        "index_errors": found.index_errors,
        "storage": {
            "format": found.format,
            "shards": found.shards,
            "bytes": found.bytes,
            "max_bytes": found.max_bytes,
        },
        "destinations": [dataclasses.asdict(destination) for destination in found.destinations],
    }


def issue(found: Issue) -> Json:
    return {
        "id": found.id,
        "title": found.head.title,
        "kind": found.head.kind,
        "service": found.head.service,
        "status": found.status,
        "count": found.count,
        "workers": found.workers,
        "first_seen": timestamp(found.first_seen),
        "last_seen": timestamp(found.last_seen),
    }


def issue_details(found: IssueDetails) -> Json:
    return {
        **issue(found.issue),
        "samples": [_occurrence(sample) for sample in found.samples],
        "breakdowns": {
            dimension: {
                "values": [{"value": value, "count": count} for value, count in breakdown.values],
                "other": breakdown.other,
            }
            for dimension, breakdown in found.breakdowns.items()
        },
    }


def log(found: FoundLog) -> Json:
    record = found.record
    attributes = values.by_key(record.attributes)
    severity = logs.severity_of(record)
    return {
        "time": timestamp(found.time),
        "service": found.worker.service,
        "worker": found.worker.id,
        "host": found.worker.host or None,
        "severity": _BANDS[(severity - 1) // 4] if severity else None,
        "severity_number": severity,
        "logger": values.text(attributes.get(names.CATEGORY)) or found.scope or None,
        "message": values.whole_text(record.body),
        "trace_id": _id(record.trace_id),
        "span_id": _id(record.span_id),
        "attributes": {key: values.plain(value) for key, value in attributes.items()},
    }


def tensor(found: FoundTensor) -> Json:
    window = found.window
    return {
        "time": timestamp(window.end),
        "start": timestamp(window.start),
        **{part: value or None for part, value in window.source._asdict().items()},
        "steps": window.steps,
        "trace_id": _id(window.trace_id),
        "position": found.position,
        **_summary(tensors.summary_of(found.event)),
    }


def _occurrence(found: Occurrence) -> Json:
    return {
        "time": timestamp(found.time_unix_micro),
        **texts(found, "worker", "host", "type", "stack", "context"),
        "message": found.message,
        "trace_id": _id(found.trace_id),
        "span_id": _id(found.span_id),
        "request_ids": list(found.request_ids),
        "anomaly": _anomaly(found.anomaly) if found.HasField("anomaly") else None,
        "error_status": _error(found.error_status) if found.HasField("error_status") else None,
    }


def _error(found: ErrorStatus) -> Json:
    return {
        **texts(found, "code", "description", "file", "function"),
        **texts(found, "node_name", "operator", "input_name"),
        **optionals(found, "line", "node_index"),
        "function_stack": list(found.function_stack),
    }


def _anomaly(found: Anomaly) -> Json:
    return {
        **texts(found, "kind", "model", "version", "tensor", "block"),
        **optionals(found, "limit", "attributed"),
        "rows": list(found.rows),
        "statistics": _summary(found.statistics),
        "preceding": [_summary(summary) for summary in found.preceding],
    }


def _summary(found: TensorSummary) -> Json:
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


def _id(raw: bytes) -> str | None:
    return raw.hex() if any(raw) else None


def timestamp(microseconds: int) -> str:
    return (_EPOCH + timedelta(microseconds=microseconds)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

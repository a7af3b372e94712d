"""Writes readings as `tensor.stats` spans."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tensortap._base.context import Parent, random_bits
from tensortap._base.guard import count, warn_once
from tensortap._base.records import Attributes, AttributeValue, SpanEvent, SpanRecord, TreeSpan
from tensortap._core import agent
from tensortap._core.models import labels
from tensortap._core.step import ModelKey, Step
from tensortap.tensors.anomaly import Anomaly, Detection
from tensortap.tensors.stats import NAMES, Reading
from tensortap_proto import attributes as names

_LISTED_ROWS = _LISTED_REQUESTS = 256
# A search with several tags finds only a span that has them all.
_SEARCHED = (
    names.MODEL_NAME,
    names.MODEL_VERSION,
    names.ANOMALY_KIND,
    names.ANOMALY_TENSOR,
    names.ANOMALY_ATTRIBUTED,
)


class Levels(NamedTuple):
    """The median rms of each layer in one sample, in execution order."""

    step_kind: str
    rms: Mapping[str, float]


class StatsReporter:
    """Sends one model's `tensor.stats` spans. `statistics` chooses what the healthy ones hold."""

    def __init__(self, model: ModelKey | None, statistics: Iterable[str] | None) -> None:
        self._model = model
        self._attributes: Attributes = labels(model)
        chosen = [statistics] if isinstance(statistics, str) else statistics
        self._statistics = list(names.TENSOR_STATISTICS if chosen is None else chosen)

    def healthy(
        self,
        readings: Sequence[Reading],
        start_ns: int,
        end_ns: int,
        *,
        steps: int = 1,
        parent: Parent | None = None,
        levels: Levels | None = None,
    ) -> None:
        attributes = {**self._attributes, names.STEPS: steps}
        typical: Mapping[str, float] = {}
        if levels and "l2norm" in self._statistics:
            attributes[names.STEP_KIND], typical = levels
        events = [
            _event(reading, end_ns, self._statistics, typical.get(reading.slot.point.name))
            for reading in readings
        ]
        span = SpanRecord(names.TENSOR_STATS_SPAN, start_ns, end_ns, parent, attributes, events)
        if running := agent.running:
            running.record_span(span)

    def anomaly(self, anomaly: Anomaly, detection: Detection, step: Step) -> None:
        """The error reporter decides whether it gets a span, or is only counted with its ids."""
        if not (running := agent.running):
            return
        title = detection.title
        span = running.recorder.record_anomaly(
            place=anomaly.block,
            # The title is here too, since titles that differ only in a number can share a count.
            identity=(self._model, title, anomaly.block, anomaly.attributed),
            title=title,
            request_ids=anomaly.request_ids,
            parent=step.parent,
            build=lambda: self._anomaly_span(title, anomaly, detection, step),
        )
        if span and len(anomaly.request_ids) > 1:
            running.record_tree(_with_requests(span, anomaly.request_ids), span.parent, keep=True)
        elif span:
            running.record_span(span)

    def _anomaly_span(
        self, title: str, anomaly: Anomaly, detection: Detection, step: Step
    ) -> SpanRecord:
        attributes: dict[str, AttributeValue] = {
            **self._attributes,
            names.ERROR_TYPE: f"tensor.{anomaly.kind}",
            names.ANOMALY_KIND: anomaly.kind,
            names.ANOMALY_TENSOR: anomaly.tensor,
            names.ANOMALY_BLOCK: anomaly.block,
            names.ANOMALY_ROWS: anomaly.rows[:_LISTED_ROWS],
            names.ANOMALY_REQUEST_IDS: anomaly.request_ids,
            names.ANOMALY_ATTRIBUTED: anomaly.attributed,
        }
        if anomaly.limit is not None:
            attributes[names.ANOMALY_LIMIT] = anomaly.limit
        readings = (*detection.preceding, detection.blamed)
        events = [_event(reading, step.end_ns, names.TENSOR_STATISTICS) for reading in readings]
        # Jaeger shows an array as one text, and cannot search within it.
        if len(anomaly.request_ids) == 1:
            attributes[names.REQUEST_ID] = anomaly.request_ids[0]
        times = step.start_ns, step.end_ns
        return SpanRecord(names.TENSOR_STATS_SPAN, *times, step.parent, attributes, events, title)


def _event(
    reading: Reading, time_ns: int, statistics: Iterable[str], typical_rms: float | None = None
) -> SpanEvent:
    slot = reading.slot
    attributes: dict[str, AttributeValue] = {
        names.TENSOR_NAME: slot.point.name,
        names.TENSOR_DTYPE: slot.dtype.name,
        names.TENSOR_SHAPE: slot.shape,
        names.TENSOR_DEVICE: slot.device,
    }
    if typical_rms is not None:
        attributes[names.TENSOR_TYPICAL_RMS] = typical_rms
    for name in statistics:
        if name not in NAMES:
            count("tensors.unknown_statistics")
            warn_once(
                ("statistic", slot.device, slot.dtype.name, repr(name)),
                f"unknown statistic {name!r} for a {slot.dtype.name} tensor on {slot.device}; "
                f"choose from {', '.join(NAMES)}",
            )
        elif (value := reading.stats[name]) is not None:
            attributes[names.TENSOR_STATISTICS["mean" if name == "avg" else name]] = value
    return SpanEvent(slot.point.name, time_ns, attributes)


def _with_requests(span: SpanRecord, request_ids: Sequence[str]) -> list[TreeSpan]:
    """The ids go on a child, since the events of a `tensor.stats` span are all tensors."""
    events = [
        SpanEvent("request", span.end_ns, {names.REQUEST_ID: request_id})
        for request_id in request_ids[:_LISTED_REQUESTS]
    ]
    shared = {key: span.attributes[key] for key in _SEARCHED if key in span.attributes}
    child = SpanRecord(
        names.ANOMALY_REQUESTS_SPAN, span.start_ns, span.end_ns, None, shared, events
    )
    top = random_bits(64)
    return [TreeSpan(span, top), TreeSpan(child, random_bits(64), top)]

"""Writes readings as `tensor.stats` spans."""

from collections.abc import Iterable, Sequence

from tensortap import _agent
from tensortap._guard import count, warn_once
from tensortap.models.model import labels
from tensortap.profiler.context import Parent
from tensortap.profiler.span import Attributes, AttributeValue, SpanEvent, SpanRecord
from tensortap.tensors.anomaly import Anomaly, Finding
from tensortap.tensors.readings import Reading
from tensortap.tensors.statistics import NAMES
from tensortap.tensors.step import Step
from tensortap_proto import attributes as names

_LISTED_ROWS = 256
_TITLES = {
    "nan": "NaN in {tensor}",
    "inf": "Inf in {tensor}",
    "explosion": "Exploding values in {tensor}",
    "overflow": "Close to {dtype} overflow in {tensor}",
}


class Report:
    """`statistics` chooses what healthy spans hold. An anomaly always goes in full."""

    def __init__(
        self, model: tuple[str, str | None] | None, statistics: Iterable[str] | None
    ) -> None:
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
    ) -> None:
        events = [_event(reading, end_ns, self._statistics) for reading in readings]
        attributes = {**self._attributes, names.STEPS: steps}
        _send(SpanRecord(names.TENSOR_STATS_SPAN, start_ns, end_ns, parent, attributes, events))

    def anomaly(self, anomaly: Anomaly, finding: Finding, step: Step) -> None:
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
        readings = (*finding.preceding, finding.blamed)
        events = [_event(reading, step.end_ns, names.TENSOR_STATISTICS) for reading in readings]
        title = _TITLES[anomaly.kind].format(
            tensor=anomaly.tensor, dtype=finding.blamed.slot.dtype.name
        )
        times = step.start_ns, step.end_ns
        _send(SpanRecord(names.TENSOR_STATS_SPAN, *times, step.parent, attributes, events, title))


def _event(reading: Reading, time_ns: int, statistics: Iterable[str]) -> SpanEvent:
    slot = reading.slot
    attributes: dict[str, AttributeValue] = {
        names.TENSOR_NAME: slot.point.name,
        names.TENSOR_DTYPE: slot.dtype.name,
        names.TENSOR_SHAPE: slot.shape,
        names.TENSOR_DEVICE: slot.device,
    }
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


def _send(span: SpanRecord) -> None:
    if agent := _agent.current():
        agent.record_span(span)

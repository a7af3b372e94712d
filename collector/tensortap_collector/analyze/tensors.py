"""Reads `tensor.stats` spans: summaries of healthy steps, and anomalies."""

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tensortap_collector.analyze import grouping, occurrences, requests, values
from tensortap_collector.analyze.facts import Finding
from tensortap_collector.analyze.resource import Origin
from tensortap_collector.analyze.values import Attributes, by_key, text
from tensortap_proto import attributes as names
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.stored_pb2 import Anomaly, Occurrence, TensorSummary

_MAX_PRECEDING = 32
_MAX_TITLE = 1_000
# An issue is titled by its worst kind, and within that by its most exact tensor.
_SEVERITY = {"overflow": 0, "inf": 2, "nan": 2}
_DEPTHS = 80
_MEASURES = frozenset({"min", "max", "mean", "l2norm", "absmax"})  # the other statistics count


def tensor_name(event: Span.Event) -> str:
    for attribute in event.attributes:
        if attribute.key == names.TENSOR_NAME:
            return text(attribute.value)
    return values.clip(event.name)


def summary_of(event: Span.Event) -> TensorSummary:
    get = by_key(event.attributes).get
    summary = TensorSummary(
        name=tensor_name(event),
        dtype=text(get(names.TENSOR_DTYPE)),
        shape=values.integers(get(names.TENSOR_SHAPE)),
        device=text(get(names.TENSOR_DEVICE)),
    )
    for statistic, key in names.TENSOR_STATISTICS.items():
        read = values.number if statistic in _MEASURES else values.integer
        if (value := read(get(key))) is not None:
            setattr(summary, statistic, value)
    return summary


def anomaly_in(span: Span, attributes: Attributes, time: int, origin: Origin) -> Finding:
    get = attributes.get
    source = origin.source_of(attributes)
    *preceding, blamed = map(summary_of, span.events[-_MAX_PRECEDING - 1 :])
    kind = text(get(names.ANOMALY_KIND))
    tensor = text(get(names.ANOMALY_TENSOR)) or blamed.name
    block = text(get(names.ANOMALY_BLOCK)) or tensor
    title = values.clip(span.status.message, _MAX_TITLE) or f"{kind} in {tensor}"
    occurrence = Occurrence(
        time_unix_micro=time,
        worker=origin.worker.id,
        host=origin.worker.host,
        message=title,
        trace_id=span.trace_id[:16],
        span_id=span.span_id[:8],
        anomaly=Anomaly(
            kind=kind,
            model=source.model,
            version=source.version,
            tensor=tensor,
            block=block,
            limit=values.number(get(names.ANOMALY_LIMIT)),
            rows=values.integers(get(names.ANOMALY_ROWS)),
            statistics=blamed,
            preceding=preceding,
        ),
    )
    if (attributed := values.boolean(get(names.ANOMALY_ATTRIBUTED))) is not None:
        occurrence.anomaly.attributed = attributed
    group = grouping.by_tensor(source.service, source.model, block)
    finding = Finding(
        issue_id=group.issue_id,
        kind=IssueKind.TENSOR.value,
        title=title,
        worker=origin.worker,
        model=source.model,
        model_version=source.version,
        occurrence=occurrence,
        specificity=_SEVERITY.get(kind, 1) * _DEPTHS + min(_depth(tensor, block), _DEPTHS - 1),
        grouped_by=group.grouped_by,
    )
    in_rows = values.texts(get(names.ANOMALY_REQUEST_IDS), names.ERROR_MAX_REQUESTS)
    failed = dict.fromkeys(in_rows, b"")
    # Otherwise an id may be that of an event around the step, whose rows can be healthy.
    if not in_rows or names.ERROR_TRACE_IDS in attributes or names.ERROR_COUNT in attributes:
        failed |= requests.failed_in(attributes)
    occurrences.add_repeats(finding, attributes, failed)
    return finding


def _depth(tensor: str, block: str) -> int:
    """A block, or one of its outputs, is only where a fault showed. Any other name is a cause.

    The cause need not be inside the block: it may be an embedding, a head or an input.
    """
    outputs = (f"{block}[", f"{block}.") if block == names.OUTPUT_BLOCK else (f"{block}[",)
    if tensor == block or tensor.startswith(outputs):
        return 0
    # A cache hands a projection's NaN to its sibling in later steps, so an input says less.
    return 2 * tensor.count(".") + (1 if tensor.startswith(names.INPUT_OF) else 2)

"""Ties a log record to its request, model, span and source line, and hands it to its sinks."""

from collections.abc import Mapping
from typing import Any

from tensortap import _agent
from tensortap._values import clean_attributes, text
from tensortap.errors import failure, folding
from tensortap.logs import console, forwarding
from tensortap.logs.categories import COLLECTOR, CONSOLE, LOGGING, Category
from tensortap.logs.location import Location, short_path
from tensortap.logs.record import LogRecord, Severity
from tensortap.profiler import clock, context
from tensortap_proto import attributes as names

ONLY_COLLECTOR = frozenset({COLLECTOR})

_MAX_EVENT_NAME = 1024
_WARNING, _ERROR = Severity.WARNING, Severity.ERROR
_new_tuple = tuple.__new__  # A named tuple's own constructor costs twice as much.


def own_attributes(
    request_id: object, attributes: Mapping[str, object] | None, more: Mapping[str, object]
) -> dict[str, Any]:
    """Merge the three ways in which a call gives attributes."""
    found = clean_attributes(more) if more else {}
    if "fingerprint" in found:
        found[names.FINGERPRINT] = found.pop("fingerprint")
    if attributes is not None:
        found.update(clean_attributes(attributes))
    if request_id is not None:
        found[names.REQUEST_ID] = text(request_id)
    return found


def is_heard(sinks: frozenset[str]) -> bool:
    """Whether a record would go anywhere: only the collector needs a running agent."""
    return _agent.running is not None or not sinks <= ONLY_COLLECTOR


def emit(
    category: Category,
    sinks: frozenset[str],
    severity: Severity,
    message: str | None,
    attributes: dict[str, Any],
    location: Location | None,
    error: BaseException | None = None,
) -> None:
    """Record, whatever the threshold. Without a `message`, the record is just about `error`.

    From warning up, a record for the collector also shows on the open span.
    """
    agent = _agent.running if COLLECTOR in sinks else None
    around = context.variable.get()
    span, request_id = around.get(context.span_key), around.get(context.REQUEST_KEY)
    model, fold = context.model.get(), None
    if agent and severity >= _ERROR:
        admitted, fold = folding.admit(
            agent.storm,
            (location.function or short_path(location.file))
            if location
            else category.name or "logs",
            (category.name, severity, location, model),
            message or "",
            attributes,
            error,
            attributes.get(names.REQUEST_ID, request_id),
        )
        if span is not None and isinstance(span, context.OwnSpan) and span._trace[0]:
            agent.storm.explain(span._span_id, folded=not admitted)
        if not admitted:
            if sinks <= ONLY_COLLECTOR:
                return
            agent = None

    event_name = message
    if error is not None:
        # What only reaches a console must leave the counting to a later report.
        seen = failure.report(error) if agent and severity >= _ERROR else failure.describe(error)
        attributes.update(seen.attributes())
        if message is None:
            message, event_name = seen.summary, names.EXCEPTION_EVENT

    if category.name is not None:
        attributes[names.CATEGORY] = category.name
    if request_id is not None:
        attributes.setdefault(names.REQUEST_ID, request_id)
    if model and names.MODEL_NAME not in attributes:
        attributes[names.MODEL_NAME] = model[0]
        if model[1] is not None:
            attributes[names.MODEL_VERSION] = model[1]
    if location is not None and (severity >= _WARNING or category.location):
        attributes[names.CODE_FILE] = short_path(location.file)
        if location.line:
            attributes[names.CODE_LINE] = location.line
        if location.function:
            attributes[names.CODE_FUNCTION] = location.function
    now = clock.now_ns()
    parent = None if span is None else context.identify(span, request_id)
    record = _new_tuple(LogRecord, (now, severity, message or "", attributes, parent))

    if agent:
        if severity >= _ERROR:
            folding.note_sent(agent.storm, fold, record)
        agent.record_log(record)
        if severity >= _WARNING and span is not None and span.is_recording():
            mirrored = {**attributes, names.LOG_SEVERITY: severity.name}
            if severity >= _ERROR or event_name == names.EXCEPTION_EVENT:
                mirrored[names.ERROR_ECHO] = True
            span.add_event((event_name or "")[:_MAX_EVENT_NAME], mirrored, now)
    if CONSOLE in sinks:
        console.write(record, timestamp=category.timestamp)
    if LOGGING in sinks:
        forwarding.forward(record, location, error)

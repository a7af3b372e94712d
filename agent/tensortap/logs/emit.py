"""Ties a log record to its request, span and source line, and queues it."""

from collections.abc import Mapping
from types import FrameType
from typing import Any

from tensortap._agent import Agent
from tensortap._values import clean_attributes, text
from tensortap.logs.record import LogRecord, Severity
from tensortap.profiler import clock, context
from tensortap_proto import attributes as names

_MAX_EVENT_NAME = 1024


def own_attributes(
    request_id: object, attributes: Mapping[str, object] | None, more: Mapping[str, object]
) -> dict[str, Any]:
    """Merge the three ways in which a call gives attributes."""
    found = clean_attributes(more) if more else {}
    if attributes is not None:
        found.update(clean_attributes(attributes))
    if request_id is not None:
        found[names.REQUEST_ID] = text(request_id)
    return found


def emit(
    agent: Agent,
    severity: Severity,
    message: str,
    attributes: dict[str, Any],
    caller: FrameType,
    event_name: str,
) -> None:
    """Queue a record. From warning up, also show it on the open span as `event_name`."""
    span, request_id = context.current_span(), context.current_request_id()
    if request_id is not None:
        attributes.setdefault(names.REQUEST_ID, request_id)
    if severity >= Severity.WARNING:
        attributes.update(_location(caller))
    now = clock.now_ns()
    agent.record_log(
        LogRecord(now, severity, message, attributes, context.identify(span, request_id))
    )

    if severity >= Severity.WARNING and span is not None and span.is_recording():
        mirrored = {**attributes, names.LOG_SEVERITY: severity.name}
        if severity >= Severity.ERROR or event_name == names.EXCEPTION_EVENT:
            mirrored[names.ERROR_ECHO] = True
        span.add_event(event_name[:_MAX_EVENT_NAME], mirrored, now)


def _location(frame: FrameType) -> dict[str, Any]:
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_qualname
    return {
        names.CODE_FILE: frame.f_code.co_filename,
        names.CODE_LINE: frame.f_lineno or 0,
        names.CODE_FUNCTION: f"{module}.{function}" if module else function,
    }

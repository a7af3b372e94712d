"""Takes a reported `Status` to the recorders that are open, and then to their loggers."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from tensortap import _agent
from tensortap.errors import failure
from tensortap.logs.emit import ONLY_COLLECTOR, emit
from tensortap.logs.location import Location
from tensortap.logs.logger import Logger
from tensortap.logs.record import Severity
from tensortap_proto import attributes as names

if TYPE_CHECKING:
    from tensortap.errors.recorder import ErrorRecorder
    from tensortap.errors.status import Status

# Innermost first.
recorders: ContextVar[tuple[ErrorRecorder, ...]] = ContextVar("tensortap.recorders", default=())


def report(
    status: Status,
    chain: Iterable[ErrorRecorder],
    caller: Location | None,
    attributes: dict[str, Any],
) -> None:
    if status.ok:
        return
    loggers: dict[str | None, Logger] = {}
    for recorder in dict.fromkeys(chain):
        recorder._keep(status)
        if recorder._logger is not None:
            loggers.setdefault(recorder._logger.category, recorder._logger)

    # Reporting the Status of the exception being handled is reporting that exception.
    error = sys.exception()
    if error is not None and failure.status_of(error) is not status:
        error = None
    if error is None and _agent.running is not None:
        failure.note_reported(status)
    location = caller
    if status.file:
        location = Location(str(status.file), status.line or 0, status.function or "")

    for position, logger in enumerate(loggers.values() or [Logger()]):
        category = logger._resolve()
        own = {**logger._bound, **attributes, **status._attributes()}
        own[names.ERROR_TYPE] = own[names.STATUS_CODE]
        # The collector hears of it once, whatever the sinks; further loggers only print it.
        sinks = category.sinks - ONLY_COLLECTOR if position else category.sinks | ONLY_COLLECTOR
        emit(category, sinks, Severity.ERROR, str(status), own, location, error)

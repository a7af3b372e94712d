"""Sends the records of standard `logging` to the collector.

This wraps `Logger.callHandlers` and adds no handler. A handler on the root would silence
`lastResort` and a later `basicConfig`, would miss loggers that do not propagate, and would be
removed by `dictConfig`. So there is also nothing to attach again after an engine sets up logging.
"""

import functools
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable

from tensortap._base.guard import guard
from tensortap._base.patch import Patch
from tensortap._base.records import Severity
from tensortap._base.values import clean_attributes, text
from tensortap._core import agent
from tensortap.logs import config
from tensortap.logs.emit import (
    FIELDS,
    LEVELS,
    ONLY_COLLECTOR,
    Location,
    crossing,
    emit,
    format_message,
)
from tensortap_proto import attributes as names

_chosen: bool | None = None
_by_default: bool | None = None  # None while no agent runs
# An engine's plugin sets this. An error that it accepts is sent as a warning.
is_harmless: Callable[[logging.LogRecord], bool] | None = None


def capture_logging(enabled: bool) -> None:
    """Choose, before or after `init`, whether standard loggers' records go to the collector."""
    global _chosen
    _chosen = enabled
    _update()


def downgrade_errors(accepts: Callable[[logging.LogRecord], bool] | None) -> None:
    """Send the errors that `accepts` as warnings, such as an engine's for a client's mistake."""
    global is_harmless
    is_harmless = accepts


def start(*, by_default: bool) -> None:
    global _by_default
    _by_default = by_default
    _update()


def stop() -> None:
    global _by_default
    _by_default = None
    _update()


def checkpoint() -> Callable[[], None]:
    """Return a function that undoes every later `start` and `stop`."""
    return stop if _by_default is None else functools.partial(start, by_default=_by_default)


def _update() -> None:
    if _by_default is not None and (_by_default if _chosen is None else _chosen):
        _patch.apply()
    else:
        _patch.remove()


def _call_handlers(
    earlier: Callable[[logging.Logger, logging.LogRecord], None],
    logger: logging.Logger,
    record: logging.LogRecord,
) -> None:
    # A handler may pass its record on to another logger, and our own sink passes ours.
    is_new = False
    with guard:
        is_new = crossing.latest is None or crossing.latest() is not record
        crossing.latest = weakref.ref(record)
    try:
        earlier(logger, record)
    finally:
        # Afterwards, so that what a handler's filter redacts stays redacted.
        if is_new and agent.running is not None:
            with guard:
                _capture(record)


# Handlers, such as loguru's, take the first frame outside `logging` for the caller.
_patch = Patch(logging.Logger, "callHandlers", _call_handlers)


def _capture(record: logging.LogRecord) -> None:
    severity = _severity(record.levelno or 0)
    if severity >= Severity.ERROR and is_harmless and is_harmless(record):
        severity = Severity.WARNING
    category = config.category(text(record.name))
    if severity < category.level or not category.sinks >= ONLY_COLLECTOR or not _is_news(record):
        return
    fields = vars(record)
    attributes = clean_attributes(
        {key: fields[key] for key in fields if key not in FIELDS and not text(key).startswith("_")}
    )
    if "request_id" in attributes:
        attributes[names.REQUEST_ID] = text(attributes.pop("request_id"))
    arguments = record.args if isinstance(record.args, tuple) else (record.args,)
    if record.args is None:
        arguments = ()

    error = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
    if record.exc_info is None and severity >= Severity.ERROR:
        error = _implied_exception(record, arguments)
    location = Location(text(record.pathname), record.lineno, record.funcName or "")
    message = format_message(record.msg, arguments)
    # Only to the collector: the application's handlers have printed it as they saw fit.
    emit(category, ONLY_COLLECTOR, severity, message, attributes, location, error)


def _severity(level: int) -> Severity:
    found = Severity.VERBOSE
    for severity, lowest in LEVELS.items():
        if level >= lowest:
            found = severity
    return found


def _is_news(record: logging.LogRecord) -> bool:
    # The agent sends its own warnings itself, and what its threads log is about sending.
    if record.name in ("tensortap", crossing.muted):
        return False
    if (record.threadName or "").startswith("tensortap"):
        return False
    # A queue's listener replays records that were captured where they were made.
    return record.thread in (None, threading.get_ident()) and record.process in (None, os.getpid())


def _implied_exception(
    record: logging.LogRecord, arguments: tuple[object, ...]
) -> BaseException | None:
    for value in (record.msg, *arguments):
        if isinstance(value, BaseException):
            return value
    handled = sys.exception()
    if handled is None or handled.__traceback__ is None:
        return None
    catcher = handled.__traceback__.tb_frame
    is_caller = (catcher.f_code.co_filename, catcher.f_lineno) == (record.pathname, record.lineno)
    return handled if is_caller else None

"""Sends the records of standard `logging` to the collector.

This hooks `Logger.callHandlers` and adds no handler. A handler on the root would silence
`lastResort` and a later `basicConfig`, would miss loggers that do not propagate, and would be
removed by `dictConfig`. So there is also nothing to attach again after an engine sets up logging.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

from tensortap._base.guard import guard
from tensortap._base.patch import Patch
from tensortap._base.records import Severity
from tensortap._base.values import clean_attributes, text
from tensortap._core import agent
from tensortap.integrations.process import captures_logging
from tensortap.logs import config
from tensortap.logs.emit import (
    FIELDS,
    LEVELS,
    ONLY_COLLECTOR,
    Location,
    captured,
    crossing,
    emit,
    format_message,
)
from tensortap_proto import attributes as names


class Logging:
    """The `logging` integration. `capture_logging` beats TENSORTAP_CAPTURE_LOGGING."""

    name = "logging"

    def __init__(self) -> None:
        self.chosen: bool | None = None
        self.is_harmless: Callable[[logging.LogRecord], bool] | None = None
        self._by_default: bool | None = None  # None unless it is installed
        self._patch = _AfterHandlers(logging.Logger, "callHandlers", _call_handlers)

    def install(self) -> None:
        self._by_default = captures_logging()
        self.update()

    def uninstall(self) -> None:
        self._by_default = None
        self.update()

    def update(self) -> None:
        wanted = self._by_default if self.chosen is None else self.chosen
        if self._by_default is not None and wanted:
            self._patch.apply()
        else:
            self._patch.remove()


def capture_logging(enabled: bool) -> None:
    """Choose, before or after `init`, whether standard loggers' records go to the collector."""
    integration.chosen = enabled
    integration.update()


def downgrade_errors(accepts: Callable[[logging.LogRecord], bool] | None) -> None:
    """Send the errors that `accepts` as warnings, such as an engine's for a client's mistake."""
    integration.is_harmless = accepts


def _call_handlers(
    earlier: Callable[[logging.Logger, logging.LogRecord], None],
    logger: logging.Logger,
    record: logging.LogRecord,
) -> None:
    earlier(logger, record)
    _after_handlers(record)


def _after_handlers(record: logging.LogRecord) -> None:
    """Afterwards, so that what a handler's filter redacts stays redacted."""
    if agent.running is not None:
        with guard:
            if record not in captured:
                captured.add(record)
                _capture(record)


class _AfterHandlers(Patch):
    """Runs our code after the application's handlers, and not around them.

    Handlers such as loguru's take the first frame outside `logging` for the caller, which would be
    a wrapper's. If another library has wrapped the method already, an ordinary wrapper will do.
    """

    def _wrap(self, earlier: Callable[..., Any]) -> Any:
        wrapper = super()._wrap(earlier)
        is_plain = getattr(earlier, "__globals__", None) is vars(logging)
        return _InTurn(earlier, wrapper) if is_plain else wrapper


class _InTurn:
    """A method that has `callHandlers` itself call two handlers: the logger's own, and ours."""

    def __init__(self, call_handlers: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self.__wrapped__, self._wrapper = call_handlers, wrapper
        self._ours = SimpleNamespace(level=-sys.maxsize, handle=_after_handlers)

    def __get__(self, logger: logging.Logger | None, owner: type | None = None) -> Any:
        if logger is None:  # Whoever wraps this later gets a function.
            return self._wrapper
        theirs = SimpleNamespace(level=-sys.maxsize, handle=MethodType(self.__wrapped__, logger))
        both = SimpleNamespace(handlers=(theirs, self._ours), propagate=False)
        return MethodType(self.__wrapped__, both)


integration = Logging()


def _capture(record: logging.LogRecord) -> None:
    severity = _severity(record.levelno or 0)
    is_harmless = integration.is_harmless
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

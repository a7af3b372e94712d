"""Sends the records of standard `logging` to the collector.

This hooks `Logger.callHandlers` and adds no handler. A handler on the root would silence
`lastResort` and a later `basicConfig`, would miss loggers that do not propagate, and would be
removed by `dictConfig`. So there is also nothing to attach again after an engine sets up logging.

Unless more is asked for, only what the program's own handlers log is sent.
"""

import contextvars
import functools
import logging
import logging.handlers
import os
import sys
import threading
from collections.abc import Callable, Iterable
from types import MethodType, SimpleNamespace
from typing import Any

from tensortap._base import context
from tensortap._base.guard import count, guard
from tensortap._base.patch import Patch
from tensortap._base.records import Severity
from tensortap._base.values import clean_attributes, text
from tensortap._core import agent
from tensortap.integrations.process import captures_logging, logged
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
from tensortap_proto import request_ids

_MAX_QUEUED = 10_000


class Logging:
    """The `logging` integration. `capture_logging` beats TENSORTAP_CAPTURE_LOGGING."""

    name = "logging"

    def __init__(self) -> None:
        self.chosen: str | None = None  # like the variable's value
        self.extras: frozenset[str] = frozenset()
        self.sends_all = False
        self.is_harmless: Callable[[logging.LogRecord], bool] | None = None
        self._by_default: str | None = None  # None unless it is installed
        self._patches = (
            _AfterHandlers(logging.Logger, "callHandlers", _call_handlers),
            Patch(logging.Filterer, "filter", logged.observe_filters),
            Patch(logging.handlers.QueueListener, "handle", _handle_queued),
        )

    def install(self) -> None:
        self._by_default = captures_logging()
        self.update()

    def uninstall(self) -> None:
        self._by_default = None
        _queued.clear()
        self.update()

    def update(self) -> None:
        wanted = self.chosen or self._by_default
        self.sends_all = wanted == "all"
        for patch in self._patches:
            if self._by_default is not None and wanted != "false":
                patch.apply()
            else:
                patch.remove()


def capture_logging(enabled: bool, *, extras: Iterable[str] = (), everything: bool = False) -> None:
    """Choose, before or after `init`, whether standard loggers' records go to the collector.

    What the program's handlers leave out or mask is not sent, but for the `extra` fields named in
    `extras`. With `everything`, records are sent whole, whatever the handlers do with them.
    """
    integration.extras = frozenset([extras] if isinstance(extras, str) else extras)
    integration.chosen = "false" if not enabled else "all" if everything else "true"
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
    _after_handlers(logger, record)


def _after_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
    """Afterwards, so that what a handler's filter redacts stays redacted."""
    if agent.running is not None:
        with guard:
            if record not in captured and _is_wanted(record) and _is_own(record):
                _capture(logger, record)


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

    def __get__(self, logger: logging.Logger | None, owner: type | None = None) -> Any:
        if logger is None:  # Whoever wraps this later gets a function.
            return self._wrapper
        theirs = SimpleNamespace(level=-sys.maxsize, handle=MethodType(self.__wrapped__, logger))
        ours = SimpleNamespace(level=-sys.maxsize, handle=MethodType(_after_handlers, logger))
        both = SimpleNamespace(handlers=(theirs, ours), propagate=False)
        return MethodType(self.__wrapped__, both)


def _capture(logger: logging.Logger, record: logging.LogRecord) -> None:
    implied = None
    if record.exc_info is None and _severity(record) >= Severity.ERROR:
        implied = _implied_exception(record, logged.arguments_of(record.args))
    if integration.sends_all:
        _send(record, implied, None)
        return
    # A threshold below the default asks for records that the handlers may be too strict for.
    levels = config.category(text(record.name)).level >= Severity.WARNING
    # The program's masks apply to an exception that it did not log, if they can be run on it.
    shown = None if implied is None or record in logged.edited else implied
    outputs, filtering = [], None
    for handler, seen in logged.passed(record, logged.handlers_of(logger), levels=levels):
        listener = logged.listener_of(handler)
        if listener is None:
            outputs.append(logged.Output(handler, seen, shown))
        elif _has_filters(listener):
            filtering = listener
        else:
            for later, _ in logged.passed(seen, listener.handlers, levels=False):
                if not (levels and listener.respect_handler_level and seen.levelno < later.level):
                    outputs.append(logged.Output(later, seen, shown, handler))
    if filtering is None:
        _send(record, implied, outputs)
        return

    # By the time that the listener's filters have run, the request may have ended.
    request_id = context.request_id_of(context.current().get(context.REQUEST_KEY))
    around = contextvars.copy_context()

    def finish(queued: logging.LogRecord) -> None:
        strict = levels and filtering.respect_handler_level
        for later, seen in logged.passed(queued, filtering.handlers, levels=strict):
            outputs.append(logged.Output(later, seen, None if queued in logged.edited else shown))
        around.run(_send, record, implied, outputs, request_id)

    _meet(record, finish)


# A queued record has a copy in its listener's thread. Of the two threads, the first leaves its part
# here, and the second sends the record.
_Finish = Callable[[logging.LogRecord], None]
_queued: dict[tuple[object, ...], logging.LogRecord | _Finish] = {}


def _meet(record: logging.LogRecord, mine: logging.LogRecord | _Finish) -> None:
    key = (record.created, record.thread, record.name, record.lineno)
    if (theirs := _queued.setdefault(key, mine)) is mine:
        if len(_queued) > _MAX_QUEUED:
            del _queued[next(iter(_queued))]
            count("logs.never_dequeued")
        return
    _queued.pop(key, None)
    for finish, queued in ((mine, theirs), (theirs, mine)):
        if callable(finish) and isinstance(queued, logging.LogRecord):
            finish(queued)


def _handle_queued(earlier: Callable[..., None], listener: Any, record: logging.LogRecord) -> None:
    earlier(listener, record)
    with guard:
        if isinstance(record, logging.LogRecord) and _has_filters(listener):
            is_awaited = record.process in (None, os.getpid()) and not integration.sends_all
            if is_awaited and agent.running is not None and _is_wanted(record):
                _meet(record, record)


def _has_filters(listener: Any) -> bool:
    return any(getattr(handler, "filters", None) for handler in listener.handlers)


def _send(
    record: logging.LogRecord,
    implied: BaseException | None,
    outputs: list[logged.Output] | None,
    request_id: str | None = None,
) -> None:
    """Send as much as `outputs` show, or with None, everything."""
    if outputs == [] or record in captured:
        return
    captured.add(record)
    fields = vars(record)
    extras = {key: fields[key] for key in fields if key not in FIELDS and text(key)[:1] != "_"}
    message = format_message(record.msg, logged.arguments_of(record.args))
    censor = None
    if outputs is not None:
        censor = logged.Censor(outputs)
        message = censor.message(message, record)
        extras = {
            key: value
            for key, value in extras.items()
            if _is_asked_for(text(key)) or any(each.shows(text(key), value) for each in outputs)
        }
    attributes = clean_attributes(extras)
    if "request_id" in attributes:
        attributes[names.REQUEST_ID] = text(attributes.pop("request_id"))
    if request_id is not None:
        attributes.setdefault(names.REQUEST_ID, request_id)
    error = record.exc_info[1] if isinstance(record.exc_info, tuple) else implied
    location = Location(text(record.pathname), record.lineno, record.funcName or "")
    category, severity = config.category(text(record.name)), _severity(record)
    edit = censor.failure if censor else None
    # Only to the collector: the application's handlers have printed it as they saw fit.
    emit(category, ONLY_COLLECTOR, severity, message, attributes, location, error, edit)


def _is_asked_for(key: str) -> bool:
    is_ours = key.startswith("tensortap.") or key in request_ids.ATTRIBUTES
    return is_ours or key in integration.extras


def _severity(record: logging.LogRecord) -> Severity:
    found = _of_level(record.levelno or 0)
    is_harmless = integration.is_harmless
    if found >= Severity.ERROR and is_harmless and is_harmless(record):
        return Severity.WARNING
    return found


@functools.lru_cache(maxsize=64)
def _of_level(level: int) -> Severity:
    return max((each for each in LEVELS if level >= LEVELS[each]), default=Severity.VERBOSE)


def _is_wanted(record: logging.LogRecord) -> bool:
    category = config.category(text(record.name))
    if _severity(record) < category.level or not category.sinks >= ONLY_COLLECTOR:
        return False
    # The agent sends its own warnings itself, and what its threads log is about sending.
    is_ours = record.name in ("tensortap", crossing.muted)
    return not (is_ours or (record.threadName or "").startswith("tensortap"))


def _is_own(record: logging.LogRecord) -> bool:
    """A queue's listener replays records that were captured where they were made."""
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


integration = Logging()

"""Sends the records of standard `logging` to the collector.

This hooks `Logger.callHandlers` and adds no handler. A handler on the root would silence
`lastResort` and a later `basicConfig`, would miss loggers that do not propagate, and would be
removed by `dictConfig`. So there is also nothing to attach again after an engine sets up logging.

Unless more is asked for, only what the program's own handlers log is sent.

A record chooses its issue with `extra={"tensortap.fingerprint": ...}`.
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
from typing import Any, TypeAlias

from tensortap._base import context
from tensortap._base.guard import count, guard
from tensortap._base.patch import Patch
from tensortap._base.records import Severity
from tensortap._base.values import PLAIN_TYPES, clean_attributes, text
from tensortap._core import agent
from tensortap.integrations.process import captures_logging
from tensortap.integrations.process.handler_output import (
    Censor,
    Output,
    arguments_of,
    edited,
    handlers_of,
    is_message_whole,
    is_stock,
    listener_of,
    observe_filters,
    passed,
)
from tensortap.logs import config
from tensortap.logs.emit import (
    FIELDS,
    LEVELS,
    ONLY_COLLECTOR,
    Location,
    crossing,
    emit,
    emit_short,
    format_message,
    is_captured,
    note_captured,
)
from tensortap_proto import attributes as names
from tensortap_proto import request_ids

_MAX_QUEUED = 10_000
_MAX_LOGGERS = 1024
_SHORT = 512  # characters in a message and its extras
_WARNING, _ERROR = Severity.WARNING, Severity.ERROR  # An enum's members are slow to read.

_Wanted: TypeAlias = tuple[config.Category, Severity]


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
            _AroundFilters(logging.Filterer, "filter", observe_filters),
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
    if (running := agent.running) is None:
        return
    try:
        # A queue's listener replays records that were captured where they were made.
        if (
            (record.thread == threading.get_ident() or record.thread is None)
            and (record.process == running.pid or record.process is None)
            and (wanted := _wanted(record))
            and not is_captured(record)
            and not _send_if_usual(logger, record, wanted)
        ):
            _capture(logger, record, wanted)
    except Exception:  # Unlike a `with`, this is free while nothing goes wrong.
        with guard:
            raise


class _AroundFilters(Patch):
    """Skips the wrapper for loggers and handlers without filters, which each record meets."""

    def _wrap(self, earlier: Callable[..., Any]) -> Any:
        wrapper = super()._wrap(earlier)

        @functools.wraps(earlier, updated=())
        def choose(self: logging.Filterer, record: logging.LogRecord) -> Any:
            return wrapper(self, record) if self.filters else earlier(self, record)

        return choose


class _AfterHandlers(Patch):
    """Runs our code after the application's handlers, and not around them.

    Handlers such as loguru's take the first frame outside `logging` for the caller, which would be
    a wrapper's. If another library has wrapped the method already, an ordinary wrapper will do.
    """

    def _wrap(self, earlier: Callable[..., Any]) -> Any:
        wrapper = super()._wrap(earlier)
        return _TheirsThenOurs(earlier, wrapper) if is_stock(earlier) else wrapper


class _TheirsThenOurs:
    """A descriptor for `Logger.callHandlers` that puts no frame of ours around the handlers.

    It binds the stock method to a stand-in logger with two handlers. The first is the stock method
    on the real logger, and the second is `_after_handlers`.
    """

    def __init__(self, call_handlers: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self.__wrapped__, self._wrapper = call_handlers, wrapper
        self._bound: dict[int, MethodType] = {}  # by the id of a logger, which each keeps alive

    def __get__(self, logger: logging.Logger | None, owner: type | None = None) -> Any:
        if logger is None:  # Whoever wraps this later gets a function.
            return self._wrapper
        return self._bound.get(id(logger)) or self._bind(logger)

    def _bind(self, logger: logging.Logger) -> MethodType:
        theirs = SimpleNamespace(level=-sys.maxsize, handle=MethodType(self.__wrapped__, logger))
        ours = SimpleNamespace(level=-sys.maxsize, handle=MethodType(_after_handlers, logger))
        both = SimpleNamespace(handlers=(theirs, ours), propagate=False)
        bound = MethodType(self.__wrapped__, both)
        # Only those that live for ever anyway. Another may be made for one job, with an open file.
        if logger is logging.root or logging.root.manager.loggerDict.get(logger.name) is logger:
            if len(self._bound) >= _MAX_LOGGERS:
                self._bound.clear()
            self._bound[id(logger)] = bound
        return bound


def _send_if_usual(logger: logging.Logger, record: logging.LogRecord, wanted: _Wanted) -> bool:
    """Send a record as `_capture` would, but faster, and return whether it was of the usual kind.

    That is no error, has only plain values, and is logged whole by the program's handlers.
    """
    category, severity = wanted
    arguments, fields = record.args, vars(record)
    if severity >= _ERROR or record.exc_info is not None or type(arguments) is not tuple:
        return False
    location, asked, others = _call_site(
        record.pathname, record.lineno, record.funcName, tuple(fields), integration.extras
    )
    levels = category.level >= _WARNING
    if integration.sends_all or not is_message_whole(logger, record, others, levels=levels):
        return False
    attributes, size = {}, 0
    for key in asked:
        attributes[key if type(key) is str else text(key)] = value = fields[key]
        if type(value) is str:
            size += len(value)
        elif type(value) not in PLAIN_TYPES:
            return False
    note_captured(record)
    if "request_id" in attributes:
        attributes[names.REQUEST_ID] = text(attributes.pop("request_id"))
    message = format_message(record.msg, arguments)
    if size + len(message) <= _SHORT:
        emit_short(category, severity, message, attributes, location)
    else:
        emit(category, ONLY_COLLECTOR, severity, message, clean_attributes(attributes), location)
    return True


def _capture(logger: logging.Logger, record: logging.LogRecord, wanted: _Wanted) -> None:
    """Find out what each handler printed of a record, and send no more than that."""
    category, severity = wanted
    implied = None
    if record.exc_info is None and severity >= _ERROR:
        implied = _implied_exception(record, arguments_of(record.args))
    if integration.sends_all:
        _send(record, wanted, implied, None)
        return
    # A threshold below the default asks for records that the handlers may be too strict for.
    levels = category.level >= _WARNING
    # The program's masks apply to an exception that it did not log, if they can be run on it.
    shown = None if implied is None or record in edited else implied
    outputs, filtering = [], None
    for handler, seen in passed(record, handlers_of(logger), levels=levels):
        listener = listener_of(handler)
        if listener is None:
            outputs.append(Output(handler, seen, shown))
        elif _has_filters(listener):
            filtering = listener
        else:
            for later, _ in passed(seen, listener.handlers, levels=False):
                if not (levels and listener.respect_handler_level and seen.levelno < later.level):
                    outputs.append(Output(later, seen, shown, handler))
    if filtering is None:
        _send(record, wanted, implied, outputs)
        return

    # By the time that the listener's filters have run, the request may have ended.
    request_id = context.request_id_of(context.current().get(context.REQUEST_KEY))
    around = contextvars.copy_context()

    def finish(queued: logging.LogRecord) -> None:
        strict = levels and filtering.respect_handler_level
        for later, seen in passed(queued, filtering.handlers, levels=strict):
            outputs.append(Output(later, seen, None if queued in edited else shown))
        around.run(_send, record, wanted, implied, outputs, request_id)

    _rendezvous(record, finish)


# A queued record has a copy in its listener's thread. Of the two threads, the first leaves its part
# here, and the second sends the record.
_Finish = Callable[[logging.LogRecord], None]
_queued: dict[tuple[object, ...], logging.LogRecord | _Finish] = {}


def _rendezvous(record: logging.LogRecord, mine: logging.LogRecord | _Finish) -> None:
    """Leave this thread's part, or finish the record if the other thread has left its own."""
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
            if is_awaited and agent.running is not None and _wanted(record):
                _rendezvous(record, record)


def _has_filters(listener: Any) -> bool:
    return any(getattr(handler, "filters", None) for handler in listener.handlers)


def _send(
    record: logging.LogRecord,
    wanted: _Wanted,
    implied: BaseException | None,
    outputs: list[Output] | None,
    request_id: str | None = None,
) -> None:
    """Send as much as `outputs` show, or with None, everything."""
    if outputs == [] or is_captured(record):
        return
    note_captured(record)
    fields = vars(record)
    location, asked, others = _call_site(
        record.pathname, record.lineno, record.funcName, tuple(fields), integration.extras
    )
    message = format_message(record.msg, arguments_of(record.args))
    censor = None
    if outputs is not None:
        censor = Censor(outputs)
        message = censor.message(message, record)
        others = tuple(k for k in others if any(one.shows(text(k), fields[k]) for one in outputs))
    attributes = clean_attributes({key: fields[key] for key in asked + others})
    if "request_id" in attributes:
        attributes[names.REQUEST_ID] = text(attributes.pop("request_id"))
    if request_id is not None:
        attributes.setdefault(names.REQUEST_ID, request_id)
    error = record.exc_info[1] if isinstance(record.exc_info, tuple) else implied
    category, severity = wanted
    edit = censor.failure if censor else None
    # Only to the collector: the application's handlers have printed it as they saw fit.
    emit(category, ONLY_COLLECTOR, severity, message, attributes, location, error, edit)


@functools.lru_cache(maxsize=1024)
def _call_site(
    file: str, line: int, function: str | None, fields: tuple[str, ...], chosen: frozenset[str]
) -> tuple[Location, tuple[str, ...], tuple[str, ...]]:
    """Return a record's location, its extras that are always sent, and its other extras."""
    extras = [key for key in fields if key not in FIELDS and text(key)[:1] != "_"]
    asked = tuple(key for key in extras if _is_asked_for(text(key), chosen))
    others = tuple(key for key in extras if key not in asked)
    return Location(text(file), line, function or ""), asked, others


def _is_asked_for(key: str, chosen: frozenset[str]) -> bool:
    return key.startswith("tensortap.") or key in request_ids.ATTRIBUTES or key in chosen


@functools.lru_cache(maxsize=64)
def _of_level(level: int) -> Severity:
    return max((each for each in LEVELS if level >= LEVELS[each]), default=Severity.VERBOSE)


def _wanted(record: logging.LogRecord) -> _Wanted | None:
    """Return a record's category and severity, if it is to be sent."""
    name = record.name
    category = config.category(name if type(name) is str else text(name))
    severity = _of_level(record.levelno or 0)
    if severity >= _ERROR and (is_harmless := integration.is_harmless) and is_harmless(record):
        severity = _WARNING
    if severity < category.level or config.COLLECTOR not in category.sinks:
        return None
    # The agent sends its own warnings itself, and what its threads log is about sending.
    if name in ("tensortap", crossing.muted) or (record.threadName or "").startswith("tensortap"):
        return None
    return category, severity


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

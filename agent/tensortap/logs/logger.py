"""`logger` and its five severities."""

import sys
from types import FrameType
from typing import Any

from tensortap import _agent
from tensortap._compiling import is_compiling
from tensortap._guard import guard
from tensortap._values import text
from tensortap.errors import failure
from tensortap.logs.emit import emit, own_attributes
from tensortap.logs.message import format_message
from tensortap.logs.record import Severity
from tensortap_proto import attributes as names

# Reading an enum's member costs more than the rest of a disabled call.
_VERBOSE, _INFO, _WARNING, _ERROR, _FATAL = Severity


class Logger:
    """Sends records of one category. It may be made before `init`.

    Each method takes a message and its `%` arguments, as `logging` does. The keywords `exc_info`
    (an exception, or True for the one being handled), `request_id` and `attributes` (a mapping)
    are special, and any other keyword is an attribute.
    """

    __slots__ = ("category",)

    def __init__(self, category: str | None = None) -> None:
        self.category = category

    def verbose(self, message: object, /, *arguments: object, **keywords: Any) -> None:
        if not is_compiling() and (agent := _agent.running) and agent.log_level <= _VERBOSE:
            self._log(agent, _VERBOSE, message, arguments, keywords)

    def info(self, message: object, /, *arguments: object, **keywords: Any) -> None:
        if not is_compiling() and (agent := _agent.running) and agent.log_level <= _INFO:
            self._log(agent, _INFO, message, arguments, keywords)

    def warning(self, message: object, /, *arguments: object, **keywords: Any) -> None:
        if not is_compiling() and (agent := _agent.running) and agent.log_level <= _WARNING:
            self._log(agent, _WARNING, message, arguments, keywords)

    def error(self, message: object, /, *arguments: object, **keywords: Any) -> None:
        if not is_compiling() and (agent := _agent.running) and agent.log_level <= _ERROR:
            self._log(agent, _ERROR, message, arguments, keywords)

    def fatal(self, message: object, /, *arguments: object, **keywords: Any) -> None:
        """Record a failure that the process will not survive. This does not end the process."""
        if not is_compiling() and (agent := _agent.running):
            self._log(agent, _FATAL, message, arguments, keywords)

    def _log(
        self,
        agent: _agent.Agent,
        severity: Severity,
        message: object,
        arguments: tuple[object, ...],
        keywords: dict[str, Any],
    ) -> None:
        with guard:
            caller = sys._getframe(2)
            exc_info = keywords.pop("exc_info", None)
            attributes = own_attributes(
                keywords.pop("request_id", None), keywords.pop("attributes", None), keywords
            )
            if self.category is not None:
                attributes[names.CATEGORY] = text(self.category)

            error = _given_exception(exc_info)
            if severity >= _ERROR:
                if exc_info is None:
                    error = _implied_exception((message, *arguments), caller)
                if error is not None:
                    attributes.update(failure.report(error).attributes())
            elif error is not None:
                attributes.update(failure.describe(error).attributes())

            body = format_message(message, arguments)
            emit(agent, severity, body, attributes, caller, body)


def logger(category: str | None = None) -> Logger:
    """Return a logger for a category, such as "scheduler"."""
    return Logger(category)


def _given_exception(exc_info: object) -> BaseException | None:
    if exc_info is True:
        return sys.exception()
    if isinstance(exc_info, tuple) and len(exc_info) == 3:
        exc_info = exc_info[1]
    return exc_info if isinstance(exc_info, BaseException) else None


def _implied_exception(values: tuple[object, ...], caller: FrameType) -> BaseException | None:
    """Return the exception that an error record is about, though `exc_info` does not name it."""
    for value in values:
        if isinstance(value, BaseException):
            return value
    # Only the caller's own `except` block: a whole server may run inside someone else's.
    handled = sys.exception()
    if handled is not None and handled.__traceback__ and handled.__traceback__.tb_frame is caller:
        return handled
    return None

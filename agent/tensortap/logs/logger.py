"""`logger` and its five severities."""

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from tensortap._base.compiling import is_compiling, left_out_of_graphs
from tensortap._base.env import Setting
from tensortap._base.guard import guard
from tensortap._base.records import Severity
from tensortap._base.values import PLAIN_TYPES, text
from tensortap._core import agent
from tensortap.logs import config
from tensortap.logs.config import LOGGING, Category, Options
from tensortap.logs.emit import emit, format_message, is_heard, of_frame, own_attributes

# Reading an enum's member costs as much as a disabled call.
_VERBOSE, _INFO, _WARNING, _ERROR, _FATAL = Severity
# torch.compile cannot trace the look-up, so a logger made there finds its category at first use.
_UNRESOLVED = Category(None, Options(level=_VERBOSE))
_SHORT = 256  # No text of this length needs cutting.
_has_nothing_special = frozenset({"request_id", "attributes", "fingerprint"}).isdisjoint


class Logger:
    """Sends records of one category. It may be made before `init`.

    Each method takes a message and its `%` arguments, as `logging` does. The keywords `exc_info`
    (an exception, or True for the one being handled), `request_id`, `attributes` (a mapping) and
    `fingerprint` (text, or a list of it, that chooses an error's issue) are special, and any other
    keyword is an attribute.
    """

    __slots__ = ("_bound", "_category", "_name")

    def __init__(self, category: str | None = None) -> None:
        self._name = category
        self._bound: Mapping[str, Any] = {}
        self._category = _UNRESOLVED
        if not is_compiling():
            self._resolve()

    @property
    def category(self) -> str | None:
        return self._name

    def bind(
        self,
        *,
        request_id: object = None,
        attributes: Mapping[str, object] | None = None,
        **more: object,
    ) -> "Logger":
        """Return a logger whose records all carry this request id and these attributes."""
        bound = Logger(self._name)
        if not is_compiling():
            with guard:
                bound._bound = {**self._bound, **own_attributes(request_id, attributes, more)}
        return bound

    def is_enabled(self, level: str) -> bool:
        """Whether a record of this level, such as "verbose", would be recorded now."""
        if is_compiling():
            return False
        category = self._resolve()
        severity = config.read_level(Setting("level", str(level)))
        return category.takes(severity) and is_heard(category.sinks)

    @left_out_of_graphs
    def verbose(self, message: object, /, *arguments: object, **keywords: Any) -> None:
        if self._category.verbose and not is_compiling():
            self._log(_VERBOSE, message, arguments, keywords)

    @left_out_of_graphs
    def info(self, message: object, /, *arguments: object, **keywords: Any) -> None:
        if self._category.info and not is_compiling():
            self._log(_INFO, message, arguments, keywords)

    @left_out_of_graphs
    def warning(self, message: object, /, *arguments: object, **keywords: Any) -> None:
        if self._category.warning and not is_compiling():
            self._log(_WARNING, message, arguments, keywords)

    @left_out_of_graphs
    def error(self, message: object, /, *arguments: object, **keywords: Any) -> None:
        if self._category.error and not is_compiling():
            self._log(_ERROR, message, arguments, keywords)

    def fatal(self, message: object, /, *arguments: object, **keywords: Any) -> None:
        """Record a failure that the process will not survive. This does not end the process."""
        if not is_compiling():
            self._log(_FATAL, message, arguments, keywords)

    def _resolve(self) -> Category:
        if self._category is _UNRESOLVED:
            self._category = config.category(None if self._name is None else text(self._name))
        return self._category

    def _log(
        self,
        severity: Severity,
        message: object,
        arguments: tuple[object, ...],
        keywords: dict[str, Any],
    ) -> None:
        try:
            category = self._category
            if category is _UNRESOLVED and not (category := self._resolve()).takes(severity):
                return
            sinks = category.sinks
            if not (sinks and (agent.running or is_heard(sinks))):
                return
            exc_info = keywords.pop("exc_info", None)
            if not keywords or (_has_nothing_special(keywords) and _need_no_cleaning(keywords)):
                attributes = keywords
            else:
                attributes = own_attributes(
                    keywords.pop("request_id", None), keywords.pop("attributes", None), keywords
                )
            if self._bound:
                attributes = {**self._bound, **attributes}
            error = location = None
            if exc_info is not None:
                error = _given_exception(exc_info)
            elif severity >= _ERROR:
                error = _implied_exception((message, *arguments), sys._getframe(1).f_back)
            if severity >= _WARNING or category.location or LOGGING in sinks:
                caller = sys._getframe(1).f_back  # None for an exit handler, or a native callback.
                location = caller and of_frame(caller)
            body = format_message(message, arguments)
            emit(category, sinks, severity, body, attributes, location, error)
        except Exception:  # Unlike a `with`, this is free while nothing goes wrong.
            with guard:
                raise


def logger(category: str | None = None) -> Logger:
    """Return a logger for a category, such as "scheduler"."""
    return Logger(category)


def _need_no_cleaning(keywords: dict[str, Any]) -> bool:
    for value in keywords.values():
        if len(value) > _SHORT if (kind := type(value)) is str else kind not in PLAIN_TYPES:
            return False
    return True


def _given_exception(exc_info: object) -> BaseException | None:
    if exc_info is True:
        return sys.exception()
    if isinstance(exc_info, tuple) and len(exc_info) == 3:
        exc_info = exc_info[1]
    return exc_info if isinstance(exc_info, BaseException) else None


def _implied_exception(
    values: tuple[object, ...], caller: FrameType | None
) -> BaseException | None:
    """Return the exception that an error record is about, though `exc_info` does not name it."""
    for value in values:
        if isinstance(value, BaseException):
            return value
    # Only the caller's own `except` block: a whole server may run inside someone else's.
    handled = sys.exception()
    if handled is not None and handled.__traceback__ and handled.__traceback__.tb_frame is caller:
        return handled
    return None

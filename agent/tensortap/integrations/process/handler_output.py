"""What the program's own handlers make of a standard record, after their filters and formatters.

A formatter can do anything, so nothing is assumed of its layout: a word counts as logged if it is
in the formatter's output.

What another process masks cannot be seen from here, and nor can what a handler's own `emit` or
`filter` method does, or the filters of a `MemoryHandler`'s target, which run later. That takes a
logger's filter or a `redact` pattern.
"""

import copy
import functools
import logging
import logging.handlers
import operator
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensortap._base.guard import guard, reraise_interruption
from tensortap._base.values import text, without_tensors
from tensortap._core.failure import Failure
from tensortap.logs.emit import format_message
from tensortap_proto.redaction import MARK

_WORD = re.compile(r"[^\W_]+")
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}m")
_ESCAPE = re.compile(r"\\(?:u([\da-fA-F]{4})|[bfnrt])")
# What a stack's line says of the program's code, and not of its data.
_CODE_IN_STACK = re.compile(
    r'[ |+-]*+(?:File "[^"]*", line \d+(?:, in \S+)?$|\d{1,3} -+$'
    r"|(?:Exception Group )?Traceback \(most recent call last\):$"
    r"|The above exception was the direct cause of the following exception:$"
    r"|During handling of the above exception, another exception occurred:$"
    r"|[\w.<>]{0,200}(?:Error|Exception|ExceptionGroup)(?:: |$))?"
)

_LOGGING = vars(logging)
_PLAIN = logging.NullHandler()  # formats as the last resort does
_FORWARDING = (logging.handlers.QueueHandler, logging.handlers.MemoryHandler)  # to other handlers

# By record, what each handler's filters answered. They run once: a filter may count or remember.
_verdicts: weakref.WeakKeyDictionary[logging.LogRecord, dict[int, Any]]
_verdicts = weakref.WeakKeyDictionary()
edited: weakref.WeakSet[logging.LogRecord] = weakref.WeakSet()  # by a filter, as to mask them


def observe_filters(
    earlier: Callable[[Any, logging.LogRecord], Any], owner: Any, record: logging.LogRecord
) -> Any:
    """Goes around `Filterer.filter`, of an owner that has filters."""
    if not isinstance(record, logging.LogRecord):
        return earlier(owner, record)
    before = (record.msg, record.args, record.exc_info)
    verdict = earlier(owner, record)
    with guard:
        _verdicts.setdefault(record, {})[id(owner)] = verdict
        after = verdict if isinstance(verdict, logging.LogRecord) else record
        if after.exc_info is not before[2] or (
            (after.msg is not before[0] or after.args is not before[1])
            and _says(after.msg, after.args) != _says(*before[:2])
        ):
            edited.add(record)
    return verdict


def _says(message: object, arguments: Any) -> str:
    return format_message(message, arguments_of(arguments))


def arguments_of(given: object) -> tuple[Any, ...]:
    """A record's `args`, as a tuple."""
    return given if isinstance(given, tuple) else () if given is None else (given,)


def is_message_whole(
    logger: logging.Logger, record: logging.LogRecord, extras: Sequence[str], *, levels: bool
) -> bool:
    """Whether the handlers are known, unasked, to log a record's whole message and no `extras`.

    That is the usual case, in which there is no need for an `Output` or a `Censor`.
    """
    is_taken = False
    for handler in handlers_of(logger):
        if handler is _PLAIN:
            return not extras and is_stock(record.getMessage)
        if getattr(handler, "filters", True) or isinstance(handler, _FORWARDING):
            return False
        if not (levels and (record.levelno or 0) < handler.level):
            layout = _layout_of(handler)
            if not _prints_whole_message(handler, layout, record):
                return False
            for key in extras:
                if text(key) in layout:
                    return False
            is_taken = True
    return is_taken


def is_stock(function: object) -> bool:
    """Whether a function or method is that of `logging`, and so not overridden or patched."""
    return getattr(function, "__globals__", None) is _LOGGING


def _layout_of(handler: logging.Handler) -> str:
    return text(getattr(getattr(handler, "formatter", None), "_fmt", "%(message)s"))


def _prints_whole_message(handler: logging.Handler, layout: str, record: logging.LogRecord) -> bool:
    """True only where `logging` does all the formatting, so that it need not be run to know."""
    formatter = getattr(handler, "formatter", None)
    return (
        (formatter is None or (type(formatter) is logging.Formatter and is_stock(formatter.format)))
        and is_stock(getattr(handler, "format", None))
        and is_stock(record.getMessage)
        and "%(message)s" in layout
    )


def handlers_of(logger: logging.Logger) -> list[logging.Handler]:
    """The handlers that a logger's records are offered to."""
    found: list[logging.Handler] = []
    at: logging.Logger | None = logger
    while at:
        for handler in at.handlers:
            # A library's NullHandler is no choice of the program's: its errors count, as with none.
            if not isinstance(handler, logging.NullHandler):
                found.append(handler)
        at = at.parent if at.propagate else None
    return found or [_PLAIN]


def listener_of(handler: logging.Handler) -> Any:
    """The running `QueueListener` that this handler feeds, if it is in this process."""
    if isinstance(handler, logging.handlers.QueueHandler):
        for thread in threading.enumerate():
            owner = getattr(getattr(thread, "_target", None), "__self__", None)
            if isinstance(owner, logging.handlers.QueueListener) and owner.queue is handler.queue:
                return owner
    return None


def passed(
    record: logging.LogRecord, handlers: Sequence[logging.Handler], *, levels: bool
) -> Iterator[tuple[logging.Handler, logging.LogRecord]]:
    """The handlers that took the record, each with the record as its filters left it."""
    verdicts = _verdicts.get(record, {})
    for handler in handlers:
        verdict = verdicts.get(id(handler), True)
        is_low = (record.levelno or 0) < handler.level
        if verdict and not (levels and is_low):
            yield handler, verdict if isinstance(verdict, logging.LogRecord) else record


class Output:
    """One handler's line for a record."""

    def __init__(
        self,
        handler: logging.Handler,
        record: logging.LogRecord,
        implied: BaseException | None,
        queue: Any = None,
    ) -> None:
        """`implied` is formatted as the record's exception. `queue` is the handler on the way."""
        while isinstance(handler, logging.handlers.MemoryHandler) and handler.target:
            handler = handler.target
        self.record, self._parts = record, (handler, record, implied, queue)
        self._line: str | None = None
        self._words: Counter[str] | None = None
        self._layout = _layout_of(handler)
        self.is_standard = queue is None and _prints_whole_message(handler, self._layout, record)

    @property
    def line(self) -> str:
        if self._line is None:
            self._line = _format(*self._parts)
        return self._line

    @property
    def words(self) -> Counter[str]:
        if self._words is None:
            plain = _COLOUR.sub("", self.line)
            unescaped = _ESCAPE.sub(lambda found: chr(int(found[1] or "20", 16)), plain)
            self._words = _count(self.line) | _count(plain) | _count(unescaped)
        return self._words

    def shows(self, key: str, value: object) -> bool:
        """Whether an `extra` field is in this line, name and value."""
        if key not in self._layout and (self.is_standard or key not in self.line):
            return False
        said = text(value)
        # JSON spells None otherwise.
        return said in self.line or (_count(said) - self.words).keys() <= {"none"}


def _format(
    handler: logging.Handler, record: logging.LogRecord, implied: BaseException | None, queue: Any
) -> str:
    record = copy.copy(record)  # Formatters write to it.
    arguments = arguments_of(record.args)
    if implied is not None:
        record.exc_info = (type(implied), implied, implied.__traceback__)
    message = format_message(record.msg, arguments)
    try:
        if any(without_tensors(each) is not each for each in (record.msg, *arguments)):
            record.msg, record.args = message, ()
        if implied is not None and without_tensors(implied) is not implied:
            record.exc_info, record.exc_text = None, text(implied)
        return text(handler.format(queue.prepare(record) if queue else record))
    except Exception as error:  # noqa: BLE001 - the program's formatter may raise anything
        reraise_interruption(error)
        return message  # which `logging` prints with that error


class Censor:
    """Puts a mark in the place of each run of words that one of the outputs lacks."""

    def __init__(self, outputs: Sequence[Output]) -> None:
        self._outputs = outputs
        self._words: Counter[str] | None = None

    def message(self, said: str, record: logging.LogRecord) -> str:
        """A filter may have edited a copy of `record` instead."""
        others = [one for one in self._outputs if not (one.is_standard and one.record is record)]
        return Censor(others)._text(said) if others else said

    def failure(self, seen: Failure) -> Failure:
        """Its type and its frames stay: they are the program's code, and tell issues apart."""
        # A handler that leaves exceptions out does not hide what another one prints.
        name = seen.type.rpartition(".")[2]
        censor = Censor([each for each in self._outputs if name in each.line] or self._outputs)
        stack = seen.stacktrace
        if stack and not censor._is_whole(stack.rstrip()):
            stack = "\n".join(censor._stack_line(line, seen.type) for line in stack.split("\n"))
        message = censor._text(seen.message)
        status = seen.status if message == seen.message else None  # It quotes the message.
        return Failure(seen.type, message, stack, status)

    def _text(self, said: str) -> str:
        return said if self._is_whole(said) else self._by_words(said)

    def _stack_line(self, line: str, error_type: str) -> str:
        code = _CODE_IN_STACK.match(line)
        kept = code.end() if code else 0
        if line.partition(":")[0] == error_type:
            kept = len(error_type)
        return line[:kept] + self._by_words(line[kept:])

    def _is_whole(self, said: str) -> bool:
        return all(said in output.line for output in self._outputs)

    def _by_words(self, said: str) -> str:
        if self._words is None:
            self._words = functools.reduce(operator.and_, (each.words for each in self._outputs))
        used: Counter[str] = Counter()
        parts, done, is_hiding = [], 0, False
        for word in _WORD.finditer(said):
            used[key := word[0].casefold()] += 1
            is_logged = used[key] <= self._words[key]
            if is_logged:
                parts.append(said[done : word.end()])
            elif not is_hiding:
                parts += said[done : word.start()], MARK
            done, is_hiding = word.end(), not is_logged
        return "".join([*parts, said[done:]])


def _count(said: str) -> Counter[str]:
    return Counter(map(str.casefold, _WORD.findall(said)))

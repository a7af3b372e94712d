"""Describes an exception, and marks it once it has been counted."""

from __future__ import annotations

import traceback
from dataclasses import dataclass
from typing import Any, Protocol

from tensortap._base.guard import reraise_interruption
from tensortap._base.values import cut_message, text, without_tensors
from tensortap_proto import attributes as names

# A mark says what became of an exception's first report: a record of its own, or only a count.
SENT, AGGREGATED = "sent", "aggregated"

_MARK = "_tensortap_reported"
_STATUS = "_tensortap_status"
_MAX_STACK = 32_000
_MAX_DEPTH = 16
_MAX_WRAPPED_TEXT = 500


class Status(Protocol):
    """What the core reads of a `tensortap.Status`."""

    @property
    def code(self) -> object: ...

    @property
    def operator(self) -> str | None: ...

    @property
    def node_name(self) -> str | None: ...

    def _attributes(self) -> dict[str, Any]: ...


@dataclass(frozen=True, slots=True)
class Failure:
    """One appearance of an exception."""

    type: str
    message: str
    stacktrace: str | None  # None in a duplicate: the first report has it
    status: Status | None = None

    @property
    def is_duplicate(self) -> bool:
        return self.stacktrace is None

    @property
    def summary(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    def attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            names.EXCEPTION_TYPE: self.type,
            names.EXCEPTION_MESSAGE: self.message,
        }
        if self.status is not None:
            found.update(self.status._attributes())
        if self.is_duplicate:
            found[names.ERROR_ECHO] = True
        else:
            found[names.EXCEPTION_STACKTRACE] = self.stacktrace
        return found


def mark_reported(error: BaseException, mark: str = SENT) -> None:
    """Make every later report of `error`, or of one that it causes, a duplicate."""
    _mark(error, mark, _MAX_DEPTH)


def describe_duplicate(error: BaseException) -> Failure:
    return Failure(type_name(error), cut_message(text(error)), None, status_of(error))


def origin(error: BaseException, depth: int = _MAX_DEPTH) -> tuple[object, ...]:
    """What the repeats of an exception share, found at a small part of the cost of its stack."""
    found: list[object] = [type(error)]
    trace = error.__traceback__
    while trace is not None:
        found += (trace.tb_frame.f_code.co_filename, trace.tb_lasti)
        trace = trace.tb_next
    if (status := status_of(error)) is not None:
        found += (status.code, status.operator, status.node_name)
    if depth and (inner := _wrapped(error)) is not None:
        found += origin(inner, depth - 1)
    return tuple(found)


def whole_text(error: BaseException) -> str:
    """The message, after those of what it wraps: a wrapper's is the same whatever the cause."""
    texts = [text(error)]
    while len(texts) <= _MAX_DEPTH and (inner := _wrapped(error)) is not None:
        error = inner
        texts.append(text(error)[:_MAX_WRAPPED_TEXT])
    return "\n".join(reversed(texts))


def _wrapped(error: BaseException) -> BaseException | None:
    """The exception by which the collector may group this one."""
    error = _uncounted(error)
    return error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__


def _uncounted(error: BaseException) -> BaseException:
    """A group without its reported members, which would otherwise be counted again."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    counted, rest = error.split(lambda member: mark_of(member) is not None)
    return rest if counted is not None and rest is not None else error


def describe(error: BaseException) -> Failure:
    """Describe `error` in full. This does not mark it."""
    shown = _uncounted(error)
    shown = _stand_in(shown, {}) if _holds_tensor(shown) else shown
    stack = "".join(traceback.format_exception(shown))
    if len(stack) > _MAX_STACK:
        stack = f"{stack[: _MAX_STACK // 2]}\n...\n{stack[-_MAX_STACK // 2 :]}"
    return Failure(type_name(error), cut_message(text(error)), stack, status_of(error))


def attach(error: BaseException, status: Status) -> None:
    """Have whatever reports `error` add the fields of `status`. This reports nothing itself.

    The exception keeps its type, arguments and message. If `status` has just been reported, the
    exception is the same failure and does not count again.
    """
    vars(error)[_STATUS] = status
    if vars(status).pop(_MARK, False):
        vars(error)[_MARK] = SENT


def note_reported(status: Status) -> None:
    """The next exception that `status` is attached to has been counted."""
    vars(status)[_MARK] = True


def status_of(error: BaseException) -> Status | None:
    """Return the Status of `error`, or of the nearest cause that has one."""
    for _ in range(_MAX_DEPTH):
        if _STATUS in vars(error) or error.__cause__ is None:
            break
        error = error.__cause__
    return vars(error).get(_STATUS)


def type_name(error: BaseException) -> str:
    kind = type(error)
    if kind.__module__ == "builtins":
        return kind.__qualname__
    return f"{kind.__module__}.{kind.__qualname__}"


def _holds_tensor(error: BaseException) -> bool:
    """Whether printing `error`, with the exceptions that its traceback shows, would read one."""
    waiting, seen = [error], set()
    while waiting:
        error = waiting.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        try:
            if without_tensors(error) is not error:
                return True
        except Exception as raised:  # noqa: BLE001 - an argument may raise anything
            reraise_interruption(raised)
            return True
        waiting += (link for link in (error.__cause__, error.__context__) if link is not None)
        if isinstance(error, BaseExceptionGroup):
            waiting += error.exceptions
    return False


def _stand_in(error: BaseException, made: dict[int, BaseException]) -> BaseException:
    """Return a copy of the chain that prints as it would, but only describes its tensors."""
    if id(error) in made:
        return made[id(error)]
    kind = type(error)
    naming = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    if isinstance(error, BaseExceptionGroup):
        members = [_stand_in(member, made) for member in error.exceptions]
        copy = type(kind.__name__, (BaseExceptionGroup,), naming)(error.message, members)
    else:
        copy = type(kind.__name__, (BaseException,), naming)(text(error))
    made[id(error)] = copy.with_traceback(error.__traceback__)
    if len(made) < 8 * _MAX_DEPTH:
        if error.__cause__ is not None:
            copy.__cause__ = _stand_in(error.__cause__, made)
        elif error.__context__ is not None and not error.__suppress_context__:
            copy.__context__ = _stand_in(error.__context__, made)
    if hasattr(error, "__notes__"):
        copy.__notes__ = error.__notes__
    return made[id(error)]


def mark_of(error: BaseException, depth: int = _MAX_DEPTH) -> str | None:
    """Return SENT or AGGREGATED, or None for a failure that has not been counted.

    `raise B from A` is the same failure as A, and a group is the same as its members. An exception
    that was merely raised while handling another is a failure of its own.
    """
    mark: str | None = vars(error).get(_MARK)
    if mark or depth == 0:
        return mark
    if isinstance(error, BaseExceptionGroup):
        marks = [mark_of(member, depth - 1) for member in error.exceptions]
        return None if None in marks else marks[marks.index(SENT) if SENT in marks else 0]
    return None if error.__cause__ is None else mark_of(error.__cause__, depth - 1)


def _mark(error: BaseException, mark: str, depth: int) -> None:
    # Exceptions take no weak references, and a frozen one takes no setattr.
    vars(error)[_MARK] = mark
    if depth == 0:
        return
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            _mark(member, mark, depth - 1)
    elif error.__cause__ is not None:
        _mark(error.__cause__, mark, depth - 1)

"""Describes an exception, and decides which of its appearances is the one that counts."""

import traceback
from dataclasses import dataclass
from typing import Any

from tensortap._values import text, without_tensors
from tensortap_proto import attributes as names

_MARK = "_tensortap_reported"
_MAX_STACK = 32_000
_MAX_DEPTH = 16


@dataclass(frozen=True, slots=True)
class Failure:
    """One appearance of an exception."""

    type: str
    message: str
    stacktrace: str | None  # None in an echo: the first report has it

    @property
    def is_echo(self) -> bool:
        return self.stacktrace is None

    @property
    def summary(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    def attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            names.EXCEPTION_TYPE: self.type,
            names.EXCEPTION_MESSAGE: self.message,
        }
        if self.is_echo:
            found[names.ERROR_ECHO] = True
        else:
            found[names.EXCEPTION_STACKTRACE] = self.stacktrace
        return found


def report(error: BaseException) -> Failure:
    """Describe `error` for a record that counts. Only its first report is not an echo."""
    if _is_reported(error, _MAX_DEPTH):
        return Failure(type_name(error), text(error), None)
    _mark(error, _MAX_DEPTH)
    return describe(error)


def describe(error: BaseException) -> Failure:
    """Describe `error` for a record that does not count, such as a warning."""
    name, message = type_name(error), text(error)
    if not _holds_tensor(error, _MAX_DEPTH):
        stack = "".join(traceback.format_exception(error))
    else:
        frames = "".join(traceback.format_tb(error.__traceback__))
        stack = f"Traceback (most recent call last):\n{frames}{name}: {message}\n"
    if len(stack) > _MAX_STACK:
        stack = f"{stack[: _MAX_STACK // 2]}\n...\n{stack[-_MAX_STACK // 2 :]}"
    return Failure(name, message, stack)


def type_name(error: BaseException) -> str:
    kind = type(error)
    if kind.__module__ == "builtins":
        return kind.__qualname__
    return f"{kind.__module__}.{kind.__qualname__}"


def _holds_tensor(error: BaseException | None, depth: int) -> bool:
    """Whether printing `error`, with the exceptions that its traceback shows, would read one."""
    if error is None or depth == 0:
        return False
    return without_tensors(error) is not error or _holds_tensor(
        error.__cause__ or error.__context__, depth - 1
    )


# `raise B from A` is the same failure as A, and a group is the same as its members. An exception
# that was merely raised while handling another is a failure of its own.
def _is_reported(error: BaseException, depth: int) -> bool:
    if _MARK in vars(error):
        return True
    if depth == 0:
        return False
    if isinstance(error, BaseExceptionGroup):
        return all(_is_reported(member, depth - 1) for member in error.exceptions)
    return error.__cause__ is not None and _is_reported(error.__cause__, depth - 1)


def _mark(error: BaseException, depth: int) -> None:
    # Exceptions take no weak references, and a frozen one takes no setattr.
    vars(error)[_MARK] = True
    if depth == 0:
        return
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            _mark(member, depth - 1)
    elif error.__cause__ is not None:
        _mark(error.__cause__, depth - 1)

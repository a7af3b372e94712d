"""Checks that raise a `Status` with the caller's location, or add it to a validation pass."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tensortap.errors.status import Code, ParserCode, RuntimeCode, Status, StatusError
from tensortap.logs.emit import format_message, of_frame, short_path


@dataclass(slots=True)
class _Pass:
    found: list[Status] = field(default_factory=list)
    is_open: bool = True  # A task that was started in the block may outlive it.


_current: ContextVar[_Pass | None] = ContextVar("tensortap.validation", default=None)


@contextmanager
def collect() -> Iterator[list[Status]]:
    """Within the block, a failed check adds its `Status` to the list and returns False.

    Nothing is raised or reported: the caller decides what to do with the list.
    """
    validation = _Pass()
    token = _current.set(validation)
    try:
        yield validation.found
    finally:
        validation.is_open = False
        _current.reset(token)


def check(
    condition: object,
    description: str,
    /,
    *arguments: object,
    code: Code = RuntimeCode.INVALID_STATE,
) -> bool:
    """Return True if `condition` holds, and else raise `StatusError`, except within `collect`.

    `description` takes `%` arguments, which are formatted only on failure.
    """
    return bool(condition) or _fail(code, description, arguments)


def check_node(
    condition: object,
    description: str,
    /,
    *arguments: object,
    name: str | None = None,
    operator: str | None = None,
    index: int | None = None,
    input_name: str | None = None,
    function_stack: Sequence[str] = (),
    code: Code = ParserCode.INVALID_NODE,
) -> bool:
    """A `check` of a graph's node, or of one of its inputs."""
    return bool(condition) or _fail(
        code,
        description,
        arguments,
        node_name=name,
        operator=operator,
        node_index=index,
        input_name=input_name,
        function_stack=function_stack,
    )


def check_input(
    condition: object,
    description: str,
    /,
    *arguments: object,
    name: str,
    code: Code = RuntimeCode.INVALID_ARGUMENT,
) -> bool:
    """A `check` of a model's input."""
    return bool(condition) or _fail(code, description, arguments, input_name=name)


def _fail(code: Code, description: str, arguments: tuple[object, ...], **subject: Any) -> bool:
    file, line, function = of_frame(sys._getframe(2))
    description = format_message(description, arguments)
    status = Status(
        code, description, file=short_path(file), line=line, function=function, **subject
    )
    validation = _current.get()
    if validation is None or not validation.is_open:
        raise StatusError(status)
    validation.found.append(status)
    return False

"""Wraps a hook or method that others may wrap too, before or after us."""

import functools
from collections.abc import Callable
from typing import Any

_PAST_THE_END = 1_000_000  # So that a traceback shows no line of the other file as ours.


class Patch:
    """While applied, `owner.name(...)` calls `around(earlier, ...)`.

    With `in_file`, the two frames that this adds to a stack pass for frames of that file.
    """

    def __init__(
        self, owner: object, name: str, around: Callable[..., Any], *, in_file: str | None = None
    ) -> None:
        self._owner, self._name, self._around, self._file = owner, name, around, in_file
        self._wrapper: Callable[..., Any] | None = None
        self._earlier: Any = None

    def apply(self) -> None:
        if self._wrapper is not None:
            return
        earlier = self._earlier = getattr(self._owner, self._name)

        @functools.wraps(earlier, updated=())
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if self._wrapper is not wrapper:
                return earlier(*arguments, **keywords)
            return self._around(earlier, *arguments, **keywords)

        if self._file is not None:
            for function in (wrapper, self._around):
                function.__code__ = function.__code__.replace(
                    co_filename=self._file, co_firstlineno=_PAST_THE_END
                )
        self._wrapper = wrapper
        setattr(self._owner, self._name, wrapper)

    def remove(self) -> None:
        """If someone has wrapped ours since, it stays in their chain and only passes calls on."""
        if self._wrapper is not None and getattr(self._owner, self._name) is self._wrapper:
            setattr(self._owner, self._name, self._earlier)
        self._wrapper = self._earlier = None

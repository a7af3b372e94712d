"""Wraps a hook or method that others may wrap too, before or after us."""

import functools
from collections.abc import Callable
from typing import Any


class Patch:
    """While applied, `owner.name(...)` calls `around(earlier, ...)`."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around = owner, name, around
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

        self._wrapper = wrapper
        setattr(self._owner, self._name, wrapper)

    def remove(self) -> None:
        """If someone has wrapped ours since, it stays in their chain and only passes calls on."""
        if self._wrapper is not None and getattr(self._owner, self._name) is self._wrapper:
            setattr(self._owner, self._name, self._earlier)
        self._wrapper = self._earlier = None

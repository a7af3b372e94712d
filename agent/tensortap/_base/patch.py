"""Wraps a function or method of another library, in a way that can be undone."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Self, TypeAlias

from tensortap._base.guard import Guard, guard

_INHERITED = object()


class Observer(NamedTuple):
    """Callbacks that run before and after a patched call, and cannot change it."""

    before: Callable[..., object] | None
    after: Callable[[Any, BaseException | None], object] | None
    guard: Guard


Around: TypeAlias = Callable[..., Any] | Observer


class Patch:
    """While applied, `owner.name(...)` calls `around(earlier, ...)`.

    `owner` is a module, a class or an instance. Others may wrap the same name before or after us.
    A static or class method stays one.
    """

    def __init__(self, owner: object, name: str, around: Around) -> None:
        self._owner, self._name, self._around = owner, name, around
        self._installed: object = None
        self._replaced: object = None
        # Names the wrapper in force. One that named itself would be a cycle that holds the owner.
        self._token: object = None

    def apply(self) -> Self:
        """Raises AttributeError if the owner has no such name. A second call does nothing."""
        if self._installed is not None:
            return self
        owner, name = self._owner, self._name
        found = inspect.getattr_static(owner, name, None) if isinstance(owner, type) else None
        if isinstance(found, staticmethod | classmethod):
            installed: object = type(found)(self._wrap(found.__func__))
        else:
            installed = self._wrap(getattr(owner, name))
        self._replaced = vars(owner).get(name, _INHERITED)
        setattr(owner, name, installed)
        self._installed = installed
        return self

    def remove(self) -> None:
        """If someone has wrapped ours since, it stays in their chain and only passes calls on."""
        if self._installed is not None and vars(self._owner).get(self._name) is self._installed:
            if self._replaced is _INHERITED:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._replaced)
        self._installed = self._replaced = self._token = None

    def _wrap(self, earlier: Callable[..., Any]) -> Any:
        token = self._token = object()
        around = self._around

        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if self._token is not token:
                return earlier(*arguments, **keywords)
            return around(earlier, *arguments, **keywords)  # type: ignore[operator]

        if isinstance(around, Observer):
            wrapper = self._observed(earlier, token, *around)
        functools.update_wrapper(wrapper, earlier, updated=())
        if isinstance(self._owner, ModuleType):  # `os._exit` is `posix._exit`, which is not ours.
            wrapper.__module__ = self._owner.__name__  # Pickle must find this very function.
        return wrapper

    def _observed(
        self,
        earlier: Callable[..., Any],
        token: object,
        before: Callable[..., object] | None,
        after: Callable[[Any, BaseException | None], object] | None,
        guard: Guard,
    ) -> Any:
        """An engine runs ten of these in each step, so they enter the guard only on an error."""

        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if self._token is not token:
                return earlier(*arguments, **keywords)
            if before:
                try:
                    before(*arguments, **keywords)
                except Exception:
                    with guard:
                        raise
            try:
                result = earlier(*arguments, **keywords)
            except BaseException as error:
                if after:
                    with guard:
                        after(None, error)
                raise
            if after:
                try:
                    after(result, None)
                except Exception:
                    with guard:
                        raise
            return result

        return wrapper


class Patches:
    """Patches that are removed together."""

    def __init__(self) -> None:
        self._applied: list[Patch] = []

    def __bool__(self) -> bool:
        return bool(self._applied)

    def add(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._applied.append(Patch(owner, name, around).apply())

    def remove(self) -> None:
        while self._applied:
            self._applied.pop().remove()


def observing(
    *,
    before: Callable[..., object] | None = None,
    after: Callable[[Any, BaseException | None], object] | None = None,
    guard: Guard = guard,
) -> Observer:
    """Return an `around` that leaves the call alone.

    `before` gets the call's arguments, and `after` its result and exception. Both run in `guard`.
    """
    return Observer(before, after, guard)

"""Wraps a function of any kind in an event, as a function of the same kind."""

import contextlib
import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, cast

from tensortap._base import context
from tensortap._base.compiling import is_compiling

Function: TypeAlias = Callable[..., Any]
NewEvent: TypeAlias = Callable[[], AbstractContextManager[object, None]]


def decorate(function: Function, new_event: NewEvent) -> Function:
    if isinstance(function, staticmethod | classmethod):
        return cast(Function, type(function)(decorate(function.__func__, new_event)))
    forms = (function, type(function).__call__)  # An object is of the kind of its __call__.
    if any(map(inspect.isasyncgenfunction, forms)):
        wrap = _async_generator
    elif any(map(inspect.isgeneratorfunction, forms)):
        wrap = _generator
    elif any(map(inspect.iscoroutinefunction, forms)):
        wrap = _coroutine
    else:
        wrap = _function
    return functools.wraps(function)(wrap(function, new_event))


def _function(function: Function, new_event: NewEvent) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return function(*args, **kwargs)
        with new_event():
            return function(*args, **kwargs)

    return call


def _coroutine(function: Function, new_event: NewEvent) -> Function:
    async def call(*args: Any, **kwargs: Any) -> Any:
        with new_event():
            return await function(*args, **kwargs)

    return call


class _Turn:
    """Gives a generator its own open span while it runs, and its consumer's back afterwards.

    Not a Context of its own, which would also part the user's context variables.
    """

    def __init__(self) -> None:
        self._inside = context.variable.get()

    def __enter__(self) -> None:
        self._token = context.variable.set(self._inside)

    def __exit__(self, *error: object) -> None:
        variable = self._token.var
        self._inside = variable.get()
        # The garbage collector may close an abandoned task in someone else's context.
        with contextlib.suppress(ValueError):
            variable.reset(self._token)


class _InTurns:
    """A generator for `yield from`, which passes each of these calls on."""

    def __init__(self, generator: Generator[Any, Any, Any]) -> None:
        self._generator, self._turn = generator, _Turn()

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        with self._turn:
            return self._generator.send(value)

    def throw(self, *error: Any) -> Any:
        with self._turn:
            return self._generator.throw(*error)

    def close(self) -> None:
        with self._turn:
            self._generator.close()


def _generator(function: Function, new_event: NewEvent) -> Function:
    def timed(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with new_event():
            return (yield from function(*args, **kwargs))

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if is_compiling():
            return (yield from function(*args, **kwargs))
        return (yield from _InTurns(timed(*args, **kwargs)))

    return generate


def _async_generator(function: Function, new_event: NewEvent) -> Function:
    async def generate(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        del args, kwargs
        turn, event, step = _Turn(), new_event(), _first_step(generator)
        with turn:
            event.__enter__()
        failure = None
        try:
            while True:
                try:
                    with turn:
                        # In a list, so that this frame does not keep a yielded tensor alive.
                        item = [await step]
                except StopAsyncIteration:
                    return
                try:
                    step = generator.asend((yield item.pop()))
                except GeneratorExit:
                    with turn:
                        await generator.aclose()
                    raise
                except BaseException as error:  # noqa: BLE001 - the generator gets it
                    step = generator.athrow(error)
        except BaseException as error:
            failure = error
            raise
        finally:
            with turn:
                event.__exit__(None, failure, None)
            del failure, step  # Either would make a cycle with the traceback.

    return generate


def _first_step(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Start a generator unseen by the event loop, which would close it and its wrapper at once."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)

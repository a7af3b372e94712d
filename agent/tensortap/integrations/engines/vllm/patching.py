"""Runs our code around vLLM's methods, in a way that survives any change in vLLM."""

import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any

from tensortap._base.guard import count, guard, warn_once
from tensortap._core import checks
from tensortap_proto.fleet_pb2 import Check


class Feature:
    """A part of the plugin that relies on vLLM's private names.

    As a context manager it swallows every error, and says once which name vLLM no longer has.
    `name` is that of its check in the worker's heartbeats.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def works(self) -> None:
        checks.note(self._name)

    def is_off(self, reason: str) -> None:
        """By the user's choice, so with no warning."""
        checks.note(self._name, Check.OFF, reason)

    def is_unavailable(self, reason: str) -> None:
        checks.note(self._name, Check.UNAVAILABLE, reason)
        warn_once(("vllm", reason), f"tensortap's {self._name!r} check is unavailable: {reason}")

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, AttributeError | ImportError | TypeError):
            return guard.__exit__(kind, error, traceback)
        count("vllm.mismatches")
        self.is_unavailable(f"this vLLM is not as tensortap expects: {error}")
        return True

    def wrap(
        self,
        owner: object,
        name: str,
        *,
        before: Callable[..., object] | None = None,
        after: Callable[[Any, BaseException | None], object] | None = None,
    ) -> None:
        """Give `before` each call's arguments, and `after` its result and exception."""
        with self:
            original = getattr(owner, name)

            @functools.wraps(original)
            def wrapper(*arguments: Any, **keywords: Any) -> Any:
                if before:
                    with self:
                        before(*arguments, **keywords)
                try:
                    result = original(*arguments, **keywords)
                except BaseException as error:
                    if after:
                        with self:
                            after(None, error)
                    raise
                if after:
                    with self:
                        after(result, None)
                return result

            setattr(owner, name, wrapper)

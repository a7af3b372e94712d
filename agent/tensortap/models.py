"""This worker's models, by name and version: `load`, `get`, `loaded` and `unload`."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensortap._base import context
from tensortap._base.guard import guard
from tensortap._core.models import (
    DuplicateModelError,
    Model,
    UnknownModelError,
    is_module,
    is_session,
)
from tensortap._core.models import registry as _registry
from tensortap._core.step import ModelKey
from tensortap.profiler.api import event
from tensortap.profiler.event import Event
from tensortap_proto import attributes as names

__all__ = ["DuplicateModelError", "Model", "UnknownModelError", "get", "load", "loaded", "unload"]

_NOT_PLAIN = "a loader must be a plain function; use asyncio.to_thread around load()"


def load(
    name: str,
    source: str | os.PathLike[str] | Callable[[], Any],
    *,
    version: str | None = None,
    providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
    session_options: Any = None,
) -> Model:
    """Load an ONNX file, or call a loader function, and register the result.

    `providers` and `session_options` are those of `onnxruntime.InferenceSession`, for a file.
    Raises DuplicateModelError, or whatever loading raises; then nothing is registered.
    """
    if not (isinstance(name, str) and name):
        raise ValueError(f"a model's name must be text that is not empty, not {name!r}")
    if is_module(source):  # It is callable, but a call would run it.
        raise TypeError("load() takes a path or a function; for a module, pass lambda: module")
    if not callable(source):
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"load() takes a path or a function, not {type(source).__name__}")
    elif providers is not None or session_options is not None:
        raise TypeError("providers and session_options are for a file; a loader sets its own")
    elif inspect.iscoroutinefunction(source):
        raise TypeError(_NOT_PLAIN)

    key = name, _text(version)
    with _registry.reserved(key), _span("model.load", key) as span:
        if callable(source):
            instance = _call(source)
        else:
            from tensortap.integrations.onnxruntime.session import open_session

            span.set_attribute(names.MODEL_PATH, os.fspath(source))
            instance = open_session(source, providers, session_options)
        model = Model(key, instance, release=_follow_session(instance))
        span.set_attributes(
            {names.MODEL_PROVIDERS: model.providers, names.MODEL_OUTPUTS: model.outputs}
        )
        _registry.add(model)
    return model


def get(name: str, version: str | None = None) -> Model:
    """Look a model up. The version may be left out if there is only one.

    Raises UnknownModelError.
    """
    return _registry.find(name, _text(version))


def loaded() -> list[Model]:
    """List the models that are loaded or watched, the earliest first."""
    return _registry.models()


def unload(name: str, version: str | None = None) -> None:
    """Close the watches of a model and let go of it. Raises UnknownModelError, as `get` does.

    Whoever still holds the model can go on using it, and its memory is freed after that.
    """
    taken = _registry.take(name, _text(version))
    with _span("model.unload", taken[0]._key):
        while taken:  # One by one, so that freeing the model is part of the span.
            if release := taken.pop(0)._release:
                with guard:
                    release()


@contextlib.contextmanager
def _span(name: str, key: ModelKey) -> Iterator[Event]:
    token = context.model.set(key)
    try:
        with event("session", name) as span:
            yield span
    finally:
        context.model.reset(token)


def _call(loader: Callable[[], Any]) -> Any:
    from tensortap.integrations.onnxruntime.errors import ErrorScope  # It imports no runtime.

    with ErrorScope():
        instance = loader()
    if instance is None:
        raise TypeError("the loader returned None, not a model")
    if inspect.iscoroutine(instance):
        instance.close()
        raise TypeError(_NOT_PLAIN)
    return instance


def _follow_session(instance: object) -> Callable[[], None] | None:
    if not is_session(instance):
        return None
    from tensortap.integrations.onnxruntime import logs, session

    with guard:
        session.source_of(instance)
    return logs.follow()


def _text(version: object) -> str | None:
    return None if version in (None, "") else str(version)

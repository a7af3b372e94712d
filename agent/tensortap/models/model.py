"""A registered model."""

import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self, TypeAlias

from tensortap._guard import guard
from tensortap.profiler import context
from tensortap.profiler.clock import now_ns
from tensortap_proto import attributes as names

Key: TypeAlias = tuple[str, str | None]  # name and version

# What each open `with` block replaced. Not on the model, which threads and tasks enter at once.
_replaced: ContextVar[tuple[Key | None, ...]] = ContextVar("tensortap.outer_models", default=())


class Model:
    """What `load` and `get` return. All that is recorded in a `with` block over it names it.

    `outputs` and `providers` are an ONNX Runtime session's output names and execution providers.
    A torch module has no outputs, and its providers are the devices that hold its weights.
    """

    def __init__(
        self, key: Key, instance: Any, *, owned: bool, release: Callable[[], None] | None
    ) -> None:
        """`release` runs when it is unloaded. An instance that is not `owned` is held weakly."""
        self.name, self.version = self._key = key
        self.outputs: tuple[str, ...] = ()
        self.providers: tuple[str, ...] = ()
        self._reference = (lambda: instance) if owned else weakref.ref(instance)
        self._owned, self._release = owned, release
        self._since_ns = now_ns()
        self._describe()

    @property
    def instance(self) -> Any:
        """The session or module itself, or whatever else the loader returned."""
        return self._reference()

    def __enter__(self) -> Self:
        _replaced.set((*_replaced.get(), context.model.get()))
        context.model.set(self._key)
        return self

    def __exit__(self, *error: object) -> None:
        if replaced := _replaced.get():  # A generator may be closed in another context.
            _replaced.set(replaced[:-1])
            context.model.set(replaced[-1])

    def __repr__(self) -> str:
        return f"<Model {title(self._key)}>"

    def _describe(self) -> None:
        instance = self.instance
        with guard:
            if is_session(instance):
                self.outputs = tuple(output.name for output in instance.get_outputs())
                self.providers = tuple(instance.get_providers())
            elif is_module(instance):
                devices = {weight.device for weight in instance.parameters()}
                self.providers = tuple(sorted(map(str, devices)))


def title(key: Key) -> str:
    name, version = key
    return repr(name) if version is None else f"{name!r} version {version!r}"


def labels(key: Key | None) -> dict[str, str]:
    """The attributes that name a model."""
    named = zip((names.MODEL_NAME, names.MODEL_VERSION), key or (), strict=False)
    return {name: value for name, value in named if value is not None}


def is_session(instance: object) -> bool:
    runtime = sys.modules.get("onnxruntime")
    return runtime is not None and isinstance(instance, runtime.InferenceSession)


def is_module(instance: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(instance, torch.nn.Module)


def uncompiled(instance: Any) -> Any:
    """The module inside torch.compile's wrapper, or else `instance`."""
    return getattr(instance, "_orig_mod", instance) if is_module(instance) else instance

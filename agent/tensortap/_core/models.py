"""The models that this process holds, by name and version.

Each message is the whole list, so the latest one is the truth, whatever was lost before it.
"""

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeAlias

from tensortap._base import context
from tensortap._base.clock import now_ns
from tensortap._base.forks import reset_in_child
from tensortap._base.guard import guard
from tensortap._base.records import AttributeValue, SpanEvent, SpanRecord
from tensortap._core import agent as _agent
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


_LISTED_OUTPUTS = 64


class Inventory:
    """A source that sends after a change, to each new agent, and regularly while any is loaded."""

    def __init__(self, models: Callable[[], Sequence[Model]]) -> None:
        self._models = models
        self._lock = threading.RLock()
        self._told: _agent.Agent | None = None  # the agent that has had a list, or is owed one
        self._left: _agent.Agent | None = None
        self._listed: list[Key] = []
        self._due = 0.0

    def note_change(self) -> None:
        with self._lock:
            self._told, self._due = _agent.running, 0.0
            _agent.add_source(self)

    def tick(self) -> None:
        with self._lock:
            agent, models = _agent.running, self._models()
            if agent is None or agent is self._left:
                return
            if agent is self._told:
                # A watched model can be collected without a word to the registry.
                changed = [model._key for model in models] != self._listed
                due = changed or time.monotonic() >= self._due
            else:
                due = bool(models)
            if due:
                self._send(agent, models)
            if not models:
                self._told = None
                _agent.remove_source(self)

    def drain(self, deadline: float) -> bool:
        self.tick()
        return True

    def leave(self) -> None:
        """Say that this worker holds nothing, because its agent is about to stop."""
        with self._lock:
            agent = self._left = _agent.running
            if agent and (agent is self._told or self._models()):
                self._send(agent, ())

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def _send(self, agent: _agent.Agent, models: Sequence[Model]) -> None:
        self._told, self._listed = agent, [model._key for model in models]
        self._due = time.monotonic() + names.INVENTORY_SECONDS
        now, events = now_ns(), [_event(model) for model in models]
        attributes = {names.CATEGORY: "session"}
        agent.record_span(SpanRecord(names.INVENTORY_SPAN, now, now, None, attributes, events))


def _event(model: Model) -> SpanEvent:
    attributes: dict[str, AttributeValue] = {**labels(model._key)}
    attributes[names.MODEL_PROVIDERS] = model.providers
    attributes[names.MODEL_OUTPUTS] = model.outputs[:_LISTED_OUTPUTS]
    return SpanEvent(model.name, model._since_ns, attributes)


class DuplicateModelError(ValueError):
    """A model of that name and version is loaded, or is being loaded."""


class UnknownModelError(LookupError):
    """The name and version match no loaded model, or the name alone matches several."""


class Registry:
    """A name and version has at most one load, and any number of watches, such as of replicas.

    The lock is never held while a model loads or is released.
    """

    def __init__(self) -> None:
        self._entries: list[Model] = []
        self._loading: set[Key] = set()
        self._lock = threading.RLock()
        self.inventory = Inventory(self.models)

    def models(self) -> list[Model]:
        """One for each name and version: the loaded one, or else the first that was watched."""
        found: dict[Key, Model] = {}
        for model in self._alive():
            if model._owned or model._key not in found:
                found[model._key] = model
        return list(found.values())

    def find(self, name: str, version: str | None) -> Model:
        models = self.models()
        named = [model for model in models if model.name == name]
        for model in named:
            if model.version == version or (version is None and len(named) == 1):
                return model
        known = ", ".join(title(model._key) for model in named or models) or "none"
        if named and version is None:
            raise UnknownModelError(f"say which version of {name!r}; loaded: {known}")
        raise UnknownModelError(f"no model {title((name, version))}; loaded: {known}")

    def owner_of(self, instance: object) -> Model | None:
        """The load that gave this instance."""
        owners = (model for model in self._alive() if model._owned)
        return next((model for model in owners if uncompiled(model.instance) is instance), None)

    @contextlib.contextmanager
    def reserved(self, key: Key) -> Iterator[None]:
        """Keep other loads of this name and version out."""
        with self._lock:
            if any(model._key == key for model in self._alive()):
                raise DuplicateModelError(
                    f"model {title(key)} is already loaded: unload it, or give another version"
                )
            if key in self._loading:
                raise DuplicateModelError(f"model {title(key)} is already being loaded")
            self._loading.add(key)
        try:
            yield
        finally:
            self._loading.discard(key)

    def add(self, model: Model) -> None:
        with self._lock:
            self._entries = [*self._alive(), model]
        self.inventory.note_change()

    def discard(self, model: Model) -> None:
        with self._lock:
            self._entries = [other for other in self._entries if other is not model]
        self.inventory.note_change()

    def take(self, name: str, version: str | None) -> list[Model]:
        """Remove and return the load and the watches of one model, the latest first."""
        with self._lock:
            key = self.find(name, version)._key
            taken = [model for model in reversed(self._entries) if model._key == key]
            self._entries = [model for model in self._entries if model._key != key]
        self.inventory.note_change()
        return taken

    def describe_again(self, instance: object) -> None:
        """Catch up with a session that has changed its providers."""
        for model in self._alive():
            if model.instance is instance:
                model._describe()
        self.inventory.note_change()

    def _alive(self) -> list[Model]:
        # The list is replaced, never changed, so reading it takes no lock.
        return [model for model in self._entries if model._owned or model.instance is not None]

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._loading.clear()
        self.inventory.after_fork()


registry = Registry()
reset_in_child(registry._after_fork)

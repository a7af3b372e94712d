"""The registry of this process's models, loaded or watched, by name and version.

It outlives agents, since a model may be loaded or watched before `init`. Heartbeats, live settings,
stuck detection and the agent's own thread all find a watch here.
"""

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, Self

from tensortap._base import context
from tensortap._base.clock import now_ns
from tensortap._base.forks import reset_in_child
from tensortap._base.guard import guard
from tensortap._base.records import AttributeValue, SpanEvent, SpanRecord
from tensortap._core import agent
from tensortap._core.agent import beat_soon
from tensortap._core.model_settings import ModuleSettings, of_session
from tensortap._core.step import ModelKey, Step, StepObserver, UsualTime
from tensortap_proto import attributes as names

if TYPE_CHECKING:
    from tensortap_proto import fleet_pb2

# What each open `with` block replaced. Not on the model, which threads and tasks enter at once.
_replaced: ContextVar[tuple[ModelKey | None, ...]] = ContextVar(
    "tensortap.outer_models", default=()
)


class Watched(Protocol):
    """A watch, as the agent's threads see it. No method reaches a device or a module's hooks."""

    dormant: bool  # in a forked child, until it runs a step there
    thread: int | None  # that began the latest step

    @property
    def model(self) -> ModelKey: ...

    @property
    def steps(self) -> int:
        """How many it has begun."""

    def tick(self) -> None:
        """Record what is due, without blocking."""

    def drain(self, deadline: float) -> bool:
        """Record everything by a `time.monotonic` deadline, and return whether that worked."""

    def describe(self, model: "fleet_pb2.Model", *, sent: Container[int]) -> None:
        """Fill in all but the name and version. Leave out the parameters of a digest in `sent`."""

    def checks(self) -> "list[fleet_pb2.Check]":
        """New messages, without their model."""

    def open_steps(self) -> Iterable[Step]:
        """The steps that run now, and those that have ended but whose GPU has yet to finish."""

    def usual_time(self, step: Step) -> UsualTime | None:
        """Of the steps like an open one. None if too few have been timed."""

    def set_probe_depth(self, depth: str | None) -> None:
        """From the next step on, probe "blocks" or "leaves". None goes back to the watch's own."""

    def observe_steps(self, observer: StepObserver | None) -> None:
        """Call `observer` around each step from now on. It may itself call this, with None."""

    def after_fork(self) -> None:
        """In a forked child, forget what the parent will send, and replace locks."""


class Model:
    """What `load` and `get` return. All that is recorded in a `with` block over it names it.

    `name` and `version` are those that it is registered as.
    `outputs` and `providers` are an ONNX Runtime session's output names and execution providers.
    A torch module has no outputs, and its providers are the devices that hold its weights.
    """

    def __init__(
        self,
        key: ModelKey,
        instance: Any,
        *,
        release: Callable[[], None] | None,
        watch: Watched | None = None,
    ) -> None:
        """`release` runs when it is unloaded. The entry of a `watch` holds its instance weakly."""
        self.name, self.version = self._key = key
        self.outputs: tuple[str, ...] = ()
        self.providers: tuple[str, ...] = ()
        self._reference = (lambda: instance) if watch is None else weakref.ref(instance)
        self._watch, self._release = watch, release
        self._settings: Callable[[], dict[str, str]] = dict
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
                self._settings = of_session(instance).copy
            elif is_module(instance):
                devices = {weight.device for weight in instance.parameters()}
                self.providers = tuple(sorted(map(str, devices)))
                self._settings = ModuleSettings(uncompiled(instance)).read


def title(key: ModelKey) -> str:
    name, version = key
    return repr(name) if version is None else f"{name!r} version {version!r}"


def labels(key: ModelKey | None) -> dict[str, str]:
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
    """Sends the `model.inventory` span: after a change, to each new agent, and once a minute.

    Each is the whole list, so the latest is the truth. Unlike a heartbeat, it passes any receiver.
    """

    def __init__(self, models: Callable[[], Sequence[Model]]) -> None:
        self._models = models
        self._lock = threading.RLock()
        self._told: agent.Agent | None = None  # the agent that has had a list, or is owed one
        self._left: agent.Agent | None = None
        self._listed: list[ModelKey] = []
        self._due = 0.0

    def note_change(self) -> None:
        with self._lock:
            self._told, self._due = agent.running, 0.0

    def tick(self) -> None:
        with self._lock:
            running, models = agent.running, self._models()
            if running is None or running is self._left:
                return
            if running is self._told:
                # A watched model can be collected without a word to the registry.
                changed = [model._key for model in models] != self._listed
                due = changed or time.monotonic() >= self._due
            else:
                due = bool(models)
            if due:
                self._send(running, models)
            if not models:
                self._told = None

    def leave(self) -> None:
        """Say that this worker holds nothing, because its agent is about to stop."""
        with self._lock:
            running = self._left = agent.running
            if running and (running is self._told or self._models()):
                self._send(running, ())

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def _send(self, running: agent.Agent, models: Sequence[Model]) -> None:
        self._told, self._listed = running, [model._key for model in models]
        self._due = time.monotonic() + names.INVENTORY_SECONDS
        now, events = now_ns(), [_event(model) for model in models]
        attributes = {names.CATEGORY: "session"}
        running.record_span(SpanRecord(names.INVENTORY_SPAN, now, now, None, attributes, events))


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
        self._loading: set[ModelKey] = set()
        self._lock = threading.RLock()
        self.inventory = Inventory(self._own_models)
        # The steps of the watches that have closed since one was last added. A worker closes its
        # watch on its way out, and its goodbye should still say what it served.
        self._last_closed: dict[ModelKey, int] = {}
        self._inherited = False  # in a forked child that may never be a worker
        self.closed_steps = 0  # of all that have ever closed

    def models(self) -> list[Model]:
        """One for each name and version: the loaded one, or else the first that was watched."""
        found: dict[ModelKey, Model] = {}
        for model in self._alive():
            if model._watch is None or model._key not in found:
                found[model._key] = model
        return list(found.values())

    def watches(self) -> list[Watched]:
        """The open watches whose models are alive."""
        return [model._watch for model in self._alive() if model._watch]

    def settings(self) -> dict[ModelKey, dict[str, str]]:
        """Of each name and version, those on which all its copies agree."""
        found: dict[ModelKey, dict[str, str]] = {}
        for model in self._alive():
            with guard:
                own = model._settings()
                earlier = found.get(model._key, own)
                found[model._key] = {name: own[name] for name, _ in own.items() & earlier.items()}
        return found

    def steps(self) -> int:
        """How many steps all watches have ever begun."""
        return self.closed_steps + sum(watch.steps for watch in self._all_watches())

    def last_served(self) -> dict[ModelKey, int]:
        """The steps of the latest watches, open or not, by model."""
        return self._last_closed | {watch.model: watch.steps for watch in self._all_watches()}

    def requests_in_progress(self) -> list[tuple[str, int, bytes]]:
        """The requests of the steps that are open, as `RequestRecorder.in_progress` lists them."""
        steps = [step for watch in self.watches() for step in watch.open_steps() if not step.ended]
        return [(one, step.start_ns, b"") for step in steps for one in step.distinct_requests()]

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
        owners = (model for model in self._alive() if model._watch is None)
        return next((model for model in owners if uncompiled(model.instance) is instance), None)

    @contextlib.contextmanager
    def reserved(self, key: ModelKey) -> Iterator[None]:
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
            self._entries = [*self._entries, model]
            if model._watch:
                self._last_closed = {}
            self._changed(watches=model._watch is not None)

    def remove(self, models: Sequence[Model]) -> None:
        with self._lock:
            closing = [one._watch for one in self._entries if one in models and one._watch]
            self._entries = [one for one in self._entries if one not in models]
            self._last_closed = self._last_closed | {watch.model: watch.steps for watch in closing}
            self.closed_steps += sum(watch.steps for watch in closing)
            self._changed(watches=bool(closing))

    def take(self, name: str, version: str | None) -> list[Model]:
        """Remove and return the load and the watches of one model, the latest first."""
        with self._lock:
            key = self.find(name, version)._key
            taken = [model for model in reversed(self._entries) if model._key == key]
            self.remove(taken)
        return taken

    def close_orphans(self) -> None:
        """Close the watches whose models are gone. It may call CUDA, so `tick` cannot."""
        for model in self._entries:
            if model.instance is None and model._release:
                model._release()

    def describe_again(self, instance: object) -> None:
        """Catch up with a session that has changed its providers."""
        for model in self._alive():
            if model.instance is instance:
                model._describe()
        self.inventory.note_change()

    def tick(self) -> None:
        for watch in self._all_watches():
            if not watch.dormant:
                with guard:
                    watch.tick()
        with self._lock:
            self.inventory.tick()
            if not self._entries:
                agent.remove_source(self)

    def drain(self, deadline: float) -> bool:
        drained = True
        for watch in self._all_watches():
            finished = False
            with guard:
                finished = watch.drain(deadline)
            drained &= finished
        self.inventory.tick()
        return drained

    def _own_models(self) -> list[Model]:
        """A forked child lists its parent's only once it works. A data loader's never does."""
        if self._inherited and (running := agent.running):
            stepped = not all(watch.dormant for watch in self._all_watches())
            self._inherited = not (stepped or running.pipeline.has_sent)
        return [] if self._inherited else self.models()

    def _changed(self, *, watches: bool) -> None:
        self._inherited = False
        self.inventory.note_change()
        agent.add_source(self)
        if watches:
            beat_soon()

    # The list is replaced, never changed, so reading it takes no lock.
    def _alive(self) -> list[Model]:
        return [model for model in self._entries if model.instance is not None]

    def _all_watches(self) -> list[Watched]:
        """With those whose models are gone, which may still hold a window."""
        return [model._watch for model in self._entries if model._watch]

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._loading.clear()
        self._inherited = bool(self._entries)
        self.inventory.after_fork()
        for watch in self._all_watches():
            watch.after_fork()


registry = Registry()
reset_in_child(registry._after_fork)

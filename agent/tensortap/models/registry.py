"""Which models this process holds."""

import contextlib
import threading
from collections.abc import Iterator

from tensortap._forks import reset_in_child
from tensortap.models.inventory import Inventory
from tensortap.models.model import Key, Model, title, uncompiled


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

"""Puts imports off: our own until their first use, and other libraries' until the program's."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tensortap._base.guard import guard


class LazyExports:
    """The table behind a package's `__getattr__`. `tensortap/__init__.py` fills every one."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._modules: dict[str, str] = {}

    def bind(self, module: str, *names: str) -> None:
        """Take these names from `module`."""
        self._modules.update(dict.fromkeys(names, module))

    def get(self, name: str) -> Any:
        if name not in self._modules:
            package = self._namespace["__name__"]
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = self._namespace[name] = getattr(importlib.import_module(self._modules[name]), name)
        return value


def after_import(name: str, react: Callable[[ModuleType], None]) -> None:
    """Call `react` once the program has imported a module, without importing it."""
    if module := sys.modules.get(name):
        with guard:
            react(module)
    else:
        sys.meta_path.insert(0, _Finder(name, react))


class _Finder:
    def __init__(self, name: str, react: Callable[[ModuleType], None]) -> None:
        self._name, self._react = name, react

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or name in sys.modules:  # The latter is a reload.
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader:
                    spec.loader = _Loader(spec.loader, self._react)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, react: Callable[[ModuleType], None]) -> None:
        self._loader, self._react = loader, react

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # The module never sees this one.
        self._loader.exec_module(module)
        with guard:
            self._react(module)

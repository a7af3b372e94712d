"""Runs a function once the program has imported a module, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tensortap._base.guard import guard


def after_import(name: str, react: Callable[[ModuleType], None]) -> None:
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

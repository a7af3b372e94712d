"""Public names that a package imports at first use, to keep `import tensortap` cheap."""

import importlib
from typing import Any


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

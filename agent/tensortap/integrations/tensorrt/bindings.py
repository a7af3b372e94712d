"""Finds TensorRT. An adapter works only with the package whose interface it derives from."""

import importlib
import importlib.util
import sys
from typing import Any

_PACKAGES = ("tensorrt", "tensorrt_lean", "tensorrt_bindings", "tensorrt_lean_bindings")


def _load() -> Any:
    imported = [name for name in _PACKAGES if name in sys.modules]
    for name in imported or filter(importlib.util.find_spec, _PACKAGES):
        return importlib.import_module(name)
    raise ModuleNotFoundError(
        "tensortap's TensorRT adapters need the tensorrt or tensorrt-lean package", name="tensorrt"
    )


trt: Any = _load()

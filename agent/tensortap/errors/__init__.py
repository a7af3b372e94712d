"""Checks that make a `Status`, its codes, and readable shapes and dtypes for its description."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensortap.errors.checks import check, check_input, check_node, collect
    from tensortap.errors.status import ParserCode, RuntimeCode, format_dtype, format_shape

# Imported at first use, because events and the logger import this package's `failure`.
_LAZY = {
    "ParserCode": "status",
    "RuntimeCode": "status",
    "check": "checks",
    "check_input": "checks",
    "check_node": "checks",
    "collect": "checks",
    "format_dtype": "status",
    "format_shape": "status",
}

__all__ = [
    "ParserCode",
    "RuntimeCode",
    "check",
    "check_input",
    "check_node",
    "collect",
    "format_dtype",
    "format_shape",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    return value

"""Checks that make a `Status`, its codes, and readable shapes and dtypes for its description."""

from tensortap.errors.checks import check, check_input, check_node, collect
from tensortap.errors.status import ParserCode, RuntimeCode, format_dtype, format_shape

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

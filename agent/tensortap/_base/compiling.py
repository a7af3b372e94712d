"""Whether torch.compile is tracing the caller, asked without importing torch."""

import sys
from collections.abc import Callable
from typing import TypeVar

Function = TypeVar("Function", bound=Callable[..., None])


def is_compiling() -> bool:
    # Not torch.compiler.is_compiling: that is true on every thread while any one compiles,
    # which would lose the other threads' records.
    compiler = sys.modules.get("torch.compiler")
    if compiler is None:
        return False
    try:
        return compiler.is_dynamo_compiling()  # type: ignore[no-any-return]
    except AttributeError:  # Another thread is half-way through importing torch.
        return False


def left_out_of_graphs(function: Function) -> Function:
    """Have torch.compile trace nothing in place of `function`, and so guard nothing that it reads.

    The attribute is private to torch, so the function must still ask `is_compiling`.
    """
    vars(function)["_torchdynamo_inline"] = _nothing
    return function


def _nothing(*arguments: object, **keywords: object) -> None:
    pass

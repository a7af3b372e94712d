"""Whether torch.compile is tracing the caller, asked without importing torch."""

import sys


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

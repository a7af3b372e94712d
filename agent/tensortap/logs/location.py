"""Where in the source a record was made."""

import functools
import os
import sys
from types import FrameType
from typing import NamedTuple


class Location(NamedTuple):
    file: str
    line: int = 0  # 0 and "" mean unknown
    function: str = ""


def of_frame(frame: FrameType) -> Location:
    code = frame.f_code
    return _location(
        code.co_filename, frame.f_lineno, frame.f_globals.get("__name__"), code.co_qualname
    )


@functools.lru_cache(maxsize=1024)
def _location(file: str, line: int | None, module: str | None, function: str) -> Location:
    return Location(file, line or 0, f"{module}.{function}" if module else function)


@functools.lru_cache(maxsize=1024)
def short_path(path: str) -> str:
    """Leave out where the code was built or installed: `vllm/engine/core.py`, `executor.cc`."""
    if path.endswith(".py"):
        roots = [os.path.join(root, "") for root in sys.path if isinstance(root, str) and root]
        if holding := [root for root in roots if path.startswith(root)]:
            return path.removeprefix(max(holding, key=len))
    return path.replace("\\", "/").rpartition("/")[2]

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
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_qualname
    function = f"{module}.{function}" if module else function
    return Location(frame.f_code.co_filename, frame.f_lineno or 0, function)


@functools.lru_cache(maxsize=1024)
def short_path(path: str) -> str:
    """Leave out where the code was built or installed: `vllm/engine/core.py`, `executor.cc`."""
    if path.endswith(".py"):
        roots = [os.path.join(root, "") for root in sys.path if isinstance(root, str) and root]
        if holding := [root for root in roots if path.startswith(root)]:
            return path.removeprefix(max(holding, key=len))
    return path.replace("\\", "/").rpartition("/")[2]

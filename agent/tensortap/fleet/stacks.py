"""Threads' stacks as text, and whether one is in a compiler."""

import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import FrameType

# By how their files' paths end or go on. Not Inductor, which also runs what it has compiled.
_COMPILERS = (
    "/torch/_dynamo/convert_frame.py",
    "/torch/utils/cpp_extension.py",
    "/triton/compiler/",
    "/flashinfer/jit/",
    "/numba/core/compiler",
)
_MAX_FRAMES = 64
_MAX_TEXT = 32_000


def of_threads(frames: Mapping[int, FrameType], first: int | None, *, in_step: bool) -> str:
    """The thread `first` leads, and the agent's own are left out."""
    named = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = []
    for ident in sorted(frames, key=lambda ident: (ident != first, ident)):
        name = named.get(ident, str(ident))
        if ident == first or not name.startswith("tensortap"):
            name += " (in the step)" if ident == first and in_step else ""
            stacks.append((name, "".join(traceback.format_stack(frames[ident], _MAX_FRAMES))))
    return joined(stacks)


def joined(stacks: Iterable[tuple[str, str]]) -> str:
    """Takes threads' names and stacks, and shows those with the same stack together."""
    threads: dict[str, list[str]] = defaultdict(list)
    for name, stack in stacks:
        threads[stack].append(name)
    shown = (
        f"Thread {', '.join(alike)} (most recent call last):\n{stack}"
        for stack, alike in threads.items()
    )
    return "\n".join(shown)[:_MAX_TEXT]


def shortened(stacks: str, most: int) -> str:
    """Other threads go first, and then the first one's outer frames."""
    if len(first := stacks.partition("\nThread ")[0]) <= most:
        return stacks[:most]
    heading = first.partition("\n")[0]
    return f"{heading}\n{first[max(first.find('  File ', -most), 0) :][-most:]}"


def is_compiling(frame: FrameType) -> bool:
    return any(is_compiler(each.f_code.co_filename) for each, _ in traceback.walk_stack(frame))


def is_compiler(path: str) -> bool:
    return any(part in path for part in _COMPILERS)

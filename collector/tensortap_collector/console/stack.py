"""Splits a stack so that a page can fold the frames of installed libraries."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

_FRAME = re.compile(r'\s+File "')
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]")
_INNERMOST = 2  # frames that always show, since that is where it failed
_SHORTEST_FOLD = 3


@dataclass(frozen=True, slots=True)
class Entry:
    """A frame with its source lines, or any other line."""

    line: str
    source: str = ""
    is_frame: bool = False


@dataclass(frozen=True, slots=True)
class Run:
    entries: Sequence[Entry]
    folded: bool


def runs(stack: str) -> list[Run]:
    """Every line, in order. Of a stack that is not Python's, nothing is folded."""
    found = []
    for are_frames, group in itertools.groupby(_entries(stack), lambda entry: entry.is_frame):
        entries = list(group)
        outer = entries[:-_INNERMOST] if are_frames else []
        for library, same in itertools.groupby(outer, lambda e: bool(_LIBRARY.search(e.line))):
            frames = list(same)
            found.append(Run(frames, folded=library and len(frames) >= _SHORTEST_FOLD))
        found.append(Run(entries[len(outer) :], folded=False))
    return found


def _entries(stack: str) -> list[Entry]:
    entries: list[Entry] = []
    for line in stack.splitlines():
        if _FRAME.match(line):
            entries.append(Entry(line, is_frame=True))
        elif entries and entries[-1].is_frame and line.startswith("  "):
            frame = entries.pop()
            entries.append(Entry(frame.line, f"{frame.source}{line}\n", is_frame=True))
        else:
            entries.append(Entry(line))
    return entries

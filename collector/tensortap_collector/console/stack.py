"""Divides a traceback into runs of lines, so that a page can fold the libraries' frames."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

_FRAME = re.compile(r'\s+File "')
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]")
_INNERMOST = 2  # frames that always show, since that is where it failed
_SHORTEST_FOLD = 3


@dataclass(frozen=True, slots=True)
class StackEntry:
    """A frame with its source lines, or any other line."""

    line: str
    source: str = ""
    is_frame: bool = False


@dataclass(frozen=True, slots=True)
class Run:
    """Neighbouring entries of a traceback, which are shown or folded together."""

    entries: Sequence[StackEntry]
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


def _entries(stack: str) -> list[StackEntry]:
    entries: list[StackEntry] = []
    for line in stack.splitlines():
        if _FRAME.match(line):
            entries.append(StackEntry(line, is_frame=True))
        elif entries and entries[-1].is_frame and line.startswith("  "):
            frame = entries.pop()
            entries.append(StackEntry(frame.line, f"{frame.source}{line}\n", is_frame=True))
        else:
            entries.append(StackEntry(line))
    return entries

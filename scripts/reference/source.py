"""Reads descriptions out of docstrings and comments."""

import ast
import functools
import inspect
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

ROOT = Path(__file__).parents[2]

_ENTRY = re.compile(r"([\w.]+(?:, [\w.]+)*): (.*)", re.DOTALL)


@dataclass(frozen=True)
class Entry:
    names: list[str]
    text: str


@dataclass(frozen=True)
class Docstring:
    """Paragraphs of prose, and the entries of those that are lines of `name, name: text`."""

    paragraphs: list[str]
    entries: list[Entry]

    @property
    def summary(self) -> str:
        """The first sentence."""
        return re.split(r"(?<=\.) (?=[A-Z`])", self.paragraphs[0])[0] if self.paragraphs else ""


def parse(docstring: str | None) -> Docstring:
    paragraphs, entries = [], []
    for block in filter(None, inspect.cleandoc(docstring or "").split("\n\n")):
        lines = [" ".join(line.split()) for line in re.split(r"\n(?! )", block)]
        matches = [match for line in lines if (match := _ENTRY.fullmatch(line))]
        if len(matches) == len(lines):
            entries += [Entry(match[1].split(", "), match[2]) for match in matches]
        else:
            paragraphs.append(" ".join(lines))
    return Docstring(paragraphs, entries)


@functools.cache
def tree(path: Path) -> ast.Module:
    return ast.parse(path.read_text(encoding="utf-8"))


def comment_on(line: str) -> str:
    return line.partition("  # ")[2].strip()


def members(enum: type[Enum]) -> list[tuple[str, str]]:
    """Each member's value, and the comment beside it."""
    lines = {line.split()[0]: line for line in inspect.getsourcelines(enum)[0] if " = " in line}
    return [(str(member.value), comment_on(lines[member.name])) for member in enum]

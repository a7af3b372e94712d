"""The result of a benchmark, and the table that shows such results."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Result:
    """A cost, alone or beside a peer's from the same run. Less is better."""

    what: str
    unit: str
    ours: float
    peer_name: str = ""
    peer: float | None = None
    target: float | None = None  # the least advantage that we aim for
    _: KW_ONLY
    limit: float | None = None  # the most that ours may be, in its unit
    note: str = ""
    shown_as: Literal["advantage", "overhead", "multiple"] = "advantage"

    @classmethod
    def overhead(
        cls,
        what: str,
        unit: str,
        ours: float,
        peer_name: str,
        peer: float,
        *,
        most: float | None = None,
        note: str = "",
    ) -> "Result":
        """We add to the peer's cost, and aim to add at `most` that fraction."""
        target = None if most is None else 1 / (1 + most)
        return cls(what, unit, ours, peer_name, peer, target, note=note, shown_as="overhead")

    @classmethod
    def multiple(
        cls,
        what: str,
        unit: str,
        ours: float,
        peer_name: str,
        peer: float,
        *,
        most: float | None = None,
        limit: float | None = None,
        note: str = "",
    ) -> "Result":
        """We aim to cost at `most` so many times what the peer does."""
        target = None if most is None else 1 / most
        return cls(
            what, unit, ours, peer_name, peer, target, limit=limit, note=note, shown_as="multiple"
        )

    @property
    def reached(self) -> bool:
        within_limit = self.limit is None or self.ours <= self.limit
        if self.target is None or self.peer is None:
            return within_limit
        return within_limit and self.ours * self.target <= self.peer


def _amount(value: float, unit: str) -> str:
    digits = 0 if value >= 1000 or value == int(value) else 2
    return f"{value:,.{digits}f} {unit}".rstrip()


def _ratio(result: Result, advantage: float) -> str:
    if result.shown_as == "overhead":
        return f"{1 / advantage - 1:+.2%}"
    if result.shown_as == "multiple" or advantage < 1:
        return f"{1 / advantage:.3g}x as much"
    return f"{advantage:.3g}x less"


def _row(result: Result) -> tuple[str, ...]:
    aims = []
    if result.target is not None:
        aims.append(_ratio(result, result.target))
    if result.limit is not None:
        aims.append(f"at most {_amount(result.limit, result.unit)}")
    return (
        result.what,
        _amount(result.ours, result.unit),
        result.peer_name,
        "" if result.peer is None else _amount(result.peer, result.unit),
        _ratio(result, result.peer / result.ours) if result.peer and result.ours else "",
        f"{', '.join(aims)}: {'reached' if result.reached else 'MISSED'}" if aims else "",
    )


def print_table(results: Iterable[Result]) -> None:
    """Print a Markdown table that also lines up in a terminal, and its notes below it."""
    rows = [["what", "tensortap", "beside", "its cost", "ours is", "target"]]
    notes: dict[str, int] = {}
    for result in results:
        what, *rest = _row(result)
        if result.note:
            what += f" [{notes.setdefault(result.note, len(notes) + 1)}]"
        rows.append([what, *rest])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print(f"| {' | '.join(line)} |")
    if notes:
        print("", *(f"{number}. {note}" for note, number in notes.items()), sep="\n")

"""The result of a benchmark beside its peer, and the table that shows such results."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Result:
    """Two costs measured in one run. Less is better."""

    what: str
    unit: str
    ours: float
    peer_name: str
    peer: float
    target: float | None = None  # the least advantage that we aim for
    as_overhead: bool = False

    @classmethod
    def overhead(
        cls, what: str, unit: str, ours: float, peer_name: str, peer: float, *, most: float
    ) -> "Result":
        """We add to the peer's cost, and aim to add at `most` that fraction."""
        return cls(what, unit, ours, peer_name, peer, 1 / (1 + most), as_overhead=True)

    def show(self, advantage: float) -> str:
        return f"{1 / advantage - 1:+.2%} cost" if self.as_overhead else f"{advantage:.3g}x"

    @property
    def advantage(self) -> float:
        """How many times the peer's cost is ours."""
        return self.peer / self.ours

    @property
    def reached(self) -> bool:
        return self.target is None or self.advantage >= self.target


def print_table(results: Iterable[Result]) -> None:
    """Print a Markdown table that also lines up in a terminal."""
    rows = [("what", "tensortap", "peer", "peer's cost", "advantage", "target")]
    for result in results:
        verdict = "reached" if result.reached else "MISSED"
        rows.append(
            (
                result.what,
                f"{result.ours:,.2f} {result.unit}",
                result.peer_name,
                f"{result.peer:,.2f} {result.unit}",
                result.show(result.advantage),
                "" if result.target is None else f"{result.show(result.target)}, {verdict}",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print(f"| {' | '.join(line)} |")

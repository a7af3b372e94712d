"""Everything that commands print goes through here, so that what a worker sent stays text."""

import json
import os
import re
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tensortap_collector import formats
from tensortap_collector.cli.client import Document
from tensortap_collector.formats import printable

_UNLIMITED = 1_000_000
_GAP = 2
_NARROWEST_PROSE = 36


def text(value: object, style: str = "", *, lines: bool = False) -> Text:
    # As a span, so that the style does not spread to what is appended.
    return Text.assemble((printable(value, lines=lines), style))


@dataclass(frozen=True)
class Column:
    """A table's column. Only the last may hold `prose`, which wraps."""

    title: str
    justify: Literal["left", "right"] = "left"
    prose: bool = False


Cell = Text | str | int | None


class Terminal(Console):
    """Standard output. Nothing is cropped, and in a pipe nothing is wrapped either."""

    def __init__(self) -> None:
        super().__init__(markup=False, emoji=False, highlight=False)
        self._columns = self.width if self.is_terminal else _UNLIMITED

    def on_broken_pipe(self) -> None:
        # Python flushes stdout once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(128 + signal.SIGPIPE)

    def write(self, *parts: Cell) -> None:
        """One line, which the terminal wraps itself, so that a copied name stays whole."""
        self.print(Text.assemble(*map(_cell, parts)), soft_wrap=True)

    @property
    def bars(self) -> tuple[str, str]:
        """The characters of a sparkline, from the lowest bar up, and the one for no value."""
        return (":-=+*#", ".") if self.options.ascii_only else ("▁▂▃▄▅▆▇█", "·")

    def heading(self, title: str) -> None:
        self.line()
        self.write(text(title, "bold"))

    def json(self, document: object) -> None:
        # ASCII only, so that C1 controls are escaped too.
        self.out(json.dumps(document, indent=2), highlight=False)

    def json_line(self, document: object) -> None:
        self.out(json.dumps(document), highlight=False)

    def footer(self, name: str, page: Mapping[str, object]) -> None:
        """Say when a list is empty or cut short: on stderr, so that a pipe gets only the rows."""
        if not page[name]:
            print(f"No {name} found.", file=sys.stderr)
        elif page["next_cursor"]:
            print(f"There may be more {name}: filter them, or raise --limit.", file=sys.stderr)

    def fields(self, pairs: Iterable[tuple[str, Cell]], *, indent: int = 0) -> None:
        """Labels and their values, one pair a line. Pairs with an empty value are left out."""
        shown = [(printable(label), value) for label, value in pairs if value not in (None, "")]
        width = max((cell_len(label) for label, _ in shown), default=0) + _GAP
        for label, value in shown:
            self.write(" " * indent, text(label + " " * (width - cell_len(label)), "dim"), value)

    def table(self, columns: Sequence[Column], rows: Iterable[Sequence[Cell]]) -> None:
        """A table whose cells stay whole: ids and names have to survive copying and grep.

        The last column may hold prose. It wraps at spaces, and where there is too little room
        for it, it moves to a line of its own under each row.
        """
        cells = [[text(column.title, "dim") for column in columns]]
        cells += [[_cell(cell) for cell in row] for row in rows]
        if len(cells) == 1:
            return
        widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
        start = sum(widths[:-1]) + _GAP * (len(columns) - 1)
        room = self._columns - start
        longest_word = max(cell_len(word) for row in cells for word in row[-1].plain.split(" "))
        prose = columns[-1].prose and widths[-1] > room
        stacked = prose and room < max(_NARROWEST_PROSE, longest_word)

        for row in cells:
            aligned = list(map(_align, row, columns, widths))
            lead = Text(" " * _GAP).join([*aligned[:-1], Text()])
            if stacked:
                lead.rstrip()
                self.write(lead)
                if row is not cells[0]:
                    self.paragraph(Text(" " * _GAP), row[-1])
            elif prose:
                self.paragraph(lead, row[-1])
            else:
                lead += aligned[-1]
                lead.rstrip()
                self.write(lead)

    def paragraph(self, lead: Text, body: Text, *, then: Text | None = None) -> None:
        """`body` after `lead`, wrapped at spaces. Later lines start with `then`, or with blanks."""
        room = max(self._columns - lead.cell_len, _NARROWEST_PROSE // 2)
        for line in _wrap(body, room):
            line.rstrip()
            self.write(lead, line)
            lead = then or Text(" " * lead.cell_len)


def _align(cell: Text, column: Column, width: int) -> Text:
    padding = " " * (width - cell.cell_len)
    return Text.assemble(*((padding, cell) if column.justify == "right" else (cell, padding)))


def _wrap(body: Text, room: int) -> Iterable[Text]:
    # Rich's own wrapping folds or crops a word that does not fit.
    breaks = [0]
    for word in re.finditer(r"\S+", body.plain):
        if word.start() > breaks[-1] and cell_len(body.plain[breaks[-1] : word.end()]) > room:
            breaks.append(word.start())
    return body.divide(breaks[1:])


def _cell(value: Cell) -> Text:
    if isinstance(value, Text):
        return value
    if value is None:
        return text("-", "dim")
    return text(f"{value:,}" if isinstance(value, int) else value)


UNKNOWN = "-"


def clock(time: str | None, *, timespec: str = "seconds") -> str:
    """An API time in the local zone. The date is left out when it is today's."""
    if time is None:
        return UNKNOWN
    local = datetime.fromisoformat(time).astimezone().replace(tzinfo=None)
    today = local.date() == datetime.now().date()
    return local.time().isoformat(timespec) if today else local.isoformat(" ", timespec)


def age(time: str) -> str:
    return formats.age(time, short=True)


def number(value: float | str | None) -> str:
    if value is None:
        return UNKNOWN
    return value if isinstance(value, str) else f"{value:.4g}"


STATISTICS_COLUMNS = [Column(title, "right") for title in ("MIN", "MAX", "MEAN", "L2NORM")]


def statistics(tensor: Document) -> list[Cell]:
    """The cells under STATISTICS_COLUMNS."""
    return [number(tensor.get(name)) for name in ("min", "max", "mean", "l2norm")]


def non_finite(*tensors: Document) -> Text:
    """Such as "3,072 NaN, 2 +Inf". Empty when every value is finite."""
    counts = {
        label: sum(tensor.get(name) or 0 for tensor in tensors)
        for name, label in (("nan", "NaN"), ("posinf", "+Inf"), ("neginf", "-Inf"))
    }
    return text(", ".join(f"{count:,} {label}" for label, count in counts.items() if count), "red")

"""Counts of spans, log records and data points, and the bar that shows them grow."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from tensortap_collector.formats import counted, printable
from tensortap_collector.otlp.batch import Signal

Show = Callable[[str, int, int | None], None]  # a note, how much is done, and of how much if known


@dataclass(slots=True)
class Tally:
    spans: int = 0
    logs: int = 0
    metric_points: int = 0

    def add(self, signal: Signal, items: int) -> None:
        if signal is Signal.TRACES:
            self.spans += items
        elif signal is Signal.LOGS:
            self.logs += items
        else:
            self.metric_points += items

    @property
    def total(self) -> int:
        return self.spans + self.logs + self.metric_points

    def __str__(self) -> str:
        counts = {"span": self.spans, "log record": self.logs, "data point": self.metric_points}
        parts = [counted(n, noun) for noun, n in counts.items() if n]
        return ", ".join(parts) or "no records"


@contextlib.contextmanager
def progress(title: str, *, hidden: bool = False) -> Iterator[Show]:
    """A bar on stderr, if that is a terminal. It goes away at the end."""
    console = Console(stderr=True)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=hidden or not console.is_terminal,
    ) as bar:
        task = bar.add_task(printable(title), total=None, note="")
        yield lambda note, done, total: bar.update(task, note=note, completed=done, total=total)

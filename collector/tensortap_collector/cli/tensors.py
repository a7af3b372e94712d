"""`tensortap tensors`."""

from collections import defaultdict
from typing import Annotated

import typer
from rich.text import Text

from tensortap_collector import formats
from tensortap_collector.cli import options, output
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.failure import note
from tensortap_collector.cli.output import Cell, Column, Terminal, text
from tensortap_collector.formats import printable
from tensortap_proto.issue_kinds import IssueKind

EXAMPLES = """\
tensortap tensors --model gpt2 --since 15m
tensortap tensors --worker worker-1 --name 'transformer.h.3*' --history
"""

_TREND_WINDOWS = 12
_ISSUES_NAMED = 10
_WORKERS_NAMED = 3

# A worker's layers in execution order, each with its windows from the oldest on.
_Layers = dict[str, list[Document]]


def tensors(
    service: options.Service = None,
    model: options.Model = None,
    version: Annotated[str | None, typer.Option(metavar="TEXT", help="Only this version.")] = None,
    worker: options.Worker = None,
    name: Annotated[
        str | None,
        typer.Option(metavar="PATTERN", help="Only layers that match, such as 'transformer.h.*'."),
    ] = None,
    since: options.Since = None,
    history: Annotated[
        bool, typer.Option("--history", help="Show every window, not the latest and a trend.")
    ] = False,
    limit: options.Limit = 2000,
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """Show each layer's healthy steps over time, and name the issues about the layers."""
    api = Api(url)
    filters = {
        "service": service,
        "model": model,
        "version": version,
        "worker": worker,
        "since": since,
    }
    answer = api.collect("tensors", limit=limit, name=name, **filters)
    terminal = Terminal()
    if as_json:
        terminal.json(answer)
        return
    for position, (title, layers) in enumerate(sorted(_by_worker(answer["tensors"]).items())):
        if position:
            terminal.line()
        latest = max(windows[-1]["time"] for windows in layers.values())
        terminal.write(text(title, "bold"), text(f"  {output.age(latest)}", "dim"))
        (_show_history if history else _show_latest)(terminal, layers)
    terminal.footer("tensors", answer)
    _note_faults(api.get("faults", **filters))


def _note_faults(answer: Document) -> None:
    """Windows hold only healthy steps, so a worker that makes nothing but NaN would look well."""
    anomalies = [one for one in answer["faults"] if one["kind"] == IssueKind.TENSOR]
    differences = [one for one in answer["faults"] if one["kind"] != IssueKind.TENSOR]
    for heading, faults in (
        (
            "only healthy steps are shown here. Those with an anomaly are in these issues:",
            anomalies,
        ),
        ("these weights, canaries or layers still differ:", differences),
    ):
        lines = [_line(one) for one in faults[:_ISSUES_NAMED]]
        if more := len(faults) - len(lines):
            kinds = ",".join(sorted({one["kind"] for one in faults}))
            lines.append(f"and {more:,} more: see `tensortap issues --kind {kinds}`")
        if lines:
            note("\n  ".join([heading, *lines]))


def _line(fault: Document) -> str:
    workers = fault["workers"]
    where = ", ".join(workers)
    if len(workers) > _WORKERS_NAMED:
        where = formats.counted(len(workers), "worker")
    times = f"first {output.age(fault['first_seen'])}, last {output.age(fault['last_seen'])}"
    muted = " (muted)" if fault["status"] == "muted" else ""
    return printable(f"{fault['issue']}  {fault['title']}, on {where}, {times}{muted}")


def _by_worker(rows: list[Document]) -> dict[str, _Layers]:
    groups: dict[str, _Layers] = defaultdict(lambda: defaultdict(list))
    for row in rows:  # The newest window comes first, and so sets the order of the layers.
        version = f" version {row['version']}" if row["version"] else ""
        title = f"{row['model'] or 'tensors'}{version} on {row['worker']} ({row['service']})"
        groups[title][row["name"]].append(row)
    for layers in groups.values():
        for windows in layers.values():
            windows.sort(key=lambda window: window["time"])
    return groups


def _show_latest(terminal: Terminal, layers: _Layers) -> None:
    rows: list[list[Cell]] = []
    for name, windows in layers.items():
        trend = _trend(terminal, windows[-_TREND_WINDOWS:])
        if bad := output.non_finite(*windows):
            trend += text(" ") + bad
        rows.append([name, *output.statistics(windows[-1]), trend])
    terminal.table([Column("LAYER"), *output.STATISTICS_COLUMNS, Column("ABSMAX TREND")], rows)


def _show_history(terminal: Terminal, layers: _Layers) -> None:
    columns = [Column("LAYER"), Column("TIME"), Column("STEPS", "right")]
    terminal.table(
        [*columns, *output.STATISTICS_COLUMNS, Column("")],
        [
            (
                name,
                output.clock(window["time"]),
                window["steps"],
                *output.statistics(window),
                output.non_finite(window),
            )
            for name, windows in layers.items()
            for window in windows
        ],
    )


def _trend(terminal: Terminal, windows: list[Document]) -> Text:
    """A bar for each window. They rise from zero, so that noise does not look like a change."""
    values = [window["absmax"] for window in windows]
    sizes = [abs(value) if isinstance(value, int | float) else None for value in values]
    top = max(filter(None, sizes), default=1)
    bars, empty = terminal.bars
    line = (empty if size is None else bars[round(size / top * (len(bars) - 1))] for size in sizes)
    return Text.assemble(("".join(line), "cyan"))

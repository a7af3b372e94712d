"""`tensortap tensors`."""

from collections import defaultdict
from typing import Annotated

import typer
from rich.text import Text

from tensortap_collector import formats
from tensortap_collector.cli import options, output
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.environment import printable
from tensortap_collector.cli.failure import note
from tensortap_collector.cli.output import Cell, Column, Terminal, text
from tensortap_proto.issue_kinds import IssueKind

EXAMPLES = """\
tensortap tensors --model gpt2 --since 15m
tensortap tensors --worker worker-1 --name 'transformer.h.3*' --history
"""

_BARS = "▁▂▃▄▅▆▇█"
_TREND_WINDOWS = 12
_ISSUES_READ = 10  # Each takes a request.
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
    """Show each layer's healthy steps over time, and name the issues of the other steps."""
    api = Api(url)
    answer = api.collect(
        "tensors",
        limit=limit,
        service=service,
        model=model,
        version=version,
        worker=worker,
        name=name,
        since=since,
    )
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
    _note_anomalies(api, service=service, model=model, worker=worker, since=since)


def _note_anomalies(
    api: Api, *, service: str | None, model: str | None, worker: str | None, since: str | None
) -> None:
    """Windows hold only healthy steps, so a worker that makes nothing but NaN would look well."""
    listed = api.collect(
        "issues",
        limit=_ISSUES_READ,
        kind=IssueKind.TENSOR,
        status="open,regressed",
        service=service,
        since=since,
    )
    issues = (api.get("issues", issue["id"]) for issue in listed["issues"])
    lines = [_line(issue) for issue in issues if _may_concern(issue, model=model, worker=worker)]
    if listed["next_cursor"]:
        lines.append("There may be more: see `tensortap issues --kind tensor`.")
    if lines:
        note("\n  ".join(["steps with an anomaly are in no window, but in these issues:", *lines]))


def _may_concern(issue: Document, *, model: str | None, worker: str | None) -> bool:
    models = {sample["anomaly"]["model"] for sample in issue["samples"] if sample["anomaly"]}
    workers = _workers_of(issue)
    has_unnamed_workers = issue["workers"] > len(workers)
    return model in (None, *models) and (worker in (None, *workers) or has_unnamed_workers)


def _workers_of(issue: Document) -> list[str]:
    return [entry["value"] for entry in issue["breakdowns"].get("worker", {}).get("values", ())]


def _line(issue: Document) -> str:
    workers = _workers_of(issue)
    where = formats.counted(issue["workers"], "worker")
    if 0 < len(workers) <= _WORKERS_NAMED:
        where = ", ".join(workers)
    return printable(
        f"{issue['id']}  {issue['title']}, on {where}, {output.age(issue['last_seen'])}"
    )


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
        trend = _trend(windows[-_TREND_WINDOWS:])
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


def _trend(windows: list[Document]) -> Text:
    """A bar for each window. They rise from zero, so that noise does not look like a change."""
    values = [window["absmax"] for window in windows]
    sizes = [abs(value) if isinstance(value, int | float) else None for value in values]
    top = max(filter(None, sizes), default=1)
    bars = ("·" if size is None else _BARS[round(size / top * (len(_BARS) - 1))] for size in sizes)
    return Text.assemble(("".join(bars), "cyan"))

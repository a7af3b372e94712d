"""`tensortap issues`."""

from typing import Annotated

import typer
from rich.text import Text

from tensortap_collector.cli import formats, options
from tensortap_collector.cli.api import Api, Document
from tensortap_collector.cli.terminal import Cell, Column, Terminal, text

EXAMPLES = """\
tensortap issues
tensortap issues --service llm --json
tensortap issues 5f0c1d2e3a4b6978
"""

_SHOWN_VALUES = 8


def issues(
    issue_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Show this issue in full.")
    ] = None,
    service: options.Service = None,
    limit: options.Limit = 50,
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """List errors and tensor anomalies by cause, or show one."""
    api, terminal = Api(url), Terminal()
    if issue_id:
        answer = api.get("issues", issue_id)
    else:
        answer = api.collect("issues", limit=limit, service=service)

    if as_json:
        terminal.json(answer)
    elif issue_id:
        _show_issue(terminal, answer)
    else:
        _show_list(terminal, answer["issues"])
        terminal.footer("issues", answer)


def _show_list(terminal: Terminal, found: list[Document]) -> None:
    columns = [Column("ID"), Column("SERVICE"), Column("COUNT", "right")]
    columns += [
        Column("WORKERS", "right"),
        Column("LAST SEEN", "right"),
        Column("TITLE", prose=True),
    ]
    rows = [
        (
            text(issue["id"], "cyan"),
            issue["service"],
            issue["count"],
            issue["workers"],
            formats.age(issue["last_seen"]),
            text(issue["title"], "bold"),
        )
        for issue in found
    ]
    terminal.table(columns, rows)


def _show_issue(terminal: Terminal, issue: Document) -> None:
    terminal.write(text(issue["title"], "bold red"))
    times, workers = (
        formats.plural(issue["count"], "time"),
        formats.plural(issue["workers"], "worker"),
    )
    terminal.fields(
        [
            ("issue", f"{issue['id']} ({issue['status']})"),
            ("service", issue["service"]),
            ("seen", f"{times} on {workers}"),
            ("first seen", _when(issue["first_seen"])),
            ("last seen", _when(issue["last_seen"])),
        ]
    )
    if issue["breakdowns"]:
        terminal.heading("Where")
        terminal.fields(
            (name.replace("_", " "), _breakdown(breakdown))
            for name, breakdown in issue["breakdowns"].items()
        )
    if issue["samples"]:
        _show_occurrence(terminal, issue["samples"][0], issue["title"])
    if recent := issue["samples"][1:]:
        _show_recent(terminal, recent)


def _show_recent(terminal: Terminal, samples: list[Document]) -> None:
    layer = ["LAYER"] if samples[0]["anomaly"] else []
    # Each step of a request is an occurrence, and would repeat the row.
    rows = dict.fromkeys(
        (
            formats.clock(sample["time"]),
            sample["worker"],
            *((sample["anomaly"] or {}).get("tensor") for _ in layer),
            sample["trace_id"],
            ", ".join(sample["request_ids"]) or None,
        )
        for sample in samples
    )
    terminal.heading("Recent occurrences")
    terminal.table([Column(name) for name in ("TIME", "WORKER", *layer, "TRACE", "REQUESTS")], rows)


def _show_occurrence(terminal: Terminal, sample: Document, title: str) -> None:
    anomaly = sample["anomaly"] or {}
    message = (sample["error_status"] or {}).get("description") or sample["message"]
    requests = ", ".join(sample["request_ids"])
    if len(sample["request_ids"]) > 1 and anomaly and not anomaly["attributed"]:
        requests += " (all of the step's)"
    terminal.heading("An occurrence")
    terminal.fields(
        [
            ("time", formats.clock(sample["time"], timespec="milliseconds")),
            ("worker", sample["worker"]),
            ("host", sample["host"]),
            ("model", anomaly.get("model")),
            ("version", anomaly.get("version")),
            ("layer", anomaly.get("tensor")),
            *_status_fields(sample["error_status"]),
            ("limit", anomaly.get("limit") and formats.number(anomaly["limit"])),
            ("rows", ", ".join(map(str, anomaly.get("rows") or ()))),
            ("requests", requests),
            ("context", sample["context"]),
            ("trace", sample["trace_id"]),
        ]
    )
    if anomaly:
        _show_layers(terminal, anomaly)
    elif sample["stack"]:
        terminal.heading("Stack")
        terminal.write(text(sample["stack"].rstrip(), lines=True))
    elif message and message not in title:
        terminal.heading("Message")
        terminal.write(text(message, lines=True))


def _status_fields(status: Document | None) -> list[tuple[str, Cell]]:
    if status is None:
        return []
    source = ":".join(str(part) for part in (status["file"], status["line"]) if part)
    return [
        ("code", status["code"]),
        ("node", status["node_name"]),
        ("node index", status["node_index"]),
        ("operator", status["operator"]),
        ("input", status["input_name"]),
        ("functions", " > ".join(status["function_stack"])),
        ("found at", " in ".join(filter(None, (source, status["function"])))),
    ]


def _show_layers(terminal: Terminal, anomaly: Document) -> None:
    def row(tensor: Document, mark: str, style: str) -> list[Cell]:
        name = text(f"{mark} {tensor['name']}", style)
        return [name, *formats.statistics(tensor), formats.non_finite(tensor)]

    rows = [row(tensor, " ", "") for tensor in anomaly["preceding"]]
    if anomaly["statistics"]:
        rows.append(row(anomaly["statistics"], ">", "bold red"))
    terminal.heading("Layers, up to the first bad one")
    terminal.table([Column("  LAYER"), *formats.STATISTICS_COLUMNS, Column("")], rows)


def _breakdown(breakdown: Document) -> Text:
    shown, hidden = breakdown["values"][:_SHOWN_VALUES], breakdown["values"][_SHOWN_VALUES:]
    counts = [(entry["value"], entry["count"]) for entry in shown]
    if others := breakdown["other"] + sum(entry["count"] for entry in hidden):
        counts.append(("others", others))
    return Text(", ").join(text(value) + text(f" ({count:,})", "dim") for value, count in counts)


def _when(time: str) -> str:
    return f"{formats.clock(time)} ({formats.age(time)})"

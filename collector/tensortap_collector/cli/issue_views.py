"""Issues as a terminal shows them."""

from rich.text import Text

from tensortap_collector.cli import formats
from tensortap_collector.cli.api import Document
from tensortap_collector.cli.terminal import Cell, Column, Terminal, text

_SHOWN_VALUES = 8
_SHOWN_LOGS = 10
_BARS = "▁▂▃▄▅▆▇█"
_STATUS_STYLES = {"regressed": "red", "resolved": "green", "muted": "dim"}


def show_list(terminal: Terminal, found: list[Document]) -> None:
    columns = [Column("ID"), Column("SERVICE"), Column("STATUS"), Column("COUNT", "right")]
    columns += [Column("WORKERS", "right"), Column("LAST HOUR"), Column("LAST SEEN", "right")]
    rows = [
        (
            text(issue["id"], "cyan"),
            issue["service"],
            status_of(issue),
            issue["count"],
            issue["workers"],
            _sparkline(terminal, issue["trend"]["counts"], 10),
            formats.age(issue["last_seen"]),
            text(issue["title"], "bold"),
        )
        for issue in found
    ]
    terminal.table([*columns, Column("TITLE", prose=True)], rows)


def show_request(terminal: Terminal, found: list[Document]) -> None:
    columns = [Column(name) for name in ("ID", "TIME", "WORKER", "TRACE")]
    rows = [
        (
            text(issue["id"], "cyan"),
            formats.clock(issue["request"]["time"]),
            issue["request"]["worker"],
            issue["request"]["trace_id"],
            text(issue["title"], "bold"),
        )
        for issue in found
    ]
    terminal.table([*columns, Column("TITLE", prose=True)], rows)


def status_of(issue: Document) -> Text:
    return text(issue["status"], _STATUS_STYLES.get(issue["status"], ""))


def _sparkline(terminal: Terminal, counts: list[int], width: int) -> str:
    size = len(counts) // width
    sums = [sum(counts[at : at + size]) for at in range(0, len(counts), size)]
    bars, empty = (":-=+*#", ".") if terminal.options.ascii_only else (_BARS, "·")
    return "".join(bars[(n * len(bars) - 1) // max(sums)] if n else empty for n in sums)


def show_issue(terminal: Terminal, issue: Document) -> None:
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
            ("last hour", _sparkline(terminal, issue["trend"]["counts"], 30)),
            ("grouped by", issue["grouped_by"]),
        ]
    )
    terminal.heading("Where")
    terminal.fields(
        (name.replace("_", " "), _breakdown(breakdown))
        for name, breakdown in issue["breakdowns"].items()
    )
    terminal.write(text(issue["blame"], "bold" if issue["culprit"] else ""))
    if issue["samples"]:
        _show_occurrence(terminal, issue["samples"][0], issue["title"])
        _show_logs(terminal, issue["samples"])
    if recent := issue["samples"][1:]:
        _show_recent(terminal, recent)


def _show_logs(terminal: Terminal, samples: list[Document]) -> None:
    # The first sample is the oldest, so its logs are the first to be trimmed.
    if sample := next((sample for sample in samples if sample["logs"]), None):
        terminal.heading(f"Logs of {sample['worker']} before {formats.clock(sample['time'])}")
        rows = [
            (formats.clock(log["time"], timespec="milliseconds"), log["severity"], log["message"])
            for log in sample["logs"][-_SHOWN_LOGS:]
        ]
        terminal.table([Column("TIME"), Column("SEVERITY"), Column("MESSAGE", prose=True)], rows)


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
            ("layer" if anomaly else "tensor", sample["tensor"]),
            ("dtype", (anomaly.get("statistics") or {}).get("dtype")),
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

"""One issue in full, as `tensortap issues ID` prints it."""

from collections.abc import Sequence

from rich.text import Text

from tensortap_collector import formats, issue_words
from tensortap_collector.cli import output
from tensortap_collector.cli.client import Document
from tensortap_collector.cli.output import Cell, Column, Terminal, text

_SHOWN_VALUES = 8
_SHOWN_LOGS = 10
_SHOWN_IDS = 5
_TRENDS = {60: "last hour", 3600: "last day", 86400: "last 30 days"}
_OF_A_LAYER = ("canary", "divergence")
_STATUS_STYLES = {"regressed": "red", "resolved": "green", "muted": "dim"}


def status_of(issue: Document) -> Text:
    recovered = ", recovered" if issue["recovered_at"] else ""
    return text(issue["status"] + recovered, _STATUS_STYLES.get(issue["status"], ""))


def sparkline(terminal: Terminal, counts: list[int], width: int) -> str:
    size = len(counts) // width
    sums = [sum(counts[at : at + size]) for at in range(0, len(counts), size)]
    bars, empty = terminal.bars
    return "".join(bars[(n * len(bars) - 1) // max(sums)] if n else empty for n in sums)


def show_issue(terminal: Terminal, issue: Document, period: str | None = None) -> None:
    terminal.write(text(issue["title"], "bold red"))
    times, workers = (
        formats.counted(issue["count"], "time"),
        formats.counted(issue["workers"], "worker"),
    )
    counts = issue["trend"]["counts"]
    requests = issue["requests"]
    terminal.fields(
        [
            ("issue", f"{issue['id']} ({issue['status']})"),
            ("service", issue["service"]),
            ("seen", f"{times} on {workers}"),
            ("per minute", formats.rate(issue["rate"]) if issue["rate"] else None),
            ("affected", formats.counted(requests, "request") if requests else None),
            ("first seen", _when(issue["first_seen"])),
            ("last seen", _when(issue["last_seen"])),
            ("recovered", _when(issue["recovered_at"]) if issue["recovered_at"] else None),
            (
                _TRENDS[issue["trend"]["step_seconds"]],
                sparkline(terminal, counts, min(len(counts), 30)),
            ),
            ("grouped by", issue["grouped_by"]),
        ]
    )
    covers = issue["blame_covers"]
    terminal.heading("Where")
    terminal.fields(
        (name.replace("_", " "), _breakdown(breakdown))
        for name, breakdown in covers["breakdowns"].items()
    )
    terminal.write(text(issue["blame"], "bold" if issue["culprit"] else ""))
    terminal.write(text(issue_words.coverage(covers, period), "dim"))
    if shared := issue["shared_settings"]:
        rows = [(one["name"], one["value"], ", ".join(one["others"])) for one in shared]
        terminal.heading("Settings that set them apart")
        terminal.table([Column(name) for name in ("SETTING", "WITH THE ISSUE", "OTHERS")], rows)
    if (request := issue.get("request")) and not request["kept"]:
        _show_not_kept(terminal, request)
    if others := list(issue["samples"]):
        featured = others.pop(issue["featured_sample"])
        _show_occurrence(terminal, featured, issue)
        # Another worker's steps and logs would pass for those of this occurrence.
        related = [featured, *(one for one in others if one["worker"] == featured["worker"])]
        _show_last_steps(terminal, related)
        _show_logs(terminal, related)
    if others:
        _show_others(terminal, sorted(others, key=lambda one: one["time"], reverse=True))


def _show_not_kept(terminal: Terminal, request: Document) -> None:
    terminal.heading(f"Request {request['id']}")
    if not request["time"]:
        terminal.write("Nothing that is still held links it to this issue.")
        return
    when = output.clock(request["time"], timespec="milliseconds")
    terminal.fields([("time", when), ("worker", request["worker"]), ("trace", request["trace_id"])])
    terminal.write("Its occurrence was not kept. What follows is another.")


def _folded(values: Sequence[object], few: int = _SHOWN_IDS) -> str:
    more = f" and {len(values) - few:,} more (see --json)" if len(values) > few else ""
    return ", ".join(map(str, values[:few])) + more


def _show_last_steps(terminal: Terminal, samples: list[Document]) -> None:
    told = (one for one in samples if one["last_steps"] or one["out_of_memory"])
    if (sample := next(told, None)) is None:
        return
    if oom := sample["out_of_memory"]:
        terminal.heading("Out of memory")
        terminal.write(text(oom["explanation"], "bold"))
        terminal.fields(formats.memory_facts(oom))
    if steps := sample["last_steps"]:
        columns = formats.step_columns(steps)
        columns["Began"] = [output.clock(step["start"], timespec="milliseconds") for step in steps]
        ids = [_folded(step["request_ids"], 8) for step in steps]
        terminal.heading(f"Last steps of {sample['worker']}")
        terminal.table(
            [*(Column(name.upper()) for name in columns), Column("IDS", prose=True)],
            list(zip(*columns.values(), ids, strict=True)),
        )


def _show_logs(terminal: Terminal, samples: list[Document]) -> None:
    # The first sample is the oldest, so its logs are the first to be trimmed.
    if sample := next((sample for sample in samples if sample["logs"]), None):
        terminal.heading(f"Logs of {sample['worker']} before {output.clock(sample['time'])}")
        rows = [
            (output.clock(log["time"], timespec="milliseconds"), log["severity"], log["message"])
            for log in sample["logs"][-_SHOWN_LOGS:]
        ]
        terminal.table([Column("TIME"), Column("SEVERITY"), Column("MESSAGE", prose=True)], rows)
        if earlier := len(sample["logs"]) - len(rows):
            terminal.write(text(f"and {earlier} earlier (see --json)", "dim"))


def _show_others(terminal: Terminal, samples: list[Document]) -> None:
    layer = ["LAYER"] if samples[0]["anomaly"] else []
    # Each step of a request is an occurrence, and would repeat the row.
    rows = dict.fromkeys(
        (
            output.clock(sample["time"]),
            sample["worker"],
            *((sample["anomaly"] or {}).get("tensor") for _ in layer),
            sample["trace_id"],
            _folded(sample["request_ids"], 2) or None,
        )
        for sample in samples
    )
    terminal.heading("Recent occurrences")
    terminal.table([Column(name) for name in ("TIME", "WORKER", *layer, "TRACE", "REQUESTS")], rows)


def _show_occurrence(terminal: Terminal, sample: Document, issue: Document) -> None:
    anomaly = sample["anomaly"] or {}
    message = (sample["error_status"] or {}).get("description") or sample["message"]
    asked = issue["request"]["id"] if issue.get("request", {}).get("kept") else None
    requests = _folded(sorted(sample["request_ids"], key=lambda name: name != asked))
    gpus = [issue_words.gpu_name(gpu) for gpu in sample["gpus"]]
    if len(sample["request_ids"]) > 1 and anomaly and not anomaly["attributed"]:
        requests += " (all of the step's)"
    terminal.heading(f"The occurrence of request {asked}" if asked else "An occurrence")
    terminal.fields(
        [
            ("time", _when(sample["time"], timespec="milliseconds")),
            ("replica", sample["replica"]),
            ("worker", sample["worker"]),
            ("host", sample["host"]),
            ("rank", sample["rank"]),
            ("gpu", ("one of " if len(gpus) > 1 else "") + ", ".join(gpus)),
            ("model", sample["model"]),
            ("version", sample["model_version"]),
            ("layer" if anomaly or issue["kind"] in _OF_A_LAYER else "tensor", sample["tensor"]),
            ("dtype", (anomaly.get("statistics") or {}).get("dtype")),
            *_status_fields(sample["error_status"]),
            ("limit", anomaly.get("limit") and output.number(anomaly["limit"])),
            ("rows", _folded(anomaly.get("rows") or (), 16)),
            ("requests", requests),
            ("context", sample["context"]),
            ("trace", sample["trace_id"]),
        ]
    )
    if anomaly:
        _show_layers(terminal, anomaly)
        if advice := issue_words.advice(sample):
            terminal.write(text(advice, "yellow"))
    elif evidence := issue_words.evidence(issue, sample):
        terminal.heading("What the check found")
        terminal.write(text(evidence, lines=True))
    elif message and message not in issue["title"] and message not in (sample["stack"] or ""):
        terminal.heading("Message")
        terminal.write(text(message, lines=True))
    if sample["stack"] and not anomaly:
        terminal.heading("Stack")
        terminal.write(text(sample["stack"].rstrip(), lines=True))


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
        return [name, *output.statistics(tensor), output.non_finite(tensor)]

    rows = [row(tensor, " ", "") for tensor in anomaly["preceding"]]
    if anomaly["statistics"]:
        rows.append(row(anomaly["statistics"], ">", "bold red"))
    terminal.heading("Layers, up to the first bad one")
    terminal.table([Column("  LAYER"), *output.STATISTICS_COLUMNS, Column("")], rows)


def _breakdown(breakdown: Document) -> Text:
    shown, hidden = breakdown["values"][:_SHOWN_VALUES], breakdown["values"][_SHOWN_VALUES:]
    counts = [(entry["value"], entry["count"]) for entry in shown]
    if others := breakdown["other"] + sum(entry["count"] for entry in hidden):
        counts.append(("others", others))
    return Text(", ").join(text(value) + text(f" ({count:,})", "dim") for value, count in counts)


def _when(time: str, timespec: str = "seconds") -> str:
    return f"{output.clock(time, timespec=timespec)} ({output.age(time)})"

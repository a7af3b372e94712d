"""`tensortap request` and `tensortap requests`."""

from typing import Annotated

import typer
from rich.text import Text

from tensortap_collector import formats
from tensortap_collector.cli import options, output
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.issue import status_of
from tensortap_collector.cli.issues import show_failures
from tensortap_collector.cli.logs import show_logs
from tensortap_collector.cli.output import Column, Terminal, text

REQUEST_EXAMPLES = """\
tensortap request r-81f2
tensortap request chatcmpl-9c1d6a0b2f4e8d37 --json
"""
REQUESTS_EXAMPLES = """\
tensortap requests
tensortap requests --sort slowest --service llm --since 15m
tensortap requests --failed --worker gpu-17:4242
"""

_BAR_WIDTH = 40
_SHOWN_TRACES = 3  # In an engine, each failed step is a trace of its own.
_GLYPHS = {"queue": ".", "prefill": "#", "queue and prefill": "#", "decode": "="}
_STYLES = {"ok": "green", "failed": "red", "interrupted": "red", "unknown": "yellow"}


def request(
    request_id: Annotated[str, typer.Argument(metavar="ID", help="The id that the client knows.")],
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """Show all that is known of a request, healthy or not."""
    found, terminal = Api(url).request(request_id), Terminal()
    if as_json:
        terminal.json(found)
        return
    terminal.write(text(found["id"], "bold"))
    terminal.write(_outcome(found), f": {found['verdict']}.")
    for note in found["notes"]:
        terminal.write(text(f"{note}.", "yellow"))
    traces = found["trace_ids"]
    more = len(traces) - _SHOWN_TRACES
    terminal.fields(
        [
            ("also known as", ", ".join(one for one in found["ids"] if one != found["id"])),
            ("model", ", ".join(found["models"])),
            ("started", output.clock(found["start"], timespec="milliseconds")),
            ("duration", _seconds(found["duration_seconds"])),
            ("in queue", _seconds(found["queue_seconds"])),
            ("first token", _seconds(found["first_token_seconds"])),
            ("input tokens", found["input_tokens"]),
            ("cached tokens", found["cached_tokens"]),
            ("output tokens", found["output_tokens"]),
            ("preemptions", found["preemptions"]),
            ("finish reason", found["finish_reason"]),
            *(
                (label.lower(), f"{value} ({detail})" if detail else value)
                for label, value, detail in formats.answer_facts(found["answer"])
            ),
            ("steps", found["steps"]),
            ("batch size", _batch_size(found)),
            *(("trace", one) for one in traces[:_SHOWN_TRACES]),
            ("", text(f"and {more:,} more (see --json)", "dim") if more > 0 else None),
        ]
    )
    _show_timeline(terminal, found)
    _show_workers(terminal, found["by_worker"])
    _show_issues(terminal, found)
    if found["logs"]:
        terminal.heading("Logs")
        show_logs(terminal, found["logs"])


def requests(
    sort: Annotated[str, typer.Option(metavar="ORDER", help="recent or slowest.")] = "recent",
    outcome: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Of ok, failed, running, interrupted and unknown."),
    ] = None,
    failed: Annotated[bool, typer.Option("--failed", help="The same as --outcome failed.")] = False,
    service: options.Service = None,
    worker: options.Worker = None,
    since: options.Since = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="AGE", callback=options.moment, help="Only until an age or a time."),
    ] = None,
    limit: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="Fetch at most this many.")
    ] = 50,
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """List the most recent or the slowest requests."""
    terminal = Terminal()
    answer = Api(url).get(
        "requests",
        sort=sort,
        outcome=f"failed,{outcome or ''}" if failed else outcome,
        service=service,
        worker=worker,
        since=since,
        until=until,
        limit=limit,
    )
    if as_json:
        terminal.json(answer)
        return
    columns = [Column("ID"), Column("OUTCOME"), Column("STARTED"), Column("DURATION", "right")]
    rows = [
        (
            text(one["id"], "cyan"),
            _outcome(one),
            output.clock(one["start"]),
            _seconds(one["duration_seconds"]),
            _seconds(one["queue_seconds"]),
            _seconds(one["first_token_seconds"]),
            one["steps"],
            one["first_issue"] and one["first_issue"]["id"],
            ", ".join(one["workers"]),
        )
        for one in answer["requests"]
    ]
    columns += [Column(name, "right") for name in ("QUEUE", "FIRST TOKEN", "STEPS")]
    terminal.table([*columns, Column("ISSUE"), Column("WORKERS", prose=True)], rows)
    terminal.footer("requests", {**answer, "next_cursor": answer["more"]})
    for note in answer["notes"]:
        typer.echo(f"{formats.printable(note)}.", err=True)


def _show_timeline(terminal: Terminal, found: Document) -> None:
    if found["duration_seconds"] is None:
        return
    length = found["duration_seconds"] or 1e-6
    terminal.heading("Timeline (. queue  # prefill  | first token  = decode  - active  X failure)")
    rows = [
        (_lane(one), _bar(one["timeline"], length), _in_words(one, found["stalls"]))
        for one in found["by_worker"]
    ]
    axis = f"0{_seconds(length):>{_BAR_WIDTH - 1}}"
    terminal.table([Column("WORKER"), Column(axis), Column("PHASES", prose=True)], rows)


def _lane(activity: Document) -> Text:
    """By the id that other tables show and other commands take, with its part in the replica."""
    worker, name = activity["worker"], activity["name"]
    part = f" ({name.rpartition('/')[2]})" if name != worker else ""
    return text(worker, "cyan") + text(part, "dim")


def _bar(timeline: Document, length: float) -> str:
    def column(at: float) -> int:
        return min(max(int(_BAR_WIDTH * at / length), 0), _BAR_WIDTH - 1)

    cells = [" "] * _BAR_WIDTH
    for phase in timeline["phases"]:
        for at in range(column(phase["at"]), column(phase["at"] + phase["seconds"]) + 1):
            cells[at] = _GLYPHS.get(phase["name"], "-")
    for at in timeline["first_tokens"]:
        cells[column(at)] = "|"
    for failure in timeline["failures"]:
        cells[column(failure["at"])] = "X"
    return "".join(cells)


def _in_words(activity: Document, stalls: list[Document]) -> str:
    timeline = activity["timeline"]
    words = [f"{name} {_seconds(seconds)}" for name, seconds in formats.phase_totals(timeline)]
    words += (
        f"lost {_seconds(one['seconds'])} to {one['description']}"
        for one in stalls
        if one["worker"] == activity["worker"]
    )
    words += (f"failed at {_seconds(one['at'])}" for one in timeline["failures"])
    return ", ".join(words)


def _show_workers(terminal: Terminal, activities: list[Document]) -> None:
    columns = [Column(name) for name in ("WORKER", "SERVICE", "RANK", "GPU", "STATE", "STARTED")]
    columns += [Column("DURATION", "right"), Column("STEPS", "right"), Column("BATCH SIZE")]
    rows = [
        (
            text(activity["worker"], "cyan"),
            *(activity[name] for name in ("service", "rank", "gpu", "state")),
            output.clock(activity["start"], timespec="milliseconds"),
            _seconds(activity["duration_seconds"]),
            activity["steps"],
            _batch_size(activity),
        )
        for activity in activities
    ]
    terminal.heading("Workers")
    terminal.table(columns, rows)


def _show_issues(terminal: Terminal, found: Document) -> None:
    if found["issues"]:
        terminal.heading("Its failures" if found["outcome"] == "failed" else "Its issues")
        show_failures(terminal, found["issues"])
        if not all(issue["request"]["attributed"] for issue in found["issues"]):
            terminal.write("It shared a failed step, and its own rows may have been unaffected.")
    if found["worker_issues"]:
        terminal.heading("Other issues open on its workers then")
        rows = [
            (text(one["id"], "cyan"), status_of(one), ", ".join(one["on_workers"]), one["title"])
            for one in found["worker_issues"]
        ]
        columns = [Column(name) for name in ("ID", "STATUS", "WORKERS")]
        terminal.table([*columns, Column("TITLE", prose=True)], rows)


def _outcome(found: Document) -> Text:
    return text(found["outcome"], _STYLES.get(found["outcome"], ""))


def _seconds(seconds: float | None) -> str | None:
    return None if seconds is None else formats.duration(round(seconds * 1e9))


def _batch_size(found: Document) -> str | None:
    if not (size := found["batch_size"]):
        return None
    varied = f"{size['mean']:g} on average, at most " if size["mean"] != size["max"] else ""
    return f"{varied}{size['max']:,}"

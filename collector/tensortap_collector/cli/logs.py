"""`tensortap logs`."""

import itertools
from collections.abc import Iterable
from typing import Annotated

import typer
from rich.text import Text

from tensortap_collector.cli import formats, options
from tensortap_collector.cli.api import Api, Document
from tensortap_collector.cli.follow import Follower
from tensortap_collector.cli.terminal import Column, Terminal, text
from tensortap_proto import attributes

EXAMPLES = """\
tensortap logs --severity warning --since 15m
tensortap logs --worker gpu-17:4242 --text "out of memory"
tensortap logs --follow --service llm
tensortap logs --trace 5b8efff798038103d269b633813fc60c
"""

_STYLES = {"verbose": "dim", "warning": "yellow", "error": "red", "fatal": "bold red"}


def logs(
    service: options.Service = None,
    worker: options.Worker = None,
    severity: Annotated[
        str | None,
        typer.Option(metavar="LEVEL", help="At least verbose, info, warning, error or fatal."),
    ] = None,
    trace: Annotated[str | None, typer.Option(metavar="ID", help="Only this trace.")] = None,
    contains: Annotated[
        str | None,
        typer.Option("--text", metavar="TEXT", help="Only messages with this, in any case."),
    ] = None,
    since: options.Since = None,
    follow: Annotated[
        bool,
        typer.Option(
            "--follow", "-f", help="Go on showing new records. With --json, one object a line."
        ),
    ] = False,
    limit: options.Limit = 100,
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """Show the latest log records, the newest last."""
    api, terminal = Api(url), Terminal()
    filters = {
        "service": service,
        "worker": worker,
        "severity": severity,
        "trace": trace,
        "text": contains,
    }
    if follow:
        follower = Follower(api, filters)
        first = follower.start(limit=limit, since=since)
        _stream(terminal, itertools.chain([first], follower), as_json=as_json)
        return
    answer = api.collect("logs", limit=limit, since=since, **filters)
    if as_json:
        terminal.json(answer)
        return
    terminal.table(
        [Column("TIME"), Column("LEVEL"), Column("WORKER"), Column("MESSAGE", prose=True)],
        map(_row, reversed(answer["logs"])),
    )
    terminal.footer("logs", answer)


def _stream(terminal: Terminal, polls: Iterable[list[Document]], *, as_json: bool) -> None:
    widths = [0, len("warning"), 0]  # They only grow, so that the columns settle.
    for records in polls:
        if as_json:
            for record in records:
                terminal.json_line(record)
            continue
        rows = list(map(_row, records))
        widths = [
            max([width, *(row[n].cell_len for row in rows)]) for n, width in enumerate(widths)
        ]
        for *lead, message in rows:
            for cell, width in zip(lead, widths, strict=True):
                cell.pad_right(width - cell.cell_len + 2)
            terminal.write(*lead, message)


def _row(record: Document) -> list[Text]:
    return [
        text(formats.clock(record["time"], timespec="milliseconds")),
        text(record["severity"] or formats.UNKNOWN, _STYLES.get(record["severity"], "")),
        text(record["worker"] or formats.UNKNOWN),
        _message(record),
    ]


def _message(record: Document) -> Text:
    """The logger, the message with its exception, and the request."""
    details = record["attributes"]
    message = text(record["message"] or "")
    if record["logger"]:
        message = Text.assemble(text(f"{record['logger']}: ", "dim"), message)
    exception = details.get(attributes.EXCEPTION_MESSAGE)
    if exception and str(exception) not in (record["message"] or ""):
        message += text(f" {details.get(attributes.EXCEPTION_TYPE, 'error')}: {exception}", "red")
    if request := details.get(attributes.REQUEST_ID):
        message += text(f" request={request}", "dim")
    return message

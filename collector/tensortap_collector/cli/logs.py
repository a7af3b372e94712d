"""`tensortap logs`."""

from typing import Annotated

import typer
from rich.text import Text

from tensortap_collector.cli import formats, options
from tensortap_collector.cli.api import Api, Document
from tensortap_collector.cli.terminal import Column, Terminal, text
from tensortap_proto import attributes

EXAMPLES = """\
tensortap logs --severity warning --since 15m
tensortap logs --worker gpu-17:4242 --text "out of memory"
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
    limit: options.Limit = 100,
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """Show the latest log records, the newest last."""
    answer = Api(url).collect(
        "logs",
        limit=limit,
        service=service,
        worker=worker,
        severity=severity,
        trace=trace,
        text=contains,
        since=since,
    )
    terminal = Terminal()
    if as_json:
        terminal.json(answer)
        return
    terminal.table(
        [Column("TIME"), Column("LEVEL"), Column("WORKER"), Column("MESSAGE", prose=True)],
        [
            (
                formats.clock(record["time"], timespec="milliseconds"),
                text(record["severity"] or formats.UNKNOWN, _STYLES.get(record["severity"], "")),
                record["worker"],
                _message(record),
            )
            for record in reversed(answer["logs"])
        ],
    )
    terminal.footer("logs", answer)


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

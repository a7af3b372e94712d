"""`tensortap logs`."""

import itertools
import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated

import typer
from rich.text import Text

from tensortap_collector.cli import options, output
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.failure import Exit, Failure, note
from tensortap_collector.cli.output import Column, Terminal, text
from tensortap_proto import attributes

_POLL_SECONDS = 1.0


class Follower:
    """Follows log records by their arrival, whatever their own times."""

    def __init__(self, api: Api, filters: Mapping[str, str | None]) -> None:
        self._api, self._filters = api, filters
        self._cursor: str | None = None
        self._is_behind = False
        self._shown: Counter[str] = Counter()  # by `start`; counted, since records can be equal

    def start(self, *, limit: int, since: str | None) -> list[Document]:
        """The latest records so far, the oldest first."""
        self.poll()  # First, so that nothing arrives unseen in between.
        latest = self._api.collect("logs", limit=limit, since=since, **self._filters)["logs"]
        self._shown = Counter(map(json.dumps, latest))
        return list(reversed(latest))

    def __iter__(self) -> Iterator[list[Document]]:
        """What each poll brings, for ever. It outlasts a restart of the collector or Redis."""
        is_reachable = True
        while True:
            time.sleep(0 if self._is_behind and is_reachable else _POLL_SECONDS)
            try:
                records = self.poll()
            except Failure as failure:
                if failure.exit_code != Exit.UNREACHABLE:
                    raise
                if is_reachable:
                    note(f"{failure.message.rstrip('.')}. Trying again until it answers.")
                is_reachable = False
                continue
            if not is_reachable:
                note("the collector answers again")
            is_reachable = True
            yield records

    def poll(self) -> list[Document]:
        """The next records that have arrived, the oldest first."""
        page = self._api.get("logs", "new", cursor=self._cursor, **self._filters)
        self._cursor, self._is_behind = page["next_cursor"], page["more"]
        if page["missed"]:
            note(f"up to {page['missed']:,} records left the collector before they could be shown")
        records = [record for record in page["logs"] if not self._was_shown(record)]
        if not self._is_behind:
            self._shown.clear()
        return records

    def _was_shown(self, record: Document) -> bool:
        if not (self._shown and self._shown[key := json.dumps(record)]):
            return False
        self._shown[key] -= 1
        return True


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
    show_logs(terminal, reversed(answer["logs"]))
    terminal.footer("logs", answer)


def show_logs(terminal: Terminal, records: Iterable[Document]) -> None:
    columns = [Column("TIME"), Column("LEVEL"), Column("WORKER"), Column("MESSAGE", prose=True)]
    terminal.table(columns, map(_row, records))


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
        text(output.clock(record["time"], timespec="milliseconds")),
        text(record["severity"] or output.UNKNOWN, _STYLES.get(record["severity"], "")),
        text(record["worker"] or output.UNKNOWN),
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

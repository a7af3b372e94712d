"""`tensortap logs` and `trace`."""

import itertools
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated

import typer
from rich.text import Text

from tensortap_collector import formats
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


LOGS_EXAMPLES = """\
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


TRACE_EXAMPLES = """\
tensortap trace 5b8efff798038103d269b633813fc60c
tensortap trace 5b8efff798038103d269b633813fc60c --json > trace.json
"""

_STATUS_ERROR = 2
_DEEPEST_INDENT = 60


@dataclass(frozen=True)
class _Span:
    id: str
    parent: str
    name: str
    start: int
    end: int
    worker: str
    request: str
    failure: str


def trace(
    trace_id: Annotated[str, typer.Argument(metavar="ID", help="32 hex digits.")],
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """Show a trace as a tree, with durations and failures."""
    groups, terminal = Api(url).trace(trace_id), Terminal()
    if as_json:
        terminal.json({"resourceSpans": list(groups)})
        return

    spans = sorted(_spans(groups), key=lambda span: (span.start, -span.end))
    terminal.write(text(f"{'START':>10}  {'DURATION':>10}  SPAN", "dim"))
    requests: dict[str, str] = {}  # each span's, be it its own or an ancestor's
    for span, parent, branch in _tree(spans):
        offset, length = span.start - spans[0].start, span.end - span.start
        lead = text(f"{formats.duration(offset) if offset else '0':>10}  ", "dim")
        lead = Text.assemble(lead, f"{formats.duration(length):>10}  ", text(branch, "dim"))
        label = Text.assemble(text(span.name, "bold"))
        if parent is None or span.worker != parent.worker:
            label += text(f"  {span.worker}", "cyan")
        inherited = requests.get(span.parent, "")
        requests[span.id] = span.request or inherited
        if requests[span.id] != inherited:
            label += text(f"  request={span.request}", "cyan")
        if span.failure:
            label += text(f"  ✗ {span.failure}", "red")
        guides = branch.replace("├─", "│ ").replace("└─", "  ")
        terminal.paragraph(
            lead, label, then=text(" " * (lead.cell_len - len(branch)) + guides, "dim")
        )


def _tree(spans: list[_Span]) -> Iterator[tuple[_Span, _Span | None, str]]:
    """Every span once, depth first, with its parent and the lines that lead to it."""
    ids = {span.id for span in spans}
    children = defaultdict(list)
    for span in spans:
        children[span.parent].append(span)
    shown: set[_Span] = set()
    # Roots come first. A span whose parent has not arrived is one, and at last so is any in a loop.
    for root in sorted(spans, key=lambda span: span.parent in ids):
        stack: list[tuple[_Span, _Span | None, str, str]] = [(root, None, "", "")]
        while stack:
            span, parent, branch, indent = stack.pop()
            if span in shown:
                continue
            shown.add(span)
            yield span, parent, branch
            indent = indent[:_DEEPEST_INDENT]
            for position, child in enumerate(reversed(children.pop(span.id, []))):
                fork, guide = ("├─ ", "│  ") if position else ("└─ ", "   ")
                stack.append((child, span, indent + fork, indent + guide))


def _spans(groups: Iterable[Document]) -> Iterator[_Span]:
    for group in groups:
        resource = _attributes(group.get("resource", {}))
        origin = resource.get(attributes.SERVICE_INSTANCE_ID) or resource.get(attributes.HOST_NAME)
        worker = "@".join(filter(None, (resource.get(attributes.SERVICE_NAME), origin)))
        for scope in group.get("scopeSpans", ()):
            for span in scope.get("spans", ()):
                yield _Span(
                    id=span.get("spanId", "?"),
                    parent=span.get("parentSpanId", ""),
                    name=span.get("name", ""),
                    start=int(span.get("startTimeUnixNano", 0)),
                    end=int(span.get("endTimeUnixNano", 0)),
                    worker=worker,
                    request=_attributes(span).get(attributes.REQUEST_ID, ""),
                    failure=_failure(span),
                )


def _failure(span: Document) -> str:
    for event in span.get("events", ()):
        if event.get("name") == attributes.EXCEPTION_EVENT:
            details = _attributes(event)
            parts = map(details.get, (attributes.EXCEPTION_TYPE, attributes.EXCEPTION_MESSAGE))
            return ": ".join(filter(None, parts)) or "exception"
    status = span.get("status", {})
    return str(status.get("message") or "failed") if status.get("code") == _STATUS_ERROR else ""


def _attributes(holder: Document) -> dict[str, str]:
    return {
        entry.get("key", ""): str(value)
        for entry in holder.get("attributes", ())
        for value in entry.get("value", {}).values()
    }

"""`tensortap trace`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

import typer
from rich.text import Text

from tensortap_collector import formats
from tensortap_collector.cli import options
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.failure import note
from tensortap_collector.cli.logs import show_logs
from tensortap_collector.cli.output import Column, Terminal, text
from tensortap_proto import attributes

EXAMPLES = """\
tensortap trace 5b8efff798038103d269b633813fc60c
tensortap trace 5b8efff798038103d269b633813fc60c --summary
tensortap trace 5b8efff798038103d269b633813fc60c --json > trace.json
"""

_A_SCREENFUL = 50  # spans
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
    handled: str


def trace(
    trace_id: Annotated[str, typer.Argument(metavar="ID", help="32 hex digits.")],
    summary: Annotated[
        bool,
        typer.Option(
            "--summary", help="Show the slowest span, time by name, failures and logged errors."
        ),
    ] = False,
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """Show a trace as a tree, with durations and failures."""
    api, terminal = Api(url), Terminal()
    if summary:
        answer = api.get("traces", trace_id, "summary")
        if as_json:
            terminal.json(answer)
        else:
            _show_summary(terminal, answer)
        return
    groups = api.trace(trace_id)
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
        elif span.handled:
            label += text(f"  handled {span.handled}", "dim")
        guides = branch.replace("├─", "│ ").replace("└─", "  ")
        terminal.paragraph(
            lead, label, then=text(" " * (lead.cell_len - len(branch)) + guides, "dim")
        )
    if len(spans) > _A_SCREENFUL:
        note(f"--summary shows the slowest of these {len(spans):,} spans, and the time by name")


def _show_summary(terminal: Terminal, summary: Document) -> None:
    counts, slowest, outlier = summary["counts"], summary["slowest"], summary["outlier"]
    services = (f"{one['name']} ({_time(one, 'own')} own)" for one in summary["services"])
    terminal.fields(
        [
            ("Duration", _time(summary, "duration") if counts["spans"] else None),
            ("Spans", f"{counts['spans']:,}, {counts['failed']:,} failed"),
            ("Services", ", ".join(services)),
            ("Slowest span", slowest and _described(slowest)),
            (
                "Slow for its name",
                outlier
                and f"{_described(outlier['longest'])}; the median of {outlier['spans']:,}"
                f" is {_time(outlier, 'median')}",
            ),
            ("Logs", f"{counts['logs']:,}, with {formats.counted(counts['errors'], 'error')}"),
        ]
    )
    if summary["failures"]:
        terminal.heading("Failures")
        terminal.table(
            [Column("SPANS", "right"), Column("DEEPEST"), Column("MESSAGE", prose=True)],
            ((one["spans"], one["deepest"]["name"], one["message"]) for one in summary["failures"]),
        )
    if summary["errors"]:
        terminal.heading("Logged errors")
        show_logs(terminal, summary["errors"])
    if summary["names"]:
        terminal.heading("Time by name")
        figures = ("OWN", "TOTAL", "MEDIAN", "LONGEST", "SPANS", "FAILED")
        terminal.table(
            [*(Column(title, "right") for title in figures), Column("SERVICE"), Column("NAME")],
            (
                (
                    *(_time(one, figure) for figure in ("own", "total", "median")),
                    _time(one["longest"], "duration"),
                    *(one[field] for field in ("spans", "failed", "service", "name")),
                )
                for one in summary["names"]
            ),
        )
    for name in ("failures", "errors", "names"):
        if counts[name] > len(summary[name]):
            note(f"these are the first {len(summary[name]):,} of {counts[name]:,} {name}")
    if not summary["complete"]:
        note("the trace is too large to sum up in full; these figures are of what arrived first")


def _time(holder: Document, name: str) -> str:
    return formats.seconds(holder[f"{name}_seconds"])


def _described(span: Document) -> str:
    return (
        f"{span['name']} ({span['span_id']}) on {span['service']}@{span['worker']}"
        f" at {_time(span, 'start')}: {_time(span, 'duration')}, {_time(span, 'own')} its own"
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
                failure, handled = _outcome(span)
                yield _Span(
                    id=span.get("spanId", "?"),
                    parent=span.get("parentSpanId", ""),
                    name=span.get("name", ""),
                    start=int(span.get("startTimeUnixNano", 0)),
                    end=int(span.get("endTimeUnixNano", 0)),
                    worker=worker,
                    request=_attributes(span).get(attributes.REQUEST_ID, ""),
                    failure=failure,
                    handled=handled,
                )


def _outcome(span: Document) -> tuple[str, str]:
    """Its failure and the exception that it handled, by the collector's own rules."""
    if not (told := {key: span[key] for key in ("events", "status") if span.get(key)}):
        return "", ""
    # These are slow to import, and every command imports this module.
    from opentelemetry.proto.trace.v1.trace_pb2 import Span

    from tensortap_collector.analyze import spans, values
    from tensortap_collector.otlp import json

    events = told.get("events", ())
    told["events"] = [one for one in events if one.get("name") == attributes.EXCEPTION_EVENT]
    parsed = json.from_document(told, Span)
    return spans.failure_of(parsed, values.MAX_STACK), spans.handled_in(parsed, values.MAX_STACK)


def _attributes(holder: Document) -> dict[str, str]:
    return {
        entry.get("key", ""): str(value)
        for entry in holder.get("attributes", ())
        for value in entry.get("value", {}).values()
    }

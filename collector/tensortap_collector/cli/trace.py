"""`tensortap trace`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import typer
from rich.text import Text

from tensortap_collector.cli import formats, options
from tensortap_collector.cli.api import Api, Document
from tensortap_collector.cli.terminal import Terminal, text
from tensortap_proto import attributes

EXAMPLES = """\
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
    answer, terminal = Api(url).get("traces", trace_id), Terminal()
    if as_json:
        terminal.json(answer)
        return

    spans = sorted(_spans(answer), key=lambda span: (span.start, -span.end))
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


def _spans(trace: Document) -> Iterator[_Span]:
    for group in trace["resourceSpans"]:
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

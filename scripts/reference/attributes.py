"""The names on the wire, in the sections that the comments of attributes.py give them."""

import inspect
import itertools
from collections.abc import Iterator

from scripts.reference.markdown import code, table
from scripts.reference.source import comment_on
from tensortap_proto import attributes, request_ids
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.request_records import USAGE_ATTRIBUTES

# Users meet these sections' names in other tools, but have no use for their contents.
_PACKED = ("Request records", "Unsent events")


def page() -> Iterator[str]:
    yield "# Attributes"
    yield "The collector reads these from any SDK. Names are OpenTelemetry's where one exists."
    for block in inspect.getsource(attributes).split("\n\n"):
        lines = block.splitlines()
        if opening := [line[2:] for line in itertools.takewhile(_is_comment, lines)]:
            yield f"## {opening[0]}"
            yield " ".join(opening[1:])
            if opening[0] in _PACKED:
                yield f"Only a collector reads {code(*(name for name, _ in _described(lines)))}."
            else:
                yield table(["name", "holds"], _rows(lines))
    yield "## Requests from other SDKs"
    yield f"A request's id is read from the first of {code(*request_ids.ATTRIBUTES)}."
    usage = sorted(name for name in USAGE_ATTRIBUTES if name.startswith("gen_ai."))
    yield f"Its figures are read from {code(*usage)}."
    yield "## Issue kinds"
    yield f"[Concepts](../concepts.md#the-checks) explains {code(*IssueKind)}."


def _is_comment(line: str) -> bool:
    return line.startswith("# ")


def _rows(lines: list[str]) -> Iterator[tuple[str, str]]:
    """Neighbours whose names say it all share a row."""
    for text, run in itertools.groupby(_described(lines), key=lambda pair: pair[1]):
        yield code(*(name for name, _ in run)), text


def _described(lines: list[str]) -> Iterator[tuple[str, str]]:
    for line in lines:
        constant = line.partition(" = ")[0]
        value = getattr(attributes, constant, None)
        if isinstance(value, dict):
            yield from ((name, "") for name in value.values())
        elif isinstance(value, str) and "." in value:
            yield value, ("a span: " if constant.endswith("_SPAN") else "") + comment_on(line)

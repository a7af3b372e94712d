"""Which occurrences are one issue. Ids are stored, so a change of rules needs a new VERSION."""

import functools
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from tensortap_collector.analyze.causes import Cause, cause_of
from tensortap_collector.analyze.gists import Gist
from tensortap_collector.analyze.values import clip
from tensortap_proto.stored_pb2 import ErrorStatus

VERSION = 1

_MAX_REASON = 600


class Group(NamedTuple):
    issue_id: str
    grouped_by: str  # the same facts, for people to read


def by_cause(service: str, cause: Cause, *, span_name: str = "") -> Group:
    """`span_name` stands in for the stack, for a failed span that has none."""
    # One error arrives under several types, or none, so a type counts only as a last resort.
    error_type = place = ""
    if cause.gist.says_little:
        error_type = re.split(r"\.|::", cause.type)[-1]
        place = cause.place or (span_name and f"span {cause_of('', span_name).gist.statement}")
    return _by_gist(service, cause.gist, error_type, place)


@functools.lru_cache(maxsize=512)
def _by_gist(service: str, gist: Gist, error_type: str, place: str) -> Group:
    return _group(
        ("error", service, gist.library, gist.codes, gist.names, gist.words, error_type, place),
        library=gist.library,
        code=", ".join(gist.codes),
        name=", ".join(gist.names),
        type=error_type,
        place=place,
        message=gist.statement,
    )


def by_status(service: str, status: ErrorStatus) -> Group:
    """Not by node, since a model repeats one fault in each layer, nor by exception type."""
    description = status.description
    # The operator goes too, because a node may be named after it.
    for name in filter(None, (status.node_name, status.input_name, status.operator)):
        description = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "#", description)
    gist = cause_of("", description).gist
    return _group(
        ("status", service, status.code, status.operator, gist.codes, gist.names, gist.words),
        code=", ".join((status.code, *gist.codes)),
        name=", ".join(filter(None, (status.operator, *gist.names))),
        message=gist.statement,
    )


def by_tensor(service: str, model: str, block: str) -> Group:
    """Not by kind: one fault shows as an explosion, an Inf or a NaN, depending on the input."""
    return _group(("tensor", service, model, block), model=model, block=block)


def by_fingerprint(service: str, parts: Sequence[str], *, source: str = "fingerprint") -> Group:
    """A rule and a record that give the same parts give the same issue."""
    return _group(("fingerprint", service, *parts), **{source: ", ".join(parts)})


def overflow_issue_id(service: str) -> str:
    return _issue_id(("overflow", service))


def _group(parts: tuple[object, ...], **reasons: str) -> Group:
    said = "; ".join(f"{name}: {reason}" for name, reason in reasons.items() if reason)
    return Group(_issue_id(parts), clip(said, _MAX_REASON) or "no message, type or stack")


@functools.lru_cache(maxsize=512)
def _issue_id(parts: tuple[object, ...]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([VERSION, *parts]).encode())

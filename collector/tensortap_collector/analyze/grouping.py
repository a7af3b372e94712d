"""Which occurrences are one issue. Ids are stored, so a change of rules needs a new VERSION."""

import functools
import json
import re

import xxhash

from tensortap_proto.stored_pb2 import ErrorStatus

VERSION = 1

# Applied in order. What varies between occurrences of one cause becomes a placeholder.
_RULES = [
    (re.compile(pattern), placeholder)
    for pattern, placeholder in (
        (r"\b[a-z][a-z0-9]{1,15}://[^\s'\"]+", "<url>"),
        (r"(?<![\w/\\])(?:[A-Za-z]:\\|[~.]{0,2}/)[^\s'\",:()]+", "<path>"),
        (r"\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b", "#"),
        (r"\b0[xX][0-9a-fA-F]+\b", "#"),
        (r"\b(?=[a-fA-F]*\d)[0-9a-fA-F]{6,}\b", "#"),
        (r"(?:(?<!\w)[-+])?\d+(?:\.\d+)*(?:[eE][-+]?\d+)?(?: ?(?:[kKMGT]i?B|bytes)\b)?", "#"),
        (r"#(?:(?:, ?|x)#)+", "#"),  # shapes of any rank
        (r"\s+", " "),
    )
]


def error_issue_id(service: str, error_type: str, message: str) -> str:
    return _issue_id("error", service, error_type, _normalise(message))


def status_issue_id(service: str, status: ErrorStatus) -> str:
    """Not by node, since a model repeats one fault in each layer, nor by exception type."""
    description = status.description
    # The operator goes too, because a node may be named after it.
    for name in filter(None, (status.node_name, status.operator)):
        description = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "<node>", description)
    return _issue_id("status", service, status.code, status.operator, _normalise(description))


def tensor_issue_id(service: str, model: str, block: str) -> str:
    """Not by kind: one fault shows as an explosion, an Inf or a NaN, depending on the input."""
    return _issue_id("tensor", service, model, block)


def overflow_issue_id(service: str) -> str:
    return _issue_id("overflow", service)


@functools.lru_cache(maxsize=512)
def _normalise(message: str) -> str:
    for pattern, placeholder in _RULES:
        message = pattern.sub(placeholder, message)
    # Long messages are clipped before their numbers are removed, so their middles differ.
    return message.strip()[:500]


@functools.lru_cache(maxsize=512)
def _issue_id(*parts: str) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([VERSION, *parts]).encode())

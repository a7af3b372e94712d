"""The rows of a `requests.summary` span, and the `gen_ai.*` attributes that fill them.

A row is what one worker has seen of one request since its last row about it, so rows add up.
"""

import enum
import struct
from collections.abc import Mapping
from typing import NamedTuple

from tensortap_proto.attributes import REQUEST_PREEMPTIONS

UNKNOWN = -1

# A row's flags.
RUNNING = 1  # The request had not ended on this worker.
FAILED = 2
TRACES_DROPPED = 4  # It had more traces than a record holds.
UNTIMED = 8  # The row only brings news, such as a failure: its times are not the request's.
STEP_TRACE = 16  # The trace is that of its first step, which other requests share.
UNFINISHED = 32  # Its event was still open when the agent stopped.
FOR_SPAN = 64  # It stands for a span with REQUEST_RECORDED, so its trace must find it too.

# Start and end in Unix nanoseconds; a trace id or zeros; steps, the sum of their batch sizes and
# the largest; the six numbers of `Usage`; the labels of the finish reason and the model; flags;
# `Quality`. A label counts from 1 in REQUESTS_LABELS, and 0 is none.
ROW = struct.Struct("<QQ16sIQIqqqqqqHHBB?HHQIQQ")


class Shape(enum.IntEnum):
    """What an answer's tokens look like. The worse comes later."""

    UNKNOWN = 0
    SHORT = 1  # too short to tell
    VARIED = 2
    LOOPED = 3  # It ends in a loop, as a sound model's answer may.
    COLLAPSED = 4  # It ends in a few tokens, over and over.
    GARBLED = 5  # Its tokens recur as seldom as random ones.


class Quality(NamedTuple):
    """The numbers about a request's answer. The first four are those of its worst sequence."""

    shape: int = Shape.UNKNOWN
    is_excused: bool = False  # by what the client asked for
    loop_tokens: int = 0
    loop_period: int = 0
    entropy_millis: int = 0  # the sum of the samples, in thousandths of a nat
    entropy_samples: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def plus(self, other: "Quality") -> "Quality":
        if self is NO_QUALITY:
            return other
        sums = map(int.__add__, self[4:], other[4:])
        return Quality._make([*max(self[:4], other[:4]), *sums])


NO_QUALITY = Quality()


class Usage(NamedTuple):
    """What an engine says of a request."""

    queue_micros: int = UNKNOWN
    first_token_micros: int = UNKNOWN
    input_tokens: int = UNKNOWN
    output_tokens: int = UNKNOWN
    cached_tokens: int = UNKNOWN  # of the input, from a prefix cache
    preemptions: int = UNKNOWN
    finish_reason: str = ""

    @classmethod
    def of(
        cls,
        queue_seconds: object = None,
        first_token_seconds: object = None,
        input_tokens: object = None,
        output_tokens: object = None,
        finish_reason: object = None,
        cached_tokens: object = None,
        preemptions: object = None,
    ) -> "Usage":
        """A value of the wrong type or out of range is unknown."""
        if isinstance(finish_reason, list | tuple):  # OpenTelemetry has one for each choice.
            finish_reason = finish_reason[0] if finish_reason else None
        return cls(
            _whole(queue_seconds, 10**6),
            _whole(first_token_seconds, 10**6),
            _whole(input_tokens, 1),
            _whole(output_tokens, 1),
            _whole(cached_tokens, 1),
            _whole(preemptions, 1),
            finish_reason[:64] if isinstance(finish_reason, str) else "",
        )

    def updated(self, later: "Usage") -> "Usage":
        """These values, but for those that `later` knows."""
        if self is NO_USAGE:
            return later
        fields = zip(self, later, NO_USAGE, strict=True)
        return Usage._make(old if new == unknown else new for old, new, unknown in fields)


NO_USAGE = Usage()

# For each argument of `Usage.of`: OpenTelemetry's names, then its older ones and vLLM's.
_SOURCES = (
    ("gen_ai.latency.time_in_queue",),
    (
        "gen_ai.server.time_to_first_token",
        "gen_ai.response.time_to_first_chunk",
        "gen_ai.latency.time_to_first_token",
    ),
    ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
    ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
    ("gen_ai.response.finish_reasons", "gen_ai.response.finish_reason"),
    ("gen_ai.usage.cache_read.input_tokens",),
    (REQUEST_PREEMPTIONS,),
)
# The preferred name last, so that its value replaces the others'.
_PLACES = [(name, place) for place, source in enumerate(_SOURCES) for name in reversed(source)]
USAGE_ATTRIBUTES = frozenset(name for source in _SOURCES for name in source)


def usage_in(attributes: Mapping[str, object]) -> Usage:
    found = {place: attributes[name] for name, place in _PLACES if name in attributes}
    return Usage.of(*map(found.get, range(len(_SOURCES))))


def attributes_of(usage: Usage) -> dict[str, object]:
    """What `usage_in` reads back."""
    queue, first_token, input_tokens, output_tokens, cached, preemptions, reason = usage
    values = (
        UNKNOWN if queue == UNKNOWN else queue / 1e6,
        UNKNOWN if first_token == UNKNOWN else first_token / 1e6,
        input_tokens,
        output_tokens,
        (reason,) if reason else UNKNOWN,
        cached,
        preemptions,
    )
    pairs = zip(_SOURCES, values, strict=True)
    return {source[0]: value for source, value in pairs if value != UNKNOWN}


def _whole(value: object, scale: int) -> int:
    if type(value) is int and 0 <= value < 10**9:
        return value * scale
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value < 1e9:
        return UNKNOWN
    return round(value * scale)

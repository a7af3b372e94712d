"""Tells SGLang's schedulers which client's request a sequence belongs to.

Each prompt and sample has an id of its own, often a random one. So the front end puts a label on
the sequence's time stats, in which SGLang carries its own trace context to the schedulers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensortap._base.patch import Patch
from tensortap.engines.engine import Feature

HEALTH_CHECK = "HEALTH_CHECK"  # starts the ids of the requests that `/health` makes

_ATTRIBUTE = "tensortap_label"

_request_ids = Feature("SGLang", "request_ids")


class Label(NamedTuple):
    request_id: str  # as the client knows it
    arrival: float | None = None  # Unix time, on the one sequence whose times are the request's


def install() -> None:
    _request_ids.after_import("sglang.srt.observability.req_time_stats", _carry_labels)


def put(time_stats: Any, label: Label) -> None:
    # A plain tuple, which a process without tensortap can unpickle too.
    setattr(time_stats, _ATTRIBUTE, tuple(label))


def of(sequence: Any) -> Label:
    """The label of a scheduler's `Req`. Without one, its own id is the best that is known."""
    found = getattr(sequence.time_stats, _ATTRIBUTE, None)
    return Label(*found) if found else Label(sequence.rid)


def _carry_labels(module: Any) -> None:
    # A scheduler copies only the attributes that its own stats have.
    setattr(module.ReqTimeStatsBase, _ATTRIBUTE, None)
    Patch(module.APIServerReqTimeStats, "__getstate__", _with_label).apply()


def _with_label(original: Callable[[Any], Any], time_stats: Any) -> Any:
    state = original(time_stats)
    with _request_ids:
        state = state | {_ATTRIBUTE: getattr(time_stats, _ATTRIBUTE)}
    return state

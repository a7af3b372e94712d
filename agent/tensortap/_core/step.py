"""The step: one forward pass of a model, with its requests, rows, phase, load and times."""

import bisect
import itertools
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensortap._base.clock import now_ns
from tensortap._base.context import Parent, current_parent, current_request_id
from tensortap._base.scheduling import ThreadTimes
from tensortap._core.timings import Timer
from tensortap._core.waits import Waits
from tensortap_proto.step_times import Load

ModelKey: TypeAlias = tuple[str, str | None]  # a model's name and version

ALL_ROWS = 2**62  # as a count of live rows: none is padding

_ids = itertools.count(1)


class UsualTime(NamedTuple):
    """How long the steps of one load take, in seconds."""

    typical: float
    longest: float  # that a sound one can be expected to
    is_bound: bool = False  # These are a larger load's, since its own are unknown.


class StepObserver(Protocol):
    """Called around a step on the model's thread, outside compiled code. Neither method raises."""

    def before_step(self, step: "Step") -> None: ...

    def after_step(self) -> None: ...


@dataclass(slots=True, eq=False)
class Pass:
    """A run of a model that skips its own call, as `vae.decode()` does.

    Nothing says when that ends, so each of its parts is a step, which is checked at once.
    """

    runner: object
    request_id: str | None
    modules: set[str] = field(default_factory=set)  # that have run; a repeat begins the next pass
    last: str = ""  # of those
    last_stack: dict[str, bool | None] = field(default_factory=dict)  # and the list that it is in
    checked: bool = True
    # The kind of a part's anomaly, which the later ones inherit.
    spoiled: str | None = None
    # The detection of a NaN in its input, which may only mark a missing value. No layer has run.
    doubted: Any = None


@dataclass(slots=True, eq=False)
class Step:
    """One forward pass.

    An adapter describes it once. Probes, the step's span, stuck detection, profiles and request
    records all read that description. A row is an index of a tensor's first dimension.
    """

    request_ids: tuple[str, ...] = ()  # in the order of rows; an id repeats for each sequence
    row_ends: tuple[int, ...] = ()  # where each request's rows end, if requests have several
    live_rows: int = ALL_ROWS  # the rows from here on are padding
    phase: str | None = None  # one of PHASES, if it is known
    load: int | None = None  # the amount of work, such as tokens; by default the live rows
    sequences: int = 0  # in the batch. For this and the next two, 0 is unknown.
    context: int = 0  # their summed lengths, with this step's tokens
    attended: int = 0  # the sum over sequences of this step's tokens times the length
    shape: Sequence[int] = ()  # of the first input of its latest call
    graph: bool | None = None  # whether it replays a CUDA graph, if an engine says
    queued: int | None = None  # the sequences that an engine has left waiting
    resumed: Sequence[str] = ()  # the requests that it takes up again after a preemption
    kv_cache_usage: float | None = None  # from 0 to 1
    typical: bool = True  # false when its input is known to give unusual statistics
    warmup: bool = False  # it runs on dummy data, so it is never counted or checked
    is_sequel: bool = False  # it checks the late results of a step that its requests have counted
    rows_known: bool = True  # false if the layers may have the requests in another order
    zero_argument: bool = False  # such as an empty mask, so a sound model may give only zeros
    shared_cache: bool = False  # its KV cache is memory that other requests have used

    id: int = 0  # rises within a process
    model: ModelKey | None = None
    parent: Parent | None = None  # the span that it runs in, and so its trace
    start_ns: int = 0
    end_ns: int = 0
    thread: int | None = None  # the one that runs it; None between two calls of an engine
    ended: bool = False  # tasks that began inside it still have it in their context
    failed: bool = False  # an exception ended it
    stuck: bool = False  # it has been open for all of `stuck_step`, which fails a health check
    calls: int = 0  # of the model or its parts. While they come, it is long and not stuck.

    # The rest is the working state of the watch that runs it.
    runner: object = None
    owner: str | None = None  # the module whose plain call opened it, if no `watch.step` did
    call: str | None = None  # the outermost module that is running: the model, or a part of it
    part_of: Pass | None = None
    continues: bool = False  # an earlier step of that pass has been counted
    openers: Sequence[FrameType] = ()  # the code that gave its requests, until the first layer
    outer: "Step | None" = None  # the step of any watch that was open around it
    outer_model: ModelKey | None = None
    observer: StepObserver | None = None
    timed: bool = False  # set as it begins, and cleared by whatever makes its time unusual
    timer: Timer | None = None
    thread_times: ThreadTimes | None = None  # as it began, if it is timed
    waits: Waits | None = None  # if its collectives are measured
    input_size: Load | None = None  # of its calls, if it is timed
    inputs: Any = None  # or else its call's arguments and keywords, to be sized if it hangs
    checked: bool = True  # whether its probes run
    eager: bool = True  # false once a probe came from compiled code
    captured: bool = False  # its probes went into a CUDA graph instead of running
    reached_layers: bool = False  # a layer's probe was launched, and not by graph replay
    tables: dict[Hashable, Any] = field(default_factory=dict)  # each device's tables of records
    # Stand-ins for the caches that the call took or gave, which carry a NaN into later steps.
    state: Sequence[object] = ()

    def start(self) -> None:
        """Take an id, the time and the thread, and the open span and request unless it has them."""
        self.id, self.start_ns, self.thread = next(_ids), now_ns(), get_ident()
        if self.parent is None:
            self.parent = current_parent()
        if not self.request_ids and (request_id := current_request_id()) is not None:
            self.request_ids = (request_id,)
        if self.load is None and self.live_rows != ALL_ROWS:
            self.load = self.live_rows

    def distinct_requests(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.request_ids))

    def requests_in(self, rows: Sequence[int], total: int) -> list[str] | None:
        """Whose `rows` these are, in a tensor with `total` rows; None if that would be a guess."""
        ids = self.request_ids
        if not self.rows_known:
            return None
        if self.row_ends and total >= self.row_ends[-1]:
            owners = [bisect.bisect_right(self.row_ends, row) for row in rows]
        elif len(ids) in (total, min(total, self.live_rows)):
            owners = list(rows)
        else:
            return None
        return [ids[owner] for owner in owners if owner < len(ids)] or None


# The latest step of any watch to begin here, which `observe` joins. It leads to those around it.
innermost: ContextVar[Step | None] = ContextVar("tensortap.step", default=None)

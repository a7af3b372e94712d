"""One step of a model: its requests, and which rows are whose."""

import bisect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensortap._base.clock import now_ns
from tensortap._base.context import Parent, current_parent, current_request_id
from tensortap.tensors.probes.record import ALL_ROWS, LAST_ROW

if TYPE_CHECKING:
    from tensortap._core.watched import StepObserver
    from tensortap.tensors.monitor import Monitor

PHASES = ("prefill", "decode", "mixed")


@dataclass(slots=True, eq=False)
class Step:
    start_ns: int = 0
    end_ns: int = 0
    parent: Parent | None = None
    request_ids: tuple[str, ...] = ()
    live_rows: int = ALL_ROWS
    row_ends: tuple[int, ...] = ()  # where each request's rows end, if requests have several
    phase: str | None = None  # one of PHASES, if it is known
    typical: bool = True  # false when its input is known to give unusual statistics
    checked: bool = True  # false for warm-up, and for steps that sampling leaves out
    eager: bool = True  # false once a probe came from compiled code
    ended: bool = False  # tasks that began inside it still have it in their context
    captured: bool = False  # its probes went into a CUDA graph instead of running
    reached_layers: bool = False  # a layer's probe was launched, and not by graph replay
    owner: str | None = None  # the module whose plain call this is
    thread: int | None = None  # where it began; None for warm-up
    observer: "StepObserver | None" = None
    monitor: "Monitor | None" = None
    outer: "Step | None" = None  # the step of any watch that was open around it
    outer_model: tuple[str, str | None] | None = None
    tables: dict[Hashable, Any] = field(default_factory=dict)  # each device's own business
    # Stand-ins for the caches that the call took or gave, which carry a NaN into later steps.
    state: Sequence[object] = ()

    def start(self) -> None:
        """Take the time, the open event and, unless the step has its own, that event's request."""
        self.start_ns, self.parent = now_ns(), current_parent()
        if not self.request_ids and (request_id := current_request_id()) is not None:
            self.request_ids = (request_id,)

    def requests_in(self, rows: Sequence[int], total: int) -> list[str] | None:
        """Whose `rows` these are, in a tensor with `total` rows; None if that would be a guess."""
        ids = self.request_ids
        if self.row_ends and total >= self.row_ends[-1]:
            owners = [bisect.bisect_right(self.row_ends, row) for row in rows]
        elif len(ids) in (total, min(total, self.live_rows)):
            owners = list(rows)
        else:
            return None
        if rows and rows[-1] == LAST_ROW:
            owners += range(owners[-1], len(ids))
        return [ids[owner] for owner in owners if owner < len(ids)] or None

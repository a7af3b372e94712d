"""Reports a step that stays open too long, with the stack of every thread."""

import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

from tensortap._base import clock
from tensortap._base.records import LogRecord, Severity
from tensortap._core.models import labels, registry
from tensortap._core.step import ModelKey, Step
from tensortap_proto import attributes as names
from tensortap_proto.issue_kinds import IssueKind

# A step that compiles its model may rightly take minutes.
_COMPILERS = ("torch._dynamo.convert_frame", "triton.compiler")
_COMPILING_PATIENCE = 10
_MAX_FRAMES = 64
_MAX_STACKS = 32_000


class StuckSteps:
    """Finds the steps that have been open for `seconds`, and reports each hang once."""

    def __init__(self, seconds: float, report: Callable[[LogRecord], None]) -> None:
        self._seconds, self._report = seconds, report
        self._known: set[int] = set()  # the ids of overdue steps
        self._compiled: set[int] = set()  # those that were seen to compile
        self._quiet_until: dict[int, float] = {}

    def tick(self) -> None:
        now, limit = clock.now_ns(), self._seconds * 1e9
        overdue = {
            step.id: (watch, step)
            for watch in registry.watches()
            for step in watch.open_steps()
            if now - step.start_ns >= limit
        }
        self._known.intersection_update(overdue)
        self._compiled.intersection_update(overdue)
        self._quiet_until = {key: end for key, end in self._quiet_until.items() if end > now}
        for key in sorted(overdue.keys() - self._known):
            watch, step = overdue[key]
            frames = sys._current_frames()
            if not step.ended:
                # An engine has yet to make its next call, or its thread ended without closing it.
                if step.thread is None or step.thread not in frames:
                    continue
                if _is_compiling(frames[step.thread]):
                    self._compiled.add(key)
                if key in self._compiled and now - step.start_ns < _COMPILING_PATIENCE * limit:
                    continue
            self._known.add(key)
            step.stuck = True
            # The steps that queued up behind a stuck one are the same hang.
            if id(watch) not in self._quiet_until:
                self._quiet_until[id(watch)] = now + limit
                self._report(_record(watch.model, step, now, frames))


def _record(model: ModelKey, step: Step, now: int, frames: dict[int, FrameType]) -> LogRecord:
    name, seconds = model[0], (now - step.start_ns) / 1e9
    what = "its GPU has not finished it" if step.ended else "it has not ended"
    attributes: dict[str, Any] = {
        names.CATEGORY: "tensortap",
        names.FINGERPRINT: (IssueKind.STUCK.value, name),
        names.ISSUE_KIND: IssueKind.STUCK.value,
        names.EXCEPTION_STACKTRACE: _stacks(frames, None if step.ended else step.thread),
        **labels(model),
    }
    if step.request_ids:
        attributes[names.REQUEST_ID] = step.distinct_requests()
    title = f"A step of {name} is stuck: {what} after {seconds:.0f} s"
    return LogRecord(now, Severity.ERROR, title, attributes, step.parent)


def _stacks(frames: dict[int, FrameType], stuck: int | None) -> str:
    """The stuck thread comes first, and threads with the same stack are shown together."""
    named = {thread.ident: thread.name for thread in threading.enumerate()}
    threads: dict[str, list[str]] = defaultdict(list)
    for ident in sorted(frames, key=lambda ident: (ident != stuck, ident)):
        name = named.get(ident, str(ident))
        if ident == stuck or not name.startswith("tensortap"):
            stack = "".join(traceback.format_stack(frames[ident], _MAX_FRAMES))
            threads[stack].append(f"{name} (in the step)" if ident == stuck else name)
    shown = (
        f"Thread {', '.join(alike)} (most recent call last):\n{stack}"
        for stack, alike in threads.items()
    )
    return "\n".join(shown)[:_MAX_STACKS]


def _is_compiling(frame: FrameType) -> bool:
    modules = (each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame))
    return any(isinstance(module, str) and module.startswith(_COMPILERS) for module in modules)

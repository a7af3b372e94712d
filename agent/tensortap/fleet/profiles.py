"""The profile that a live setting asks for.

Each step is a capture of its own, so the profiler is never left running in an idle worker, and
steps may run on any thread.
"""

import threading
from collections.abc import Sequence

from tensortap import _agent
from tensortap._guard import guard
from tensortap.fleet.watched import Watched
from tensortap.integrations.pytorch import capture
from tensortap.logs.record import LogRecord, Severity
from tensortap.profiler import clock
from tensortap.profiler.chrome_trace import MAX_SPANS
from tensortap.profiler.context import Parent
from tensortap_proto import attributes as names

_MAX_STEPS = 100
_STEP_SECONDS = 5.0


class Profile:
    """Profiles the next `steps` steps of any of `watches`, one at a time."""

    def __init__(self, setting_id: str, steps: int, watches: Sequence[Watched]) -> None:
        self.id = setting_id
        self.done = False
        self._remaining, self._watches = min(steps, _MAX_STEPS), watches
        self._lock = threading.RLock()
        self._capture = capture.Capture(
            "torch.profiler", _STEP_SECONDS, MAX_SPANS, False, on_recorded=self._announce
        )
        self._thread: int | None = None  # the one whose step is being profiled
        self._depth = 0
        for watch in watches:
            watch.observe_steps(self)

    def before_step(self) -> None:
        with guard:
            with self._lock:
                if self._thread == threading.get_ident():
                    self._depth += 1
                    return
                if self._thread is not None or not self._remaining or capture.is_backlogged():
                    return
                self._thread, self._depth = threading.get_ident(), 1
                self._remaining -= 1
            self._capture.__enter__()

    def after_step(self) -> None:
        if self._thread != threading.get_ident():
            return
        self._depth -= 1
        if not self._depth:
            with guard:
                self._capture.__exit__(None, None, None)
                with self._lock:
                    self._thread = None
                    if not self._remaining:
                        self.detach()

    def cancel(self) -> None:
        """A step under way is profiled to its end, since only its thread can stop the profiler."""
        with self._lock:
            self._remaining = 0
            if self._thread is None:
                self.detach()

    def detach(self) -> None:
        watches, self._watches = self._watches, ()
        for watch in watches:
            watch.observe_steps(None)
        self.done = True

    def _announce(self, span: Parent) -> None:
        if agent := _agent.running:
            message = f"live setting {self.id}: a step's profile is in trace {span.trace_id:032x}"
            attributes = {names.CATEGORY: "tensortap"}
            agent.record_log(LogRecord(clock.now_ns(), Severity.INFO, message, attributes, span))

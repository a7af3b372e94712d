"""`capture` and `--profile-steps`: torch.profiler around a block or a step, turned into spans.

This module does not import torch. Its profiler belongs to the thread that started it, and both
stopping it and saving its trace call CUDA, so that thread does both. A thread of the capture's own
reads the trace.
"""

import math
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from io import BufferedReader
from types import TracebackType
from typing import TYPE_CHECKING, Self

from tensortap._base import clock, context
from tensortap._base.compiling import is_compiling
from tensortap._base.context import random_bits
from tensortap._base.forks import reset_in_child
from tensortap._base.guard import count, guard, reraise_interruption, warn_once
from tensortap._base.records import Attributes, LogRecord, Severity, SpanRecord, TreeSpan
from tensortap._core import agent
from tensortap._core.models import Watched, labels
from tensortap._core.step import ModelKey, Step
from tensortap.profiler.chrome_trace import MAX_SPANS, ProfileError, parse_profile, read_content
from tensortap_proto import attributes as names

if TYPE_CHECKING:
    from tensortap.integrations.pytorch.kineto import Turn

_MAX_TRACE_BYTES = 128 << 20
_MAX_UNREAD = 4  # captures whose trace is still being read
_SLICE_TIME = 0.0005
_GIVE_WAY_TIME = 5.0  # how long a profiler on another thread waits for a capture to stop

_unread: set["_Run"] = set()


class Capture:
    """A `with` block that is profiled. Made by `capture`."""

    def __init__(
        self,
        name: str,
        seconds: float,
        max_spans: int,
        shapes: bool,
        *,
        on_recorded: Callable[[context.Parent], None] = lambda span: None,
        is_last: Callable[[], bool] = lambda: True,
    ) -> None:
        self._on_recorded, self._is_last = on_recorded, is_last
        self.holds_cupti = False  # whether its latest run left CUPTI attached for the next
        self._name, self._seconds, self._max_spans, self._shapes = name, seconds, max_spans, shapes
        self._run: _Run | None = None
        self._depth = 0

    def __enter__(self) -> Self:
        if not is_compiling():
            self.start(context.current_parent(), context.model.get())
        return self

    def start(self, parent: context.Parent | None, model: ModelKey | None) -> None:
        self._depth += 1
        if agent.profiling and self._depth == 1:
            with guard:
                run = _Run(
                    self._name, self._seconds, self._max_spans, self._on_recorded, parent, model
                )
                self._run = run if run.start(self._shapes, self._should_detach) else None

    def _should_detach(self) -> bool:
        self.holds_cupti = not self._is_last()
        return not self.holds_cupti

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if is_compiling():
            return
        self._depth -= 1
        if self._run and not self._depth:
            run, self._run = self._run, None
            with guard:
                run.end()

    def check(self) -> None:
        """Stop profiling if the time is up. For a long loop over compiled code or no modules."""
        if not is_compiling() and self._run:
            self._run.check()


def capture(
    name: str = "torch.profiler",
    *,
    seconds: float = 2.0,
    max_spans: int = MAX_SPANS,
    shapes: bool = False,
) -> Capture:
    """Profile the torch operators that this thread runs in a `with` block, and their GPU work.

    They become spans under one called `name`, under the open event. The end of the capture waits
    for the GPU. While another profiler runs, the block runs without a capture.

    seconds: profiling stops at the first module call, or `check()`, after this time.
    max_spans: of more spans than this, the longest are kept.
    shapes: also record the shapes and types of each operator's inputs.
    """
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise ValueError(f"seconds must be a finite number above 0, not {seconds!r}")
    if not (isinstance(max_spans, int) and max_spans >= 1):
        raise ValueError(f"max_spans must be a whole number from 1, not {max_spans!r}")
    return Capture(str(name), min(seconds, threading.TIMEOUT_MAX), max_spans, bool(shapes))


def is_backlogged() -> bool:
    """Whether a capture would be skipped now, because earlier ones are still being read."""
    return len(_unread) >= _MAX_UNREAD


_MAX_STEPS = 100
_STEP_SECONDS = 5.0


class StepProfiler:
    """Profiles the next `steps` steps of any of `watches`, one at a time.

    Each step is a capture of its own, so the profiler is never left running in an idle worker, and
    steps may run on any thread. CUPTI stays attached until the last.
    """

    def __init__(self, setting_id: str, steps: int, watches: Sequence[Watched]) -> None:
        self.id = setting_id
        self.done = False
        self._remaining, self._watches = min(steps, _MAX_STEPS), watches
        self._lock = threading.RLock()
        self._capture = Capture(
            "torch.profiler",
            _STEP_SECONDS,
            MAX_SPANS,
            False,
            on_recorded=self._announce,
            is_last=lambda: not self._remaining,
        )
        self._thread: int | None = None  # the one whose step is being profiled
        self._depth = 0
        for watch in watches:
            watch.observe_steps(self)

    def before_step(self, step: Step) -> None:
        with guard:
            with self._lock:
                if self._thread == threading.get_ident():
                    self._depth += 1
                    return
                if self._thread is not None or not self._remaining or is_backlogged():
                    return
                self._thread, self._depth = threading.get_ident(), 1
                self._remaining -= 1
            self._capture.start(step.parent, step.model)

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
        """A step under way is profiled to its end, since only its thread can stop the profiler.

        For the same reason, it takes one more step to detach CUPTI.
        """
        with self._lock:
            self._remaining = min(self._remaining, int(self._capture.holds_cupti))
            if self._thread is None and not self._remaining:
                self.detach()

    def detach(self) -> None:
        watches, self._watches = self._watches, ()
        for watch in watches:
            watch.observe_steps(None)
        self.done = True

    def _announce(self, span: context.Parent) -> None:
        if running := agent.running:
            message = f"live setting {self.id}: a step's profile is in trace {span.trace_id:032x}"
            attributes = {names.CATEGORY: "tensortap"}
            running.record_log(LogRecord(clock.now_ns(), Severity.INFO, message, attributes, span))


class _Run:
    """One run of the profiler, from its start until its spans are queued."""

    def __init__(
        self,
        name: str,
        seconds: float,
        max_spans: int,
        on_recorded: Callable[[context.Parent], None],
        parent: context.Parent | None,
        model: ModelKey | None,
    ) -> None:
        self._on_recorded = on_recorded
        self._name, self._seconds, self._max_spans = name, seconds, max_spans
        self._parent, self._labels = parent, labels(model)
        self._owner = (os.getpid(), threading.get_ident())
        self._turn: Turn | None = None
        self._trace: BufferedReader | None = None
        self._due = threading.Event()  # set when it has to stop early, or has stopped
        self._stopped = threading.Event()
        self._reader = threading.Thread(target=self._watch, name="tensortap-capture", daemon=True)
        self._start_ns = self._end_ns = self._limit_ns = 0
        self._slice_end = 0.0
        self._is_overtaken = False  # whether another profiler waits to start

    def start(self, shapes: bool, should_detach: Callable[[], bool]) -> bool:
        self._should_detach = should_detach
        if "torch" not in sys.modules:
            return _skip("no_torch", "the program has not imported torch")
        from tensortap.integrations.pytorch import kineto

        if is_backlogged():
            return _skip("backlog", "earlier captures are still being read")
        if kineto.builds_cuda_graph():
            return _skip("cuda_graph", "a CUDA graph is being captured")
        turn = kineto.Turn(self._give_way)
        if not turn.start(shapes=shapes):
            return _skip("busy", "another profiler or capture is running")
        self._turn = turn
        self._start_ns = clock.now_ns()
        self._limit_ns = self._start_ns + int(self._seconds * 1e9)
        try:
            self._reader.start()
        except BaseException:
            self._stop()
            raise
        if self._parent and (running := agent.running):
            # Now, since sampling decides when the request ends, before the trace has been read.
            running.record_tree((), self._parent, keep=True)
        return True

    def end(self) -> None:
        if self._on_own_thread():
            self._stop()
        else:  # A generator went on elsewhere, or another profiler is about to start.
            self._limit_ns = min(self._limit_ns, clock.now_ns())
            self._due.set()

    def check(self, *hook_arguments: object) -> None:
        if is_compiling() or clock.now_ns() < self._limit_ns or not self._on_own_thread():
            return
        with guard:
            from tensortap.integrations.pytorch import kineto

            if not kineto.builds_cuda_graph():
                self._stop()

    def tick(self) -> None:
        pass

    def drain(self, deadline: float) -> bool:
        self._slice_end = math.inf
        self._reader.join(max(deadline - time.monotonic(), 0))
        return not self._reader.is_alive()

    def _on_own_thread(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def _give_way(self) -> None:
        with guard:
            self._is_overtaken = True
            self.end()
            if self._owner[0] == os.getpid():
                self._stopped.wait(_GIVE_WAY_TIME)

    def _stop(self) -> None:
        turn, self._turn = self._turn, None
        if turn is None:
            return
        self._end_ns = clock.now_ns()
        try:
            detach = turn.can_detach and not self._is_overtaken and self._should_detach()
            profiler = turn.stop(detach=detach)
            if profiler is None:
                _skip("interrupted", "another profiler took over")
                return
            with tempfile.TemporaryDirectory(prefix="tensortap-") as folder:
                path = os.path.join(folder, "trace.json")
                profiler.export_chrome_trace(path)
                self._trace = open(path, "rb")  # noqa: SIM115  It outlives its name.
            if self._reader.is_alive():
                _unread.add(self)
                agent.add_source(self)
        except OSError as error:
            reraise_interruption(error)
            _skip("unsaved", f"its trace cannot be saved ({error.strerror})")
        finally:
            self._stopped.set()
            self._due.set()

    def _watch(self) -> None:
        self._due.wait(self._seconds)
        if not self._stopped.is_set():
            with guard:
                self._interrupt()
            self._stopped.wait()
        with guard:
            if self._trace:
                with self._trace as file:
                    self._record(file)
        agent.remove_source(self)
        _unread.discard(self)

    def _interrupt(self) -> None:
        """Have the next module call stop the profiler. Until now, that has cost nothing."""
        dynamo = sys.modules.get("torch._dynamo.utils")
        if dynamo and dynamo.counters["stats"].get("unique_graphs"):
            return  # A new hook would make torch.compile compile again.
        with sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook(self.check):
            self._stopped.wait()

    def _record(self, file: BufferedReader) -> None:
        running = agent.running
        if running is None:
            return
        shift = clock.now_ns() - time.time_ns()  # Events do not follow steps of the wall clock.
        try:
            profile = parse_profile(
                read_content(file, max_bytes=_MAX_TRACE_BYTES),
                start_ns=self._start_ns - shift,
                # The other half of the queue is for the worker's own events.
                max_spans=min(self._max_spans, running.settings.traces.batching.capacity // 2),
                until_ns=self._limit_ns - shift,
                breathe=self._yield_gil,
            )
        except ProfileError as error:
            _skip("unreadable", f"its trace is {error}")
            return
        if profile.dropped:
            count("profile.spans_dropped", profile.dropped)
        attributes: Attributes = {
            names.CATEGORY: "session",
            names.PROFILE_RUNTIME: profile.runtime,
            names.PROFILE_DROPPED: profile.dropped,
            names.PROFILE_TIMED_OUT: self._end_ns >= self._limit_ns,
            **self._labels,
        }
        end_ns = max(
            [min(self._end_ns, self._limit_ns), *(s.end_ns + shift for s in profile.spans)]
        )
        record = SpanRecord(self._name, self._start_ns, end_ns, None, attributes)
        top = TreeSpan(record, _new_id())
        spans = [top]
        for span in profile.tree(_new_id, under=top.span_id, shared=self._labels, shift_ns=shift):
            self._yield_gil()
            spans.append(span)
        trace_id = running.record_tree(spans, self._parent, keep=True)
        self._on_recorded(context.Parent(trace_id, top.span_id))

    def _yield_gil(self) -> None:
        """Offer the GIL after each slice of work, unless a flush is waiting."""
        if time.monotonic() >= self._slice_end:
            self._slice_end = time.monotonic() + _SLICE_TIME
            time.sleep(0)


def _new_id() -> int:
    return random_bits(64) or 1


def _skip(cause: str, reason: str) -> bool:
    count(f"captures.{cause}")
    warn_once(("capture", cause), f"tensortap recorded no profile: {reason}")
    return False


def _forget_parent() -> None:
    while _unread:
        agent.remove_source(_unread.pop())


reset_in_child(_forget_parent)

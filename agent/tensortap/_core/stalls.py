"""Stalls: the time that this process loses, as intervals with a cause.

Hooks append collections and compilations, and a timed step its thread's times. The agent's threads
make timelines of those, from which each step and each request takes what fell within it.

CPU and GIL times are those of the step's own thread, on Linux: the waits of OpenMP's other threads
are not seen. Where only some steps are timed, a request's wait for the GIL comes out too low.
"""

import bisect
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensortap._base import clock, scheduling
from tensortap._base.clock import now_ns
from tensortap._base.forks import reset_in_child
from tensortap._base.scheduling import ThreadTimes
from tensortap._core import gil
from tensortap_proto.stalls import Cause

_MAX_WAITING = 8192
_MAX_INTERVALS = 4096  # of one timeline
_MAX_THREADS = 64
_GRAIN_NS = 20_000_000  # The process's timelines join the stalls within so long a time.
_MAX_GAP_NS = 200_000_000  # between two timed steps of a thread that is taken as busy throughout
_SUSPECT_SHARE = 0.1  # of steps' CPU time, from which the GIL is looked at
_LOCK_PATIENCE = 0.25  # A signal handler may flush while its own thread holds the lock.


class Timeline:
    """The time lost to one cause, in intervals that do not overlap. It forgets the oldest."""

    def __init__(self, grain_ns: int = 0) -> None:
        self._grain_ns = grain_ns
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._totals = [0.0]  # before each interval, and after the last

    def add(self, start_ns: int, end_ns: int, lost_ns: float) -> None:
        """`lost_ns` is spread evenly. What lies before the end of the last interval is left out."""
        starts, ends, totals = self._starts, self._ends, self._totals
        first_ns = max(start_ns, ends[-1]) if ends else start_ns
        if end_ns <= first_ns or lost_ns <= 0:
            return
        total = totals[-1] + lost_ns * (end_ns - first_ns) / (end_ns - start_ns)
        if starts and end_ns - starts[-1] < self._grain_ns:
            ends[-1], totals[-1] = end_ns, total
            return
        if len(ends) >= _MAX_INTERVALS:
            for column in (starts, ends, totals):
                del column[: _MAX_INTERVALS // 4]
        starts.append(first_ns)
        ends.append(end_ns)
        totals.append(total)

    def between(self, start_ns: int, end_ns: int) -> float:
        if not self._ends or self._ends[-1] <= start_ns:
            return 0.0
        return max(self._until(end_ns) - self._until(start_ns), 0.0)

    def _until(self, time_ns: int) -> float:
        at, totals = bisect.bisect_right(self._ends, time_ns), self._totals
        if at == len(self._ends) or time_ns <= (start_ns := self._starts[at]):
            return totals[at]
        part = (time_ns - start_ns) / (self._ends[at] - start_ns)
        return totals[at] + part * (totals[at + 1] - totals[at])


@dataclass(slots=True)
class StepStalls:
    """What a timed step's thread lost. `lost_ns` is empty until `Monitor.settle` has run."""

    start: ThreadTimes
    end: ThreadTimes
    lost_ns: dict[Cause, float] = field(default_factory=dict)

    @property
    def wall_ns(self) -> int:
        return max(self.end.time_ns - self.start.time_ns, 1)

    @property
    def cpu_ns(self) -> int:
        return max(self.end.cpu_ns - self.start.cpu_ns, 0)


@dataclass(slots=True)
class _UpperBound:
    """The most time that a cause can explain. It may grow a round before its step ends."""

    left_ns: float = 0.0

    def share(self, more_ns: float, wanted_ns: float) -> float:
        """The share of `wanted_ns` that it covers."""
        used_ns = min(self.left_ns + more_ns, wanted_ns)
        self.left_ns = min(self.left_ns + more_ns - used_ns, more_ns)
        return used_ns / wanted_ns if wanted_ns else 0.0


@dataclass(slots=True)
class _Thread:
    collecting: Timeline = field(default_factory=Timeline)
    compiling: Timeline = field(default_factory=Timeline)
    last: ThreadTimes | None = None  # at the end of its latest timed step
    throttled: _UpperBound = field(default_factory=_UpperBound)
    others_busy: _UpperBound = field(default_factory=_UpperBound)


class Monitor:
    """The process's one record of stalls. It outlives agents. Threads go by their native ids."""

    def __init__(self) -> None:
        # Each has a thread, its end and its length. A collection's end is by the monotonic clock.
        self.collections: deque[tuple[int, int, int]] = deque(maxlen=_MAX_WAITING)
        self._compilations: deque[tuple[int, int, int]] = deque(maxlen=_MAX_WAITING)
        self.find_compilers: Callable[[], None] = lambda: None  # hooks those imported by now
        self.forget()

    def forget(self) -> None:
        """Also for a forked child, which must not share a lock."""
        self.collections.clear()
        self._compilations.clear()
        self.gil = gil.GilContention()
        self.throttling: scheduling.Throttling | None = None
        self._lock = threading.Lock()
        self._steps: deque[StepStalls] = deque(maxlen=_MAX_WAITING)
        self._compiling: dict[int, int] = {}  # since when
        self._threads: dict[int, _Thread] = {}
        self._timelines: dict[Cause, Timeline] = defaultdict(lambda: Timeline(_GRAIN_NS))
        self._throttled_ns = 0

    def begin_compiling(self) -> int | None:
        """Returns what `end_compiling` takes, which is None within another compilation."""
        if (thread := threading.get_native_id()) in self._compiling:
            return None
        self._compiling[thread] = now_ns()
        return thread

    def end_compiling(self, thread: int | None) -> None:
        if thread in self._compiling:
            now = now_ns()
            self._compilations.append((thread, now, now - self._compiling[thread]))
            del self._compiling[thread]

    def begin_step(self) -> ThreadTimes:
        self.find_compilers()
        return scheduling.own_times()

    def end_step(self, start: ThreadTimes) -> StepStalls | None:
        """None for a step that has moved to another thread."""
        if (end := scheduling.own_times()).thread != start.thread:
            return None
        self._steps.append(stalls := StepStalls(start, end))
        return stalls

    def tick(self) -> None:
        """On the agent's thread, as soon as it wakes."""
        with self._lock:
            self.gil.tick()
        self.find_compilers()
        self.settle()

    def settle(self) -> bool:
        """Account for all that has been appended so far, and return whether that worked."""
        if not self._lock.acquire(timeout=_LOCK_PATIENCE):
            return False
        try:
            by_thread = defaultdict(list)
            for _ in range(len(self._steps)):  # first, so that their pauses are among those below
                step = self._steps.popleft()
                by_thread[step.start.thread].append(step)
            self._take_pauses()
            if by_thread:
                self._take_steps(by_thread)
            return True
        finally:
            self._lock.release()

    def between(self, start_ns: int, end_ns: int) -> dict[Cause, float]:
        """What the process lost between two times, as far as it has been settled."""
        if not self._lock.acquire(timeout=_LOCK_PATIENCE):
            return {}
        try:
            return {cause: one.between(start_ns, end_ns) for cause, one in self._timelines.items()}
        finally:
            self._lock.release()

    def _thread(self, thread: int) -> _Thread:
        found = self._threads.pop(thread, None) or _Thread()
        if len(self._threads) >= _MAX_THREADS:
            del self._threads[next(iter(self._threads))]
        self._threads[thread] = found
        return found

    def _take_pauses(self) -> None:
        collections, under_way = len(self.collections), self._compiling.copy()
        for _ in range(len(self._compilations)):
            thread, end_ns, ns = self._compilations.popleft()
            for timeline in (self._thread(thread).compiling, self._timelines[Cause.COMPILATION]):
                timeline.add(end_ns - ns, end_ns, ns)
        for _ in range(collections):
            thread, end_ns, ns = self.collections.popleft()
            end_ns += clock.offset_ns
            own = self._thread(thread)
            # A compiler's collections are part of its time.
            if end_ns <= under_way.get(thread, end_ns) and not own.compiling.between(
                end_ns - ns, end_ns
            ):
                for timeline in (own.collecting, self._timelines[Cause.GC]):
                    timeline.add(end_ns - ns, end_ns, ns)

    def _take_steps(self, by_thread: dict[int, list[StepStalls]]) -> None:
        if self.throttling is None:
            self.throttling = scheduling.Throttling()
            self._throttled_ns = self.throttling.total_ns()
        earlier_ns, self._throttled_ns = self._throttled_ns, self.throttling.total_ns()
        busy_ns = None
        for thread, steps in by_thread.items():
            own = self._thread(thread)
            # Only some steps are timed, so a bound is shared with all that the thread did.
            first, last = own.last or steps[0].start, steps[-1].end
            queued_ns = max(last.queued_ns - first.queued_ns, 0)
            throttled = own.throttled.share(max(self._throttled_ns - earlier_ns, 0), queued_ns)
            waits = [self._split(step, own, throttled) for step in steps]
            waited_ns = sum(wait.ns for wait in waits)
            is_suspect = waited_ns > _SUSPECT_SHARE * sum(step.cpu_ns for step in steps)
            if is_suspect and self.gil.is_contended(thread, waits):
                busy_ns = busy_ns or self.gil.busy_ns()
                sleeps = sum(step.end.sleeps - step.start.sleeps for step in steps)
                waited_ns *= max((last.sleeps - first.sleeps) / sleeps, 1)
                others_ns = sum(busy_ns.values()) - busy_ns.get(thread, 0)
                self._blame_gil(steps, waits, own.others_busy.share(others_ns, waited_ns))

    def _split(self, step: StepStalls, own: _Thread, throttled: float) -> gil.Wait:
        """Fill in all but the GIL, and return the part that may have gone to that."""
        start, end = step.start, step.end
        times = start.time_ns, end.time_ns
        compiling_ns, collecting_ns = own.compiling.between(*times), own.collecting.between(*times)
        outside = max(1 - compiling_ns / step.wall_ns, 0)  # A compiler queues and sleeps too.
        queued_ns = max(end.queued_ns - start.queued_ns, 0)
        slept_ns = max(step.wall_ns - step.cpu_ns - queued_ns, 0)
        waited_ns = gil.most_waited_ns(slept_ns, end.sleeps - start.sleeps) * outside
        # Another thread's collection only holds a step up while that wants the GIL.
        others_ns = max(self._timelines[Cause.GC].between(*times) - collecting_ns, 0)
        others_ns = min(others_ns, waited_ns)
        step.lost_ns = {Cause.COMPILATION: compiling_ns, Cause.GC: collecting_ns + others_ns}

        # The requests also waited in the steps that were not timed.
        last = own.last or start
        since = last if 0 < start.time_ns - last.time_ns < _MAX_GAP_NS else start
        own.last, before_ns = end, max(start.queued_ns - since.queued_ns, 0)
        for cause, share in ((Cause.CPU_THROTTLED, throttled), (Cause.CPU_STARVED, 1 - throttled)):
            step.lost_ns[cause] = lost_ns = queued_ns * outside * share
            self._timelines[cause].add(since.time_ns, end.time_ns, lost_ns + before_ns * share)
        return gil.Wait(*times, waited_ns - others_ns)

    def _blame_gil(
        self, steps: Sequence[StepStalls], waits: Sequence[gil.Wait], share: float
    ) -> None:
        for step, wait in zip(steps, waits, strict=True):
            step.lost_ns[Cause.GIL] = wait.ns * share
            self._timelines[Cause.GIL].add(wait.start_ns, wait.end_ns, wait.ns * share)


monitor = Monitor()
reset_in_child(monitor.forget)

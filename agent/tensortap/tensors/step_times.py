"""Times one watch's steps, and sums the times up by load for heartbeats.

The model's thread appends a row for a step, and the agent's threads add rows to windows. A GPU's
time comes from a pair of events, which the model's thread reads at a later step, with no wait.
"""

import bisect
import copy
import functools
import heapq
import math
import platform
import re
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tensortap._base.clock import now_ns
from tensortap._base.guard import guard
from tensortap._core.checks import check
from tensortap._core.stalls import StepStalls, monitor
from tensortap._core.step import Step, UsualTime
from tensortap._core.timings import Timer
from tensortap._core.waits import Waits
from tensortap.tensors.input_size import note_input
from tensortap.tensors.step_stacks import StepStacks
from tensortap.tensors.step_stalls import StallSums
from tensortap_proto.fleet_pb2 import Check, StepTimes, StepWaits, StepWindow
from tensortap_proto.step_times import EDGES, Key, Load, Sums, encode

_SECOND = 10**9
# Steps that come faster than one in so many nanoseconds are sampled, which bounds the cost.
_HOST_GAP, _GPU_GAP = 20_000_000, 50_000_000
_BURST = 100  # steps that are timed however fast they come
_MAX_ROWS, _MAX_TIMERS = 4096, 128  # that wait
_MAX_BUCKETS = 512  # of one window, in memory
_MAX_KNOWN = 4096  # buckets that have had their first step
_FEWEST_ALIKE = 3  # steps, to say what is usual
# A sound step may take so many times the typical one, or more where their times scatter.
_FAR_LONGER, _DEVIATIONS = 10, 5


class Row(NamedTuple):
    """One timed step."""

    end_ns: int
    seconds: float
    phase: str
    load: Load
    graph: bool | None = None
    on_device: bool = False
    from_shape: bool = False
    stalls: StepStalls | None = None
    stretch: float | None = None  # by its collectives, as `StepWaits` defines it


@dataclass(slots=True)
class _Timed:
    """What the model's thread notes of a timed step. The agent's thread makes a `Row` of it."""

    step: Step
    end_ns: int
    seconds: float
    graph: bool | None
    on_device: bool
    stalls: StepStalls | None = None
    stretch: float | None = None

    def row(self) -> Row:
        step = self.step
        from_shape = step.load is None and step.input_size is not None
        work = step.phase or "", load_of(step), self.graph, self.on_device, from_shape
        return Row(self.end_ns, self.seconds, *work, self.stalls, self.stretch)


class _Tier(NamedTuple):
    length_ns: int  # of a window
    windows: int
    sent_buckets: int  # of each


_RECENT, _PAST = _Tier(5 * _SECOND, 4, 24), _Tier(1200 * _SECOND, 3, 48)


@dataclass(slots=True)
class _Window:
    """The sums of the steps that were timed between two moments, by load."""

    start_ns: int
    end_ns: int
    buckets: dict[Key, Sums] = field(default_factory=dict)
    other_steps: int = 0
    stalls: StallSums = field(default_factory=StallSums)
    waits: StepWaits = field(default_factory=StepWaits)

    def add(self, key: Key, sums: Sums) -> None:
        if earlier := self.buckets.get(key):
            self.buckets[key] = earlier + sums
        elif len(self.buckets) < _MAX_BUCKETS:
            self.buckets[key] = sums
        else:
            self.other_steps += sums.steps

    def add_waits(self, steps: int, stretch: float, squares: float) -> None:
        self.waits.steps += steps
        self.waits.stretch += stretch
        self.waits.squares += squares

    def describe(self, window: StepWindow, now: int, most: int) -> None:
        # Not by their time, which would favour the buckets that happened to meet a stall.
        def work(key: Key) -> float:
            return self.buckets[key].steps * math.sqrt(EDGES[key.ranges[0]])

        window.buckets.extend(
            encode(key, self.buckets[key]) for key in heapq.nlargest(most, self.buckets, work)
        )
        unsent = sum(sums.steps for sums in self.buckets.values())
        unsent -= sum(bucket.steps for bucket in window.buckets)
        window.other_steps = self.other_steps + unsent
        if self.waits.steps:
            window.waits.CopyFrom(self.waits)
        self.stalls.describe(window)
        window.age_millis = max(now - self.end_ns, 0) // 10**6
        window.millis = max(min(now, self.end_ns) - self.start_ns, 0) // 10**6


class StepHistory:
    """A few short windows, and the long ones that those pass into. For one thread at a time."""

    def __init__(self) -> None:
        self._recent: deque[_Window] = deque()
        self._past: deque[_Window] = deque(maxlen=_PAST.windows)
        self._known: set[Key] = set()

    def add(self, row: Row) -> None:
        """A bucket's first step is left out, since a new shape may be compiled or tuned for."""
        key = Key(row.phase, row.on_device, row.from_shape, _ranges(row.load))
        if key not in self._known and len(self._known) < _MAX_KNOWN:
            self._known.add(key)
            return
        window = self._window_at(row.end_ns)
        if row.stalls:
            window.stalls.add(row.stalls, row.seconds, on_device=row.on_device)
        log = math.log(row.seconds)
        logs = tuple([math.log(part or 1) for part in row.load])
        graph, eager = int(row.graph is True), int(row.graph is False)
        sums = Sums(1, graph, eager, row.seconds, log, log * log, logs)
        window.add(key, sums)
        if row.stretch is not None:
            self._recent[-1].add_waits(1, row.stretch, row.stretch**2)

    def add_preemptions(self, time_ns: int, requests: int) -> None:
        self._window_at(time_ns).stalls.preemptions += requests

    def describe(self, times: StepTimes, now: int) -> None:
        self._retire(now)
        for window in self._recent:
            window.describe(times.recent.add(), now, _RECENT.sent_buckets)
        for window in self._past:
            window.describe(times.past.add(), now, _PAST.sent_buckets)

    def usual_time(self, phase: str, from_shape: bool, load: Load) -> UsualTime | None:
        """Lengths grow with every token, so steps with half or twice the length count too.

        With too few of those, the quickest of the larger loads bounds the time.
        """
        own = _ranges(load)
        alike, larger = [], defaultdict(list)
        for window in (*self._past, *self._recent):
            for key, sums in window.buckets.items():
                if (key.phase, key.from_shape) != (phase, from_shape):
                    continue
                more = [theirs - ours for theirs, ours in zip(key.ranges, own, strict=True)]
                if not any(more[:2]) and max(map(abs, more[2:])) <= 2:
                    alike.append(sums)
                if min(more[:2]) >= 0 and min(more[2:]) >= -2:
                    larger[key].append(sums)
        if usual := _usual(alike):
            return usual
        bound = min(filter(None, map(_usual, larger.values())), default=None)
        return bound._replace(is_bound=True) if bound else None

    def _window_at(self, time_ns: int) -> _Window:
        if not self._recent or time_ns >= self._recent[-1].end_ns:
            self._retire(time_ns)
            start = time_ns - time_ns % _RECENT.length_ns
            self._recent.append(_Window(start, start + _RECENT.length_ns))
        return self._recent[-1]

    def _retire(self, now: int) -> None:
        recent, past = self._recent, self._past
        while recent and now - recent[0].start_ns >= _RECENT.windows * _RECENT.length_ns:
            old = recent.popleft()
            if not past or old.end_ns - past[-1].start_ns > _PAST.length_ns:
                past.append(old)
                continue
            past[-1].end_ns = old.end_ns
            past[-1].other_steps += old.other_steps
            past[-1].stalls.merge(old.stalls)
            past[-1].add_waits(old.waits.steps, old.waits.stretch, old.waits.squares)
            for key, sums in old.buckets.items():
                past[-1].add(key, sums)


def _usual(alike: Sequence[Sums]) -> UsualTime | None:
    if sum(sums.steps for sums in alike) < _FEWEST_ALIKE:
        return None
    total = sum(alike[1:], alike[0])
    factor = max(_FAR_LONGER, math.exp(_DEVIATIONS * math.sqrt(total.log_variance)))
    return UsualTime(total.typical_seconds, total.typical_seconds * factor)


def _ranges(load: Load) -> tuple[int, ...]:
    """Lengths move time less than tokens do, so each of their ranges is a whole doubling."""
    tokens, sequences, context, attended = [bisect.bisect_left(EDGES, part) for part in load]
    return tokens, sequences, context + context % 2, attended + attended % 2


class Gpu(NamedTuple):
    """What times the steps of a model whose host may run ahead of it."""

    name: str  # of its kind
    start: Callable[[], Timer | None]


class StepTimer:
    """Chooses which of a watch's steps to time, times them, and keeps their history.

    `begin` and `end` are for the model's threads. No other method reaches a GPU.
    """

    def __init__(self) -> None:
        # An adapter sets these. They give the model's device unless that is the CPU, and what
        # times work there, if anything can.
        self.find_device: Callable[[], str | None] = lambda: None
        self.find_gpu: Callable[[str], Gpu | None] = lambda device: None
        self.hardware = ""  # unknown, so that the heartbeat names the worker's GPU
        self.rank_group: Sequence[int] = ()  # from an adapter, or from the latest measured step
        self.forget()

    def forget(self) -> None:
        """Also for a forked child, which must not share a lock."""
        self._lock = threading.Lock()
        self._history = StepHistory()
        self._timed: deque[_Timed] = deque(maxlen=_MAX_ROWS)
        self._timers: deque[tuple[Timer, _Timed, Waits | None]] = deque(maxlen=_MAX_TIMERS)
        self._resumed: deque[tuple[int, int]] = deque(maxlen=_MAX_ROWS)
        self.stacks = StepStacks()
        self._device: str | None = None
        self._gpu: Gpu | None = None
        self.due_ns = 0  # A step that starts from then on calls `begin`.
        self._waits_due_ns = 0
        self._has_rows = self._has_loads = False

    def begin(self, step: Step) -> None:
        """Time a step, if its work can be."""
        if step.part_of or step.is_sequel or is_profiled():
            return
        device = self.find_device()
        gap = _GPU_GAP if device else _HOST_GAP
        self.due_ns = max(self.due_ns, step.start_ns - _BURST * gap) + gap
        if device != self._device:
            self._device, self._gpu = device, self.find_gpu(device) if device else None
            with self._lock:  # Its times so far were those of other hardware.
                self._timed.clear()
                self._history = StepHistory()
                self.hardware = self._gpu.name if self._gpu else cpu_name()
        if self._gpu:
            self._read_timers()
            step.timer = self._gpu.start()
        step.timed = device is None or step.timer is not None
        if step.timed and step.start_ns >= self._waits_due_ns:
            step.waits = Waits(self._gpu.start if self._gpu else None)
        if step.timed:
            with guard:
                step.thread_times = monitor.begin_step()

    def add_resumed(self, step: Step) -> None:
        """For any step, timed or not."""
        self._resumed.append((step.start_ns, len(step.resumed)))

    def end(self, step: Step, *, graph: bool | None) -> None:
        """For a step that is still `timed`, as soon as its own work has been launched."""
        end_ns, timer, step.timer = now_ns(), step.timer, None
        if is_profiled():
            return
        seconds, on_device = (end_ns - step.start_ns) / _SECOND, timer is not None
        timed = _Timed(step, end_ns, seconds, graph, on_device)
        if step.thread_times:
            with guard:
                timed.stalls = monitor.end_step(step.thread_times)
        waits = step.waits if step.waits and step.waits.calls else None
        step.waits = None
        if waits:
            self.rank_group, self._waits_due_ns = waits.group, end_ns + waits.gap_ns
        if timer is None:
            timed.stretch = waits.stretch(seconds) if waits else None
            self._timed.append(timed)
        elif timer.stop():
            self._timers.append((timer, timed, waits))

    def tick(self) -> None:
        with self._lock:
            if rows := len(self._timed):
                monitor.settle()
            for _ in range(rows):
                if (row := self._timed.popleft().row()).seconds > 0:
                    self._history.add(row)
                    self._has_rows = True
                    self._has_loads |= any(row.load)
            for _ in range(len(self._resumed)):
                self._history.add_preemptions(*self._resumed.popleft())

    def describe(self, times: StepTimes) -> None:
        self.tick()
        with self._lock:
            if self._has_rows:
                times.hardware = self.hardware
                self._history.describe(times, now_ns())
                self.stacks.describe(times)

    def usual_time(self, step: Step) -> UsualTime | None:
        if step.warmup or step.observer or step.part_of or step.is_sequel or is_profiled():
            return None
        if step.input_size is None and (inputs := step.inputs):
            note_input(step := copy.copy(step), *inputs)
        if not any(load := load_of(step)):
            return None
        self.tick()
        with self._lock:
            return self._history.usual_time(step.phase or "", step.load is None, load)

    def check(self) -> Check:
        if self._device and not self._gpu:
            return check("step_times", Check.UNAVAILABLE, f"cannot time work on {self._device}")
        if self._has_rows and not self._has_loads:
            return check("step_times", Check.OFF, "no step has said its load, so none is compared")
        return check("step_times")

    def _read_timers(self) -> None:
        while True:
            try:
                timer, timed, waits = waiting = self._timers.popleft()
            except IndexError:  # There may be several model threads, so looking first would not do.
                return
            if (elapsed_ns := timer.read()) is None:
                self._timers.appendleft(waiting)
                return
            timed.seconds = elapsed_ns / _SECOND
            timed.stretch = waits.stretch(timed.seconds) if waits else None
            self._timed.append(timed)


def load_of(step: Step) -> Load:
    """What the step says, and for the rest what its input's size does."""
    size = step.input_size or Load()
    tokens, context = size.tokens if step.load is None else step.load, step.context or size.context
    # An engine's steps differ too much in context for their tokens alone to be their load.
    if not tokens or (step.shared_cache and not context):
        return Load()
    sequences = step.sequences or max(len(step.request_ids), size.sequences)
    load = Load(tokens, sequences, context, step.attended)
    return load if max(load) <= EDGES[-2] else Load()


def is_profiled() -> bool:
    """Whether torch's profiler runs, be it ours or the program's."""
    return getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False)


@functools.cache
def cpu_name() -> str:
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as file:
            first = file.read(4096)  # The whole takes long on a machine with many cores.
    except OSError:
        first = ""
    found = re.search(r"^(?:model name|CPU part)\s*: (.+)", first, re.MULTILINE)
    return f"{platform.machine()} {found[1] if found else 'CPU'}"

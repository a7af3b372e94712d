"""One watched model's steps: it runs their probes, has them judged, and reports the result."""

import functools
import time
from collections import deque
from collections.abc import Callable, Container, Hashable
from contextvars import ContextVar
from threading import get_ident
from typing import TypeAlias

from tensortap import _agent
from tensortap._guard import count, guard, warn_once
from tensortap.fleet import watched
from tensortap.fleet.watched import OpenStep, StepObserver
from tensortap.profiler.clock import now_ns
from tensortap.profiler.context import model as model_in_use
from tensortap.tensors.aftermath import Aftermath
from tensortap.tensors.anomaly import Anomaly, Finding
from tensortap.tensors.backlog import Backlog
from tensortap.tensors.baseline import Thresholds
from tensortap.tensors.devices import Devices, ticks
from tensortap.tensors.devices.host import HostDevice
from tensortap.tensors.judge import Judge
from tensortap.tensors.kernels import record
from tensortap.tensors.kernels.record import Records
from tensortap.tensors.report import Report
from tensortap.tensors.slots import MODEL, Point, Slot, Slots
from tensortap.tensors.step import Step
from tensortap.tensors.views import UnsupportedError, View, view_of
from tensortap.tensors.weights.audit import IDLE_SHARE, SHARE, Audit
from tensortap.tensors.window import Window
from tensortap_proto import fleet_pb2

_SUSPECT_STEPS = 64  # how long a block stays under a closer look, for faults that come and go
_SILENCE_SECONDS = 60.0
_UNDELIVERED = 1024
# A model's step leaves the caches cold, which makes judging ten times dearer than in a loop. So
# steps in which no probe flagged a row wait for others, or for the next tick.
_JUDGED_TOGETHER = 32

Probed: TypeAlias = tuple[HostDevice, View, Slot]

# The latest step of any watch to begin here, which `observe` joins. It leads to those around it.
innermost: ContextVar[Step | None] = ContextVar("tensortap.step", default=None)


class Monitor:
    """Methods are for the model's threads, except `tick` and those of `fleet.watched.Watched`.

    Those never reach a GPU.
    """

    def __init__(
        self,
        model: tuple[str, str | None],
        *,
        capacity: int,
        has_layers: bool,
        report: Report,
        audit: Audit,
        thresholds: Thresholds,
        window: float,
        every: int,
        on_anomaly: Callable[[Anomaly], object] | None,
    ) -> None:
        self.model, self.name = model, model[0]
        self.slots = Slots(capacity)
        self.devices = Devices(self.slots)
        self.audit = audit
        # The runtime's adapter sets this, to probe inside one module (or none), and all leaves.
        self.look_inside: Callable[[str | None, bool], None] = lambda module, leaves: None
        self.closed = self.orphaned = False
        self._report, self._every, self._on_anomaly = report, every, on_anomaly
        self._has_layers = has_layers
        self._judge = Judge(self.slots, thresholds)
        self._window = Window(self.slots, report, window)
        self._aftermath = Aftermath()
        self._backlog = Backlog(self._forget)
        self._anomalies: deque[Anomaly] = deque(maxlen=_UNDELIVERED)
        self._unjudged: deque[tuple[Step, Records]] = deque()
        self._steps = self._steps_at_tick = 0
        # A thread has one plain call at a time, so its next replaces one that was interrupted.
        self._open: dict[Hashable, Step] = {}
        self._unread: set[Step] = set()  # ended, but a device has yet to finish them
        self._observer: StepObserver | None = None
        self._eager: bool | None = None  # whether the layers have only ever run uncompiled
        self._leaves_wanted = self._leaves = self._leaves_inspected = False
        self._suspect: str | None = None
        self._suspect_steps = 0
        self._inspected: str | None = None
        self._running_hot: set[str] = set()  # tensors reported near overflow in this window
        self._ever_hot: set[str] = set()
        self._awaiting_step_since: float | None = time.monotonic()

    def current_step(self) -> Step | None:
        step = innermost.get()
        while step and (step.monitor is not self or step.ended):
            step = step.outer
        return None if self.closed else step

    def begin(self, step: Step) -> None:
        if step.checked:
            step.checked = self._steps % self._every == 0 and _agent.running is not None
            self._steps += 1
            if observer := self._observer:
                step.observer = observer
                observer.before_step()
            step.start()
            step.thread = get_ident()
            # A step that a layer opened stays open if the call never reaches the last one.
            if step.owner in (None, MODEL):
                self._open[step.thread if step.owner else step] = step
        outer = innermost.get()
        while outer and outer.ended:
            outer = outer.outer
        step.monitor, step.outer, step.outer_model = self, outer, model_in_use.get()
        innermost.set(step)
        model_in_use.set(self.model)
        if self._suspect != self._inspected or self._leaves != self._leaves_inspected:
            self._move_inspection()
        for device in self.devices.opened.values():
            device.begin(step)

    def probe(self, step: Step, point: Point, tensor: object) -> Probed | None:
        """For a tensor in host memory, return what it takes to probe the like of it again."""
        step.reached_layers = step.reached_layers or point.in_layer
        try:
            view, tick = view_of(tensor), next(ticks)
            slot = self.slots.by_key.get((point, view.dtype))
            if slot is None:
                with self._backlog.lock:
                    self._judge.admit(slot := self.slots.add(point, view, tick))
            slot.shape = view.shape
            device = self.devices.opened.get(view.device) or self.devices.open(view.device)
            device.probe(step, view, slot, tick)
        except UnsupportedError as error:
            error.skip()
            return None
        return (device, view, slot) if isinstance(device, HostDevice) else None

    def end(self, step: Step, *, failed: bool = False) -> None:
        step.ended = True
        self._open.pop(step.thread if step.owner == MODEL else step, None)
        if innermost.get() is step:
            innermost.set(step.outer)
            if model_in_use.get() is self.model:  # unless an interrupted call outlived its scope
                model_in_use.set(step.outer_model)
        else:
            _unlink(step)
        readbacks = self.devices.end(step, self.slots.used) if step.tables else []
        if step.captured:
            self._awaiting_step_since = time.monotonic()
        elif step.checked:
            self._awaiting_step_since = None
        if step.observer:
            step.observer.after_step()
        step.end_ns = now_ns()
        quiet = len(readbacks) == 1 and readbacks[0].quiet
        if readbacks or step.checked:
            if not quiet:
                self._unread.add(step)
            excused = failed or step.captured or not (step.checked and self._has_layers)
            doubtful = not (step.reached_layers or excused)
            waiting = self._backlog.add(readbacks, functools.partial(self._receive, step, doubtful))
            quiet = quiet and waiting < _JUDGED_TOGETHER and not doubtful
        if not quiet or self._anomalies or self._suspect or self._judge.learning:
            self.poll(all_steps=False)
        due = step.end_ns > self.audit.due_ns
        if due and step.thread and _agent.running and not (failed or step.captured):
            self.audit.slice(SHARE)

    def poll(self, *, all_steps: bool = True) -> None:
        """Judge what has arrived, and call back on this thread, which may use the GPU."""
        with self._backlog.lock:
            self._backlog.poll()
            if all_steps:
                self._judge_steps()
            if not self._anomalies:
                return
            anomalies = list(self._anomalies)
            self._anomalies.clear()
        for anomaly in anomalies:
            with guard:
                assert self._on_anomaly
                self._on_anomaly(anomaly)

    def tick(self) -> None:
        if self.orphaned:
            watched.remove(self)
        with self._backlog.lock:
            self._backlog.poll()
            self._judge_steps()
            if self._window.due:
                self._send_window()
        since = self._awaiting_step_since
        if since is not None and time.monotonic() - since > _SILENCE_SECONDS:
            self._warn_of_no_steps()
        idle, self._steps_at_tick = self._steps == self._steps_at_tick, self._steps
        if self.audit.on_host and not self._open and now_ns() > self.audit.due_ns:
            self.audit.slice(IDLE_SHARE if idle else SHARE, gpus=False)

    def describe(self, model: fleet_pb2.Model, *, sent: Container[int]) -> None:
        model.steps = self._steps
        self._window.history.describe(model)
        self.audit.describe(model, sent)

    def open_steps(self) -> list[OpenStep]:
        running = [(step, step.thread) for step in tuple(self._open.values())]
        return [
            OpenStep(step.start_ns, thread, step.parent, step.request_ids)
            for step, thread in (*running, *((step, None) for step in tuple(self._unread)))
        ]

    def set_probe_depth(self, depth: str | None) -> None:
        with self._backlog.lock:
            self._leaves_wanted = depth == "leaves"
            self._leaves = self._leaves_wanted and bool(self._eager)

    def observe_steps(self, observer: StepObserver | None) -> None:
        self._observer = observer

    def forget_history(self) -> None:
        """End the window, so that none mixes the layers of two revisions."""
        with self._backlog.lock:
            self._backlog.poll()
            self._send_window()
            self._window.history.clear()

    def drain(self, deadline: float) -> bool:
        complete = self._backlog.wait(deadline)
        with self._backlog.lock:
            self._send_window()
        return complete

    def close(self, deadline: float) -> bool:
        """Return whether the devices are done with our memory."""
        self.closed = True
        complete = self.drain(deadline)
        self.poll()
        if self._awaiting_step_since is not None and _agent.running:
            self._warn_of_no_steps()
        return self.audit.close() and complete

    def _receive(self, step: Step, doubtful: bool, records: Records) -> None:
        self._unread.discard(step)
        if doubtful and not self._any_layer_fired(records):
            self._warn_of_no_probes()
        if len(records):
            self._unjudged.append((step, records))
            urgent = self._suspect or self._judge.learning or record.any_flagged(records)
            if urgent or len(self._unjudged) >= _JUDGED_TOGETHER:
                self._judge_steps()

    def _judge_steps(self) -> None:
        while self._unjudged:
            self._judge_step(*self._unjudged.popleft())

    def _judge_step(self, step: Step, records: Records) -> None:
        if step.reached_layers and self._eager is not False:
            self._eager = step.eager
            self._leaves = self._leaves_wanted and step.eager
        if (finding := self._judge.examine(records)) and finding.symptom.kind != "overflow":
            self._on_fault(finding, step, records)
        else:
            self._window.add(records, step)
            self._aftermath.forget(step)
            if self._suspect:
                self._suspect_steps -= 1
                self._suspect = self._suspect if self._suspect_steps > 0 else None
            if finding:
                self._on_overflow(finding, step)

    def _any_layer_fired(self, records: Records) -> bool:
        fired = zip(self.slots.by_index, records[:, record.FIRST], strict=False)
        return any(first and slot and slot.point.in_layer for slot, first in fired)

    def _on_fault(self, finding: Finding, step: Step, records: Records) -> None:
        cause = self._aftermath.cause_of(finding, step, finding.in_step(step).request_ids)
        if cause is finding:
            self._suspect_module(finding, step)
        else:
            cause = self._judge.revisit(cause, records)
        self._announce(cause._replace(bad=finding.bad), step)

    def _on_overflow(self, finding: Finding, step: Step) -> None:
        """A model can run close to overflow for ever, so this is said once a window."""
        if (module := finding.noticed.slot.point.module) not in self._ever_hot:
            self._ever_hot.add(module)
            self._suspect_module(finding, step)
        if (tensor := finding.blamed.slot.point.name) not in self._running_hot:
            self._running_hot.add(tensor)
            self._announce(finding, step)

    def _suspect_module(self, finding: Finding, step: Step) -> None:
        # New hooks would make compiled code recompile, and a graph would not run them.
        if step.eager and step.reached_layers:
            self._suspect, self._suspect_steps = finding.noticed.slot.point.module, _SUSPECT_STEPS

    def _announce(self, finding: Finding, step: Step) -> None:
        anomaly = finding.in_step(step)
        self._report.anomaly(anomaly, finding, step)
        if self._on_anomaly:
            if len(self._anomalies) == _UNDELIVERED:
                count("tensors.callbacks_dropped")
            self._anomalies.append(anomaly)

    def _move_inspection(self) -> None:
        with self._backlog.lock:
            self._backlog.poll()  # Quiet steps wait there, with records of the slots that go now.
            self._judge_steps()
            if self._leaves_inspected and not self._leaves:
                self._send_window()
            self._inspected, self._leaves_inspected = self._suspect, self._leaves
            self._window.with_inner = self._leaves
            self.look_inside(self._inspected, self._leaves)
            self._window.discard(self.slots.release_temporary())

    def _send_window(self) -> None:
        self._judge_steps()
        self._window.send()
        self._running_hot.clear()

    def _forget(self) -> None:
        self._unjudged.clear()
        self._anomalies.clear()
        self._open.clear()
        self._unread.clear()
        self._window.reset()
        self._window.history.clear()

    def _warn_of_no_probes(self) -> None:
        count("tensors.steps_without_probes")
        warn_once(
            ("no probes", self),
            f"no layer probe of {self.name!r} fired in a step, so its layers went unchecked. "
            "Call watch() before the model is compiled or captured in a CUDA graph, and open "
            "the step on the thread and stream that run the model.",
        )

    def _warn_of_no_steps(self) -> None:
        self._awaiting_step_since = None
        warn_once(
            ("no steps", self),
            f"the watch on {self.name!r} has seen no step. If the model has run, call watch() "
            "before it is compiled or captured, and replay graphs inside watch.step().",
        )


def _unlink(step: Step) -> None:
    """Take out a step that ends before one inside it, which an interrupted call leaves open."""
    inner = innermost.get()
    while inner and inner.outer is not step:
        inner = inner.outer
    if inner:
        inner.outer, inner.outer_model = step.outer, step.outer_model
        model_in_use.set(step.outer_model)

"""One watched model's steps: it opens and ends them, runs their probes and gets the records."""

import functools
import time
from collections.abc import Callable, Container, Hashable
from contextvars import ContextVar
from threading import get_ident
from typing import TypeAlias

from tensortap._base.clock import now_ns
from tensortap._base.context import model as model_in_use
from tensortap._base.guard import count, guard, warn_once
from tensortap._core import agent, watched
from tensortap._core.checks import check
from tensortap._core.watched import OpenStep, StepObserver
from tensortap.tensors.anomaly import Anomaly
from tensortap.tensors.backlog import Backlog
from tensortap.tensors.baseline import Thresholds
from tensortap.tensors.checksums.schedule import IDLE_SHARE, SHARE, ChecksumSchedule
from tensortap.tensors.drilldown import Drilldown
from tensortap.tensors.probes import record
from tensortap.tensors.probes.devices import Devices, ticks
from tensortap.tensors.probes.host import HostDevice
from tensortap.tensors.probes.layout import UnsupportedError, View, view_of
from tensortap.tensors.probes.record import Records
from tensortap.tensors.report import Report
from tensortap.tensors.review import JUDGED_TOGETHER, Review
from tensortap.tensors.slots import MODEL, Point, Slot, Slots
from tensortap.tensors.step import Step
from tensortap_proto import fleet_pb2
from tensortap_proto.fleet_pb2 import Check

_SILENCE_SECONDS = 60.0
_PATIENT_TICKS = 3  # less than an unsampled trace is held for an anomaly
_SHORT_WINDOW = 3.0  # seconds; that wait would stretch a shorter one too far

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
        audit: ChecksumSchedule,
        thresholds: Thresholds,
        window: float,
        every: int,
        on_anomaly: Callable[[Anomaly], object] | None,
    ) -> None:
        self.model, self.name = model, model[0]
        self.slots = Slots(capacity)
        self.devices = Devices(self.slots)
        self.audit = audit
        self.inspection = Drilldown()
        self.closed = self.orphaned = False
        self.advises = True  # False under an engine's plugin, whose users never call `watch`.
        self._skipped = ""  # why a tensor could not be probed
        self._layers_are_silent = False  # in the latest step that should have reached them
        self._every, self._on_anomaly = every, on_anomaly
        self._has_layers = has_layers
        self._patience = _PATIENT_TICKS if window >= _SHORT_WINDOW else 1
        self._review = Review(
            self.slots,
            report,
            self.inspection,
            thresholds=thresholds,
            window=window,
            keeps_anomalies=on_anomaly is not None,
        )
        self._backlog = Backlog(self._forget)
        self._steps = self._steps_at_tick = self._ticks = 0
        # A thread has one plain call at a time, so its next replaces one that was interrupted.
        self._open: dict[Hashable, Step] = {}
        self._unread: set[Step] = set()  # ended, but a device has yet to finish them
        self._observer: StepObserver | None = None
        self._awaiting_step_since: float | None = time.monotonic()

    def current_step(self) -> Step | None:
        step = innermost.get()
        while step and (step.monitor is not self or step.ended):
            step = step.outer
        return None if self.closed else step

    def begin(self, step: Step) -> None:
        if step.checked:
            step.checked = self._steps % self._every == 0 and agent.running is not None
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
        look = self.inspection
        if look.suspect != look.probed_suspect or look.leaves != look.probed_leaves:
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
                    self._review.judge.admit(slot := self.slots.add(point, view, tick))
            slot.shape = view.shape
            device = self.devices.opened.get(view.device) or self.devices.open(view.device)
            device.probe(step, view, slot, tick)
        except UnsupportedError as error:
            self._skipped = str(error)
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
            quiet = quiet and waiting < JUDGED_TOGETHER and not doubtful
        review = self._review
        if not quiet or review.anomalies or self.inspection.suspect or review.judge.learning:
            self.poll(all_steps=False)
        due = step.end_ns > self.audit.due_ns
        if due and step.thread and agent.running and not (failed or step.captured):
            self.audit.slice(SHARE)

    def poll(self, *, all_steps: bool = True) -> None:
        """Judge what has arrived, and call back on this thread, which may use the GPU."""
        with self._backlog.lock:
            self._backlog.poll()
            if all_steps:
                self._review.catch_up()
            if not self._review.anomalies:
                return
            anomalies = list(self._review.anomalies)
            self._review.anomalies.clear()
        for anomaly in anomalies:
            with guard:
                assert self._on_anomaly
                self._on_anomaly(anomaly)

    def tick(self) -> None:
        if self.orphaned:
            watched.remove(self)
        idle, self._steps_at_tick = self._steps == self._steps_at_tick, self._steps
        self._ticks += 1
        # Quiet steps are the cheaper to judge the more they are, and more are coming.
        if idle or self._unread or self._review.window.due or self._ticks % self._patience == 0:
            with self._backlog.lock:
                self._backlog.poll()
                self._review.catch_up()
                if self._review.window.due:
                    self._review.send_window()
        since = self._awaiting_step_since
        if since is not None and time.monotonic() - since > _SILENCE_SECONDS:
            self._warn_of_no_steps()
        if self.audit.on_host and not self._open and now_ns() > self.audit.due_ns:
            self.audit.slice(IDLE_SHARE if idle else SHARE, gpus=False)

    def describe(self, model: fleet_pb2.Model, *, sent: Container[int]) -> None:
        model.steps = self._steps
        self._review.window.history.describe(model)
        self.audit.describe(model, sent)

    @property
    def steps(self) -> int:
        return self._steps

    def checks(self) -> list[Check]:
        probes = check("probes")
        if self._skipped:
            state = Check.PARTIAL if self.devices.opened and self.slots.used else Check.UNAVAILABLE
            probes = check("probes", state, self._skipped)
        layers = check("layers")
        if not self._has_layers:
            layers = check("layers", Check.OFF, "only outputs are probed")
        elif self._layers_are_silent or probes.state == Check.UNAVAILABLE:
            layers = check("layers", Check.UNAVAILABLE, "no layer's probe fired in the last step")
        return [probes, layers, self.audit.check()]

    def open_steps(self) -> list[OpenStep]:
        running = [(step, step.thread) for step in tuple(self._open.values())]
        return [
            OpenStep(step.start_ns, thread, step.parent, step.request_ids)
            for step, thread in (*running, *((step, None) for step in tuple(self._unread)))
        ]

    def set_probe_depth(self, depth: str | None) -> None:
        with self._backlog.lock:
            self.inspection.ask_for_leaves(depth == "leaves")

    def observe_steps(self, observer: StepObserver | None) -> None:
        self._observer = observer

    def forget_history(self) -> None:
        """End the window, so that none mixes the layers of two revisions."""
        with self._backlog.lock:
            self._backlog.poll()
            self._review.send_window()
            self._review.window.history.clear()

    def drain(self, deadline: float) -> bool:
        complete = self._backlog.wait(deadline)
        with self._backlog.lock:
            self._review.send_window()
        return complete

    def close(self, deadline: float) -> bool:
        """Return whether the devices are done with our memory."""
        step, self.closed = self.current_step(), True
        if step and step.owner is not None:  # No hook is left to end it.
            self.end(step, failed=True)
        complete = self.drain(deadline)
        self.poll()
        if self._awaiting_step_since is not None and agent.running:
            self._warn_of_no_steps()
        return self.audit.close() and complete

    def _receive(self, step: Step, doubtful: bool, records: Records) -> None:
        self._unread.discard(step)
        if doubtful and not self._any_layer_fired(records):
            self._layers_are_silent = True
            self._warn_of_no_probes()
        elif doubtful or step.reached_layers:
            self._layers_are_silent = False
        if len(records):
            self._review.add(step, records)

    def _any_layer_fired(self, records: Records) -> bool:
        fired = zip(self.slots.by_index, records[:, record.FIRST], strict=False)
        return any(first and slot and slot.point.in_layer for slot, first in fired)

    def _move_inspection(self) -> None:
        with self._backlog.lock:
            self._backlog.poll()  # Quiet steps wait there, with records of the slots that go now.
            self._review.catch_up()
            if self.inspection.probed_leaves and not self.inspection.leaves:
                self._review.send_window()
            self._review.window.with_inner = self.inspection.leaves
            self.inspection.move()
            self._review.window.discard(self.slots.release_temporary())

    def _forget(self) -> None:
        self._review.forget()
        self._open.clear()
        self._unread.clear()

    def _warn_of_no_probes(self) -> None:
        count("tensors.steps_without_probes")
        advice = (
            " Call watch() before the model is compiled or captured in a CUDA graph, and open "
            "the step on the thread and stream that run the model."
        )
        warn_once(
            ("no probes", self),
            f"no layer probe of {self.name!r} fired in a step, so its layers went unchecked."
            + (advice if self.advises else ""),
        )

    def _warn_of_no_steps(self) -> None:
        self._awaiting_step_since = None
        if self.advises:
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

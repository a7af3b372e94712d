"""Runs one watched model's steps: opens and ends them, launches probes and collects records."""

import functools
import time
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from tensortap._base.clock import now_ns
from tensortap._base.context import model as model_in_use
from tensortap._base.guard import count, guard, warn_once
from tensortap._core import agent
from tensortap._core.checks import check
from tensortap._core.step import ModelKey, Step, StepObserver, UsualTime, innermost
from tensortap.errors.capture import capture_exception
from tensortap.tensors.analyzer import Drilldown, StepAnalyzer
from tensortap.tensors.anomaly import Anomaly
from tensortap.tensors.baseline import Thresholds
from tensortap.tensors.canary.history import History
from tensortap.tensors.checksums.schedule import IDLE_SHARE, SHARE, ChecksumSchedule
from tensortap.tensors.probes import record
from tensortap.tensors.probes.devices import Devices, Readback, ReadbackQueue, ticks
from tensortap.tensors.probes.host import HostDevice
from tensortap.tensors.probes.layout import DType, UnsupportedError, View, view_of
from tensortap.tensors.probes.record import Records
from tensortap.tensors.report import StatsReporter
from tensortap.tensors.rows import RowOrder
from tensortap.tensors.slots import MODEL, Point, Role, Slot, Slots
from tensortap.tensors.step_times import StepTimer
from tensortap_proto import fleet_pb2
from tensortap_proto.attributes import REQUEST_ID
from tensortap_proto.fleet_pb2 import Check

_SILENCE_SECONDS = 60.0
_PATIENT_TICKS = 3  # less than an unsampled trace is held for an anomaly
_SHORT_WINDOW = 3.0  # seconds; that wait would stretch a shorter one too far

# An enum's members are slow to read.
_LAYER, _PART, _EXTRA, _GIVEN = Role.LAYER, Role.PART, Role.EXTRA, Role.GIVEN

Probed: TypeAlias = tuple[HostDevice, View, Slot]


class StepRunner:
    """Takes each step of one watch from `begin` to `end`, and hands it to all that read it.

    Its methods are for the model's threads, except those of `Watched`, which never reach a GPU.
    """

    def __init__(
        self,
        model: ModelKey,
        *,
        capacity: int,
        has_layers: bool,
        reporter: StatsReporter,
        checksums: ChecksumSchedule,
        thresholds: Thresholds,
        window: float,
        every: int,
        on_anomaly: Callable[[Anomaly], object] | None,
        advises: bool,
    ) -> None:
        """`advises` is false under an engine's plugin, whose users never call `watch`."""
        self.model, self.name = model, model[0]
        self.slots = Slots(capacity)
        self.devices = Devices(self.slots)
        self.checksums = checksums
        self.canary = History()
        self.times = StepTimer()
        self.drilldown = Drilldown()
        self.closed = self.dormant = False
        self.thread: int | None = None
        self._advises = advises
        self._skipped = ""  # why a tensor could not be probed
        self._layers_are_silent = False  # in the latest step that should have reached them
        self._every, self._on_anomaly = every, on_anomaly
        self._has_layers = has_layers
        self._patience = _PATIENT_TICKS if window >= _SHORT_WINDOW else 1
        self._analyzer = StepAnalyzer(
            self.slots,
            reporter,
            self.drilldown,
            thresholds=thresholds,
            window=window,
            keeps_anomalies=on_anomaly is not None,
        )
        self.trunk = self._analyzer.detector.trunk
        self._row_order = RowOrder()
        self._readbacks = ReadbackQueue(self._receive, self._receive_quiet)
        self._steps = self._steps_at_tick = self._ticks = 0
        # A thread has one plain call at a time, so its next replaces one that was interrupted.
        self._open: dict[Hashable, Step] = {}
        self._first_call: Step | None = None  # the open step that may rewrite weights by design
        self._observer: StepObserver | None = None
        self._awaiting_step_since: float | None = time.monotonic()

    def current_step(self) -> Step | None:
        step = innermost.get()
        while step and (step.runner is not self or step.ended):
            step = step.outer
        return None if self.closed else step

    def begin(self, step: Step) -> None:
        step.model = self.model
        if self.checksums.is_new:
            with guard:
                if self.checksums.begin_call():
                    self._first_call = step
        if step.warmup:
            step.checked = False
            if step.thread is not None:  # A canary is the first to meet a GPU that hung while idle.
                step.start()
                self._open[step] = step
        else:
            running = agent.running
            step.checked &= running is not None
            if not step.continues:
                step.checked &= self._steps % self._every == 0
                self._steps += 1
            if self.dormant:
                self.dormant = False
                agent.beat_soon()
            step.start()
            self.thread = step.thread
            if (observer := self._observer) and not step.continues:
                step.observer = observer
                observer.before_step(step)
                step.start_ns = now_ns()  # A profiler may take seconds to start.
            elif running and step.start_ns >= self.times.due_ns:
                self.times.begin(step)
            if running:
                if not step.is_sequel:
                    running.recorder.steps.begin(step)
                if step.request_ids:
                    running.requests.expect()
                if step.resumed:
                    running.requests.add_resumed(step)
                    self.times.add_resumed(step)
            # A step that a layer opened stays open if the call never reaches the last one.
            if step.owner in (None, MODEL):
                self._open[step.thread if step.owner else step] = step
        outer = innermost.get()
        while outer and outer.ended:
            outer = outer.outer
        step.runner, step.outer, step.outer_model = self, outer, model_in_use.get()
        innermost.set(step)
        model_in_use.set(self.model)
        look = self.drilldown
        if look.suspect != look.probed_suspect or look.leaves != look.probed_leaves:
            self._move_drilldown()
        for device in self.devices.opened.values():
            device.begin(step)

    def note_new_mode(self, step: Step) -> None:
        """The model has gone from training to inference or back, and may rescale its weights."""
        if self.checksums.begin_call(new_mode=True):
            self._first_call = step

    def start_checking(self, step: Step) -> None:
        """Turn on the probes of a step that began unchecked, while its rows were unknown."""
        step.checked = agent.running is not None
        if running := agent.running:
            running.recorder.steps.update(step)
        for device in self.devices.opened.values():
            device.begin(step)

    def prepare(self, device: str, dtypes: Iterable[DType]) -> None:
        """Compile a device's kernels and test them, so that no step has to."""
        try:
            self.devices.open(device).prepare(dtypes)
        except UnsupportedError as error:
            self._skipped = str(error)
            error.skip()

    def probe(self, step: Step, point: Point, tensor: object) -> Probed | None:
        """For a tensor in host memory, return what it takes to probe the like of it again."""
        if (role := point.role) == _LAYER and point.in_layer:
            step.reached_layers = True
        try:
            view, tick = view_of(tensor), next(ticks)
            opened = self.devices.opened
            if role == _GIVEN and opened and view.device not in opened:
                return None  # Opening a device compiles and waits, which no input is worth.
            if len(view.shape) > 2 and role != _EXTRA and is_packed(step, view.shape):
                view = view_of(cast(Any, tensor)[0])
            if step.openers and role in (_LAYER, _PART):
                self._row_order.check(step, view.shape)
            slot = self.slots.by_key.get((point, view.dtype))
            if slot is None:
                with self._readbacks.lock:
                    self._analyzer.detector.admit(slot := self.slots.add(point, view, tick))
            slot.shape = view.shape
            device = opened.get(view.device) or self.devices.open(view.device)
            device.probe(step, view, slot, tick)
        except UnsupportedError as error:
            if role != _GIVEN:  # Nothing goes unchecked for want of an input.
                self._skipped = str(error)
                error.skip()
            return None
        return (device, view, slot) if isinstance(device, HostDevice) else None

    def report_error(self, step: Step, error: BaseException | None) -> None:
        """Call this before the events around the step do, since they do not know its requests."""
        if isinstance(error, Exception) and step.request_ids:
            capture_exception(error, attributes={REQUEST_ID: step.distinct_requests()})

    def end(self, step: Step, *, failed: bool = False) -> None:
        step.ended, step.failed, step.openers, step.inputs = True, failed, (), None
        self._open.pop(step.thread if step.owner == MODEL else step, None)
        if innermost.get() is step:
            innermost.set(step.outer)
            if model_in_use.get() is self.model:  # unless an interrupted call outlived its scope
                model_in_use.set(step.outer_model)
        else:
            _unlink(step)
        if step.timed and not (failed or step.captured or self._probes_more()):
            self.times.end(step, graph=self._ran_as_graph(step))
        readbacks: list[Readback] = []
        if step.tables:
            used = len(self.slots.by_index)
            for device in self.devices.opened.values():
                readbacks += device.end(step, used)
        if step.captured:
            self._awaiting_step_since = time.monotonic()
        elif step.checked:
            self._awaiting_step_since = None
        if step.observer:
            step.observer.after_step()
        step.end_ns = now_ns()
        if step is self._first_call:
            self._first_call = None
            with guard:
                self.checksums.end_call(reached_layers=step.reached_layers or not self._has_layers)
        running = None if step.warmup else agent.running
        if running:
            running.recorder.steps.end(step, self.times.find_device)
        if running and step.request_ids and not (step.is_sequel or step.continues):
            running.requests.add_step(step)
        if self._on_anomaly is None:
            if readbacks or step.checked:
                self._readbacks.add(readbacks, step)
            is_urgent = (
                self.drilldown.suspect
                or self._analyzer.detector.learning
                # The host replays no graph, so there a step that has reached no layer is news.
                or (
                    not step.reached_layers
                    and "cpu" in self.devices.opened
                    and self._is_doubtful(step)
                )
            )
            if is_urgent or not self._readbacks.can_wait(readbacks):
                self.poll(all_steps=False)
        else:
            # One hold of the lock, or another thread could take this step's anomaly, and the step
            # would return before the callback has run.
            with self._readbacks.lock:
                if readbacks or step.checked:
                    self._readbacks.add(readbacks, step)
                anomalies = self._take_anomalies(all_steps=False)
            self._call_back(anomalies)
        if running and step.end_ns > self.checksums.due_ns and not (failed or step.captured):
            self.checksums.slice(SHARE)

    def between_steps(self, *, after_step: bool = True, failed: bool = False) -> None:
        """The caller is outside compiled code, so the model could run here."""
        if self.canary.state and not self.closed and self.current_step() is None:
            self.canary.run_if_due(after_step=after_step, failed=failed)

    def end_loose_step(self) -> None:
        """End a step that a layer opened here, if its call stopped before the usual last one."""
        if (step := self.current_step()) and step.part_of and step.call is None:
            self.end(step)

    def poll(self, *, all_steps: bool = True) -> None:
        """Analyse what has arrived, and call back on this thread, which may use the GPU."""
        with self._readbacks.lock:
            anomalies = self._take_anomalies(all_steps=all_steps)
        self._call_back(anomalies)

    def end_update(self, revision: str | None) -> None:
        """Also ends the window, so that none mixes the layers of two revisions."""
        with guard, self._readbacks.lock:
            self._readbacks.poll()
            self._analyzer.send_window()
            self._analyzer.window.history.clear()
            self._analyzer.detector.start_again()
        self.canary.restart()
        self.checksums.end_update(revision)

    def tick(self) -> None:
        idle, self._steps_at_tick = self._steps == self._steps_at_tick, self._steps
        self._ticks += 1
        self.times.tick()
        self.times.stacks.sample(tuple(self._open.values()))
        self.canary.poll()
        # Quiet steps are the cheaper to analyse the more they are, and more are coming.
        is_due = idle or self._analyzer.window.due or self._ticks % self._patience == 0
        if is_due or self._readbacks.coming():
            with self._readbacks.lock:
                self._readbacks.poll()
                self._analyzer.catch_up()
                if self._analyzer.window.due:
                    self._analyzer.send_window()
        since = self._awaiting_step_since
        if since is not None and time.monotonic() - since > _SILENCE_SECONDS:
            self._warn_of_no_steps()
        if self.checksums.on_host and not self._open and now_ns() > self.checksums.due_ns:
            self.checksums.slice(IDLE_SHARE if idle else SHARE, gpus=False)

    def describe(self, model: fleet_pb2.Model, *, sent: Container[int]) -> None:
        model.steps = self._steps
        self._analyzer.window.history.describe(model)
        self.canary.describe(model)  # first, so that the checksums are at least as new
        self.checksums.describe(model, sent)
        if model.weights.updating:
            model.ClearField("canary")
        self.times.describe(model.step_times)
        model.rank_group.extend(self.times.rank_group)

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
        return [probes, layers, self.times.check(), self.checksums.check(), *self.canary.checks()]

    def open_steps(self) -> list[Step]:
        return [*tuple(self._open.values()), *self._readbacks.coming()]

    def usual_time(self, step: Step) -> UsualTime | None:
        return self.times.usual_time(step)

    def set_probe_depth(self, depth: str | None) -> None:
        with self._readbacks.lock:
            self.drilldown.ask_for_leaves(depth == "leaves")

    def observe_steps(self, observer: StepObserver | None) -> None:
        self._observer = observer

    def drain(self, deadline: float) -> bool:
        complete = self._readbacks.wait(deadline)
        with self._readbacks.lock:
            self._analyzer.send_window()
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
        return self.checksums.close() and complete

    def after_fork(self) -> None:
        self.dormant, self._steps, self._awaiting_step_since = True, 0, None
        self._readbacks.after_fork()
        self.checksums.after_fork()
        self.canary.after_fork()
        self.times.forget()
        self._analyzer.forget()
        self._open.clear()

    def _probes_more(self) -> bool:
        return bool(self.drilldown.probed_suspect or self.drilldown.probed_leaves)

    def _ran_as_graph(self, step: Step) -> bool | None:
        """A replay runs no hook, and yet its layers' probes fire."""
        if step.graph is not None or not (step.checked and self._has_layers):
            return step.graph
        if step.reached_layers:
            return False
        return True if step.timer and not self._layers_are_silent else None

    def _is_doubtful(self, step: Step) -> bool:
        """Whether only its records can show that its layers' probes fired."""
        excused = step.failed or step.captured or not (step.checked and self._has_layers)
        return not (step.reached_layers or excused or step.part_of)

    def _take_anomalies(self, *, all_steps: bool) -> list[Anomaly]:
        self._readbacks.poll()
        if all_steps:
            self._analyzer.catch_up()
        anomalies = list(self._analyzer.anomalies)
        self._analyzer.anomalies.clear()
        return anomalies

    def _call_back(self, anomalies: list[Anomaly]) -> None:
        for anomaly in anomalies:
            with guard:
                assert self._on_anomaly
                self._on_anomaly(anomaly)

    def _receive(self, step: Step, records: Records) -> None:
        self._note_layers([step], records[None])
        if len(records):
            self._analyzer.add(step, records)

    def _receive_quiet(self, steps: Sequence[Step], heads: Records) -> None:
        self._note_layers(steps, heads)
        self._analyzer.add_quiet(steps, heads)

    def _note_layers(self, steps: Sequence[Step], stacked: Records) -> None:
        fired: list[bool] = []
        for index, step in enumerate(steps):
            if step.reached_layers:
                self._layers_are_silent = False
            elif self._is_doubtful(step):
                fired = fired or self._any_layer_fired(stacked)
                self._layers_are_silent = not fired[index]
                if self._layers_are_silent:
                    self._warn_of_no_probes()

    def _any_layer_fired(self, stacked: Records) -> list[bool]:
        """In each of some steps."""
        fired = np.zeros(len(stacked), np.bool_)
        for slot in self.slots.by_index[: stacked.shape[1]]:
            if slot and slot.point.in_layer:
                fired |= stacked[:, slot.index, record.FIRST] != 0
                if fired.all():
                    break
        return list(fired)

    def _move_drilldown(self) -> None:
        with self._readbacks.lock:
            self._readbacks.poll()  # Quiet steps wait there, with records of the slots that go now.
            self._analyzer.catch_up()
            if self.drilldown.probed_leaves and not self.drilldown.leaves:
                self._analyzer.send_window()
            self._analyzer.window.with_inner = self.drilldown.leaves
            self.drilldown.move()
            self._analyzer.window.discard(self.slots.release_temporary())

    def _warn_of_no_probes(self) -> None:
        count("tensors.steps_without_probes")
        advice = (
            " Call watch() before the model is compiled or captured in a CUDA graph, and open "
            "the step on the thread and stream that run the model."
        )
        warn_once(
            ("no probes", self),
            f"no layer probe of {self.name!r} fired in a step, so its layers went unchecked."
            + (advice if self._advises else ""),
        )

    def _warn_of_no_steps(self) -> None:
        self._awaiting_step_since = None
        if self._advises:
            warn_once(
                ("no steps", self),
                f"the watch on {self.name!r} has seen no step. If the model has run, call watch() "
                "before it is compiled or captured, and replay graphs inside watch.step().",
            )


@functools.lru_cache(maxsize=256)
def observed(name: str) -> Point:
    """The point of a tensor that is probed as one more of a step's layers."""
    return Point(name, name, name, Role.OBSERVED)


def is_packed(step: Step, shape: Sequence[int]) -> bool:
    """Whether a tensor is [1, tokens, ...], so that the step's rows are its second dimension."""
    return len(shape) >= 3 and shape[0] == 1 < step.live_rows <= shape[1]


def _unlink(step: Step) -> None:
    """Take out a step that ends before one inside it, which an interrupted call leaves open."""
    inner = innermost.get()
    while inner and inner.outer is not step:
        inner = inner.outer
    if inner:
        inner.outer, inner.outer_model = step.outer, step.outer_model
        model_in_use.set(step.outer_model)

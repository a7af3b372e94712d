"""Probes one tensor at a time, for `stats` and `observe`.

The first call for a GPU and dtype compiles and waits. Inside a CUDA graph, `observe` needs a
watch's step.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensortap._base.clock import now_ns
from tensortap._base.context import model
from tensortap._base.forks import reset_in_child
from tensortap._base.guard import guard
from tensortap._core import agent
from tensortap._core.step import Step, innermost
from tensortap.tensors.anomaly import Detection
from tensortap.tensors.baseline import Baseline, Thresholds
from tensortap.tensors.canary.history import is_alone
from tensortap.tensors.probes.devices import Devices, ReadbackQueue, gather, ticks
from tensortap.tensors.probes.layout import UnsupportedError, View, view_of
from tensortap.tensors.probes.record import Records
from tensortap.tensors.report import StatsReporter
from tensortap.tensors.runner import StepRunner, observed
from tensortap.tensors.slots import Point, Role, Slot, Slots
from tensortap.tensors.stats import Stats, decode, read


class _Observations(ReadbackQueue[Callable[[Records], None]]):
    """The tensors observed outside any step whose GPU has yet to finish, as the agent's source."""

    def tick(self) -> None:
        self.poll()

    def drain(self, deadline: float) -> bool:
        return self.wait(deadline)


devices = Devices(Slots(1))
_observations = _Observations(operator.call)
reset_in_child(_observations.after_fork)


def stats(tensor: Any) -> Stats:
    """Return the statistics of a torch tensor or NumPy array, from one pass over it.

    Waits for the tensor's GPU, and works without `init`. Raises TypeError for what it cannot read.
    """
    tensor = _as_array(tensor)
    view, step = view_of(tensor, by_row=False), Step()
    if _capturing(view):
        raise RuntimeError("stats() waits for the GPU, which graph capture forbids; use observe()")
    device = devices.open(view.device)
    device.prepare([view.dtype])
    device.probe(step, view, _slot("", view), next(ticks))
    readbacks = device.end(step, 1)
    device.wait()
    records = gather(readbacks)
    if records is None or not len(records):
        raise RuntimeError(f"too many observations are waiting for {view.device}")
    return decode(records[0], view.dtype)


def observe_now(name: str, tensor: Any, statistics: Iterable[str] | None = None) -> None:
    """`tensortap.observe`, for a tensor that has values: not one that is being compiled."""
    if agent.running and not is_alone():
        with guard:
            name, tensor, latest = str(name), _as_array(tensor), innermost.get()
            runner = latest and latest.runner
            if isinstance(runner, StepRunner) and (step := runner.current_step()):
                runner.probe(step, observed(name), tensor)
                return
            try:
                _observe_alone(name, view_of(tensor), StatsReporter(model.get(), statistics))
            except UnsupportedError as error:
                error.skip()


def _observe_alone(name: str, view: View, reporter: StatsReporter) -> None:
    if _capturing(view):
        raise UnsupportedError("observe() in a CUDA graph needs the capture inside watch.step()")
    step, slot = Step(), _slot(name, view)
    step.start()
    device = devices.open(view.device)
    device.probe(step, view, slot, next(ticks))
    readbacks = device.end(step, 1)
    step.end_ns = now_ns()
    _observations.add(readbacks, functools.partial(_receive, slot, step, reporter))
    if not _observations.poll():
        agent.add_source(_observations)


def _receive(slot: Slot, step: Step, reporter: StatsReporter, records: Records) -> None:
    baseline = Baseline(slot, Thresholds())
    for reading in read(records, [slot]):
        if symptom := baseline.fault(reading.stats) or baseline.overflow(reading.stats):
            detection = Detection(symptom, reading, reading, [], [reading])
            reporter.anomaly(detection.in_step(step), detection, step)
        else:
            reporter.healthy([reading], step.start_ns, step.end_ns, parent=step.parent)


def _slot(name: str, view: View) -> Slot:
    return Slot(0, Point(name, name, name, Role.OBSERVED), view.dtype, view.device, view.shape)


def _as_array(tensor: Any) -> Any:
    return np.asarray(tensor) if isinstance(tensor, np.generic) else tensor


def _capturing(view: View) -> bool:
    return view.device != "cpu" and bool(sys.modules["torch"].cuda.is_current_stream_capturing())

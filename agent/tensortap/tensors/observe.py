"""`stats` and `observe`: one tensor at a time, outside any watch."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensortap._base.clock import now_ns
from tensortap._base.compiling import is_compiling
from tensortap._base.context import model
from tensortap._base.guard import guard
from tensortap._core import agent
from tensortap.tensors.anomaly import Finding
from tensortap.tensors.backlog import Backlog
from tensortap.tensors.baseline import Baseline, Thresholds
from tensortap.tensors.monitor import innermost
from tensortap.tensors.probes.devices import Devices, gather, ticks
from tensortap.tensors.probes.layout import UnsupportedError, View, view_of
from tensortap.tensors.probes.record import Records
from tensortap.tensors.readings import read
from tensortap.tensors.report import Report
from tensortap.tensors.slots import Point, Role, Slot, Slots
from tensortap.tensors.stats import Stats, decode
from tensortap.tensors.step import Step


class _Observations(Backlog):
    def tick(self) -> None:
        self.poll()

    def drain(self, deadline: float) -> bool:
        return self.wait(deadline)


devices = Devices(Slots(1))
_observations = _Observations()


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


def observe(name: str, tensor: Any, *, statistics: Iterable[str] | None = None) -> None:
    """Record a tensor's statistics, as it is now, without waiting for its GPU.

    Inside a watch's step, the tensor becomes one more of its layers. Elsewhere it is one span,
    which holds the `statistics` named. NaN, +Inf and values close to overflow become an issue.
    """
    if is_compiling():
        from tensortap.integrations.pytorch import compiled

        compiled.observe(name, tensor)
    elif agent.running:
        with guard:
            name, tensor = str(name), _as_array(tensor)
            latest = innermost.get()
            if latest and (monitor := latest.monitor) and (step := monitor.current_step()):
                monitor.probe(step, Point(name, name, name, Role.OBSERVED), tensor)
                return
            try:
                _observe_alone(name, view_of(tensor), Report(model.get(), statistics))
            except UnsupportedError as error:
                error.skip()


def _observe_alone(name: str, view: View, report: Report) -> None:
    if _capturing(view):
        raise UnsupportedError("observe() in a CUDA graph needs the capture inside watch.step()")
    step, slot = Step(), _slot(name, view)
    step.start()
    device = devices.open(view.device)
    device.probe(step, view, slot, next(ticks))
    readbacks = device.end(step, 1)
    step.end_ns = now_ns()
    _observations.add(readbacks, functools.partial(_receive, slot, step, report))
    if not _observations.poll():
        agent.add_source(_observations)


def _receive(slot: Slot, step: Step, report: Report, records: Records) -> None:
    baseline = Baseline(slot, Thresholds())
    for reading in read(records, [slot]):
        if symptom := baseline.fault(reading.stats) or baseline.overflow(reading.stats):
            finding = Finding(symptom, reading, reading, [], [reading])
            report.anomaly(finding.in_step(step), finding, step)
        else:
            report.healthy([reading], step.start_ns, step.end_ns, parent=step.parent)


def _slot(name: str, view: View) -> Slot:
    return Slot(0, Point(name, name, name, Role.OBSERVED), view.dtype, view.device, view.shape)


def _as_array(tensor: Any) -> Any:
    return np.asarray(tensor) if isinstance(tensor, np.generic) else tensor


def _capturing(view: View) -> bool:
    return view.device != "cpu" and bool(sys.modules["torch"].cuda.is_current_stream_capturing())

"""Analyses each step's records: healthy steps join a window, and the others are reported."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from tensortap._base.guard import count
from tensortap._core.step import Step
from tensortap.tensors.anomaly import Anomaly, Detection
from tensortap.tensors.baseline import Thresholds
from tensortap.tensors.carried import CarriedBlame
from tensortap.tensors.detect import Detector
from tensortap.tensors.probes import record
from tensortap.tensors.probes.devices import ANALYZED_TOGETHER
from tensortap.tensors.probes.record import Records
from tensortap.tensors.report import StatsReporter
from tensortap.tensors.slots import Role, Slots
from tensortap.tensors.summary import Window

_SUSPECT_STEPS = 64  # how long a block stays under a closer look, for faults that come and go


class Drilldown:
    """Chooses the modules to probe inside the layers: a suspect's for a while, or all leaves.

    `suspect` and `leaves` are what is wanted. Only the model's threads may `move` the probes.
    """

    def __init__(self) -> None:
        # The runtime's adapter sets this, to probe inside one module (or none), and all leaves.
        self.look_inside: Callable[[str | None, bool], None] = lambda module, leaves: None
        self.suspect: str | None = None
        self.leaves = False
        self.probed_suspect: str | None = None
        self.probed_leaves = False
        self._suspect_steps = 0
        self._leaves_asked = False
        self._eager: bool | None = None  # whether the layers have only ever run uncompiled

    def ask_for_leaves(self, asked: bool) -> None:
        self._leaves_asked = asked
        self.leaves = asked and bool(self._eager)

    def note(self, step: Step) -> None:
        if step.reached_layers and self._eager is not False:
            self._eager = step.eager
            self.leaves = self._leaves_asked and step.eager

    def begin_suspecting(self, module: str, step: Step) -> None:
        # New hooks would make compiled code recompile, and a graph would not run them.
        if step.eager and (step.reached_layers or (step.part_of and self._eager)):
            self.suspect, self._suspect_steps = module, _SUSPECT_STEPS

    def count_healthy_step(self) -> None:
        if self.suspect:
            self._suspect_steps -= 1
            if self._suspect_steps <= 0:
                self.suspect = None

    def move(self) -> None:
        self.probed_suspect, self.probed_leaves = self.suspect, self.leaves
        self.look_inside(self.suspect, self.leaves)


_UNDELIVERED = 1024


class StepAnalyzer:
    """Runs the detector on each step's records, and passes them to the window or the reporter.

    Its runner calls it under one lock. With `keeps_anomalies`, they also wait in `anomalies`.
    """

    def __init__(
        self,
        slots: Slots,
        reporter: StatsReporter,
        drilldown: Drilldown,
        *,
        thresholds: Thresholds,
        window: float,
        keeps_anomalies: bool,
    ) -> None:
        self.detector = Detector(slots, thresholds)
        self.window = Window(slots, reporter, window)
        self.anomalies: deque[Anomaly] = deque(maxlen=_UNDELIVERED)
        self._reporter, self._drilldown = reporter, drilldown
        self._keeps_anomalies = keeps_anomalies
        self._carried = CarriedBlame()
        self._waiting: deque[tuple[Step, Records]] = deque()
        self._running_hot: set[str] = set()  # tensors reported near overflow in this window
        self._ever_hot: set[str] = set()

    def add(self, step: Step, records: Records) -> None:
        self._waiting.append((step, records))
        flagged = record.any_flagged(records.data.cast("B"))
        urgent = flagged or self._drilldown.suspect or self.detector.learning
        if self._keeps_anomalies and not urgent:  # Some faults flag no row.
            urgent = not self.detector.passes(records[None])
        if urgent or len(self._waiting) >= ANALYZED_TOGETHER:
            self.catch_up()

    def add_quiet(self, steps: Sequence[Step], heads: Records) -> None:
        """Steps with no flagged row. `heads` has the heads of a table for each."""
        self.catch_up()
        if not self._pass_together(steps, heads):
            for step, table in zip(steps, heads, strict=True):
                self._analyze(step, record.from_heads(table))

    def catch_up(self) -> None:
        if len(self._waiting) > 1:
            steps, tables = zip(*self._waiting, strict=True)
            if len(set(map(len, tables))) == 1 and self._pass_together(steps, np.array(tables)):
                self._waiting.clear()
        while self._waiting:
            self._analyze(*self._waiting.popleft())

    def send_window(self) -> None:
        self.catch_up()
        self.window.send()
        self._running_hot.clear()

    def forget(self) -> None:
        self._waiting.clear()
        self.anomalies.clear()
        self.window.reset()
        self.window.history.clear()

    def _pass_together(self, steps: Sequence[Step], stacked: Records) -> bool:
        """Settle steps as one if none of them holds anything new, and return whether so."""
        if not self.detector.passes(stacked):
            return False
        self.window.add(stacked, steps)
        for step in steps:
            self._drilldown.note(step)
            self._note_healthy(step)
        return True

    def _analyze(self, step: Step, records: Records) -> None:
        self._drilldown.note(step)
        inherited = step.part_of.spoiled if step.part_of else None
        if inherited in ("nan", "inf"):
            return
        detections = self.detector.examine(records, zero_argument=step.zero_argument)
        if (run := step.part_of) and not inherited:
            doubted, run.doubted = run.doubted, None
            if detections and (doubted or not step.continues) and _passes_gaps(detections[0]):
                run.doubted = doubted or detections[0]
                return
            if doubted and detections and self.detector.begins_spoiled(records):
                detections = [doubted]
        if inherited and not (detections and detections[0].worst.kind in ("nan", "inf")):
            return
        if detections and detections[0].symptom.kind != "overflow":
            self._on_fault(detections[0], step, records)
            for other in detections[1:]:
                self._announce(other, step)
            if step.part_of:
                step.part_of.spoiled = detections[0].worst.kind
            return
        self.window.add(records[None], [step])
        self._note_healthy(step)
        for detection in detections:
            self._on_overflow(detection, step)

    def _note_healthy(self, step: Step) -> None:
        self._carried.forget(step)
        if not step.continues:
            self._drilldown.count_healthy_step()

    def _on_fault(self, detection: Detection, step: Step, records: Records) -> None:
        cause = self._carried.cause_of(detection, step, detection.in_step(step).request_ids)
        if cause is not detection:
            cause = self.detector.revisit(cause, records)
            worst = detection.worst
            worse = worst.kind in ("nan", "inf") and not cause.symptom.nonfinite
            cause = cause._replace(bad=detection.bad, outcome=worst if worse else None)
        elif (point := detection.noticed.slot.point).role != Role.GIVEN:
            module = point.block if point.role == Role.PRENORM else point.module
            self._drilldown.begin_suspecting(module, step)
        if step.shared_cache:
            cause = self._carried.with_shared_cache(cause, step)
        self._announce(cause, step)

    def _on_overflow(self, detection: Detection, step: Step) -> None:
        """A model can run close to overflow for ever, so this is said once a window."""
        if (module := detection.noticed.slot.point.module) not in self._ever_hot:
            self._ever_hot.add(module)
            self._drilldown.begin_suspecting(module, step)
        if (tensor := detection.blamed.slot.point.name) not in self._running_hot:
            self._running_hot.add(tensor)
            self._announce(detection, step)

    def _announce(self, detection: Detection, step: Step) -> None:
        anomaly = detection.in_step(step)
        self._reporter.anomaly(anomaly, detection, step)
        if self._keeps_anomalies:
            if len(self.anomalies) == _UNDELIVERED:
                count("tensors.callbacks_dropped")
            self.anomalies.append(anomaly)


def _passes_gaps(detection: Detection) -> bool:
    """Whether a part only hands on its input's NaNs, as a scaler does with missing values."""
    given, outputs = detection.blamed, detection.bad
    if given.slot.point.role != Role.GIVEN or detection.symptom.kind != "nan":
        return False
    return bool(outputs) and all(
        one.slot.point.role == Role.PART and one.stats.nan == given.stats.nan for one in outputs
    )

"""What becomes of a step's records: healthy steps join the window, and the others are announced."""

from collections import deque

import numpy as np

from tensortap._guard import count
from tensortap.tensors.aftermath import Aftermath
from tensortap.tensors.anomaly import Anomaly, Finding
from tensortap.tensors.baseline import Thresholds
from tensortap.tensors.inspection import Inspection
from tensortap.tensors.judge import Judge
from tensortap.tensors.kernels import record
from tensortap.tensors.kernels.record import Records
from tensortap.tensors.report import Report
from tensortap.tensors.slots import Slots
from tensortap.tensors.step import Step
from tensortap.tensors.window import Window

_UNDELIVERED = 1024
# A model's step leaves the caches cold, which makes judging ten times dearer than in a loop. So
# steps in which no probe flagged a row wait for others, for a few ticks at most.
JUDGED_TOGETHER = 32


class Review:
    """Its monitor calls it under one lock. With `keeps_anomalies`, they wait in `anomalies`."""

    def __init__(
        self,
        slots: Slots,
        report: Report,
        inspection: Inspection,
        *,
        thresholds: Thresholds,
        window: float,
        keeps_anomalies: bool,
    ) -> None:
        self.judge = Judge(slots, thresholds)
        self.window = Window(slots, report, window)
        self.anomalies: deque[Anomaly] = deque(maxlen=_UNDELIVERED)
        self._report, self._inspection = report, inspection
        self._keeps_anomalies = keeps_anomalies
        self._aftermath = Aftermath()
        self._unjudged: deque[tuple[Step, Records]] = deque()
        self._running_hot: set[str] = set()  # tensors reported near overflow in this window
        self._ever_hot: set[str] = set()

    def add(self, step: Step, records: Records) -> None:
        self._unjudged.append((step, records))
        flagged = record.any_flagged(records.data.cast("B"))
        urgent = flagged or self._inspection.suspect or self.judge.learning
        if urgent or len(self._unjudged) >= JUDGED_TOGETHER:
            self.catch_up()

    def catch_up(self) -> None:
        if len(self._unjudged) > 1:
            self._pass_together()
        while self._unjudged:
            self._judge(*self._unjudged.popleft())

    def send_window(self) -> None:
        self.catch_up()
        self.window.send()
        self._running_hot.clear()

    def forget(self) -> None:
        self._unjudged.clear()
        self.anomalies.clear()
        self.window.reset()
        self.window.history.clear()

    def _pass_together(self) -> None:
        """Settle all the waiting steps as one, if none of them holds anything new."""
        steps, tables = zip(*self._unjudged, strict=True)
        if len(set(map(len, tables))) > 1:
            return
        stacked = np.array(tables)
        if self.judge.passes(stacked):
            self._unjudged.clear()
            self.window.add(stacked, steps)
            for step in steps:
                self._inspection.note(step)
                self._note_healthy(step)

    def _judge(self, step: Step, records: Records) -> None:
        self._inspection.note(step)
        if (finding := self.judge.examine(records)) and finding.symptom.kind != "overflow":
            self._on_fault(finding, step, records)
            return
        self.window.add(records[None], [step])
        self._note_healthy(step)
        if finding:
            self._on_overflow(finding, step)

    def _note_healthy(self, step: Step) -> None:
        self._aftermath.forget(step)
        self._inspection.count_healthy_step()

    def _on_fault(self, finding: Finding, step: Step, records: Records) -> None:
        cause = self._aftermath.cause_of(finding, step, finding.in_step(step).request_ids)
        if cause is finding:
            self._inspection.begin_suspecting(finding.noticed.slot.point.module, step)
        else:
            cause = self.judge.revisit(cause, records)
        self._announce(cause._replace(bad=finding.bad), step)

    def _on_overflow(self, finding: Finding, step: Step) -> None:
        """A model can run close to overflow for ever, so this is said once a window."""
        if (module := finding.noticed.slot.point.module) not in self._ever_hot:
            self._ever_hot.add(module)
            self._inspection.begin_suspecting(module, step)
        if (tensor := finding.blamed.slot.point.name) not in self._running_hot:
            self._running_hot.add(tensor)
            self._announce(finding, step)

    def _announce(self, finding: Finding, step: Step) -> None:
        anomaly = finding.in_step(step)
        self._report.anomaly(anomaly, finding, step)
        if self._keeps_anomalies:
            if len(self.anomalies) == _UNDELIVERED:
                count("tensors.callbacks_dropped")
            self.anomalies.append(anomaly)

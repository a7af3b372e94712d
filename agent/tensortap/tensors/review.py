"""What becomes of a step's records: healthy steps join a window, and the others are reported."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from tensortap._base.clock import now_ns
from tensortap._base.guard import count
from tensortap.tensors.anomaly import Anomaly, Finding
from tensortap.tensors.baseline import Thresholds
from tensortap.tensors.detect import Aftermath, Detector
from tensortap.tensors.drilldown import Drilldown
from tensortap.tensors.probes import record
from tensortap.tensors.probes.record import Records
from tensortap.tensors.readings import read
from tensortap.tensors.report import Report
from tensortap.tensors.slots import Role, Slots
from tensortap.tensors.step import Step
from tensortap.tensors.summary import History


class Window:
    def __init__(self, slots: Slots, report: Report, seconds: float) -> None:
        self._slots, self._report, self._length_ns = slots, report, seconds * 1e9
        self.history = History(slots)
        self.with_inner = False  # whether the probes inside layers are sent too
        self.reset()

    @property
    def due(self) -> bool:
        return self._steps > 0 and now_ns() - self._start_ns >= self._length_ns

    def add(self, stacked: Records, steps: Sequence[Step]) -> None:
        """`stacked` has a table for each step."""
        if self._steps == 0:
            self._start_ns = steps[0].start_ns
        self._steps += len(steps)
        self._end_ns = steps[-1].end_ns
        records = record.merged(stacked) if len(steps) > 1 else stacked[0]
        record.merge(self._total[: len(records)], records)
        self.history.add(stacked, steps)

    def discard(self, indexes: list[int]) -> None:
        """Forget slots, so that their next owners start clean."""
        self._total[indexes] = 0

    def send(self) -> None:
        if self._steps:
            hidden = (Role.INPUT,) if self.with_inner else (Role.INPUT, Role.INNER)
            shown = [s if s and s.point.role not in hidden else None for s in self._slots.by_index]
            if readings := read(self._total, shown):
                times, levels = (self._start_ns, self._end_ns), self.history.end_window(readings)
                self._report.healthy(readings, *times, steps=self._steps, levels=levels)
        self.reset()

    def reset(self) -> None:
        self._total = record.empty(self._slots.capacity)
        self._steps: int = 0
        self._start_ns = self._end_ns = 0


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
        inspection: Drilldown,
        *,
        thresholds: Thresholds,
        window: float,
        keeps_anomalies: bool,
    ) -> None:
        self.judge = Detector(slots, thresholds)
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

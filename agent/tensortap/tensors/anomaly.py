"""What went wrong in a step, as users see it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensortap.tensors.baseline import Kind, Symptom
from tensortap.tensors.probes import record
from tensortap.tensors.readings import Reading
from tensortap.tensors.stats import Stats
from tensortap.tensors.step import Step


@dataclass(frozen=True, slots=True, kw_only=True)
class Anomaly:
    """The first bad tensor of a step.

    `request_ids` are those of the bad `rows`. When rows cannot be matched to requests, they are
    all of the step's, and `attributed` is false.
    """

    kind: Kind
    tensor: str
    block: str
    limit: float | None
    stats: Stats
    preceding: Mapping[str, Stats]
    rows: tuple[int, ...]
    request_ids: tuple[str, ...]
    attributed: bool


class Finding(NamedTuple):
    symptom: Symptom
    blamed: Reading
    noticed: Reading  # the standing probe that the blame began with; it may be `blamed` itself
    preceding: list[Reading]
    bad: list[Reading]  # every tensor whose flagged rows spoil their requests

    def in_step(self, step: Step) -> Anomaly:
        rows: list[int] = []
        owners: set[str] = set()
        for reading in self.bad:
            flagged = record.flagged_rows(reading.words)
            rows = rows or flagged
            owners.update(step.requests_in(flagged, reading.rows) or ())
        requests = dict.fromkeys(step.request_ids)  # One request may have several sequences.
        return Anomaly(
            kind=self.symptom.kind,
            tensor=self.blamed.slot.point.name,
            block=self.noticed.slot.point.block,
            limit=self.symptom.limit,
            stats=self.blamed.stats,
            preceding={reading.slot.point.name: reading.stats for reading in self.preceding},
            rows=tuple(rows),
            request_ids=tuple(one for one in requests if one in owners or not owners),
            attributed=bool(owners) or len(requests) == 1,
        )

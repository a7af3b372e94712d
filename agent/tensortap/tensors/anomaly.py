"""An anomaly: what the detector found in a step, and the requests that it spoiled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensortap._core.step import Step
from tensortap.tensors.baseline import Kind, Symptom, is_spoiled
from tensortap.tensors.probes import record
from tensortap.tensors.slots import MODEL, Role
from tensortap.tensors.stats import Reading, Stats

_TITLES = {
    "nan": "NaN in {tensor}",
    "inf": "Inf in {tensor}",
    "explosion": "Exploding values in {tensor}",
    "zeros": "Only zeros in {tensor}",
    "overflow": "Close to {dtype} overflow in {tensor}",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Anomaly:
    """The worst kind of fault in a step, and the tensor where it began.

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


class Outcome(NamedTuple):
    """The NaN or Inf that an explosion led to."""

    kind: Kind
    tensor: str


class Detection(NamedTuple):
    """What the detector found in a step's records, before rows are matched to requests."""

    symptom: Symptom
    blamed: Reading
    noticed: Reading  # the standing probe that the blame began with; it may be `blamed` itself
    preceding: list[Reading]
    bad: list[Reading]  # every tensor whose flagged rows spoil their requests
    outcome: Outcome | None = None
    cache_of: str | None = None  # the attention or block that may only have read an earlier NaN

    @property
    def worst(self) -> Outcome:
        return self.outcome or Outcome(self.symptom.kind, self.blamed.slot.point.name)

    @property
    def title(self) -> str:
        (kind, tensor), slot = self.worst, self.blamed.slot
        title = _TITLES[kind].format(tensor=self.cache_of or tensor, dtype=slot.dtype.name)
        if self.cache_of:
            return f"{title}, whose KV cache may hold one from an earlier step"
        return f"{title}, after exploding values in {slot.point.name}" if self.outcome else title

    def in_step(self, step: Step) -> Anomaly:
        requests = step.distinct_requests()  # One request may have several sequences.
        rows, owners = self._spoiled(step)
        return Anomaly(
            kind=self.worst.kind,
            tensor=self.blamed.slot.point.name,
            block=self.noticed.slot.point.block,
            limit=self.symptom.limit,
            stats=self.blamed.stats,
            preceding={reading.slot.point.name: reading.stats for reading in self.preceding},
            rows=tuple(rows),
            request_ids=tuple(one for one in requests if one in owners or not owners),
            attributed=bool(owners) or len(requests) == 1,
        )

    def _spoiled(self, step: Step) -> tuple[list[int], set[str]]:
        """The first bad tensor's rows, and the requests that are certainly spoiled, if known."""
        if self.symptom.kind == "zeros":
            return [], set(step.request_ids)
        bad = self.bad
        if self.worst.kind in ("nan", "inf"):
            # A row's flag does not say whether it holds a NaN or only a large value.
            bad = [reading for reading in bad if reading.flags_only_nonfinite] or bad
        rows: list[int] = []
        inside: set[str] = set()
        outside: set[str] = set()
        for reading in bad:
            flagged = record.flagged_rows(reading.words)
            rows = rows or flagged
            found = set(step.requests_in(flagged, reading.rows) or ())
            if flagged and flagged[-1] == record.LAST_ROW:
                rest = set(step.requests_in(range(flagged[-1], reading.rows), reading.rows) or ())
                if len(rest) > 1:  # They share one flag.
                    return rows, set()
            if len(found) > 1 and is_spoiled(reading.stats) and not reading.flags_only_nonfinite:
                return rows, set()
            point = reading.slot.point
            (outside if point.module == MODEL or point.role == Role.OBSERVED else inside).update(
                found
            )
        # A model that sorts its batch inside gives the spoiled rows back in other places.
        reordered = inside and outside and not inside <= outside and not outside <= inside
        return rows, set() if reordered else inside | outside

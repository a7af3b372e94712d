"""Decides whether a step was healthy, and if not, which tensor and requests are to blame.

A `Baseline` knows what is wrong for one tensor. The `Detector` applies them to a step's records.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tensortap._core.step import Step
from tensortap.tensors.probes import record
from tensortap.tensors.probes.record import Records
from tensortap.tensors.slots import MODEL, Role, Slot, Slots
from tensortap.tensors.stats import Reading, Stats, read

Kind: TypeAlias = Literal["nan", "inf", "explosion", "overflow"]

LEARNING_STEPS = 16
_WHILE_LEARNING = 100  # so many times more room, since a few steps show little of the range
_SLACK = 1.25  # the peak may lag by this much, so that not every small new extreme is decoded
_SUSPECT = 8  # times the peak: no anomaly by itself, but the likely cause of a later one
# Needs no history: squares of such values are about to leave fp32, where norms are computed.
_CEILING = 1e18
_MASK_FILL = -1e10  # masks that are neither -inf nor the least value use -1e4 or -1e9


class Symptom(NamedTuple):
    kind: Kind
    limit: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Thresholds:
    explosion: float | None = 100.0
    overflow: float | None = 0.75

    def __post_init__(self) -> None:
        if self.explosion is not None and not self.explosion > 1:
            raise ValueError(f"explosion must be above 1 or None, not {self.explosion!r}")
        if self.overflow is not None and not 0 < self.overflow <= 1:
            raise ValueError(f"overflow must be a fraction or None, not {self.overflow!r}")


class Baseline:
    """What one tensor has shown in healthy steps, and so what would be wrong for it."""

    def __init__(self, slot: Slot, thresholds: Thresholds) -> None:
        self.slot = slot
        self.steps = 0
        self._peak = 1.0  # so that a quiet start, such as all zeros, sets no trap
        self._masks = slot.point.role not in (Role.LAYER, Role.INNER)  # it may hold -inf by design
        # Models start to mask their own output when they first see padding.
        self._may_start_masking = slot.point.module == MODEL
        self._learned_peak = 1.0
        self._runs_hot = False
        self._largest = slot.dtype.largest or math.inf
        self._factor = None if slot.point.role == Role.OBSERVED else thresholds.explosion
        narrow = self._largest < 1e5
        self._overflow = (
            self._largest * thresholds.overflow if narrow and thresholds.overflow else 0
        )

    @property
    def limit(self) -> float:
        """The magnitude beyond which the tensor has exploded."""
        if self._factor is None or not self.slot.dtype.floating:
            return math.inf
        ceiling = _CEILING if self.slot.dtype.size < 8 else math.inf
        if self.steps == 0:
            return ceiling
        # The wide limit of the first steps stays, so that no slow climb becomes the new normal.
        widest = min(self._learned_peak * self._factor * _WHILE_LEARNING, ceiling)
        return widest if self.steps < LEARNING_STEPS else min(self._peak * self._factor, widest)

    def bounds(self) -> tuple[float, float]:
        """A probe flags the rows with a value outside these."""
        high = min(self.limit, self._largest)
        if self._overflow and not self._runs_hot:
            high = min(high, self._overflow)
        return -math.inf if self._masks else -high, high

    def usual(self) -> float:
        """A magnitude up to which a step holds nothing worth learning."""
        if not self.slot.dtype.floating:
            return 0.0
        return min(self._peak * _SLACK, self.bounds()[1], self._overflow or math.inf)

    def magnitude(self, stats: Stats) -> float:
        """The largest finite magnitude, not counting what masks are filled with."""
        if stats.min is None or stats.max is None:
            return 0.0
        may_be_mask = self.slot.point.role in (Role.EXTRA, Role.INPUT) or self._is_filled(stats)
        return max(stats.max, 0.0 if may_be_mask else -stats.min)

    def fault(self, stats: Stats) -> Symptom | None:
        """What makes the step bad."""
        if stats.nan:
            return Symptom("nan")
        everything = 0 < stats.neginf == stats.count
        stray = self.steps and not self._may_start_masking and self._stray_neginf(stats)
        if stats.posinf or everything or stray:
            return Symptom("inf")
        return Symptom("explosion", self.limit) if self.magnitude(stats) > self.limit else None

    def overflow(self, stats: Stats) -> Symptom | None:
        """A warning: the step's results are still right."""
        near = self._overflow and self.magnitude(stats) > self._overflow
        return Symptom("overflow", self._overflow) if near else None

    def suspicion(self, stats: Stats) -> Symptom | None:
        """What is new enough to explain a fault further on."""
        if self._stray_neginf(stats):
            return Symptom("inf")
        learned = self.steps >= LEARNING_STEPS and self.limit < math.inf
        if learned and self.magnitude(stats) > self._peak * _SUSPECT:
            return Symptom("explosion", self._peak * _SUSPECT)
        return None if self._runs_hot else self.overflow(stats)

    def learn(self, stats: Stats) -> None:
        self.steps += 1
        self._peak = max(self._peak, self.magnitude(stats))
        if self.steps <= LEARNING_STEPS:
            self._learned_peak = self._peak
        self._masks |= stats.neginf > 0 or self._is_filled(stats)
        self._runs_hot |= self.overflow(stats) is not None

    def _stray_neginf(self, stats: Stats) -> bool:
        """Top-k scores are mostly -inf, and a layer that showed -inf before uses it as a mask."""
        return not self._masks and 0 < 2 * stats.neginf <= stats.count

    def _is_filled(self, stats: Stats) -> bool:
        """Whether it holds a mask's value, such as the dtype's least, give or take a bias."""
        least = stats.min or 0
        if self._may_start_masking and _MASK_FILL < least < -self.limit:
            return True
        share = 0.999 if self.slot.dtype.name == "float16" else 0.99
        return self.slot.dtype.size > 1 and least < -share * self._largest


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


class Detection(NamedTuple):
    """What the detector found in a step's records, before rows are matched to requests."""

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
            if flagged and flagged[-1] == record.LAST_ROW:
                flagged = [*flagged, *range(record.LAST_ROW + 1, reading.rows)]
            owners.update(step.requests_in(flagged, reading.rows) or ())
        requests = step.distinct_requests()  # One request may have several sequences.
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


_PRECEDING = 8
_EXTREMES = [record.LOW, record.HIGH]
_NONFINITE = [record.NAN, record.POSINF, record.NEGINF]


class Detector:
    """Compares each step's records with its layers' baselines, which it learns as it goes."""

    def __init__(self, slots: Slots, thresholds: Thresholds) -> None:
        self._slots, self._thresholds = slots, thresholds
        self._learning_steps = 0
        self._baselines: dict[int, Baseline] = {}
        # Records that exceed these words nowhere hold nothing new, so nearly every step is
        # settled by one comparison, without decoding.
        self._familiar = np.full((slots.capacity, record.WORDS), record.ONES, np.uint64)

    @property
    def learning(self) -> bool:
        """Whether the probes' bounds may still be too wide to flag an explosion."""
        return self._learning_steps > 0

    def admit(self, slot: Slot) -> None:
        self._learning_steps = LEARNING_STEPS
        baseline = self._baselines[slot.index] = Baseline(slot, self._thresholds)
        self._familiar[slot.index, _EXTREMES + _NONFINITE] = record.ONES if slot.temporary else 0
        self._slots.set_bounds(slot, *baseline.bounds())

    def passes(self, steps: Records) -> bool:
        """Whether these steps, stacked, hold nothing new, so that none needs `examine`."""
        return not (self.learning or (steps.max(0) > self._familiar[: steps.shape[1]]).any())

    def examine(self, records: Records) -> Detection | None:
        """Learns from the step unless it has a fault."""
        self._learning_steps -= 1
        unfamiliar = records > self._familiar[: len(records)]
        if not unfamiliar.any():
            return None
        slots = self._slots.by_index[:]
        fresh = read(
            records, [slots[i] for i in np.flatnonzero(unfamiliar.any(1)) if i < len(slots)]
        )
        if records[:, record.PADDING].any():
            # Where rows mean something else, as in one expert's tokens, padding shows as live.
            batched = {reading.slot for reading in _batched(read(records, slots))}
            fresh = [r for r in fresh if r.slot in batched or not self._of(r).fault(r.stats)]
        faults = {r: symptom for r in fresh if (symptom := self._of(r).fault(r.stats))}
        if faults:
            first = min(faults, key=lambda reading: reading.onset)
            for reading in fresh[: fresh.index(first)]:
                if reading not in faults and (hint := self._of(reading).suspicion(reading.stats)):
                    return self._blame(reading, hint, read(records, slots), [*faults])
            return self._blame(first, faults[first], read(records, slots), [first, *faults])

        hot = {r: symptom for r in fresh if (symptom := self._of(r).overflow(r.stats))}
        for reading in fresh:
            self._learn(reading, familiar=reading not in hot)
        for reading, symptom in hot.items():
            return self._blame(reading, symptom, read(records, slots), [*hot])
        return None

    def revisit(self, earlier: Detection, records: Records) -> Detection:
        """Sharpen an earlier detection by this step's look inside its layer, even a healthy one."""
        readings = read(records, self._slots.by_index[:])
        for reading in readings:
            if reading.slot is earlier.noticed.slot:
                again = self._blame(reading, earlier.symptom, readings, [])
                return earlier if again.blamed is reading else again
        return earlier

    def _of(self, reading: Reading) -> Baseline:
        return self._baselines[reading.slot.index]

    def _learn(self, reading: Reading, *, familiar: bool) -> None:
        slot, baseline = reading.slot, self._of(reading)
        baseline.learn(reading.stats)
        self._learning_steps = max(self._learning_steps, LEARNING_STEPS - baseline.steps)
        if (bounds := baseline.bounds()) != (slot.low, slot.high):
            self._slots.set_bounds(slot, *bounds)
        if familiar and baseline.steps >= LEARNING_STEPS:
            known, usual = self._familiar[slot.index], baseline.usual()
            room = record.key_of(-usual, slot.dtype) ^ record.ONES, record.key_of(usual, slot.dtype)
            for word, key in zip(_EXTREMES, room, strict=True):
                known[word] = max(int(known[word]), int(reading.words[word]), key)

    def _blame(
        self, noticed: Reading, symptom: Symptom, readings: list[Reading], bad: list[Reading]
    ) -> Detection:
        """Moves the blame inward, if modules that ran since the last healthy one were probed."""
        module = noticed.slot.point.module
        earlier = [reading for reading in readings if reading.first < noticed.first]
        since = max(
            (
                reading.first
                for reading in earlier
                if reading.slot.point.role == Role.LAYER and reading.slot.point.module != module
            ),
            default=0,
        )
        # Inner modules have no history, so they answer to the limit of the one that noticed.
        limit = symptom.limit or self._of(noticed).limit
        inner = {
            reading: found
            for reading in earlier
            if reading.slot.temporary
            and reading.first > since
            # Layers may share a module, such as an activation, which then goes bad in a later one.
            and reading.onset < noticed.onset
            and (found := self._inner_symptom(reading, symptom, limit))
        }
        blamed = min(inner, key=lambda reading: reading.onset, default=noticed)
        preceding = [
            reading
            for reading in earlier
            if reading.first < blamed.first and reading.slot.point.role != Role.INPUT
        ]
        batched = {reading.slot for reading in _batched(readings)}
        bad = [reading for reading in bad if reading.slot in batched]
        return Detection(inner.get(blamed, symptom), blamed, noticed, preceding[-_PRECEDING:], bad)

    def _inner_symptom(self, reading: Reading, noticed: Symptom, limit: float) -> Symptom | None:
        baseline = self._of(reading)
        if noticed.kind == "overflow":
            return baseline.overflow(reading.stats)
        found = baseline.fault(reading.stats) or baseline.suspicion(reading.stats)
        if found and found.kind in ("nan", "inf"):
            return found
        exploded = limit < math.inf and baseline.magnitude(reading.stats) > limit
        return Symptom("explosion", limit) if exploded else None


def _batched(readings: list[Reading]) -> list[Reading]:
    """Those whose rows are the step's: layers with as many as the first block, and the rest."""
    blocks = [r for r in readings if r.slot.point.in_layer]
    blocks.sort(key=lambda reading: reading.slot.point.module != reading.slot.point.block)
    return [
        reading
        for reading in readings
        if reading.slot.point.role in (Role.LAYER, Role.OBSERVED)
        and (not reading.slot.point.in_layer or reading.rows == blocks[0].rows)
    ]


_REMEMBERED = 4096


class CarriedBlame:
    """Keeps the blame on the block where a fault began, while a cache carries it to later steps.

    After one bad step, a KV cache or an encoder's output makes a later, healthy layer the first to
    go wrong in the steps that follow.
    """

    def __init__(self) -> None:
        # By request id or state. States stay too, which keeps their ids unique.
        self._causes: dict[Hashable, tuple[Slot, Sequence[object]]] = {}
        self._latest: dict[Slot, Detection] = {}

    def cause_of(self, detection: Detection, step: Step, request_ids: Sequence[str]) -> Detection:
        """The earlier detection that explains this one, or else this one."""
        slot, states = detection.noticed.slot, [id(reference) for reference in step.state]
        self._latest[slot] = detection
        known = [self._causes[key][0] for key in states if key in self._causes]
        if all(one in self._causes for one in request_ids):
            known += [self._causes[one][0] for one in request_ids]
        cause = next((earlier for earlier in known if _runs_before(earlier, slot)), slot)
        for key in (*states, *request_ids):
            self._causes[key] = cause, step.state
        while len(self._causes) > _REMEMBERED:
            del self._causes[next(iter(self._causes))]
        return self._latest[cause]

    def forget(self, healthy: Step) -> None:
        if self._causes:
            for key in (*map(id, healthy.state), *healthy.request_ids):
                self._causes.pop(key, None)


def _runs_before(one: Slot, other: Slot) -> bool:
    """Slots are born in the order in which their modules first ran."""
    return one.point.block != other.point.block and one.born < other.born

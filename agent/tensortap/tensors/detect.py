"""Decides whether a step was healthy, and if not, which tensor is to blame."""

import re
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensortap.tensors.anomaly import Detection, Outcome
from tensortap.tensors.baseline import LEARNING_STEPS, Baseline, Symptom, Thresholds, is_spoiled
from tensortap.tensors.probes import record
from tensortap.tensors.probes.record import Records
from tensortap.tensors.slots import MODEL, Role, Slot, Slots
from tensortap.tensors.stats import Reading, read

_Faults: TypeAlias = dict[Reading, Symptom]

_PRECEDING = 8
_EPISODES = 8  # of something mild that comes and goes, after which it is the model's habit
# These may be zero while the true input, such as token ids, is not.
_SIDE_INPUT = re.compile(r"\[[1-9]\d*\]|mask|bias|past|cache")
_EXTREMES = [record.LOW, record.HIGH]
_NONFINITE = [record.NAN, record.POSINF, record.NEGINF]


class Detector:
    """Compares each step's records with its layers' baselines, which it learns as it goes."""

    def __init__(self, slots: Slots, thresholds: Thresholds) -> None:
        self._slots, self._thresholds = slots, thresholds
        self.trunk: set[str] = set()  # the layers that are known to feed, or be fed by, another
        self._learning_steps = 0
        self._baselines: dict[int, Baseline] = {}
        # Records that exceed these words nowhere hold nothing new, so nearly every step is
        # settled by one comparison, without decoding.
        self._familiar = np.full((slots.capacity, record.WORDS), record.ONES, np.uint64)
        # The same for a count of zeros that equals that of all values.
        self._familiar_blank = np.full(slots.capacity, record.ONES, np.uint64)

    @property
    def learning(self) -> bool:
        """Whether the probes' bounds may still be too wide to flag an explosion."""
        return self._learning_steps > 0

    def admit(self, slot: Slot) -> None:
        self._learning_steps = LEARNING_STEPS
        baseline = self._baselines[slot.index] = Baseline(slot, self._thresholds)
        self._familiar[slot.index, _EXTREMES + _NONFINITE] = record.ONES if slot.temporary else 0
        self._familiar_blank[slot.index] = record.ONES
        self._slots.set_bounds(slot, *baseline.bounds())

    def start_again(self) -> None:
        """Forget all baselines, which new weights have outdated."""
        for slot in filter(None, self._slots.by_index[:]):
            self.admit(slot)

    def passes(self, steps: Records) -> bool:
        """Whether these steps, stacked, hold nothing new, so that none needs `examine`."""
        _, slots, words = steps.shape
        if self.learning or (steps.max(0) > self._familiar[:slots, :words]).any():
            return False
        return not self._newly_blank(steps).any()

    def examine(self, records: Records, *, zero_argument: bool = False) -> list[Detection]:
        """One detection for each independent fault. Learns from a step that has none."""
        self._learning_steps -= 1
        unfamiliar = (records > self._familiar[: len(records)]).any(1) | self._newly_blank(records)
        if not unfamiliar.any():
            return []
        slots = self._slots.by_index[:]
        fresh = read(records, [slots[i] for i in np.flatnonzero(unfamiliar) if i < len(slots)])
        if records[:, record.PADDING].any():
            # Where rows mean something else, as in one expert's tokens, padding shows as live.
            batched = {reading.slot for reading in _batched(read(records, slots))}
            fresh = [r for r in fresh if r.slot in batched or not self._of(r).fault(r.stats)]
        blank = _has_blank_input(records, slots)
        if zero_argument:  # Such zeros are no fault, and no habit that should hide a later one.
            fresh = [r for r in fresh if r.stats.zeros < r.stats.count]
        habit = False
        if any(self._fault(r) or (self._of(r).vanished(r.stats) and not blank) for r in fresh):
            readings = read(records, slots)
            new = {reading.slot for reading in fresh}
            if faults := self._faults(readings, new, blank=blank or zero_argument):
                detections = self._explain(faults, readings)
                if not (habit := self._has_become_habit(detections[0], faults)):
                    return detections

        hot = {r: symptom for r in fresh if (symptom := self._of(r).overflow(r.stats))}
        for reading in fresh:
            if not blank or reading.stats.neginf:
                self._learn(reading, familiar=reading not in hot, habit=habit)
        for reading, symptom in hot.items():
            return [self._blame(reading, symptom, read(records, slots), [*hot])]
        return []

    def revisit(self, earlier: Detection, records: Records) -> Detection:
        """Sharpen an earlier detection by this step's look inside its layer, even a healthy one."""
        readings = read(records, self._slots.by_index[:])
        for reading in readings:
            if reading.slot is earlier.noticed.slot:
                again = self._blame(reading, earlier.symptom, readings, [])
                return earlier if again.blamed is reading else again
        return earlier

    def begins_spoiled(self, records: Records) -> bool:
        """Whether the first tensor that the step probed held a NaN or an Inf."""
        return any(is_spoiled(one.stats) for one in read(records, self._slots.by_index[:])[:1])

    def _of(self, reading: Reading) -> Baseline:
        return self._baselines[reading.slot.index]

    def _newly_blank(self, records: Records) -> NDArray[np.bool_]:
        zeros = records[..., record.ZEROS]
        blank: NDArray[np.bool_] = zeros == records[..., record.COUNT]
        return blank & (zeros > self._familiar_blank[: zeros.shape[-1]])

    def _fault(self, reading: Reading) -> Symptom | None:
        """A model may well take a NaN or a huge value, so an input alone is never a fault."""
        given = reading.slot.point.role == Role.GIVEN
        return None if given else self._of(reading).fault(reading.stats)

    def _faults(self, readings: list[Reading], fresh: set[Slot], *, blank: bool) -> _Faults:
        faults = {r: symptom for r in readings if r.slot in fresh and (symptom := self._fault(r))}
        nonfinite = [reading for reading in faults if faults[reading].nonfinite]
        before_norms = [one for one in nonfinite if one.slot.point.role == Role.PRENORM]
        if len(before_norms) < len(nonfinite):  # No norm hid it, so it is the block's as usual.
            faults = {r: symptom for r, symptom in faults.items() if r not in before_norms}
        if faults and not self._are_first_tokens(faults, readings):
            return faults
        # A side branch, such as an adapter, may be turned off. Zeros count where they must matter.
        standing = [r for r in readings if not r.slot.temporary and r.slot.point.role != Role.GIVEN]
        ends = [r for r in standing if r.slot.point.module == MODEL][:1] or [
            r for r in standing[-1:] if not r.slot.point.in_layer
        ]
        vanished = [r for r in standing if self._of(r).vanished(r.stats) and not blank]
        in_trunk = [r for r in vanished if r.slot.point.module in self.trunk]
        # A gated output may well be empty, as a detector's is when it finds nothing.
        if any(end in vanished and not self._of(end).is_gated for end in ends):
            in_trunk = in_trunk or vanished
        return dict.fromkeys(in_trunk, Symptom("zeros"))

    def _are_first_tokens(self, faults: _Faults, readings: list[Reading]) -> bool:
        """Whether these are a sound model's massive activations, seen for the first time."""
        first = min(faults, key=lambda reading: reading.onset)
        return (
            all(
                s.kind == "explosion" and self._of(r).could_be_habit(r.stats)
                for r, s in faults.items()
            )
            and self._of(first).looks_like_first_tokens(first)
            and not any(baseline.has_been_massive for baseline in self._baselines.values())
            and not self._bad_input(first, faults[first], readings)
        )

    def _explain(self, faults: _Faults, readings: list[Reading]) -> list[Detection]:
        """A NaN or an Inf is reported as one, whatever lesser fault came before it."""
        ordered = sorted(faults, key=lambda reading: reading.onset)
        nonfinite = [reading for reading in ordered if faults[reading].nonfinite]
        first = ordered[0]
        if not nonfinite:
            return [self._trace(first, faults[first], readings, ordered)]
        worst = self._trace(nonfinite[0], faults[nonfinite[0]], readings, nonfinite)
        if first is nonfinite[0]:
            return [worst]
        exploded = ordered[: ordered.index(nonfinite[0])]
        earlier = self._trace(first, faults[first], readings, exploded)
        if self._of(first).looks_like_first_tokens(first):
            return [worst]
        rows = [set(record.flagged_rows(one.words)) for one in (first, nonfinite[0])]
        if first.rows == nonfinite[0].rows and rows[0] != rows[1]:
            return [worst, earlier]  # They spoiled different requests.
        return [earlier._replace(outcome=worst.worst, bad=worst.bad)]

    def _trace(
        self, first: Reading, symptom: Symptom, readings: list[Reading], bad: list[Reading]
    ) -> Detection:
        """Moves the blame back to an input or a layer that already showed the same trouble."""
        if given := self._bad_input(first, symptom, readings):
            return self._blame(*given, readings, bad)
        for reading in readings[: readings.index(first)]:
            own = reading.slot.point.role != Role.GIVEN and not reading.slot.temporary
            if own and reading not in bad and (hint := self._hint(reading, symptom)):
                spoiled = is_spoiled(reading.stats)  # then its rows were found not to be the step's
                if not spoiled:
                    return self._blame(reading, hint, readings, bad)
        return self._blame(first, symptom, readings, bad)

    def _hint(self, reading: Reading, later: Symptom) -> Symptom | None:
        baseline = self._of(reading)
        if later.nonfinite:
            return baseline.nonfinite(reading.stats)
        return baseline.jump(reading.stats) if later.kind == "explosion" else None

    def _bad_input(
        self, first: Reading, symptom: Symptom, readings: list[Reading]
    ) -> tuple[Reading, Symptom] | None:
        """An input of the call that explains a fault, and what is wrong with it."""
        given = [r for r in readings if r.slot.point.role == Role.GIVEN and r.first < first.first]
        layers = [r for r in readings if r.slot.point.in_layer and r.first < first.first]
        for reading in given:
            # Later inputs may be masks, of which only a NaN or +Inf says anything.
            sure = reading is given[0] or reading.stats.nan or reading.stats.posinf
            hint = self._hint(reading, symptom) if sure or not symptom.nonfinite else None
            if reading.stats.max and self._of(reading).steps == 0 and symptom.kind == "explosion":
                found = self._of(reading).fault(reading.stats)
                hint = found if found and not found.nonfinite else None
            if not hint:
                continue
            # If the first layers were sound, the model has coped with it, unless it enters late.
            enters_late = reading is not given[0] and self._of(reading).steps > 0
            if enters_late or not layers or self._hint(layers[0], symptom):
                return reading, hint
        return None

    def _has_become_habit(self, detection: Detection, faults: _Faults) -> bool:
        """Something mild that keeps coming and going, or follows the input, is no fault.

        A fault that stays is one episode, however long it lasts.
        """
        if not all(self._of(reading).could_be_habit(reading.stats) for reading in faults):
            return False
        slot = next(iter(faults)).slot
        baseline = self._baselines[slot.index]
        if not baseline.in_episode or detection.noticed.slot.point.role == Role.GIVEN:
            baseline.episodes += 1
        baseline.in_episode = True
        self._familiar[slot.index, _EXTREMES] = 0  # so that its next healthy step is seen
        return baseline.episodes > _EPISODES

    def _learn(self, reading: Reading, *, familiar: bool, habit: bool) -> None:
        slot, baseline = reading.slot, self._of(reading)
        baseline.learn(reading, habit=habit)
        if habit:
            baseline.episodes = 0
        self._learning_steps = max(self._learning_steps, LEARNING_STEPS - baseline.steps)
        self._familiar_blank[slot.index] = record.ONES if baseline.may_be_blank else 0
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
        inner = [
            reading
            for reading in earlier
            if reading.slot.temporary
            and reading.first > since
            # Layers may share a module, such as an activation, which then goes bad in a later one.
            and reading.onset < noticed.onset
        ]
        inner.sort(key=lambda reading: reading.onset)
        blamed, found = self._first_bad(inner, symptom, noticed)
        outcome = None
        if symptom.nonfinite and (limit := self._of(noticed).wide_limit) < np.inf:
            before = [reading for reading in inner if reading.onset < blamed.onset]
            cause, growth = self._first_bad(before, Symptom("explosion", limit), blamed)
            if cause is not blamed:
                outcome, blamed, found = Outcome(found.kind, blamed.slot.point.name), cause, growth
        preceding = [
            reading
            for reading in earlier
            if reading.first < blamed.first and reading.slot.point.role in _SHOWN
        ]
        batched = {reading.slot for reading in _batched(readings)}
        bad = [reading for reading in bad if reading.slot in batched]
        return Detection(found, blamed, noticed, preceding[-_PRECEDING:], bad, outcome)

    def _first_bad(
        self, inner: list[Reading], symptom: Symptom, otherwise: Reading
    ) -> tuple[Reading, Symptom]:
        """Inner modules have no history, so they answer to the limit of the one that noticed."""
        if symptom.kind == "zeros":  # Only those after the last that had any value count.
            live = [n for n, one in enumerate(inner) if one.stats.zeros < one.stats.count]
            inner = inner[live[-1] + 1 :] if live else inner
            return next(iter(inner), otherwise), symptom
        for reading in inner:
            baseline = self._of(reading)
            if symptom.nonfinite:
                found = baseline.nonfinite(reading.stats)
            elif symptom.kind == "overflow":
                found = baseline.overflow(reading.stats)
            else:
                exploded = baseline.magnitude(reading.stats) > (symptom.limit or np.inf)
                found = symptom if exploded else None
            if found:
                return reading, found
        return otherwise, symptom


_SHOWN = (Role.LAYER, Role.EXTRA, Role.OBSERVED, Role.PART, Role.INNER)


def _has_blank_input(records: Records, slots: list[Slot | None]) -> bool:
    """An input of zeros is a dummy, or silence, and shows nothing of the model's range."""
    inputs = read(records, [one for one in slots if one and one.point.role == Role.GIVEN])
    if not inputs or _SIDE_INPUT.search(inputs[0].slot.point.name):
        return False
    return 0 < inputs[0].stats.zeros == inputs[0].stats.count


def _batched(readings: list[Reading]) -> list[Reading]:
    """Those whose rows are the step's: layers with as many as the first block, and the rest."""
    blocks = [r for r in readings if r.slot.point.in_layer]
    blocks.sort(key=lambda reading: reading.slot.point.module != reading.slot.point.block)
    return [
        reading
        for reading in readings
        if reading.slot.point.role in (Role.LAYER, Role.OBSERVED, Role.PART, Role.PRENORM)
        and (not reading.slot.point.in_layer or reading.rows == blocks[0].rows)
    ]

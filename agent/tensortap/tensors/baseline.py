"""What one tensor has shown in healthy steps, and so what would be wrong for it."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from tensortap.tensors.slots import MODEL, Role, Slot
from tensortap.tensors.stats import Stats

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

"""What one tensor has shown in healthy steps, and so what would be wrong for it."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from tensortap.tensors.probes import record
from tensortap.tensors.slots import MODEL, Role, Slot
from tensortap.tensors.stats import Reading, Stats

Kind: TypeAlias = Literal["nan", "inf", "explosion", "zeros", "overflow"]

LEARNING_STEPS = 16
_WHILE_LEARNING = 100  # so many times more room, since a few steps show little of the range
_SLACK = 1.25  # the peak may lag by this much, so that not every small new extreme is decoded
_SUSPECT = 8  # times the peak: no anomaly by itself, but the likely cause of a later explosion
# Needs no history: squares of such values are about to leave fp32, where norms are computed.
_CEILING = 1e18
_MASK_FILL = -1e10  # masks that are neither -inf nor the least value use -1e4 or -1e9
# A sound transformer gives a few values of a sequence's first token about this size.
_MASSIVE_FROM, _MASSIVE_UP_TO = 1e3, 1e5
_PLAUSIBLE = 1e6  # no larger magnitude is ever taken for a habit of the model
_STEPS_BEFORE_ZEROS = 4


class Symptom(NamedTuple):
    kind: Kind
    limit: float | None = None

    @property
    def nonfinite(self) -> bool:
        return self.kind in ("nan", "inf")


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
    """The range, masks and zeros of one tensor in healthy steps."""

    def __init__(self, slot: Slot, thresholds: Thresholds) -> None:
        self.slot = slot
        self.steps = 0
        self.episodes = 0  # runs of steps whose first fault was here
        self.in_episode = False
        self.has_been_massive = False
        self._peak = 1.0  # so that a quiet start, such as all zeros, sets no trap
        self._learned_peak = 1.0
        self._outlier = 0.0  # the largest sound magnitude far above the peak, which it leaves alone
        self._row_sizes = math.inf, 0.0  # the least and the most values in a row
        self._zero_share = 0.0  # the largest
        # Whether it may hold -inf by design.
        self._masks = slot.point.role in (Role.EXTRA, Role.OBSERVED, Role.INPUT)
        # Models start to mask their own output when they first see padding.
        self._may_start_masking = slot.point.module == MODEL or slot.point.role == Role.PART
        self._has_gaps = False  # an input whose NaN or Inf the model takes for a missing value
        self._runs_hot = False
        self._largest = slot.dtype.largest or math.inf
        self._factor = None if slot.point.role == Role.OBSERVED else thresholds.explosion
        narrow = self._largest < 1e5 and slot.point.role != Role.GIVEN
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
        usual = widest if self.steps < LEARNING_STEPS else min(self._peak * self._factor, widest)
        return max(usual, min(self._outlier * _SUSPECT, _PLAUSIBLE))

    @property
    def wide_limit(self) -> float:
        """A limit for tensors near this one that have no history of their own."""
        limit = self.limit
        return max(min(limit * _WHILE_LEARNING, _CEILING), limit)

    @property
    def may_be_blank(self) -> bool:
        """Whether it may be all zeros."""
        watched = self.slot.point.role in (Role.LAYER, Role.PART, Role.OBSERVED)
        known = self.steps >= _STEPS_BEFORE_ZEROS and self._zero_share < 0.95
        return not (watched and known and self.slot.dtype.floating)

    @property
    def is_gated(self) -> bool:
        """Whether many of its values are zero by design, as after a ReLU, a threshold or a mask."""
        return self._zero_share >= 0.25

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
        stray = self.steps and not self._may_start_masking and self._stray_neginf(stats)
        if is_spoiled(stats) or stray:
            return Symptom("inf")
        return Symptom("explosion", self.limit) if self.magnitude(stats) > self.limit else None

    def vanished(self, stats: Stats) -> bool:
        """Whether it is all zeros, and has too many values for that to be chance."""
        least = 256 if self.is_gated else 4
        return stats.zeros == stats.count >= least and not self.may_be_blank

    def overflow(self, stats: Stats) -> Symptom | None:
        """A warning: the step's results are still right."""
        near = self._overflow and self.magnitude(stats) > self._overflow
        return Symptom("overflow", self._overflow) if near else None

    def nonfinite(self, stats: Stats) -> Symptom | None:
        """A NaN or an Inf that is new enough to explain one further on."""
        if not self._has_gaps and (is_spoiled(stats) or self._stray_neginf(stats)):
            return Symptom("nan" if stats.nan else "inf")
        return None

    def jump(self, stats: Stats) -> Symptom | None:
        """A growth that is large enough to explain an explosion further on."""
        learned = self.steps >= (1 if self.slot.point.role == Role.GIVEN else LEARNING_STEPS)
        limit = max(self._peak, self._outlier) * _SUSPECT
        jumped = learned and self.limit < math.inf and self.magnitude(stats) > limit
        return Symptom("explosion", limit) if jumped else None

    def looks_like_first_tokens(self, reading: Reading) -> bool:
        """Whether its large values may be those that the steps behind a cached prefix never show.

        They are a few values of a few tokens, or they come with the first longer sequences.
        """
        stats, (least, most) = reading.stats, self._row_sizes
        if self.in_episode or self.magnitude(stats) > _MASSIVE_UP_TO:
            return False
        if least == most and _row_size(reading) >= 2 * most:
            return True
        large, flagged = _large_values(stats), len(record.flagged_rows(reading.words))
        if len(self.slot.shape) <= 2 and reading.rows > 1 and 2 * flagged > reading.rows:
            return False  # A row is a token, so this is a channel that is large for most of them.
        return stats.count >= large * (40 if large <= 4 * max(flagged, 1) else 400)

    def could_be_habit(self, stats: Stats) -> bool:
        """Whether a sound model could give this for some inputs."""
        return not is_spoiled(stats) and self.magnitude(stats) <= _PLAUSIBLE

    def learn(self, reading: Reading, *, habit: bool = False) -> None:
        """With `habit`, this had been taken for a fault, and is the usual from now on."""
        stats, magnitude = reading.stats, self.magnitude(reading.stats)
        far = self.steps >= LEARNING_STEPS and magnitude > self._peak * (self._factor or math.inf)
        if (far or magnitude > self.limit) and not habit:
            self._outlier = max(self._outlier, magnitude)
            self.has_been_massive |= magnitude >= _MASSIVE_FROM
        else:
            self._peak = max(self._peak, magnitude)
        self.steps += 1
        if self.steps <= LEARNING_STEPS or habit:
            self._learned_peak = self._peak
        self.in_episode = False
        self._masks |= stats.neginf > 0 or self._is_filled(stats)
        self._has_gaps |= bool(stats.nan or stats.posinf)
        self._runs_hot |= self.overflow(stats) is not None
        if stats.count:
            size, (least, most) = _row_size(reading), self._row_sizes
            self._row_sizes = min(least, size), max(most, size)
            self._zero_share = max(self._zero_share, stats.zeros / stats.count)
        if magnitude >= _MASSIVE_FROM and (large := _large_values(stats)) <= 4:
            tokens = stats.count / max(math.prod(self.slot.shape[-1:]), 1)
            self.has_been_massive |= tokens > 2 * large and self.slot.point.in_layer

    def _stray_neginf(self, stats: Stats) -> bool:
        """Top-k scores are mostly -inf, and a layer that showed -inf before uses it as a mask."""
        return not self._masks and 0 < 2 * stats.neginf <= stats.count

    def _is_filled(self, stats: Stats) -> bool:
        """Whether it holds a mask's value, such as the dtype's least, give or take a bias."""
        least = stats.min or 0
        # A mask's other values are small, and a garbage input's are not.
        small = self.slot.point.role != Role.GIVEN or (stats.max or 0) <= self._peak * _SUSPECT
        if self._may_start_masking and small and _MASK_FILL < least < -self.limit:
            return True
        share = 0.999 if self.slot.dtype.name == "float16" else 0.99
        return self.slot.dtype.size > 1 and least < -share * self._largest


def is_spoiled(stats: Stats) -> bool:
    """Whether it holds a NaN or an Inf that no mask explains."""
    return bool(stats.nan or stats.posinf or 0 < stats.neginf == stats.count)


def _large_values(stats: Stats) -> float:
    """How many values of the largest magnitude would make up its norm."""
    return ((stats.l2norm or 0) / stats.absmax) ** 2 if stats.absmax else math.inf


def _row_size(reading: Reading) -> float:
    return reading.stats.count / max(reading.rows * reading.probes, 1)

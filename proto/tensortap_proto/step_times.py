"""Step times by load, as the agent sums them up and the collector merges them.

Time grows roughly as a power of load, so both are averaged as logarithms. Those means also say
where in its range a bucket's steps lay, which a comparison corrects for.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from tensortap_proto.fleet_pb2 import StepBucket

PHASES = ("prefill", "decode", "mixed")
# The upper ends of the ranges: 0 for unknown, then 1, 2, 3, 4, 6, 8, 12 and so on. Engines pad a
# batch up to such sizes, so a range ends with one.
EDGES = tuple(sorted({0, *(size << power for size in (1, 3) for power in range(60))}))


class Load(NamedTuple):
    """A step's amount of work, as `StepBucket` defines it. 0 is unknown."""

    tokens: int = 0
    sequences: int = 0
    context: int = 0
    attended: int = 0


class Key(NamedTuple):
    """What the steps of one bucket share."""

    phase: str
    on_device: bool
    from_shape: bool
    ranges: tuple[int, ...]  # for each part of the load, an index of EDGES


@dataclass(frozen=True, slots=True)
class Sums:
    """Sums over a bucket's steps, so that two are merged by adding them."""

    steps: int
    graph_steps: int
    eager_steps: int
    seconds: float
    log_seconds: float
    log_squares: float  # of log_seconds
    log_load: tuple[float, ...]  # with 0 for a part that is unknown

    def __add__(self, other: Self) -> "Sums":
        return Sums(
            self.steps + other.steps,
            self.graph_steps + other.graph_steps,
            self.eager_steps + other.eager_steps,
            self.seconds + other.seconds,
            self.log_seconds + other.log_seconds,
            self.log_squares + other.log_squares,
            tuple(map(sum, zip(self.log_load, other.log_load, strict=True))),
        )

    @property
    def typical_seconds(self) -> float:
        return math.exp(self.log_seconds / self.steps)

    @property
    def log_variance(self) -> float:
        return max(self.log_squares / self.steps - (self.log_seconds / self.steps) ** 2, 0.0)


def encode(key: Key, sums: Sums) -> StepBucket:
    tokens, sequences, context, attended = (
        math.exp(total / sums.steps) if known else 0.0
        for known, total in zip(key.ranges, sums.log_load, strict=True)
    )
    return StepBucket(
        phase=key.phase,
        on_device=key.on_device,
        from_shape=key.from_shape,
        ranges=bytes(key.ranges),
        tokens=tokens,
        sequences=sequences,
        context=context,
        attended=attended,
        steps=sums.steps,
        graph_steps=sums.graph_steps,
        eager_steps=sums.eager_steps,
        typical_seconds=sums.typical_seconds,
        spread=math.sqrt(sums.log_variance),
        mean_seconds=sums.seconds / sums.steps,
    )


def decode(bucket: StepBucket) -> tuple[Key, Sums] | None:
    """None for a bucket that no agent would send."""
    load = bucket.tokens, bucket.sequences, bucket.context, bucket.attended
    steps, ranges = bucket.steps, tuple(bucket.ranges)
    if not (
        steps >= max(bucket.graph_steps + bucket.eager_steps, 1)
        and bucket.phase in ("", *PHASES)
        and len(ranges) == len(load)
        and max(ranges) < len(EDGES)
        and steps < 2**48
        and all(0 <= part <= EDGES[-1] for part in load)
        and 0 <= bucket.spread < 100
        and all(0 < seconds < 1e9 for seconds in (bucket.typical_seconds, bucket.mean_seconds))
    ):
        return None
    log_seconds = math.log(bucket.typical_seconds)
    return Key(bucket.phase, bucket.on_device, bucket.from_shape, ranges), Sums(
        steps,
        bucket.graph_steps,
        bucket.eager_steps,
        steps * bucket.mean_seconds,
        steps * log_seconds,
        steps * (bucket.spread**2 + log_seconds**2),
        tuple(steps * math.log(max(part, 1)) for part in load),
    )

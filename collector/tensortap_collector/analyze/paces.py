"""How fast each replica is now, and what the detector of slow ones remembers between rounds."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from tensortap_collector.analyze.slowness import BASES, Trail


class Slowdown(NamedTuple):
    factor: float
    basis: str  # one of `slowness.BASES`
    phase: str  # empty for all
    shared: bool  # Most of its version is as slow, so draining it will not help.
    culprit: str  # a worker's id, unless it is not known which rank the others wait for
    text: str


class Pace(NamedTuple):
    """One model of one replica."""

    service: str
    replica: str
    worker: str  # the culprit, or else its slowest rank
    model: str
    version: str
    factor: float | None  # its typical step over its peers', if they can be compared
    peers: int
    slow: Slowdown | None


class Baseline(NamedTuple):
    """A worker's past as it was before a slowdown, which would otherwise become part of it."""

    times: bytes  # a StepTimes, or empty while the worker's own past serves
    expires: int  # this and the rest in milliseconds
    found: int = 0  # when it was first found slow, or 0 if its issue has been resolved since
    resolved: int = 0  # when that was
    accepted: int = 0  # Its past begins here, since its speed then was taken to be right.


@dataclass
class PaceMemory:
    """A new collector takes over the baselines. The trails take only a minute to make again."""

    baselines: Mapping[str, Baseline] = field(default_factory=dict)
    rows: Mapping[str, int] = field(default_factory=dict)  # of the trails
    trails: list[Trail] = field(default_factory=lambda: [Trail.empty(0) for _ in BASES])
    paces: Sequence[Pace] = ()  # the last round's result
    weights_ages: Mapping[object, int] = field(default_factory=dict)  # by process and model
    # When the issue about its slow replicas was last resolved, by service and model.
    resolved: Mapping[tuple[str, str], int] = field(default_factory=dict)
    awaited: Set[tuple[str, str]] = frozenset()  # those for which the next round needs that

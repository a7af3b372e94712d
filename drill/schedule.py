"""Draws a whole run from a seed, with the expected answers, before anything starts."""

import enum
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from drill.kinds import Answer, Draw, Fault, Kind, Service

REPLICAS = {Service.CHAT: 3, Service.SHARDED: 1, Service.WRITER: 3}  # that can be victims
RANKS = {Service.CHAT: 1, Service.SHARDED: 2, Service.WRITER: 1}
_LAYERS = 6
_INCIDENTS_BETWEEN_INTERLUDES = 5


@dataclass(frozen=True)
class Incident:
    kind: Kind
    victim: int  # the replica's place in its service
    rank: int | None  # in a replica that has several
    fault: Fault
    answer: Answer


class Interlude(enum.StrEnum):
    """A time in which nothing is wrong."""

    SOUND = "sound period"
    SCALE_DOWN = "scale-down"
    ROLLOUT = "rollout"


class _Deck:
    """Deals each number once before it deals any again."""

    def __init__(self, size: int, rng: random.Random) -> None:
        self._size, self._rng, self._left = size, rng, list[int]()

    def deal(self) -> int:
        self._left = self._left or self._rng.sample(range(self._size), self._size)
        return self._left.pop()


def schedule(kinds: Iterable[Kind], seed: int) -> list[Incident | Interlude]:
    """The incidents take turns among the victims and the layers, so that a run tries them all."""
    rng = random.Random(seed)
    order = sorted(kinds, key=lambda kind: kind.name)
    rng.shuffle(order)
    victims = {service: _Deck(count, rng) for service, count in REPLICAS.items()}
    layers = _Deck(_LAYERS, rng)
    steps: list[Incident | Interlude] = []
    interludes = [Interlude.SCALE_DOWN, Interlude.SOUND, Interlude.ROLLOUT]
    for number, kind in enumerate(_fatal_last(order)):
        if number and number % _INCIDENTS_BETWEEN_INTERLUDES == 0:
            steps.append(interludes.pop(0) if interludes else Interlude.SOUND)
        service = kind.service
        rank = rng.randrange(RANKS[service]) if RANKS[service] > 1 else None
        plan = kind.plan(Draw(layers.deal(), rng))
        steps.append(Incident(kind, victims[service].deal(), rank, *plan))
    return steps


def _fatal_last(order: Sequence[Kind]) -> list[Kind]:
    """vLLM is too slow to start again, so what ends it swaps with its service's last incident."""
    result = list(order)
    for kind in order:
        if kind.is_fatal and kind.service is not Service.WRITER:
            at = result.index(kind)
            last = max(place for place, one in enumerate(result) if one.service is kind.service)
            result[at], result[last] = result[last], kind
    return result

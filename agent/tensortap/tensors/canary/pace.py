"""When a canary runs. The caller brings the clock."""

import math

from tensortap._base import env

SHARE = 0.0025  # of a worker's time, by default
RUNS = 2  # in a round, so that a difference is confirmed at once, however rare rounds are
SHORTEST_PAUSE = 10.0  # seconds; each round also costs a heartbeat


class Pace:
    """A round is due at first, and then whenever the one before has been paid for."""

    def __init__(self) -> None:
        self._share = env.read("TENSORTAP_CANARY_SHARE", parse=_share, default=SHARE)
        self._next = -math.inf

    def due(self, now: float) -> bool:
        return now >= self._next

    def seconds_left(self, now: float) -> float:
        return max(self._next - now, 0.0)

    def charge(self, seconds: float, now: float) -> None:
        """A round that ended at `now` took `seconds` of the worker's time."""
        self._next = now + max(seconds / self._share, SHORTEST_PAUSE)

    def restart(self) -> None:
        """New weights need a first run."""
        self._next = -math.inf


def _share(setting: env.Setting) -> float:
    if not (share := env.number(setting, most=1)):
        raise setting.invalid("above 0")
    return share

"""When a canary runs. The caller brings the clock."""

import math

SHARE = 0.0025  # of a worker's time
RUNS = 2  # in a round, so that a difference is confirmed at once, however rare rounds are
SHORTEST_PAUSE = 10.0  # seconds; each round also costs a heartbeat


class Pace:
    """A round is due at first, and then whenever the one before has been paid for."""

    def __init__(self) -> None:
        self._next = -math.inf

    def due(self, now: float) -> bool:
        return now >= self._next

    def seconds_left(self, now: float) -> float:
        return max(self._next - now, 0.0)

    def charge(self, seconds: float, now: float) -> None:
        """A round that ended at `now` took `seconds` of the worker's time."""
        self._next = now + max(seconds / SHARE, SHORTEST_PAUSE)

    def restart(self) -> None:
        """New weights need a first run."""
        self._next = -math.inf

"""Makes the ranks of a `torch.distributed` job run a canary after the same steps."""

import math
from collections import Counter

import torch

_LONGEST_GAP, _SHORTEST_GAP = 10.0, 1.0  # seconds between two decisions
_MOST_STEPS = 1024

_agreements: Counter[str] = Counter()


def in_job() -> bool:
    group = torch.distributed
    return group.is_available() and group.is_initialized() and group.get_world_size() > 1


class Agreement:
    """Ranks that exchange tensors in a step count the same steps, but their clocks differ.

    So the first rank to reach an agreed step decides whether a round follows it, and which step is
    next. It leaves that in the job's store for the others. No rank waits for another, so those
    that are independent may take steps at any rate.
    """

    def __init__(self, name: str) -> None:
        _agreements[name] += 1
        self._prefix = f"tensortap/canary/{name}/{_agreements[name]}"
        self._steps, self._next, self._gap = 0, 1, 1
        self._decided_at: float | None = None

    def count_step(self) -> bool:
        """Return whether to call `decide`."""
        self._steps += 1
        return self._steps == self._next

    def decide(self, seconds_left: float, now: float) -> bool:
        """Return whether to run a round. After an error, no step is ever agreed again."""
        gap = 1
        if self._decided_at is not None:
            rate = self._gap / max(now - self._decided_at, 1e-6)
            seconds = min(max(seconds_left, _SHORTEST_GAP), _LONGEST_GAP)
            gap = min(math.ceil(rate * seconds), 2 * self._gap, _MOST_STEPS)
        store = torch.distributed.distributed_c10d._get_default_store()
        key = f"{self._prefix}/{self._steps}"
        decision = store.compare_set(key, "", f"{seconds_left <= 0:d} {gap}")
        if store.add(f"{key}/read", 1) == torch.distributed.get_world_size():
            store.delete_key(key)
            store.delete_key(f"{key}/read")
        run, self._gap = map(int, decision.split())
        self._next, self._decided_at = self._steps + self._gap, now
        return bool(run)

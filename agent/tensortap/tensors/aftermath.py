"""Keeps the blame on the first bad layer when its NaN lives on in a cache.

After one bad step, a KV cache or an encoder's output makes a later, healthy layer the first to
go wrong in the steps that follow.
"""

from collections.abc import Hashable, Sequence

from tensortap.tensors.anomaly import Finding
from tensortap.tensors.step import Step

_REMEMBERED = 4096


class Aftermath:
    def __init__(self) -> None:
        # By request id or by state object. The steps stay too: they keep those ids unique.
        self._causes: dict[Hashable, tuple[Finding, Step]] = {}

    def cause_of(self, finding: Finding, step: Step, request_ids: Sequence[str]) -> Finding:
        """The earlier finding that explains this one, or else this one."""
        states = [id(reference) for reference in step.state]
        known = [self._causes[key][0] for key in states if key in self._causes]
        if all(one in self._causes for one in request_ids):
            known += [self._causes[one][0] for one in request_ids]
        cause = next((earlier for earlier in known if _runs_before(earlier, finding)), finding)
        for key in (*states, *request_ids):
            self._causes[key] = cause, step
        while len(self._causes) > _REMEMBERED:
            del self._causes[next(iter(self._causes))]
        return cause

    def forget(self, healthy: Step) -> None:
        if self._causes:
            for key in (*map(id, healthy.state), *healthy.request_ids):
                self._causes.pop(key, None)


def _runs_before(one: Finding, other: Finding) -> bool:
    """Slots are born in the order in which their modules first ran."""
    a, b = one.noticed.slot, other.noticed.slot
    return a.point.block != b.point.block and a.born < b.born

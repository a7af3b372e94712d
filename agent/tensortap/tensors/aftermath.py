"""Keeps the blame on the first bad layer when its NaN lives on in a cache.

After one bad step, a KV cache or an encoder's output makes a later, healthy layer the first to
go wrong in the steps that follow.
"""

from collections.abc import Hashable, Sequence

from tensortap.tensors.anomaly import Finding
from tensortap.tensors.slots import Slot
from tensortap.tensors.step import Step

_REMEMBERED = 4096


class Aftermath:
    def __init__(self) -> None:
        # By request id or state. States stay too, which keeps their ids unique.
        self._causes: dict[Hashable, tuple[Slot, Sequence[object]]] = {}
        self._latest: dict[Slot, Finding] = {}

    def cause_of(self, finding: Finding, step: Step, request_ids: Sequence[str]) -> Finding:
        """The earlier finding that explains this one, or else this one."""
        slot, states = finding.noticed.slot, [id(reference) for reference in step.state]
        self._latest[slot] = finding
        known = [self._causes[key][0] for key in states if key in self._causes]
        if all(one in self._causes for one in request_ids):
            known += [self._causes[one][0] for one in request_ids]
        cause = next((earlier for earlier in known if _runs_before(earlier, slot)), slot)
        for key in (*states, *request_ids):
            self._causes[key] = cause, step.state
        while len(self._causes) > _REMEMBERED:
            del self._causes[next(iter(self._causes))]
        return self._latest[cause]

    def forget(self, healthy: Step) -> None:
        if self._causes:
            for key in (*map(id, healthy.state), *healthy.request_ids):
                self._causes.pop(key, None)


def _runs_before(one: Slot, other: Slot) -> bool:
    """Slots are born in the order in which their modules first ran."""
    return one.point.block != other.point.block and one.born < other.born

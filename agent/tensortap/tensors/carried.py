"""Keeps the blame on the block where a fault began, while a cache carries it to later steps.

After one bad step, a KV cache or an encoder's output makes a later, healthy layer the first to go
wrong in the steps that follow.
"""

import re
from collections.abc import Hashable, Sequence

from tensortap._core.step import Step
from tensortap.tensors.anomaly import Detection
from tensortap.tensors.slots import Role, Slot

_REMEMBERED = 4096
_LINGERING_NS = 60 * 10**9  # after a NaN, in which a later block's is taken to be from the cache
# Where the result of attention first shows: the kernel's own module, or the projection after it.
_KERNEL = re.compile(r"(.+\.\w*(?:attn|attention))\.(?:attn|attention)")
_PROJECTION = re.compile(r"(.+\.\w*(?:attn|attention))\.(?:o_proj|out_proj|c_proj|dense|wo)")


class CarriedBlame:
    """Remembers which fault each request and each cache has met."""

    def __init__(self) -> None:
        # By request id or state. States stay too, which keeps their ids unique.
        self._causes: dict[Hashable, tuple[Slot, Sequence[object]]] = {}
        self._latest: dict[Slot, Detection] = {}
        self._in_shared_cache: Detection | None = None  # the latest NaN or Inf to have reached it
        self._lingers_until_ns = 0

    def cause_of(self, detection: Detection, step: Step, request_ids: Sequence[str]) -> Detection:
        """The earlier detection that explains this one, or else this one."""
        slot, states = detection.noticed.slot, [id(reference) for reference in step.state]
        self._latest[slot] = detection
        known = [self._causes[key][0] for key in states if key in self._causes]
        if all(one in self._causes for one in request_ids):
            known += [self._causes[one][0] for one in request_ids]
        cause = next((earlier for earlier in known if self._explains(earlier, slot)), slot)
        for key in (*states, *request_ids):
            self._causes[key] = cause, step.state
        while len(self._causes) > _REMEMBERED:
            del self._causes[next(iter(self._causes))]
        return self._latest[cause]

    def with_shared_cache(self, detection: Detection, step: Step) -> Detection:
        """An engine hands a request's cache blocks to the next one, and does not clear them.

        Attention multiplies what is left there by zero, which does not remove a NaN. So a NaN that
        first shows in attention is the earlier fault's, for all that can be known. Soon after that
        fault, so is one in a later block whose modules have no probes to say where it shows.
        """
        if not detection.symptom.nonfinite and detection.outcome is None:
            return detection
        point, earlier = detection.blamed.slot.point, self._in_shared_cache
        lingers = step.start_ns < self._lingers_until_ns
        later = detection.noticed.slot.born - earlier.noticed.slot.born if earlier else -1
        attention = (_PROJECTION if point.role == Role.INPUT else _KERNEL).fullmatch(point.module)
        is_block = point.role == Role.LAYER and point.in_layer and detection.symptom.kind == "nan"
        if earlier and ((attention and later >= 0) or (is_block and lingers and later > 0)):
            reader, cause = attention[1] if attention else point.module, earlier.noticed
            detection = detection._replace(noticed=cause, blamed=cause, cache_of=reader)
        elif later <= 0 or not lingers:
            self._in_shared_cache = detection
        else:
            return detection
        if not detection.cache_of or attention:  # A guess must not prolong itself.
            self._lingers_until_ns = step.start_ns + _LINGERING_NS
        return detection

    def forget(self, healthy: Step) -> None:
        if self._causes:
            for key in (*map(id, healthy.state), *healthy.request_ids):
                self._causes.pop(key, None)

    def _explains(self, earlier: Slot, slot: Slot) -> bool:
        """Slots are born in the order in which their modules first ran."""
        kinds = {self._latest[one].symptom.kind for one in (earlier, slot)}
        alike = kinds == {"zeros"} or "zeros" not in kinds
        return alike and earlier.point.block != slot.point.block and earlier.born < slot.born

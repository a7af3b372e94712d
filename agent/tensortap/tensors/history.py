"""Each layer's size in the last few windows, which the collector compares among replicas."""

import math
from collections.abc import Sequence

from tensortap.tensors.kernels import record
from tensortap.tensors.readings import Reading
from tensortap.tensors.slots import Role
from tensortap_proto import fleet_pb2

_WINDOWS = 8
_MOST_LAYERS = 256
_LARGEST = 3e38  # fits the wire's float32


class History:
    def __init__(self) -> None:
        # Replaced, never changed, so that a heartbeat reads it without a lock.
        self._state: tuple[int, dict[str, tuple[float, ...]]] = 0, {}

    def add(self, readings: Sequence[Reading]) -> None:
        """A layer that did not run starts again, so that all series end with the same windows."""
        windows, earlier = self._state
        chosen = [one for one in readings if one.slot.point.role in (Role.LAYER, Role.OBSERVED)]
        if len(chosen) > _MOST_LAYERS:
            blocks = [one for one in chosen if one.slot.point.module == one.slot.point.block]
            chosen = (blocks or chosen)[:_MOST_LAYERS]
        layers = {}
        for reading in chosen:
            if (rms := _rms(reading)) is not None:
                name = reading.slot.point.name
                layers[name] = (*earlier.get(name, ()), rms)[-_WINDOWS:]
        self._state = windows + 1, layers

    def clear(self) -> None:
        self._state = self._state[0], {}

    def describe(self, model: fleet_pb2.Model) -> None:
        model.windows, layers = self._state
        for name, series in layers.items():
            model.layers.add(name=name, rms=series)


def _rms(reading: Reading) -> float | None:
    stats = reading.stats
    if stats.l2norm is None or not reading.slot.dtype.floating:
        return None
    probes = float(reading.words.view("f8")[record.PROBES])
    finite = stats.count - stats.nan - stats.posinf - stats.neginf
    return min(stats.l2norm * math.sqrt(max(probes, 1) / finite), _LARGEST)

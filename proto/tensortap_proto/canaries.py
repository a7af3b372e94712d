"""A canary's runs, and their compact form in a heartbeat."""

import functools
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tensortap_proto.fleet_pb2 import Canary

SKETCH_SIZE = 8
_WIDE = ("float32", "float64")
_LARGEST = 65504.0  # in two bytes


@dataclass(frozen=True, slots=True)
class Run:
    """Any of its floats may be NaN. Sketches can be compared only if `rows` are equal."""

    number: int = field(default=1, compare=False)
    age_millis: int = field(default=0, compare=False)
    sketches: Mapping[str, Sequence[float]] = field(default_factory=dict)  # in execution order
    rows: int = 0
    log_probabilities: Sequence[float] = ()
    loss: float | None = None


class PackedSketches(Mapping[str, Sequence[float]]):
    """Sketches as they were sent. As floats, a large fleet's would take ten times the memory."""

    def __init__(self, layers: tuple[str, ...], packed: bytes, form: struct.Struct) -> None:
        self._places, self._packed, self._form = _places(layers), packed, form

    def __getitem__(self, layer: str) -> Sequence[float]:
        return self._form.unpack_from(self._packed, self._places[layer] * self._form.size)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def in_order(self) -> Iterator[Sequence[float]]:
        if len(self._packed) > len(self) * self._form.size:  # A name is there twice.
            return iter(self.values())
        return self._form.iter_unpack(self._packed)


@functools.lru_cache(maxsize=16)  # A model's replicas all have the same layers.
def _places(layers: tuple[str, ...]) -> Mapping[str, int]:
    return {layer: at for at, layer in enumerate(layers)}


def distances(
    ours: Mapping[str, Sequence[float]], theirs: Mapping[str, Sequence[float]]
) -> dict[str, float]:
    """The `distance` for each layer that both have, in the order of the first."""
    if (
        isinstance(ours, PackedSketches)
        and isinstance(theirs, PackedSketches)
        and list(ours) == list(theirs)
    ):
        lengths, root = map(math.dist, ours.in_order(), theirs.in_order()), math.sqrt(SKETCH_SIZE)
        return dict(zip(ours, [length / root for length in lengths], strict=True))
    pairs = ((layer, one, theirs.get(layer)) for layer, one in ours.items())
    return {layer: distance(one, other) for layer, one, other in pairs if other}


def distance(one: Sequence[float], other: Sequence[float]) -> float:
    """Between two sketches: an estimate of the relative error between their tensors."""
    return math.dist(one, other) / math.sqrt(len(one))


def write_runs(canary: Canary, runs: Iterable[Run]) -> None:
    """Set the canary's dtype first."""
    form, before = _form(canary), None
    for run in runs:
        entry = canary.runs.add(number=run.number, age_millis=run.age_millis, same=run == before)
        if not entry.same:
            if before is None or list(before.sketches) != list(run.sketches):
                entry.layers.extend(run.sketches)
            entry.sketches = b"".join(
                form.pack(*(value if abs(value) <= _LARGEST else math.nan for value in sketch))
                for sketch in run.sketches.values()
            )
            entry.rows = run.rows
            entry.log_probabilities.extend(run.log_probabilities)
            if run.loss is not None:
                entry.loss = run.loss
        before = run


def read_runs(canary: Canary) -> list[Run]:
    """The first two, then the latest two. Sketches that do not fit their names are left out."""
    form, runs = _form(canary), []
    sketches: Mapping[str, Sequence[float]] = {}
    rows, log_probabilities = 0, tuple[float, ...]()
    for entry, loss in zip(canary.runs, read_losses(canary), strict=True):
        if not entry.same:
            layers, packed = tuple(entry.layers or sketches), entry.sketches
            sketches = {}
            if len(packed) == len(layers) * form.size:
                sketches = PackedSketches(layers, packed, form)
            rows, log_probabilities = entry.rows, tuple(entry.log_probabilities)
        runs.append(Run(entry.number, entry.age_millis, sketches, rows, log_probabilities, loss))
    return runs


def read_losses(canary: Canary) -> list[float | None]:
    """Those of `read_runs`, without the cost of its sketches."""
    losses, loss = [], None
    for entry in canary.runs:
        if not entry.same:
            loss = entry.loss if entry.HasField("loss") else None
        losses.append(loss)
    return losses


def _form(canary: Canary) -> struct.Struct:
    return struct.Struct(f"<{SKETCH_SIZE}{'f' if canary.dtype in _WIDE else 'e'}")

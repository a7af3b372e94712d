"""A canary's runs, and their compact form in a heartbeat."""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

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
    form, runs, before = _form(canary), [], Run()
    for entry in canary.runs:
        if not entry.same:
            layers = list(entry.layers or before.sketches)
            fits = len(entry.sketches) == len(layers) * form.size
            sketches = zip(layers, form.iter_unpack(entry.sketches), strict=True) if fits else ()
            before = Run(
                sketches=dict(sketches),
                rows=entry.rows,
                log_probabilities=tuple(entry.log_probabilities),
                loss=entry.loss if entry.HasField("loss") else None,
            )
        runs.append(replace(before, number=entry.number, age_millis=entry.age_millis))
    return runs


def _form(canary: Canary) -> struct.Struct:
    return struct.Struct(f"<{SKETCH_SIZE}{'f' if canary.dtype in _WIDE else 'e'}")

"""Compares two runs of a canary, within what rounding explains, and judges a loss by itself.

The tolerances were set on a CPU. Those for quantised models and experts rest on no measurement.
"""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tensortap_collector.analyze.configuration import Settings
from tensortap_proto.attributes import OUTPUT_BLOCK
from tensortap_proto.canaries import Run, distances, read_runs
from tensortap_proto.fleet_pb2 import Canary, Model


class Tolerance(NamedTuple):
    """How far sound runs can be apart. The coarser of two is their `max`."""

    first: float  # the relative error of the first layer
    deepest: float  # of a layer in which rounding has had time to add up
    log_probability: float  # the mean over the tokens, in nats


# At least five times what rounding made in SmolLM2-135M. Log-probabilities get more, since other
# models have larger logits, which 16 bits hold less exactly.
TF32 = Tolerance(0.005, 0.03, 0.1)
# For 8 bits or fewer, and for experts, where a last bit picks another code or another expert.
_COARSE = Tolerance(0.3, 0.6, 1.0)
_BY_DTYPE = {
    "float64": Tolerance(3e-4, 5e-4, 1e-3),  # as float32, in which sketches are made
    "float32": Tolerance(3e-4, 5e-4, 1e-3),
    "tfloat32": TF32,
    "float16": TF32,
    "bfloat16": Tolerance(0.03, 0.15, 0.5),
}
_LAYERS_TO_ADD_UP = 12
_NOISE_MARGIN = 5  # times the distance between two runs that are known to be sound
_LEAP = 5  # times the error of every earlier layer, for a layer to be named

_WORKING_LOSS = 3.0  # on plain English: SmolLM2-135M has 2.3, and older or smaller models more
_TINY_BYTES = 64 * 2**20  # of weights. A smaller model may be a test's, or know little.
_LEAST_VOCABULARY = 5000  # With fewer, guessing is too close to a weak model.


@dataclass(frozen=True, slots=True)
class Comparison:
    """Whether two canaries gave the same result, and if not, where they part."""

    verdict: Literal["same", "differs", "not comparable"]
    reason: str = ""  # a clause, with the figures
    layer: str = ""  # the first that differs, if that is certain
    distance: float = 0.0  # the relative error there, or else that of the log-probabilities
    seen_in: str = ""  # the first layer beyond the tolerance, even if the error began earlier


def tolerance_of(canary: Canary, settings: Settings) -> Tolerance:
    is_quantised = _values(settings, "quantization") - {"", "none"}
    return _COARSE if canary.routed or is_quantised else _BY_DTYPE.get(canary.dtype, _COARSE)


def compare_models(one: Model, other: Model) -> Comparison:
    """By their latest runs. It does not ask whether their weights are equal."""
    ours, theirs = read_runs(one.canary), read_runs(other.canary)
    if not (ours and theirs):
        return Comparison("not comparable", "a canary has not run on both")
    if one.canary.input != other.canary.input:
        return Comparison("not comparable", "their canaries have different inputs")
    if one.weights.shard != other.weights.shard:
        return Comparison("not comparable", "they are different parts of a split model")
    tolerance = max(tolerance_of(one.canary, {}), tolerance_of(other.canary, {}))
    return compare(ours[-2:], theirs[-1], tolerance, min(ours[:2], theirs[:2], key=noise_of))


def compare(
    runs: Sequence[Run], reference: Run, tolerance: Tolerance, noise: Sequence[Run]
) -> Comparison:
    """They differ only if each of `runs` does. `noise` is two runs that count as the same."""
    found = []
    for run in reversed(runs):
        found.append(_compare(run, reference, tolerance, noise[0], noise[-1]))
        if found[-1].verdict != "differs":
            return found[-1]
    # A fault that comes and goes within a run shows first where it is, or later.
    order = {name: at for at, name in enumerate(reference.sketches)}
    return min(found, key=lambda one: order.get(one.seen_in, len(order)))


def noise_of(pair: Sequence[Run]) -> float:
    """Only for ranking."""
    return max([*_errors(pair[0], pair[-1]).values(), _shift(pair[0], pair[-1]) or 0])


def is_finite(run: Run) -> bool:
    return math.isfinite(sum(map(sum, run.sketches.values())) + (run.loss or 0))


def is_guessing(model: Model, loss: float | None, settings: Settings) -> bool:
    """Whether a model that should know plain English is closer to guessing than to knowing it."""
    if loss is None or model.canary.vocabulary < _LEAST_VOCABULARY:
        return False
    if is_working(model, loss) or 0 < model.weights.bytes < _TINY_BYTES:
        return False
    return "dummy" not in _values(settings, "load_format")


def is_working(model: Model, loss: float) -> bool:
    return loss < (math.log(max(model.canary.vocabulary, 1)) + _WORKING_LOSS) / 2


def _compare(run: Run, reference: Run, tolerance: Tolerance, *noise: Run) -> Comparison:
    errors, shift = _errors(run, reference), _shift(run, reference)
    if not errors and shift is None:
        return Comparison("not comparable", "they have no layer or token in common")
    if max(errors.values(), default=0) > tolerance.first and (
        found := _compare_layers(errors, tolerance, _errors(*noise))
    ):
        return found
    limit = max(tolerance.log_probability, _NOISE_MARGIN * (_shift(*noise) or 0))
    if shift is not None and shift > limit:
        reason = f"its log-probabilities {_off(shift, limit)}"
        return Comparison("differs", reason, distance=shift)
    return Comparison("same", distance=max(errors.values(), default=shift or 0))


def _compare_layers(
    errors: Mapping[str, float], tolerance: Tolerance, noise: Mapping[str, float]
) -> Comparison | None:
    widest = 0.0
    for depth, (name, error) in enumerate(errors.items()):
        widest = max(widest, noise.get(name, 0))
        # The output has passed through all layers, however few of them are probed.
        share = 1 if _is_output(name) else min(depth / _LAYERS_TO_ADD_UP, 1)
        limit = tolerance.first + share * (tolerance.deepest - tolerance.first)
        if error > (limit := max(limit, _NOISE_MARGIN * widest)):
            return _parting(list(errors.items())[: depth + 1], limit, tolerance)
    return None


def _parting(errors: Sequence[tuple[str, float]], limit: float, tolerance: Tolerance) -> Comparison:
    """The last of `errors` is the first beyond its limit. The fault may have begun before it."""
    seen_in, excess = errors[-1]
    before = 0.0
    for at, (name, error) in enumerate(errors):
        # The output alone says nothing of where a fault is.
        is_leap = error > max(tolerance.first, _LEAP * before) and (at or not _is_output(name))
        if is_leap and (excess <= _LEAP * error or name == seen_in):
            reason = f"{name} {_off(error, limit if name == seen_in else tolerance.first)}"
            reason += f", while the layers before it agree to {max(before, 1e-7):.2g}" if at else ""
            return Comparison("differs", reason, name, error, seen_in)
        before = max(before, error)
    reason = f"{seen_in} {_off(excess, limit)}, and where that begins is unknown"
    return Comparison("differs", reason, distance=excess, seen_in=seen_in)


def _off(error: float, limit: float) -> str:
    if math.isinf(error):
        return "came out as NaN or Inf in only one of them"
    return f"came out different by {error:.2g}, where rounding explains {limit:.2g}"


def _errors(one: Run, other: Run) -> dict[str, float]:
    """Of the layers that both have, in execution order."""
    if one.rows != other.rows:
        return {}
    errors = distances(one.sketches, other.sketches)
    if math.isfinite(sum(errors.values())):
        return errors
    return {
        name: error if math.isfinite(error) else _apart(one.sketches[name], other.sketches[name])
        for name, error in errors.items()
    }


def _shift(one: Run, other: Run) -> float | None:
    ours, theirs = one.log_probabilities, other.log_probabilities
    if not ours or len(ours) != len(theirs):
        return None
    gaps = list(filter(math.isfinite, map(abs, map(operator.sub, ours, theirs))))
    return max(sum(gaps) / len(ours), _apart(ours, theirs) if len(gaps) < len(ours) else 0)


def _apart(ours: Iterable[float], theirs: Iterable[float]) -> float:
    """Infinite unless both are NaN or Inf in the same places."""
    is_alike = list(map(math.isfinite, ours)) == list(map(math.isfinite, theirs))
    return 0.0 if is_alike else math.inf


def _is_output(name: str) -> bool:
    return name.startswith(OUTPUT_BLOCK) and name[len(OUTPUT_BLOCK) :][:1] in ("", ".", "[")


def _values(settings: Settings, field: str) -> set[str]:
    """By its whole name, since engines also have switches like `allow_deprecated_quantization`."""
    near = [name for name in settings if field in name]  # a quicker test, among hundreds
    return {settings[name].lower() for name in near if name.rpartition(".")[2] == field}

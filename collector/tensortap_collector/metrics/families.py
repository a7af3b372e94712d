"""Metric families with bounded labels."""

from collections.abc import Iterable, Sequence

from prometheus_client import Metric

from tensortap_collector.analyze.measures import MAX_LABEL, MAX_SERIES, OTHER
from tensortap_collector.analyze.values import clip

Point = tuple[Sequence[str], float]


def gauge(name: str, meaning: str, labels: Sequence[str], points: Iterable[Point]) -> Metric:
    """The caller bounds the points. Of those with equal labels, the first stands."""
    found: dict[tuple[str, ...], float] = {}
    for key, value in points:
        found.setdefault(tuple(key), value)
    family = Metric(name, meaning, "gauge")
    for key, value in found.items():
        family.add_sample(name, dict(zip(labels, key, strict=True)), value)
    return family


def total(
    name: str, meaning: str, labels: Sequence[str], points: Iterable[Point], *, fixed: int = 0
) -> Metric:
    """A gauge that adds its points up. Past the limit, only the last `fixed` labels are kept."""
    sums: dict[tuple[str, ...], float] = {}
    free = len(labels) - fixed
    for given, value in points:
        key = shortened(given)
        if len(sums) >= MAX_SERIES and key not in sums:
            key = (OTHER,) * free + key[free:]
        sums[key] = sums.get(key, 0) + value
    return gauge(name, meaning, labels, sums.items())


def shortened(labels: Iterable[str]) -> tuple[str, ...]:
    return tuple(clip(label, MAX_LABEL) for label in labels)

"""How a service's live workers are spread, for comparing with where an issue happens."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from tensortap_collector.analyze.occurrences import worker_dimensions
from tensortap_proto.stored_pb2 import Worker


@dataclass(frozen=True, slots=True)
class Census:
    workers: int
    counts: Mapping[str, Mapping[str, int]]  # how many workers have each value of each dimension


def count(workers: Iterable[tuple[Worker, Collection[str]]]) -> Census:
    """Takes each worker with the versions of its models."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    total = 0
    for worker, versions in workers:
        total += 1
        for dimension, value in worker_dimensions(worker):
            if value:
                counts[dimension][value] += 1
        for version in filter(None, versions):
            counts["model_version"][version] += 1
    return Census(total, dict(counts))

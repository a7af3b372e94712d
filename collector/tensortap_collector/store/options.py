"""What the store keeps, and for whom."""

from dataclasses import dataclass

from tensortap_collector.batch import Signal


@dataclass(frozen=True, slots=True, kw_only=True)
class Retention:
    """Ages are in seconds, from arrival. Collectors that share a Redis should agree on these."""

    max_bytes: int = 512 * 2**20  # every key of every shard
    max_age: float = 24 * 3600  # batches, workers and models
    max_issues: int = 20_000
    max_issue_age: float = 30 * 24 * 3600
    # How long a destination that no running collector names may hold back trimming.
    destination_grace: float = 600

    def __post_init__(self) -> None:
        for name in ("max_bytes", "max_age", "max_issues", "max_issue_age", "destination_grace"):
            if not 0 < getattr(self, name) < 2**50:
                raise ValueError(f"{name} must be a positive number, not {getattr(self, name)}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Destination:
    name: str  # its identity in Redis and in the API: stable across restarts, and free of secrets
    signals: frozenset[Signal] = frozenset(Signal)
    drop_when_full: bool = False  # lose its backlog rather than push back on the senders

"""What analysis hands to the store. Times are Unix microseconds, which a Lua number holds."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tensortap_proto.stored_pb2 import IssueHead, Occurrence, Worker

if TYPE_CHECKING:
    from tensortap_collector.analyze.metrics import Rows
    from tensortap_collector.analyze.occurrences import Finding

# A listing never spans two slices, so a search can resume at any time by going back one slice.
SLICE = 10_000_000


class Source(NamedTuple):
    service: str
    worker: str
    model: str = ""
    version: str = ""


@dataclass(slots=True)
class Listing:
    """The batch holds log records or tensor summaries of this source, between these times."""

    source: Source
    oldest: int
    newest: int
    severity: int  # the highest


@dataclass(frozen=True, slots=True)
class IssueFacts:
    """The occurrences of one issue in one batch."""

    id: str
    count: int
    first_seen: int
    last_seen: int
    # Of all the occurrences ever seen, the one with the lowest rank gives the head and `best`.
    rank: bytes
    head: IssueHead
    best: Occurrence
    recent: Sequence[Occurrence]
    breakdowns: Mapping[tuple[str, str], int]  # (dimension, value) -> occurrences
    workers: Set[str]
    minutes: Mapping[int, int]  # Unix minute -> occurrences
    findings: Sequence["Finding"]  # what all this was folded from


class HeldModel(NamedTuple):
    """Stored by its fields' names."""

    name: str
    version: str
    providers: Sequence[str] = ()
    outputs: Sequence[str] = ()
    since: int | None = None


@dataclass(frozen=True, slots=True)
class Inventory:
    """All the models that a worker held at a time, by its own clock."""

    service: str
    worker: str
    time: int
    models: Sequence[HeldModel]


@dataclass(frozen=True, slots=True)
class Facts:
    received: int
    items: int  # spans, log records or data points
    trace_ids: Set[bytes]
    listings: Sequence[Listing]
    issues: Sequence[IssueFacts]
    workers: Sequence[Worker]
    models: Set[Source]  # those that were merely named
    inventories: Sequence[Inventory]
    rows: "Rows"  # for metrics, but for what the issues add

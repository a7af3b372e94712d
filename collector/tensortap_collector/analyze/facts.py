"""What analysis hands to the store. Times are Unix microseconds, which a Lua number holds."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from tensortap_proto.request_records import NO_QUALITY, NO_USAGE, Quality, Usage
from tensortap_proto.stored_pb2 import IssueHead, Occurrence, Worker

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


@dataclass(slots=True)  # a frozen one takes several times as long to build
class Finding:
    """An occurrence, with the issue that it belongs to."""

    issue_id: str
    kind: str
    title: str
    worker: Worker
    model_version: str
    occurrence: Occurrence
    specificity: int = 0  # the occurrence with the highest gives the issue its title
    count: int = 1  # more for folded repeats, and 0 for a record that only names more requests
    shared: int = 0  # more, which another worker of its replica has reported, and so are counted
    first_time: int | None = None  # of those repeats; the occurrence's time is the last one's
    grouped_by: str = ""
    earlier_id: str = ""  # its issue before a general grouping rule, if that was another
    model: str = ""
    tensor: str = ""  # the parameter or layer to blame, when the occurrence has no anomaly
    # Equal for the forms in which one failure shows, in any batch. Empty when it has only one.
    failure_key: bytes = b""
    # Findings with one key and one form are separate failures, so a key counts as often as its
    # most frequent form. Findings with one key and no form count once.
    failure_form: bytes = b""
    record_key: bytes = b""  # of the span or log record that shows it, if that can be told again
    skew: int = 0  # what to add to its times, because its worker's clock is wrong
    # All the requests that it names, each with its own trace id or b"". The occurrence has fewer.
    requests: Mapping[str, bytes] = field(default_factory=dict)
    requests_dropped: int = 0  # more that failed, whose ids a bound left out
    is_handled: bool = False  # Its span got over it, so it fails no request.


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
    requests: Set[str]
    minutes: Mapping[int, int]  # Unix minute -> occurrences
    findings: Sequence[Finding]  # what all this was folded from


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


class Series(NamedTuple):
    family: str
    service: str
    model: str
    name: str


Rows = Mapping[Series, Sequence[float]]


# A request part's flags, above the byte of those in `request_records`. Stored, so never changed.
FROM_SPAN = 256
ALIAS = 512  # Its span also has the id in `link`, under which the request is listed.
UNATTRIBUTED = 1024  # It was in a failed step whose rows could not be matched to requests.
FROM_EVENT = 2048  # Its span names it as an agent's event does, so a record should follow.


class Sender(NamedTuple):
    """The worker that a request part came from."""

    service: str
    worker: str
    rank: str


class RequestPart(NamedTuple):
    """What one record, span, log record or failure says of a request. A request's parts add up."""

    id: str  # empty for a failure that has only a trace
    start: int
    end: int
    flags: int
    trace_id: bytes = b""
    link: str = ""  # a failure's issue, or the id for which this one is an alias
    steps: int = 0
    batch_sum: int = 0
    largest_batch: int = 0
    model: str = ""
    usage: Usage = NO_USAGE
    quality: Quality = NO_QUALITY
    stalls: tuple[tuple[int, int], ...] = ()  # each a place in CAUSES, and microseconds

    @property
    def issue_id(self) -> str:
        return "" if self.flags & ALIAS else self.link


class RequestGap(NamedTuple):
    """A bound dropped the records, or the failures' ids, of so many requests between two times."""

    sender: Sender
    start: int
    end: int
    requests: int
    of_failures: bool


@dataclass(frozen=True, slots=True)
class Facts:
    """All that the store indexes and counts of one batch."""

    received: int
    items: int  # spans, log records or data points
    trace_ids: Set[bytes]  # and the keys by which logs without a trace are found
    listings: Sequence[Listing]
    issues: Sequence[IssueFacts]
    workers: Sequence[Worker]
    models: Set[Source]  # those that were merely named
    inventories: Sequence[Inventory]
    rows: Rows  # for metrics, but for what the issues add
    requests: Mapping[Sender, Sequence[RequestPart]] = field(default_factory=dict)
    request_gaps: Sequence[RequestGap] = ()
    # Of all the records that show a failure, also those that another record here explains.
    record_keys: Set[bytes] = frozenset()
    latest: Mapping[tuple[str, str], int] = field(default_factory=dict)  # by service and worker

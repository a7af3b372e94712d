"""Turns a profile of PyTorch or ONNX Runtime, which is a Chrome trace, into a tree of spans."""

import gzip
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import BufferedReader

from tensortap.profiler.chrome_events import ProfileError, TimedEvent, Timeline, read_timeline
from tensortap.profiler.span import Attributes, SpanRecord, TreeSpan
from tensortap_proto import attributes as names

__all__ = [
    "Profile",
    "ProfileError",
    "ProfileSpan",
    "parse_profile",
    "read_content",
    "read_profile",
]

MAX_BYTES = 256 << 20
MAX_SPANS = 10_000

_CHUNK = 1 << 20
_ROUNDING_NS = 1000  # Times in whole microseconds let a child end just after its parent.
_YEAR_2001_NS = 10**18  # An earlier time counts from the profiler's start, not from 1970.

# Each kind's category, from the outermost kind to the innermost.
_CATEGORIES = {
    "session": "session",
    "step": "session",
    "annotation": "node",
    "module": "node",
    "node": "node",
    "operator": "op",
    "call": "backend",
    "kernel": "backend",
    "memcpy": "backend",
    "memset": "backend",
}
_DEPTHS = {kind: depth for depth, kind in enumerate(_CATEGORIES)}
_ON_DEVICE = ("kernel", "memcpy", "memset")


@dataclass(frozen=True, slots=True)
class ProfileSpan:
    name: str
    start_ns: int
    end_ns: int
    parent: int | None  # an earlier position in the profile's spans
    attributes: Attributes  # with the category


@dataclass(frozen=True, slots=True)
class Profile:
    runtime: str  # pytorch or onnxruntime
    spans: Sequence[ProfileSpan]  # depth first: each root is followed by all that is under it
    dropped: int  # spans that a bound cut
    start_ns: int
    end_ns: int
    dated: bool  # False if times count from `start_ns` as given, because the file has no date
    rank: int | None

    def tree(
        self,
        new_id: Callable[[], int],
        *,
        under: int | None = None,
        shared: Attributes | None = None,
        shift_ns: int = 0,
    ) -> Iterator[TreeSpan]:
        """Give the spans ids and `shared` attributes, and put the roots `under` a span's id."""
        ids: list[int] = []
        for span in self.spans:
            ids.append(new_id())
            start, end = span.start_ns + shift_ns, span.end_ns + shift_ns
            record = SpanRecord(span.name, start, end, None, {**span.attributes, **(shared or {})})
            yield TreeSpan(record, ids[-1], under if span.parent is None else ids[span.parent])


def read_profile(
    path: str | os.PathLike[str], *, start_ns: int = 0, max_spans: int = MAX_SPANS
) -> Profile:
    """Read a .json or .json.gz file, as `parse_profile` does. Raises ProfileError or OSError."""
    with open(path, "rb") as file:
        return parse_profile(read_content(file), start_ns=start_ns, max_spans=max_spans)


def read_content(file: BufferedReader | gzip.GzipFile, *, max_bytes: int = MAX_BYTES) -> bytes:
    """Return a file's bytes, unpacked if it is gzip."""
    too_big = ProfileError(f"too big: the limit is {max_bytes / 2**20:g} MiB, unpacked")
    if os.fstat(file.fileno()).st_size > max_bytes:
        raise too_big
    source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    chunks, size = [], 0
    try:
        while chunk := source.read(_CHUNK):
            chunks.append(chunk)
            size += len(chunk)
            if size > max_bytes:
                raise too_big
    except EOFError:
        raise ProfileError("cut short: the gzip data breaks off") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ProfileError(f"damaged gzip data: {error}") from None
    return b"".join(chunks)


def parse_profile(
    content: bytes,
    *,
    start_ns: int = 0,
    max_spans: int = MAX_SPANS,
    until_ns: int | None = None,
    breathe: Callable[[], None] = lambda: None,
) -> Profile:
    """Nest events by time within each thread, and GPU work under the operator that launched it.

    `start_ns` dates a profile that has no date: for ONNX Runtime, pass the session's
    `get_profiling_start_time_ns()`. Over `max_spans`, the longest spans stay, with all above them.
    What the host began after `until_ns` is cut too. `breathe` is called between small pieces of
    work, and may give up the GIL. Raises ProfileError.
    """
    timeline = read_timeline(content, breathe)
    events = timeline.events
    from_onnx = any(event.kind in ("session", "node") for event in events)
    first = min((event.start for event in events), default=0)
    last = max((event.end for event in events), default=0)
    dated = timeline.base_ns + first >= _YEAR_2001_NS
    base = timeline.base_ns if dated else start_ns
    if base + first < 0 or base + last >= 1 << 63:
        raise ProfileError("damaged: its times are out of range")

    # Of two events with the same times, ONNX Runtime writes the inner first, and PyTorch the outer.
    _nest_in_threads(events[::-1] if from_onnx else events, breathe)
    _attach_device_work(events, breathe)
    ordered = list(_depth_first(events, None if until_ns is None else until_ns - base, breathe))
    positions: dict[TimedEvent | None, int] = {}
    spans: list[ProfileSpan] = []
    for event in _longest(ordered, max_spans, breathe):
        breathe()
        positions[event] = len(spans)
        parent, attributes = positions.get(event.parent), _attributes(event, timeline)
        spans.append(
            ProfileSpan(event.name, base + event.start, base + event.end, parent, attributes)
        )
    runtime = "onnxruntime" if from_onnx else "pytorch"
    dropped = len(events) - len(spans)
    return Profile(runtime, spans, dropped, base + first, base + last, dated, timeline.rank)


def _nest_in_threads(events: list[TimedEvent], breathe: Callable[[], None]) -> None:
    stacks: defaultdict[object, list[TimedEvent]] = defaultdict(list)
    for event in sorted(events, key=lambda each: (each.start, -each.end, _DEPTHS[each.kind])):
        if event.kind in _ON_DEVICE:
            continue
        breathe()
        stack = stacks[event.thread]
        while stack and not _encloses(stack[-1], event):
            stack.pop()
        event.parent = stack[-1] if stack else None
        stack.append(event)


def _encloses(outer: TimedEvent, inner: TimedEvent) -> bool:
    if inner.start < outer.end:
        return inner.end <= outer.end + _ROUNDING_NS
    # It took no time, at the very end: a launch is then within its operator, but a node is not
    # within the node before it.
    return inner.end == outer.end and _DEPTHS[inner.kind] > _DEPTHS[outer.kind]


def _attach_device_work(events: list[TimedEvent], breathe: Callable[[], None]) -> None:
    calls = {each.correlation: each for each in events if each.kind == "call"}
    operators = {each.external_id: each for each in events if each.kind == "operator"}
    node = None
    for event in events:
        breathe()
        if event.kind == "node":
            node = event
        elif event.kind not in _ON_DEVICE:
            continue
        elif event.correlation is None:
            event.parent = node  # ONNX Runtime writes kernels right after their node.
        # Old files repeat the correlation as the external id.
        elif event.external_id not in (None, event.correlation) and event.external_id in operators:
            event.parent = operators[event.external_id]
        elif launch := calls.get(event.correlation):
            above = launch.parent
            while above and above.kind == "call":  # A runtime call wraps a driver call.
                above = above.parent
            event.parent = above or launch


def _depth_first(
    events: list[TimedEvent], until: int | None, breathe: Callable[[], None]
) -> Iterator[TimedEvent]:
    children: defaultdict[TimedEvent | None, list[TimedEvent]] = defaultdict(list)
    for event in sorted(events, key=lambda each: each.start):
        # A GPU runs behind the host, so its work stays for as long as what launched it does.
        if until is None or event.start <= until or (event.kind in _ON_DEVICE and event.parent):
            children[event.parent].append(event)
    pending = children[None][::-1]
    while pending:
        breathe()
        event = pending.pop()
        yield event
        pending += reversed(children.get(event, ()))


def _longest(ordered: list[TimedEvent], most: int, breathe: Callable[[], None]) -> list[TimedEvent]:
    if len(ordered) <= most:
        return ordered
    # A short operator is worth as much as the long kernel under it.
    worth = {event: event.end - event.start for event in ordered}
    for event in reversed(ordered):
        breathe()
        if event.parent:
            worth[event.parent] = max(worth[event.parent], worth[event])
    kept = set(sorted(ordered, key=lambda each: -worth[each])[:most])  # Ties keep parents first.
    return [event for event in ordered if event in kept]


def _attributes(event: TimedEvent, timeline: Timeline) -> Attributes:
    found = {names.CATEGORY: _CATEGORIES[event.kind], names.PROFILE_KIND: event.kind}
    attributes = {**found, **event.details}
    if event.kind not in _ON_DEVICE:
        thread = event.thread[1]
        if type(thread) is int and abs(thread) < 2**63:
            attributes[names.THREAD_ID] = thread
    elif model := timeline.gpus.get(event.details.get(names.PROFILE_DETAILS["device"])):
        attributes[names.GPU_MODEL] = model
    return attributes

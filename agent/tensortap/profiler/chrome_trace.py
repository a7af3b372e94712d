"""Turns a profile of PyTorch or ONNX Runtime, which is a Chrome trace, into spans.

Python frames, memory events, flow arrows and the GPU's copies of annotations and waits are not
read. PyTorch's kernels are tested on real A100 traces, and ONNX Runtime's only on a made-up file.
"""

import gzip
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import BufferedReader
from typing import Any

from tensortap._base.records import Attributes, SpanRecord, TreeSpan
from tensortap_proto import attributes as names

_LONGEST_TEXT = 512  # A kernel's name can be many kilobytes of template arguments.
_LATEST_US = 2**62 // 1000

# An event's `cat`, in lower case, gives its kind. Others repeat what these say, or time nothing.
_KINDS = {
    "session": "session",
    "node": "node",
    "user_annotation": "annotation",
    "python_function": "module",
    "cpu_op": "operator",
    "operator": "operator",
    "cuda_runtime": "call",
    "cuda_driver": "call",
    "runtime": "call",
    "api": "call",
    "kernel": "kernel",
    "gpu_memcpy": "memcpy",
    "memcpy": "memcpy",
    "gpu_memset": "memset",
    "memset": "memset",
}
_DETAILS = {
    argument: names.PROFILE_DETAILS[detail]
    for argument, detail in {
        "op_name": "operator",
        "provider": "provider",
        "node_index": "node_index",
        "input_type_shape": "input_shapes",
        "output_type_shape": "output_shapes",
        "output_size": "bytes",
        "Input Dims": "input_shapes",
        "Input type": "input_types",
        "bytes": "bytes",
        "device": "device",
        "stream": "stream",
        "grid": "grid",
        "block": "block",
        "registers per thread": "registers",
        "shared memory": "shared_memory",
        "est. achieved occupancy %": "occupancy",
        "Collective name": "collective",
    }.items()
}
_compact = json.JSONEncoder(separators=(",", ":")).encode


class ProfileError(ValueError):
    """A profile cannot be read. The message names the cause."""


@dataclass(slots=True, eq=False)
class TimedEvent:
    name: str
    kind: str
    start: int  # nanoseconds, from the profile's base
    end: int
    thread: tuple[object, object]
    details: dict[str, Any]
    correlation: object  # shared by a CUDA call and the work that it queued
    external_id: object  # shared by a PyTorch operator and the work under it
    parent: "TimedEvent | None" = None


@dataclass(frozen=True, slots=True)
class Timeline:
    events: list[TimedEvent]  # in the file's order
    base_ns: int
    gpus: dict[object, str]  # models, by device index
    rank: int | None


def read_timeline(content: bytes, breathe: Callable[[], None]) -> Timeline:
    def shrink(entry: dict[str, Any]) -> object:
        # While parsing, so that other threads get the GIL and the full events never pile up.
        if "ph" not in entry:
            return entry
        breathe()
        return _timed(entry)

    try:
        document = json.loads(content, object_hook=shrink)
    except json.JSONDecodeError as error:
        raise ProfileError(_explain(error)) from None
    except ProfileError:
        raise
    except UnicodeDecodeError as error:
        if error.reason in ("unexpected end of data", "truncated data"):
            raise ProfileError("cut short: the text breaks off within a character") from None
        raise ProfileError(f"not a profile: byte {error.start:,} is not UTF-8 text") from None
    except (RecursionError, ValueError):
        raise ProfileError("not a profile: its nesting or a number is out of all range") from None

    header = document if isinstance(document, dict) else {"traceEvents": document}
    events = [each for each in _list(header.get("traceEvents")) if type(each) is TimedEvent]
    base = header.get("baseTimeNanoseconds", 0)
    if type(base) not in (int, float) or not 0 <= base < _LATEST_US * 1000:
        raise ProfileError("damaged: baseTimeNanoseconds is not a time")
    if not isinstance(header.get("traceEvents"), list):
        raise ProfileError("not a PyTorch or ONNX Runtime profile: it has no list of trace events")
    devices = map(_dict, _list(header.get("deviceProperties")))
    gpus = {_key(each.get("id")): str(each["name"]) for each in devices if "name" in each}
    rank = _dict(header.get("distributedInfo")).get("rank")
    return Timeline(events, int(base), gpus, rank if type(rank) is int else None)


def _explain(error: json.JSONDecodeError) -> str:
    content = error.doc.strip()
    if not content:
        return "empty: a profiler writes its file only when it is stopped"
    if content[0] not in "[{":
        return "not a profile: it is not JSON"
    # The parser reports the start of the token in which the text ends.
    if error.msg.startswith("Unterminated") or (
        error.msg != "Extra data" and not set(error.doc[error.pos :]) & set(",]}")
    ):
        return f"cut short: the JSON breaks off at line {error.lineno:,}"
    return f"not valid JSON: {error.msg} at line {error.lineno:,}, column {error.colno:,}"


def _timed(entry: dict[str, Any]) -> TimedEvent | None:
    kind = _KINDS.get(str(entry.get("cat")).lower())
    if entry["ph"] != "X" or kind is None:
        return None
    name = str(entry.get("name", ""))[:_LONGEST_TEXT]
    if kind == "module" and not name.startswith("nn.Module: "):
        return None
    if kind == "node":
        if name.endswith(("_fence_before", "_fence_after")):
            return None
        name = name.removesuffix("_kernel_time")
    elif name.startswith("ProfilerStep#"):
        kind = "step"
    arguments = _dict(entry.get("args"))
    start = _nanoseconds(entry, "ts")
    return TimedEvent(
        name,
        kind,
        start,
        start + max(_nanoseconds(entry, "dur"), 0),
        (_key(entry.get("pid")), _key(entry.get("tid"))),
        {_DETAILS[key]: _detail(value) for key, value in arguments.items() if key in _DETAILS},
        _key(arguments.get("correlation")),
        _key(arguments.get("External id")),
    )


def _nanoseconds(entry: dict[str, Any], key: str) -> int:
    value: Any = entry.get(key)
    if type(value) not in (int, float) or not abs(value) < _LATEST_US:
        name = str(entry.get("name"))[:80]
        raise ProfileError(f"damaged: the {key} of event {name!r} is not a number of microseconds")
    whole = int(value)  # Apart, since a float cannot hold the nanoseconds since 1970.
    return whole * 1000 + int(round((value - whole) * 1000))  # noqa: RUF046


def _detail(value: object) -> object:
    if type(value) is float or (type(value) is int and abs(value) < 2**63):
        return value
    if type(value) is str:  # ONNX Runtime quotes its numbers.
        return int(value) if value.isdecimal() and len(value) < 19 else value[:_LONGEST_TEXT]
    try:
        return _compact(value)[:_LONGEST_TEXT]
    except TypeError:  # It holds something that looked like an event.
        return ""


def _key(value: object) -> object:
    return value if type(value) in (int, str) else None


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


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

"""The timed events of a Chrome trace, as PyTorch (Kineto) and ONNX Runtime write them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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

"""Makes a log record, ties it to its request and source line, and hands it to its sinks."""

import functools
import logging
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

from tensortap._base import clock, context
from tensortap._base.guard import count, guard, reraise_interruption
from tensortap._base.records import LogRecord, Severity
from tensortap._base.values import PLAIN_TYPES, clean_attributes, cut_message, text, without_tensors
from tensortap._core import agent as agents
from tensortap._core import failure
from tensortap._core.agent import Agent
from tensortap._core.failure import Failure
from tensortap._core.rate_limiter import FailedRequest
from tensortap.logs import config
from tensortap.logs.config import COLLECTOR, CONSOLE, LOGGING, Category
from tensortap_proto import attributes as names


class Location(NamedTuple):
    file: str
    line: int = 0  # 0 and "" mean unknown
    function: str = ""


def of_frame(frame: FrameType) -> Location:
    code = frame.f_code
    return _location(
        code.co_filename, frame.f_lineno, frame.f_globals.get("__name__"), code.co_qualname
    )


@functools.lru_cache(maxsize=1024)
def _location(file: str, line: int | None, module: str | None, function: str) -> Location:
    return Location(file, line or 0, f"{module}.{function}" if module else function)


@functools.lru_cache(maxsize=1024)
def short_path(path: str) -> str:
    """Leave out where the code was built or installed: `vllm/engine/core.py`, `executor.cc`."""
    if path.endswith(".py"):
        roots = [os.path.join(root, "") for root in sys.path if isinstance(root, str) and root]
        if holding := [root for root in roots if path.startswith(root)]:
            return path.removeprefix(max(holding, key=len))
    return path.replace("\\", "/").rpartition("/")[2]


_PLACEHOLDER = re.compile(r"%%|%[-+#0]*\d{0,9}(?:\.\d+)?[diouxXeEfFgGcrsa]")


def format_message(message: object, arguments: tuple[Any, ...]) -> str:
    """Format as `logging` does. Arguments that do not fit their placeholders are still shown."""
    template = message if type(message) is str else text(message)
    if not arguments:
        return template
    try:
        for argument in arguments:
            if type(argument) not in PLAIN_TYPES:
                break
        else:
            return template % arguments
        safe = tuple(map(without_tensors, arguments))
        by_name = len(safe) == 1 and isinstance(safe[0], Mapping) and "%(" in template
        return template % (safe[0] if by_name else safe)
    except Exception as error:  # noqa: BLE001 - an argument's __str__ may raise anything
        reraise_interruption(error)
        count("logs.misformatted")

    remaining = map(text, arguments)
    filled = _PLACEHOLDER.sub(
        lambda match: "%" if match[0] == "%%" else next(remaining, match[0]), template
    )
    return " ".join([filled, *remaining])


_COLOURS = {
    Severity.VERBOSE: "2",
    Severity.INFO: "32",
    Severity.WARNING: "33",
    Severity.ERROR: "31",
    Severity.FATAL: "1;31",
}
# The rest of the line says these already.
_SHOWN_ELSEWHERE = (
    names.CATEGORY,
    names.ERROR_ECHO,
    names.ERROR_TYPE,
    "code.",
    "exception.",
    "tensortap.status.",
)


def write(record: LogRecord, *, timestamp: bool) -> None:
    """Print a record on standard error."""
    try:
        stream = sys.stderr
        coloured = stream.isatty() and not os.environ.get("NO_COLOR")
        stream.write(_format(record, timestamp=timestamp, coloured=coloured))
        stream.flush()
    # No stream, a closed one, or a signal handler that interrupted a write to it.
    except (AttributeError, OSError, ValueError, RuntimeError) as error:
        reraise_interruption(error)
        count("logs.unprinted")


def _format(record: LogRecord, *, timestamp: bool, coloured: bool) -> str:
    attributes = record.attributes
    head = f"{record.severity.name:7}"
    if coloured:
        head = f"\x1b[{_COLOURS[record.severity]}m{head}\x1b[0m"
    if timestamp:
        time = datetime.fromtimestamp(record.time_ns / 1e9)
        head = f"{time.isoformat(' ', 'milliseconds')} {head}"

    parts = []
    if category := attributes.get(names.CATEGORY):
        parts.append(f"[{category}]")
    if file := attributes.get(names.CODE_FILE):
        line = attributes.get(names.CODE_LINE)
        parts.append(f"{file}:{line}" if line else f"{file}")
    parts.append(record.message)
    parts += (
        f"{key.removeprefix('tensortap.')}={value}"
        for key, value in attributes.items()
        if not key.startswith(_SHOWN_ELSEWHERE)
    )
    body = f"{' '.join(parts)}\n{attributes.get(names.EXCEPTION_STACKTRACE, '')}".rstrip("\n")
    # Later lines are indented, so that no message can pass for another record.
    return f"{head} " + "\n    ".join(map(_printable, body.split("\n"))) + "\n"


def _printable(line: str) -> str:
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


LEVELS = {
    Severity.VERBOSE: logging.DEBUG,
    Severity.INFO: logging.INFO,
    Severity.WARNING: logging.WARNING,
    Severity.ERROR: logging.ERROR,
    Severity.FATAL: logging.CRITICAL,
}
# A standard record's own fields, with the two that formatters add. Any other is an `extra`.
FIELDS = frozenset(vars(logging.LogRecord("", 0, "", 0, "", (), None))) | {"message", "asctime"}


class _Crossing(threading.local):
    """What this thread is passing between the two systems, so that nothing comes back."""

    to_logging = False
    muted: str | None = None  # the name of a standard logger whose news is reported already


crossing = _Crossing()
# The standard records that the collector has had. A handler may pass one on to another logger.
# A WeakSet would run Python code as each one is freed.
_captured: set[weakref.ref[logging.LogRecord]] = set()


def note_captured(record: logging.LogRecord) -> None:
    _captured.add(weakref.ref(record, _captured.discard))


def is_captured(record: logging.LogRecord) -> bool:
    return weakref.ref(record) in _captured if _captured else False


def forward(record: LogRecord, location: Location | None, error: BaseException | None) -> None:
    """Hand a record to the standard logger that has its category's name."""
    target = logging.getLogger(str(record.attributes.get(names.CATEGORY, "tensortap")))
    level = LEVELS[record.severity]
    if crossing.to_logging or not target.isEnabledFor(level):
        return
    file, line, function = location or Location("")
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    crossing.to_logging = True
    try:
        made = target.makeRecord(
            target.name, level, file, line, record.message, (), exc_info, function.split(".")[-1]
        )
        for key, value in record.attributes.items():
            if key not in FIELDS and not hasattr(made, key):
                setattr(made, key, value)
        note_captured(made)
        target.handle(made)
    except Exception as raised:  # noqa: BLE001 - the application's handlers may raise anything
        reraise_interruption(raised)
        count("logs.unprinted")
    finally:
        crossing.to_logging = False


ONLY_COLLECTOR = frozenset({COLLECTOR})

EditFailure: TypeAlias = Callable[[Failure], Failure]

_MAX_EVENT_NAME = 1024
_SHORT = 4096  # No message of this length needs cutting.
_WARNING, _ERROR = Severity.WARNING, Severity.ERROR
_new_tuple = tuple.__new__  # A named tuple's own constructor costs twice as much.


def own_attributes(
    request_id: object, attributes: Mapping[str, object] | None, more: Mapping[str, object]
) -> dict[str, Any]:
    """Merge the three ways in which a call gives attributes."""
    found = clean_attributes(more) if more else {}
    if "fingerprint" in found:
        found[names.FINGERPRINT] = found.pop("fingerprint")
    if attributes is not None:
        found.update(clean_attributes(attributes))
    if request_id is not None:
        found[names.REQUEST_ID] = cut_message(text(request_id))
    return found


def is_heard(sinks: frozenset[str]) -> bool:
    """Whether a record would go anywhere: only the collector needs a running agent."""
    return agents.running is not None or not sinks <= ONLY_COLLECTOR


def emit(
    category: Category,
    sinks: frozenset[str],
    severity: Severity,
    message: str | None,
    attributes: dict[str, Any],
    location: Location | None,
    error: BaseException | None = None,
    censor: EditFailure | None = None,
) -> None:
    """Record, whatever the threshold. Without a `message`, the record is just about `error`.

    From warning up, a record for the collector also shows on the open span. `censor` edits what
    is said of `error`.
    """
    agent = agents.running if COLLECTOR in sinks else None
    around, request_id = context.variable.get(), None
    if context.REQUEST_KEY in around:
        around = context.current()
        request_id = context.request_id_of(around.get(context.REQUEST_KEY))
    span = around.get(context.span_key)
    parts = (category, severity, message, attributes, location, span, request_id, censor)

    record = None
    if agent and severity >= _ERROR:
        record = _report(agent, parts, error)
        if record is None:
            if sinks <= ONLY_COLLECTOR:
                return
            agent = None
    if record is None:
        # What is no error, or only reaches a console, leaves the counting to a later report.
        record = _make_record(parts, None if error is None else failure.describe(error))

    if agent:
        is_long = len(record.message) > _SHORT
        agent.recorder.record_log(
            record._replace(message=cut_message(record.message)) if is_long else record
        )
        if severity >= _WARNING and span is not None and span.is_recording():
            mirrored = {**record.attributes, names.LOG_SEVERITY: severity.name}
            name = names.EXCEPTION_EVENT if message is None and error is not None else message
            if severity >= _ERROR or name == names.EXCEPTION_EVENT:
                mirrored[names.ERROR_ECHO] = True
            span.add_event((name or "")[:_MAX_EVENT_NAME], mirrored, record.time_ns)
    if CONSOLE in sinks:
        write(record, timestamp=category.timestamp)
    if LOGGING in sinks:
        forward(record, location, error)


def emit_short(
    category: Category,
    severity: Severity,
    message: str,
    attributes: dict[str, Any],
    location: Location,
) -> None:
    """As `emit` to the collector alone, for a record below error that has little text."""
    agent = agents.running
    if agent is None or context.variable.get() or context.model.get():
        emit(category, ONLY_COLLECTOR, severity, message, attributes, location)
        return
    if category.name is not None:
        attributes[names.CATEGORY] = category.name
    if severity >= _WARNING or category.location:
        attributes |= _code_attributes(location)
    record = _new_tuple(LogRecord, (clock.now_ns(), severity, message, attributes, None))
    agent.pipeline.logs.put_short(record)


# What a record is made from. A named tuple would cost more.
_Parts: TypeAlias = tuple[
    Category,
    Severity,
    str | None,  # the message
    dict[str, Any],  # the attributes
    Location | None,
    Any,  # the open span
    str | None,  # the open request's id
    EditFailure | None,
]


def _report(agent: Agent, parts: _Parts, error: BaseException | None) -> LogRecord | None:
    """Pass an error through the error reporter, and return its record if it is to have one."""
    category, severity, message, attributes, location, span, request_id, _ = parts
    errors = agent.recorder.errors
    requests: Sequence[FailedRequest] = ()
    if (named := attributes.get(names.REQUEST_ID, request_id)) is not None:
        trace_id = context.trace_id_of(span)
        # Under another request, the open trace is a stranger's.
        requests = errors.requests(named, trace_id if request_id in (None, named) else b"")
        if any(own not in (b"", trace_id) for _, own in requests):
            attributes[names.ERROR_TRACE_IDS] = tuple(own.hex() for _, own in requests)
    place = (location.function or short_path(location.file)) if location else category.name
    details = (category.name, severity, location, context.model.get())
    build = functools.partial(_make_record, parts)
    record = errors.report(
        place or "logs", details, cut_message(message or ""), attributes, error, requests, build
    )
    if span is not None and isinstance(span, context.OwnSpan) and span._trace[0]:
        errors.note_failure_within(span._span_id, aggregated=record is None)
    return record


def _make_record(parts: _Parts, seen: Failure | None) -> LogRecord:
    category, severity, message, attributes, location, span, request_id, censor = parts
    if seen is not None:
        seen = censor(seen) if censor else seen
        attributes = {**attributes, **seen.attributes()}
        if message is None:
            message = seen.summary
    if category.name is not None:
        attributes[names.CATEGORY] = category.name
    if request_id is not None:
        attributes.setdefault(names.REQUEST_ID, request_id)
    if (model := context.model.get()) and names.MODEL_NAME not in attributes:
        attributes[names.MODEL_NAME] = model[0]
        if model[1] is not None:
            attributes[names.MODEL_VERSION] = model[1]
    if location is not None and (severity >= _WARNING or category.location):
        attributes |= _code_attributes(location)
    parent = None if span is None else context.identify(span, request_id)
    return _new_tuple(LogRecord, (clock.now_ns(), severity, message or "", attributes, parent))


@functools.lru_cache(maxsize=1024)
def _code_attributes(location: Location) -> dict[str, Any]:
    known = {names.CODE_LINE: location.line, names.CODE_FUNCTION: location.function}
    return {names.CODE_FILE: short_path(location.file)} | {k: v for k, v in known.items() if v}


def log_native(
    severity: Severity,
    message: str,
    *,
    category: str,
    location: Location | None = None,
    attributes: Mapping[str, object] | None = None,
    echo: bool = False,
) -> None:
    """Record `message` as it is, by its category's options, on any thread. This never raises.

    With `echo`, an error is a duplicate: stored but not counted, since an exception reports it.
    """
    with guard:
        found = config.category(category)
        if found.takes(severity) and is_heard(found.sinks):
            own = clean_attributes(attributes or {})
            if echo:
                own[names.ERROR_ECHO] = True
            emit(found, found.sinks, severity, text(message), own, location)

"""Records ONNX Runtime's own log, and gives its exceptions a Status.

Importing this does not import ONNX Runtime. Its log has one callback for the whole process.

So this replaces a callback of the program's, and sets the default severity to the level of the
category `onnxruntime`. Lines from ONNX Runtime's own threads still go to stderr.
"""

import atexit
import functools
import re
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from types import TracebackType
from typing import NamedTuple

from tensortap._base.guard import guard, warn_once
from tensortap._base.records import Severity
from tensortap._core import failure
from tensortap.errors.status import Status, StatusError
from tensortap.logs import config
from tensortap.logs.emit import Location, is_heard, log_native
from tensortap_proto import attributes as names

CATEGORY = "onnxruntime"
EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"

_SEVERITIES = list(Severity)  # ONNX Runtime numbers the same five from 0
_LOCATION = re.compile(r"(.+?):(\d+) ?(.*)")
_MOST_HELD = 16


class Line(NamedTuple):
    """One line of ONNX Runtime's log."""

    severity: Severity
    message: str
    category: str
    log_id: str
    location: Location | None

    def record(self, *, echo: bool = False) -> None:
        log_native(
            self.severity,
            self.message,
            category=self.category,
            location=self.location,
            attributes={names.LOG_ID: self.log_id} if self.log_id else None,
            echo=echo,
        )


# Errors wait here during a call, until it is known whether an exception reports them too.
held: ContextVar[list[Line] | None] = ContextVar("tensortap.onnxruntime.held", default=None)

_lock = threading.RLock()
_followers: set[object] = set()


def follow() -> Callable[[], None]:
    """Take over the log, until every caller has called the function that it got."""
    follower = object()
    with _lock, guard:
        _followers.add(follower)
        level = config.category(CATEGORY).level
        _set_callback(_on_line, _SEVERITIES.index(level))
    return functools.partial(_stop, follower)


def _stop(follower: object) -> None:
    with _lock, guard:
        if _followers == {follower}:
            _set_callback(None)
        _followers.discard(follower)


@atexit.register
def _stop_all() -> None:
    """Sessions also log as they are destroyed, when Python may be half gone."""
    for follower in list(_followers):
        _stop(follower)


def _set_callback(*arguments: object) -> None:
    import onnxruntime

    if hasattr(onnxruntime, "set_default_logger_callback"):
        onnxruntime.set_default_logger_callback(*arguments)
    else:
        message = f"ONNX Runtime {onnxruntime.__version__} has no log callback, so its log stays"
        warn_once("onnxruntime log", f"{message} on stderr")


def _on_line(severity: int, category: str, log_id: str, place: str, message: str) -> None:
    if message.startswith(f"Config with key [{EXTERNAL_DATA_FOLDER}] already exists"):
        return  # A shadow session's doing, and nothing that the user could act on.
    with guard:
        found = _LOCATION.fullmatch(place)
        line = Line(
            _SEVERITIES[severity],
            message,
            CATEGORY if category in (CATEGORY, "") else f"{CATEGORY}.{category}",
            log_id,
            Location(found[1], int(found[2]), found[3]) if found else None,
        )
        waiting = held.get()
        if not is_heard(config.category(line.category).sinks):
            # With no agent, the line goes where it would have gone without us.
            print(f"[{line.severity.name}:{category}:{log_id}, {place}] {message}", file=sys.stderr)
        elif line.severity == Severity.ERROR and waiting is not None and len(waiting) < _MOST_HELD:
            waiting.append(line)
        else:
            line.record()


_HEAD = re.compile(r"\[ONNXRuntimeError\] : \d+ : (\w+) : ")
_MISSING_INPUT = "Required inputs ("  # a ValueError, from the Python side
_SEARCHED = 4096
# The first to give a field wins. Nested graphs repeat the first one, the innermost node last.
_FIELDS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"\A.*while running (?P<operator>\S+) node\. Name:'(?P<node_name>[^']*)'",
        r"implementation for (?P<operator>[\w.]+)\(\d+\) node with name '(?P<node_name>[^']*)'",
        r"Node \((?P<node_name>[^)]*)\) Op \((?P<operator>[\w.]+)\)",
        r'In Node, \("(?P<node_name>[^"]*)", (?P<operator>[\w.]+),',
        r"of operator \((?P<operator>[\w.]+)\) in node \((?P<node_name>[^)]*)\)",
        r"Optype \((?P<operator>[\w.]+)\) bound to .* in node \((?P<node_name>[^)]*)\)",
        r"No Op registered for (?P<operator>[\w.]+)",
        r":(?P<operator>\w+)\(-?\d+\) is not a registered function/op",
        r"(?:rank|dimensions) for input: (?P<input_name>\S+)",
        r"Invalid input name: (?P<input_name>\S+)",
        r"Required inputs \(\['(?P<input_name>[^']*)'",
    )
]


class Explained:
    """An exception of ONNX Runtime that leaves this block has a Status, and is otherwise as it was.

    ONNX Runtime logs many failures before it raises them. Those lines do not count as errors.
    """

    def __enter__(self) -> None:
        self._lines: list[Line] = []
        self._token = held.set(self._lines)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        held.reset(self._token)
        if error is None and not self._lines:
            return
        with guard:
            explained = error is not None and _is_from_runtime(error)
            if error is not None and explained and failure.status_of(error) is None:
                place = self._lines[0].location if self._lines else None
                failure.attach(error, status_from(str(error), place))
            for line in self._lines:
                line.record(echo=explained)


def error_from(message: str) -> StatusError:
    """For an asynchronous run, whose failure is only text."""
    return StatusError(status_from(message))


def status_from(message: str, location: Location | None = None) -> Status:
    if head := _HEAD.search(message):
        code, message = head[1], message[: head.start()] + message[head.end() :]
    else:
        code = "INVALID_ARGUMENT" if message.startswith(_MISSING_INPUT) else "FAIL"
    fields: dict[str, str] = {}
    for pattern in _FIELDS:
        if found := pattern.search(message[:_SEARCHED]):
            fields = found.groupdict() | fields
    return Status(
        code,
        message.strip(),
        file=location.file if location else None,
        line=location.line if location else None,
        function=location.function if location else None,
        node_name=fields.get("node_name") or None,
        operator=fields.get("operator"),
        input_name=fields.get("input_name"),
    )


def _is_from_runtime(error: BaseException) -> bool:
    if type(error).__module__.startswith("onnxruntime."):
        return True
    # Runs with an IOBinding raise a plain RuntimeError.
    message = error.args[0] if type(error) in (RuntimeError, ValueError) and error.args else None
    return isinstance(message, str) and (
        message.startswith((_MISSING_INPUT, "Error in execution: ")) or bool(_HEAD.search(message))
    )

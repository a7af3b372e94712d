"""Records ONNX Runtime's own log. Importing this does not import ONNX Runtime.

That log has one callback for the whole process. So this replaces a callback of the program's, and
sets the default severity to the level of the category `onnxruntime`. Lines from ONNX Runtime's own
threads still go to stderr.
"""

import atexit
import functools
import re
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

from tensortap._base.guard import guard, warn_once
from tensortap._base.records import Severity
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

"""Gives ONNX Runtime's exceptions a Status, with the node and the input that their messages name.

Importing this does not import ONNX Runtime.
"""

import re
from types import TracebackType

from tensortap._base.guard import guard
from tensortap._core import failure
from tensortap.errors.status import Status, StatusError
from tensortap.integrations.onnxruntime.logs import Line, held
from tensortap.logs.emit import Location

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


class ErrorScope:
    """A `with` block that attaches a Status to an exception of ONNX Runtime that leaves it.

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

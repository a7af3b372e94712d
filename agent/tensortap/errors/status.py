"""`Status`, an error that says which node and input it is about, and the recorders of it."""

from __future__ import annotations

import numbers
import operator
import re
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any, Self

from tensortap._base.compiling import is_compiling
from tensortap._base.guard import guard
from tensortap._base.records import Severity
from tensortap._base.values import clean_attributes, text
from tensortap._core import agent, failure
from tensortap.logs.emit import ONLY_COLLECTOR, Location, emit, of_frame, own_attributes, short_path
from tensortap.logs.logger import Logger
from tensortap_proto import attributes as names


class ParserCode(Enum):
    """What is wrong with a model: the codes of TensorRT's ONNX parser, with their numbers."""

    SUCCESS = 0
    INTERNAL_ERROR = 1
    MEM_ALLOC_FAILED = 2
    MODEL_DESERIALIZE_FAILED = 3
    INVALID_VALUE = 4
    INVALID_GRAPH = 5
    INVALID_NODE = 6
    UNSUPPORTED_GRAPH = 7
    UNSUPPORTED_NODE = 8
    UNSUPPORTED_NODE_ATTR = 9
    UNSUPPORTED_NODE_INPUT = 10
    UNSUPPORTED_NODE_DATATYPE = 11
    UNSUPPORTED_NODE_DYNAMIC = 12
    UNSUPPORTED_NODE_SHAPE = 13
    REFIT_FAILED = 14


class RuntimeCode(Enum):
    """What went wrong in building or running a model: TensorRT's codes, with their numbers."""

    SUCCESS = 0
    UNSPECIFIED_ERROR = 1
    INTERNAL_ERROR = 2
    INVALID_ARGUMENT = 3
    INVALID_CONFIG = 4
    FAILED_ALLOCATION = 5
    FAILED_INITIALIZATION = 6
    FAILED_EXECUTION = 7
    FAILED_COMPUTATION = 8
    INVALID_STATE = 9
    UNSUPPORTED_STATE = 10


# Text is the name of any other runtime's code, such as ONNX Runtime's "NO_SUCHFILE".
Code = ParserCode | RuntimeCode | str


# By their numbers in ONNX's TensorProto.DataType.
_ONNX = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"),
    *("bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"),
    *("float4_e2m1fn", "float8_e8m0fnu"),
)
_SPELLINGS = {name.replace("_", ""): name for name in _ONNX} | {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "fp4": "float4_e2m1fn",
    "float4e2m1": "float4_e2m1fn",
    "e8m0": "float8_e8m0fnu",
    "float8e8m0": "float8_e8m0fnu",
}
_WRAPPING = re.compile(r"^(?:torch\.|DataType\.|tensor\((?=\w+\)$))(\w+)\)?$")


def format_shape(shape: Iterable[object]) -> str:
    """Return a shape as `[batch, 3, ?, 224]`. None and negative sizes are unknown."""
    return f"[{', '.join(map(_dimension, shape))}]"


def format_dtype(dtype: object) -> str:
    """Return a name such as `float8_e4m3fn` or `int4`.

    This takes a dtype of torch, NumPy or TensorRT, ONNX's number for one, or ONNX Runtime's text.
    """
    if isinstance(dtype, numbers.Integral):
        return _ONNX[int(dtype)] if 0 <= int(dtype) < len(_ONNX) else f"ONNX type {dtype}"
    if dtype is float:
        return "float64"
    name = _WRAPPING.sub(r"\1", dtype.__name__ if isinstance(dtype, type) else str(dtype)).lower()
    return _SPELLINGS.get(name, name)


def _dimension(size: object) -> str:
    if size is None or size == "" or (isinstance(size, numbers.Integral) and int(size) < 0):
        return "?"
    return str(size)


# Innermost first.
recorders: ContextVar[tuple[ErrorRecorder, ...]] = ContextVar("tensortap.recorders", default=())


def report(
    status: Status,
    chain: Iterable[ErrorRecorder],
    caller: Location | None,
    attributes: dict[str, Any],
) -> None:
    if status.ok:
        return
    loggers: dict[str | None, Logger] = {}
    for recorder in dict.fromkeys(chain):
        recorder._keep(status)
        if recorder._logger is not None:
            loggers.setdefault(recorder._logger.category, recorder._logger)

    # Reporting the Status of the exception being handled is reporting that exception.
    error = sys.exception()
    if error is not None and failure.status_of(error) is not status:
        error = None
    if error is None and agent.running is not None:
        failure.note_reported(status)
    location = caller
    if status.file:
        location = Location(str(status.file), status.line or 0, status.function or "")

    for position, logger in enumerate(loggers.values() or [Logger()]):
        category = logger._resolve()
        own = {**logger._bound, **attributes, **status._attributes()}
        own[names.ERROR_TYPE] = own[names.STATUS_CODE]
        # The collector hears of it once, whatever the sinks; further loggers only print it.
        sinks = category.sinks - ONLY_COLLECTOR if position else category.sinks | ONLY_COLLECTOR
        emit(category, sinks, Severity.ERROR, str(status), own, location, error)


@dataclass(frozen=True)
class Status:
    """An error to `report`, to raise as a `StatusError`, or to collect.

    `code` is a `ParserCode`, a `RuntimeCode`, or the name of another runtime's code. `file`,
    `line` and `function` say where it was found, and `function_stack` names the model's local
    functions that enclose the node, outermost first.
    """

    code: Code
    description: str = ""
    _: KW_ONLY
    file: str | None = None
    line: int | None = None
    function: str | None = None
    node_index: int | None = None
    node_name: str | None = None
    operator: str | None = None
    input_name: str | None = None
    function_stack: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not (isinstance(self.code, Code) and self.code):
            raise TypeError(f"code must be a ParserCode, RuntimeCode or name, not {self.code!r}")
        stack = self.function_stack or ()
        stack = (stack,) if isinstance(stack, str) else tuple(map(text, stack))
        object.__setattr__(self, "function_stack", stack)
        object.__setattr__(self, "description", text(self.description))

    @property
    def ok(self) -> bool:
        """Whether the code is SUCCESS."""
        return self._code_name == "SUCCESS"

    def report(
        self,
        *,
        request_id: object = None,
        fingerprint: str | Sequence[str] | None = None,
        attributes: Mapping[str, object] | None = None,
        **more: object,
    ) -> None:
        """Send this to the collector and to the open `ErrorRecorder`s, unless it is `ok`."""
        if is_compiling():
            return
        with guard:
            if fingerprint is not None:
                more["fingerprint"] = fingerprint
            own = own_attributes(request_id, attributes, more)
            report(self, recorders.get(), of_frame(sys._getframe(1)), own)

    def __str__(self) -> str:
        node = [
            None if self.node_index is None else f"#{self.node_index}",
            self.node_name and repr(self.node_name),
            self.operator and f"({self.operator})",
        ]
        places = [
            any(node) and f"node {' '.join(filter(None, node))}",
            self.input_name and f"input {self.input_name!r}",
            self.function_stack and f"in {' > '.join(self.function_stack)}",
        ]
        where = ", ".join(str(place) for place in places if place)
        summary = f"{self._code_name}: {self.description}" if self.description else self._code_name
        return f"{summary} [{where}]" if where else summary

    @property
    def _code_name(self) -> str:
        return self.code if isinstance(self.code, str) else self.code.name

    def _attributes(self) -> dict[str, Any]:
        return clean_attributes(
            {
                names.STATUS_CODE: self._code_name,
                names.STATUS_DESCRIPTION: self.description,
                names.STATUS_FILE: short_path(text(self.file)) if self.file else None,
                names.STATUS_LINE: self.line,
                names.STATUS_FUNCTION: self.function or None,
                names.STATUS_NODE_INDEX: self.node_index,
                names.STATUS_NODE_NAME: self.node_name or None,
                names.STATUS_OPERATOR: self.operator or None,
                names.STATUS_INPUT_NAME: self.input_name or None,
                names.STATUS_FUNCTION_STACK: self.function_stack or None,
            }
        )


class StatusError(Exception):
    """Raises a `Status`, which is reported with its fields wherever the exception is."""

    __module__ = "tensortap"

    def __init__(self, status: Status) -> None:
        if not isinstance(status, Status):
            raise TypeError(f"StatusError takes a Status, not {type(status).__name__}")
        super().__init__(status)
        self.status = status
        failure.attach(self, status)


class ErrorRecorder:
    """Keeps the first `capacity` errors for the caller to inspect, and passes every one on.

    In a `with` block it also gets each `Status` that this thread or task reports. It forwards to
    the recorders that were open before and to their loggers, which are back in charge after the
    block. `logger` gives its errors a category and bound attributes.

    Its methods may be called from any thread, and never raise.
    """

    def __init__(self, *, capacity: int = 256, logger: Logger | None = None) -> None:
        if not isinstance(capacity, int) or capacity < 1:
            raise ValueError(f"capacity must be a whole number from 1 up, not {capacity!r}")
        if not isinstance(logger, Logger | None):
            raise TypeError(f"logger must come from tensortap.logger, not be {logger!r}")
        self._capacity = capacity
        self._logger = logger
        self._lock = threading.RLock()  # Reentrant, since a signal handler may report.
        self._statuses: list[Status] = []
        self._overflowed = False
        # Kept here, because a runtime's threads do not see the context of the `with` block.
        self._earlier: tuple[ErrorRecorder, ...] = ()

    def __enter__(self) -> Self:
        self._earlier = recorders.get()
        recorders.set((self, *self._earlier))
        return self

    def __exit__(self, *error: object) -> None:
        still_open = list(recorders.get())
        if self in still_open:
            still_open.remove(self)
        recorders.set(tuple(still_open))
        if self not in still_open:
            self._earlier = ()

    def report(self, error: Status | Code, description: str = "", /) -> None:
        """Record a `Status`, or a code and its description. SUCCESS is not an error."""
        with guard:
            if not isinstance(error, Status):
                error = Status(_as_code(error), description)
            report(error, (self, *self._earlier), of_frame(sys._getframe(1)), {})

    def count(self) -> int:
        """Return how many errors are kept."""
        return len(self._statuses)

    def code(self, index: int) -> Code | None:
        """Return the code of an error, counting from 0, or None if there is no such error."""
        status = self._at(index)
        return None if status is None else status.code

    def description(self, index: int) -> str:
        """Return the description of an error, or "" if there is no such error."""
        status = self._at(index)
        return "" if status is None else status.description

    @property
    def statuses(self) -> tuple[Status, ...]:
        """The errors that are kept, oldest first."""
        return tuple(self._statuses)

    @property
    def overflowed(self) -> bool:
        """Whether an error did not fit since the last `clear`."""
        return self._overflowed

    def clear(self) -> None:
        """Forget this recorder's errors. What it has passed on stays."""
        with self._lock:
            self._statuses, self._overflowed = [], False

    def _keep(self, status: Status) -> None:
        with self._lock:
            if len(self._statuses) < self._capacity:
                self._statuses.append(status)
            else:
                self._overflowed = True

    def _at(self, index: int) -> Status | None:
        try:
            return self._statuses[index] if operator.index(index) >= 0 else None
        except (IndexError, TypeError):
            return None


def _as_code(code: object) -> Code:
    if not isinstance(code, Code):  # such as a member of a runtime's own enum
        code = text(code).rpartition(".")[2]
    return code or RuntimeCode.UNSPECIFIED_ERROR

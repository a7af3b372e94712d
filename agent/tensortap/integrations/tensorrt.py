"""Adapters for TensorRT's logger, error recorder, profiler and ONNX parser.

A profiler slows TensorRT down, so it should be attached only while it is needed.
"""

import importlib
import importlib.util
import math
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from tensortap._base import clock, context
from tensortap._base.guard import count, guard
from tensortap._base.records import Severity, SpanRecord
from tensortap._core import agent
from tensortap._core.models import labels
from tensortap.errors import status as reporting
from tensortap.errors.status import Code, ParserCode, RuntimeCode, Status
from tensortap.logs.emit import log_native
from tensortap.profiler.api import event
from tensortap_proto import attributes as names

__all__ = ["ErrorRecorder", "Logger", "Profiler", "parse", "parser_errors", "recording"]

_PACKAGES = ("tensorrt", "tensorrt_lean", "tensorrt_bindings", "tensorrt_lean_bindings")
_CATEGORY = "tensorrt"
_BELOW_ERROR = {"WARNING": Severity.WARNING, "INFO": Severity.INFO, "VERBOSE": Severity.VERBOSE}
_MOST_LAYERS = 16_384

_CODE = re.compile(r"Error Code (\d{1,2}):")
_PLACE = re.compile(r"\bIn (\S{1,200}) at (\S{1,400}):(\d{1,9})")
_SAME_ERROR_SECONDS = 1.0


class _Arrival(NamedTuple):
    """An error that has come by one route, and may yet come by the other."""

    route: str  # "logger" or "recorder"
    text: str
    time: float


class _Thread(threading.local):
    """Each thread's recent errors, since TensorRT calls back on the thread that failed."""

    def __init__(self) -> None:
        self.unpaired: deque[_Arrival] = deque(maxlen=16)
        self.held: list[Status] | None = None  # the logger's errors, while a model is parsed


_thread = _Thread()


def _runtime_status(description: str, code: Code | None = None) -> Status:
    if code is None:
        number = int(found[1]) if (found := _CODE.search(description)) else 0
        known = 0 < number < len(RuntimeCode)
        code = RuntimeCode(number) if known else RuntimeCode.UNSPECIFIED_ERROR
    if place := _PLACE.search(description):
        return Status(code, description, function=place[1], file=place[2], line=int(place[3]))
    return Status(code, description)


def _is_repeat(route: str, text: str) -> bool:
    """Whether the other route has just brought this error. Either may shorten or prefix it."""
    now = time.monotonic()
    for earlier in reversed(_thread.unpaired):
        recent = earlier.route != route and now - earlier.time < _SAME_ERROR_SECONDS
        if recent and text and (text in earlier.text or earlier.text in text):
            _thread.unpaired.remove(earlier)
            return True
    if text:
        _thread.unpaired.append(_Arrival(route, text, now))
    return False


def _report(
    status: Status, own: Iterable[reporting.ErrorRecorder] = (), *, echo: bool = False
) -> None:
    """Report to the `own` recorders and the open ones. The open ones have had an `echo` already."""
    opened = reporting.recorders.get()
    chain = [one for one in own if one not in opened] if echo else [*own, *opened]
    attributes: dict[str, object] = {names.CATEGORY: _CATEGORY}
    if echo:
        attributes[names.ERROR_ECHO] = True
    reporting.report(status, chain, None, attributes)


def _load() -> Any:
    imported = [name for name in _PACKAGES if name in sys.modules]
    for name in imported or filter(importlib.util.find_spec, _PACKAGES):
        return importlib.import_module(name)
    raise ModuleNotFoundError(
        "tensortap's TensorRT adapters need the tensorrt or tensorrt-lean package", name="tensorrt"
    )


trt: Any = _load()


class Logger(trt.ILogger):  # type: ignore[misc]
    """Records TensorRT's lines under the category `tensorrt`, and its errors as a `Status`.

    Every line also goes to `forward_to`: by default TensorRT's own logger, which prints warnings.
    """

    def __init__(self, *, forward_to: Any = None) -> None:
        trt.ILogger.__init__(self)
        self._next = trt.Logger() if forward_to is None else forward_to

    def log(self, severity: Any, msg: str) -> None:
        with guard:
            if level := _BELOW_ERROR.get(severity.name):
                log_native(level, msg, category=_CATEGORY)
            elif not _is_repeat("logger", msg):
                internal = severity.name == "INTERNAL_ERROR"
                status = _runtime_status(msg, RuntimeCode.INTERNAL_ERROR if internal else None)
                if _thread.held is None:
                    _report(status)
                else:
                    _thread.held.append(status)
        with guard:
            self._next.log(severity, msg)


class ErrorRecorder(trt.IErrorRecorder):  # type: ignore[misc]
    """Reports each error as a `Status`, and keeps the first `capacity` of them.

    `forward_to` is another IErrorRecorder, which then also decides whether an error is fatal.
    TensorRT logs no error that a recorder takes; give an ILogger as `logger` to have them there.
    """

    def __init__(self, *, capacity: int = 256, forward_to: Any = None, logger: Any = None) -> None:
        trt.IErrorRecorder.__init__(self)
        self._kept = reporting.ErrorRecorder(capacity=capacity)
        self._next, self._logger = forward_to, logger

    @property
    def statuses(self) -> tuple[Status, ...]:
        """The errors that are kept, oldest first."""
        return self._kept.statuses

    def report_error(self, val: Any, desc: str) -> bool:
        with guard:
            status = _runtime_status(desc, RuntimeCode.__members__.get(val.name, val.name))
            kept = [one._kept for one in self._chain()]
            _report(status, kept, echo=_is_repeat("recorder", desc))
        for one in self._chain():
            with guard:
                if one._logger is not None:
                    one._logger.log(trt.ILogger.Severity.ERROR, desc)
        with guard:
            foreign = self._chain()[-1]._next
            return foreign is not None and bool(foreign.report_error(val, desc))
        return False

    def num_errors(self) -> int:
        return self._kept.count()

    get_num_errors = num_errors  # the name that C++ calls

    def get_error_code(self, idx: int) -> Any:
        code = self._kept.code(idx)
        name = code.name if isinstance(code, RuntimeCode) else code
        return trt.ErrorCodeTRT.__members__.get(name, trt.ErrorCodeTRT.UNSPECIFIED_ERROR)

    def get_error_desc(self, idx: int) -> str:
        return self._kept.description(idx)

    def has_overflowed(self) -> bool:
        return self._kept.overflowed

    def clear(self) -> None:
        self._kept.clear()

    def _chain(self) -> list["ErrorRecorder"]:
        """Recorders of ours that forward to each other share one report."""
        return [self, *(self._next._chain() if isinstance(self._next, ErrorRecorder) else ())]


@contextmanager
def recording(owner: Any, *, capacity: int = 256) -> Iterator[ErrorRecorder]:
    """Give a runtime, builder, engine or context an `ErrorRecorder` for a `with` block.

    Errors also go where they went before: to the owner's recorder, which is then put back, or
    else to its logger.
    """
    earlier = owner.error_recorder
    logger = getattr(owner, "logger", None) if earlier is None else None
    owner.error_recorder = own = ErrorRecorder(capacity=capacity, forward_to=earlier, logger=logger)
    try:
        yield own
    finally:
        owner.error_recorder = earlier


# The names and nanoseconds reported in the open run.
_run: ContextVar[list[tuple[str, int]] | None] = ContextVar("tensortap.tensorrt", default=None)


class Profiler(trt.IProfiler):  # type: ignore[misc]
    """Records each layer's time as a `node` span under the open event.

    TensorRT gives durations only, after the layers have run. Inside `run` the spans are laid end
    to end; elsewhere each ends when it is reported. `forward_to` is another IProfiler.
    """

    def __init__(self, *, forward_to: Any = None) -> None:
        trt.IProfiler.__init__(self)
        self._next = forward_to

    @contextmanager
    def run(self, name: str = "tensorrt.execute", /, **keywords: Any) -> Iterator[None]:
        """Make an execution one span, with its layers under it. Keywords are those of `event`."""
        layers: list[tuple[str, int]] = []
        with event("session", name, **keywords):
            token = _run.set(layers)
            try:
                yield
            finally:
                _run.reset(token)
                with guard:
                    _record(layers)

    def report_layer_time(self, layer_name: str, ms: float) -> None:
        with guard:
            layers = _run.get()
            if not 0 <= ms < math.inf or len(layers or ()) >= _MOST_LAYERS:
                count("tensorrt.layers_dropped")
            elif layers is None:
                _record([(layer_name, round(ms * 1e6))])
            else:
                layers.append((layer_name, round(ms * 1e6)))
        if self._next is not None:
            with guard:
                self._next.report_layer_time(layer_name, ms)


def _record(layers: Sequence[tuple[str, int]]) -> None:
    if (running := agent.running) is None:
        return
    attributes = {names.CATEGORY: "node", **labels(context.model.get())}
    parent = context.current_parent()
    start = clock.now_ns() - sum(duration for _, duration in layers)
    for name, duration in layers:
        running.record_span(SpanRecord(name, start, start + duration, parent, attributes))
        start += duration


def parser_errors(parser: Any) -> list[Status]:
    """Return the errors that an OnnxParser holds. This reports nothing."""
    return [_parser_status(parser.get_error(index)) for index in range(parser.num_errors)]


def parse(parser: Any, model: bytes | str | os.PathLike[str]) -> list[Status]:
    """Parse a serialised model or a file, and report and return its errors: none on success.

    The parser also logs each error in several lines, which are stored but not counted.
    """
    parser.clear_errors()
    found: list[Status] = []
    logged = _thread.held = []
    try:
        if isinstance(model, str | os.PathLike):
            parsed = parser.parse_from_file(os.fspath(model))
        else:
            parsed = parser.parse(model)
        if not parsed:
            # A file that cannot be read is only logged.
            reason = logged[0].description if logged else "the parser gave no reason"
            found = parser_errors(parser) or [Status(ParserCode.MODEL_DESERIALIZE_FAILED, reason)]
    finally:
        _thread.held = None
        with guard:
            for status in logged:
                _report(status, echo=bool(found))
            for status in found:
                _report(status)
    return found


def _parser_status(error: Any) -> Status:
    name, node, line = error.code().name, error.node(), error.line()
    return Status(
        ParserCode.__members__.get(name, name),
        error.desc(),
        file=error.file() or None,
        line=line if line > 0 else None,
        function=error.func() or None,
        node_index=node if node >= 0 else None,
        node_name=error.node_name() or None,
        operator=error.node_operator() or None,
        function_stack=error.local_function_stack(),
    )

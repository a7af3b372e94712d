"""TensorRT's ILogger and IErrorRecorder. It calls them from C++, so they never raise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensortap._guard import guard
from tensortap.errors import recorder
from tensortap.errors.codes import RuntimeCode
from tensortap.errors.status import Status
from tensortap.integrations.tensorrt import errors
from tensortap.integrations.tensorrt.bindings import trt
from tensortap.logs.native import log_native
from tensortap.logs.record import Severity

_BELOW_ERROR = {"WARNING": Severity.WARNING, "INFO": Severity.INFO, "VERBOSE": Severity.VERBOSE}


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
                log_native(level, msg, category=errors.CATEGORY)
            elif not errors.is_repeat("logger", msg):
                internal = severity.name == "INTERNAL_ERROR"
                status = errors.status_of(msg, RuntimeCode.INTERNAL_ERROR if internal else None)
                if errors.thread.held is None:
                    errors.report(status)
                else:
                    errors.thread.held.append(status)
        with guard:
            self._next.log(severity, msg)


class ErrorRecorder(trt.IErrorRecorder):  # type: ignore[misc]
    """Reports each error as a `Status`, and keeps the first `capacity` of them.

    `forward_to` is another IErrorRecorder, which then also decides whether an error is fatal.
    TensorRT logs no error that a recorder takes; give an ILogger as `logger` to have them there.
    """

    def __init__(self, *, capacity: int = 256, forward_to: Any = None, logger: Any = None) -> None:
        trt.IErrorRecorder.__init__(self)
        self._kept = recorder.ErrorRecorder(capacity=capacity)
        self._next, self._logger = forward_to, logger

    @property
    def statuses(self) -> tuple[Status, ...]:
        """The errors that are kept, oldest first."""
        return self._kept.statuses

    def report_error(self, val: Any, desc: str) -> bool:
        with guard:
            status = errors.status_of(desc, RuntimeCode.__members__.get(val.name, val.name))
            kept = [one._kept for one in self._chain()]
            errors.report(status, kept, echo=errors.is_repeat("recorder", desc))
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

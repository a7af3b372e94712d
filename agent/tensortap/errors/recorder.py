"""`ErrorRecorder`."""

import operator
import sys
import threading
from typing import Self

from tensortap._guard import guard
from tensortap._values import text
from tensortap.errors import reporting
from tensortap.errors.codes import Code, RuntimeCode
from tensortap.errors.status import Status
from tensortap.logs.location import of_frame
from tensortap.logs.logger import Logger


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
        self._earlier = reporting.recorders.get()
        reporting.recorders.set((self, *self._earlier))
        return self

    def __exit__(self, *error: object) -> None:
        still_open = list(reporting.recorders.get())
        if self in still_open:
            still_open.remove(self)
        reporting.recorders.set(tuple(still_open))
        if self not in still_open:
            self._earlier = ()

    def report(self, error: Status | Code, description: str = "", /) -> None:
        """Record a `Status`, or a code and its description. SUCCESS is not an error."""
        with guard:
            if not isinstance(error, Status):
                error = Status(_as_code(error), description)
            reporting.report(error, (self, *self._earlier), of_frame(sys._getframe(1)), {})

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

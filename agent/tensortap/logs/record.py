"""A log record, as it waits to be encoded."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tensortap.profiler.context import Parent
    from tensortap.profiler.span import Attributes


class Severity(IntEnum):
    """The five severities, with their OTLP numbers."""

    VERBOSE = 5
    INFO = 9
    WARNING = 13
    ERROR = 17
    FATAL = 21


class LogRecord(NamedTuple):
    time_ns: int
    severity: Severity
    message: str
    attributes: Attributes
    parent: Parent | None = None

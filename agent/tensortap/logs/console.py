"""The console sink: a line on standard error for each record."""

import os
import sys
from datetime import datetime

from tensortap._guard import count
from tensortap.logs.record import LogRecord, Severity
from tensortap_proto import attributes as names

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
    try:
        stream = sys.stderr
        coloured = stream.isatty() and not os.environ.get("NO_COLOR")
        stream.write(_format(record, timestamp=timestamp, coloured=coloured))
        stream.flush()
    # No stream, a closed one, or a signal handler that interrupted a write to it.
    except (AttributeError, OSError, ValueError, RuntimeError):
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

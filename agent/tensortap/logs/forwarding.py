"""The `logging` sink: hands records to the standard logger of their category."""

import logging
import threading
import weakref

from tensortap._guard import count
from tensortap.logs.location import Location
from tensortap.logs.record import LogRecord, Severity
from tensortap_proto import attributes as names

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

    latest: "weakref.ref[logging.LogRecord] | None" = None
    to_logging = False
    muted: str | None = None  # the name of a standard logger whose news is reported already


crossing = _Crossing()


def forward(record: LogRecord, location: Location | None, error: BaseException | None) -> None:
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
        crossing.latest = weakref.ref(made)
        target.handle(made)
    except Exception:  # noqa: BLE001 - the application's handlers and filters may raise anything
        count("logs.unprinted")
    finally:
        crossing.to_logging = False

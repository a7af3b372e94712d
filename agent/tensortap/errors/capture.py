"""Reports an exception that the program has caught."""

import sys
from collections.abc import Mapping, Sequence

from tensortap._base.compiling import is_compiling
from tensortap._base.guard import count, guard
from tensortap._base.records import Severity
from tensortap._base.values import text
from tensortap.logs import config
from tensortap.logs.emit import ONLY_COLLECTOR, emit, is_heard, of_frame, own_attributes


def capture_exception(
    error: BaseException | None = None,
    /,
    *,
    request_id: object = None,
    fingerprint: str | Sequence[str] | None = None,
    attributes: Mapping[str, object] | None = None,
    **more: object,
) -> None:
    """Report an exception, by default the one being handled, whatever the log level.

    It counts once, even if it also passes through events or is logged. Errors with the same
    `fingerprint` are one issue, whatever their messages.
    """
    if is_compiling():
        return
    category = config.category(None)
    sinks = category.sinks | ONLY_COLLECTOR
    if not is_heard(sinks):
        return
    if error is None:
        error = sys.exception()
    if error is None:
        count("captures.without_exception")
        return
    with guard:
        if fingerprint is not None:
            more["fingerprint"] = fingerprint
        found, caller = own_attributes(request_id, attributes, more), of_frame(sys._getframe(1))
        if isinstance(error, BaseException):
            emit(category, sinks, Severity.ERROR, None, found, caller, error)
        else:
            emit(category, sinks, Severity.ERROR, text(error), found, caller)

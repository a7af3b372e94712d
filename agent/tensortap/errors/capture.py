"""`capture_exception`."""

import sys
from collections.abc import Mapping

from tensortap import _agent
from tensortap._compiling import is_compiling
from tensortap._guard import count, guard
from tensortap._values import text
from tensortap.errors import failure
from tensortap.logs.emit import emit, own_attributes
from tensortap.logs.record import Severity
from tensortap_proto import attributes as names


def capture_exception(
    error: BaseException | None = None,
    /,
    *,
    request_id: object = None,
    attributes: Mapping[str, object] | None = None,
    **more: object,
) -> None:
    """Report an exception, by default the one being handled, whatever the log level.

    It counts once, even if it also passes through events or is logged.
    """
    if is_compiling() or (agent := _agent.running) is None:
        return
    if error is None:
        error = sys.exception()
    if error is None:
        count("captures.without_exception")
        return
    with guard:
        found = own_attributes(request_id, attributes, more)
        if isinstance(error, BaseException):
            seen = failure.report(error)
            found.update(seen.attributes())
            message, event_name = seen.summary, names.EXCEPTION_EVENT
        else:
            message = event_name = text(error)
        emit(agent, Severity.ERROR, message, found, sys._getframe(1), event_name)

"""Records lines that were not written by a Python call, such as a native runtime's."""

from collections.abc import Mapping

from tensortap._guard import guard
from tensortap._values import clean_attributes, text
from tensortap.logs import categories
from tensortap.logs.emit import emit, is_heard
from tensortap.logs.location import Location
from tensortap.logs.record import Severity
from tensortap_proto import attributes as names


def log_native(
    severity: Severity,
    message: str,
    *,
    category: str,
    location: Location | None = None,
    attributes: Mapping[str, object] | None = None,
    echo: bool = False,
) -> None:
    """Record `message` as it is, by its category's options, on any thread. This never raises.

    With `echo`, an error is stored but not counted, because an exception or a Status reports it.
    """
    with guard:
        found = categories.category(category)
        if found.takes(severity) and is_heard(found.sinks):
            own = clean_attributes(attributes or {})
            if echo:
                own[names.ERROR_ECHO] = True
            emit(found, found.sinks, severity, text(message), own, location)

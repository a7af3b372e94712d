"""Takes each form of error past the `Storm`: a log record, an exception on a span, a status."""

from collections.abc import Hashable

from tensortap._values import text
from tensortap.errors import failure
from tensortap.errors.fold import Fold, Sample
from tensortap.errors.storm import Storm
from tensortap.logs.record import LogRecord
from tensortap.profiler.span import Attributes, EndedEvent, SpanRecord
from tensortap_proto import attributes as names

# What tells issues or their breakdowns apart, besides the message and the stack.
_DISTINCTIVE = frozenset(
    {
        names.FINGERPRINT,
        names.MODEL_NAME,
        names.MODEL_VERSION,
        names.ERROR_TYPE,
        names.STATUS_OPERATOR,
        names.STATUS_NODE_NAME,
    }
)


class _Folded(str):
    __slots__ = ()


# The error of an event whose failure was folded. Such an event is not sent.
FOLDED = _Folded("folded")


def admit(
    storm: Storm,
    place: str,
    details: Hashable,
    message: str,
    attributes: Attributes,
    error: BaseException | None,
    request_id: object,
) -> tuple[bool, Fold | None]:
    """Return whether to send this error, and any fold to give to `note_sent` with its record."""
    mark = None if error is None else failure.mark_of(error)
    if mark or names.ERROR_ECHO in attributes:
        return storm.admits_echo(folded=mark == failure.FOLDED), None
    if storm.allowance.take():
        return True, None
    labels = origin = None
    if attributes and not _DISTINCTIVE.isdisjoint(attributes):
        labels = tuple(map(attributes.get, _DISTINCTIVE))
    if error is not None:
        origin, message = failure.origin(error), f"{text(error)}\n{message}"
    fold = storm.fold(hash((place, details, labels, origin)), message, request_id, name=place)
    if fold is None and error is not None:
        failure.note_folded(error)
    return fold is not None, fold


def note_sent(storm: Storm, fold: Fold | None, sample: Sample) -> None:
    if isinstance(sample, LogRecord):
        parts, size = [sample.attributes], len(sample.message)
    else:
        parts = [sample.attributes, *(event.attributes for event in sample.events)]
        size = len(sample.error or "")
    size += sum(len(value) for part in parts for value in part.values() if type(value) is str)
    if fold is not None or names.ERROR_ECHO not in parts[-1]:
        storm.note_sent(fold, sample, size)


def admits_failed_event(storm: Storm, ended: EndedEvent) -> bool:
    """Exceptions have been through `admit` already. This is for events with only a status."""
    admitted = True
    if not any(event.name == names.EXCEPTION_EVENT for event in ended.events):
        folded = storm.explanation(ended.span_id)
        if folded is not None or any(names.ERROR_ECHO in e.attributes for e in ended.events):
            admitted = storm.admits_echo(folded=bool(folded))
        else:
            shape, error = ended.shape, ended.error or ""
            admitted, fold = admit(
                storm, shape.name, shape.category, error, shape.attributes, None, shape.request_id
            )
            if admitted:
                attributes = {names.CATEGORY: shape.category, **shape.attributes}
                note_sent(storm, fold, SpanRecord(shape.name, 0, 0, None, attributes, (), error))
    if ended.parent_id:
        storm.explain(ended.parent_id, folded=not admitted)
    return admitted

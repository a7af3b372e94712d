"""Limits the rate of errors, and keeps exact counts of the repeats that are not sent.

Errors go out one by one while an allowance lasts. Past it, the first of each kind still goes out
at once, and its repeats are only counted: no stack is formatted and no record is made for them.
"""

import dataclasses
import re
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensortap._base import clock
from tensortap._base.guard import count
from tensortap._base.records import (
    Attributes,
    EndedEvent,
    LogRecord,
    Severity,
    SpanEvent,
    SpanRecord,
)
from tensortap._base.values import text
from tensortap._core import failure
from tensortap_proto import attributes as names

Sample: TypeAlias = LogRecord | SpanRecord  # A span has no event, or just its exception.

_MAX_EXAMPLE = 200


@dataclass(slots=True, eq=False)
class Fold:
    group: Hashable
    size: int
    mixed_at: str | None  # the place whose errors these are, if they have nothing else in common
    sample: Sample | None = None  # the first occurrence, which went out on its own
    idle: bool = False
    count: int = 0
    first_ns: int = 0
    last_ns: int = 0
    request_ids: dict[str, None] = field(default_factory=dict)

    def take(self) -> Sample:
        """Return the record for the repeats so far, and start counting again."""
        sample, now = self.sample, self.last_ns
        assert sample is not None
        repeats, self.count = self.count, 0
        request_ids, self.request_ids = tuple(self.request_ids), {}
        tally: dict[str, Any] = {names.ERROR_COUNT: repeats, names.ERROR_FIRST_TIME: self.first_ns}
        if request_ids:
            tally[names.REQUEST_ID] = request_ids

        if self.mixed_at is not None:
            # An issue of their own, since it would be wrong to add them to the sample's.
            example = sample.message if isinstance(sample, LogRecord) else sample.error or ""
            message = (
                f"Error storm in {self.mixed_at}, with too many different messages to keep\n"
                f"One of them: {example[:_MAX_EXAMPLE]}"
            )
            tally[names.FINGERPRINT] = ("storm", self.mixed_at)
            return LogRecord(now, Severity.ERROR, message, {names.CATEGORY: "tensortap", **tally})
        if isinstance(sample, LogRecord):
            return LogRecord(now, sample.severity, sample.message, _impersonal(sample) | tally)
        events = [SpanEvent(e.name, now, _impersonal(e) | tally) for e in sample.events]
        attributes: Attributes = _impersonal(sample) | ({} if events else tally)
        return dataclasses.replace(
            sample, start_ns=now, end_ns=now, attributes=attributes, events=events
        )


def _impersonal(record: Sample | SpanEvent) -> dict[str, Any]:
    return {key: value for key, value in record.attributes.items() if key != names.REQUEST_ID}


BURST, _PER_SECOND = 500, 20
_ECHO_BURST, _ECHOES_PER_SECOND = 8 * BURST, 16 * _PER_SECOND
_BYTES_PER_ERROR = 2048  # A larger one uses up more of the allowance.
_WINDOW = 1.0

# Messages that differ only in ids and numbers are one family. Its first few members stay apart,
# then those with other short numbers, which may be error codes. The rest share a fold.
_ID_CHARACTERS = b"0123456789abcdef"
# As \b\d{1,3}\b, but a pattern that starts with a set of characters is searched much faster.
_short_numbers = re.compile(r"[0-9](?<!\w[0-9])[0-9]{0,2}\b", re.ASCII).findall
_NUMBERS_WITHIN = 512
_EXACT, _BY_NUMBERS = 8, 32

# These keep what a storm sends during an outage within the senders' backlog.
_MAX_BYTES, _LEAST_BYTES = 1 << 20, 256
_MAX_MIXED = 64
_IDS_PER_FOLD, _IDS_PER_WINDOW, _LONGEST_ID = 256, 4096, 128
_SPANS_REMEMBERED = 1024

Key: TypeAlias = tuple[Hashable, ...]
_MIXED: Key = ("mixed",)  # the group of the folds that take what fits nowhere else


class TokenBucket:
    """A token bucket that does not fill while `is_crowded`. A race only miscounts a token."""

    def __init__(self, burst: int, per_second: int, is_crowded: Callable[[], bool]) -> None:
        self.left = float(burst)
        self._burst, self._per_second, self._is_crowded = burst, per_second, is_crowded
        self._filled = time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        if (earned := (now - self._filled) * self._per_second) >= 1:
            self._filled = now
            if not self._is_crowded():
                self.left = min(self.left + earned, self._burst)
        if self.left < 1:
            return False
        self.left -= 1
        return True


class Storm:
    """`send` gets each fold that has repeats. `wake` asks for `tick` to be called."""

    def __init__(
        self,
        *,
        send: Callable[[Sample], None],
        is_crowded: Callable[[], bool],
        wake: Callable[[], None],
    ) -> None:
        self._send, self._is_crowded, self._wake = send, is_crowded, wake
        self.allowance = TokenBucket(BURST, _PER_SECOND, is_crowded)
        self._echoes = TokenBucket(_ECHO_BURST, _ECHOES_PER_SECOND, is_crowded)
        self.lock = threading.RLock()  # Reentrant, since a signal handler may log an error.
        self._folds: dict[Key, Fold] = {}
        self._groups: Counter[Hashable] = Counter()
        self._bytes = self._ids = 0
        self._due = 0.0
        self._explained: OrderedDict[bytes, bool] = OrderedDict()

    def fold(self, site: int, message: str, request_id: object, *, name: str) -> Fold | None:
        """Count a repeat and return None, or else return a new fold for `note_sent`.

        Errors of different sites stay apart. `site` is a hash, and `name` says where it is.
        """
        with self.lock:
            fold = self._folds.get((site, message))
            if fold is None:
                key, group = self._place(site, message, name)
                fold = self._folds.get(key)
                if fold is None:
                    return self._open(key, group)
            fold.last_ns = time.monotonic_ns() + clock.offset_ns
            if not fold.count:
                fold.first_ns = fold.last_ns
            fold.count += 1
            ids = fold.request_ids
            if (
                type(request_id) is str
                and len(ids) < _IDS_PER_FOLD
                and self._ids < _IDS_PER_WINDOW
                and request_id not in ids
            ):
                ids[request_id] = None
                self._ids += 1 + len(request_id) // _LONGEST_ID
        return None

    def note_sent(self, fold: Fold | None, sample: Sample, size: int) -> None:
        """An error of `size` characters goes out on its own. Its fold's records will copy it."""
        if fold is None:
            self.allowance.left -= size // _BYTES_PER_ERROR
            return
        with self.lock:
            fold.sample, fold.size = sample, fold.size + size
            self._bytes += size

    def admits_echo(self, *, folded: bool) -> bool:
        """Whether to send a record that only shows a failure, which was `folded` or was not."""
        if not folded and self._echoes.take():
            return True
        count("errors.echoes_skipped")
        return False

    def explain(self, span_id: bytes, *, folded: bool) -> None:
        """Something in this span has failed, so a mere error status on it is no new failure."""
        with self.lock:
            self._explained[span_id] = folded
            if len(self._explained) > _SPANS_REMEMBERED:
                self._explained.popitem(last=False)

    def explanation(self, span_id: bytes) -> bool | None:
        """Whether the failure in this span was folded, or None if there was none."""
        return self._explained.get(span_id)

    @property
    def has_repeats(self) -> bool:
        with self.lock:
            return any(fold.count for fold in tuple(self._folds.values()))

    def tick(self) -> bool:
        """Send what is due, and return whether any fold is left. In an outage, they only grow."""
        if self._folds and time.monotonic() >= self._due and not self._is_crowded():
            with self.lock:
                self._due = time.monotonic() + _WINDOW
                for key, fold in tuple(self._folds.items()):
                    if not fold.count and fold.idle and fold.sample is not None:
                        del self._folds[key]
                        self._bytes -= fold.size
                        self._groups[fold.group] -= 1
                    fold.idle = not fold.count
                self._groups = +self._groups
            self.release()
        return bool(self._folds)

    def release(self) -> None:
        with self.lock:
            self._ids = 0
            for fold in tuple(self._folds.values()):
                if fold.count and fold.sample is not None:
                    count("errors.folded", fold.count)
                    self._send(fold.take())

    def _place(self, site: int, message: str, name: str) -> tuple[Key, Key]:
        """Return the key of a message's fold, and the group in which such folds are counted."""
        family = message.encode("utf-8", "replace").translate(None, _ID_CHARACTERS)
        has_room = self._bytes < _MAX_BYTES
        if has_room and self._groups.get(group := ("exact", site, family), 0) < _EXACT:
            return (site, message), group
        key: Key = (site, family, *_short_numbers(message, 0, _NUMBERS_WITHIN), "numbers")
        group = ("numbers", site, family)
        if key in self._folds or (has_room and self._groups.get(group, 0) < _BY_NUMBERS):
            return key, group
        if has_room or (site, family) in self._folds:
            return (site, family), ("rest",)
        if (name,) in self._folds or self._groups[_MIXED] < _MAX_MIXED:
            return (name,), _MIXED
        return ("many places",), _MIXED

    def _open(self, key: Key, group: Key) -> Fold:
        if not self._folds:
            self._due = time.monotonic() + _WINDOW
            self._wake()
        mixed_at = str(key[0]) if group is _MIXED else None
        fold = self._folds[key] = Fold(group, _LEAST_BYTES, mixed_at)
        self._groups[group] += 1
        self._bytes += fold.size
        return fold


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

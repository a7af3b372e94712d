"""Folds an error storm into a few records that carry exact counts.

Errors go out one by one while an allowance lasts. Past it, the first of each kind still goes out
at once, and its repeats are only counted: no stack is formatted and no record is made for them.
"""

import re
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeAlias

from tensortap._guard import count
from tensortap.errors.fold import Fold, Sample
from tensortap.profiler import clock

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


class Allowance:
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
        self.allowance = Allowance(BURST, _PER_SECOND, is_crowded)
        self._echoes = Allowance(_ECHO_BURST, _ECHOES_PER_SECOND, is_crowded)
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

"""Reads the buckets of step windows into arrays.

A large fleet has hundreds of thousands in each round, and to ask each for its twelve fields took
longer than all the judging. So many windows are read from their encoding instead, a field of all
buckets at a time. `one_by_one` is the plain way, which gives the same.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensortap_proto import step_times
from tensortap_proto.fleet_pb2 import StepBucket, StepWindow

PHASES = ("", *step_times.PHASES)
FIGURES = ("steps", "typical_seconds", "mean_seconds", "spread", *step_times.Load._fields)

_MAX_BUCKETS = 64  # of a window, which is more than an agent sends
_MANY = 32  # windows; for fewer, NumPy's calls cost more than they save
_RANGES = len(step_times.Load._fields)
_VARINT, _DELIMITED, _FLOAT = 0, 2, 5

_key_of = operator.attrgetter("phase", "on_device", "from_shape", "ranges")
_figures_of = operator.attrgetter(*FIGURES)


class Buckets(NamedTuple):
    """A column for each bucket, in the order of the windows."""

    window: NDArray[np.int64]
    code: NDArray[np.int64]  # of its key, with the phase in the lowest two bits; -1 for a bad key
    figures: NDArray[np.float64]  # a row for each of FIGURES


def read(windows: Sequence[StepWindow]) -> Buckets:
    return (at_once if len(windows) >= _MANY else one_by_one)(windows)


def one_by_one(windows: Sequence[StepWindow]) -> Buckets:
    each = [window.buckets[:_MAX_BUCKETS] for window in windows]
    buckets = list(itertools.chain.from_iterable(each))
    return Buckets(
        np.repeat(np.arange(len(each)), np.array(list(map(len, each)), np.int64)),
        np.array(list(map(_code, map(_key_of, buckets))), np.int64),
        np.array(list(map(_figures_of, buckets)), float).reshape(-1, len(FIGURES)).T,
    )


@functools.lru_cache(maxsize=4096)
def _code(key: tuple[str, bool, bool, bytes]) -> int:
    phase, on_device, from_shape, ranges = key
    if phase not in PHASES or len(ranges) != _RANGES or not any(ranges):
        return -1
    return int.from_bytes(ranges) << 4 | on_device << 3 | from_shape << 2 | PHASES.index(phase)


def at_once(windows: Sequence[StepWindow]) -> Buckets:
    encoded = [window.SerializeToString() for window in windows]
    sizes = np.array(list(map(len, encoded)), np.int64)
    data, ends = b"".join([*encoded, bytes(16)]), np.cumsum(sizes)
    reader = _Reader(data, ends - sizes, ends)
    reader.number(StepWindow.AGE_MILLIS_FIELD_NUMBER)
    reader.number(StepWindow.MILLIS_FIELD_NUMBER)
    found = [reader.part(StepWindow.BUCKETS_FIELD_NUMBER) for _ in range(_MAX_BUCKETS)]
    starts, lengths = np.stack(found, axis=-1)
    window, place = np.nonzero(lengths >= 0)
    start = starts[window, place]
    reader = _Reader(data, start, start + lengths[window, place])

    values: dict[str, Any] = {}
    fields: list[Any] = list(StepBucket.DESCRIPTOR.fields)
    for field in sorted(fields, key=lambda one: one.number):
        if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
            values[field.name] = reader.part(field.number)
        else:
            is_float = field.type == field.TYPE_FLOAT
            values[field.name] = (reader.real if is_float else reader.number)(field.number)

    at, length = values["phase"]
    word, phase = reader.view("<u8")[at], np.where(length < 0, 0, -1)
    for number, name in enumerate(PHASES[1:], start=1):
        is_alike = word % 256 ** len(name) == int.from_bytes(name.encode(), "little")
        phase[is_alike & (length == len(name))] = number
    at, length = values["ranges"]
    ranges = reader.view(">u4")[at].astype(np.int64)
    code = ranges << 4 | 8 * (values["on_device"] > 0) | 4 * (values["from_shape"] > 0) | phase
    code[(length != _RANGES) | (ranges == 0)] = -1
    return Buckets(window, code, np.array([values[name] for name in FIGURES], float))


class _Reader:
    """Steps through many messages together. Each must be asked for all its fields, by number.

    That is how protobuf writes them: those that are zero are left out, and unknown ones come last.
    """

    def __init__(self, data: bytes, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> None:
        self._data, self._at, self._ends = data, starts.copy(), ends
        self._bytes = np.frombuffer(data, np.uint8)

    def view(self, kind: str) -> NDArray[Any]:
        """The number that begins at each byte."""
        return np.ndarray(len(self._data) - 8, kind, self._data, strides=(1,))

    def number(self, field: int) -> NDArray[np.uint64]:
        return self._varint(self._take_tag(field, _VARINT))

    def real(self, field: int) -> NDArray[np.float32]:
        has = self._take_tag(field, _FLOAT)
        values: NDArray[np.float32] = np.where(has, self.view("<f4")[self._at], 0)
        self._at += 4 * has
        return values

    def part(self, field: int) -> NDArray[np.int64]:
        """A row for where each begins, and one for its length, or -1."""
        has = self._take_tag(field, _DELIMITED)
        lengths = self._varint(has).astype(np.int64)
        self._at += lengths
        return np.array([self._at - lengths, np.where(has, lengths, -1)])

    def _take_tag(self, field: int, kind: int) -> NDArray[np.bool_]:
        has: NDArray[np.bool_] = self._bytes[self._at] == field << 3 | kind
        has &= self._at < self._ends
        self._at += has
        return has

    def _varint(self, has: NDArray[np.bool_]) -> NDArray[np.uint64]:
        values, rows, shift = np.zeros(len(has), np.uint64), np.flatnonzero(has), 0
        while len(rows):
            byte = self._bytes[self._at[rows]]
            values[rows] |= (byte & 127).astype(np.uint64) << np.uint64(shift)
            self._at[rows] += 1
            rows, shift = rows[byte > 127], shift + 7
        return values

"""The 128 words into which probes accumulate one tensor's statistics.

All zeros is the empty record, and every word merges by add, max or bitwise or. So any number of
programs, probes and steps can share a record in any order, and clearing one is a plain fill.
"""

import struct
import sys
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensortap.tensors.probes.layout import DType, Layout

Records: TypeAlias = NDArray[np.uint64]  # shape (slots, WORDS)

WORDS = 128
BYTES = WORDS * 8

# float64 words, merged by adding. Counts are exact up to 2**53. All but PADDING cover live rows.
COUNT = 0
ZEROS = 1
PROBES = 2
NAN = 3
POSINF = 4
NEGINF = 5
PADDING = 6  # non-finite elements in padding rows
SUM = 7  # this and the sums below cover finite elements
SQUARES = 8
# Only float64 input needs these. An element above LARGE goes to the _LARGE sums divided by SCALE,
# instead of SUM and SQUARES. One below SMALL goes to SQUARES_SMALL times SCALE, and to SUM as is.
SUM_LARGE = 9
SQUARES_LARGE = 10
SQUARES_SMALL = 11
ADDED = slice(0, 12)
LARGE, SMALL, SCALE = 2.0**450, 2.0**-450, 2.0**600

# uint64 words, merged by max. An inverted word keeps the least value.
LOW = 12  # the inverted key of the least finite element
HIGH = 13  # the key of the greatest
ROWS = 14  # padding included
FIRST = 15  # the inverted tick of the first probe
FIRST_FLAGGED = 16  # the inverted tick of the first probe that flagged a row
MAXED = slice(12, 17)

SEAL = 17  # set on the way from a device to the host, so that the host can tell a whole record

# One bit a row, merged by or: a live row is flagged unless `low <= x <= high` holds for all of it.
FLAGS = 18
HEAD = FLAGS  # A record with no flagged row is all zeros after so many words.
LAST_ROW = (WORDS - FLAGS) * 64 - 1  # its bit also stands for every later row

ONES = 2**64 - 1
SIGN = 2**63

# A record's mark is the top byte of FIRST_FLAGGED: 0, or all ones as in any inverted tick.
MARKS = slice(FIRST_FLAGGED * 8 + 7 * (sys.byteorder == "little"), None, WORDS * 8)
FLAGGED = 0xFF


class Probe(Protocol):
    """Adds the tensor at `address` in host memory to `records[slot]`.

    Rows from `live_rows` on are padding. `tick` orders the probes of a step.
    """

    def __call__(
        self,
        address: int,
        layout: Layout,
        records: Records,
        slot: int,
        live_rows: int,
        low: float,
        high: float,
        tick: int,
        /,
    ) -> None: ...


def empty(slots: int) -> Records:
    return np.zeros((slots, WORDS), np.uint64)


def from_heads(heads: Records) -> Records:
    whole = empty(len(heads))
    whole[:, :HEAD] = heads
    return whole


def merge(into: Records, other: Records) -> None:
    """Of tables or of stacks of them, whole or only their heads."""
    into.view(np.float64)[..., ADDED] += other.view(np.float64)[..., ADDED]
    np.maximum(into[..., MAXED], other[..., MAXED], out=into[..., MAXED])
    into[..., FLAGS:] |= other[..., FLAGS:]


def merged(stacked: Records) -> Records:
    """The tables along its first dimension, as one."""
    total: Records = np.bitwise_or.reduce(stacked)
    total.view(np.float64)[:, ADDED] = stacked.view(np.float64)[:, :, ADDED].sum(0)
    total[:, MAXED] = stacked[:, :, MAXED].max(0)
    return total


def key_of(value: float, dtype: DType) -> int:
    """A word that orders as the values do. Only int64 does not fit float64, so it has its own."""
    if dtype.name == "int64":
        return int(value) + SIGN
    bits: int = struct.unpack("Q", struct.pack("d", value))[0]
    return bits ^ (ONES if bits & SIGN else SIGN)


def value_of(key: int, dtype: DType) -> float:
    if dtype.name == "int64":
        return key - SIGN
    value: float = struct.unpack("d", struct.pack("Q", key ^ (SIGN if key & SIGN else ONES)))[0]
    return value if dtype.floating else int(value)


def any_flagged(memory: bytearray | memoryview) -> bool:
    """Given the bytes of some records, since NumPy costs more when it runs cold."""
    return FLAGGED in memory[MARKS]


def flagged_rows(record: NDArray[np.uint64]) -> list[int]:
    bits = np.unpackbits(record[FLAGS:].view(np.uint8), bitorder="little")
    return [int(row) for row in np.flatnonzero(bits)]

"""Counts an issue's distinct workers from the smallest hashes of their ids.

Unlike a HyperLogLog, this is exact until it is full, and shards' sketches merge without a write.
"""

import struct
from collections.abc import Iterable, Sequence

import xxhash

_SIZE = 2048  # MAX_SKETCH in lua/sketch.lua
_BITS = 52  # a Lua number holds them all


def pack(workers: Iterable[str]) -> bytes:
    hashes = sorted(xxhash.xxh3_64_intdigest(w.encode()) >> (64 - _BITS) for w in workers)[:_SIZE]
    return struct.pack(f">{len(hashes)}Q", *hashes)


def count(sketches: Sequence[bytes]) -> int:
    if len(sketches) == 1:  # sorted and distinct already
        (only,) = sketches
        return len(only) // 8 if len(only) < _SIZE * 8 else _estimate(int.from_bytes(only[-8:]))
    hashes: set[int] = set()
    for sketch in sketches:
        hashes.update(struct.unpack(f">{len(sketch) // 8}Q", sketch))
    if all(len(sketch) < _SIZE * 8 for sketch in sketches):
        return len(hashes)
    return max(len(hashes), _estimate(sorted(hashes)[_SIZE - 1]))


def _estimate(largest_kept: int) -> int:
    return max(_SIZE, round((_SIZE - 1) * (1 << _BITS) / largest_kept))

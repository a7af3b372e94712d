"""An issue's occurrences over time, at three resolutions. lua/count_issue.lua keeps them."""

import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

PERIODS = {"1h": (60, 60), "24h": (3600, 24), "30d": (86400, 30)}  # seconds a bucket, and buckets

_BUCKET = struct.Struct(">Id")  # its number since 1970, and its count


@dataclass(frozen=True, slots=True)
class Trend:
    start: int
    step_seconds: int
    counts: Sequence[int]  # the last bucket is the current one


def pack(minutes: Mapping[int, int]) -> bytes:
    return b"".join(_BUCKET.pack(*bucket) for bucket in sorted(minutes.items()))


def merge(parts: Iterable[bytes], period: str) -> Trend:
    step, length = PERIODS[period]
    oldest = int(time.time()) // step - length + 1
    counts = [0] * length
    for bucket, count in _BUCKET.iter_unpack(b"".join(parts)):
        if bucket >= oldest:
            counts[min(bucket - oldest, length - 1)] += int(count)  # Redis's clock may be ahead
    return Trend(oldest * step * 10**6, step, counts)

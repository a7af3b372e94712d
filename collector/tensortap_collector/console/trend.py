"""An issue's counts over a period, as a bar chart."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensortap_collector.store.issue_parts import Trend

_LOWEST = 8.0  # percent of the height, so that one occurrence shows beside a storm
_UNITS = {60: "minute", 3600: "hour", 86400: "day"}


@dataclass(frozen=True, slots=True)
class Bar:
    position: int
    start: int  # Unix microseconds
    count: int
    height: float  # percent


@dataclass(frozen=True, slots=True)
class TrendChart:
    trend: Trend

    @property
    def width(self) -> int:
        return len(self.trend.counts)

    @property
    def unit(self) -> str:
        return _UNITS[self.trend.step_seconds]

    @property
    def peak(self) -> int:
        return max(self.trend.counts)

    @property
    def description(self) -> str:
        total = f"{sum(self.trend.counts):,} in the last {self.width} {self.unit}s"
        return f"{total}, at most {self.peak:,} in one {self.unit}" if self.peak else total

    def bars(self) -> Iterator[Bar]:
        peak = self.peak
        for position, count in enumerate(self.trend.counts):
            if count:
                start = self.trend.start + position * self.trend.step_seconds * 10**6
                yield Bar(position, start, count, round(max(100 * count / peak, _LOWEST), 1))

    def outline(self, highest: int) -> str:
        """Of all the bars, as one SVG path. `highest` is the peak of the charts beside it.

        Its own peak is on a logarithmic scale up to that, so that a trickle looks unlike a storm.
        """
        scale = math.log1p(self.peak) / math.log1p(highest or 1)
        heights = ((bar.position, max(bar.height * scale, _LOWEST)) for bar in self.bars())
        return "".join(f"M{position} 100v-{height:.1f}h.8V100z" for position, height in heights)

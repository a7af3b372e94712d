"""Lays out one replica's tensor reports as a heat map, with layers down and time across."""

import fnmatch
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensortap_collector.analyze.facts import Finding
from tensortap_collector.query.tensors import TensorReport

COLUMNS = 60
SHADES = 9
MAX_ROWS = 160
# A typical rms so many times above or below the usual gets an arrow. Text in another script has
# moved one twice over.
JUMP = 2.5


@dataclass(frozen=True, slots=True)
class Cell:
    """One layer in one column of time. It is empty where no report covers that."""

    value: float | None = None
    shade: int | None = None
    jump: str = ""  # up or down
    anomaly: str = ""  # its kind


@dataclass(frozen=True, slots=True)
class Row:
    layer: str
    cells: Sequence[Cell]
    latest: float | None  # in a healthy window
    skipped: int  # rows just before it that did not fit


@dataclass(frozen=True, slots=True)
class Fault:
    """The anomalies of one issue."""

    first_time: int
    last_time: int
    count: int
    finding: Finding  # the one that names the layer most exactly
    workers: int = 1  # that have the issue; `first_time` may be that of any of them

    @property
    def layer(self) -> str:
        return self.finding.occurrence.anomaly.tensor


@dataclass(frozen=True, slots=True)
class HeatMap:
    times: Sequence[int]  # where each column starts
    rows: Sequence[Row]
    hidden: int  # rows that matched and did not fit
    low: float  # the ends of the scale
    high: float
    faults: Sequence[Fault]  # the earliest first
    blamed: Mapping[str, str]  # the row of each blamed name that has one, in execution order


def lay_out(
    reports: Sequence[TensorReport],
    *,
    statistic: str,
    since: int,
    pattern: str | None,
    blamed: Sequence[str],
    far: Sequence[str],
) -> HeatMap:
    """`reports` are oldest first. A cell shows the largest value that falls in it.

    Where not all rows fit, those with something to show come first: an anomaly, a layer or
    parameter that an issue has `blamed`, a level `far` from the peers', or a jump.
    """
    start = max(min(report.start for report in reports), since)
    step = (reports[-1].time - start) // COLUMNS + 1
    grid: defaultdict[str, dict[int, float]] = defaultdict(dict)
    single: defaultdict[str, dict[int, float]] = defaultdict(dict)  # from anomalous steps
    marks: defaultdict[str, dict[int, str]] = defaultdict(dict)
    latest: dict[str, float | None] = {}
    findings = []
    for report in reports:
        measured, columns = report.measure(statistic), _columns(report, start, step)
        if report.anomalous:
            findings.append(finding := report.finding())
            anomaly = finding.occurrence.anomaly
            marks[anomaly.tensor][columns[-1]] = anomaly.kind
            measured.pop(anomaly.tensor, None)  # it would stretch the scale for all the others
        else:
            # The newest window's order holds, since a change of depth adds layers in between.
            latest = measured | {name: None for name in latest if name not in measured}
        for layer, value in measured.items():
            if value is not None:
                cells = (single if report.anomalous else grid)[layer]
                for column in columns:
                    cells[column] = max(value, cells.get(column, 0))

    jumps = _jumps(reports, start, step)
    order = _in_order(list(latest), findings)
    holders = {name: _holder(name, order) for name in blamed}
    rows = {name: layer for layer in order for name in blamed if holders[name] == layer}
    layers = [name for name in order if _matches(name, pattern)]
    wanted = dict.fromkeys(itertools.chain(rows.values(), marks, far, jumps, layers))
    shown = set(itertools.islice(filter(set(layers).__contains__, wanted), MAX_ROWS))
    places = [at for at, name in enumerate(layers) if name in shown]
    positive = [
        value for name in shown for value in (single[name] | grid[name]).values() if value > 0
    ]
    low, high = min(positive, default=0), max(positive, default=0)
    if high < 4 * low:  # or noise would use up the whole scale
        middle = math.sqrt(low) * math.sqrt(high)
        low, high = middle / 2, middle * 2
    return HeatMap(
        times=[start + column * step for column in range(COLUMNS)],
        rows=[
            Row(
                name := layers[at],
                _cells(single[name] | grid[name], jumps[name], marks[name], low, high),
                latest.get(name),
                skipped=at - before - 1,
            )
            for before, at in itertools.pairwise([-1, *places])
        ],
        hidden=len(layers) - len(shown),
        low=low,
        high=high,
        faults=_faults(findings),
        blamed=rows,
    )


def _columns(report: TensorReport, start: int, step: int) -> range:
    """Those whose middle a report covers, or else the one in which it ends."""
    first = max(round((report.start - start) / step), 0)
    end = (report.time - start) / step
    return range(first, round(end)) or range(int(end), int(end) + 1)


def _in_order(layers: list[str], findings: Iterable[Finding]) -> list[str]:
    """Adds the blamed tensors that no window holds. A leaf runs before its block returns."""
    healthy, known = bool(layers), set(layers)
    for finding in findings:
        anomaly = finding.occurrence.anomaly
        before = [] if healthy else [layer.name for layer in anomaly.preceding]
        for name in (*before, anomaly.tensor):
            if name not in known:
                place = layers.index(anomaly.block) if anomaly.block in known else len(layers)
                layers.insert(place, name)
                known.add(name)
    return layers


def _holder(name: str, layers: Iterable[str]) -> str | None:
    """The layer of that name, or else the innermost that contains it."""
    holders = (one for one in layers if name == one or name.startswith((f"{one}.", f"{one}[")))
    return max(holders, key=len, default=None)


def _matches(layer: str, pattern: str | None) -> bool:
    return not pattern or pattern in layer or fnmatch.fnmatchcase(layer, pattern)


def _jumps(
    reports: Sequence[TensorReport], start: int, step: int
) -> defaultdict[str, dict[int, str]]:
    """By layer and column. They compare like steps, since a window's totals follow its traffic."""
    series = defaultdict(list)
    for report in reports:
        for layer, rms in report.typical().items():
            series[layer, report.step_kind].append((rms, _columns(report, start, step)))
    jumps: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for (layer, _), levels in series.items():
        usual = statistics.median(rms for rms, _ in levels)
        for rms, columns in levels:
            if not usual / JUMP <= rms <= usual * JUMP:
                jumps[layer].update(dict.fromkeys(columns, "up" if rms > usual else "down"))
    return jumps


def _cells(
    values: dict[int, float], jumps: dict[int, str], marks: dict[int, str], low: float, high: float
) -> list[Cell]:
    cells = []
    for column in range(COLUMNS):
        if column in marks:
            cells.append(Cell(anomaly=marks[column]))
        elif (value := values.get(column)) is not None:
            cells.append(Cell(value, _shade(value, low, high), jumps.get(column, "")))
        else:
            cells.append(Cell())
    return cells


def _shade(value: float, low: float, high: float) -> int:
    if value <= low:
        return 0
    share = (math.log(value) - math.log(low)) / (math.log(high) - math.log(low))
    return min(int(share * SHADES), SHADES - 1)


def _faults(findings: Iterable[Finding]) -> list[Fault]:
    issues = defaultdict(list)
    for finding in findings:
        issues[finding.issue_id].append(finding)
    return [
        Fault(
            group[0].first_time or group[0].occurrence.time_unix_micro,
            group[-1].occurrence.time_unix_micro,
            sum(finding.count + finding.shared for finding in group),
            max(group, key=lambda finding: finding.specificity),
        )
        for group in issues.values()
    ]

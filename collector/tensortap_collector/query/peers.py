"""One replica's layers beside those of its peers, in like steps at about the same time."""

import asyncio
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tensortap_collector.analyze.facts import Source
from tensortap_collector.query import layers
from tensortap_collector.query.layers import Report
from tensortap_collector.store import Store
from tensortap_collector.store.fleet_beats import latest
from tensortap_collector.store.timeline import Selector

_WINDOWS = 3  # of each replica, since one window follows its traffic
_SAMPLE = 96  # windows in all: in a large fleet, those of the replicas that reported last
_BEFORE, _AFTER = 120 * 10**6, 15 * 10**6


@dataclass(frozen=True, slots=True)
class Standing:
    """`low` and `high` enclose all the peers, or the middle 80% when there are ten or more."""

    own: float
    low: float
    median: float
    high: float


@dataclass(frozen=True, slots=True)
class Comparison:
    peers: Sequence[str]
    layers: Mapping[str, Standing]


async def compare(store: Store, own: Sequence[Report]) -> Comparison:
    """`own` is a replica's reports, oldest first. Its latest kind of step is compared."""
    kind = next((report.step_kind for report in reversed(own) if report.step_kind), None)
    windows = [report for report in own if report.step_kind == kind][-_WINDOWS:]
    if not windows:
        return Comparison((), {})
    source, time = windows[-1].source, windows[-1].time
    cohort = Selector(
        service=source.service,
        model=source.model,
        version=source.version,
        since=max(time - _BEFORE, 0),
    )
    others: defaultdict[str, list[Report]] = defaultdict(list)
    for report in (await layers.search(store, cohort, until=time + _AFTER, limit=_SAMPLE)).items:
        if report.step_kind == kind and report.source != source:
            others[report.source.worker].append(report)
    parts = await _parts(store, source, {source.worker, *others}) if others else {}
    peers = sorted(one for one in others if parts.get(one, "") == parts.get(source.worker, ""))
    theirs = [others[peer][:_WINDOWS] for peer in peers]
    return Comparison(peers, await asyncio.to_thread(_standings, windows, theirs))


async def _parts(store: Store, source: Source, workers: Collection[str]) -> dict[str, str]:
    """Which part of a split model each worker holds. Other parts may reuse the layers' names."""
    pulses = latest(await store.fleet.beats.pulses(source.service)).values()
    return {
        beat.worker.id: model.weights.shard
        for beat in await store.fleet.beats.details(p for p in pulses if p.worker in workers)
        for model in beat.heartbeat.models
        if (model.name, model.version) == (source.model, source.version)
    }


def _standings(own: Sequence[Report], peers: Sequence[Sequence[Report]]) -> dict[str, Standing]:
    theirs = [_levels(windows) for windows in peers]
    found = {}
    for layer, level in _levels(own).items():
        if levels := sorted(peer[layer] for peer in theirs if layer in peer):
            tail = len(levels) // 10
            found[layer] = Standing(
                level, levels[tail], statistics.median(levels), levels[-1 - tail]
            )
    return found


def _levels(windows: Sequence[Report]) -> dict[str, float]:
    measured = defaultdict(list)
    for window in windows:
        for layer, value in window.typical().items():
            measured[layer].append(value)
    return {layer: statistics.median(found) for layer, found in measured.items()}

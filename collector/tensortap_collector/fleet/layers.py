"""Finds the replica whose layer statistics stay far from its peers', and where that begins.

Distances are between logarithms of rms, in steps of one kind. Even there, content moves a layer as
far as many faults do. But it moves every layer, and a fault leaves those before it untouched.

So this misses a fault in the first two layers, or in a worker with unusual traffic, unless it makes
a leap. The thresholds were set on distilgpt2, SmolLM2-135M and ResNet-18, with injected faults.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensortap_collector.analyze.peers import QUORUM, Replica, peer_groups
from tensortap_collector.analyze.values import clip
from tensortap_collector.analyze.variants import Equals, Lists, with_equal_weights
from tensortap_collector.fleet.findings import FleetFinding, FleetSummary, Outlier
from tensortap_proto.attributes import OUTPUT_BLOCK
from tensortap_proto.issue_kinds import IssueKind

WINDOWS = 3  # a layer must be far, on the same side, in so many of the latest samples
_FAR_SCORE = 6.0
_FAR_RATIO = 1.5  # however well the peers agree
_OFF_RATIO = 1.2  # enough to be named, if it leads up to a far layer
# An earlier layer is untouched if it is within this score, and within this share of the far one.
_USUAL_SCORE = 3.0
_UNTOUCHED_SHARE = 0.15
_LEAST_UNTOUCHED = 2  # The first layer alone often agrees under other traffic too.
# Without untouched layers, it takes a leap between two layers that no traffic makes.
_BEYOND_TRAFFIC_RATIO = 15.0  # One word repeated made 11 in SmolLM2.
_LEAST_SPREAD = 0.002
_MAD_TO_DEVIATION = 1.4826
_ZERO = 1e-12
_MAX_LAYERS = 2048
_MAX_PEERS = 256  # more add no accuracy, only memory

_Array: TypeAlias = NDArray[np.float64]


def detect(fleet: FleetSummary) -> list[FleetFinding]:
    return [one.finding(fleet) for one in diverging_layers(fleet.replicas, fleet.parameters)]


def diverging_layers(replicas: Iterable[Replica], lists: Lists | None = None) -> list[Outlier]:
    """At most one outlier for each replica, which names the first layer to diverge."""
    outliers: list[Outlier] = []
    for candidates in peer_groups(replica for replica in replicas if replica.model.layers):
        for peers, own in _alike(candidates, lists or {}):
            parts = math.ceil(len(peers) / _MAX_PEERS)
            for part in range(parts):
                outliers += _compare(peers[part::parts], own)
    return outliers


def _alike(candidates: Sequence[Replica], lists: Lists) -> Iterator[Equals]:
    for group, own in with_equal_weights(candidates, lists):
        # An older agent names no kind. It sends its windows' totals, which follow its traffic.
        for kind in sorted({replica.model.step_kind for replica in group} - {""}):
            yield Equals([replica for replica in group if replica.model.step_kind == kind], own)


def _follows_own_weights(layer: str, own: Collection[str]) -> bool:
    """Whether a random weight may set its size, as in a head. In a block, chance evens out."""
    is_output = re.split(r"[.\[]", layer)[0] == OUTPUT_BLOCK
    return any(is_output or name.rpartition(".")[0] == layer for name in own)


def _compare(peers: Sequence[Replica], own: Collection[str]) -> Iterator[Outlier]:
    histories = [_history(replica) for replica in peers]
    holders = Counter(name for history in histories for name in history)
    names = [name for name, count in holders.most_common(_MAX_LAYERS) if count >= QUORUM]
    names = [name for name in names if not _follows_own_weights(name, own)]
    if not names:
        return
    absent = [math.nan] * WINDOWS
    rms = np.array([[history.get(name, absent) for name in names] for history in histories])
    logs = np.log(np.maximum(rms, _ZERO))  # by replica, layer and window
    centre, spread = _centre_and_spread(logs)
    shifts = logs - centre[:, None]
    # The distance that all of the windows keep, or zero if they are on both sides.
    kept = np.maximum(shifts.min(axis=2), 0) + np.minimum(shifts.max(axis=2), 0)
    far = np.abs(kept) > np.maximum(_FAR_SCORE * spread, math.log(_FAR_RATIO))
    far &= QUORUM * far.sum(axis=0) <= [holders[name] for name in names]  # or it is a second pool

    columns = {name: column for column, name in enumerate(names)}
    for row in map(int, np.flatnonzero(far.any(axis=1))):
        order = [columns[name] for name in histories[row] if name in columns]
        shift = np.median(shifts[row, order], axis=1)
        first = _first_to_diverge(shift, spread[order], far[row, order])
        if first is not None:
            column = order[first]
            score, others = abs(shift[first]) / spread[column], holders[names[column]] - 1
            own, usual = np.median(rms[row, column]), math.exp(centre[column])
            evidence = (
                f"Its rms has been about {own:.3g} in {WINDOWS} samples of like steps, against "
                f"{usual:.3g} among {others} replicas: a robust score of {score:.0f}."
            )
            yield _outlier(peers[row], clip(names[column]), evidence)


def _history(replica: Replica) -> dict[str, list[float]]:
    """The latest windows of each layer that has enough of them, in execution order."""
    latest = ((layer.name, layer.rms[-WINDOWS:]) for layer in replica.model.layers[:_MAX_LAYERS])
    whole = ((name, rms) for name, rms in latest if len(rms) == WINDOWS)
    return {name: rms for name, rms in whole if math.isfinite(sum(rms)) and min(rms) >= 0}


def _centre_and_spread(logs: _Array) -> tuple[_Array, _Array]:
    """Each layer's median, and how much it varies between replicas or between windows."""
    levels = np.median(logs, axis=2)
    centre = np.nanmedian(levels, axis=0)
    between = _MAD_TO_DEVIATION * np.nanmedian(np.abs(levels - centre), axis=0)
    within = np.nanmedian(logs.std(axis=2, ddof=1), axis=0)
    return centre, np.maximum(np.maximum(between, within), _LEAST_SPREAD)


def _first_to_diverge(shift: _Array, spread: _Array, far: NDArray[np.bool_]) -> int | None:
    """The position of the layer at fault, or None if other traffic could explain the shifts."""
    distance = np.abs(shift)
    off = distance > np.maximum(_FAR_SCORE * spread, math.log(_OFF_RATIO))
    first = first_far = int(far.argmax())
    while first and off[first - 1]:  # A fault may take a few layers to grow.
        first -= 1
    untouched = np.minimum(_USUAL_SCORE * spread, _UNTOUCHED_SHARE * distance[first_far])
    if first >= _LEAST_UNTOUCHED and (distance < untouched)[:first].all():
        return first
    sudden = far & (np.diff(distance, prepend=0) > math.log(_BEYOND_TRAFFIC_RATIO))
    return int(sudden.argmax()) if sudden.any() else None


def _outlier(replica: Replica, layer: str, evidence: str) -> Outlier:
    title = f"Layer {layer} of {clip(replica.model.name)} diverges from its replicas"
    return Outlier(
        kind=IssueKind.DIVERGENCE, replica=replica, tensor=layer, title=title, evidence=evidence
    )

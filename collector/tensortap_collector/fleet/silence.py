"""Decides what workers' silence means: that they have vanished, or that the way to them is cut.

A pure function of the pulses and of which collectors are up. Times are in milliseconds.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tensortap_collector.store.heartbeats import Pulse, State

_MISSED_BEATS = 3
_SLACK = 2000
_RECONNECT = 5000  # the longest that an agent or a relay waits between attempts
# So many, with no worker left beside them, are more likely cut off than dead. A collector that is
# up takes more, so that a dead host's eight workers are still named.
_TOGETHER = 2
_TOGETHER_AT_A_LIVE_COLLECTOR = 10


class Route(NamedTuple):
    kind: Literal["relay", "collector"]
    name: str


@dataclass(frozen=True, slots=True)
class Cut:
    route: Route
    pulses: Sequence[Pulse]


@dataclass(frozen=True, slots=True)
class Verdicts:
    vanished: list[Pulse] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)


def allowed_silence(pulse: Pulse) -> int:
    return _MISSED_BEATS * pulse.interval + _SLACK


def judge(
    pulses: Iterable[Pulse], *, now: int, watching_since: int, up_since: Mapping[str, int]
) -> Verdicts:
    """`watching_since` is from when the judging collector has been up, and `up_since` all's."""

    def deadline(pulse: Pulse) -> int:
        allowed = allowed_silence(pulse)
        # The workers of a collector that is away need time to find another.
        resumed = max(watching_since, up_since.get(pulse.collector, pulse.seen + allowed))
        return pulse.seen + allowed if resumed <= pulse.seen else resumed + _RECONNECT + allowed

    routes = defaultdict(list)
    for pulse in pulses:
        route = Route("relay", pulse.relay) if pulse.relay else Route("collector", pulse.collector)
        routes[route].append(pulse)

    verdicts = Verdicts()
    for route, peers in routes.items():
        expected = [peer for peer in peers if peer.state in (State.LIVE, State.UNREACHABLE)]
        if not (overdue := [peer for peer in expected if deadline(peer) < now]):
            continue
        witnesses = _Witnesses(peers)
        unexplained: list[Pulse] = []
        for pulse in overdue:
            (verdicts.vanished if witnesses.heard_without(pulse) else unexplained).append(pulse)
        fresh = [pulse for pulse in unexplained if pulse.state is State.LIVE]
        if len(overdue) < len(expected):
            # The others will soon bear witness or fall silent too, unless they keep being replaced.
            verdicts.vanished.extend(
                pulse for pulse in fresh if deadline(pulse) + _patience(pulse) < now
            )
            continue
        is_up = route.kind == "collector" and route.name in up_since
        if len(unexplained) < (_TOGETHER_AT_A_LIVE_COLLECTOR if is_up else _TOGETHER):
            verdicts.vanished.extend(fresh)
        elif fresh:
            verdicts.cuts.append(Cut(route, unexplained))
    return verdicts


def _patience(pulse: Pulse) -> int:
    return 2 * (allowed_silence(pulse) + _RECONNECT)


class _Witnesses:
    """When a route is known to have worked, from the workers that were heard over it."""

    def __init__(self, peers: Sequence[Pulse]) -> None:
        ordered = sorted(peers, key=lambda peer: peer.since)
        self._starts = [peer.since for peer in ordered]
        self._ends = list(itertools.accumulate((peer.seen for peer in ordered), max))
        self._steady_until = max(
            (one.seen for one in peers if one.seen - one.since > allowed_silence(one) + _RECONNECT),
            default=0,
        )

    def heard_without(self, pulse: Pulse) -> bool:
        """Whether the route carried on after this worker fell silent, or has long been back."""
        earlier = bisect.bisect_right(self._starts, pulse.seen + pulse.interval)
        carried_until = self._ends[earlier - 1] if earlier else 0
        return max(carried_until, self._steady_until) > pulse.seen + allowed_silence(pulse) * 2 // 3

"""What vLLM's own health check, metrics and NaN counter show of an incident.

The rules know the victim and the time, and are never asked about false alarms, which favours vLLM.
Against it, they are asked only while the fault lasts, which ends soon after tensortap has found it.
"""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import httpx
from prometheus_client.parser import text_string_to_metric_families

from drill.fleet import Replica

Metrics = Mapping[str, float]

_TIMEOUT = 3
_SLOW_FACTOR = 1.3
_STALL_SECONDS = 5
_LATENCY = "vllm:inter_token_latency_seconds"
_BUCKET = f"{_LATENCY}_bucket"  # Each is kept under this name and its upper bound.
_TOKENS = "vllm:generation_tokens_total"
_CORRUPTED = "vllm:corrupted_requests_total"
_ERRORS = "errors"


@dataclass(frozen=True)
class Shown:
    """Each is "" if it showed nothing."""

    health: str
    metrics: str
    nan_counter: str


class EngineSignals:
    """Make it before the fault is planted, and `poll` it while that lasts."""

    def __init__(self, victim: Replica, peers: Sequence[Replica]) -> None:
        self._victim = victim
        self._before = {one: _scrape(one) or {} for one in (victim, *peers)}
        self._latest: Metrics | None = self._before[victim]
        self._answered = self._before[victim]
        self._progressed = time.monotonic()
        self._health, self._stalled = "", False

    def poll(self, *, has_requests: bool) -> None:
        try:
            status = self._victim.server.client.get("/health", timeout=_TIMEOUT).status_code
            self._health = self._health or ("" if status == 200 else str(status))
        except httpx.TransportError:
            self._health = self._health or "no answer"
        self._latest = _scrape(self._victim)
        if self._latest:
            if self._latest.get(_TOKENS) != self._answered.get(_TOKENS) or not has_requests:
                self._progressed = time.monotonic()
            self._stalled |= time.monotonic() - self._progressed >= _STALL_SECONDS
            self._answered = self._latest

    def shown(self) -> Shown:
        before = self._before[self._victim]
        own = growth(before, _scrape(self._victim) or self._answered)
        peers = [
            growth(earlier, _scrape(one) or earlier)
            for one, earlier in self._before.items()
            if one is not self._victim
        ]
        signs = [
            "no answer" * (self._latest is None),
            "tokens stop" * self._stalled,
            *metric_signs(own, peers or [before]),
        ]
        corrupted = f"{own[_CORRUPTED]:.0f} requests" if own.get(_CORRUPTED) else ""
        return Shown(self._health, ", ".join(filter(None, signs)), corrupted)


def growth(before: Metrics, after: Metrics) -> Metrics:
    return {name: value - before.get(name, 0) for name, value in after.items()}


def metric_signs(own: Metrics, baselines: Sequence[Metrics]) -> list[str]:
    """The baselines are its peers' counts over the same time, or else its own earlier ones."""
    signs = [f"{own[_ERRORS]:.0f} errors"] if own.get(_ERRORS) else []
    # The mean shows stalls. The median is not spoilt by a warm-up or an earlier hang in a baseline.
    pairs = [(_latency([own]), _latency(baselines)), (_median([own]), _median(baselines))]
    factor = max((ours / theirs for ours, theirs in pairs if theirs), default=0)
    if factor >= _SLOW_FACTOR:
        signs.append(f"token latency {factor:.1f}x")
    return signs


def _latency(counts: Sequence[Metrics]) -> float:
    seconds, tokens = (
        sum(one.get(f"{_LATENCY}_{part}", 0) for one in counts) for part in ("sum", "count")
    )
    return seconds / tokens if tokens else 0.0


def _median(counts: Sequence[Metrics]) -> float:
    """Of the token latency, as Prometheus's `histogram_quantile` interpolates it."""
    buckets: dict[float, float] = defaultdict(float)
    for name, tokens in (pair for one in counts for pair in one.items()):
        if name.startswith(_BUCKET):
            buckets[float(name.removeprefix(_BUCKET))] += tokens
    half, low, below = buckets[math.inf] / 2, 0.0, 0.0
    for high, tokens in sorted(buckets.items()):
        if tokens > half and high < math.inf:
            return low + (high - low) * (half - below) / (tokens - below)
        low, below = high, tokens
    return 0.0


def _scrape(replica: Replica) -> Metrics | None:
    """Each metric summed over its labels, with the failed requests under `errors`."""
    try:
        text = replica.server.client.get("/metrics", timeout=_TIMEOUT).text
    except httpx.TransportError:
        return None
    wanted = "\n".join(one for one in text.splitlines() if "_bucket" not in one or _BUCKET in one)
    sums: dict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(wanted):
        for name, labels, value, *_ in family.samples:
            sums[name + labels.get("le", "")] += value
            if name.endswith("_total") and {"5xx", "error"} & set(labels.values()):
                sums[_ERRORS] += value
    return sums

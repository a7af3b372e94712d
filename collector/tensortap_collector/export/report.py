"""What an operator sees of export: counters for everything, and a log that stays readable."""

import logging
import math
import time
from collections.abc import Hashable

from prometheus_client import CollectorRegistry, Counter

from tensortap_collector.batch import Signal
from tensortap_collector.export.outcome import Objection, Refused
from tensortap_collector.settings import Destination

log = logging.getLogger(__name__)

_QUIET_SECONDS = 60


class Counters:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.items = Counter(
            "tensortap_export_items",
            "Spans, log records and data points that a destination accepted or refused for good.",
            ["destination", "signal", "outcome"],
            registry=registry,
        )
        self.retries = Counter(
            "tensortap_export_retries",
            "Export requests that failed and were sent again.",
            ["destination", "signal"],
            registry=registry,
        )


class Report:
    """One destination's record for one signal."""

    def __init__(self, destination: Destination, signal: Signal, counters: Counters) -> None:
        self._subject = f"Export of {signal} to {destination.name}"
        self._accepted = counters.items.labels(destination.name, signal.value, "accepted")
        self._refused = counters.items.labels(destination.name, signal.value, "refused")
        self._retries = counters.retries.labels(destination.name, signal.value)
        self._quiet_until: dict[Hashable, float] = {}
        self._outage_was_logged = False
        # A destination may quote a credential back, with or without its "Bearer".
        values = [value.get_secret_value() for value in destination.headers.values()]
        self._secrets = sorted({value.split()[-1] for value in values}, key=len, reverse=True)

    def accepted(self, items: int, *, rejected: int, message: str) -> None:
        self._accepted.inc(items - rejected)
        self._refused.inc(rejected)
        if self._outage_was_logged:
            self._outage_was_logged = False
            log.info("%s works again", self._subject)
        if rejected or message:
            self._warn("partial", f"was accepted with {rejected} rejected", message)

    def retrying(self, reason: str) -> None:
        self._retries.inc()
        self._outage_was_logged |= self._warn("retry", "failed and will be retried", reason)

    def refused(self, items: int, refusal: Refused, *, parked: bool) -> None:
        self._refused.inc(items)
        if refusal.objection is Objection.SIGNAL:
            news = "is not supported there; check the endpoint, or set the destination's `signals`"
            self._warn(refusal.objection, news, refusal.reason, quiet_seconds=math.inf)
        else:
            fate = "see `tensortap parked`" if parked else f"no room to park it, losing {items}"
            self._warn((refusal.objection, parked), f"was refused for good; {fate}", refusal.reason)

    def quote(self, answer: str) -> str:
        """A destination's words, fit to be logged or stored."""
        for secret in self._secrets:
            answer = answer.replace(secret, "***")
        return answer[:300]

    def _warn(
        self, topic: Hashable, news: str, answer: str, *, quiet_seconds: float = _QUIET_SECONDS
    ) -> bool:
        """Log unless this topic came up lately, and return whether it did."""
        now = time.monotonic()
        if now < self._quiet_until.get(topic, now):
            return False
        self._quiet_until[topic] = now + quiet_seconds
        log.warning("%s %s: %r", self._subject, news, self.quote(answer))
        return True

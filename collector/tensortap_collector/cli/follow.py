"""New log records as they reach the collector, for `logs --follow`.

The API lists records by their own times, and they arrive out of order. So each poll reaches back
over earlier ones, and leaves out what they saw: a little in most polls, and far in a few.
"""

import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from tensortap_collector.cli.api import Api, Document
from tensortap_collector.cli.failure import Exit, Failure, note

_POLL_SECONDS = 1.0
_USUAL_DELAY = 4.0
_LONGEST_DELAY = 60.0
_SWEEP_SECONDS = 10.0
_MOST_RECORDS = 10_000


class Follower:
    def __init__(self, api: Api, filters: Mapping[str, str | None]) -> None:
        self._api, self._filters = api, filters
        # Counted, because two records can be alike in everything. Each sweep starts a new count
        # and keeps the last, since the far edge of a poll moves with the request's own delay.
        self._seen: Counter[str] = Counter()
        self._seen_before: Counter[str] = Counter()
        self._polled = self._swept = self._settled = time.monotonic()
        self._catching_up_until = 0.0

    def start(self, *, limit: int, since: str | None) -> list[Document]:
        """The latest records so far, the oldest first."""
        self._unseen(self._fetch(self._settled - _LONGEST_DELAY)["logs"])
        latest: list[Document] = self._api.collect(
            "logs", limit=limit, since=since, **self._filters
        )["logs"]
        self._unseen(latest)
        return latest[::-1]

    def __iter__(self) -> Iterator[list[Document]]:
        """What each poll brings, for ever. It outlasts a restart of the collector or Redis."""
        is_reachable = True
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                records = self.poll(time.monotonic())
            except Failure as failure:
                if failure.exit_code != Exit.UNREACHABLE:
                    raise
                if is_reachable:
                    note(f"{failure.message.rstrip('.')}. Trying again until it answers.")
                is_reachable = False
                # Workers will then deliver what they have spooled, with its old times.
                self._catching_up_until = time.monotonic() + _LONGEST_DELAY
                continue
            if not is_reachable:
                note("the collector answers again")
            is_reachable = True
            yield records

    def poll(self, now: float) -> list[Document]:
        """The records that no earlier call has seen, the oldest first."""
        sweeps = now - self._swept >= _SWEEP_SECONDS
        page = self._fetch(
            self._settled - _LONGEST_DELAY if sweeps else self._polled - _USUAL_DELAY
        )
        records = page["logs"]
        unseen = self._unseen(records, forget=sweeps)
        if page["next_cursor"] and unseen and unseen[0] is records[-1]:
            note("records come too fast, and some are left out: filter them")
        self._polled = now
        if sweeps:
            self._swept = now
            if now > self._catching_up_until:
                self._settled = now
        return unseen

    def _fetch(self, start: float) -> Document:
        # As an age, so that this machine's clock need not agree with the collector's.
        age = f"{max(time.monotonic() - start, 0):.3f}s"
        return self._api.collect("logs", limit=_MOST_RECORDS, since=age, **self._filters)

    def _unseen(self, records: list[Document], *, forget: bool = False) -> list[Document]:
        counts: Counter[str] = Counter()
        unseen = []
        for record in reversed(records):
            key = json.dumps(record, sort_keys=True)
            counts[key] += 1
            if counts[key] > max(self._seen[key], self._seen_before[key]):
                unseen.append(record)
        if forget:
            self._seen_before, self._seen = self._seen, Counter()
        self._seen |= counts
        return unseen

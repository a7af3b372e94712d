"""Records a finding once each time that its fault comes, however many rounds and collectors see it.

A finding can also be absent while its fault lasts: near a threshold, on an idle replica, or while
the lease changes hands. So how long an absence has to be depends on what silence would cost:

- While an unresolved issue names the culprit, a second report tells little, and takes a long one.
- Otherwise silence would look like health, so it takes only more than a change of collector does.
- If the issue was resolved during the absence, somebody has taken the fault for over, and any does.

Redis holds when each finding last showed, so a new collector goes on where the last one stopped.
Times are Redis's, in milliseconds.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence, Set
from typing import NamedTuple

from tensortap_collector.fleet.findings import FleetFinding, issue_id_of
from tensortap_collector.fleet.incidents import Incidents
from tensortap_collector.store import Store
from tensortap_collector.store.issue_parts import IssueStatus

_RENEWAL = 15_000  # how often Redis is told that a finding still shows
_SHORT_ABSENCE, _LONG_ABSENCE = 60_000, 600_000


class _Sighting(NamedTuple):
    shown: int  # in the latest round that had the finding
    renewed: int


class _Standing(NamedTuple):
    """What an issue tells its readers now."""

    resolved: int  # when, or 0 if it is neither resolved nor regressed
    workers: Set[str]  # that it has named since


class FindingRecorder:
    """Stores findings as error records, for the collector that holds the lease."""

    def __init__(
        self, store: Store, send: Callable[[bytes], Awaitable[object]], *, handover: int
    ) -> None:
        """`handover` is how long another collector may take to get the lease."""
        self._store, self._send = store, send
        self._short_absence = max(_SHORT_ABSENCE, 2 * handover)
        # By detector and key: the findings of its last round, and those that have just gone.
        self._showing: dict[str, dict[str, _Sighting]] = defaultdict(dict)
        self._gone: dict[str, dict[str, _Sighting]] = defaultdict(dict)

    def forget(self) -> None:
        """Call it while another collector leads, whose rounds this one does not see."""
        self._showing.clear()
        self._gone.clear()

    async def record(
        self,
        detector: str,
        findings: Sequence[FleetFinding],
        *,
        now: int,
        incidents: Incidents,
        yields_to: Set[str],
    ) -> None:
        """`findings` are all that the detector has in this round."""
        before, gone, showing = self._showing[detector], self._gone[detector], {}
        standings: dict[str, _Standing] = {}
        for finding in (one for one in findings if not one.is_early):
            key, last = finding.key, before.get(finding.key)
            if last is None:
                is_known = finding.is_explained or await incidents.explain(finding, yields_to)
                absence = await self._absence_needed(finding, gone.get(key), standings)
                await self._report(finding, now, is_known=is_known, again_after=absence)
                last = _Sighting(now, renewed=now)
            elif not 0 <= now - last.renewed < _RENEWAL:
                await self._report(finding, now, is_known=finding.is_explained, again_after=None)
                last = _Sighting(now, renewed=now)
            showing[key] = last._replace(shown=now)
            # Last, so that a crash in between leaves the finding to be made again.
            for header, state in finding.new_states.items():
                await self._store.fleet.heartbeats.mark(header, state)
        self._showing[detector] = showing
        self._gone[detector] = {
            key: last
            for key, last in (gone | before).items()
            if key not in showing and now - last.shown < self._short_absence
        }

    async def _report(
        self, finding: FleetFinding, now: int, *, is_known: bool, again_after: int | None
    ) -> None:
        # An empty report counts as made, so the finding stays quiet while it holds.
        request = b"" if is_known else finding.as_log_request(now)
        await self._store.fleet.coordination.report_once(
            finding.key, request, self._send, again_after=again_after
        )

    async def _absence_needed(
        self, finding: FleetFinding, last: _Sighting | None, standings: dict[str, _Standing]
    ) -> int | None:
        """After which the finding is a new occurrence, if it can be one."""
        # One without workers is a single event, such as a hang, whose key holds its time.
        if finding.is_cumulative or not finding.workers:
            return None
        issue_id = issue_id_of(finding.workers[0].service, finding.fingerprint)
        if issue_id not in standings:
            standings[issue_id] = await self._standing(issue_id)
        resolved, named = standings[issue_id]
        if any(worker.id in named for worker in finding.workers):
            return max(_LONG_ABSENCE, self._short_absence)
        return 0 if last and last.shown < resolved else self._short_absence

    async def _standing(self, issue_id: str) -> _Standing:
        issue, since = await self._store.issues.get(issue_id), 0
        if issue and issue.state.status in (IssueStatus.RESOLVED, IssueStatus.REGRESSED):
            since = issue.state.status_at
        return _Standing(since // 1000, await self._store.issues.workers(issue_id, since=since))

"""Tells whether a finding's replicas have a more exact issue, so that one incident makes one."""

from collections import defaultdict
from collections.abc import Iterable, Set

from tensortap_collector.analyze.replicas import replica_of
from tensortap_collector.analyze.values import clip
from tensortap_collector.fleet.findings import FleetFinding, FleetSummary
from tensortap_collector.query.worker_issues import open_issues
from tensortap_collector.store import Store
from tensortap_collector.store.issues import IssueFilter
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.stored_pb2 import Worker

_FAILING = frozenset({IssueKind.ERROR, IssueKind.TENSOR, IssueKind.STUCK, IssueKind.CRASH})
_MAX_ISSUES = 100
_ACCOUNTED_FOR = 0.1  # of a finding's failed requests, by the last hour's occurrences


class Incidents:
    """The kinds of issue that each model of each replica has, in one round of the detectors.

    They come from that round's findings and from the stored issues, which hold what workers have
    reported themselves. Those are read only once a finding needs them.
    """

    def __init__(self, store: Store, fleet: FleetSummary) -> None:
        self._store = store
        self._fleet = fleet
        # By service, replica and model. An issue that names no model is about all of them.
        self._kinds: dict[tuple[str, str, str], set[str]] = defaultdict(set)
        self._stored: dict[tuple[str, str, str], set[str]] = defaultdict(set)
        self._services_read: set[str] = set()
        self._workers: dict[str, Set[str]] = {}  # by issue

    def add(self, findings: Iterable[FleetFinding]) -> None:
        for finding in findings:
            for worker in finding.workers:
                self._kinds[*_replica(worker), _model(finding)].add(finding.kind)

    async def explain(self, finding: FleetFinding, kinds: Set[str]) -> bool:
        """Whether more than half of the finding's replicas have an issue of one of `kinds`."""
        if not kinds:
            return False
        if finding.failed_requests and await self._have_errors(finding):
            return True
        replicas = set(map(_replica, finding.workers))
        for service in {service for service, _ in replicas} - self._services_read:
            await self._read(service)
        # A stored issue of its own kind may be the very one that a later culprit is to join.
        others = kinds - {finding.kind}
        explained = {
            one
            for one in replicas
            for model in ("", _model(finding))
            if kinds & self._kinds[*one, model] or others & self._stored[*one, model]
        }
        return 2 * len(explained) > len(replicas)

    async def _have_errors(self, finding: FleetFinding) -> bool:
        """Whether other issues on its workers could account for its failed requests.

        A small part is enough, since the counts of a storm of errors come later than heartbeats.
        """
        service, workers = finding.workers[0].service, {one.id for one in finding.workers}
        since = min(self._fleet.live[service, one].header.started for one in workers)
        wanted, failures = IssueFilter(service=service, kinds=_FAILING, since=since), 0.0
        for issue in (await self._store.issues.page(wanted, limit=_MAX_ISSUES, after=None)).items:
            head = issue.state.head
            is_other = head.title != finding.title and head.model in ("", _model(finding))
            if is_other and workers & await self._workers_of(issue.id):
                failures += sum(issue.trend.counts) * max(issue.requests / max(issue.count, 1), 1)
                if failures >= _ACCOUNTED_FOR * finding.failed_requests:
                    return True
        return False

    async def _workers_of(self, issue_id: str) -> Set[str]:
        if issue_id not in self._workers:
            self._workers[issue_id] = await self._store.issues.workers(issue_id)
        return self._workers[issue_id]

    async def _read(self, service: str) -> None:
        for worker, issues in (await open_issues(self._store, service, muted=True)).items():
            if live := self._fleet.live.get(worker):
                # A worker's id can outlast a restart, and an issue says nothing of a later process.
                for issue in issues:
                    if issue.is_evidence and issue.last_seen >= live.header.started:
                        self._stored[*_replica(live.worker), issue.model].add(issue.kind)
        self._services_read.add(service)


def _model(finding: FleetFinding) -> str:
    """As a stored issue names it."""
    return clip(finding.model.name) if finding.model else ""


def _replica(worker: Worker) -> tuple[str, str]:
    return worker.service, replica_of(worker)

"""Finds the replicas whose answers are degenerate far more often than they should be.

It works by replica, since an engine's front ends have the answers and its ranks have the model.
Versions are compared in `rollouts`.
"""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensortap_collector.analyze.outputs import (
    OutputHealth,
    is_suspect,
    nearly_all_broken,
    plainly_worse,
)
from tensortap_collector.analyze.peers import Replica
from tensortap_collector.analyze.replicas import replica_of
from tensortap_collector.analyze.values import clip
from tensortap_collector.fleet.findings import FleetFinding, FleetSummary
from tensortap_proto.issue_kinds import IssueKind

MAX_EXAMPLES = 5


class Culprit(NamedTuple):
    members: Sequence[Replica]  # the replica's workers that have answers
    evidence: str
    is_recent: bool  # Its recent answers are enough to show it.


class _Answers:
    """One replica's, for one version of a model."""

    def __init__(self, members: Sequence[Replica]) -> None:
        self.members = members
        self.outputs = [member.model.outputs for member in members]
        self.recent = OutputHealth.of(self.outputs, earlier=False)
        self.all = OutputHealth.of(self.outputs)
        self.is_suspect = is_suspect(self.recent) or is_suspect(self.all)


def detect(fleet: FleetSummary) -> list[FleetFinding]:
    return [finding for one in culprits(fleet.replicas) for finding in _findings(fleet, one)]


def culprits(workers: Iterable[Replica]) -> Iterator[Culprit]:
    versions: dict[tuple[str, str, str], dict[str, list[Replica]]] = defaultdict(dict)
    for one in workers:
        if one.model.outputs.recent:
            replicas = versions[one.worker.service, one.model.name, one.model.version]
            replicas.setdefault(replica_of(one.worker), []).append(one)
    for replicas in versions.values():
        yield from _among([_Answers(members) for _, members in sorted(replicas.items())])


def _among(peers: Sequence[_Answers]) -> Iterator[Culprit]:
    suspects = [one for one in peers if one.is_suspect]
    # If the sound ones are the fewer, it may be they that have the unusual traffic.
    sound = [one for one in peers if not one.is_suspect] if 2 * len(suspects) <= len(peers) else []
    usual = OutputHealth.of(outputs for one in sound if suspects for outputs in one.outputs)
    for one in suspects:
        past = OutputHealth.of(one.outputs, recent=False)
        comparisons = (
            (one.recent, usual, "Its recent answers stand out from its peers'."),
            (one.recent, past, "Its recent answers stand out from its earlier ones."),
        )
        found = (
            f"{sentence} {figures}"
            for own, other, sentence in comparisons
            if (figures := plainly_worse(own, other, among=len(peers)))
        )
        if evidence := nearly_all_broken(one.recent) or next(found, None):
            yield Culprit(one.members, evidence, is_recent=True)
        elif figures := plainly_worse(one.all, usual, among=len(peers)):
            evidence = f"Its answers stand out from its peers'. {figures}"
            yield Culprit(one.members, evidence, is_recent=False)


def _findings(fleet: FleetSummary, culprit: Culprit) -> Iterator[FleetFinding]:
    """The totals stay high after a repair, and would hide a relapse if they shared its key."""
    # The oldest process, so that the finding's key stays as others come and go.
    beats = [fleet.live[one.worker.service, one.worker.id] for one in culprit.members]
    stored, model = min(beats, key=lambda one: one.header.started), culprit.members[0].model
    # Only its own, since each example's page will name it as a worker.
    own = (one.model.outputs for one in culprit.members if one.worker.id == stored.worker.id)
    examples = [clip(example) for outputs in own for example in outputs.examples]
    fingerprint = IssueKind.OUTPUT, model.name, ""
    key = [*fingerprint, model.version, stored.header.member.decode()]
    finding = FleetFinding(
        key=json.dumps(key),
        kind=IssueKind.OUTPUT,
        fingerprint=fingerprint,
        title=f"Answers of {clip(model.name)} are loops or garbage",
        evidence=culprit.evidence,
        resource=stored.heartbeat.resource,
        model=model,
        workers=[one.worker for one in culprit.members],
        request_ids=examples[-MAX_EXAMPLES:],
    )
    if culprit.is_recent:
        yield dataclasses.replace(finding, key=json.dumps([*key, "recent"]))
    yield dataclasses.replace(finding, is_cumulative=True, is_explained=culprit.is_recent)

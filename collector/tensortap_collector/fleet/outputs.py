"""Finds the replicas whose answers are degenerate far more often than they should be.

It works by replica, since an engine's front ends have the answers and its ranks have the model.
"""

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

_MAX_EXAMPLES = 5


class Culprit(NamedTuple):
    members: Sequence[Replica]  # the replica's workers that have answers
    evidence: str


class _Answers:
    """One replica's, for one version of a model."""

    def __init__(self, members: Sequence[Replica]) -> None:
        self.members, self.version = members, members[0].model.version
        self.outputs = [member.model.outputs for member in members]
        self.recent = OutputHealth.of(self.outputs, earlier=False)
        self.all = OutputHealth.of(self.outputs)
        self.is_suspect = is_suspect(self.recent) or is_suspect(self.all)


def detect(fleet: FleetSummary) -> list[FleetFinding]:
    return [_finding(fleet, one) for one in culprits(fleet.replicas)]


def culprits(workers: Iterable[Replica]) -> Iterator[Culprit]:
    models: dict[tuple[str, str], dict[tuple[str, str], list[Replica]]] = defaultdict(dict)
    for one in workers:
        if one.model.outputs.recent:
            replicas = models[one.worker.service, one.model.name]
            replicas.setdefault((one.model.version, replica_of(one.worker)), []).append(one)
    for replicas in models.values():
        answers = [_Answers(members) for _, members in sorted(replicas.items())]
        for version in sorted({one.version for one in answers if one.is_suspect}):
            yield from _of_version(version, answers)


def _of_version(version: str, answers: Sequence[_Answers]) -> Iterator[Culprit]:
    peers = [one for one in answers if one.version == version]
    suspects = [one for one in peers if one.is_suspect]
    usual = _health(one for one in peers if not one.is_suspect)
    if 2 * len(suspects) > len(peers):  # The few sound ones may have the easy traffic.
        usual = _health(())
    # One of a version's replicas may have the odd traffic of the whole fleet.
    others = _health(one for one in answers if one.version != version)
    if not plainly_worse(_health(peers), others):
        others = _health(())
    for one in suspects:
        past = OutputHealth.of(one.outputs, recent=False)
        comparisons = (
            (one.recent, usual, "Its recent answers stand out from its peers'."),
            (one.recent, past, "Its recent answers stand out from its earlier ones."),
            (one.all, usual, "Its answers stand out from its peers'."),
            (one.all, others, "Its version's answers stand out from the other versions'."),
        )
        found = (
            f"{sentence} {figures}"
            for own, other, sentence in comparisons
            if (figures := plainly_worse(own, other, among=len(answers)))
        )
        if evidence := nearly_all_broken(one.recent) or next(found, None):
            yield Culprit(one.members, evidence)


def _health(replicas: Iterable[_Answers]) -> OutputHealth:
    return OutputHealth.of(outputs for one in replicas for outputs in one.outputs)


def _finding(fleet: FleetSummary, culprit: Culprit) -> FleetFinding:
    # The oldest process, so that the finding's key stays as others come and go.
    beats = [fleet.live[one.worker.service, one.worker.id] for one in culprit.members]
    stored, model = min(beats, key=lambda one: one.header.started), culprit.members[0].model
    examples = [clip(example) for one in culprit.members for example in one.model.outputs.examples]
    fingerprint = IssueKind.OUTPUT, model.name, ""
    return FleetFinding(
        key=json.dumps([*fingerprint, model.version, stored.header.member.decode()]),
        kind=IssueKind.OUTPUT,
        fingerprint=fingerprint,
        title=f"Answers of {clip(model.name)} are loops or garbage",
        evidence=culprit.evidence,
        resource=stored.heartbeat.resource,
        model=model,
        workers=[one.worker for one in culprit.members],
        request_ids=examples[-_MAX_EXAMPLES:],
    )

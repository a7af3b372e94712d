"""Finds a release that is plainly worse than the one before it."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tensortap_collector.analyze import regressions
from tensortap_collector.analyze.regressions import Members, Test
from tensortap_collector.analyze.releases import Member, Release, by_replica, names_of
from tensortap_collector.analyze.values import clip
from tensortap_collector.fleet.findings import FleetFinding, FleetSummary
from tensortap_collector.fleet.outputs import MAX_EXAMPLES
from tensortap_collector.formats import short_version
from tensortap_proto.issue_kinds import IssueKind

_TOGETHER_MS = 60_000  # Of two releases that began so close, either may be the new one.
_DAY_MS = 86_400_000


@dataclass(frozen=True, slots=True)
class _Symptom:
    kind: IssueKind
    title: str
    test: Callable[[Members], Test]
    shown_by: Callable[[Member], float]  # the most for the worker of a replica that is named
    patience_ms: int  # for how long a release that has ended stays a baseline
    needs_traffic: bool = True  # Then one that stands idle has ended, as after a blue-green switch.


# The most exact first. Traffic and dependencies change, so only a canary's baseline lasts.
_SYMPTOMS = (
    _Symptom(
        IssueKind.CANARY,
        "Canary loss of {model} is far higher in a new version",
        regressions.has_higher_loss,
        lambda one: max(regressions.losses([one]).values(), default=0),
        _DAY_MS,
        needs_traffic=False,
    ),
    _Symptom(
        IssueKind.OUTPUT,
        "Answers of {model} degenerate far more often in a new version",
        regressions.degenerates_more,
        lambda one: regressions.output_health([one]).degenerate,
        3_600_000,
    ),
    _Symptom(
        IssueKind.ERROR,
        "Requests for {model} fail far more often in {new} than in {old}",
        regressions.still_fails_more,
        lambda one: one.model.requests.recent_failed,
        600_000,
    ),
)


def detect(fleet: FleetSummary) -> list[FleetFinding]:
    models = defaultdict(list)
    for release in fleet.releases:
        models[release.key.service, release.key.model].append(release)
    return [
        finding
        for releases in models.values()
        for new in releases
        if new.live and (old := predecessor(new, releases))
        for finding in _findings(new, old, releases, fleet)
    ]


def predecessor(new: Release, releases: Sequence[Release]) -> Release | None:
    """The earlier release with the most live replicas, or else the last to end."""
    earlier = (one for one in releases if one is not new and one.began < new.began + _TOGETHER_MS)
    return max(earlier, key=lambda one: (len(by_replica(one.live)), one.seen), default=None)


def _findings(
    new: Release, old: Release, releases: Sequence[Release], fleet: FleetSummary
) -> Iterator[FleetFinding]:
    """One for each replica that shows the release's most exact symptom."""
    for symptom in _SYMPTOMS:
        if fleet.now - (old.served if symptom.needs_traffic else old.seen) > symptom.patience_ms:
            continue
        culprits = regressions.culprits(new.live, symptom.test(old.live or old.members))
        if not culprits.are_most:
            continue
        names = names_of([one.key for one in releases])
        new_name, old_name = (short_version(names[one.key]) for one in (new, old))
        title = symptom.title.format(model=new.key.model, new=new_name, old=old_name)
        spread = f"Version {new_name} is worse than {old_name} on "
        if culprits.replicas == 1:
            spread += "its only replica, so the fault may be that replica's own."
        else:
            spread += f"{len(culprits.found)} of its {culprits.replicas} replicas."
        named = [(max(replica, key=symptom.shown_by), found) for replica, found in culprits.found]
        members = [one for replica, _ in culprits.found for one in replica]
        workers = [one.worker for one in members]
        failed = regressions.failures(members, recent=True).failed
        # The detectors of canaries and outputs may see the same later, and then join this issue.
        is_error = symptom.kind is IssueKind.ERROR
        fingerprint = (symptom.kind, new.key.model, new.key.full_name if is_error else "")
        for member, evidence in named:
            stored = fleet.live[member.worker.service, member.worker.id]
            examples = member.model.outputs.examples if symptom.kind is IssueKind.OUTPUT else ()
            yield FleetFinding(
                key=json.dumps([*fingerprint, new.key.version, stored.header.member.decode()]),
                kind=symptom.kind,
                fingerprint=fingerprint,
                title=title,
                evidence=f"{evidence} {spread}",
                resource=stored.heartbeat.resource,
                model=member.model,
                workers=workers,
                request_ids=[clip(one) for one in examples[-MAX_EXAMPLES:]],
                failed_requests=failed if is_error else 0,
                is_cumulative=symptom.kind is IssueKind.OUTPUT,
            )
        return

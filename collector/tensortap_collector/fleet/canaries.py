"""Reports the replicas whose canaries are wrong, and the rank where the sketches can tell."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tensortap_collector.analyze.canaries import is_finite
from tensortap_collector.analyze.canary_verdicts import Basis, State, Subject, Verdict, judge
from tensortap_collector.analyze.peers import Replica
from tensortap_collector.analyze.replicas import part_of, replica_of, runs_model
from tensortap_collector.analyze.values import clip
from tensortap_collector.fleet.findings import FleetFinding, FleetSummary
from tensortap_collector.query.canaries import subjects_of
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.stored_pb2 import Worker

# For a replica's other ranks to be heard, or for peers, which can name the layer behind a loss.
_WAIT_MILLIS = 15_000
_ONE_ROUND_MILLIS = 5_000  # Rounds are at least twice as far apart.
_RUNS_IN_ROUND = 2
_PROBLEMS = {
    Basis.PAST: "differs from its first run",
    Basis.PEERS: "differs from its peers",
    Basis.LOSS: "is closer to guessing than to a working model",
}


def detect(fleet: FleetSummary) -> list[FleetFinding]:
    verdicts: dict[tuple[str, ...], dict[Subject, Verdict]] = defaultdict(dict)
    subjects = subjects_of(fleet.live.values(), fleet.now)
    for one, verdict in judge(subjects, fleet.parameters).items():
        verdicts[_copy(one)][one] = verdict
    ranks = defaultdict(list)  # also those that leave the canary to another rank
    for replica in fleet.replicas:
        if runs_model(replica.worker):
            ranks[_copy(replica)].append(replica.worker)
    return [one for key, own in verdicts.items() for one in _findings(fleet, own, ranks[key])]


def _copy(part: Subject | Replica) -> tuple[str, ...]:
    return part.worker.service, replica_of(part.worker), part.model.name, part.model.version


def _findings(
    fleet: FleetSummary, verdicts: Mapping[Subject, Verdict], ranks: Sequence[Worker]
) -> Iterator[FleetFinding]:
    """One for each rank that may be at fault. An issue counts those of a replica as one."""
    subjects = sorted(verdicts, key=lambda one: (len(one.worker.rank), one.worker.rank))
    wrong = [one for one in subjects if verdicts[one].state is State.WRONG]
    if not wrong:
        return
    # The stages of a pipeline follow each other, and each passes a fault on to the next.
    layers = dict.fromkeys(name for one in subjects for name in one.runs[-1].sketches)
    order = {name: at for at, name in enumerate(layers)}
    first = min(wrong, key=lambda one: order.get(_seen_in(verdicts[one]), len(order)))
    verdict, model = verdicts[first], first.model
    assert verdict.basis
    is_early = _is_early(first, verdict, set(subjects).difference(wrong))
    cleared = {
        one.worker.id
        for one in subjects
        if verdict.layer and one.runs[-1].sketches
        if _clears(one, verdicts[one], verdict.layer, is_stale=_is_stale(one, first))
    }
    culprits = [worker for worker in ranks if worker.id not in cleared] or [first.worker]
    layer = clip(verdict.layer)
    title = f"Canary of {clip(model.name)} {_PROBLEMS[verdict.basis]}"
    # What is wrong from the start is one incident, whether its loss or its peers tell first.
    change = [layer] if verdict.basis is Basis.PAST else []
    for worker in culprits:
        stored = fleet.live[worker.service, worker.id]
        process = stored.header.member.decode()
        labels = [model.name, model.version, model.weights.revision]
        yield FleetFinding(
            key=json.dumps([IssueKind.CANARY, process, *labels, *change]),
            kind=IssueKind.CANARY,
            fingerprint=(IssueKind.CANARY, model.name, layer),
            title=f"{title}, first in {layer}" if layer else title,
            evidence=f"{_place(culprits, len(ranks))} {verdict.reason}",
            resource=stored.heartbeat.resource,
            model=model,
            tensor=layer,
            workers=culprits,
            is_early=is_early,
        )


def _seen_in(verdict: Verdict) -> str:
    return verdict.layer or verdict.seen_in


def _clears(subject: Subject, verdict: Verdict, layer: str, *, is_stale: bool) -> bool:
    """Whether a rank's sketches show that a fault which begins in `layer` is not its own."""
    if layer not in subject.runs[-1].sketches:
        return True
    return not is_stale and verdict.state is not State.UNKNOWN and verdict.layer != layer


def _is_stale(rank: Subject, other: Subject) -> bool:
    """Whether its latest run is from an earlier round than the other's."""
    return rank.idle_millis - other.idle_millis > _ONE_ROUND_MILLIS


def _is_early(subject: Subject, verdict: Verdict, others: set[Subject]) -> bool:
    """Whether something that can say more has yet to be heard."""
    if verdict.basis is Basis.LOSS and subject.age_millis < _WAIT_MILLIS:
        return True
    if not is_finite(subject.runs[-1]) and not subject.model.steps:
        return True  # The probes report a NaN at the first step, with its requests.
    return subject.idle_millis < _WAIT_MILLIS and any(_lags(one, subject) for one in others)


def _lags(rank: Subject, ahead: Subject) -> bool:
    """By just the latest round. A rank that once missed one, or has stopped, never catches up."""
    missing = ahead.runs[-1].number - rank.runs[-1].number
    return 0 < missing <= _RUNS_IN_ROUND and _is_stale(rank, ahead)


def _place(culprits: Sequence[Worker], ranks: int) -> str:
    worker = culprits[0]
    replica = f"replica {replica_of(worker)}"
    if len(culprits) > 1:
        share = "All" if len(culprits) == ranks else f"{len(culprits)} of the"
        return f"{share} {ranks} ranks of {replica} may be at fault."
    where = f"{part_of(worker)} of {replica}" if ranks > 1 else replica
    return f"It is {where}, on GPU {worker.gpu}." if worker.gpu else f"It is {where}."

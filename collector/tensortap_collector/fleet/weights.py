"""Finds the replica whose weights differ from its peers', by a vote on each checksum.

An update of a few parameters under an unchanged version looks like a damaged file, and is reported
on the first worker that gets it. A trial replica that stays needs a version of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tensortap_collector.analyze.peers import Replica, peer_groups
from tensortap_collector.analyze.values import clip
from tensortap_collector.analyze.variants import Dispute, Lists, Tensor, Variant, disputes
from tensortap_collector.fleet.findings import FleetFinding, FleetSummary, Outlier
from tensortap_proto.issue_kinds import IssueKind

# Damage is local. Replicas that differ in more parameters than this hold different checkpoints.
_MAX_DAMAGED = 8
# These two are in heartbeats, so by default a minute and ten.
_TOGETHER = 6  # Of two checkpoints that arrived so close, neither is replacing the other.
_STANDSTILL = 60  # A rollout has moved on by then, given also twice the time that a load takes.
_LONGEST_LOAD_MS = 1_800_000


class Tenure(NamedTuple):
    """How long a replica has held its weights, in milliseconds."""

    age: int
    is_exact: bool  # An older agent does not say, so its age counts from when it was first heard.
    load: int  # from its first heartbeat until it had them
    interval: int  # between its heartbeats


def detect(fleet: FleetSummary) -> list[FleetFinding]:
    def tenure(replica: Replica) -> Tenure:
        header = fleet.live[replica.worker.service, replica.worker.id].header
        is_exact = replica.model.HasField("weights_age_millis")
        loaded = header.seen - replica.model.weights_age_millis if is_exact else header.since
        return Tenure(fleet.now - loaded, is_exact, max(loaded - header.since, 0), header.interval)

    outliers = differing_weights(fleet.replicas, fleet.parameters, tenure)
    return [outlier.finding(fleet) for outlier in outliers]


def differing_weights(
    replicas: Iterable[Replica], lists: Lists, tenure: Callable[[Replica], Tenure]
) -> list[Outlier]:
    """One outlier for each damaged parameter of each worker, or one for its whole checkpoint."""
    outliers: list[Outlier] = []
    for peers in peer_groups(replicas):
        for dispute in disputes(peers, lists):
            checkpoints = _checkpoints(dispute)
            outliers += _wrong_checkpoints(checkpoints, dispute, tenure)
            for variants in checkpoints:
                outliers += _damaged_weights(variants, dispute)
                outliers += _damaged_buffers(variants, dispute)
    return outliers


def _checkpoints(dispute: Dispute) -> list[list[Variant]]:
    """Keeps the two sides of a rolling update apart, even if both claim the same version."""
    checkpoints: list[list[Variant]] = []
    for variant in dispute.variants:
        weights = sum(not tensor.buffer_form for tensor in variant.checksums)
        limit = max(1, min(_MAX_DAMAGED, (weights - len(dispute.own)) // 2))
        for checkpoint in checkpoints:
            if len(_differences(variant, checkpoint[0], dispute)) <= limit:
                checkpoint.append(variant)
                break
        else:
            checkpoints.append([variant])
    return checkpoints


def _differences(variant: Variant, other: Variant, dispute: Dispute) -> list[Tensor]:
    ours, theirs = variant.checksums, other.checksums
    return [t for t in dispute.weights if t in ours and theirs.get(t, ours[t]) != ours[t]]


def _wrong_checkpoints(
    checkpoints: Sequence[Sequence[Variant]], dispute: Dispute, tenure: Callable[[Replica], Tenure]
) -> Iterator[Outlier]:
    """Only a stated version or revision promises one checkpoint."""
    usual, *others = sorted(checkpoints, key=lambda variants: -len(_holders(variants)))
    majority = _holders(usual)
    model, dissenting = majority[0].model, sum(len(_holders(other)) for other in others)
    if not (model.version or model.weights.revision):
        return
    if len(majority) <= dissenting + dispute.unheard:
        return
    for other in others:
        minority = _holders(other)
        # A model may rescale or repack its weights in its first call.
        if _is_deliberate(minority) or _have_run(minority).isdisjoint(_have_run(majority)):
            continue
        if _may_be_rollout(list(map(tenure, minority)), list(map(tenure, majority))):
            continue
        differences = _differences(other[0], usual[0], dispute)
        title = f"Checkpoint of {clip(model.name)} differs from its replicas"
        evidence = (
            f"{len(differences):,} weights, such as {clip(differences[0].name)}, differ from those"
            f" of {len(majority)} replicas that state the same version."
        )
        for replica in minority:
            yield _outlier(replica, "", title, evidence)


def _have_run(replicas: Iterable[Replica]) -> set[bool]:
    return {replica.model.steps > 0 for replica in replicas}


def _may_be_rollout(*sides: Sequence[Tenure]) -> bool:
    """A rollout's checkpoint arrives later than the other one, and keeps gaining replicas."""
    newer, older = sorted(sides, key=lambda side: max(one.age for one in side))
    first, latest = max(newer), min(newer)
    lead = max(older).age - first.age
    if first.is_exact and max(older).is_exact and lead <= _TOGETHER * first.interval:
        return False
    return latest.age <= _STANDSTILL * latest.interval + 2 * min(latest.load, _LONGEST_LOAD_MS)


class _Dissent(NamedTuple):
    checksum: int
    minority: list[Replica]
    usual: int
    majority: list[Replica]

    def outliers(self, noun: str, tensor: Tensor) -> Iterator[Outlier]:
        name, model = clip(tensor.name), clip(self.minority[0].model.name)
        own = f"Its checksum is {self.checksum:016x}" if self.checksum else "It is all zeros"
        evidence = f"{own}, and {len(self.majority)} replicas have {self.usual:016x}."
        title = f"{noun} {name} of {model} differs from its replicas"
        return (_outlier(replica, name, title, evidence) for replica in self.minority)


def _vote(variants: Sequence[Variant], tensor: Tensor, unheard: int) -> Iterator[_Dissent]:
    """Those whose list has yet to arrive could turn it."""
    sides: dict[int, list[Replica]] = defaultdict(list)
    for variant in variants:
        if tensor in variant.checksums:
            sides[variant.checksums[tensor]] += variant.holders
    if len(sides) > 1:
        usual = max(sides, key=lambda checksum: len(sides[checksum]))
        majority = sides.pop(usual)
        if len(majority) > sum(map(len, sides.values())) + unheard:
            for checksum, minority in sides.items():
                yield _Dissent(checksum, minority, usual, majority)


def _damaged_weights(variants: Sequence[Variant], dispute: Dispute) -> Iterator[Outlier]:
    for tensor in dispute.weights:
        for dissent in _vote(variants, tensor, dispute.unheard):
            if not _is_deliberate(dissent.minority):
                yield from dissent.outliers("Weight", tensor)


def _damaged_buffers(variants: Sequence[Variant], dispute: Dispute) -> Iterable[Outlier]:
    """Each replica's first, since a model may have one table in every layer."""
    found: dict[str, Outlier] = {}
    for tensor in dispute.buffers:
        for dissent in _vote(variants, tensor, dispute.unheard):
            # Memory that nobody has written is often zero, so such a majority proves nothing.
            if dissent.usual and (dissent.checksum == 0 or not _may_be_computed_otherwise(dissent)):
                for outlier in dissent.outliers("Buffer", tensor):
                    found.setdefault(outlier.replica.worker.id, outlier)
    return found.values()


def _may_be_computed_otherwise(dissent: _Dissent) -> bool:
    """Another GPU or another build may round a table's last bits differently."""
    ours, theirs = (
        {(one.worker.gpu_model, one.worker.gpu_driver, one.worker.service_version) for one in side}
        for side in (dissent.minority, dissent.majority)
    )
    return ours.isdisjoint(theirs) or _is_deliberate(dissent.minority)


def _is_deliberate(minority: Sequence[Replica]) -> bool:
    """Chance does not do the same damage on two hosts. One host's copy of a file can be bad."""
    return len({replica.worker.host for replica in minority}) > 1


def _holders(variants: Iterable[Variant]) -> list[Replica]:
    return [replica for variant in variants for replica in variant.holders]


def _outlier(replica: Replica, tensor: str, title: str, evidence: str) -> Outlier:
    return Outlier(
        kind=IssueKind.WEIGHTS, replica=replica, tensor=tensor, title=title, evidence=evidence
    )

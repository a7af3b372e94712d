"""Finds the replica whose weights differ from its peers', by a vote on each checksum."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensortap_collector.analyze.peers import QUORUM, Replica, peer_groups
from tensortap_collector.analyze.values import clip
from tensortap_collector.fleet.findings import FleetFinding, FleetSummary, Outlier
from tensortap_proto.fleet_pb2 import Parameter
from tensortap_proto.issue_kinds import IssueKind

# Damage is local. Replicas that differ in more parameters than this hold different checkpoints.
_MAX_DAMAGED = 8
# Bounds the lists to read where every worker has weights of its own.
_MAX_DIGESTS = 64

_Holders = dict[int, list[Replica]]  # by digest, the commonest first


@dataclass(frozen=True, slots=True)
class _Variant:
    checksums: Mapping[str, int]
    holders: Sequence[Replica]


def detect(fleet: FleetSummary) -> list[FleetFinding]:
    outliers = differing_weights(fleet.replicas, fleet.parameters)
    return [outlier.finding(fleet) for outlier in outliers]


def disputed_digests(replicas: Iterable[Replica]) -> set[int]:
    """The digests whose parameters `differing_weights` needs. In a uniform fleet, none."""
    return {digest for holders in _disputes(replicas) for digest in holders}


def differing_weights(
    replicas: Iterable[Replica], parameters: Mapping[int, Sequence[Parameter]]
) -> list[Outlier]:
    """One outlier for each damaged parameter of each worker. `parameters` is keyed by digest."""
    outliers: list[Outlier] = []
    for holders in _disputes(replicas):
        variants = [
            _Variant({each.name: each.checksum for each in parameters[digest]}, group)
            for digest, group in holders.items()
            if parameters.get(digest)
        ]
        # Those whose list has yet to arrive could turn the vote.
        unheard = sum(len(group) for digest, group in holders.items() if not parameters.get(digest))
        for checkpoint in _checkpoints(variants):
            outliers += _vote(checkpoint, unheard)
    return outliers


def _disputes(replicas: Iterable[Replica]) -> Iterator[_Holders]:
    for peers in peer_groups(replicas):
        layouts: dict[int, _Holders] = defaultdict(lambda: defaultdict(list))
        for replica in peers:
            if (weights := replica.model.weights).digest:
                layouts[weights.layout][weights.digest].append(replica)
        for holders in layouts.values():
            if len(holders) > 1 and sum(map(len, holders.values())) >= QUORUM:
                ranked = sorted(holders.items(), key=lambda item: (-len(item[1]), item[0]))
                yield dict(ranked[:_MAX_DIGESTS])


def _checkpoints(variants: Sequence[_Variant]) -> list[list[_Variant]]:
    """Keeps the two sides of a rolling update apart, even if both claim the same version."""
    checkpoints: list[list[_Variant]] = []
    for variant in variants:
        limit = max(1, min(_MAX_DAMAGED, len(variant.checksums) // 2))
        for checkpoint in checkpoints:
            if len(_differences(variant, checkpoint[0])) <= limit:
                checkpoint.append(variant)
                break
        else:
            checkpoints.append([variant])
    return checkpoints


def _differences(variant: _Variant, other: _Variant) -> list[str]:
    return [
        name
        for name, checksum in variant.checksums.items()
        if other.checksums.get(name, checksum) != checksum
    ]


def _vote(variants: Sequence[_Variant], unheard: int) -> Iterator[Outlier]:
    disputed = {name for variant in variants[1:] for name in _differences(variant, variants[0])}
    for name in sorted(disputed):
        sides: dict[int, list[Replica]] = defaultdict(list)
        for variant in variants:
            if name in variant.checksums:
                sides[variant.checksums[name]] += variant.holders
        votes = Counter({checksum: len(side) for checksum, side in sides.items()})
        ((usual, agreeing),) = votes.most_common(1)
        if 2 * agreeing <= votes.total() + unheard:
            continue
        for checksum, side in sides.items():
            if checksum != usual and not _is_deliberate(side):
                evidence = f"Its checksum is {checksum:016x}, and {agreeing} replicas have"
                for replica in side:
                    yield _outlier(replica, clip(name), f"{evidence} {usual:016x}.")


def _is_deliberate(minority: Sequence[Replica]) -> bool:
    """Chance does not do the same damage on two hosts. One host's copy of a file can be bad."""
    return len({replica.worker.host for replica in minority}) > 1


def _outlier(replica: Replica, parameter: str, evidence: str) -> Outlier:
    title = f"Weight {parameter} of {clip(replica.model.name)} differs from its replicas"
    return Outlier(
        kind=IssueKind.WEIGHTS, replica=replica, tensor=parameter, title=title, evidence=evidence
    )

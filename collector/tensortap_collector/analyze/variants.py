"""Sorts peers by their weights: what they differ in, and which of them count as equal."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tensortap_collector.analyze.peers import QUORUM, Replica, peer_groups
from tensortap_proto.fleet_pb2 import Parameter

# Bounds the lists to read where every worker has weights of its own.
_MAX_DIGESTS = 64

Lists: TypeAlias = Mapping[int, Sequence[Parameter]]  # by digest
_Holders: TypeAlias = dict[int, list[Replica]]  # by digest


class Tensor(NamedTuple):
    name: str
    buffer_form: int  # 0 for a weight. Buffers of two shapes, as for two lengths, are not compared.


@dataclass(frozen=True, slots=True)
class Variant:
    """The replicas that have one digest."""

    checksums: Mapping[Tensor, int]
    holders: Sequence[Replica]


@dataclass(frozen=True, slots=True)
class Dispute:
    """Peers of one layout that have several digests."""

    variants: Sequence[Variant]  # the commonest first
    unheard: int  # replicas whose list has yet to arrive
    weights: Sequence[Tensor]  # those that differ, apart from `own`
    buffers: Sequence[Tensor]  # those that differ
    own: Collection[str]  # weights that each replica has for itself, as from a random start


class Equals(NamedTuple):
    """Replicas whose weights are equal, apart from `own`."""

    replicas: list[Replica]
    own: Collection[str] = ()


def disputed_digests(replicas: Iterable[Replica]) -> set[int]:
    """The digests whose lists `disputes` needs. In a uniform fleet, none.

    Of too many it takes the commonest, and among equals other ones each time.
    """
    digests: set[int] = set()
    for peers in peer_groups(replicas):
        for holders in _divided(peers):
            ranked = sorted((-len(group), random.random(), one) for one, group in holders.items())
            digests.update(digest for *_, digest in ranked[:_MAX_DIGESTS])
    return digests


def disputes(peers: Iterable[Replica], lists: Lists) -> Iterator[Dispute]:
    for holders in _divided(peers):
        variants = [
            Variant({Tensor(p.name, p.buffer_form): p.checksum for p in lists[digest]}, group)
            for digest, group in sorted(holders.items(), key=lambda item: (-len(item[1]), item[0]))
            if lists.get(digest)
        ]
        if variants:
            unlisted = (len(group) for digest, group in holders.items() if not lists.get(digest))
            yield _dispute(variants, 0 if len(variants) >= _MAX_DIGESTS else sum(unlisted))


def with_equal_weights(peers: Sequence[Replica], lists: Lists) -> list[Equals]:
    """Other weights explain other statistics, and are the checksums' to report."""
    by_digest: dict[tuple[int, int], list[Replica]] = defaultdict(list)
    for replica in peers:
        by_digest[_identity(replica)].append(replica)
    unchecked, groups = by_digest.pop((0, 0), []), []
    for dispute in disputes(peers, lists):
        shared = [t for t in dispute.weights if all(t in v.checksums for v in dispute.variants)]
        alike: dict[tuple[int, ...], list[Replica]] = defaultdict(list)
        for variant in dispute.variants:
            holders = by_digest.pop(_identity(variant.holders[0]))
            alike[tuple(variant.checksums[tensor] for tensor in shared)] += holders
        groups += [Equals(replicas, dispute.own) for replicas in alike.values()]
    groups += map(Equals, by_digest.values())
    groups = sorted(groups, key=lambda group: -len(group.replicas)) or [Equals([])]
    groups[0].replicas.extend(unchecked)
    return [group for group in groups if len(group.replicas) >= QUORUM]


def without_equals(replicas: Iterable[Replica], lists: Lists) -> list[Replica]:
    """Those that are enough to compare, but whose weights are too varied for any to be."""
    groups = peer_groups(replicas)
    return [one for group in groups if not with_equal_weights(group, lists) for one in group]


def _identity(replica: Replica) -> tuple[int, int]:
    return replica.model.weights.layout, replica.model.weights.digest


def _divided(peers: Iterable[Replica]) -> Iterator[_Holders]:
    layouts: dict[int, _Holders] = defaultdict(lambda: defaultdict(list))
    for replica in peers:
        if (weights := replica.model.weights).digest:
            layouts[weights.layout][weights.digest].append(replica)
    for holders in layouts.values():
        if len(holders) > 1 and sum(map(len, holders.values())) >= QUORUM:
            yield holders


def _dispute(variants: Sequence[Variant], unheard: int) -> Dispute:
    votes: dict[Tensor, Counter[int]] = defaultdict(Counter)
    for variant in variants:
        for tensor, checksum in variant.checksums.items():
            votes[tensor][checksum] += len(variant.holders)
    weights = [tensor for tensor in votes if not tensor.buffer_form]
    own = {tensor.name for tensor in weights if _is_scattered(votes[tensor])}
    if len(own) > max(1, len(weights) // 2):  # Then they are different models.
        own = set()
    return Dispute(
        variants,
        unheard,
        weights=[tensor for tensor in weights if len(votes[tensor]) > 1 and tensor.name not in own],
        buffers=[tensor for tensor in votes if len(votes[tensor]) > 1 and tensor.buffer_form],
        own=own,
    )


def _is_scattered(votes: Counter[int]) -> bool:
    """Whether there are nearly as many values as replicas, and none has a majority."""
    return len(votes) >= QUORUM and 2 * len(votes) > votes.total() >= 2 * max(votes.values())

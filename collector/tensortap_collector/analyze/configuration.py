"""Compares the configurations of two sets of workers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

Settings = Mapping[str, str]  # of one worker, by name; empty if they are unknown

_NAMED = 3


@dataclass(frozen=True, slots=True)
class Difference:
    """A setting of which two sets of workers have no value in common."""

    name: str
    ours: Sequence[str]
    theirs: Sequence[str]


def differences(ours: Iterable[Settings], theirs: Iterable[Settings]) -> list[Difference]:
    """By name. A worker that does not report a setting has no say in it."""
    left, right = _values(ours), _values(theirs)
    return [
        Difference(name, sorted(left[name]), sorted(right[name]))
        for name in sorted(left.keys() & right.keys())
        if left[name].isdisjoint(right[name])
    ]


def shared_by(odd: Sequence[Settings], others: Sequence[Settings]) -> list[Difference]:
    """The settings in which all the odd ones have one value, and none of the others has it."""
    if not all(odd):
        return []
    return [
        found
        for found in differences(odd, others)
        if all(one.get(found.name) == found.ours[0] for one in odd)
    ]


def in_words(found: Sequence[Difference]) -> str:
    """Such as "torch=2.9.0 (others: 2.8.0) and model.dtype=float16 (others: bfloat16)"."""
    named = [
        f"{one.name}={' or '.join(one.ours)} (others: {' or '.join(one.theirs)})"
        for one in found[:_NAMED]
    ]
    if len(found) > _NAMED:
        named.append(f"{len(found) - _NAMED} more")
    return " and ".join(filter(None, (", ".join(named[:-1]), *named[-1:])))


def _values(workers: Iterable[Settings]) -> dict[str, set[str]]:
    values = defaultdict(set)
    for settings in {id(one): one for one in workers}.values():  # Equal ones are mostly one object.
        for name, value in settings.items():
            values[name].add(value)
    return values

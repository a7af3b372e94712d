"""Compares the configurations of two sets of workers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

Settings = Mapping[str, str]  # of one worker, by name; empty if they are unknown

_NAMED = 3
_MAX_COMBINED = 4096

# By their parts' identities, with the parts, so that no other object takes such an identity.
_combined: dict[tuple[tuple[str, int], ...], tuple[Settings, object]] = {}


@dataclass(frozen=True, slots=True)
class Difference:
    """A setting of which two sets of workers have no value in common."""

    name: str
    ours: Sequence[str]
    theirs: Sequence[str]


def combined(parts: Sequence[tuple[str, Settings]]) -> Settings:
    """The parts as one, without the settings on which they disagree. Equal parts give one object.

    Each comes with the name of its model, or none. With several models, settings take their names.
    """
    key = tuple((model, id(part)) for model, part in parts)
    if not (found := _combined.get(key)):
        has_several = len({model for model, _ in parts if model}) > 1
        values = _values(
            [
                {f"{model}: {name}": value for name, value in part.items()}
                if model and has_several
                else part
                for model, part in parts
            ]
        )
        if len(_combined) >= _MAX_COMBINED:
            _combined.clear()
        agreed = {name: min(each) for name, each in sorted(values.items()) if len(each) == 1}
        found = _combined[key] = agreed, parts
    return found[0]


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

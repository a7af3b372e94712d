"""Compares the configurations of two sets of workers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

Settings = Mapping[str, str]  # of one worker, by name; empty if they are unknown

MAX_NAMED = 5  # in one sentence

_VARIABLE, _UNSET = "env.", "unset"
_MAX_COMBINED = 4096

# By their parts' identities, with the parts, so that no other object takes such an identity.
_combined: dict[tuple[tuple[str, int], ...], tuple[Settings, object]] = {}


@dataclass(frozen=True, slots=True)
class Difference:
    """A setting, and the values that each of two sets of workers has."""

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
        values = _reported(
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
    """By name. A worker that does not report a setting has no say in it.

    If the sides share some values and there are many, it differs by nature and is left out.
    """
    left, right = _distinct(ours), _distinct(theirs)
    found = []
    for name, values in sorted(table([*left, *right]).items()):
        here = sorted(value for value, places in values.items() if places[0] < len(left))
        there = sorted(value for value, places in values.items() if places[-1] >= len(left))
        if (
            here
            and there
            and here != there
            and (len(values) <= MAX_NAMED or set(here).isdisjoint(there))
        ):
            found.append(Difference(name, here, there))
    return found


def shared_by(odd: Sequence[Settings], others: Sequence[Settings]) -> list[Difference]:
    """The settings in which all the odd ones have one value, and none of the others has it."""
    if not all(odd):
        return []
    return [
        found
        for found in differences(odd, others)
        if found.ours[0] not in found.theirs
        and all(_value(one, found.name) == found.ours[0] for one in _distinct(odd))
    ]


def in_words(found: Sequence[Difference]) -> str:
    """Such as "dtype=float16 (others: bfloat16)". Of many, any few would be picked by chance."""
    if len(found) > MAX_NAMED:
        return f"{len(found)} distinct settings"
    named = [
        f"{one.name}={' or '.join(one.ours)} (others: {' or '.join(one.theirs[:MAX_NAMED])})"
        for one in found
    ]
    return " and ".join(filter(None, (", ".join(named[:-1]), *named[-1:])))


def table(configurations: Sequence[Settings]) -> dict[str, dict[str, list[int]]]:
    """For each setting and each of its values, the places of the configurations that have it."""
    found: dict[str, dict[str, list[int]]] = {}
    for name in set[str]().union(*configurations):
        values = found[name] = {}
        for at, settings in enumerate(configurations):
            if (value := _value(settings, name)) is not None:
                values.setdefault(value, []).append(at)
    return found


def _value(settings: Settings, name: str) -> str | None:
    """Workers report only the environment variables that are set."""
    return settings.get(name, _UNSET if name.startswith(_VARIABLE) else None)


def _distinct(workers: Iterable[Settings]) -> list[Settings]:
    """Without the unknown ones. Equal ones are mostly one object."""
    return list({id(one): one for one in workers if one}.values())


def _reported(parts: Iterable[Settings]) -> dict[str, set[str]]:
    values = defaultdict(set)
    for settings in parts:
        for name, value in settings.items():
            values[name].add(value)
    return values

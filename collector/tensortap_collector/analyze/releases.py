"""A release is one version of a service's model, under one `service.version`, and its workers."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tensortap_collector.analyze.configuration import Settings
from tensortap_collector.analyze.replicas import group
from tensortap_proto.fleet_pb2 import Check, Model
from tensortap_proto.stored_pb2 import Worker

UNVERSIONED = "none"
KEPT_REPLICAS = 8
_LINGER_MS = 3_600_000  # A worker that ended so long before the release's last one is forgotten.


class ReleaseKey(NamedTuple):
    service: str
    model: str
    version: str
    service_version: str

    @classmethod
    def of(cls, worker: Worker, model: Model) -> Self:
        return cls(worker.service, model.name, model.version, worker.service_version)

    @property
    def full_name(self) -> str:
        version = self.version or UNVERSIONED
        return f"{version}@{self.service_version}" if self.service_version else version


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    """What one process last said of the model. Times here are Redis's, in milliseconds."""

    worker: Worker
    started: int  # as in its heartbeats, to tell apart processes with one worker id
    seen: int
    is_live: bool
    model: Model
    settings: Settings
    checks: Sequence[Check] = ()  # those that are not on


@dataclass(frozen=True)
class Release:
    key: ReleaseKey
    began: int
    members: Sequence[Member]

    @property
    def seen(self) -> int:
        return max(one.seen for one in self.members)

    @functools.cached_property
    def served(self) -> int:
        """When it last took a step or, if it times none, when it was last heard."""
        ends = (
            one.seen - window.age_millis
            for one in self.members
            for window in (*one.model.step_times.recent, *one.model.step_times.past)
        )
        return max(ends, default=self.seen)

    @functools.cached_property
    def live(self) -> list[Member]:
        return [one for one in self.members if one.is_live]


def by_replica(members: Iterable[Member]) -> list[list[Member]]:
    return list(group(members, lambda one: one.worker).values())


def updated(kept: Iterable[Release], heard: Iterable[Member]) -> list[Release]:
    """The releases that were kept, brought up to date, and any new ones. The oldest first."""
    began: dict[ReleaseKey, int] = {}
    members: dict[ReleaseKey, dict[tuple[str, int], Member]] = defaultdict(dict)
    for release in kept:
        began[release.key] = release.began
        members[release.key] = {(one.worker.id, one.started): one for one in release.members}
    for one in heard:
        worker, model = one.worker, one.model
        key = ReleaseKey.of(worker, model)
        loaded = one.seen - min(model.weights_age_millis, one.seen)
        began[key] = min(loaded, began.get(key, loaded))
        earlier = members[key].get((worker.id, one.started))
        members[key][worker.id, one.started] = _completed(one, earlier) if earlier else one
    releases = []
    for key, own in members.items():
        since = max(one.seen for one in own.values()) - _LINGER_MS
        releases.append(Release(key, began[key], [one for one in own.values() if one.seen > since]))
    return sorted(releases, key=lambda release: (release.began, release.key))


def _completed(member: Member, earlier: Member) -> Member:
    """A goodbye says little of a model that its worker has already closed."""
    if member.is_live:
        return member
    model = Model()
    model.CopyFrom(earlier.model)
    for field, _ in member.model.ListFields():
        model.ClearField(field.name)
    model.MergeFrom(member.model)
    return replace(earlier, seen=member.seen, is_live=False, model=model)


def worth_keeping(release: Release) -> list[Member]:
    """The workers of a few replicas: those that tell the most, and among them the latest."""

    def worth(replica: Sequence[Member]) -> tuple[int, int]:
        told = {field.name for one in replica for field, _ in one.model.ListFields()}
        return len(told - {"layers", "step_kind"}), max(one.seen for one in replica)

    best = sorted(by_replica(release.members), key=worth, reverse=True)[:KEPT_REPLICAS]
    return distinct(one for replica in best for one in replica)


def distinct(members: Iterable[Member]) -> list[Member]:
    """A data-parallel server's front ends are in each of its replicas."""
    return list({id(one): one for one in members}.values())


def names_of(keys: Sequence[ReleaseKey]) -> Mapping[ReleaseKey, str]:
    """For each release of one model, the shortest name that `matching` takes for it alone."""

    def name(key: ReleaseKey) -> str:
        short = (key.version, key.service_version, key.full_name)
        return next(
            (one for one in short if one and matching(one, keys) == [[key]]), _forms(key)[2]
        )

    return {key: name(key) for key in keys}


def matching(name: str, keys: Sequence[ReleaseKey]) -> list[list[ReleaseKey]]:
    """The releases of each thing that `name` may stand for, so one list if it is clear.

    That is a model's version, a service's version, or VERSION@SERVICE_VERSION, or the start of one.
    """
    known: list[dict[str, list[ReleaseKey]]] = [defaultdict(list) for _ in range(3)]
    for key in keys:
        for names, form in zip(known, _forms(key), strict=True):
            names[form].append(key)
    if exact := next((names[name] for names in known if name in names), None):
        return [exact]
    begun = [own for names in known[:2] for form, own in names.items() if form.startswith(name)]
    version, at, rest = name.rpartition("@")
    if at and not begun:
        parts = ((key, *_forms(key)[:2]) for key in keys)
        begun = [[key] for key, x, y in parts if x.startswith(version) and y.startswith(rest)]
    return list(map(list, dict.fromkeys(map(tuple, begun))))


def _forms(key: ReleaseKey) -> tuple[str, str, str]:
    version = key.version or UNVERSIONED
    return version, key.service_version, f"{version}@{key.service_version}"

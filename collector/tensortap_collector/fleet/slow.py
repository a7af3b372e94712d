"""Finds the replicas that take longer than their peers, their own past or the version before.

Each rank is compared with the same rank of other replicas, and a replica makes one finding.
Unlike the other detectors this one has a memory, `fleet.paces`, which it brings up to date.
"""

import functools
import itertools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from tensortap_collector.analyze import causes, gpu_causes, slowness
from tensortap_collector.analyze.configuration import Settings
from tensortap_collector.analyze.late_rank import RankSteps, late_rank
from tensortap_collector.analyze.paces import Baseline, Pace, PaceMemory, Slowdown
from tensortap_collector.analyze.releases import (
    KEPT_REPLICAS,
    Member,
    Release,
    ReleaseKey,
    names_of,
)
from tensortap_collector.analyze.replicas import part_of, replica_of, runs_model
from tensortap_collector.analyze.slowness import ALL_PHASES, BASES, PAST, PEERS, VERSION, Judgement
from tensortap_collector.analyze.step_tables import PHASES, WINDOWS, Figures, Ints, Table
from tensortap_collector.analyze.step_times import all_windows
from tensortap_collector.analyze.values import clip
from tensortap_collector.fleet.findings import FleetFinding, FleetSummary, issue_id_of
from tensortap_collector.fleet.rollouts import predecessor
from tensortap_collector.formats import counted, short_version
from tensortap_collector.query import hangs
from tensortap_collector.store import Store
from tensortap_collector.store.heartbeats import StoredHeartbeat
from tensortap_collector.store.issue_parts import IssueStatus
from tensortap_proto.fleet_pb2 import StepTimes, StepWindow
from tensortap_proto.issue_kinds import IssueKind

_HOUR_MS = 3_600_000  # in which a slowdown leaves a worker's past
_MAX_PEERS = 32  # that a finding's causes are judged against
# The ranks whose hosts' causes a round looks for, which takes milliseconds for each: so many that
# have just become slow, and as many others, whose findings have mostly been recorded.
_MAX_EXPLAINED = 16
_MAX_TOLD_APART = 128  # likewise, the ranks among which it looks for late ones
# The settings that are chosen for their speed. Any other that slows a replica down is a fault.
_CHOSEN = re.compile(
    r"dtype|quant|parallel_size|\b[a-z]*_?(tp|pp|dp|ep|cp)_size|speculative|provider|num_threads"
)
# A CPU's speed depends on its host's other tenants. In a virtual machine, one fixed loop has taken
# 2.7 times as long as earlier for 20 s, and a sound replica 1.4 times as long as its peers. Below
# these factors only a cause shows a fault.
_CPU_DRIFT = {PAST: 4, PEERS: 2, VERSION: 2}
_CAUSED = 1.2  # what that cause must come to by itself, since the rest may be drift
_CPU = re.compile(r"(x86_64|AMD64|aarch64|arm64|ppc64le|s390x) ")  # as the agent begins its name


class _Build(NamedTuple):
    """What has to be equal for two workers' times to be compared."""

    hardware: str
    part: str
    ranks: int
    layout: int
    dtype: str
    settings: str


@dataclass(frozen=True)
class _Rank:
    """One model in one live worker."""

    member: Member
    stored: StoredHeartbeat
    release: Release
    build: _Build

    @property
    def times(self) -> StepTimes:
        return self.member.model.step_times

    @functools.cached_property
    def replica(self) -> tuple[ReleaseKey, str]:
        return self.release.key, replica_of(self.member.worker)

    @property
    def process(self) -> tuple[str, str, int, str]:
        """The same when an update gives its model another version."""
        worker = self.member.worker
        return worker.service, worker.id, self.member.started, self.member.model.name

    @functools.cached_property
    def key(self) -> str:
        """Not by its build, parts of which become known only later."""
        whole = self.release.key, self.member.worker.id, self.member.started, self.build.hardware
        return xxhash.xxh3_64_hexdigest(ascii(whole).encode())


@dataclass(frozen=True)
class SlowReplica:
    """A slow replica with all that it was compared with, from which its causes are told."""

    ranks: Sequence[_Rank]
    slowest: _Rank  # or the late one, if that is known
    basis: int
    factor: float
    peers: Sequence[_Rank]  # sound ones of the slowest rank, if it is slower than those
    # The late rank, or else every rank, each with the windows that it is compared with.
    suspects: Sequence[tuple[_Rank, Sequence[StepWindow]]]


def detect(fleet: FleetSummary) -> list[FleetFinding]:
    memory, round_ = fleet.paces, _Round(fleet)
    found = list(round_.replicas())
    memory.baselines = baselines = round_.baselines()
    memory.awaited = {
        one.release.key[:2]
        for one in round_.ranks
        if one.key in baselines and baselines[one.key].found
    }
    memory.weights_ages = round_.weights_ages
    memory.rows = {rank.key: row for row, rank in enumerate(round_.ranks)}
    memory.trails = round_.judgement.trails
    memory.paces = [pace for pace, _ in found]
    return [finding for _, finding in found if finding]


async def resolutions(store: Store, memory: PaceMemory) -> dict[tuple[str, str], int]:
    """The next round's `memory.resolved`. It reads nothing while no replica has slowed down."""
    found = {}
    for service, model in memory.awaited:
        issue = await store.issues.get(issue_id_of(service, _fingerprint(model)))
        if issue and issue.state.status in (IssueStatus.RESOLVED, IssueStatus.REGRESSED):
            found[service, model] = issue.state.status_at // 1000
    return found


def _fingerprint(model: str, version: str = "") -> tuple[str, str, str]:
    return IssueKind.SLOW, model, version


def _causes(slow: SlowReplica, *, may_be_drift: bool) -> list[str]:
    peers = [one.stored.heartbeat for one in slow.peers]
    found = [
        cause.text
        for rank in slow.ranks
        for cause in gpu_causes.explain(rank.stored.heartbeat, peers)
    ]
    hosts = [
        (cause, rank)
        for rank, baseline in slow.suspects
        for cause in causes.explain(rank.times.recent, baseline)
    ]
    if may_be_drift and all(slow.factor**cause.part < _CAUSED for cause, _ in hosts):
        return found
    for name in dict.fromkeys(cause.cause for cause, _ in hosts):
        alike = [pair for pair in hosts if pair[0].cause == name]
        cause, rank = max(alike, key=lambda pair: pair[0].part)
        where = f"Rank {rank.member.worker.rank}: " if len(slow.ranks) > 1 else ""
        more = f" That also holds for {counted(len(alike) - 1, 'other rank')}." if alike[1:] else ""
        found.append(where + cause.sentence + more)
    return found


class _Round:
    """The fleet's ranks, each with its row in the judgement."""

    def __init__(self, fleet: FleetSummary) -> None:
        self._fleet = fleet
        self._were_slow = {one.replica for one in fleet.paces.paces if one.slow}
        self._explained, self._told_apart = Counter[object](), Counter[bool]()
        self._sound_rows: dict[int, list[int]] = {}  # by the first row of a group
        self._chosen: dict[int, str] = {}
        self._releases: dict[tuple[str, str], list[Release]] = defaultdict(list)
        for release in fleet.releases:
            self._releases[release.key[:2]].append(release)
        self.ranks = [
            _Rank(member, stored, release, build)
            for release in fleet.releases
            for member, build in self._builds(release.live)
            if (stored := fleet.live.get((member.worker.service, member.worker.id)))
        ]
        self._groups = self._peer_groups()
        self._earlier = {one.key: self._earlier_version(one) for one in fleet.releases if one.live}
        rows = np.array([fleet.paces.rows.get(one.key, -1) for one in self.ranks], np.int64)
        self._baselines = dict(fleet.paces.baselines)
        self.weights_ages: dict[object, int] = {}
        accepted = self._accept_updated() + self._accept_resolved(rows)
        trails = [trail.of(rows) for trail in fleet.paces.trails]
        rows[accepted] = -1
        trails[PAST] = fleet.paces.trails[PAST].of(rows)
        self.judgement: Judgement = slowness.judge(self._workers(), trails)

    def _accept_updated(self) -> list[int]:
        """The rows whose past ends here, since it was that of other weights."""
        found, now = [], self._fleet.now
        for row, rank in enumerate(self.ranks):
            model, earlier = rank.member.model, self._fleet.paces.weights_ages.get(rank.process, 0)
            # It is missing during an update.
            age = model.weights_age_millis if model.HasField("weights_age_millis") else earlier
            self.weights_ages[rank.process] = age
            if age < earlier:
                self._baselines[rank.key] = Baseline(b"", now + _HOUR_MS, accepted=now)
                found.append(row)
        return found

    def _accept_resolved(self, rows: Ints) -> list[int]:
        """The rows whose past ends here, since the issue was resolved while they were slow."""
        memory, now = self._fleet.paces, self._fleet.now
        if not memory.resolved:
            return []
        was_slow = np.flatnonzero(memory.trails[PAST].of(rows).confirmed.any(axis=1))
        resolved: dict[object, int] = {}
        for rank in self.ranks:
            kept, at = self._baselines.get(rank.key), memory.resolved.get(rank.release.key[:2], 0)
            if kept and 0 < kept.found < at:
                resolved[rank.replica] = at
        slow = {self.ranks[row].replica for row in was_slow.tolist()}
        found = []
        for row, rank in enumerate(self.ranks):
            if at := resolved.get(rank.replica, 0):
                kept = self._baselines.get(rank.key)
                if rank.replica in slow:
                    kept = Baseline(b"", 0, accepted=now)
                    found.append(row)
                kept = kept or Baseline(b"", 0)
                self._baselines[rank.key] = kept._replace(
                    expires=now + _HOUR_MS, found=0, resolved=at
                )
        return found

    def _builds(self, members: Sequence[Member]) -> Iterator[tuple[Member, _Build]]:
        # A rank that has not timed a step yet counts too, so that a replica's size is steady.
        ranks = {(one.worker.replica, one.worker.rank) for one in members if runs_model(one.worker)}
        sizes = Counter(replica for replica, _ in ranks if replica)
        for one in (one for one in members if one.model.HasField("step_times")):
            model, worker = one.model, one.worker
            size = 0 if model.weights.shard else sizes[worker.replica]  # A shard names its size.
            # The engines of a data-parallel server are each other's peers.
            part = re.sub(r"\bdp \d+ of", "dp of", model.weights.shard) or part_of(worker)
            yield (
                one,
                _Build(
                    model.step_times.hardware,
                    part,
                    size,
                    model.weights.layout,
                    model.canary.dtype,
                    self._chosen_settings(one.settings),
                ),
            )

    def _chosen_settings(self, settings: Settings) -> str:
        if id(settings) not in self._chosen:  # Equal ones are mostly one object.
            chosen = sorted(pair for pair in settings.items() if _CHOSEN.search(pair[0]))
            self._chosen[id(settings)] = json.dumps(chosen)
        return self._chosen[id(settings)]

    def _peer_groups(self) -> list[list[int]]:
        """A rank on unknown hardware has no peers, and a replica is not its own."""
        groups: dict[object, list[int]] = defaultdict(list)
        places = Counter[object]()
        for row, one in enumerate(self.ranks):
            places[one.replica, one.build] += 1
            alike = one.release.key, one.build, places[one.replica, one.build]
            groups[alike if one.build.hardware else row].append(row)
        return list(groups.values())

    def _earlier_version(self, new: Release) -> tuple[Release, Mapping[_Build, list[StepTimes]]]:
        old = predecessor(new, self._releases[new.key[:2]]) or new
        builds: dict[_Build, list[StepTimes]] = defaultdict(list)
        if old is not new and self._fleet.now - old.served <= _HOUR_MS:
            for member, build in self._builds(old.live or old.members):
                if build.hardware and len(builds[build]) < KEPT_REPLICAS:
                    builds[build].append(member.model.step_times)
        return old, builds

    def _earlier_windows(self, rank: _Rank) -> list[StepWindow]:
        earlier = self._earlier[rank.release.key][1].get(rank.build, ())
        return [window for times in earlier for window in all_windows(times)]

    def _past(self, rank: _Rank) -> Sequence[StepWindow]:
        if not (kept := self._baselines.get(rank.key)):
            return rank.times.past
        if kept.times:
            return StepTimes.FromString(kept.times).past
        most = rank.member.seen - kept.accepted
        return [one for one in rank.times.past if one.age_millis + one.millis <= most]

    def _workers(self) -> slowness.Workers:
        count = len(self.ranks)
        groups, earlier = np.zeros(count, np.int64), np.full(count, -1)
        windows, owners = list[StepWindow](), list[int]()
        for number, rows in enumerate(self._groups):
            groups[rows] = number
            if own := self._earlier_windows(self.ranks[rows[0]]):
                earlier[rows] = number
                windows += own
                owners += [number] * len(own)
        versions = Table.of([one] for one in windows)
        # What a replica's steps take around a hang says nothing, and `stuck` speaks for it.
        stuck = {
            (one.worker.service, replica_of(one.worker))
            for one in self._fleet.live.values()
            if _may_hang(one, self._fleet.now)
        }
        recent = [
            () if (one.replica[0].service, one.replica[1]) in stuck else one.times.recent
            for one in self.ranks
        ]
        return slowness.Workers(
            recent=Table.of(recent),
            past=Table.of(map(self._past, self.ranks)),
            earlier_versions=versions._replace(owner=np.array(owners, np.int64)[versions.owner]),
            earlier_version=earlier,
            groups=groups,
            seen=np.array([one.member.seen / 1000 for one in self.ranks]),
            ages=np.array([_age(one.times) for one in self.ranks]),
            spans=np.array([_spans(one) for one in recent]).reshape(count, WINDOWS),
        )

    def baselines(self) -> dict[str, Baseline]:
        now, kept = self._fleet.now, {}
        slow, suspect = self.judgement.is_slow(PAST), self.judgement.is_suspect(PAST)
        for row, rank in enumerate(self.ranks):
            one = self._baselines.get(rank.key) or Baseline(b"", 0)
            if suspect[row] and not one.times:
                one = one._replace(times=StepTimes(past=self._past(rank)).SerializeToString())
            if slow[row]:
                one = one._replace(expires=now + _HOUR_MS, found=one.found or now)
            elif not (suspect[row] or one.found or one.resolved > one.accepted):
                one = one._replace(times=b"")  # The suspicion has passed.
            # An idle worker keeps its old windows for longer than an hour.
            hides = one.accepted and rank.member.seen - 1000 * _age(rank.times) < one.accepted
            if suspect[row] or one.expires > now or hides:
                kept[rank.key] = one
        return kept

    def replicas(self) -> Iterator[tuple[Pace, FleetFinding | None]]:
        versions: dict[ReleaseKey, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for row, rank in enumerate(self.ranks):
            versions[rank.release.key][rank.replica[1]].append(row)
        verdicts = self._verdicts()
        peers = self.judgement.latest[PEERS]
        gaps = np.where(slowness.is_enough(peers), peers.gap, -np.inf)[:, ALL_PHASES].tolist()
        has_steps = [bool(one.times.recent) for one in self.ranks]
        for key, replicas in versions.items():
            slowest = {
                name: min(found, key=lambda one: (one.basis, -one.gap))
                for name, rows in replicas.items()
                if (found := [verdicts[row] for row in rows if row in verdicts])
            }
            serving = sum(any(has_steps[row] for row in rows) for rows in replicas.values())
            counts = Counter(one.basis for one in slowest.values())
            certain = {name for name, one in slowest.items() if not self._may_be_drift(one, name)}
            for name, rows in replicas.items():
                row = max(rows, key=gaps.__getitem__)
                factor = _factor(gaps[row]) if gaps[row] > -math.inf else None
                worker, others = self.ranks[row].member.worker, len(self._peer_rows[row]) - 1
                pace = Pace(
                    key.service, name, worker.id, key.model, key.version, factor, others, None
                )
                verdict = slowest.get(name)
                # Of a few replicas, the version is not the cause, and their peers will tell.
                if verdict and (verdict.basis != VERSION or 2 * counts[VERSION] > serving):
                    count = len(certain if name in certain else slowest)
                    shared = verdict.basis == VERSION or 2 * count > max(serving, 2)
                    shared = shared or self._is_like_its_peers(verdict)
                    yield self._describe(pace, rows, verdict, (count, serving), shared)
                elif factor is not None:
                    yield pace, None

    def _may_be_drift(self, verdict: "_Verdict", replica: str) -> bool:
        is_mild = _factor(verdict.gap) < _CPU_DRIFT[verdict.basis]
        is_cpu = bool(_CPU.match(self.ranks[verdict.row].build.hardware))
        return is_mild and is_cpu and replica not in self._were_slow

    def _is_like_its_peers(self, verdict: "_Verdict") -> bool:
        """As when they began after the whole version had slowed down. Draining it cures nothing."""
        if verdict.basis != PAST:
            return False
        peers = Figures(self.judgement.latest[PEERS].sums[:, verdict.row])
        like = slowness.is_enough(peers) & (np.maximum(peers.gap, peers.mean_gap) < slowness.RAISED)
        return bool(like[self.judgement.trails[PAST].confirmed[verdict.row] > 0].all())

    @functools.cached_property
    def _peer_rows(self) -> Mapping[int, Sequence[int]]:
        return {row: rows for rows in self._groups for row in rows}

    def _verdicts(self) -> dict[int, "_Verdict"]:
        found = {}
        # What has begun in a running worker did not come with its version.
        has_slowed = self.judgement.latest[PAST].gap[:, ALL_PHASES] > slowness.RAISED
        for basis in reversed(range(len(BASES))):
            trail, latest = self.judgement.trails[basis], self.judgement.latest[basis]
            slow = self.judgement.is_slow(basis) & ~(has_slowed & (basis == VERSION))
            for row in np.flatnonzero(slow).tolist():
                gaps = np.where(trail.confirmed[row] > 0, trail.gap[row], -np.inf)
                raised = np.count_nonzero(latest.gap[row, :ALL_PHASES] > slowness.RAISED)
                is_general = gaps[ALL_PHASES] > -np.inf and raised != 1
                worst = int(gaps[:ALL_PHASES].argmax())
                phase = ALL_PHASES if is_general or gaps[worst] == -np.inf else worst
                if phase == ALL_PHASES and np.count_nonzero(latest.steps[row]) == 2:
                    name = PHASES[int(latest.steps[row].argmax())]  # the only one that it has
                else:
                    name = (*PHASES, "")[phase]
                figures = (one[row, phase] for one in (trail.gap, trail.typical_gap, trail.steps))
                found[row] = _Verdict(row, basis, name, *map(float, figures))
        return found

    def _describe(
        self,
        pace: Pace,
        rows: Sequence[int],
        verdict: "_Verdict",
        spread: tuple[int, int],
        shared: bool,
    ) -> tuple[Pace, FleetFinding | None]:
        was_slow, late, lateness = pace.replica in self._were_slow, None, ""
        if len(rows) > 1 and not shared:
            lateness = "Too many replicas are slow to look for each one's late rank."
            if self._told_apart[was_slow] < _MAX_TOLD_APART:
                self._told_apart[was_slow] += len(rows)
                late, lateness = self._late_rank(rows, verdict)
        if late is not None:  # The slowest rank may only be waiting for it.
            verdict = verdict._replace(row=late)
        rank, ranks = self.ranks[verdict.row], [self.ranks[row] for row in rows]
        key, factor = rank.release.key, _factor(verdict.gap)
        title, version, peers = f"Steps of {clip(key.model)} are slow", "", list[_Rank]()
        if verdict.basis == PEERS:
            others = self._peer_rows[verdict.row]
            peers = self._sound(others, verdict.row)
            compared = "its only peer's" if len(others) == 2 else f"its {len(others) - 1} peers'"
        elif verdict.basis == PAST:
            compared = "they did earlier"
        else:
            names = names_of([one.key for one in self._releases[key[:2]]])
            new, old = (short_version(names[one]) for one in (key, self._earlier[key][0].key))
            title, version = f"Steps of {clip(key.model)} are slower in {new}", key.full_name
            compared = f"in version {old}"

        what = f"{verdict.phase} steps".strip()
        text = f"{what} take {factor:.2f} times as long as {compared}"
        sentences = [f"Its {text}, at the same load, over {counted(int(verdict.steps), 'step')}."]
        if verdict.gap > verdict.typical_gap:
            typical = _factor(verdict.typical_gap)
            sentences.append(f"It stalls often: a typical step takes {typical:.2f} times as long.")
        if shared and spread == (1, 1):
            sentences.append("It is its version's only replica, so the fault may be its own.")
        elif shared and 2 * spread[0] <= spread[1] and self._is_like_its_peers(verdict):
            sentences.append("Its peers take as long, so the cause is hardly its own.")
        elif shared:
            sentences.append(f"{spread[0]} of its version's {max(spread)} replicas are slow.")
        if lateness:
            sentences.append(lateness)
        usual = {row: self._usual(row, verdict.basis) for row in (rows if late is None else [late])}
        suspects = [(self.ranks[row], windows) for row, windows in usual.items()]
        unknown = "The cause is not known."
        may_be_drift = self._may_be_drift(verdict, pace.replica)
        if self._explained[was_slow, may_be_drift] >= _MAX_EXPLAINED:
            unknown, suspects = "Too many replicas are slow to look for each one's cause.", []
        self._explained[was_slow, may_be_drift] += len(suspects)
        slow = SlowReplica(ranks, rank, verdict.basis, factor, peers, suspects)
        found = _causes(slow, may_be_drift=may_be_drift and late is None)
        if may_be_drift and not found and late is None:
            return pace, None
        sentences += found or [unknown]
        if preempted := causes.preemptions(rank.times.recent, usual[verdict.row]):
            sentences.append(preempted)

        # The oldest process, so that the finding's key stays as the slowest rank changes.
        oldest = min(
            (one.stored.header for one in ranks), key=lambda one: (one.started, one.worker)
        )
        # To slow down further, from a speed that a resolve has accepted, is another fault.
        kept = (self._baselines.get(one.key) for one in ranks if verdict.basis == PAST)
        resolved = max((one.resolved for one in kept if one), default=0)
        fingerprint = _fingerprint(key.model, version)
        finding = FleetFinding(
            key=json.dumps([*fingerprint, key.version, oldest.member.decode(), resolved]),
            kind=IssueKind.SLOW,
            fingerprint=fingerprint,
            title=title,
            evidence=" ".join(sentences),
            resource=rank.stored.heartbeat.resource,
            # Any of them may be the late one, so the issue's breakdowns must single out none.
            fellows=[
                one.stored.heartbeat.resource for one in ranks if late is None and one is not rank
            ],
            model=rank.member.model,
            workers=[one.member.worker for one in ranks],
            stack=causes.stacks(rank.times),
        )
        culprit = rank.member.worker.id if len(ranks) == 1 or late is not None else ""
        slowdown = Slowdown(factor, BASES[verdict.basis], verdict.phase, shared, culprit, text)
        return pace._replace(worker=rank.member.worker.id, slow=slowdown), finding

    def _usual(self, row: int, basis: int) -> Sequence[StepWindow]:
        """The windows that a rank is compared with."""
        if basis == PEERS:
            peers = self._sound(self._peer_rows[row], row)
            return [window for one in peers for window in one.times.recent]
        rank = self.ranks[row]
        return self._past(rank) if basis == PAST else self._earlier_windows(rank)

    def _late_rank(self, rows: Sequence[int], verdict: "_Verdict") -> tuple[int | None, str]:
        """The row of the rank that the others wait for, if that is known, and the evidence."""
        steps, has_slowed = {}, self.judgement.is_slow(PAST)
        for row in rows:
            rank = self.ranks[row]
            # A rank that has not slowed down has more to show in its whole past.
            usual: Sequence[StepWindow] = rank.times.past
            if verdict.basis == PEERS or has_slowed[row]:
                usual = self._usual(row, PEERS if verdict.basis == PEERS else PAST)
            name, group = rank.member.worker.rank, tuple(rank.member.model.rank_group)
            steps[row] = RankSteps(name, group, rank.times.recent, usual)
        found = late_rank(list(steps.values()), _factor(verdict.gap))
        return next((row for row in rows if steps[row] is found.rank), None), found.evidence

    def _sound(self, rows: Sequence[int], but: int) -> list[_Rank]:
        if rows[0] not in self._sound_rows:
            votes = self.judgement.votes
            sound = (row for row in rows if votes[row] == 1 and self.ranks[row].times.recent)
            self._sound_rows[rows[0]] = list(itertools.islice(sound, _MAX_PEERS + 1))
        return [self.ranks[row] for row in self._sound_rows[rows[0]] if row != but][:_MAX_PEERS]


class _Verdict(NamedTuple):
    """Of one slow rank."""

    row: int
    basis: int
    phase: str
    gap: float
    typical_gap: float
    steps: float


def _may_hang(one: StoredHeartbeat, now: int) -> bool:
    """A rank that is stopped, or holds the GIL, cannot say so, and its last windows grow stale."""
    is_silent = runs_model(one.worker) and now - one.header.seen > one.header.interval + hangs.SLACK
    return is_silent or one.heartbeat.stuck or hangs.is_open(one)


def _factor(gap: float) -> float:
    return round(math.exp(gap), 3)


def _age(times: StepTimes) -> float:
    first = times.past[:1] or times.recent[:1]
    return sum(one.age_millis + one.millis for one in first) / 1000


def _spans(recent: Sequence[StepWindow]) -> list[float]:
    starts = [(one.age_millis + one.millis - recent[-1].age_millis) / 1000 for one in recent[::-1]]
    return [*starts, *[0.0] * WINDOWS][:WINDOWS]

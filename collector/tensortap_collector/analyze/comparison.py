"""Puts two versions of a model side by side: a row for each aspect, and a sentence."""

import enum
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensortap_collector.analyze import configuration, regressions, step_times
from tensortap_collector.analyze.canaries import compare_models
from tensortap_collector.analyze.regressions import Members, Test
from tensortap_collector.analyze.variants import Lists
from tensortap_collector.formats import counted, percent, short_version
from tensortap_proto.fleet_pb2 import Model

_SLOWER = 1.1  # A ratio of step times counts once all of its interval is beyond this.
_VAGUE = 1.5  # from one end of that interval to the other
_LEAST_COVERAGE = 0.5
_SIGMAS = 3  # between two shares that are different
_CANARY_PAIRS = 3  # of each shard, so that one bad replica does not speak for its version
_OTHER_SHARDS = "The two split the model into different shards."


class Verdict(enum.StrEnum):
    """Of the second version, against the first."""

    WORSE = "worse"
    BETTER = "better"
    DIFFERENT = "different"
    ALIKE = "alike"
    UNKNOWN = "unknown"


class Side(NamedTuple):
    name: str
    members: Members

    def __str__(self) -> str:
        return short_version(self.name)


class Cell(NamedTuple):
    """One version's part of a row."""

    text: str | None = None
    figures: Mapping[str, object] = {}


@dataclass(frozen=True, slots=True)
class Row:
    name: str
    a: Cell
    b: Cell
    verdict: Verdict
    reason: str  # one or more sentences
    differences: Sequence[Mapping[str, object]] = ()  # weights or settings


def compare(a: Side, b: Side, lists: Lists) -> list[Row]:
    """`lists` has those of `digests_to_compare` that are still stored."""
    rows = [row(a, b) for row in (_errors, _step_time, _outputs, _canary)]
    return [*rows, _weights(a, b, lists), _settings(a, b)]


def digests_to_compare(a: Side, b: Side) -> set[int]:
    return {digest for side in (a, b) for digest in _usual_digests(side).values()}


def sentence(a: Side, b: Side, rows: Sequence[Row]) -> str:
    def named(*verdicts: Verdict, among: Sequence[Row] = rows) -> str:
        return _listed([row.name for row in among if row.verdict in verdicts])

    old, new = str(a), str(b)
    worse, better, unknown = named(Verdict.WORSE), named(Verdict.BETTER), named(Verdict.UNKNOWN)
    # The other rows can show that versions differ, but not that one is as good.
    sound = named(Verdict.ALIKE, among=rows[:4])
    if worse:
        found = f"{new} is worse than {old} in {worse}" + (better and f", but better in {better}")
    elif better:
        found = f"{new} is better than {old} in {better}"
    elif different := named(Verdict.DIFFERENT):
        found = f"{new} differs from {old} in {different}"
        found += sound and f", but is no worse in {sound}"
    elif alike := named(Verdict.ALIKE):
        found = f"{new} is like {old} in {alike}"
    else:
        return f"Too little is known to compare version {new} with {old}."
    return f"Version {found}{unknown and f'; {unknown} could not be compared'}."


def _errors(a: Side, b: Side) -> Row:
    ours, theirs = counts = regressions.failures(a.members), regressions.failures(b.members)

    def cell(own: regressions.Failures) -> Cell:
        rate = own.failed / own.ended if own.ended else None
        figures = {"requests": own.ended, "failed": own.failed, "rate": rate}
        return Cell(None if rate is None else f"{_share(rate)} ({own})", figures)

    def judge() -> tuple[Verdict, str]:
        if lacking := _lacking(a, b, [one.ended for one in counts]):
            return Verdict.UNKNOWN, f"No request with an id has ended in {lacking}."
        if few := _lacking(a, b, [one.ended >= regressions.FEWEST_REQUESTS for one in counts]):
            return Verdict.UNKNOWN, f"Too few requests have ended in {few}."
        return _tested(a, b, regressions.has_failed_more) or _by_shares(ours, theirs)

    return Row("error rate", cell(ours), cell(theirs), *judge())


def _step_time(a: Side, b: Side) -> Row:
    old, new = (step_times.merge(one.model.step_times for one in s.members) for s in (a, b))
    ratio = step_times.ratio(new, old)

    def cell(summary: step_times.Summary, **figures: float) -> Cell:
        steps = sum(sums.steps for sums in summary.values())
        hardware = sorted({hardware for hardware, _ in summary} - {""})
        text = counted(steps, "step") + (f" on {_listed(hardware)}" if hardware else "")
        return Cell(text if steps else None, {"steps": steps, "hardware": hardware, **figures})

    if isinstance(ratio, step_times.NotComparable):
        lacking = _lacking(a, b, (old, new))
        why = f"No step was timed in {lacking}." if lacking else _as_sentence(ratio.reason)
        return Row("step time", cell(old), cell(new), Verdict.UNKNOWN, why)

    reason = f"At equal load a step takes {ratio.factor:.2f} times as long"
    reason += f" ({ratio.low:.2f} to {ratio.high:.2f})."
    if ratio.coverage < _LEAST_COVERAGE:
        verdict = Verdict.UNKNOWN
        reason += f" But only {percent(ratio.coverage)} of the time went to loads that both had."
    elif ratio.low > _SLOWER or ratio.high < 1 / _SLOWER:
        verdict = Verdict.WORSE if ratio.factor > 1 else Verdict.BETTER
    elif ratio.high > _VAGUE * ratio.low:
        verdict, reason = Verdict.UNKNOWN, f"{reason} That is too vague to judge."
    else:
        verdict = Verdict.ALIKE
    figures = {"ratio": ratio.factor, "ratio_low": ratio.low, "ratio_high": ratio.high}
    return Row("step time", cell(old), cell(new, **figures), verdict, reason)


def _outputs(a: Side, b: Side) -> Row:
    healths = [regressions.output_health(side.members) for side in (a, b)]
    cells = []
    for one in healths:
        shares = {"cut off": one.cut_off_share, "of drafts accepted": one.acceptance}
        texts = [f"{percent(share)} {what}" for what, share in shares.items() if share is not None]
        if (share := one.degenerate_share) is not None:
            texts.insert(0, f"{_share(share)} degenerate ({one.degenerate:,} of {one.judged:,})")
        if one.entropy is not None:
            texts.append(f"entropy {one.entropy:.2f}")
        names = ("answers", "judged", "degenerate", "cut_off_share", "entropy", "acceptance")
        cells.append(Cell(", ".join(texts) or None, {name: getattr(one, name) for name in names}))

    def judge() -> tuple[Verdict, str]:
        if lacking := _lacking(a, b, [one.answers or one.judged for one in healths]):
            return Verdict.UNKNOWN, f"No answer was reported in {lacking}{_why(a, b, 'outputs')}."
        if found := _tested(a, b, regressions.degenerates_more):
            return found
        if few := _lacking(a, b, [one.judged >= regressions.FEWEST_ANSWERS for one in healths]):
            return Verdict.UNKNOWN, f"Too few answers could be judged in {few}."
        return _by_shares(*((one.degenerate, one.judged) for one in healths))

    return Row("output health", cells[0], cells[1], *judge())


def _canary(a: Side, b: Side) -> Row:
    old, new = shards = [_by_shard(side, lambda model: bool(model.canary.runs)) for side in (a, b)]
    cells = []
    for side in (a, b):
        loss = max(regressions.losses(side.members).values(), default=None)
        dtypes = sorted({one.model.canary.dtype for one in side.members} - {""})
        text = ("ran" if loss is None else f"loss {loss:.2f}") + f" in {_listed(dtypes)}"
        cells.append(Cell(text if dtypes else None, {"loss": loss, "dtypes": dtypes}))

    def judge() -> tuple[Verdict, str]:
        if lacking := _lacking(a, b, shards):
            return Verdict.UNKNOWN, f"No canary has run in {lacking}{_why(a, b, 'canary')}."
        if found := _tested(a, b, regressions.has_worse_canary):
            return found
        found_all = [_canaries(old[key], new[key]) for key in sorted(old.keys() & new.keys())]
        order = (Verdict.DIFFERENT, Verdict.ALIKE, Verdict.UNKNOWN)
        unshared = Verdict.UNKNOWN, _OTHER_SHARDS
        return min(found_all, key=lambda found: order.index(found[0]), default=unshared)

    return Row("canary", cells[0], cells[1], *judge())


def _canaries(old: Sequence[Model], new: Sequence[Model]) -> tuple[Verdict, str]:
    found = [compare_models(x, y) for x in old[:_CANARY_PAIRS] for y in new[:_CANARY_PAIRS]]
    if any(one.verdict == "same" for one in found):
        return Verdict.ALIKE, "The results are the same, within rounding."
    if first := next((one for one in found if one.verdict == "differs"), None):
        where = f" from {first.layer} on" if first.layer else ""
        return Verdict.DIFFERENT, f"The results differ{where}."
    return Verdict.UNKNOWN, _as_sentence(found[0].reason)


def _weights(a: Side, b: Side, lists: Lists) -> Row:
    old, new = usual = _usual_digests(a), _usual_digests(b)

    def cell(digests: Mapping[str, int]) -> Cell:
        shown = [f"{digests[shard]:016x}" for shard in sorted(digests)]
        text = counted(len(shown), "shard") if shown[1:] else next(iter(shown), None)
        return Cell(text, {"digests": shown})

    def row(verdict: Verdict, reason: str, names: Sequence[str] = ()) -> Row:
        return Row("weights", cell(old), cell(new), verdict, reason, [{"name": n} for n in names])

    if lacking := _lacking(a, b, usual):
        return row(Verdict.UNKNOWN, f"No checksums came from {lacking}{_why(a, b, 'checksums')}.")
    if old.keys() != new.keys():
        return row(Verdict.UNKNOWN, _OTHER_SHARDS)
    if old == new:
        shards = (_by_shard(side, _has_digest).items() for side in (a, b))
        if any(
            one.weights.digest != old[key] for own in shards for key, held in own for one in held
        ):
            return row(Verdict.ALIKE, "The commonest are equal, but some workers have others.")
        return row(Verdict.ALIKE, "All are equal.")
    if not all(lists.get(digest) for digest in (*old.values(), *new.values())):
        return row(Verdict.DIFFERENT, "The digests differ. The lists of checksums are not held.")
    differs: dict[str, bool] = {}
    for shard in sorted(old):
        ours, theirs = (
            {one.name: one.checksum for one in lists[side[shard]] if not one.buffer_form}
            for side in usual
        )
        for name in ours | theirs:
            differs[name] = differs.get(name, False) or ours.get(name) != theirs.get(name)
    if not (names := [name for name in differs if differs[name]]):
        return row(Verdict.ALIKE, "All are equal, but for buffers that a model may compute.")
    return row(Verdict.DIFFERENT, f"Changed: {len(names):,} of {len(differs):,}.", names)


def _settings(a: Side, b: Side) -> Row:
    old, new = sides = [[one.settings for one in side.members] for side in (a, b)]
    counts = [len({name for settings in side for name in settings}) for side in sides]
    cells = [Cell(counted(n, "setting") if n else None, {"settings": n}) for n in counts]
    found = configuration.differences(old, new)
    if lacking := _lacking(a, b, counts):
        verdict, reason = Verdict.UNKNOWN, f"No settings came from {lacking}."
    elif found:
        verdict, reason = Verdict.DIFFERENT, f"Changed: {len(found):,} of {max(counts):,}."
    else:
        verdict, reason = Verdict.ALIKE, "All that both report are equal."
    listed = [{"name": one.name, "a": one.ours, "b": one.theirs} for one in found]
    return Row("settings", cells[0], cells[1], verdict, reason, listed)


def _tested(a: Side, b: Side, against: Callable[[Members], Test]) -> tuple[Verdict, str] | None:
    """What a test of being plainly worse finds, either way round."""
    for verdict, own, other in ((Verdict.WORSE, b, a), (Verdict.BETTER, a, b)):
        test = against(other.members)
        culprits = regressions.culprits(own.members, test)
        if culprits.found and not culprits.are_most:
            which = f"{len(culprits.found)} of the {culprits.replicas} replicas of {own}"
            return Verdict.DIFFERENT, f"Far worse on only {which}. {culprits.found[0][1]}"
        if evidence := test(own.members) or next((found for _, found in culprits.found), None):
            return verdict, evidence if own is b else f"It was far worse in {a}. {evidence}"
    return None


def _by_shares(ours: tuple[int, int], theirs: tuple[int, int]) -> tuple[Verdict, str]:
    """Of two counts, each with its total."""
    pooled = (ours[0] + theirs[0]) / (ours[1] + theirs[1])
    error = math.sqrt(pooled * (1 - pooled) * (1 / ours[1] + 1 / theirs[1]))
    if abs(ours[0] / ours[1] - theirs[0] / theirs[1]) > _SIGMAS * error:
        return Verdict.DIFFERENT, "Beyond chance, but other traffic could explain it."
    return Verdict.ALIKE, "No difference beyond chance."


def _by_shard(side: Side, is_wanted: Callable[[Model], bool]) -> dict[str, list[Model]]:
    """The latest first."""
    found = defaultdict(list)
    for one in sorted(side.members, key=lambda one: -one.seen):
        if is_wanted(one.model) and not one.model.weights.updating:
            found[one.model.weights.shard].append(one.model)
    return found


def _usual_digests(side: Side) -> dict[str, int]:
    """Each shard's commonest."""
    return {
        shard: Counter(model.weights.digest for model in models).most_common(1)[0][0]
        for shard, models in _by_shard(side, _has_digest).items()
    }


def _has_digest(model: Model) -> bool:
    return bool(model.weights.digest)


def _lacking(a: Side, b: Side, has: Sequence[object]) -> str:
    """The versions for which `has` is false, in words."""
    return " or ".join(str(side) for side, it in zip((a, b), has, strict=True) if not it)


def _why(a: Side, b: Side, check: str) -> str:
    """What a worker gave as the reason that one of its checks is not on."""
    checks = (each for side in (b, a) for one in side.members for each in one.checks)
    return next((f": {one.reason}" for one in checks if one.name == check and one.reason), "")


def _share(share: float) -> str:
    return f"{share * 100:.2g}%" if 1e-6 < share < 0.1 else percent(share)


def _as_sentence(reason: str) -> str:
    return f"{reason[:1].upper()}{reason[1:]}."


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))

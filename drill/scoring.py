"""Sets the issues of an incident against the answer that was fixed before the run."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from drill.kinds import Answer, Family, Signal
from drill.schedule import Incident

AIM = 0.95  # of the incidents, found with the right culprit
_OWN_ID = re.compile(r"r[0-9a-f]{12}")  # to which vLLM adds a prefix


@dataclass(frozen=True)
class Issue:
    """What the API says of an issue, since it was last resolved."""

    id: str
    service: str
    kind: str
    title: str
    workers: frozenset[str]  # all that it names
    layer: str  # of the sample that it opens on
    text: str  # likewise
    request_ids: frozenset[str]


@dataclass(frozen=True)
class Truth:
    """What the drill knows of an incident that has taken place."""

    replica: Set[str]  # the victim's workers
    culprits: Set[str]  # those of them that may be blamed
    touched: Set[str]  # the requests that can have met the fault


@dataclass(frozen=True)
class Score:
    """One incident's marks. The texts at its end each describe an issue."""

    found: bool = False
    right_culprit: bool = False
    right_cause: bool = False  # or layer
    requests_named: int = 0
    requests_touched: int = 0  # of those
    seconds: float | None = None
    title: str = ""
    extra: tuple[str, ...] = ()
    false: tuple[str, ...] = ()
    instead: str = ""  # of a miss: a true issue that came too late, or is of a less exact kind


def is_expected(incident: Incident, service: str, kind: str) -> bool:
    return service == incident.kind.service and kind in incident.answer.kinds


def score(
    incident: Incident, truth: Truth, issues: Sequence[Issue], seconds: Mapping[str, float]
) -> Score:
    """`seconds` has the time to each issue that came while the fault lasted, by its id.

    The first expected issue that names the victim is judged. To name another worker too is wrong.
    """
    kinds = {*incident.answer.kinds, *_also_true(incident)}
    true = [one for one in issues if one.kind in kinds and one.workers & truth.replica]
    false = tuple(describe(one) for one in issues if one not in true)
    # An issue that is shared with a sound replica is a false alarm for that one.
    false += tuple(
        f"{describe(one)}, on a sound replica too" for one in true if one.workers - truth.replica
    )
    timely = [one for one in true if one.id in seconds and one.kind in incident.answer.kinds]
    if not timely:
        instead, *extra = [describe(one) for one in true] or [""]
        return Score(extra=tuple(extra), false=false, instead=instead)
    first = min(timely, key=lambda one: seconds[one.id])
    named = {found[0] if (found := _OWN_ID.search(one)) else one for one in first.request_ids}
    return Score(
        found=True,
        right_culprit=first.workers <= truth.culprits,
        right_cause=_explains(first, incident.answer),
        requests_named=len(named),
        requests_touched=len(named & truth.touched),
        seconds=round(seconds[first.id], 1),
        title=first.title,
        extra=tuple(describe(one) for one in true if one is not first),
        false=false,
    )


def describe(issue: Issue) -> str:
    return f"{issue.kind} in {issue.service}: {issue.title}"


def _also_true(incident: Incident) -> set[str]:
    """The other kinds of issue that are true of the victim, and so one too many but not false."""
    kind = incident.kind
    match kind.family:
        case Family.FAILED if kind.is_fatal:
            return {"error", "crash"}
        case Family.NON_FINITE:
            return {"tensor", "canary", "output"}
        # Neither a broken sampler nor a low bit of a weight shows in the layers.
        case Family.WRONG if not {"output", "weights"} & set(incident.answer.kinds):
            return {"canary", "divergence", "output"}
        case Family.HUNG if isinstance(incident.fault, Signal):  # Only then is a process silent.
            return {"stuck", "vanished"}
    return set()


def _explains(issue: Issue, answer: Answer) -> bool:
    if answer.layer:
        return f"{issue.layer}.".startswith(f"{answer.layer}.")
    return answer.cause in issue.text

"""Sets the issues of an incident against the answer that was fixed before the run."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from drill.kinds import Answer, Family
from drill.schedule import Incident

AIM = 0.95  # of the incidents, found with the right culprit
# What else is true of the victim. Such an issue is one too many, and any other is false.
_ALSO_TRUE = {
    Family.FAILED: {"error", "crash"},
    Family.NON_FINITE: {"tensor", "canary", "output"},
    Family.WRONG: {"canary", "divergence", "output"},
    Family.SLOW: set(),
    Family.HUNG: {"stuck", "vanished"},
}
_OWN_ID = re.compile(r"r[0-9a-f]{12}")  # to which vLLM adds a prefix


@dataclass(frozen=True)
class Issue:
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
    touched: Set[str]  # the requests that met the fault


@dataclass(frozen=True)
class Score:
    found: bool = False
    right_culprit: bool = False
    right_cause: bool = False  # or layer
    requests_named: int = 0
    requests_touched: int = 0  # of those
    seconds: float | None = None
    title: str = ""
    extra: tuple[str, ...] = ()
    false: tuple[str, ...] = ()


def is_expected(incident: Incident, service: str, kind: str) -> bool:
    return service == incident.kind.service and kind in incident.answer.kinds


def score(
    incident: Incident, truth: Truth, issues: Sequence[Issue], seconds: Mapping[str, float]
) -> Score:
    """`seconds` has the time to each issue that came while the fault lasted, by its id.

    The first expected issue that names the victim is judged. To name another worker too is wrong.
    """
    kinds = {*incident.answer.kinds, *_ALSO_TRUE[incident.kind.family]}
    true = [one for one in issues if one.kind in kinds and one.workers & truth.replica]
    false = tuple(describe(one) for one in issues if one not in true)
    # An issue that is shared with a sound replica is a false alarm for that one.
    false += tuple(
        f"{describe(one)}, on a sound replica too" for one in true if one.workers - truth.replica
    )
    timely = [one for one in true if one.id in seconds and one.kind in incident.answer.kinds]
    if not timely:
        return Score(extra=tuple(map(describe, true)), false=false)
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


def _explains(issue: Issue, answer: Answer) -> bool:
    if answer.layer:
        return f"{issue.layer}.".startswith(f"{answer.layer}.")
    return answer.cause in issue.text

"""Issues as gauges: how many there are, and the latest ones, for alerts that link to them."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import Metric

from tensortap_collector.metrics.families import Point, gauge, shortened, total
from tensortap_collector.store.issue_parts import IssueState, IssueStatus

_LISTED = 20  # of each kind, so that a flood of errors hides no tensor issue


def of_issues(states: Mapping[str, IssueState], public_url: str | None) -> Iterator[Metric]:
    latest = sorted(states.items(), key=lambda pair: -pair[1].last_seen)
    yield total(
        "tensortap_issues",
        "Issues held.",
        ["service", "kind", "status"],
        (((state.head.service, state.head.kind, state.status), 1) for _, state in latest),
        fixed=2,
    )
    listed: Counter[str] = Counter()
    points: list[Point] = []
    for issue_id, state in latest:
        head = state.head
        if state.status in (IssueStatus.OPEN, IssueStatus.REGRESSED):
            listed[head.kind] += 1
            if listed[head.kind] <= _LISTED:
                labels = shortened((head.service, head.kind, state.status, issue_id, head.title))
                url = f"{public_url}/issues/{issue_id}" if public_url else ""
                points.append(((*labels, url), state.last_seen / 1e6))
    yield gauge(
        "tensortap_issue_last_seen_timestamp_seconds",
        "When each of the latest open or regressed issues last occurred.",
        ["service", "kind", "status", "issue", "title", "url"],
        points,
    )

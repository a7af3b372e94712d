"""Folds a batch's findings into one update for each issue."""

import dataclasses
import heapq
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable

import xxhash

from tensortap_collector.analyze import grouping
from tensortap_collector.analyze.facts import Finding, IssueFacts
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.stored_pb2 import IssueHead, Occurrence, Worker

MINUTE = 60_000_000
RECENT_SAMPLES = 5
MAX_ISSUES_PER_BATCH = 2_000  # bounds the time for which one batch holds Redis
MAX_FINDINGS = 50_000  # each takes kilobytes, though its record may be a few bytes


class TooManyErrors(Exception):
    def __init__(self) -> None:
        super().__init__(f"a request holds at most {MAX_FINDINGS:,} errors; send smaller batches")


def check_count(findings: int) -> None:
    if findings > MAX_FINDINGS:
        raise TooManyErrors


def fold(findings: Iterable[Finding]) -> list[IssueFacts]:
    groups: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        if len(groups) >= MAX_ISSUES_PER_BATCH and finding.issue_id not in groups:
            finding = dataclasses.replace(
                finding,
                issue_id=grouping.overflow_issue_id(finding.worker.service),
                kind=IssueKind.ERROR,
                title="Too many distinct errors in one batch",
                grouped_by=f"the batch had more than {MAX_ISSUES_PER_BATCH:,} distinct issues",
            )
        groups[finding.issue_id].append(finding)
    return [_summarise(group) for group in groups.values()]


def _summarise(group: list[Finding]) -> IssueFacts:
    times = [finding.occurrence.time_unix_micro for finding in group]
    orders = [(-finding.specificity, time) for finding, time in zip(group, times, strict=True)]
    first = min(orders)
    best = min((f for f, order in zip(group, orders, strict=True) if order == first), key=_rank)
    # A finding that counts for nothing repeats a failure which has been counted.
    counted = [finding for finding in group if finding.count]
    recent = heapq.nlargest(RECENT_SAMPLES, counted, key=lambda f: f.occurrence.time_unix_micro)
    minutes: Counter[int] = Counter()
    for finding in counted:
        minutes[finding.occurrence.time_unix_micro // MINUTE] += finding.count
    return IssueFacts(
        id=best.issue_id,
        count=sum(finding.count for finding in group),
        first_seen=min(*times, *(f.first_time or times[0] for f in group)),
        last_seen=max(times),
        rank=_rank(best),
        head=IssueHead(
            title=best.title,
            kind=best.kind,
            service=best.worker.service,
            grouped_by=best.grouped_by,
        ),
        best=_sample(best),
        recent=[_sample(finding) for finding in recent],
        breakdowns=_breakdowns(counted),
        workers={finding.worker.id for finding in counted},
        requests={request_id for finding in group for request_id in finding.requests},
        minutes=minutes,
        findings=group,
    )


def _sample(finding: Finding) -> Occurrence:
    if finding.count <= 1 and not finding.tensor:
        return finding.occurrence
    sample = Occurrence(count=finding.count if finding.count > 1 else 0, tensor=finding.tensor)
    sample.MergeFrom(finding.occurrence)
    return sample


def _rank(finding: Finding) -> bytes:
    """A total order, so that any order of arrival picks the same: most specific, then earliest."""
    return struct.pack(
        ">BQQ",
        255 - min(finding.specificity, 255),
        finding.occurrence.time_unix_micro,
        xxhash.xxh3_64_intdigest(finding.occurrence.SerializeToString()),
    )


def worker_dimensions(worker: Worker) -> tuple[tuple[str, str], ...]:
    """What a worker is counted under, in an issue's breakdowns and in the fleet's worker counts."""
    return (
        ("worker", worker.id),
        ("host", worker.host),
        ("gpu", worker.gpu),
        ("gpu_model", worker.gpu_model),
        ("gpu_driver", worker.gpu_driver),
        ("rank", worker.rank),
        ("service_version", worker.service_version),
    )


def _breakdowns(findings: list[Finding]) -> Counter[tuple[str, str]]:
    # Those of one resource share its Worker, so few findings differ in what they count under.
    alike: dict[tuple[int, str, str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        tensor = finding.tensor or finding.occurrence.anomaly.tensor
        node = finding.occurrence.error_status.node_name
        alike[id(finding.worker), finding.model_version, tensor, node].append(finding)
    breakdowns: Counter[tuple[str, str]] = Counter()
    for (_, version, tensor, node), group in alike.items():
        count = sum(finding.count for finding in group)
        own = (("model_version", version), ("tensor", tensor), ("node", node))
        for pair in (*worker_dimensions(group[0].worker), *own):
            if pair[1]:
                breakdowns[pair] += count
    return breakdowns

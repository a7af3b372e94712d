"""The routes about requests: their list, and all that is known of one.

`slowest` searches by the longest single part, so it can miss a request that is long only as the sum
of several short ones.
"""

import asyncio
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from itertools import islice
from typing import Any

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze import requests as analysis
from tensortap_collector.analyze import values
from tensortap_collector.analyze.facts import (
    UNATTRIBUTED,
    RequestPart,
    Sender,
)
from tensortap_collector.analyze.replicas import readable_name
from tensortap_collector.formats import counted
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.query import records, shapes, timeline
from tensortap_collector.query.issues import issue_shape
from tensortap_collector.query.params import BadParameter, Json, NotFound, Parameters, route
from tensortap_collector.query.records import FoundLog
from tensortap_collector.query.request_outcomes import (
    MAX_WORKERS,
    SILENCE,
    SLACK,
    Activity,
    Outcome,
    Summary,
    Verdicts,
    works_for,
)
from tensortap_collector.query.shapes import hex_id, timestamp
from tensortap_collector.store import Store
from tensortap_collector.store.batches import Selector, StoredBatch
from tensortap_collector.store.fleet import SeenWorker
from tensortap_collector.store.issue_parts import Issue, IssueStatus
from tensortap_collector.store.requests import (
    END_OF_TIME,
    MAX_TRACES,
    Losses,
    RequestFilter,
    RequestHistory,
    SearchLimitReached,
    Seen,
)
from tensortap_proto import request_records as wire
from tensortap_proto.request_records import NO_QUALITY, UNKNOWN, Quality, Shape
from tensortap_proto.stalls import CAUSES, DESCRIPTIONS

FILTERS = ("service", "worker", "since", "until", "outcome", "sort")
ORDERS = ("recent", "slowest")

_MAX_LOGS = 200
_MAX_EARLY_ERRORS = 50  # records from before those
_MAX_ISSUES = 100  # of a request, and of its workers
_MAX_EXAMINED = 5000  # requests, in a list that rules many out by their outcome


class _AnyText(PathConvertor):
    regex = "(?s:.*)"  # Starlette's `path` stops at a line break.


register_url_convertor("any_text", _AnyText())
ID_IN_PATH = "{id:any_text}"


def routes(store: Store) -> list[Route]:
    return [route(store, "requests", _list), route(store, f"requests/{ID_IN_PATH}", _read)]


async def _list(store: Store, request: Request) -> Json:
    """Requests, with `sort` as `recent` or `slowest`. Go further back with `until`.

    requests: `id`, `outcome`, `services`, `models`, `workers`, `start`, `end`, `duration_seconds`,
        `queue_seconds`, `first_token_seconds`, `input_tokens`, `output_tokens`, `cached_tokens`,
        `preemptions`, `finish_reason`, `steps`, `batch_size` (`mean`, `max`), `trace_ids`,
        `first_issue`.
    requests.answer: `shape`, `excused`, `loop_tokens`, `loop_period`, `entropy`, `entropy_samples`,
        `drafted_tokens`, `acceptance`.
    more, notes: whether `limit` cut the list, and what may be missing.
    """
    given = Parameters(request, *FILTERS, "limit")
    return await listing(store, given, given.limit())


async def _read(store: Store, request: Request) -> Json:
    """One request, with these fields too. A 404 has a `reason`, `expired` or `unknown`.

    verdict, notes, ids, logs: its outcome in words, what may be missing, its other ids, and its log
        records.
    by_worker: `worker`, `name`, `service`, `rank`, `host`, `gpu`, `state`, `running`, its times
        there, and `timeline` (`phases`, `first_tokens`, `failures`, with `at`, `seconds`,
        `issue_id`).
    issues: its own failures, each with `request` (`time`, `worker`, `trace_id`, `attributed`).
    worker_issues: other issues that its replicas had then, each with `on_workers`.
    stalls: lost time, with `worker`, `description`, `seconds` and `cause` (`compilation`, `gc`,
        `cpu_starved`, `cpu_throttled`, `gil`, `preempted`).
    """
    Parameters(request)
    return await describe(store, request.path_params["id"])


async def listing(store: Store, given: Parameters, limit: int) -> Json:
    """The answer of `GET requests`."""
    if (order := given.text("sort") or "recent") not in ORDERS:
        raise BadParameter(f"sort must be one of {', '.join(ORDERS)}")
    outcomes = given.choices("outcome", list(Outcome))
    flags = wire.FAILED if outcomes == {Outcome.FAILED} else 0
    if outcomes and outcomes <= {Outcome.RUNNING, Outcome.INTERRUPTED}:
        flags = wire.RUNNING | wire.UNFINISHED
    wanted = RequestFilter(
        service=given.text("service"),
        worker=given.text("worker"),
        since=given.since(),
        until=given.since("until") if given.text("until") else END_OF_TIME,
        flags=flags,
    )
    losses = await store.requests.losses(wanted.since)
    verdicts, by_duration = Verdicts(store, losses), order == "slowest"
    found: list[tuple[Summary, Outcome]] = []
    examined, notes = 0, list(_list_notes(losses, wanted))

    def rank(request: Summary) -> int:
        return (request.end - request.start) * request.is_timed if by_duration else request.end

    try:
        async with aclosing(store.requests.search(wanted, by_duration=by_duration)) as search:
            async for histories, best_left in search:
                for summary in (Summary(one) for one in histories if one.parts):
                    outcome, _ = await verdicts.of(summary)
                    if not outcomes or outcome in outcomes:
                        found.append((summary, outcome))
                # A storm's summary or a late log brings up requests that ended long before it.
                if sum(rank(summary) >= best_left for summary, _ in found) > limit:
                    break
                if (examined := examined + len(histories)) >= _MAX_EXAMINED:
                    raise SearchLimitReached
    except SearchLimitReached:
        notes.append("The search stopped early: narrow it by service, worker or time")
    found.sort(key=lambda one: -rank(one[0]))
    first_issues = [_first_issue(summary) for summary, _ in found[:limit]]
    issues = await asyncio.gather(*map(store.issues.get, set(filter(None, first_issues))))
    named = {one.id: {"id": one.id, "title": one.state.head.title} for one in issues if one}
    shaped = [
        {**_shape(*one), "first_issue": named.get(issue_id)}
        for one, issue_id in zip(found, first_issues, strict=False)
    ]
    return {"requests": shaped, "more": len(found) > limit, "notes": notes}


def _first_issue(request: Summary) -> str:
    return next((part.issue_id for _, part in request.parts if part.issue_id), "")


def _list_notes(losses: Losses, wanted: RequestFilter) -> Iterator[str]:
    dropped = sum(
        gap.requests
        for gap in losses.gaps
        if wanted.service in (None, gap.sender.service)
        and wanted.worker in (None, gap.sender.worker)
        and gap.start <= wanted.until
        and wanted.since <= gap.end
    )
    if dropped:
        yield f"Bounds dropped the ids or records of {counted(dropped, 'request')}"
    if 0 < wanted.since < losses.expired_until:
        yield f"Requests from before {timestamp(losses.expired_until)} may have expired"


async def describe(store: Store, request_id: str) -> Json:
    """The answer of `GET requests/{id}`. Raises NotFound."""
    if not request_id:
        raise BadParameter("a request id must not be empty")
    history = await store.requests.history(request_id)
    if not history.parts:
        raise _missing(history, await store.requests.losses(0))
    request = Summary(history)
    losses, (issues, unlinked), (logs, log_notes) = await asyncio.gather(
        store.requests.losses(request.start - SLACK),
        _issues(store, request),
        _logs(store, request),
    )
    verdicts = Verdicts(store, losses)
    seen = await asyncio.gather(
        *(verdicts.worker(v.sender) for v in request.activities[:MAX_WORKERS])
    )
    outcome, verdict = await verdicts.of(request)
    fellows = await _fellows(store, verdicts, [one for one in seen if one and one.worker.replica])
    own = {one["id"] for one in issues}
    others, has_more_issues = await _worker_issues(store, request, fellows, own)
    notes = verdicts.doubts(request)
    if outcome is Outcome.FAILED and not issues:
        why = "has expired" if unlinked else "has not arrived, or does not name it"
        notes.append(f"The issue of its failure {why}")
    notes += log_notes
    if len({part.issue_id for _, part in request.parts} - {""}) > _MAX_ISSUES:
        notes.append(f"These are the first {_MAX_ISSUES} of its own issues")
    if len(request.activities) > MAX_WORKERS:
        notes.append(f"Only its first {MAX_WORKERS} workers' states and issues were looked up")
    if has_more_issues:
        notes.append(f"Only the latest {_MAX_ISSUES} of its workers' other issues were read")
    for one in seen:
        if one and one.latest and (dropped := one.latest.heartbeat.dropped):
            lost = f"{one.worker.id} has dropped {counted(dropped, 'record')} since it started"
            notes.append(f"{lost}, so some of this request's may be missing")
    described = dict(zip(request.activities, seen, strict=False))
    lanes = timeline.lanes(request.by_worker, request.start)
    return {
        **_shape(request, outcome),
        "verdict": verdict,
        "notes": notes,
        "ids": sorted({part.id for _, part in request.parts if part.id}),
        "by_worker": [
            {**_activity(one, described.get(one)), "timeline": lanes[one.sender]}
            for one in request.activities
        ],
        "stalls": _stalls(request),
        "issues": issues,
        "worker_issues": others,
        "logs": [shapes.log(one) for one in logs],
    }


def _stalls(request: Summary) -> list[Json]:
    """By worker and cause, the longest first. Ranks may stall at once, so they do not add up."""
    lost: Counter[tuple[str, int]] = Counter()
    for sender, part in request.parts:
        for cause, micros in part.stalls:
            lost[sender.worker, cause] += micros
    return [
        {
            "worker": worker,
            "cause": CAUSES[cause],
            "description": DESCRIPTIONS[CAUSES[cause]],
            "seconds": micros / 1e6,
        }
        for (worker, cause), micros in lost.most_common()
    ]


def _missing(history: RequestHistory, losses: Losses) -> NotFound:
    if history.expired:
        return NotFound("this request's records have expired", reason="expired")
    return NotFound(why_unknown(losses), reason="unknown")


def why_unknown(losses: Losses) -> str:
    causes = ["its worker may not have sent it yet, or may have lost it"]
    if losses.expired_until:
        causes.append(f"it may be from before {timestamp(losses.expired_until)}")
    if dropped := sum(gap.requests for gap in losses.gaps):
        causes.append(f"it may be among {counted(dropped, 'request')} that bounds dropped")
    return f"no request with this id is known: {', or '.join(causes)}"


async def _issues(store: Store, request: Summary) -> tuple[list[Json], bool]:
    """Its own failures in the order that it met them, and whether any one's issue is gone."""
    first: dict[str, Seen] = {}
    for seen in request.parts:
        if seen.part.issue_id:
            first.setdefault(seen.part.issue_id, seen)
    ids = list(first)[:_MAX_ISSUES]
    found = [one for one in await asyncio.gather(*map(store.issues.get, ids)) if one]
    return [_failure(one, *first[one.id]) for one in found], len(found) < len(ids)


def _failure(issue: Issue, sender: Sender, part: RequestPart) -> Json:
    met = {
        "time": timestamp(part.end),
        "worker": sender.worker,
        "trace_id": hex_id(part.trace_id),
        "attributed": not part.flags & UNATTRIBUTED,
    }
    return {**issue_shape(issue), "request": met}


async def _fellows(store: Store, verdicts: Verdicts, seen: Sequence[SeenWorker]) -> list[Sender]:
    """The ranks and cores of these workers' replicas."""
    if not (names := {one.worker.replica for one in seen}):
        return []
    named = (one.worker for one in await store.workers_named(names, ()))
    senders = [Sender(one.service, one.id, one.rank) for one in named if one.replica in names]
    found = await asyncio.gather(*map(verdicts.worker, senders[:MAX_WORKERS]))
    return [
        sender
        for sender, other in zip(senders, found, strict=False)
        if other and other.latest and any(works_for(other.latest, one) for one in seen)
    ]


async def _worker_issues(
    store: Store, request: Summary, fellows: Sequence[Sender], own: set[str]
) -> tuple[list[Json], bool]:
    """The other issues that were open on its workers then, and whether there may be more."""
    workers: dict[str, list[str]] = defaultdict(list)
    for sender in (*(one.sender for one in request.activities[:MAX_WORKERS]), *fellows):
        workers[sender.service].append(sender.worker)
    # One that has not ended goes on after its latest record.
    until = request.end + (SILENCE if any(v.is_running for v in request.activities) else SLACK)
    others = [
        one
        for service in filter(None, workers)
        for one in await store.issues.by_worker.of_workers(service, _distinct(workers[service]))
        if one.id not in own
        and not (one.state.status is IssueStatus.RESOLVED and one.state.status_at < request.start)
        # A share holds only its latest time, which is also its first if it has one occurrence.
        and any(share.total > 1 or share.last_seen <= until for share in one.shares.values())
    ]
    issues = await asyncio.gather(*(store.issues.get(one.id) for one in others[:_MAX_ISSUES]))
    found = [
        {**issue_shape(issue), "on_workers": sorted(one.shares)}
        for one, issue in zip(others, issues, strict=False)
        if issue and issue.first_seen <= until
    ]
    return found, len(others) > _MAX_ISSUES


async def _logs(store: Store, request: Summary) -> tuple[list[FoundLog], list[str]]:
    """The last records with its id or in its traces, after its first errors, and notes on cuts."""
    ids = {part.id for _, part in request.parts if part.id}
    own = set(request.history.own_traces())
    traces = dict.fromkeys([*request.trace_ids(), *(part.trace_id for _, part in request.parts)])
    keys = [*islice(filter(None, traces), MAX_TRACES), *set(map(analysis.log_key, ids))]
    first_errors: dict[tuple[str, bytes], FoundLog] = {}

    def belongs(found: FoundLog, record: LogRecord) -> bool:
        if named := analysis.ids_of_log(record):
            return not ids.isdisjoint(named)
        return record.trace_id in own or (
            any(record.trace_id) and request.start <= found.time <= request.end
        )

    def matches(key: bytes, batch: StoredBatch) -> Iterator[tuple[int, int, FoundLog]]:
        # A search by key reads every batch that has it, so the errors need no second search.
        nonlocal first_errors
        selector = Selector(trace_id=key if key in traces else b"")
        for moment, order, found in records.matching_logs(selector, None, batch):
            if belongs(found, record := found.record):
                if values.severity_of(record) >= values.ERROR:
                    first_errors[_identity(found)] = found
                yield moment, order, found
        by_time = sorted(first_errors.items(), key=lambda pair: pair[1].time)
        first_errors = dict(by_time[: _MAX_EARLY_ERRORS + 1])

    searches = (
        store.batches.search(
            Signal.LOGS,
            Selector(trace_id=key),
            functools.partial(matches, key),
            limit=_MAX_LOGS,
            after=None,
        )
        for key in keys
    )
    pages = await asyncio.gather(*searches)
    distinct = {_identity(one): one for page in pages for one in page.items[::-1]}
    last = sorted(distinct.values(), key=lambda one: one.time)[-_MAX_LOGS:]
    if len(distinct) <= _MAX_LOGS and not any(page.next for page in pages):
        return last, []
    shown = set(map(_identity, last))
    errors = [one for identity, one in first_errors.items() if identity not in shown]
    note = f"These are its last {_MAX_LOGS} log records"
    if len(errors) > _MAX_EARLY_ERRORS:
        note += f", and its first {_MAX_EARLY_ERRORS} errors"
    elif errors:
        note += f", and the {counted(len(errors), 'error')} before them"
    return [*errors[:_MAX_EARLY_ERRORS], *last], [note]


def _identity(log: FoundLog) -> tuple[str, bytes]:
    return log.worker.id, log.serialised


def _duration(of: Summary | Activity) -> float | None:
    return (of.end - of.start) / 1e6 if of.is_timed else None


def _shape(request: Summary, outcome: Outcome) -> Json:
    usage = {name: _known(value) for name, value in request.usage()._asdict().items()}
    queued, first_token = usage.pop("queue_micros"), usage.pop("first_token_micros")
    senders = [activity.sender for activity in request.activities]
    return {
        "id": request.history.id,
        "outcome": outcome,
        "services": _distinct(sender.service for sender in senders),
        "models": _distinct(part.model for _, part in request.parts),
        "workers": _distinct(sender.worker for sender in senders),
        "start": timestamp(request.start),
        "end": timestamp(request.end),
        "duration_seconds": _duration(request),
        "queue_seconds": queued and queued / 1e6,
        "first_token_seconds": first_token and first_token / 1e6,
        **usage,
        "answer": _answer(request.quality()),
        **_steps(request.replicas()),
        "trace_ids": [one.hex() for one in request.trace_ids()],
    }


def _answer(quality: Quality) -> Json | None:
    if quality == NO_QUALITY:
        return None
    samples, drafted = quality.entropy_samples, quality.drafted_tokens
    return {
        "shape": next((one.name.lower() for one in Shape if one and one == quality.shape), None),
        "excused": quality.is_excused,
        "loop_tokens": quality.loop_tokens,
        "loop_period": quality.loop_period or None,
        "entropy": round(quality.entropy_millis / samples / 1000, 3) if samples else None,
        "entropy_samples": samples,
        "drafted_tokens": drafted,
        "acceptance": round(quality.accepted_tokens / drafted, 3) if drafted else None,
    }


def _activity(activity: Activity, seen: SeenWorker | None) -> Json:
    place: Mapping[str, object] = dict.fromkeys(("host", "gpu"))
    return {
        **{name: value or None for name, value in activity.sender._asdict().items()},
        **(shapes.texts(seen.worker, *place) if seen else place),
        "name": readable_name(seen.worker) if seen else activity.sender.worker,
        "state": seen and seen.latest and seen.latest.header.state.name.lower(),
        "start": timestamp(activity.start),
        "end": timestamp(activity.end),
        "duration_seconds": _duration(activity),
        "running": activity.is_running,
        **_steps([activity]),
    }


def _steps(activities: Sequence[Activity]) -> Json:
    if not (steps := sum(activity.steps for activity in activities)):
        return {"steps": 0, "batch_size": None}
    mean = sum(activity.batch_sum for activity in activities) / steps
    largest = max(activity.largest_batch for activity in activities)
    return {"steps": steps, "batch_size": {"mean": round(mean, 2), "max": largest}}


def _known(value: int | str) -> Any:
    return None if value == "" or (isinstance(value, int) and value <= UNKNOWN) else value


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, names)))

"""Finds what a pasted id stands for: a request, trace, issue, worker, replica, host, pod or GPU."""

import asyncio
import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze.replicas import readable_name
from tensortap_collector.formats import ONLY_LOGS, counted, stamp
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.query import records, requests
from tensortap_collector.query.params import BadParameter, Json, NotFound, Parameters, route
from tensortap_collector.store import Store
from tensortap_collector.store.batches import Selector
from tensortap_collector.store.directory import Candidate
from tensortap_collector.store.issues import IssueFilter

_MOST = 50

# What comes along when an id is copied from a log line, JSON, a header or a chat message.
_AROUND = " \t\r\n\xa0\u200b\ufeff\"'`\u2018\u2019\u201c\u201d<>()[]{},;."
_LABEL = re.compile(r"""(?i)^(?:[\w.-]*id|traceparent|worker|replica|host|pod|gpu)["']?\s*[:=]""")
_TRACEPARENT = re.compile(r"(?i)\b[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}\b")
_TRACE = re.compile("(?:0x)?([0-9a-f]{32})")
_ISSUE = re.compile("[0-9a-f]{6,16}")
_GPU = re.compile("(?:gpu-|mig-)?([0-9a-f]{8}[0-9a-f-]*)")  # a UUID, or its start


class Match(NamedTuple):
    kind: str
    id: str
    service: str | None = None
    about: str = ""


def routes(store: Store) -> list[Route]:
    return [route(store, "find", _find)]


async def _find(store: Store, request: Request) -> Json:
    """What a pasted id stands for: `matches` (`kind`, `id`, `service`, `about`), and `more` if some
    were left out.
    """
    return await answer(store, Parameters(request, "id").text("id") or "")


async def answer(store: Store, pasted: str) -> Json:
    """The answer of `GET find`. Raises NotFound."""
    if not (tried := spellings(pasted)):
        raise BadParameter("id must not be empty")
    uuids = {gpu[1] for text in tried if (gpu := _GPU.fullmatch(text.lower()))}
    replicas = (text.rpartition("/")[0] for text in tried if "/" in text)  # as in llm-3/rank-1
    members = await store.workers_named({*tried, *replicas} - {""}, uuids)
    for text in tried:
        # A request's id can look like any other, so every kind is asked.
        stored = await asyncio.gather(*(ask(store, text) for ask in (_request, _trace, _issues)))
        found = [*(one for some in stored for one in some), *_in_fleet(members, text.casefold())]
        if found:
            matches = [one._asdict() for one in found[:_MOST]]
            return {"id": text, "matches": matches, "more": len(found) > _MOST}
    if _TRACEPARENT.search(pasted):
        raise NotFound("its trace is not held; it may be unsampled, or past the retention window")
    reason = requests.why_unknown(await store.requests.losses(0))
    raise NotFound(f"no trace, issue, worker, replica, host or GPU has this id, and {reason}")


def spellings(pasted: str) -> list[str]:
    """The most literal first, since a request's id may itself have quotes or spaces."""
    if not pasted.strip():
        return []
    bare = pasted.strip(_AROUND)
    found = [pasted, pasted.strip(), bare, _LABEL.sub("", bare).strip(_AROUND)]
    return list(dict.fromkeys(filter(None, [*found, *_TRACEPARENT.findall(pasted)[:1]])))


async def _request(store: Store, text: str) -> list[Match]:
    history = await store.requests.history(text)
    if not history.parts:
        return [Match("request", text, about="expired")] if history.expired else []
    sender, part = history.in_order()[0]
    about = f"began {stamp(part.start)} on {sender.worker}"
    return [Match("request", text, sender.service or None, about)]


async def _trace(store: Store, text: str) -> list[Match]:
    if not (digits := _TRACE.fullmatch(text.lower().replace("-", ""))):
        return []
    trace_id = bytes.fromhex(digits[1])
    async with contextlib.aclosing(store.batches.of_trace(trace_id)) as batches:
        if await anext(batches, None):
            return [Match("trace", digits[1])]
    # A trace that was not sampled still leads to its requests and its logs.
    selector = Selector(trace_id=trace_id)
    is_its = functools.partial(records.matching_logs, selector, None)
    logs = await store.batches.search(Signal.LOGS, selector, is_its, limit=1, after=None)
    named = {
        part.id: Match("request", part.id, sender.service, "in this trace, which has no spans here")
        for sender, part in await store.requests.in_trace(trace_id)
        if part.id and part.id != text
    }
    return [*named.values(), *(Match("trace", digits[1], about=ONLY_LOGS) for _ in logs.items)]


async def _issues(store: Store, text: str) -> list[Match]:
    if not _ISSUE.fullmatch(prefix := text.lower()):
        return []
    # The filter also takes those that have these digits in their titles.
    page = await store.issues.page(IssueFilter(words=[prefix]), limit=4 * _MOST, after=None)
    heads = ((one.id, one.state.head) for one in page.items if one.id.startswith(prefix))
    return [Match("issue", key, head.service, head.title) for key, head in heads]


def _in_fleet(members: Sequence[Candidate], name: str) -> Iterator[Match]:
    """`name` is casefolded."""
    uuid = _GPU.fullmatch(name)
    places: dict[Match, list[Candidate]] = defaultdict(list)
    for member in members:
        worker = member.worker
        if name in (worker.id.casefold(), readable_name(worker).casefold(), worker.pid):
            yield Match("worker", worker.id, worker.service, worker.host and f"on {worker.host}")
        if name == worker.replica.casefold():
            places[Match("replica", worker.replica, worker.service)].append(member)
        if name == worker.host.casefold():
            places[Match("host", worker.host)].append(member)
        elif name == worker.pod.casefold():  # A pod's host name is usually its own name.
            places[Match("pod", worker.pod)].append(member)
        for gpu in sorted(member.gpus):
            if name == (own := gpu.casefold()) or (
                uuid and own.removeprefix("gpu-").removeprefix("mig-").startswith(uuid[1])
            ):
                places[Match("gpu", gpu)].append(member)
    for place, there in places.items():
        hosts = {one.worker.host for one in there} - {"", place.id}
        where = f" on {hosts.pop()}" if len(hosts) == 1 else ""
        yield place._replace(about=counted(len(there), "worker") + where)

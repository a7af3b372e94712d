"""The list of replicas: its marks, its orders, its search and its route."""

import asyncio
import functools
import json
import re
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.query import replicas
from tensortap_collector.query.fleet import FleetWorker, Lifetimes, WorkerList
from tensortap_collector.query.params import PAGING, BadParameter, Json, Parameters, listed, route
from tensortap_collector.query.replicas import HEALTHS, MARKS, FleetReplica
from tensortap_collector.store import Store
from tensortap_collector.store.shard import Page
from tensortap_proto.issue_kinds import IssueKind

_LIFETIMES: Lifetimes = ((1000, 5),)
_MOST = 2**31  # from which a figure is taken, so that the largest sorts first
_XID = re.compile(r"\bxid[\s:=-]*(\d+)\b")


def _by_health(one: FleetReplica) -> tuple[int, ...]:
    """What failed long ago stays listed for a day, and must not bury what is wrong now."""
    codes = {reason.code for reason in one.reasons} - {"no_heartbeats"}
    if one.health == "stopped" or (codes and not one.is_present):
        return 1, HEALTHS.index(one.health)
    health = HEALTHS.index(one.health if codes else "healthy")
    unmarked = (mark not in one.marks for mark in ("issues", "dropping", "impaired"))
    return 0, health, codes <= {IssueKind.ERROR}, *unmarked, one.health == "unknown"


# Each gives a replica's rank, the lowest first. Ties go by service and id.
SORTS: Mapping[str, Callable[[FleetReplica], tuple[int, ...]]] = {
    "health": _by_health,
    "issues": lambda one: (_MOST - len(one.issues),),
    "temperature": lambda one: (_MOST - min(one.hottest or 0, _MOST),),
    "step_time": lambda one: (_MOST - min(round((one.step_time_ratio or 0) * 1000), _MOST),),
    "name": lambda one: (),
}


class ReplicaList:
    """Works out the replicas' health, again only when `WorkerList` has read the fleet again."""

    def __init__(self, store: Store, workers: WorkerList) -> None:
        self._store, self._workers = store, workers
        self._judging = asyncio.Lock()
        self._everyone: Sequence[FleetWorker] = ()
        self._replicas: Sequence[FleetReplica] = ()

    async def read(self) -> tuple[Sequence[FleetWorker], Sequence[FleetReplica]]:
        async with self._judging:
            everyone = await self._workers.members(_LIFETIMES)
            if everyone is not self._everyone:
                self._replicas = await replicas.read(self._store, everyone, None)
                self._everyone = everyone
            return everyone, self._replicas


def choose(found: Iterable[FleetReplica], given: Parameters) -> list[FleetReplica]:
    """By `service`, `replica`, `health` and `mark`."""
    service, wanted = given.text("service"), given.text("replica")
    healths, marks = given.choices("health", HEALTHS), given.choices("mark", MARKS)
    return [
        one
        for one in found
        if service in (None, one.service) and wanted in (None, one.id)
        if (not healths or one.health in healths) and (not marks or marks & one.marks)
    ]


def order(given: Parameters, default: str) -> Callable[[FleetReplica], tuple[int, ...]]:
    if (name := given.text("sort") or default) not in SORTS:
        raise BadParameter(f"sort must be one of {', '.join(SORTS)}")
    return SORTS[name]


def search(members: Sequence[FleetWorker], text: str) -> list[FleetWorker]:
    """Those with every term. A term that is some worker's whole value matches only as a whole.

    So gpu-1 does not find gpu-17, and nor does "Xid 48" find worker-0048 or Xid 480.
    """
    text = text.casefold()
    terms = [f"\nxid {code}\n" for code in _XID.findall(text)]
    for word in _XID.sub(" ", text).split():
        whole = f"\n{word}\n"
        terms.append(whole if any(whole in one.words for one in members) else word)
    return [one for one in members if all(term in one.words for term in terms)]


def routes(store: Store) -> list[Route]:
    everyone = ReplicaList(store, WorkerList(store))
    return [route(store, "replicas", functools.partial(_replicas, everyone))]


async def _replicas(everyone: ReplicaList, store: Store, request: Request) -> Json:
    """The replicas and their health. Only `sort=name` keeps its order between pages.

    replicas: `id`, `service`, `health`, `marks`, `step_time_ratio`, `hottest_celsius`,
        `open_issues`, `issues`, `workers`, `members`, `hosts`, `pods`, `models`, `checks`,
        `last_seen`.
    replicas.reasons: `code`, `text`, `worker`, `issue`, the worst first.
    reasons.code: an issue's kind, or `left`, `slow_version`, `gpu_thermal`, `gpu_power_limit`,
        `gpu_power_brake`, `gpu_hardware_slowdown`, `gpu_clock`, `gpu_pcie`, `gpu_nvlink`,
        `gpu_fault`, `gpu_hot`, `unreachable`, `no_heartbeats`, `starting`.
    replicas.culprits: `worker`, `rank`, `host`, `pod`, `gpu`, `reason`, and whether to `drain` it.
    """
    filters = ("service", "replica", "health", "mark", "host", "gpu", "q")
    given = Parameters(request, *filters, "sort", *PAGING)
    host, gpu, rank = given.text("host"), given.text("gpu"), order(given, "name")
    limit, after = given.limit(), given.cursor() or b""
    members, judged = await everyone.read()
    matching = set(map(id, search(members, given.text("q") or "")))

    def position(one: FleetReplica) -> bytes:
        figures = b"".join(struct.pack(">I", figure) for figure in rank(one))
        return figures + json.dumps([one.service, one.id]).encode()

    found = {
        position(one): one
        for one in choose(judged, given)
        if one.runs_on(host, gpu) and any(id(each) in matching for each in one.everyone)
    }
    page = Page.first([(at, found[at]) for at in sorted(found) if at > after], limit)
    return listed("replicas", page, replicas.shape)

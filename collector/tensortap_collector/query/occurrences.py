"""Finds the occurrence in which a request met an issue, and the GPU of an occurrence."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensortap_collector.store import Store
from tensortap_collector.store.issues import IssueDetails
from tensortap_proto.fleet_pb2 import Gpu
from tensortap_proto.stored_pb2 import FailedRequest, Occurrence


@dataclass(frozen=True, slots=True)
class RequestMatch:
    """A request's part in an issue: its failure and its occurrence, as far as they are kept."""

    request_id: str
    failure: FailedRequest | None  # from the request's own record
    sample: Occurrence | None  # None if its occurrence was not kept


async def match_request(store: Store, details: IssueDetails, request_id: str) -> RequestMatch:
    failure = await store.issues.failure(details.issue.id, request_id)
    found = [one for one in details.samples if request_id in one.request_ids]
    if failure and not found:  # It has several ids, or only a trace, or is past a sample's limit.
        found = [one for one in details.samples if _shows(one, failure)]
    return RequestMatch(request_id, failure, min(found, key=_time, default=None))


def _shows(sample: Occurrence, failure: FailedRequest) -> bool:
    """Equal times alone do not tell, since some SDKs round them."""
    is_same = (sample.worker, sample.time_unix_micro) == (failure.worker, failure.time_unix_micro)
    return is_same and any(failure.trace_id) and sample.trace_id == failure.trace_id


def _time(sample: Occurrence) -> int:
    return sample.time_unix_micro


async def gpus_of(store: Store, details: IssueDetails, sample: Occurrence) -> Sequence[Gpu]:
    """The GPU that the occurrence names, or else those of its worker that may have had it."""
    service = details.issue.state.head.service
    seen = await store.fleet.workers(service=service, worker=sample.worker, limit=1, after=None)
    watched = {
        gpu.uuid: gpu for one in seen.items if one.latest for gpu in one.latest.heartbeat.gpus
    }
    if named := sample.last_steps.out_of_memory.gpu or sample.sender.gpu:
        uuids = [named]
    elif sample.HasField("sender"):
        uuids = list(watched)
    else:  # An earlier version kept the GPU only in the breakdowns.
        counted = details.breakdowns.get("gpu")
        had_it = [value for value, _ in counted.values] if counted else []
        own = list(filter(None, {*watched, *(one.worker.gpu for one in seen.items)}))
        uuids = had_it if details.issue.workers == 1 else [u for u in had_it if u in own]
        uuids = uuids or sorted(own)
    return [watched.get(uuid) or Gpu(uuid=uuid) for uuid in uuids]

"""Leads from a request's id to its issues, through the lookup segments of their batches."""

import asyncio
import base64
from collections.abc import Sequence

import xxhash

from tensortap_collector.analyze.facts import IssueFacts
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.store.shard import Shard
from tensortap_proto import request_ids
from tensortap_proto.stored_pb2 import FailedRequest

_MAX_PER_BATCH = 10_000  # bounds the time for which one batch holds Redis
_SEED = 1  # keeps request ids apart from trace ids


def entries(issues: Sequence[IssueFacts]) -> list[tuple[bytes, bytes, list[bytes]]]:
    """The two halves of each entry, and the hashes of the requests that lead to it."""
    found, room = [], _MAX_PER_BATCH
    for issue in issues:
        met: set[str] = set()
        for occurrence in (f.occurrence for f in issue.findings if f.occurrence.request_ids):
            if new := [one for one in dict.fromkeys(occurrence.request_ids) if one not in met][
                :room
            ]:
                met.update(new)
                room -= len(new)
                record = FailedRequest(
                    time_unix_micro=occurrence.time_unix_micro,
                    worker=occurrence.worker,
                    trace_id=occurrence.trace_id,
                )
                packed = base64.b64encode(record.SerializeToString())
                hashes = {_hash(each) for one in new for each in request_ids.spellings(one)}
                found.append((f"{issue.id}:".encode(), packed, sorted(hashes)))
    return found


async def find(shards: Sequence[Shard], request_id: str) -> dict[bytes, FailedRequest]:
    """By issue id, when the request first met it."""
    replies = await asyncio.gather(
        *(
            shard.call("find_lookups", signal=signal, hash=_hash(spelling))
            for spelling in {request_id, request_ids.without_prompt_number(request_id)}
            for shard in shards
            for signal in (Signal.TRACES, Signal.LOGS)
        )
    )
    found: dict[bytes, FailedRequest] = {}
    for entry in b" ".join(segment for reply in replies for segment in reply).split():
        issue_id, _, packed = entry.partition(b":")
        record = FailedRequest.FromString(base64.b64decode(packed))
        found[issue_id] = min(found.get(issue_id, record), record, key=lambda r: r.time_unix_micro)
    return found


def _hash(request_id: str) -> bytes:
    return xxhash.xxh3_64_digest(request_id.encode(), _SEED)

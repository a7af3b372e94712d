"""Prepares a batch for the store: decides which of its failures count, and builds its updates.

One failure may arrive in several forms, such as a log record and a span's event, in different
batches and so at different shards. So before a batch is added, it registers each failure's dedup
key at the shard that the key hashes to. The entry names the batch, so a retry gets the same
answer, whichever of the two calls was lost.
"""

import asyncio
import dataclasses
import itertools
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import xxhash
import zstandard

from tensortap_collector.analyze.facts import Facts, Finding, IssueFacts, Rows
from tensortap_collector.analyze.occurrences import fold
from tensortap_collector.otlp.batch import Batch
from tensortap_collector.store import batches, fleet, issue_parts, metrics, scripts
from tensortap_collector.store.issue_workers import pack_shares
from tensortap_collector.store.requests import EncodedRequests, joined_requests
from tensortap_collector.store.shard import HASH_SIZE, Shard
from tensortap_proto.stored_pb2 import Occurrence

DEDUP_WINDOW_SECONDS = 600
_MAX_DEDUP_KEYS = 10_000  # of one batch, which bounds the time for which it holds Redis

# Estimates of what Redis spends, in bytes.
_STREAM_NODE = 4096  # smaller batches share a node
_BATCH = 400  # its two stream entries and its repeat marker
_ROW = 200  # in the timeline, and again in the catalog
_LOOKUP = 100
_ISSUE = 4_000

# The hashes of a failure's key, form and issue, and its occurrences.
_DEDUP_REQUEST = struct.Struct(f">16s4s{HASH_SIZE}sd")
# The hashes of the batch and the form, the occurrences, and how many of them counted.
_DEDUP_ENTRY = struct.Struct(f">{HASH_SIZE}s4sdd")

scripts.define(DEDUP_REQUEST=_DEDUP_REQUEST, DEDUP_ENTRY=_DEDUP_ENTRY)

_compress = zstandard.ZstdCompressor(level=1).compress


@dataclass(slots=True)
class EncodedBatch:
    """A batch's own entry, and the updates that it can share with other batches."""

    digest: bytes
    need: int  # the bytes that it takes if all that it mentions is new
    has_errors: bool  # so it may use the reserve
    entry: Mapping[str, object]
    issues: Sequence[Mapping[str, object]]
    fleet: fleet.Updates
    series: Rows
    requests: EncodedRequests


def digest_of(batch: Batch) -> bytes:
    hasher = xxhash.xxh3_128(batch.signal.encode())
    hasher.update(batch.data)
    return hasher.digest()


def encode(batch: Batch, facts: Facts, digest: bytes, requests: EncodedRequests) -> EncodedBatch:
    data = _compress(batch.data)
    rows = [row for listing in facts.listings for row in batches.rows_for(listing)]
    issues, seen = list(map(_issue_update, facts.issues)), fleet.updates_of(facts)
    size = _allocated(len(data)) + _BATCH + _ROW * len(rows)
    need = size + _LOOKUP * len(facts.trace_ids) + _ISSUE * len(facts.issues)
    need += requests.need + len(scripts.pack([issues, seen]))
    entry = {
        "digest": digest,
        "items": facts.items,
        "received": str(facts.received),
        "data": data,
        "size": size,
        "trace_hashes": b"".join(map(batches.lookup_hash, facts.trace_ids)),
        "rows": b"".join(rows),
    }
    series = metrics.rows_of(facts)
    return EncodedBatch(digest, need, bool(issues), entry, issues, seen, series, requests)


def joined(group: Sequence[EncodedBatch]) -> dict[str, object]:
    """Arguments for `add_batches` in lua/batches.lua."""
    series_fields, series_rows = metrics.pack([one.series for one in group])
    return {
        "batches": [one.entry for one in group],
        "need": sum(one.need for one in group),
        "has_errors": all(one.has_errors for one in group),
        "issues": [issue for one in group for issue in one.issues] or None,
        "requests": joined_requests([one.requests for one in group]),
        "fleet": fleet.joined_updates([one.fleet for one in group]),
        "series_fields": series_fields,
        "series_rows": series_rows,
    }


def _allocated(size: int) -> int:
    """The allocator has four sizes between powers of two, so it may round up by a quarter."""
    if size < _STREAM_NODE:
        return size * 5 // 4
    size += 100  # the node's own fields
    return size + -size % (1 << (size.bit_length() - 3))


def _issue_update(issue: IssueFacts) -> dict[str, object]:
    """For `count_issue` in lua/issues.lua."""
    breakdowns: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for (dimension, value), count in issue.breakdowns.items():
        breakdowns[dimension][value] = count
    return {
        "id": issue.id,
        "service": batches.facet("service", issue.head.service),
        "count": str(issue.count),
        "first_seen": str(issue.first_seen),
        "last_seen": str(issue.last_seen),
        "rank": issue.rank,
        "head": issue.head.SerializeToString(),
        "best": _pack(issue.best),
        "workers": issue_parts.pack_sketch(issue.workers),
        "worker_shares": pack_shares(issue.findings),
        "requests": issue_parts.pack_sketch(issue.requests),
        "minutes": issue_parts.pack_trend(issue.minutes),
        "recent": [  # one without data is the best
            {
                "time": str(one.time_unix_micro),
                "worker": one.worker,
                "data": None if one is issue.best else _pack(one),
            }
            for one in issue.recent
        ],
        "breakdowns": [
            {
                "dimension": dimension,
                "total": str(sum(counts.values())),
                "values": list(counts),
                "counts": list(map(str, counts.values())),
            }
            for dimension, counts in breakdowns.items()
        ],
    }


def _pack(occurrence: Occurrence) -> bytes:
    return _compress(occurrence.SerializeToString())


async def deduplicate(
    shards: Sequence[Shard], facts: Facts, digest: bytes, limits: Mapping[str, int]
) -> Facts:
    """The facts without what other batches count. `limits` has `window_ms` and `max_bytes`."""
    findings = [finding for issue in facts.issues for finding in issue.findings]
    if not any(finding.failure_key for finding in findings):
        return facts
    kept: list[Finding] = []
    failures: dict[bytes, list[Finding]] = defaultdict(list)  # by the hashes of key and form
    for finding in sorted(findings, key=lambda finding: -finding.specificity):
        if finding.failure_key and len(failures) < _MAX_DEDUP_KEYS:
            # Without a form of their own, each batch's findings are a form.
            form = xxhash.xxh32_digest(finding.failure_form or digest)
            failures[xxhash.xxh3_128_digest(finding.failure_key) + form].append(finding)
        else:
            kept.append(finding)

    def describe(failure: bytes) -> bytes:
        own = failures[failure]
        return _DEDUP_REQUEST.pack(
            failure[:16], failure[16:], _issue_hash(own[0]), _occurrences(own)
        )

    async def ask(shard: Shard, asked: list[bytes]) -> None:
        described = b"".join(map(describe, asked))
        answers = await shard.call(
            "deduplicate", batch=digest[:HASH_SIZE], failures=described, limits=limits
        )
        # A new key has no answer, since it is granted all its occurrences.
        shared_out = {place: answer for place, *answer in answers}
        for place, failure in enumerate(asked):
            own = failures[failure]
            if answer := shared_out.get(place):
                own[:] = _share_out(own, *answer)
            elif len(own) > 1:
                own[:] = _share_out(own, _occurrences(own), _issue_hash(own[0]))

    await asyncio.gather(*(ask(*part) for part in batches.by_shard(shards, failures)))
    kept += itertools.chain(*failures.values())
    if sum(finding.count for finding in kept) == sum(issue.count for issue in facts.issues):
        return facts
    return dataclasses.replace(facts, issues=fold(kept))


def _occurrences(findings: list[Finding]) -> int:
    if len(findings) == 1:
        return findings[0].count
    return (sum if findings[0].failure_form else max)(finding.count for finding in findings)


def _share_out(findings: list[Finding], granted: int, counted_in: bytes) -> list[Finding]:
    kept = []
    for finding in findings:
        count = min(finding.count, granted)
        granted -= count
        if count == finding.count:
            kept.append(finding)
        elif count or _issue_hash(finding) == counted_in:
            # Even uncounted, it may bring the issue a stack or a request id.
            kept.append(dataclasses.replace(finding, count=count))
    return kept


def _issue_hash(finding: Finding) -> bytes:
    return xxhash.xxh3_64_digest(finding.issue_id.encode())

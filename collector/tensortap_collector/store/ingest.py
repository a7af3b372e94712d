"""Turns a batch and its facts into the arguments of lua/add.lua, in its order."""

import json
from collections import defaultdict

import xxhash
import zstandard

from tensortap_collector.analyze.facts import Facts, IssueFacts
from tensortap_collector.otlp.batch import Batch
from tensortap_collector.store import batches, failed_requests, fleet, issue_parts, metrics
from tensortap_collector.store.batches import lookup_hash
from tensortap_collector.store.heartbeats import name_of
from tensortap_collector.store.shard import Argument
from tensortap_proto.stored_pb2 import Occurrence

# Estimates of what Redis spends, in bytes.
_STREAM_NODE = 4096  # smaller batches share a node
_BATCH = 400  # its two stream entries and its repeat marker
_ROW = 200  # in the timeline, and again in the catalog
_LOOKUP = 100
_ISSUE = 4_000

_compress = zstandard.ZstdCompressor(level=1).compress


def digest_of(batch: Batch) -> bytes:
    hasher = xxhash.xxh3_128(batch.signal.encode())
    hasher.update(batch.data)
    return hasher.digest()


def encode(batch: Batch, facts: Facts, digest: bytes) -> tuple[int, list[Argument]]:
    """Returns the room that the batch needs if all that it mentions is new, and the arguments."""
    data = _compress(batch.data)
    rows = [row for listing in facts.listings for row in batches.rows_for(listing)]
    updates: list[Argument] = [len(facts.issues)]
    for issue in facts.issues:
        updates += _issue_arguments(issue)
    indexed = 0
    if facts.issues:
        requests = failed_requests.entries(facts.issues)
        updates.append(len(requests))
        for issue_id, record, hashes in requests:
            updates += (issue_id, record, b"".join(hashes))
            indexed += len(hashes) * (_LOOKUP + len(record))
    updates.append(len(facts.workers))
    for worker in facts.workers:
        updates += (name_of(worker.service, worker.id), worker.SerializeToString())
    updates.append(len(facts.models))
    updates += (json.dumps([m.service, m.model, m.version, m.worker]) for m in facts.models)
    updates.append(len(facts.inventories))
    for inventory in facts.inventories:
        member = name_of(inventory.service, inventory.worker)
        updates += (member, fleet.pack_inventory(inventory, facts.received))

    size = _allocated(len(data)) + _BATCH + _ROW * len(rows)
    need = size + indexed + _LOOKUP * len(facts.trace_ids) + _ISSUE * len(facts.issues)
    need += sum(len(update) for update in updates if isinstance(update, bytes | str))
    lookups = b"".join(map(lookup_hash, facts.trace_ids))
    return need, [
        *(batch.signal.value, digest, need, size),
        *(facts.items, facts.received, data, lookups, b"".join(rows)),
        *metrics.pack(facts),
        *updates,
    ]


def _allocated(size: int) -> int:
    """The allocator has four sizes between powers of two, so it may round up by a quarter."""
    if size < _STREAM_NODE:
        return size * 5 // 4
    size += 100  # the node's own fields
    return size + -size % (1 << (size.bit_length() - 3))


def _issue_arguments(issue: IssueFacts) -> list[Argument]:
    best = _pack(issue.best)
    arguments: list[Argument] = [
        *(issue.id, batches.facet("service", issue.head.service)),
        *(issue.count, issue.first_seen, issue.last_seen),
        *(issue.rank, issue.head.SerializeToString(), best, issue_parts.pack_sketch(issue.workers)),
        issue_parts.pack_trend(issue.minutes),
        len(issue.recent),
    ]
    for sample in issue.recent:
        arguments += (sample.time_unix_micro, best if sample is issue.best else _pack(sample))
    dimensions = defaultdict(list)
    for (dimension, value), count in issue.breakdowns.items():
        dimensions[dimension].append((value, count))
    arguments.append(len(dimensions))
    for dimension, values in dimensions.items():
        arguments += (dimension, sum(count for _, count in values), len(values))
        arguments += (part for pair in values for part in pair)
    return arguments


def _pack(occurrence: Occurrence) -> bytes:
    return _compress(occurrence.SerializeToString())

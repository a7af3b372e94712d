"""Counts a failure once when its forms arrive in different batches, and so at different shards.

Before a batch is added, it claims its failures at the shard that each failure's key hashes to.
A claim names the batch, so a retry gets the same answer, whichever of the two calls was lost.
"""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import xxhash

from tensortap_collector.analyze.facts import Facts
from tensortap_collector.analyze.occurrences import Finding, fold
from tensortap_collector.store.shard import Argument, Shard

WINDOW_SECONDS = 600
_MAX_CLAIMS = 10_000  # of one batch, which bounds the time for which it holds Redis

_Claim = tuple[bytes, bytes]  # hashes of the key and the form


async def count_once(
    shards: Sequence[Shard], facts: Facts, digest: bytes, limits: tuple[int, int]
) -> Facts:
    """The facts without what other batches count. `limits` are milliseconds and bytes."""
    findings = [finding for issue in facts.issues for finding in issue.findings]
    if not any(finding.failure_key for finding in findings):
        return facts
    kept: list[Finding] = []
    claims: dict[_Claim, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: -finding.specificity):
        if finding.failure_key and len(claims) < _MAX_CLAIMS:
            # Without a form of their own, each batch's findings are a form.
            form = xxhash.xxh32_digest(finding.failure_form or digest)
            claims[xxhash.xxh3_128_digest(finding.failure_key), form].append(finding)
        else:
            kept.append(finding)
    by_shard: dict[int, list[_Claim]] = defaultdict(list)
    for claim in claims:
        by_shard[int.from_bytes(claim[0][:4]) % len(shards)].append(claim)

    async def ask(shard: Shard, asked: list[_Claim]) -> list[Finding]:
        arguments: list[Argument] = [*limits, digest[:8]]
        for claim in asked:
            counts = [finding.count for finding in claims[claim]]
            first = claims[claim][0]
            arguments += (*claim, _issue_hash(first), (sum if first.failure_form else max)(counts))
        answers = await shard.run("claim", *arguments)
        return [
            finding
            for claim, answer in zip(asked, answers, strict=True)
            for finding in _share_out(claims[claim], *answer)
        ]

    for settled in await asyncio.gather(*(ask(shards[n], asked) for n, asked in by_shard.items())):
        kept += settled
    if sum(finding.count for finding in kept) == sum(issue.count for issue in facts.issues):
        return facts
    return dataclasses.replace(facts, issues=fold(kept))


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

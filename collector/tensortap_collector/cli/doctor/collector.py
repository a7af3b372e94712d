"""The collector's side: its settings, API, workers and Redis. These need the collector extra."""

import asyncio
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from tensortap_collector import formats
from tensortap_collector.cli import credentials, options
from tensortap_collector.cli.client import Api
from tensortap_collector.cli.doctor import Finding, failed, ok, skipped, warning
from tensortap_collector.cli.failure import Exit, Failure
from tensortap_collector.cli.workers import impaired
from tensortap_collector.settings import StartupError, load_settings
from tensortap_collector.store import StoreError, StoreIncompatible
from tensortap_collector.store.connection import close_client, open_client
from tensortap_collector.store.shard import store_errors

_MOST_WORKERS = 10_000
_MOST_FINDINGS = 10


def check_workers(api: Api) -> list[Finding]:
    """One warning for each service, check and state, the most widespread first."""
    live = api.collect("workers", limit=_MOST_WORKERS, state="live")["workers"]
    if not (reporting := [worker for worker in live if worker["checks"]]):
        return [skipped("workers", "no live worker reports its checks")]
    reasons: defaultdict[tuple[str, str, str], dict[str, str | None]] = defaultdict(dict)
    for worker in reporting:
        for one in impaired(worker):
            reasons[worker["service"], one["name"], one["state"]][worker["id"]] = one["reason"]
    if not reasons:
        count = formats.counted(len(reporting), "live worker")
        return [ok("workers", f"no check is partial or unavailable on {count}")]

    findings = []
    for key in sorted(reasons, key=lambda key: -len(reasons[key]))[:_MOST_FINDINGS]:
        (service, name, state), (example, reason) = key, next(iter(reasons[key].items()))
        detail = f"{name}: {state} on {formats.counted(len(reasons[key]), 'worker')} of {service}"
        fix = f"Faults there may go unreported. See `tensortap workers {example}`."
        findings.append(warning("workers", f"{detail}: {reason}" if reason else detail, fix=fix))
    return findings


_API_FIXES = {
    Exit.DENIED: "Put the read token in TENSORTAP_TOKEN, or its file in TENSORTAP_TOKEN_FILE.",
    Exit.FAILED: "Set --url or TENSORTAP_URL to a collector that has the query role.",
}
_API_FIX = (
    "Set --url or TENSORTAP_URL to a running collector's HTTP port. For TLS, this check reads"
    " TENSORTAP_CA_FILE, TENSORTAP_CERT_FILE and TENSORTAP_KEY_FILE."
)


def check(
    wanted: Collection[str],
    *,
    url: str | None,
    sends_elsewhere: bool,
    config: Path | None,
    redis: str | None,
    timeout: float,
) -> Iterator[Finding]:
    try:
        settings = load_settings(config, redis=redis)
    except StartupError as error:
        yield failed("config", str(error), fix="Correct it: a collector would not start.")
        for name in ("api", "workers", "redis"):
            yield skipped(name, "the settings cannot be read")
        return
    yield ok("config", f"{config} is valid") if config else skipped("config", "no --config given")

    through_collector = None
    if url is None and sends_elsewhere:
        yield skipped("api", "no --url or TENSORTAP_URL given")
        yield skipped("workers", "no collector to ask")
    elif {"api", "workers"} & {*wanted} or ("redis" in wanted and not settings.redis):
        # A worker has no need to read, so only a URL that somebody chose has to work.
        is_needed = url is not None and ("api" in wanted or "workers" in wanted)
        findings, through_collector = _ask_collector(
            url or options.DEFAULT_URL, timeout, is_needed=is_needed, of_workers="workers" in wanted
        )
        yield from findings
    if "redis" not in wanted:
        return
    if settings.redis:
        yield from _redis(settings.redis.get_secret_value(), settings.retention_bytes, timeout)
    elif through_collector:
        yield through_collector
    elif url or sends_elsewhere:
        yield skipped("redis", "no collector to ask, and no --redis given")
    else:
        yield _private_redis()


def _ask_collector(
    url: str, timeout: float, *, is_needed: bool, of_workers: bool
) -> tuple[list[Finding], Finding | None]:
    """What its API does and says of the workers, and what it says of its Redis, if anything."""
    redis, fleet = None, [skipped("workers", "no collector to ask")]
    try:
        credentials.given_credentials.set(credentials.from_environment())
        api = Api(url, timeout=timeout)
        if problem := api.why_not_ready():
            fix = "Bring Redis back; if it is full, see the backlogs in `tensortap status`."
            redis = failed("redis", f"the collector cannot keep batches: {problem}", fix=fix)
            return [skipped("api", "the collector answers, but is not ready"), *fleet], redis
        redis = ok("redis", f"{api.shown_url} can keep batches")
        api.get("status")
        if of_workers:
            fleet = check_workers(api)
    except Failure as failure:
        fix = _API_FIXES.get(Exit(failure.exit_code), _API_FIX)
        return [(failed if is_needed else warning)("api", failure.message, fix=fix), *fleet], redis
    finally:
        credentials.given_credentials.set(credentials.Credentials())
    return [ok("api", f"{api.shown_url} answers queries"), *fleet], redis


def _private_redis() -> Finding:
    if program := shutil.which("redis-server") or shutil.which("valkey-server"):
        return ok("redis", f"a collector here would run {program}")
    fix = "To run a collector here, install redis-server, or give it --redis URL."
    return warning("redis", "there is no redis-server or valkey-server on PATH", fix=fix)


def _redis(url: str, budget: int, timeout: float) -> list[Finding]:
    reach = "Start Redis, and check the host, port, password and certificates in its URL."
    try:
        info = asyncio.run(asyncio.wait_for(_info(url), timeout))
    except StoreIncompatible as error:
        return [failed("redis", str(error), fix="Correct --redis or TENSORTAP_REDIS.")]
    except (StoreError, TimeoutError) as error:
        return [failed("redis", str(error) or f"no answer in {timeout:g} s", fix=reach)]

    is_cluster = info.get("cluster_enabled")
    if info.get("role") == "slave" and not is_cluster:
        fix = "Name its primary, or its Sentinels as redis+sentinel://HOST:PORT/MASTER."
        return [failed("redis", "it is a replica, which takes no writes", fix=fix)]
    doubts = []
    if (limit := info.get("maxmemory")) and info.get("maxmemory_policy", "").startswith("allkeys"):
        fix = "Set its maxmemory-policy to noeviction."
        doubts.append(warning("redis", "it may evict acknowledged data", fix=fix))
    if limit and limit < budget and not is_cluster:
        detail = f"its maxmemory is {formats.size(limit)}, and retention is {formats.size(budget)}"
        doubts.append(warning("redis", detail, fix="Raise maxmemory, or lower retention_bytes."))
    if info.get("aof_enabled") == 0:
        fix = "Set appendonly yes, unless a replica takes over when it fails."
        doubts.append(warning("redis", "a restart would lose acknowledged data", fix=fix))
    return doubts or [ok("redis", f"version {info['redis_version']} answers, and is durable")]


async def _info(url: str) -> dict[str, Any]:
    # Not through `Store`, whose opening writes.
    client = await open_client(url)
    try:
        with store_errors():
            info: dict[str, Any] = await client.info()
        return info
    finally:
        await close_client(client)

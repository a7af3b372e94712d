"""The agent's settings, read as `init` reads them, and its spool."""

import contextlib
import fcntl
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator

from tensortap._base import env, redaction
from tensortap._delivery.settings import Settings, read_settings
from tensortap._delivery.spool import files
from tensortap._delivery.spool.directory import Root
from tensortap.integrations.process import check_environment
from tensortap_collector.cli.doctor import Finding, failed, ok, skipped, warning
from tensortap_collector.cli.doctor import endpoint as endpoint_checks
from tensortap_collector.cli.variables import unknown_variables

_STALE_SECONDS = 300
_MIB = 1 << 20


def check_spool(root: Root | None, *, limit: int) -> Finding:
    if root is None:
        detail = "it is switched off, so an outage or a crash loses telemetry"
        return warning("spool", detail, fix="Unset TENSORTAP_SPOOL_BYTES.")
    try:
        free = _try_writing(root)
        waiting = _waiting(root)
    except OSError as error:
        fix = "Set TENSORTAP_SPOOL_DIR to a folder on a local disk that this user can write to."
        return failed("spool", f"cannot use {root.path}: {error.strerror}", fix=fix)
    used = sum(size for size, _ in waiting)
    if free + used < limit:
        detail = f"{root.path} has {free // _MIB:,} MiB free, and may need {limit // _MIB:,} MiB"
        fix = "Make room, move TENSORTAP_SPOOL_DIR, or lower TENSORTAP_SPOOL_BYTES."
        return warning("spool", detail, fix=fix)
    age = time.time() - min((written for _, written in waiting), default=time.time())
    if age > _STALE_SECONDS:
        detail = f"{used / _MIB:,.1f} MiB have waited in {root.path} for up to {age // 60:,.0f} min"
        fix = "Once the endpoint answers, a worker or relay that uses this spool delivers them."
        return warning("spool", detail, fix=fix)
    return ok("spool", f"{root.path} is writable, with {free // _MIB:,} MiB free")


def _try_writing(root: Root) -> int:
    """Return the free bytes. A missing spool is not made: a worker may run as another user."""
    folder = next(path for path in (root.path, *root.path.parents) if path.exists())
    if folder == root.path:
        root.prepare()
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(files.MAGIC)
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Some network file systems cannot.
    return shutil.disk_usage(folder).free


def _waiting(root: Root) -> list[tuple[int, float]]:
    """Each batch's size, and when it was written."""
    batches = []
    for directory in root.directories():
        with contextlib.suppress(OSError):  # It was delivered meanwhile, or is another user's.
            for batch in files.listed(directory.path):
                status = batch.path.stat()
                batches.append((status.st_size, status.st_mtime))
    return batches


_OF_DELIVERY = ("endpoint", "tls", "token")


def check(wanted: Collection[str], *, endpoint: str | None, timeout: float) -> Iterator[Finding]:
    doubts = [
        warning("settings", sentence, fix="Correct its name, or unset it.")
        for sentence in (unknown_variables() if "settings" in wanted else ())
    ]
    yield from doubts
    try:
        with env.collect_warnings() as ignored:
            settings = _read(endpoint)
            is_disabled = env.flag("OTEL_SDK_DISABLED", default=False)
            env.pairs(env.first("OTEL_RESOURCE_ATTRIBUTES"))
    except ValueError as error:
        yield failed("settings", str(error), fix="Correct it: tap.init() raises this error.")
        for name in (*_OF_DELIVERY, "spool"):
            yield skipped(name, "the settings cannot be read")
        return
    for sentence in ignored:
        yield warning("settings", sentence, fix="Correct it, or unset it.")
    if is_disabled:
        yield warning("settings", "the agent is switched off", fix="Unset OTEL_SDK_DISABLED.")
    elif not (doubts or ignored):
        yield ok("settings", "the agent's variables are valid")

    if not settings.destinations:
        fix = "Unset OTEL_TRACES_EXPORTER and OTEL_LOGS_EXPORTER."
        yield warning("endpoint", "both exporters are none, so nothing is sent", fix=fix)
    elif any(name in wanted for name in _OF_DELIVERY):
        yield from endpoint_checks.check(settings.destinations, timeout=timeout)
    if "spool" in wanted:
        yield check_spool(settings.spool_root, limit=settings.spool_bytes)


def _read(endpoint: str | None) -> Settings:
    settings = read_settings(endpoint=endpoint)
    redaction.read_patterns(None)
    check_environment()
    return settings

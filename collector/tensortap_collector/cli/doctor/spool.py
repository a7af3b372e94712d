"""Whether a worker could keep its telemetry on disk, and what already waits there."""

import contextlib
import fcntl
import shutil
import tempfile
import time
from pathlib import Path

from tensortap.delivery.spool import files
from tensortap.delivery.spool.directory import Root, directories
from tensortap_collector.cli.doctor.finding import Finding, failed, ok, warning

_STALE_SECONDS = 300
_MIB = 1 << 20


def check(root: Root | None, *, limit: int) -> Finding:
    if root is None:
        detail = "it is switched off, so an outage or a crash loses telemetry"
        return warning("spool", detail, fix="Unset TENSORTAP_SPOOL_BYTES.")
    try:
        free = _try_writing(root)
        waiting = _waiting(root.path) if root.path.exists() else []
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


def _waiting(root: Path) -> list[tuple[int, float]]:
    """Each batch's size, and when it was written."""
    batches = []
    for directory in directories(root):
        with contextlib.suppress(OSError):  # It was delivered meanwhile, or is another user's.
            for batch in files.listed(directory.path):
                status = batch.path.stat()
                batches.append((status.st_size, status.st_mtime))
    return batches

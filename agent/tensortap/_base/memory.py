"""What the kernel says of this process's memory, and of its cgroup's. Nothing here raises."""

import os
import re
import resource
from pathlib import Path
from typing import NamedTuple

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")

_PAGE = resource.getpagesize()
_NO_LIMIT = 1 << 60  # Version 1 gives a number near 2**63.


class Cgroup(NamedTuple):
    """A memory cgroup of either version."""

    path: str
    identity: str  # A restarted container has a new cgroup under the same path.
    oom_kills: int | None
    limit: int | None
    anonymous: int | None  # of all its processes, without the cache that the kernel can take back


def own() -> tuple[int, int]:
    """The resident bytes and the address space, or zeros."""
    try:
        descriptor = os.open("/proc/self/statm", os.O_RDONLY)
        try:
            size, resident, _ = os.read(descriptor, 128).split(b" ", 2)
        finally:
            os.close(descriptor)
        return int(resident) * _PAGE, int(size) * _PAGE
    except (OSError, ValueError):
        return 0, 0


def address_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return limit if 0 <= limit < _NO_LIMIT else None


def own_cgroup() -> Cgroup | None:
    listed = _text(PROC / "self/cgroup")
    if found := re.search(r"^\d+:(?:\w+,)*memory(?:,\w+)*:/(.*)", listed, re.MULTILINE):
        mount = CGROUPS / "memory"
    elif found := re.search(r"^0::/(.*)", listed, re.MULTILINE):
        mount = CGROUPS
    else:
        return None
    # A container may be told its path on the host, while its own cgroup is what is mounted.
    return cgroup(mount / found[1]) or cgroup(mount)


def cgroup(path: Path) -> Cgroup | None:
    try:
        inode = path.stat().st_ino
    except (OSError, ValueError):
        return None
    if not (events := _text(path / "memory.events") or _text(path / "memory.oom_control")):
        return None
    stat = _text(path / "memory.stat")
    limit = _number(_text(path / "memory.max") or _text(path / "memory.limit_in_bytes"), "")
    return Cgroup(
        str(path),
        f"{_text(PROC / 'sys/kernel/random/boot_id').strip()} {inode}",
        _number(events, "oom_kill "),
        limit if limit and limit < _NO_LIMIT else None,
        _number(stat, "(?:anon|total_rss) "),
    )


def _number(text: str, label: str) -> int | None:
    found = re.search(rf"^{label}(\d{{1,19}})$", text, re.MULTILINE)
    return int(found[1]) if found else None


def _text(path: Path) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.read(16384)
    except OSError:
        return ""

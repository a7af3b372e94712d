"""The host's memory as a worker last saw it, and whether the kernel then killed it for memory."""

from pathlib import Path

from google.protobuf.message import DecodeError

from tensortap._base import memory
from tensortap_proto.stored_pb2 import LastMemory, OutOfMemory

# Found later than this, a kill in its cgroup may as well have been another process's.
_FOUND_WITHIN_NS = 60 * 10**9
_NEAR_LIMIT = 0.9
_NOTABLE_CHANGE = 0.02


def now() -> LastMemory:
    resident, address_space = memory.own()
    found = LastMemory(
        figures=OutOfMemory(
            resident_bytes=resident or None,
            address_space_bytes=address_space or None,
            address_limit_bytes=memory.address_limit(),
        )
    )
    if cgroup := memory.own_cgroup():
        found.cgroup_path, found.cgroup_identity = cgroup.path, cgroup.identity
        found.figures.MergeFrom(
            OutOfMemory(
                cgroup_limit_bytes=cgroup.limit,
                cgroup_used_bytes=cgroup.anonymous,
                cgroup_oom_kills=cgroup.oom_kills,
            )
        )
    return found


def differs(new: OutOfMemory, old: OutOfMemory) -> bool:
    """Whether it is worth a write, which an idle worker should be spared."""
    sizes = (new.resident_bytes, old.resident_bytes), (new.cgroup_used_bytes, old.cgroup_used_bytes)
    return new.cgroup_oom_kills != old.cgroup_oom_kills or any(
        abs(one - other) > _NOTABLE_CHANGE * other for one, other in sizes
    )


def of_kill(kept: bytes, *, dead_for_ns: int) -> OutOfMemory | None:
    """For a worker that SIGKILL ended. None unless something points to memory."""
    try:
        last = LastMemory.FromString(kept)
    except DecodeError:
        return None
    figures = last.figures
    cgroup = memory.cgroup(Path(last.cgroup_path)) if last.cgroup_path else None
    if (
        cgroup
        and cgroup.identity == last.cgroup_identity
        and cgroup.oom_kills is not None
        and figures.HasField("cgroup_oom_kills")
    ):
        if cgroup.oom_kills <= figures.cgroup_oom_kills:
            return None
        if dead_for_ns < _FOUND_WITHIN_NS:
            figures.source, figures.cgroup_oom_kills = OutOfMemory.KERNEL, cgroup.oom_kills
            return figures
    if 0 < _NEAR_LIMIT * figures.cgroup_limit_bytes <= figures.cgroup_used_bytes:
        figures.source = OutOfMemory.KILLED_NEAR_LIMIT
        return figures
    return None

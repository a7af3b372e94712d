"""The rank and replica of a process in a `torch.distributed` job, found without asking a peer."""

import os
import sys
from typing import Any

from tensortap._base import env, gpus
from tensortap._base.guard import Guard
from tensortap_proto import attributes as names
from tensortap_proto import replicas

_LOOPBACK = ("localhost", "127.", "::1", "0.0.0.0")
_HOLDER = "TENSORTAP_RANK_HOLDER"  # a rank's pid and place, for the processes that it starts


def meeting_place(address: str, port: object, *, here: str) -> str:
    """Name a replica after where its ranks meet, which they all know and no other job can use.

    A loopback address is the same on every machine, so it gives way to `here`, the pod or host.
    """
    return f"{here if address.startswith(_LOOPBACK) else address}:{port}"


def attributes(here: str) -> dict[str, Any]:
    """Return the resource attributes of a rank, or none if the process is in no job of several."""
    return _of_launcher(here) or _of_process_group(here)


def _of_launcher(here: str) -> dict[str, Any]:
    rank, size = gpus.launcher_number("RANK"), gpus.launcher_number("WORLD_SIZE") or 1
    address, port = env.first("MASTER_ADDR"), env.first("MASTER_PORT")
    if rank is None or size < 2 or not (address and port):
        return {}
    is_local = gpus.launcher_number("LOCAL_WORLD_SIZE") == size
    replica = meeting_place(here if is_local else address.value, port.value, here=here)
    found = _rank(rank, replica)
    if not _claim(f"{replica} {rank} {size} {gpus.launcher_number('LOCAL_RANK')}"):
        found[names.ROLE] = replicas.CHILD
    return found


def _claim(place: str) -> bool:
    """False in a rank's helper, which inherits the launcher's variables but may end at any time."""
    holder, _, held = os.environ.get(_HOLDER, "").partition(" ")
    if held == place:
        return holder == str(os.getpid())
    os.environ[_HOLDER] = f"{os.getpid()} {place}"
    return True


def _of_process_group(here: str) -> dict[str, Any]:
    """For ranks that gave `init_process_group` their numbers as arguments."""
    if (torch := sys.modules.get("torch.distributed")) is None:
        return {}
    with Guard("torch.distributed", expected=(AttributeError,)):
        if not torch.is_initialized() or torch.get_world_size() < 2:
            return {}
        store = torch.distributed_c10d._get_default_store()
        while isinstance(store, torch.PrefixStore):
            store = store.underlying_store
        if isinstance(store, torch.TCPStore):
            return _rank(torch.get_rank(), meeting_place(store.host, store.port, here=here))
        if isinstance(store, torch.FileStore):
            return _rank(torch.get_rank(), f"{here}:{os.path.abspath(store.path)}")
    return {}


def _rank(rank: int, replica: str) -> dict[str, Any]:
    return {names.RANK: rank, names.ROLE: replicas.RANK, names.REPLICA: replica}

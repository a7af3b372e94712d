"""Which replica one of an engine's processes belongs to, and its role there.

A server is named after its first process, or after the address at which its nodes meet. The name
reaches forked and spawned children alike through the environment, so no process asks another.
"""

import multiprocessing
import os
from collections.abc import Mapping

from tensortap._base import distributed, env, resource
from tensortap_proto import attributes as names
from tensortap_proto import replicas

VARIABLE = "TENSORTAP_PARENT_REPLICA"
OWN = ""  # as a `server`: this process begins one, whatever it has inherited

_learnt: dict[str, object] = {}


def inherited() -> str | None:
    found = env.first(VARIABLE)
    return found.value if found else None


def meeting_at(address: str, port: object) -> str:
    """Return the name of the server whose nodes were all given this address."""
    return distributed.meeting_place(address, port, here=resource.place())


def of_launcher() -> str:
    """Return the name of the server whose processes `torchrun` started."""
    return str(distributed.attributes(resource.place()).get(names.REPLICA, OWN))


def instance_id(chosen: Mapping[str, str]) -> str:
    """A spawned child adds its pid to the id that the user chose, as a forked child does."""
    if not (given := chosen.get(names.SERVICE_INSTANCE_ID)):
        return resource.new_instance_id()
    return f"{given}-{os.getpid()}" if multiprocessing.parent_process() else given


def join(
    instance: str,
    attributes: Mapping[str, object],
    role: str | None,
    server: str | None,
    data_parallel_rank: int | None,
) -> dict[str, object]:
    """Return all that this process has learnt about itself, and pass its replica on to children.

    With no `server`, it stays in the replica that it has inherited or joined. The user's name for
    a server beats ours. A process with several roles has the one that is nearest to the model.
    """
    chosen = env.pairs(env.first("OTEL_RESOURCE_ATTRIBUTES")).get(names.REPLICA)
    replica = (inherited() if server is None else None) or chosen or server or instance
    if data_parallel_rank is not None:
        replica = replicas.data_parallel(replica, data_parallel_rank)
    os.environ[VARIABLE] = replica
    if _learnt.get(names.SERVICE_INSTANCE_ID) != instance:  # It is a fork's parent's.
        _learnt.clear()
    _learnt.update({**attributes, names.SERVICE_INSTANCE_ID: instance, names.REPLICA: replica})
    if role and _learnt.get(names.ROLE) != replicas.RANK:
        _learnt[names.ROLE] = role
    return dict(_learnt)

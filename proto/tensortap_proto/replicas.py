"""The roles of a replica's workers, and how a server with several replicas names them."""

FRONTEND = "frontend"  # takes requests, and runs no model
CORE = "core"  # schedules steps for ranks in other processes
RANK = "rank"  # runs the model, or a shard of it
CHILD = "child"  # forked from one of these, and has said nothing else about itself

_PART = "/dp"


def part(role: str, rank: object) -> str:
    """A worker's part in its replica, such as "rank 1" or "core"."""
    return f"{role} {rank}".rstrip() if role == RANK else role


def data_parallel(server: str, index: int) -> str:
    """Name one of a server's replicas. The front ends, which all share, keep the server's name."""
    return f"{server_of(server)}{_PART}{index}"


def server_of(replica: str) -> str:
    server, found, index = replica.rpartition(_PART)
    return server if found and server and index.isdecimal() else replica

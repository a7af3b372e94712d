"""The causes to which a step or a request can lose time."""

import enum
import struct


class Cause(enum.StrEnum):
    """Add at the end only: a request's stalls are sent and stored by their place here."""

    COMPILATION = "compilation"
    GC = "gc"
    CPU_THROTTLED = "cpu_throttled"
    CPU_STARVED = "cpu_starved"
    GIL = "gil"
    PREEMPTED = "preempted"  # only of a request: it waits, while the steps go on


CAUSES = tuple(Cause)

DESCRIPTIONS = {
    Cause.COMPILATION: "compilation",
    Cause.GC: "garbage collection",
    Cause.CPU_THROTTLED: "a CPU throttled by its cgroup's limit",
    Cause.CPU_STARVED: "waiting for a free CPU",
    Cause.GIL: "a GIL held by another thread",
    Cause.PREEMPTED: "preemption by the engine",
}

# In a `requests.summary` span: the number of a row, a place in CAUSES, and microseconds.
REQUEST_STALL = struct.Struct("<HBQ")

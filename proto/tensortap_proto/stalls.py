"""The causes to which a step or a request can lose time."""

import enum
import math
import struct
from collections.abc import Mapping


class Cause(enum.StrEnum):
    """Add at the end only: a request's stalls are sent and stored by their place here."""

    COMPILATION = "compilation"
    GC = "gc"
    CPU_THROTTLED = "cpu_throttled"
    CPU_STARVED = "cpu_starved"
    GIL = "gil"
    PREEMPTED = "preempted"  # only of a request: it waits, while the steps go on


CAUSES = tuple(Cause)
_CPU_WAITS = frozenset({Cause.CPU_THROTTLED, Cause.CPU_STARVED})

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


def log_factors(seconds: float, lost: Mapping[Cause, float]) -> dict[Cause, float]:
    """Share out the logarithm of the factor by which stalls stretched a time to `seconds`.

    A wait for the CPU stretches all other work alike. So it has a factor of its own, which does not
    grow when another cause adds work.
    """
    waits = {one: lost[one] for one in lost if one in _CPU_WAITS}
    found: dict[Cause, float] = {}
    for group in (waits, {one: lost[one] for one in lost if one not in waits}):
        if total := sum(group.values()):
            log, seconds = math.log(seconds / (seconds - total)), seconds - total
            found |= {cause: log * part / total for cause, part in group.items()}
    return found

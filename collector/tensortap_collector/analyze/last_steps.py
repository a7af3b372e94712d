"""Reads an error's last steps, and says which cause of running out of memory they support.

A cache with no bound looks the same as a leak.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

from tensortap_collector.formats import counted, period, size
from tensortap_proto.stored_pb2 import LastStep, LastSteps, OutOfMemory

_MAX_BYTES = 128 << 10
_MOST = 64  # steps, marks or processes
_LAST_MICRO = 253_402_300_799_000_000  # the end of the year 9999

_OUTSIZED, _STEPS_TO_COMPARE = 1.5, 3
_JUST_FAILED = 10 * 10**6  # An exception leaves its step before it is reported.
_NOTABLE = 0.1  # of the memory
_MOSTLY_OTHERS = 0.75
_LEAST_LEAK, _LEAK_MARKS, _SAME_LOAD = 64 << 20, 10, 1.25


class Explanation(NamedTuple):
    causes: list[str]  # of leak, outsized_batch, fragmentation and neighbour; empty if unknown
    sentence: str


def read(value: AnyValue | None) -> LastSteps | None:
    """None for what is missing, damaged or beyond the bounds of any agent's."""
    if value is None or not 0 < len(value.bytes_value) <= _MAX_BYTES:
        return None
    try:
        found = LastSteps.FromString(value.bytes_value)
    except DecodeError:
        return None
    if max(len(found.steps), len(found.marks), len(found.out_of_memory.gpu_processes)) > _MOST:
        return None
    times = [step.start_unix_micro for step in found.steps]
    times += [mark.time_unix_micro for mark in found.marks]
    return found if all(0 <= time <= _LAST_MICRO for time in times) else None


def explain(found: LastSteps, time: int) -> Explanation:
    """`time` is the error's, in microseconds."""
    oom = found.out_of_memory
    said = {
        "outsized_batch": _outsized_batch(found.steps, time),
        "leak": _leak(found),
        "fragmentation": _fragmentation(oom),
        "neighbour": _neighbour(oom),
    }
    causes = [cause for cause, evidence in said.items() if evidence]
    if causes:
        sentence = "The evidence supports " + "; and ".join(said[cause] for cause in causes) + "."
    else:
        sentence = (
            "The evidence does not tell whether a leak, an outsized batch, fragmentation or a "
            "neighbour is the cause."
        )
    if oom.source == OutOfMemory.KERNEL:
        sentence = f"As it died, the kernel killed a process of its cgroup for memory. {sentence}"
    elif oom.source == OutOfMemory.KILLED_NEAR_LIMIT:
        sentence = f"Its cgroup was nearly full, so the kernel may have killed it. {sentence}"
    return Explanation(causes, sentence)


def _outsized_batch(steps: Sequence[LastStep], time: int) -> str:
    for step in reversed(steps):
        ago = time - step.start_unix_micro - step.micros
        if step.state == LastStep.OPEN or (step.state == LastStep.FAILED and ago < _JUST_FAILED):
            work = step.load if step.HasField("load") else prod(step.shape or [0])
            if step.earlier_steps >= _STEPS_TO_COMPARE and (
                0 < _OUTSIZED * step.largest_earlier <= work < 2**63
            ):
                return (
                    f"an outsized batch: the step was {work / step.largest_earlier:,.1f} times "
                    f"the largest of the {counted(step.earlier_steps, 'step')} that had succeeded"
                )
        if step.state != LastStep.OPEN:  # An earlier failure is another error's.
            break
    return ""


def _leak(found: LastSteps) -> str:
    """Memory between steps has risen in every quarter of a stretch, while the steps have not."""
    oom, marks = found.out_of_memory, list(found.marks)
    pools: list[Callable[[LastSteps.Mark], int]] = []
    if oom.source in (OutOfMemory.GPU, OutOfMemory.ARENA):
        pools.append(lambda mark: mark.gpu_bytes)
    if oom.source != OutOfMemory.GPU and not oom.gpu:  # With a GPU, an arena may be on either.
        pools.append(lambda mark: mark.host_bytes)
    for used in pools:
        # Not from the start, when every worker grows. A leak may also have begun late.
        for first in range(len(marks) // 4, len(marks) - _LEAK_MARKS + 1):
            stretch = marks[first:]
            values = [used(mark) for mark in stretch]
            levels = [values[(len(values) - 1) * part // 4] for part in range(5)]
            growth = levels[-1] - levels[0]
            falls = sum(max(earlier - later, 0) for earlier, later in pairwise(values))
            if (
                levels[0]
                # Had that memory been free, the allocation must have fitted.
                and growth >= max(_LEAST_LEAK, _NOTABLE * levels[-1], oom.requested_bytes)
                and all(later - earlier >= growth / 10 for earlier, later in pairwise(levels))
                and falls <= growth / 10
                and stretch[-1].largest <= _SAME_LOAD * stretch[0].largest
            ):
                seconds = (stretch[-1].time_unix_micro - stretch[0].time_unix_micro) / 1e6
                return (
                    f"a leak, or a cache with no bound: memory between steps rose steadily from "
                    f"{size(levels[0])} to {size(levels[-1])} in {period(max(seconds, 1))}"
                )
    return ""


def _fragmentation(oom: OutOfMemory) -> str:
    """Some of an allocator's memory is always unused, and most allocations are smaller."""
    if oom.requested_bytes and oom.unused_bytes >= max(
        oom.requested_bytes, _NOTABLE * (oom.allocated_bytes + oom.unused_bytes)
    ):
        return (
            f"fragmentation: the allocator held {size(oom.unused_bytes)} unused, and found no "
            f"room for {size(oom.requested_bytes)}"
        )
    return ""


def _neighbour(oom: OutOfMemory) -> str:
    if oom.source in (OutOfMemory.KERNEL, OutOfMemory.KILLED_NEAR_LIMIT):
        others = oom.cgroup_used_bytes - oom.resident_bytes
        # An engine's other processes are always there, so these must hold most of it.
        if oom.resident_bytes and 0 < _MOSTLY_OTHERS * oom.cgroup_limit_bytes < others:
            return f"a neighbour: other processes of its cgroup held {size(others)}"
        return ""
    held = [process.used_bytes for process in oom.gpu_processes]
    own = [process.used_bytes for process in oom.gpu_processes if process.own]
    # In a container NVML gives the host's pids. The worker is then one that has at least what its
    # allocator holds, and taking the largest never overstates the rest.
    others = sum(held) - max(own or held or [0])
    reserved = oom.allocated_bytes + oom.unused_bytes
    if not own and reserved and len(fitting := [one for one in held if one >= reserved]) > 1:
        others = sum(held) - min(fitting)
    if oom.capacity_bytes and others >= max(
        _NOTABLE * oom.capacity_bytes, oom.requested_bytes - oom.free_bytes
    ):
        return (
            f"a neighbour: other processes held {size(others)} of the GPU's "
            f"{size(oom.capacity_bytes)}"
        )
    return ""

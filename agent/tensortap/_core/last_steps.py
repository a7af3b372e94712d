"""Adds the worker's last steps to the errors that it reports itself.

A crash gets them from whoever finds its spool: see `_delivery/spool/crash.py`.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

from tensortap._base.guard import Guard, count
from tensortap._base.records import Attributes
from tensortap._core import out_of_memory
from tensortap._core.rate_limiter import TokenBucket
from tensortap._core.step_log import StepLog
from tensortap._delivery.spool import last_memory, step_ring
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Gpu
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.stored_pb2 import OutOfMemory

# Any exception may yet end the process, and is by then reported. So all get the steps, within a
# bound that keeps a storm cheap.
_BURST, _PER_SECOND = 8, 1
_OOM_BURST, _OOMS_PER_SECOND = 64, 4

_guard = Guard(expected=(MemoryError,), on_failure=lambda _: count("last_steps.no_memory"))


class LastStepsReporter:
    """Decides which errors carry the steps of `log`. Any thread may call it."""

    def __init__(self, log: StepLog) -> None:
        self.gpus: Callable[[], Sequence[Gpu]] = tuple  # as NVML last saw them
        self._log = log
        self._exceptions = TokenBucket(_BURST, _PER_SECOND, lambda: False)
        self._ooms = TokenBucket(_OOM_BURST, _OOMS_PER_SECOND, lambda: False)

    def added_to(self, attributes: Attributes, message: str, *, fatal: bool = False) -> Attributes:
        """Return an error's attributes, with the last steps if it is to have them."""
        if names.ERROR_ECHO in attributes or names.LAST_STEPS in attributes:
            return attributes
        with _guard:
            stack = str(attributes.get(names.EXCEPTION_STACKTRACE, ""))
            oom = None
            if fatal or attributes.get(names.ISSUE_KIND) == IssueKind.STUCK.value:
                is_wanted = True
            else:
                is_wanted = bool(stack) and self._exceptions.take()
            if names.ISSUE_KIND not in attributes:
                oom = out_of_memory.in_error(message, stack)
            if (is_wanted or (oom and self._ooms.take())) and (encoded := self.encoded(oom)):
                added: dict[str, Any] = {names.LAST_STEPS: encoded}
                return {**attributes, **added}
        return attributes

    def encoded(self, oom: OutOfMemory | None = None) -> bytes:
        """A `LastSteps` message, which is empty if there is nothing to say."""
        found = step_ring.read(self._log.snapshot()).steps
        if oom is not None:
            oom.MergeFrom(last_memory.now().figures)
            if oom.source != OutOfMemory.HOST:
                self._add_gpu(oom)
            found.out_of_memory.CopyFrom(oom)
        return found.SerializeToString()

    def _add_gpu(self, oom: OutOfMemory) -> None:
        gpus = self.gpus()
        if len(gpus) > 1:  # The error has only CUDA's number for it, which NVML does not know.
            gpus = [gpu for gpu in gpus if gpu.memory_used_bytes > 0.9 * gpu.memory_total_bytes]
        if len(gpus) != 1:
            return
        oom.gpu = gpus[0].uuid
        if not oom.capacity_bytes and gpus[0].memory_total_bytes:
            oom.capacity_bytes = gpus[0].memory_total_bytes
        for process in gpus[0].processes:
            own = process.pid == os.getpid()
            oom.gpu_processes.add(pid=process.pid, used_bytes=process.used_bytes, own=own)

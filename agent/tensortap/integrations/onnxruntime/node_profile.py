"""Profiles a few runs of an ONNX Runtime session, node by node."""

import bisect
import os
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tensortap._base import context
from tensortap._base.clock import now_ns
from tensortap._base.context import Parent, random_bits
from tensortap._base.guard import count
from tensortap._base.records import Attributes, SpanRecord, TreeSpan
from tensortap._core import agent
from tensortap._core.models import labels
from tensortap.profiler.chrome_trace import Profile, read_profile
from tensortap_proto import attributes as names

MOST_RUNS = 100


class _Run(NamedTuple):
    start_ns: int
    span: Parent | None
    model: Attributes


class NodeProfile:
    """Records a span for each node of a few runs, from ONNX Runtime's profiler.

    Runs borrow its shadow session one at a time, so a node's time says whose it is.
    The profiler writes nothing until it ends, and cannot start again, so its session then goes.
    """

    def __init__(self, build: Callable[[str], Any], runs: int) -> None:
        """`build` loads a shadow session that writes its profile under a path prefix."""
        self._folder = tempfile.TemporaryDirectory(prefix="tensortap-profile-")
        self._shadow = build(os.path.join(self._folder.name, "nodes"))
        self._start_ns = self._shadow.get_profiling_start_time_ns() + now_ns() - time.time_ns()
        self._wanted, self._pid = runs, os.getpid()
        self._runs: list[_Run] = []
        self._busy = threading.Lock()
        agent.add_source(self)

    def borrow(self) -> Any:
        """The session, for the run whose span is open; None if it is busy, done or not wanted."""
        if self._shadow is None or self._pid != os.getpid() or agent.profiling is None:
            return None
        if not self._busy.acquire(blocking=False):
            return None
        if self._shadow is None or len(self._runs) == self._wanted:
            self._busy.release()
            return None
        self._runs.append(_Run(now_ns(), context.current_parent(), labels(context.model.get())))
        return self._shadow

    def give_back(self) -> None:
        self._busy.release()

    def send_if_complete(self) -> None:
        if len(self._runs) == self._wanted:
            self.drain(0)

    def tick(self) -> None:
        """Ending the profiler may call CUDA, which the agent's thread must not."""

    def drain(self, deadline: float) -> bool:
        if self._pid != os.getpid():  # The file is the parent's.
            return True
        if not self._busy.acquire(timeout=max(deadline - time.monotonic(), 0)):
            return False
        shadow, self._shadow = self._shadow, None
        self._busy.release()
        if shadow is not None:
            agent.remove_source(self)
            with self._folder:
                path = shadow.end_profiling()
                if self._runs and (running := agent.running):
                    self._send(running, read_profile(path, start_ns=self._start_ns))
        return True

    def _send(self, running: agent.Agent, profile: Profile) -> None:
        starts = [run.start_ns for run in self._runs]
        trees: list[list[TreeSpan]] = [[] for _ in starts]
        placed: dict[int | None, tuple[int, int]] = {}  # by position: its run, and its id
        for position, span in enumerate(profile.spans):
            # The profiler's own wrappers of the load and of a run say what the run's span does.
            if span.attributes[names.PROFILE_KIND] == "session":
                continue
            by_time = max(bisect.bisect(starts, (span.start_ns + span.end_ns) // 2) - 1, 0)
            run, above = placed.get(span.parent, (by_time, None))
            placed[position] = run, (own := random_bits(64))
            attributes = {**span.attributes, **self._runs[run].model}
            record = SpanRecord(span.name, span.start_ns, span.end_ns, None, attributes)
            trees[run].append(TreeSpan(record, own, above))
        for owner, tree in zip(self._runs, trees, strict=True):
            running.record_tree(tree, owner.span, keep=True)
        if profile.dropped:
            count("onnxruntime.node_spans_dropped", profile.dropped)

"""The runs of one watch's canary, from their way to the host until a heartbeat takes them."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from tensortap._base.guard import guard
from tensortap._core import agent
from tensortap._core.checks import check
from tensortap.tensors.canary.pace import RUNS
from tensortap_proto import fleet_pb2
from tensortap_proto.canaries import Run, distance, write_runs
from tensortap_proto.fleet_pb2 import Check

_ROUNDING = 1e-4
_MOST_MODES = 16
_EXPERTS = re.compile(r"Expert|Mo[Ee]|MOE")


class Sink(Protocol):
    """Takes what a watch's hooks see while a canary runs. `runner` says whose hooks they are."""

    alone: bool  # No request is in the batch, so nothing else is to be recorded.

    def given(self, runner: object, arguments: object) -> None: ...

    def layer(self, runner: object, name: str, tensors: list[Any]) -> None: ...


sketching: ContextVar[Sink | None] = ContextVar("tensortap.canary", default=None)


def is_alone() -> bool:
    """Whether this code runs for a watch's canary, and so is no step of any watch."""
    return (sink := sketching.get()) is not None and sink.alone


def has_experts(model: Any) -> bool:
    """There a last bit can send a token to another expert, so sound runs are further apart."""
    modules = model.named_modules()
    return any(_EXPERTS.search(type(one).__name__) or "experts" in name for name, one in modules)


class Rounds(Protocol):
    """Runs a watch's canary when that is due. The first two are for the model's threads."""

    def after_step(self, *, failed: bool) -> None: ...

    def when_idle(self) -> None: ...

    def after_fork(self) -> None: ...


class Result(NamedTuple):
    input: int
    dtype: str
    vocabulary: int
    run: Run
    adapters: tuple[str, ...] = ()


class History:
    """Keeps the first round and the latest. Only `run_if_due` may reach a GPU.

    A worker may switch TF32 or adapters from step to step, so each such mode has its own past.
    """

    def __init__(self) -> None:
        self.state: Check | None = None  # None without a canary, or if a plugin speaks for it
        self.rounds: Callable[[], Rounds | None] = lambda: None  # a weak reference
        self.restarts = 0
        self.routed = False  # The model has experts.
        self.lock = threading.RLock()
        self._waiting: deque[tuple[float, Callable[[], Result | None]]] = deque(maxlen=2 * RUNS)
        self._kept: list[tuple[float, Result]] = []  # of the latest mode
        self._by_mode: dict[object, list[tuple[float, Result]]] = {}
        self._varies = False

    def add(self, arrived: Callable[[], Result | None]) -> None:
        """`arrived` returns None while a device is still at work."""
        with self.lock:
            self._waiting.append((time.monotonic(), arrived))

    def run_if_due(self, *, after_step: bool, failed: bool) -> None:
        """Only for a model's thread, outside any step of this watch."""
        if (rounds := self.rounds()) and not is_alone():
            with guard:
                if after_step:
                    rounds.after_step(failed=failed)
                else:
                    rounds.when_idle()

    def poll(self) -> None:
        with self.lock:
            while self._waiting and (result := self._waiting[0][1]()):
                self._enter(self._waiting.popleft()[0], result)
                agent.beat_soon()

    def has_moved(self) -> bool:
        """Whether the latest run differs from the first by more than float32 rounds."""
        with self.lock:
            runs = [result.run.sketches for _, result in self._kept] or [{}]
        pairs = ((first, runs[-1].get(name, first)) for name, first in runs[0].items())
        return not all(distance(*pair) <= _ROUNDING for pair in pairs)

    def restart(self) -> None:
        with self.lock:
            self._waiting.clear()
            self._kept, self._by_mode, self._varies = [], {}, False
            self.restarts += 1

    def note(self, state: Check.State = Check.ON, reason: str = "") -> None:
        before, self.state = self.state, check("canary", state, reason)
        if before and before != self.state:
            agent.beat_soon()

    def checks(self) -> list[Check]:
        if self._varies:
            return [check("canary", Check.UNAVAILABLE, "its input differs from run to run")]
        if not self.state:
            return []
        if self.state.state != Check.UNAVAILABLE and not (self._kept or self._waiting):
            return [check("canary", Check.UNAVAILABLE, "it has not run with these weights yet")]
        return [check("canary", self.state.state, self.state.reason)]

    def describe(self, model: fleet_pb2.Model) -> None:
        with self.lock:
            kept = [] if self._varies else list(self._kept)
        if kept:
            canary, now = model.canary, time.monotonic()
            canary.input, canary.dtype, canary.vocabulary = kept[-1][1][:3]
            canary.routed = self.routed
            aged = (replace(one.run, age_millis=round((now - at) * 1000)) for at, one in kept)
            write_runs(canary, aged)

    def after_fork(self) -> None:
        """The child has the same weights, so the runs are its own past too."""
        self.lock = threading.RLock()
        self._waiting.clear()
        if rounds := self.rounds():
            rounds.after_fork()

    def _enter(self, at: float, result: Result) -> None:
        mode = result.dtype, result.adapters
        kept = self._by_mode.pop(mode, [])
        if len(self._by_mode) >= _MOST_MODES:
            del self._by_mode[next(iter(self._by_mode))]
        # Such an input may be a user's, so nothing more is said about it.
        self._varies |= bool(kept) and kept[0][1].input != result.input
        number = kept[-1][1].run.number + 1 if kept else 1
        entry = at, result._replace(run=replace(result.run, number=number))
        self._kept = self._by_mode[mode] = [*kept, entry]
        del self._kept[RUNS:-RUNS]

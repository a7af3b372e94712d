"""`Watch`, the handle on a watched model, and the options that every runtime's watch takes."""

import contextlib
import functools
import inspect
import itertools
import operator
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

from tensortap._base.guard import count, guard, warn_once
from tensortap._core.answers import Answer
from tensortap._core.models import Model, registry
from tensortap._core.outputs import outputs
from tensortap._core.step import ModelKey, Step
from tensortap.tensors.anomaly import Anomaly
from tensortap.tensors.baseline import Thresholds
from tensortap.tensors.canary.history import is_alone
from tensortap.tensors.checksums.scan import Parameter
from tensortap.tensors.checksums.schedule import ChecksumSchedule
from tensortap.tensors.report import StatsReporter
from tensortap.tensors.rows import openers
from tensortap.tensors.runner import StepRunner
from tensortap_proto.step_times import PHASES

_CLOSE_SECONDS = 2.0
# Runners whose memory a GPU may still write to.
_abandoned: list[StepRunner] = []


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """The arguments of `tensortap.watch` that do not depend on the runtime."""

    name: str | None = None
    version: str | None = None
    loaded: Model | None = None  # what gives the defaults of those two
    every: int = 1
    statistics: Iterable[str] | None = None
    on_anomaly: Callable[[Anomaly], object] | None = None
    thresholds: Thresholds = field(default_factory=Thresholds)
    window: float = 10.0
    shard: str | int | None = None
    advises: bool = True  # whether warnings say how to call `watch`

    def __post_init__(self) -> None:
        if not (isinstance(self.every, int) and self.every >= 1):
            raise ValueError(f"every must be a whole number from 1, not {self.every!r}")
        if not self.window > 0:
            raise ValueError(f"window must be above 0 seconds, not {self.window!r}")
        callback = self.on_anomaly
        if callback and (not callable(callback) or inspect.iscoroutinefunction(callback)):
            raise TypeError(f"on_anomaly must be a plain function, not {callback!r}")
        if not isinstance(self.shard, str | int | None):
            raise TypeError(f"shard must be text or a whole number, not {self.shard!r}")

    def new_runner(
        self,
        model: object,
        *,
        default_name: str,
        capacity: int,
        has_layers: bool,
        parameters: Iterable[Parameter] | None = None,
        default_shard: Callable[[], str] = str,
    ) -> StepRunner:
        """`capacity` is the most tensors that it probes, and `parameters` get checksums."""
        registry.close_orphans()
        key = self._key(self.loaded or registry.owner_of(model), default_name)
        shard = default_shard if self.shard is None else functools.partial(str, self.shard)
        return StepRunner(
            key,
            capacity=capacity,
            has_layers=has_layers,
            reporter=StatsReporter(key, self.statistics),
            checksums=ChecksumSchedule(key, parameters, shard),
            thresholds=self.thresholds,
            window=self.window,
            every=self.every,
            on_anomaly=self.on_anomaly,
            advises=self.advises,
        )

    def _key(self, loaded: Model | None, default_name: str) -> ModelKey:
        name = str(self.name or (loaded.name if loaded else default_name))
        if self.version not in (None, ""):
            return name, str(self.version)
        return name, loaded.version if loaded and loaded.name == name else None


class _Scope:
    """Runs a `with` block as a step."""

    __slots__ = ("_runner", "_step")

    def __init__(self, runner: StepRunner, step: Step) -> None:
        self._runner, self._step = runner, None if runner.closed or is_alone() else step

    def __enter__(self) -> None:
        if self._step:
            with guard:
                if len(self._step.request_ids) > 1:
                    self._step.openers = openers(sys._getframe(1))
                self._runner.begin(self._step)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._step:
            if error is not None:
                self._runner.report_error(self._step, error)
            with guard:
                self._runner.end(self._step, failed=kind is not None)
            if (error is None or isinstance(error, Exception)) and not self._step.warmup:
                self._runner.between_steps(failed=error is not None)


class Watch:
    """A watched model. It stays watched until `close`, or until a `with` block over it ends."""

    def __init__(
        self,
        model: object,
        runner: StepRunner,
        detach: Callable[[], None],
        profile: Callable[[int], None] | None = None,
    ) -> None:
        self._runner, self._detach, self._profile = runner, detach, profile
        self._entry = Model(runner.model, model, release=self.close, watch=runner)
        with guard:
            runner.checksums.read_all()
        registry.add(self._entry)

    def step(
        self,
        request_ids: Iterable[object] = (),
        *,
        live_rows: int | None = None,
        rows_per_request: Iterable[int] | None = None,
        phase: str | None = None,
        load: int | None = None,
        context: int | None = None,
    ) -> _Scope:
        """Make all that runs in a `with` block one step. Open it outside compiled code.

        A row is an index of a tensor's first dimension. Row i belongs to `request_ids[i]`, unless
        `rows_per_request` says how many consecutive rows each has. Rows from `live_rows` on (by
        default, those beyond `rows_per_request`) are padding. An exception that leaves the block is
        reported with those requests, and propagates. `phase` is "prefill", "decode" or "mixed".
        `load` is the amount of work, such as a count of tokens; by default, the live rows.
        `context` is the summed length of the sequences, for comparing step times at equal load.
        """
        step = Step()
        with guard:
            ids = [request_ids] if isinstance(request_ids, str) else request_ids
            step.request_ids = tuple(map(str, ids))
            if live_rows is not None or rows_per_request is not None:
                _assign_rows(step, live_rows, rows_per_request)
            if phase in PHASES:
                step.phase = phase
            elif phase is not None:
                count("tensors.bad_step_arguments")
                warn_once("phase", f"watch.step() ignores a phase that is not one of {PHASES}")
            if load is not None:
                _assign_count(step, "load", load)
            if context is not None:
                _assign_count(step, "context", context)
        return _Scope(self._runner, step)

    def output(
        self,
        request_id: object,
        token_ids: Any,
        *,
        prompt: Any = None,
        finish_reason: str | None = None,
        temperature: float | None = None,
        forced: bool = False,
        entropy: Any = None,
        drafted: int = 0,
        accepted: int = 0,
    ) -> None:
        """Note a request's finished answer, without its prompt. Only numbers about it are sent.

        `token_ids` is a list, array or tensor of ints, and so is `prompt`, unless it is text.
        `temperature` is 0 for greedy decoding. `forced` says that the client bent the answer, as
        with ignore_eos. `entropy` is the mean of its tokens', in nats. `drafted` and `accepted`
        count the tokens of speculative decoding. It never waits for a GPU; bad input is a warning.
        """
        if self._runner.closed:
            return
        with guard:
            model, name = self._runner.model, str(request_id)
            if entropy is not None:
                outputs.add_entropy(model, name, entropy)
            outputs.add_drafts(model, name, drafted=drafted, accepted=accepted)
            answer = Answer(token_ids, prompt, None, temperature, forced)
            outputs.add_answer(model, name, answer, finish_reason or "")

    def warmup(self) -> _Scope:
        """Ignore the dummy data that runs in a `with` block. Graphs captured there get probes."""
        return _Scope(self._runner, Step(warmup=True))

    @contextlib.contextmanager
    def updating(self, revision: str | None = None) -> Iterator[None]:
        """Announce that a `with` block changes weights. Its end reads them all, and waits for that.

        Replicas are compared only within one `revision`. Without a name, an update is compared
        only with those that had the same result.
        """
        self._runner.checksums.begin_update()
        completed = None  # Half an update is not that revision.
        try:
            yield
            completed = None if revision is None else str(revision)
        finally:
            self._runner.end_update(completed)

    def poll(self) -> None:
        """Call `on_anomaly` for the steps that the GPU has finished. Does not wait for it.

        It also runs the canary if that is due, which a worker without steps would never do.
        """
        with guard:
            self._runner.end_loose_step()
            self._runner.poll()
        self._runner.between_steps(after_step=False)

    def profile(self, *, runs: int = 1) -> None:
        """Give each of an ONNX Runtime session's next `runs` runs a span for each node.

        This loads the model a second time, until those runs are over.
        """
        if self._profile is None:
            raise TypeError("profile() is for ONNX Runtime; for torch, use tap.profiler.capture()")
        self._profile(runs)

    def close(self) -> None:
        """Leave the model as it was, take back its registration and send what is left."""
        if not self._runner.closed:
            with guard:
                registry.remove([self._entry])
                if all(one.model != self._runner.model for one in registry.watches()):
                    outputs.forget(self._runner.model)
                self._detach()
                if not self._runner.close(time.monotonic() + _CLOSE_SECONDS):
                    _abandoned.append(self._runner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def runner_of(watch: Watch) -> StepRunner:
    """For adapters, which begin and end steps from callbacks."""
    return watch._runner


def _assign_rows(step: Step, live_rows: int | None, counts: Iterable[int] | None) -> None:
    try:
        sizes = [] if counts is None else [_whole(size) for size in counts]
        if counts is not None and len(sizes) != len(step.request_ids):
            raise ValueError("rows_per_request needs one count for each request id")
        step.live_rows = sum(sizes) if live_rows is None else _whole(live_rows)
        step.row_ends = tuple(itertools.accumulate(sizes))
    except (TypeError, ValueError) as error:
        count("tensors.bad_step_arguments")
        warn_once(("step", str(error)), f"watch.step() treats all rows as live: {error}")


def _assign_count(step: Step, name: str, number: int) -> None:
    try:
        setattr(step, name, _whole(number))
    except (TypeError, ValueError) as error:
        count("tensors.bad_step_arguments")
        warn_once((name, str(error)), f"watch.step() ignores its {name}: {error}")


def _whole(number: Any) -> int:
    if getattr(number, "is_cuda", False):
        raise TypeError("reading a count from a GPU tensor would wait for the GPU")
    if operator.index(number) < 0:
        raise ValueError("a count is negative")
    return operator.index(number)

"""`watch`: a model's layers, checked in every step."""

import contextlib
import functools
import inspect
import itertools
import operator
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, Self

from tensortap._base.guard import count, guard, warn_once
from tensortap._core import agent, watched
from tensortap.errors.capture import capture_exception
from tensortap.models.registry import Key, Model, is_module, is_session, registry, uncompiled
from tensortap.tensors.anomaly import Anomaly
from tensortap.tensors.baseline import Thresholds
from tensortap.tensors.checksums.scan import Parameter
from tensortap.tensors.checksums.schedule import ChecksumSchedule
from tensortap.tensors.monitor import Monitor
from tensortap.tensors.report import Report
from tensortap.tensors.step import PHASES, Step
from tensortap_proto.attributes import REQUEST_ID

_CLOSE_SECONDS = 2.0
# Monitors whose memory a GPU may still write to.
_abandoned: list[Monitor] = []
# Watches whose model is gone. Garbage collection runs on any thread, so the next `watch`
# closes them.
_orphans: list["Watch"] = []


class _Scope:
    __slots__ = ("_monitor", "_step")

    def __init__(self, monitor: Monitor, step: Step) -> None:
        self._monitor, self._step = monitor, None if monitor.closed else step

    def __enter__(self) -> None:
        if self._step:
            with guard:
                self._monitor.begin(self._step)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._step:
            if isinstance(error, Exception) and self._step.request_ids:
                # Here, since the events around the step do not know its requests or its model.
                request_ids = tuple(dict.fromkeys(self._step.request_ids))
                capture_exception(error, attributes={REQUEST_ID: request_ids})
            with guard:
                self._monitor.end(self._step, failed=kind is not None)


class Watch:
    """A watched model. It stays watched until `close`, or until a `with` block over it ends."""

    def __init__(
        self,
        model: object,
        monitor: Monitor,
        detach: Callable[[], None],
        profile: Callable[[int], None] | None = None,
    ) -> None:
        self._monitor, self._detach, self._profile = monitor, detach, profile
        self._entry = Model(monitor.model, model, owned=False, release=self.close)
        registry.add(self._entry)
        self._on_collection = weakref.finalize(model, _orphan, self)
        with guard:
            monitor.audit.read_all()
        agent.add_source(monitor)
        watched.add(monitor)

    def step(
        self,
        request_ids: Iterable[object] = (),
        *,
        live_rows: int | None = None,
        rows_per_request: Iterable[int] | None = None,
        phase: str | None = None,
    ) -> _Scope:
        """Make all that runs in a `with` block one step. Open it outside compiled code.

        A row is an index of a tensor's first dimension. Row i belongs to `request_ids[i]`, unless
        `rows_per_request` says how many consecutive rows each has. Rows from `live_rows` on (by
        default, those beyond `rows_per_request`) are padding. An exception that leaves the block is
        reported with those requests, and propagates. `phase` is "prefill", "decode" or "mixed".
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
        return _Scope(self._monitor, step)

    def warmup(self) -> _Scope:
        """Ignore the dummy data that runs in a `with` block. Graphs captured there get probes."""
        return _Scope(self._monitor, Step(checked=False))

    @contextlib.contextmanager
    def updating(self, revision: str | None = None) -> Iterator[None]:
        """Announce that a `with` block changes weights. Its end reads them all, and waits for that.

        Replicas are compared only within one `revision`. Without a name, an update is compared
        only with those that had the same result.
        """
        with self._monitor.audit.updating(None if revision is None else str(revision)):
            try:
                yield
            finally:
                with guard:
                    self._monitor.forget_history()

    def poll(self) -> None:
        """Call `on_anomaly` for the steps that the GPU has finished. Does not wait for it."""
        with guard:
            self._monitor.poll()

    def profile(self, *, runs: int = 1) -> None:
        """Give each of an ONNX Runtime session's next `runs` runs a span for each node.

        This loads the model a second time, until those runs are over.
        """
        if self._profile is None:
            raise TypeError("profile() is for ONNX Runtime; for torch, use tap.profiler.capture()")
        self._profile(runs)

    def close(self) -> None:
        """Leave the model as it was, take back its registration and send what is left."""
        if not self._monitor.closed:
            with guard:
                self._on_collection.detach()
                registry.discard(self._entry)
                watched.remove(self._monitor)
                self._detach()
                agent.remove_source(self._monitor)
                if not self._monitor.close(time.monotonic() + _CLOSE_SECONDS):
                    _abandoned.append(self._monitor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def watch(
    model: Any,
    *,
    name: str | None = None,
    version: str | None = None,
    leaves: bool = False,
    modules: Iterable[str] | None = None,
    intermediates: Iterable[str] | None = None,
    every: int = 1,
    statistics: Iterable[str] | None = None,
    on_anomaly: Callable[[Anomaly], object] | None = None,
    explosion: float | None = 100.0,
    overflow: float | None = 0.75,
    window: float = 10.0,
    checksums: Any = True,
    shard: str | int | None = None,
) -> Watch:
    """Check a torch module's blocks and outputs, or an ONNX Runtime session's, in every step.

    Call it before the model is compiled or captured. It compiles the kernels, so no step does.
    `model` may also be what `models.load` returned.

    name, version: what it is registered as; by default, what `models.load` registered it as.
    leaves: also probe every leaf module.
    modules: probe the modules whose names match these shell patterns, instead of the blocks.
    intermediates: also probe a session's inner values whose names match these shell patterns.
    every: check only every Nth step.
    statistics: the names of those to send for healthy steps; all by default.
    on_anomaly: gets each `Anomaly`, on a thread that ends a step or calls `poll`.
    explosion: how many times its largest magnitude so far a layer may reach; None for no limit.
    overflow: the fraction of the largest fp16 or fp8 value that a layer may reach, or None.
    window: the seconds of healthy steps that one span summarises.
    checksums: whether to keep checking a torch module's parameters, which are read once now;
        or another module, whose parameters to check instead.
    shard: which part of a split model this is, or "" for a whole one. Only equal shards are
        compared. By default, the rank in torch.distributed.
    """
    loaded = model if isinstance(model, Model) else None
    model = uncompiled(loaded.instance if loaded else model)
    if is_session(model):
        if leaves or modules is not None:
            raise TypeError("leaves and modules are for torch; a session takes intermediates")
    elif not is_module(model):
        raise TypeError(
            "watch() takes a torch.nn.Module or an onnxruntime.InferenceSession, "
            f"not {type(model).__name__}"
        )
    elif intermediates is not None:
        raise TypeError("intermediates is for ONNX Runtime; a torch module takes modules")
    if not (isinstance(every, int) and every >= 1):
        raise ValueError(f"every must be a whole number from 1, not {every!r}")
    if not window > 0:
        raise ValueError(f"window must be above 0 seconds, not {window!r}")
    if on_anomaly and (not callable(on_anomaly) or inspect.iscoroutinefunction(on_anomaly)):
        raise TypeError(f"on_anomaly must be a plain function, not {on_anomaly!r}")
    if not (isinstance(checksums, bool) or is_module(checksums)):
        raise TypeError(f"checksums must be True, False or a torch module, not {checksums!r}")
    if not isinstance(shard, str | int | None):
        raise TypeError(f"shard must be text or a whole number, not {shard!r}")
    while _orphans:
        _orphans.pop().close()
    loaded = loaded or registry.owner_of(model)

    def new_monitor(
        default_name: str,
        capacity: int,
        *,
        has_layers: bool,
        parameters: Iterable[Parameter] | None = None,
        default_shard: Callable[[], str] = str,
    ) -> Monitor:
        key = _identity(name, version, loaded, default_name)
        return Monitor(
            key,
            capacity=capacity,
            has_layers=has_layers,
            report=Report(key, statistics),
            audit=ChecksumSchedule(
                key, parameters, default_shard if shard is None else lambda: str(shard)
            ),
            thresholds=Thresholds(explosion=explosion, overflow=overflow),
            window=window,
            every=every,
            on_anomaly=on_anomaly,
        )

    if is_session(model):
        from tensortap.integrations.onnxruntime import plan as session_plan
        from tensortap.integrations.onnxruntime.runs import attach

        values = session_plan.Plan(model, patterns=_listed(intermediates))
        monitor = new_monitor(values.model_name, values.capacity, has_layers=False)
        runs = attach(model, values, monitor)
        return Watch(model, monitor, functools.partial(runs.detach, monitor), runs.profile)

    from tensortap.integrations.pytorch.hooks import Hooks
    from tensortap.integrations.pytorch.parameters import Parameters, default_shard
    from tensortap.integrations.pytorch.plan import Plan

    plan = Plan(model, leaves=leaves, patterns=_listed(modules))
    weights = model if checksums is True else checksums
    monitor = new_monitor(
        plan.model_name,
        plan.capacity,
        has_layers=bool(plan.layers),
        parameters=None if weights is False else Parameters(weights),
        default_shard=default_shard,
    )
    return Watch(model, monitor, Hooks(plan, monitor).remove)


def _orphan(watch: Watch) -> None:
    _orphans.append(watch)
    watch._monitor.orphaned = True  # Garbage collection may interrupt the holder of any lock.


def _identity(name: object, version: object, loaded: Model | None, default_name: str) -> Key:
    name = str(name or (loaded.name if loaded else default_name))
    if version not in (None, ""):
        return name, str(version)
    return name, loaded.version if loaded and loaded.name == name else None


def _listed(patterns: Iterable[str] | None) -> Iterable[str] | None:
    if patterns is None:
        return None
    return [patterns] if isinstance(patterns, str) else [str(pattern) for pattern in patterns]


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


def _whole(number: Any) -> int:
    if getattr(number, "is_cuda", False):
        raise TypeError("reading a row count from a GPU tensor would wait for the GPU")
    if operator.index(number) < 0:
        raise ValueError("a row count is negative")
    return operator.index(number)

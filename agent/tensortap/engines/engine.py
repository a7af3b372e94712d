"""The part of an inference engine's plugin that is the same for every engine.

An engine's own module is a table of `Hook`s, whose callbacks drive an `Engine`, and a function that
describes the engine's batch as a `Step`.
"""

from __future__ import annotations

import logging
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import Token
from importlib.util import find_spec
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple

from tensortap._api import flush, identify, init
from tensortap._base import context, env
from tensortap._base.clock import now_ns
from tensortap._base.forks import reset_in_child
from tensortap._base.guard import Guard, count, guard, warn_once
from tensortap._base.imports import after_import
from tensortap._base.patch import Patch, observing
from tensortap._core import agent, checks, failure
from tensortap._core.step import ModelKey, Step
from tensortap.engines import membership
from tensortap.engines.canary import EngineCanary
from tensortap.engines.step_trace import Call, StepTrace
from tensortap.profiler.event import Event
from tensortap.tensors.canary.history import sketching
from tensortap.tensors.runner import StepRunner, observed
from tensortap.tensors.watch import Options, Watch, runner_of
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Check

if TYPE_CHECKING:
    from torch import nn

_PROMPT_TAIL = 64  # tokens
_FATAL_FLUSH_SECONDS = 2.0  # vLLM leaves 4 s between SIGTERM and SIGKILL.

_own_settings: object = None  # those of the agent that the plugin started, which a fork keeps
_inherited_span: object = None


class Hook(NamedTuple):
    """One of the engine's methods, and what to call around it. Both callbacks get the adapter."""

    owner: str  # a key of the `owners` that `Feature.attach` is given
    method: str
    before: Callable[..., object] | None = None  # also gets the call's arguments
    after: Callable[[Any, Any, BaseException | None], object] | None = None  # result and exception


class Feature(Guard):
    """A part of a plugin that relies on the engine's private names, and has a check of its name.

    As a guard, it takes an error that a changed name would cause for just that, and says so once.

    `requests` and `request_ids` tie findings to requests. `outputs`, `entropy` and `drafts`
    describe the answers, and `step_load` and `waits` serve the check for slow replicas. Without
    `errors` a failure may count twice, without `clean_stop` a stop may look like a crash, and
    without `identity` a worker may lack its rank.
    """

    def __init__(self, engine: str, name: str) -> None:
        """`engine` is the name that users know, such as "vLLM"."""
        mismatches = (AttributeError, ImportError, TypeError)
        super().__init__(name, expected=mismatches, on_failure=self._mismatch)
        self._engine, self.name = engine, name

    def works(self) -> None:
        checks.note(self.name)

    def is_off(self, reason: str) -> None:
        """By the user's choice, so with no warning."""
        checks.note(self.name, Check.OFF, reason)

    def is_wanted(self, variable: str) -> bool:
        """Whether the user has left it on, by not setting `variable` to 0."""
        if (found := env.first(variable)) and found.value.strip().lower() in ("0", "false"):
            self.is_off(f"{variable} is 0")
            return False
        return True

    def is_unavailable(self, reason: str) -> None:
        checks.note(self.name, Check.UNAVAILABLE, reason)
        message = f"tensortap's {self.name!r} check is unavailable: {reason}"
        warn_once((self._engine, reason), message)

    def attach(self, hooks: Sequence[Hook], owners: Mapping[str, object], adapter: object) -> bool:
        """Apply all of `hooks` and return True, or none if the engine lacks one of the methods."""
        with self:
            for hook in hooks:
                getattr(owners[hook.owner], hook.method)
            for hook in hooks:
                if hook.before or hook.after:
                    self.patch(hook, owners, adapter).apply()
            return True
        return False

    def patch(self, hook: Hook, owners: Mapping[str, object], adapter: object) -> Patch:
        """A hook that is yet to be applied."""
        owner, method, before, after = hook
        around = observing(
            before=before and before.__get__(adapter),
            after=after and after.__get__(adapter),
            guard=self,
        )
        return Patch(owners[owner], method, around)

    def after_import(self, module: str, react: Callable[[Any], object]) -> None:
        """Call `react` with one of the engine's modules, if and when the process imports it."""

        def guarded(imported: object) -> None:
            with self:
                react(imported)

        with self:
            if module not in sys.modules and find_spec(module) is None:
                raise ImportError(f"it has no module {module}")
            after_import(module, guarded)

    def _mismatch(self, error: Exception) -> None:
        count(f"{self._engine.lower()}.mismatches")
        self.is_unavailable(f"this {self._engine} is not as tensortap expects: {error}")


class Engine:
    """One worker's model and steps, driven by callbacks that run before and after its methods.

    A step may take several calls of the engine. It is a trace, `NAME.step`, with a span for each.
    """

    def __init__(self, name: str, model: ModelKey | None) -> None:
        self.step: Step | None = None  # the open one
        self.canary = EngineCanary(self._runner)
        self._name, self._model = name, model
        self._watch: Watch | None = None
        self._step_runner: StepRunner  # These two are set with the watch,
        self._trace: StepTrace
        self._span: Event  # and these with the step.
        self._new_requests: Sequence[str]
        self._calls: list[Call]
        # The open call's method and start, and what restores the context after it.
        self._call: tuple[str, int, Token[dict[str, Any]]] | None = None
        self._warmups: list[Step] = []
        self.warming_up = self.updating = False  # Only the engine's methods change these.
        self._revision: str | None = None  # that the update under way leads to

    def model_loaded(
        self,
        model: nn.Module,
        *,
        layers: Collection[str],
        checksums: bool,
        shard: str | None,
        outputs: Callable[[tuple[Any, ...], Any], Any] | None = None,
    ) -> None:
        """Watch `model`, with probes on the layers in those of its children that `layers` names.

        `outputs` finds a layer's tensors from its arguments and result, if that lacks some.
        """
        from tensortap.integrations.pytorch.hooks import watch_module

        self.close()
        options = self._options(shard)
        watch = watch_module(
            model, options, checksums=checksums, engine_layers=layers, layer_outputs=outputs
        )
        self._use(watch)

    def waits_for(self, ranks: Sequence[int]) -> None:
        """Name the loaded model's tensor-parallel group, which a replayed graph does not show."""
        self._runner().times.rank_group = ranks

    def close(self) -> None:
        self.end_step()
        watch, self._watch, self.updating = self._watch, None, False
        if watch:
            watch.close()

    def begin_warmup(self, *, can_hang: bool = False) -> None:
        """Until `end_warmup`, the engine runs dummy data. Graphs that it captures get probes.

        With `can_hang` it is as short as any step, and is reported if it is stuck.
        """
        self._warmups.append(step := Step(warmup=True, thread=get_ident() if can_hang else None))
        self.warming_up = True
        if self._watch:
            self._step_runner.begin(step)

    def end_warmup(self) -> None:
        self.canary.step_ended()
        step = self._warmups.pop()
        self.warming_up = bool(self._warmups)
        if isinstance(step.runner, StepRunner):
            step.runner.end(step)

    def begin_step(self, step: Step, *, new_requests: Sequence[str] = ()) -> None:
        """Open a step. No probe of it runs until `start_checking`."""
        if self.step:
            self.end_step()
        if _inherited_span is not None and context.current_span() is _inherited_span:
            context.variable.set({})
        runner = self._step_runner if self._watch else self._runner()
        self._span, self._new_requests, self._calls = self._trace.begin(step), new_requests, []
        self.step, step.shared_cache, step.checked = step, True, False
        runner.begin(step)

    def start_checking(self) -> None:
        """Say that the open step's rows are described, so that padding can be told from a fault."""
        if self.step:
            self._step_runner.start_checking(self.step)

    def observe(self, name: str, tensor: object) -> None:
        """Probe a tensor of the open step, as it is now."""
        if (step := self.step) and step.checked and tensor is not None and not self._warmups:
            self._step_runner.probe(step, observed(name), tensor)

    def begin_call(self, method: str) -> None:
        """The open step runs on this thread until `end_call`. Only in a call can it be stuck."""
        if step := self.step:
            if self._call:
                self.end_call()
            step.thread, variable = get_ident(), context.variable
            inner = variable.get()
            if self._span._agent:
                inner = {**inner, context.span_key: self._span}
            self._call = method, now_ns(), variable.set(inner)

    def end_call(self) -> None:
        if step := self.step:
            step.thread = None
        if self._call:
            (method, start_ns, token), self._call = self._call, None
            self._calls.append((method, start_ns, now_ns()))
            try:  # noqa: SIM105 - `suppress` would be three more calls
                context.variable.reset(token)
            except ValueError:  # Another thread is closing the engine.
                pass

    def end_step(self, error: BaseException | None = None) -> None:
        """This also ends its call."""
        if (step := self.step) is None:
            return
        if sketching.get():
            self.canary.step_ended()
        if error is not None:
            self._step_runner.report_error(step, error)
        in_call = self._call is not None
        self.end_call()
        self.step = None
        try:
            self._step_runner.end(step, failed=error is not None)
        finally:
            self._trace.end(self._span, step, self._calls, self._new_requests, error, in_call)

    def requests_finished(self, request_ids: Iterable[str]) -> None:
        if running := agent.running:
            for request_id in request_ids:
                running.requests.finish(request_id)

    def weights_changing(self, revision: str | None = None) -> None:
        """Read no weight until `weights_settled`: they may change, or even be unmapped."""
        if self._watch and not self.updating:
            self.updating, self._revision = True, revision
            self.canary.abandon()
            self._step_runner.checksums.begin_update()

    def weights_settled(self) -> None:
        """Read all weights, and take them to be right."""
        if self._watch and self.updating:
            self.updating = False
            self._step_runner.end_update(self._revision)

    def fault(self) -> str:
        """What makes this worker unfit to serve now, or "". Any thread may ask."""
        if watch := self._watch:
            runner = runner_of(watch)
            if any(step.stuck for step in runner.open_steps()):
                return "a step is stuck"
            if weight := runner.checksums.changed_weight:
                return f"the weight {weight} has changed in place"
        return ""

    def _runner(self) -> StepRunner:
        if self._watch is None:  # The load went unseen. Steps are still timed, and can be stuck.
            runner = self._options(None).new_runner(
                self, default_name=self._name, capacity=1, has_layers=False
            )
            self._use(Watch(self, runner, detach=lambda: None))
        return self._step_runner

    def _use(self, watch: Watch) -> None:
        runner = runner_of(watch)
        self._step_runner, self._trace = runner, StepTrace(self._name, runner.model)
        self._watch = watch

    def _options(self, shard: str | None) -> Options:
        name, version = self._model or (None, None)
        return Options(name=name, version=version, shard=shard, advises=False)


def start_agent(
    service: str,
    resource: Mapping[str, object],
    *,
    role: str | None = None,
    server: str | None = None,
    data_parallel_rank: int | None = None,
) -> None:
    """Start an agent from the environment, or tell the running one what the process has learnt.

    The process joins its parent's replica, or else begins one; `membership.join` has the rules.
    A call that brings news replaces the agent with one that has the same instance id, since a
    worker learns its role, rank and GPU late, and what is spooled or queued has the old resource.
    An agent that the program started keeps its settings, and its own word on the resource.
    Raises ValueError, having changed nothing, if a setting is invalid.
    """
    global _own_settings
    running, attributes = agent.running, env.pairs(env.first("OTEL_RESOURCE_ATTRIBUTES"))
    instance = running.pipeline.instance_id if running else membership.instance_id(attributes)
    learnt = membership.join(instance, resource, role, server, data_parallel_rank)
    if not running:
        named = names.SERVICE_NAME in attributes or env.first("OTEL_SERVICE_NAME")
        init(service=None if named else service, resource=learnt)
        _own_settings = agent.running and agent.running.settings
    else:
        identify(learnt, overriding=running.settings is _own_settings)
    if agent.running and (assignment := agent.running.config.identity.assignment):
        # Every process of an engine sees all its GPUs, and only a rank reports on one.
        own = learnt.get(names.GPU_ID)
        assignment.settle([str(own)] if own else [])


def worker_resource(rank: int, device: Any) -> dict[str, object]:
    """An engine's workers see every GPU and have no LOCAL_RANK, so only they know their own."""
    if getattr(device, "type", None) != "cuda":
        return {names.RANK: rank}
    found = sys.modules["torch"].cuda.get_device_properties(device)
    return {names.RANK: rank, names.GPU_ID: f"GPU-{found.uuid}", names.GPU_MODEL: found.name}


def missing_names(needed: Mapping[str, Iterable[str]]) -> Iterator[tuple[str, str]]:
    """Each check that needs a name, such as `module:Class.method`, which is not there, and why."""
    for check, paths in needed.items():
        try:
            for path in paths:
                pkgutil.resolve_name(path)
        except (AttributeError, ImportError) as error:
            yield check, str(error)


def repeats_itself(prompt: Sequence[int] | None) -> bool:
    """A prompt that repeats one token makes a sound layer hundreds of times larger."""
    tail = (prompt or [])[-_PROMPT_TAIL:]
    return len(set(tail)) <= max(len(tail) // 4, 1)


class FatalLogs(NamedTuple):
    """How an engine logs the errors after which it kills the process, by how the messages start.

    It catches them, so no exception hook sees them. The bridge from `logging` records them.
    """

    loggers: tuple[str, ...]
    fatal: tuple[str, ...]  # Only after these may we wait: other threads go on serving.
    consequences: tuple[str, ...]  # of a failure that has been reported, so they do not count
    uncaught: bool = False  # A fatal one ends the main thread, so its peers' lost links follow.

    def attach(self) -> None:
        for name in self.loggers:
            # Not a handler, which the engine's next `dictConfig` would remove.
            Patch(logging.getLogger(name), "handle", self._handle).apply()

    def _handle(
        self, handle: Callable[[logging.LogRecord], None], record: logging.LogRecord
    ) -> None:
        message = record.msg if isinstance(record.msg, str) else ""
        with guard:
            if self.uncaught and message.startswith(self.fatal):
                vars(record)[names.ERROR_UNCAUGHT] = "main"
            error = record.exc_info[1] if record.exc_info else None
            if message.startswith(self.consequences):
                vars(record)[names.ERROR_ECHO] = True
            elif error is not None and str(error).startswith(self.consequences):
                failure.mark_reported(error)
        handle(record)
        if message.startswith(self.fatal):
            flush(_FATAL_FLUSH_SECONDS)


def _note_inherited_span() -> None:
    """An engine may fork inside its start-up span, which then never ends in the child."""
    global _inherited_span
    _inherited_span = context.current_span()


reset_in_child(_note_inherited_span)

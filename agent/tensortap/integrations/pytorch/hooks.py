"""Watches a torch module, through forward hooks on it and on its layers.

Copies and pickles of the model are not watched, and nor is what `torch.jit.trace` makes of it. A
call such as `vae.decode(z)` skips the hooks on the model itself, but its blocks are checked all the
same.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from tensortap._base.guard import guard
from tensortap._core import agent
from tensortap._core.step import innermost
from tensortap.integrations.collectives import torch_collectives
from tensortap.integrations.pytorch import sites, timers
from tensortap.integrations.pytorch.arguments import ZeroArguments
from tensortap.integrations.pytorch.canary.builtin import TextCanary
from tensortap.integrations.pytorch.canary.ranks import in_job
from tensortap.integrations.pytorch.canary.rounds import Rounds
from tensortap.integrations.pytorch.parameters import Parameters, default_shard
from tensortap.integrations.pytorch.plan import Plan, is_leaf
from tensortap.integrations.pytorch.sites import Hook
from tensortap.integrations.pytorch.survey import Survey
from tensortap.tensors.canary.history import Sink, has_experts, is_alone, sketching
from tensortap.tensors.input_size import note_input, note_shape
from tensortap.tensors.runner import StepRunner
from tensortap.tensors.slots import MODEL, Point, Role
from tensortap.tensors.step_times import cpu_name, is_profiled
from tensortap.tensors.watch import Options, Watch
from tensortap_proto.attributes import INPUT_OF
from tensortap_proto.fleet_pb2 import Check

# From a layer's positional arguments and its result, what to look for tensors in.
LayerOutputs: TypeAlias = Callable[[tuple[Any, ...], Any], Any]

_MOST = 8
_MOST_INPUTS = 4
_DEEPEST = 3
# Old-style caches are tuples of tensors that grow with the sequence, and are checked as they fill.
_CACHES = ("past_key_values", "cache")


def activations(output: Any) -> list[tuple[str, torch.Tensor]]:
    """The floating-point tensors in what a module returned. torch.compile traces this.

    Each comes with a suffix for its name, such as `[1]` or `.logits`.
    """
    found: list[tuple[str, torch.Tensor]] = []
    _search(output, "", 0, found)
    return found


def inputs(arguments: Any, keywords: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    """The same for a call's arguments."""
    found: list[tuple[str, torch.Tensor]] = []
    _search(arguments, "", 1, found)
    _search(keywords, "", 1, found)
    return found[:_MOST_INPUTS]


def _search(value: Any, path: str, depth: int, found: list[tuple[str, torch.Tensor]]) -> None:
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and len(found) < _MOST:
            found.append((path, value))
    elif depth == _DEEPEST or len(found) == _MOST:
        return
    elif isinstance(value, (tuple, list)):
        for index, item in enumerate(value[:_MOST]):
            _search(item, f"{path}[{index}]", depth + 1, found)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in _CACHES:
                _search(item, f"{path}.{key}", depth + 1, found)
    elif hasattr(type(value), "__dataclass_fields__"):
        for key in type(value).__dataclass_fields__:
            if key not in _CACHES:
                _search(getattr(value, key, None), f"{path}.{key}", depth + 1, found)


_watches = itertools.count()
# Under torch.jit.trace, even reading a shape changes the traced graph.
_is_tracing = torch._C._is_tracing
_WHOLE = (None, MODEL)  # owners of steps that no layer has to open or end


class _SiteHook(Hook):
    """A hook that knows its site, also from compiled code.

    Subclasses enter the guard only once something is raised, which saves two cold calls.
    """

    def __init__(self, site: sites.Site, key: sites.Key, device: str) -> None:
        self.site, self.key, self.device = site, key, device


class _Layer(_SiteHook):
    """Probes a layer's outputs, and shows them to a running canary."""

    survey: Survey | None = None  # until it has seen enough of this layer
    outputs: LayerOutputs | None = None

    def __call__(self, module: Any, arguments: Any, output: Any) -> None:
        if is_dynamo_compiling():
            from tensortap.integrations.pytorch import compiled

            if self.outputs:
                output = self.outputs(arguments, output)
            compiled.visit(self.key, "probe", self.device, activations(output))
        elif (sink := sketching.get()) and self._sketch(sink, arguments, output):
            pass
        elif agent.running and not _is_tracing():
            site, step = self.site, innermost.get()
            ours = step and step.runner is site.runner and not step.ended
            try:
                if self.outputs:
                    output = self.outputs(arguments, output)
                if step and ours and step.owner in _WHOLE and type(output) is Tensor:
                    site.probe_first(step, site.point, output)
                else:
                    site.probe(activations(output))
                if survey := self.survey:  # Another thread may finish it meanwhile.
                    first = next((tensor for _, tensor in activations(output)), None)
                    if not survey.visit(site.module, arguments, first):
                        self.survey = None
            except Exception:
                with guard:
                    raise

    def _sketch(self, sink: Sink, arguments: Any, output: Any) -> bool:
        """Return whether that is all there is to do."""
        with guard:
            found = activations(self.outputs(arguments, output) if self.outputs else output)
            sink.given(self.site.runner, arguments)
            sink.layer(self.site.runner, self.site.module, [tensor for _, tensor in found])
        return sink.alone


class _Bound(functools.partial[None]):
    """A layer's hook as a function, since torch 2.6 compiles anew for each callable object."""

    def __new__(cls, hook: _Layer) -> Self:
        return super().__new__(cls, _Layer.__call__, hook)

    def __reduce__(self) -> Any:
        return self.args[0].__reduce__()


def _gives_canary(site: sites.Site, arguments: Any, keywords: Any) -> bool:
    """Return whether this call is a canary's and nobody else's, having shown it the input."""
    if sink := sketching.get():
        with guard:
            sink.given(site.runner, (arguments, keywords))
    return sink is not None and sink.alone


class _Enter(_SiteHook):
    """Opens or joins a step as the model is called, and probes its inputs."""

    given: _SiteHook  # where its inputs go
    zeros: ZeroArguments
    training: bool | None = None  # the model's mode in its latest call

    def __call__(self, module: Any, arguments: Any, keywords: Any) -> None:
        if is_dynamo_compiling():
            from tensortap.integrations.pytorch import compiled

            compiled.visit(self.key, "enter", self.device, [])
            if found := inputs(arguments, keywords):
                compiled.visit(self.given.key, "probe", self.device, found)
        elif _gives_canary(self.site, arguments, keywords):
            pass
        elif agent.running and not _is_tracing():
            try:
                step = self.site.enter()
                if module.training is not self.training:
                    before, self.training = self.training, module.training
                    if before is not None:
                        self.site.runner.note_new_mode(step)
                note_shape(step, arguments, keywords)
                if step.timed:
                    step.timed = not is_profiled()  # A capture may begin and end inside a step.
                    note_input(step, arguments, keywords)
                else:
                    step.inputs = arguments, keywords
                if step.checked:
                    step.zero_argument |= self.zeros.found_in(arguments, keywords)
                if found := inputs(arguments, keywords):
                    self.given.site.probe(found, step)
            except Exception:
                with guard:
                    raise


class _EnterPart(Hook):
    """A part's hooks do nothing inside the model's call, or in compiled code."""

    def __init__(self, site: sites.Site) -> None:
        self.site, self.given = site, sites.Inputs(site.runner, site.module, site.module)

    def __call__(self, module: Any, arguments: Any, keywords: Any) -> None:
        if is_dynamo_compiling() or _gives_canary(self.site, arguments, keywords):
            return
        if agent.running and not _is_tracing():
            try:
                if step := self.site.enter_part():
                    self.given.probe(inputs(arguments, keywords), step)
            except Exception:
                with guard:
                    raise


class _LeavePart(Hook):
    def __init__(self, site: sites.Site) -> None:
        self.site = site

    def __call__(self, module: Any, arguments: Any, *rest: Any) -> None:
        if not (is_dynamo_compiling() or _is_tracing()):
            step = self.site.runner.current_step()
            if step and step.call == self.site.module:
                _leave(self.site, arguments, *rest)
                if rest[-1] is not None:
                    self.site.runner.between_steps()


def _leave(site: sites.Site, arguments: Any, *rest: Any) -> None:
    # torch leaves out the keyword arguments when it calls a hook after an exception.
    keywords, output = rest if len(rest) == 2 else ({}, None)
    try:
        given = output.values() if isinstance(output, dict) else ()
        state = (*arguments, *keywords.values(), output, *given)
        site.leave(activations(output), state, failed=output is None)
    except Exception:
        with guard:
            raise


class _Leave(_SiteHook):
    """Probes the model's outputs, and ends the step if the call opened it."""

    canary: object = None  # held only here, so that it goes with the model

    def __call__(self, module: Any, arguments: Any, *rest: Any) -> None:
        if is_dynamo_compiling():
            from tensortap.integrations.pytorch import compiled

            compiled.visit(self.key, "leave", self.device, activations(rest[-1]))
        elif (sink := sketching.get()) and sink.alone:
            with guard:
                sink.layer(self.site.runner, MODEL, [tensor for _, tensor in activations(rest[-1])])
        elif not _is_tracing():
            _leave(self.site, arguments, *rest)
            if rest[-1] is not None:
                self.site.runner.between_steps()


class _Inner(Hook):
    """Before a call, it probes the module's input; after, its output."""

    def __init__(self, runner: StepRunner, point: Point) -> None:
        self.runner, self.point = runner, point

    def __call__(self, module: Any, arguments: Any, *output: Any) -> None:
        if is_dynamo_compiling() or _is_tracing() or is_alone():
            return
        if step := self.runner.current_step():
            with guard:
                for _, tensor in activations(output or arguments[:1])[:1]:
                    self.runner.probe(step, self.point, tensor)


def _run_uncompiled(*hooks: type[Hook]) -> None:
    """The hooks on a compiled model itself would each become one more graph.

    This keeps them, and so the step, in plain Python. Hooks on its layers are still traced.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for hook in hooks:
            frames.set_code_exec_strategy(vars(hook)["__call__"].__code__, skip)


_run_uncompiled(_Layer, _Enter, _Leave, _EnterPart, _LeavePart, _Inner)


def watch_module(
    model: torch.nn.Module,
    options: Options,
    *,
    leaves: bool = False,
    patterns: Iterable[str] | None = None,
    checksums: bool | torch.nn.Module = True,
    canary: bool | Callable[[], object] = False,
    engine_layers: Container[str] | None = None,
    layer_outputs: LayerOutputs | None = None,
) -> Watch:
    """An engine opens the steps itself, so with `engine_layers` the model's own call is no step.

    Only the layers in the children that it names are then probed.
    """
    plan = Plan(model, leaves=leaves, patterns=patterns, children=engine_layers)
    call = TextCanary(model) if canary is True else canary
    weights = model if checksums is True else checksums
    runner = options.new_runner(
        model,
        default_name=plan.model_name,
        capacity=plan.capacity,
        has_layers=bool(plan.layers),
        parameters=None if weights is False else Parameters(weights),
        default_shard=default_shard,
    )
    runner.times.hardware, runner.times.find_gpu = cpu_name(), timers.gpu_named
    runner.times.find_device = _device_finder(model, runner)
    if engine_layers is None and in_job():
        torch_collectives.follow()
    hooks = Hooks(plan, runner, on_model=engine_layers is None, layer_outputs=layer_outputs)
    watch = Watch(model, runner, hooks.remove)
    runner.canary.routed = has_experts(model)
    if call:
        rounds = Rounds(model, runner, call)
        runner.canary.rounds = weakref.ref(rounds)
        runner.canary.note(Check.UNAVAILABLE, "it has not run yet")
        hooks.keep(rounds)
        with guard:
            rounds.start()
    return watch


def _device_finder(model: torch.nn.Module, runner: StepRunner) -> Callable[[], str | None]:
    """The model may yet be moved. Of several GPUs, the last one finishes a step."""
    # Not the weight itself, since torch refuses to swap a tensor that has a weak reference.
    holders = (one for one in model.modules() if list(one.parameters(recurse=False)))
    holder = weakref.ref(next(holders, model))

    def find() -> str | None:
        if gpus := [name for name in runner.devices.opened if name != "cpu"]:
            return max(gpus)
        for weight in getattr(holder(), "_parameters", {}).values():
            if weight is not None and not weight.is_cpu:
                return str(weight.device)
        return None

    return find


class Hooks:
    """The forward hooks of one watch: on its layers, and with `on_model` around the whole call."""

    def __init__(
        self,
        plan: Plan,
        runner: StepRunner,
        *,
        on_model: bool,
        layer_outputs: LayerOutputs | None = None,
    ) -> None:
        self._plan, self._runner = plan, runner
        dtypes = plan.dtypes()
        for device in dtypes:
            with guard:
                runner.prepare(device, dtypes[device])

        watch, device = next(_watches), max(dtypes, default="cpu")  # a GPU, if it has one
        self._keys: list[sites.Key] = []

        def hook(kind: type[_SiteHook], site: sites.Site) -> Any:
            # An engine compiles the whole model, and keeps the graph on disk and without guards.
            key: sites.Key = sites.new_tag(device) if on_model else f"{watch}:{site.module}"
            self._keys.append(key)
            sites.by_key[sites.index_of(key)] = site
            return kind(site, key, device)

        self._inner: list[RemovableHandle] = []
        self._standing: list[RemovableHandle] = []
        self._survey = Survey(plan, runner.trunk, self._probe_before_norm)
        stacks: dict[str, sites.Stack] = {}
        for name in plan.layers:
            stack = stacks.setdefault(plan.stack_of(name), {})
            stack[name] = None
            layer = hook(_Layer, sites.Site(runner, name, plan.block_of(name), stack=stack))
            layer.survey, layer.outputs = self._survey, layer_outputs
            self._standing.append(plan.modules[name].register_forward_hook(_Bound(layer)))
        if on_model:
            whole = sites.Site(runner, MODEL, plan.block_of(MODEL))
            enter = hook(_Enter, whole)
            enter.given = hook(_SiteHook, sites.Inputs(runner, MODEL, MODEL))
            enter.zeros = ZeroArguments()
            self._surround(plan.model, enter, leave := hook(_Leave, whole))
            self._leave: Any = weakref.proxy(leave)
            for name in plan.parts:
                part = sites.Site(runner, name, name)
                self._surround(plan.modules[name], _EnterPart(part), _LeavePart(part))
        runner.drilldown.look_inside = self._look_inside

    def keep(self, canary: object) -> None:
        self._leave.canary = canary

    def remove(self) -> None:
        for key in self._keys:
            del sites.by_key[sites.index_of(key)]
        self._runner.drilldown.look_inside = lambda module, leaves: None
        self._look_inside(None, False)
        for handle in self._standing:
            handle.remove()
        self._survey.close()

    def _surround(self, module: Any, before: Any, after: Any) -> None:
        self._standing += [
            module.register_forward_pre_hook(before, with_kwargs=True),
            module.register_forward_hook(after, with_kwargs=True, always_call=True),
        ]

    def _probe_before_norm(self, name: str) -> None:
        point = Point(INPUT_OF + name, name, self._plan.block_of(name), Role.PRENORM)
        hook = _Inner(self._runner, point)
        self._standing.append(self._plan.modules[name].register_forward_pre_hook(hook))

    def _look_inside(self, suspect: str | None, leaves: bool) -> None:
        while self._inner:
            self._inner.pop().remove()
        close = self._plan.around(suspect) if suspect else []
        for name in dict.fromkeys(close + (self._plan.live_leaves if leaves else [])):
            if (module := self._plan.modules.get(name)) is None:
                continue
            block = self._plan.block_of(name)
            if name in close and is_leaf(module):
                point = Point(INPUT_OF + name, name, block, Role.INPUT)
                self._inner.append(module.register_forward_pre_hook(_Inner(self._runner, point)))
            if name not in self._plan.layers:
                point = Point(name, name, block, Role.INNER)
                self._inner.append(module.register_forward_hook(_Inner(self._runner, point)))

"""What happens at a watched layer, and around a call of the model. Never traced."""

import weakref
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch

from tensortap._base.context import current_request_id
from tensortap._base.guard import reraise_interruption
from tensortap._core.step import Pass, Step
from tensortap.tensors.probes.devices import ticks
from tensortap.tensors.probes.host import Repeat
from tensortap.tensors.probes.layout import address_of
from tensortap.tensors.runner import StepRunner, is_packed
from tensortap.tensors.slots import MODEL, Point, Role
from tensortap_proto.attributes import INPUT_BLOCK, INPUT_OF, OUTPUT_BLOCK

Activations: TypeAlias = Sequence[tuple[str, torch.Tensor]]
# The layers of one list. Each is true while another of them has always run next, and None at first.
Stack: TypeAlias = dict[str, bool | None]

# Compiled code names a site by a constant, or by the address of a tensor from `new_tag`.
Key: TypeAlias = str | torch.Tensor
by_key: dict[str | int, "Site"] = {}
# The latest run that skipped the model's own call. If the model is called next, it may take that
# run's result, as `generate` does an encoder's.
_latest_pass: ContextVar[Pass | None] = ContextVar("tensortap.pass", default=None)


class _Inert:
    """What a hook becomes in a copy or a pickle of the model, which nobody watches."""

    def __call__(self, *arguments: Any) -> None:
        pass


class Hook:
    """The base of our forward hooks, which do nothing in a copy or a pickle of the model."""

    def __reduce__(self) -> tuple[type[_Inert], tuple[()]]:
        return _Inert, ()


def new_tag(device: str) -> torch.Tensor:
    """A key that is an input of a graph, so that blocks which are compiled apart share theirs.

    As a parameter on the model's device, it keeps its address in a CUDA graph. Inductor's freezing
    would replace a smaller or a uniform one by its values.
    """
    with torch.inference_mode(False):
        return torch.nn.Parameter(torch.arange(16, device=device), requires_grad=False)


def index_of(key: Key) -> str | int:
    return key if isinstance(key, str) else key.data_ptr()


class Site:
    """A module whose outputs are probed: a layer, the model, or a part of it such as a decoder.

    A part or a layer that runs outside any step opens one, as a piece of a `Pass`. A layer ends
    that step too, unless the next of its `stack` has always followed it.
    """

    def __init__(
        self, runner: StepRunner, module: str, block: str, *, stack: Stack | None = None
    ) -> None:
        self.runner, self.module, self._stack = runner, module, stack
        role = Role.LAYER if stack is not None or module == MODEL else Role.PART
        self.point = Point(module, module, block, role)
        self._points: dict[tuple[int, str], Point] = {}
        # One attribute, since threads share it: a tensor's form, its probe, and `in_layer`.
        self._last: tuple[object, Repeat, bool] | None = None

    def probe(
        self, activations: Activations, step: Step | None = None, *, compiled: bool = False
    ) -> None:
        runner = self.runner
        step = step or runner.current_step()
        if step is None or (step.part_of and step.call is None):
            step = self._join_pass(step)
        step.eager &= not compiled
        try:
            for index, (suffix, tensor) in enumerate(activations):
                point = self._points.get((index, suffix)) or self._name(index, suffix)
                if index or type(tensor) is not torch.Tensor:
                    runner.probe(step, point, tensor)
                else:
                    self.probe_first(step, point, tensor)
        finally:
            if step.part_of and step.call is None and not (self._stack or {}).get(self.module):
                runner.end(step)

    def probe_first(self, step: Step, point: Point, tensor: torch.Tensor) -> None:
        """A model's step leaves the CPU's caches cold, so each call here costs ten times the usual.

        That is why a contiguous CPU tensor like the previous one repeats that one's probe.
        """
        form = None
        try:
            if tensor.is_cpu and tensor.is_contiguous() and (address := address_of(tensor)):
                form = point, tensor.shape, tensor.dtype, tensor.is_neg()
        except RuntimeError as error:  # sparse, nested or under vmap, which `probe` treats
            reraise_interruption(error)
        if form and (step.openers or is_packed(step, form[1])):
            form = None
        if form and (last := self._last) and last[0] == form:
            _, repeat, in_layer = last
            step.reached_layers |= in_layer
            repeat(step, address, next(ticks))
            return
        if tensor.is_floating_point():
            self._last = None
            if (probed := self.runner.probe(step, point, tensor)) and form:
                device, view, slot = probed
                if again := device.repeater(view, slot):
                    self._last = form, again, point.in_layer

    def enter(self) -> Step:
        """The model's call begins. Open a step, unless the user has."""
        step = self.runner.current_step()
        if step and step.owner is not None:
            # No hook runs when a KeyboardInterrupt, or an error in compiled code, leaves a call.
            self.runner.end(step, failed=step.call is not None)
            step = self.runner.current_step()
        if step is None:
            self.runner.begin(step := Step(owner=self.module))
        step.call = self.module
        step.calls += 1
        return step

    def enter_part(self) -> Step | None:
        """Return the step, unless this call is inside the model's or another part's."""
        step = self.runner.current_step()
        if step and step.call not in (None, self.module):
            return None
        if step is None or step.part_of:
            step = self._join_pass(step)
        step.call = self.module
        step.calls += 1
        return step

    def leave(self, outputs: Activations, state: Iterable[Any] = (), *, failed: bool) -> None:
        """`state` is what the call took and gave."""
        step = self.runner.current_step()
        if step and self.module in (MODEL, step.call):
            try:
                self.probe(outputs, step)
                step.state = [
                    weakref.ref(value)
                    for value in state
                    if type(value).__weakrefoffset__ and type(value) is not torch.Tensor
                ]
                if (earlier := _latest_pass.get()) and earlier.runner is self.runner:
                    step.state = [*step.state, earlier]
                    if self.module == MODEL:
                        _latest_pass.set(None)
            finally:
                step.call = step.inputs = None
                if step.owner is not None and not step.ended:
                    self.runner.end(step, failed=failed)

    def _join_pass(self, step: Step | None) -> Step:
        """`step` is one that an earlier piece of a pass has left open."""
        runner, stack, request_id = self.runner, self._stack, current_request_id()
        known = step.part_of if step else _latest_pass.get()
        if known and (known.runner is not runner or known.request_id != request_id):
            known = None
        if known and self.module in known.modules:
            known = None
        follows = known and stack is not None and known.last in stack
        if step and step.part_of and not follows:
            step.part_of.last_stack[step.part_of.last] = False
            runner.end(step, failed=step.call is not None)
            step = None
        if known and stack is not None and follows and stack[known.last] is None:
            stack[known.last] = True
        current = known or Pass(runner, request_id)
        current.modules.add(self.module)
        current.last, current.last_stack = self.module, {} if stack is None else stack
        _latest_pass.set(current)
        if step is None:
            step = Step(owner=self.module, part_of=current, continues=known is not None)
            step.checked, step.state = current.checked, [current]
            runner.begin(step)
            current.checked = step.checked
        return step

    def _name(self, index: int, suffix: str) -> Point:
        """A layer's first tensor takes the layer's own name."""
        if self.module == MODEL:
            name = OUTPUT_BLOCK + suffix
        elif suffix.startswith(".") and index:
            name = f"{self.module}[{suffix[1:]}]"  # with a dot it would pass for a submodule
        else:
            name = self.module + (suffix if index else "")
        role = Role.EXTRA if index else self.point.role
        point = self._points[index, suffix] = self.point._replace(name=name, role=role)
        return point


class Inputs(Site):
    """The floating-point arguments of the model, or of a part, which may take a fault's blame."""

    def _name(self, index: int, suffix: str) -> Point:
        if self.module == MODEL:
            name, block = INPUT_BLOCK + ("" if suffix == "[0]" else suffix), INPUT_BLOCK
        else:
            name = block = INPUT_OF + self.module
            name += "" if suffix == "[0]" else suffix if suffix[0] == "[" else f"[{suffix[1:]}]"
        point = self._points[index, suffix] = Point(name, self.module, block, Role.GIVEN)
        return point

"""What happens at a watched layer, and around a call of the model. Never traced."""

import weakref
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch

from tensortap._base.guard import reraise_interruption
from tensortap._core.step import Step
from tensortap.tensors.probes.devices import ticks
from tensortap.tensors.probes.host import Repeat
from tensortap.tensors.runner import StepRunner
from tensortap.tensors.slots import MODEL, Point, Role
from tensortap_proto.attributes import OUTPUT_BLOCK

Activations: TypeAlias = Sequence[tuple[str, torch.Tensor]]

# Compiled code names a site by a constant, or by the address of a tensor from `new_tag`.
Key: TypeAlias = str | torch.Tensor
by_key: dict[str | int, "Site"] = {}
# Stands for an encoder's result, which the next call of the whole model takes.
_handed_over: ContextVar[Sequence[object]] = ContextVar("tensortap.handed_over", default=())


def new_tag(device: str) -> torch.Tensor:
    """A key that is an input of a graph, so that blocks which are compiled apart share theirs.

    As a parameter on the model's device, it keeps its address in a CUDA graph.
    """
    with torch.inference_mode(False):
        return torch.nn.Parameter(torch.empty(1, device=device), requires_grad=False)


def index_of(key: Key) -> str | int:
    return key if isinstance(key, str) else key.data_ptr()


class Site:
    """A module whose outputs are probed.

    A call that skips the model's own hooks, as `generate` does with an encoder, is a step too:
    from its first layer to one that `ends_stack`.
    """

    def __init__(self, runner: StepRunner, module: str, block: str, *, ends_stack: bool) -> None:
        self.runner, self.module, self.ends_stack = runner, module, ends_stack
        self.point = Point(module, module, block, Role.LAYER)
        self._points: dict[tuple[int, str], Point] = {}
        # One attribute, since threads share it: a tensor's form, its probe, and `in_layer`.
        self._last: tuple[object, Repeat, bool] | None = None

    def probe(
        self, activations: Activations, step: Step | None = None, *, compiled: bool = False
    ) -> None:
        runner = self.runner
        step = step or runner.current_step()
        if step is None or step.owner == self.module != MODEL:
            step = self.enter()
        step.eager &= not compiled
        try:
            for index, (suffix, tensor) in enumerate(activations):
                point = self._points.get((index, suffix)) or self._name(index, suffix)
                if index or type(tensor) is not torch.Tensor:
                    runner.probe(step, point, tensor)
                else:
                    self.probe_first(step, point, tensor)
        finally:
            if self.ends_stack and step.owner not in (None, MODEL):
                step.state = [object()]
                _handed_over.set(step.state)
                runner.end(step)

    def probe_first(self, step: Step, point: Point, tensor: torch.Tensor) -> None:
        """A model's step leaves the CPU's caches cold, so each call here costs ten times the usual.

        That is why a contiguous CPU tensor like the previous one repeats that one's probe.
        """
        form = None
        try:
            if tensor.is_cpu and tensor.is_contiguous() and (address := tensor.data_ptr()):
                form = point, tensor.shape, tensor.dtype, tensor.is_neg()
        except (
            RuntimeError
        ) as error:  # sparse, nested or under vmap, which `probe` knows how to treat
            reraise_interruption(error)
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
        """Open a step, unless the user has."""
        step = self.runner.current_step()
        if step and step.owner is not None:
            # No hook runs when a KeyboardInterrupt, or an error in compiled code, leaves a call.
            self.runner.end(step, failed=True)
            step = self.runner.current_step()
        if step is None:
            self.runner.begin(step := Step(owner=self.module))
        return step

    def leave(self, outputs: Activations, state: Iterable[Any] = (), *, failed: bool) -> None:
        """`state` is what the model's call took and gave."""
        if step := self.runner.current_step():
            try:
                self.probe(outputs, step)
                step.state = [
                    weakref.ref(value)
                    for value in state
                    if type(value).__weakrefoffset__ and type(value) is not torch.Tensor
                ]
                if earlier := _handed_over.get():
                    step.state = [*step.state, *earlier]
                    _handed_over.set(())
            finally:
                if step.owner is not None:
                    self.runner.end(step, failed=failed)

    def _name(self, index: int, suffix: str) -> Point:
        """A layer's first tensor takes the layer's own name."""
        if self.module == MODEL:
            name = OUTPUT_BLOCK + suffix
        elif suffix.startswith(".") and index:
            name = f"{self.module}[{suffix[1:]}]"  # with a dot it would pass for a submodule
        else:
            name = self.module + (suffix if index else "")
        role = Role.EXTRA if index else Role.LAYER
        point = self._points[index, suffix] = self.point._replace(name=name, role=role)
        return point

"""The forward hooks of one watch."""

import itertools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling as is_compiling
from torch.utils.hooks import RemovableHandle

from tensortap import _agent
from tensortap._guard import guard
from tensortap.integrations.pytorch import calls
from tensortap.integrations.pytorch.outputs import activations
from tensortap.integrations.pytorch.plan import OUTPUT, Plan, is_leaf
from tensortap.tensors.monitor import Monitor
from tensortap.tensors.slots import MODEL, Point, Role
from tensortap.tensors.views import UnsupportedError

_keys = itertools.count()


class _Inert:
    """What a hook becomes in a copy or a pickle of the model, which nobody watches."""

    def __call__(self, *arguments: Any) -> None:
        pass


class _Hook:
    def __init__(self, key: str, monitor: Monitor, module: str, block: str, device: str) -> None:
        self.key, self.monitor, self.device = key, monitor, device
        self.module, self.block = module, block

    def __reduce__(self) -> tuple[type[_Inert], tuple[()]]:
        return _Inert, ()

    def probe(self, output: Any) -> None:
        """A layer's first tensor takes the layer's own name."""
        for index, (suffix, tensor) in enumerate(activations(output)):
            name = self.module + suffix if index else self.module
            name = OUTPUT + suffix if self.module == MODEL else name
            role = "extra" if index else "layer"
            if is_compiling():
                from tensortap.integrations.pytorch import compiled

                compiled.probe(self.key, name, self.module, self.block, role, tensor)
            else:
                self.monitor.probe(Point(name, self.module, self.block, role), tensor)


class _Layer(_Hook):
    def __init__(self, key: str, monitor: Monitor, module: str, block: str, device: str) -> None:
        super().__init__(key, monitor, module, block, device)
        self.point = Point(module, module, block, Role.LAYER)

    def __call__(self, module: Any, arguments: Any, output: Any) -> None:
        if is_compiling():
            self.probe(output)
        elif _agent.running:
            with guard:
                if type(output) is torch.Tensor and output.is_floating_point():
                    self.monitor.probe(self.point, output)
                else:
                    self.probe(output)


class _Enter(_Hook):
    def __call__(self, module: Any, arguments: Any) -> None:
        if is_compiling():
            from tensortap.integrations.pytorch import compiled

            compiled.cross(self.key, self.module, self.device, True)
        elif _agent.running:
            with guard:
                calls.enter(self.monitor, self.module)


class _Leave(_Hook):
    def __call__(self, module: Any, arguments: Any, *rest: Any) -> None:
        # torch leaves out the keyword arguments when it calls this after an exception.
        keywords, output = rest if len(rest) == 2 else ({}, None)
        if is_compiling():
            from tensortap.integrations.pytorch import compiled

            if self.module == MODEL:
                self.probe(output)
            compiled.cross(self.key, self.module, self.device, False)
            return
        with guard:
            step = self.monitor.open_step.get()
            if step is None or (self.module != MODEL and step.owner != self.module):
                return
            try:
                if self.module == MODEL and _agent.running:
                    self.probe(output)
            finally:
                given = output.values() if isinstance(output, dict) else ()
                state = (*arguments, *keywords.values(), output, *given)
                calls.leave(self.monitor, self.module, failed=output is None, state=state)


class _Inner(_Hook):
    """Before a call, it probes the module's input; after, its output."""

    def __call__(self, module: Any, arguments: Any, *output: Any) -> None:
        if is_compiling():
            return
        with guard:
            if self.monitor.open_step.get():
                name = self.module if output else f"the input of {self.module}"
                point = Point(name, self.module, self.block, Role.INNER if output else Role.INPUT)
                for _, tensor in activations(output or arguments[:1])[:1]:
                    self.monitor.probe(point, tensor)


def _run_uncompiled(*hooks: type[_Hook]) -> None:
    """The hooks on a compiled model itself would each become one more graph.

    This keeps them, and so the step, in plain Python. Hooks on its layers are still traced.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for hook in hooks:
            frames.set_code_exec_strategy(vars(hook)["__call__"].__code__, skip)


_run_uncompiled(_Layer, _Enter, _Leave, _Inner)


class Hooks:
    def __init__(self, plan: Plan, monitor: Monitor) -> None:
        self._plan, self._monitor, self._key = plan, monitor, str(next(_keys))
        dtypes = plan.dtypes()
        self._device = max(dtypes, default="cpu")  # a GPU, if the model has one
        for device in dtypes:
            with guard:
                try:
                    monitor.devices.open(device).prepare(dtypes[device])
                except UnsupportedError as error:
                    error.skip()

        self._inner: list[RemovableHandle] = []
        self._standing = [
            plan.modules[name].register_forward_hook(self._hook(_Layer, name))
            for name in plan.layers
        ]
        entrances = {name: plan.modules[name] for name in plan.entrances()}
        for name, module in {**entrances, MODEL: plan.model}.items():
            enter, leave = self._hook(_Enter, name), self._hook(_Leave, name)
            self._standing += [
                module.register_forward_pre_hook(enter),
                module.register_forward_hook(leave, with_kwargs=True, always_call=True),
            ]
        calls.monitors[self._key] = monitor
        monitor.look_inside = self._look_inside

    def remove(self) -> None:
        del calls.monitors[self._key]
        self._monitor.look_inside = lambda module: None
        self._look_inside(None)
        for handle in self._standing:
            handle.remove()

    def _look_inside(self, suspect: str | None) -> None:
        while self._inner:
            self._inner.pop().remove()
        for name in self._plan.around(suspect) if suspect else ():
            module, hook = self._plan.modules[name], self._hook(_Inner, name)
            if is_leaf(module):
                self._inner.append(module.register_forward_pre_hook(hook))
            if name not in self._plan.layers:
                self._inner.append(module.register_forward_hook(hook))

    def _hook(self, kind: type[_Hook], name: str) -> Any:
        return kind(self._key, self._monitor, name, self._plan.block_of(name), self._device)

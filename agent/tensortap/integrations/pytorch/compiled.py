"""Probes inside torch.compile, as operators that call back into ordinary Python when they run.

Imported while the first hook is traced, since it needs torch's compiler.
"""

from collections.abc import Callable
from typing import Any

import torch

from tensortap._guard import guard
from tensortap.integrations.pytorch import calls
from tensortap.tensors import single
from tensortap.tensors.slots import Point


class _Tokens:
    """A tensor for each device, which our operators claim to change.

    The compiler deletes an operator that has no effect, and keeps in order those that change one
    tensor. The real tables stay out of its sight, so it can neither copy nor move them.
    """


_tokens = _Tokens()
_library = torch.library.Library("tensortap", "DEF")  # type: ignore[no-untyped-call]


def _operator(arguments: str) -> Callable[[Callable[..., None]], None]:
    def register(function: Callable[..., None]) -> None:
        def run(token: torch.Tensor, *values: Any) -> None:
            with guard:
                function(*values)

        name = function.__name__.lstrip("_")
        schema = f"{name}(Tensor(a!) token, {arguments}) -> ()"
        _library.define(schema, tags=(torch.Tag.flexible_layout,))  # type: ignore[no-untyped-call]
        _library.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"tensortap::{name}", lambda *_: None, lib=_library)

    return register


@_operator("Tensor tensor, str key, str name, str module, str block, str role")
def _probe(tensor: torch.Tensor, key: str, *point: str) -> None:
    if monitor := calls.monitors.get(key):
        if step := monitor.open_step.get():
            step.eager = False
        monitor.probe(Point(*point), tensor)


@_operator("str key, str module, bool entering")
def _cross(key: str, module: str, entering: bool) -> None:
    if monitor := calls.monitors.get(key):
        (calls.enter if entering else calls.leave)(monitor, module)


@_operator("Tensor tensor, str name")
def _observe(tensor: torch.Tensor, name: str) -> None:
    single.observe(name, tensor)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _make_token(device: str, observing: bool) -> bool:
    """Runs for real while tracing. Return whether tensors on `device` can be probed."""
    if not device.startswith(("cpu", "cuda")) or torch.compiler.is_exporting():
        return False
    if not hasattr(_tokens, _attribute(device)):
        with torch.inference_mode(False):
            token = torch.zeros(1, device=device)
        torch._dynamo.mark_static_address(token)  # or CUDA graphs refuse the mutation
        setattr(_tokens, _attribute(device), token)
    if observing:
        with guard:  # now, because the first run may allocate from a graph's private pool
            single.devices.open(device)
    return True


def _attribute(device: str) -> str:
    return device.replace(":", "_")


def probe(key: str, name: str, module: str, block: str, role: str, tensor: torch.Tensor) -> None:
    device = str(tensor.device)
    if _make_token(device, False):
        token = getattr(_tokens, _attribute(device))
        torch.ops.tensortap.probe(token, tensor.detach(), key, name, module, block, role)


def cross(key: str, module: str, device: str, entering: bool) -> None:
    """Enter or leave a module whose plain call is a step."""
    if _make_token(device, False):
        torch.ops.tensortap.cross(getattr(_tokens, _attribute(device)), key, module, entering)


def observe(name: str, tensor: Any) -> None:
    if isinstance(tensor, torch.Tensor) and _make_token(str(tensor.device), True):
        token = getattr(_tokens, _attribute(str(tensor.device)))
        torch.ops.tensortap.observe(token, tensor.detach(), name)

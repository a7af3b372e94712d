"""Probes inside torch.compile, as operators that call back into ordinary Python when they run.

Imported while the first hook is traced, since it needs torch's compiler.

Probes stay in a graph after the watch is closed. The graphs of one watch share a table, so they
must be replayed one at a time. On torch 2.6 the hooks add up to two small graphs, and
`torch.export` refuses a watched model.
"""

from collections.abc import Callable
from typing import Any

import torch

from tensortap._base.guard import guard
from tensortap._core import agent
from tensortap.integrations.pytorch import sites
from tensortap.tensors.canary.history import sketching
from tensortap.tensors.observe import devices, observe_now


class _Tokens:
    """A tensor for each device, which our operators claim to change.

    The compiler deletes an operator that has no effect, and keeps in order those that change one
    tensor. The real tables stay out of its sight, so it can neither copy nor move them.
    """


_torch_is_exporting = getattr(torch.compiler, "is_exporting", None)  # from torch 2.7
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
        # As in eager mode, what runs under vmap is not probed.
        torch.library.register_vmap(f"tensortap::{name}", lambda *_: (None, None), lib=_library)

    return register


@_operator("Tensor[] tensors, str suffixes, Tensor? tag, str key, str action")
def _visit(
    tensors: list[torch.Tensor], suffixes: str, tag: torch.Tensor | None, key: str, action: str
) -> None:
    site = sites.by_key.get(sites.index_of(key if tag is None else tag))
    if site and (sink := sketching.get()):
        if isinstance(site, sites.Inputs):
            sink.given(site.runner, tensors)
        else:
            sink.layer(site.runner, site.module, tensors)
        if sink.alone:
            return
    if site and agent.running:
        activations = list(zip(suffixes.split("\n"), tensors, strict=False))
        if action == "probe":
            site.probe(activations, compiled=True)
        elif action == "enter":
            site.enter()
        else:
            site.leave(activations, failed=False)


@_operator("Tensor tensor, str name")
def _observe(tensor: torch.Tensor, name: str) -> None:
    observe_now(name, tensor)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _make_token(device: str, observing: bool) -> bool:
    """Runs for real while tracing. Return whether tensors on `device` can be probed."""
    if not device.startswith(("cpu", "cuda")) or _is_exporting():
        return False
    if not hasattr(_tokens, _attribute(device)):
        with torch.inference_mode(False):
            token = torch.zeros(1, device=device)
        torch._dynamo.mark_static_address(token)  # or CUDA graphs refuse the mutation
        setattr(_tokens, _attribute(device), token)
    if observing:
        with guard:  # now, because the first run may allocate from a graph's private pool
            devices.open(device)
    return True


def _is_exporting() -> bool:
    if _torch_is_exporting:
        return bool(_torch_is_exporting())
    return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().export)


def _attribute(device: str) -> str:
    return device.replace(":", "_")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has(kind: type, method: str) -> bool:
    """Older compilers cannot trace this for a class."""
    return hasattr(kind, method)


def _plain(tensor: torch.Tensor) -> torch.Tensor | None:
    """What our operators can take of it. A subclass raises on an operator that it does not know."""
    tensor = tensor.detach()
    if _has(type(tensor), "to_local"):  # a DTensor
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    if tensor.is_nested:
        return tensor.values()
    if _has(type(tensor), "trigger_wait"):  # a collective's result, which waits on any operator
        return tensor
    return None if _has(type(tensor), "__tensor_flatten__") else tensor


def visit(key: sites.Key, action: str, device: str, activations: sites.Activations) -> None:
    """Have a site probe, enter or leave when the compiled code gets here."""
    if _make_token(device, False):
        found = [(suffix, _plain(tensor)) for suffix, tensor in activations]
        tensors = [tensor for _, tensor in found if tensor is not None]
        suffixes = "\n".join([suffix for suffix, tensor in found if tensor is not None])
        token = getattr(_tokens, _attribute(device))
        tag, constant = (None, key) if isinstance(key, str) else (key, "")
        torch.ops.tensortap.visit(token, tensors, suffixes, tag, constant, action)


def observe(name: str, tensor: Any) -> None:
    plain = _plain(tensor) if isinstance(tensor, torch.Tensor) else None
    if plain is not None and _make_token(str(plain.device), True):
        token = getattr(_tokens, _attribute(str(plain.device)))
        torch.ops.tensortap.observe(token, plain, name)

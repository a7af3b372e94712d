"""A torch module's parameters, found a few at a time and never kept alive."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from tensortap._base.guard import reraise_interruption
from tensortap.tensors.checksums.scan import Parameter, Place


class Parameters:
    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __iter__(self) -> Iterator[Parameter]:
        """In the order of `named_parameters`. The model may change between any two."""
        stack, seen = [("", self._model)], set()
        while stack:
            prefix, module = stack.pop()
            if (identity := id(module())) not in seen:
                seen.add(identity)
                stack += reversed(_children(prefix, module()))
                yield from _own(prefix, module)


def default_shard() -> str:
    """Nothing says whether a process group's ranks hold copies or parts, so assume parts."""
    group = torch.distributed
    if group.is_available() and group.is_initialized() and group.get_world_size() > 1:
        return f"rank {group.get_rank()} of {group.get_world_size()}"
    return ""


def _children(prefix: str, module: Any) -> list[tuple[str, weakref.ref[nn.Module]]]:
    return [
        (prefix if name == "_orig_mod" else f"{prefix}{name}.", weakref.ref(child))
        for name, child in (tuple(module._modules.items()) if module is not None else ())
        if child is not None
    ]


def _own(prefix: str, module: weakref.ref[nn.Module]) -> list[Parameter]:
    found = []
    for key, tensor in tuple(getattr(module(), "_parameters", {}).items()):
        paths = _paths(tensor)
        for path in paths:
            name = ".".join((prefix + key, *path)) if len(paths) > 1 else prefix + key
            locate = functools.partial(_locate, module, key, path)
            found.append(Parameter(name, locate, functools.partial(_has_values, module, key)))
    return found


def _paths(tensor: Any) -> list[tuple[str, ...]]:
    """The attributes that lead to the plain tensors in a DTensor or a quantised weight."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [()] if isinstance(tensor, torch.Tensor) else []
    inner = tensor.__tensor_flatten__()[0]
    return [(name, *path) for name in inner for path in _paths(getattr(tensor, name))]


def _has_values(module: weakref.ref[nn.Module], key: str) -> bool:
    """A back end that packs a weight leaves it empty. Other parameters may be empty by design."""
    tensor = getattr(module(), "_parameters", {}).get(key)
    if tensor is None or nn.parameter.is_lazy(tensor):
        return False
    return key.endswith("weight") or tensor.numel() > 0


def _locate(
    module: weakref.ref[nn.Module], key: str, path: tuple[str, ...]
) -> tuple[Place, object] | None:
    tensor = getattr(module(), "_parameters", {}).get(key)
    for name in path:
        tensor = getattr(tensor, name, None)
    if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
        return None
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    try:
        # An alias, since another thread may assign to `data` between two of these questions.
        tensor = tensor.data
        storage, size = tensor.untyped_storage(), tensor.element_size()
        shape, strides = tuple(tensor.shape), tuple(stride * size for stride in tensor.stride())
        address = tensor.data_ptr()
    except RuntimeError as error:  # sparse, nested or in a backend's own layout
        reraise_interruption(error)
        return None
    if not address or tensor.device.type not in ("cpu", "cuda"):
        return None
    extent = size + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if address + extent > storage.data_ptr() + storage.nbytes() or not storage.data_ptr():
        return None  # Offloading and sharding shrink a storage under its tensors.
    dtype = str(tensor.dtype).removeprefix("torch.")
    identity = StorageWeakRef(storage)  # type: ignore[no-untyped-call]
    return Place(identity, str(tensor.device), address, dtype, size, shape, strides), storage

"""A torch module's parameters and buffers, found a few at a time and never kept alive."""

import functools
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from tensortap._base.guard import reraise_interruption
from tensortap.tensors.checksums.scan import Kind, Parameter, Place

_Module: TypeAlias = weakref.ref[nn.Module]
_Getter: TypeAlias = Callable[[], Any]  # gives the tensor as it is now, or None

# Where bitsandbytes keeps what it needs to decode a 4-bit weight.
_QUANT_STATE = ("absmax", "code", "offset", "state2.absmax", "state2.code")
# The buffers of a layer that keeps its weight in one, as GPTQ's and AWQ's do.
_STORED = re.compile(r"q?weight|bias|qzeros|scales|g_idx|weight_(scale|zero_point)\w*")
# Not a table of sines alone, which is rightly zero for the first position.
# Nor `expert_freqs` and the like, which count, and are reset.
_ROTARY = re.compile(
    r"((\w*_)?(inv_freq|(cos|cos_sin|rope)_cached?|freqs_cis)|(rope_|rotary_)?freqs)(_\w+)?"
)
_FIXED_ROPE = ("default", "linear", "llama3", "yarn")  # Transformers' types
# Not worth a first reading, which for a key-value cache would take longer than the weights'.
_STATE = re.compile(r"(?<!sin_)cache|state|scratch|workspace")


class Parameters:
    """The tensors of a module that get checksums, found anew each time that it is iterated."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        # By norm, the writes to its count of batches when it was first seen. None once it learns.
        self._batches: dict[str, int | None] = {}

    def __iter__(self) -> Iterator[Parameter]:
        """The parameters first, as `named_parameters` has them. The model may change meanwhile."""
        for prefix, module in self._modules():
            for key in tuple(getattr(module(), "_parameters", ())):
                get = functools.partial(_member, module, "_parameters", key)
                has_values = functools.partial(_has_values, get, key)
                yield from _parts(prefix + key, get, Kind.PARAMETER, has_values)
        for prefix, module in self._modules():
            yield from _scales(prefix, module)
            yield from self._buffers(prefix, module)

    def _modules(self) -> Iterator[tuple[str, _Module]]:
        stack, seen = [("", self._model)], set()
        while stack:
            prefix, module = stack.pop()
            if (identity := id(module())) not in seen:
                seen.add(identity)
                stack += reversed(_children(prefix, module()))
                yield prefix, module

    def _buffers(self, prefix: str, module: _Module) -> Iterator[Parameter]:
        for key in tuple(getattr(module(), "_buffers", ())):
            if not isinstance(module(), nn.modules.batchnorm._NormBase):
                if kind := _kind_of_buffer(module(), key):
                    get = functools.partial(_member, module, "_buffers", key)
                    yield from _parts(prefix + key, get, kind)
            elif key in ("running_mean", "running_var"):
                get = functools.partial(self._frozen_statistic, prefix, module, key)
                yield from _parts(prefix + key, get, Kind.STORED)

    def _frozen_statistic(self, prefix: str, module: _Module, key: str) -> Any:
        """A norm's running statistics are weights, unless it has ever been seen to learn."""
        counter = _member(module, "_buffers", "num_batches_tracked")
        writes = _writes(lambda: counter)
        learns = getattr(module(), "training", False)
        if self._batches.setdefault(prefix, writes) != writes or learns:
            self._batches[prefix] = None
            return None
        return _member(module, "_buffers", key)


def default_shard() -> str:
    """Nothing says whether a process group's ranks hold copies or parts, so assume parts."""
    group = torch.distributed
    if group.is_available() and group.is_initialized() and group.get_world_size() > 1:
        return f"rank {group.get_rank()} of {group.get_world_size()}"
    return ""


def _children(prefix: str, module: Any) -> list[tuple[str, _Module]]:
    return [
        (prefix if name == "_orig_mod" else f"{prefix}{name}.", weakref.ref(child))
        for name, child in (tuple(module._modules.items()) if module is not None else ())
        if child is not None
    ]


def _kind_of_buffer(module: Any, key: str) -> Kind | None:
    if module is None:
        return None
    if _ROTARY.fullmatch(key):
        fixed = vars(module).get("rope_type") in _FIXED_ROPE
        return Kind.TABLE if fixed else Kind.ROTARY
    saved = module._buffers.keys() - module._non_persistent_buffers_set
    if key in saved and _STORED.fullmatch(key) and saved & {"weight", "qweight"}:
        return Kind.STORED
    buffer = module._buffers.get(key)
    if buffer is None or nn.parameter.is_lazy(buffer) or _STATE.search(key):
        return None
    return Kind.UNKNOWN if buffer.numel() > 1 else None  # One value may be a switch.


def _scales(prefix: str, module: _Module) -> Iterator[Parameter]:
    """Those of bitsandbytes, which are plain attributes of a weight."""
    weight = functools.partial(_member, module, "_parameters", "weight")
    if hasattr(weight(), "quant_state"):
        for name in _QUANT_STATE:
            get = functools.partial(_follow, weight, ("quant_state", *name.split(".")))
            yield from _parts(f"{prefix}weight.{name}", get, Kind.STORED)
    elif hasattr(weight(), "SCB"):

        def rows() -> Any:  # An 8-bit layer's first call moves them from its weight to its state.
            own = _follow(weight, ("SCB",))
            return _follow(module, ("state", "SCB")) if own is None else own

        yield from _parts(f"{prefix}SCB", rows, Kind.STORED)


def _parts(
    name: str, get: _Getter, kind: Kind, has_values: Callable[[], bool] = bool
) -> Iterator[Parameter]:
    paths = _paths(get())
    for path in paths:
        part = functools.partial(_follow, get, path)
        locate, writes = functools.partial(_locate, part), functools.partial(_writes, part)
        whole_name = ".".join((name, *path)) if len(paths) > 1 else name
        yield Parameter(whole_name, locate, has_values, kind, writes)


def _member(module: _Module, table: str, key: str) -> Any:
    return getattr(module(), table, {}).get(key)


def _follow(get: _Getter, path: tuple[str, ...]) -> Any:
    found = get()
    for name in path:
        found = getattr(found, name, None)
    return found


def _writes(get: _Getter) -> int:
    tensor = get()
    if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
        return 0
    return 0 if tensor.is_inference() else int(tensor._version)


def _paths(tensor: Any) -> list[tuple[str, ...]]:
    """The attributes that lead to the plain tensors in a DTensor or a quantised weight."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [()] if isinstance(tensor, torch.Tensor) else []
    inner = tensor.__tensor_flatten__()[0]
    return [(name, *path) for name in inner for path in _paths(getattr(tensor, name))]


def _has_values(get: _Getter, key: str) -> bool:
    """A back end that packs a weight leaves it empty. Other parameters may be empty by design."""
    tensor = get()
    if tensor is None or nn.parameter.is_lazy(tensor):
        return False
    return key.endswith("weight") or tensor.numel() > 0


def _locate(get: _Getter) -> tuple[Place, object] | None:
    tensor = get()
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

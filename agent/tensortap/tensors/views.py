"""What a probe needs to know of a torch tensor or a NumPy array. Imports no torch of its own."""

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from tensortap._guard import count, warn_once
from tensortap.tensors.kernels.dtypes import DTYPES, DType
from tensortap.tensors.kernels.layout import Layout, layout_of


class View(NamedTuple):
    """Borrows the tensor's memory, so it is valid only while the caller holds the tensor."""

    address: int
    dtype: DType
    layout: Layout
    device: str
    shape: tuple[int, ...]


class UnsupportedError(TypeError):
    """A value that no probe can read. The message names its device and dtype."""

    def skip(self) -> None:
        """What recording does instead of raising."""
        count("tensors.skipped")
        warn_once(("tensor", str(self)), f"{self}; such tensors are skipped")


def view_of(tensor: Any, *, by_row: bool = True) -> View:
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        if type(tensor) is not torch.Tensor:
            tensor = _unwrapped(tensor, torch)
        try:
            # Sparse, nested and vmapped tensors raise here; meta and freed ones are at address 0.
            address, strides = tensor.data_ptr(), tensor.stride()
        except RuntimeError:
            if tensor.is_nested and tensor.is_contiguous():  # as nn.TransformerEncoder makes
                return view_of(tensor.values(), by_row=False)
            address, strides = 0, None
        if strides is None or tensor.is_neg() or not (address or tensor.numel() == 0):
            raise _unsupported(tensor.device, tensor.dtype, "without dense storage")
        form = _of_torch(tensor.shape, strides, tensor.dtype, tensor.device, by_row)
        return tuple.__new__(View, (address, *form))  # skips a Python call on the hot path
    if isinstance(tensor, np.ndarray):
        dtype = DTYPES.get(tensor.dtype.name)
        if dtype is None or not tensor.dtype.isnative:
            raise _unsupported("cpu", tensor.dtype, "(unsupported dtype)")
        layout = layout_of(tensor.shape, tensor.strides, dtype.size, by_row=by_row)
        return View(tensor.ctypes.data, dtype, layout, "cpu", tensor.shape)
    raise UnsupportedError(f"expected a torch tensor or a NumPy array, not {type(tensor).__name__}")


def _unwrapped(tensor: Any, torch: Any) -> Any:
    """A DTensor's local shard. Other wrappers own no memory that we could read."""
    if type(tensor).__name__ == "DTensor":
        tensor = tensor.to_local()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise _unsupported(tensor.device, tensor.dtype, f"of class {type(tensor).__name__}")
    return tensor


@functools.lru_cache(maxsize=4096)
def _of_torch(
    shape: Any, strides: tuple[int, ...], torch_dtype: Any, device: Any, by_row: bool
) -> tuple[DType, Layout, str, tuple[int, ...]]:
    dtype = DTYPES.get(str(torch_dtype).removeprefix("torch."))
    if dtype is None:
        raise _unsupported(device, torch_dtype, "(unsupported dtype)")
    if device.type not in ("cpu", "cuda"):
        raise _unsupported(device, torch_dtype, "(unsupported device)")
    byte_strides = [stride * dtype.size for stride in strides]
    layout = layout_of(shape, byte_strides, dtype.size, by_row=by_row)
    return dtype, layout, str(device), tuple(shape)


def _unsupported(device: object, dtype: object, why: str) -> UnsupportedError:
    return UnsupportedError(f"cannot read a {dtype} tensor on {device} {why}")

"""What a probe knows of a tensor: its element type, and where its elements lie."""

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensortap._base.guard import count, reraise_interruption, warn_once


@dataclass(frozen=True, slots=True, eq=False)
class DType:
    name: str
    size: int
    largest: float | None = None  # the largest finite value; None for integers

    @property
    def floating(self) -> bool:
        return self.largest is not None


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", 8, 1.7976931348623157e308),
        DType("float32", 4, 3.4028234663852886e38),
        DType("float16", 2, 65504.0),
        DType("bfloat16", 2, 3.3895313892515355e38),
        DType("float8_e4m3fn", 1, 448.0),
        DType("float8_e5m2", 1, 57344.0),
        DType("int64", 8),
        DType("int32", 4),
        DType("int16", 2),
        DType("int8", 1),
        DType("uint8", 1),
        DType("bool", 1),
    )
}


class Layout(NamedTuple):
    """Where a tensor's elements lie. Strides are in bytes, and may be zero or negative."""

    rows: int
    row_stride: int
    row_size: int  # elements in a row
    inner: tuple[tuple[int, int], ...]  # (size, stride) within a row, innermost last; never empty
    dense: bool  # all rows together are one gapless, ascending run


def layout_of(
    shape: Sequence[int], strides: Sequence[int], itemsize: int, *, by_row: bool = True
) -> Layout:
    """Rows are the first dimension; without `by_row` the whole tensor is one row.

    The order within a row does not matter to any statistic, so a transposed or channels-last
    tensor comes out dense.
    """
    dims = list(zip(shape, strides, strict=True))
    rows, row_stride = dims.pop(0) if by_row and dims else (1, 0)
    row_size = math.prod(size for size, _ in dims)
    if rows * row_size == 0:
        return Layout(rows, 0, row_size, ((row_size, itemsize),), True)

    inner: list[tuple[int, int]] = []
    # Expanded dimensions go outermost, so that the innermost one walks memory.
    for size, stride in sorted(dims, key=lambda dim: abs(dim[1]) or math.inf, reverse=True):
        if size == 1:
            continue
        if inner and inner[-1][1] == size * stride:
            size *= inner.pop()[0]
        inner.append((size, stride))
    inner = inner or [(1, itemsize)]
    dense = inner == [(row_size, itemsize)] and (rows == 1 or row_stride == row_size * itemsize)
    return Layout(rows, row_stride, row_size, tuple(inner), dense)


class View(NamedTuple):
    """A tensor as a probe sees it. It is valid only while the caller holds the tensor."""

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


def address_of(tensor: Any) -> int:
    """Zero for a torch tensor without memory, even a slice, whose `data_ptr` is its offset."""
    address: int = tensor.data_ptr()
    return address if address > tensor.storage_offset() * tensor.element_size() else 0


def view_of(tensor: Any, *, by_row: bool = True) -> View:
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        if type(tensor) is not torch.Tensor:
            tensor = _unwrapped(tensor, torch)
        try:
            # Sparse, nested and vmapped tensors raise here; meta and freed ones are at address 0.
            address, strides = address_of(tensor), tensor.stride()
        except RuntimeError as error:
            reraise_interruption(error)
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
    """A DTensor's local shard, or a collective's result. Other wrappers cannot be read."""
    if type(tensor).__name__ == "DTensor":
        tensor = tensor.to_local()
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.trigger_wait()  # as its next use would; on a GPU, only the stream waits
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

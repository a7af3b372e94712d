"""Where a tensor's elements lie, in the fewest dimensions that keep its rows apart."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Layout(NamedTuple):
    """Strides are in bytes, and may be zero or negative."""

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

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensortap.tensors.probes.layout import Layout, layout_of
from tests.tensors.cases import seeded


def layout(array, **options):
    return layout_of(array.shape, array.strides, array.itemsize, **options)


def offsets(dims):
    found = [0]
    for size, stride in dims:
        found = [offset + index * stride for offset in found for index in range(size)]
    return sorted(found)


dimensions = st.lists(
    st.tuples(st.integers(0, 4), st.sampled_from([0, 4, 8, 12, 16, 24, 32, 48, 5, -4, -8, -16])),
    max_size=4,
)


@seeded(400)
@given(dimensions, st.booleans())
def test_each_row_keeps_exactly_its_elements(dims, by_row):
    found = layout_of([size for size, _ in dims], [step for _, step in dims], 4, by_row=by_row)
    outer, within = (dims[:1], dims[1:]) if by_row and dims else ([(1, 0)], dims)

    assert found.inner
    assert (found.rows, found.row_size) == (outer[0][0], len(offsets(within)))
    if offsets(dims):
        assert offsets(found.inner) == offsets(within)
        assert found.rows == 1 or found.row_stride == outer[0][1]
    if found.dense:
        assert offsets(dims) == list(range(0, 4 * found.rows * found.row_size, 4))


def test_a_contiguous_tensor_is_one_run():
    assert layout(np.zeros((2, 3, 1, 5), np.float32)) == Layout(2, 60, 15, ((15, 4),), True)


def test_a_scalar_is_one_row_of_one():
    assert layout(np.zeros(())) == Layout(1, 0, 1, ((1, 8),), True)


def test_a_channels_last_tensor_is_dense():
    assert layout(np.zeros((2, 7, 7, 3)).transpose(0, 3, 1, 2)).dense


def test_a_transposed_matrix_is_dense_only_when_rows_do_not_matter():
    matrix = np.zeros((4, 6)).T
    assert not layout(matrix).dense
    assert layout(matrix, by_row=False).dense


@pytest.mark.parametrize("index", [np.s_[::2], np.s_[:, :3], np.s_[::-1], np.s_[:, ::-1]], ids=str)
def test_gaps_and_reversals_are_not_dense(index):
    assert not layout(np.zeros((4, 6))[index]).dense


def test_the_innermost_dimension_of_an_expanded_tensor_walks_memory():
    expanded = np.broadcast_to(np.zeros((2, 5, 1)), (2, 5, 9))
    assert layout(expanded).inner == ((9, 0), (5, 8))

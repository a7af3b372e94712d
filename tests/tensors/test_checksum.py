"""The checksum itself, by each of its implementations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensortap.tensors.checksums import cpu, reference
from tests.tensors.cases import seeded
from tests.tensors.checksums import by_definition, checksum_of, random_array, views


@pytest.fixture(scope="module", params=["numpy", "numba"])
def kernel(request):
    return reference.reference if request.param == "numpy" else cpu.kernel()


def test_the_value_is_the_same_in_every_release(kernel):
    values = np.arange(3000, dtype="<u2")
    assert checksum_of(values, kernel) == by_definition(values) == 0xF19A60AEEA736B24


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8, 16])
def test_strides_and_alignment_make_no_difference(kernel, itemsize):
    for view in views(random_array(itemsize)):
        assert checksum_of(view, kernel) == by_definition(view)


@seeded(40)
@given(size=st.integers(0, 40_000), parts=st.integers(1, 9), transposed=st.booleans())
def test_slicing_makes_no_difference(kernel, size, parts, transposed):
    values = np.random.default_rng(size).integers(0, 256, (3, size), np.uint8)
    values = values.T if transposed else values
    assert checksum_of(values, kernel, parts) == checksum_of(values.copy(), reference.reference)


def test_weights_mapped_at_any_address_take_the_fast_path_on_a_cpu():
    (region,) = reference.regions(4100, [2048], [4], 4, on_host=True)
    assert region.unit == reference.BLOCK_BYTES


def test_every_flipped_bit_gives_a_checksum_of_its_own():
    values = np.zeros(reference.BLOCK_BYTES + 7, np.uint8)
    found = {checksum_of(values, cpu.kernel())}
    for bit in range(8 * len(values)):
        values[bit // 8] = 1 << bit % 8
        found.add(checksum_of(values, cpu.kernel()))
        values[bit // 8] = 0
    assert len(found) == 1 + 8 * len(values)


def test_moved_values_and_pairs_of_flipped_signs_show(kernel):
    values = np.random.default_rng(0).normal(size=(8, 512))  # a row is a block
    signs = values.copy()
    signs[:2, 0] *= -1
    variants = [values, values[::-1], values[:, ::-1], np.roll(values, 1), values.T, signs]
    assert len({checksum_of(one.copy(), kernel) for one in variants}) == len(variants)

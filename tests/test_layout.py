"""The integer logic of `_layout` and `_workspace`, against NumPy and brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.array_utils import byte_bounds

from cupyloss._core import layout as _layout
from cupyloss._core.layout import Axis, Layout
from cupyloss._core.workspace import ALIGNMENT, Workspace, align
from tests.arrays import F32, address, arrange
from tests.strategies import narrowings, placements

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
shapes = st.lists(st.sampled_from([2, 3, 1, 4, 0, 5]), max_size=4).map(tuple)


@st.composite
def arrays(draw, shapes=shapes, writable=False):
    shape = draw(shapes)
    return arrange(np.zeros(shape, F32), draw(placements(len(shape), writable)))


def layout_of(array):
    return Layout.of(array, address(array))


def visits(axes, operands):
    """Every tuple of offsets that a loop over `axes` reaches, in any order."""
    return sorted(
        tuple(
            sum(i * axis.strides[k] for i, axis in zip(at, axes, strict=True))
            for k in range(operands)
        )
        for at in itertools.product(*(range(axis.length) for axis in axes))
    )


@seeded
@given(arrays())
def test_a_layout_knows_what_numpy_knows(array):
    layout = layout_of(array)
    assert (layout.size, layout.nbytes) == (array.size, array.nbytes)
    if array.size:
        assert tuple(address(array) + end for end in layout.extent) == byte_bounds(array)
        assert layout.is_aligned == array.flags.aligned
    else:
        assert layout.extent == (0, 0)


@seeded
@given(arrays(writable=True))
def test_a_dense_layout_is_that_of_empty_like(array):
    dense = Layout.dense(array.shape, F32, array.strides)
    if array.size:
        expected = layout_of(np.empty_like(array))
        assert dense.broadcast_strides(array.shape) == expected.broadcast_strides(array.shape)
    assert dense.extent == (0, array.nbytes)


@seeded
@given(shapes, st.data())
def test_self_overlap_is_never_missed(shape, data):
    strides = tuple(data.draw(st.integers(-40, 40)) for _ in shape)
    starts = [offset for (offset,) in visits(_layout.axes_of(shape, [strides]), 1)]
    overlaps = any(b - a < F32.itemsize for a, b in itertools.pairwise(starts))
    assert Layout(shape, strides, F32).may_overlap_itself >= overlaps


@seeded
@given(arrays(writable=True))
def test_slices_and_transposes_are_not_taken_to_overlap_themselves(array):
    assert not layout_of(array).may_overlap_itself


@seeded
@given(st.lists(shapes, min_size=1, max_size=3))
def test_broadcasting_is_numpys(operands):
    try:
        expected = np.broadcast_shapes(*operands)
    except ValueError:
        expected = None
    assert _layout.broadcast(operands) == expected
    if len(operands) == 2:
        assert _layout.broadcasts_to(*operands) == (expected == operands[1])


@seeded
@given(shapes, st.data())
def test_sorting_and_merging_keep_the_operands_in_step(shape, data):
    operands = [data.draw(arrays(narrowings(shape))) for _ in range(3)]
    strides = [layout_of(array).broadcast_strides(shape) for array in operands]
    axes = _layout.axes_of(shape, strides)
    merged = _layout.merge_axes(_layout.sort_axes(axes, range(3)), 3)
    assert visits(merged, 3) == visits(axes, 3)
    assert _layout.count(merged) == np.prod(shape)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_permuted_dense_array_merges_into_one_axis(order):
    array = np.zeros((2, 3, 1, 4), F32)[:, :, 0].transpose(order)
    axes = _layout.sort_axes(_layout.axes_of(array.shape, [array.strides, (0, 0, 0)]), [1, 0])
    assert _layout.merge_axes(axes, 2) == [Axis(24, (4, 0))]


@pytest.mark.parametrize(
    ("n", "below", "above"), [(1, 1, 1), (2, 2, 2), (3, 2, 4), (2**62 + 1, 2**62, 2**63)]
)
def test_powers_of_two(n, below, above):
    assert (_layout.floor_power_of_two(n), _layout.ceil_power_of_two(n)) == (below, above)


def test_division_is_exact_beyond_what_a_float_holds():
    assert _layout.ceil_div(2**62 + 1, 2) == 2**61 + 1
    assert _layout.round_up(2**62 + 1, 16) == 2**62 + 16


@seeded
@given(st.lists(st.sampled_from([0, 1, 255, 256, 257, 2**33]), max_size=5), st.integers(0, 600))
def test_sub_buffers_are_aligned_apart_and_inside_the_callers_buffer(sizes, base):
    workspace = Workspace({str(i): nbytes for i, nbytes in enumerate(sizes)})
    end = base
    for i, nbytes in enumerate(sizes):
        if nbytes:
            start = align(base) + workspace.offset(str(i))
            assert start % ALIGNMENT == 0
            assert end <= start < end + ALIGNMENT
            end = start + nbytes
    assert end <= base + workspace.caller_nbytes < end + ALIGNMENT
    assert bool(workspace.caller_nbytes) == any(sizes)

"""A repeated call skips the handling of its arguments, and must behave as if it had not."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cupyloss as cl
from cupyloss._api import loss as _loss
from tests.arrays import F32, F64
from tests.backends import EMULATOR, GPU, NUMPY, forget_plans, only
from tests.checks import assert_same_bits, verify
from tests.operators import CROSS_ENTROPY, FOCAL, REPRESENTATIVES, TRIPLET, Random, draw_getitem
from tests.problems import BACKWARD, FUSED, VALUE

SHAPE = (37, 24)


@contextmanager
def by_shortcut_alone():
    refusal = AssertionError("the call took the long way")
    with patch.object(_loss, "evaluate", side_effect=refusal):
        yield


def check_repeated(first, second, backend, method=VALUE):
    """`second` has the layouts of `first` and other values."""
    forget_plans()
    expected = verify(second, backend, method)
    forget_plans()
    first.results(backend, method)
    with by_shortcut_alone():
        assert_same_bits(second.results(backend, method), expected)


@pytest.mark.parametrize("loss", REPRESENTATIVES.values(), ids=str)
def test_a_repeated_call_takes_the_shortcut_to_the_same_bits(backend, loss):
    problems = (loss.draw(SHAPE, seed=seed) for seed in (0, 1))
    check_repeated(*problems, backend)


@pytest.mark.parametrize("loss", REPRESENTATIVES.values(), ids=str)
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(("shape", "dtype"), [((24,), F32), ((3, 1, 5), F64), ((70, 1), F32)])
@only(NUMPY)
def test_small_numpy_calls_agree_with_the_blocks(backend, loss, reduction, shape, dtype):
    options = {"reduction": reduction, "sample_weight": 0.3}
    check_repeated(*(loss.draw(shape, dtype, seed=s, **options) for s in (0, 1)), backend)


@pytest.mark.parametrize("method", [BACKWARD, FUSED])
@only(EMULATOR, GPU)
def test_arrays_among_the_keywords_reach_their_own_slots(backend, method):
    # Written in another order than the call takes them, and the first two of one shape.
    arrays = {"grad_output": Random(), "sample_weight": Random(), "weight": Random()}
    problems = (CROSS_ENTROPY.draw(SHAPE, seed=seed, **arrays) for seed in (0, 1))
    check_repeated(*problems, backend, method)


@only(EMULATOR, GPU)
def test_an_index_of_slices_and_arrays(backend):
    rows = np.arange(90) % 7
    first, second = (draw_getitem((7, 50, 24), np.s_[i, 3:, ...]) for i in (rows, rows[::-1] // 2))
    check_repeated(first, second, backend)
    verify(draw_getitem((7, 50, 24), np.s_[rows, :-3, ...]), backend)


def test_an_array_given_twice_does_not_stand_for_two(backend):
    forget_plans()
    problem = TRIPLET.draw(SHAPE)
    placed = problem.on(backend)
    placed.but(positive=placed.first).call()
    verify(problem, backend)


def test_the_two_zeros_are_told_apart(backend):
    placed = FOCAL.draw(SHAPE).on(backend)
    for divisor, expected in [(0.0, np.inf), (-0.0, -np.inf)] * 2:
        assert_array_equal(backend.asnumpy(placed.but(divisor=divisor).call()), expected)


@pytest.mark.parametrize("axis", [1.0, True])
def test_an_equal_option_of_another_type_is_still_refused(backend, axis):
    placed = CROSS_ENTROPY.draw(SHAPE, axis=1).on(backend)
    placed.call()
    with pytest.raises(TypeError, match="axis must be an integer"):
        placed.but(axis=axis).call()


def test_an_equal_shape_of_floats_is_still_refused(backend):
    rows, index = backend.asarray(np.ones((90, 24), F32)), backend.asarray(np.arange(90) % 50)
    cl.getitem_backward(rows, (50, 24), index)
    with pytest.raises(TypeError, match="shape must be a tuple of integers"):
        cl.getitem_backward(rows, (50.0, 24), index)


@pytest.mark.parametrize("label", [-1, 24])
def test_numpy_labels_are_checked_on_every_call(label):
    problem = CROSS_ENTROPY.draw(SHAPE)
    problem.call()
    problem.inputs["labels"][5] = label
    with by_shortcut_alone(), pytest.raises(IndexError, match=rf"labels\[5\] is {label}"):
        problem.call()

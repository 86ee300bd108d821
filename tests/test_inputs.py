"""Arguments as people really hold them give the results of clean ones."""

import numpy as np
import pandas as pd
import pytest

from tests.arrays import F64
from tests.backends import EMULATOR, GPU, only
from tests.cases import indices
from tests.checks import assert_close, assert_same_bits, verify
from tests.mistakes import valid
from tests.operators import CROSS_ENTROPY, MULTI_MARGIN, REPRESENTATIVES, Random, draw_getitem
from tests.problems import FUSED, GETITEM, VALUE, OnHost, Problem, leaves, map_arrays


def as_pandas(array):
    # An index out of order, as a shuffled frame has, must not reorder anything.
    index = np.arange(len(array))[::-1]
    return (pd.Series if array.ndim == 1 else pd.DataFrame)(array, index=index)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


class Subclass(np.ndarray):
    pass


FORMS = {
    "list": np.ndarray.tolist,
    "pandas": as_pandas,
    "fortran": np.asfortranarray,
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "read-only": read_only,
    "subclass": lambda array: array.view(Subclass),
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@every_form
@pytest.mark.parametrize("operator", [*REPRESENTATIVES, GETITEM])
def test_host_arrays_in_any_form(operator, form):
    if operator == GETITEM:
        clean, method = draw_getitem((5, 6), indices(5, 9), F64), VALUE
    else:
        clean, method = REPRESENTATIVES[operator].draw((9, 6), F64), FUSED
    held = Problem(operator, map_arrays(form, clean.inputs))
    for result, expected in zip(*(leaves(p.call(method)) for p in (held, clean)), strict=True):
        assert type(result) is np.ndarray
        assert result.dtype == F64
        assert_close(result, expected)


@only(EMULATOR, GPU)
@every_form
def test_labels_weights_and_indices_are_uploaded_in_any_form(backend, form):
    for clean, names in [
        (CROSS_ENTROPY.draw((37, 24), weight=Random(dtype=F64)), ("labels", "weight")),
        (MULTI_MARGIN.draw((37, 24)), ("labels",)),
        (valid(GETITEM)[0], ("index",)),
    ]:
        held = {name: OnHost(form((clean.inputs | clean.options)[name])) for name in names}
        assert_same_bits(clean.but(**held).results(backend), clean.results(backend))


@pytest.mark.parametrize("wrap", [lambda x: np.array(x)[()], np.array], ids=["scalar", "0-d"])
@pytest.mark.parametrize("loss", REPRESENTATIVES.values(), ids=str)
def test_numpy_scalars_as_options(loss, wrap):
    for name, values in (loss.options | {"divisor": (4, 0.5), "grad_output": (3, 0.5)}).items():
        for value in values:
            if isinstance(value, int | float):
                clean = loss.draw((9, 6), **{name: value})
                held = clean.but(**{name: wrap(value)})
                assert_same_bits(leaves(held.call(FUSED)), leaves(clean.call(FUSED)))


@pytest.mark.parametrize(
    "index",
    [
        np.int8(1),
        (np.uint64(1), slice(np.int16(1), None, np.int64(2))),
        range(3),
        ((0, 1, 1), [2, 0, 0]),
        [True, False, True],
        [],
        np.array(2),
        slice(-(2**70), 2**70),
    ],
    ids=repr,
)
def test_indices_in_any_form(backend, index):
    problem = draw_getitem((3, 4), index)
    verify(problem, backend)
    verify(problem.but(shape=[np.int32(3), 4]), backend)


def test_indices_that_compare_equal_but_mean_different_things(backend):
    """True == 1 and both hash alike, so a careless cache would take one for the other."""
    for index in (1, True, [1, 0], [True, False], 0, False):
        verify(draw_getitem((2, 4), index, grad_shape=(4,)), backend)
    with pytest.raises((IndexError, TypeError)):
        draw_getitem((2, 4), 1).but(index=1.0).results(backend)

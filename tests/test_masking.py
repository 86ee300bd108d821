"""A sample weight of 0 masks its sample exactly, in every kernel of the table."""

from functools import cache

import numpy as np
import pytest

from tests.backends import EMULATOR, GPU, NUMPY, only
from tests.cases import CASES
from tests.checks import verify
from tests.compilers.recorder import plans_of
from tests.losses import KNOWN
from tests.spoiling import copy, every_third

LOSS_CASES = [case for case in CASES if case.problem().operator in KNOWN]


def check_masking(case, backend):
    problem, method = case.problem(), case.methods[-1]
    loss, axis = KNOWN[problem.operator], problem.options.get("axis", -1)
    arrays = {name: problem.inputs[name] for name in loss.gradients}
    shape = np.broadcast_shapes(*map(np.shape, arrays.values()))
    samples = loss.samples(shape, axis)
    is_masked = np.asarray(every_third(samples))
    clean = problem.but(sample_weight=np.where(is_masked, 0, 1.5).astype(np.float32))

    hit = np.broadcast_to(np.expand_dims(is_masked, axis) if samples != shape else is_masked, shape)
    poisoned = {}
    for name, array in arrays.items():
        if np.shape(array) == shape and array.dtype.kind not in "biu" and 0 not in array.strides:
            poisoned[name] = copy(array)
            poisoned[name][hit] = np.resize([np.nan, -np.inf, np.inf, 255], hit.sum())
    with backend.shrunk(case.device, case.wave) as device:
        results = verify(clean.but(**poisoned), device, method, answer_of=clean)
    for result in results:
        if result.shape in (samples, shape) and result.ndim:
            assert not result[is_masked if result.shape == samples else hit].astype(float).any()


@only(NUMPY, GPU)
@pytest.mark.parametrize("case", LOSS_CASES, ids=lambda case: case.id)
def test_masked_samples_may_hold_anything(backend, case):
    check_masking(case, backend)


@only(EMULATOR)
@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize(
    "skeleton", ["RowsDirect", "RowsShort", "RowsTiled", "RowsAcross", "RowsMerge"]
)
def test_in_each_kernel_of_a_row_loss(backend, skeleton, has_labels):
    check_masking(first_case(skeleton, has_labels), backend)


@only(EMULATOR)
@pytest.mark.parametrize(
    "skeleton", ["ElementsPacks", "ElementsPatches", "ElementsTiled", "Fold", "RowsGrouped"]
)
def test_in_each_other_kernel(backend, skeleton):
    check_masking(first_case(skeleton, False), backend)


@cache
def first_case(skeleton, has_labels):
    for case in LOSS_CASES:
        if ("labels" in case.problem().inputs) == has_labels and case.methods[-1] != "__call__":
            launches = [launch for plan in plans_of(case) for launch in plan.launches]
            if any(launch.kernel.skeleton == skeleton for launch in launches):
                return case
    raise AssertionError(f"no case runs {skeleton}")

"""Labels, targets and indices out of range, in every kernel of the table."""

import ml_dtypes
import numpy as np
import pytest

from tests.backends import EMULATOR, GPU, only
from tests.cases import CASES
from tests.checks import assert_close, assert_same_bits
from tests.mistakes import valid
from tests.operators import CROSS_ENTROPY, FOCAL, MULTI_MARGIN
from tests.oracles import getitem_reference
from tests.problems import BACKWARD, FUSED, GETITEM, VALUE, map_arrays
from tests.spoiling import with_bad_indices, with_bad_labels, with_bad_targets


def cases_that(spoil):
    cases = [case for case in CASES if spoil(case.problem())]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def rescaling(clean, bad):
    """What bad labels do to a mean by weight: each has no class weight, or 1 if none is given."""
    options = map_arrays(np.asarray, clean.options)
    is_own_mean = options.get("reduction") == "mean" and options.get("divisor") is None
    if not (clean.function._spec.mean_by_weight and is_own_mean):
        return 1
    labels, weight = clean.inputs["labels"], options.get("weight")
    counts = labels.astype(object) != options.get("ignore_index")
    shares = counts * (1 if weight is None else np.asarray(weight, float)[labels * counts])
    return shares.sum() / np.where(bad, weight is None, shares).sum()


@only(EMULATOR, GPU)
@cases_that(with_bad_labels)
def test_a_bad_label_spoils_its_own_sample_only(backend, case):
    clean = case.problem()
    spoiled, bad = with_bad_labels(clean)
    scale = 1 if bad.all() else rescaling(clean, bad)
    with backend.shrunk(case.device, case.wave) as device:
        for method in case.methods:
            pairs = zip(spoiled.results(device, method), clean.results(device, method), strict=True)
            for result, expected in pairs:
                if result.ndim > bad.ndim:
                    axis = clean.options.get("axis", -1)
                    result, expected = (np.moveaxis(x, axis, -1) for x in (result, expected))
                # The gradient of a broadcast input sums over samples.
                summed = tuple(i for i, n in enumerate(result.shape[: bad.ndim]) if n == 1)
                hit = bad.any(summed, keepdims=True) if result.ndim else True
                assert np.isnan(result[hit].astype(float)).all()
                result, expected = result[np.logical_not(hit)], expected[np.logical_not(hit)]
                if scale == 1:
                    assert_same_bits(result, expected)
                    continue
                # Each was rounded once, and so was each step of its scale.
                info = ml_dtypes.finfo(result.dtype)
                np.testing.assert_allclose(
                    result.astype(float),
                    expected.astype(float) * scale,
                    rtol=float(info.eps) + 1e-6,
                    atol=2 * float(info.smallest_subnormal)
                    + 1e-6 * np.abs(expected.astype(float)).max(initial=0),
                )


@cases_that(with_bad_targets)
def test_a_bad_target_is_refused_or_spoils_its_own_sample_only(backend, case):
    clean = case.problem()
    spoiled, bad = with_bad_targets(clean)
    with backend.shrunk(case.device, case.wave) as device:
        with pytest.raises(ValueError, match=r"targets must be probabilities in \[0, 1\]"):
            spoiled.but(check=backend.has_kernels).results(device, case.methods[0])
        for method in case.methods if backend.has_kernels else ():
            pairs = zip(spoiled.results(device, method), clean.results(device, method), strict=True)
            for result, expected in pairs:
                shape = (1,) * (bad.ndim - result.ndim) + result.shape
                hit = bad.any(tuple(i for i, n in enumerate(shape) if n == 1)).reshape(result.shape)
                assert np.isnan(result[hit].astype(float)).all()
                assert_same_bits(result[~hit], expected[~hit])


@only(EMULATOR, GPU)
@pytest.mark.parametrize("share", [0.01, 0.6, 1])
@cases_that(with_bad_indices)
def test_an_unchecked_bad_index_adds_to_no_cell(backend, case, share):
    spoiled, equal = with_bad_indices(case.problem(), share) or with_bad_indices(case.problem())
    with backend.shrunk(case.device, case.wave) as device:
        (result,) = spoiled.but(check=False).results(device)
    assert_close(result, getitem_reference(equal)["value"])


@cases_that(with_bad_indices)
def test_a_bad_index_raises_and_leaves_out_untouched(backend, case):
    problem, _ = with_bad_indices(case.problem())
    before = problem.options.get("out", np.ones(problem.inputs["shape"], float))
    if "out" not in problem.options and problem.first.dtype.kind not in "iu":
        before = before.astype(problem.first.dtype)
    with backend.shrunk(case.device, case.wave) as device:
        placed = problem.but(out=before).on(device)
        with pytest.raises(IndexError):
            placed.call()
        assert_same_bits(device.asnumpy(placed.options["out"]), before)
        with pytest.raises(IndexError):
            problem.results(device)


@only(EMULATOR, GPU)
@pytest.mark.parametrize("operator", [CROSS_ENTROPY.name, MULTI_MARGIN.name, FOCAL.name, GETITEM])
def test_the_environment_turns_checks_on_for_warm_calls_too(backend, operator, monkeypatch):
    clean = valid(operator)[0].but(check=False)
    spoiled, _ = with_bad_indices(clean) or with_bad_labels(clean) or with_bad_targets(clean)
    for method in (VALUE,) if operator == GETITEM else (VALUE, BACKWARD, FUSED):
        monkeypatch.setenv("CUPYLOSS_CHECK", "0")
        spoiled.results(backend, method)
        expected = clean.results(backend, method)
        monkeypatch.setenv("CUPYLOSS_CHECK", "1")
        with pytest.raises(ValueError if operator == FOCAL.name else IndexError):
            spoiled.results(backend, method)
        assert_same_bits(clean.results(backend, method), expected)
        monkeypatch.setenv("CUPYLOSS_CHECK", "0")
        spoiled.results(backend, method)

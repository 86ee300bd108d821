"""Kinds of input that have broken other libraries, each tried on every operator it can reach.

Literal values were worked out apart from the package. The kinds that need a real GPU, huge arrays
and side streams, are in `test_sizes` and `test_streams`.
"""

import numpy as np
import pytest

from tests.arrays import BF16, F16, F32, F64, arrange
from tests.backends import EMULATOR, GPU, only
from tests.cases import SMALL, indices
from tests.checks import assert_close, assert_same_bits, verify
from tests.operators import (
    BINARY,
    CROSS_ENTROPY,
    FOCAL,
    MULTI_MARGIN,
    REPRESENTATIVES,
    TRIPLET,
    Random,
    draw_getitem,
)
from tests.oracles import loss_reference
from tests.problems import BACKWARD, FUSED, GETITEM, HESSIAN, VALUE, OnHost, Problem

INF, NAN = np.inf, np.nan
every_loss = pytest.mark.parametrize("loss", REPRESENTATIVES.values(), ids=str)
labelled_loss = pytest.mark.parametrize("loss", [CROSS_ENTROPY, MULTI_MARGIN], ids=str)


def posed(loss, *inputs, **options):
    """Lists become float32, or int64 for labels. Options that blur the numbers are off."""
    arrays = {
        name: x if isinstance(x, np.ndarray) else np.array(x, np.int64 if name == "labels" else F32)
        for name, x in zip(loss.inputs, inputs, strict=True)
    }
    plain = {k: v for k, v in {"alpha": None, "eps": 0.0}.items() if k in loss.options}
    return Problem(loss.name, arrays, {"reduction": "none"} | plain | options)


def getitem(grad_output, shape, index, **options):
    return Problem(GETITEM, {"grad_output": grad_output, "shape": shape, "index": index}, options)


def expect(results, *expected, rtol=2e-6, atol=0.0):
    """Compare element by element, so that a tiny value counts as much as a large one."""
    for result, values in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.astype(F64), values, rtol=rtol, atol=atol)


# Saturation, and zero times infinity.


def test_saturated_focal_gradient(backend):
    results = posed(FOCAL, [40, -40, 0], [1, 1, 1], gamma=0.5).results(backend, FUSED)
    expect(results, [8.7565e-27, 40, 0.4901291], [-1.3135e-26, -1, -0.4760857], rtol=1e-4)


def test_saturated_focal_at_gamma_zero(backend):
    results = posed(FOCAL, [25, -25], [1, 1], gamma=0, alpha=0.25).results(backend, FUSED)
    expect(results, [3.472e-12, 6.25], [-3.472e-12, -0.25], rtol=1e-4)


def test_log_of_a_saturated_sigmoid(backend):
    results = posed(FOCAL, [120, 120], [1, 0], alpha=0.25).results(backend, FUSED)
    expect(results, [0, 90], [0, 0.75])


@pytest.mark.parametrize(
    ("loss", "options"),
    [(FOCAL, {"gamma": gamma}) for gamma in (0, 1e-50, 0.01, 0.5, 1, 2, 50)]
    + [(FOCAL, {"alpha": 0.0}), (FOCAL, {"alpha": 1.0}), (BINARY, {})],
    ids=str,
)
def test_extreme_logits_give_the_limit(backend, loss, options):
    logits = np.repeat(np.array([INF, -INF, 3e38, -3e38, 3e7, -3e7, 200, -200], F32), 3)
    targets = np.tile(np.array([0, 1, 0.25], F32), 8)
    problem = posed(loss, logits, targets, **options)
    # Beyond 200 the loss is a straight line through the origin, as far as float32 can tell.
    slope = loss_reference(problem.but(logits=np.clip(logits, -200, 200)))["logits"]
    slope[np.abs(slope) < 1e-40] = 0
    value = np.where(slope == 0, 0, logits) * slope
    expect(problem.results(backend, FUSED), value, slope, rtol=1e-4)
    expect(problem.results(backend, HESSIAN), slope, np.zeros(24), rtol=1e-4)


@pytest.mark.parametrize(
    "options", [{"gamma": 0}, {"gamma": 0.01}, {}, {"alpha": 0.0}, {"alpha": 1.0}], ids=str
)
def test_bool_targets_give_what_floats_do(backend, options):
    """They have a shorter formula of their own."""
    sizes = np.array([0, 1e-30, 0.3, 4, 17, 28, 200, 3e38, INF, NAN], F32)
    logits, targets = np.repeat([*sizes, *-sizes], 2), np.tile([False, True], 20)
    expected = posed(FOCAL, logits, targets.astype(F32), **options).results(backend, FUSED)
    expect(posed(FOCAL, logits, targets, **options).results(backend, FUSED), *expected, rtol=1e-5)


def test_saturated_softmax(backend):
    logits = [[1e4, -1e4, 0, 0], [1e4, -1e4, 0, 0], [1e38, -1e38, 0, 0], [3e38, -3e38, 0, 0]]
    results = posed(CROSS_ENTROPY, logits, [0, 1, 1, 0]).results(backend, FUSED)
    expect(results, [0, 2e4, 2e38, 0], [[0, 0, 0, 0], [1, -1, 0, 0], [1, -1, 0, 0], [0, 0, 0, 0]])


def test_an_ignored_sample_may_hold_anything(backend):
    logits = [[NAN] * 4, [INF, -INF, 0, 0], [-INF] * 4, [0] * 4]
    problem = posed(CROSS_ENTROPY, logits, [-100, -100, -100, 0], ignore_index=-100)
    gradient = [[0] * 4] * 3 + [[-0.75, 0.25, 0.25, 0.25]]
    expect(problem.results(backend, FUSED), [0, 0, 0, 1.3862944], gradient)
    expect(problem.but(reduction="mean").results(backend, FUSED), 1.3862944, gradient)


@every_loss
def test_nan_spoils_its_own_sample_only(backend, loss):
    problem = loss.draw((6, 4), reduction="none")
    clean = problem.results(backend, FUSED)
    problem.first[2, 1] = NAN
    spoiled = problem.results(backend, FUSED)
    for result, original in zip(spoiled, clean, strict=True):
        assert np.isnan(result[2]).any()
        assert_close(np.delete(result, 2, 0), np.delete(original, 2, 0))


def test_getitem_keeps_nan_and_infinity_in_their_cells(backend):
    problem = getitem(
        np.array([INF, 1, NAN, 2, INF, -INF], F32), (5,), np.array([0, 0, 1, 2, 3, 3])
    )
    expect(problem.results(backend), [INF, NAN, 2, NAN, 0])


# Masked classes.


def test_masked_logits(backend):
    results = posed(CROSS_ENTROPY, [[-INF, 1, 1, -INF]], [1]).results(backend, FUSED)
    expect(results, [0.6931472], [[0, -0.5, 0.5, 0]])


@labelled_loss
@pytest.mark.parametrize(
    ("shape", "layout"), [((9, 4000), ""), ((1, 60_000), ""), ((40, 300), "fortran")]
)
def test_a_long_run_of_masked_classes_first(backend, loss, shape, layout):
    scores = np.full(shape, -INF, F32)
    scores[:, -2:] = 1
    problem = posed(loss, arrange(scores, layout), [shape[1] - 2] * shape[0])
    value, step = (0.6931472, 0.5) if loss is CROSS_ENTROPY else (1 / shape[1], 1 / shape[1])
    gradient = np.zeros(shape)
    gradient[:, -2:] = -step, step
    with backend.shrunk(SMALL) as small:
        expect(problem.results(small, FUSED), value, gradient)


def test_a_masked_label_costs_infinity_and_has_a_finite_gradient(backend):
    problem = posed(CROSS_ENTROPY, [[-INF, 1, 1, -INF]], [0])
    expect(problem.results(backend, FUSED), [INF], [[-1, 0.5, 0.5, 0]])


def test_smoothing_over_masked_classes(backend):
    problem = posed(CROSS_ENTROPY, [[-INF, 1, 1, -INF]], [1], label_smoothing=0.5)
    weighted = problem.but(weight=np.ones(4, F32))
    expect(weighted.results(backend, FUSED), [INF], [[-0.125, -0.125, 0.375, -0.125]])
    # With no weight on them, the masked classes drop out of the sum.
    weighted = problem.but(weight=np.array([0, 1, 1, 0], F32))
    expect(weighted.results(backend, FUSED), [0.75 * 0.6931472], [[0, -0.25, 0.25, 0]])


def test_masked_scores_under_a_squared_hinge(backend):
    results = posed(MULTI_MARGIN, [[-INF, 1, 1, -INF]], [1], p=2).results(backend, FUSED)
    expect(results, [0.25], [[0, -0.5, 0.5, 0]])


# A large offset that all values share.


def test_shared_offset_in_cross_entropy(backend):
    problem = posed(CROSS_ENTROPY, [[3e7] * 4], [2])
    expect(problem.results(backend, FUSED), [1.3862944], [[0.25, 0.25, -0.75, 0.25]])
    smoothed = problem.but(label_smoothing=0.5, weight=np.ones(4, F32))
    expect(smoothed.results(backend, FUSED), [1.3862944], [[0.125, 0.125, -0.375, 0.125]])


def test_shared_offset_in_multi_margin(backend):
    results = posed(MULTI_MARGIN, [[3e7] * 4], [2], margin=0.5).results(backend, FUSED)
    expect(results, [0.375], [[0.25, 0.25, -0.75, 0.25]])


def test_shared_offset_in_triplet(backend):
    base = np.full((1, 2), 3e7, F32)
    problem = posed(TRIPLET, base, base - F32.type([6, 8]), base, eps=0.5)
    verify(problem, backend, FUSED)


# Sums that 16 bits cannot hold.


def test_float16_cross_entropy_sum(backend):
    problem = posed(CROSS_ENTROPY, np.zeros((100_000, 4), F16), np.zeros(100_000, np.int64))
    expect(problem.but(reduction="mean").results(backend), 1.3862944)
    expect(problem.but(reduction="sum").results(backend), 138629.44)


@pytest.mark.parametrize("loss", [FOCAL, BINARY, MULTI_MARGIN, TRIPLET], ids=str)
def test_float16_sums_pass_the_largest_float16(backend, loss):
    shape = (100_000, 4) if loss.has_axis else (300_000,)
    (total,) = verify(loss.draw(shape, F16, reduction="sum"), backend)
    assert total > 65_504


def test_float16_rows_are_summed_in_float32(backend):
    flat = np.zeros((1, 70_000), F16)
    expect(posed(CROSS_ENTROPY, flat, [0]).results(backend), [np.log(70_000)], rtol=5e-4)
    expect(posed(MULTI_MARGIN, flat, [0]).results(backend), [1], rtol=5e-4)
    far = np.array([[300, 400]], F16)
    expect(posed(TRIPLET, far, 0 * far, far).results(backend), [501])


@every_loss
def test_a_loss_scale_is_applied_before_rounding(backend, loss):
    """Without the scale, every one of these gradients would round to zero in float16."""
    problem = loss.draw((37, 24), F16, divisor=2.0**30, grad_output=2.0**30)
    assert verify(problem, backend, FUSED)[1].any()


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_16_bit_ones_do_not_stall(backend, dtype):
    ones = np.ones(4096, dtype)
    problem = getitem(ones, (1,), np.zeros(4096, np.int64))
    expect(problem.results(backend), [4096], rtol=0)
    expect(problem.but(deterministic=False).results(backend), [4096], rtol=0)
    # So too the gradient of a broadcast input, whose terms are all 1 here.
    broadcast = posed(BINARY, -ones, np.zeros(1, dtype), wrt="targets")
    expect(broadcast.results(backend, BACKWARD), [4096], rtol=0)


@only(EMULATOR, GPU)
def test_equal_terms_of_a_common_input_do_not_drift(backend):
    """Every triplet is active, so each gives the positive the same gradient."""
    common = Random((1, 16))
    problem = TRIPLET.draw((40_000, 16), anchor=common, positive=common, margin=100.0)
    with backend.shrunk(SMALL | {"multiprocessors": 1, "max_threads": 64}, 32) as device:
        verify(problem, device, FUSED)


# Views.


def test_strided_labels(backend):
    labels = np.array([0, 1, 2, 1])[::2]
    expect(posed(CROSS_ENTROPY, [[0, 1, 2]] * 2, labels).results(backend), [2.407606, 0.407606])
    expect(posed(MULTI_MARGIN, [[0, 1, 2]] * 2, labels).results(backend), [5 / 3, 0])
    expect(getitem(np.array([1, 2], F32), (3,), labels).results(backend), [1, 0, 2])
    targets = np.array([0, 1, 1, 0], F32)[::2]
    expect(posed(FOCAL, [120, 120], targets).results(backend), [120, 0])


def test_contiguous_but_misaligned_logits(backend):
    logits = arrange(np.zeros((2, 1027), F16), "offset")
    expect(posed(CROSS_ENTROPY, logits, [0, 1]).results(backend), [6.934, 6.934], rtol=5e-4)


@every_loss
def test_contiguous_but_misaligned(backend, loss):
    verify(loss.draw((2, 1027), F16, "offset"), backend, FUSED)


def test_contiguous_but_misaligned_getitem(backend):
    verify(draw_getitem((3, 1027), [2, 2], F16, "offset", out=Random(layout="offset")), backend)


# Labels and indices out of range.


@labelled_loss
@pytest.mark.parametrize(
    "label",
    [np.int64(4), np.int64(-1), np.int64(2**32 + 1), np.int64(1 - 2**32), np.uint64(2**64 - 1)],
)
def test_a_bad_label_in_every_call(backend, loss, label):
    problem = posed(loss, np.zeros((2, 4), F32), np.array([1, label], label.dtype))
    value = [1.3862944 if loss is CROSS_ENTROPY else 0.75, NAN]
    gradient = [[0.25, -0.75, 0.25, 0.25], [NAN] * 4]
    for method, expected in {
        VALUE: [value],
        BACKWARD: [gradient],
        FUSED: [value, gradient],
    }.items():
        with pytest.raises(IndexError, match=str(label)):
            problem.but(check=backend.has_kernels).results(backend, method)
        if backend.has_kernels:
            expect(problem.results(backend, method), *expected)


@pytest.mark.parametrize(
    ("label", "ignore_index"),
    [(np.int64(5), 2**32 + 5), (np.uint8(156), -100), (np.uint64(2**64 - 1), -1)],
)
def test_ignore_index_is_not_cut_to_fit_the_labels(backend, label, ignore_index):
    problem = posed(CROSS_ENTROPY, [[0] * 4], np.array([label]), ignore_index=ignore_index)
    with pytest.raises(IndexError):
        problem.but(check=True).results(backend)
    if backend.has_kernels:
        expect(problem.results(backend), [NAN])


def test_an_index_is_not_cut_to_32_bits(backend):
    problem = getitem(np.ones(1, F32), (3,), np.array([2**32 + 1]))
    with pytest.raises(IndexError, match=str(2**32 + 1)):
        problem.results(backend)
    if backend.has_kernels:
        expect(problem.but(check=False).results(backend), [0, 0, 0])


@pytest.mark.parametrize("bad", [4, 5, -5, -100])
def test_an_index_just_out_of_range(backend, bad):
    index, out = np.array([0, bad]), np.array([-0.0, 7, -0.0, -0.0], F32)
    problem = getitem(np.array([1, 2], F32), (4,), index)
    on_host = [problem.but(index=x, check=False) for x in (OnHost(index), index.tolist())]
    for refused in (problem, *on_host):
        placed = refused.but(out=out).on(backend)
        with pytest.raises(IndexError, match=f"index {bad} at position"):
            placed.call()
        assert_same_bits(backend.asnumpy(placed.options["out"]), out)
    if backend.has_kernels:
        expect(problem.but(check=False).results(backend), [1, 0, 0, 0])
        (added,) = problem.but(check=False, out=out, accumulate=True).results(backend)
        assert_same_bits(added, np.array([1, 7, -0.0, -0.0], F32))


@only(EMULATOR, GPU)
def test_a_bad_index_does_not_spill_into_the_next_axis(backend):
    problem = getitem(
        np.array([1, 2, 4], F32), (2, 3), (np.array([0, 1, 2]), np.array([3, -1, -3]))
    )
    expect(problem.but(check=False).results(backend), [[0, 0, 0], [0, 0, 2]])


@labelled_loss
@pytest.mark.parametrize("labels", [OnHost(np.array([1, 4])), [1, 4]], ids=["array", "list"])
def test_labels_on_the_host_are_checked_there(backend, loss, labels):
    problem = posed(loss, np.zeros((2, 4), F32), [0, 0]).but(labels=labels)
    with pytest.raises(IndexError, match=r"labels\[1\] is 4"):
        problem.results(backend)
    masked = problem.but(sample_weight=np.array([1, 0], F32))
    expect(masked.results(backend), [1.3862944 if loss is CROSS_ENTROPY else 0.75, 0])


def test_a_label_of_minus_100_points_to_ignore_index():
    with pytest.raises(IndexError, match="ignore_index=-100"):
        posed(CROSS_ENTROPY, [[0, 0]], [-100]).call()


# Targets outside [0, 1].

binary_loss = pytest.mark.parametrize("loss", [FOCAL, BINARY], ids=str)


@binary_loss
@pytest.mark.parametrize(
    "targets",
    [np.array([1, -1]), np.array([0, 255], np.uint8), np.array([1, 1.001], F32)],
    ids=["signs", "mask", "float"],
)
def test_a_target_that_is_no_probability(backend, loss, targets):
    problem = posed(loss, [3, -3], targets)
    with pytest.raises(ValueError, match=r"targets\[1\] is"):
        problem.but(check=backend.has_kernels).results(backend, FUSED)
    with pytest.raises(ValueError, match="targets is -1"):
        problem.but(targets=-1.0).results(backend)
    for result in problem.results(backend, FUSED) if backend.has_kernels else ():
        assert np.isnan(result).tolist() == [False, True]


def test_class_labels_as_focal_targets(backend):
    problem = posed(FOCAL, np.zeros((3, 5), F32), np.array([[0], [4], [1]]), check=True)
    with pytest.raises(ValueError, match=r"targets\[1, 0\] is 4.*one-hot"):
        problem.results(backend)


@binary_loss
@pytest.mark.parametrize(
    ("dtype", "step"), [(BF16, 2**-7), (F16, 2**-10), (F32, 2**-22), (F64, 1e-7)], ids=str
)
def test_rounding_may_put_a_target_just_past_an_end(backend, loss, dtype, step):
    logits = [INF, -INF, 30, -30, 1]
    rounded = posed(loss, logits, np.array([1 + step, -step, 1 + step, -step, -0.0], dtype))
    exact = posed(loss, logits, np.array([1, 0, 1, 0, 0], dtype))
    expect(rounded.but(check=True).results(backend, FUSED), *exact.results(backend, FUSED), rtol=0)


# Weights of 0.


@pytest.mark.parametrize(("logit", "target"), [(-INF, 1), (0, NAN), (NAN, 0), (0, 255)])
def test_a_weight_of_zero_masks_an_element(backend, logit, target):
    problem = posed(BINARY, [0, logit], [1, target], sample_weight=np.array([1, 0], F32))
    results = problem.but(reduction="mean", check=True).results(backend, FUSED)
    expect(results, 0.34657359, [-0.25, 0])


def test_a_weight_of_zero_masks_a_row(backend):
    problem = posed(CROSS_ENTROPY, [[0, 0], [-INF, -INF]], [0, 1])
    for name in ("sample_weight", "weight"):
        results = problem.but(**{name: np.array([1, 0], F32)}).results(backend, FUSED)
        expect(results, [0.6931472, 0], [[-0.5, 0.5], [0, 0]])
    problem = posed(MULTI_MARGIN, [[0, 0], [NAN, INF]], [0, 1], weight=np.array([1, 0], F32))
    expect(problem.results(backend, FUSED), [0.5, 0], [[-0.5, 0.5], [0, 0]])


def test_a_masked_bad_label_counts_in_the_mean_as_any_masked_sample(backend):
    problem = posed(CROSS_ENTROPY, [[0, 0]] * 3, [0, 9, -1], ignore_index=-1, reduction="mean")
    problem = problem.but(sample_weight=np.array([1, 0, 1], F32), check=True)
    expect(problem.results(backend, FUSED), 0.34657359, [[-0.25, 0.25], [0, 0], [0, 0]])


def test_a_positive_of_weight_zero_is_masked(backend):
    problem = posed(BINARY, [NAN, -INF, 0], [1, 1, 0], pos_weight=np.zeros(3, F32))
    expect(problem.results(backend, FUSED), [0, 0, 0.6931472], [0, 0, 0.5])


@every_loss
def test_the_number_zero_as_a_weight_masks_all(backend, loss):
    problem = loss.draw((6, 4), reduction="sum", sample_weight=0.0)
    problem.first[...] = NAN
    assert not any(result.any() for result in problem.results(backend, FUSED))


def test_narrow_indices_reach_a_long_axis(backend):
    (result,) = getitem(np.array([1, 2], F32), (300,), np.array([-1, 127], np.int8)).results(
        backend
    )
    assert {int(i): result[i] for i in np.flatnonzero(result)} == {127: 2, 299: 1}


# The upstream gradient.


def test_per_sample_upstream_gradient(backend):
    problem = posed(CROSS_ENTROPY, [[0, 0]] * 2, [0, 1], grad_output=np.array([0, 3], F32))
    expect(problem.results(backend, BACKWARD), [[0, 0], [1.5, -1.5]])


@every_loss
def test_upstream_gradient_scales_the_gradient_alone(backend, loss):
    verify(loss.draw((6, 4), reduction="none", grad_output=Random()), backend, FUSED)


# Kinks, ties and norms.


def test_zero_distance(backend):
    results = posed(TRIPLET, [[1, 1]], [[1, 1]], [[4, 5]], margin=6).results(backend, FUSED)
    expect(results, [1], [[0.6, 0.8]], [[0, 0]], [[-0.6, -0.8]])


@pytest.mark.parametrize("p", [0.5, 1, 1 + 1e-9, 1.5, 2, 3, 4, 8, INF])
def test_zeros_kinks_and_ties_in_every_norm(backend, p):
    rows = [
        ([1, 1], [1, 1], [1, 1]),  # All distances are zero.
        ([0, 0], [0, 4], [0, 1]),  # One coordinate of each is zero.
        ([0, 0], [2, -2], [1, 1]),  # The largest coordinates tie.
        ([0, 0], [4, 0], [2, 0]),  # The two negative distances tie.
    ]
    verify(posed(TRIPLET, *zip(*rows, strict=True), p=p, swap=True), backend, FUSED)


def test_gradients_at_the_kink(backend):
    results = posed(TRIPLET, [[0, 0]], [[3, 0]], [[0, 4]]).results(backend, FUSED)
    expect(results, [0], [[-1, 1]], [[1, 0]], [[0, -1]])
    results = posed(MULTI_MARGIN, [[0, 1, 0, 0.5]], [1]).results(backend, FUSED)
    expect(results, [0.125], [[0, -0.25, 0, 0.25]])


def test_a_large_p_does_not_overflow(backend):
    problem = posed(TRIPLET, [[0, 0]], [[4, 4]], [[2, 2]], p=100)
    value, _, positive, _ = problem.results(backend, FUSED)
    expect([value, positive], [3.0139111], [[0.5034778] * 2])


@pytest.mark.parametrize("p", [1.01, 2, 3, 4, 5, 100, 1e4])
@pytest.mark.parametrize("scale", [1e-36, 1e-25, 1e25, 3e37])
def test_a_norm_of_very_large_or_small_numbers(backend, p, scale):
    problem = posed(TRIPLET, [[0, 0]], [[4 * scale] * 2], [[2 * scale] * 2], p=p, margin=0)
    value, _, positive, negative = problem.results(backend, FUSED)
    root = 2 ** (1 / p)
    expect([value, positive, -negative], 2 * scale * root, root / 2, root / 2, rtol=1e-5)


@pytest.mark.parametrize("p", [1.5, 3, 4, 8])
def test_an_infinite_distance_pulls_only_where_it_is_the_near_one(backend, p):
    rows = [[0, 0]] * 2, [[INF, 1], [1, 2]], [[1, 2], [-INF, 1]]
    value, anchor, positive, negative = posed(TRIPLET, *rows, p=p).results(backend, FUSED)
    expect([value, anchor[1], positive[1], negative[1]], [INF, 0], [0, 0], [0, 0], [0, 0])
    assert positive[0] == pytest.approx([1, 0], abs=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("p", [3, 4, 5, 8])
def test_a_norm_of_denormal_doubles(gpu, p):
    """Their reciprocal overflows. The emulator would flush them."""
    rows = np.array([[[0, 0, 0]], [[4, 4, 0]], [[2, 2, 0]]]) * 1e-310
    value, _, positive, _ = posed(TRIPLET, *rows, p=p, margin=0).results(gpu, FUSED)
    root = 2 ** (1 / p)
    expect([value, positive], 2e-310 * root, [[root / 2, root / 2, 0]])


# The same among so many rows that each thread takes whole ones.


@pytest.mark.parametrize("layout", ["", "fortran"])
@pytest.mark.parametrize("loss", [CROSS_ENTROPY, MULTI_MARGIN, TRIPLET], ids=str)
@only(EMULATOR, GPU)
def test_hard_rows_give_among_many_what_they_give_alone(backend, loss, layout):
    rows = np.array(
        [[0, -INF, 1], [-INF, -INF, 2], [NAN, 0, 1], [200, 0, -200], [3e7, 3e7, 3e7], [1, 0, 0]],
        F32,
    )
    others = [rows[::-1], rows[:, ::-1]] if loss is TRIPLET else [np.array([1, 2, 1, 0, 2, 0])]
    expected = posed(loss, rows, *others).results(backend, FUSED)

    def repeated(x):
        return np.concatenate([x] * 100)

    many = posed(loss, *(arrange(repeated(x), layout) for x in (rows, *others)))
    with backend.shrunk(SMALL) as device:
        assert "rows, short" in repr(many.on(device).call("explain"))
        expect(many.results(device, FUSED), *map(repeated, expected))


# Many terms for one cell.


def test_a_hot_destination(backend):
    problem = getitem(np.ones(10**6, F32), (8,), np.full(10**6, 5))
    expect(problem.results(backend), [0, 0, 0, 0, 0, 10**6, 0, 0], rtol=0)


@pytest.mark.parametrize(
    ("rows", "width", "count"),
    [(2, 16, 8000), (2, 128, 40_000), (1100, 128, 40_000)],
    ids=["local", "sorted", "buckets"],
)
def test_equal_terms_do_not_drift(backend, rows, width, count):
    """Added one by one in float32, 500 tenths are off by 4e-6."""
    index = np.arange(count) % 11 // 10
    problem = getitem(np.full((count, width), 0.1, F32), (rows, width), index)
    exact = np.bincount(index, minlength=rows)[:, None].repeat(width, 1) * float(F32.type(0.1))
    with backend.shrunk(SMALL) as device:
        expect(problem.results(device), exact, rtol=1e-6)


def test_duplicates_give_the_same_bits_every_time(backend):
    problem = draw_getitem((50, 8), indices(50, 6000))
    first = verify(problem, backend)
    for _ in range(3):
        assert_same_bits(problem.results(backend), first)


@every_loss
def test_sums_give_the_same_bits_every_time(backend, loss):
    problem = loss.draw((3000, 24), reduction="sum")
    first = problem.results(backend)
    assert_close(first[0], loss_reference(problem)["value"])
    for _ in range(3):
        assert_same_bits(problem.results(backend), first)


# Nothing at all.


@pytest.mark.parametrize("index", [[2], np.array([2]), np.array([0]), 0], ids=repr)
def test_an_index_into_an_empty_axis(backend, index):
    ones = np.ones((), F32)
    with pytest.raises(IndexError):
        getitem(ones, (0,), index).results(backend)
    expect(getitem(ones, (3,), index).results(backend), np.bincount(np.ravel(index), minlength=3))


@every_loss
def test_no_samples(backend, loss):
    for reduction in ("none", "sum", "mean"):
        verify(loss.draw((0, 24), reduction=reduction), backend, FUSED)


@labelled_loss
def test_no_classes(backend, loss):
    with pytest.raises((ValueError, IndexError)):
        posed(loss, np.zeros((2, 0), F32), [0, 0], check=True).results(backend)


def test_embeddings_of_length_zero(backend):
    empty = np.zeros((3, 0), F32)
    value, *gradients = posed(TRIPLET, empty, empty, empty, margin=2).results(backend, FUSED)
    expect([value], [2, 2, 2])
    assert [gradient.shape for gradient in gradients] == [(3, 0)] * 3


def test_a_mean_over_ignored_samples(backend):
    problem = posed(CROSS_ENTROPY, [[0, 1, 2, 3]] * 2, [1, 1], ignore_index=1, reduction="mean")
    expect(problem.results(backend, FUSED), NAN, np.zeros((2, 4)))


# The width of a wave.


@pytest.mark.parametrize("wave", [32, 64])
def test_a_value_in_the_last_lanes_is_seen(backend, wave):
    row = np.zeros((1, 128), F32)
    row[0, 100] = 5
    with backend.shrunk({}, wave) as sized:
        expect(posed(CROSS_ENTROPY, row, [100]).results(sized), [0.6182724])
        expect(posed(MULTI_MARGIN, row, [0]).results(sized), [132 / 128])
        expect(posed(TRIPLET, 0 * row, row, 0 * row).results(sized), [6])
        verify(posed(FOCAL, row, 0 * row, reduction="sum"), sized)
        expect(getitem(row[0], (1,), np.zeros(128, np.int64)).results(sized), [5])

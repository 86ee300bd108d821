"""Dice has kernels of its own, so its layouts are tested here beside its maths."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import cupyloss as cl
from tests import oracles
from tests.arrays import BF16, F16, F32, F64, arrange
from tests.backends import FUSING, GPU, NUMPY, NumpyBackend, only
from tests.checks import assert_close, assert_same_bits
from tests.formulas import torch
from tests.optional import library
from tests.problems import BACKWARD, FUSED, Problem


def draw(shape, dtype=F32, layout="", masks=None, **options):
    """The targets are labels, or `masks` of that dtype."""
    rng, axis = np.random.default_rng(0), options.get("axis", 1)
    logits = 3 * rng.standard_normal(shape)
    if options.get("activation", "") is None:
        logits = rng.random(shape)
    targets = rng.integers(0, shape[axis], tuple(np.delete(shape, axis)))
    if masks is not None:
        targets = (rng.random(shape) * 2).clip(0, 1).astype(masks)
    if (ignored := options.get("ignore_index")) is not None:
        targets[rng.random(targets.shape) < 0.2] = ignored
    inputs = {"logits": arrange(logits.astype(dtype), layout), "targets": targets}
    return Problem("dice_loss", inputs, options)


def by_formula(
    x,
    targets,
    axis=1,
    activation="softmax",
    alpha=0.5,
    beta=0.5,
    smooth=1e-5,
    squared=False,
    per_sample=True,
    include_background=True,
    ignore_index=None,
):
    is_kept = targets != (-1 if ignore_index is None else ignore_index)
    x = x.movedim(axis, 1)
    if targets.ndim < x.ndim:
        t = torch().nn.functional.one_hot((targets * is_kept).long(), x.shape[1]).movedim(-1, 1)
        is_kept = is_kept[:, None]
    else:
        t, is_kept = targets.movedim(axis, 1), is_kept.movedim(axis, 1)
    p = {"softmax": x.softmax(1), "sigmoid": x.sigmoid(), None: x}[activation] * is_kept
    t, power = t * is_kept, 1 + squared
    summed = [*range(2, x.ndim + 1)] + [0] * (not per_sample)
    hits, predicted, wanted = (y[..., None].sum(summed) for y in (p * t, p**power, t**power))
    errors = alpha * (predicted - hits) + beta * (wanted - hits)
    losses = 1 - (2 * hits + smooth) / (2 * (hits + errors) + smooth)
    return losses if include_background else losses[..., 1:]


def verify(problem, backend):
    expected = oracles.by_autograd(by_formula, problem)
    results = problem.results(backend, FUSED)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, F64 if problem.first.dtype == F64 else F32)
    return results


WEIGHTS = np.array([0.5, 0.0, 2.0], F32)
CASES = {
    "labels": draw((2, 5, 12, 100)),
    "channels last": draw((3, 7, 9, 11), axis=-1, ignore_index=255, reduction="none"),
    "sliced and odd": draw(
        (2, 3, 9, 13), BF16, "padded", squared=True, per_sample=False, sample_weight=WEIGHTS
    ),
    "soft masks": draw(
        (2, 3, 40),
        F64,
        masks=F64,
        activation="sigmoid",
        alpha=0.3,
        beta=0.7,
        wrt=("logits", "targets"),
    ),
    "ignored masks": draw(
        (2, 3, 6, 6),
        F16,
        masks=np.uint8,
        activation=None,
        ignore_index=255,
        reduction="none",
        grad_output=WEIGHTS,
    ),
    "some classes of a pixel ignored": draw((2, 27, 10), masks=F32, ignore_index=255),
    "tiles of pixels": draw((2, 3, 333, 19), BF16, "offset", axis=-1, ignore_index=255),
    "tiles of classes": draw((2, 50, 301), per_sample=False),
    "tiles of masks": draw(
        (2, 700, 8), masks=F32, axis=-1, activation="sigmoid", wrt=("logits", "targets")
    ),
    "many classes": draw((2, 300, 8), smooth=1.0, reduction="sum"),
    "more classes than a team holds": draw((2, 800, 3), reduction="sum"),
    "no pixel axis": draw((700, 4), per_sample=False),
    "no background": draw(
        (2, 4, 30),
        include_background=False,
        reduction="none",
        sample_weight=WEIGHTS,
        grad_output=np.array([[1, 2, 3], [4, 5, 6]], F32),
    ),
    "squared Tversky of one foreground": draw(
        (2, 2, 30), masks=F32, include_background=False, squared=True, alpha=0.2, beta=0.9
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(backend, case):
    verify(CASES[case], backend)


@only(NUMPY, GPU)
@pytest.mark.parametrize("axis", [1, -1])
def test_large_images(backend, axis):
    problem = draw(
        (3, 19, 400, 301) if axis == 1 else (3, 400, 301, 19), BF16, axis=axis, ignore_index=255
    )
    results = verify(problem, backend)
    assert_same_bits(problem.results(backend, FUSED), results)
    assert_same_bits(problem.results(backend) + problem.results(backend, BACKWARD), results)


@only(GPU)
@pytest.mark.parametrize("classes", [2, 7, 24, 25, 150, 1000])
@pytest.mark.parametrize("masks", [None, F16])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_any_number_of_classes(backend, classes, masks, activation):
    for shape, axis in (((2, classes, 2200), 1), ((2, 2201, classes), -1)):
        options = {"axis": axis, "activation": activation, "ignore_index": 2000}
        verify(draw(shape, masks=masks, **options), backend)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("include_background", [False, True])
def test_it_is_monais(squared, per_sample, include_background):
    weight = np.arange(1.0, 4 + include_background)
    shared = {"include_background": include_background}
    problem = draw((2, 4, 6, 5), F64, squared=squared, per_sample=per_sample, **shared)
    shared |= {"squared_pred": squared, "batch": not per_sample, "weight": weight.tolist()}
    logits, labels = problem.inputs.values()
    for reduction in ("mean", "none"):
        theirs = library("monai.losses").DiceLoss(
            softmax=True, to_onehot_y=True, reduction=reduction, **shared
        )
        expected = theirs(torch().tensor(logits), torch().tensor(labels[:, None])).squeeze()
        for targets in (labels, labels[:, None]):
            value = problem.but(targets=targets, reduction=reduction, sample_weight=weight).call()
            assert value.shape == expected.shape
            assert_allclose(value, expected.numpy(), rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.int64, {}),
        (np.bool_, {"include_background": False}),
        (np.uint8, {"ignore_index": 255, "axis": -1, "activation": None}),
        (F32, {"wrt": ("logits", "targets")}),
    ],
    ids=str,
)
def test_the_targets_of_a_single_class_are_its_mask(backend, dtype, options):
    axis = options.get("axis", 1)
    shape = (2, 1, 5, 6) if axis == 1 else (2, 5, 6, 1)
    problem = draw(shape, masks=dtype, **{"activation": "sigmoid", **options})
    # A single class is kept, with or without `include_background`.
    expected = verify(problem.but(include_background=True), NumpyBackend())
    mask = problem.inputs["targets"].squeeze(axis)
    results = problem.but(targets=mask).results(backend, FUSED)
    for result, wanted, own in zip(results, expected, [(), shape, mask.shape], strict=False):
        assert_close(result, wanted.reshape(own))


def test_a_mask_of_0_and_255_is_not_taken_for_labels():
    with pytest.raises(ValueError, match=r"targets\[0, 1\] is 255.*by 255"):
        cl.dice_loss(np.zeros((1, 1, 2)), np.array([[0, 255]]), activation="sigmoid")


def test_without_background_the_weights_still_excuse_their_own_classes():
    problem = draw((2, 3, 4), masks=F32, activation="sigmoid", include_background=False)
    problem.inputs["targets"][1, 2, 3] = 9
    assert np.isfinite(problem.but(sample_weight=np.array([1, 0])).call())
    with pytest.raises(ValueError, match=r"targets\[1, 2, 3\]"):
        problem.but(sample_weight=np.array([0, 1])).call()
    with pytest.raises(ValueError, match=r"sample_weight must broadcast.*\(2, 2\)"):
        problem.but(sample_weight=np.ones(3)).call()


def test_the_gradient_is_that_of_the_value():
    problem = draw((2, 3, 7), F64, alpha=0.2, beta=0.9, ignore_index=0)
    direction = np.random.default_rng(1).standard_normal(problem.first.shape)
    slope = oracles.directional_derivative(
        lambda x: problem.but(logits=x).call(), problem.first, direction
    )
    assert np.vdot(problem.call(BACKWARD), direction) == pytest.approx(slope, rel=1e-6)


def test_16_bit_masks_are_summed_in_more_bits(backend):
    inputs = {
        "logits": np.full((1, 1, 300, 300), 0.75, F16),
        "targets": np.ones((1, 1, 300, 300), F16),
    }
    (value,) = Problem("dice_loss", inputs, {"activation": None, "smooth": 0}).results(backend)
    assert_allclose(value, 1 / 7, rtol=1e-6)


def test_a_nearly_perfect_mask_keeps_its_digits(backend):
    inputs = {"logits": np.array([[[30, 0], [0, 30]]], F32), "targets": np.array([[0, 1]])}
    value, gradient = Problem("dice_loss", inputs, {"smooth": 0}).results(backend, FUSED)
    assert_allclose(value, np.exp(-30), rtol=1e-5)
    assert_allclose(gradient, np.exp(-30) / 2 * np.array([[[-1, 1], [1, -1]]]), rtol=1e-5)


@only(NUMPY, FUSING, GPU)
def test_squared_errors_cancel_exactly(backend):
    soft = np.random.default_rng(0).random((1, 2, 50)).astype(F32)
    options = {"squared": True, "alpha": 0.3, "beta": 0.3, "smooth": 0}
    problem = Problem("dice_loss", {"logits": soft, "targets": soft.copy()}, options)
    assert not any(map(np.any, problem.but(activation=None).results(backend, FUSED)))
    # Each class misses its own pixel by exp(-30), and claims as much of the other.
    sure = problem.but(logits=np.array([[[30, 0], [0, 30]]], F32), targets=np.array([[0, 1]]))
    value, gradient = sure.results(backend, FUSED)
    assert_allclose(value, 0.6 * np.exp(-60), rtol=1e-5)
    assert_allclose(gradient, 0.6 * np.exp(-60) * np.array([[[-1, 1], [1, -1]]]), rtol=1e-5)


@only(NUMPY, FUSING, GPU)
@pytest.mark.parametrize("as_masks", [False, True])
def test_a_confidently_wrong_pixel_keeps_the_digits_of_its_gradient(backend, as_masks):
    logits, labels = np.array([[[30, 1, 1], [0, 0, 0]]], F32), np.array([[1, 1, 0]])
    targets = (labels[:, None] == np.arange(2)[:, None]).astype(F32) if as_masks else labels
    x = torch().tensor(logits.astype(F64), requires_grad=True)
    by_formula(x, torch().tensor(targets), alpha=0.3, beta=0.7).mean().backward()
    # PyTorch's softmax cancels in the likeliest class, whose gradient is the other's negative.
    expected = x.grad[0, 1].numpy() * np.array([[[-1], [1]]])
    problem = Problem("dice_loss", {"x": logits, "t": targets}, {"alpha": 0.3, "beta": 0.7})
    assert_allclose(problem.results(backend, BACKWARD)[0], expected, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"masks": F32, "activation": "sigmoid"}], ids=str)
def test_an_upstream_of_0_masks_whatever_the_sample_holds(backend, options):
    upstream = np.array([[1], [0], [2]], F32)
    clean = draw((3, 4, 16), reduction="none", grad_output=upstream, **options)
    logits, targets = (x.copy() for x in clean.inputs.values())
    logits[1, :2, :3], targets[1, ..., 5] = [np.nan, np.inf, -np.inf], 77
    spoiled = clean.but(logits=logits, targets=targets)
    (gradient,) = spoiled.but(check=True).results(backend, BACKWARD)
    np.testing.assert_array_equal(gradient, clean.results(backend, BACKWARD)[0])
    assert gradient[::2].all() and not gradient[1].any()
    value, gradient = clean.but(logits=logits, grad_output=0.0).results(backend, FUSED)
    assert np.isnan(value[1, :2]).all() and not gradient.any()


def test_what_is_masked_may_hold_anything(backend):
    clean = draw((3, 4, 16), ignore_index=255, sample_weight=np.array([[1], [0], [2]], F32))
    logits, labels = (x.copy() for x in clean.inputs.values())
    logits[1], labels[1] = np.nan, 77
    np.moveaxis(logits, 1, -1)[labels == 255] = [np.nan, -np.inf, np.inf, 0]
    results = clean.but(logits=logits, targets=labels).results(backend, FUSED)
    for result, expected in zip(results, verify(clean, backend), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("masks", "error"), [(None, IndexError), (F32, ValueError)])
def test_a_bad_target_spoils_its_own_sample_or_is_refused(backend, masks, error):
    problem = draw((3, 4, 16), masks=masks, reduction="none")
    problem.inputs["targets"][1, ..., 5] = 9
    with pytest.raises(error, match=r"targets\[1, "):
        problem.but(check=True).results(backend)
    if backend.has_kernels:
        for result in problem.results(backend, FUSED):
            assert np.isnan(result[1]).all() and np.isfinite(result[::2]).all()


def test_the_gradient_may_overwrite_the_logits(backend):
    problem = CASES["labels"]
    placed = problem.on(backend)
    placed.but(out=placed.first).call(BACKWARD)
    assert_same_bits([backend.asnumpy(placed.first)], problem.results(backend, BACKWARD))


@pytest.mark.parametrize(("shape", "expected"), [((0, 3, 4), np.nan), ((2, 3, 0), 0)])
def test_nothing_to_sum(backend, shape, expected):
    value, gradient = draw(shape).results(backend, FUSED)
    assert_allclose(value, expected)
    assert gradient.shape == shape


@pytest.mark.parametrize(
    ("shapes", "options", "words"),
    [
        (((2, 1, 5), (2, 1, 5)), {}, 'activation="sigmoid"'),
        (((2, 3, 5), (2, 4)), {}, "masks of the shape of logits"),
        (((2, 3, 5), (2, 5)), {}, "integer dtype"),
        (((3, 5), (3, 5)), {"axis": 0}, "per_sample=False"),
        (((2, 3), (2, 3)), {"activation": "tanh"}, "activation must be"),
    ],
)
def test_mistakes(shapes, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        cl.dice_loss(*map(np.zeros, shapes), **options)


@pytest.mark.parametrize("case", CASES)
def test_dask_chunks_along_any_axis(case):
    array, problem = library("dask.array"), CASES[case]
    chunked = {
        name: array.from_array(x, [-(-n // 2) for n in x.shape])
        for name, x in problem.inputs.items()
    }
    value, gradients = problem.but(**chunked).call(FUSED)
    lazy = [
        value,
        *(gradients if isinstance(gradients, tuple) else [gradients]),
        problem.but(**chunked).call(),
    ]
    whole = problem.results(NumpyBackend(), FUSED)
    for result, expected in zip(lazy, [*whole, whole[0]], strict=True):
        assert result.dtype == result.compute().dtype == expected.dtype
        tolerance = 8 * float(ml_dtypes.finfo(expected.dtype).eps)
        assert_allclose(
            result.compute().astype(F64),
            expected.astype(F64),
            rtol=tolerance,
            atol=tolerance * np.abs(expected).max(),
        )


def test_dask_takes_a_binary_mask_and_weights_in_an_empty_chunk():
    array, problem = library("dask.array"), draw((4, 3, 6), F64, sample_weight=WEIGHTS[None])
    binary = draw((4, 1, 6), F64, masks=np.int64, activation="sigmoid")
    binary = binary.but(targets=binary.inputs["targets"][:, 0])
    weights = array.from_array(WEIGHTS[None], ((0, 1), (3,)))
    for whole, more in ((problem, {"sample_weight": weights}), (binary, {})):
        chunked = {name: array.from_array(x, 2) for name, x in whole.inputs.items()}
        lazy = whole.but(**chunked, **more).call(FUSED)
        for result, expected in zip(lazy, whole.call(FUSED), strict=True):
            assert_allclose(result.compute(), expected, rtol=1e-12)


def test_a_compiled_loss_without_background_has_one_class_less(device):
    function, problem = library("cupyloss.torch").dice_loss, draw((2, 4, 6), F64)
    options = {"include_background": False, "reduction": "none"}
    compiled = torch().compile(
        lambda x, t: function(x, t, **options) * 2, backend="aot_eager", dynamic=True
    )
    value = compiled(*(torch().tensor(x, device=device) for x in problem.inputs.values()))
    assert value.shape == (2, 3)
    assert_allclose(value.cpu().numpy(), 2 * problem.but(**options).call())

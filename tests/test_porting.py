"""What docs/porting.md says of other libraries, by running them."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cupyloss as cl
from tests.optional import library, torchvision_ops

RNG = np.random.default_rng(0)
X, Y, Z = RNG.normal(size=(3, 4, 5, 6))
"""Their classes lie along axis 1 for PyTorch and MONAI, and along the last for the others."""
SHARES = np.exp(Y) / np.exp(Y).sum(1, keepdims=True)
LABELS, MASKS, WEIGHTS = RNG.integers(5, size=(4, 6)), (Y > 0) * 1.0, np.abs(Z)
IGNORED = np.where(LABELS == 1, -100, LABELS)
TEXTS, FRAMES, LENGTHS = (
    RNG.integers(1, 6, (5, 2)),
    np.array([4, 4, 3, 4, 2]),
    np.array([2, 1] * 2 + [1]),
)


def through_torch(function, *arrays, **options):
    def tensor(x):
        return library("torch").tensor(x) if isinstance(x, np.ndarray) else x

    return function(
        *map(tensor, arrays), **{name: tensor(x) for name, x in options.items()}
    ).numpy()


def pytorch(name, *arrays, **options):
    return through_torch(getattr(library("torch.nn.functional"), name), *arrays, **options)


def monai(name, *arrays, **options):
    return through_torch(getattr(library("monai.losses"), name)(**options), *arrays)


def optax(name, *arrays, **options):
    jax = library("jax")
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(
            jax.jit(lambda: getattr(library("optax.losses"), name)(*arrays, **options))()
        )


def sklearn(name, *arrays, **options):
    return getattr(library("sklearn.metrics"), name)(*map(np.ravel, arrays), **options)


def log_softmax(x, axis):
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def paddings(lengths, longest):
    return (np.arange(longest) >= lengths[:, None]) * 1.0


NONE = {"reduction": "none"}
AS_PYTORCH = {"axis": 1, "ignore_index": -100, "reduction": "mean"}
EQUAL = {
    "pytorch cross_entropy": lambda: (
        pytorch("cross_entropy", X, IGNORED),
        cl.sparse_softmax_cross_entropy(X, IGNORED, **AS_PYTORCH),
    ),
    "pytorch cross_entropy of probabilities": lambda: (
        pytorch("cross_entropy", X, SHARES),
        cl.softmax_cross_entropy(X, SHARES, axis=1, reduction="mean"),
    ),
    "pytorch nll_loss": lambda: (
        pytorch("nll_loss", X, IGNORED),
        cl.nll_loss(X, IGNORED, axis=1, ignore_index=-100),
    ),
    "pytorch binary weight": lambda: (
        pytorch("binary_cross_entropy_with_logits", X, MASKS, weight=WEIGHTS),
        cl.binary_cross_entropy_with_logits(X, MASKS, sample_weight=WEIGHTS),
    ),
    "pytorch huber weight": lambda: (
        pytorch("huber_loss", X, Y, weight=WEIGHTS),
        cl.huber_loss(X, Y, sample_weight=WEIGHTS),
    ),
    "pytorch mse weight": lambda: (
        pytorch("mse_loss", X, Y, weight=WEIGHTS),
        cl.mse_loss(X, Y, sample_weight=WEIGHTS, divisor=WEIGHTS.sum()),
    ),
    "pytorch l1 weight": lambda: (
        pytorch("l1_loss", X, Y, weight=WEIGHTS),
        cl.l1_loss(X, Y, sample_weight=WEIGHTS, divisor=WEIGHTS.sum()),
    ),
    "pytorch batchmean of a matrix": lambda: (
        pytorch("kl_div", X[0], SHARES[0], reduction="batchmean"),
        cl.kl_div(X[0], SHARES[0]),
    ),
    "pytorch batchmean": lambda: (
        pytorch("kl_div", X, SHARES, reduction="batchmean"),
        cl.kl_div(X, SHARES, divisor=len(X)),
    ),
    "pytorch kl_div of elements": lambda: (
        pytorch("kl_div", X, SHARES, **NONE),
        cl.kl_div(X, SHARES, axis=None, **NONE),
    ),
    "pytorch cosine": lambda: (
        pytorch("cosine_embedding_loss", X[0], Y[0], np.sign(Z[0, :, 0])),
        cl.cosine_embedding_loss(X[0], Y[0], np.sign(Z[0, :, 0])),
    ),
    "pytorch multilabel_soft_margin_loss": lambda: (
        pytorch("multilabel_soft_margin_loss", X, MASKS),
        cl.binary_cross_entropy_with_logits(X, MASKS),
    ),
    "pytorch ctc_loss": lambda: (
        pytorch("ctc_loss", log_softmax(X, 2), TEXTS, FRAMES, LENGTHS),
        cl.ctc_loss(X, TEXTS, FRAMES, LENGTHS),
    ),
    "sklearn tweedie default": lambda: (
        sklearn("mean_tweedie_deviance", WEIGHTS, np.exp(X)),
        cl.mse_loss(np.exp(X), WEIGHTS),
    ),
    "sklearn poisson": lambda: (
        sklearn("mean_poisson_deviance", WEIGHTS, np.exp(X)),
        cl.tweedie_loss(X, WEIGHTS, power=1),
    ),
    "sklearn gamma": lambda: (
        sklearn("mean_gamma_deviance", WEIGHTS, np.exp(X)),
        cl.tweedie_loss(X, WEIGHTS, power=2),
    ),
    "sklearn hinge": lambda: (sklearn("hinge_loss", MASKS, X), cl.hinge_loss(X, 2 * MASKS - 1)),
    "sklearn log_loss": lambda: (
        sklearn("log_loss", MASKS, SHARES),
        cl.binary_cross_entropy(SHARES, MASKS),
    ),
    "optax focal": lambda: (
        optax("sigmoid_focal_loss", X, MASKS),
        cl.sigmoid_focal_loss(X, MASKS, alpha=None),
    ),
    "optax labels": lambda: (
        optax("softmax_cross_entropy_with_integer_labels", X[0], LABELS[0, :5]),
        cl.sparse_softmax_cross_entropy(X[0], LABELS[0, :5]),
    ),
    "optax binary": lambda: (
        optax("sigmoid_binary_cross_entropy", X, MASKS),
        cl.binary_cross_entropy_with_logits(X, MASKS, **NONE),
    ),
    "optax l2": lambda: (optax("l2_loss", X, Y), cl.mse_loss(X, Y, divisor=2, **NONE)),
    "optax huber": lambda: (optax("huber_loss", X, Y), cl.huber_loss(X, Y, **NONE)),
    "optax kl": lambda: (optax("kl_divergence", X, SHARES), cl.kl_div(X, SHARES, **NONE)),
    "optax triplet": lambda: (
        optax("triplet_margin_loss", X, Y, Z, eps=0),
        cl.triplet_margin_loss(X, Y, Z, eps=0, **NONE),
    ),
    "optax dice": lambda: (
        optax("dice_loss", X, SHARES),
        cl.dice_loss(X, SHARES, axis=-1, smooth=2, **NONE).mean(-1),
    ),
    "optax ctc": lambda: (
        optax("ctc_loss", X.swapaxes(0, 1), paddings(FRAMES, 4), TEXTS, paddings(LENGTHS, 2)),
        cl.ctc_loss(X, TEXTS, FRAMES, LENGTHS, **NONE),
    ),
    "monai default": lambda: (
        monai("DiceLoss", SHARES, MASKS),
        cl.dice_loss(SHARES, MASKS, activation=None),
    ),
    "monai options": lambda: (
        monai(
            *("DiceLoss", X, LABELS[:, None]),
            **{"softmax": True, "to_onehot_y": True, "include_background": False},
            **{"batch": True, "squared_pred": True, "smooth_nr": 0.5, "smooth_dr": 0.5},
        ),
        cl.dice_loss(
            X, LABELS, include_background=False, per_sample=False, squared=True, smooth=0.5
        ),
    ),
    "monai weight": lambda: (
        monai("DiceLoss", X, MASKS, sigmoid=True, weight=[1, 2, 3, 4, 5]),
        cl.dice_loss(X, MASKS, activation="sigmoid", sample_weight=[1, 2, 3, 4, 5]),
    ),
    "monai tversky": lambda: (
        monai("TverskyLoss", X, MASKS, sigmoid=True, alpha=0.2, beta=0.8, smooth_nr=1, smooth_dr=1),
        cl.dice_loss(X, MASKS, activation="sigmoid", alpha=0.2, beta=0.8, smooth=2),
    ),
}


@pytest.mark.parametrize("name", EQUAL)
def test_the_page_gives_an_equal_call(name):
    theirs, ours = EQUAL[name]()
    assert np.shape(theirs) == np.shape(ours)
    # MONAI's one-hot labels are float32.
    assert_allclose(ours, theirs, rtol=1e-7 if "monai" in name else 1e-9, atol=1e-12)


def test_options_of_one_name_have_pytorchs_defaults_but_for_those_listed():
    functional, ops, differing = library("torch.nn.functional"), torchvision_ops(), set()
    for name in cl.__all__:
        if not name.startswith("linear_") and (
            f := getattr(functional, name, getattr(ops, name, 0))
        ):
            theirs, ours = (inspect.signature(g).parameters for g in (f, getattr(cl, name)))
            differing |= {
                (name, p)
                for p in theirs.keys() & ours.keys()
                if theirs[p].default != ours[p].default
            }
    assert differing == {("nll_loss", "ignore_index")}


def test_pytorchs_ctc_takes_its_input_as_normalised():
    arguments = (TEXTS, FRAMES, LENGTHS)
    normal = log_softmax(X, 2)
    theirs = pytorch("ctc_loss", normal + 1, *arguments, **NONE)
    assert_allclose(cl.ctc_loss(normal + 1, *arguments, **NONE), theirs + FRAMES)


@pytest.mark.parametrize("box_format", ["xywh", "cxcywh"])
def test_box_format_takes_the_place_of_box_convert(box_format):
    ops, boxes = torchvision_ops(), (np.abs(X[0, :, :4]), np.abs(Y[0, :, :4]))
    corners = [through_torch(ops.box_convert, x, box_format, "xyxy") for x in boxes]
    theirs = through_torch(ops.generalized_box_iou_loss, *corners)
    assert_allclose(cl.generalized_box_iou_loss(*boxes, box_format=box_format), theirs)


def test_optax_adds_eps_under_the_root():
    at_anchor = (X, X, X + 0.1)
    theirs, without = optax("triplet_margin_loss", *at_anchor), 1 - np.sqrt(0.06)
    assert_allclose(theirs, without + 1e-3, atol=1e-5)
    assert_allclose(cl.triplet_margin_loss(*at_anchor), without, atol=1e-5)


def test_scikit_learn_clips_a_probability_sooner():
    assert sklearn("log_loss", [1, 0], [0.0, 1.0]) == pytest.approx(-np.log(np.finfo(float).eps))
    assert cl.binary_cross_entropy([0.0, 1.0], [1, 0]) == 100


def test_pandas_columns_are_paired_by_position():
    series = library("pandas").Series([1.0, 3.0])
    assert (series - series[::-1]).abs().mean() == 0
    assert cl.l1_loss(series, series[::-1]) == 2
    assert cl.l1_loss(*series.align(series[::-1])) == 0


def test_xarray_axes_are_paired_by_position():
    array = library("xarray").DataArray([[0.0, 4.0], [0.0, 0.0]], dims=("x", "y"))
    assert abs(array - array.T).mean() == 0
    assert cl.l1_loss(array, array.T) == 2

"""SSIM has kernels of its own, so its layouts are tested here beside its maths."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cupyloss as cl
from tests import oracles
from tests.arrays import BF16, F16, F32, F64, arrange
from tests.backends import EMULATOR, FUSING, GPU, NUMPY, EmulatorBackend, NumpyBackend, only
from tests.checks import assert_close, assert_same_bits
from tests.formulas import torch
from tests.optional import library
from tests.problems import BACKWARD, FUSED, Problem, leaves

BOTH = ("images", "targets")


def compare(images, targets, **options):
    inputs = {"images": images, "targets": targets}
    return Problem("ssim_loss", inputs, {"data_range": 1, **options})


def draw(shape, dtype=F32, layout="", targets=None, **options):
    """The images are noisy targets. Those have the dtype `targets`, if one is given."""
    rng, white = np.random.default_rng(0), options.get("data_range", 1)
    clean = white * rng.random(shape)
    noisy = arrange((clean + 0.2 * white * rng.standard_normal(shape)).astype(dtype), layout)
    return compare(noisy, clean.astype(targets or dtype), **options)


def by_formula(x, y, data_range, axes=(-2, -1), window=11, sigma=1.5, padding="valid"):
    """As in the paper of Wang and others."""
    x, y = (z.movedim(axes, (-2, -1)) for z in torch().broadcast_tensors(x, y))
    weights = (-((torch().arange(window).double() - window // 2) ** 2) / (2 * sigma**2)).softmax(0)

    def mean(z):
        z = torch().nn.functional.pad(z, [window // 2 * (padding == "same")] * 4)
        return (z.unfold(-1, window, 1) @ weights).unfold(-2, window, 1) @ weights

    c1, c2, mx, my = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2, mean(x), mean(y)
    luminance = (2 * mx * my + c1) / (mx**2 + my**2 + c1)
    structure = (2 * (mean(x * y) - mx * my) + c2) / (mean(x**2 + y**2) - mx**2 - my**2 + c2)
    return 1 - (luminance * structure).mean((-2, -1))


def expected_of(problem):
    return oracles.by_autograd(by_formula, problem)


def verify(problem, backend):
    results = problem.results(backend, FUSED)
    for result, wanted in zip(results, expected_of(problem), strict=True):
        assert_close(result, wanted, F64 if problem.first.dtype == F64 else F32)
    return results


WEIGHTS = np.array([0.5, 0.0, 2.0], F32)
CASES = {
    "defaults": draw((2, 21, 37)),
    "several strips": draw((19, 600), padding="same"),
    "channels last against bytes": draw(
        (2, 14, 17, 3),
        F16,
        targets=np.uint8,
        data_range=255,
        axes=(1, 2),
        padding="same",
        reduction="none",
        sample_weight=WEIGHTS,
        grad_output=np.array([[1, 2, 3], [4, 0, 6]], F32),
    ),
    "both gradients": draw((2, 25, 13), F64, window=7, sigma=0.8, wrt=BOTH[::-1], reduction="sum"),
    "a small, uniform window, sliced": draw((3, 9, 8), BF16, "padded", window=3, sigma=1e9),
    "a middling window, transposed": compare(
        *(x.T for x in draw((16, 270)).inputs.values()), window=15
    ),
    "a wide window": draw((43, 300), window=27, sigma=4.0),
    "one target for a batch": compare(
        draw((2, 3, 18, 7)).first, draw((3, 18, 7), F32).first[::-1], window=5, wrt=BOTH
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(backend, case):
    verify(CASES[case], backend)


@pytest.mark.emulator
@pytest.mark.parametrize("case", ["several strips", "a wide window"])
def test_waves_of_64_in_the_other_order(case):
    figures = {"max_threads": 128, "shared_per_block": 64 * 1024, "narrow_limit": 100}
    verify(CASES[case], EmulatorBackend(64, reverse=True, **figures))


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_any_size_from_the_windows_up(backend, padding):
    shapes = [(11, 11), (12, 32), (11, 33), (33, 12)] + [(1, 1), (3, 40)] * (padding == "same")
    for shape in shapes:
        verify(draw(shape, padding=padding), backend)


@only(NUMPY, GPU)
@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize("axes", [(-2, -1), (1, 0)])
def test_large_images(backend, padding, axes):
    problem = draw((2, 323, 1001) if axes[1] else (323, 1001, 2), axes=axes, padding=padding)
    results = verify(problem, backend)
    assert_same_bits(problem.results(backend, FUSED), results)
    for result, wanted in zip(
        problem.results(backend) + problem.results(backend, BACKWARD), results, strict=True
    ):
        assert_close(result, wanted)


@only(NUMPY, GPU)
@pytest.mark.parametrize(
    ("window", "dtype"), [(1, F64), (11, F64), (13, F64), (21, F32), (301, F32)]
)
def test_any_window(backend, dtype, window):
    options = {"window": window, "sigma": window / 7, "padding": "same" if window > 99 else "valid"}
    verify(draw((2, 40, 290), dtype, **options), backend)


@only(NUMPY, GPU)
def test_many_small_planes(backend):
    verify(draw((700, 3, 12, 16)), backend)


@pytest.mark.parametrize(("window", "sigma"), [(11, 1.5), (7, 0.8), (23, 3.0)])
def test_it_is_scikit_images(window, sigma):
    theirs = library("skimage.metrics").structural_similarity
    options = {"data_range": 255, "sigma": sigma}
    problem = draw((30, 41, 3), F64, targets=np.uint8, axes=(0, 1), window=window, **options)
    options |= {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    expected = 1 - theirs(*problem.inputs.values(), **options)
    assert problem.call() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize("name", BOTH)
def test_the_gradient_is_that_of_the_value(name, padding):
    problem = draw((2, 13, 170), F64, padding=padding, wrt=name)
    direction = np.random.default_rng(1).standard_normal(problem.first.shape)
    slope = oracles.directional_derivative(
        lambda x: problem.but(**{name: x}).call(), problem.inputs[name], direction
    )
    assert np.vdot(problem.call(BACKWARD), direction) == pytest.approx(slope, rel=1e-6)


CHESSBOARD = np.indices((32, 32)).sum(0) % 2 * 2.0 - 1
NOISE = np.random.default_rng(2).random((2, 32, 32))
# Images, targets, and the error that the gradient may have beside its largest element.
DELICATE = {
    "nearly flat": (0.875 + 2**-13 * CHESSBOARD, 0.875 + 0 * CHESSBOARD, 2e-6),
    "both nearly flat": (*(0.7 + 1e-3 * NOISE), 2e-6),
    "nearly equal": (NOISE[0] + 1e-4 * NOISE[1], NOISE[0], 2e-6),
    "two flat halves": (*(1e-3 * NOISE + (np.arange(32) > 15)), 2e-6),
    "flat, and brighter": (0.875 + 1e-3 * NOISE[0], 0.75 + 1e-3 * NOISE[1], 5e-5),
    "against black": (0.5 + 0.1 * NOISE[0], 0 * NOISE[0], 2e-5),
}


@only(NUMPY, FUSING, GPU)
@pytest.mark.parametrize("case", DELICATE)
@pytest.mark.parametrize("window", [11, 25])
def test_float32_keeps_its_digits(backend, case, window):
    *inputs, tolerance = DELICATE[case]
    problem = compare(*(x.astype(F32) for x in inputs), window=window)
    (value, gradient), expected = problem.results(backend, FUSED), expected_of(problem)
    # The paper's formula has an absolute error, even in float64.
    assert_allclose(value, expected[0], rtol=1e-6, atol=1e-12)
    assert_allclose(gradient, expected[1], rtol=0, atol=tolerance * np.abs(expected[1]).max())


@only(NUMPY, FUSING, GPU)
def test_equal_images_have_no_loss_and_no_gradient(backend):
    images = NOISE[0].astype(F32)
    assert not any(map(np.any, compare(images, images.copy()).results(backend, FUSED)))


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**80])
def test_only_the_ratio_to_the_range_counts(backend, scale):
    problem = CASES["defaults"]
    value, gradient = problem.results(backend, FUSED)
    scaled = compare(*(x * scale for x in problem.inputs.values()), data_range=scale)
    assert_same_bits(scaled.results(backend, FUSED), [value, gradient / scale])


def test_what_is_masked_may_hold_anything(backend):
    clean = CASES["channels last against bytes"]
    images = clean.first.copy()
    images[..., 1] = np.nan
    images[0, :3, 0, 1] = np.inf
    weighted = clean.but(images=images).results(backend, FUSED)
    for result, expected in zip(weighted, clean.results(backend, FUSED), strict=True):
        assert_array_equal(result, expected)
    value, gradient = clean.but(images=images, sample_weight=1 + WEIGHTS).results(backend, FUSED)
    assert np.isnan(value[:, 1]).all() and np.isnan(gradient[0, ..., 1]).all()
    assert not gradient[1, ..., 1].any()


def test_a_nan_spoils_only_the_pixels_that_share_a_window_with_it(backend):
    problem = draw((2, 40, 37))
    problem.first[0, 17, 3] = np.nan
    expected = np.zeros(problem.first.shape, bool)
    expected[0, 7:28, :14] = True
    value, gradient = problem.results(backend, FUSED)
    assert np.isnan(value)
    assert_array_equal(np.isnan(gradient), expected)


@pytest.mark.parametrize("name", BOTH)
def test_the_gradient_may_overwrite_an_input(backend, name):
    problem = CASES["several strips"]
    placed = problem.on(backend)
    _, gradient = placed.but(out=(None, placed.inputs[name])).call(FUSED)
    assert_same_bits(backend.asnumpy(gradient), problem.results(backend, FUSED)[1])


@only(EMULATOR, GPU)
@pytest.mark.parametrize("case", ["defaults", "several strips"])
def test_the_workspace_is_enough(backend, case):
    placed = CASES[case].on(backend)
    workspace = backend.asarray(np.empty(placed.call("workspace_size"), np.uint8))
    value, _ = placed.but(workspace=workspace).call(FUSED)
    assert_close(backend.asnumpy(value), CASES[case].call())


def test_nothing_but_the_gradient_has_the_size_of_the_image():
    problem = compare(*np.ones((2, 1500, 1500), F32), window=3)
    assert problem.call("workspace_size") < problem.first.nbytes / 25
    tracemalloc.start()
    problem.call(FUSED)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * problem.first.nbytes


def test_no_planes(backend):
    problem = compare(np.zeros((0, 18, 7), F32), np.ones((18, 7), F32), window=5, wrt=BOTH)
    value, by_images, by_targets = problem.results(backend, FUSED)
    assert np.isnan(value) and by_images.shape == (0, 18, 7)
    assert_array_equal(by_targets, np.zeros((18, 7)))


@pytest.mark.parametrize(
    ("shapes", "options", "words"),
    [
        ([(32, 32, 3)] * 2, {}, r"32 x 3 .*window of 11.*axes=\(-3, -2\)"),
        ([(0, 4)] * 2, {"padding": "same"}, "less than a pixel"),
        ([(32,)] * 2, {}, "two different axes"),
        ([(32, 32)] * 2, {"axes": (1, -1)}, "two different axes"),
        ([(32, 32)] * 2, {"axes": 1}, "axes must be two integers"),
        ([(32, 32)] * 2, {"axes": (0, 1.0)}, "must be an integer"),
        ([(32, 32)] * 2, {"window": 8}, "window must be an odd"),
        ([(32, 32)] * 2, {"window": -1}, "window must be an odd"),
        ([(32, 32)] * 2, {"sigma": 0}, "sigma must be above 0"),
        ([(32, 32)] * 2, {"data_range": 0}, "data_range must be above 0"),
        ([(32, 32)] * 2, {"data_range": None}, "data_range must be a number"),
        ([(32, 32)] * 2, {"padding": "reflect"}, "padding must be"),
        ([(32, 32), (32, 31)], {}, "targets must broadcast"),
        ([(32, 32), (32,)], {"wrt": "targets"}, "the height and the width"),
    ],
)
def test_mistakes(shapes, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        compare(*map(np.zeros, shapes), **options).call(FUSED)


def test_the_range_has_no_default():
    with pytest.raises(TypeError, match="data_range"):
        pickle.loads(pickle.dumps(cl.ssim_loss))(*np.zeros((2, 11, 11)))


@pytest.mark.parametrize("case", CASES)
def test_dask_chunks_along_any_axis(case):
    array, problem = library("dask.array"), CASES[case]
    chunked = {
        name: array.from_array(x, [-(-n // 2) for n in x.shape])
        for name, x in problem.inputs.items()
    }
    lazy = leaves(problem.but(**chunked).call(FUSED))
    for result, expected in zip(lazy, problem.results(NumpyBackend(), FUSED), strict=True):
        assert result.dtype == result.compute().dtype == expected.dtype
        assert_close(result.compute(), expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autograd_reaches_both_images(device, is_compiled):
    function = library("cupyloss.torch").ssim_loss

    def loss(images, targets, white):
        return 3 * function(images, targets, data_range=white, axes=[1, 2], padding="same")

    own = torch().compile(loss, backend="aot_eager", fullgraph=True) if is_compiled else loss
    for width, white in ((13, 1.0), (20, 2.0), (21, 3.0)):
        options = {"data_range": white, "axes": (1, 2), "padding": "same"}
        problem = draw((2, 12, width, 3), wrt=BOTH, sample_weight=3, **options)
        inputs = [
            torch().tensor(x, device=device, requires_grad=True) for x in problem.inputs.values()
        ]
        value = own(*inputs, white)
        results = [value, *torch().autograd.grad(value, inputs)]
        for result, expected in zip(results, expected_of(problem), strict=True):
            assert_close(result.detach().cpu().numpy(), expected)

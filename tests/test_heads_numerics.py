"""What a head must keep exact or precise: masks, float16 gradients and large logits."""

from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cupyloss._heads.library import Library
from tests.arrays import BF16, F16, F32
from tests.backends import GPU, NUMPY, only
from tests.checks import norm
from tests.optional import library
from tests.problems import BACKWARD, FUSED
from tests.test_heads import (
    ENTROPY,
    JS,
    KL,
    PLANS,
    POLICY,
    assert_all_close,
    differentiate,
    draw,
    of,
    plan,  # noqa: F401
    reference,
)

torch, ct = library("torch"), library("cupyloss.torch")
BOTH = ("hidden", "linear_weight", "teacher_hidden", "teacher_weight")


def with_masked_tokens(name, dtype):
    """Return a problem whose second sequence has no upstream gradient, and that with NaN there."""
    options = {} if name == POLICY else {"reduction": "none"}
    options |= {"wrt": BOTH} if name in (KL, JS) else {"linear_bias": ...}
    clean = draw(name, dtype=dtype, grad_output=..., **options)
    upstreams = clean.options["grad_output"]
    for upstream in upstreams if name == POLICY else [upstreams]:
        upstream[1] = 0
    spoilt = {key: x.copy() for key, x in clean.inputs.items() if key.endswith("hidden")}
    for hidden in spoilt.values():
        hidden[1, :3], hidden[1, 3:, 0] = np.nan, np.inf
    return clean, clean.but(**spoilt)


@only(NUMPY, GPU)
@pytest.mark.parametrize(
    ("name", "dtype"), [(ENTROPY, BF16), (POLICY, F32), (KL, F16), (JS, F32)], ids=str
)
def test_an_upstream_of_zero_masks_a_token(backend, plan, name, dtype):  # noqa: F811
    clean, spoilt = with_masked_tokens(name, dtype)
    ours, wanted = (x.results(backend, BACKWARD) for x in (spoilt, clean))
    assert_all_close(ours, [x.astype(float) for x in wanted], 1e-3)
    assert not ours[0][1].any()


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_an_upstream_of_zero_masks_under_autograd(device, plan, reduction, dtype):  # noqa: F811
    problems = with_masked_tokens(ENTROPY, dtype)
    if reduction == "mean":
        problems = [x.but(reduction="mean", grad_output=0.0) for x in problems]
    wanted, ours = (differentiate(ct.linear_cross_entropy, x, device)[1:] for x in problems)
    assert_all_close(ours, wanted, 1e-3)
    assert not ours[0][1].any() and all(x.any() == (reduction == "none") for x in ours)


@only(NUMPY, GPU)
def test_a_token_that_counts_is_not_masked(backend, plan):  # noqa: F811
    _, spoilt = with_masked_tokens(ENTROPY, F32)
    hidden, weight, _ = spoilt.but(grad_output=1.0).results(backend, BACKWARD)
    assert np.isnan(hidden[1]).all() and np.isfinite(hidden[0]).all() and np.isnan(weight).all()


@only(NUMPY)
def test_an_upstream_of_zero_excuses_a_bad_label(backend, plan):  # noqa: F811
    clean, _ = with_masked_tokens(ENTROPY, F32)
    labels = clean.inputs["labels"].copy()
    labels[1] = -1
    assert_all_close(*(x.results(backend, BACKWARD) for x in (clean.but(labels=labels), clean)), 0)


@pytest.fixture
def flushed_denormals():
    """On the CPU, do as the matrix units of an MI200 do."""
    in_tiles, seen = Library.multiply_in_tiles, []

    def flushed(x):
        return x * (abs(x) >= 2.0**-14) if x.itemsize == 2 else x

    def multiply(self, out, a, b, *, adds):
        seen.append(a.itemsize)
        in_tiles(self, out, flushed(a), flushed(b), adds=adds)
        out[...] = flushed(out)

    with patch.object(Library, "multiply_in_tiles", multiply):
        yield seen


def assert_as_close_as_float16_allows(results, expected):
    """The logits have been rounded, and a small result may be a denormal."""
    for result, wanted in zip(results, expected, strict=True):
        assert norm(result - wanted) <= 1e-3 * norm(wanted) + norm(wanted.astype(F16) - wanted)


@pytest.mark.parametrize(("tokens", "scale"), [(2048, 1.0), (20_000, 1.0), (20_000, 2.0**16)])
def test_float16_gradients_survive_flushed_denormals(device, flushed_denormals, tokens, scale):
    problem = draw(tokens=(tokens,), words=70, dtype=F16, linear_bias=..., grad_output=scale)
    results = differentiate(ct.linear_cross_entropy, problem, device)
    assert_as_close_as_float16_allows(results, reference(problem))
    assert device != "cpu" or 2 in flushed_denormals


@only(NUMPY, GPU)
@pytest.mark.parametrize("how", ["at once", "slices of chunks"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (ENTROPY, {"weight": ..., "sample_weight": ...}),
        (ENTROPY, {"z_loss": 0.5, "temperature": 2.0}),
        (POLICY, {"grad_output": ...}),
        (KL, {"reverse": True, "wrt": BOTH}),
        (JS, {"reduction": "none", "grad_output": ...}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_every_float16_head_is_scaled(backend, flushed_denormals, how, name, options):
    problem = draw(name, dtype=F16, divisor=4096, **options)
    with PLANS[how]:
        results = problem.results(backend, BACKWARD)
    expected = reference(problem)[-len(results) :]
    assert_as_close_as_float16_allows([x.astype(float) for x in results], expected)


@only(NUMPY, GPU)
def test_scaling_overflows_no_steep_float16_gradient(backend, plan):  # noqa: F811
    """The teacher all but forbids a word, so the reverse divergence has a slope of 5000."""
    problem = draw(KL, (1,), 1, 2, F16, reverse=True, wrt=("linear_weight",))
    zeros = {name: np.zeros_like(x) for name, x in problem.inputs.items()}
    zeros |= {"hidden": np.ones((1, 1), F16), "teacher_bias": np.array([0, -20_000], F16)}
    assert problem.but(**zeros).results(backend, BACKWARD)[0].tolist() == [[-5000], [5000]]


@only(NUMPY, GPU)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("level", [-1e9, 1000, np.finfo(F32).min])
def test_equal_logits_of_any_size(backend, plan, level, smoothing):  # noqa: F811
    options = {"linear_bias": np.full(100, level, F32), "label_smoothing": smoothing}
    problem = of([[1]], [[0]] * 100, [70], temperature=0.07, wrt="linear_bias", **options)
    value, gradient = problem.results(backend, FUSED)
    assert_allclose(value, np.log(100), rtol=1e-6)
    assert_allclose(
        gradient, (1 - smoothing) * (0.01 - (np.arange(100) == 70)) / 0.07, rtol=2e-6, atol=1e-8
    )


@only(NUMPY, GPU)
def test_a_confident_row_under_a_temperature(backend, plan):  # noqa: F811
    problem = of([[1]], [[30.1], [0], [0], [0]], [0], temperature=0.7)
    assert_allclose(problem.results(backend), 3 * np.exp(-30.1 / 0.7), rtol=2e-5)


def test_a_product_that_pytorch_refuses_goes_in_float32_tiles():
    from cupyloss.torch._head_library import Tensors

    tensors = Tensors(torch.device("cpu"))
    tensors.is_host = False
    a, b = torch.randn(1030, 20).bfloat16(), torch.randn(20, 7).bfloat16()
    with patch.object(torch, "addmm", side_effect=RuntimeError("not supported")) as addmm:
        tensors.multiply(out := torch.ones(1030, 7), a, b, adds=True)
    assert addmm.called
    torch.testing.assert_close(out, 1 + a.float() @ b.float())


@pytest.mark.gpu
def test_float16_heads_run_with_float16_accumulation(cuda):
    problem, matmul = draw(tokens=(2048,), words=2000, dtype=F16), torch.backends.cuda.matmul
    matmul.allow_fp16_accumulation = True
    try:
        results = differentiate(ct.linear_cross_entropy, problem, cuda)
    finally:
        matmul.allow_fp16_accumulation = False
    assert_all_close(results, reference(problem), 1e-2)


@pytest.mark.parametrize("name", [ENTROPY, POLICY, KL])
def test_no_tokens_have_no_gradient(device, plan, name):  # noqa: F811
    options = {} if name == POLICY else {"reduction": "sum"}
    problem = draw(name, (2, 0), dtype=F16, linear_bias=..., **options)
    *_, hidden, weight, bias = results = differentiate(getattr(ct, name), problem, device)
    assert (hidden.shape, weight.shape, bias.shape) == ((2, 0, 8), (139, 8), (139,))
    assert not any(x.any() for x in results)

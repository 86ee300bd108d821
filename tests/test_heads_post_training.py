"""What post-training asks of the heads: several ids, the argmax, two sides, and fewer products."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cupyloss as cl
from cupyloss._losses import head_steps, two_sides
from tests.arrays import BF16, F16, F32, F64
from tests.backends import EMULATOR, FUSING, GPU, NUMPY, NumpyBackend, only
from tests.checks import norm
from tests.optional import library
from tests.problems import BACKWARD, FUSED, Problem, leaves
from tests.test_heads import (
    ENTROPY,
    JS,
    KL,
    PLANS,
    POLICY,
    as_tensors,
    assert_all_close,
    differentiate,
    draw,
    of,
    plan,  # noqa: F401
    reference,
    scores,
    whole,
)

torch, ct = library("torch"), library("cupyloss.torch")
PLAIN = "log_prob_and_entropy"


def given(ids, axis=-1, dtype=F64, **options):
    """Return a call on logits, and its results from PyTorch's autograd."""
    own = draw(POLICY, width=139, ids=ids, dtype=dtype, grad_output=..., **options)
    logits, labels = 3 * own.inputs["hidden"], own.inputs["labels"]
    rest = {name: x for name, x in own.options.items() if name != "wrt"}
    last = Problem(PLAIN, {"logits": logits, "labels": labels}, rest | {"wrt": ("logits",)})
    expected = differentiate(scores, last, "cpu", torch.float64)

    def moved(x):
        return np.ascontiguousarray(np.moveaxis(x, -1, axis)) if x.ndim == 3 else x

    upstreams = tuple(map(moved, rest["grad_output"]))
    problem = last.but(logits=moved(logits), labels=moved(labels), axis=axis, grad_output=upstreams)
    return problem, list(map(moved, expected))


EVERYTHING = {
    "ignore_index": -1,
    "softcap": 4.0,
    "temperature": 0.7,
    "return_argmax": True,
    "sample_weight": ...,
    "divisor": 3,
}
CALLS = {
    "argmax": given(0, return_argmax=True, ignore_index=-1),
    "one id": given(1, axis=0),
    "ids": given(7),
    "everything": given(4, axis=1, **EVERYTHING),
}


@only(NUMPY, GPU)
@pytest.mark.parametrize("case", CALLS)
def test_given_logits(backend, case):
    problem, expected = CALLS[case]
    results = problem.results(backend, FUSED)
    assert_all_close(results, expected)
    assert_all_close(problem.results(backend) + problem.results(backend, BACKWARD), expected)
    assert [x.dtype for x in results[2:-1]] == [np.int64] * ("return_argmax" in problem.options)


@pytest.mark.parametrize("case", CALLS)
def test_given_logits_as_tensors(device, case):
    problem, expected = CALLS[case]
    assert_all_close(differentiate(ct.log_prob_and_entropy, problem, device), expected)


def test_given_logits_compile_into_one_graph():
    problem, expected = CALLS["everything"]
    compiled = torch.compile(ct.log_prob_and_entropy, fullgraph=True, backend="aot_eager")
    with torch._functorch.config.patch(donated_buffer=False):
        assert_all_close(differentiate(compiled, problem), expected)


@only(NUMPY, GPU)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_the_gradient_of_several_ids_is_rounded_once(backend, dtype):
    problem, expected = given(9, dtype=dtype)
    log_probs, entropy, gradient = problem.results(backend, FUSED)
    assert (log_probs.dtype, entropy.dtype, gradient.dtype) == (F32, F32, dtype)
    assert norm(gradient.astype(F64) - expected[2]) <= 1.01 * norm(
        expected[2].astype(dtype).astype(F64) - expected[2]
    )


@only(NUMPY, GPU)
def test_the_gradient_of_several_ids_may_overwrite_the_logits(backend):
    problem, expected = CALLS["everything"]
    placed = problem.but(logits=problem.first.copy()).on(backend)
    argmax = backend.asarray(np.full((3, 7), -5))
    results = leaves(placed.but(out=((None, None, argmax), (placed.first,))).call(FUSED))
    assert results[2] is argmax and results[3] is placed.first
    assert_all_close(list(map(backend.asnumpy, results)), expected)


@only(NUMPY, GPU)
@pytest.mark.parametrize("softcap", [None, 100.0])
def test_a_confident_row_with_several_ids_keeps_its_digits(backend, plan, softcap):  # noqa: F811
    rival = np.exp(-(30 if softcap is None else softcap * np.tanh(30 / softcap)))
    problem = of([[1]], [[0]] * 99 + [[30]], [[3, 99]], softcap=softcap, wrt="linear_weight")
    problem = Problem(POLICY, problem.inputs, problem.options)
    upstreams = (np.array([[0, 1]], F32), 0.0)
    log_probs, _, gradient = problem.but(grad_output=upstreams).results(backend, FUSED)
    assert_allclose(log_probs, [[np.log(rival), -99 * rival]], rtol=2e-5)
    slope = 1 if softcap is None else np.cosh(30 / softcap) ** -2
    assert_allclose(gradient[:, 0], [-rival] * 99 + [99 * rival * slope], rtol=2e-5)


@only(NUMPY, GPU)
def test_masked_words_and_bad_ids(backend):
    logits = np.array([[0, -np.inf, 0], [1, 2, 3], [np.nan, 0, 0]], F32)
    labels, upstreams = np.array([[1, 0], [0, 0], [2, 1]]), np.array([[2, 1], [1, 1], [0, 0]], F32)
    problem = Problem(PLAIN, {"logits": logits, "labels": labels}, {"grad_output": (upstreams, 0)})
    log_probs, _, gradient = problem.results(backend, FUSED)
    assert_allclose(log_probs[0], [-np.inf, -np.log(2)], rtol=1e-6)
    assert_allclose(gradient[[0, 2]], [[-0.5, 2, -1.5], [0, 0, 0]], rtol=1e-6)
    labels[1, 1] = 3
    with pytest.raises(IndexError, match=r"labels\[1, 1\] is 3"):
        problem.but(check=True).results(backend)
    if backend.has_kernels:
        assert all(np.isnan(x[1]).all() for x in problem.results(backend, FUSED))


@only(NUMPY, GPU)
def test_a_tie_goes_to_the_lowest_word(backend, plan):  # noqa: F811
    """The cap makes equal numbers of 300 and 400, but the higher logit is the likelier word."""
    weight = np.zeros((139, 3), F32)
    weight[[70, 71, 130], 0], weight[[5, 100], 1] = 1, (300, 400)
    inputs = {"hidden": np.eye(3, dtype=F32), "linear_weight": weight, "labels": np.arange(3)}
    problem = Problem(POLICY, inputs, {"softcap": 2.0, "return_argmax": True})
    assert problem.results(backend)[2].tolist() == [70, 100, 0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"labels": np.ones((3, 6, 4), int)}, "labels must have shape"),
        ({"labels": np.ones((3, 7, 0), int)}, "one id or more"),
        ({"labels": np.ones((3, 7, 139))}, "integer dtype"),
        ({"return_argmax": "yes"}, "return_argmax must be"),
        ({"grad_output": (np.ones(3), 0.0)}, r"grad_output\[0\] must broadcast"),
        ({"axis": 3}, "axis must be in"),
    ],
)
def test_mistakes_with_several_ids(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        CALLS["ids"][0].but(**change).call(FUSED)


def test_dask_refuses_several_ids():
    logits = library("dask.array").ones((4, 5))
    with pytest.raises(TypeError, match="map it over blocks"):
        cl.log_prob_and_entropy(logits, np.zeros((4, 2), int))


@only(NUMPY, GPU)
def test_unrounded_logits(backend, plan):  # noqa: F811
    problem = of([[1, 1]], [[64, 0.25], [64, 0]], [0], dtype=BF16)
    assert_allclose(problem.results(backend), 0.693147, rtol=1e-6)
    assert_allclose(problem.but(logits_dtype=F32).results(backend), 0.575939, rtol=1e-6)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [(ENTROPY, {"reduction": "none"}), (POLICY, {"ids": 3}), (KL, {"scale": 8.0})],
    ids=[ENTROPY, POLICY, KL],
)
def test_unrounded_logits_give_float32_values(device, plan, name, options, dtype):  # noqa: F811
    problem = draw(name, dtype=dtype, linear_bias=..., **options)
    function = partial(getattr(ct, name), logits_dtype=torch.float32)
    results, expected = differentiate(function, problem, device), reference(problem)
    assert_all_close(results[:-3], expected[:-3], 2e-6)
    assert_all_close(results[-3:], expected[-3:], 6e-3 if dtype == BF16 else 1e-3)


@pytest.mark.parametrize("option", ["scale", "softcap", "teacher_scale", "teacher_softcap"])
def test_a_side_names_its_mistake(option):
    with pytest.raises(ValueError, match=f"^{option} must be"):
        draw(JS, **{option: 0.0}).call(FUSED)


def on_both(backend, run):
    return [[on.asnumpy(x) for x in leaves(run(on))] for on in (backend, NumpyBackend())]


@only(EMULATOR, FUSING, GPU)
@pytest.mark.parametrize("loss", [two_sides._two_sided_kl_div, two_sides._two_sided_js_div])
def test_the_kernels_of_two_sides_are_their_numpy_versions(backend, loss):
    logits = (9 * np.random.default_rng(0).standard_normal((2, 9, 300))).astype(F32)
    logits[:, 1, :40] = -np.inf
    options = {"scale": 0.3, "softcap": 5.0, "teacher_scale": 0.7, "temperature": 0.9}
    run = partial(loss.value_and_grad, **options, wrt=("logits", "teacher_logits"))
    assert_all_close(*on_both(backend, lambda on: run(*map(on.asarray, logits))), 3e-6)


@only(EMULATOR, GPU)
def test_the_kernels_of_the_small_steps_are_their_numpy_versions(backend):
    logits = np.random.default_rng(0).integers(-300, 0, (9, 3001)).astype(BF16)
    logits[1], logits[2, ::2], logits[3, -1], logits[4, 5] = -np.inf, np.nan, 7, 0
    factor = np.array([1, 0, 0, 3, np.nan, 1, 1, 1, 1], F32)[:, None]

    def run(on):
        x = on.asarray(logits)
        return *head_steps._highest(x), head_steps._masked_product(x, on.asarray(factor), dtype=F32)

    ours, theirs = on_both(backend, run)
    np.testing.assert_equal(ours, theirs)
    assert ours[1][:5].tolist() == [
        logits[0].argmax(),
        0,
        2 * logits[2, 1::2].argmax() + 1,
        3000,
        5,
    ]
    assert not ours[2][1:3].any() and ours[2][4, 5] == 0


@contextmanager
def counted_products(problem):
    """Yield what returns the work so far, in products of all the logits."""
    from cupyloss.torch._head_library import Tensors

    multiply, work = Tensors.multiply, []

    def counting(self, out, a, b, *, adds):
        work.append(out.numel() * len(b))
        multiply(self, out, a, b, adds=adds)

    with patch.object(Tensors, "multiply", counting):
        yield lambda: sum(work) / (problem.first.size * len(problem.inputs["linear_weight"]))


@pytest.mark.parametrize("how", ["eager", "in chunks", "compiled"])
@pytest.mark.parametrize(
    ("name", "options", "products"),
    [
        (POLICY, {"wrt": ("hidden",), "return_argmax": True}, 2),
        (ENTROPY, {"wrt": ("hidden",), "reduction": "none"}, 2),
        (ENTROPY, {"reduction": "sum"}, 3),
    ],
    ids=["frozen policy", "frozen, for each token", "trained"],
)
def test_no_product_is_made_twice(name, options, products, how):
    problem = draw(name, (2, 150), 64, 2000, F32, **options)
    arguments, wanted, _ = as_tensors(problem)
    factors = 1.5 if products == 3 else torch.randn(2, 150)

    def step(function):
        return (leaves(function(**arguments))[0] * factors).sum()

    torch.compiler.reset()
    run = torch.compile(step, fullgraph=True, backend="aot_eager") if how == "compiled" else step
    with PLANS["early"] if "chunks" in how else nullcontext(), counted_products(problem) as count:
        results = torch.autograd.grad(run(getattr(ct, name)), wanted)
    assert count() == products
    with PLANS["chunks"]:
        torch.testing.assert_close(results, torch.autograd.grad(step(getattr(ct, name)), wanted))


def test_a_backward_pass_begins_with_the_block_that_it_is_left():
    problem = draw(POLICY, (10,))
    arguments, wanted, _ = as_tensors(problem)
    with PLANS["chunks"], counted_products(problem) as count:
        torch.autograd.grad(ct.linear_log_prob_and_entropy(**arguments)[0].sum(), wanted)
    assert count() == 3.5


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [2**26, 2**28])
@pytest.mark.parametrize(
    "options",
    [{"wrt": ("hidden",)}, {"ids": 32, "softcap": 30.0, "logits_dtype": torch.float32}],
    ids=["frozen", "unrounded ids"],
)
def test_a_policy_keeps_to_its_limit_on_the_gpu(cuda, limit, options):
    problem = draw(POLICY, (3, 1001), 256, 50_257, BF16, ignore_index=-1, **options)
    arguments, wanted, _ = as_tensors(problem, cuda)
    for _ in range(2):
        results = log_probs = None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        log_probs = ct.linear_log_prob_and_entropy(**arguments, max_memory=limit)[0]
        results = (log_probs, *torch.autograd.grad(log_probs.sum(), wanted))
    assert torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results) <= limit
    arguments.pop("logits_dtype", None)
    log_probs = whole(POLICY, **arguments)[0]
    expected = (log_probs, *torch.autograd.grad(log_probs.sum(), wanted))
    for result, theirs in zip(results, expected, strict=True):
        assert (result - theirs).float().norm() < 1e-2 * theirs.float().norm()


def test_an_early_gradient_is_masked_as_a_late_one_is(device):
    problem = draw(POLICY, (4,), wrt=("hidden",), ignore_index=-1)
    problem.inputs["labels"][:], problem.first[1] = (-1, 1, 2, 3), np.nan
    arguments, wanted, _ = as_tensors(problem, device)
    with PLANS["early"]:
        log_probs, _ = ct.linear_log_prob_and_entropy(**arguments)
    (gradient,) = torch.autograd.grad(log_probs, wanted, log_probs.new_tensor([np.nan, 0, 1, 2]))
    assert not gradient[:2].any() and gradient[2:].isfinite().all() and gradient[2:].all()

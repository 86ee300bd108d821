"""The heads against PyTorch's autograd of whole logits, in every plan and each array library."""

import inspect
import pickle
import re
import tracemalloc
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cupyloss as cl
from cupyloss._heads import planner
from cupyloss._heads.library import Arrays, Library
from tests import formulas
from tests.arrays import BF16, F16, F32, F64, arrange
from tests.backends import EMULATOR, FUSING, GPU, NUMPY, NumpyBackend, only
from tests.checks import assert_same_bits, norm
from tests.optional import library
from tests.problems import BACKWARD, FUSED, Problem, leaves

torch, ct = library("torch"), library("cupyloss.torch")
ENTROPY, POLICY, KL, JS = (
    "linear_cross_entropy",
    "linear_log_prob_and_entropy",
    "linear_kl_div",
    "linear_js_div",
)
FORMULAS = {
    ENTROPY: formulas.sparse_softmax_cross_entropy,
    KL: formulas.softmax_kl_div,
    JS: formulas.softmax_js_div,
}


def forced(tokens=None, words=None, summed=None, *, is_sliced=False, is_early=False):
    def choose(sizes, max_memory):
        early = (is_early and sizes.may_be_early) or sizes.upstream is planner.Upstream.EARLY
        sides = (tokens or sizes.tokens, words or sizes.words, summed or sizes.words)
        return planner.Blocks(*sides, (is_sliced and sizes.may_slice) or sizes.must_slice, early)

    return patch.object(planner, "choose", choose)


PLANS = {
    "at once": forced(),
    "early at once": forced(is_early=True),
    "chunks": forced(5),
    "early": forced(5, 128, is_early=True),
    "parts": forced(5, 128, 64),
    "slices": forced(None, 64, is_sliced=True),
    "early slices": forced(5, 64, is_sliced=True, is_early=True),
    "one slice": forced(is_sliced=True),
    "slices of chunks": forced(5, 64, 128, is_sliced=True),
}


@pytest.fixture(params=PLANS)
def plan(request):
    """A GPU pads the tokens of a single chunk. Here the CPU does too, in all plans but one."""
    padded = Library.padded if request.param == "one slice" else lambda _, n: planner.size_class(n)
    with PLANS[request.param], patch.object(Library, "padded", padded):
        yield


def draw(name=ENTROPY, tokens=(3, 7), width=8, words=139, dtype=F64, layout="", ids=0, **options):
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape)).astype(dtype)

    inputs = {
        "hidden": arrange(normal(*tokens, width), layout),
        "linear_weight": arrange(normal(words, width, scale=2 / width**0.5), layout),
    }
    if name in (KL, JS):
        inputs |= {"teacher_hidden": normal(*tokens, 4), "teacher_weight": normal(words, 4)}
    else:
        labels = inputs["labels"] = rng.integers(0, words, (*tokens, ids) if ids else tokens)
        if ids > 1:
            # Many repeat, and many are the first words of slices.
            labels[...] = np.where(rng.random(labels.shape) < 0.6, labels // 64 * 64, labels)
        if "ignore_index" in options:
            labels[rng.random(labels.shape) < 0.4] = options["ignore_index"]
            labels[rng.random(tokens) < 0.2 * bool(ids)] = options["ignore_index"]
    arrays = {
        "linear_bias": lambda: normal(words),
        "teacher_bias": lambda: normal(words),
        "weight": lambda: rng.integers(0, 3, words).astype(dtype),
        "sample_weight": lambda: rng.integers(0, 3, tokens[-1:]).astype(F32),
        "grad_output": lambda: (
            (normal(*labels.shape), normal(*tokens)) if name == POLICY else normal(*tokens)
        ),
    }
    return Problem(name, inputs, {k: arrays[k]() if v is ... else v for k, v in options.items()})


def as_tensors(problem, device="cpu", dtype=None):
    def convert(x):
        if isinstance(x, tuple) and isinstance(x[0], np.ndarray):
            return tuple(map(convert, x))
        if not isinstance(x, np.ndarray):
            return x
        own = torch.long if x.dtype.kind == "i" else dtype or getattr(torch, x.dtype.name)
        return torch.tensor(x.astype(F64)).to(device, own)

    given = {name: convert(x) for name, x in (problem.inputs | problem.options).items()}
    wrt = given.pop("wrt", [x for x in ("hidden", "linear_weight", "linear_bias") if x in given])
    return given, [given[name].requires_grad_() for name in wrt], given.pop("grad_output", None)


def differentiate(function, problem, *where):
    given, wanted, upstream = as_tensors(problem, *where)
    values = leaves(function(**given))
    factors = leaves(upstream) if upstream is not None else [1.0] * len(values)
    pairs = zip(values, factors, strict=False)
    total = sum((value * factor).sum() for value, factor in pairs if factor is not None)
    first, again = (torch.autograd.grad(total, wanted, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, again, rtol=0, atol=0, equal_nan=True)
    return [x.detach().double().cpu().numpy() for x in (*values, *first)]


def capped(logits, softcap):
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def scores(
    logits,
    sample_weight=1.0,
    divisor=None,
    *,
    labels,
    ignore_index=None,
    temperature=1.0,
    softcap=None,
    return_argmax=False,
):
    """What `log_prob_and_entropy` returns, for the classes along the last axis."""
    ids = labels if labels.ndim == logits.ndim else labels[..., None]
    log_probs = (capped(logits, softcap) / temperature).log_softmax(-1)
    is_id = ids != (-1 if ignore_index is None else ignore_index)
    weights = is_id.any(-1).to(logits.dtype) * sample_weight / (divisor or 1)
    picked = log_probs.gather(-1, ids * is_id) * is_id * weights[..., None]
    entropy = -(log_probs.exp() * log_probs).sum(-1) * weights
    argmax = [logits.argmax(-1) * (weights != 0)] * return_argmax
    return picked.reshape(labels.shape), entropy, *argmax


def whole(
    name,
    hidden,
    linear_weight,
    linear_bias=None,
    sample_weight=1.0,
    divisor=None,
    reduction="mean",
    **rest,
):
    """The loss of whole logits, in the dtype of the inputs and then in float32 or wider."""

    def logits(*layer):
        own = torch.nn.functional.linear(*layer).flatten(0, -2)
        return own if own.dtype == torch.float64 else own.float()

    rest.pop("max_memory", None)
    first = logits(hidden, linear_weight, linear_bias)
    if name == POLICY:
        return scores(first.reshape(*hidden.shape[:-1], -1), sample_weight, divisor, **rest)
    if name in (KL, JS):
        second = logits(
            rest.pop("teacher_hidden"), rest.pop("teacher_weight"), rest.pop("teacher_bias", None)
        )
        first = capped(first * rest.pop("scale", 1), rest.pop("softcap", None))
        second = capped(second * rest.pop("teacher_scale", 1), rest.pop("teacher_softcap", None))
    else:
        second = rest.pop("labels").flatten()
    losses = FORMULAS[name](first, second, **rest)
    losses = losses.reshape(hidden.shape[:-1]) * sample_weight
    if divisor is None and reduction == "mean":
        kept = second[second != rest.get("ignore_index", -100)] if name == ENTROPY else second
        divisor = rest["weight"][kept].sum() if "weight" in rest else len(kept)
    return (losses if reduction == "none" else losses.sum()) / (divisor or 1)


def reference(problem):
    return differentiate(partial(whole, problem.operator), problem, "cpu", torch.float64)


CASES = {
    "plain": draw(),
    "everything": draw(
        linear_bias=...,
        weight=...,
        ignore_index=-100,
        label_smoothing=0.1,
        temperature=0.7,
        softcap=3.0,
        z_loss=0.01,
        sample_weight=...,
        grad_output=2.5,
    ),
    "for each token": draw(
        ignore_index=5, weight=..., reduction="none", grad_output=..., layout="fortran"
    ),
    "frozen": draw(
        divisor=4, reduction="sum", label_smoothing=0.2, wrt=("hidden",), layout="stepped"
    ),
    "only the bias": draw(tokens=(9,), linear_bias=..., wrt=("linear_bias",)),
    "policy": draw(POLICY, linear_bias=..., ignore_index=-1, temperature=2.0, grad_output=...),
    "frozen policy": draw(
        POLICY, ids=1, wrt=("hidden",), softcap=3.0, return_argmax=True, grad_output=...
    ),
    "several ids": draw(
        POLICY,
        ids=5,
        linear_bias=...,
        ignore_index=-100,
        temperature=0.7,
        softcap=3.0,
        return_argmax=True,
        sample_weight=...,
        divisor=3,
        grad_output=...,
    ),
    "two ids": draw(POLICY, ids=2, wrt=("hidden",), layout="stepped", grad_output=...),
    "distillation": draw(
        KL, linear_bias=..., teacher_bias=..., reverse=True, temperature=2.0, sample_weight=...
    ),
    "two sides": draw(
        KL,
        scale=0.5,
        softcap=2.0,
        teacher_scale=3.0,
        temperature=0.7,
        reduction="none",
        wrt=("hidden", "teacher_hidden"),
        grad_output=...,
    ),
    "both learn": draw(
        JS,
        beta=0.3,
        scale=2.0,
        teacher_softcap=1.5,
        wrt=("teacher_weight", "hidden", "linear_weight", "teacher_hidden"),
    ),
}


def assert_all_close(results, expected, tolerance=1e-11):
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape
        assert norm(result.astype(F64) - wanted) <= tolerance * norm(wanted)


@only(NUMPY, GPU)
@pytest.mark.parametrize("case", CASES)
def test_arrays(backend, plan, case):
    problem = CASES[case]
    results = problem.results(backend, FUSED)
    assert_all_close(results, reference(problem))
    assert_all_close(problem.results(backend) + problem.results(backend, BACKWARD), results)


@pytest.mark.parametrize("case", CASES)
def test_tensors(device, plan, case):
    problem = CASES[case]
    assert_all_close(
        differentiate(getattr(ct, problem.operator), problem, device), reference(problem)
    )


@only(EMULATOR, FUSING)
@pytest.mark.parametrize("which", range(3))
def test_the_kernels_of_a_slice_are_their_numpy_versions(backend, which):
    from cupyloss._losses import vocabulary_slice

    rng = np.random.default_rng(0)
    logits, label = (3 * rng.standard_normal((9, 70))).astype(F32), np.arange(9, dtype=F32) * 20
    vectors = [rng.random(9).astype(F32) for _ in range(5)]
    logits[1, :40], vectors[0][:2] = -np.inf if which != 1 else -9, np.finfo(F32).min
    vectors[3][: 2 if which == 1 else 9] = vectors[4][: 2 if which else 9] = 0
    options = {"first": 30, "which": which, "softcap": 5.0, "weight": np.arange(70, dtype=F32)}

    def run(on):
        arrays, own = (
            [on.asarray(x) for x in (logits, label, *vectors)],
            options | {"weight": on.asarray(options["weight"])},
        )
        sums = vocabulary_slice._slice_sums(*arrays, **own)
        gradient = vocabulary_slice._slice_gradient.backward(
            1.0, *arrays[:2], sums[0], *arrays[3:], arrays[3], **own
        )
        return [on.asnumpy(x) for x in (*sums, gradient)]

    assert_all_close(run(backend), run(NumpyBackend()), 2e-6)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_16_bit_gradients_are_as_close_as_pytorchs(device, plan, dtype):
    problem = draw(tokens=(200,), width=64, words=523, dtype=dtype, grad_output=1000 / 3)
    expected, eager = reference(problem), differentiate(partial(whole, ENTROPY), problem, device)
    results = differentiate(ct.linear_cross_entropy, problem, device)
    for result, theirs, wanted in zip(results[1:], eager[1:], expected[1:], strict=True):
        assert norm(result - wanted) <= 1.2 * norm(theirs - wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_loss_scale(device, plan, dtype):
    problem = draw(
        tokens=(400,), width=16, words=523, dtype=F32, grad_output=2.0**23, divisor=2**20
    )
    expected = reference(problem)
    with torch.autocast(device, dtype):
        eager, results = (
            differentiate(f, problem, device)
            for f in (partial(whole, ENTROPY), ct.linear_cross_entropy)
        )
    for result, theirs, wanted in zip(results[1:], eager[1:], expected[1:], strict=True):
        assert norm(result - wanted) <= 1.2 * norm(theirs - wanted)


def of(*inputs, dtype=F32, **options):
    arrays = (np.array(inputs[0], dtype), np.array(inputs[1], dtype), np.array(inputs[2]))
    return Problem(
        ENTROPY, dict(zip(("hidden", "linear_weight", "labels"), arrays, strict=True)), options
    )


@only(NUMPY, GPU)
def test_reported_faults(backend, plan):
    by_token = of(
        [[1, 0], [1, 2]],
        [[1, 0], [0, 1], [-1, 1]],
        [0, 2],
        reduction="none",
        grad_output=np.array([0, 3], F32),
    )
    _, hidden, weight = by_token.results(backend, FUSED)
    assert_allclose(hidden, [[0, 0], [3, -0.635824673]], rtol=2e-6)
    assert_allclose(weight, np.outer([0.635824673, 1.72835065, -2.36417533], [1, 2]), rtol=2e-6)

    value, _, weight = of(
        [[1]] * 1024, [[0], [0]], [0] * 1024, dtype=BF16, reduction="sum"
    ).results(backend, FUSED)
    assert_allclose(value, 709.782713, rtol=2e-6)
    assert weight.tolist() == [[-512], [512]]

    masked = of(
        [[1]],
        [[-3], [-4], [-6], [0]],
        [0],
        linear_bias=np.array([0, 0, 0, -np.inf], F32),
        softcap=2,
        z_loss=0.1,
    )
    value, *gradients = masked.results(backend, FUSED)
    assert_allclose(value, 1.06752303, rtol=2e-6)
    assert all(np.isfinite(x).all() for x in gradients)
    assert_allclose(of([[1]], [[30], [0]], [0]).results(backend), np.exp(-30), rtol=1e-5)


@only(NUMPY, GPU)
def test_micro_batches_with_a_divisor_add_up_to_the_batch(backend):
    problem = draw(tokens=(4,))
    hidden, _, labels = problem.inputs.values()
    first, rest = (
        problem.but(hidden=hidden[cut], labels=labels[cut], divisor=4).results(backend, FUSED)
        for cut in (slice(1), slice(1, 4))
    )
    joined = first[0] + rest[0], np.concatenate([first[1], rest[1]]), first[2] + rest[2]
    assert_all_close(joined, reference(problem))


@only(NUMPY, GPU)
def test_tokens_that_do_not_count_may_hold_anything(backend, plan):
    problem = draw(ignore_index=-100, sample_weight=...)
    hidden, _, labels = (x.copy() for x in problem.inputs.values())
    hidden[(labels == -100) | (problem.options["sample_weight"] == 0)] = np.nan
    assert_all_close(problem.but(hidden=hidden).results(backend, FUSED), reference(problem))
    value, *gradients = problem.but(hidden=hidden, labels=np.full_like(labels, -100)).results(
        backend, FUSED
    )
    assert np.isnan(value) and not any(x.any() for x in gradients)


@only(NUMPY, GPU)
def test_a_bad_label_is_refused_or_nan(backend, plan):
    problem = draw(reduction="none")
    problem.inputs["labels"][1, 2] = 139
    with pytest.raises(IndexError, match=r"labels\[1, 2\] is 139"):
        problem.but(check=True).results(backend)
    if backend.has_kernels:
        assert np.argwhere(np.isnan(problem.results(backend)[0])).tolist() == [[1, 2]]


def test_tied_weights(device):
    table = torch.randn(50, 8, dtype=torch.float64, device=device, requires_grad=True)
    tokens = torch.arange(20, device=device)
    ours, theirs = (
        torch.autograd.grad(f(table[tokens], table, labels=tokens + 1), table)
        for f in (ct.linear_cross_entropy, partial(whole, ENTROPY))
    )
    torch.testing.assert_close(ours, theirs)


def least_memory(call):
    with pytest.raises(ValueError, match="max_memory of 0 bytes") as caught:
        call(max_memory=0)
    return int(re.search(r"least for this call is (\d+)", str(caught.value))[1])


@pytest.mark.parametrize("name", [ENTROPY, KL])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_limit_holds_on_the_cpu_and_the_least_is_enough(name, dtype):
    problem = draw(name, (40,), 32, 600, dtype, sample_weight=...)
    least = least_memory(lambda **limit: problem.but(**limit).call(FUSED))
    with pytest.raises(ValueError, match=str(least)):
        problem.but(max_memory=least - 1).call(FUSED)
    for limit in (least, 2 * least, 8 * least):
        problem.but(max_memory=limit).call(FUSED)
        tracemalloc.start()
        results = leaves(problem.but(max_memory=limit).call(FUSED))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak - sum(x.nbytes for x in results) <= limit


@pytest.mark.parametrize("name", [ENTROPY, KL])
def test_a_limit_below_the_size_of_the_hidden_states_holds(name):
    problem = draw(name, (2, 1500), 512, 70, F32, "stepped", sample_weight=...)
    limit, expected = problem.first.nbytes // 2, leaves(problem.call(FUSED))
    tracemalloc.start()
    results = leaves(problem.but(max_memory=limit).call(FUSED))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - sum(x.nbytes for x in results) <= limit
    assert_all_close(results, expected, 2e-6)


def test_the_logits_leave_their_room_to_the_weights_gradient():
    problem = draw(tokens=(128,), width=64, words=4096, dtype=BF16, wrt="linear_weight")
    empty, held = Arrays.empty, {}

    def noting(self, shape, dtype):
        held[shape, dtype] = tracemalloc.get_traced_memory()[0]
        return empty(self, shape, dtype)

    with forced(64), patch.object(Arrays, "empty", noting):
        problem.call(FUSED)
        tracemalloc.start()
        _, gradient = problem.call(FUSED)
        tracemalloc.stop()
    # The sums are twice as large as the gradient, and a block of logits is as large.
    assert 2 * gradient.nbytes < held[gradient.shape, gradient.dtype] < 2.5 * gradient.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [2**25, 2**27, 2**32])
@pytest.mark.parametrize(
    "options",
    [{}, {"ignore_index": -100, "linear_bias": ..., "reduction": "none"}],
    ids=["plain", "masked"],
)
def test_the_limit_holds_on_the_gpu(cuda, limit, options):
    problem = draw(
        tokens=(4, 1000), width=256, words=50_257, dtype=BF16, max_memory=limit, **options
    )
    given, wanted, _ = as_tensors(problem, cuda)
    for _ in range(2):
        results = None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = torch.autograd.grad(ct.linear_cross_entropy(**given).sum(), wanted)
    assert torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results) <= limit
    expected = torch.autograd.grad(whole(ENTROPY, **given).sum(), wanted)
    assert all(
        (x - y).float().norm() < 1e-2 * y.float().norm()
        for x, y in zip(results, expected, strict=True)
    )


@pytest.mark.gpu
def test_a_graph_replays_with_other_tokens_ignored(cuda, plan):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        given, wanted, _ = as_tensors(draw(ignore_index=-100), cuda)

        def step():
            value = ct.linear_cross_entropy(**given)
            return value.detach(), *torch.autograd.grad(value, wanted)

        step()
        with torch.cuda.graph(graph, stream=stream):
            results = step()
        given["labels"].copy_(given["labels"].roll(1))
        graph.replay()
        torch.testing.assert_close(results, step())


def test_frozen_weights_and_ignored_tokens_cost_no_products():
    def operations(problem):
        with patch("cupyloss._heads.library.Arrays.multiply") as multiply:
            problem.call(FUSED)
        return sum(call.args[0].size * len(call.args[2]) for call in multiply.call_args_list)

    problem = draw(ignore_index=-100, wrt=("hidden",))
    assert operations(problem) == 2 * (problem.inputs["labels"] != -100).sum() * 139 * 8


@only(NUMPY, GPU)
def test_out_and_workspace(backend):
    placed = draw(ignore_index=-100).on(backend)
    expected = leaves(placed.call(FUSED))
    out = [backend.asarray(np.full(x.shape, np.nan)) for x in expected]
    nbytes = placed.function.workspace_size(**placed.inputs, **placed.options)
    workspace = backend.asarray(np.full(nbytes, 255, np.uint8))
    results = leaves(placed.but(out=(out[0], tuple(out[1:])), workspace=workspace).call(FUSED))
    assert all(result is own for result, own in zip(results, out, strict=True))
    assert_same_bits(*([backend.asnumpy(x) for x in arrays] for arrays in (results, expected)))
    with pytest.raises(ValueError, match="overlaps hidden"):
        placed.but(wrt="hidden", out=placed.first).call(BACKWARD)


def test_explain_shows_the_choice():
    problem = draw(tokens=(64,), words=5000)
    assert "all tokens at once" in str(problem.function.explain(**problem.inputs))
    text = str(problem.function.explain(**problem.inputs, method=FUSED, max_memory=1_500_000))
    assert re.search("chunks of tokens|slices of the vocabulary", text) and "1500000" in text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"linear_weight": np.ones((8, 139))}, "linear_weight must have shape"),
        ({"labels": np.ones(21, int)}, "labels must have shape"),
        ({"labels": np.ones((3, 7))}, "integer dtype"),
        ({"labels": None}, "labels must be an array"),
        ({"linear_bias": np.ones(8)}, "linear_bias must have shape"),
        ({"weight": np.ones(8)}, "weight must have shape"),
        ({"sample_weight": np.ones(3)}, "sample_weight must broadcast"),
        ({"grad_output": np.ones(7)}, "grad_output must broadcast"),
        ({"wrt": "linear_bias"}, "wrt must name"),
        ({"softcap": 0}, "softcap must be"),
        ({"max_memory": "1 GB"}, "max_memory must be"),
        ({"out": np.ones(())}, "out must have the structure"),
        ({"axis": 1}, "unexpected keyword"),
    ],
)
def test_mistakes(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        draw().but(**change).call(FUSED)


@pytest.mark.parametrize("name", [ENTROPY, POLICY, KL, JS])
def test_a_head_pickles_and_documents_its_parameters(name):
    for function in (getattr(cl, name), getattr(cl, name).backward, getattr(ct, name)):
        assert pickle.loads(pickle.dumps(function)) is function
    function = getattr(ct, name)
    assert all(name in function.__doc__ for name in inspect.signature(function).parameters)


@pytest.mark.parametrize(
    "case", ["everything", "policy", "frozen policy", "several ids", "both learn"]
)
def test_compiles_into_one_graph(device, case):
    problem, backend = CASES[case], "aot_eager" if device == "cpu" else "inductor"
    torch.compiler.reset()
    compiled = torch.compile(getattr(ct, problem.operator), fullgraph=True, backend=backend)
    with torch._functorch.config.patch(donated_buffer=False):
        assert_all_close(differentiate(compiled, problem, device), reference(problem))


def test_compiles_with_a_parameter():
    layer, hidden, labels = torch.nn.Linear(4, 9), torch.ones(3, 4), torch.arange(3)

    def loss():
        return ct.linear_cross_entropy(hidden, layer.weight, labels, linear_bias=layer.bias)

    torch.testing.assert_close(torch.compile(loss, fullgraph=True, backend="aot_eager")(), loss())

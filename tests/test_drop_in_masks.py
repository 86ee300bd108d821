"""A masked sample leaves no trace, in whichever way PyTorch is asked for the derivatives.

The reference is PyTorch's own loss of the other samples alone. The first sample is the masked one.
"""

import math
from functools import partial

import pytest

from tests.optional import library
from tests.test_drop_in import THEIRS, F, Subclass, nn, ops, pair, torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
NAN, INF = math.nan, math.inf
N, C = 3, 4


def floats(seed, *shape, low=-2.0, high=2.0):
    generator = torch.Generator().manual_seed(seed)
    return low + (high - low) * torch.rand(shape or (N, C), generator=generator).double()


X, Y, Z, P = floats(0), floats(1), floats(2), floats(3, low=0.1, high=0.9)
SIGNS, LABELS = Y.sign().long(), torch.tensor([1, 3, 0])
BOXES = [floats(seed, low=0, high=1.9) + torch.tensor([0, 0, 2, 2]) for seed in (4, 5)]

# Each is a loss, its tensors and its options. The first axis of each tensor is that of the samples.
CASES = {
    "mse": ("mse_loss", (X, Y), {}),
    "weighted mse": ("mse_loss", (X, Y), {"weight": P}),
    "l1": ("l1_loss", (X, Y), {}),
    "huber": ("huber_loss", (X, Y), {"delta": 2.0}),
    "smooth l1": ("smooth_l1_loss", (X, Y), {}),
    "poisson": ("poisson_nll_loss", (X, P), {}),
    "gaussian": ("gaussian_nll_loss", (X, Y, P), {}),
    "a variance for each row": ("gaussian_nll_loss", (X, Y, P[:, 0]), {}),
    "logits": ("binary_cross_entropy_with_logits", (X, P), {}),
    "many labels": ("multilabel_soft_margin_loss", (X, P), {}),
    "soft margin": ("soft_margin_loss", (X, SIGNS), {}),
    "hinge": ("hinge_embedding_loss", (X, SIGNS), {}),
    "divergence": ("kl_div", (X, P.log()), {"log_target": True}),
    "labels": ("cross_entropy", (X, LABELS), {"label_smoothing": 0.1}),
    "pixels": ("cross_entropy", (floats(6, N, C, 2), torch.tensor([[1, 2], [3, 0], [0, 0]])), {}),
    "soft labels": ("cross_entropy", (X, P), {}),
    "nll": ("nll_loss", (X, LABELS), {}),
    "squared margins": ("multi_margin_loss", (X, LABELS), {"p": 2}),
    "lists": ("multilabel_margin_loss", (X, torch.tensor([[1, 2, -1, 0]] * N)), {}),
    "ranking": ("margin_ranking_loss", (X, Y, SIGNS), {"margin": 1.0}),
    "cosine": ("cosine_embedding_loss", (X, Y, torch.tensor([1, -1, 1])), {"margin": -0.9}),
    "triplet": ("triplet_margin_loss", (X, Y, Z), {"margin": 3.0}),
    "distance": ("triplet_margin_with_distance_loss", (X, Y, Z), {"margin": 3.0}),
    "focal": ("sigmoid_focal_loss", (X, P), {}),
    **{name: (name, BOXES, {}) for name in ops.__all__[:3]},
    "another eps": ("complete_box_iou_loss", BOXES, {"eps": 1e-3}),
}


def backward(function, inputs, **how):
    inputs = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*inputs), inputs, **how)


def func_grad(function, inputs):
    return torch.func.grad(function, tuple(range(len(inputs))))(*inputs)


def compiled(function, backend="aot_eager", **how):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, **{"fullgraph": True} | how)


def watched(function, inputs):
    """Selective checkpointing runs the function under a dispatch mode."""
    module = library("torch.utils.checkpoint")
    contexts = partial(module.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    run = partial(module.checkpoint, function, use_reentrant=False, context_fn=contexts)
    return backward(run, inputs)


def batched(function, inputs):
    seeds = inputs[0].new_ones(1)
    return [x[0] for x in backward(function, inputs, grad_outputs=seeds, is_grads_batched=True)]


def on_subclasses(function, inputs):
    gradients = backward(lambda *own: function(*(x.as_subclass(Subclass) for x in own)), inputs)
    return [x.as_subclass(torch.Tensor) for x in gradients]


MODES = {
    "backward": backward,
    "create_graph": partial(backward, create_graph=True),
    "batched": batched,
    "func": func_grad,
    "watched": watched,
    "subclass": on_subclasses,
    "compile": lambda function, inputs: backward(compiled(function, fullgraph=False), inputs),
}
every_mode = pytest.mark.parametrize("mode", MODES)


def spoiled(x, value, index=0):
    x = x.clone()
    x[index] = value
    return x


def assert_close(results, expected):
    torch.testing.assert_close([*results], [*expected], check_device=False, rtol=1e-7, atol=1e-7)


def prepared(case, device):
    """Return our loss and PyTorch's of all samples but the first, and the float tensors."""
    name, tensors, options = CASES[case]
    (ours, theirs), rest = pair(name), [x for x in tensors if not x.is_floating_point()]
    named = [key for key, x in options.items() if isinstance(x, torch.Tensor)]
    inputs = [x for x in tensors if x.is_floating_point()] + [options[key] for key in named]
    count, placed = len(inputs) - len(named), [x.to(device) for x in rest]

    def losses(function, own, rest):
        given = options | dict(zip(named, own[count:], strict=True))
        return function(*own[:count], *rest, reduction="none", **given)

    return (
        lambda *own: losses(ours, own, placed)[1:].sum(),
        lambda *own: losses(theirs, [x[1:] for x in own], [x[1:] for x in rest]).sum(),
        inputs,
    )


@every_mode
@pytest.mark.parametrize("case", CASES)
def test_an_upstream_gradient_of_zero(device, case, mode):
    ours, theirs, inputs = prepared(case, device)
    expected = backward(theirs, inputs)
    if mode == "compile":
        ours, mode = compiled(ours, fullgraph=not case.startswith(("gaus", "a var"))), "backward"
    for place in range(len(inputs)):
        for value in (NAN, INF, 1e308):
            own = [spoiled(x, value) if i == place else x for i, x in enumerate(inputs)]
            assert_close(MODES[mode](ours, [x.to(device) for x in own]), expected)


@every_mode
def test_missing_depths(device, mode):
    target = torch.tensor([NAN, 1], device=device)
    for loss in (nn.MSELoss(reduction="none"), partial(F.mse_loss, reduce=False)):
        (gradient,) = MODES[mode](
            lambda x, loss=loss: loss(x, target).nanmean(), [torch.full_like(target, 2)]
        )
        assert gradient.tolist() == [0, 2]


@every_mode
def test_a_sample_that_is_not_masked_keeps_its_nan(device, mode):
    target = torch.tensor([NAN, NAN, 1], device=device)
    (gradient,) = MODES[mode](
        lambda x: F.mse_loss(x, target, reduction="none")[1:].sum(), [torch.full_like(target, 2)]
    )
    torch.testing.assert_close(gradient.cpu(), torch.tensor([0, NAN, 2]), equal_nan=True)


@every_mode
def test_a_whole_batch_is_masked(device, mode):
    target = torch.tensor([NAN, 1], device=device)

    def skipping(x):
        return F.huber_loss(x, target).nan_to_num() + x.sum()

    assert MODES[mode](skipping, [torch.full_like(target, 2)])[0].tolist() == [1, 1]


@every_mode
def test_inputs_that_the_samples_share(device, mode):
    def costs(a, b, variance):
        rows = F.gaussian_nll_loss(a[:, None], b[None], variance[:, None], reduction="none")
        return (rows + F.mse_loss(a[:, None], b[None], reduction="none"))[:, 1:].sum()

    def triplets(anchor, positive, negative):
        return F.triplet_margin_loss(anchor, positive, negative, 9, reduction="none")[1:].sum()

    def labels(target, logits, weight):
        return F.multilabel_soft_margin_loss(logits, target, weight, reduction="none")[1:].sum()

    for function, inputs in (
        (costs, [X[0], Y[1], P[0]]),
        (triplets, [X[:1], Y, Z[:1, :1]]),
        (labels, [P[0, 0], X, P[1]]),
    ):
        expected = backward(function, inputs)
        inputs[1] = spoiled(inputs[1], NAN)
        assert_close(MODES[mode](function, [x.to(device) for x in inputs]), expected)


@every_mode
def test_frames_that_cannot_hold_their_labels(device, mode):
    labels, logs = torch.tensor([[1, 2, 3], [2, 1, 0]]), floats(7, 4, 2, C).log_softmax(2)

    def second(function, x):
        return function(x, labels.to(x.device), (2, 4), (3, 2), reduction="none")[1]

    expected = backward(partial(second, THEIRS.ctc_loss), [logs])[0]
    assert expected[:, 0].isnan().any()
    expected[:, 0] = 0
    assert_close(MODES[mode](partial(second, F.ctc_loss), [logs.to(device)]), [expected])


@pytest.mark.parametrize("targets", [LABELS, P], ids=["labels", "soft labels"])
@every_mode
def test_a_masked_token_does_not_spoil_the_heads_weight(device, mode, targets):
    own = targets.to(device)

    def ours(hidden, weight, bias):
        return F.linear_cross_entropy(hidden, weight, own, linear_bias=bias, reduction="none")[1:]

    def theirs(hidden, weight, bias):
        return THEIRS.cross_entropy(hidden[1:] @ weight.T + bias, targets[1:], reduction="sum")

    inputs = [floats(8, N, 5), floats(9, C, 5), Y[0]]
    expected = backward(theirs, inputs)
    for value in (NAN, -INF):
        given = [x.to(device) for x in (spoiled(inputs[0], value, (0, 1)), *inputs[1:])]
        assert_close(MODES[mode](lambda *x: ours(*x).sum(), given), expected)


WEIGHTED = [
    "mse_loss",
    "l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "multilabel_soft_margin_loss",
]


def value_and_gradients(mode, function, inputs):
    run = compiled(function) if mode == "compile" else function
    if mode == "func":
        return [torch.func.vjp(function, *inputs)[0], *func_grad(function, inputs)]
    return [run(*inputs), *MODES["backward" if mode == "compile" else mode](run, inputs)]


@pytest.mark.parametrize("mode", ["create_graph", "func", "compile"])
@pytest.mark.parametrize("name", WEIGHTED)
def test_a_weight_of_zero(device, name, mode):
    (ours, theirs), weight = pair(name), spoiled(P, 0)
    inputs = [X.sigmoid(), Y.sigmoid()]
    expected = value_and_gradients("backward", partial(theirs, weight=weight), inputs)
    function = partial(ours, weight=weight.to(device))
    for first, second in ((NAN, 0.5), (0.5, NAN), (INF, -1), (1e200, 0.5)):
        own = [spoiled(inputs[0], first).to(device), spoiled(inputs[1], second).to(device)]
        assert_close(value_and_gradients(mode, function, own), expected)


@pytest.mark.parametrize("mode", ["create_graph", "func", "compile"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cross_entropy", {"ignore_index": 1, "label_smoothing": 0.1}),
        *((name, {"weight": [1, 0, 2, 3]}) for name in ("cross_entropy", "nll_loss")),
        ("multi_margin_loss", {"weight": [1, 0, 2, 3], "p": 2}),
    ],
)
def test_a_label_that_does_not_count(device, name, options, mode):
    def bound(function, x):
        own = {k: x.new_tensor(v) if k == "weight" else v for k, v in options.items()}
        return partial(function, target=LABELS.to(x.device), **own)

    ours, theirs = pair(name)
    expected = value_and_gradients("backward", bound(theirs, X), [X])
    for value in (NAN, INF):
        x = spoiled(X, value, (0, 2) if name == "multi_margin_loss" else 0).to(device)
        assert_close(value_and_gradients(mode, bound(ours, x), [x]), expected)


def reverse_over_reverse(function):
    return lambda x: torch.autograd.functional.hessian(function, x)


SECOND = {
    "reverse over reverse": reverse_over_reverse,
    "forward over reverse": torch.func.hessian,
    "jacrev twice": lambda f: torch.func.jacrev(torch.func.jacrev(f)),
    "jacfwd twice": lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
    "three passes": lambda f: lambda x: torch.autograd.functional.hvp(f, x, torch.ones_like(x))[1],
}


@pytest.mark.parametrize("how", SECOND)
@pytest.mark.parametrize("case", ["poisson", "divergence", "soft labels", "triplet", "cosine"])
def test_second_derivatives(case, how):
    """The square makes the upstream gradient itself depend on the input."""
    ours, theirs, (x, second, *rest) = prepared(case, "cpu")
    expected = SECOND[how](lambda x: theirs(x, second, *rest) ** 2)(x)
    for own, other in ((x, second), (spoiled(x, NAN), second), (x, spoiled(second, NAN))):
        assert_close([SECOND[how](lambda x, t=other: ours(x, t, *rest) ** 2)(own)], [expected])


def test_a_mask_by_multiplication_in_a_second_derivative():
    """`nanmean` multiplies its upstream gradient by the mask, which NaN would survive."""
    target = torch.tensor([NAN, 1.0])
    hessian = reverse_over_reverse(lambda x: F.mse_loss(x, target, reduction="none").nanmean() ** 2)
    assert hessian(torch.tensor([2.0, 2.0])).tolist() == [[0, 0], [0, 12]]


def test_a_sample_that_is_not_masked_keeps_its_nan_in_a_second_derivative():
    def total(x):
        return F.poisson_nll_loss(x, torch.ones(2), reduction="none").sum()

    assert reverse_over_reverse(total)(torch.tensor([NAN, 0.0]))[0, 0].isnan()


@pytest.mark.parametrize("is_argument", [False, True], ids=["multiplied", "as weight"])
def test_sample_weights_are_learned_from_zero(is_argument):
    """The gradient is 0 there, but its derivative by each weight is that sample's slope."""

    def step(weight):
        def loss(x):
            if is_argument:
                return F.mse_loss(x, Y, reduction="sum", weight=weight)
            return (weight * F.mse_loss(x, Y, reduction="none")).sum()

        return torch.func.grad(loss)(X).sum()

    zeros, slopes = torch.zeros_like(X), 2 * (X - Y)
    assert_close([torch.func.grad(step)(zeros), torch.func.jacfwd(step)(zeros)], [slopes] * 2)
    losses = partial(F.mse_loss, target=Y, reduction="none")
    assert_close([torch.autograd.functional.jvp(losses, X, torch.ones_like(X))[1]], [slopes])


def test_losses_that_are_mapped_and_then_masked():
    def total(x, targets):
        return torch.vmap(F.mse_loss)(x, targets).nansum()

    inputs, expected = [X, spoiled(Y, NAN)], spoiled(2 * (X - Y) / C, 0)
    for run in (backward, func_grad, compiled(func_grad)):
        assert_close(run(total, inputs)[:1], [expected])
    assert_close(backward(compiled(total), inputs)[:1], [expected])


def test_an_input_that_the_mapped_samples_share():
    def total(x):
        return torch.vmap(F.mse_loss, (None, 1))(x, spoiled(Y, NAN).T).nansum()

    def noise(function, rows, variance):
        return torch.vmap(function, (0, 0, None))(X, rows, variance)[1:].sum()

    assert_close(func_grad(total, [X[0]]), [2 * (X[0] - Y[1:]).sum(0) / C])
    assert_close(
        func_grad(partial(noise, F.gaussian_nll_loss, spoiled(Y, NAN)), [P[0]]),
        func_grad(partial(noise, THEIRS.gaussian_nll_loss, Y), [P[0]]),
    )


def test_a_gradient_for_each_sample():
    def loss(x, target):
        return F.mse_loss(x, target, reduction="none").nansum()

    each = torch.vmap(torch.func.grad(loss))
    expected = spoiled(2 * (X - Y), 0, (0, 1))
    for run in (each, compiled(each)):
        assert_close([run(X, spoiled(Y, NAN, (0, 1)))], [expected])


@every_mode
def test_the_losses_can_be_masked_in_place(mode):
    def total(x):
        losses = F.mse_loss(x, spoiled(Y, NAN), reduction="none")
        losses[0] = 0
        return losses.sum()

    assert_close(MODES[mode](total, [X]), [spoiled(2 * (X - Y), 0)])


def test_a_mask_outside_of_the_compiled_function_with_sizes_that_change():
    losses = compiled(partial(F.smooth_l1_loss, reduction="none"), dynamic=True)
    for count in (2, 3, 5):
        x, targets = torch.full((count,), 0.5), spoiled(torch.zeros(count), NAN)
        (gradient,) = backward(lambda x, t=targets: losses(x, t).nansum(), [x])
        assert gradient.tolist() == [0] + [0.5] * (count - 1)


def test_the_compiler_gets_arithmetic_alone_and_can_cache_it():
    called, traced = [], []

    def record(graph, _):
        traced.extend(str(x.target) for x in graph.graph.nodes)
        return library("functorch.compile").make_boxed_func(graph)

    def backend(graph, inputs):
        called.extend(x.target for x in graph.graph.nodes if x.op == "call_function")
        return library("functorch.compile").aot_module_simplified(graph, inputs, record)

    backward(compiled(F.mse_loss, backend), [X, Y])
    assert torch.ops.cupyloss.enter in called and "aten.isnan.default" in traced
    assert not [x for x in traced if "cupyloss" in x]


def test_programs_that_run_without_cupyloss_have_none_of_it():
    module, inputs = nn.MSELoss(reduction="none"), (X.clone().requires_grad_(), Y)
    for is_strict in (False, True):
        program = torch.export.export(module, inputs, strict=is_strict)
        assert not [x for x in program.graph.nodes if "cupyloss" in str(x.target)]
        assert_close([program.module()(X, Y)], [(X - Y) ** 2])
    assert_close([torch.func.functionalize(module)(X, Y)], [(X - Y) ** 2])


def test_sharded_tensors(mesh):
    sharding = library("torch.distributed.tensor")
    x = sharding.distribute_tensor(spoiled(X, NAN), mesh, [sharding.Shard(1)]).requires_grad_()
    with library("torch.distributed.tensor.parallel").loss_parallel():
        F.cross_entropy(x, LABELS, reduction="none").to_local()[1:].sum().backward()
    expected = backward(lambda x: THEIRS.cross_entropy(x[1:], LABELS[1:], reduction="sum"), [X])
    assert_close([x.grad.full_tensor()], expected)
    ours, theirs = (f(x, x.detach(), log_target=True).placements for f in pair("kl_div"))
    assert ours == theirs


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_compilers_own_kernels(cuda, mode):
    if not library("torch.utils._triton").has_triton():
        pytest.skip("the compiler needs Triton on a GPU")

    def total(x, targets):
        rows = F.cross_entropy(x, targets, reduction="none").nansum()
        head = F.linear_cross_entropy(x, targets, labels, ignore_index=1)
        return rows + head + F.huber_loss(x, targets, reduction="none")[1:].sum()

    labels = torch.tensor([1, 2, 0], device=cuda)

    function = compiled(total, "inductor", mode=mode)
    for seed in range(4):
        inputs = [spoiled(floats(seed), NAN).to(cuda), P.to(cuda)]
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(backward(function, inputs), backward(total, inputs))
    torch.compiler.reset()

"""The drop-in runs what PyTorch runs, and refuses only what no program can mean."""

import math
from functools import partial

import numpy as np
import pytest

from tests.backends import EMULATOR, only
from tests.optional import library, torchscript
from tests.test_drop_in import THEIRS, F, nn, ops, outcome, pair, torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
ct = library("cupyloss.torch")
NAN = math.nan

SCORES = [[1.5, -0.25, 0.5, 3], [-2, 0.75, -1, 0.125], [0.25, 2, -0.5, -3], [1, -1.5, 2.5, 0.5]]
OTHERS = SCORES[::-1]
TIES = [[1, 0, -1, 0], [0, 0, 0, 0], [-1, 1, 1, -1], [0, 1, 0, -1]]
COUNTS = [[2, 0, 1, 255], [0, 0, 0, 0], [1, 3, 0.5, 7], [0, 0, 9, 0]]
ANY = [[-1, 1, 2, 0], [255, -100, 0.5, -1], [-1, -1, -1, -1], [1.5, 0, -0.25, 3]]
TINY = [[0, 0, 0, 0], [3e-7, -4e-7, 0, 1e-7], [3, 4, 0, 1], [1e-5, 2e-5, 0, 0]]
BOXES = [[0.5, 0.5, 0.2, 0.2], [0, 0, 2, 2], [1, 3, 2, 1], [0.5, 1, 3, 2]]
INVERTED = [[0.9, 0.9, 0.1, 0.1], [3, 1, 1, 4], [0, 0, 4, 4], [1, 0, 2, 3]]

# Each is a loss, its tensors and its options. These run with any reduction.
MEANT = {
    "ties in a ranking": ("margin_ranking_loss", (SCORES, OTHERS, TIES), {"margin": 0.5}),
    "ties in a soft margin": ("soft_margin_loss", (SCORES, TIES), {}),
    "ties in a hinge": ("hinge_embedding_loss", (SCORES, TIES), {}),
    "ties in a cosine": ("cosine_embedding_loss", (SCORES, OTHERS, TIES[0]), {"margin": -0.9}),
    "a ranking on its kink": ("margin_ranking_loss", ([1, 2], [1, 1], [1, 1]), {}),
    "a hinge on its kink": ("hinge_embedding_loss", ([1, 0.5], [-1, -1]), {}),
    "a cosine on its kink": ("cosine_embedding_loss", ([[1, 0]], [[0, 1]], [-1]), {}),
    "a triplet on its kink": ("triplet_margin_loss", ([[0]], [[1]], [[-2]]), {"eps": 0}),
    "short vectors": ("cosine_embedding_loss", (TINY, [*OTHERS[:3], TINY[3]], [1, -1, 1, 1]), {}),
    "counts as soft labels": ("cross_entropy", (SCORES, COUNTS), {"label_smoothing": 0.1}),
    "counts in a divergence": ("kl_div", (SCORES, np.add(COUNTS, 0.5)), {}),
    "saturated probabilities": (
        "binary_cross_entropy",
        ([math.exp(-87), 1e-13, 0, 0, 1, 1, 0.5], [1, 0.5, 0, 1, 0, 1, 0.25], [10.0]),
        {},
    ),
    **{f"inverted, {name}": (name, (BOXES, INVERTED), {}) for name in ops.__all__[:3]},
}
# These may be masked afterwards, so they run unreduced. The last entry is what a reduced call says.
MASKABLE = {
    "binary targets": ("binary_cross_entropy_with_logits", (SCORES, ANY), {}, "probabilities"),
    "weighted positives": (
        "binary_cross_entropy_with_logits",
        (SCORES, ANY),
        {"pos_weight": [2.0, 1, 0.5, 3]},
        "probabilities",
    ),
    "many labels": ("multilabel_soft_margin_loss", (SCORES, ANY), {}, "probabilities"),
    **{
        f"focal, gamma {gamma}": ("sigmoid_focal_loss", (SCORES, ANY), {"gamma": gamma}, "probab")
        for gamma in (0, 1, 2, 3, 4)
    },
    "soft labels": ("cross_entropy", (SCORES, ANY), {}, "0 or more"),
    "counts": ("poisson_nll_loss", (SCORES, ANY), {"full": True}, "0 or more"),
    "a ranking": ("margin_ranking_loss", (SCORES, OTHERS, ANY), {}, "-1, 0 or 1"),
    "a soft margin": ("soft_margin_loss", (np.divide(SCORES, 10), ANY), {}, "-1, 0 or 1"),
    "a hinge": ("hinge_embedding_loss", (SCORES, [*ANY[:3], [NAN] * 4]), {}, "-1, 0 or 1"),
    "a cosine": ("cosine_embedding_loss", (SCORES, OTHERS, [2, NAN, -1, 1]), {}, "-1, 0 or 1"),
}
ODD = MEANT | MASKABLE
# From this argument on, PyTorch has no finite gradient, or the kernels have none.
CONSTANT = {
    "soft_margin_loss": 1,
    "hinge_embedding_loss": 1,
    "cosine_embedding_loss": 2,
    "binary_cross_entropy": 1,
    "poisson_nll_loss": 1,
}


def tensor(values, device="cpu", dtype=torch.float64):
    return torch.tensor(np.array(values, float), dtype=dtype, device=device)


def call_of(case, reduction, device="cpu", dtype=torch.float64):
    name, arrays, options = ODD[case][:3]
    args = [
        tensor(x, device, dtype).requires_grad_(i < CONSTANT.get(name, 3))
        for i, x in enumerate(arrays)
    ]
    options = {k: tensor(v, device, dtype) if type(v) is list else v for k, v in options.items()}
    return args, options | {"reduction": reduction}


def is_served(value):
    nodes = [value.grad_fn, *(node for node, _ in value.grad_fn.next_functions if node)]
    return "LossBackward" in [node.name() for node in nodes]


@pytest.mark.parametrize(
    ("case", "reduction"), [(x, "none") for x in ODD] + [(x, "sum") for x in MEANT]
)
def test_odd_values_give_pytorchs_result(device, case, reduction):
    ours, theirs = pair(ODD[case][0])
    results = outcome(ours, *call_of(case, reduction, device))
    expected = outcome(theirs, *call_of(case, reduction))
    torch.testing.assert_close(results, expected, check_device=False)
    assert is_served(results[0])


@only(EMULATOR)
@pytest.mark.parametrize("case", sorted(ODD.keys() - {"many labels"}))
def test_the_kernels_give_it_too(backend, case, monkeypatch):
    """The emulator takes no tensors, so it gets the call that the drop-in would make of them."""

    def run_on_arrays(loss, formula, tensors, *, dtype, compiles=False, **settings):
        given = {k: x for k, x in tensors.items() if x is not None}
        arrays = {k: backend.asarray(x.detach().numpy()) for k, x in given.items()}
        wrt = tuple(k for k, x in given.items() if x.requires_grad)
        value, gradients = loss.value_and_grad(**arrays, **settings, wrt=wrt)
        return [torch.from_numpy(backend.asnumpy(x)).double() for x in (value, *gradients)]

    for module in (F, ops):
        monkeypatch.setattr(module, "run", run_on_arrays)
    ours, theirs = pair(ODD[case][0])
    reduction = "sum" if case.startswith("ties") else "none"
    args, options = call_of(case, reduction)
    value = theirs(*args, **options)
    wanted = [x for x in args if x.requires_grad]
    expected = value, *torch.autograd.grad(value.sum(), wanted, materialize_grads=True)
    args, options = call_of(case, reduction, dtype=torch.float32)
    torch.testing.assert_close(ours(*args, **options), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("case", MASKABLE)
def test_a_reduced_call_refuses_them(device, case):
    name, _, _, words = MASKABLE[case]
    args, options = call_of(case, "mean", device)
    if device == "cpu":
        with pytest.raises(ValueError, match=f"must be .*{words}"):
            pair(name)[0](*args, **options)
    else:
        assert pair(name)[0](*args, **options).isnan()


def test_known_answers(device):
    def value_and_gradient(function, first, *rest, **options):
        x = tensor(first, device, torch.float32).requires_grad_()
        value = function(x, *(tensor(y, device, torch.float32) for y in rest), **options)
        return [value.item(), *torch.autograd.grad(value, x)[0].flatten().tolist()]

    def masked(x, t):
        return F.binary_cross_entropy_with_logits(x, t, reduction="none")[1:].mean()

    def saturated(x, t, weight):
        return F.binary_cross_entropy(x.sigmoid(), t, weight)

    for results, expected in (
        (value_and_gradient(masked, [1, 1], [-1, 1]), [0.31326169, 0, -0.26894142]),
        (value_and_gradient(F.margin_ranking_loss, [1, 1], [2, 2], [0, 1]), [0.5, 0, -0.5]),
        (value_and_gradient(F.cross_entropy, [[1, 0, 0]], [[2, 0, 1]])[:1], [2.6543341]),
        (value_and_gradient(F.cosine_embedding_loss, [[0, 0]], [[3, 4]], [1]), [1, -6e5, -8e5]),
        (value_and_gradient(saturated, [-87], [1], [10]), [870, -1e13 * math.exp(-87)]),
    ):
        np.testing.assert_allclose(results, expected, rtol=1e-5)


def test_an_unreduced_margin_drops_nan_as_pytorchs_does():
    scores = tensor([[1, NAN, 0.5]])
    for name, labels in (("multi_margin_loss", [0]), ("multilabel_margin_loss", [[0, -1, -1]])):
        ours, labels = pair(name)[0], torch.tensor(labels)
        assert ours(scores, labels, reduction="none").item() == pytest.approx(0.5 / 3)
        assert ours(scores, labels).isnan()


PAIRWISE = {
    "l1_loss": (),
    "mse_loss": (),
    "huber_loss": (),
    "smooth_l1_loss": (),
    "poisson_nll_loss": (),
    "gaussian_nll_loss": (0.5,),
    "kl_div": (),
    "hinge_embedding_loss": (),
}


@pytest.mark.parametrize("name", PAIRWISE)
def test_a_matrix_of_costs(device, name):
    (ours, theirs), rest = pair(name), PAIRWISE[name]
    column, row = tensor([[0.5], [2], [-1]], device).requires_grad_(), tensor([1, 1, 1], device)
    for target, reduction in (
        (row, "none"),
        (row[None], "none"),
        (row[None], "sum"),
        (row[:2], "mean"),
    ):
        call = (column, target, *rest), {"reduction": reduction}
        torch.testing.assert_close(outcome(ours, *call), outcome(theirs, *call))
    for first, second in ((column, row), (row, column.detach().abs())):
        with pytest.raises(ValueError, match="each prediction with every target"):
            ours(first, second, *rest)


def test_a_missing_axis_gets_pytorchs_warning_or_torchvisions_refusal():
    with pytest.warns(UserWarning, match="target size"):
        F.mse_loss(torch.ones(3, 1), torch.ones(3), reduction="none")
    with pytest.raises(ValueError, match="each prediction with every target"):
        ops.generalized_box_iou_loss(tensor(BOXES)[:, None], tensor(BOXES))


@pytest.mark.parametrize("name", [*PAIRWISE, "binary_cross_entropy_with_logits", "cross_entropy"])
def test_a_sample_that_is_masked_afterwards_has_no_gradient(device, name):
    (ours, theirs), rest = pair(name), PAIRWISE.get(name, ())
    x = tensor(SCORES[:2], device).requires_grad_()
    targets = tensor([[NAN] * 4, [1] * 4], device)
    (gradient,) = torch.autograd.grad(ours(x, targets, *rest, reduction="none")[1:].sum(), x)
    (expected,) = torch.autograd.grad(theirs(x[1:], targets[1:], *rest, reduction="sum"), x)
    torch.testing.assert_close(gradient, expected)


def test_padding_in_a_matrix_of_costs_is_masked_afterwards(device):
    x = tensor([2, 5], device).requires_grad_()
    F.mse_loss(x[:, None], tensor([[NAN, 1]], device), reduction="none").nansum().backward()
    assert x.grad.tolist() == [2, 8]


@pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "smooth_l1_loss", "poisson_nll_loss"])
@pytest.mark.parametrize("shapes", [((3,), ()), ((), (3,))])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_the_dtype_beside_a_tensor_with_no_axes(name, shapes, dtypes):
    args = [torch.ones(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    torch.testing.assert_close(*(f(*args, reduction="none") for f in pair(name)))


@pytest.mark.parametrize("name", ops.__all__)
def test_the_losses_of_torchvision_can_be_scripted(name):
    ours, theirs = pair(name)
    is_focal = name == "sigmoid_focal_loss"
    args = call_of("focal, gamma 2" if is_focal else f"inverted, {name}", "none")[0]
    other = {"alpha": -1.0, "gamma": 1.0} if is_focal else {"eps": 0.25}
    scripted = torchscript().script(ours)
    for options in ({}, other, {"reduction": "mean"}):
        expected = outcome(theirs, args, options)
        torch.testing.assert_close(outcome(scripted, args, options), expected)
    torch.testing.assert_close(outcome(ours, args, other), outcome(theirs, args, other))
    with pytest.raises(torch.jit.Error, match="reduction must be"):
        scripted(*args, reduction="max")


def test_a_module_that_calls_them_can_be_scripted():
    class Detection(torch.nn.Module):
        def forward(self, logits, boxes):
            classes = ops.sigmoid_focal_loss(logits, logits.sigmoid(), reduction="sum")
            return classes + ops.complete_box_iou_loss(boxes, boxes + 1, "mean")

    args = tensor(SCORES), tensor(BOXES)
    torch.testing.assert_close(torchscript().script(Detection())(*args), Detection()(*args))


def assert_refused_alike(ours, theirs):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        theirs()
    with pytest.raises(expected.type) as error:
        ours()
    assert str(error.value) == str(expected.value)


X, W, LABELS = torch.ones(2, 3), torch.ones(4, 3), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ((torch.ones(2, 3, 3), W, torch.ones(3, 2)), {}),
        ((X, W[0], LABELS), {}),
        ((X, W[:, :2], LABELS), {}),
        ((X, W, torch.ones(2, 4)), {"ignore_index": 0}),
        ((X, W, torch.ones(2, 4, dtype=torch.long)), {}),
        ((X, W, LABELS[:1]), {}),
        ((X[0], torch.ones(4, 2, 3), LABELS), {}),
        ((X, W, LABELS), {"linear_bias": torch.ones(3)}),
        ((X, W, LABELS), {"weight": torch.ones(3)}),
        ((X, W, LABELS), {"weight": torch.ones(4, requires_grad=True)}),
        ((X, W, LABELS), {"label_smoothing": 2.0}),
        ((X, W, LABELS), {"reduction": "max"}),
    ],
)
def test_the_linear_loss_refuses_as_pytorchs_does(args, options):
    ours, theirs = pair("linear_cross_entropy")
    assert_refused_alike(lambda: ours(*args, **options), lambda: theirs(*args, **options))


@pytest.mark.parametrize(
    "options", [{"label_smoothing": 2.0}, {"label_smoothing": -0.1}, {"weight": torch.ones(3)}]
)
def test_the_linear_module_refuses_as_pytorchs_does(options):
    pair("linear_cross_entropy")
    assert_refused_alike(
        lambda: nn.LinearCrossEntropyLoss(3, 4, **options),
        lambda: torch.nn.LinearCrossEntropyLoss(3, 4, **options),
    )


def test_the_linear_loss_takes_sequences():
    x, labels = torch.randn(2, 5, 3, requires_grad=True), torch.arange(10).reshape(2, 5) % 4
    weight = torch.randn(4, 3)

    def unfused(x, weight, labels):
        return THEIRS.cross_entropy((x @ weight.T).flatten(0, 1), labels.flatten())

    for order in (1, 2):
        results = (
            outcome(f, (x, weight, labels), {}, order) for f in (F.linear_cross_entropy, unfused)
        )
        torch.testing.assert_close(*results)


def test_the_linear_loss_takes_no_features():
    assert F.linear_cross_entropy(X[:, :0], W[:, :0], LABELS).item() == pytest.approx(math.log(4))


def test_the_linear_loss_takes_a_sharded_weight(mesh):
    sharding = library("torch.distributed.tensor")
    weight = sharding.distribute_tensor(W, mesh, [sharding.Shard(0)])
    assert F.linear_cross_entropy(X, weight, LABELS).item() == pytest.approx(math.log(4))


def scheduled(x, labels, smoothing, gamma):
    logits = x * 2
    focal = ct.sigmoid_focal_loss(logits, 1.0, gamma=gamma, reduction="mean")
    return 3 * F.cross_entropy(logits, labels, label_smoothing=smoothing) + focal


def test_only_a_float_that_changes_keeps_a_loss_out_of_cuda_graphs():
    unsafe = []

    def inspect(graph, _):
        operators = [x.target for x in graph.graph.nodes if "cupyloss" in str(x.target)]
        unsafe.append([torch.Tag.cudagraph_unsafe in x.tags for x in operators])
        return library("functorch.compile").make_boxed_func(graph)

    torch.compiler.reset()
    aot = library("functorch.compile")
    # Inductor's partitioner. In PyTorch 2.9 the default one fails on a float that changes.
    backend = partial(
        aot.aot_module_simplified, partition_fn=aot.min_cut_rematerialization_partition
    )
    compiled = torch.compile(
        scheduled, fullgraph=True, backend=lambda graph, x: backend(graph, x, inspect)
    )
    for gamma in (1.5, 2.5, 3.5):
        compiled(tensor(SCORES).requires_grad_(), torch.arange(4), 0.1, gamma).backward()
    assert unsafe == [[False], [False], [True], [True]]


@pytest.mark.gpu
def test_floats_that_change_at_every_step_under_cuda_graphs(cuda):
    if not library("torch.utils._triton").has_triton():
        pytest.skip("the compiler needs Triton on a GPU")
    torch.compiler.reset()

    def model(x, labels, smoothing, gamma):
        """A float that is also a divisor goes into PyTorch's own arithmetic on the GPU."""
        entropy = ct.log_prob_and_entropy(x, labels, temperature=1 + smoothing)[1]
        focal = ct.sigmoid_focal_loss(x, 1.0, gamma=gamma, reduction="sum", divisor=100 * gamma)
        return 3 * F.cross_entropy(x, labels, label_smoothing=smoothing) + entropy.mean() + focal

    compiled = torch.compile(model, mode="reduce-overhead")
    labels = torch.arange(64, device=cuda) % 10
    for step in range(7):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(64, 10, device=cuda, requires_grad=True)
        args = x, labels, 0.05 + step / 20, 1.5 + step / 7
        torch.testing.assert_close(outcome(compiled, args, {}), outcome(model, args, {}))
    torch.compiler.reset()

"""The drop-in against PyTorch and torchvision themselves, with random arguments."""

import copy
import gc
import inspect
import pickle
import random
import warnings
import weakref

import pytest

from tests.optional import library, torchscript, torchvision_ops

torch = library("torch")
F, nn, ops = (library(f"cupyloss.torch.{name}") for name in ("nn.functional", "nn", "ops"))
THEIRS = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Draw(random.Random):
    def __init__(self, seed, device="cpu", dtype=torch.float64):
        super().__init__(seed)
        self.device, self.dtype, self.generator = device, dtype, torch.Generator().manual_seed(seed)

    def shape(self, *ranks):
        return tuple(
            self.choice([1, 2, 3, 5]) for _ in range(self.choice(ranks or (0, 1, 2, 2, 3)))
        )

    def uniform(self, shape, low=-3, high=3, learns=False):
        values = (
            torch.rand(shape[::-1], generator=self.generator, dtype=torch.float64) * (high - low)
            + low
        )
        values = values.permute(*reversed(range(len(shape)))) if shape else values
        values = values.contiguous() if self.random() < 0.7 else values
        return values.to(self.device, self.dtype).requires_grad_(learns)

    def input(self, shape, *bounds):
        return self.uniform(shape, *bounds, learns=True)

    def target(self, shape, *bounds):
        return self.uniform(shape, *bounds, learns=self.random() < 0.3)

    def integers(self, shape, low, high):
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)

    def signs(self, shape):
        return (2 * self.integers(shape, 0, 2) - 1).to(self.dtype)

    def weight(self, shape):
        return self.uniform(shape, 0.5, 2) if self.random() < 0.5 else None

    def boxes(self, shape):
        return (
            self.uniform((*shape, 4), 0, 1.9) + torch.tensor([0, 0, 2, 2], device=self.device)
        ).requires_grad_()


def regression(d, **options):
    shape = d.shape()
    return (d.input(shape), d.target(shape)), {
        k: d.weight(shape) if k == "weight" else d.choice(v) for k, v in options.items()
    }


def classes(d, soft, **options):
    shape = d.shape(1, 2, 2, 4)
    axis = int(len(shape) > 1)
    options = {k: d.choice(v) for k, v in options.items()} | {
        "weight": d.weight(shape[axis : axis + 1])
    }
    if soft and d.random() < 0.4:
        return (d.input(shape), d.target(shape, 0, 1)), options
    labels = d.integers(shape[:axis] + shape[axis + 1 :], 0, shape[axis])
    ignored = d.choice([-100, 1])
    return (d.input(shape), labels.where(labels != 1, ignored)), options | {"ignore_index": ignored}


def triplets(d, **options):
    shape = d.shape(1, 2, 3)
    return tuple(d.input(shape) for _ in range(3)), {k: d.choice(v) for k, v in options.items()}


def speech(d):
    frames, batch, longest = 9, d.choice([1, 3]), 3
    logs = d.uniform((frames, batch, 5)).float().log_softmax(2) - d.choice([0, 0.5])
    labels, lengths = d.integers((batch, longest), 1, 5), d.integers((batch,), 0, longest + 1)
    if d.random() < 0.5:
        labels = labels[torch.arange(longest, device=d.device) < lengths[:, None]]
    sizes = d.integers((batch,), 6, frames + 1), lengths
    sizes = d.choice([sizes, [x.cpu() for x in sizes], [tuple(x.tolist()) for x in sizes]])
    return (logs.to(d.dtype).requires_grad_(), labels, *sizes), {"zero_infinity": d.random() < 0.5}


CALLS = {
    "mse_loss": lambda d: regression(d, weight=()),
    "l1_loss": lambda d: regression(d, weight=()),
    "huber_loss": lambda d: regression(d, weight=(), delta=(1.0, 2.5)),
    "smooth_l1_loss": lambda d: regression(d, beta=(1.0, 0.0, 2.5)),
    "poisson_nll_loss": lambda d: (
        (d.input(s := d.shape(), 0.1, 2), d.target(s, 0, 5), d.random() < 0.5, d.random() < 0.5),
        {},
    ),
    "gaussian_nll_loss": lambda d: (
        (
            d.input(s := d.shape(1, 2, 3)),
            d.target(s),
            d.choice([0.5, *(d.input(x, 0.1, 2) for x in (s, s[:-1], (*s[:-1], 1)))]),
        ),
        {"full": d.random() < 0.5, "eps": d.choice([1e-6, 0.7])},
    ),
    "binary_cross_entropy": lambda d: (
        (d.input(s := d.shape(), 0.05, 0.95), d.target(s, 0, 1), d.weight(s[-1:])),
        {},
    ),
    "binary_cross_entropy_with_logits": lambda d: (
        (d.input(s := d.shape()), d.target(s, 0, 1), d.weight(s)),
        {"pos_weight": d.weight(s[-1:])},
    ),
    "multilabel_soft_margin_loss": lambda d: (
        (d.input(s := d.shape(1, 2, 3)), d.target(s, 0, 1), d.weight(s[-1:])),
        {},
    ),
    "soft_margin_loss": lambda d: ((d.input(s := d.shape()), d.signs(s)), {}),
    "hinge_embedding_loss": lambda d: (
        (d.input(s := d.shape()), d.signs(s), d.choice([1.0, 2.0])),
        {},
    ),
    "kl_div": lambda d: (
        (d.input(s := d.shape(), -4, 0), d.target(s, 0.1, 1)),
        {"log_target": d.random() < 0.5, "reduction": d.choice(["batchmean", "mean", "none"])},
    ),
    "cross_entropy": lambda d: classes(d, True, label_smoothing=(0.0, 0.2)),
    "nll_loss": lambda d: classes(d, False),
    "multi_margin_loss": lambda d: (
        (
            d.input(s := d.shape(1, 2, 2)),
            d.integers(s[:-1], 0, s[-1]),
            d.choice([1, 2]),
            d.choice([1.0, -0.5, 2.0]),
            d.weight(s[-1:]),
        ),
        {},
    ),
    "multilabel_margin_loss": lambda d: (
        (d.input(s := d.shape(1, 2, 2)), d.integers(s, -1, s[-1])),
        {},
    ),
    "margin_ranking_loss": lambda d: (
        (d.input(s := d.shape()), d.input(s), d.signs(s), d.choice([0, 1.5])),
        {},
    ),
    "cosine_embedding_loss": lambda d: (
        (d.input(s := (*d.shape(0, 1, 1), 4)), d.input(s), d.signs(s[:-1]), d.choice([0, -0.4])),
        {},
    ),
    "triplet_margin_loss": lambda d: triplets(
        d, margin=(1.0, 3.0), p=(2, 1, 3), swap=(False, True)
    ),
    "triplet_margin_with_distance_loss": lambda d: triplets(
        d, swap=(False, True), distance_function=(None, None, lambda a, b: (a - b).abs().sum(-1))
    ),
    "ctc_loss": speech,
    "linear_cross_entropy": lambda d: (
        (
            d.input((*(s := d.shape(0, 1, 1)), 4), -1, 1),
            d.input((6, 4), -1, 1),
            d.integers(s, 0, 6),
        ),
        {
            "linear_bias": d.choice([None, d.input((6,))]),
            "weight": d.weight((6,)),
            "ignore_index": d.choice([None, 2]),
            "label_smoothing": d.choice([0.0, 0.1]),
        },
    ),
    "sigmoid_focal_loss": lambda d: (
        (d.input(s := d.shape()), d.target(s, 0, 1), d.choice([0.25, -1]), d.choice([2, 0.5])),
        {},
    ),
    **dict.fromkeys(ops.__all__[:3], lambda d: ((d.boxes(s := d.shape(1, 2)), d.boxes(s)), {})),
}
every_function = pytest.mark.parametrize("name", CALLS)


def pair(name):
    if name in ops.__all__:
        return getattr(ops, name), getattr(torchvision_ops(), name)
    if not hasattr(THEIRS, name):
        pytest.skip(f"this PyTorch has no {name}")
    return getattr(F, name), getattr(THEIRS, name)


def arguments(name, draw):
    args, kwargs = CALLS[name](draw)
    return args, {"reduction": draw.choice(["none", "sum", "mean"])} | kwargs


def outcome(function, args, kwargs, order=1):
    """The value and the gradients of a function of it, or with `order` 2 those of their squares."""
    wanted = [x for x in (*args, *kwargs.values()) if getattr(x, "requires_grad", False)]
    results = value = (function(*args, **kwargs),)
    for turn in reversed(range(order)):
        total = sum((x + 1).square().sum() for x in results)
        results = torch.autograd.grad(total, wanted, create_graph=turn > 0, materialize_grads=True)
    return *value, *results


def attempt(function, *args, **kwargs):
    """The result, or the error in its place."""
    try:
        return function(*args, **kwargs)
    except (RuntimeError, ValueError, IndexError) as error:
        return error


def test_every_loss_of_pytorch_is_here():
    losses = {
        x
        for x in dir(THEIRS)
        if x.endswith(("loss", "entropy", "logits", "kl_div")) and x[0] != "_"
    }
    assert (
        all(getattr(F, name).__module__ == F.__name__ for name in losses) and losses <= CALLS.keys()
    )
    modules = set(torch.nn.modules.loss.__all__) - {"NLLLoss2d"}
    assert all(getattr(nn, name).__module__ == nn.__name__ for name in modules)
    assert (F.relu, F.linear, nn.Linear, nn.init, nn.functional) == (
        THEIRS.relu,
        THEIRS.linear,
        torch.nn.Linear,
        torch.nn.init,
        F,
    )


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@every_function
def test_signatures(name):
    assert parameters(pair(name)[0]) == parameters(pair(name)[1])


@every_function
def test_values_and_gradients(device, name):
    (ours, theirs), served = pair(name), 0
    for seed in range(40 if device == "cpu" else 6):
        call = arguments(name, Draw(seed, device))
        try:
            expected = outcome(theirs, *call)
        except (RuntimeError, ValueError, IndexError):
            continue
        results = outcome(ours, *call)
        # Where every label is ignored, the mean is NaN, and its gradient is 0 here.
        count = 1 if expected[0].isnan().any() else None
        torch.testing.assert_close(
            results[:count], expected[:count], equal_nan=True, rtol=1e-7, atol=1e-7
        )
        served += results[0].grad_fn.name() in ("LossBackward", "LinearHeadBackward")
    assert served >= (10 if device == "cpu" else 1)


@every_function
@pytest.mark.parametrize("autocast", [False, True])
def test_result_dtypes(device, name, autocast):
    """PyTorch has no bfloat16 kernels for a few losses. Those keep the input's dtype, or are
    widened by autocast as other losses are."""
    (ours, theirs), compared = pair(name), 0
    for seed in range(30 if device == "cpu" else 3):
        args, kwargs = arguments(name, Draw(seed, device, torch.bfloat16))
        if seed % 3 == 2 and args[1].is_floating_point():
            args = (args[0], args[1].float(), *args[2:])
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            expected, result = attempt(theirs, *args, **kwargs), attempt(ours, *args, **kwargs)
        if not isinstance(expected, Exception):
            assert not isinstance(result, Exception), (seed, kwargs, result)
            assert result.dtype == expected.dtype, (seed, kwargs)
            compared += 1
        elif "not implemented for" in str(expected) and not isinstance(result, Exception):
            assert result.dtype == (torch.float32 if autocast else torch.bfloat16), (seed, kwargs)
            compared += 1
    # A GPU's autocast refuses the cross-entropy of probabilities.
    is_banned = (name, device, autocast) == ("binary_cross_entropy", "cuda", True)
    assert is_banned or compared >= (10 if device == "cpu" else 1)


PYTORCH_LACKS = {
    name: {"second", "jvp"} for name in ("multi_margin_loss", "multilabel_margin_loss", "ctc_loss")
}


@every_function
def test_second_derivatives_and_transforms(name):
    (ours, theirs), compared = pair(name), set()

    def transformed(function, mapped, first, *rest, **kwargs):
        def total(x):
            return function(x, *rest, **kwargs).sum()

        x = first.detach()
        return {
            "second": lambda: outcome(function, (first, *rest), kwargs, order=2),
            "grad": lambda: torch.func.grad(total)(x),
            "jvp": lambda: torch.func.jvp(total, (x,), (x,)),
            "vmap": lambda: mapped(total)(torch.stack([x, x / 2])),
            "batched": lambda: torch.autograd.functional.jacobian(total, x, vectorize=True),
        }

    def looped(function):
        # torchvision's box losses cannot be mapped, but ours can.
        return lambda xs: torch.stack(list(map(function, xs)))

    for seed in range(3):
        args, kwargs = arguments(name, Draw(seed))
        own = transformed(ours, torch.vmap, *args, **kwargs)
        for how, run in transformed(theirs, looped, *args, **kwargs).items():
            if isinstance(expected := attempt(run), Exception):
                # What PyTorch cannot differentiate must not come out as a silent 0. A layout that
                # its kernel refuses is no such case.
                if "must be contiguous" not in str(expected):
                    assert type(attempt(own[how])) is type(expected), (seed, how, expected)
                continue
            torch.testing.assert_close(
                own[how](), expected, equal_nan=True, msg=lambda text, how=how: f"{how}: {text}"
            )
            compared.add(how)
    assert own.keys() - compared == PYTORCH_LACKS.get(name, set())


@every_function
def test_compiles_into_one_graph(device, name):
    function = getattr(ops if name in ops.__all__ else F, name)
    # PyTorch reads the variances and the lengths.
    is_whole = name not in ("gaussian_nll_loss", "ctc_loss")
    for seed in range(4):
        torch.compiler.reset()
        compiled = torch.compile(function, fullgraph=is_whole, backend="aot_eager")
        call = arguments(name, Draw(seed, device))
        # PyTorch's compiled margin of a single sample has one more axis.
        results, expected = ([x.squeeze() for x in outcome(f, *call)] for f in (compiled, function))
        torch.testing.assert_close(results, expected, equal_nan=True)


class Subclass(torch.Tensor):
    """As MONAI's `MetaTensor` is."""


@every_function
def test_a_subclass_gets_the_same_result(name):
    function = getattr(ops if name in ops.__all__ else F, name)

    def on_subclass(first, *rest, **kwargs):
        return function(first.as_subclass(Subclass), *rest, **kwargs).as_subclass(torch.Tensor)

    for seed in range(6):
        call = arguments(name, Draw(seed))
        if not isinstance(expected := attempt(outcome, function, *call), Exception):
            torch.testing.assert_close(outcome(on_subclass, *call), expected, equal_nan=True)


@pytest.mark.parametrize("size_average", [None, False, True])
@pytest.mark.parametrize("reduce", [None, False, True])
def test_the_deprecated_flags_of_a_weighted_loss(size_average, reduce):
    x, weight = torch.tensor([1.0, -2]), torch.tensor([3.0, 4])
    args = x, 3 * x, size_average, reduce, "sum", weight
    torch.testing.assert_close(F.l1_loss(*args), THEIRS.l1_loss(*args))
    with pytest.raises(ValueError, match="weight must have"):
        F.l1_loss(*args[:-1], weight[:1])


MODULES = {
    "CrossEntropyLoss": ("cross_entropy", {"label_smoothing": 0.1}),
    "BCEWithLogitsLoss": (
        "binary_cross_entropy_with_logits",
        {"weight": torch.tensor(2.0), "pos_weight": torch.tensor(3.0)},
    ),
    "BCELoss": ("binary_cross_entropy", {"weight": torch.tensor(2.0)}),
    "MSELoss": ("mse_loss", {}),
    "L1Loss": ("l1_loss", {}),
    "HuberLoss": ("huber_loss", {"delta": 2.0}),
    "SmoothL1Loss": ("smooth_l1_loss", {"beta": 2.0}),
    "PoissonNLLLoss": ("poisson_nll_loss", {"log_input": False, "full": True, "eps": 0.1}),
    "GaussianNLLLoss": ("gaussian_nll_loss", {"full": True, "eps": 0.9}),
    "MultiLabelSoftMarginLoss": ("multilabel_soft_margin_loss", {"weight": torch.tensor(2.0)}),
    "SoftMarginLoss": ("soft_margin_loss", {}),
    "HingeEmbeddingLoss": ("hinge_embedding_loss", {"margin": 2.0}),
    "KLDivLoss": ("kl_div", {"log_target": True}),
    "NLLLoss": ("nll_loss", {"ignore_index": -100}),
    "MultiMarginLoss": ("multi_margin_loss", {"p": 2, "margin": 2.0}),
    "MultiLabelMarginLoss": ("multilabel_margin_loss", {}),
    "MarginRankingLoss": ("margin_ranking_loss", {"margin": 2.0}),
    "CosineEmbeddingLoss": ("cosine_embedding_loss", {"margin": -0.5}),
    "TripletMarginLoss": ("triplet_margin_loss", {"margin": 4.0, "p": 3, "eps": 0.1, "swap": True}),
    "TripletMarginWithDistanceLoss": (
        "triplet_margin_with_distance_loss",
        {"margin": 4.0, "swap": True},
    ),
    "CTCLoss": ("ctc_loss", {"zero_infinity": True}),
}


@pytest.mark.parametrize("name", MODULES)
def test_modules(name):
    function, options = MODULES[name]
    ours, theirs = (getattr(x, name)(**options, reduction="sum").double() for x in (nn, torch.nn))
    assert isinstance(ours, type(theirs)) and parameters(ours.forward) == parameters(theirs.forward)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    args = CALLS[function](Draw(5))[0][: len(parameters(theirs.forward))]
    for own in (ours, pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        torch.testing.assert_close(outcome(own, args, {}), outcome(theirs, args, {}))


def test_the_linear_module():
    pair("linear_cross_entropy")
    options = {"bias": True, "weight": torch.arange(6.0), "ignore_index": 2, "label_smoothing": 0.1}
    ours, theirs = (x.LinearCrossEntropyLoss(4, 6, **options) for x in (nn, torch.nn))
    assert parameters(type(ours)) == parameters(type(theirs))
    ours.load_state_dict(theirs.state_dict())
    args = torch.randn(5, 4, requires_grad=True), torch.arange(5)
    torch.testing.assert_close(outcome(ours, args, {}), outcome(theirs, args, {}))


@pytest.mark.parametrize(
    "make",
    [
        lambda module, _: torchscript().script(module),
        lambda module, _: torch.fx.symbolic_trace(module),
        lambda module, args: torchscript().trace(module, args),
    ],
    ids=["script", "fx", "trace"],
)
def test_scripting_and_symbolic_tracing_get_pytorchs_function(make):
    args = torch.randn(5, 4), torch.arange(5) % 4
    module = nn.CrossEntropyLoss(label_smoothing=0.1)
    made = make(module, args)
    torch.testing.assert_close(made(-args[0], args[1]), module(-args[0], args[1]))


def test_the_class_axis_is_the_second():
    logits, labels = torch.randn(2, 8, 8, 8), torch.randint(8, (2, 8, 8))
    torch.testing.assert_close(
        F.cross_entropy(logits, labels), THEIRS.cross_entropy(logits, labels)
    )


def test_pytorch_gets_what_is_not_served():
    x, labels = torch.randn(5, 4), torch.arange(5) % 4
    assert F.cross_entropy(x.to("meta"), labels.to("meta")).is_meta
    with warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close(F.mse_loss(x, 2 * x, False), x.square().sum())
        torch.testing.assert_close(F.mse_loss(x[:, :1], x), THEIRS.mse_loss(x[:, :1], x))
    with pytest.raises(ValueError, match="batch_size"):
        F.cross_entropy(x, labels[:3])
    with pytest.raises(ValueError, match="not a valid value"):
        F.l1_loss(x, x, reduction="max")
    assert ops.generalized_box_iou_loss(x[:0], x[:0], "mean") == 0


def test_limits_and_masks_where_pytorch_gives_nan():
    x = torch.tensor([[0.0, -torch.inf]])
    assert F.cross_entropy(x, torch.tensor([[1.0, 0]])) == 0
    assert F.binary_cross_entropy_with_logits(x, torch.ones_like(x), torch.tensor([0.0, 0])) == 0


@every_function
def test_a_loss_does_not_keep_its_input_after_the_backward_pass(name):
    args, kwargs = arguments(name, Draw(1))
    first = args[0] * 1
    loss, alive = (
        getattr(ops if name in ops.__all__ else F, name)(first, *args[1:], **kwargs),
        weakref.ref(first),
    )
    loss.sum().backward()
    del first
    gc.collect()
    assert alive() is None

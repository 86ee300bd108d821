"""`cupyloss.torch`, against finite differences and PyTorch's own losses."""

import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest

import cupyloss as cl
from tests import test_ctc, test_dice
from tests.arrays import F64
from tests.losses import LOSSES
from tests.optional import library
from tests.problems import FUSED, leaves

torch = library("torch")
ct = library("cupyloss.torch")
F = torch.nn.functional
make_fx = library("torch.fx.experimental.proxy_tensor").make_fx


def normal(*shape, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(sum(shape) + len(shape))
    return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()


def soft(*shape):
    return normal(*shape).detach().cos().abs().mul(0.9).requires_grad_()


LABELS = torch.tensor([2, 0, 3, 1, 2])
CALLS = {
    "sigmoid_focal_loss": lambda: ((normal(5, 4), soft(4)), {"gamma": 1.5, "divisor": 3}),
    "binary_cross_entropy_with_logits": lambda: ((normal(5, 4), soft(5, 1)), {"pos_weight": 2.0}),
    "sparse_softmax_cross_entropy": lambda: (
        (normal(4, 5), LABELS),
        {"axis": 0, "weight": [1, 2, 0.1, 3], "ignore_index": 1, "label_smoothing": 0.1},
    ),
    "multi_margin_loss": lambda: ((normal(5, 4), LABELS), {"p": 2, "sample_weight": LABELS + 1}),
    "triplet_margin_loss": lambda: (
        (normal(3, 1, 4), normal(3, 2, 4), normal(1, 2, 4).detach().cos().requires_grad_()),
        {"swap": True, "divisor": torch.tensor(2.0)},
    ),
}
every_loss = pytest.mark.parametrize("name", CALLS)
every_reduction = pytest.mark.parametrize("reduction", ["none", "mean"])


def value_and_gradients(function, *inputs, **options):
    value = function(*inputs, **options)
    upstream = normal(*value.shape, dtype=value.dtype, device=value.device).detach()
    wanted = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    return value, *torch.autograd.grad(value, wanted, upstream)


def test_importing_cupyloss_imports_no_adapter():
    names = {"torch", "dask", "xgboost", "lightgbm", "cupyloss.boosting", "cupyloss._dask"}
    code = f"import sys, cupyloss; assert not {names} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_loss_is_there_with_its_signature_and_docstring():
    losses = [name for name in cl.__all__ if isinstance(getattr(cl, name), cl.Loss)]
    assert sorted(ct.__all__) == sorted([*losses, "getitem", "wrap"])
    for name in losses:
        ours, theirs = getattr(ct, name), getattr(cl, name)
        expected = {p.name: p.default for p in inspect.signature(theirs).parameters.values()}
        del expected["out"], expected["workspace"]
        own = {p.name: p.default for p in inspect.signature(ours).parameters.values()}
        assert own.pop("process_group", None) is None and own == expected
        assert ours.__doc__.splitlines()[0] == theirs.__doc__.splitlines()[0]
        assert "workspace" not in ours.__doc__
        assert pickle.loads(pickle.dumps(ours)) is ours


@every_loss
@every_reduction
def test_values_and_gradcheck(name, reduction):
    inputs, options = CALLS[name]()
    options["reduction"] = reduction
    expected = getattr(cl, name)(*(x.detach() for x in inputs), **options)
    np.testing.assert_array_equal(getattr(ct, name)(*inputs, **options).detach(), expected)
    assert torch.autograd.gradcheck(lambda *xs: getattr(ct, name)(*xs, **options), inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_dtypes_and_layouts_follow_the_input(dtype):
    x = normal(4, 5, dtype=dtype).T
    value, gradient = value_and_gradients(
        ct.sparse_softmax_cross_entropy, x, LABELS, reduction="sum"
    )
    expected = value_and_gradients(F.cross_entropy, x.float(), LABELS, reduction="sum")
    torch.testing.assert_close((value, gradient), (expected[0], expected[1].to(dtype)))
    assert gradient.stride() == x.stride()
    assert ct.sparse_softmax_cross_entropy(x, LABELS).dtype == dtype


def test_an_empty_batch_has_a_nan_mean_and_an_empty_gradient():
    value, gradient = value_and_gradients(ct.multi_margin_loss, normal(0, 3), LABELS[:0])
    assert value.isnan()
    assert gradient.shape == (0, 3)


def test_a_single_label_may_be_a_number():
    x = normal(4)
    assert ct.multi_margin_loss(x, 2) == ct.multi_margin_loss(x, torch.tensor(2))


def test_autocast():
    def step(function, weight):
        with torch.autocast("cpu", torch.bfloat16):
            logits = normal(5, 3, dtype=torch.float32) @ weight
            return function(logits, LABELS, reduction="mean")

    weight = normal(3, 4, dtype=torch.float32)
    ours = value_and_gradients(step, ct.sparse_softmax_cross_entropy, weight)
    torch.testing.assert_close(ours, value_and_gradients(step, F.cross_entropy, weight))


@every_loss
def test_compiles_into_one_graph(name):
    inputs, options = CALLS[name]()

    def model(first, *others):
        return getattr(ct, name)(2 * first, *others, **options).sin()

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    expected = value_and_gradients(model, *inputs)
    torch.testing.assert_close(value_and_gradients(compiled, *inputs), expected)


def embedding_model(table, rows, labels):
    logits = ct.getitem(table, (rows, slice(1, None)))
    return ct.sparse_softmax_cross_entropy(logits, labels, reduction="mean")


def test_one_compiled_graph_serves_every_batch_size():
    compiled = torch.compile(embedding_model, fullgraph=True, dynamic=True, backend="aot_eager")
    for count, stance in ((5, "default"), (3, "fail_on_recompile")):
        inputs = (normal(7, 6), LABELS[:count].clone(), LABELS[:count].clone())
        with torch.compiler.set_stance(stance):
            results = value_and_gradients(compiled, *inputs)
        torch.testing.assert_close(results, value_and_gradients(embedding_model, *inputs))


def test_inductor():
    def model(x, labels):
        return ct.sparse_softmax_cross_entropy(x.T, labels, label_smoothing=0.1, reduction="mean")

    inputs = (normal(4, 5), LABELS)
    results = value_and_gradients(torch.compile(model, fullgraph=True), *inputs)
    torch.testing.assert_close(results, value_and_gradients(model, *inputs))


def test_meta_tensors_give_shapes():
    x = normal(5, 4, device="meta")
    value, gradient = value_and_gradients(ct.sparse_softmax_cross_entropy, x, LABELS)
    assert (value.shape, gradient.shape, value.is_meta) == ((5,), (5, 4), True)


@pytest.mark.parametrize("name", [*CALLS, "getitem"])
def test_a_second_derivative_is_refused(name):
    if name == "getitem":
        x = normal(4, 3)
        value = ct.getitem(x, LABELS).square()
    else:
        (x, *others), options = CALLS[name]()
        value = getattr(ct, name)(x, *others, **options)
    (gradient,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=f"{name} has no second derivative"):
        (gradient.square().sum() + x.sum()).backward()


def test_torch_func_is_refused_by_the_name_that_was_called():
    def log_probabilities(logits):
        return ct.log_prob_and_entropy(logits, torch.tensor([[0, 1]]))[0].sum()

    with pytest.raises(RuntimeError, match=r"torch\.log_prob_and_entropy works neither.*backward"):
        torch.func.grad(log_probabilities)(normal(1, 3))


def test_changing_an_input_before_backward_is_noticed():
    labels = LABELS.clone()
    value = ct.multi_margin_loss(normal(5, 4), labels)
    labels.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"scores": np.zeros((5, 4))}, TypeError, "scores must be a tensor"),
        ({"scores": torch.zeros(5, 4, dtype=torch.complex64)}, TypeError, "scores must be a dense"),
        ({"scores": torch.zeros(5, 4).to_sparse()}, TypeError, "scores must be a dense"),
        ({"labels": LABELS[:3]}, ValueError, r"labels must have shape \(5,\)"),
        ({"labels": LABELS + 1}, IndexError, "4 classes"),
        ({"labels": LABELS.to("meta")}, TypeError, "labels is on meta"),
        ({"axis": 2, "reduction": "none"}, ValueError, "axis must be in"),
        ({"reduction": "max"}, ValueError, "reduction"),
        ({"weight": normal(4)}, ValueError, "weight requires a gradient"),
        ({"out": torch.zeros(())}, TypeError, "unexpected keyword argument 'out'"),
    ],
)
def test_mistakes_are_named(change, error, words):
    with pytest.raises(error, match=words):
        ct.multi_margin_loss(**{"scores": normal(5, 4), "labels": LABELS, **change})


@pytest.mark.parametrize("name", [*LOSSES, "dice_loss", "ctc_loss"])
def test_every_loss_gives_what_the_core_does(device, name):
    if name in LOSSES:
        loss = LOSSES[name]
        problem = loss.draw((5, 4), F64, wrt=loss.gradients)
    else:
        problem = (
            test_dice.draw((2, 3, 8), F64)
            if name == "dice_loss"
            else test_ctc.draw(9, 3, 4, 3, F64)
        )
    wrt = problem.options.get("wrt", ("logits",))
    inputs = [
        torch.tensor(x, device=device, requires_grad=k in wrt) for k, x in problem.inputs.items()
    ]
    values = leaves(getattr(ct, name)(*inputs))
    total, wanted = sum(x.sum() for x in values), [x for x in inputs if x.requires_grad]
    for _ in range(2):
        results = (*values, *torch.autograd.grad(total, wanted, retain_graph=True))
        for result, expected in zip(results, leaves(problem.call(FUSED)), strict=True):
            np.testing.assert_allclose(result.detach().cpu(), expected, rtol=1e-10, atol=1e-14)
    for tensor, array in zip(inputs, problem.inputs.values(), strict=True):
        np.testing.assert_array_equal(tensor.detach().cpu(), array)


def summed_entropy(x):
    return ct.sparse_softmax_cross_entropy(x, torch.zeros(1, dtype=torch.long), reduction="sum")


TRANSFORMS = {
    "jacfwd": lambda x: torch.func.jacfwd(summed_entropy)(x),
    "jvp": lambda x: (
        torch.func.jvp(summed_entropy, (x,), (torch.eye(2)[:1],))[1] * torch.tensor([[1, -1]])
    ),
    "grad": lambda x: torch.func.grad(summed_entropy)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("compiles", [False, True])
def test_a_transform_is_an_error_and_never_a_zero(transform, compiles):
    torch.compiler.reset()
    function = TRANSFORMS[transform]
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        (torch.compile(function, backend="aot_eager") if compiles else function)(torch.zeros(1, 2))


@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: make_fx(f)(x),
        lambda f, x: make_fx(f, pre_dispatch=True)(x),
        lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
        lambda f, x: torch.export.export(
            type("Net", (torch.nn.Module,), {"forward": lambda _, x: f(x)})(), (x,)
        ).module(),
    ],
    ids=["make_fx", "pre-dispatch", "symbolic", "export"],
)
def test_a_traced_graph_computes_the_loss_of_new_data(trace):
    graph = trace(summed_entropy, torch.ones(1, 2).cumsum(1))
    torch.testing.assert_close(graph(torch.zeros(1, 2)), torch.tensor(0.6931472))


def test_tensors_whose_values_are_not_in_their_memory(device):
    x = normal(5, device=device)
    ct.sigmoid_focal_loss(x, torch.ones_like(x)).sgn().sum().backward()
    assert x.grad.tolist() == [0] * 5
    lazy = torch.complex(x, x).conj().imag
    assert lazy.is_neg() and ct.mse_loss(lazy, -x) == 0


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="masked array"):
        ct.sigmoid_focal_loss(normal(2), np.ma.array([1.0, 0], mask=[0, 1]))


def test_an_unreduced_loss_is_float32_under_autocast():
    logits = normal(5, 4, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        losses = ct.sparse_softmax_cross_entropy(logits, LABELS)
    torch.testing.assert_close(losses, F.cross_entropy(logits.float(), LABELS, reduction="none"))


def test_floats_that_change_at_every_step_compile_no_further_graphs():
    def step(x, divisor, gamma):
        return ct.sigmoid_focal_loss(x, 1.0, gamma=gamma, divisor=divisor, reduction="sum")

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for turn in range(12):
        inputs = normal(5), 2.5 + turn, 1.5 + turn / 7
        # PyTorch takes any float for a constant until it has seen it change.
        with torch.compiler.set_stance("default" if turn < 2 else "fail_on_recompile"):
            results = value_and_gradients(compiled, *inputs)
        torch.testing.assert_close(results, value_and_gradients(step, *inputs))


def test_a_divisor_may_have_axes_of_length_1():
    x = normal(5, 4)
    assert ct.multi_margin_loss(x, LABELS, divisor=torch.tensor([[7]])) == ct.multi_margin_loss(
        x, LABELS, divisor=7
    )


def test_a_hook_may_lay_out_the_saved_tensors_anew(device):
    x = normal(4, 5, device=device).T
    expected = value_and_gradients(ct.sparse_softmax_cross_entropy, x, LABELS)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        torch.testing.assert_close(
            value_and_gradients(ct.sparse_softmax_cross_entropy, x, LABELS), expected
        )


ROWS, MASK = torch.tensor([[1, -1, 1], [0, 1, 1]]), torch.tensor([True, False, True])
INDICES = [
    ROWS,
    np.s_[[0, 0, 2], ::2],
    np.s_[[], 1],
    np.s_[1:, np.int64(0), None],
    np.s_[..., MASK],
    np.s_[:, MASK[:, None] & MASK],
    np.s_[:, ROWS, :, [2, 2, 0]],
    np.s_[:, True, ROWS],
    # From here on PyTorch orders the axes in one way and NumPy in another.
    np.s_[0, :, ROWS],
    np.s_[torch.tensor(1), None, ..., ROWS[0]],
    np.s_[:, ROWS, :, 1],
    np.s_[:, ROWS, ..., ROWS, 0],
    np.s_[2, :, MASK],
    np.uint8(2),
    [[0, 1], [2, 1]],
    [torch.tensor(0), torch.tensor(2)],
    np.array([0, 1, 1], np.int16),
    np.s_[np.uint8(1), np.array([0, 1, 1], np.uint8)],
]


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence", "ignore:indexing with dtype")
@pytest.mark.parametrize("index", INDICES, ids=map(str, range(len(INDICES))))
def test_getitem_is_pytorchs_indexing(index):
    x = normal(3, 3, 3, 3)
    expected = value_and_gradients(lambda x: x[index], x)
    torch.testing.assert_close(value_and_gradients(ct.getitem, x, index), expected)


def test_getitem_passes_gradcheck_and_its_result_may_be_changed_in_place():
    assert torch.autograd.gradcheck(lambda x: ct.getitem(x, ROWS).mul_(2), normal(3, 2))


def test_getitem_sums_bfloat16_in_float32():
    x = normal(2, dtype=torch.bfloat16)
    ct.getitem(x, torch.zeros(1024, dtype=torch.int32)).sum().backward()
    assert x.grad.tolist() == [1024, 0]


def moved(value, device):
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().to(device).requires_grad_(value.requires_grad)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence", "ignore:indexing with dtype")
def test_getitem_on_the_gpu_is_pytorchs_indexing(cuda):
    x = normal(3, 3, 3, 3)
    for index in (*INDICES, np.s_[..., ~MASK], np.s_[:, MASK & False], np.s_[False, :, []]):
        expected = value_and_gradients(lambda x, index=index: x[index], x)
        for deterministic in (True, False, True):
            results = value_and_gradients(
                ct.getitem, moved(x, cuda), index, deterministic=deterministic
            )
            torch.testing.assert_close(results, expected, check_device=False)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_plain_subclass_is_served_in_each_of_its_layouts(request, device):
    if device == "cuda":
        request.getfixturevalue("cuda")
    rows = LABELS.to(device).as_subclass(Tagged)
    for shape in ((7, 6), (9, 40)):
        table = normal(*shape, device=device)
        expected = value_and_gradients(embedding_model, table, *[LABELS.to(device)] * 2)
        results = value_and_gradients(embedding_model, table, rows, rows)
        torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("name", ["dice_loss", "linear_cross_entropy"])
def test_monais_tensors_are_served(name):
    tagged = library("monai.data").MetaTensor
    inputs = (
        (normal(5, 4, 1), LABELS[:, None])
        if "dice" in name
        else (normal(5, 3), normal(4, 3), LABELS)
    )
    expected = value_and_gradients(getattr(ct, name), *inputs)
    results = value_and_gradients(lambda *xs: getattr(ct, name)(*map(tagged, xs)), *inputs)
    torch.testing.assert_close(results, expected)


def embedding_inputs(device, dtype=torch.bfloat16):
    rows = torch.arange(4096, device=device) % 7
    return normal(9, 65, dtype=dtype, device=device), rows, rows * 3


@pytest.mark.gpu
@every_loss
def test_the_gpu_gives_what_the_cpu_does(cuda, name):
    inputs, options = CALLS[name]()
    options["reduction"] = "mean"
    expected = value_and_gradients(getattr(ct, name), *inputs, **options)
    options = {key: moved(value, cuda) for key, value in options.items()}
    results = value_and_gradients(getattr(ct, name), *(moved(x, cuda) for x in inputs), **options)
    assert all(result.is_cuda for result in results)
    torch.testing.assert_close(results, expected, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["sparse_softmax_cross_entropy", "softmax_js_div", "multi_margin_loss"]
)
def test_long_rows_whose_sums_are_kept_for_the_backward_pass(cuda, name):
    x = normal(1100, 5003, dtype=torch.float32, device=cuda)
    other = x.detach().cos() if "js" in name else torch.arange(1100, device=cuda)
    value, function = getattr(ct, name)(x, other, reduction="mean"), getattr(cl, name)
    expected = function.value_and_grad(x.detach(), other, reduction="mean")
    for _ in range(2):
        results = (value, *torch.autograd.grad(value, x, retain_graph=True))
        torch.testing.assert_close(
            results, tuple(map(torch.from_dlpack, expected)), rtol=1e-5, atol=1e-10
        )


@pytest.mark.gpu
def test_labels_and_targets_from_the_host_are_checked(cuda):
    logits = normal(2, 3, device=cuda)
    for labels in ([0, 3], torch.tensor([0, 3])):
        with pytest.raises(IndexError, match=r"labels\[1\] is 3"):
            ct.sparse_softmax_cross_entropy(logits, labels)
    with pytest.raises(ValueError, match="targets is -1"):
        ct.binary_cross_entropy_with_logits(logits, -1.0)


@pytest.mark.gpu
def test_bfloat16_on_a_side_stream_and_in_pytorchs_memory(gpu, cuda):
    expected = value_and_gradients(embedding_model, *embedding_inputs("cpu"))
    pool = gpu.cupy.cuda.MemoryPool()
    with torch.cuda.stream(torch.cuda.Stream()), gpu.cupy.cuda.using_allocator(pool.malloc):
        table, rows, labels = embedding_inputs(cuda)
        upstream, late = normal(dtype=torch.float32, device=cuda).detach(), torch.zeros_like(labels)
        # Once all is compiled, a kernel on another stream would run before the labels arrive.
        for cycles in (1, 50_000_000):
            late.zero_()
            torch.cuda._sleep(cycles)
            value = embedding_model(table, rows, late.copy_(labels))
            results = (value, *torch.autograd.grad(value, table, upstream))
        torch.testing.assert_close(results, expected, check_device=False, rtol=0.02, atol=1e-5)
    assert pool.total_bytes() == 0
    assert gpu.cupy.cuda.get_current_stream().ptr == 0


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_data(cuda):
    def step():
        value = embedding_model(table, rows, labels)
        return value.detach(), *torch.autograd.grad(value, table)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        table, rows, labels = embedding_inputs(cuda)
        step()
        with torch.cuda.graph(graph, stream=stream):
            results = step()
        labels.add_(1)
        graph.replay()
        torch.testing.assert_close(results, step(), rtol=0, atol=0)


@pytest.mark.gpu
def test_compiled_under_autocast_on_the_gpu(cuda):
    def model(table, rows, labels):
        with torch.autocast("cuda", torch.bfloat16):
            return embedding_model(table @ torch.eye(65, device=cuda), rows, labels)

    inputs = embedding_inputs(cuda, torch.float32)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    expected = value_and_gradients(model, *inputs)
    torch.testing.assert_close(value_and_gradients(compiled, *inputs), expected)

"""`cupyloss.jax`, against the plain functions, and under JAX's transformations against optax."""

import inspect
import os
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import cupyloss as cl
from tests.losses import LOSSES
from tests.operators import Random
from tests.optional import library

# By default JAX takes most of a GPU's memory for good.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax, optax, cj = map(library, ("jax", "optax", "cupyloss.jax"))
jnp = jax.numpy
close = partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-6)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], autouse=True)
def platform(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
        if jax.default_backend() != "gpu":
            pytest.skip("this JAX has no GPU support")
    with jax.default_device(jax.devices(request.param)[0]), jax.default_matmul_precision("highest"):
        yield request.param


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def integers(end, *shape):
    return np.random.default_rng(shape).integers(1, end, shape, np.int32)


def same(actual, expected, **tolerances):
    for own, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert own.shape == np.shape(other)
        close(np.asarray(own, float), np.asarray(other, float), **tolerances)


LOGITS, LABELS = normal(6, 11), integers(11, 6)
LAYER = {"hidden": normal(6, 8), "linear_weight": normal(11, 8)}
TEACHER = {"teacher_hidden": normal(6, 5), "teacher_weight": normal(11, 5)}
TEXT = {"labels": integers(5, 2, 3), "input_lengths": [7, 6], "label_lengths": [3, 2]}
TEXT = {name: np.asarray(x, np.int32) for name, x in TEXT.items()}
OTHERS = {
    "ctc_loss": {"logits": normal(7, 2, 5), **TEXT},
    "rnnt_loss": {"logits": normal(2, 7, 4, 5), **TEXT},
    "dice_loss": {"logits": normal(2, 3, 4, 5), "targets": np.float32(normal(2, 3, 4, 5) > 0.3)},
    "ssim_loss": dict(zip(("images", "targets"), abs(normal(2, 2, 12, 13)), strict=True)),
    "linear_cross_entropy": LAYER | {"labels": LABELS, "linear_bias": normal(11)},
    "linear_log_prob_and_entropy": LAYER | {"labels": LABELS},
    "linear_kl_div": LAYER | TEACHER,
    "linear_js_div": LAYER | TEACHER,
    "linear_rnnt_loss": {"hidden": normal(2, 7, 4, 8), "linear_weight": normal(5, 8), **TEXT},
}
NAMES = [name for name in cl.__all__ if isinstance(getattr(cl, name), cl.Loss)]


def check(loss, arrays, **options):
    """Compare the values and all gradients, for upstream gradients that are not 1."""
    spec, function = loss._spec, cj.wrap(loss)
    floats = {name: x for name, x in arrays.items() if x.dtype.kind == "f"}
    wrt = [x for x in floats if x in spec.inputs and spec.inputs[x].direction.name != "CONSTANT"]
    expected = loss(**arrays, **options)
    values = jax.tree.leaves(expected)[: len(spec.values)]
    upstreams = [1.5 + normal(*np.shape(x)) for x in values]

    def total(varied, arrays):
        results = function(**arrays | varied, **options)
        return sum(map(jnp.vdot, jax.tree.leaves(results), upstreams)), results

    gradients, actual = jax.jit(jax.grad(total, has_aux=True))({x: arrays[x] for x in wrt}, arrays)
    same(actual, expected)
    upstream = upstreams if upstreams[1:] else upstreams[0]
    same([gradients[x] for x in wrt], loss.backward(upstream, **arrays, **options, wrt=wrt))


def arrays_of(name):
    if name in OTHERS:
        return OTHERS[name]
    return LOSSES[name].draw((3, LOSSES[name].length or 5)).inputs


@pytest.mark.parametrize("name", NAMES)
def test_every_loss_has_its_options_its_value_and_its_gradients(name):
    loss, own = getattr(cl, name), getattr(cj, name)
    parameters = [x for x in inspect.signature(loss).parameters if x not in ("out", "workspace")]
    assert list(inspect.signature(own).parameters) == parameters
    assert pickle.loads(pickle.dumps(own)) is own is cj.wrap(loss)
    check(loss, arrays_of(name), **loss._spec.stand_ins)


@pytest.mark.parametrize(
    "name", ["mse_loss", "ctc_loss", "dice_loss", "linear_cross_entropy", "linear_rnnt_loss"]
)
def test_an_unreduced_loss_with_traced_weights_and_divisor(name):
    loss, arrays = getattr(cl, name), arrays_of(name)
    weights = np.maximum(normal(*loss(**arrays, reduction="none").shape) + 0.5, 0)
    factors = {"sample_weight": weights, "divisor": np.array(3, np.int32)}
    check(loss, arrays | factors, reduction="none")


def test_heads_in_blocks_with_ignored_tokens_several_ids_and_an_argmax():
    layer = {"hidden": normal(300, 16), "linear_weight": normal(3000, 16) / 4}
    labels = integers(3000, 300, 3)
    labels[::3] = -100
    options = (ignored := {"ignore_index": -100}) | {"return_argmax": True}
    check(cl.linear_cross_entropy, layer | {"labels": labels[:, 0]}, max_memory=2**22, **ignored)
    check(cl.linear_log_prob_and_entropy, layer | {"labels": labels}, **options)
    check(cl.log_prob_and_entropy, {"logits": LOGITS, "labels": integers(11, 6, 2)}, **options)


def test_xla_owns_all_the_memory_of_a_gpu(platform, request):
    if platform == "cpu":
        pytest.skip("NumPy has its own temporary arrays")
    pool = request.getfixturevalue("gpu").cupy.get_default_memory_pool()
    hidden, weight = (jnp.asarray(normal(n, 256), jnp.bfloat16) for n in (2048, 9000))
    labels = np.where(normal(2048) < 1, integers(9000, 2048), -100)

    def total(hidden, weight):
        head = cj.linear_cross_entropy(hidden, weight, labels, ignore_index=-100, max_memory=2**24)
        looked_up = cj.getitem(weight, abs(labels))
        return head + cj.mse_loss(looked_up, hidden)

    pool.free_all_blocks()
    before = pool.total_bytes()
    gradients = jax.jit(jax.grad(total, (0, 1)))(hidden, weight)
    assert all(jnp.isfinite(x).all() for x in gradients)
    assert pool.total_bytes() <= before


@cl.row_loss
def squares(x, t):
    return ((x - t) ** 2).sum(-1)


def test_vmap_over_operands_of_unequal_rank():
    x, wrapped = jnp.array([[1.0, 2], [3, 5]]), cj.wrap(squares)
    rows = jax.vmap(lambda t: wrapped(x, t, reduction="none"))(jnp.array([0.0, 1]))
    same(rows, np.array([[5, 34], [1, 20]]))
    assert pickle.loads(pickle.dumps(wrapped)) is wrapped


CE = "sparse_softmax_cross_entropy"


@pytest.mark.parametrize(
    ("name", "options", "mapped"),
    [
        (CE, {"axis": 0}, ("logits", "labels")),
        (CE, {"reduction": "mean", "sample_weight": Random((1,))}, ("labels", "sample_weight")),
        (CE, {"reduction": "mean", "weight": Random()}, ("logits",)),
        (CE, {"weight": Random()}, ("weight",)),
        ("mse_loss", {"reduction": "sum", "divisor": Random()}, ("divisor",)),
        ("mse_loss", {"targets": Random((3,)), "divisor": Random()}, ("targets",)),
        ("sparse_sigmoid_focal_loss", {"axis": 0, "reduction": "mean"}, ("labels",)),
        ("log_prob_and_entropy", {}, ("logits",)),
        ("linear_cross_entropy", {}, ("hidden",)),
        ("dice_loss", {}, ("logits",)),
    ],
)
def test_vmap_gives_what_a_loop_does(name, options, mapped):
    """All lengths are equal, so an axis that is taken for another raises nothing."""
    if name in OTHERS:
        given = OTHERS[name]
    else:
        problem = LOSSES[name].draw((3, 3), **options)
        given = problem.inputs | problem.options
    loss = getattr(cl, name)
    wrt = [x for x in (loss._spec.leader, "targets") if x in given]
    items = [
        {x: np.roll(given[x], i) if x == "labels" else given[x] / (i + 1) for x in mapped}
        for i in range(3)
    ]

    def total(varied, item):
        values = getattr(cj, name)(**given | item | varied)
        return sum(x.sum() for x in jax.tree.leaves(values)), values

    def one(item):
        return jax.grad(total, has_aux=True)({x: (given | item)[x] for x in wrt}, item)

    stacked = jax.tree.map(lambda *x: np.stack(x, -1), *items)
    gradients, values = jax.jit(jax.vmap(one, -1))(stacked)
    upstream = (1.0, 1.0) if name == "log_prob_and_entropy" else 1.0
    for i, item in enumerate(items):
        actual = jax.tree.map(lambda x, i=i: x[i], (values, [gradients[x] for x in wrt]))
        same(actual, loss.value_and_grad(**given | item, wrt=wrt, grad_output=upstream))


def test_vmap_over_samples_is_one_call():
    mapped = jax.vmap(jax.value_and_grad(cj.sparse_softmax_cross_entropy))
    assert "scan" not in str(jax.make_jaxpr(mapped)(LOGITS, LABELS))


def trained(loss):
    """Three steps of Adam, each over two checkpointed parts of a batch."""
    optimiser, ids = optax.adam(0.1), integers(11, 2, 6)

    def total(parameters):
        @jax.checkpoint
        def add(total, ids):
            return total + loss(parameters["table"], parameters["weight"], ids), None

        return jax.lax.scan(add, 0.0, ids)[0] / 2

    @jax.jit
    def step(parameters, state):
        value, gradients = jax.value_and_grad(total)(parameters)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, value

    parameters = {"table": normal(11, 8), "weight": normal(12, 8)}
    state = optimiser.init(parameters)
    for _ in range(3):
        parameters, state, value = step(parameters, state)
    return parameters, value


def test_training_under_scan_and_checkpoint():
    def theirs(table, weight, ids):
        return optax.softmax_cross_entropy_with_integer_labels(table[ids] @ weight.T, LABELS).mean()

    def with_logits(table, weight, ids):
        return cj.sparse_softmax_cross_entropy(cj.getitem(table, ids) @ weight.T, LABELS).mean()

    def with_head(table, weight, ids):
        return cj.linear_cross_entropy(cj.getitem(table, ids), weight, LABELS, reduction="mean")

    expected = trained(theirs)
    for ours in (with_logits, with_head):
        same(trained(ours), expected, atol=1e-4)


def test_the_first_pass_of_a_checkpoint_makes_no_gradient():
    loss = jax.checkpoint(lambda x: cj.mse_loss(x, LOGITS))
    text = str(jax.make_jaxpr(jax.value_and_grad(loss))(LOGITS))
    assert (text.count("wrt=()"), text.count("wrt=('predictions',)")) == (1, 1)


def test_a_scaled_float16_gradient_does_not_underflow():
    x = jnp.full(1000, 2.0**-20, jnp.float16)
    gradient = jax.grad(lambda x: 2.0**15 * cj.mse_loss(x, 0))(x)
    assert gradient.dtype == np.float16
    same(gradient, np.full(1000, 2**-4 / 1000), rtol=1e-3, atol=0)


def test_an_upstream_gradient_of_0_masks():
    assert not jax.grad(lambda x: 0 * cj.mse_loss(x, 0))(jnp.array([np.nan, 1])).any()


def test_dtypes_follow_jax():
    assert cj.mse_loss([1, 2], 0).dtype == cj.mse_loss(LOGITS, 0, dtype=float).dtype == np.float32
    assert cj.l1_loss(jnp.ones(3, jnp.bfloat16), 0, reduction="none").dtype == jnp.bfloat16
    with jax.enable_x64():
        assert float(cj.l1_loss([1 + 2.0**-40], 1)) == 2.0**-40


def test_empty_arrays_and_no_jit():
    with jax.disable_jit():
        value, gradient = jax.value_and_grad(cj.mse_loss)(jnp.ones((0, 3)), 1.0, reduction="sum")
    assert (value, gradient.shape) == (0, (0, 3))


def test_labels_of_ctc_in_one_run():
    run = TEXT | {"labels": np.concatenate([TEXT["labels"][0], TEXT["labels"][1, :2]])}
    logits = OTHERS["ctc_loss"]["logits"]
    same(jax.jit(partial(cj.ctc_loss, **run))(logits), cl.ctc_loss(logits, **TEXT))
    with pytest.raises(TypeError, match="label_lengths is traced"):
        jax.jit(cj.ctc_loss)(logits, **run)


def test_a_bad_label_is_reported_on_request():
    with pytest.raises(Exception, match=r"labels\[0\] is 11"):
        cj.sparse_softmax_cross_entropy(LOGITS[:1], [11], check=True).block_until_ready()


def mse(x, **options):
    return cj.mse_loss(x, 0, **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (jax.jacfwd(mse), TypeError, "forward-mode"),
        (jax.hessian(mse), NotImplementedError, "only a first derivative"),
        (jax.jacrev(jax.grad(mse)), NotImplementedError, "only a first derivative"),
        (jax.grad(lambda x: mse(x, sample_weight=x)), ValueError, "stop_gradient.sample_weight"),
        (jax.jit(lambda x: cj.huber_loss(x, 0, delta=x[0])), TypeError, "delta is an option"),
        (lambda x: cj.nll_loss(x, 2**32 + 1), OverflowError, "labels has integers beyond int32"),
        (lambda x: cj.mse_loss(x, x[:2]), ValueError, "targets must broadcast"),
        (jax.jit(lambda x: cl.mse_loss(x, 0)), TypeError, "predictions is traced.*cupyloss.jax"),
        (jax.grad(lambda x: cl.mse_loss(np.ones(3), x)), TypeError, "cupyloss.jax"),
        (jax.vmap(lambda x: cl.getitem_backward(x, 3, 1)), TypeError, "cupyloss.jax"),
        (jax.jit(lambda x: cl.linear_cross_entropy(x, x[None], 0)), TypeError, "cupyloss.jax"),
        (jax.jit(lambda x: cl.ctc_loss(x[:, None, None], [[1]], 1, 1)), TypeError, "cupyloss.jax"),
    ],
)
def test_what_cannot_be_done_is_an_error(call, error, words):
    with pytest.raises(error, match=words):
        call(jnp.ones(3))


@pytest.mark.parametrize(
    "index",
    [
        [0, -1, 0],
        np.s_[1:, np.array([[2], [2]]), None, ::-2],
        np.s_[[1, 1], :, 3],
        np.s_[..., [0, 0]],
        np.s_[np.array([True, False, True]), [1, 1]],
        np.s_[1, 2:],
        np.s_[True, [0, 0]],
    ],
)
def test_getitem_is_indexing(index):
    x = normal(3, 4, 5)
    upstream = normal(*x[index].shape)
    value, pull = jax.vjp(lambda x: cj.getitem(x, index), x)
    np.add.at(expected := np.zeros_like(x), index, upstream)
    same((value, pull(upstream)), (x[index], expected))


def test_getitem_adds_in_float32_also_under_vmap():
    x, ids = jnp.ones((2, 3), jnp.bfloat16), jnp.zeros((4, 256), int)
    lookups = cj.getitem, jax.vmap(cj.getitem, (None, 0)), jax.vmap(cj.getitem, (1, None))
    for lookup in lookups:
        gradient = jax.grad(lambda x, lookup=lookup: lookup(x, ids).sum(dtype=float))(x)
        same(gradient, np.array([[1024] * 3, [0] * 3]))
    each = jax.vmap(jax.grad(lambda x, ids: cj.getitem(x, ids).sum()), (None, 0))(x, ids)
    same(each[:, 0], np.full((4, 3), 256))
    same(jax.jvp(lambda x: cj.getitem(x, ids), (x,), (2 * x,))[1], np.full((4, 256, 3), 2))


def test_several_devices(platform):
    """JAX fixes the number of its CPU devices when it starts."""
    if platform == "gpu":
        pytest.skip("tests.jax_devices runs on the CPU")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-m", "tests.jax_devices"], env=environment, check=True)


def test_the_benchmark_compares_like_with_like():
    bench = library("asv_bench.xla")

    def small(x):
        shape = tuple(min(n, 12) if n != 100 else 3 for n in x.shape)
        return x._replace(shape=shape, classes=x.classes and min(x.classes, 12))

    jobs = {k: job._replace(inputs=tuple(map(small, job.inputs))) for k, job in bench.JOBS.items()}
    assert [name for name, _ in bench.measure(jobs, calls=1)] == list(jobs)

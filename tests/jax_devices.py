"""Checks of `cupyloss.jax` on two devices. `tests.test_jax` runs this in a process of its own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P
from jax.sharding import AxisType, NamedSharding

import cupyloss.jax as cj

close = partial(jax.tree.map, partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6))


def mesh_of(kind):
    return jax.make_mesh((2,), ("data",), (kind,))


def split(mesh, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh, P("data")))


def a_replicated_gradient_is_summed_once(check_vma):
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P()}

    @jax.shard_map(mesh=mesh_of(AxisType.Auto), check_vma=check_vma, **specs)
    def total(w, target, x):
        return jax.lax.psum(cj.mse_loss(w * x, target, reduction="sum"), "data")

    arguments = 0.5, 1.0, jnp.array([1.0, 2, 3, 4])
    close(jax.jit(jax.value_and_grad(total, (0, 1)))(*arguments), (1.5, (10, -2)))
    close(jax.value_and_grad(total)(*arguments), (1.5, 10))


def theirs(table, ids, labels):
    return optax.softmax_cross_entropy_with_integer_labels(table[ids] @ table.T, labels).sum()


def with_head(table, ids, labels):
    return cj.linear_cross_entropy(cj.getitem(table, ids), table, labels, reduction="sum")


def a_language_model_under_shard_map(table, ids, labels):
    def total(*arguments):
        return jax.lax.psum(with_head(*arguments), "data")

    specs = P(), P("data"), P("data")
    mapped = jax.shard_map(total, mesh=mesh_of(AxisType.Auto), in_specs=specs, out_specs=P())
    expected = jax.value_and_grad(theirs)(table, ids, labels)
    close(jax.jit(jax.value_and_grad(mapped))(table, ids, labels), expected)
    sharded = split(mesh_of(AxisType.Auto), ids, labels)
    close(jax.jit(jax.value_and_grad(with_head))(table, *sharded), expected)


def sharded_inputs_under_jit(kind, logits, labels):
    def reference(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, expected = cj.sparse_softmax_cross_entropy, jax.value_and_grad(reference)(logits, labels)
    forms = (
        partial(loss, reduction="mean"),
        lambda x, labels: (loss(x, labels) * (labels >= 0)).mean(),
        lambda *x: jax.vmap(loss)(*x).mean(),
        lambda *x: jax.vmap(partial(loss, reduction="mean", ignore_index=-1))(*x).mean(),
    )
    with jax.set_mesh(mesh := mesh_of(kind)):
        for form in forms:
            close(jax.jit(jax.value_and_grad(form))(*split(mesh, logits, labels)), expected)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    matrix, (ids, labels) = rng.standard_normal((6, 6), np.float32), rng.integers(0, 6, (2, 6))
    for check_vma in (True, False):
        a_replicated_gradient_is_summed_once(check_vma)
    a_language_model_under_shard_map(matrix, ids, labels)
    for kind in (AxisType.Auto, AxisType.Explicit):
        sharded_inputs_under_jit(kind, matrix, labels)

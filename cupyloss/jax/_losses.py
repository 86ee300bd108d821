"""Make the public function of a loss: bind its arguments, and give it a gradient."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from cupyloss._api.adapters import Wrapped, publish_as, spec_of
from cupyloss._api.loss import Loss
from cupyloss._call.arrays import as_array
from cupyloss._call.reader import ArrayReader
from cupyloss._core import dtypes, options
from cupyloss._core.blocks import NDArray
from cupyloss._core.operands import Array, Direction
from cupyloss._core.results import checked_dtype
from cupyloss._core.spec import Spec
from cupyloss._heads import given as _ids
from cupyloss._heads.spec import HeadSpec
from cupyloss.jax._heads import HeadPass
from cupyloss.jax._passes import LossPass, Pass
from cupyloss.jax._primitive import varying_alike


def wrap(loss: Loss[...]) -> Callable[..., Any]:
    """Return `loss` as a differentiable function of JAX arrays, like those of `cupyloss.jax`.

    Parameters
    ----------
    loss : Loss
        One that `cupyloss.elementwise_loss` or `cupyloss.row_loss` has made, or a built-in one.

    Returns
    -------
    callable
        It takes the arguments of `loss` but for `out` and `workspace`, and can be pickled if
        `loss` can.
    """
    if "jax" not in (adapted := spec_of(loss).adapted):
        adapted["jax"] = Wrapped(loss, function_of(loss), wrap)
    return adapted["jax"]


wrap.__module__ = "cupyloss.jax"


def function_of(loss: Loss[...]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        has_ids = loss is _ids.log_prob_and_entropy and _ids.needs_head((), given)
        spec = (own := _ids.as_head if has_ids else loss)._spec
        if spec.rewrite:
            given |= spec.rewrite(given, _Reader())
        arrays = {k: _place(spec, k, x) for k, x in given.items() if _is_array(spec, k, x)}
        settings = tuple((k, _option(k, x)) for k, x in given.items() if k not in arrays)
        kind = HeadPass if isinstance(spec, HeadSpec) else LossPass
        values = _apply(kind(own, tuple(arrays), settings), *arrays.values())
        return tuple(values) if values[1:] else values[0]

    publish_as(function, loss, "jax.Array", "cupyloss.jax")
    signature = inspect.signature(function)
    return function


class _Reader(ArrayReader):
    def is_on_gpu(self, value: Array) -> bool:
        """XLA sizes the workspace before any value is known, so no bounds are asked for."""
        return False

    def shape(self, name: str, value: Array) -> tuple[int, ...]:
        return to_jax(name, value).shape

    def take(self, name: str, value: Array, positions: NDArray) -> Array:
        return to_jax(name, value)[positions]

    def read(self, name: str, value: Array) -> NDArray:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{name} is traced, and must be read for this form: pass padded arrays")
        return np.asarray(value)


def _is_array(spec: Spec, name: str, value: Any) -> bool:
    """A divisor is always one, so that a new number compiles nothing."""
    if name in spec.may_be_options or name == "sample_weight":
        return value is not None and (isinstance(spec, HeadSpec) or not options.is_number(value))
    if name in spec.inputs:
        return value is not None or not spec.inputs[name].is_optional
    return name == "divisor" and value is not None


def to_jax(name: str, value: Any) -> jax.Array:
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = as_array(name, value)[0]
    dtypes.check_real(name, own := dtypes.native(array.dtype))
    narrowed = array.astype(jax.dtypes.canonicalize_dtype(own), copy=False)
    if dtypes.is_integer(own) and (narrowed != array).any():
        # JAX would wrap them around, and take a bad label for a good one.
        raise OverflowError(f"{name} has integers beyond {narrowed.dtype}: enable jax_enable_x64")
    return jnp.asarray(narrowed)


def _place(spec: Spec, name: str, value: Any) -> jax.Array:
    array = to_jax(name, float(value) if name == "divisor" and options.is_number(value) else value)
    is_prediction = name in spec.inputs and spec.inputs[name].direction is Direction.PREDICTION
    # Integers would give results of float64, which JAX may not have.
    return array.astype(float) if is_prediction and dtypes.is_integer(array.dtype) else array


def _option(name: str, value: Any) -> Any:
    """Return what can be part of a key."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is an option, and cannot be traced: pass a Python value, or name it in "
            f"static_argnames. Only the inputs, sample_weight and divisor can be traced"
        )
    if isinstance(value, list | tuple):
        return tuple(_option(name, member) for member in value)
    if name.endswith("dtype") and value is not None:
        return jax.dtypes.canonicalize_dtype(checked_dtype(value, name))
    value = options.plain(np.asarray(value) if isinstance(value, jax.Array) else value)
    if isinstance(value, dict | np.ndarray):
        raise TypeError(f"{name} must be a single plain value, got a {type(value).__name__}")
    return value


@partial(jax.jit, static_argnums=0, inline=True)
def _apply(step: Pass, *operands: jax.Array) -> list[jax.Array]:
    step.values([jax.typeof(x) for x in operands])
    return _differentiable(step, *varying_alike(operands))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(step: Pass, *operands: jax.Array) -> list[jax.Array]:
    return step(*operands)


def _forward(step: Pass, *primals: Any) -> tuple[list[jax.Array], Any]:
    """A reduced loss makes its gradients now, in the same pass, and they are scaled later.

    XLA drops a scale of 1. A float16 gradient must wait for its scale, or it would underflow.
    """
    spec, operands = step.loss._spec, [x.value for x in primals]
    pairs = zip(step.names, primals, strict=True)
    wanted = {name: x.value.dtype for name, x in pairs if x.perturbed}
    wanted = {name: dtype for name, dtype in wanted.items() if dtypes.is_float(dtype)}
    for name in wanted:
        if name not in spec.inputs or spec.inputs[name].direction is Direction.CONSTANT:
            raise ValueError(
                f"{name} is differentiated, but it gets no gradient: pass "
                f"jax.lax.stop_gradient({name})"
            )
    default = inspect.signature(step.loss).parameters.get("reduction")
    is_reduced = default and dict(step.settings).get("reduction", default.default) != "none"
    if wanted and is_reduced and np.float16 not in wanted.values():
        results = replace(step, wrt=tuple(wanted))(*operands)
        early = dict(zip(wanted, results[-len(wanted) :], strict=True))
        return results[: -len(wanted)], (early, None)
    return step(*operands), (dict.fromkeys(wanted), operands)


def _backward(step: Pass, kept: Any, upstreams: Sequence[Any]) -> tuple[Any, ...]:
    gradients, operands = kept
    upstreams = [
        ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x
        for x in upstreams[: len(step.loss._spec.values)]
    ]
    if operands is None:
        gradients = {name: _scaled(x, upstreams[0]) for name, x in gradients.items()}
    elif gradients:
        backward = replace(step, wrt=tuple(gradients), is_backward=True)
        gradients = dict(zip(gradients, backward(*operands, *upstreams), strict=True))
    return tuple(map(gradients.get, step.names))


def _scaled(gradient: jax.Array, upstream: jax.Array) -> jax.Array:
    """An upstream gradient of 0 masks."""
    real = dtypes.arithmetic(gradient.dtype)
    product = (gradient.astype(real) * upstream.astype(real)).astype(gradient.dtype)
    return jnp.where(upstream == 0, jnp.zeros_like(product), product)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)

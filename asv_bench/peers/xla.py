"""``jax.jit``, with JAX's own int32 for labels and indices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from asv_bench.cases import DTYPES, Case
from asv_bench.devices import Array, Device
from asv_bench.inputs import Inputs
from asv_bench.peers.base import Peer
from asv_bench.peers.formulas import Formulas
from asv_bench.timing import Call


class _Gathering(Formulas):
    def pick(self, x: Array, labels: Array) -> Array:
        return jnp.take_along_axis(x, labels[..., None], -1, mode="promise_in_bounds")

    def constant(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)


class _Masking(_Gathering):
    def pick(self, x: Array, labels: Array) -> Array:
        return jnp.where(jnp.arange(x.shape[-1]) == labels[..., None], x, 0).sum(-1, keepdims=True)


class Jit(Peer):
    formulas: Formulas = _Gathering(jnp)

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        if jax.default_backend() != device.kind:
            raise RuntimeError(f"JAX runs on the {jax.default_backend()} here")
        self._compiled: dict[Case, Callable[..., Any]] = {}

    def bind(self, case: Case, inputs: Inputs) -> Call:
        if case not in self._compiled:
            self._compiled[case] = jax.jit(partial(self._compute, case))
        # JAX has a stream of its own.
        self.device.synchronize()
        arrays = jax.block_until_ready([self._import(array) for array in inputs.values()])
        return partial(self._compiled[case], *arrays)

    def wait(self, result: Any) -> None:
        jax.block_until_ready(result)

    def export(self, array: jax.Array) -> Array:
        if array.dtype == jnp.bfloat16:
            bits = jax.lax.bitcast_convert_type(array, jnp.int16).block_until_ready()
            return self.device.xp.from_dlpack(bits).view(DTYPES["bf16"])
        return array

    def _import(self, array: Array) -> jax.Array:
        if isinstance(array, np.ndarray):
            return jnp.asarray(array)
        if array.dtype == DTYPES["bf16"]:
            return jax.lax.bitcast_convert_type(jnp.from_dlpack(array.view(np.int16)), jnp.bfloat16)
        return jnp.from_dlpack(array)

    def scatter(self, shape: tuple[int, ...], rows: Array, index: Array) -> Array:
        return jnp.zeros(shape, rows.dtype).at[index].add(rows, mode="promise_in_bounds")

    def _compute(self, case: Case, *arrays: Array) -> Any:
        if case.op == "getitem":
            return self.scatter(case.shape, *arrays)
        forward = partial(self.formulas.loss, case.op, case.reduction)
        if case.pass_ == "fwd":
            return forward(*arrays)
        varied, given = case.differentiated, len(case.positional)
        loss, pull = jax.vjp(lambda *xs: forward(*xs, *arrays[varied:given]), *arrays[:varied])
        gradients = pull(arrays[given] if len(arrays) > given else jnp.ones_like(loss))
        return (loss, gradients) if case.pass_ == "both" else gradients


class OneHot(Jit):
    """Picks the label's score by a mask, whose gradient needs no scatter."""

    formulas = _Masking(jnp)


class Float32(Jit):
    """Sums 16-bit rows with float32 atomics."""

    def scatter(self, shape: tuple[int, ...], rows: Array, index: Array) -> Array:
        return super().scatter(shape, rows.astype(jnp.float32), index).astype(rows.dtype)

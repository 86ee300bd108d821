"""Indexing, with `cupyloss.getitem_backward` as its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir

from cupyloss import getitem_backward
from cupyloss._call.library import Library
from cupyloss._call.scatters import scatters_of, workspace_nbytes
from cupyloss._core import options
from cupyloss._core.layout import Shape
from cupyloss._core.scatter import FIRST_INDEX, SOURCE
from cupyloss._core.selection import INTEGERS, ONE_ARRAY, Item, Slice, without_numbers
from cupyloss._gpu.runtime import Runtime
from cupyloss.jax._buffers import as_arrays
from cupyloss.jax._losses import to_jax
from cupyloss.jax._passes import describe
from cupyloss.jax._primitive import Callback, Step, Types, new_primitive, varying_alike


def getitem(x: jax.Array, index: Any, *, deterministic: bool = True) -> jax.Array:
    """Return ``x[index]``, with a gradient that adds duplicates in float32 or wider.

    The forward pass is JAX's own, which clamps an index that is out of range. In the gradient, such
    an entry adds to no cell on a GPU, and is an error on the CPU.

    Parameters
    ----------
    x : jax.Array
        The array to index.
    index : index
        Integers, slices, None, ``...``, lists, integer arrays, and masks that are not traced.
    deterministic : bool
        False permits float atomics in the gradient where they are faster.

    Returns
    -------
    jax.Array
    """
    x, deterministic = to_jax("x", x), options.flag("deterministic", deterministic)
    items = [_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    arrays = [item for item in items if isinstance(item, jax.Array | np.ndarray)]
    if all(array.dtype == bool for array in arrays) or not jnp.issubdtype(x.dtype, jnp.floating):
        # Nothing is addressed twice, or there is no gradient.
        return x[tuple(items)]
    jax.eval_shape(lambda: x[tuple(items)])
    pattern: list[Item] = []
    arrays = []
    for item in items:
        if isinstance(item, jax.Array | np.ndarray) and (item.ndim or item.dtype != bool):
            own = np.nonzero(np.asarray(item)) if item.dtype == bool else [item]
            pattern += [INTEGERS] * len(own)
            arrays += map(jnp.asarray, own)
        elif isinstance(item, slice):
            bounds = item.start, item.stop, item.step
            pattern.append(Slice(*(None if bound is None else int(bound) for bound in bounds)))
        elif isinstance(item, np.ndarray):
            return x[tuple(items)]
        else:
            pattern.append(item)
    step = _Scatter(tuple(pattern), x.shape, deterministic)
    return _GATHER.bind(*varying_alike([x, *arrays]), step=step)


getitem.__module__ = "cupyloss.jax"


def _item(item: Any) -> Any:
    if isinstance(item, list | tuple | bool):
        return np.asarray(item, None if np.size(item) else int)
    return options.plain(item) if isinstance(item, np.integer) else item


@dataclass(frozen=True)
class _Scatter(Step):
    """Its operands are the upstream gradient and the index arrays."""

    pattern: tuple[Item, ...]
    shape: Shape
    deterministic: bool
    like: Any = None
    """The abstract value of the result."""

    @property
    def name(self) -> str:
        return "getitem"

    def index(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        remaining = iter(arrays)
        return tuple(
            next(remaining) if x is INTEGERS else slice(*x) if isinstance(x, Slice) else x
            for x in self.pattern
        )

    def results(self, types: Types) -> list[Any]:
        return [self.like]

    def lower(self, types: Types, runtime: Runtime | None) -> tuple[Callback, int]:
        pattern, numbers = without_numbers(self.pattern)
        slots = SOURCE, *range(FIRST_INDEX, FIRST_INDEX + len(types) - 1)
        kinds, sizes = describe(slots, types, 0, [0] * len(slots))
        form = (pattern, len(self.shape), False, self.deterministic, False)
        scatters = scatters_of(form, kinds, Library(None, 0, None, True))
        nbytes = workspace_nbytes(scatters.problem((self.shape, numbers, *sizes)), runtime)

        def run(context: Any, buffers: Sequence[Any]) -> None:
            with as_arrays(runtime, context, buffers) as (upstream, *arrays, out, room):
                getitem_backward(
                    upstream,
                    self.shape,
                    self.index(arrays),
                    out=out,
                    deterministic=self.deterministic,
                    workspace=room if nbytes else None,
                    check=False,
                )

        return run, nbytes


def _gather(x: Any, *arrays: Any, step: _Scatter) -> Any:
    return x[step.index(arrays)]


def _abstract(*types: Any, step: _Scatter) -> Any:
    return jax.make_jaxpr(lambda *operands: _gather(*operands, step=step))(*types).out_avals[0]


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, step: _Scatter) -> Any:
    tangent = ad.instantiate_zeros(tangents[0])
    return _GATHER.bind(*operands, step=step), _GATHER.bind(tangent, *operands[1:], step=step)


def _transpose(upstream: Any, x: Any, *arrays: Any, step: _Scatter) -> list[Any]:
    scatter = replace(step, like=x.aval.update(weak_type=False))
    return [*scatter(ad.instantiate_zeros(upstream), *arrays), *[None] * len(arrays)]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, step: _Scatter) -> Any:
    """Lookups in one table become one lookup, so that no gradient is made for each."""
    if axes[0] is None and step.pattern == ONE_ARRAY:
        return _GATHER.bind(*operands, step=step), axes[1]
    # JAX's own gradient adds in the dtype of `x`.
    x, *arrays = operands
    wide = x.astype(jnp.promote_types(x.dtype, np.float32))
    return jax.vmap(lambda *own: _gather(*own, step=step), axes)(wide, *arrays).astype(x.dtype), 0


_GATHER = new_primitive("cupyloss_getitem")
_GATHER.def_abstract_eval(_abstract)
mlir.register_lowering(_GATHER, mlir.lower_fun(_gather, multiple_results=False))
ad.primitive_jvps[_GATHER] = _jvp
ad.primitive_transposes[_GATHER] = _transpose
batching.primitive_batchers[_GATHER] = _batch

"""Indexing, with `cupyloss.getitem_backward` as its gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.interpreters import ad, batching, mlir

from cupyloss import getitem_backward
from cupyloss._call.library import Library
from cupyloss._call.scatters import scatters_of, workspace_nbytes
from cupyloss._core import options
from cupyloss._core.dtypes import arithmetic, is_float
from cupyloss._core.layout import Shape
from cupyloss._core.scatter import FIRST_INDEX, SOURCE
from cupyloss._core.selection import INTEGERS, ONE_ARRAY, Item, Slice, without_numbers
from cupyloss._gpu.runtime import Runtime
from cupyloss.jax._buffers import as_arrays
from cupyloss.jax._losses import to_jax
from cupyloss.jax._passes import describe
from cupyloss.jax._primitive import Callback, Step, Types, new_primitive, varying_alike

_ARRAYS = (jax.Array, np.ndarray)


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
    items = tuple(map(_item, index if isinstance(index, tuple) else (index,)))
    if not any(isinstance(item, _ARRAYS) and item.dtype != bool for item in items):
        # Nothing is addressed twice.
        return x[items]
    if not is_float(x.dtype) or any(np.ndim(item) == 0 for item in items if _is_mask(item)):
        return _widely(lambda wide: wide[items], x)
    # A mistake is reported in JAX's own words.
    jax.eval_shape(lambda: x[items])
    pattern: list[Item] = []
    arrays: list[jax.Array] = []
    for item in items:
        if isinstance(item, _ARRAYS):
            own = np.nonzero(np.asarray(item)) if _is_mask(item) else [item]
            pattern += [INTEGERS] * len(own)
            arrays += [to_jax("index", array) for array in own]
        elif isinstance(item, slice):
            bounds = item.start, item.stop, item.step
            pattern.append(Slice(*(None if bound is None else int(bound) for bound in bounds)))
        else:
            pattern.append(item)
    step = _Scatter(tuple(pattern), x.shape, deterministic)
    return _GATHER.bind(*varying_alike([x, *arrays]), step=step)


getitem.__module__ = "cupyloss.jax"


def _item(item: Any) -> Any:
    if isinstance(item, list | tuple | bool | np.bool_):
        return np.asarray(item, None if np.size(item) else int)
    return options.plain(item) if isinstance(item, np.integer) else item


def _is_mask(item: Any) -> bool:
    return isinstance(item, _ARRAYS) and item.dtype == bool


def _widely(gather: Callable[[Any], Any], x: Any) -> Any:
    """For what is left to JAX, whose own gradient adds in the dtype of `x`."""
    return gather(x.astype(arithmetic(x.dtype))).astype(x.dtype) if is_float(x.dtype) else gather(x)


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
    return jax.make_jaxpr(partial(_gather, step=step))(*types).out_avals[0]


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
    gather = jax.vmap(partial(_gather, step=step), axes)
    return _widely(lambda x: gather(x, *operands[1:]), operands[0]), 0


_GATHER = new_primitive("cupyloss_getitem")
_GATHER.def_abstract_eval(_abstract)
mlir.register_lowering(_GATHER, mlir.lower_fun(_gather, multiple_results=False))
ad.primitive_jvps[_GATHER] = _jvp
ad.primitive_transposes[_GATHER] = _transpose
batching.primitive_batchers[_GATHER] = _batch

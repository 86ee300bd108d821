"""The JAX primitive that runs a `Step` on XLA's buffers, and its rules for each transformation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from cupyloss._core.layout import DType, Shape
from cupyloss._gpu.hip_runtimes import require_shared
from cupyloss._gpu.runtime import Runtime, cupy_runtime

Types: TypeAlias = Sequence[Any]
"""Anything with a `shape` and a `dtype`, for each operand."""
Callback: TypeAlias = Callable[[Any, Sequence[Any]], None]
"""Takes XLA's context, and the buffers of the operands, of the results and of the workspace."""


class Step(ABC):
    """One call of the library. It holds no array, and is part of the key of JAX's caches."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def results(self, types: Types) -> list[Any]:
        """Check the call, and return the abstract value of each result."""

    @abstractmethod
    def lower(self, types: Types, runtime: Runtime | None) -> tuple[Callback, int]:
        """Return what runs the call, and the bytes of its workspace."""

    def batched(self, operands: Sequence[Any], is_mapped: Sequence[bool]) -> list[Any] | None:
        """Run the calls along the leading axis of the mapped operands as one, or return None."""
        return None

    def pruned(self, is_used: Sequence[bool]) -> tuple[Step, Sequence[bool]]:
        """Return a step that makes at least the results that are used, and which it makes."""
        return self, [True] * len(is_used)

    def __call__(self, *operands: Any) -> list[Any]:
        return _STEP.bind(*operands, step=self)


def abstract(like: Any, shape: Shape, dtype: DType) -> Any:
    """A result that varies between devices as the abstract value `like` does, and is not split."""
    sharding, dtype = like.sharding.update(spec=jax.P()), jax.dtypes.canonicalize_dtype(dtype)
    return like.update(shape=shape, dtype=dtype, sharding=sharding, weak_type=False)


def varying_alike(operands: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, make each operand vary along the mesh's axes along which any does.

    JAX then sums the gradient of a replicated operand over the devices, and exactly once.
    """
    own = [jax.typeof(x).manual_axis_type.varying for x in operands]
    every = frozenset().union(*own)
    pairs = zip(operands, own, strict=True)
    return [jax.lax.pcast(x, tuple(sorted(every - axes)), to="varying") for x, axes in pairs]


def new_primitive(name: str) -> Any:
    """Outside any trace, it is compiled by itself."""
    primitive = Primitive(name)
    compiled = jax.jit(lambda arrays, step: primitive.bind(*arrays, step=step), static_argnums=1)

    def run(*operands: Any, step: Step) -> Any:
        with jax.disable_jit(False):
            return compiled(operands, step)

    primitive.def_impl(run)
    return primitive


def _lower(*operands: Any, step: Step, is_gpu: bool) -> list[Any]:
    types, runtime = [jax.typeof(x) for x in operands], cupy_runtime() if is_gpu else None
    if runtime:
        require_shared(runtime, "jax")
    run, nbytes = step.lower(types, runtime)
    results = [*step.results(types), jax.ShapeDtypeStruct((nbytes,), np.uint8)]
    call = buffer_callback(lambda context, out, *given: run(context, [*given, *out]), results)
    return call(*operands)[:-1]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, step: Step) -> Any:
    is_mapped = [axis is not None for axis in axes]
    pairs = zip(operands, axes, strict=True)
    operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    # JAX loops over no axis whose type says that it is split between devices.
    split = next(filter(None, (_spec(x)[0] for x in compress(operands, is_mapped))), None)
    pairs = zip(operands, is_mapped, strict=True)
    operands = [_split_first(x, None) if is_own else x for x, is_own in pairs]

    def one(parts: Sequence[Any]) -> list[Any]:
        return step(*(x if part is None else part for x, part in zip(operands, parts, strict=True)))

    if (results := step.batched(operands, is_mapped)) is None:
        mapped = [x if is_own else None for x, is_own in zip(operands, is_mapped, strict=True)]
        results = jax.lax.map(one, mapped)
    return [_split_first(x, split) for x in results], [0] * len(results)


def _spec(x: Any) -> tuple[Any, ...]:
    """For each axis, the mesh's explicit axes over which it is split."""
    return tuple(jax.typeof(x).sharding.spec)


def _split_first(x: Any, split: Any) -> Any:
    own, *rest = _spec(x)
    return x if own == split else jax.reshard(x, jax.typeof(x).sharding.update(spec=(split, *rest)))


def _prune(is_used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    """The first pass of `jax.checkpoint` has no use for gradients that come with the value."""
    if not any(is_used):
        return [False] * len(equation.invars), None
    step, is_made = equation.params["step"].pruned(is_used)
    results = [x for x, is_kept in zip(equation.outvars, is_made, strict=True) if is_kept]
    return [True] * len(equation.invars), equation.replace(outvars=results, params={"step": step})


def _refuse_derivative(*_: Any, step: Step) -> NoReturn:
    raise NotImplementedError(
        f"cupyloss.jax.{step.name} has only a first derivative, in reverse mode: for any other, "
        f"write the function in jax.numpy"
    )


_STEP = new_primitive("cupyloss")
_STEP.multiple_results = True
_STEP.def_abstract_eval(lambda *types, step: step.results(types))
for _platform in ("cpu", "cuda", "rocm"):
    _rule = mlir.lower_fun(partial(_lower, is_gpu=_platform != "cpu"), multiple_results=True)
    mlir.register_lowering(_STEP, _rule, platform=_platform)
batching.primitive_batchers[_STEP] = _batch
partial_eval.dce_rules[_STEP] = _prune
ad.primitive_jvps[_STEP] = _refuse_derivative

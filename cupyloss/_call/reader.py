"""Run a loss's rewrite on NumPy and CuPy arrays, and on whatever becomes one."""

from __future__ import annotations

from typing import Any

from cupyloss._call.arrays import as_array
from cupyloss._core.blocks import NDArray
from cupyloss._core.layout import Shape
from cupyloss._core.operands import Array
from cupyloss._core.rewrite import BOUNDS
from cupyloss._core.spec import Spec
from cupyloss._gpu import dlpack
from cupyloss._gpu.runtime import cupy_runtime, runtime_of


class ArrayReader:
    def __init__(self, *, wants_bounds: bool = True) -> None:
        self._wants_bounds = wants_bounds

    def shape(self, name: str, value: Array) -> Shape:
        return tuple((value if hasattr(value, "shape") else as_array(name, value)[0]).shape)

    def is_on_gpu(self, value: Array) -> bool:
        return runtime_of(value) is not None or dlpack.is_on_gpu(value)

    def may_wait(self, value: Array) -> bool:
        return self._wants_bounds and not self._is_capturing(value)

    def read(self, name: str, value: Array) -> NDArray:
        if self.is_on_gpu(value) and self._is_capturing(value):
            raise TypeError(
                f"{name} must be read on the host for arrays in this form, and a graph cannot "
                f"capture that: pass padded arrays"
            )
        return self._on_host(name, value)

    def take(self, name: str, value: Array, positions: NDArray) -> Array:
        return self.read(name, value)[positions]

    def _is_capturing(self, value: Array) -> bool:
        return (runtime_of(value) or cupy_runtime()).is_capturing()

    def _on_host(self, name: str, value: Array) -> NDArray:
        array, runtime = as_array(name, value)
        return runtime.download(array) if runtime else array


def rewritten(
    spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any], *, wants_bounds: bool = True
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments to go on with. A caller's own workspace has room for any values."""
    positional = dict(zip(spec.parameters, args, strict=False))
    given = positional | kwargs
    if spec.rewrite is None or len(positional) < len(args) or not spec.inputs.keys() <= set(given):
        return args, kwargs
    wants_bounds &= given.get("workspace") is None
    changes = spec.rewrite(given, ArrayReader(wants_bounds=wants_bounds))
    if not wants_bounds:
        changes.pop(BOUNDS, None)
    return tuple(changes.pop(*pair) for pair in positional.items()), kwargs | changes

"""Turn what callers hold into NumPy or CuPy arrays, and refuse what is on the wrong side."""

from __future__ import annotations

from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from cupyloss._call.library import wrong_device
from cupyloss._core.dtypes import check_real, holds_text, native
from cupyloss._core.operands import Array
from cupyloss._gpu import dlpack
from cupyloss._gpu.dlpack import is_instance
from cupyloss._gpu.runtime import Runtime, cupy_runtime, runtime_of


def is_dask(value: object) -> bool:
    return is_instance(value, "dask.array", "Array")


def as_array(name: str, value: Any, *, is_written: bool = False) -> tuple[Array, Runtime | None]:
    """Return `value` as an array where it lives, without a copy, and its runtime if on a GPU."""
    if type(value) is np.ndarray:
        return value, None
    if runtime := runtime_of(value):
        return value, runtime
    if is_instance(value, "torch", "Tensor"):
        if value.requires_grad:
            raise TypeError(
                f"{name} is a tensor that requires a gradient, which would be lost here: "
                f"use cupyloss.torch, or pass {name}.detach()"
            )
        # DLPack would drop the sign that PyTorch has yet to apply.
        value = value if is_written else value.resolve_neg()
        if value.is_cpu and str(value.layout) == "torch.strided" and not is_written:
            return host_view(name, value), None
    if is_instance(value, "jax.core", "Tracer"):
        raise TypeError(
            f"{name} is traced by JAX, and has no values yet: under jit, grad or vmap, use the "
            f"functions of cupyloss.jax"
        )
    if not dlpack.is_on_gpu(value):
        return _as_host_array(name, value), None
    runtime = cupy_runtime()
    return dlpack.borrow(name, value, runtime, is_written=is_written), runtime


def host_view(name: str, tensor: Any) -> np.ndarray[Any, Any]:
    """Return a CPU tensor as an array in the same memory.

    PyTorch's own `numpy` has no bfloat16, and forbids for good that the tensor is resized.
    """
    dtype, address = _numpy_dtype(name, tensor.dtype), tensor.data_ptr()
    if not address:
        return np.zeros(tensor.shape, dtype)
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": tuple(tensor.shape),
        "strides": tuple([stride * dtype.itemsize for stride in tensor.stride()]),
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)).view(dtype)


@cache
def _numpy_dtype(name: str, dtype: object) -> np.dtype[Any]:
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"{name} must hold real numbers, got {dtype}") from None


def _as_host_array(name: str, value: Any) -> np.ndarray[Any, Any]:
    if value is None:
        raise TypeError(f"{name} must be an array, got None")
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, whose mask would be ignored: pass {name}.filled(value), "
            f"and leave samples out with sample_weight"
        )
    if is_dask(value):
        raise TypeError(
            f"{name} is a Dask array but the first input is not: compute {name}, or make the "
            f"first input a Dask array too"
        )
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} is a sparse {type(value).__name__}: pass {name}.toarray()")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be an array of numbers, and NumPy cannot make one of this "
            f"{type(value).__name__}: {error}"
        ) from error
    # A gap among integer categories makes floats of them.
    if array.dtype.kind in ("OUSf" if name == "labels" else "OUS"):
        _refuse_categories(name, value)
    if array.dtype == object and hasattr(value, "to_numpy"):
        if any(isinstance(x, str | bytes) for x in array.flat):
            raise holds_text(name)
        raise TypeError(
            f"{name} is a {type(value).__name__} with nullable or mixed columns, of which "
            f"NumPy makes objects: pass {name}.to_numpy(dtype=..., na_value=...)"
        )
    return array


def _refuse_categories(name: str, value: Any) -> None:
    """Which class a category stands for is the caller's to say."""
    if str(getattr(value, "dtype", "")) == "category":
        codes = "cat.codes" if hasattr(value, "cat") else "codes"
        gaps = ". A missing one is -1, which ignore_index=-1 leaves out" * (name == "labels")
        raise TypeError(
            f"{name} is categorical: pass {name}.{codes}, which numbers the categories from 0 in "
            f"their order{gaps}"
        )


def place(
    name: str, value: Any, runtime: Runtime | None, leader: str, *, may_upload: bool = False
) -> Array:
    """Return `value` as an array on the side of the input `leader`, or one that `upload` takes."""
    array, home = as_array(name, value)
    if not (home is None and (may_upload or isinstance(value, int | float | np.generic))):
        _check_side(name, home, runtime, leader)
    return array


def place_writable(name: str, value: Any, runtime: Runtime | None, leader: str) -> Array:
    """As `place`, for an array that is written to and so cannot be a converted copy."""
    array, home = as_array(name, value, is_written=True)
    if home is None and not isinstance(value, np.ndarray):
        kind = "NumPy" if runtime is None else "CuPy"
        raise TypeError(f"{name} must be a {kind} array, got a {type(value).__name__}")
    _check_side(name, home, runtime, leader)
    return array


def _check_side(name: str, home: Runtime | None, runtime: Runtime | None, leader: str) -> None:
    if home is runtime:
        return
    if runtime is None:
        raise TypeError(
            f"{name} is on the GPU but {leader} is on the host: pass cupy.asarray({leader}) to "
            f"run on the GPU, or cupy.asnumpy({name}) to run on the CPU"
        )
    raise TypeError(f"{name} is on the host but {leader} is on the GPU: pass cupy.asarray({name})")


def upload(name: str, array: Array, runtime: Runtime | None) -> Array:
    """Copy an array to `runtime`'s GPU, unless it is there."""
    if runtime is None or not isinstance(array, np.ndarray):
        return array
    dtype = native(array.dtype)
    check_real(name, dtype)
    if array.size and runtime.is_capturing():
        raise TypeError(
            f"{name} is on the host, and a graph cannot capture its upload: make "
            f"cupy.asarray({name}) before the capture, and pass that"
        )
    return runtime.upload(array.astype(dtype, copy=False))


def check_same_device(name: str, array: Array, leader: str, device_id: int) -> None:
    if array.size and array.data.device_id != device_id:
        raise wrong_device(name, array.data.device_id, leader, device_id)

"""The one matrix product that CuPy has no public call for: 16-bit factors into a float32 sum."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import numpy as np

from cupyloss._core.dtypes import FLOAT64, arithmetic, device_name
from cupyloss._core.operands import Array
from cupyloss._gpu.runtime import Runtime

# cudaDataType and hipDataType agree.
_TYPES = {"float": 0, "double": 1, "f16": 2, "bf16": 14}
# For cuBLAS and hipBLAS: no transpose, sums in float32 and in float64, and the default algorithm.
_CUBLAS, _HIPBLAS = (0, 68, 70, -1), (111, 2, 7, 160)


def gemm(runtime: Runtime, out: Array, a: Array, b: Array, *, adds: bool) -> None:
    """Store or add ``a @ b``. Each matrix has one axis along which its elements are adjacent."""
    if not _is_by_columns(out):
        out, a, b = out.T, b.T, a.T
    cuda, real = runtime.cupy.cuda, arithmetic(a.dtype)
    plain, in_float32, in_float64, algorithm = _HIPBLAS if runtime.is_hip else _CUBLAS
    factors, handle = np.array([1, adds], real), cuda.device.get_cublas_handle()
    cuda.cublas.setStream(handle, runtime.current_stream().ptr)
    (_hipblas_gemm if runtime.is_hip else cuda.cublas.gemmEx)(
        handle,
        *(plain + (not _is_by_columns(x)) for x in (a, b)),
        *out.shape,
        len(b),
        factors.ctypes.data,
        *_matrix(a),
        *_matrix(b),
        factors[1:].ctypes.data,
        *_matrix(out),
        in_float64 if real == FLOAT64 else in_float32,
        algorithm,
    )


def _is_by_columns(x: Array) -> bool:
    return bool(
        x.strides[0] == x.itemsize and (x.strides[1] >= len(x) * x.itemsize or x.shape[1] == 1)
    )


def _matrix(x: Array) -> tuple[int, int, int]:
    """Its address, its type and its leading dimension."""
    own = x if _is_by_columns(x) else x.T
    return x.data.ptr, _TYPES[device_name(x.dtype)], max(own.strides[1] // x.itemsize, len(own))


def _hipblas_gemm(*arguments: int) -> None:
    """On ROCm, CuPy's own binding has no code for bfloat16, and ends the process."""
    if status := _hipblas().hipblasGemmEx(*arguments):
        raise RuntimeError(f"hipblasGemmEx failed with status {status}")


@cache
def _hipblas() -> Any:
    library, address, number = ctypes.CDLL("libhipblas.so.3"), ctypes.c_void_p, ctypes.c_int
    matrix = (address, number, number)
    library.hipblasGemmEx.argtypes = (
        address,
        *[number] * 5,
        address,
        *matrix,
        *matrix,
        address,
        *matrix,
        number,
        number,
    )
    return library

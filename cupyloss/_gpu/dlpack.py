"""Borrow the GPU arrays of other libraries, and keep them safe until the kernels have run.

DLPack makes our stream wait for the lender's, but nothing makes the lender wait for ours. Left at
that, it could free or overwrite an array that a queued kernel has yet to read.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from typing import Any

from cupyloss._core.operands import Array
from cupyloss._gpu.runtime import Runtime

# DLPack's codes for CUDA, ROCm and CUDA managed memory.
_GPUS = (2, 10, 13)
_IMMUTABLE = (("jax", "Array"), ("tensorflow", "Tensor"))
_VERSIONED, _READ_ONLY = b"dltensor_versioned", 1
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_instance(value: object, module: str, name: str) -> bool:
    """Whoever holds such a value has imported its library, so there is no need to do it here."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _GPUS


def _is_immutable(value: object) -> bool:
    return any(is_instance(value, *kind) for kind in _IMMUTABLE)


def borrow_writable(name: str, value: Any, runtime: Runtime) -> Array:
    """Return a view of `value`, unless writing to its memory would not write to `value`."""
    if is_instance(value, "torch", "Tensor") and value.is_neg():
        raise TypeError(f"{name} is a lazily negated tensor: pass {name}.resolve_neg(), a copy")
    if not _is_immutable(value):
        export = _Export(value)
        array = runtime.cupy.from_dlpack(export)
        if not export.is_read_only:
            return array
    raise TypeError(
        f"{name} is an immutable {type(value).__name__}: pass a CuPy array, or None to allocate "
        f"one, and hand the result to your library's from_dlpack"
    )


class _Header(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


class _Export:
    """Passes an array on to CuPy, and notes the read-only flag, which CuPy ignores."""

    def __init__(self, lender: Any) -> None:
        self.lender, self.is_read_only = lender, False
        self.__dlpack_device__ = lender.__dlpack_device__

    def __dlpack__(self, **options: Any) -> object:
        capsule = self.lender.__dlpack__(**options)
        if _is_capsule(capsule, _VERSIONED):
            header = _Header.from_address(_capsule_address(capsule, _VERSIONED))
            self.is_read_only = bool(header.flags & _READ_ONLY)
        return capsule


def give_back(
    runtime: Runtime, arguments: Iterable[Any], views: Iterable[Array], written: Iterable[Any] = ()
) -> None:
    """End a call whose launches are queued. `views` are the arrays that it made of `arguments`."""
    lent = [x for x in arguments if not isinstance(x, runtime.array_type) and is_on_gpu(x)]
    if not lent or runtime.is_capturing():
        return
    tensors = [x for x in lent if is_instance(x, "torch", "Tensor")]
    immutable = [x for x in lent if _is_immutable(x)]
    if tensors:
        _order_pytorch(runtime, tensors, written)
    if len(tensors) + len(immutable) < len(lent):
        # We know no way to reach this library's stream.
        runtime.current_stream().synchronize()
    elif immutable:
        runtime.hold_until_done([*immutable, *views])


def _order_pytorch(runtime: Runtime, tensors: list[Any], written: Iterable[Any]) -> None:
    """Make the call count as an operation on PyTorch's current stream."""
    torch, device, ours = sys.modules["torch"], tensors[0].device, runtime.current_stream().ptr
    theirs = torch.cuda.current_stream(device)
    if theirs.cuda_stream != ours:
        source = (
            torch.cuda.ExternalStream(ours, device) if ours else torch.cuda.default_stream(device)
        )
        theirs.wait_stream(source)
    for tensor in tensors:
        tensor.record_stream(theirs)
    # Or autograd would go on to use a saved tensor that has been overwritten.
    torch.autograd.graph.increment_version([x for x in written if isinstance(x, torch.Tensor)])

"""Borrow the GPU arrays of other libraries, and keep them safe until the kernels have run.

DLPack and `__cuda_array_interface__` make our stream wait for the lender's, but nothing makes the
lender wait for ours. Left at that, it could free or overwrite an array that a queued kernel has yet
to read.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from typing import Any

from cupyloss._core.operands import Array
from cupyloss._gpu.hip_runtimes import require_shared
from cupyloss._gpu.runtime import Runtime

# DLPack's codes for CUDA, ROCm and CUDA managed memory.
_GPUS = (2, 10, 13)
# The handle of a thread's own default stream, which PyTorch refuses. That stream and the legacy
# default stream wait for each other, so the lender is told of the legacy one in its place.
_PER_THREAD = 2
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
    # Numba's mapped arrays are NumPy's, whose DLPack device is the CPU, so that is asked first.
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _GPUS
    return hasattr(value, "__cuda_array_interface__")


def address_of(value: Any) -> int:
    """Of a buffer that needs no wait, and has no offset. It is the first member of a DLTensor."""
    capsule = value.__dlpack__()
    return ctypes.c_uint64.from_address(_capsule_address(capsule, b"dltensor")).value


def _is_immutable(value: object) -> bool:
    return any(is_instance(value, *kind) for kind in _IMMUTABLE)


def borrow(name: str, value: Any, runtime: Runtime, *, is_written: bool = False) -> Array:
    """Return a view of a `value` that `is_on_gpu`, ready for the current stream.

    The view keeps the memory alive. A call that launches on it must end with `give_back`.
    """
    is_tensor = is_instance(value, "torch", "Tensor")
    library = "torch" if is_tensor else type(value).__module__.partition(".")[0]
    require_shared(runtime, library)
    if is_written and is_tensor and value.is_neg():
        raise TypeError(f"{name} is a lazily negated tensor: pass {name}.resolve_neg(), a copy")
    if hasattr(value, "__dlpack_device__"):
        export = _Export(value, runtime)
        view, is_read_only = runtime.cupy.from_dlpack(export), export.is_read_only
    else:
        view, is_read_only = _from_interface(name, value, runtime)
    if is_written and (is_read_only or _is_immutable(value)):
        raise TypeError(
            f"{name} is an immutable {type(value).__name__}: pass a CuPy array, or None to "
            f"allocate one, and hand the result to your library's from_dlpack"
        )
    return view


def _from_interface(name: str, value: Any, runtime: Runtime) -> tuple[Array, bool]:
    """Return a view, and whether it is read-only. CuPy waits for the stream that `value` names."""
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(
            f"{name} is a {type(value).__name__} with a mask, which would be ignored: fill in its "
            f"missing values, and leave samples out with sample_weight"
        )
    address, is_read_only = interface["data"]
    # On any device but the array's own, `asarray` would make a copy. An empty array has no address.
    memory = runtime.cupy.cuda.UnownedMemory(address, 0, value) if address else None
    with runtime.on_device(memory.device_id if memory else runtime.current_device()):
        return runtime.cupy.asarray(value), is_read_only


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

    def __init__(self, lender: Any, runtime: Runtime) -> None:
        self.lender, self.is_read_only = lender, False
        self._legacy_stream = 0 if runtime.is_hip else 1
        self.__dlpack_device__ = lender.__dlpack_device__

    def __dlpack__(self, **options: Any) -> object:
        if options.get("stream") == _PER_THREAD:
            options["stream"] = self._legacy_stream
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
        if ours in (0, _PER_THREAD):
            theirs.wait_stream(torch.cuda.default_stream(device))
        else:
            theirs.wait_stream(torch.cuda.ExternalStream(ours, device))
    for tensor in tensors:
        tensor.record_stream(theirs)
    # Or autograd would go on to use a saved tensor that has been overwritten.
    torch.autograd.graph.increment_version([x for x in written if isinstance(x, torch.Tensor)])

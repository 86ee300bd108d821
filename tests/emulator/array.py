"""The stand-in for ``cupy.ndarray``: views and copies, and no arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from cupyloss._core.layout import Layout
from tests.emulator.memory import MemoryPointer


class Array:
    """Each emulated device has a subclass, since an array's type selects its runtime."""

    alloc: ClassVar[Callable[[int], MemoryPointer]]

    def __init__(self, shape, dtype=float, memptr=None, strides=None) -> None:
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        layout = Layout.dense(shape, np.dtype(dtype))
        if strides is not None:
            layout = layout._replace(strides=tuple(strides))
        elif not layout.size:
            layout = layout._replace(strides=(0,) * len(shape))
        self.shape, self.strides, self.dtype = layout.shape, layout.strides, layout.dtype
        self.ndim, self.size, self.nbytes = len(shape), layout.size, layout.nbytes
        self.itemsize = self.dtype.itemsize
        self.data = self.alloc(self.nbytes) if memptr is None else memptr

    @cached_property
    def _host(self) -> np.ndarray:
        low, high = Layout.of(self, self.data.ptr).extent
        span = (self.data + low).span(high - low)
        return np.ndarray(self.shape, self.dtype, span, -low, self.strides)

    def get(self) -> np.ndarray:
        return self._host.copy()

    def set(self, array: np.ndarray) -> None:
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise ValueError(f"cannot set {self!r} from {array.dtype} of shape {array.shape}")
        self._host[...] = array

    def __getitem__(self, index: Any) -> Self:
        index = index if isinstance(index, tuple) else (index,)
        if not all(i is None or i is ... or isinstance(i, int | np.integer | slice) for i in index):
            raise TypeError("the emulator has basic indexing only")
        # With an ellipsis NumPy gives a 0-d view, as CuPy does, and not a scalar.
        return self._view(self._host[index if ... in index else (*index, ...)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self._host[index] = value._host if isinstance(value, Array) else value

    @property
    def T(self) -> Self:
        return self._view(self._host.T)

    def transpose(self, *axes: Any) -> Self:
        return self._view(self._host.transpose(*axes))

    def reshape(self, *shape: Any) -> Self:
        return self._view(self._host.reshape(*shape, copy=False))

    def view(self, dtype: Any) -> Self:
        return self._view(self._host.view(dtype))

    def _view(self, host: np.ndarray) -> Self:
        offset = host.ctypes.data - self._host.ctypes.data if host.size else 0
        return type(self)(host.shape, host.dtype, self.data + offset, host.strides)

    def __len__(self) -> int:
        return len(self._host)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise TypeError("Implicit conversion to a NumPy array is not allowed, as in CuPy")

    def __repr__(self) -> str:
        return f"<emulated {self.dtype} array, shape {self.shape}, strides {self.strides}>"

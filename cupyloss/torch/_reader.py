"""Let a loss's rewrite look at tensors, and at the lists and arrays that may stand for them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cupyloss._call.reader import ArrayReader
from cupyloss._core.blocks import NDArray
from cupyloss._core.operands import Array
from cupyloss._core.spec import Spec
from cupyloss.torch._tensors import as_numpy, dtype_of


class _TensorReader(ArrayReader):
    def is_on_gpu(self, value: Array) -> bool:
        return value.is_cuda if isinstance(value, Tensor) else super().is_on_gpu(value)

    def take(self, name: str, value: Array, positions: NDArray) -> Array:
        if not isinstance(value, Tensor):
            return super().take(name, value, positions)
        return value[torch.from_numpy(positions).to(value.device)]

    def _is_capturing(self, value: Array) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def _on_host(self, name: str, value: Array) -> NDArray:
        if not isinstance(value, Tensor):
            return super()._on_host(name, value)
        dtype_of(name, value)
        return as_numpy(value.cpu())


TENSORS = _TensorReader()


def rewritten(
    spec: Spec, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the other arguments of a call, after the loss's rewrite."""
    changes = spec.rewrite({**tensors, **settings}, TENSORS) if spec.rewrite else {}
    return {name: changes.pop(name, x) for name, x in tensors.items()}, {**settings, **changes}

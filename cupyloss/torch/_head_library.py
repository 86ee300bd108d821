"""What a head needs of an array library, as PyTorch gives it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cupyloss._api.loss import Loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.layout import DType, Shape
from cupyloss._heads.head import Head
from cupyloss._heads.library import Library
from cupyloss._heads.spec import HeadSpec
from cupyloss.torch._losses import evaluate
from cupyloss.torch._passes import Arguments
from cupyloss.torch._tensors import DTYPES, TORCH_DTYPES, as_numpy, dtype_of, is_autocast


class Tensors(Library):
    xp = torch

    def __init__(self, device: torch.device) -> None:
        self._device, self.is_host = device, device.type == "cpu"

    def dtype(self, x: Tensor) -> DType:
        return DTYPES[x.dtype]

    def strides(self, x: Tensor) -> Shape:
        return x.stride()

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=self._device)

    def full(self, shape: Shape, value: float, dtype: DType) -> Tensor:
        return torch.full(shape, value, dtype=TORCH_DTYPES[dtype], device=self._device)

    def arange(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self._device)

    def copy_finite(self, out: Tensor, x: Tensor) -> None:
        torch.nan_to_num(x, 0, 0, 0, out=out)

    def project(self, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> None:
        if bias is None or self.is_host or not out.dtype == a.dtype == bias.dtype:
            super().project(out, a, b, bias)
        else:
            # BLAS adds the bias as it stores the product, which saves two passes over the logits.
            torch.addmm(bias, a, b, out=out)

    def multiply(self, out: Tensor, a: Tensor, b: Tensor, *, adds: bool) -> None:
        if self.is_host and a.itemsize == 2:
            self.multiply_in_tiles(out, a, b, adds=adds)
        elif out.dtype == a.dtype:
            out.addmm_(a, b, beta=int(adds))
        else:
            try:
                torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(adds), out=out)
            except RuntimeError:
                # PyTorch refuses some cards, BLAS backends and flags, and cannot be asked which.
                self.multiply_in_tiles(out, a, b, adds=adds)

    def positions(self, mask: Tensor) -> Tensor | None:
        return None if self._is_capturing() else mask.nonzero(as_tuple=True)[0]

    def to_host(self, x: Tensor) -> NDArray:
        return np.zeros(0, bool) if self._is_capturing() else as_numpy(x.cpu())

    def apply(
        self,
        loss: Loss[...],
        method: str,
        arrays: Mapping[str, Tensor],
        options: Arguments,
        out: Sequence[Tensor] = (),
        wrt: tuple[str, ...] = (),
        upstreams: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        results = evaluate(loss._spec, method, arrays, options, wrt or None, upstreams, out=out)
        return results[: len(results) - len(wrt)]

    def _is_capturing(self) -> bool:
        return not self.is_host and torch.cuda.is_current_stream_capturing()


def head_of(
    spec: HeadSpec, tensors: Mapping[str, Tensor], settings: Arguments, **more: Any
) -> Head:
    for name, tensor in tensors.items():
        dtype_of(name, tensor)
    given = {
        **settings,
        **{k: DTYPES.get(x, x) for k, x in settings.items() if type(x) is torch.dtype},
    }
    storage, library = given.pop("storage", None), Tensors(tensors[spec.leader].device)
    named = spec.name_arguments((), {**tensors, **given})
    return Head(spec, library, tensors, named, storage=storage, **more)


def as_written(tensor: Tensor) -> Any:
    """Each step has its dtype already, which autocast must not change."""
    return (
        torch.autocast(tensor.device.type, enabled=False) if is_autocast(tensor) else nullcontext()
    )


def scaled(like: Tensor, gradient: Tensor, upstream: Tensor) -> Tensor:
    """Round an input's early gradient, times one upstream gradient or one for each token."""
    factor = upstream.reshape(*like.shape[:-1], 1) if upstream.ndim else upstream
    Tensors(like.device).copy(result := torch.empty_like(like), gradient, factor)
    return result

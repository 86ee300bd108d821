"""Indexing whose gradient is a sparse tensor of the rows that it touched."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cupyloss import getitem_backward
from cupyloss._call import sparse
from cupyloss._core.layout import DType, Shape
from cupyloss._core.scatter import FIRST_INDEX, SOURCE
from cupyloss.torch._index import TENSOR, encode
from cupyloss.torch._private import (
    coalesced,
    eager_apply,
    is_eager,
    is_transformed,
    keep_coalesced,
    raw_stream,
)
from cupyloss.torch._tensors import (
    TORCH_DTYPES,
    as_numpy,
    check_served,
    dtype_of,
    kinds_of,
    library_on,
    materialised,
    savable,
)


def sparse_getitem(x: Tensor, index: Any) -> Tensor:
    if torch.compiler.is_compiling():
        # The compiler has no sparse tensors.
        disable: Any = torch.compiler.disable
        outside: Tensor = disable(sparse_getitem)(x, index)
        return outside
    kinds, _, tensors = encode(index, x.device)
    if kinds != TENSOR or tensors[0].dtype is torch.bool:
        raise TypeError(
            "with sparse=True, index must be one tensor of integers, along the first axis: for "
            "any other index, leave sparse out"
        )
    if is_transformed():
        return x[tensors[0]]
    apply: Any = _apply if is_eager() else SparseGetitem.apply
    result: Tensor = apply(x, tensors[0])
    return result


class SparseGetitem(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(*savable([index]))
        ctx.leaf = x
        # A 0-d index would select a view.
        return x[index] if index.ndim else x[index].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        check_served("x", upstream)
        shape, (index,) = ctx.leaf.shape, ctx.saved_tensors
        sum_rows = _on_cpu if upstream.is_cpu else _on_gpu
        rows, values = sum_rows(materialised(upstream), tuple(shape), materialised(index))
        keep_coalesced(ctx.leaf, rows)
        return coalesced(rows, values, shape), None


_apply = eager_apply(SparseGetitem)


def _on_cpu(upstream: Tensor, shape: Shape, index: Tensor) -> tuple[Tensor, Tensor]:
    dtype_of("x", upstream)
    rows, sums = getitem_backward.sparse(as_numpy(upstream), shape, as_numpy(index))
    values = upstream.new_empty(sums.shape)
    as_numpy(values)[...] = sums
    return torch.from_numpy(rows), values


def _on_gpu(upstream: Tensor, shape: Shape, index: Tensor) -> tuple[Tensor, Tensor]:
    device, index = upstream.device, index.to(upstream.device)
    kinds = kinds_of((SOURCE, FIRST_INDEX), (upstream, index))
    sizes = (shape, (), upstream.shape, upstream.stride(), index.shape, index.stride())
    arrays = sparse.Arrays(_maker(device), Tensor.data_ptr, _mark, raw_stream(device.index))
    # Autograd has made the gradient's GPU the current one.
    return sparse.prepared(kinds, library_on(device), sizes).run(arrays, upstream, index)


def _mark() -> Callable[[], object]:
    event = torch.Event("cuda")
    event.record()
    return event.synchronize


@cache
def _maker(device: torch.device) -> Any:
    def new(shape: Shape, dtype: DType) -> Tensor:
        return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=device)

    return new

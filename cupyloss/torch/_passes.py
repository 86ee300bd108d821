"""One pass of a loss on tensors, without autograd.

PyTorch allocates every result and the workspace. So CuPy's pool stays empty, and PyTorch's rules
for streams and graph capture cover all the memory that a kernel touches.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from cupyloss._call import addresses
from cupyloss._call.losses import collect
from cupyloss._core import options, results
from cupyloss._core.operands import Direction
from cupyloss._core.problem import Stage, problem_type
from cupyloss._core.request import Request
from cupyloss._core.slots import gradient_slot
from cupyloss._core.spec import Call, Spec
from cupyloss._core.values import check_values
from cupyloss._gpu.runtime import cupy_runtime
from cupyloss.torch._tensors import (
    DTYPES,
    TORCH_DTYPES,
    as_numpy,
    check_served,
    dtype_of,
    layout_of,
    raw_stream,
)

Arguments = Mapping[str, Any]


def bind(spec: Spec, arguments: Arguments) -> Call:
    dtype = arguments.get("dtype")
    return spec.bind((), {**arguments, "dtype": DTYPES.get(dtype, dtype)})


def new_values(spec: Spec, call: Call) -> list[Tensor]:
    """Allocate the results of a loss. The lengths may be symbolic."""
    arrays = dict(zip(spec.slots, call.arrays, strict=True))
    predictions = {spec.names[s]: arrays[s] for s in spec.slots_with(Direction.PREDICTION)}
    options.check_reduction(call.reduction)
    is_reduced, variant = call.reduction != "none", call.settings.variant
    own = [dtype_of(name, tensor) for name, tensor in predictions.items()]
    is_wide = is_reduced or len(spec.values) > 1
    dtype = TORCH_DTYPES[
        results.value_dtype(own, results.checked_dtype(call.dtype), is_wide=is_wide)
    ]
    whole, axis = results.common_shape({k: tuple(x.shape) for k, x in predictions.items()}, variant)
    functor = variant.functor or spec.functor
    axes = problem_type(functor).axes_of_loss(functor, variant, len(whole), axis)
    shape, first = () if is_reduced else tuple(whole[i] for i in axes), call.arrays[0]
    if len(shape) == first.ndim and shape == first.shape:
        return [torch.empty_like(first, dtype=dtype) for _ in spec.values]
    return [first.new_empty(shape, dtype=dtype) for _ in spec.values]


def launch(
    loaded: addresses.Loaded,
    device: torch.device,
    operands: Sequence[Tensor],
    numbers: tuple[float, ...] = (),
    workspace: Tensor | None = None,
) -> Tensor | None:
    """Queue a plan on PyTorch's current stream, and return its workspace."""
    if workspace is None and loaded.workspace_nbytes:
        workspace = torch.empty(loaded.workspace_nbytes, dtype=torch.uint8, device=device)
    pointers = [x.data_ptr() for x in operands]
    pointers.append(0 if workspace is None else workspace.data_ptr())
    previous = torch.cuda._exchange_device(index := device.index)
    try:
        loaded.launch(pointers, numbers, raw_stream(index))
    finally:
        torch.cuda._maybe_exchange_device(previous)
    return workspace


class Pass:
    """A checked and planned call, which runs on any tensors that are laid out as these are."""

    def __init__(
        self,
        request: Request,
        tensors: Mapping[str, Tensor],
        settings: Arguments,
        upstreams: Sequence[Tensor] = (),
        stage: Stage = Stage.ALONE,
        *,
        in_place: bool = False,
    ) -> None:
        """With `in_place`, each gradient overwrites its input."""
        spec, first = request.spec, tensors[request.spec.leader]
        check_served(spec.leader, first)
        call = bind(spec, {**tensors, **settings})
        upstream = tuple(upstreams) if upstreams[1:] else next(iter(upstreams), None)
        form, given, scalars = collect(request, call, upstream)
        slot_of = {name: slot for slot, name in spec.names.items()}
        self._slots = [*map(slot_of.__getitem__, tensors), *spec.upstreams[: len(upstreams)]]
        for slot in given:
            dtype_of(spec.names[slot], given[slot])
            if given[slot].device != first.device:
                raise TypeError(
                    f"{spec.names[slot]} is on {given[slot].device} but the first input is on "
                    f"{first.device}: pass {spec.names[slot]}.to('{first.device}')"
                )

        fresh: dict[int, Tensor] = {}
        if spec.values[0] in request.results:
            fresh |= zip(spec.values, new_values(spec, call), strict=True)
        sources = sorted(
            request.differentiated, key=lambda s: request.results.index(gradient_slot(s))
        )
        self._overwritten = [self._slots.index(slot) for slot in sources if in_place]
        for slot in sources:
            fresh[gradient_slot(slot)] = given[slot] if in_place else torch.empty_like(given[slot])
        allocated = list(fresh.values())[: len(fresh) - len(self._overwritten)]
        self._fresh = [(x.shape, x.stride(), x.dtype) for x in allocated]
        operands = {slot: given[slot] for slot in self._slots} | fresh
        layouts = {slot: layout_of(spec.names[slot], x) for slot, x in operands.items()}

        self._device, self._index = first.device, first.get_device()
        with torch.cuda.device(self._index) if first.is_cuda else nullcontext():
            runtime = cupy_runtime() if first.is_cuda else None
            self._prepared = addresses.prepare(form._replace(stage=stage), layouts, runtime)
        self._numbers = scalars.numbers(self._prepared.problem, call)
        self.shares_workspace = first.is_cuda and self._prepared.on_gpu.shares_workspace

    def run(
        self, tensors: Sequence[Tensor], workspace: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor | None]:
        """Take the tensors and the upstream gradients. Return the new results and the workspace."""
        prepared, device = self._prepared, self._device
        fresh = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in self._fresh
        ]
        operands = [*tensors, *fresh, *map(tensors.__getitem__, self._overwritten)]
        if self._index < 0:
            prepared.on_cpu(list(map(as_numpy, operands)), self._numbers)
            return fresh, None
        return fresh, launch(prepared.on_gpu, device, operands, self._numbers, workspace)

    def check(self, tensors: Sequence[Tensor]) -> None:
        """Wait for the GPU, and raise for a bad label or target."""
        if self._index >= 0 and not torch.cuda.is_current_stream_capturing():
            problem = self._prepared.problem
            for slot in problem.checked:
                check_values(problem, slot, lambda s: as_numpy(tensors[self._slots.index(s)].cpu()))

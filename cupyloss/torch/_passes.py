"""One pass of a loss on tensors, without autograd.

PyTorch allocates every result and the workspace. So CuPy's pool stays empty, and PyTorch's rules
for streams and graph capture cover all the memory that a kernel touches.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cupyloss._call.classes import Sizes
from cupyloss._call.losses import collect
from cupyloss._call.numbers import Numbers
from cupyloss._call.prepared import Prepared, calls_of
from cupyloss._call.shortcuts import Found, Key, Place, find
from cupyloss._core import results
from cupyloss._core.problem import Form
from cupyloss._core.request import Request, one_or_all
from cupyloss._core.spec import Call, Spec
from cupyloss._core.values import check_values
from cupyloss._gpu.call import GpuCall
from cupyloss.torch._private import raw_stream
from cupyloss.torch._tensors import (
    DTYPES,
    TORCH_DTYPES,
    as_numpy,
    check_served,
    dtype_of,
    kinds_of,
    library_on,
)

Arguments = Mapping[str, Any]


def bind(spec: Spec, arguments: Arguments) -> Call:
    dtype = arguments.get("dtype")
    return spec.bind((), {**arguments, "dtype": DTYPES.get(dtype, dtype)})


def new_values(spec: Spec, call: Call) -> list[Tensor]:
    """Allocate the results of a loss. The lengths may be symbolic."""
    inputs = {
        slot: (tuple(x.shape), dtype_of(spec.names[slot], x))
        for slot, x in zip(spec.slots, call.arrays, strict=True)
        if x is not None
    }
    own = results.outline(
        spec, call.settings.variant, call.reduction, results.checked_dtype(call.dtype), inputs
    )
    shape, dtype, first = own.value_shape, TORCH_DTYPES[own.value_dtype], call.arrays[0]
    if len(shape) == first.ndim and shape == first.shape:
        return [torch.empty_like(first, dtype=dtype) for _ in spec.values]
    return [first.new_empty(shape, dtype=dtype) for _ in spec.values]


def look_up(
    spec: Spec, key: Key, tensors: Mapping[str, Tensor], settings: Arguments
) -> tuple[Place, Found | None]:
    """Complete the `key` of a shortcut. Return its place, and its target and numbers if any."""
    given = tuple(settings.values())
    key = (*key, *tensors, *settings, *map(type, given))
    found, choice = find(key, given, spec, (), {**tensors, **settings})
    if found is None:
        hash(given)  # This refuses an array as an option, which could change unseen.
    return (key, choice), found


def form_of(
    request: Request, call: Call, names: Sequence[str], upstreams: Sequence[Tensor] = ()
) -> tuple[Form, list[int]]:
    """Return too the slots of the tensors of these `names`, and then of the upstream gradients."""
    spec = request.spec
    form, given = collect(request, call, one_or_all(upstreams) if upstreams else None)
    for slot, tensor in given.items():
        dtype_of(spec.names[slot], tensor)
    return form, [*spec.slots_of(names), *spec.upstreams[: len(upstreams)]]


class Pass:
    """The calls of one form on tensors that are like these but for their sizes."""

    def __init__(self, form: Form, slots: Sequence[int], tensors: Sequence[Tensor]) -> None:
        spec, self._slots = form.request.spec, slots
        first = tensors[slots.index(spec.slots[0])]
        check_served(spec.leader, first)
        for slot, tensor in zip(slots, tensors, strict=True):
            if tensor.device != first.device:
                raise TypeError(
                    f"{spec.names[slot]} is on {tensor.device} but the first input is on "
                    f"{first.device}: pass {spec.names[slot]}.to('{first.device}')"
                )
        self.form, self.device = form, first.device
        self._calls = calls_of(form, kinds_of(slots, tensors), library_on(first.device))
        self.prepared = self._calls.prepared

    def run(
        self,
        prepared: Prepared,
        tensors: Sequence[Tensor],
        numbers: Numbers,
        workspace: Tensor | None = None,
    ) -> tuple[list[Tensor], Tensor | None]:
        """Return the new results, and the workspace if a backward pass can take it up."""
        call, allocations, per_count = prepared
        fresh = [allocate(*arguments) for allocate, arguments in allocations]
        if type(call) is not GpuCall:
            call.run(list(map(as_numpy, (*tensors, *fresh))), numbers.for_kernel(per_count))
            return fresh, None
        shares = call.shares_workspace
        workspace = launch(
            call,
            self.device,
            (*tensors, *fresh),
            numbers.for_kernel(per_count),
            workspace if shares else None,
        )
        return fresh, workspace if shares else None

    def check(self, sizes: Sizes, tensors: Sequence[Tensor]) -> None:
        """Wait for the GPU, and raise for a bad label or target."""
        if self.device.type != "cpu" and not torch.cuda.is_current_stream_capturing():
            problem = self._calls.problems[sizes]
            given = dict(zip(self._slots, tensors, strict=True))

            def on_host(slot: int) -> Any:
                return as_numpy(given[slot].cpu()) if slot in given else None

            for slot in problem.checked:
                check_values(problem, slot, on_host)


def launch(
    call: GpuCall,
    device: torch.device,
    operands: Sequence[Tensor],
    numbers: tuple[float, ...] = (),
    workspace: Tensor | None = None,
) -> Tensor | None:
    """Queue a call on PyTorch's current stream, and return its workspace."""
    if workspace is None and call.workspace_nbytes:
        workspace = torch.empty(call.workspace_nbytes, dtype=torch.uint8, device=device)
    addresses = [*map(Tensor.data_ptr, operands), 0 if workspace is None else workspace.data_ptr()]
    if (index := device.index) == call.runtime.current_device():
        call.launch(addresses, numbers, raw_stream(index))
    else:
        with torch.cuda.device(index):
            call.launch(addresses, numbers, raw_stream(index))
    return workspace

"""The forward and backward pass of one loss on tensors, without autograd."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from cupyloss import _options
from cupyloss._loss import Loss
from cupyloss._spec import Role
from cupyloss.torch._bridge import current_stream, view, workspace


class Passes:
    """Each method takes all the loss's arguments as `values`, in the order of `names`."""

    def __init__(self, loss: Loss[...]) -> None:
        self.loss, inputs = loss, loss._spec.inputs
        self.arrays = (*inputs, "sample_weight", "divisor")
        parameters = [
            p.replace(annotation="Tensor" if p.default is p.empty else "Tensor | None")
            if p.name in self.arrays
            else p
            for p in inspect.signature(loss).parameters.values()
            if p.name not in ("out", "workspace")
        ]
        self.signature = inspect.Signature(parameters, return_annotation="Tensor")
        self.names = (*self.arrays, *(p.name for p in parameters if p.name not in self.arrays))
        self.positional = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)
        self._predictions = [i for i, role in enumerate(inputs.values()) if role is Role.PREDICTION]
        self._reduction = self.names.index("reduction")
        self._axis = self.names.index("axis") if "axis" in self.names else None

    def new_value(self, values: Sequence[Any]) -> Tensor:
        """Allocate the loss. Arguments that do not fit are left for the loss itself to refuse."""
        first: Tensor = values[0]
        predictions = [values[i] for i in self._predictions if values[i] is not None]
        dtypes = [p.dtype if p.is_floating_point() else torch.float64 for p in predictions]
        dtype = reduce(torch.promote_types, dtypes)
        if values[self._reduction] != "none":
            return first.new_empty((), dtype=dtype if dtype is torch.float64 else torch.float32)
        if self._axis is None and len(predictions) == 1:
            return torch.empty_like(first, dtype=dtype)
        lengths = zip_longest(*(p.shape[::-1] for p in predictions), fillvalue=1)
        shape = [next((n for n in along if n != 1), 1) for along in lengths][::-1]
        if self._axis is not None:
            axis = _options.integer("axis", values[self._axis])
            shape = [n for i, n in enumerate(shape) if axis not in (i, i - len(shape))]
        return first.new_empty(shape, dtype=dtype)

    def new_gradients(self, wanted: Sequence[int], values: Sequence[Any]) -> list[Tensor]:
        return [torch.empty_like(values[i]) for i in wanted]

    def value(self, values: Sequence[Any]) -> Tensor:
        with current_stream(values[0]):
            inputs, options = self._arguments(values)
            result = self.new_value(values)
            self.loss(*inputs, **options, out=view("out", result))
        return result

    def gradients(
        self, upstream: Tensor, wanted: Sequence[int], values: Sequence[Any]
    ) -> list[Tensor]:
        """Return the gradients of the arguments whose positions are `wanted`."""
        with current_stream(values[0]):
            inputs, options = self._arguments(values)
            # The forward pass has checked the labels, if it was asked to.
            options["check"] = False
            results = self.new_gradients(wanted, values)
            self.loss.backward(
                view("grad_output", upstream),
                *inputs,
                **options,
                wrt=tuple([self.names[i] for i in wanted]),
                out=[view("out", result) for result in results],
            )
        return results

    def _arguments(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        arguments = dict(zip(self.names, values, strict=True))
        for name in self.arrays:
            if arguments[name] is not None:
                arguments[name] = view(name, arguments[name])

        inputs = [arguments.pop(name) for name in self.positional]
        arguments["workspace"] = workspace(
            values[0], self, values, lambda: self.loss.workspace_size(*inputs, **arguments)
        )
        return inputs, arguments

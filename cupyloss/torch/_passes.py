"""The forward and backward pass of one loss on tensors, without autograd."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cupyloss._api.loss import Loss
from cupyloss._core import options, results
from cupyloss._core.operands import Direction
from cupyloss._core.problem import problem_type
from cupyloss.torch._bridge import DTYPES, current_stream, dtype_of, view, workspace

_TORCH = {ours: theirs for theirs, ours in DTYPES.items()}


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

    def new_value(self, values: Sequence[Any]) -> Tensor:
        spec, arguments = self.loss._spec, self._named(values)
        # No shape depends on a float, whose value a compiler may keep symbolic.
        known = {k: v for k, v in arguments.items() if not isinstance(v, torch.SymFloat)}
        call = spec.bind((), known)
        predictions = {
            spec.names[s]: arguments[spec.names[s]] for s in spec.slots_with(Direction.PREDICTION)
        }
        options.check_reduction(call.reduction)
        is_reduced = call.reduction != "none"
        own = [dtype_of(name, tensor) for name, tensor in predictions.items()]
        dtype = _TORCH[
            results.value_dtype(own, results.checked_dtype(call.dtype), is_wide=is_reduced)
        ]
        shapes = {name: tuple(tensor.shape) for name, tensor in predictions.items()}
        variant = call.settings.variant
        whole, axis = results.common_shape(shapes, variant)
        functor = variant.functor or spec.functor
        shape = tuple(
            whole[i] for i in problem_type(functor).axes_of_loss(functor, variant, len(whole), axis)
        )
        first: Tensor = values[0]
        if not is_reduced and shape == first.shape:
            return torch.empty_like(first, dtype=dtype)
        return first.new_empty(() if is_reduced else shape, dtype=dtype)

    def new_gradients(self, wanted: Sequence[int], values: Sequence[Any]) -> list[Tensor]:
        return [torch.empty_like(values[i]) for i in wanted]

    def value(self, values: Sequence[Any]) -> Tensor:
        with current_stream(values[0]):
            inputs, keywords = self._arguments(values)
            result = self.new_value(values)
            self.loss(*inputs, **keywords, out=view("out", result))
        return result

    def gradients(
        self, upstream: Tensor, wanted: Sequence[int], values: Sequence[Any]
    ) -> list[Tensor]:
        """Return the gradients of the arguments whose positions are `wanted`."""
        with current_stream(values[0]):
            inputs, keywords = self._arguments(values)
            # The forward pass has checked the labels, if it was asked to.
            keywords["check"] = False
            gradients = self.new_gradients(wanted, values)
            self.loss.backward(
                view("grad_output", upstream),
                *inputs,
                **keywords,
                wrt=tuple([self.names[i] for i in wanted]),
                out=[view("out", result) for result in gradients],
            )
        return gradients

    def _named(self, values: Sequence[Any]) -> dict[str, Any]:
        arguments = dict(zip(self.names, values, strict=True))
        return arguments | {"dtype": DTYPES.get(arguments["dtype"], arguments["dtype"])}

    def _arguments(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        arguments = self._named(values)
        for name in self.arrays:
            if arguments[name] is not None:
                arguments[name] = view(name, arguments[name])

        inputs = [arguments.pop(name) for name in self.positional]
        arguments["workspace"] = workspace(
            values[0], self, values, lambda: self.loss.workspace_size(*inputs, **arguments)
        )
        return inputs, arguments

"""A chain is a head whose results, stacked along a last axis, go to a small loss, its tail.

It serves a loss that couples many tokens, and reads only a few log-probabilities of each. Autograd
joins the two parts by itself. On arrays, the tail runs between the head's two walks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, ParamSpec, cast

import numpy as np

from cupyloss._api.loss import Loss, WithoutHessian
from cupyloss._api.methods import Args, Engine, Keywords, with_methods
from cupyloss._call import arrays as _arrays
from cupyloss._call.explain import Explanation
from cupyloss._core import dtypes, results
from cupyloss._core.operands import Array, Operand
from cupyloss._core.request import Request, request_for, take_apart
from cupyloss._heads.api import invoke, of_those_given, place
from cupyloss._heads.head import Named
from cupyloss._heads.library import Arrays, Library
from cupyloss._heads.spec import HeadSpec

P = ParamSpec("P")


class Parts(NamedTuple):
    """The keywords of a chain's head and of its tail."""

    head: Keywords
    tail: Keywords


Arrange = Callable[[Library, Named, Mapping[str, Any]], Parts]
"""Takes a call's inputs as arrays of one library, and all its arguments as they were given. Returns
the keywords that the parts need beyond the arguments of their own names."""


class ChainSpec(HeadSpec):
    def __init__(
        self,
        declare: Callable[..., Any],
        head: Loss[...],
        tail: Loss[...],
        inputs: Mapping[str, Operand],
        arrange: Arrange,
    ) -> None:
        super().__init__(declare, tail, inputs, None)
        self.head, self.tail, self._arrange = head, tail, arrange
        cast("HeadSpec", head._spec).has_tail = True
        head._spec.title = tail._spec.title = self.title
        self._of_head = (*self.layers[0], "max_memory", "workspace")

    def parts(
        self, library: Library, arrays: Named, given: Mapping[str, Any], *, is_float64: bool
    ) -> Parts:
        """The head gets the layer and the memory, and the tail all other arguments.

        Only a `dtype` that `is_float64` goes to both. A narrower one would round those results.
        """
        head, tail = self._arrange(library, arrays, given)
        head["dtype"] = given["dtype"] if is_float64 else None
        for name, value in given.items():
            if name not in ("objective", "out"):
                (head if name in self._of_head else tail).setdefault(name, value)
        return Parts(head, tail)


def chain(
    head: Loss[...], tail: Loss[...], inputs: Mapping[str, Operand], arrange: Arrange
) -> Callable[[Callable[P, None]], WithoutHessian[P]]:
    """Make a chain of a function that has its signature and docstring, as `loss` makes a loss."""

    def decorate(declare: Callable[P, None]) -> WithoutHessian[P]:
        spec = ChainSpec(declare, head, tail, inputs, arrange)
        engine = Engine(_invoke, _workspace_size, _explain)
        return cast("WithoutHessian[P]", with_methods(spec, engine))

    return decorate


def _parts(request: Request, args: Args, kwargs: Keywords) -> tuple[ChainSpec, Request, Parts]:
    spec = cast("ChainSpec", request.spec)
    given = spec.name_arguments(args, kwargs)
    if _arrays.is_dask(given[spec.leader]):
        raise TypeError(f"{spec.name} takes no Dask arrays: map it over blocks of samples")
    first, runtime = _arrays.as_array(spec.leader, given[spec.leader])
    with runtime.on_device(first.data.device_id) if runtime else nullcontext():
        arrays = {
            name: place(spec, name, given[name], runtime)
            for name in spec.inputs
            if spec.is_array(name, given[name])
        }
        dtype = results.checked_dtype(given.get("dtype"))
        is_float64 = dtype is not None and dtype == dtypes.FLOAT64
        parts = spec.parts(Arrays(runtime), arrays, given, is_float64=is_float64)
    return spec, of_those_given(request, arrays), parts


def _invoke(request: Request, upstream: Array, args: Args, kwargs: Keywords) -> Any:
    spec, own, (head, tail) = _parts(request, args, kwargs)
    if request.method == "value":
        return spec.tail(np.stack(spec.head(**head), -1), **tail, out=kwargs.get("out"))
    take_apart(own.structure, out := kwargs.get("out"), {})
    value = None
    if request.method == "value_and_grad":
        value, out = out or (None, None)

    def upstreams_of(results: list[Array]) -> list[Array]:
        nonlocal value
        link = np.stack(results, -1)
        if request.method == "backward":
            slopes = spec.tail.backward(upstream, link, **tail)
        else:
            value, slopes = spec.tail.value_and_grad(
                link, **tail, grad_output=upstream, out=(value, None)
            )
        return [slopes[..., i] for i in range(len(results))]

    backward = request_for(spec.head._spec, "backward", request.wrt)
    gradients = invoke(backward, None, (), {**head, "out": out}, upstreams_of)
    return gradients if request.method == "backward" else (value, gradients)


def _workspace_size(request: Request, args: Args, kwargs: Keywords) -> int:
    spec, _, parts = _parts(request, args, kwargs)
    return spec.head.workspace_size(**parts.head, wrt=request.wrt)


def _explain(request: Request, upstream: Array, args: Args, kwargs: Keywords) -> Explanation:
    spec, _, parts = _parts(request, args, kwargs)
    return spec.head.explain(**parts.head, method=request.method, wrt=request.wrt)

"""The loss object: the call and its methods, written once for every loss.

A loss is a plain function with functions as attributes. So ``help``, `inspect.signature`, pickle
and Jupyter treat it and its methods as what they appear to be.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from typing import Any, ParamSpec, Protocol, cast, overload

import numpy as np

from cupyloss._api.docstrings import METHOD_DOCS, with_shared_parameters
from cupyloss._api.publish import publish
from cupyloss._call import shortcuts
from cupyloss._call.arrays import is_dask
from cupyloss._call.explain import Explanation, explain_loss
from cupyloss._call.losses import evaluate, examine, workspace_nbytes
from cupyloss._call.reader import rewritten
from cupyloss._core import options
from cupyloss._core.functor import Functor, Settings
from cupyloss._core.links import Link
from cupyloss._core.operands import Array, Operand
from cupyloss._core.request import Request, Wrt, request_for
from cupyloss._core.rewrite import Rewrite
from cupyloss._core.spec import Call, Shared, Spec
from cupyloss._gpu.runtime import RUNTIMES

P = ParamSpec("P")


class Loss(Protocol[P]):
    """The type of a loss. A ParamSpec cannot take extra keywords, hence the looser overloads."""

    __name__: str
    _spec: Spec

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Array: ...

    @overload
    def backward(self, grad_output: Array, *args: P.args, **kwargs: P.kwargs) -> Any: ...
    @overload
    def backward(self, grad_output: Array, *args: Any, wrt: Wrt, **kwargs: Any) -> Any: ...

    @overload
    def value_and_grad(self, *args: P.args, **kwargs: P.kwargs) -> tuple[Array, Any]: ...
    @overload
    def value_and_grad(self, *args: Any, wrt: Wrt, **kwargs: Any) -> tuple[Array, Any]: ...
    @overload
    def value_and_grad(
        self, *args: Any, grad_output: Array, **kwargs: Any
    ) -> tuple[Array, Any]: ...

    def grad_and_hessian(
        self, *args: Any, positive: bool = False, **kwargs: Any
    ) -> tuple[Array, Array]: ...

    def workspace_size(self, *args: Any, **kwargs: Any) -> int: ...

    def explain(self, *args: Any, method: str = "value", **kwargs: Any) -> Explanation: ...


def loss(
    functor: Functor,
    inputs: Mapping[str, Operand],
    *,
    results: int = 1,
    mean_by_weight: bool = False,
    link: Link | None = None,
    rewrite: Rewrite | None = None,
    on_dask: Callable[[Request, Call, Array], Any] | None = None,
) -> Callable[[Callable[P, Settings]], Loss[P]]:
    """Make a loss of a function that has its signature and docstring, and checks its options.

    That function ends in ``**shared: Unpack[Shared]``, and need not look at those or its inputs.
    `Spec` explains the keywords.
    """

    def decorate(declare: Callable[P, Settings]) -> Loss[P]:
        spec = Spec(
            declare,
            functor,
            inputs,
            results=results,
            mean_by_weight=mean_by_weight,
            link=link,
            rewrite=rewrite,
            on_dask=on_dask,
        )
        return cast("Loss[P]", _build(spec, declare))

    return decorate


def _build(spec: Spec, declare: Callable[..., Settings]) -> Callable[..., Any]:
    just_value = request_for(spec, "value")
    just_gradients = request_for(spec, "backward")
    fused = request_for(spec, "value_and_grad")

    def invoke(request: Request, upstream: Array, args: Any, kwargs: dict[str, Any]) -> Any:
        if spec.rewrite:
            args, kwargs = rewritten(spec, args, kwargs)
        lookup, kind = None, type(args[0] if args else None)
        if (runtime := RUNTIMES.get(kind)) or kind is np.ndarray:
            head = (request, runtime, runtime and runtime.current_device(), len(args), *kwargs)
            shortcut, lookup = shortcuts.find(head, (*args, upstream, *kwargs.values()), kind)
            if shortcut:
                return shortcut(lookup[1])
        call = spec.bind(args, kwargs)
        if type(call.arrays[0]) not in RUNTIMES and is_dask(call.arrays[0]):
            if spec.on_dask:
                return spec.on_dask(request, call, upstream)
            from cupyloss._dask import evaluate_loss

            arguments = inspect.signature(value).bind(*args, **kwargs).arguments
            return evaluate_loss(value, request, call, arguments, upstream)
        return evaluate(request, call, upstream, lookup)

    def value(*args: Any, **kwargs: Any) -> Any:
        return invoke(just_value, None, args, kwargs)

    def backward(grad_output: Array, *args: Any, wrt: Wrt = None, **kwargs: Any) -> Any:
        if grad_output is None:
            raise TypeError("grad_output must be a number or an array, got None: pass 1.0")
        request = just_gradients if wrt is None else request_for(spec, "backward", wrt)
        return invoke(request, grad_output, args, kwargs)

    def value_and_grad(*args: Any, grad_output: Array = None, wrt: Wrt = None, **kw: Any) -> Any:
        request = fused if wrt is None else request_for(spec, "value_and_grad", wrt)
        return invoke(request, grad_output, args, kw)

    def grad_and_hessian(*args: Any, positive: bool = False, **kwargs: Any) -> Any:
        request = request_for(spec, "grad_and_hessian", None, options.flag("positive", positive))
        return invoke(request, None, args, _unreduced(kwargs))

    def workspace_size(*args: Any, **kwargs: Any) -> int:
        # One size serves every method, so what only tells the methods apart is dropped.
        for name in {"grad_output", "wrt", "positive", "out", "workspace"} - spec.inputs.keys():
            kwargs.pop(name, None)
        call = spec.bind(*rewritten(spec, args, kwargs, wants_bounds=False))
        with examine(just_value, call) as (problem, runtime):
            return workspace_nbytes(problem, runtime)

    def explain(
        *args: Any, method: str = "value", grad_output: Array = None, wrt: Wrt = None, **kwargs: Any
    ) -> Explanation:
        request = request_for(spec, method, wrt)
        kwargs = _unreduced(kwargs) if method == "grad_and_hessian" else kwargs
        call = spec.bind(*rewritten(spec, args, kwargs))
        with examine(request, call, grad_output) as (problem, runtime):
            return explain_loss(problem, runtime)

    methods: list[Callable[..., Any]] = [backward, value_and_grad, workspace_size, explain]
    if spec.has_hessian:
        methods.append(grad_and_hessian)
    attach_methods(value, declare, methods)
    vars(value)["_spec"] = spec
    return value


def attach_methods(
    value: Callable[..., Any],
    declare: Callable[..., Any],
    methods: Iterable[Callable[..., Any]],
    *,
    size_takes_wrt: bool = False,
) -> None:
    """Make `value` the loss that `declare` describes, with names, signatures and docstrings."""
    declared = inspect.signature(declare).parameters
    own = [*(p for p in declared.values() if p.kind != p.VAR_KEYWORD), *_SHARED]
    unreduced = [parameter for parameter in own if parameter.name != "reduction"]
    first = Parameter("grad_output", Parameter.POSITIONAL_OR_KEYWORD, annotation="Array")
    wrt, upstream = _keyword("wrt", None, "Wrt"), _keyword("grad_output", None, "Array")
    positive = _keyword("positive", False, "bool")
    signatures = {
        "backward": ([first, *own, wrt], "Array | tuple[Array, ...]"),
        "value_and_grad": ([*own, upstream, wrt], "tuple[Array, Array | tuple[Array, ...]]"),
        "workspace_size": ([*own, wrt] if size_takes_wrt else own, "int"),
        "explain": ([*own, _keyword("method", "value", "str"), upstream, wrt], "Explanation"),
        "grad_and_hessian": ([*unreduced, positive], "tuple[Array, Array]"),
    }
    name = declare.__name__
    module = declare.__module__ if name.startswith("_") else "cupyloss"
    publish(value, name, own, "Array", module)
    value.__doc__ = with_shared_parameters(inspect.getdoc(declare) or "", "reduction" in declared)
    for function in methods:
        method = function.__name__
        publish(function, f"{name}.{method}", *signatures[method], module)
        function.__doc__ = METHOD_DOCS[method].format(loss=name)
        setattr(value, method, function)


def _unreduced(kwargs: dict[str, Any]) -> dict[str, Any]:
    if kwargs.setdefault("reduction", "none") != "none":
        raise TypeError(
            f"grad_and_hessian is always unreduced: leave out reduction={kwargs['reduction']!r}, "
            f"and scale with divisor"
        )
    return kwargs


def _keyword(name: str, default: object, annotation: str) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_SHARED = [
    _keyword(name, Call._field_defaults[name], annotation.__forward_arg__)
    for name, annotation in Shared.__annotations__.items()
]

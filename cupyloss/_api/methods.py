"""The call of a loss and its methods, written once for every loss and head.

A loss is a plain function with functions as attributes. So ``help``, `inspect.signature`, pickle
and Jupyter treat it and its methods as what they appear to be.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from cupyloss._api.signatures import attach_methods
from cupyloss._call.explain import Explanation
from cupyloss._core import options
from cupyloss._core.operands import Array
from cupyloss._core.request import Request, Wrt, request_for
from cupyloss._core.spec import Spec

Args: TypeAlias = tuple[Any, ...]
Keywords: TypeAlias = dict[str, Any]


class Engine(NamedTuple):
    """What runs a kind of loss. Each takes the arguments as the caller wrote them."""

    invoke: Callable[[Request, Array, Args, Keywords], Any]
    """The array is the upstream gradient."""
    workspace_size: Callable[[Request, Args, Keywords], int]
    explain: Callable[[Request, Array, Args, Keywords], Explanation]


def with_methods(spec: Spec, engine: Engine) -> Callable[..., Any]:
    invoke = engine.invoke
    just_value = request_for(spec, "value")
    just_gradients = request_for(spec, "backward")
    fused = request_for(spec, "value_and_grad")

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

    def workspace_size(*args: Any, wrt: Wrt = None, **kwargs: Any) -> int:
        # One size serves every method, so what only tells the methods apart is dropped.
        for name in {"grad_output", "positive", "out", "workspace"} - spec.inputs.keys():
            kwargs.pop(name, None)
        return engine.workspace_size(request_for(spec, "backward", wrt), args, kwargs)

    def explain(
        *args: Any, method: str = "value", grad_output: Array = None, wrt: Wrt = None, **kwargs: Any
    ) -> Explanation:
        kwargs = _unreduced(kwargs) if method == "grad_and_hessian" else kwargs
        return engine.explain(request_for(spec, method, wrt), grad_output, args, kwargs)

    methods: list[Callable[..., Any]] = [backward, value_and_grad, workspace_size, explain]
    attach_methods(value, spec, [*methods, grad_and_hessian] if spec.has_hessian else methods)
    vars(value)["_spec"], spec.function = spec, value
    return value


def _unreduced(kwargs: Keywords) -> Keywords:
    if kwargs.setdefault("reduction", "none") != "none":
        raise TypeError(
            f"grad_and_hessian is always unreduced: leave out reduction={kwargs['reduction']!r}, "
            f"and scale with divisor"
        )
    return kwargs

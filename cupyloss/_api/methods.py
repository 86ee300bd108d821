"""The call of a loss and its methods, written once for every loss and head.

A loss is a plain function with functions as attributes. So ``help``, `inspect.signature`, pickle
and Jupyter treat it and its methods as what they appear to be.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeAlias

from cupyloss._api.signatures import attach_methods
from cupyloss._call.explain import Explanation
from cupyloss._core import options
from cupyloss._core.functor import Functor, Settings
from cupyloss._core.operands import TARGETS, Array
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


_WHO_HAS = {
    "grad_and_hessian": "the elementwise losses and those of a softmax",
    "hvp": "the elementwise losses and the two softmax cross-entropies",
}


class _Lacking:
    """Stands for a method that a loss lacks: a function cannot word its own AttributeError."""

    def __init__(self, loss: str, method: str) -> None:
        self.__doc__ = (
            f"{loss} has no {method}, which is for {_WHO_HAS[method]}. For its gradient, call "
            f"{loss}.value_and_grad"
        )

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"<{self.__doc__}>"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AttributeError(self.__doc__)


def with_methods(spec: Spec, engine: Engine) -> Callable[..., Any]:
    invoke = engine.invoke
    just_value = request_for(spec, "value")
    just_gradients = request_for(spec, "backward")
    fused = request_for(spec, "value_and_grad")
    product: Any = spec.product and with_methods(_product_spec(spec, spec.product), engine)

    def value(*args: Any, **kwargs: Any) -> Any:
        return invoke(just_value, None, args, kwargs)

    def backward(grad_output: Array, *args: Any, wrt: Wrt = None, **kwargs: Any) -> Any:
        if grad_output is None:
            raise TypeError("grad_output must be a number or an array, got None: pass 1.0")
        request = just_gradients if wrt is None else request_for(spec, "backward", wrt)
        try:
            return invoke(request, grad_output, args, kwargs)
        except TypeError:
            _blame_if_left_out(spec, "backward", grad_output, args, kwargs)
            raise

    def value_and_grad(*args: Any, grad_output: Array = None, wrt: Wrt = None, **kw: Any) -> Any:
        request = fused if wrt is None else request_for(spec, "value_and_grad", wrt)
        try:
            return invoke(request, grad_output, args, kw)
        except TypeError:
            if grad_output is None and not _fits(spec, args, kw) and _fits(spec, args[1:], kw):
                raise TypeError(
                    f"{spec.name}.value_and_grad() got one positional argument too many: it takes "
                    f"{_inputs(spec)}, and grad_output and all options by keyword"
                ) from None
            raise

    def grad_and_hessian(*args: Any, positive: bool = False, **kwargs: Any) -> Any:
        request = request_for(spec, "grad_and_hessian", None, options.flag("positive", positive))
        return invoke(request, None, args, _unreduced(kwargs))

    def hvp(vector: Array, *args: Any, **kwargs: Any) -> Any:
        if vector is None:
            raise TypeError("vector must be an array, got None")
        try:
            if product:
                return product.backward(1.0, *args, vector=vector, **kwargs)
            return invoke(request_for(spec, "hvp"), vector, args, kwargs)
        except TypeError:
            _blame_if_left_out(spec, "hvp", vector, args, kwargs)
            raise

    def first_of(args: Args, kwargs: Keywords) -> Array:
        """Where `hvp` is only planned, the first input stands in for the vector."""
        return args[0] if args else kwargs.get(spec.leader)

    def workspace_size(*args: Any, wrt: Wrt = None, **kwargs: Any) -> int:
        # One size serves every method, so what only tells the methods apart is dropped.
        for name in {"grad_output", "positive", "out", "workspace"}.difference(spec.parameters):
            kwargs.pop(name, None)
        size = engine.workspace_size(request_for(spec, "backward", wrt), args, kwargs)
        if product:
            size = max(size, product.workspace_size(*args, vector=first_of(args, kwargs), **kwargs))
        return size

    def explain(
        *args: Any, method: str = "value", grad_output: Array = None, wrt: Wrt = None, **kwargs: Any
    ) -> Explanation:
        if method == "hvp":
            grad_output = first_of(args, kwargs)
            if product:
                return product.explain(*args, vector=grad_output, method="backward", **kwargs)
        kwargs = _unreduced(kwargs) if method == "grad_and_hessian" else kwargs
        return engine.explain(request_for(spec, method, wrt), grad_output, args, kwargs)

    methods: list[Callable[..., Any]] = [backward, value_and_grad, workspace_size, explain]
    methods += [grad_and_hessian] * spec.has_hessian + [hvp] * spec.has_hvp
    attach_methods(value, spec, methods)
    for method in _WHO_HAS:
        vars(value).setdefault(method, _Lacking(spec.name, method))
    vars(value).update(_spec=spec, _product=product)
    spec.function = value
    return value


def _fits(spec: Spec, args: Args, kwargs: Keywords) -> bool:
    """Whether the call has its inputs, each once. Its options are not looked at."""
    inputs = {name: x for name, x in kwargs.items() if name in spec.inputs}
    own = inspect.signature(spec.declare).parameters.values()
    try:
        inspect.Signature([x for x in own if x.name in spec.inputs]).bind(*args, **inputs)
    except TypeError:
        return False
    return True


def _inputs(spec: Spec) -> str:
    own = inspect.signature(spec.declare).parameters.values()
    return ", ".join(x.name for x in own if x.kind is x.POSITIONAL_OR_KEYWORD)


def _blame_if_left_out(spec: Spec, method: str, first: Array, args: Args, kwargs: Keywords) -> None:
    """Without the method's own first argument the inputs shift, and the last seems missing."""
    if options.is_number(first) or _fits(spec, args, kwargs):
        return
    if _fits(spec, (first, *args), kwargs):
        name = "vector" if method == "hvp" else "grad_output"
        advice = "" if method == "hvp" else ". For the plain gradient, pass 1.0 as grad_output"
        raise TypeError(
            f"{spec.name}.{method}() is one argument short: it takes {name} first, and then "
            f"{_inputs(spec)}{advice}"
        ) from None


def _product_spec(spec: Spec, functor: Functor) -> Spec:
    """Describe the loss whose gradient is the Hessian of `spec` times its input `vector`."""

    def declare(*args: Any, vector: Array, **kwargs: Any) -> Settings:
        return spec.declare(*args, **kwargs)

    *own, shared = inspect.signature(spec.declare).parameters.values()
    vector = inspect.Parameter("vector", inspect.Parameter.KEYWORD_ONLY)
    vars(declare)["__signature__"] = inspect.Signature([*own, vector, shared])
    declare.__name__ = f"{spec.name}.hvp"
    inputs = {**spec.inputs, "vector": TARGETS}
    product = Spec(declare, functor, inputs, mean_by_weight=spec.mean_by_weight)
    product.qualname = f"{spec.qualname}._product"
    return product


def _unreduced(kwargs: Keywords) -> Keywords:
    if kwargs.setdefault("reduction", "none") != "none":
        raise TypeError(
            f"grad_and_hessian is always unreduced: leave out reduction={kwargs['reduction']!r}, "
            f"and scale with divisor"
        )
    return kwargs

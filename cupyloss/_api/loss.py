"""Make a loss of a functor, and send its calls to the kernels, to NumPy or to Dask."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Protocol, cast, overload, runtime_checkable

from cupyloss._api.methods import Args, Engine, Keywords, with_methods
from cupyloss._call import shortcuts
from cupyloss._call.arrays import is_dask
from cupyloss._call.explain import Explanation, explain_loss
from cupyloss._call.losses import evaluate, examine
from cupyloss._call.prepared import workspace_nbytes
from cupyloss._call.reader import rewritten
from cupyloss._core.functor import Functor, Settings
from cupyloss._core.links import Link
from cupyloss._core.operands import Array, Operand
from cupyloss._core.request import Request, Wrt, request_for
from cupyloss._core.rewrite import Rewrite
from cupyloss._core.spec import Call, Spec
from cupyloss._gpu.runtime import RUNTIMES

P = ParamSpec("P")


class _ByItsSpec(type(Protocol)):  # type: ignore[misc]
    """A loss is a function, and has no class of its own. So `isinstance` asks this."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(getattr(instance, "_spec", None), Spec)


@runtime_checkable
class Loss(Protocol[P], metaclass=_ByItsSpec):
    """The type of a loss, built in or made of a formula, for annotations and `isinstance`.

    A loss is a function with the methods ``backward``, ``value_and_grad``, ``workspace_size`` and
    ``explain``. Some also have ``grad_and_hessian`` and ``hvp``. On the others, these two
    attributes are false, and a call of either is an error.

    Examples
    --------
    >>> import cupyloss as cl
    >>> isinstance(cl.mse_loss, cl.Loss), isinstance(cl.getitem_backward, cl.Loss)
    (True, False)
    """

    __module__: str = "cupyloss"
    __name__: str
    _spec: Spec

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Array: ...

    # A ParamSpec cannot take extra keywords, hence the looser overloads.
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

    def hvp(self, vector: Array, *args: P.args, **kwargs: P.kwargs) -> Array: ...

    def workspace_size(self, *args: Any, **kwargs: Any) -> int: ...

    def explain(self, *args: Any, method: str = "value", **kwargs: Any) -> Explanation: ...


class NoSuchMethod:
    """A type checker refuses to call this."""


class WithoutHvp(Loss[P], Protocol[P]):
    hvp: NoSuchMethod  # type: ignore[assignment]


class WithoutHessian(WithoutHvp[P], Protocol[P]):
    grad_and_hessian: NoSuchMethod  # type: ignore[assignment]


def without_hvp(made: Loss[P]) -> WithoutHvp[P]:
    """Tell type checkers, which cannot read it from the functor."""
    return cast("WithoutHvp[P]", made)


def without_hessian(made: Loss[P]) -> WithoutHessian[P]:
    """As `without_hvp`, for a loss that lacks ``grad_and_hessian`` too."""
    return cast("WithoutHessian[P]", made)


def loss(
    functor: Functor,
    inputs: Mapping[str, Operand],
    *,
    results: int = 1,
    mean_by_weight: bool = False,
    link: Link | None = None,
    rewrite: Rewrite | None = None,
    on_dask: Callable[[Request, Call, Array], Any] | None = None,
    product: Functor | None = None,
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
            product=product,
        )
        return cast("Loss[P]", with_methods(spec, ENGINE))

    return decorate


def _invoke(request: Request, upstream: Array, args: Args, kwargs: Keywords) -> Any:
    if (spec := request.spec).rewrite:
        args, kwargs = rewritten(spec, args, kwargs)
    results, lookup = shortcuts.repeat(request, upstream, args, kwargs)
    if results is not None:
        return results
    call = spec.bind(args, kwargs)
    if type(call.arrays[0]) not in RUNTIMES and is_dask(call.arrays[0]):
        if spec.on_dask:
            return spec.on_dask(request, call, upstream)
        from cupyloss._dask import evaluate_loss

        arguments = inspect.signature(spec.function).bind(*args, **kwargs).arguments
        return evaluate_loss(spec.function, request, call, arguments, upstream)
    return evaluate(request, call, upstream, lookup)


def _workspace_size(request: Request, args: Args, kwargs: Keywords) -> int:
    """The bound is the same for every `wrt`."""
    spec = request.spec
    call = spec.bind(*rewritten(spec, args, kwargs, wants_bounds=False))
    with examine(request_for(spec, "value"), call) as (problem, runtime):
        return workspace_nbytes(problem, runtime)


def _explain(request: Request, upstream: Array, args: Args, kwargs: Keywords) -> Explanation:
    call = request.spec.bind(*rewritten(request.spec, args, kwargs))
    with examine(request, call, upstream) as (problem, runtime):
        return explain_loss(problem, runtime)


ENGINE = Engine(_invoke, _workspace_size, _explain)

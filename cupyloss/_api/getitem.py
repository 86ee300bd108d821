"""The gradient of indexing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any, ParamSpec, Protocol, cast

from cupyloss._api.publish import publish
from cupyloss._call import sparse as _sparse
from cupyloss._call.arrays import is_dask
from cupyloss._call.explain import Explanation, explain_getitem
from cupyloss._call.getitem import Call, evaluate, examine
from cupyloss._call.scatters import workspace_nbytes
from cupyloss._core.operands import Array
from cupyloss._gpu.runtime import RUNTIMES

P = ParamSpec("P")


class GetitemBackward(Protocol[P]):
    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Array: ...
    def workspace_size(self, *args: P.args, **kwargs: P.kwargs) -> int: ...
    def explain(self, *args: P.args, **kwargs: P.kwargs) -> Explanation: ...
    def sparse(
        self, grad_output: Array, shape: int | Sequence[int], index: Any
    ) -> tuple[Array, Array]: ...


def sparse(grad_output: Array, shape: int | Sequence[int], index: Any) -> tuple[Array, Array]:
    """Gradient of ``x[index]`` as the rows that it touches, with nothing of the size of ``x``.

    On the GPU the call waits for the number of those rows, and checks the indices meanwhile.

    Parameters
    ----------
    grad_output : array
        It has the shape of ``x[index]``, or broadcasts to it.
    shape : tuple of int
        The shape of ``x``.
    index : array of integers
        Of any shape. It addresses the first axis, and a negative entry counts from the end.

    Returns
    -------
    rows : array of int64
        The distinct rows in ascending order, none of them negative.
    values : array
        The sum for each, of shape ``(len(rows), *shape[1:])`` and in the dtype of `grad_output`.
        On the GPU it may be a view of an array that has a row for every entry of `index`.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.getitem_backward.sparse([1.0, 2.0, 4.0], (10**12,), [7, -1, 7])
    (array([           7, 999999999999]), array([5., 2.]))
    """
    return _sparse.evaluate(grad_output, shape, index)


def _with_methods(function: Callable[P, Array]) -> GetitemBackward[P]:
    own = signature(function)

    def call_of(args: Any, kwargs: Any) -> Call:
        bound = own.bind(*args, **kwargs)
        bound.apply_defaults()
        return Call(*bound.arguments.values())

    def workspace_size(*args: Any, **kwargs: Any) -> int:
        """Return the bytes of `workspace` that `getitem_backward` needs for these arguments.

        The size serves any strides, `out` and `accumulate`, and those given here at full speed.
        It is 0 for NumPy arrays.
        """
        call = call_of(args, kwargs)
        adds = call.out is not None and bool(call.accumulate)
        with examine(call._replace(workspace=None, accumulate=adds)) as (problem, runtime, _):
            return workspace_nbytes(problem, runtime)

    def explain(*args: Any, **kwargs: Any) -> Explanation:
        """Show what `getitem_backward` would run, as text or in Jupyter as tables."""
        with examine(call_of(args, kwargs)) as (problem, runtime, waits):
            return explain_getitem(problem, runtime, waits=waits)

    parameters = list(own.parameters.values())
    publish(function, function.__name__, parameters, "Array")
    for method, returns in ((workspace_size, "int"), (explain, "Explanation")):
        publish(method, f"{function.__name__}.{method.__name__}", parameters, returns)
        setattr(function, method.__name__, method)
    own_parameters = list(signature(sparse).parameters.values())
    publish(sparse, f"{function.__name__}.sparse", own_parameters, "tuple[Array, Array]")
    vars(function)["sparse"] = sparse
    return cast("GetitemBackward[P]", function)


@_with_methods
def getitem_backward(
    grad_output: Array,
    shape: int | Sequence[int],
    index: Any,
    *,
    out: Array = None,
    accumulate: bool = False,
    deterministic: bool = True,
    workspace: Array = None,
    check: bool = True,
) -> Array:
    """Gradient of ``x[index]``: ``dx = zeros(shape)``, then ``add.at(dx, index, grad_output)``.

    Duplicates add up in float32 or wider, and are rounded once.

    Parameters
    ----------
    grad_output : array
        It has the shape of ``x[index]``, or broadcasts to it.
    shape : tuple of int
        The shape of ``x``.
    index : index
        Anything that NumPy takes: integers, slices, None, ``...``, lists, integer arrays and
        boolean masks. A mask on the GPU makes the call wait for its count.
    out : array, optional
        Where the result goes. It may be a strided view, and may be float32 under a 16-bit
        `grad_output`.
    accumulate : bool
        Add into `out`, and touch only the cells that are addressed.
    deterministic : bool
        False permits float atomics where they are faster. The last bits may then differ from
        run to run.
    workspace : array of uint8, optional
        Scratch memory of at least ``workspace_size(...)`` bytes, at any alignment and with any
        content. By default it comes from CuPy's pool.
    check : bool
        Wait until the GPU has looked at the index arrays that are there, and raise `IndexError`
        for a value that is out of range, with `out` untouched. With False, and in a graph
        capture, the call does not wait, and such an entry adds to no cell. Indices on the host are
        always checked.

    Returns
    -------
    array
        Of `shape`, in the dtype of `grad_output`.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.getitem_backward([1.0, 2.0, 4.0], (4,), [0, -1, 0])
    array([5., 0., 0., 2.])
    """
    call = Call(grad_output, shape, index, out, accumulate, deterministic, workspace, check)
    if type(grad_output) not in RUNTIMES and is_dask(grad_output):
        from cupyloss._dask import evaluate_getitem

        return evaluate_getitem(call)
    return evaluate(call)

"""The loss object of a head, on NumPy and CuPy arrays."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ParamSpec, cast

import numpy as np

from cupyloss._api.loss import Loss, attach_methods
from cupyloss._call import arrays as _arrays
from cupyloss._call.explain import Explanation, Table
from cupyloss._core.buffers import check_out, check_workspace, check_writable
from cupyloss._core.layout import Layout, ceil_div
from cupyloss._core.operands import Array
from cupyloss._core.overlap import OverlapCheck
from cupyloss._core.request import Wrt
from cupyloss._gpu import dlpack
from cupyloss._gpu.runtime import Runtime
from cupyloss._heads import planner
from cupyloss._heads.evaluation import Evaluation, sizes_of
from cupyloss._heads.head import ARRAYS, MAY_UPLOAD, REQUIRED, Head, Objective
from cupyloss._heads.library import Arrays

P = ParamSpec("P")
Declare = Callable[..., Objective]
DECLARED: dict[str, Declare] = {}
"""By its name, the function that has a head's signature and checks its options."""


def head(declare: Callable[P, Objective]) -> Loss[P]:
    """Make a head of a function like those that `cupyloss._api.loss.loss` takes."""
    name = declare.__name__
    DECLARED[name] = declare

    def value(*args: Any, **kwargs: Any) -> Any:
        return _run(declare, signature.bind(*args, **kwargs).arguments, "value")

    def backward(grad_output: Array, *args: Any, wrt: Wrt = None, **kwargs: Any) -> Any:
        if grad_output is None:
            raise TypeError("grad_output must be a number or an array, got None: pass 1.0")
        return _run(
            declare, signature.bind(*args, **kwargs).arguments, "backward", wrt, grad_output
        )

    def value_and_grad(*args: Any, grad_output: Array = None, wrt: Wrt = None, **kw: Any) -> Any:
        return _run(
            declare, signature.bind(*args, **kw).arguments, "value_and_grad", wrt, grad_output
        )

    def workspace_size(*args: Any, grad_output: Array = None, wrt: Wrt = None, **kw: Any) -> int:
        with _placed(declare, signature.bind(*args, **kw).arguments) as (call, runtime):
            wanted = (call.checked_wrt(wrt), ())
            return max(_widest_plan(call, names).scratch for names in wanted) if runtime else 0

    def explain(
        *args: Any, method: str = "value", grad_output: Array = None, wrt: Wrt = None, **kwargs: Any
    ) -> Explanation:
        if method not in (known := ["value", "backward", "value_and_grad"]):
            raise ValueError(f"method must be one of {known}, got {method!r}")
        with _placed(declare, signature.bind(*args, **kwargs).arguments) as (call, _):
            evaluation = Evaluation(call, () if method == "value" else call.checked_wrt(wrt))
            return _explain(f"{name}, {method}", evaluation)

    attach_methods(
        value, declare, (backward, value_and_grad, workspace_size, explain), size_takes_wrt=True
    )
    signature = inspect.signature(value)
    doc = value.__doc__ or ""
    value.__doc__ = doc.replace("A gradient may overwrite its own", "It must not overlap an")
    return cast("Loss[P]", value)


@contextmanager
def _placed(declare: Declare, given: dict[str, Any]) -> Iterator[tuple[Head, Runtime | None]]:
    """Check a call, with all its arrays beside `hidden`, whose GPU is current meanwhile."""
    if _arrays.is_dask(given["hidden"]):
        raise TypeError(f"{declare.__name__} takes no Dask arrays: map it over blocks of tokens")
    objective, (first, runtime) = declare(**given), _arrays.as_array("hidden", given["hidden"])
    with (
        runtime.on_device(first.data.device_id) if runtime else nullcontext(),
        np.errstate(all="ignore"),
    ):
        names = [k for k in ARRAYS if k in given and (given[k] is not None or k in REQUIRED)]
        arrays = {k: _place(k, given[k], runtime) for k in names}
        workspace = given.get("workspace")
        if workspace is not None:
            workspace = _arrays.place_writable("workspace", workspace, runtime, "hidden")
        # What is on the host is checked.
        is_on_host = "labels" in given and _arrays.as_array("labels", given["labels"])[1] is None
        check = {"check": True} if is_on_host else {}
        try:
            yield Head(objective, Arrays(runtime, workspace), given | arrays | check), runtime
        finally:
            if runtime:
                dlpack.give_back(
                    runtime, [given[k] for k in names], arrays.values(), [given.get("workspace")]
                )


def _place(name: str, value: Any, runtime: Runtime | None) -> Array:
    placed = _arrays.place(name, value, runtime, "hidden", may_upload=name in MAY_UPLOAD)
    if runtime is None:
        return placed if placed.dtype.isnative else placed.astype(placed.dtype.newbyteorder("="))
    array = _arrays.upload(name, placed, runtime)
    _arrays.check_same_device(name, array, "hidden", runtime.current_device())
    return array


def _run(
    declare: Declare, given: dict[str, Any], method: str, wrt: Wrt = None, grad_output: Any = None
) -> Any:
    with _placed(declare, given) as (call, runtime):
        names = () if method == "value" else call.checked_wrt(wrt)
        upstreams = _upstreams(call, grad_output, runtime)
        value_outs, gradient_outs = _split(
            given.get("out"), method, call.results, len(names), isinstance(wrt, str)
        )
        outs = _checked_outs(
            call,
            runtime,
            value_outs,
            dict(zip(names, gradient_outs, strict=True)),
            given.get("workspace"),
        )
        plan = None
        if runtime and given.get("workspace") is not None:
            plan = _widest_plan(call, names)
            check_workspace(Layout.of(outs["workspace"], 0), plan.scratch)
        evaluation = Evaluation(call, names, plan=plan)
        evaluation.results |= {name: outs[name] for name in names if name in outs}
        values = evaluation.value_and_gradients(upstreams) if names else evaluation.value()
        for number in (number for number in range(call.results) if number in outs):
            outs[number][...], values[number] = values[number], outs[number]
        if runtime:
            dlpack.give_back(
                runtime,
                [*value_outs, *gradient_outs, *_each(grad_output)],
                [*outs.values(), *upstreams],
                [*value_outs, *gradient_outs],
            )
        value = tuple(values) if call.results > 1 else values[0]
        gradients = tuple(evaluation.results[name] for name in names)
        gradient = gradients[0] if isinstance(wrt, str) else gradients
        return {"value": value, "backward": gradient, "value_and_grad": (value, gradient)}[method]


def _each(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]


def _upstreams(call: Head, grad_output: Any, runtime: Runtime | None) -> list[Array]:
    if grad_output is None:
        return [None] * call.results
    given = [grad_output] if call.results == 1 else grad_output
    if not isinstance(given, tuple | list) or len(given) != call.results:
        raise TypeError(f"grad_output must be a tuple of {call.results}, one for each result")
    upstreams = [_place("grad_output", x, runtime) for x in given]
    for upstream in upstreams:
        call.check_broadcast(
            "grad_output", upstream, call.shape if call.reduction == "none" else ()
        )
    return upstreams


def _split(
    out: Any, method: str, values: int, gradients: int, is_single: bool
) -> tuple[list[Any], list[Any]]:
    def parts(given: Any, count: int, is_bare: bool) -> list[Any]:
        if given is None or not count:
            return [None] * count
        if isinstance(given, tuple | list) == is_bare or len(_each(given)) != count:
            raise TypeError(
                "out must have the structure that the call returns, with None for what is to be "
                "allocated"
            )
        return list(_each(given))

    value, gradient = {"value": (out, None), "backward": (None, out)}.get(method) or parts(
        out, 2, False
    )
    return parts(value, values, values == 1), parts(gradient, gradients, is_single)


def _checked_outs(
    call: Head,
    runtime: Runtime | None,
    values: Sequence[Any],
    gradients: dict[str, Any],
    workspace: Any,
) -> dict[Any, Array]:
    """The values by their number, the gradients by name, and the workspace."""
    given: dict[Any, Any] = {**dict(enumerate(values)), **gradients, "workspace": workspace}
    outs, titles = {}, []
    for key, out in given.items():
        if out is None:
            continue
        title = "out" if isinstance(key, int) else key
        title = f"out (the gradient of {key})" if key in gradients else title
        titles.append(title)
        outs[key] = array = _arrays.place_writable(title, out, runtime, "hidden")
        layout = Layout.of(array, 0)
        if runtime is None:
            check_writable(title, array)
        if key in gradients:
            check_out(title, layout, call.arrays[key].shape, call.gradient_dtype(key))
            if not (
                layout.is_c_contiguous or (key.endswith("weight") and call.library.is_matrix(array))
            ):
                raise ValueError(f"{title} must be contiguous, got strides {array.strides}")
        elif key != "workspace":
            check_out(
                title, layout, call.shape if call.reduction == "none" else (), call.value_dtype
            )
    if outs:
        # Inputs are read again after results are written, so none may be overwritten.
        arrays = [*outs.values(), *call.arrays.values()]
        layouts = {i: Layout.of(x, 0) for i, x in enumerate(arrays)}
        check = OverlapCheck(layouts, dict(enumerate([*titles, *call.arrays])), range(len(outs)))
        check([x.data.ptr if runtime else x.ctypes.data for x in arrays])
    return outs


def _widest_plan(call: Head, wrt: Sequence[str]) -> planner.Plan:
    """One that holds however few tokens count."""
    may_mask = call.ignore_index is not None or bool(
        {"weight", "sample_weight"} & call.arrays.keys()
    )
    sizes = sizes_of(call, wrt, call.tokens, is_staged=False, is_gathered=may_mask)
    return planner.choose(sizes, call.max_memory)


def _explain(what: str, evaluation: Evaluation) -> Explanation:
    plan, sizes = evaluation.plan, evaluation.sizes
    chunks, slices = ceil_div(sizes.tokens, plan.tokens), ceil_div(sizes.words, plan.words)
    how = f"{chunks} chunks of tokens" if chunks > 1 else "all tokens at once"
    if (walks := ceil_div(sizes.words, plan.summed_words)) > 1:
        how += f", once for each of {walks} parts of the weight's gradient"
    rows = [
        ("tokens that count", f"{sizes.tokens} of {sizes.all_tokens}"),
        ("a block of logits", f"{plan.tokens} x {plan.words}, {sizes.storage}"),
        ("bytes beyond the inputs and results", plan.nbytes),
        ("max_memory", evaluation.head.max_memory),
    ]
    heading = f"{what}: {f'{slices} slices of the vocabulary' if slices > 1 else how}"
    return Explanation(heading, [Table("Plan", ("what", "size"), rows)])

"""Make a head, and run its calls on NumPy and CuPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, ParamSpec, cast

import numpy as np

from cupyloss._api.loss import Loss, WithoutHessian
from cupyloss._api.methods import Args, Engine, Keywords, with_methods
from cupyloss._call import arrays as _arrays
from cupyloss._call.explain import Explanation, Table
from cupyloss._call.losses import upstreams
from cupyloss._core.buffers import check_out, check_workspace, check_writable
from cupyloss._core.layout import DType, Layout, Shape, ceil_div
from cupyloss._core.operands import Array, Operand
from cupyloss._core.overlap import OverlapCheck
from cupyloss._core.request import Request, request_for, take_apart
from cupyloss._core.slots import WORKSPACE, gradient_slot
from cupyloss._gpu import dlpack
from cupyloss._gpu.runtime import Runtime
from cupyloss._heads import planner
from cupyloss._heads.evaluation import Evaluation
from cupyloss._heads.head import Head, check_broadcast
from cupyloss._heads.library import Arrays
from cupyloss._heads.rows import Rows
from cupyloss._heads.spec import HeadSpec, Objective
from cupyloss._heads.tokens import Tokens

P = ParamSpec("P")


def head(
    row_loss: Loss[...], inputs: Mapping[str, Operand], *, slices: type[Rows] | None = None
) -> Callable[[Callable[P, Objective]], WithoutHessian[P]]:
    """Make a head of a function that has its signature and docstring, as `loss` makes a loss."""

    def decorate(declare: Callable[P, Objective]) -> WithoutHessian[P]:
        spec = HeadSpec(declare, row_loss, inputs, slices)
        return cast("WithoutHessian[P]", with_methods(spec, ENGINE))

    return decorate


class _Call(NamedTuple):
    """A call that has passed its checks, with all its arrays beside the first."""

    request: Request
    head: Head
    given: dict[str, Any]
    arrays: dict[str, Array]
    runtime: Runtime | None

    @property
    def gradients(self) -> dict[str, int]:
        """The slots of those that are wanted, by the names of their inputs."""
        return {self.head.spec.names[s]: gradient_slot(s) for s in self.request.differentiated}

    @property
    def values(self) -> dict[int, tuple[Shape, DType]]:
        spec = self.head.spec
        return dict(zip((*spec.values, spec.argmax), self.head.values, strict=False))


@contextmanager
def _placed(request: Request, args: Args, kwargs: Keywords) -> Iterator[_Call]:
    """The GPU of the first input is current meanwhile."""
    spec = cast("HeadSpec", request.spec)
    given = spec.name_arguments(args, kwargs)
    if _arrays.is_dask(given[spec.leader]):
        raise TypeError(f"{spec.name} takes no Dask arrays: map it over blocks of tokens")
    first, runtime = _arrays.as_array(spec.leader, given[spec.leader])
    with (
        runtime.on_device(first.data.device_id) if runtime else nullcontext(),
        np.errstate(all="ignore"),
    ):
        names = [name for name, value in given.items() if spec.is_array(name, value)]
        arrays = {k: place(spec, k, given[k], runtime) for k in names}
        if (workspace := given.get("workspace")) is not None:
            workspace = _arrays.place_writable("workspace", workspace, runtime, spec.leader)
        # What is on the host is checked.
        if "labels" in given and _arrays.as_array("labels", given["labels"])[1] is None:
            given["check"] = True
        head = Head(spec, Arrays(runtime, workspace), arrays, given)
        try:
            request = of_those_given(request, arrays)
            yield _Call(_with_argmax(request, head), head, given, arrays, runtime)
        finally:
            if runtime:
                lent = [given[name] for name in names]
                dlpack.give_back(runtime, lent, arrays.values(), [given.get("workspace")])


def place(spec: HeadSpec, name: str, value: Any, runtime: Runtime | None) -> Array:
    placed = _arrays.place(name, value, runtime, spec.leader, may_upload=name in spec.constants)
    if runtime is None:
        return placed if placed.dtype.isnative else placed.astype(placed.dtype.newbyteorder("="))
    array = _arrays.upload(name, placed, runtime)
    _arrays.check_same_device(name, array, spec.leader, runtime.current_device())
    return array


def of_those_given(request: Request, arrays: Mapping[str, Array]) -> Request:
    """A bias that is left out has no gradient."""
    names = [request.spec.names[slot] for slot in request.differentiated]
    if not (missing := [name for name in names if name not in arrays]):
        return request
    if request.wrt is not None:
        raise ValueError(f"wrt must name inputs that are given, but {missing[0]} is None")
    return request_for(request.spec, request.method, [name for name in names if name in arrays])


def _with_argmax(request: Request, head: Head) -> Request:
    if not head.gives_argmax or request.method == "backward":
        return request
    values, own = (*head.spec.values, head.spec.argmax), cast("tuple[Any, ...]", request.structure)
    return replace(request, structure=values if request.method == "value" else (values, own[1]))


def invoke(
    request: Request,
    grad_output: Any,
    args: Args,
    kwargs: Keywords,
    upstreams_of: Callable[[list[Array]], list[Array]] | None = None,
) -> Any:
    """If the upstream gradients depend on the values, `upstreams_of` makes them."""
    with _placed(request, args, kwargs) as call:
        request, head, given, arrays, runtime = call
        lent = {} if grad_output is None else upstreams(request, grad_output)
        factors = [place(head.spec, head.spec.names[slot], x, runtime) for slot, x in lent.items()]
        for slot, factor, (shape, _) in zip(lent, factors, head.values, strict=False):
            check_broadcast(head.spec.names[slot], factor.shape, shape)
        written: dict[int, Array] = {}
        take_apart(request.structure, given.get("out"), written)
        if given.get("workspace") is not None:
            written[WORKSPACE] = given["workspace"]
        outs, wrt = _checked_outs(call, written), list(call.gradients)
        plan: planner.Plan | planner.Upstream
        plan = planner.Upstream.LATER if upstreams_of else planner.Upstream.NOW
        if runtime and WORKSPACE in outs:
            plan = head.widest_plan(arrays, wrt)
            check_workspace(Layout.of(outs[WORKSPACE], 0), planner.cost(*plan).scratch)

        gives_values = request.method != "backward"
        tokens = Tokens.find(head, arrays, () if gives_values else factors)
        evaluation = Evaluation(head, arrays, wrt, tokens, plan)
        evaluation.results |= {name: outs[s] for name, s in call.gradients.items() if s in outs}
        if upstreams_of:
            factors = upstreams_of(evaluation.value())
        values = (
            evaluation.gradients(factors, gives_values=gives_values) if wrt else evaluation.value()
        )
        results = dict(zip(call.values, values, strict=False))
        for slot in results.keys() & outs.keys():
            outs[slot][...] = results[slot]
        results |= {slot: evaluation.results[name] for name, slot in call.gradients.items()}
        if runtime:
            arguments = [*written.values(), *lent.values()]
            dlpack.give_back(runtime, arguments, [*outs.values(), *factors], written.values())
        return request.assemble(results | outs)


def _checked_outs(call: _Call, written: Mapping[int, Any]) -> dict[int, Array]:
    head, runtime, outs = call.head, call.runtime, {}
    inputs = {slot: name for name, slot in call.gradients.items()}
    for slot, out in written.items():
        title = head.spec.names[slot]
        outs[slot] = array = _arrays.place_writable(title, out, runtime, head.spec.leader)
        layout = Layout.of(array, 0)
        if runtime is None:
            check_writable(title, array)
        if name := inputs.get(slot):
            check_out(title, layout, call.arrays[name].shape, head.gradient_dtype(name))
            is_matrix = name.endswith("weight") and head.library.is_matrix(array)
            if not (layout.is_c_contiguous or is_matrix or name == "logits"):
                raise ValueError(f"{title} must be contiguous, got strides {array.strides}")
        elif slot != WORKSPACE:
            check_out(title, layout, *call.values[slot])
    if outs:
        # A layer's inputs are read again after results are written, so none may be overwritten.
        arrays = [*outs.values(), *call.arrays.values()]
        titles = [*map(head.spec.names.__getitem__, outs), *call.arrays]
        layouts = {i: Layout.of(x, 0) for i, x in enumerate(arrays)}
        in_place = [
            (i, titles.index("logits")) for i, s in enumerate(outs) if inputs.get(s) == "logits"
        ]
        check = OverlapCheck(layouts, dict(enumerate(titles)), range(len(outs)), in_place)
        check([x.data.ptr if runtime else x.ctypes.data for x in arrays])
    return outs


def _workspace_size(request: Request, args: Args, kwargs: Keywords) -> int:
    with _placed(request, args, kwargs) as call:
        wanted = (list(call.gradients), []) if call.runtime else ()
        plans = (call.head.widest_plan(call.arrays, wrt) for wrt in wanted)
        return max((planner.cost(*plan).scratch for plan in plans), default=0)


def _explain(request: Request, grad_output: Any, args: Args, kwargs: Keywords) -> Explanation:
    with _placed(request, args, kwargs) as call:
        head, tokens = call.head, Tokens.find(call.head, call.arrays)
        sizes, blocks = Evaluation(head, call.arrays, list(call.gradients), tokens).plan
    columns = blocks.words if blocks.is_sliced else head.words
    counts = {
        "{} chunks of tokens": ceil_div(tokens.count, blocks.tokens),
        "{} slices of the vocabulary": ceil_div(head.words, columns),
        "once for each of {} parts of the weight's gradient": ceil_div(
            head.words, blocks.summed_words
        ),
    }
    how = ", ".join(text.format(n) for text, n in counts.items() if n > 1) or "all tokens at once"
    rows = [
        ("tokens that count", f"{tokens.count} of {head.tokens}"),
        ("a block of logits", f"{min(blocks.tokens, tokens.count)} x {columns}, {head.logits}"),
        ("bytes beyond the inputs and results", planner.cost(sizes, blocks).nbytes),
        ("max_memory", head.max_memory),
    ]
    heading = f"{head.spec.name}, {request.method}: {how}"
    return Explanation(heading, [Table("Plan", ("what", "size"), rows)])


ENGINE = Engine(invoke, _workspace_size, _explain)

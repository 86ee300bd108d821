"""Describe a call for people: as text, and as tables in Jupyter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import NamedTuple

from cupyloss._core.blocks import BLOCK_ELEMENTS
from cupyloss._core.layout import Axis, Layout, axes_of, merge_axes, sort_axes
from cupyloss._core.problem import Problem
from cupyloss._core.scatter import SOURCE, TARGET, ScatterProblem
from cupyloss._core.slots import HESSIAN, WORKSPACE, gradient_slot
from cupyloss._gpu.runtime import Runtime
from cupyloss._plan import losses
from cupyloss._plan.launches import Plan
from cupyloss._plan.scatter import strategies as scatter

_SOURCE = "Source, as generated for the GPU"
_ON_CPU = f"NumPy on the CPU, in blocks of up to {BLOCK_ELEMENTS} elements"


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a call would run. It is for reading: its wording and attributes may change."""

    _heading: str
    _tables: Sequence[Table]
    source: str = ""
    """The functor that was generated from a formula."""

    def __repr__(self) -> str:
        lines = [self._heading]
        for title, header, rows in self._tables:
            cells = [list(map(str, row)) for row in (header, *rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            lines += ["", title]
            lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([*lines, "", _SOURCE, self.source] if self.source else lines)

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[object]) -> str:
            start = f'<{tag} style="text-align: left">'
            return f"<tr>{''.join(f'{start}{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

        parts = [f"<p><b>{escape(self._heading)}</b></p>"]
        for title, header, rows in self._tables:
            head, body = row("th", header), "".join(row("td", cells) for cells in rows)
            parts.append(f"<p>{escape(title)}</p>")
            parts.append(f"<table><thead>{head}</thead><tbody>{body}</tbody></table>")
        if self.source:
            parts.append(f"<p>{_SOURCE}</p><pre>{escape(self.source)}</pre>")
        return "".join(parts)


def explain_loss(problem: Problem, runtime: Runtime | None) -> Explanation:
    values = problem.spec.values
    names = problem.names | {HESSIAN: "Hessian"}
    names |= {slot: f"result {i}" if values[1:] else "loss" for i, slot in enumerate(values)}
    names |= {gradient_slot(slot): f"d {names[slot]}" for slot in problem.spec.streams}
    shown = {slot: names[slot] for slot in sorted(problem.layouts) if slot != WORKSPACE}
    operands = _operands({name: problem.layouts[slot] for slot, name in shown.items()})
    what = f"{problem.spec.name}, {problem.request.method}"
    if runtime is None:
        found = Explanation(f"{what}: {_ON_CPU}", [operands, _host_axes(problem)])
    else:
        device = runtime.device(runtime.current_device())
        found = _explain_plan(what, device.name, losses.plan(problem, device), operands, shown)
    return replace(found, source=problem.functor.text)


def explain_getitem(
    problem: ScatterProblem, runtime: Runtime | None, *, waits: bool
) -> Explanation:
    indices = {f"index {i}": layout for i, layout in enumerate(problem.indices)}
    operands = _operands({"grad_output": problem.source, **indices, "result": problem.target})
    what = (
        f"getitem_backward, {problem.entry_count} entries of {problem.width} "
        f"into {problem.key_count} rows"
    )
    names = {SOURCE: "grad_output", TARGET: "result"}
    if runtime is None:
        return Explanation(f"{what}: {_ON_CPU}", [operands, _axes(problem.columns, names)])
    device = runtime.device(runtime.current_device())
    plan = scatter.plan(problem, device, checks=waits)
    return _explain_plan(what, device.name, plan, operands, names)


def _operands(layouts: Mapping[str, Layout]) -> Table:
    rows = [(name, x.dtype, x.shape, x.strides) for name, x in layouts.items()]
    return Table("Operands", ("name", "dtype", "shape", "strides in bytes"), rows)


def _axes(axes: Sequence[Axis], names: Mapping[int, str]) -> Table:
    rows = [(axis.length, *(axis.strides[slot] for slot in names)) for axis in axes]
    return Table("Merged axes, innermost first, with strides", ("length", *names.values()), rows)


def _host_axes(problem: Problem) -> Table:
    slots = [slot for slot in problem.spec.streams if slot in problem.layouts]
    axes = axes_of(problem.shape, list(map(problem.strides, slots)))
    row = [] if problem.axis is None else [axes.pop(problem.axis)]
    merged = merge_axes(sort_axes(axes, range(len(slots))), len(slots))
    return _axes([*row, *merged], {i: problem.names[slot] for i, slot in enumerate(slots)})


def _explain_plan(
    what: str, device: str, plan: Plan, operands: Table, names: Mapping[int, str]
) -> Explanation:
    launches = [
        (
            stage,
            launch.purpose,
            launch.kernel.skeleton,
            launch.blocks,
            " x ".join(map(str, launch.threads)),
            launch.shared,
            " ".join(f"{k}={v}" for k, v in launch.kernel.config if k in _TELLING),
        )
        for stage, launch in enumerate(plan.launches, 1)
    ]
    header = ("stage", "purpose", "kernel", "blocks", "threads", "shared bytes", "variant")
    tables = [operands, _axes(plan.axes, names), Table("Launches", header, launches)]
    if regions := [(name, *region) for name, region in plan.workspace.regions.items()]:
        tables.append(Table("Workspace", ("sub-buffer", "offset", "bytes"), regions))
    return Explanation(f"{what}: {plan.strategy}, on {device}", tables)


_TELLING = ("Real", "Index", "kWidth", "kDepth", "kRowsPerTeam")

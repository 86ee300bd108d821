"""Collect the launches of a loss: what ``kernels_src/core/loss.hip`` needs of the host."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from cupyloss._core.dtypes import FLOAT32, device_name
from cupyloss._core.layout import Axis, axes_of, round_up
from cupyloss._core.operands import Direction
from cupyloss._core.problem import Problem, Stage
from cupyloss._core.slots import (
    COLUMN,
    DIVISOR,
    HESSIAN,
    LABELS,
    VALUE,
    WORKSPACE,
    gradient_slot,
)
from cupyloss._core.workspace import Workspace
from cupyloss._plan.device import Device
from cupyloss._plan.launches import MAX_BLOCKS, Config, Kernel, Launch, Plan, Skeleton, constants
from cupyloss._plan.packing import Access, Geometry, operand, pack, scalar_access, type_list

BUFFERS = ("weight", "totals", "partials", "states", "priors", "arrivals")
"""The sub-buffers of the workspace. Every loss's Geometry begins with their offsets."""
TOTALS_BYTES, ARRIVALS_BYTES = 16, 4
MAX_TOTALS = 4096


def numbers_format(problem: Problem) -> str:
    """What follows the addresses in `Loss::Arguments`: two scales, and the functor's numbers."""
    padding = _functor_bytes(problem) - problem.form.numbers * problem.real.itemsize
    return f"2d{problem.form.numbers}{'f' if problem.real == FLOAT32 else 'd'}{padding}x"


def _functor_bytes(problem: Problem) -> int:
    return round_up(max(problem.form.numbers * problem.real.itemsize, 1), 8)


class Builder:
    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self.layouts = problem, problem.layouts
        self.device, self.tuning = device, device.tuning
        self._sizes = dict.fromkeys(BUFFERS, 0)
        self._launches: list[Launch] = []
        self._shares_workspace = False

        results = problem.request.results
        others = (*problem.spec.values, *map(gradient_slot, problem.folded))
        self.inputs = [slot for slot in problem.spec.streams if slot in self.layouts]
        self.arrays = [slot for slot in self.layouts if slot != WORKSPACE]
        self.outputs = [slot for slot in results if slot not in others]
        """The gradients and the Hessian that are written element by element."""
        self.sums = problem.reduced and VALUE in results
        targets = problem.spec.slots_with(Direction.TARGET)
        self.differentiates_targets = any(s in targets for s in problem.request.differentiated)
        most = self.tuning.one_block_elements * device.max_threads
        self.is_one_block = problem.reduced and prod(problem.shape) <= most

    def threads(self, wanted: int | None = None) -> int:
        """The size of a block: the largest where there is to be only one."""
        limit = self.device.max_threads
        return (
            limit if self.is_one_block and self.sums else min(wanted or self.device.block(), limit)
        )

    def blocks(self, tasks: int, *, sums: bool, per_multiprocessor: int | None = None) -> int:
        if not sums:
            return min(tasks, MAX_BLOCKS)
        per_multiprocessor = per_multiprocessor or self.tuning.summing_blocks
        most = min(per_multiprocessor * self.device.multiprocessors, MAX_TOTALS)
        return 1 if self.is_one_block else max(min(tasks, most), 1)

    def axes(self, slots: Sequence[int]) -> list[Axis]:
        """The axes of the call, with a stride for every slot: 0 for those not in `slots`."""
        problem, still = self.problem, (0,) * len(self.problem.shape)
        every = range(problem.spec.slot_count)
        return axes_of(problem.shape, [problem.strides(s) if s in slots else still for s in every])

    def itemsize(self, slot: int) -> int:
        return self.layouts[slot].dtype.itemsize

    def scalar_access(self, *slots: int) -> dict[int, Access]:
        return {slot: scalar_access(self.layouts[slot]) for slot in slots if slot in self.layouts}

    @property
    def labels(self) -> Geometry:
        # The kernel widens a uint64 label to the int64 of the same bits.
        ignored = ((self.problem.ignore_index or 0) + 2**63) % 2**64 - 2**63
        return {"count": self.problem.label_count, "ignore_index": ignored}

    def reserve(self, name: str, nbytes: int) -> None:
        self._sizes[name] = max(self._sizes[name], nbytes)

    def share_workspace(self) -> Stage:
        """Return the call's stage. Both must reserve the same, so that their offsets agree."""
        if (stage := self.problem.form.stage) is not Stage.ALONE:
            self._shares_workspace = True
            self.reserve("weight", self.problem.real.itemsize)
            self.reserve("totals", MAX_TOTALS * TOTALS_BYTES)
            self.reserve("arrivals", ARRIVALS_BYTES)
        return stage

    def launch(
        self,
        purpose: str,
        skeleton: Skeleton,
        access: Mapping[int, Access],
        geometry: Geometry,
        blocks: int,
        threads: tuple[int, int],
        *,
        shared: int = 0,
        max_threads: int | None = None,
        has_functor: bool = True,
        **config: str | int | bool,
    ) -> None:
        """Add a launch. A kernel that needs no functor serves many losses."""
        if not blocks:
            return
        problem, spec = self.problem, self.problem.spec
        access = {**self.scalar_access(DIVISOR), **access}
        members: Config = {
            "Real": device_name(problem.real),
            "Operands": type_list(self._operand(s, access.get(s)) for s in range(spec.slot_count)),
            "kInputs": len(spec.streams),
            "kRowInputs": len(spec.row_inputs),
            "kValues": len(spec.values),
            "kReduces": problem.reduced,
            "kMeanByWeight": problem.mean_by_weight,
            **(self._functor() if has_functor else {"Op": f"Unused<{_functor_bytes(problem)}>"}),
            **config,
        }
        words, nbytes, offsets = pack(geometry, 8 * len(BUFFERS))
        files = [f"{skeleton.file}.hip", *[problem.functor.source] * has_functor]
        # A formula may be a lambda, or have a name in any alphabet.
        name = re.sub(r"[^A-Za-z0-9_]", "_", spec.name) if has_functor else "cupyloss"
        kernel = Kernel(
            name=f"{name}_{skeleton.struct}",
            files=tuple(dict.fromkeys(files)),
            skeleton=skeleton.struct,
            config=constants(members),
            max_threads=int(max_threads or self.device.max_threads),
            geometry_bytes=8 * len(BUFFERS) + nbytes,
            argument_bytes=8 * spec.slot_count + struct.calcsize(numbers_format(problem)),
            members=offsets,
            text=problem.functor.text if has_functor else "",
        )
        self._launches.append(Launch(purpose, kernel, blocks, threads, shared, words))

    def functor_type(self, struct_name: str) -> str:
        flags = "".join(f", {flag}".lower() for flag in self.problem.variant.flags)
        return f"{struct_name}<Pass{flags}>"

    def finish_sum(self, blocks: int, *, of_weights: bool = False) -> None:
        """Add the last stage of the sum that a grid of `blocks` began, if it needs one."""
        if blocks == 1 or not (self.sums or of_weights):
            return
        self.reserve("totals", blocks * TOTALS_BYTES)
        self.launch(
            "add the partial sums",
            Skeleton("stages/sum", "Sum"),
            {} if of_weights else self.scalar_access(VALUE),
            {"count": blocks},
            1,
            (min(round_up(blocks, 4 * self.device.wave) // 4, self.device.max_threads), 1),
            has_functor=False,
        )

    def plan(self, strategy: str, axes: Sequence[Axis]) -> Plan:
        workspace = Workspace(self._sizes)
        buffers = pack({name: workspace.offset(name) for name in BUFFERS}).data
        launches = tuple(replace(x, geometry=buffers + x.geometry) for x in self._launches)
        return Plan(strategy, tuple(axes), launches, workspace, self._shares_workspace)

    def _operand(self, slot: int, access: Access | None) -> str:
        if access is None:
            return "Absent"
        if slot == COLUMN:
            return f"Operand<{self.device.index_type(self.problem.length)}, {access}>"
        return operand(self.layouts[slot].dtype, access)

    def _functor(self) -> Config:
        problem, spec, functor = self.problem, self.problem.spec, self.problem.functor
        layouts, has_labels = self.layouts, LABELS in self.layouts
        types = [device_name(layouts[s].dtype) if s in layouts else "void" for s in spec.streams]
        types += ["Bool"] * (has_labels and not functor.reduces_rows)
        domains = (
            s in problem.checked and spec.domains.get(s) for s in (*spec.streams, *spec.row_inputs)
        )
        return {
            "InputTypes": type_list(types),
            "Domains": type_list(type(d).__name__ if d else "AnyNumber" for d in domains),
            "Pass": "Traits<Config>",
            "Op": self.functor_type(functor.struct),
            "kSumsSize": functor.sums,
            "kSlopesSize": functor.slopes,
            "kPrior": functor.first_sweep.slopes if functor.first_sweep else 0,
            "kHasLabels": has_labels,
            "kIgnores": problem.ignore_index is not None,
            "kMasksAll": problem.form.masks_all,
            "kOneColumn": functor.reduces_rows and problem.length == 1,
            "kWantsGradient": problem.request.has_derivatives,
            "kWantsTargetGradient": self.differentiates_targets,
            "kWantsHessian": HESSIAN in problem.request.results,
            "kPositive": problem.request.positive,
        }

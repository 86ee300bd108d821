"""Collect the launches of a loss: what ``kernels_src/skeletons/loss.hip`` needs of the host."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from cupyloss._dtypes import FLOAT32, device_name
from cupyloss._layout import Axis, Shape, axes_of, round_up
from cupyloss._plan import Device, Launch, Plan
from cupyloss._planners.packing import MAX_BLOCKS, Access, Words, operand, pack, scalar_access
from cupyloss._problem import Problem
from cupyloss._source import Kernel
from cupyloss._spec import DIVISOR, HESSIAN, SAMPLE_WEIGHT, VALUE, gradient_slot
from cupyloss._workspace import Workspace

BUFFERS = ("weight", "totals", "partials", "states", "arrivals")
TOTALS_BYTES, ARRIVALS_BYTES = 16, 4
MAX_TOTALS = 4096

BLOCK_THREADS = 256
# Enough blocks for the hardware to even out their speeds, and few enough to add up at once.
SUMMING_BLOCKS_PER_MULTIPROCESSOR = 32
# Up to this many elements a thread, one block is done sooner than the host can launch a second.
ONE_BLOCK_ELEMENTS = 32


def numbers_format(problem: Problem, options: int) -> str:
    """What follows the addresses in `Loss::Arguments`: two scales, and the functor's `options`."""
    padding = _functor_bytes(problem, options) - options * problem.real.itemsize
    real = "f" if problem.real == FLOAT32 else "d"
    return f"2d{options}{real}{padding}x"


def _functor_bytes(problem: Problem, options: int) -> int:
    return round_up(max(options * problem.real.itemsize, 1), 8)


def _arguments(*flags: bool | int) -> str:
    """Further arguments of a template."""
    return "".join(f", {flag}".lower() for flag in flags)


class Builder:
    def __init__(self, problem: Problem, options: int, device: Device) -> None:
        self.problem, self.device, self.layouts = problem, device, problem.layouts
        self._options = options
        self._sizes = dict.fromkeys(BUFFERS, 0)
        self._launches: list[Launch] = []

        results = problem.request.results
        folded = tuple(map(gradient_slot, problem.folded))
        self.inputs = [slot for slot in problem.spec.streams if slot in self.layouts]
        self.outputs = [slot for slot in results if slot != VALUE and slot not in folded]
        """The gradients and the Hessian that are written element by element."""
        self.sums = problem.reduced and VALUE in results
        self.is_one_block = (
            problem.reduced and prod(problem.shape) <= ONE_BLOCK_ELEMENTS * device.max_threads
        )

    def threads(self, wanted: int = BLOCK_THREADS) -> int:
        """The size of a block: the largest where there is to be only one."""
        limit = self.device.max_threads
        return limit if self.is_one_block and self.sums else min(wanted, limit)

    def blocks(self, tasks: int, *, sums: bool, per_multiprocessor: int | None = None) -> int:
        if not sums:
            return min(tasks, MAX_BLOCKS)
        per_multiprocessor = per_multiprocessor or SUMMING_BLOCKS_PER_MULTIPROCESSOR
        most = min(per_multiprocessor * self.device.multiprocessors, MAX_TOTALS)
        return 1 if self.is_one_block else max(min(tasks, most), 1)

    def axes(self, shape: Shape, slots: Sequence[int]) -> list[Axis]:
        """The axes of `shape`, with a stride for every slot: 0 for those not in `slots`."""
        still = (0,) * len(shape)
        strides = [
            self.layouts[slot].broadcast_strides(shape) if slot in slots else still
            for slot in range(self.problem.spec.slot_count)
        ]
        return axes_of(shape, strides)

    def scalar_access(self, *slots: int) -> dict[int, Access]:
        return {slot: scalar_access(self.layouts[slot]) for slot in slots if slot in self.layouts}

    def reserve(self, name: str, nbytes: int) -> None:
        self._sizes[name] = max(self._sizes[name], nbytes)

    def launch(
        self,
        purpose: str,
        skeleton: tuple[str, str],
        access: Mapping[int, Access],
        geometry: Words,
        blocks: int,
        threads: tuple[int, int],
        shared: int = 0,
        max_threads: int | None = None,
        /,
        **config: str | int | bool,
    ) -> None:
        """Add a launch of `skeleton`, a file and a struct. `geometry` is without its Buffers."""
        if not blocks:
            return
        problem, spec = self.problem, self.problem.spec
        real = device_name(problem.real)
        has_one_column = problem.axis is not None and problem.shape[problem.axis] == 1
        wanted = bool(problem.request.differentiated), HESSIAN in problem.request.results
        types = (
            device_name(self.layouts[slot].dtype) if slot in self.layouts else "void"
            for slot in spec.streams
        )
        is_shared = "Op" in config
        traits = f"Traits<{real}, List<{', '.join(types)}>{_arguments(*wanted, has_one_column)}>"
        access = {**self.scalar_access(DIVISOR), **access}
        operands = (
            operand(self.layouts[slot].dtype, access[slot]) if slot in access else "Absent"
            for slot in range(spec.slot_count)
        )
        domains = (spec.domains[s].name if s in spec.domains else "AnyNumber" for s in spec.streams)
        own: dict[str, str | bool] = {
            "Pass": traits,
            "Domains": f"List<{', '.join(domains)}>",
            "kMayMask": problem.masks_all or SAMPLE_WEIGHT in self.layouts,
            "kMasksAll": problem.masks_all,
        }
        members: dict[str, str | int | bool] = {
            "Real": real,
            **({} if is_shared else own),
            "Op": f"{spec.functor}<Pass{_arguments(*problem.flags)}>",
            "Operands": f"List<{', '.join(operands)}>",
            "kInputs": len(spec.streams),
            "kReduces": problem.reduced,
            "kDifferentiates": bool(self.outputs),
            "kMeanByWeight": problem.mean_by_weight,
            "kPositive": problem.request.positive,
            **config,
        }
        file, struct_name = skeleton
        words = pack(geometry)
        kernel = Kernel(
            name=f"{'cupyloss' if is_shared else spec.name}_{struct_name}",
            files=(f"skeletons/{file}.hip", *(() if is_shared else (f"ops/{spec.name}.hip",))),
            skeleton=struct_name,
            config=tuple(members.items()),
            max_threads=max_threads or self.device.max_threads,
            geometry_bytes=8 * len(BUFFERS) + len(words),
            argument_bytes=8 * spec.slot_count
            + struct.calcsize(numbers_format(problem, self._options)),
        )
        self._launches.append(Launch(purpose, kernel, blocks, threads, shared, words))

    def finish_sum(self, blocks: int, *, of_weights: bool = False) -> None:
        """Add the last stage of the sum that a grid of `blocks` began, if it needs one."""
        if blocks == 1 or not (self.sums or of_weights):
            return
        self.reserve("totals", blocks * TOTALS_BYTES)
        self.launch(
            f"add {blocks} partial sums",
            ("sum", "Sum"),
            {} if of_weights else self.scalar_access(VALUE),
            [blocks],
            1,
            (min(round_up(blocks, 4 * self.device.wave) // 4, self.device.max_threads), 1),
            Op=f"Unused<{_functor_bytes(self.problem, self._options)}>",
            kDifferentiates=False,
        )

    def plan(self, regime: str, axes: Sequence[Axis]) -> Plan:
        workspace = Workspace(self._sizes)
        buffers = pack([workspace.offset(name) for name in BUFFERS])
        launches = tuple(replace(x, geometry=buffers + x.geometry) for x in self._launches)
        return Plan(regime, tuple(axes), launches, workspace)

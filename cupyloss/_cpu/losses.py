"""Run a loss's NumPy maths over its operands: weights, reductions, ignored rows and rounding."""

from __future__ import annotations

from math import prod
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np

from cupyloss._cpu.blocks import BLOCK_ELEMENTS, Block, NDArray, blocks, part
from cupyloss._cpu.maths import by_columns
from cupyloss._layout import Shape
from cupyloss._problem import Problem
from cupyloss._spec import (
    CLASS_WEIGHT,
    DIVISOR,
    HESSIAN,
    LABELS,
    SAMPLE_WEIGHT,
    UPSTREAM,
    VALUE,
    WORKSPACE,
    gradient_slot,
)

# NumPy pays for each run of adjacent elements, so transposing gains if short runs become long.
_SHORT_RUN, _LONG_RUN = 12, 64
# To join rows that are shorter than its buffer, NumPy copies out what they broadcast. From this
# length on that costs more than it saves. A buffer's size must be a multiple of the second.
_UNBUFFERED_ROW, _BUFFER_UNIT = 768, 16

Factor = NDArray | float
_Results = dict[int, tuple[NDArray, Factor]]
"""By slot, each with the factor that it is yet to be multiplied by."""


class Maths(Protocol):
    """One block of a loss, built from its inputs in order (None if absent), then its numbers.

    A row loss has its axis last, kept at length 1 in the labels and in the value. Labels are in
    range. The results are for a weight of 1, and the caller does not modify them.
    """

    def value(self) -> NDArray: ...
    def gradient(self, index: int) -> NDArray: ...
    def hessian(self, positive: bool) -> NDArray: ...


class _Plan:
    """All that one problem's calls have in common."""

    def __init__(self, problem: Problem) -> None:
        spec, axis = problem.spec, problem.axis
        strides = problem.layouts[spec.slots[0]].broadcast_strides(problem.shape)
        order = sorted(range(len(strides)), key=lambda i: (i == axis, -abs(strides[i])))
        self.order = tuple(order) or (0,)
        """The axes from slowest to fastest, and the row's last."""
        shape = tuple(problem.shape[i] for i in order) or (1,)
        self.rows, self.row_length = (shape, 1) if axis is None else (shape[:-1], shape[-1])

        whole = (CLASS_WEIGHT, DIVISOR, WORKSPACE, *([VALUE] if problem.reduced else []))
        self.shapes = {s: _full_shape(problem, s) for s in problem.layouts if s not in whole}
        """Of the operands that are cut into blocks."""
        self.gradients = [
            (gradient_slot(slot), spec.streams.index(slot))
            for slot in problem.request.differentiated
        ]
        is_strided = axis is not None and any(0 < abs(s) < abs(strides[axis]) for s in strides)
        rows_in_block = min(prod(self.rows), BLOCK_ELEMENTS // (self.row_length or 1))
        is_short = 1 < self.row_length <= _SHORT_RUN
        self.by_columns = rows_in_block >= _LONG_RUN and (is_strided or is_short)


def _full_shape(problem: Problem, slot: int) -> Shape:
    """An operand's shape, with a 1 for each axis that it lacks."""
    shape, axis, rank = problem.layouts[slot].shape, problem.axis, len(problem.shape) or 1
    if axis is None or slot not in (LABELS, SAMPLE_WEIGHT, UPSTREAM, VALUE):
        return (1,) * (rank - len(shape)) + shape
    shape = (1,) * (rank - 1 - len(shape)) + shape
    return (*shape[:axis], 1, *shape[axis:])


_PLANS: WeakKeyDictionary[Problem, _Plan] = WeakKeyDictionary()


def plan_of(problem: Problem) -> _Plan:
    return _PLANS.get(problem) or _PLANS.setdefault(problem, _Plan(problem))


@np.errstate(all="ignore")
def run(
    problem: Problem,
    operands: dict[int, NDArray],
    numbers: tuple[float, ...],
    scale: float,
    upstream: float,
) -> None:
    """Write the results, adding those that are new to `operands`."""
    for slot in problem.fresh:
        shape, strides, dtype, _ = problem.layouts[slot]
        operands[slot] = np.ndarray(shape, dtype, None, 0, strides)
    if _UNBUFFERED_ROW <= (length := plan_of(problem).row_length) < np.getbufsize():
        # Leaving `errstate` restores it.
        np.setbufsize(length - length % _BUFFER_UNIT)
    _Pass(problem, operands, numbers, scale, upstream).run()


class _Pass:
    def __init__(
        self,
        problem: Problem,
        operands: dict[int, NDArray],
        numbers: tuple[float, ...],
        scale: float,
        upstream: float,
    ) -> None:
        self.problem, self.operands, self.numbers = problem, operands, numbers
        self.plan = plan = plan_of(problem)
        self.views = {
            slot: operands[slot].reshape(shape).transpose(plan.order)
            for slot, shape in plan.shapes.items()
        }
        weight = operands.get(CLASS_WEIGHT)
        self.class_weight = None if weight is None else weight.astype(problem.real, copy=False)
        self.folds = {
            slot: np.zeros(self.views[slot].shape) for slot in map(gradient_slot, problem.folded)
        }

        divisor = self._total_weight() if problem.mean_by_weight else operands.get(DIVISOR)
        self.scale = scale if divisor is None else float(scale / np.float64(divisor))
        is_mean_of_nothing = problem.mean_by_weight and divisor == 0
        self.gradient_scale = 0.0 if is_mean_of_nothing else self.scale * upstream

    def run(self) -> None:
        total = sum(map(self._run_block, blocks(self.plan.rows, self.plan.row_length)))
        if self.problem.reduced and VALUE in self.operands:
            self.operands[VALUE][...] = total * self.scale
        for slot, sums in self.folds.items():
            self.views[slot][...] = sums.astype(self.problem.real)

    def _labels(self, block: Block) -> tuple[NDArray, NDArray | None]:
        """Return labels that are all in range, and which of them are ignored, if any is."""
        labels = part(self.views[LABELS], block)
        if self.problem.ignore_index is not None:
            ignored = labels == self.problem.ignore_index
            if ignored.any():
                return np.where(ignored, 0, labels).astype(np.intp), ignored
        return labels.astype(np.intp, copy=False), None

    def _total_weight(self) -> float:
        total = 0.0
        for block in blocks(self.plan.rows if self.plan.row_length else (0,)):
            labels, ignored = self._labels(block)
            kept = labels if ignored is None else labels[~ignored]
            weight = self.class_weight
            total += kept.size if weight is None else float(weight[kept].sum(dtype=np.float64))
        return total

    def _read(self, slot: int, block: Block) -> NDArray | None:
        if slot not in self.views:
            return None
        values, real = part(self.views[slot], block), self.problem.real
        if self.problem.axis is None:
            return values.astype(real, copy=False)
        return (by_columns if self.plan.by_columns else np.ascontiguousarray)(values, real)

    def _weighted(self, factor: Factor, slot: int, block: Block) -> Factor:
        weight = self._read(slot, block)
        return factor if weight is None else factor * weight

    def _run_block(self, block: Block) -> float:
        """Write one block's results, and return the sum of its losses."""
        problem, spec = self.problem, self.problem.spec
        inputs, ignored = {CLASS_WEIGHT: self.class_weight}, None
        for slot in spec.streams:
            inputs[slot] = self._read(slot, block)
        if LABELS in self.views:
            inputs[LABELS], ignored = self._labels(block)
        # Every result is worked out before any is written, as one may overwrite an input.
        if ignored is not None and not self.plan.row_length:
            results: _Results = dict.fromkeys(problem.request.results, (np.zeros(1), 1.0))
        else:
            results = self._results(spec.numpy(*map(inputs.get, spec.slots), *self.numbers), block)
        total = 0.0
        for slot, (values, factor) in results.items():
            total += self._write(slot, block, values, factor, ignored)
        return total

    def _results(self, maths: Maths, block: Block) -> _Results:
        results: _Results = {}
        if VALUE in self.operands:
            scale = 1.0 if self.problem.reduced else self.scale
            results[VALUE] = maths.value(), self._weighted(scale, SAMPLE_WEIGHT, block)
        if self.plan.gradients:
            slope = self._weighted(self.gradient_scale, SAMPLE_WEIGHT, block)
            slope = self._weighted(slope, UPSTREAM, block)
            for slot, index in self.plan.gradients:
                results[slot] = maths.gradient(index), slope
            if HESSIAN in self.operands:
                results[HESSIAN] = maths.hessian(self.problem.request.positive), slope
        return results

    def _write(
        self, slot: int, block: Block, values: NDArray, factor: Factor, ignored: NDArray | None
    ) -> float:
        """Store a result times its factor. If it is the reduced loss, return its sum instead."""
        if slot in self.views and slot not in self.folds:
            out = part(self.views[slot], block)
            if _is_one(factor):
                out[...] = values
            else:
                np.multiply(values, factor, out=out, casting="unsafe")
            if ignored is not None:
                out[ignored[..., 0]] = 0
            return 0.0
        values = values if _is_one(factor) else values * factor
        values = values if ignored is None else np.where(ignored, 0, values)
        if slot == VALUE:
            return float(np.add.reduce(values, None, np.float64))
        sums = self.folds[slot]
        axes = tuple(axis for axis, length in enumerate(sums.shape) if length == 1)
        part(sums, block)[...] += values.sum(axis=axes, keepdims=True, dtype=np.float64)
        return 0.0


def _is_one(factor: Factor) -> bool:
    return isinstance(factor, float) and factor == 1

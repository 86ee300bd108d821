"""Run a loss's NumPy maths over its operands: weights, reductions, ignored rows and rounding."""

from __future__ import annotations

from math import prod
from typing import Protocol

import numpy as np

from cupyloss._cpu.blocks import Block, NDArray, blocks, part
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

# NumPy reduces short rows several times as fast when the class axis is the slowest in memory.
_SHORT_ROW = 32


class Maths(Protocol):
    """One block of a loss, built from its inputs in order (None if absent), then its numbers.

    A row loss has its axis last, kept at length 1 in the labels and in the value. Labels are in
    range. The results are for a weight of 1, and the caller does not modify them.
    """

    def value(self) -> NDArray: ...
    def gradient(self, index: int) -> NDArray: ...
    def hessian(self, positive: bool) -> NDArray: ...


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
        operands[slot] = np.ndarray(shape, dtype, strides=strides)
    with np.errstate(all="ignore"):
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
        self.order = _axis_order(problem)
        self.views = {
            slot: self._arrange(slot, array)
            for slot, array in operands.items()
            if slot not in (CLASS_WEIGHT, DIVISOR, WORKSPACE)
        }
        weight = operands.get(CLASS_WEIGHT)
        self.class_weight = None if weight is None else weight.astype(problem.real, copy=False)
        shape = tuple(problem.shape[axis] for axis in self.order) or (1,)
        self.rows, self.row_length = (shape, 1) if problem.axis is None else (shape[:-1], shape[-1])
        self.folds = {
            slot: np.zeros(self.views[slot].shape) for slot in map(gradient_slot, problem.folded)
        }

        divisor = self._total_weight() if problem.mean_by_weight else operands.get(DIVISOR, 1)
        self.scale = float(scale / np.float64(divisor))
        is_mean_of_nothing = problem.mean_by_weight and divisor == 0
        self.gradient_scale = 0.0 if is_mean_of_nothing else self.scale * upstream

    def run(self) -> None:
        total = sum(self._run_block(block) for block in blocks(self.rows, self.row_length))
        if self.problem.reduced and VALUE in self.operands:
            self.operands[VALUE][...] = total * self.scale
        for slot, sums in self.folds.items():
            self.views[slot][...] = sums.astype(self.problem.real)

    def _arrange(self, slot: int, array: NDArray) -> NDArray:
        """View an operand at full rank, its axes from slowest to fastest and the row's last."""
        axis, rank = self.problem.axis, len(self.order)
        if axis is not None and slot in (LABELS, SAMPLE_WEIGHT, UPSTREAM, VALUE):
            array = array[(None,) * (rank - 1 - array.ndim) + (...,)]
            array = array[(slice(None),) * axis + (None,)]
        return array[(None,) * (max(rank, 1) - array.ndim)].transpose(self.order or (0,))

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
        for block in blocks(self.rows if self.row_length else (0,)):
            labels, ignored = self._labels(block)
            kept = labels if ignored is None else labels[~ignored]
            weight = self.class_weight
            total += kept.size if weight is None else float(weight[kept].sum(dtype=np.float64))
        return total

    def _read(self, slot: int, block: Block) -> NDArray | None:
        if slot not in self.views:
            return None
        values, real = part(self.views[slot], block), self.problem.real
        if self.problem.axis is None or values.shape[-1] == 1:
            return values.astype(real, copy=False)
        if self.row_length <= _SHORT_ROW:
            return np.moveaxis(np.ascontiguousarray(np.moveaxis(values, -1, 0), real), 0, -1)
        # NumPy sums pairwise, and so accurately, only along the fastest axis.
        return np.ascontiguousarray(values, real)

    def _run_block(self, block: Block) -> float:
        """Write one block's results, and return the sum of its losses."""
        problem = self.problem
        inputs = {slot: self._read(slot, block) for slot in problem.spec.streams}
        inputs[CLASS_WEIGHT], ignored = self.class_weight, None
        if LABELS in self.views:
            inputs[LABELS], ignored = self._labels(block)
        if ignored is not None and not self.row_length:
            return self._write(block, dict.fromkeys(problem.request.results, np.zeros(1)))
        maths: Maths = problem.spec.numpy(*(inputs[s] for s in problem.spec.slots), *self.numbers)

        weight, upstream = self._read(SAMPLE_WEIGHT, block), self._read(UPSTREAM, block)
        slope = prod((f for f in (weight, upstream) if f is not None), start=self.gradient_scale)
        results = {
            gradient_slot(slot): _scaled(maths.gradient(problem.spec.streams.index(slot)), slope)
            for slot in problem.request.differentiated
        }
        if HESSIAN in self.views:
            results[HESSIAN] = _scaled(maths.hessian(problem.request.positive), slope)
        if VALUE in self.views:
            scale = 1.0 if problem.reduced else self.scale
            results[VALUE] = _scaled(maths.value(), scale if weight is None else weight * scale)
        if ignored is not None:
            results = {slot: np.where(ignored, 0, values) for slot, values in results.items()}
        return self._write(block, results)

    def _write(self, block: Block, results: dict[int, NDArray]) -> float:
        total = 0.0
        for slot, values in results.items():
            if slot == VALUE and self.problem.reduced:
                total = float(values.sum(dtype=np.float64))
            elif slot in self.folds:
                sums = self.folds[slot]
                axes = tuple(axis for axis, length in enumerate(sums.shape) if length == 1)
                part(sums, block)[...] += values.sum(axis=axes, keepdims=True, dtype=np.float64)
            else:
                part(self.views[slot], block)[...] = values
        return total


def _scaled(values: NDArray, factor: NDArray | float) -> NDArray:
    return values if isinstance(factor, float) and factor == 1 else values * factor


def _axis_order(problem: Problem) -> tuple[int, ...]:
    strides = problem.layouts[problem.spec.slots[0]].broadcast_strides(problem.shape)
    return tuple(
        sorted(range(len(strides)), key=lambda axis: (axis == problem.axis, -abs(strides[axis])))
    )

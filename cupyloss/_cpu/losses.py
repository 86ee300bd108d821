"""Run a loss's NumPy maths over its operands: weights, masks, reductions and rounding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any, Protocol

import numpy as np

from cupyloss._cpu.blocks import Block, NDArray, blocks, part
from cupyloss._cpu.maths import by_columns
from cupyloss._cpu.plan import plan_of
from cupyloss._cpu.rows import Piece, Rows, settle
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
    gradient_slot,
)
from cupyloss._values import check_values

# To join rows that are shorter than its buffer, NumPy copies out what they broadcast. From this
# length on that costs more than it saves. A buffer's size must be a multiple of the second.
_UNBUFFERED_ROW, _BUFFER_UNIT = 768, 16

Factor = NDArray | float
Views = dict[int, NDArray]
"""By slot, the same part of each operand."""


class Maths(Protocol):
    """One block of a loss, built from its inputs in order (None if absent), then its numbers.

    A row loss gets its `Rows` first, in place of any labels. The results are for a weight of 1, and
    the caller does not modify them.
    """

    def value(self) -> NDArray: ...
    def gradient(self, index: int) -> NDArray: ...
    def hessian(self, positive: bool) -> NDArray: ...


@np.errstate(all="ignore")
def run(
    problem: Problem,
    operands: dict[int, NDArray],
    overwritten: Sequence[int],
    numbers: tuple[float, ...],
    scale: float,
    upstream: float,
) -> None:
    """Write the results, adding those that are new to `operands`."""
    plan, weights = plan_of(problem), partial(operands.get, SAMPLE_WEIGHT)
    checked = problem.spec.checked
    irregular = [s for s in checked if not check_values(problem, s, operands[s], weights)]
    if len(plan.sweeps) > 1:
        operands.update({slot: operands[slot].copy() for slot in overwritten})
    for slot in problem.fresh:
        shape, strides, dtype, _ = problem.layouts[slot]
        operands[slot] = np.ndarray(shape, dtype, None, 0, strides)
    if _UNBUFFERED_ROW <= plan.row_length < np.getbufsize():
        # Leaving `errstate` restores it.
        np.setbufsize(plan.row_length - plan.row_length % _BUFFER_UNIT)
    _Call(problem, operands, irregular, numbers, scale, upstream).run()


def _parts(views: Views, block: Block) -> Views:
    return {slot: part(view, block) for slot, view in views.items()} if block else views


class _Call:
    def __init__(
        self,
        problem: Problem,
        operands: dict[int, NDArray],
        irregular: Sequence[int],
        numbers: tuple[float, ...],
        scale: float,
        upstream: float,
    ) -> None:
        """The `irregular` inputs hold values that are ignored, masked, or just past an end."""
        self.problem, self.operands, self.numbers = problem, operands, numbers
        self.irregular, self.class_weight = irregular, operands.get(CLASS_WEIGHT)
        self.plan = plan = plan_of(problem)
        self.views = {
            slot: operands[slot].reshape(shape).transpose(plan.order)
            for slot, shape in plan.shapes.items()
        }
        divisor = self._total_weight() if problem.mean_by_weight else operands.get(DIVISOR)
        self.scale = scale if divisor is None else float(scale / np.float64(divisor))
        is_mean_of_nothing = problem.mean_by_weight and divisor == 0
        self.gradient_scale = 0.0 if is_mean_of_nothing else self.scale * upstream
        self.total = 0.0

    def run(self) -> None:
        for summed, slots in self.plan.sweeps.items():
            for tile, shape in self._tiles(summed):
                self._run_tile(_parts(self.views, tile), shape, slots)
        if self.problem.reduced and VALUE in self.operands:
            self.operands[VALUE][...] = self.total * self.scale

    def _tiles(self, summed: Shape) -> Iterator[tuple[Block, Shape]]:
        """A tile is whole along the `summed` axes, so only one block of sums is open at a time."""
        rows = self.plan.rows
        kept = tuple(1 if i in summed else length for i, length in enumerate(rows))
        for block in blocks(kept, self.plan.row_length):
            tile = tuple(slice(None) if i in summed else cut for i, cut in enumerate(block))
            yield (
                tile,
                tuple(len(range(n)[cut]) for n, cut in zip(rows, tile, strict=False)) or rows,
            )

    def _run_tile(self, views: Views, shape: Shape, slots: Sequence[int]) -> None:
        plan, real = self.plan, self.problem.real
        members = (_Block(self, _parts(views, b), slots) for b in blocks(shape, plan.row_length))
        # Each long row keeps its few sums, to be used again for each of its pieces.
        walked = list(members) if len(plan.cuts) > 1 else members
        for columns in plan.cuts:
            folded = {slot: views[slot][..., columns] for slot in slots if slot in plan.folds}
            sums = {slot: np.zeros(view.shape) for slot, view in folded.items()}
            for member, block in zip(walked, blocks(shape, plan.row_length), strict=True):
                member.write(columns, _parts(sums, block))
            for slot, view in folded.items():
                view[...] = sums[slot].astype(real)

    def _total_weight(self) -> float:
        """A masked label that is out of range counts only if all classes count alike."""
        total = 0.0
        for block in blocks(self.plan.rows if self.plan.row_length else (0,)):
            labels = part(self.views[LABELS], block)
            if self.class_weight is None:
                total += np.count_nonzero(labels != self.problem.ignore_index)
            else:
                classes, is_left_out = self.classes(labels)
                weights = self.class_weight[
                    classes if is_left_out is None else classes[~is_left_out]
                ]
                total += float(weights.astype(self.problem.real).sum(dtype=np.float64))
        return total

    def classes(self, labels: NDArray) -> tuple[NDArray, NDArray | None]:
        """Return labels that are all in range, and which of them are left out, if any may be."""
        ignore_index = self.problem.ignore_index
        is_left_out = None if ignore_index is None else labels == ignore_index
        if LABELS not in self.irregular:
            return labels.astype(np.intp, copy=False), is_left_out
        is_no_class = (labels < 0) | (labels >= self.plan.row_length)
        is_left_out = is_no_class if is_left_out is None else is_left_out | is_no_class
        return np.where(is_no_class, 0, labels).astype(np.intp, copy=False), is_left_out


class _Block:
    """Some samples, and the results in `slots` that they give."""

    def __init__(self, call: _Call, views: Views, slots: Sequence[int]) -> None:
        self.call, self.views, self.slots = call, views, slots
        problem, plan = call.problem, call.plan
        self.weight = self._read(SAMPLE_WEIGHT, slice(None))
        masks: list[Any] = [np.True_] if problem.masks_all else []
        masks += [] if self.weight is None else [self.weight == 0]
        labels = None
        label_weight: Factor = 1.0
        if LABELS in views:
            labels, is_left_out = call.classes(views[LABELS])
            masks += [] if is_left_out is None else [is_left_out]
            if call.class_weight is not None and plan.row_length:
                label_weight = call.class_weight[labels].astype(problem.real, copy=False)
                masks += [] if problem.weighs_columns else [label_weight == 0]
        masked = reduce(np.logical_or, masks) if masks else None
        self.masked = masked if masked is not None and masked.any() else None
        self.rows = Rows(plan.row_length, labels, label_weight)
        self.settled = settle(plan.cuts, self._results) if len(plan.cuts) > 1 else None

    def write(self, columns: slice, sums: Views) -> None:
        """Store the results of some columns, or add them to the `sums` of a broadcast input."""
        call = self.call
        scale = 1.0 if call.problem.reduced else call.scale
        slope = _times(call.gradient_scale, self.weight)
        slope = _times(slope, self._read(UPSTREAM, slice(None)))
        # Every result is worked out before any is written, as one may overwrite an input.
        for slot, values in self._results(columns, self.settled).items():
            if slot in sums:
                axes = tuple(axis for axis, length in enumerate(sums[slot].shape) if length == 1)
                sums[slot] += self._scaled(values, slope).sum(axes, np.float64, keepdims=True)
            elif slot != VALUE:
                self._store(self.views[slot][..., columns], values, slope)
            elif not call.problem.reduced:
                self._store(self.views[slot], values, _times(scale, self.weight))
            elif not columns.start:
                values = self._scaled(values, _times(scale, self.weight))
                call.total += float(np.add.reduce(values, None, np.float64))

    def _read(self, slot: int, columns: slice) -> NDArray | None:
        call, problem = self.call, self.call.problem
        if slot == CLASS_WEIGHT and call.class_weight is not None:
            return call.class_weight[columns].astype(problem.real, copy=False)
        if slot not in self.views:
            return None
        if problem.axis is not None:
            arrange = by_columns if call.plan.by_columns else np.ascontiguousarray
            return arrange(self.views[slot][..., columns], problem.real)
        values = self.views[slot].astype(problem.real, copy=False)
        return problem.spec.domains[slot].admit(values) if slot in call.irregular else values

    def _results(self, columns: slice, settled: Sequence[Any] | None) -> dict[int, NDArray]:
        problem, spec = self.call.problem, self.call.problem.spec
        if LABELS in self.views and not self.rows.length:
            return dict.fromkeys(self.slots, np.zeros(1))
        inputs: list[Any] = [self._read(slot, columns) for slot in spec.slots if slot != LABELS]
        if problem.axis is not None:
            inputs.insert(0, self.rows if settled is None else Piece(self.rows, columns, settled))
        maths: Maths = spec.numpy(*inputs, *self.call.numbers)
        results = {VALUE: maths.value()} if VALUE in self.slots else {}
        for index, slot in enumerate(map(gradient_slot, spec.streams)):
            if slot in self.slots:
                results[slot] = maths.gradient(index)
        if HESSIAN in self.slots:
            results[HESSIAN] = maths.hessian(problem.request.positive)
        return results

    def _scaled(self, values: NDArray, factor: Factor) -> NDArray:
        values = values if _is_one(factor) else values * factor
        return values if self.masked is None else np.where(self.masked, 0, values)

    def _store(self, out: NDArray, values: NDArray, factor: Factor) -> None:
        if _is_one(factor):
            out[...] = values
        else:
            np.multiply(values, factor, out=out, casting="unsafe")
        if self.masked is not None:
            np.copyto(out, np.zeros((), out.dtype), where=self.masked)


def _times(factor: Factor, weight: NDArray | None) -> Factor:
    return factor if weight is None else factor * weight


def _is_one(factor: Factor) -> bool:
    return isinstance(factor, float) and factor == 1

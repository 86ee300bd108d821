"""Run a loss's NumPy maths over its operands: weights, masks, reductions and rounding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np

from cupyloss._core.blocks import Block, NDArray, blocks, part
from cupyloss._core.buffers import check_writable
from cupyloss._core.layout import Shape
from cupyloss._core.problem import Problem
from cupyloss._core.replay import Sized
from cupyloss._core.slots import (
    CLASS_WEIGHT,
    COLUMN,
    DIVISOR,
    HESSIAN,
    LABELS,
    SAMPLE_WEIGHT,
    VALUE,
    WORKSPACE,
    gradient_slot,
)
from cupyloss._core.values import check_values
from cupyloss._cpu import plain
from cupyloss._cpu.maths import by_columns
from cupyloss._cpu.own import OwnCall
from cupyloss._cpu.rows import Piece, Rows, settle
from cupyloss._cpu.walk import BlockWalk

# To join rows that are shorter than its buffer, NumPy copies out what they broadcast. From this
# length on that costs more than it saves. A buffer's size must be a multiple of the second.
_UNBUFFERED_ROW, _BUFFER_UNIT = 768, 16

Factor = NDArray | float
Views = dict[int, NDArray]
"""By slot, the same part of each operand."""


class Maths(Protocol):
    """One block of a loss, built from its inputs (None if absent), its numbers and its flags.

    A row loss gets its `Rows` first, in place of any labels. An elementwise one gets one-hot
    targets in their place. The results are for a weight of 1, and the caller does not modify them.

    With several results, `value` returns a tuple, and `gradient` also takes each one's upstream
    gradient. One of 0 must mask that result's share, if it can be NaN while another's is finite.
    """

    def value(self) -> Any: ...
    def gradient(self, index: int, *upstreams: Factor) -> NDArray: ...
    def hessian(self, positive: bool) -> NDArray: ...


class CpuCall(Sized):
    """All that the calls with one set of layouts have in common."""

    def __init__(self, problem: Problem, given: Sequence[int]) -> None:
        self.problem, self._given = problem, given
        self.walk = None if problem.functor.own else BlockWalk(problem)
        self._is_plain = self.walk and plain.is_plain(problem, self.walk, given)
        self._written = [slot for slot in (*problem.request.results, WORKSPACE) if slot in given]

    @np.errstate(all="ignore")
    def run(self, arrays: list[NDArray], numbers: tuple[float, ...]) -> Any:
        """Take the arrays of the `given` slots, and the numbers that a kernel would get."""
        problem, walk, operands = (
            self.problem,
            self.walk,
            dict(zip(self._given, arrays, strict=True)),
        )
        for slot in self._written:
            check_writable(problem.names[slot], operands[slot])
        overwritten = problem.overlap.on_host(operands) if problem.overlap else []
        # Given the number 0 as its upstream gradient, a backward pass has no sample that counts.
        is_void = numbers[1] == 0 and VALUE not in problem.request.results
        fetch = operands.__getitem__
        irregular = [s for s in problem.checked if is_void or not check_values(problem, s, fetch)]
        if self._is_plain and not irregular:
            return plain.value(problem, operands, numbers[0], _options(problem, numbers))
        if walk and len(walk.sweeps) > 1:
            operands.update({slot: operands[slot].copy() for slot in overwritten})
        for slot in problem.fresh:
            shape, strides, dtype, _ = problem.layouts[slot]
            operands[slot] = np.ndarray(shape, dtype, None, 0, strides)
        if walk is None:
            OwnCall(problem, operands, numbers).run()
            return problem.request.assemble(operands)
        if _UNBUFFERED_ROW <= walk.row_length < np.getbufsize():
            # Leaving `errstate` restores it.
            np.setbufsize(walk.row_length - walk.row_length % _BUFFER_UNIT)
        _Call(problem, walk, operands, irregular, numbers).run()
        return problem.request.assemble(operands)


def _options(problem: Problem, numbers: tuple[float, ...]) -> list[Any]:
    """What the maths takes after its inputs. The first two `numbers` are the scales."""
    dtype = [problem.layouts[problem.spec.slots[0]].dtype] if problem.functor.sees_dtype else []
    return [*numbers[2:], *problem.variant.flags, *dtype]


def _parts(views: Views, block: Block) -> Views:
    return {slot: part(view, block) for slot, view in views.items()} if block else views


class _Call:
    def __init__(
        self,
        problem: Problem,
        walk: BlockWalk,
        operands: dict[int, NDArray],
        irregular: Sequence[int],
        numbers: tuple[float, ...],
    ) -> None:
        """The `irregular` inputs hold values that are ignored, masked, or just past an end."""
        self.problem, self.walk, self.operands = problem, walk, operands
        self.irregular, self.class_weight = irregular, operands.get(CLASS_WEIGHT)
        self.views = {
            slot: operands[slot].reshape(shape).transpose(walk.order)
            for slot, shape in walk.shapes.items()
        }
        if LABELS in operands and not problem.functor.reduces_rows:
            shape = tuple(n if i == problem.axis else 1 for i, n in enumerate(problem.shape))
            self.views[COLUMN] = np.arange(problem.length).reshape(shape).transpose(walk.order)
        self.scale, self.gradient_scale = numbers[:2]
        divisor = self._total_weight() if problem.mean_by_weight else operands.get(DIVISOR)
        if divisor is not None:
            self.scale, self.gradient_scale = (float(x / np.float64(divisor)) for x in numbers[:2])
        if problem.mean_by_weight and divisor == 0:
            self.gradient_scale = 0.0
        self.is_upstream_zero = numbers[1] == 0
        """Whether it was given as the number 0."""
        self.total, self.options = 0.0, _options(problem, numbers)

    def run(self) -> None:
        for summed, slots in self.walk.sweeps.items():
            if self.walk.is_one_block:
                _Block(self, self.views, slots).write(slice(None), {})
                continue
            for tile, shape in self._tiles(summed):
                self._run_tile(_parts(self.views, tile), shape, slots)
        if self.problem.reduced and VALUE in self.operands:
            self.operands[VALUE][...] = self.total * self.scale

    def _tiles(self, summed: Shape) -> Iterator[tuple[Block, Shape]]:
        """A tile is whole along the `summed` axes, so only one block of sums is open at a time."""
        rows = self.walk.rows
        kept = tuple(1 if i in summed else length for i, length in enumerate(rows))
        for block in blocks(kept, self.walk.row_length):
            tile = tuple(slice(None) if i in summed else cut for i, cut in enumerate(block))
            yield (
                tile,
                tuple(len(range(n)[cut]) for n, cut in zip(rows, tile, strict=False)) or rows,
            )

    def _run_tile(self, views: Views, shape: Shape, slots: Sequence[int]) -> None:
        walk, real = self.walk, self.problem.real
        members = (_Block(self, _parts(views, b), slots) for b in blocks(shape, walk.row_length))
        # Each long row keeps its few sums, to be used again for each of its pieces.
        walked = list(members) if len(walk.cuts) > 1 else members
        sums: Views = {}
        for columns in walk.cuts:
            folded = {slot: _cut(views[slot], columns) for slot in slots if slot in walk.folds}
            # An input that is broadcast along the rows sums on through all their pieces.
            sums = {
                slot: sums[slot] if slot in sums and view is views[slot] else np.zeros(view.shape)
                for slot, view in folded.items()
            }
            for member, block in zip(walked, blocks(shape, walk.row_length), strict=True):
                member.write(columns, _parts(sums, block))
            for slot, view in folded.items():
                view[...] = sums[slot].astype(real)

    def _total_weight(self) -> float:
        """A masked label that is out of range counts only if all classes count alike."""
        total = 0.0
        for block in blocks(self.views[LABELS].shape if self.problem.length else (0,)):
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
        is_no_class = (labels < 0) | (labels >= self.problem.label_count)
        is_left_out = is_no_class if is_left_out is None else is_left_out | is_no_class
        return np.where(is_no_class, 0, labels).astype(np.intp, copy=False), is_left_out


class _Block:
    """Some samples, and the results in `slots` that they give."""

    def __init__(self, call: _Call, views: Views, slots: Sequence[int]) -> None:
        self.call, self.views, self.slots = call, views, slots
        problem, walk = call.problem, call.walk
        self.weight = self._read(SAMPLE_WEIGHT, slice(None))
        masks: list[Any] = [np.True_] if problem.form.masks_all else []
        masks += [] if self.weight is None else [self.weight == 0]
        labels = None
        label_weight: Factor = 1.0
        if LABELS in views:
            labels, is_left_out = call.classes(views[LABELS])
            masks += [] if is_left_out is None else [is_left_out]
            if call.class_weight is not None and walk.row_length:
                label_weight = call.class_weight[labels].astype(problem.real, copy=False)
                masks += [] if problem.weighs_columns else [label_weight == 0]
        self.masked = _union(masks)
        self.upstreams = [self._read(slot, slice(None)) for slot in problem.spec.upstreams]
        zeros: list[Any] = [np.True_] if call.is_upstream_zero else []
        if self.upstreams[0] is not None:
            zeros = [reduce(np.logical_and, (upstream == 0 for upstream in self.upstreams))]
        self.without_gradient = _union(masks + zeros) if zeros else self.masked
        """The samples that are masked, and those whose upstream gradients are all 0."""
        self.labels, self.rows = labels, Rows(walk.row_length, labels, label_weight)
        self.settled = settle(walk.cuts, self._results) if len(walk.cuts) > 1 else None

    def write(self, columns: slice, sums: Views) -> None:
        """Store the results of some columns, or add them to the `sums` of a broadcast input."""
        call = self.call
        scale = 1.0 if call.problem.reduced else call.scale
        slope = _times(call.gradient_scale, self.weight)
        if len(self.upstreams) == 1:
            slope = _times(slope, self.upstreams[0])
        # Every result is worked out before any is written, as one may overwrite an input.
        for slot, values in self._results(columns, self.settled).items():
            if slot in sums:
                axes = tuple(axis for axis, length in enumerate(sums[slot].shape) if length == 1)
                terms = _scaled(values, slope, self.without_gradient)
                sums[slot] += terms.sum(axes, np.float64, keepdims=True)
            elif slot not in call.problem.spec.values:
                _store(self.views[slot][..., columns], values, slope, self.without_gradient)
            elif not call.problem.reduced:
                _store(self.views[slot], values, _times(scale, self.weight), self.masked)
            elif not columns.start:
                values = _scaled(values, _times(scale, self.weight), self.masked)
                call.total += float(np.add.reduce(values, None, np.float64))

    def _read(self, slot: int, columns: slice) -> NDArray | None:
        call, problem = self.call, self.call.problem
        if slot == CLASS_WEIGHT and call.class_weight is not None:
            return call.class_weight[columns].astype(problem.real, copy=False)
        if slot not in self.views:
            return None
        view = self.views[slot]
        if problem.functor.reduces_rows:
            arrange = by_columns if call.walk.by_columns else np.ascontiguousarray
            if slot in problem.spec.streams and view.shape[-1] != problem.length:
                view = np.broadcast_to(view, (*view.shape[:-1], problem.length))
            values = arrange(_cut(view, columns), problem.real)
        else:
            values = view.astype(problem.real, copy=False)
        return problem.domains[slot].admit(values) if slot in call.irregular else values

    def _inputs(self, columns: slice, settled: Sequence[Any] | None) -> list[Any]:
        problem = self.call.problem
        inputs: list[Any] = [self._read(s, columns) for s in problem.spec.slots if s != LABELS]
        if COLUMN in self.views:
            return [*inputs, np.asarray(self.labels == self.views[COLUMN], problem.real)]
        if not problem.functor.reduces_rows:
            return inputs
        return [self.rows if settled is None else Piece(self.rows, columns, settled), *inputs]

    def _results(self, columns: slice, settled: Sequence[Any] | None) -> dict[int, NDArray]:
        problem, spec = self.call.problem, self.call.problem.spec
        if LABELS in self.views and not self.rows.length:
            return dict.fromkeys(self.slots, np.zeros(1))
        maths: Maths = problem.functor.numpy(*self._inputs(columns, settled), *self.call.options)
        results: dict[int, NDArray] = {}
        upstreams = [_times(1.0, own) for own in self.upstreams] if self.upstreams[1:] else []
        if VALUE in self.slots:
            values = maths.value()
            results = dict(zip(spec.values, values, strict=True)) if upstreams else {VALUE: values}
        for index, slot in enumerate(map(gradient_slot, spec.streams)):
            if slot in self.slots:
                results[slot] = maths.gradient(index, *upstreams)
        if HESSIAN in self.slots:
            results[HESSIAN] = maths.hessian(problem.request.positive)
        return results


def _union(masks: Sequence[NDArray]) -> NDArray | None:
    """None if no sample is in any of them."""
    union = reduce(np.logical_or, masks) if masks else None
    return union if union is not None and union.any() else None


def _scaled(values: NDArray, factor: Factor, masked: NDArray | None) -> NDArray:
    values = values if _is_one(factor) else values * factor
    return values if masked is None else np.where(masked, 0, values)


def _store(out: NDArray, values: NDArray, factor: Factor, masked: NDArray | None) -> None:
    if _is_one(factor):
        out[...] = values
    else:
        np.multiply(values, factor, out=out, casting="unsafe")
    if masked is not None:
        np.copyto(out, np.zeros((), out.dtype), where=masked)


def _cut(view: NDArray, columns: slice) -> NDArray:
    return view if view.shape[-1] == 1 else view[..., columns]


def _times(factor: Factor, weight: NDArray | None) -> Factor:
    return factor if weight is None else factor * weight


def _is_one(factor: Factor) -> bool:
    return isinstance(factor, float) and factor == 1

"""Check the shapes and dtypes of a loss's operands, and lay out its results.

This sees layouts only, so the CPU and the GPU refuse the same calls with the same words, and
whatever it accepted once it would accept again under the same key.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from math import prod
from typing import NamedTuple

import numpy as np

from cupyloss._core import dtypes, results
from cupyloss._core.blocks import NDArray
from cupyloss._core.buffers import check_out
from cupyloss._core.functor import Functor, Variant
from cupyloss._core.layout import DType, Layout, Shape, broadcasts_to
from cupyloss._core.operands import Classes, Direction, Extent
from cupyloss._core.overlap import OverlapCheck
from cupyloss._core.replay import Sized
from cupyloss._core.request import Request
from cupyloss._core.slots import (
    CLASS_WEIGHT,
    COLUMN,
    DIVISOR,
    HESSIAN,
    LABELS,
    SAMPLE_WEIGHT,
    UPSTREAM,
    WORKSPACE,
    gradient_slot,
)


class Stage(Enum):
    """Under autograd a loss is two calls, and the second may get the workspace of the first."""

    ALONE = auto()
    FORWARD = auto()
    BACKWARD = auto()


class Form(NamedTuple):
    """All that a `Problem` depends on, besides the layouts of its arrays."""

    request: Request
    variant: Variant
    numbers: int
    """How many the functor has."""
    reduction: str
    dtype: DType | None
    has_divisor: bool
    masks_all: bool
    """Whether the sample weight is the number 0."""
    stage: Stage = Stage.ALONE


class Problem(Sized):
    """A call that has passed its checks. A loss with kernels of its own has a subclass."""

    _ignorable = LABELS
    """The slot whose values are compared with `ignore_index`."""

    def __init__(self, form: Form, given: Mapping[int, Layout]) -> None:
        self.form, self.request, self.variant = form, form.request, form.variant
        self.spec = spec = form.request.spec
        self.names, self.functor = form.request.names, form.variant.functor or spec.functor
        self.reduced = form.reduction != "none"
        self.layouts = dict(given)
        """Of every operand, the results that are yet to be allocated included."""

        for slot, layout in given.items():
            if slot != WORKSPACE:
                dtypes.check_real(self.names[slot], layout.dtype)
        inputs = {slot: (layout.shape, layout.dtype) for slot, layout in given.items()}
        outline = results.outline(spec, self.variant, form.reduction, form.dtype, inputs)
        self.shape, self.axis = outline.shape, outline.axis
        self.loss_axes, self.loss_shape = outline.loss_axes, outline.loss_shape
        self.value_shape, self.value_dtype = outline.value_shape, outline.value_dtype
        self.real = outline.real
        """The dtype of the arithmetic."""
        self.length = 1 if self.axis is None else self.shape[self.axis]
        """The number of classes, or of columns in a row."""
        self._rows = dict(zip(self.loss_axes, self.loss_shape, strict=True))
        """The axes that an input with a number for each row spans, and their lengths."""
        if self.functor.is_elementwise:
            self._rows.pop(-1 if self.axis is None else self.axis, None)
        self.checked = tuple(
            s for s in spec.checked if s in given and not self.variant.lifts_domains
        )
        """The slots of the inputs whose values can be wrong."""
        self.domains = {slot: x for slot, x in spec.domains.items() if slot in self.checked}
        self._extents = self._find_extents()
        self._check_shapes()
        self.ignore_index = self._possible_ignore_index()
        self.weighs_columns = self.variant.weighs_columns and CLASS_WEIGHT in given

        is_own_mean = form.reduction == "mean" and not form.has_divisor
        has_weights = CLASS_WEIGHT in given or self.ignore_index is not None
        self.mean_by_weight = is_own_mean and spec.mean_by_weight and has_weights
        self.count = prod(self.loss_shape) if is_own_mean else 1
        """The part of the divisor that is known without looking at the data."""
        if self.mean_by_weight:
            self.count = 1 if self.functor.reduces_rows else self.length

        self.fresh = tuple(slot for slot in self.request.results if slot not in given)
        self._lay_out_results()
        self.folded = tuple(filter(self.is_broadcast, self.request.differentiated))
        """The inputs whose gradients are summed over the axes along which they broadcast."""
        self.rereads_inputs = bool(self.folded)
        """After other results are written, so an input that one overwrites must be copied."""
        self.overlap = self._overlap_check(given)

    @property
    def whole_axes(self) -> Shape:
        """Those along which the call cannot be cut into smaller calls."""
        return () if self.axis is None else (self.axis,)

    @property
    def label_count(self) -> int:
        """Labels must lie below this."""
        if LABELS not in self.layouts:
            return 0
        domain = self.spec.operands[LABELS].domain
        assert isinstance(domain, Classes)
        return self.length + domain.extra

    @property
    def masks(self) -> list[tuple[int, ...]]:
        """Each is some slots, and excuses a sample's bad values where all of them hold 0.

        An upstream gradient masks only the gradients, so it is no excuse in a call with a value.
        """
        masks: list[tuple[int, ...]] = [(SAMPLE_WEIGHT,)]
        masks += [] if self.spec.values[0] in self.request.results else [self.spec.upstreams]
        return [mask for mask in masks if all(slot in self.layouts for slot in mask)]

    def axes(self, slot: int) -> tuple[int, ...]:
        """The axes of the call that an operand's extent spans. It may lack the leading ones."""
        every = range(len(self.shape))
        return {
            Extent.ELEMENT: tuple(every),
            Extent.ROW: tuple(self._rows),
            Extent.CLASS: tuple(i for i in every if i == self.axis),
            Extent.SCALAR: (),
        }[self._extents[slot]]

    def full_shape(self, slot: int) -> Shape:
        """An operand's shape, with a 1 for each axis of the call that it lacks."""
        return self._along_all_axes(slot, self.layouts[slot].shape, 1)

    def in_full(self, slot: int, values: NDArray) -> NDArray:
        """Return the values of an operand in its `full_shape`."""
        return np.reshape(values, self.full_shape(slot))

    def strides(self, slot: int) -> Shape:
        """An operand's strides along the axes of the call, which are 0 where it repeats."""
        if slot == COLUMN:
            return self._along_all_axes(slot, (1,), 0)
        layout = self.layouts[slot]
        return self._along_all_axes(slot, layout.broadcast_strides(layout.shape), 0)

    @property
    def may_fold(self) -> bool:
        """Whether any input that can have a gradient is broadcast."""
        return any(
            map(self.is_broadcast, self.spec.slots_with(Direction.PREDICTION, Direction.TARGET))
        )

    def is_broadcast(self, slot: int) -> bool:
        return self.full_shape(slot) != self.shape

    def _along_all_axes(self, slot: int, values: Shape, missing: int) -> Shape:
        own = dict(zip(reversed(self.axes(slot)), reversed(values), strict=False))
        return tuple(own.get(axis, missing) for axis in range(len(self.shape)))

    def _span(self, slot: int) -> Shape:
        if self._extents[slot] is Extent.ROW:
            return tuple(self._rows.values())
        return tuple(self.shape[axis] for axis in self.axes(slot))

    def _find_extents(self) -> dict[int, Extent]:
        spec = self.spec
        sample = Extent.ELEMENT if self.functor.is_elementwise else Extent.ROW
        result = Extent.SCALAR if self.reduced else sample
        upstream = Extent.ELEMENT if self.request.method == "hvp" else result
        return {
            SAMPLE_WEIGHT: sample,
            DIVISOR: Extent.SCALAR,
            COLUMN: Extent.CLASS,
            **{slot: operand.extent for slot, operand in spec.operands.items()},
            **dict.fromkeys((HESSIAN, *map(gradient_slot, spec.streams)), Extent.ELEMENT),
            **dict.fromkeys(spec.values, result),
            **dict.fromkeys(spec.upstreams, upstream),
        }

    def _check_shapes(self) -> None:
        spec, layouts = self.spec, self.layouts
        self._check_inputs()
        for slot in spec.streams if self.axis is not None else ():
            if spec.operands[slot].is_distribution:
                self._check_distribution(slot)
        meanings = {
            **dict.fromkeys(spec.streams, f"the shape of {spec.leader}"),
            **dict.fromkeys((*spec.row_inputs, SAMPLE_WEIGHT), "the shape of the unreduced loss"),
            **dict.fromkeys(spec.upstreams, "the shape of the result"),
        }
        if self.request.method == "hvp":
            meanings[UPSTREAM] = meanings[spec.slots[0]]
        for slot, meaning in meanings.items():
            if slot in layouts and not broadcasts_to(layouts[slot].shape, self._span(slot)):
                raise ValueError(
                    f"{self.names[slot]} must broadcast to {meaning}, {self._span(slot)}, "
                    f"got shape {layouts[slot].shape}"
                )
        for slot in spec.streams if self.variant.length else ():
            if self.full_shape(slot)[self.axis or 0] != self.length:
                raise ValueError(
                    f"{self.names[slot]} must have length {self.length} along axis "
                    f"{self.variant.axis}, got shape {layouts[slot].shape}"
                )
        if DIVISOR in layouts and layouts[DIVISOR].shape:
            raise ValueError(
                f"divisor must be a number or a 0-d array, got shape {layouts[DIVISOR].shape}"
            )
        if CLASS_WEIGHT in layouts and layouts[CLASS_WEIGHT].shape != (self.length,):
            raise ValueError(
                f"{self.names[CLASS_WEIGHT]} must have one entry per class, shape "
                f"({self.length},), got {layouts[CLASS_WEIGHT].shape}; weights per sample go in "
                f"sample_weight"
            )

    def _check_inputs(self) -> None:
        if LABELS in self.layouts:
            self._check_labels()

    def _check_distribution(self, slot: int) -> None:
        """A column of labels would broadcast along the classes, and give a plausible loss."""
        shape, _, dtype, _ = self.layouts[slot]
        if self.full_shape(slot)[self.axis or 0] == self.length:
            return
        hint = ""
        if prod(shape) == prod(self.loss_shape) or dtypes.is_integer(dtype):
            hint = (
                ". If these are class indices, use sparse_softmax_cross_entropy, with labels of "
                f"shape {self.loss_shape}"
            )
        raise ValueError(
            f"{self.names[slot]} must have an entry for each of the {self.length} classes along "
            f"axis {self.axis} of {self.spec.leader} {self.shape}, got shape {shape}{hint}"
        )

    def _check_labels(self) -> None:
        name, leader, wanted = self.names[LABELS], self.spec.leader, self._span(LABELS)
        shape, _, dtype, _ = self.layouts[LABELS]
        hint = ""
        if shape == self.shape:
            hint = (
                ". For one-hot or soft labels, use softmax_cross_entropy, or sigmoid_focal_loss "
                "if each class is a question of its own"
            )
        elif len(shape) > len(self.shape) and not dtypes.is_integer(dtype):
            hint = f"; are the arguments swapped? The order is ({leader}, {name})"
        elif shape != wanted and prod(shape) == prod(wanted):
            hint = f"; pass {name}.reshape({wanted})"
        if not dtypes.is_integer(dtype):
            hint = hint or f"; pass {name}.astype(int), or {name}.long() for a PyTorch tensor"
            raise TypeError(f"{name} must be class indices of an integer dtype, got {dtype}{hint}")
        if shape != wanted:
            raise ValueError(
                f"{name} must have shape {wanted}, that of {leader} {self.shape} without axis "
                f"{self.axis}, got {shape}{hint}"
            )

    def _possible_ignore_index(self) -> int | None:
        """None if no label of this dtype can equal it."""
        if (index := self.variant.ignore_index) is None:
            return None
        return index if dtypes.holds(self.layouts[self._ignorable].dtype, index) else None

    def _lay_out_results(self) -> None:
        first = self.layouts[self.spec.slots[0]]
        if HESSIAN in self.request.results and self.is_broadcast(self.spec.slots[0]):
            raise ValueError(
                f"{self.request.method} needs {self.spec.leader} in the shape of the call, "
                f"{self.shape}, got {first.shape}"
            )
        wanted = {HESSIAN: (first.shape, dtypes.floating(first.dtype), first.strides)}
        for slot in self.spec.values:
            order = tuple(first.strides[axis] for axis in self.axes(slot))
            wanted[slot] = (self.value_shape, self.value_dtype, order)
        for slot in self.request.differentiated:
            shape, strides, dtype, _ = self.layouts[slot]
            is_target = self.spec.operands[slot].direction is Direction.TARGET
            if is_target and not dtypes.is_float(dtype):
                raise TypeError(
                    f"wrt names {self.names[slot]}, which has dtype {dtype} and so no gradient: "
                    f"convert it to a float dtype"
                )
            wanted[gradient_slot(slot)] = (shape, dtypes.floating(dtype), strides)
        for slot in self.request.results:
            if slot in self.fresh:
                self.layouts[slot] = Layout.dense(*wanted[slot])
            else:
                check_out(self.names[slot], self.layouts[slot], *wanted[slot][:2])

    def _overlap_check(self, given: Mapping[int, Layout]) -> OverlapCheck | None:
        written = [slot for slot in (*self.request.results, WORKSPACE) if slot in given]
        # Whoever writes an element has read all the inputs there, and no one else needs them.
        elementwise = [s for s in self.request.results if self._extents[s] is Extent.ELEMENT]
        in_place = [(result, slot) for result in elementwise for slot in self.spec.streams]
        return OverlapCheck(given, self.names, written, in_place) if written else None


def problem_type(functor: Functor) -> type[Problem]:
    return functor.own.problem if functor.own else Problem

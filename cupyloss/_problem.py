"""Check the shapes and dtypes of a loss's operands, and lay out its results.

This sees layouts only, so the CPU and the GPU refuse the same calls with the same words, and
whatever it accepted once it would accept again under the same key.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

import numpy as np

from cupyloss import _dtypes
from cupyloss._arrays import check_out
from cupyloss._layout import DType, Layout, Shape, broadcast, broadcasts_to
from cupyloss._overlap import OverlapCheck
from cupyloss._request import Request
from cupyloss._spec import (
    CLASS_WEIGHT,
    DIVISOR,
    HESSIAN,
    LABELS,
    SAMPLE_WEIGHT,
    UPSTREAM,
    VALUE,
    WORKSPACE,
    Role,
    Variant,
    gradient_slot,
)


class Problem:
    """A call that has passed its checks."""

    def __init__(
        self,
        request: Request,
        variant: Variant,
        reduction: str,
        has_divisor: bool,
        masks_all: bool,
        given: Mapping[int, Layout],
    ) -> None:
        self.request, self.spec, self.flags = request, request.spec, variant.flags
        self.names = request.spec.names
        self.reduced = reduction != "none"
        self.masks_all = masks_all
        """Whether the sample weight is the number 0."""
        self.layouts = dict(given)
        """Of every operand, the results that are yet to be allocated included."""

        self._predictions = self.spec.slots_with(Role.PREDICTION)
        self._leader = self.names[self._predictions[0]]
        for slot, layout in given.items():
            if slot != WORKSPACE:
                _dtypes.check_real(self.names[slot], layout.dtype)
        self.dtype = _dtypes.promote(given[slot].dtype for slot in self._predictions)
        self.real = _dtypes.arithmetic(self.dtype)
        self.axis = None if variant.axis is None else self._checked_axis(variant.axis)
        self.shape = self._common_shape()
        self.loss_shape = self._without_axis(self.shape)
        self._check_broadcasts()
        self.ignore_index = self._check_labels(variant.ignore_index) if LABELS in given else None

        self.weighs_columns = variant.weighs_columns and CLASS_WEIGHT in given
        self.is_separable, self.has_dear_rows = variant.is_separable, variant.has_dear_rows

        is_own_mean = reduction == "mean" and not has_divisor
        self.mean_by_weight = (
            is_own_mean
            and self.spec.mean_by_weight
            and (CLASS_WEIGHT in given or self.ignore_index is not None)
        )
        self.count = prod(self.loss_shape) if is_own_mean and not self.mean_by_weight else 1
        """The part of the divisor that is known without looking at the data."""

        self.fresh = tuple(slot for slot in request.results if slot not in given)
        self._lay_out_results()
        self.folded = tuple(slot for slot in request.differentiated if self.is_broadcast(slot))
        """The inputs whose gradients are summed over the axes along which they broadcast."""
        self.rereads_inputs = bool(self.folded)
        """After other results are written, so an input that one overwrites must be copied."""
        self.overlap = self._overlap_check(given)

    def is_broadcast(self, slot: int) -> bool:
        shape = self.layouts[slot].shape
        return (1,) * (len(self.shape) - len(shape)) + shape != self.shape

    def _without_axis(self, values: Shape) -> Shape:
        return tuple(value for i, value in enumerate(values) if i != self.axis)

    def _checked_axis(self, axis: int) -> int:
        shape = self.layouts[self._predictions[0]].shape
        if not shape:
            raise ValueError(f"{self._leader} must have at least one axis, got a 0-d array")
        if not -len(shape) <= axis < len(shape):
            raise ValueError(
                f"axis must be in [{-len(shape)}, {len(shape) - 1}] for {self._leader} of shape "
                f"{shape}, got {axis}"
            )
        return axis % len(shape)

    def _common_shape(self) -> Shape:
        common = first = self.layouts[self._predictions[0]].shape
        for slot in self._predictions[1:]:
            shape = self.layouts[slot].shape
            joint = broadcast([common, shape])
            if self.axis is not None and (
                len(shape) != len(first) or shape[self.axis] != first[self.axis]
            ):
                raise ValueError(
                    f"{self.names[slot]} must have the rank of {self._leader} {first} and its "
                    f"length along axis {self.axis}, got shape {shape}"
                )
            if joint is None:
                raise ValueError(
                    f"{self.names[slot]} must broadcast with the inputs before it, of shape "
                    f"{common}, got {shape}"
                )
            common = joint
        return common

    def _check_broadcasts(self) -> None:
        targets = dict.fromkeys(
            self.spec.slots_with(Role.TARGET, Role.FACTOR),
            (f"the shape of {self._leader}", self.shape),
        )
        targets[SAMPLE_WEIGHT] = ("the shape of the unreduced loss", self.loss_shape)
        targets[UPSTREAM] = ("the shape of the result", () if self.reduced else self.loss_shape)
        for slot, (what, shape) in targets.items():
            if slot in self.layouts and not broadcasts_to(self.layouts[slot].shape, shape):
                raise ValueError(
                    f"{self.names[slot]} must broadcast to {what}, {shape}, "
                    f"got shape {self.layouts[slot].shape}"
                )
        if DIVISOR in self.layouts and self.layouts[DIVISOR].shape:
            raise ValueError(
                f"divisor must be a number or a 0-d array, got shape {self.layouts[DIVISOR].shape}"
            )

    def _check_labels(self, ignore_index: int | None) -> int | None:
        """Return `ignore_index`, or None if no label of this dtype can equal it."""
        assert self.axis is not None
        name, (shape, _, dtype, _) = self.names[LABELS], self.layouts[LABELS]
        hint = ""
        if shape == self.shape:
            hint = (
                f". If they are one-hot, pass {name}.argmax(axis={self.axis}). That would change "
                f"the loss of soft labels: for a mix of classes, add up one call for each class "
                f"in the mix, with its share as sample_weight"
            )
        elif len(shape) > len(self.shape) and not _dtypes.is_integer(dtype):
            hint = f"; are the arguments swapped? The order is ({self._leader}, {name})"
        elif shape != self.loss_shape and prod(shape) == prod(self.loss_shape):
            hint = f"; pass {name}.reshape({self.loss_shape})"
        if not _dtypes.is_integer(dtype):
            hint = hint or f"; pass {name}.astype(int), or {name}.long() for a PyTorch tensor"
            raise TypeError(f"{name} must be class indices of an integer dtype, got {dtype}{hint}")
        if shape != self.loss_shape:
            raise ValueError(
                f"{name} must have shape {self.loss_shape}, that of {self._leader} {self.shape} "
                f"without axis {self.axis}, got {shape}{hint}"
            )
        weight = self.layouts.get(CLASS_WEIGHT)
        if weight is not None and weight.shape != (self.shape[self.axis],):
            raise ValueError(
                f"{self.names[CLASS_WEIGHT]} must have one entry per class, shape "
                f"({self.shape[self.axis]},), got {weight.shape}; weights per sample go in "
                f"sample_weight"
            )
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return ignore_index if ignore_index is not None and low <= ignore_index <= high else None

    def _lay_out_results(self) -> None:
        first = self.layouts[self._predictions[0]]
        wanted: dict[int, tuple[Shape, DType, Shape | None]] = {
            VALUE: (self.loss_shape, self.dtype, self._without_axis(first.strides)),
            HESSIAN: (first.shape, self.dtype, first.strides),
        }
        if self.reduced:
            wanted[VALUE] = ((), self.real, None)
        for slot in self.request.differentiated:
            shape, strides, dtype, _ = self.layouts[slot]
            if slot not in self._predictions and not _dtypes.is_float(dtype):
                raise TypeError(
                    f"wrt names {self.names[slot]}, which has dtype {dtype} and so no gradient: "
                    f"convert it to a float dtype"
                )
            wanted[gradient_slot(slot)] = (shape, _dtypes.floating(dtype), strides)
        for slot in self.request.results:
            if slot in self.fresh:
                self.layouts[slot] = Layout.dense(*wanted[slot])
            else:
                check_out(self.names[slot], self.layouts[slot], *wanted[slot][:2])

    def _overlap_check(self, given: Mapping[int, Layout]) -> OverlapCheck | None:
        written = [slot for slot in (*self.request.results, WORKSPACE) if slot in given]
        # Whoever writes an element has read all the inputs there, and no one else needs them.
        elementwise = [
            slot
            for slot in self.request.results
            if slot != VALUE or (self.axis is None and not self.reduced)
        ]
        in_place = [(result, slot) for result in elementwise for slot in self.spec.streams]
        return OverlapCheck(given, self.names, written, in_place) if written else None

"""Losses of the overlap of two boxes. ``kernels_src/losses/box_iou.hip`` has their derivation."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import reduce
from typing import Literal, TypeAlias, TypeVar, Unpack

import numpy as np

from cupyloss._api.loss import loss, without_hessian
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.domains import BOX, BOX_FORMATS
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import PREDICTIONS, TARGETS, Array
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import reciprocal_or_zero, times
from cupyloss._cpu.rows import Rows

_F = TypeVar("_F", bound=Callable[..., Settings])
BoxFormat: TypeAlias = Literal["xyxy", "xywh", "cxcywh"]
_CORNERS, _CORNER_AND_SIZE, _CENTRE_AND_SIZE = range(3)
_NO_PENALTY, _EMPTY_HULL, _CENTRE_DISTANCE, _DISTANCE_AND_ASPECT = range(4)


def _product(sides: NDArray, others: NDArray | None = None) -> NDArray:
    """Width times height, of which the second may be taken from `others`."""
    return sides[..., :1] * (sides if others is None else others)[..., 1:]


def _squares(sides: NDArray) -> NDArray:
    return sides[..., :1] ** 2 + sides[..., 1:] ** 2


class _BoxIou:
    """Arrays of sides have the width and the height along their last axis."""

    def __init__(
        self, rows: Rows, a: NDArray, b: NDArray, eps: float, box_format: int, penalty: int
    ) -> None:
        self.box_format = box_format
        shared, hull = self._measure(a, b)
        low, high = self.low, self.high
        beyond = [np.maximum(-sign * low, 0) + np.maximum(sign * high, 0) for sign in (1, -1)]
        overlap = (shared[..., :1] > 0) & (shared[..., 1:] > 0)
        shared = np.where(overlap, shared, 0)
        alone = sum(
            np.where(overlap, _product(strips, own) + _product(shared, strips), _product(own))
            for own, strips in zip(self.sides, beyond, strict=True)
        )
        joint = _product(shared) + alone + eps
        per_joint = reciprocal_or_zero(joint)
        self.loss = miss = np.where(joint == 0, 1, (alone + eps) * per_joint)

        by_union = _product(shared) * per_joint * per_joint
        self.by_hull = self.by_offset = np.zeros_like(hull)
        if penalty == _EMPTY_HULL:
            per_hull = reciprocal_or_zero(_product(hull) + eps)
            corners = _product(beyond[0], beyond[1]) + _product(beyond[1], beyond[0])
            self.loss = miss + np.where(overlap, corners, _product(hull) - alone) * per_hull
            self.by_hull = joint * per_hull * (hull[..., ::-1] * per_hull)
            by_union = by_union - per_hull
        elif penalty != _NO_PENALTY:
            per_diagonal, offset = reciprocal_or_zero(_squares(hull) + eps), (low + high) / 2
            distance = _squares(offset) * per_diagonal
            self.loss = miss + distance
            self.by_hull, self.by_offset = (
                -2 * distance * hull * per_diagonal,
                offset * per_diagonal,
            )
        self.by_shared = -(per_joint + by_union) * shared[..., ::-1]
        self.by_side = [by_union * own[..., ::-1] for own in self.sides]
        if penalty == _DISTANCE_AND_ASPECT:
            self._add_aspect(miss + eps)

    def value(self) -> NDArray:
        return self.loss

    def gradient(self, index: int) -> NDArray:
        sign, corners = 1 - 2 * index, []
        for outward, lead in ((-1, self.low), (1, self.high)):
            outer = np.heaviside(sign * outward * lead, 0.5)
            growth = self.by_side[index] + outer * self.by_hull + (1 - outer) * self.by_shared
            corners.append(outward * growth + sign * self.by_offset)
        low, high = corners
        by_place = low if self.box_format == _CORNERS else low + high
        by_size = (high - low) / 2 if self.box_format == _CENTRE_AND_SIZE else high
        return np.concatenate([by_place, by_size], -1)

    def _measure(self, a: NDArray, b: NDArray) -> tuple[NDArray, NDArray]:
        """Set the sides and the leads of the corners. Return the shared and the enclosing sides."""
        step, growth = a[..., :2] - b[..., :2], a[..., 2:] - b[..., 2:]
        if self.box_format == _CORNERS:
            self.sides = [box[..., 2:] - box[..., :2] for box in (a, b)]
            self.low, self.high = step, growth
            shared = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
            hull = np.maximum(a[..., 2:], b[..., 2:]) - np.minimum(a[..., :2], b[..., :2])
            return shared, hull
        below = 0.5 if self.box_format == _CENTRE_AND_SIZE else 0.0
        self.sides = own, other = [a[..., 2:], b[..., 2:]]
        self.low, self.high = step - below * growth, step + (1 - below) * growth
        # From each box's low end to the other's high end.
        up = step + ((1 - below) * own + below * other)
        down = (below * own + (1 - below) * other) - step
        spans = own, other, up, down
        return reduce(np.minimum, spans), reduce(np.maximum, spans)

    def _add_aspect(self, miss: NDArray) -> None:
        own, target = (np.arctan(times(sides[..., :1], 1 / sides[..., 1:])) for sides in self.sides)
        mismatch = 4 / np.pi**2 * (own - target) ** 2
        weight = mismatch * reciprocal_or_zero(miss + mismatch)
        self.loss = self.loss + weight * mismatch
        for index, sides in enumerate(self.sides):
            # The square of a tiny side would underflow.
            unit = np.maximum(*np.split(np.abs(sides), 2, -1))
            unit = np.where(unit < np.finfo(unit.dtype).tiny, 0, 1 / unit)
            shape = sides * unit
            rate = 8 / np.pi**2 * weight * (own - target) * reciprocal_or_zero(_squares(shape))
            turn = np.concatenate([shape[..., 1:], -shape[..., :1]], -1) * unit
            self.by_side[index] = self.by_side[index] + (1 - 2 * index) * rate * turn


_FUNCTOR = Functor("box_iou", "BoxIou", _BoxIou, sums=8, slopes=8)
ANY_BOX_IOU = _FUNCTOR._replace(struct="AnyBoxIou")
"""For inverted targets too."""
_INPUTS = {"boxes": PREDICTIONS, "targets": TARGETS._replace(domain=BOX)}
_PARAMETERS = """Parameters
    ----------
    boxes : array of shape (..., 4)
        The predicted boxes, whose width and height should not be negative. A box with no area has
        a finite loss and gradient.
    targets : array of shape (..., 4)
        The true boxes, which broadcast to the shape of `boxes`. One with a negative width or
        height is a bad target.
    box_format : str
        What the four numbers of both are: "xyxy" for the corners (x1, y1, x2, y2), "xywh" for the
        corner (x1, y1) and the size, or "cxcywh" for the centre and the size. The gradients are
        by those numbers.
    eps : float
        Added to each denominator."""


def _documented(function: _F) -> _F:
    function.__doc__ = (inspect.getdoc(function) or "").format(
        parameters=inspect.cleandoc(_PARAMETERS)
    )
    return function


def _settings(box_format: BoxFormat, eps: float, penalty: int) -> Settings:
    if not isinstance(box_format, str) or box_format not in BOX_FORMATS:
        raise ValueError(f'box_format must be "xyxy", "xywh" or "cxcywh", got {box_format!r}')
    flags = BOX_FORMATS.index(box_format), penalty
    return settings(options.number("eps", eps, 0), flags=flags, axis=-1, length=4)


@without_hessian
@loss(_FUNCTOR, _INPUTS)
@_documented
def box_iou_loss(
    boxes: Array,
    targets: Array,
    *,
    box_format: BoxFormat = "xyxy",
    eps: float = 1e-7,
    reduction: Reduction = "none",
    **shared: Unpack[Shared],
) -> Settings:
    """One less the intersection over union of two boxes: ``1 - IoU``.

    {parameters}

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.box_iou_loss([[0.0, 0.0, 2.0, 2.0]], [[1.0, 1.0, 3.0, 5.0]]).round(4)
    array([0.9091])
    """
    return _settings(box_format, eps, _NO_PENALTY)


@without_hessian
@loss(_FUNCTOR, _INPUTS)
@_documented
def generalized_box_iou_loss(
    boxes: Array,
    targets: Array,
    *,
    box_format: BoxFormat = "xyxy",
    eps: float = 1e-7,
    reduction: Reduction = "none",
    **shared: Unpack[Shared],
) -> Settings:
    """``1 - IoU``, plus the share of the smallest enclosing box that neither box covers.

    {parameters}

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.generalized_box_iou_loss([[0.0, 0.0, 2.0, 2.0]], [[1.0, 1.0, 3.0, 5.0]]).round(4)
    array([1.1758])
    """
    return _settings(box_format, eps, _EMPTY_HULL)


@without_hessian
@loss(_FUNCTOR, _INPUTS)
@_documented
def distance_box_iou_loss(
    boxes: Array,
    targets: Array,
    *,
    box_format: BoxFormat = "xyxy",
    eps: float = 1e-7,
    reduction: Reduction = "none",
    **shared: Unpack[Shared],
) -> Settings:
    """``1 - IoU``, plus the square of the centres' distance over the enclosing box's diagonal.

    {parameters}

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.distance_box_iou_loss([[0.0, 0.0, 2.0, 2.0]], [[1.0, 1.0, 3.0, 5.0]]).round(4)
    array([1.0561])
    """
    return _settings(box_format, eps, _CENTRE_DISTANCE)


@without_hessian
@loss(_FUNCTOR, _INPUTS)
@_documented
def complete_box_iou_loss(
    boxes: Array,
    targets: Array,
    *,
    box_format: BoxFormat = "xyxy",
    eps: float = 1e-7,
    reduction: Reduction = "none",
    **shared: Unpack[Shared],
) -> Settings:
    """`distance_box_iou_loss`, plus a penalty on the difference of the boxes' aspect ratios.

    As in its paper and in torchvision, the weight of that penalty is a constant to the gradient.

    {parameters}

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.complete_box_iou_loss([[0.0, 0.0, 2.0, 2.0]], [[1.0, 1.0, 3.0, 5.0]]).round(4)
    array([1.058])
    """
    return _settings(box_format, eps, _DISTANCE_AND_ASPECT)

"""The shapes of a call of SSIM: one loss for each plane, which spans two of the axes."""

from __future__ import annotations

from collections.abc import Mapping

from cupyloss._core.functor import Variant
from cupyloss._core.layout import Layout, Shape
from cupyloss._core.problem import Form, Problem
from cupyloss._core.slots import FIRST_INPUT

IMAGES, TARGETS = FIRST_INPUT, FIRST_INPUT + 2


def samples(variant: Variant, shape: Shape, axis: int | None) -> dict[int, int]:
    axes, rank = variant.flags[2:], len(shape)
    own = {i % rank for i in axes if -rank <= i < rank}
    if len(own) != 2:
        raise ValueError(f"axes must be two different axes of images {shape}, got {axes}")
    return {i: n for i, n in enumerate(shape) if i not in own}


class SsimProblem(Problem):
    def __init__(self, form: Form, given: Mapping[int, Layout]) -> None:
        self.window, pads, *_ = form.variant.flags
        self.border = 0 if pads else self.window // 2
        """How many pixels along each edge of a plane are the centre of no window."""
        super().__init__(form, given)
        self.rereads_inputs = True
        if self.folded and any(
            self.full_shape(TARGETS)[i] != self.shape[i] for i in self.whole_axes
        ):
            raise ValueError(
                f"for their gradient, targets {self.layouts[TARGETS].shape} must have the height "
                f"and the width of images {self.shape}: broadcast them first"
            )

    @property
    def whole_axes(self) -> Shape:
        return tuple(i for i in range(len(self.shape)) if i not in self.loss_axes)

    @property
    def windows(self) -> int:
        """Of a plane."""
        height, width = (self.shape[i] - 2 * self.border for i in self.whole_axes)
        return height * width

    def _check_inputs(self) -> None:
        height, width = (self.shape[i] for i in self.whole_axes)
        if min(height, width) <= 2 * self.border:
            least = "the window" if self.border else "a pixel"
            hint = (
                '; pass axes=(-3, -2) for channels last, or else a smaller window or padding="same"'
            )
            raise ValueError(
                f"images {self.shape} have planes of {height} x {width} along axes "
                f"{self.variant.flags[2:]}, which is less than {least}"
                + (f" of {self.window}{hint}" if self.border else "")
            )

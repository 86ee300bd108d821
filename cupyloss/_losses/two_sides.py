"""The divergences of two sets of logits, each with a scale and a soft cap of its own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

from cupyloss._api.loss import Loss, loss
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Settings
from cupyloss._core.operands import Array
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.rows import Rows
from cupyloss._losses.jensen_shannon import softmax_js_div
from cupyloss._losses.logit_transform import Transform, checked_transform
from cupyloss._losses.softmax_kl import softmax_kl_div


class _TwoSided:
    """The numbers of the sides precede those of the `inner` maths, and so do their flags."""

    def __init__(
        self, inner: Callable[..., Any], flags: int, rows: Rows, x: NDArray, y: NDArray, *rest: Any
    ) -> None:
        at = len(rest) - flags - 2
        self.sides = (
            Transform(x, rest[0], rest[1], rest[at]),
            Transform(y, rest[2], rest[3], rest[at + 1]),
        )
        logits = (side.capped * side.scale for side in self.sides)
        self.inner = inner(rows, *logits, *rest[4:at], *rest[at + 2 :])

    def value(self) -> Any:
        return self.inner.value()

    def gradient(self, index: int) -> NDArray:
        return self.sides[index].chain(self.inner.gradient(index))


def _two_sided(plain: Loss[...], *, flags: int) -> Callable[[Callable[..., Settings]], Loss[...]]:
    own = plain._spec.functor
    sweep = own.first_sweep
    functor = own._replace(
        file="two_sides",
        struct=f"TwoSided{own.struct}",
        numpy=partial(_TwoSided, own.numpy, flags),
        first_sweep=sweep and sweep._replace(struct=f"TwoSided{sweep.struct}"),
    )
    return loss(functor, plain._spec.inputs)


def _side(prefix: str, scale: float, softcap: float | None) -> tuple[float, float, int]:
    """To scale and then cap is to cap at ``softcap / scale`` and then scale."""
    scale = options.positive(f"{prefix}scale", scale)
    cap = None if softcap is None else options.positive(f"{prefix}softcap", softcap) / scale
    return checked_transform(1 / scale, cap)


def _with_sides(
    plain: Settings, student: tuple[float, float | None], teacher: tuple[float, float | None]
) -> Settings:
    (*first, kind), (*second, teacher_kind) = _side("", *student), _side("teacher_", *teacher)
    variant = plain.variant._replace(flags=(kind, teacher_kind, *plain.variant.flags))
    return Settings(variant, (*first, *second, *plain.numbers))


@_two_sided(softmax_kl_div, flags=1)
def _two_sided_kl_div(
    logits: Array,
    teacher_logits: Array,
    *,
    temperature: float = 1.0,
    reverse: bool = False,
    scale: float = 1.0,
    softcap: float | None = None,
    teacher_scale: float = 1.0,
    teacher_softcap: float | None = None,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    plain = softmax_kl_div._spec.declare(None, None, temperature=temperature, reverse=reverse)
    return _with_sides(plain, (scale, softcap), (teacher_scale, teacher_softcap))


@_two_sided(softmax_js_div, flags=0)
def _two_sided_js_div(
    logits: Array,
    teacher_logits: Array,
    *,
    temperature: float = 1.0,
    beta: float = 0.5,
    scale: float = 1.0,
    softcap: float | None = None,
    teacher_scale: float = 1.0,
    teacher_softcap: float | None = None,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    plain = softmax_js_div._spec.declare(None, None, temperature=temperature, beta=beta)
    return _with_sides(plain, (scale, softcap), (teacher_scale, teacher_softcap))

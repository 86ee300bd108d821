"""The factors of a loss, each of which may be given as a number or as an array."""

from __future__ import annotations

import math
from typing import NamedTuple

from cupyloss._core import options
from cupyloss._core.operands import Array
from cupyloss._core.spec import Call


class Numbers(NamedTuple):
    """What a call was given as numbers on the host. They travel with it, and shape no plan."""

    scale: float
    """The sample weight over the divisor."""
    upstream: float
    options: tuple[float, ...]

    @staticmethod
    def of(weight: float, divisor: float, upstream: float, options: tuple[float, ...]) -> Numbers:
        # As on the device, a divisor of 0 is no exception.
        scale = weight / divisor if divisor else weight * math.copysign(math.inf, divisor)
        return Numbers(scale, upstream, options)

    def for_kernel(self, per_count: float) -> tuple[float, ...]:
        """All that follows the addresses among a kernel's arguments."""
        scale, upstream, options = self
        scale *= per_count
        # An upstream gradient of 0 masks, even where the scale is not finite.
        return (scale, scale * upstream if upstream else 0.0, *options)


def as_number(value: Array) -> float | None:
    """Return None for an array, which a kernel has to read."""
    if value is None:
        return 1.0
    if type(value) is float or type(value) is int:
        return float(value)
    value = options.plain(value)
    return float(value) if isinstance(value, (float, int)) else None


def factor(value: Array) -> float:
    """The part of a factor that is known on the host."""
    return 1.0 if value is None or (number := as_number(value)) is None else number


def numbers_of(call: Call, grad_output: Array) -> Numbers:
    weight, divisor, upstream = map(factor, (call.sample_weight, call.divisor, grad_output))
    return Numbers.of(weight, divisor, upstream, call.settings.numbers)

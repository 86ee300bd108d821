"""The value of a small loss of plain arrays, without the fixed cost of working in blocks."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import numpy as np

from cupyloss._cpu import blocks
from cupyloss._cpu.blocks import NDArray
from cupyloss._cpu.losses import plan_of
from cupyloss._problem import Problem
from cupyloss._spec import LABELS, VALUE

Run = Callable[[list[NDArray], tuple[float, ...]], NDArray]
"""Takes the inputs in order, and the scale followed by the functor's numbers."""


def prepare(problem: Problem, given: list[int]) -> Run | None:
    """Return what gives the bits of `losses.run`, if the `given` slots' arrays need no care."""
    spec, layouts = problem.spec, problem.layouts
    inputs = [layouts[slot] for slot in given if slot != LABELS]
    if not (
        problem.request.results == (VALUE,)
        and given == [slot for slot in spec.slots if slot not in spec.optional]
        and problem.shape
        and 0 < prod(problem.shape) <= blocks.BLOCK_ELEMENTS
        and problem.axis in (None, len(problem.shape) - 1)
        and problem.ignore_index is None
        and all((x.shape, x.dtype) == (problem.shape, problem.real) for x in inputs)
        and all(layouts[slot].is_c_contiguous for slot in given)
        and (LABELS not in given or layouts[LABELS].dtype == np.intp)
        and not plan_of(problem).by_columns
    ):
        return None
    absent, real, shape = [None] * len(spec.optional), problem.real, problem.loss_shape
    labels = given.index(LABELS) if LABELS in given else None

    @np.errstate(all="ignore")
    def run(arrays: list[NDArray], numbers: tuple[float, ...]) -> NDArray:
        if labels is not None:
            problem.check_label_values(arrays[labels])
            arrays[labels] = arrays[labels][..., None]
        values: NDArray = spec.numpy(*arrays, *absent, *numbers[1:]).value()
        if problem.reduced:
            return np.array(float(np.add.reduce(values, None, np.float64)) * numbers[0], real)
        values = values if numbers[0] == 1 else values * numbers[0]
        return np.asarray(values, real, "C").reshape(shape)

    return run

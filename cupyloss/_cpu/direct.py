"""The value of a small loss of plain arrays, without the fixed cost of working in blocks."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from cupyloss._cpu import blocks
from cupyloss._cpu.blocks import NDArray
from cupyloss._cpu.plan import plan_of
from cupyloss._cpu.rows import Rows
from cupyloss._problem import Problem
from cupyloss._spec import LABELS, VALUE
from cupyloss._values import check_values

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
        and not problem.masks_all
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
    checked = {slot: given.index(slot) for slot in spec.checked}

    @np.errstate(all="ignore")
    def run(arrays: list[Any], numbers: tuple[float, ...]) -> NDArray:
        for slot, place in checked.items():
            if not check_values(problem, slot, arrays[place], lambda: None):
                arrays[place] = spec.domains[slot].admit(arrays[place])
        if problem.axis is not None:
            labels = arrays.pop(checked[LABELS])[..., None] if LABELS in checked else None
            arrays.insert(0, Rows(problem.shape[-1], labels, 1.0))
        values: NDArray = spec.numpy(*arrays, *absent, *numbers[1:]).value()
        if problem.reduced:
            return np.array(float(np.add.reduce(values, None, np.float64)) * numbers[0], real)
        values = values if numbers[0] == 1 else values * numbers[0]
        return np.asarray(values, real, "C").reshape(shape)

    return run

"""The value of a small, plain call. Views, masks and blocks would take as long as its maths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cupyloss._core.blocks import NDArray
from cupyloss._core.problem import Problem
from cupyloss._core.slots import CLASS_WEIGHT, LABELS, VALUE
from cupyloss._cpu.rows import Rows
from cupyloss._cpu.walk import BlockWalk


def is_plain(problem: Problem, walk: BlockWalk, given: Sequence[int]) -> bool:
    """Whether the maths can take the arrays as they are, and nothing weighs or masks its result."""
    inputs = {slot: problem.layouts[slot] for slot in given}
    has_labels = inputs.pop(LABELS, None) is not None
    return (
        problem.request.results == (VALUE,)
        and walk.is_one_block
        and walk.order == tuple(range(len(problem.shape)))
        and not (walk.by_columns or problem.form.masks_all or problem.ignore_index is not None)
        and (problem.functor.reduces_rows or not has_labels)
        and inputs.keys() <= {*problem.spec.slots} - {CLASS_WEIGHT}
        and all(
            (x.shape, x.dtype) == (problem.shape, problem.real) and x.is_c_contiguous
            for x in inputs.values()
        )
    )


def value(
    problem: Problem, operands: Mapping[int, NDArray], scale: float, options: Sequence[Any]
) -> NDArray:
    """It has the bits that the walk over blocks would give."""
    inputs: list[Any] = [operands.get(slot) for slot in problem.spec.slots if slot != LABELS]
    if problem.functor.reduces_rows:
        labels = operands.get(LABELS)
        labels = None if labels is None else labels.astype(np.intp, copy=False)[..., None]
        inputs.insert(0, Rows(problem.length, labels, 1.0))
    values = problem.functor.numpy(*inputs, *options).value()
    if problem.reduced:
        return np.array(float(np.add.reduce(values, None, np.float64)) * scale, problem.value_dtype)
    return np.asarray(values * scale, problem.value_dtype, "C").reshape(problem.loss_shape)

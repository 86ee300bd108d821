"""Check the labels and targets of a loss on the host, a block at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from cupyloss._core.blocks import NDArray, blocks, first_set, part
from cupyloss._core.dtypes import all_below
from cupyloss._core.layout import Shape, broadcast
from cupyloss._core.own.lists import Fetch, ListProblem
from cupyloss._core.problem import Problem
from cupyloss._core.slots import SAMPLE_WEIGHT


def check_values(problem: Problem, slot: int, fetch: Fetch) -> bool:
    """Raise for the first bad value that no weight of 0 masks. Return whether all are plain.

    The weights may have to come from the GPU, so they are asked for only if a value is bad.
    """
    if isinstance(problem, ListProblem):
        problem.check_lists(slot, fetch)
        return False
    name, values, sample_weight = problem.names[slot], fetch(slot), partial(fetch, SAMPLE_WEIGHT)
    if domain := problem.domains.get(slot):
        if domain.is_plain(values):
            return True
        if (at := _first(problem, slot, values, domain.is_outside, sample_weight)) is not None:
            raise ValueError(
                f"{name}{list(at) or ''} is {values[at]}, but {name} must be {domain.wanted}"
            )
        return False

    end = problem.label_count
    if not values.size or all_below(values, end):
        return True
    is_bad = partial(_is_bad_label, end, problem.ignore_index)
    if (at := _first(problem, slot, values, is_bad, sample_weight)) is not None:
        label = int(values[at])
        way = f"pass ignore_index={label}, or " if problem.spec.takes("ignore_index") else ""
        raise IndexError(
            f"{name}{list(at) or ''} is {label}, out of range for {problem.length} classes: it "
            f"must be in [0, {end}). To leave such samples out, {way}give them a sample_weight of 0"
        )
    return False


def _is_bad_label(classes: int, ignore_index: int | None, labels: NDArray) -> NDArray:
    is_bad: NDArray = (labels < 0) | (labels >= classes)
    return is_bad if ignore_index is None else is_bad & (labels != ignore_index)


def _first(
    problem: Problem,
    slot: int,
    values: NDArray,
    is_bad: Callable[[NDArray], NDArray],
    sample_weight: Callable[[], Any],
) -> Shape | None:
    """Return the position in `values` of the first bad one that belongs to a sample that counts."""
    full, weights = values.reshape(problem.full_shape(slot)), None
    shape = full.shape if prod(problem.loss_shape) else (0,)
    if SAMPLE_WEIGHT in problem.layouts:
        shape = broadcast([full.shape, problem.full_shape(SAMPLE_WEIGHT)]) or ()
    for block in () if problem.form.masks_all else blocks(shape):
        bad = is_bad(part(full, block))
        if bad.any() and SAMPLE_WEIGHT in problem.layouts:
            if weights is None:
                weights = np.reshape(sample_weight(), problem.full_shape(SAMPLE_WEIGHT))
            bad = bad & (part(weights, block) != 0)
        if bad.any():
            position = first_set(bad, block)
            axes = problem.axes(slot)[::-1][: values.ndim][::-1]
            return tuple(position[axis] if full.shape[axis] > 1 else 0 for axis in axes)
    return None

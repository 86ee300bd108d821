"""Random inputs for a case, in enough copies that repeated calls do not measure the cache."""

from __future__ import annotations

import math

from asv_bench.cases import DTYPES, Case, Operand
from asv_bench.devices import Array, Device

ROTATION_BYTES = 200_000_000
_ALIGNMENT = 512

Inputs = dict[str, Array]
"""The arrays of one call, by the names and in the order of `Case.operands`."""


def make_inputs(case: Case, device: Device, max_sets: int = 1) -> list[Inputs]:
    """Return sets of inputs that fill `ROTATION_BYTES`. The first is the same in every process."""
    count = min(max_sets, math.ceil(ROTATION_BYTES / case.input_bytes))
    sets: list[Inputs] = [{} for _ in range(count)]
    for seed, operand in enumerate(case.operands):
        itemsize = DTYPES[operand.dtype].itemsize
        offset, strides, span = _place(operand)
        pitch = math.ceil(span * itemsize / _ALIGNMENT) * _ALIGNMENT
        flat = device.random(operand, count * pitch // itemsize, seed)
        strides = tuple(stride * itemsize for stride in strides)
        for i, inputs in enumerate(sets):
            start = i * pitch + offset * itemsize
            inputs[operand.name] = device.view(flat, operand.shape, start, strides)
            if operand.listed:
                inputs[operand.name][..., operand.listed :].fill(-1)
    return sets


def _place(operand: Operand) -> tuple[int, tuple[int, ...], int]:
    """Return the offset, the strides and the span of `operand`, in elements."""
    order = list(range(len(operand.shape)))
    if operand.layout == "t":
        order[0], order[-1] = order[-1], order[0]
    strides, span = [0] * len(order), 1
    for axis in reversed(order):
        strides[axis] = span * (2 if operand.layout == "s" and axis == 0 else 1)
        span = strides[axis] * operand.shape[axis]
    offset = int(operand.layout == "o")
    return offset, tuple(strides), span + offset

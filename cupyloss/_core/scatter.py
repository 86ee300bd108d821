"""Check a call of `getitem_backward`, and restate it as ``target[key, column] += source``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

from cupyloss._core import dtypes
from cupyloss._core.buffers import check_out
from cupyloss._core.layout import (
    Axis,
    Layout,
    Shape,
    axes_of,
    broadcasts_to,
    count,
    merge_axes,
    sort_axes,
)
from cupyloss._core.overlap import OverlapCheck
from cupyloss._core.replay import Sized
from cupyloss._core.selection import Item, Mask, Selection

# The operands, numbered as in kernels_src/scatter/scatter.hip. Index arrays follow.
SOURCE, TARGET, SCRATCH, FIRST_INDEX = range(4)


def name_of(slot: int) -> str:
    return ("grad_output", "out", "workspace", "index")[min(slot, FIRST_INDEX)]


class ScatterProblem(Sized):
    """A call that has passed its checks. All lists of axes are merged, and fastest first."""

    def __init__(
        self,
        shape: Shape,
        pattern: Sequence[Item],
        accumulate: bool,
        deterministic: bool,
        given: Mapping[int, Layout],
    ) -> None:
        self.accumulate, self.deterministic = accumulate, deterministic
        self.indices = [layout for slot, layout in given.items() if slot >= FIRST_INDEX]
        for index in self.indices:
            if not dtypes.is_integer(index.dtype):
                raise TypeError(
                    f"index must hold integers, slices, None, ..., or arrays of integers or bools, "
                    f"got an array of {index.dtype}"
                )
        self.selection = selection = Selection(shape, pattern, [i.shape for i in self.indices])
        self.has_unique_keys = len(self.indices) == 1 and any(isinstance(i, Mask) for i in pattern)
        self.source = given[SOURCE]
        dtypes.check_real("grad_output", self.source.dtype)
        if not broadcasts_to(self.source.shape, selection.result_shape):
            raise ValueError(
                f"grad_output must broadcast to the shape of x[index], {selection.result_shape}, "
                f"got shape {self.source.shape}"
            )
        dtype = dtypes.floating(self.source.dtype)
        self.real = dtypes.arithmetic(dtype)
        self.has_out = TARGET in given
        if self.has_out:
            check_out("out", given[TARGET], shape, dtype, self.real)
        elif accumulate:
            raise ValueError("accumulate=True adds into out, so out must be given")
        self.target = given.get(TARGET) or Layout.dense(shape, dtype)

        self.room = given[SCRATCH].size if SCRATCH in given else None
        """The bytes of the caller's workspace."""

        written = [slot for slot in (TARGET, SCRATCH) if slot in given]
        names = {slot: name_of(slot) for slot in given}
        self.overlap = OverlapCheck(given, names, written) if written else None
        self._lay_out_axes()

    def _lay_out_axes(self) -> None:
        selection, target = self.selection, self.target.strides
        source = list(self.source.broadcast_strides(selection.result_shape))
        place = slice(selection.entry_axis, selection.entry_axis + len(selection.entry_shape))
        entry_strides = tuple(source[place])
        del source[place]

        self.start = sum(i * step for i, step in zip(selection.origin, target, strict=True))
        """Where in the target the selection begins."""
        columns = [
            Axis(kept.length, (step, 0 if kept.axis is None else kept.step * target[kept.axis]))
            for kept, step in zip(selection.kept, source, strict=True)
        ]
        self.columns = merge_axes(sort_axes(columns, [TARGET, SOURCE]), 2)
        self.entries = _in_c_order(selection.entry_shape, [entry_strides])
        self.index_entries = _in_c_order(
            selection.entry_shape,
            [index.broadcast_strides(selection.entry_shape) for index in self.indices],
        )
        indexed = [axis for axes in selection.indexed for axis in axes]
        self.cells = _in_c_order(
            tuple(selection.shape[axis] for axis in indexed),
            [tuple(target[axis] for axis in indexed)],
        )
        self.width, self.entry_count = count(self.columns), count(self.entries)
        self.key_count = prod(selection.extents)
        self.reaches_all = self.width * self.key_count == self.target.size
        """Whether some key reaches every cell of the target."""


def _in_c_order(shape: Shape, strides: Sequence[Shape]) -> list[Axis]:
    return merge_axes(axes_of(shape, strides)[::-1], len(strides))

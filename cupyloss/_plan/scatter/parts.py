"""What the strategies that sum in fixed point share: their rows, and the merging of parts."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._core.layout import VECTOR_BYTES, Axis, pack_axes
from cupyloss._core.scatter import SOURCE
from cupyloss._plan.launches import Config, Skeleton
from cupyloss._plan.packing import Geometry, whole_operand, widest_pack
from cupyloss._plan.scatter import assign
from cupyloss._plan.scatter.builder import ScatterBuilder, in_packs

THREADS = 512
"""With two such blocks to a multiprocessor, each covers the waits of the other."""
MERGED_CELLS = 4
"""Those that a thread has in flight, of each of several tables."""

_PART_BYTES = 16


def is_narrow(builder: ScatterBuilder, width: int) -> bool:
    """Fixed point costs atomics for each column, and a sort only for each row."""
    return builder.has_room and builder.problem.width <= width and builder.index_bytes == 4


def key_bytes(builder: ScatterBuilder) -> int:
    """What `FixedPointTable` takes for each key."""
    cell_words = 2 + builder.problem.real.itemsize // 4
    return 4 * (int(builder.problem.width) * cell_words | 1)


def source_rows(builder: ScatterBuilder) -> tuple[Geometry, Config]:
    """The layout and the members of a Config for `SourceRow`."""
    problem, source = builder.problem, builder.problem.source
    inner, *others = problem.columns
    steps = [axis.strides[SOURCE] for axis in (*others, *problem.entries)]
    most = VECTOR_BYTES // source.dtype.itemsize
    width = widest_pack(source, most, inner.length, inner.strides[SOURCE], [source.phase, *steps])
    layout, ranks = builder.sides.layout(pack_axes(problem.columns, width))
    rows = {"Source": whole_operand(source, width), "kWidth": width, "kColumns": problem.width}
    return layout, ranks | rows


def target_rows(builder: ScatterBuilder, most: int) -> tuple[Geometry, Config]:
    """The same for `Parts::store`, in packs of at `most` so many columns."""
    problem, (_, start) = builder.problem, builder.sides.starts
    rows = [Axis(axis.length, (0, axis.strides[0])) for axis in problem.cells]
    packed = in_packs(problem.columns, None, problem.target, (0, start), rows, most)
    layout, ranks = builder.sides.layout(packed.axes)
    return layout, ranks | packed.config | {
        "kColumns": problem.width,
        "kAccumulates": problem.accumulate,
    }


def clear_the_rest(builder: ScatterBuilder) -> None:
    """The sums are stored in every cell that a key can reach."""
    if not builder.problem.reaches_all:
        assign.clear(builder)


class Parts(NamedTuple):
    bucket_keys: int
    tables: int

    def buffer_sizes(self, builder: ScatterBuilder) -> dict[str, int]:
        table_bytes = self.bucket_keys * builder.problem.width * builder.problem.real.itemsize
        return {"parts": self.tables * _PART_BYTES, "sums of parts": self.tables * table_bytes}

    def reserve(self, builder: ScatterBuilder) -> Geometry:
        """Return the struct `Parts`."""
        parts, tables = (builder.reserve(*size) for size in self.buffer_sizes(builder).items())
        return {"bucket_keys": self.bucket_keys, "list": parts, "tables": tables}

    def merge(self, builder: ScatterBuilder) -> None:
        layout, config = target_rows(builder, 1)
        threads = min(THREADS, builder.device.max_threads)
        builder.launch(
            "add up the parts",
            Skeleton("scatter/parts", "MergeParts"),
            {"parts": self.reserve(builder), "layout": layout},
            self.tables,
            threads=threads,
            shared=8 * MERGED_CELLS * threads,
            kCells=MERGED_CELLS,
            **config,
        )

"""Share the columns of sorted entries among teams, for the strategies that sum them in order."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from cupyloss._core.layout import (
    VECTOR_BYTES,
    ceil_div,
    count,
    floor_power_of_two,
)
from cupyloss._core.scatter import SOURCE, TARGET
from cupyloss._plan.launches import Config
from cupyloss._plan.packing import (
    Geometry,
    divisor,
)
from cupyloss._plan.scatter.builder import MAX_SUM_BYTES, ScatterBuilder, Sides

MAX_LANES = 32
# A lane takes several packs of a row where they are small: fewer if each needs its own address.
GROUPS, STRIDED_GROUPS = range(1, 9), 4
# In units of one lane's pack: an entry's key and address in each lane, a sector that the team's
# pack straddles, and a cache line that a strip does.
LANE_COST, GROUP_COST, STRIP_COST = 2, 4, 8
# Rows in flight for each lane, as far as they fit in its registers.
DEPTH = 4
MIN_SPAN = 7
"""The fewest entries in a team's share."""

ZEROED_ROW_BYTES = 64
"""Untouched rows of this size are zeroed one by one. Narrower ones get a fill of all."""
ZEROED_KEYS_PER_ENTRY = (2, 1.25)
"""With more keys to an entry, a fill of all is quicker too. The second is for ragged rows."""
REGISTERS = 24
"""Those that hold the rows that a lane has in flight."""


class Walk(NamedTuple):
    """How teams cover the columns."""

    lanes: int
    teams: int
    strips: int
    strip_bytes: int
    edge_bytes: int
    layout: Geometry
    config: Config

    @property
    def geometry(self) -> Geometry:
        return {"layout": self.layout, "strips": divisor(self.strips)}


class Segments:
    def __init__(self, builder: ScatterBuilder, sides: Sides) -> None:
        self.builder, self.problem, self.device = builder, builder.problem, builder.device
        self.sides, self.packed = sides, sides.packed()
        self.packs = count(self.packed.axes)
        column, self.is_crosswise = sides.columns[0], builder.is_crosswise(sides, SOURCE)
        sizes = (sides.source.dtype.itemsize, sides.target.dtype.itemsize)
        self.is_dense = len(sides.columns) == 1 and column.strides == sizes
        self.row_bytes = sides.width * sides.target.dtype.itemsize
        self.lanes, self.groups = self._team()

    def _team(self) -> tuple[int, int]:
        """The lanes of a team and the packs of a lane that cover a row for the least work."""
        problem, sides, width = self.problem, self.sides, self.packed.width
        most = MAX_SUM_BYTES // (width * problem.real.itemsize)
        if width * sides.source.dtype.itemsize >= VECTOR_BYTES:
            most = 1
        if not self.is_dense or sides.accumulate:
            most = min(most, STRIDED_GROUPS)
        if self.is_crosswise:
            # No more lanes than it takes to give every team a share.
            spare = floor_power_of_two(self.builder.threads * MIN_SPAN // problem.entry_count)
            groups = min(most, self.packs)
            return min(spare, floor_power_of_two(self.packs // groups), MAX_LANES), groups

        def work(team: tuple[int, int]) -> int:
            lanes, groups = team
            strip = lanes * (groups + LANE_COST) + groups * GROUP_COST + STRIP_COST
            return ceil_div(self.packs, lanes * groups) * strip

        widths = [1 << bits for bits in reversed(range(MAX_LANES.bit_length()))]
        return min(product(widths, [groups for groups in GROUPS if groups <= most]), key=work)

    def walk(self, lanes: int, taken_registers: int = 0) -> Walk:
        problem, sides, builder = self.problem, self.sides, self.builder
        elements = self.groups * self.packed.width
        pack_bytes = self.packed.width * sides.source.dtype.itemsize
        dense_lanes = lanes if self.is_dense and self.groups > 1 else 0
        registers = REGISTERS - taken_registers
        layout, ranks = sides.layout(self.packed.axes)
        return Walk(
            lanes=lanes,
            teams=builder.threads // lanes,
            strips=ceil_div(self.packs, lanes * self.groups),
            strip_bytes=lanes * elements * sides.target.dtype.itemsize,
            edge_bytes=edge_bytes(builder, elements * problem.real.itemsize),
            layout=layout,
            config={
                **self.packed.config,
                **ranks,
                "kAccumulates": sides.accumulate,
                "kGroups": self.groups,
                "kDenseLanes": dense_lanes,
                "kDepth": min(DEPTH, registers // (self.groups * ceil_div(pack_bytes, 4))),
            },
        )

    def zeroes_rows(self, factor: int = 1) -> bool:
        """Whether the sums should zero the untouched rows, or else follow a fill of all."""
        problem = self.problem
        row, itemsize = problem.columns[0], problem.target.dtype.itemsize
        most = factor * ZEROED_KEYS_PER_ENTRY[self.packed.width * itemsize < VECTOR_BYTES]
        return (
            self.builder.may_zero_rows
            and row.strides[TARGET] == itemsize
            and row.length * itemsize >= ZEROED_ROW_BYTES
            and problem.key_count <= most * problem.entry_count
        )

    def is_lean(self) -> bool:
        """Whether the sums can do with the registers that let a thousand threads run at once."""
        return self.is_dense and not self.sides.accumulate and self.builder.index_bytes == 4


def edge_bytes(builder: ScatterBuilder, sum_bytes: int) -> int:
    """The size of `Segments::Edges`, given that of a lane's sums."""
    return 2 * builder.threads * (sum_bytes + builder.key_bytes)

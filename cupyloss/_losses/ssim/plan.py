"""Plan SSIM: a launch for each gradient, of which one also sums the loss of each tile."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from cupyloss._core.layout import (
    VECTOR_BYTES,
    Axis,
    ceil_div,
    count,
    floor_power_of_two,
    merge_axes,
    round_up,
    sort_axes,
)
from cupyloss._core.slots import SAMPLE_WEIGHT, UPSTREAM, VALUE, gradient_slot
from cupyloss._losses.ssim.problem import IMAGES, TARGETS, SsimProblem
from cupyloss._plan.builder import Builder
from cupyloss._plan.launches import MAX_BLOCKS, Plan, Skeleton
from cupyloss._plan.packing import Geometry, divisor, space

# No tile is cut smaller, on any GPU, which bounds the workspace.
_LEAST_ROWS, _LEAST_COLUMNS = 8, 64
# Up to so many 32-bit words in a column of the window, SsimStream has the registers for so many
# threads on a multiprocessor, and a strip is so wide. On an H200, no other width gained 5%.
_STREAMS = ((11, 512, 128), (22, 256, 256))
# A plane that one block spans needs no overlap. The widest block has 32 KB of shared memory.
_MAX_THREADS = 256
# How often the tiles may fill the GPU. More rounds are more even, and repeat more rows.
_ROUNDS = (1, 2, 3)
_LOOP_ROWS = 16
_PLANES_PER_WAVE = 4


class _Cuts(NamedTuple):
    """See `SsimTile::Cuts`."""

    axis: Axis
    size: int
    lead: int = 0

    @property
    def tiles(self) -> int:
        return max(ceil_div(self.axis.length - 2 * self.lead, self.size), 1)

    @property
    def geometry(self) -> Geometry:
        sizes = {"length": self.axis.length, "size": self.size, "lead": self.lead}
        return {**sizes, "count": divisor(self.tiles), "step": self.axis.strides}


class _Tiling(NamedTuple):
    strategy: str
    struct: str
    rows: _Cuts
    columns: _Cuts
    rows_at_once: int
    threads: int
    max_threads: int
    shared: int

    @property
    def tiles(self) -> int:
        return self.rows.tiles * self.columns.tiles


def buffers(problem: SsimProblem) -> dict[str, int]:
    sides = [problem.shape[axis] for axis in problem.whole_axes]
    tiles = max(
        ceil_div(a, _LEAST_ROWS) * ceil_div(b, _LEAST_COLUMNS) for a, b in (sides, sides[::-1])
    )
    return {"partials": 8 * tiles * prod(problem.loss_shape)}


def plan(builder: Builder) -> Plan:
    problem = builder.problem
    assert isinstance(problem, SsimProblem)
    planner, has_value = _Planner(builder, problem), VALUE in problem.request.results
    slots: list[int | None] = [s for s in (IMAGES, TARGETS) if s in problem.request.differentiated]
    if has_value and (not slots or slots[0] in problem.folded):
        slots.insert(0, None)
    first, *_ = [planner.launch(s, adds_losses=has_value and s == slots[0]) for s in slots]
    planes = planner.merged(problem.loss_axes)
    if has_value:
        _plan_means(builder, planes, first.tiles)
    return builder.plan(first.strategy, [planner.columns, planner.rows, *planes])


class _Planner:
    def __init__(self, builder: Builder, problem: SsimProblem) -> None:
        self.builder, self.problem, self.device = builder, problem, builder.device
        self.axes = builder.axes(builder.arrays)
        # The window is symmetric, so neighbouring threads can go along whichever axis is faster.
        self.rows, self.columns = (self.axes[i] for i in problem.whole_axes)
        if 0 < abs(self.rows.strides[IMAGES]) < abs(self.columns.strides[IMAGES]):
            self.rows, self.columns = self.columns, self.rows
        self.widest = min(_MAX_THREADS, self.device.max_threads)

    def merged(self, axes: Iterable[int]) -> list[Axis]:
        ordered = sort_axes([self.axes[i] for i in axes], [IMAGES, TARGETS])
        return merge_axes(ordered, self.problem.spec.slot_count)

    def launch(self, slot: int | None, *, adds_losses: bool) -> _Tiling:
        """`slot` has the input whose gradient is to be written, if there is one."""
        builder, problem = self.builder, self.problem
        own = problem.full_shape(slot or IMAGES)
        planes = self.merged(i for i in problem.loss_axes if own[i] == problem.shape[i])
        folded = self.merged(i for i in problem.loss_axes if own[i] != problem.shape[i])
        tiling = self._stream(count(planes), slot) or self._loops()
        tasks, slots = count(planes) * tiling.tiles, [IMAGES, TARGETS]
        slots += [gradient_slot(slot), SAMPLE_WEIGHT, UPSTREAM] if slot else []
        reach = max(self.rows.length, self.columns.length) + 2 * (problem.window + self.widest)
        builder.launch(
            f"write the gradient of {problem.names[slot]}" if slot else "compare the windows",
            Skeleton("own/ssim", tiling.struct),
            builder.scalar_access(*slots),
            {
                "planes": space(planes),
                "folded": space(folded),
                "plane_count": divisor(count(planes)),
                "rows": tiling.rows.geometry,
                "columns": tiling.columns.geometry,
                "windows": problem.windows,
            },
            min(tasks, MAX_BLOCKS),
            (tiling.threads, 1),
            shared=tiling.shared,
            max_threads=tiling.max_threads,
            Index=self.device.index_type(tasks, count(folded), reach),
            kRank=len(planes),
            kFoldedRank=len(folded),
            kBy=int(slot == TARGETS),
            kAddsLosses=adds_losses,
            kRows=tiling.rows_at_once,
        )
        return tiling

    def _stream(self, planes: int, slot: int | None) -> _Tiling | None:
        device, window, itemsize = self.device, self.problem.window, self.problem.real.itemsize
        fitting = [own for words, *own in _STREAMS if window * itemsize <= 4 * words]
        if not fitting or window == 1 or slot in self.problem.folded:
            return None
        resident, threads = (min(n, device.max_threads) for n in fitting[0])
        # All the windows of a batch must have a pixel in common.
        batch, margin = min(VECTOR_BYTES // itemsize, floor_power_of_two(window)), window - 1
        across = _Cuts(self.columns, threads - 2 * margin, margin)
        if self.columns.length <= self.widest:
            threads = round_up(self.columns.length, device.wave)
            across = _Cuts(self.columns, threads)
        stacks, maps = threads // batch + 2 * ceil_div(window // 2, batch), 7 if slot else 4
        shared, strips = stacks * (maps * batch + 1) * batch * itemsize, planes * across.tiles

        def cuts(rounds: int) -> _Cuts:
            places = rounds * (resident // threads) * device.multiprocessors
            height = ceil_div(self.rows.length, max(places // max(strips, 1), 1))
            return _Cuts(self.rows, round_up(max(height, _LEAST_ROWS) + margin, batch) - margin)

        def time(down: _Cuts) -> int:
            """The rows that the busiest multiprocessor filters."""
            return ceil_div(strips * down.tiles, device.multiprocessors) * (down.size + window)

        down, name = min(map(cuts, _ROUNDS), key=time), "a block streams down each strip"
        return _Tiling(name, "SsimStream", down, across, batch, threads, resident, shared)

    def _loops(self) -> _Tiling:
        threads, name = self.widest, "a block loops over the windows of each tile"
        # If a tile and its margins fit a block, each filter along a row takes one step.
        across = _Cuts(self.columns, max(threads - 2 * (self.problem.window - 1), threads // 2))
        down, shared = _Cuts(self.rows, _LOOP_ROWS), threads * 4 * self.problem.real.itemsize
        return _Tiling(name, "SsimLoops", down, across, _LOOP_ROWS, threads, threads, shared)


def _plan_means(builder: Builder, planes: list[Axis], tiles: int) -> None:
    device = builder.device
    builder.reserve("partials", 8 * tiles * count(planes))
    per_block = _PLANES_PER_WAVE * device.max_threads // device.wave
    blocks = builder.blocks(ceil_div(count(planes), per_block), sums=builder.sums)
    builder.launch(
        "add the tiles of each plane",
        Skeleton("own/ssim", "SsimMeans"),
        builder.scalar_access(VALUE, SAMPLE_WEIGHT),
        {"planes": space(planes), "tiles": tiles},
        blocks,
        (device.max_threads, 1),
        Index=device.index_type(count(planes)),
        kRank=len(planes),
    )
    builder.finish_sum(blocks)

"""Plan SSIM: a launch for each gradient, of which one also sums the loss of each tile."""

from __future__ import annotations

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
from cupyloss._core.slots import SAMPLE_WEIGHT, VALUE, gradient_slot
from cupyloss._losses.ssim.problem import IMAGES, TARGETS, SsimProblem
from cupyloss._plan.builder import Builder
from cupyloss._plan.device import STATIC_SHARED
from cupyloss._plan.launches import MAX_BLOCKS, Config, Plan, Skeleton
from cupyloss._plan.packing import Geometry, divisor, space

# No tile is cut smaller, on any GPU, which bounds the workspace.
_LEAST_ROWS, _LEAST_COLUMNS = 8, 16
# By the words that one number of each tap takes: how many threads of SsimStream have the registers.
_STREAM_THREADS = {11: 512, 22: 256}
_STRIP_THREADS = (128, 256, 512)
# How often the tiles may fill the GPU. More rounds are more even, and repeat more rows.
_ROUNDS = (1, 2, 3)
_LOOP_THREADS, _LOOP_ROWS = 256, 16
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
    struct: str
    rows: _Cuts
    columns: _Cuts
    threads: int
    max_threads: int
    shared: int
    config: Config


def buffers(problem: SsimProblem) -> dict[str, int]:
    sides = [problem.shape[axis] for axis in problem.whole_axes]
    tiles = max(
        ceil_div(a, _LEAST_ROWS) * ceil_div(b, _LEAST_COLUMNS) for a, b in (sides, sides[::-1])
    )
    return {"partials": 8 * tiles * prod(problem.loss_shape)}


def _stream(builder: Builder, rows: Axis, columns: Axis, planes: int, maps: int) -> _Tiling | None:
    problem, device = builder.problem, builder.device
    assert isinstance(problem, SsimProblem)
    window, itemsize = problem.window, problem.real.itemsize
    resident = next((n for most, n in _STREAM_THREADS.items() if window * itemsize <= 4 * most), 0)
    batch, lead = min(VECTOR_BYTES // itemsize, floor_power_of_two(window)), window - 1

    def shared(threads: int, maps: int = 7) -> int:
        stacks = threads // batch + 2 * ceil_div(window // 2, batch)
        return stacks * (maps * batch + 1) * batch * itemsize

    def strips(most: int) -> tuple[int, _Cuts]:
        """As few as blocks of `most` threads allow, and those as narrow as they can be."""
        inner = max(columns.length - 2 * lead, _LEAST_COLUMNS)
        threads = round_up(
            ceil_div(inner, ceil_div(inner, most - 2 * lead)) + 2 * lead, device.wave
        )
        return threads, _Cuts(columns, threads - 2 * lead, lead)

    most, room = min(resident, device.max_threads), device.shared_per_block - STATIC_SHARED
    choices = [strips(n) for n in _STRIP_THREADS if n <= most and shared(n) <= room]
    if window == 1 or not choices:
        return None

    def candidate(threads: int, across: _Cuts, rounds: int) -> tuple[int, int, _Cuts, _Cuts]:
        """The first number is the time, in rows."""
        blocks = min(resident // threads, device.shared_per_multiprocessor // shared(threads))
        places, strips = max(blocks, 1) * device.multiprocessors, max(planes, 1) * across.tiles
        height = max(ceil_div(rows.length, max(rounds * places // strips, 1)), _LEAST_ROWS)
        down = _Cuts(rows, round_up(height + lead, batch) - lead)
        time = ceil_div(strips * down.tiles, places) * (down.size + lead + batch)
        return time, threads, down, across

    candidates = (candidate(*choice, rounds) for choice in choices for rounds in _ROUNDS)
    _, threads, down, across = min(candidates, key=lambda own: own[0])
    return _Tiling(
        "SsimStream", down, across, threads, resident, shared(threads, maps), {"kBatch": batch}
    )


def _loops(builder: Builder, rows: Axis, columns: Axis) -> _Tiling:
    problem, threads = builder.problem, min(_LOOP_THREADS, builder.device.max_threads)
    assert isinstance(problem, SsimProblem)
    # If a tile and its margins fit a block, each filter along a row takes one step.
    width = max(threads - 2 * (problem.window - 1), threads // 2)
    cuts, shared = (_Cuts(rows, _LOOP_ROWS), _Cuts(columns, width)), 4 * problem.real.itemsize
    return _Tiling("SsimLoops", *cuts, threads, threads, threads * shared, {"kRows": _LOOP_ROWS})


def plan(builder: Builder) -> Plan:
    problem, device = builder.problem, builder.device
    assert isinstance(problem, SsimProblem)
    axes = builder.axes(builder.arrays)
    rows, columns = (axes[i] for i in problem.whole_axes)
    if abs(rows.strides[IMAGES]) < abs(columns.strides[IMAGES]) and rows.length > 1:
        rows, columns = columns, rows

    def merged(indices: list[int]) -> list[Axis]:
        ordered = sort_axes([axes[i] for i in indices], [IMAGES, TARGETS])
        return merge_axes(ordered, problem.spec.slot_count)

    def launch(slot: int | None, *, adds_losses: bool) -> _Tiling:
        """`slot` has the input whose gradient is to be written."""
        own = problem.full_shape(slot or IMAGES)
        planes = merged([i for i in problem.loss_axes if own[i] == problem.shape[i]])
        folded = merged([i for i in problem.loss_axes if own[i] != problem.shape[i]])
        streamed = slot not in problem.folded and _stream(
            builder, rows, columns, count(planes), 7 if slot else 4
        )
        tiling = streamed or _loops(builder, rows, columns)
        tasks = count(planes) * tiling.rows.tiles * tiling.columns.tiles
        read = [s for s in builder.arrays if s not in problem.request.results]
        reach = max(rows.length, columns.length) + 2 * problem.window + tiling.max_threads
        builder.launch(
            f"write the gradient of {problem.names[slot]}" if slot else "compare the windows",
            Skeleton("own/ssim", tiling.struct),
            builder.scalar_access(*([*read, gradient_slot(slot)] if slot else (IMAGES, TARGETS))),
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
            Index=device.index_type(tasks, count(folded), reach),
            kRank=len(planes),
            kFoldedRank=len(folded),
            kBy=int(slot == TARGETS),
            kAddsLosses=adds_losses,
            **tiling.config,
        )
        return tiling

    slots: list[int | None] = sorted(problem.request.differentiated)  # type: ignore[assignment]
    has_value = VALUE in problem.request.results
    if has_value and (not slots or slots[0] in problem.folded):
        slots.insert(0, None)
    first, *_ = [launch(slot, adds_losses=has_value and slot == slots[0]) for slot in slots]
    planes = merged(list(problem.loss_axes))
    if has_value:
        _plan_means(builder, planes, first.rows.tiles * first.columns.tiles)
    how = "streams down each strip" if first.struct == "SsimStream" else "loops over each tile"
    return builder.plan(f"a block {how} of a plane", [columns, rows, *planes])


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

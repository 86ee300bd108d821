"""Plan Dice: the sums over parts of each sample, their ratios, and the gradient."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from cupyloss._core.layout import (
    VECTOR_BYTES,
    Axis,
    ceil_div,
    ceil_power_of_two,
    common_power_of_two,
    count,
    floor_power_of_two,
    merge_axes,
    round_up,
    sort_axes,
)
from cupyloss._core.problem import Stage
from cupyloss._losses.dice.problem import LOGITS, TARGETS, DiceProblem
from cupyloss._plan import tiles
from cupyloss._plan.builder import Builder
from cupyloss._plan.device import Device
from cupyloss._plan.launches import MAX_BLOCKS, Plan, Skeleton
from cupyloss._plan.packing import divisor, in_steps, pack_access_beside, space

# So many parts even out the multiprocessors' loads.
_PARTS = 4096
# The fewest and the most elements and pixels of a part. The most bound the rounding error of a
# thread's running sums.
_PART_ELEMENTS, _PART_PIXELS = (8192, 262_144), (256, 32_768)
# With more classes, a block is slow to add up its sums, and few blocks fit its registers.
_FEW_CLASSES = 2
# Of a thread, and of a team. Each pack has addresses of its own.
_MAX_PIXELS, _MAX_DEPTH, _MAX_LANES = 8, 4, 32
# The most classes that a thread holds.
_MAX_CLASSES = 24
# For a thread's logits and masks. It takes as many pixels as fit.
_REGISTERS = 48


class _Share(NamedTuple):
    """How a block shares out classes and pixels, in the words of `DicePixels`."""

    teams: int
    lanes: int
    held: int
    width: int
    depth: int
    is_tiled: bool = False

    @property
    def pixels(self) -> int:
        """Those that the block has at once."""
        return self.teams * self.width * self.depth


def buffers(problem: DiceProblem) -> dict[str, int]:
    pairs = prod(problem.shape[axis] for axis in problem.loss_axes) * 2 * problem.real.itemsize
    return {"partials": pairs * _part_range(problem)[1], "states": pairs}


def _part_range(problem: DiceProblem) -> tuple[int, int]:
    """The fewest and the most parts of a sample, on any GPU."""
    pixels = prod(problem.shape[axis] for axis in problem.pixel_axes)
    samples = prod(problem.shape[axis] for axis in problem.loss_axes[:-1])
    least, most = (floor_power_of_two(n // max(problem.length, 1)) for n in _PART_ELEMENTS)
    least, most = max(least, _PART_PIXELS[0]), min(max(most, _PART_PIXELS[0]), _PART_PIXELS[1])
    size = min(round_up(max(pixels * samples // _PARTS, 1), least), most)
    return max(ceil_div(pixels, most), 1), max(ceil_div(pixels, size), 1)


def _summed_parts(problem: DiceProblem, device: Device) -> int:
    """The layouts have no say, as a backward pass must find the parts of the forward pass."""
    fewest, most = _part_range(problem)
    samples = max(prod(problem.shape[axis] for axis in problem.loss_axes[:-1]), 1)
    device = device.with_registers()
    resident = device.resident_blocks(device.block(is_small=True)) * device.multiprocessors
    if problem.length <= _FEW_CLASSES or 8 * samples > resident:
        return most
    # As few as fill the GPU a whole number of times.
    return min(round_up(fewest * samples, resident) // samples, most)


def _loss_axes(problem: DiceProblem, axes: list[Axis]) -> list[Axis]:
    """The classes, and then the samples."""
    *leading, classes = (axes[axis] for axis in problem.loss_axes)
    return [classes, leading[0] if leading else Axis(1, (0,) * problem.spec.slot_count)]


class _Walk:
    """How one of the two large launches walks over the pixels. Without results, it sums."""

    def __init__(self, builder: Builder, problem: DiceProblem, written: list[int]) -> None:
        self.builder, self.problem, self.written = builder, problem, written
        self.streams = [LOGITS, TARGETS, *written]
        axes = builder.axes(self.streams)
        self.classes, self.samples = _loss_axes(problem, axes)
        ordered = sort_axes([axes[axis] for axis in problem.pixel_axes], self.streams)
        self.axes = merge_axes(ordered, problem.spec.slot_count)
        self.share = self._tiled() or self._direct()

    def _among(self, threads: int, least_lanes: int = 1) -> _Share:
        """With packs of one pixel, and as many of those as fit."""
        words, length = self.problem.real.itemsize // 4, max(self.classes.length, 1)
        most = _MAX_CLASSES // words
        lanes = min(max(ceil_power_of_two(ceil_div(length, most)), least_lanes), _MAX_LANES)
        held = min(ceil_div(length, lanes), most)
        registers = held * words * (1 if self.problem.by_labels else 2)
        pixels = min(floor_power_of_two(_REGISTERS // registers), _MAX_PIXELS)
        return _Share(threads // lanes, lanes, held, 1, pixels)

    def _direct(self) -> _Share:
        share = self._among(self.builder.device.block(is_small=True))
        fastest, size = self.axes[0], self.builder.itemsize(LOGITS)
        widest = min(share.depth, VECTOR_BYTES // max(size, 2))
        is_adjacent = abs(fastest.strides[LOGITS]) == size
        width = common_power_of_two(fastest.length, widest) if is_adjacent else 1
        return share._replace(width=width, depth=min(share.depth // width, _MAX_DEPTH))

    def _tiled(self) -> _Share | None:
        """Return None where a wave reads whole lines without a tile, or where none fits."""
        device, size = self.builder.device, self.builder.itemsize(LOGITS)
        step, class_step = (axis.strides[LOGITS] for axis in (self.axes[0], self.classes))
        if class_step == size and self.classes.length > 1:
            # Pixels that lie 2^k words apart meet in few banks, so more lanes share each.
            lanes = common_power_of_two(self.classes.length * size, 128) // 32
            share = self._among(device.block(is_small=True), lanes)
        elif step == size and self._direct().lanes > 1:
            share = self._among(device.block())
        else:
            return None
        is_whole = share.lanes * share.held >= self.classes.length
        if (
            not is_whole
            or 2 * self.axes[0].length < share.pixels
            or len(self.axes) > tiles.MAX_RANK
        ):
            return None
        share = share._replace(is_tiled=True)
        return share if self._shared(share) <= device.shared_per_block else None

    def _shared(self, share: _Share) -> int:
        """The sums of the teams take the place of the tiles at the end."""
        sums = (share.teams + 1) * share.lanes * share.held * 2 * self.problem.real.itemsize
        return max(self._tiling(share).nbytes, 0 if self.written else sums)

    def _tiling(self, share: _Share) -> tiles.Tiling:
        if not share.is_tiled:
            return tiles.no_tiles(self.builder)
        shape = tiles.TileShape(
            *(self.axes[0], self.classes, [*self.axes[1:], self.samples]),
            *(share.pixels, self.classes.length, share.pixels),
            *(share.teams * share.lanes, share.lanes),
        )
        read = [LOGITS] if self.problem.by_labels else [LOGITS, TARGETS]
        return tiles.lay_out(self.builder, shape, read, self.written, reuses=False)

    def launch(self, purpose: str, struct: str, parts: int) -> None:
        builder, share, (fastest, *others) = self.builder, self.share, self.axes
        tiling = self._tiling(share)
        packs = [in_steps(fastest, share.pixels if share.is_tiled else share.width), *others]
        at_once = 1 if share.is_tiled else share.teams * share.depth
        windows = max(ceil_div(self.classes.length, share.lanes * share.held), 1)
        tasks = self.samples.length * parts * (1 if self.written else windows)
        starts = [*others, self.classes, self.samples]
        access = {
            slot: pack_access_beside(builder.layouts, slot, share.width, fastest, starts)
            for slot in self.streams
        }
        builder.launch(
            purpose,
            Skeleton("own/dice", struct),
            access | tiling.access,
            {
                "labels": builder.labels,
                "samples": space([self.samples]),
                "packs": space(packs),
                "pixel_step": fastest.strides,
                "class_step": self.classes.strides,
                "parts": divisor(parts),
                "part_packs": round_up(ceil_div(count(packs), parts), at_once),
                "windows": divisor(windows),
                "run_pixels": fastest.length,
                "tile": tiling.geometry,
            },
            min(tasks, MAX_BLOCKS) if self.classes.length else 0,
            (share.teams * share.lanes, 1),
            shared=self._shared(share),
            max_threads=builder.device.with_registers().max_threads,
            Index=builder.device.index_type(count(self.axes) + parts * share.pixels, tasks),
            kRank=len(self.axes),
            kTeams=share.teams,
            kLanes=share.lanes,
            kHeld=share.held,
            kIsWhole=windows == 1,
            kWidth=share.width,
            kDepth=share.depth,
            kIsTiled=share.is_tiled,
            kByRows=tiling.by_rows,
            kByLabels=self.problem.by_labels,
        )


def plan(builder: Builder) -> Plan:
    problem = builder.problem
    assert isinstance(problem, DiceProblem)
    for name, nbytes in buffers(problem).items():
        builder.reserve(name, nbytes)
    summing, parts = _Walk(builder, problem, []), _summed_parts(problem, builder.device)
    if builder.share_workspace() is not Stage.BACKWARD:
        summing.launch("sum the hits and the errors", "DiceSums", parts)
    small = [slot for slot in builder.arrays if slot not in (LOGITS, TARGETS, *builder.outputs)]
    losses = _loss_axes(problem, builder.axes(small))
    _plan_ratios(builder, losses, parts, problem.first_class, small)
    if builder.outputs:
        writing = _Walk(builder, problem, builder.outputs)
        writing.launch("write the gradient", "DiceGradient", _part_range(problem)[1])
    axes = [*summing.axes, summing.classes, summing.samples]
    return builder.plan("a block for each part of a sample", axes)


def _plan_ratios(
    builder: Builder, losses: list[Axis], parts: int, first_class: int, slots: list[int]
) -> None:
    device = builder.device
    lanes = min(ceil_power_of_two(ceil_div(parts, 2)), builder.threads())
    teams = builder.threads() // lanes
    blocks = builder.blocks(ceil_div(count(losses), teams), sums=builder.sums)
    builder.launch(
        "turn the sums into losses",
        Skeleton("own/dice", "DiceRatios"),
        builder.scalar_access(*slots),
        {"losses": space(losses), "parts": parts, "first_class": first_class},
        blocks,
        (lanes, teams),
        Index=device.index_type(count(losses)),
    )
    builder.finish_sum(blocks)

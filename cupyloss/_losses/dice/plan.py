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
    pack_axes,
    sort_axes,
)
from cupyloss._core.problem import Stage
from cupyloss._losses.dice.problem import LOGITS, TARGETS, DiceProblem
from cupyloss._plan.builder import Builder
from cupyloss._plan.launches import MAX_BLOCKS, Plan, Skeleton
from cupyloss._plan.packing import divisor, pack_access_beside, space

# The parts do not depend on the GPU, so that the size of the workspace does not. One has about so
# many elements, and so many pixels at least and at most.
_PART_ELEMENTS, _PART_PIXELS = 49_152, (256, 2048)
# Of a thread, and of a team. Each pack has addresses of its own.
_MAX_PIXELS, _MAX_DEPTH, _MAX_LANES = 8, 4, 32
# The most classes that a thread holds: fewer of adjacent ones, so that a team reads whole sectors.
_MAX_CLASSES, _MAX_ADJACENT_CLASSES = 24, 8
# For a thread's logits and masks. It takes as many pixels as fit.
_REGISTERS = 48


class _Share(NamedTuple):
    """How a team shares out classes and pixels, in the words of `DicePixels`."""

    lanes: int
    held: int
    width: int
    depth: int


def buffers(problem: DiceProblem) -> dict[str, int]:
    pairs = prod(problem.shape[axis] for axis in problem.loss_axes) * 2 * problem.real.itemsize
    return {"partials": pairs * _parts(problem)[0], "states": pairs}


def _parts(problem: DiceProblem) -> tuple[int, int]:
    """How many parts a sample has, and how many pixels each of them."""
    pixels = prod(problem.shape[axis] for axis in problem.pixel_axes)
    least, most = _PART_PIXELS
    size = min(max(floor_power_of_two(_PART_ELEMENTS // max(problem.length, 1)), least), most)
    return max(ceil_div(pixels, size), 1), size


def _share(builder: Builder, problem: DiceProblem, fastest: Axis, classes: Axis) -> _Share:
    step, class_step = (abs(axis.strides[LOGITS]) for axis in (fastest, classes))
    words, length = problem.real.itemsize // 4, max(classes.length, 1)
    most = _MAX_CLASSES // words
    wanted = _MAX_ADJACENT_CLASSES if class_step < step else most
    lanes = min(ceil_power_of_two(ceil_div(length, wanted)), _MAX_LANES)
    held = min(ceil_div(length, lanes), most)
    registers = held * words * (1 if problem.by_labels else 2)
    pixels = min(floor_power_of_two(_REGISTERS // registers), _MAX_PIXELS)
    widest = min(pixels, VECTOR_BYTES // max(builder.itemsize(LOGITS), 2))
    width = common_power_of_two(fastest.length, widest) if step == builder.itemsize(LOGITS) else 1
    return _Share(lanes, held, width, min(pixels // width, _MAX_DEPTH))


def plan(builder: Builder) -> Plan:
    problem, device = builder.problem, builder.device
    assert isinstance(problem, DiceProblem)
    for name, nbytes in buffers(problem).items():
        builder.reserve(name, nbytes)
    slots, streams = problem.spec.slot_count, [LOGITS, TARGETS, *builder.outputs]
    axes = builder.axes(builder.arrays)
    *leading, classes = (axes[axis] for axis in problem.loss_axes)
    samples = leading[0] if leading else Axis(1, (0,) * slots)
    pixels = merge_axes(sort_axes([axes[axis] for axis in problem.pixel_axes], streams), slots)
    fastest, *others = pixels

    lanes, held, width, depth = _share(builder, problem, fastest, classes)
    parts, part_pixels = _parts(problem)
    windows, threads = max(ceil_div(classes.length, lanes * held), 1), device.block(is_small=True)
    tasks, losses = samples.length * parts, samples.length * classes.length
    index = device.index_type(count(pixels) + part_pixels, tasks * windows, losses)
    starts = [*others, classes, samples]

    def launch(purpose: str, struct: str, blocks: int, shared: int = 0) -> None:
        builder.launch(
            purpose,
            Skeleton("own/dice", struct),
            {s: pack_access_beside(builder.layouts, s, width, fastest, starts) for s in streams},
            {
                "labels": builder.labels,
                "samples": space([samples]),
                "packs": space(pack_axes(pixels, width)),
                "pixel_step": fastest.strides,
                "class_step": classes.strides,
                "parts": divisor(parts),
                "part_packs": part_pixels // width,
                "windows": divisor(windows),
            },
            min(blocks, MAX_BLOCKS) if losses else 0,
            (threads, 1),
            shared=shared,
            max_threads=threads,
            Index=index,
            kRank=len(pixels),
            kLanes=lanes,
            kHeld=held,
            kIsWhole=windows == 1,
            kWidth=width,
            kDepth=depth,
            kByLabels=problem.by_labels,
        )

    shared = threads // device.wave * lanes * held * 2 * problem.real.itemsize
    if builder.share_workspace() is not Stage.BACKWARD:
        launch("sum the hits and the errors", "DiceSums", tasks * windows, shared)
    small = [slot for slot in builder.arrays if slot not in streams]
    _plan_ratios(builder, [classes, samples], parts, problem.first_class, small)
    if builder.outputs:
        launch("write the gradient", "DiceGradient", tasks)
    return builder.plan("a block for each part of a sample", [*pixels, classes, samples])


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

"""Plan RNN-T: the emissions, the lattice, and the gradient."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from cupyloss._core.layout import VECTOR_BYTES, Axis, ceil_div, round_up
from cupyloss._core.problem import Stage
from cupyloss._core.slots import FIRST_INPUT, LABELS
from cupyloss._losses.rnnt.problem import RnntProblem
from cupyloss._losses.utterances import reserve_lattice
from cupyloss._plan.builder import MAX_TOTALS, Builder
from cupyloss._plan.launches import MAX_BLOCKS, Plan, Skeleton
from cupyloss._plan.packing import Access, Geometry, divisor, pack_access_beside

_SUM_BYTES = 8
# The loads of a lane in one cell. More of them spread the cell's own arithmetic over more classes,
# but leave gaps between a wave's accesses, which cost stores more than loads. On an H200, 16-bit
# emissions of 1024 classes took 413 us with 4 and 257 us with 16.
_EMISSION_LOADS, _GRADIENT_LOADS = 16, 8


class _Room:
    """The sizes of a call's scratch arrays. A cell is one frame after some number of labels."""

    def __init__(self, problem: RnntProblem) -> None:
        self.cells = prod(problem.shape[:3])
        self.normalisers = 2 * self.cells * problem.real.itemsize
        self.likelihoods = self.normalisers * (1 + problem.variant.flags[2])
        self.end = self.likelihoods + problem.shape[0] * _SUM_BYTES


def buffers(problem: RnntProblem) -> dict[str, int]:
    room = _Room(problem)
    lattice = room.cells * _SUM_BYTES
    return {"priors": room.end, "states": lattice, "partials": lattice}


def _access(
    builder: Builder, classes: Axis, others: Sequence[Axis]
) -> tuple[dict[int, Access], int]:
    """Return too how many classes a lane loads at once. Each cell finds its own first vector."""
    access, layouts = builder.scalar_access(*builder.arrays), builder.layouts
    # The gradient of narrow integers is wider than they are, and must fit a few registers.
    width = VECTOR_BYTES // max(map(builder.itemsize, (FIRST_INPUT, *builder.outputs)))
    is_adjacent = classes.strides[FIRST_INPUT] == builder.itemsize(FIRST_INPUT)
    if not (layouts[FIRST_INPUT].is_aligned and is_adjacent and classes.length >= width):
        return access, 1
    for slot in (FIRST_INPUT, *builder.outputs):
        access[slot] = pack_access_beside(layouts, slot, width, classes, others, FIRST_INPUT)
    return access, width


def plan(builder: Builder) -> Plan:
    problem, device = builder.problem, builder.device
    assert isinstance(problem, RnntProblem)
    stage, both_ways = reserve_lattice(builder, buffers(problem))
    samples, frames, columns, classes = builder.axes(builder.arrays)
    room = _Room(problem)
    access, width = _access(builder, classes, (samples, frames, columns))
    geometry: Geometry = {
        "sample_step": samples.strides,
        "frame_step": frames.strides,
        "column_step": columns.strides,
        "class_step": classes.strides,
        "label_step": classes.strides[LABELS],
        "by_frames": divisor(frames.length),
        "by_columns": divisor(columns.length),
        "batch": samples.length,
        "frames": frames.length,
        "columns": columns.length,
        "labels": problem.most_labels,
        "classes": problem.classes,
        "normalisers": room.normalisers,
        "likelihoods": room.likelihoods,
    }

    def launch(struct: str, purpose: str, blocks: int, threads: int, team_bits: int = 0) -> None:
        """Only the lattice has no teams. It reads no logits, but uses shared memory."""
        builder.launch(
            purpose,
            Skeleton("own/rnnt", struct),
            access if team_bits else builder.scalar_access(*builder.arrays),
            {**geometry, "team_bits": team_bits},
            blocks,
            (threads, 1),
            shared=0 if team_bits else 2 * threads * _SUM_BYTES,
            Index=device.index_type(room.cells, 2 * samples.length, classes.length),
            kWidth=width if team_bits else 1,
            kWantsGradient=both_ways,
        )

    def by_cells(loads: int) -> tuple[int, int, int]:
        # A single lane would touch half of each sector of memory.
        lanes = min(max(ceil_div(classes.length // width, loads), 2), device.wave)
        bits, threads = (lanes - 1).bit_length(), device.block()
        return min(ceil_div(room.cells << bits, threads), MAX_BLOCKS), threads, bits

    if stage is not Stage.BACKWARD:
        launch(
            "RnntEmissions",
            "take the log-softmax at the blank and the label",
            *by_cells(_EMISSION_LOADS),
        )
        blocks = max(min(samples.length * (1 + both_ways), MAX_TOTALS), 1)
        most = min(device.max_threads, device.shared_per_block // (2 * _SUM_BYTES))
        threads = min(round_up(problem.most_labels + 1, device.wave), most)
        launch("RnntLattice", "sum the paths", blocks, threads)
        builder.finish_sum(blocks)
    if problem.request.differentiated:
        launch("RnntGradient", "write the gradient", *by_cells(_GRADIENT_LOADS))
    return builder.plan(
        "a block for each sample and direction", [classes, columns, frames, samples]
    )

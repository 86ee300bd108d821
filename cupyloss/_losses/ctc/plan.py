"""Plan CTC: the emissions, the lattice, and the gradient."""

from __future__ import annotations

from cupyloss._core.layout import ceil_div, round_up
from cupyloss._core.problem import Stage
from cupyloss._core.slots import LABELS
from cupyloss._losses.ctc.problem import CtcProblem
from cupyloss._losses.utterances import reserve_lattice
from cupyloss._plan.builder import MAX_TOTALS, Builder
from cupyloss._plan.launches import MAX_BLOCKS, Plan, Skeleton
from cupyloss._plan.packing import Access, Geometry, divisor

# A frame's top logit, the logarithm of its total and the blank's emission precede its labels'.
_FRAME_HEAD = 3
_LIKELIHOOD_BYTES, _LINK_BYTES, _STATE_BYTES, _START_BYTES = 8, 16, 8, 8


class _Room:
    """The sizes of a call's scratch arrays. A cell is one label of a sample in one frame."""

    def __init__(self, problem: CtcProblem) -> None:
        frames, batch, _ = problem.shape
        longest, cells = problem.variant.bounds or (0, 0)
        self.is_packed = cells > 0
        """Whether each sample has just the cells that its own lengths need."""
        self.labels = longest or problem.width
        self.cells = cells or frames * batch * self.labels
        self.lattice = (frames * batch + 2 * self.cells) * _STATE_BYTES
        self.two_rows = 2 * (2 * self.labels + 1) * _STATE_BYTES
        emissions = (frames * batch * _FRAME_HEAD + self.cells) * problem.real.itemsize
        self.likelihoods = round_up(emissions, 8)
        self.links = self.likelihoods + batch * _LIKELIHOOD_BYTES
        self.starts = self.links + batch * self.labels * _LINK_BYTES
        self.recent = self.starts + batch * _START_BYTES * self.is_packed
        self.end = self.recent + min(2 * batch, MAX_TOTALS) * self.two_rows


def buffers(problem: CtcProblem) -> dict[str, int]:
    room = _Room(problem)
    return {"priors": room.end, "states": room.lattice, "partials": room.lattice}


def plan(builder: Builder) -> Plan:
    problem, device = builder.problem, builder.device
    assert isinstance(problem, CtcProblem)
    stage, both_ways = reserve_lattice(builder, buffers(problem))
    frames, samples, classes = builder.axes(builder.arrays)
    room = _Room(problem)
    shares_rows = room.two_rows <= device.shared_per_block
    access = builder.scalar_access(*builder.arrays)
    for slot in (*builder.inputs, *builder.outputs):
        # A constant step saves the arithmetic of each class's address.
        if access[slot] == Access.STRIDED and classes.strides[slot] == builder.itemsize(slot):
            access[slot] = Access.ADJACENT
    tasks, states = frames.length * samples.length, 2 * room.labels + 1

    def launch(purpose: str, struct: str, blocks: int, threads: int, shared: int = 0) -> None:
        geometry: Geometry = {
            "frame_step": frames.strides,
            "sample_step": samples.strides,
            "class_step": classes.strides,
            "label_step": classes.strides[LABELS],
            "samples": divisor(samples.length),
            "batch": samples.length,
            "frames": frames.length,
            "classes": classes.length,
            "labels": room.labels,
            "packed_cells": room.cells * room.is_packed,
            "likelihoods": room.likelihoods,
            "links": room.links,
            "starts": room.starts,
            "recent": room.recent,
        }
        builder.launch(
            purpose,
            Skeleton("own/ctc", struct),
            access,
            geometry,
            blocks,
            (threads, 1),
            shared=shared,
            kSharesRows=shares_rows,
            Index=device.index_type(tasks, 2 * samples.length, classes.length, states),
            kPerLabel=problem.form.reduction == "mean",
            kWantsGradient=both_ways,
        )

    by_frames = min(ceil_div(tasks * device.wave, device.block()), MAX_BLOCKS), device.block()
    if stage is not Stage.BACKWARD:
        if room.is_packed:
            launch("give each sample its cells", "CtcStarts", 1, device.block())
        launch("take the log-softmax at the labels", "CtcEmissions", *by_frames)
        blocks = max(min(samples.length * (1 + both_ways), MAX_TOTALS), 1)
        threads = min(round_up(states, device.wave), device.max_threads)
        launch("sum the alignments", "CtcLattice", blocks, threads, shares_rows * room.two_rows)
        builder.finish_sum(blocks)
    if problem.request.differentiated:
        launch("write the gradient", "CtcGradient", *by_frames)
    return builder.plan("a block for each sample and direction", [classes, samples, frames])

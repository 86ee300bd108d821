"""Plan CTC: the emissions, the lattice, and the gradient."""

from __future__ import annotations

from itertools import accumulate

from cupyloss._core.layout import ceil_div, round_up
from cupyloss._core.own.lists import CtcProblem
from cupyloss._core.problem import Stage
from cupyloss._core.slots import LABELS
from cupyloss._plan.builder import MAX_TOTALS, Builder
from cupyloss._plan.launches import MAX_BLOCKS, Plan, Skeleton
from cupyloss._plan.packing import Access, Geometry, divisor

# A frame's top logit, the logarithm of its total and the blank's emission precede its labels'.
_FRAME_HEAD = 3
_NOTE_BYTES, _LINK_BYTES, _STATE_BYTES = 8, 16, 8


def buffers(problem: CtcProblem) -> dict[str, int]:
    frames, batch, _ = problem.shape
    lattice = frames * batch * (2 * problem.longest + 1) * _STATE_BYTES
    return {"priors": _ends(problem)[-1], "states": lattice, "partials": lattice}


def _ends(problem: CtcProblem) -> list[int]:
    """Where the emissions, the notes, the links and each block's two recent rows end."""
    frames, batch, _ = problem.shape
    emissions = frames * batch * (_FRAME_HEAD + problem.longest) * problem.real.itemsize
    links = batch * problem.longest * _LINK_BYTES
    recent = min(2 * batch, MAX_TOTALS) * _recent_bytes(problem)
    return list(accumulate((round_up(emissions, 8), batch * _NOTE_BYTES, links, recent)))


def _recent_bytes(problem: CtcProblem) -> int:
    return 2 * (2 * problem.longest + 1) * _STATE_BYTES


def plan(builder: Builder) -> Plan:
    problem, device = builder.problem, builder.device
    assert isinstance(problem, CtcProblem)
    stage = builder.share_workspace()
    both_ways = bool(problem.request.differentiated) or stage is Stage.FORWARD
    for name, nbytes in buffers(problem).items():
        builder.reserve(name, nbytes if both_ways or name != "partials" else 0)
    frames, samples, classes = builder.axes(builder.arrays)
    notes, links, recent, _ = _ends(problem)
    shares_rows = _recent_bytes(problem) <= device.shared_per_block
    access = builder.scalar_access(*builder.arrays)
    for slot in (*builder.inputs, *builder.outputs):
        # A constant step saves the arithmetic of each class's address.
        if access[slot] == Access.STRIDED and classes.strides[slot] == builder.itemsize(slot):
            access[slot] = Access.ADJACENT
    tasks, states = frames.length * samples.length, 2 * problem.longest + 1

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
            "labels": problem.longest,
            "notes": notes,
            "links": links,
            "recent": recent,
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
        launch("take the log-softmax at the labels", "CtcEmissions", *by_frames)
        blocks = max(min(samples.length * (1 + both_ways), MAX_TOTALS), 1)
        threads = min(round_up(states, device.wave), device.max_threads)
        launch(
            "sum the alignments",
            "CtcLattice",
            blocks,
            threads,
            shares_rows * _recent_bytes(problem),
        )
        builder.finish_sum(blocks)
    if problem.request.differentiated:
        launch("write the gradient", "CtcGradient", *by_frames)
    return builder.plan("a block for each sample and direction", [classes, samples, frames])

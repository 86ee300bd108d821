"""Plan a row loss: pick a regime, and put its launches between the stages that it needs."""

from __future__ import annotations

from cupyloss._layout import ceil_div, ceil_power_of_two
from cupyloss._plan import Plan
from cupyloss._planners import fold, rows_across, rows_direct, rows_tiled
from cupyloss._planners.builder import BLOCK_THREADS, Builder
from cupyloss._planners.packing import Words, divisor, index_type, space
from cupyloss._planners.row_layout import Regime, RowLayout, record_bytes
from cupyloss._spec import CLASS_WEIGHT, LABELS

WEIGHING_DEPTH = 8
# For each multiprocessor.
WEIGHING_BLOCKS = 8
MAX_MERGING_THREADS = 256

_WHOLE, _ACCUMULATE, _DIFFERENTIATE = range(3)


def plan(builder: Builder) -> Plan:
    layout = RowLayout(builder)
    regime = rows_tiled.choose(layout) or rows_across.choose(layout) or rows_direct.choose(layout)
    stages = _Stages(layout, regime)
    if builder.problem.mean_by_weight and builder.outputs:
        stages.weigh()
    if stages.parts == 1:
        stages.walk("each row", _WHOLE)
    else:
        stages.walk(f"each of a row's {stages.parts} parts", _ACCUMULATE)
        stages.merge()
        if builder.outputs:
            stages.walk("the gradient of each part", _DIFFERENTIATE)
    for slot in builder.problem.folded:
        fold.plan_rows(builder, slot, layout.state_strides)
    name = regime.name if stages.parts == 1 else f"{regime.name}, split"
    return builder.plan(name, [layout.columns, *layout.axes])


class _Stages:
    def __init__(self, layout: RowLayout, regime: Regime) -> None:
        self.layout, self.regime, self.builder = layout, regime, layout.builder
        problem, device = self.builder.problem, self.builder.device
        self.parts = max(ceil_div(layout.length, regime.part_columns), 1)
        self.header = self.builder.scalar_access(*layout.per_row, CLASS_WEIGHT)
        keeps_states = bool(problem.folded or (self.parts > 1 and self.builder.outputs))
        self.builder.reserve("states", layout.rows * record_bytes(problem) * keeps_states)
        self.config: dict[str, str | int | bool] = {
            "Index": index_type(device, layout.rows * self.parts, layout.length),
            "kIgnores": problem.ignore_index is not None,
            "kKeepsStates": keeps_states,
            "kRank": len(layout.axes),
        }
        # The kernel widens a uint64 label to the int64 of the same bits.
        ignore_index = ((problem.ignore_index or 0) + 2**63) % 2**64 - 2**63
        self.words: Words = [
            *(layout.length, ignore_index, 1 / max(layout.length, 1), layout.columns.strides),
            *(divisor(self.parts), regime.part_columns),
        ]

    def walk(self, purpose: str, phase: int) -> None:
        builder, regime = self.builder, self.regime
        sums = builder.sums and phase == _WHOLE
        tasks = ceil_div(regime.groups * self.parts, regime.groups_per_block)
        if regime.most_blocks and phase == _WHOLE:
            tasks = min(tasks, regime.most_blocks)
        blocks = builder.blocks(tasks, sums=sums)
        builder.launch(
            purpose,
            regime.skeleton,
            self.header | regime.access,
            [self.words, regime.geometry],
            blocks,
            regime.threads,
            regime.shared,
            regime.max_threads,
            **self.config | regime.config | {"kPhase": phase},
        )
        if sums:
            builder.finish_sum(blocks)

    def weigh(self) -> None:
        builder, rows = self.builder, self.layout.rows
        most = builder.device.max_threads
        is_few = rows <= 2 * WEIGHING_DEPTH * most
        threads = most if is_few else min(BLOCK_THREADS, most)
        tasks = 1 if is_few else ceil_div(rows, threads * WEIGHING_DEPTH)
        blocks = builder.blocks(tasks, sums=True, per_multiprocessor=WEIGHING_BLOCKS)
        builder.reserve("weight", builder.problem.real.itemsize)
        builder.launch(
            "sum the labels' weights",
            ("rows_stages", "RowWeights"),
            builder.scalar_access(LABELS, CLASS_WEIGHT),
            [self.words, space(self.layout.axes)],
            blocks,
            (threads, 1),
            **self.config | {"kKeepsStates": False, "kDepth": WEIGHING_DEPTH},
        )
        builder.finish_sum(blocks, of_weights=True)

    def merge(self) -> None:
        builder, rows, device = self.builder, self.layout.rows, self.builder.device
        builder.reserve("partials", rows * self.parts * record_bytes(builder.problem))
        lanes = min(ceil_power_of_two(self.parts), device.max_threads)
        threads = max(ceil_power_of_two(rows) * lanes, device.wave)
        if threads > device.max_threads:
            threads = max(min(MAX_MERGING_THREADS, device.max_threads), lanes)
        blocks = builder.blocks(ceil_div(rows * lanes, threads), sums=builder.sums)
        builder.launch(
            "merge each row's parts",
            ("rows_stages", "RowMerge"),
            self.header | builder.scalar_access(builder.inputs[0]),
            [self.words, space(self.layout.axes)],
            blocks,
            (lanes, threads // lanes),
            **self.config,
        )
        builder.finish_sum(blocks)

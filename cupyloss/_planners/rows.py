"""Plan a row loss: pick a regime, and put its launches between the stages that it needs."""

from __future__ import annotations

from cupyloss._layout import ceil_div, ceil_power_of_two, merge_axes, round_up, sort_axes
from cupyloss._plan import Plan
from cupyloss._planners import (
    fold,
    row_order,
    rows_across,
    rows_direct,
    rows_grouped,
    rows_short,
    rows_slabs,
    rows_tiled,
)
from cupyloss._planners.builder import ARRIVALS_BYTES, BLOCK_THREADS, TOTALS_BYTES, Builder
from cupyloss._planners.packing import Access, Words, divisor, index_type, space
from cupyloss._planners.row_layout import Regime, RowLayout, record_bytes, states_bytes
from cupyloss._spec import CLASS_WEIGHT, LABELS

WEIGHING_DEPTH = 8
# For each multiprocessor.
WEIGHING_BLOCKS = 8
MAX_MERGING_THREADS = 256

_WHOLE, _ACCUMULATE, _DIFFERENTIATE = range(3)


def plan(builder: Builder) -> Plan:
    layout = row_order.arrange(RowLayout(builder))
    regime = _choose(layout)
    folded = [slot for slot in builder.problem.folded if slot not in regime.summed]
    stages = _Stages(layout, keeps_states=regime.is_second_pass or bool(folded))
    if builder.problem.mean_by_weight and builder.outputs:
        stages.weigh()
    if regime.is_second_pass:
        stages.evaluate(_choose(layout.without_outputs()), writes=False)
        stages.walk("the gradient, part by part", regime, _DIFFERENTIATE, writes=True)
    else:
        stages.evaluate(regime, writes=bool(builder.outputs))
    if regime.summed:
        fold.plan_row_parts(builder, regime.summed, layout.columns, regime.summing_tasks)
    for slot in folded:
        fold.plan_rows(builder, slot, layout.state_strides)
    is_split = regime.is_second_pass or layout.parts(regime.part_columns) > 1
    suffix = ", clustered" if regime.cluster > 1 else ", split" if is_split else ""
    return builder.plan(regime.name + suffix, [layout.columns, *layout.axes])


def _choose(layout: RowLayout) -> Regime:
    if layout.is_woven:
        return rows_short.choose_anyway(layout) or rows_across.choose_anyway(layout)
    return (
        rows_grouped.choose(layout)
        or rows_short.choose(layout)
        or rows_slabs.choose(layout)
        or rows_tiled.choose(layout)
        or rows_across.choose(layout)
        or rows_direct.choose(layout)
    )


class _Stages:
    def __init__(self, layout: RowLayout, *, keeps_states: bool) -> None:
        self.layout, self.builder, self.keeps_states = layout, layout.builder, keeps_states
        self.header = self.builder.scalar_access(*layout.per_row, CLASS_WEIGHT)
        # A constant step saves the arithmetic of each column's address.
        if self.builder.problem.weighs_columns and layout.is_adjacent(CLASS_WEIGHT):
            self.header[CLASS_WEIGHT] = Access.ADJACENT
        self.builder.reserve("states", states_bytes(self.builder.problem) if keeps_states else 0)

    def _shared(self, part_columns: int) -> tuple[Words, dict[str, str | int | bool]]:
        """`Rows::Layout`, and the members of a Config that every stage has."""
        layout, problem, parts = self.layout, self.builder.problem, self.layout.parts(part_columns)
        # The kernel widens a uint64 label to the int64 of the same bits.
        ignore_index = ((problem.ignore_index or 0) + 2**63) % 2**64 - 2**63
        words: Words = [
            *(layout.length, ignore_index, 1 / max(layout.length, 1), layout.columns.strides),
            *(divisor(parts), part_columns),
        ]
        return words, {
            "Index": index_type(self.builder.device, layout.rows * parts, layout.length),
            "kIgnores": problem.ignore_index is not None,
            "kWeighsColumns": problem.weighs_columns,
            "kKeepsStates": self.keeps_states,
            "kRank": len(layout.axes),
        }

    def evaluate(self, regime: Regime, *, writes: bool) -> None:
        """Add the launches that give each row's loss."""
        if (parts := self.layout.parts(regime.part_columns)) == 1:
            self.walk("each row", regime, _WHOLE, writes=writes)
        elif regime.cluster > 1:
            self.walk(f"each row, in {parts} blocks at once", regime, _WHOLE, writes=writes)
        else:
            self.walk(f"each of a row's {parts} parts", regime, _ACCUMULATE, writes=writes)
            self._merge(regime)

    def walk(self, purpose: str, regime: Regime, phase: int, *, writes: bool) -> None:
        builder, (words, config) = self.builder, self._shared(regime.part_columns)
        is_whole = phase == _WHOLE
        sums = builder.sums and is_whole
        parts = self.layout.parts(regime.part_columns)
        tasks = ceil_div(regime.groups * parts, regime.groups_per_block)
        if regime.most_blocks and is_whole:
            tasks = min(tasks, regime.most_blocks)
        blocks = round_up(builder.blocks(tasks, sums=sums), regime.cluster)
        builder.launch(
            purpose,
            regime.skeleton,
            self.header | regime.access,
            [words, regime.geometry],
            blocks,
            regime.threads,
            regime.shared,
            regime.max_threads,
            **config | regime.config,
            kPhase=phase,
            kDifferentiates=writes,
            kCluster=regime.cluster,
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
        words, config = self._shared(max(self.layout.length, 1))
        # It reads nothing else, so the labels alone decide the order.
        axes = sort_axes(builder.axes(builder.problem.loss_shape, [LABELS]), [LABELS])
        axes = merge_axes(axes, builder.problem.spec.slot_count)
        builder.reserve("weight", builder.problem.real.itemsize)
        builder.launch(
            "sum the labels' weights",
            ("rows_stages", "RowWeights"),
            builder.scalar_access(LABELS, CLASS_WEIGHT),
            [words, space(axes)],
            blocks,
            (threads, 1),
            **config | {"kRank": len(axes), "kKeepsStates": False, "kDepth": WEIGHING_DEPTH},
        )
        builder.finish_sum(blocks, of_weights=True)

    def _merge(self, regime: Regime) -> None:
        builder, rows, device = self.builder, self.layout.rows, self.builder.device
        parts = self.layout.parts(regime.part_columns)
        words, config = self._shared(regime.part_columns)
        builder.reserve("partials", rows * parts * record_bytes(builder.problem))
        lanes = min(ceil_power_of_two(parts), device.max_threads)
        threads = max(ceil_power_of_two(rows) * lanes, device.wave)
        if threads > device.max_threads:
            threads = max(min(MAX_MERGING_THREADS, device.max_threads), lanes)
        blocks = builder.blocks(ceil_div(rows * lanes, threads), sums=builder.sums)
        mended = builder.outputs if regime.writes_at_once else ()
        builder.launch(
            "merge each row's parts",
            ("rows_stages", "RowMerge"),
            self.header | builder.scalar_access(builder.inputs[0], *mended),
            [words, space(self.layout.axes)],
            blocks,
            (lanes, threads // lanes),
            **config,
            kWritesAtOnce=regime.writes_at_once,
        )
        if builder.sums:
            builder.reserve("totals", blocks * TOTALS_BYTES)
            builder.reserve("arrivals", ARRIVALS_BYTES)

"""Plan a row loss: pick a strategy, and put its launches between the stages that it needs."""

from __future__ import annotations

from cupyloss._core.layout import ceil_div, ceil_power_of_two, round_up
from cupyloss._core.problem import Stage
from cupyloss._core.slots import CLASS_WEIGHT
from cupyloss._plan.builder import ARRIVALS_BYTES, TOTALS_BYTES, Builder
from cupyloss._plan.launches import Config, Plan, Skeleton, Strategy, plan_with_first
from cupyloss._plan.packing import Access, Geometry, divisor, space
from cupyloss._plan.rows import across, direct, grouped, kept, planes, records, short, teams, tiled
from cupyloss._plan.rows.layout import RowLayout, Walk
from cupyloss._plan.stages import fold, weights

STRATEGIES: list[Strategy[RowLayout, Walk]] = [
    Strategy("rows, with kept sums", kept.applies, kept.plan),
    Strategy("rows, grouped", grouped.choose, grouped.plan),
    Strategy("rows, short", short.choose, short.plan),
    Strategy("rows, tiled", tiled.choose, tiled.plan),
    Strategy("rows, in planes", planes.choose, planes.plan),
    Strategy("rows, across", across.choose, across.plan),
    Strategy("rows, direct", teams.choose, direct.plan),
]

_WHOLE, _ACCUMULATE, _DIFFERENTIATE = range(3)


def plan(builder: Builder) -> Plan:
    problem, layout = builder.problem, RowLayout(builder)
    if problem.mean_by_weight and problem.request.differentiated:
        weights.plan(builder)
    name, walk = plan_with_first(STRATEGIES, layout)
    is_one_launch = walk.stage is Stage.ALONE and not walk.is_second_pass
    both = walk.holds_rows and is_one_launch and layout.parts(walk.part_columns) == 1
    if problem.functor.first_sweep and not both and walk.stage is not Stage.BACKWARD:
        builder.reserve("priors", records.priors_bytes(problem))
        _Sweep(layout, is_first=True).read()

    folded = [slot for slot in problem.folded if slot not in walk.summed]
    keeps_states = walk.is_second_pass or walk.stage is Stage.BACKWARD or bool(folded)
    sweep = _Sweep(layout, keeps_states=keeps_states)
    if both and (first := problem.functor.first_sweep):
        sweep.config |= {"kBothSweeps": True, "FirstOp": builder.functor_type(first.struct)}
    if walk.stage is Stage.FORWARD:
        sweep.launch("sum each row", walk, _ACCUMULATE, writes=False, kWantsGradient=True)
        sweep.merge(walk)
    elif walk.stage is Stage.BACKWARD:
        sweep.merge(walk)
        sweep.differentiate(direct.plan(layout, teams.second_pass(layout)))
    elif walk.is_second_pass:
        sweep.read()
        sweep.differentiate(walk)
    else:
        sweep.evaluate(walk, writes=bool(layout.outputs))
    if walk.summed:
        fold.plan_row_parts(builder, walk.summed, layout.columns, walk.summing_tasks)
    for slot in folded:
        fold.plan_rows(builder, slot, layout.state_strides)
    return builder.plan(name, [layout.columns, *layout.axes])


class _Sweep:
    """The launches of one functor over all rows."""

    def __init__(
        self, layout: RowLayout, *, keeps_states: bool = False, is_first: bool = False
    ) -> None:
        self.layout, self.builder, problem = layout, layout.builder, layout.builder.problem
        self.sums = self.builder.sums and not is_first
        self.unused = problem.spec.values if is_first else ()
        self.header = self.builder.scalar_access(*layout.per_row, CLASS_WEIGHT)
        # A constant step saves the arithmetic of each column's address.
        if problem.weighs_columns and layout.is_adjacent(CLASS_WEIGHT):
            self.header[CLASS_WEIGHT] = Access.ADJACENT
        self.builder.reserve("states", records.states_bytes(problem) if keeps_states else 0)
        self.config: Config = {
            "kWeighsColumns": problem.weighs_columns,
            "kReadsColumns": problem.functor.reads_columns,
            "kKeepsStates": keeps_states,
            "kIsFirstSweep": is_first,
            "kBothSweeps": False,
            "kRank": len(layout.axes),
        }
        if is_first and (first := problem.functor.first_sweep):
            self.config["Op"] = self.builder.functor_type(first.struct)
            self.config |= {"kSumsSize": first.sums, "kSlopesSize": first.slopes, "kPrior": 0}

    def read(self) -> None:
        # A sweep that only reads keeps nothing for another call.
        _, walk = plan_with_first(STRATEGIES[1:], self.layout.without_outputs())
        self.evaluate(walk, writes=False)

    def differentiate(self, walk: Walk) -> None:
        self.launch("the gradient, part by part", walk, _DIFFERENTIATE, writes=True)

    def evaluate(self, walk: Walk, *, writes: bool) -> None:
        """Add the launches that conclude each row."""
        if self.layout.parts(walk.part_columns) == 1:
            self.launch("each row", walk, _WHOLE, writes=writes)
        elif walk.cluster > 1:
            self.launch("each row, in a cluster of blocks", walk, _WHOLE, writes=writes)
        else:
            self.launch("each part of a row", walk, _ACCUMULATE, writes=writes)
            self.merge(walk)

    def launch(self, purpose: str, walk: Walk, phase: int, *, writes: bool, **more: bool) -> None:
        builder, parts = self.builder, self.layout.parts(walk.part_columns)
        sums = self.sums and phase == _WHOLE
        tasks = ceil_div(walk.groups * parts, walk.groups_per_block)
        if walk.most_blocks and phase == _WHOLE:
            tasks = min(tasks, walk.most_blocks)
        blocks = round_up(builder.blocks(tasks, sums=sums), walk.cluster)
        own: Config = {
            "Index": builder.device.index_type(self.layout.rows * parts, self.layout.length)
        }
        builder.launch(
            purpose,
            walk.skeleton,
            self._access(walk.access),
            {"layout": self._geometry(walk), **walk.geometry},
            blocks,
            walk.threads,
            shared=walk.shared,
            max_threads=walk.max_threads,
            **self.config | own | walk.config | more,
            kPhase=phase,
            kDifferentiates=writes,
            kCluster=walk.cluster,
        )
        if sums:
            builder.finish_sum(blocks)

    def merge(self, walk: Walk) -> None:
        parts = self.layout.parts(walk.part_columns)
        builder, rows, device = self.builder, self.layout.rows, self.builder.device
        builder.reserve("partials", records.sums_bytes(builder.problem, parts))
        lanes = min(ceil_power_of_two(parts), device.max_threads)
        threads = max(ceil_power_of_two(rows) * lanes, device.wave)
        if threads > device.max_threads:
            threads = max(device.block(), lanes)
        blocks = builder.blocks(ceil_div(rows * lanes, threads), sums=self.sums)
        builder.launch(
            "merge each row's parts",
            Skeleton("rows/merge", "RowsMerge"),
            self._access(builder.scalar_access(*builder.inputs)),
            {"layout": self._geometry(walk), "rows": space(self.layout.axes)},
            blocks,
            (lanes, threads // lanes),
            **self.config,
            Index=device.index_type(rows * parts, self.layout.length),
        )
        if self.sums:
            builder.reserve("totals", blocks * TOTALS_BYTES)
            builder.reserve("arrivals", ARRIVALS_BYTES)

    def _access(self, own: dict[int, Access]) -> dict[int, Access]:
        return {slot: way for slot, way in (self.header | own).items() if slot not in self.unused}

    def _geometry(self, walk: Walk) -> Geometry:
        """The struct `Rows::Layout`."""
        layout = self.layout
        return {
            "columns": layout.length,
            "ignore_index": self.builder.labels["ignore_index"],
            "per_class": 1 / max(layout.length, 1),
            "step": layout.columns.strides,
            "parts": divisor(layout.parts(walk.part_columns)),
            "part_columns": walk.part_columns,
        }

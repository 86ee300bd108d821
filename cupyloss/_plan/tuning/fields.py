"""What the numbers of a tuning table mean."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

ByInputs: TypeAlias = tuple[int, int, int]
"""For one array that is read along a row, for two, and for more."""


@dataclass(frozen=True)
class Tuning:
    # The card.
    max_threads: int
    """Of a block. The kernels must fit the registers that this leaves each thread."""
    resident_threads: int
    """What a multiprocessor runs at once, with those registers."""
    sector_bytes: int
    """What the L2 cache writes at once. A store to part of one costs several whole ones."""
    line_bytes: int
    """A cache line, and so the least that neighbouring threads should read together."""
    shared_banks: int
    """Each serves one 4-byte word of shared memory at a time."""
    cluster_shares: tuple[float, ...]
    """The share of the multiprocessors that clusters of 1, 2, 4 and 8 blocks can occupy."""
    block_threads: int
    """The usual block."""
    small_block_threads: int
    """That of a kernel that waits at barriers, or holds many registers."""

    # Sums over a grid.
    one_block_elements: int
    """For each thread. Up to here, one block is done before the host could launch a second."""
    summing_blocks: int
    """For each multiprocessor: enough to even out their speeds, and few enough to add up."""
    fold_lane_terms: int
    """The least that a lane adds of a broadcast input's gradient."""

    # Elementwise losses.
    flight_bytes: int
    """What each thread has in flight, which must cover the latency of memory."""
    half_flight_bytes: int
    """The same for 16-bit elements, where more also spreads the cost of the loop."""
    reading_flight_bytes: int
    """The same in a kernel that only sums, which is small enough for twice the threads."""
    element_blocks: tuple[int, int, int]
    """`summing_blocks` where tasks are alike: in general, for 32-bit loads, and with stores too."""
    min_plane_elements: int
    """With fewer between two fast axes, the cache hides that operands disagree on them."""
    patch_bytes: int
    """The most that a thread transposes in its registers."""
    element_tile_bytes: int
    """Of the first input."""

    # Rows that go straight into registers.
    row_depth: ByInputs
    """The packs of each input in a lane's batch."""
    streaming_depth: ByInputs
    """The same for long rows that are only read, which have a second batch in flight."""
    uneven_depth: int
    """The same for one 16-bit input whose packs would leave lanes idle."""
    costly_merge_depth: int
    """The same for the gradient of a loss whose sums are costly to merge."""
    max_holding_lanes: ByInputs
    """Of a team that holds a row at once. A larger one would leave memory idle while it merges."""
    max_reading_lanes: ByInputs
    """The same without a gradient, where a lane would rather take several batches."""
    reading_batches: ByInputs
    """How many it then takes."""
    narrow_team_lanes: int
    """A smaller team reads parts of cache lines, so its lanes take fewer packs."""
    wide_team_lanes: int
    """A larger one loses more at the end of each row, so its lanes take more."""
    splitting_blocks: tuple[int, int]
    """For each multiprocessor. With fewer than the first, rows are split into the second."""
    min_split_lane_bytes: int
    """A shorter row is done before the host could launch the merge of its parts."""
    rare_label_packs: int
    """In so long a row, nearly all batches can skip the comparisons with the label."""
    kept_row_columns: int
    """From this length on, a backward pass under autograd reuses the forward pass's sums."""
    label_apart_bytes: int
    """In so long a row, the label's gradient is quicker as a store of its own."""
    misaligned_packs: ByInputs
    """Rows of so few packs are read misaligned. In a tile they would lie in few banks."""

    # Clusters. Costs are the bytes that a multiprocessor moves in the same time.
    min_cluster_row_bytes: int
    """A shorter row is left to one block."""
    saturating_share: float
    """So many of the multiprocessors keep memory busy."""
    cached_bytes: int
    """What a block keeps of a row besides its shared memory: in registers, and in the L2 cache."""
    barrier_cost: int
    """Of a cluster's barriers, for each of its blocks and inputs."""
    launch_cost: int
    """Of the launches that a split row adds."""
    reread_cost: float
    """Of each byte that a block reads again, which overlaps with nothing."""

    # Rows so short that a thread takes several.
    short_min_rows: int
    """For each multiprocessor. Fewer rows are done sooner by several threads each."""
    short_row_registers: int
    """The most for the widened inputs of one row."""
    short_group_registers: int
    """The most for those of neighbouring rows that share their packs."""
    short_thread_registers: tuple[int, int]
    """A thread takes further rows while they fit in these: without a gradient, and with one."""
    short_loads: tuple[int, int]
    """The most loads of a row, each with its own address. The second is for wide gradients."""
    short_step_bytes: int
    """The most between two lanes' rows, as each load goes over all the lines of a wave's rows."""
    short_scattered_packs: int
    """The most such loads."""

    # Rows in tiles.
    row_tile_bytes: int
    """Of all the inputs, for a small block."""
    ragged_row_bytes: tuple[int, int]
    """Rows that are not whole vectors are tiled below this. The second is for 16-bit reads."""
    medium_row_bytes: int
    """Up to here too, if they fall on different banks."""
    costly_row_bytes: int
    """Rows that are costly to merge gain from a tile's few lanes up to here."""
    double_row_bytes: int
    """So does a gradient in float64."""
    busy_bytes: int
    """For each multiprocessor. A call that reads less is bound by the wait for a tile."""
    tiled_read_columns: ByInputs
    """Without a gradient, a longer slow axis is read sooner straight across."""
    low_tiles: tuple[tuple[int, int], ...]
    """The bytes of a run and the growth of a tile that still beat a second read, best first."""
    streaming_blocks: tuple[int, int]
    """`splitting_blocks` for tiles."""

    # Rows along a slow axis, and rows in groups.
    across_registers: ByInputs
    """Of a thread's batch."""
    across_columns: int
    """What a thread takes for each time that it concludes its rows, or reads their states."""
    across_cached_bytes: int
    """A block that reads no more finds it in the cache again for the gradient."""
    grouped_lane_bytes: tuple[int, int]
    """A lane's widened share of a row: without a gradient, and with one."""
    grouped_min_load: float
    """With less of the GPU at work, reading the inputs twice is quicker."""

    # Dice.
    dice_classes: tuple[int, int]
    """The most that a thread holds. The second is for adjacent ones, so a team fills sectors."""
    dice_registers: int
    """For a thread's logits and masks. It takes as many pixels as fit."""

    # The gradient of indexing.
    small_cells: int
    """For each multiprocessor. Up to here, launches cost more than stores that do not coalesce."""
    zeroed_row_bytes: int
    """Untouched rows of this size are zeroed one by one. Narrower ones get a fill of all."""
    zeroed_keys_per_entry: tuple[float, float]
    """So do more than this many. The second is for rows that are not whole vectors."""
    zeroed_block_bytes: int
    """What a block zeroes."""
    local_entries: int
    """For each thread, the most that every block reads in a single launch."""
    local_reads: int
    """The most that each thread of a multiprocessor then reads in all."""
    local_worst_bytes: int
    """The most that one block may have to sum."""
    local_limits: tuple[tuple[int, int], ...]
    """Past these bytes of source and of target for each multiprocessor, fewer `local_entries`."""
    rank_sort_entries: int
    """For each thread. Up to here, counting all against all beats a radix sort's launches."""
    unscanned_counts: int
    """For each thread. Up to here, every block of a radix pass adds up the counts itself."""
    segment_registers: int
    """Of the rows that a lane has in flight."""
    bucket_width: int
    """With wider rows, the sort is too small a share of the time for buckets to pay."""
    bucket_keys_per_entry: int
    """Likewise with more keys."""
    bucket_round_bytes: int
    """For each multiprocessor. With more to move, two rounds of blocks even out hot buckets."""
    streamed_write_bytes: int
    """Memory takes scattered writes of this size as fast as a stream."""
    atomic_width: int
    """Atomics beat a sort on rows this narrow."""
    atomic_slots: int
    """For each thread, the cells that a block sums in shared memory."""
    staging_blocks: int
    """For each multiprocessor, so that one block's loads overlap with another's stores."""
    min_staged_bytes: int
    """Where entries are few, a block stages further columns until it has this much."""
    across_ratios: tuple[int, int]
    """The most entries to a key, or keys to an entry, for a thread a key: unstaged, and staged."""

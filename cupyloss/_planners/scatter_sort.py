"""Plan the stable sort of `getitem_backward`'s entries by key."""

from __future__ import annotations

from cupyloss._layout import Axis, ceil_div, floor_power_of_two
from cupyloss._planners import scatter_clearing
from cupyloss._planners.packing import MAX_BLOCKS, operand, scalar_access, space
from cupyloss._planners.scatter_builder import Config, ScatterBuilder

# Counting every entry against every other beats the radix sort's launches up to this many a thread.
RANK_SORT_ENTRIES = 24
RANK_SORT_LANES = 16
# Entries of a radix tile for each thread: more give longer runs to write, fewer more blocks.
DEPTHS = (16, 8, 4)
# `DigitCounters::Word` holds no more.
MAX_DIGITS_PER_THREAD = 4
SCAN_LANES, SCAN_DEPTH = 8, 16
# Up to this many counts for each thread of a block, every block adds them up for itself.
UNSCANNED_COUNTS = 32


def buffer_sizes(builder: ScatterBuilder) -> dict[str, int]:
    """The most that `plan` reserves."""
    radix, items = _Radix(builder), builder.problem.entry_count * builder.item_bytes
    row = radix.digits * builder.index_bytes
    return {
        "sorted entries": items,
        "spare entries": items if radix.passes > 1 else 0,
        "digit counts": radix.tiles * row,
        "digit totals": row,
    }


def needs_radix(builder: ScatterBuilder) -> bool:
    entries = builder.problem.entry_count
    return (
        entries > RANK_SORT_ENTRIES * builder.threads
        or entries * builder.key_bytes > builder.device.shared_per_block
    )


def can_sort_values(builder: ScatterBuilder) -> bool:
    """Whether an entry's whole row can take the place of its number."""
    problem = builder.problem
    fits = problem.width == 1 and problem.source.dtype.itemsize <= builder.index_bytes
    return fits and needs_radix(builder)


def plan(builder: ScatterBuilder, *, clears: bool, sorts_values: bool = False) -> int:
    """Return the offset in the workspace of the sorted items. With `clears`, zero the target."""
    entries, sizes = builder.problem.entry_count, iter(buffer_sizes(builder).items())
    result = builder.reserve(*next(sizes))
    if needs_radix(builder):
        others = (builder.reserve(*size) for size in sizes)
        _Radix(builder).plan(result, *others, clears=clears, sorts_values=sorts_values)
        return result
    keys, config = builder.keys
    blocks = ceil_div(entries * RANK_SORT_LANES, builder.threads)
    (clearing,) = scatter_clearing.share_out(builder, 1, blocks, is_needed=clears)
    builder.launch(
        clearing.describe("rank the entries by key"),
        ("scatter_sort", "RankSort"),
        [keys, result, clearing.geometry],
        blocks + clearing.blocks,
        RANK_SORT_LANES,
        entries * builder.key_bytes,
        **config,
        kLanes=RANK_SORT_LANES,
        kClears=clearing.blocks > 0,
    )
    return result


def most_digits(builder: ScatterBuilder) -> int:
    return MAX_DIGITS_PER_THREAD * builder.threads


def counter_bytes(builder: ScatterBuilder, digits: int) -> int:
    """The size of `DigitCounters`."""
    return 2 * digits * (builder.threads // builder.device.wave)


def tile_depth(builder: ScatterBuilder) -> int:
    """The deepest tile that gives every multiprocessor one."""
    spread = builder.problem.entry_count / (builder.device.multiprocessors * builder.threads)
    return next((depth for depth in DEPTHS if depth <= spread), DEPTHS[-1])


def plan_scan(
    builder: ScatterBuilder, purpose: str, tiles: int, digits: int, counts: int, totals: int
) -> None:
    """`counts` and `totals` are offsets in the workspace."""
    builder.launch(
        purpose,
        ("scatter_sort", "RadixScan"),
        [tiles, digits, counts, totals],
        digits // SCAN_LANES,
        SCAN_LANES,
        kLanes=SCAN_LANES,
        kDepth=SCAN_DEPTH,
    )


class _Radix:
    def __init__(self, builder: ScatterBuilder) -> None:
        self.builder, device, threads = builder, builder.device, builder.threads
        key_bits = max(builder.problem.key_count - 1, 1).bit_length()
        self.passes = ceil_div(key_bits, most_digits(builder).bit_length() - 1)
        self.bits = ceil_div(key_bits, self.passes)
        self.digits = max(1 << self.bits, threads)
        # `RadixMove::Shared`, but for its items.
        self.table_bytes = self.digits * builder.index_bytes + counter_bytes(builder, self.digits)

        room = (device.shared_per_block - self.table_bytes) // (threads * builder.item_bytes)
        # Wide items take twice the registers.
        most = min(floor_power_of_two(room), DEPTHS[0] * 4 // builder.index_bytes)
        self.depth = min(tile_depth(builder), most)
        self.tiles = ceil_div(builder.problem.entry_count, self.depth * threads)

    def plan(
        self, result: int, spare: int, counts: int, totals: int, *, clears: bool, sorts_values: bool
    ) -> None:
        builder, tiles, tile = self.builder, self.tiles, self.depth * self.builder.threads
        if tiles > MAX_BLOCKS:
            raise ValueError(
                f"index has {builder.problem.entry_count} entries, and the GPU sorts at most "
                f"{MAX_BLOCKS * tile}: pass them in several calls with accumulate=True"
            )
        is_scanned = tiles * self.digits > UNSCANNED_COUNTS * builder.threads
        (keys, config), source = builder.keys, builder.problem.source
        entries = builder.problem.entries if sorts_values else [Axis(1, (0,))]
        clearings = scatter_clearing.share_out(builder, self.passes, tiles, is_needed=clears)
        for number, clearing in enumerate(clearings):
            # The buffers take turns, such that the last pass fills the result.
            turn = (spare, result) if (self.passes - number) % 2 else (result, spare)
            digit = (number * self.bits, (1 << self.bits) - 1)
            geometry = [keys, space(entries), tiles, digit, int(is_scanned), counts, totals, turn]
            geometry.append(clearing.geometry)
            variant: Config = config | {
                "kEntryRank": len(entries),
                "kDigits": self.digits,
                "kDepth": self.depth,
                "kIsFirst": not number,
            }
            step = f"sort, pass {number + 1}"
            builder.launch(
                f"{step}: count digits",
                ("scatter_sort", "RadixCount"),
                geometry,
                tiles,
                None,
                4 * self.digits,
                **variant,
            )
            if is_scanned:
                plan_scan(builder, f"{step}: scan the counts", tiles, self.digits, counts, totals)
            variant["kSortsValues"] = sorts_values and not number
            if variant["kSortsValues"]:
                variant["Source"] = operand(source.dtype, scalar_access(source))
            builder.launch(
                clearing.describe(f"{step}: move"),
                ("scatter_sort", "RadixMove"),
                geometry,
                tiles + clearing.blocks,
                None,
                self.table_bytes + tile * builder.item_bytes,
                is_lean=True,
                **variant,
                kClears=clearing.blocks > 0,
            )

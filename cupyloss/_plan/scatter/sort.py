"""Plan the stable sort of `getitem_backward`'s entries by key."""

from __future__ import annotations

from cupyloss._core.layout import ceil_div, floor_power_of_two
from cupyloss._plan.launches import MAX_BLOCKS, Config, Skeleton
from cupyloss._plan.packing import (
    Geometry,
)
from cupyloss._plan.scatter.builder import ScatterBuilder

RANK_SORT_LANES = 16
# Entries of a radix tile for each thread: more give longer runs to write, fewer more blocks.
DEPTHS = (16, 8, 4)
# `DigitCounters::Word` holds no more.
MAX_DIGITS_PER_THREAD = 4
SCAN_LANES, SCAN_DEPTH = 8, 16

RANK_SORT_ENTRIES = 24
"""For each thread. Up to here, counting all against all beats a radix sort's launches."""
UNSCANNED_COUNTS = 32
"""For each thread. Up to here, every block of a radix pass adds up the counts itself."""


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


def plan(builder: ScatterBuilder) -> int:
    """Return the offset in the workspace of the sorted items. The first launch checks indices."""
    entries, sizes = builder.problem.entry_count, iter(buffer_sizes(builder).items())
    result = builder.reserve(*next(sizes))
    if needs_radix(builder):
        others = (builder.reserve(*size) for size in sizes)
        _Radix(builder).plan(result, *others)
        return result
    keys, config = builder.keys(checking=True)
    builder.launch(
        "rank the entries by key",
        Skeleton("scatter/sort", "RankSort"),
        {"keys": keys, "to": result},
        ceil_div(entries * RANK_SORT_LANES, builder.threads),
        lanes=RANK_SORT_LANES,
        shared=entries * builder.key_bytes,
        **config,
        kLanes=RANK_SORT_LANES,
    )
    builder.end_check()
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
        Skeleton("scatter/sort", "RadixScan"),
        {"tiles": tiles, "digits": digits, "counts": counts, "totals": totals},
        digits // SCAN_LANES,
        lanes=SCAN_LANES,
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

    def plan(self, result: int, spare: int, counts: int, totals: int) -> None:
        builder, tiles, tile = self.builder, self.tiles, self.depth * self.builder.threads
        if tiles > MAX_BLOCKS:
            raise ValueError(
                f"index has {builder.problem.entry_count} entries, and the GPU sorts at most "
                f"{MAX_BLOCKS * tile}: pass them in several calls with accumulate=True"
            )
        is_scanned = tiles * self.digits > UNSCANNED_COUNTS * builder.threads
        keys, config = builder.keys()
        for number in range(self.passes):
            # The buffers take turns, such that the last pass fills the result.
            is_to_result = (self.passes - number) % 2
            geometry: Geometry = {
                "keys": keys,
                "tiles": tiles,
                "shift": number * self.bits,
                "mask": (1 << self.bits) - 1,
                "is_scanned": int(is_scanned),
                "counts": counts,
                "totals": totals,
                "from": spare if is_to_result else result,
                "to": result if is_to_result else spare,
            }
            variant: Config = config | {
                "kDigits": self.digits,
                "kDepth": self.depth,
                "kIsFirst": not number,
            }
            step = f"sort, pass {number + 1}"
            builder.launch(
                f"{step}: count digits",
                Skeleton("scatter/sort", "RadixCount"),
                geometry | {"keys": builder.keys(checking=not number)[0]},
                tiles,
                shared=4 * self.digits,
                **variant,
            )
            if not number:
                builder.end_check()
            if is_scanned:
                plan_scan(builder, f"{step}: scan the counts", tiles, self.digits, counts, totals)
            builder.launch(
                f"{step}: move",
                Skeleton("scatter/sort", "RadixMove"),
                geometry,
                tiles,
                shared=self.table_bytes + tile * builder.item_bytes,
                is_lean=True,
                **variant,
            )

"""Plan the stable sort of `getitem_backward`'s entries by key."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._layout import ceil_div, floor_power_of_two
from cupyloss._planners.packing import MAX_BLOCKS
from cupyloss._planners.scatter_builder import ScatterBuilder

# Counting every entry against every other beats the radix sort's launches up to this many a thread.
RANK_SORT_ENTRIES = 24
RANK_SORT_LANES = 16
# Entries of a radix tile for each thread: more give longer runs to write, fewer more blocks.
SMALL_TILE_ENTRIES, LARGE_TILE_ENTRIES = 4, 16
SCAN_DEPTH = 8
# Up to this many tiles for each thread of a block, every block adds up the counts for itself.
UNSCANNED_TILES = 1 / 4


class Sorted(NamedTuple):
    """Offsets in the workspace."""

    keys: int
    entries: int


def counter_bytes(builder: ScatterBuilder) -> int:
    """`BlockSort::kCounterBytes`."""
    return builder.threads // builder.device.wave * builder.threads * 4


def buffer_sizes(builder: ScatterBuilder) -> dict[str, int]:
    """The most that `plan` reserves."""
    entries = builder.problem.entry_count
    sizes = {"keys": entries * builder.key_bytes, "entries": entries * builder.index_bytes}
    counts = ceil_div(entries, _tile_entries(builder)) * builder.threads * builder.index_bytes
    return {
        **sizes,
        **{f"spare {name}": nbytes for name, nbytes in sizes.items()},
        "digit counts": counts,
        "digit totals": builder.threads * builder.index_bytes,
    }


def plan(builder: ScatterBuilder) -> Sorted:
    entries, sizes = builder.problem.entry_count, buffer_sizes(builder)
    result = Sorted(*(builder.reserve(name, sizes.pop(name)) for name in Sorted._fields))
    shared = entries * builder.key_bytes
    if entries > RANK_SORT_ENTRIES * builder.threads or shared > builder.device.shared_per_block:
        _radix_sort(builder, result, *(builder.reserve(*item) for item in sizes.items()))
        return result
    keys, config = builder.keys
    builder.launch(
        "rank the entries by key",
        ("scatter_sort", "RankSort"),
        [keys, result],
        ceil_div(entries * RANK_SORT_LANES, builder.threads),
        RANK_SORT_LANES,
        shared,
        **config,
        kLanes=RANK_SORT_LANES,
    )
    return result


def _item_bytes(builder: ScatterBuilder) -> int:
    return 2 * max(builder.key_bytes, builder.index_bytes)


def _tile_entries(builder: ScatterBuilder) -> int:
    device, threads = builder.device, builder.threads
    is_many = builder.problem.entry_count >= LARGE_TILE_ENTRIES * threads * device.multiprocessors
    room = (device.shared_per_block - counter_bytes(builder)) // (threads * _item_bytes(builder))
    return (
        floor_power_of_two(min(LARGE_TILE_ENTRIES if is_many else SMALL_TILE_ENTRIES, room))
        * threads
    )


def _radix_sort(
    builder: ScatterBuilder,
    result: Sorted,
    spare_keys: int,
    spare_entries: int,
    counts: int,
    totals: int,
) -> None:
    key_bits = max(builder.problem.key_count - 1, 1).bit_length()
    passes = ceil_div(key_bits, builder.threads.bit_length() - 1)
    bits, tile = ceil_div(key_bits, passes), _tile_entries(builder)
    tiles = ceil_div(builder.problem.entry_count, tile)
    if tiles > MAX_BLOCKS:
        raise ValueError(
            f"index has {builder.problem.entry_count} entries, and the GPU sorts at most "
            f"{MAX_BLOCKS * tile}: pass them in several calls with accumulate=True"
        )
    is_scanned = tiles > UNSCANNED_TILES * builder.threads
    keys, config = builder.keys
    # The buffers take turns, such that the last pass fills the result.
    buffers = (result, Sorted(spare_keys, spare_entries))
    for number in range(passes):
        source, target = buffers[(passes - number) % 2], buffers[(passes - number - 1) % 2]
        geometry = [keys, tile, tiles, number * bits, bits, int(is_scanned), counts, totals]
        stages = [
            ("count digits", "RadixCount", tiles, 0),
            ("scan the counts", "RadixScan", 1 << bits, 0),
            ("move", "RadixMove", tiles, counter_bytes(builder) + tile * _item_bytes(builder)),
        ]
        for purpose, name, blocks, shared in stages if is_scanned else stages[::2]:
            builder.launch(
                f"sort, pass {number + 1}: {purpose}",
                ("scatter_sort", name),
                [geometry, source, target],
                blocks,
                None,
                shared,
                **config,
                kDepth=SCAN_DEPTH if name == "RadixScan" else tile // builder.threads,
                kIsFirst=number == 0 and name != "RadixScan",
            )

"""Choose what a thread holds of neighbouring rows, where the class axis is slow in memory."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._layout import floor_power_of_two
from cupyloss._planners.occupancy import roomy, snug_threads
from cupyloss._planners.packing import MISALIGNED, Access
from cupyloss._planners.row_layout import RowLayout

# The rows of a thread. Each takes registers, which only a plain sum and a roomy kernel have.
WIDTH, TIGHT_WIDTH, PACK_BYTES = 4, 2, 8
# The registers of a gradient's batch, by the number of inputs. A roomy kernel has twice these.
WRITING_WORDS = {1: 8, 2: 8, 3: 12}
# Without a gradient, what a batch has of each of several inputs, once it is widened.
READING_BYTES = 32
MIN_DEPTH, MAX_DEPTH = 2, 8
# A gradient gets the roomy kernel if its rows are long enough to hide the waits at their ends.
MIN_ROOMY_COLUMNS = 256
# A gradient that is written as it is read has two batches of so many bytes in registers.
AT_ONCE_BYTES = 32
# Three 32-bit inputs have enough in flight element by element, and no registers for a shift.
MAX_SHIFTED_COLUMN_BYTES = 8
# A shift costs a slab one more pack, so it must have two, or this many if they are of full size.
MIN_SHIFTED_PACKS = 4


class Strand(NamedTuple):
    """A batch is `depth` columns of `width` rows."""

    width: int
    depth: int
    shifts: bool
    """Whether a thread moves its rows back to where their packs are aligned."""
    access: dict[int, Access]
    max_threads: int
    """The block that the kernel is compiled for."""


def choose(layout: RowLayout, *, writes_at_once: bool) -> Strand:
    device, writes = layout.builder.device, bool(layout.outputs)
    if writes_at_once:
        itemsize = layout.itemsize(layout.streams[0])
        width, shifts, access = _widest_packs(layout, min(PACK_BYTES // itemsize, TIGHT_WIDTH))
        depth = min(AT_ONCE_BYTES // (width * itemsize), MAX_DEPTH)
        return Strand(width, depth, shifts, access, device.max_threads)

    # The more rows a thread has, the more of them share each class weight that it reads.
    is_roomy = (
        layout.length >= MIN_ROOMY_COLUMNS if writes else layout.builder.problem.weighs_columns
    )
    most = WIDTH if is_roomy or (layout.reads == 1 and not writes) else TIGHT_WIDTH
    width = min(PACK_BYTES // max(map(layout.itemsize, layout.streams)), most)
    width, shifts, access = _widest_packs(layout, width)
    is_roomy = is_roomy and width > 1

    if writes:
        words = WRITING_WORDS[layout.reads] * (1 + is_roomy)
        depth = floor_power_of_two(words // layout.pack_words(width))
    elif len(layout.builder.inputs) > 1:
        depth = READING_BYTES // (width * layout.builder.problem.real.itemsize)
    else:
        depth = MAX_DEPTH
    depth = min(max(depth, MIN_DEPTH), MAX_DEPTH)
    max_threads = device.max_threads
    if is_roomy:
        max_threads = snug_threads(device) if layout.reads == 1 else roomy(device).max_threads
    return Strand(width, depth, shifts, access, max_threads)


def _access(layout: RowLayout, width: int, *, shifts: bool) -> dict[int, Access]:
    rows, *outer = layout.axes
    aligned = layout.streams[0] if shifts else None
    others = [layout.columns, *outer]
    return {s: layout.pack_access(s, width, rows, others, aligned) for s in layout.streams}


def _widest_packs(layout: RowLayout, width: int) -> tuple[int, bool, dict[int, Access]]:
    """Aligned packs of at most `width`, whether that takes a shift, and the operands' access."""
    if layout.axes[0].length % width == 0:
        access = _access(layout, width, shifts=False)
        if set(access.values()).isdisjoint(MISALIGNED):
            return width, False, access
    if _can_shift(layout, width):
        access = _access(layout, width, shifts=True)
        if access[layout.streams[0]] == Access.VECTOR:
            return width, True, access
    return _widest_packs(layout, width // 2)


def _can_shift(layout: RowLayout, width: int) -> bool:
    """A pack that reaches past its column's rows must stay between the columns beside it."""
    rows, columns = layout.axes[0], layout.columns
    is_full = width * layout.itemsize(layout.streams[0]) == PACK_BYTES
    return (
        not layout.outputs
        and layout.column_bytes <= MAX_SHIFTED_COLUMN_BYTES
        and rows.length >= width * (MIN_SHIFTED_PACKS if is_full else 2)
        and all(abs(columns.strides[s]) >= width * abs(rows.strides[s]) for s in layout.streams)
    )

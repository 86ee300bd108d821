"""Place tiles in shared memory: the host's side of ``kernels_src/core/tile.hip``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cupyloss._core.layout import VECTOR_BYTES, Axis, ceil_div, common_power_of_two, round_up
from cupyloss._plan.builder import Builder
from cupyloss._plan.packing import Access, Words, divisor, scalar_access, slot_mask

MIN_SIDE = 16
"""An axis shorter than this makes tiles too small to pay for their barriers."""
MAX_RANK = 8
"""Of merged axes, beside which the tiles must fit in a kernel's arguments."""
MAX_HALF_CONFLICTS = 4
"""16-bit elements take so many reads that more bank conflicts than this bound a kernel."""

_BANK_BYTES = 4


class TileShape(NamedTuple):
    rows: Axis
    columns: Axis
    outer: Sequence[Axis]
    height: int
    width: int
    room: int
    """How many rows threads may touch in shared memory, whether or not the array has them."""
    threads: int
    lanes: int
    """Neighbouring threads take this many columns, and then go on to the next row."""


class Tiling(NamedTuple):
    access: dict[int, Access]
    geometry: Words
    nbytes: int
    by_rows: int
    """A bit for each slot, set if its tile is copied row by row."""


class _Tile(NamedTuple):
    """The struct `TileGeometry`."""

    is_one_run: int = 0
    run_stride: int = 0
    step: int = 0
    low: int = 0
    high: int = 0
    is_ragged: int = 0
    start: int = 0
    pitch: int = 0
    pieces: Words = divisor(1)
    sweep: int = 1


def fast_axis(axes: Sequence[Axis], slot: int) -> int | None:
    moving = [i for i, axis in enumerate(axes) if axis.strides[slot] and axis.length > 1]
    return min(moving, key=lambda i: abs(axes[i].strides[slot]), default=None)


def is_by_rows(rows: Axis, columns: Axis, slot: int) -> bool:
    """Whether an operand is no faster from row to row than along them."""
    return fast_axis([columns, rows], slot) != 1


def lay_out(
    builder: Builder,
    shape: TileShape,
    read: Sequence[int],
    written: Sequence[int],
    *,
    reuses: bool = True,
) -> Tiling:
    """Give each operand its tile. A result `reuses` that of an input laid out alike."""
    tiles = [_Tile()] * builder.problem.spec.slot_count
    access: dict[int, Access] = {}
    spare: list[tuple[object, int]] = []
    nbytes = 0
    for slot in (*read, *written):
        layout = builder.layouts[slot]
        tiles[slot], access[slot], size = _place(builder, slot, shape, is_read=slot in read)
        # Where an element lies in a tile depends on its address only modulo a vector.
        strides = (axis.strides[slot] for axis in (shape.rows, shape.columns, *shape.outer))
        phases = [step % VECTOR_BYTES for step in (layout.phase, *strides)]
        way = (access[slot], is_by_rows(shape.rows, shape.columns, slot))
        likeness = (layout.dtype.itemsize, way, tiles[slot].pitch, size, phases)
        twin = next((entry for entry in spare if entry[0] == likeness), None)
        if twin and slot in written:
            spare.remove(twin)
            tiles[slot] = tiles[slot]._replace(start=twin[1])
            continue
        if slot in read and reuses:
            spare.append((likeness, nbytes))
        tiles[slot] = tiles[slot]._replace(start=nbytes)
        nbytes += round_up(size, VECTOR_BYTES)
    by_rows = slot_mask(s for s in access if is_by_rows(shape.rows, shape.columns, s))
    return Tiling(access, [tiles[0]._asdict(), *tiles[1:]], nbytes, by_rows)


def no_tiles(builder: Builder) -> Tiling:
    """For a kernel that can use tiles, in a launch where it does not."""
    return Tiling({}, [_Tile()] * builder.problem.spec.slot_count, 0, 0)


def _place(
    builder: Builder, slot: int, shape: TileShape, *, is_read: bool
) -> tuple[_Tile, Access, int]:
    layout, banks = builder.layouts[slot], builder.tuning.shared_banks
    size, by_rows = layout.dtype.itemsize, is_by_rows(shape.rows, shape.columns, slot)
    height, width = min(shape.height, shape.rows.length), min(shape.width, shape.columns.length)
    along, across = (shape.columns, shape.rows) if by_rows else (shape.rows, shape.columns)
    length, runs = (width, height) if by_rows else (height, width)
    step, run_stride = along.strides[slot] if length > 1 else size, across.strides[slot]
    is_vector = step == size and layout.is_aligned

    def conflicts(pitch: int) -> int:
        down, across = (pitch, size) if by_rows else (size, pitch)
        return bank_conflicts(banks, down, across, shape.lanes, size)

    corners = [layout.phase, *(axis.strides[slot] for axis in shape.outer)]
    if length < along.length:
        corners.append(length * step)
    held_runs, run_bytes = (shape.room, length * size) if by_rows else (runs, shape.room * size)
    least, unit = run_bytes, max(size, _BANK_BYTES)
    if is_vector:
        # Misaligned runs begin and end inside vectors, which must not reach into the next run.
        least += (VECTOR_BYTES - size) * _is_misaligned(*corners, run_stride)
        least, unit = least + (run_stride - least) % VECTOR_BYTES, VECTOR_BYTES
    # Padding costs room, which for short runs is worth more than the last conflict.
    pitches = range(least, least + banks * _BANK_BYTES, unit)
    pitch = min(pitches, key=lambda p: (conflicts(p) + 4 * p // run_bytes, p))

    # Memory delivers small gaps anyway, so a load may as well take them in.
    is_dense = 0 <= run_stride - run_bytes <= builder.tuning.sector_bytes * is_read
    is_one_run = is_dense and is_vector and run_bytes == along.length * size
    # One run is so much cheaper to copy that it may have twice the conflicts.
    fewest = conflicts(pitch)
    most = 2 * fewest if size >= _BANK_BYTES else min(2 * fewest, max(fewest, MAX_HALF_CONFLICTS))
    # Copies pass the first cache by, so those of a run that repeats would queue in the second.
    repeats = is_read and is_vector and not run_stride
    is_one_run = repeats or (is_one_run and conflicts(run_stride) <= most)
    if is_one_run:
        corners.append(runs * run_stride if runs < across.length else 0)
        pitch, length = run_stride, length + (runs - 1) * run_stride // size
    else:
        corners.append(run_stride)
    pieces, nbytes = length, run_bytes if repeats else held_runs * pitch
    if is_vector:
        slack = (VECTOR_BYTES - size) * _is_misaligned(*corners)
        pieces, nbytes = ceil_div(length * size + slack, VECTOR_BYTES), nbytes + slack
    period = VECTOR_BYTES // common_power_of_two(run_stride, VECTOR_BYTES)
    tile = _Tile(
        *(int(is_one_run), run_stride, step, *layout.extent),
        is_ragged=int(_is_misaligned(*(layout.phase + end for end in layout.extent))),
        pitch=pitch,
        pieces=divisor(pieces),
        sweep=max(shape.threads // (pieces * period), 1) * period,
    )
    return tile, Access.VECTOR if is_vector else scalar_access(layout), nbytes


def _is_misaligned(*offsets: int) -> bool:
    return any(offset % VECTOR_BYTES for offset in offsets)


def bank_conflicts(banks: int, row_pitch: int, column_pitch: int, lanes: int, size: int) -> int:
    """How many different words of one bank are read by threads that are served together."""
    return _bank_conflicts(banks, int(row_pitch), int(column_pitch), int(lanes), size)


@lru_cache(maxsize=4096)
def _bank_conflicts(banks: int, row_pitch: int, column_pitch: int, lanes: int, size: int) -> int:
    threads = range(banks * _BANK_BYTES // max(size, _BANK_BYTES))
    words = {(t // lanes * row_pitch + t % lanes * column_pitch) // _BANK_BYTES for t in threads}
    return max(Counter(word % banks for word in words).values())

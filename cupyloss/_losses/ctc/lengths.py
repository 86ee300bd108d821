"""What CTC reads from its lengths before a call: where each row of labels begins, if they come in
one run, and how large a lattice the samples need."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from cupyloss._call.arrays import is_dask
from cupyloss._core.blocks import NDArray
from cupyloss._core.dtypes import is_integer
from cupyloss._core.layout import ceil_power_of_two, round_up
from cupyloss._core.operands import Array
from cupyloss._core.rewrite import BOUNDS, Reader

# A cell is one label in one frame: two states in either direction, and an emission.
_CELL_BYTES = 36
# The sizes of a padded lattice that are worth a look at lengths on the host, and a wait.
_WORTH_A_LOOK, _WORTH_A_WAIT = 2**20, 2**27


def rewrite(given: Mapping[str, Any], reader: Reader) -> dict[str, Any]:
    labels, changes = given["labels"], {}
    if is_dask(labels) or is_dask(given["label_lengths"]):
        return {}
    if len(reader.shape("labels", labels)) == 1:
        labels = changes["labels"] = _in_rows(labels, given["label_lengths"], reader)
    if reader.is_on_gpu(given["logits"]) and BOUNDS not in given:
        shape, rows = reader.shape("logits", given["logits"]), reader.shape("labels", labels)
        if len(shape) == 3 and len(rows) == 2:
            changes |= _bounds(given, reader, *shape[:2], rows[1])
    return changes


def _in_rows(labels: Array, lengths: Array, reader: Reader) -> Array:
    lengths, (total,) = reader.read("label_lengths", lengths), reader.shape("labels", labels)
    if lengths.ndim != 1 or not is_integer(lengths.dtype):
        raise ValueError(
            "with labels in one run, label_lengths must hold an integer for each sample"
        )
    if ((lengths < 0) | (lengths > total)).any() or lengths.sum() != total:
        raise IndexError(
            f"label_lengths must not be negative, and must add up to the {total} labels, "
            f"got {lengths.tolist()}"
        )
    lengths = lengths.astype(np.int64)
    positions = (lengths.cumsum() - lengths)[:, None] + np.arange(lengths.max(initial=0))
    return reader.take("labels", labels, np.minimum(positions, total - 1))


def _bounds(
    given: Mapping[str, Any], reader: Reader, frames: int, batch: int, width: int
) -> dict[str, Any]:
    """Bound the labels of any one sample, and the cells of all samples, where that saves memory.

    Either bound may be 0, for none. They are rounded up, since each value has a plan of its own.
    """

    def lengths(name: str, most: int, labels: int) -> NDArray | None:
        value, nbytes = given[name], frames * batch * labels * _CELL_BYTES
        if nbytes < _WORTH_A_LOOK or is_dask(value):
            return None
        if reader.is_on_gpu(value) and not (nbytes >= _WORTH_A_WAIT and reader.may_wait(value)):
            return None
        own = reader.read(name, value)
        if not is_integer(own.dtype) or own.shape not in ((), (1,), (batch,)):
            return None
        # A sample with a length out of range has no lattice.
        own = own.astype(np.int64)
        return np.broadcast_to(np.where((own < 0) | (own > most), 0, own), batch)

    if (labels := lengths("label_lengths", width, width)) is None:
        return {}
    most = max(int(labels.max()), 1)
    longest = min(round_up(most, max(ceil_power_of_two(most) // 8, 8)), width)
    own_frames = lengths("input_lengths", frames, longest)
    used = labels.sum() * frames if own_frames is None else labels @ own_frames
    cells = ceil_power_of_two(max(int(used), 1))
    # Packing the samples takes one more launch.
    bounds = longest * (longest < width), cells * (2 * cells <= frames * batch * longest)
    return {BOUNDS: bounds} if any(bounds) else {}

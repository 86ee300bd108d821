"""RNN-T of a linear layer: two log-probabilities for each cell, and then the lattice over them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from cupyloss._core import options
from cupyloss._core.operands import CLASS_LABELS, Array
from cupyloss._core.spec import Reduction, Shared
from cupyloss._heads.api import head
from cupyloss._heads.chains import Parts, chain
from cupyloss._heads.head import Named, check_broadcast
from cupyloss._heads.library import Library
from cupyloss._heads.losses import LAYER
from cupyloss._heads.spec import Objective
from cupyloss._losses.rnnt import _rnnt_of_pairs
from cupyloss._losses.rnnt.pairs import _blank_and_label
from cupyloss._losses.utterances import TRANSCRIPTS, blank_among, check_rows

# The floats alive at once for each cell: its position, label and weight, its pair of
# log-probabilities in several layouts, their gradients, the lattice, and two for a padded layer.
# In NumPy, the lattice has many arrays of indices.
_CELL_VECTORS, _HOST_CELL_VECTORS = 22, 128


@head(_blank_and_label, {**LAYER, "labels": CLASS_LABELS})
def _linear_rnnt_head(
    hidden: Array,
    linear_weight: Array,
    labels: Array,
    *,
    linear_bias: Array,
    blank: int,
    max_memory: int | None,
    cell_vectors: int,
    **shared: Unpack[Shared],
) -> Objective:
    return Objective({"blank": blank}, chained_vectors=cell_vectors)


def _arrange(library: Library, arrays: Named, given: Mapping[str, Any]) -> Parts:
    shape, weight = tuple(arrays["hidden"].shape), tuple(arrays["linear_weight"].shape)
    if len(shape) != 4 or not shape[2]:
        raise ValueError(f"hidden must have the axes (batch, time, labels + 1, width), got {shape}")
    if len(weight) != 2:
        raise ValueError(f"linear_weight must have shape (vocabulary, width), got {weight}")
    batch, frames, columns, _ = shape
    check_rows("labels", tuple(arrays["labels"].shape), batch)
    xp, t, u = library.xp, library.arange(0, frames)[:, None], library.arange(0, columns)
    blank = blank_among(weight[0], given["blank"])
    ids = xp.full_like(xp.broadcast_to(u, (batch, 1, columns)), blank)
    # Padding and bad labels get the id of some class. The lattice tells them from the others.
    labels = xp.asarray(arrays["labels"][:, :columns], dtype=xp.int64)
    ids[:, 0, : labels.shape[1]] = labels.clip(0, weight[0] - 1)

    def lengths(name: str) -> Array:
        check_broadcast(name, tuple(arrays[name].shape), (batch,))
        return xp.broadcast_to(xp.asarray(arrays[name], dtype=xp.int64), (batch,))[:, None, None]

    own_frames, own_labels = lengths("input_lengths"), lengths("label_lengths")
    # A negative length must make its sample's gradient NaN, as one that is too long does.
    is_inside = (t < own_frames) & (u <= own_labels) | ((own_frames | own_labels) < 0)
    of_head = {
        "labels": xp.broadcast_to(ids, shape[:3]),
        "blank": blank,
        "sample_weight": is_inside,
        "cell_vectors": _HOST_CELL_VECTORS if library.is_host else _CELL_VECTORS,
    }
    return Parts(of_head, {"classes": weight[0]})


@chain(_linear_rnnt_head, _rnnt_of_pairs, {**LAYER, **TRANSCRIPTS}, _arrange)
def linear_rnnt_loss(
    hidden: Array,
    linear_weight: Array,
    labels: Array,
    input_lengths: Array,
    label_lengths: Array,
    *,
    linear_bias: Array = None,
    blank: int = 0,
    reduction: Reduction = "mean",
    max_memory: int | None = None,
    **shared: Unpack[Shared],
) -> None:
    """`rnnt_loss` of the logits ``hidden @ linear_weight.T + linear_bias``.

    The logits are made a block at a time, to fit `max_memory`, and made again for the gradient.
    Padding costs no products, and a call on a GPU waits to learn how many cells are left. The
    gradients are those of `linear_cross_entropy`.

    Parameters
    ----------
    hidden : array of shape (batch, time, labels + 1, width)
        The joiner's hidden states, after their activation.
    linear_weight : array of shape (classes, width)
        As in ``torch.nn.Linear``.
    labels : array of integers
        Of shape (batch, longest), with any padding.
    input_lengths, label_lengths : array of integers
        How many frames, and how many labels, each sample has.
    linear_bias : array of shape (classes,), optional
        It is added to the logits.
    blank : int
        The class that ends a frame. A negative one counts from the end.
    max_memory : int, optional
        The most bytes to use beyond the inputs and the results. By default a call keeps within
        4 GiB where it can, and is never refused.

    Returns
    -------
    array
        The losses, or their 0-d sum or mean, in float32 or wider.

    Examples
    --------
    >>> import cupyloss as cl, numpy as np
    >>> cl.linear_rnnt_loss(np.ones((1, 2, 2, 3)), np.ones((2, 3)), [[1]], [2], [1]).round(4)
    np.float64(1.3863)
    """
    options.integer("blank", blank)

"""Choose the blocks of logits that fit a head's memory. This sees sizes only."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from cupyloss._core.blocks import BLOCK_ELEMENTS
from cupyloss._core.layout import ceil_div, round_up
from cupyloss._core.workspace import ALIGNMENT
from cupyloss._heads import tuning
from cupyloss._heads.tuning import LAUNCH_BYTES, TOKEN_UNIT, VECTOR_WORDS, WORD_UNIT


class Upstream(Enum):
    """When the upstream gradient is known."""

    NOW = auto()
    LATER = auto()
    """In a backward pass, which follows the forward pass that gave the value."""
    LATER_AND_SINGLE = auto()
    """The same, and it is one number."""
    EARLY = auto()
    """In a backward pass that can do nothing but scale the gradients of the forward pass."""


class LayerSizes(NamedTuple):
    width: int
    wants_hidden: bool
    wants_weight: bool
    wants_bias: bool
    holds_sums: bool = False
    """Whether the weight's gradient has the dtype of sums, and so can be added to."""
    holds_product: bool = True
    """Whether one product can be rounded straight into the weight's gradient."""
    copies_weight: bool = False
    gathered_bytes: int = 0
    """For each number of `hidden`, those of the copies that BLAS needs."""
    scattered_bytes: int = 0
    """The same, for its gradient on the way back to the rows of the tokens that count."""
    room: int = 0
    """For each number of the weight, the bytes of its gradient that are free until it is made."""


class Sizes(NamedTuple):
    tokens: int
    """Those that count, or a bound on them."""
    all_tokens: int
    words: int
    layers: tuple[LayerSizes, ...]
    item: int
    """The bytes of a factor of a product."""
    real: int
    """The bytes of a sum."""
    upstream: Upstream = Upstream.NOW
    may_slice: bool = True
    ranks: int = 0
    """How many processes share the vocabulary, if any do."""
    is_host: bool = False
    spent: int = 0
    """The bytes that an adapter has taken for this call already."""
    ids: int = 0
    """How many log-probabilities each token gets."""
    is_unrounded: bool = False
    """Whether the logits are sums, so that their gradient needs a block of its own."""
    is_chained: bool = False
    """Whether a tail takes all results. The vectors of the tokens then count as `spent`."""

    @property
    def must_slice(self) -> bool:
        """A row loss takes whole rows, with one label each."""
        return self.ranks > 0 or self.ids > 1

    @property
    def may_be_early(self) -> bool:
        """Whether the gradients for an upstream of 1 only need scaling to give any others.

        With an upstream for each token that holds for the hidden states alone, row by row.
        """
        is_frozen = not any(x.wants_weight or x.wants_bias for x in self.layers)
        is_by_rows = self.upstream is Upstream.LATER and is_frozen and self.ids <= 1
        return (is_by_rows and not self.is_chained) or self.upstream is Upstream.LATER_AND_SINGLE


class Blocks(NamedTuple):
    """How a call is cut up."""

    tokens: int
    """Those of one chunk."""
    words: int
    """Those of one product."""
    summed_words: int
    """The rows of the weight's gradient that one walk over the chunks adds up."""
    is_sliced: bool = False
    """Whether a block has only the words of one product. A chunk is then walked twice."""
    is_early: bool = False
    """Whether a forward pass makes the gradients, as sums that the backward pass scales."""


class Plan(NamedTuple):
    sizes: Sizes
    blocks: Blocks


class Cost(NamedTuple):
    time: float
    nbytes: int
    scratch: int
    """The bytes of the logits and of the weight's sums, which a workspace may hold."""


def size_class(count: int, bits: int = tuning.CLASS_BITS) -> int:
    """Round up to a number with so many leading `bits`. A plan also serves fewer tokens."""
    return round_up(count, 1 << max(count.bit_length() - bits, 0)) or 1


def summed_rows(sizes: Sizes, blocks: Blocks, layer: LayerSizes) -> int:
    """The rows of sums that the weight's gradient needs beside itself."""
    if not layer.wants_weight or layer.holds_sums or blocks.is_early:
        return 0
    if blocks.tokens < sizes.tokens:
        return blocks.summed_words
    return 0 if layer.holds_product else blocks.words


def lends_room(sizes: Sizes, blocks: Blocks, layer: LayerSizes) -> bool:
    """Whether the gradient of `hidden`, until it is written, can hold the chunk's finite copy."""
    is_one_walk = blocks.is_sliced and blocks.summed_words >= sizes.words and not blocks.is_early
    return is_one_walk and layer.wants_hidden and not layer.gathered_bytes


@lru_cache(maxsize=1024)
def choose(sizes: Sizes, max_memory: int | None) -> Blocks:
    """Of the blocks that fit and are about as quick as any, return those that need least memory."""
    whole = Blocks(sizes.tokens, sizes.words, sizes.words)
    starts = [whole._replace(is_sliced=True)] * sizes.may_slice + [whole] * (not sizes.must_slice)
    starts = [x._replace(is_early=sizes.upstream is Upstream.EARLY) for x in starts]
    limit = _default_memory(sizes) if max_memory is None else max_memory
    if cost(sizes, starts[-1]).nbytes > limit:
        least = min(_least_memory(sizes, start) for start in starts)
        if max_memory is None:
            limit = limit if 2 * least <= limit else least + tuning.LEAST_ROOM
        elif limit < least:
            raise ValueError(
                f"max_memory of {limit} bytes is too small: the least for this call is {least}"
            )
    if sizes.may_be_early:
        starts += [start._replace(is_early=True) for start in starts]

    # Smaller blocks are slower, so the search goes from the largest ones in the order of time.
    queue = sorted((cost(sizes, blocks), blocks) for blocks in starts)
    seen, fitting, deadline = set(starts), [], math.inf
    while queue and queue[0][0].time <= deadline:
        own, blocks = heapq.heappop(queue)
        if own.nbytes <= limit:
            fitting.append((own.nbytes, own.time, blocks))
            deadline = min(deadline, tuning.AS_QUICK * own.time)
        for smaller in set(_smaller(sizes, blocks)) - seen:
            seen.add(smaller)
            heapq.heappush(queue, (cost(sizes, smaller), smaller))
    return min(fitting)[-1]


def _default_memory(sizes: Sizes) -> int:
    """A trained policy is often scored several times before one backward pass, and each call
    leaves a block for it. So it takes little more than float sums of its gradients would."""
    layer = sizes.layers[0]
    is_policy = sizes.ids == 1 and sizes.upstream is Upstream.LATER and not sizes.is_chained
    if not (is_policy and layer.wants_weight):
        return tuning.DEFAULT_MEMORY
    sums = (sizes.words + sizes.tokens) * layer.width * sizes.real
    return min(sizes.spent + sums + tuning.POLICY_ROOM, tuning.DEFAULT_MEMORY)


def _least_memory(sizes: Sizes, start: Blocks) -> int:
    counts, unit = [sizes.tokens], min(sizes.words, WORD_UNIT)
    while counts[-1] > 1:
        counts.append(_next_part(sizes.tokens, counts[-1], TOKEN_UNIT, 1))
    return min(_memory(sizes, Blocks(n, unit, unit, *start[3:]))[0] for n in counts)


def _smaller(sizes: Sizes, blocks: Blocks) -> Iterator[Blocks]:
    """The next smaller blocks, along each side that memory depends on."""
    yield blocks._replace(tokens=_next_part(sizes.tokens, blocks.tokens, TOKEN_UNIT, 1))
    has_sums = any(summed_rows(sizes, blocks, layer) for layer in sizes.layers)
    has_copies = any(layer.copies_weight for layer in sizes.layers)
    if blocks.is_sliced or has_copies or (has_sums and blocks.tokens == sizes.tokens):
        yield blocks._replace(words=_next_part(sizes.words, blocks.words, WORD_UNIT, WORD_UNIT))
    if has_sums and blocks.tokens < sizes.tokens:
        part = _next_part(sizes.words, blocks.summed_words, WORD_UNIT, WORD_UNIT)
        if part >= blocks.words or not blocks.is_sliced:
            yield blocks._replace(summed_words=part)


def _next_part(total: int, size: int, unit: int, least: int) -> int:
    """The size of even parts of `total` that are about a fifth more than those of `size`."""
    count = ceil_div(total, size)
    part = min(ceil_div(total, count + (count // 5 or 1)), size - 1)
    if part >= unit:
        part = min(round_up(part, unit), (size - 1) // unit * unit)
    return min(max(part, least), size)


def cost(sizes: Sizes, blocks: Blocks) -> Cost:
    return Cost(_time(sizes, blocks), *_memory(sizes, blocks))


def _time(sizes: Sizes, blocks: Blocks) -> float:
    tokens, words, item, real = sizes.tokens, sizes.words, sizes.item, sizes.real
    chunks, pieces = ceil_div(tokens, blocks.tokens), ceil_div(words, blocks.words)
    count = chunks * pieces if blocks.is_sliced else chunks
    learns = any(x.wants_hidden or x.wants_weight or x.wants_bias for x in sizes.layers)
    is_late = sizes.upstream is not Upstream.NOW and not blocks.is_early
    is_twice = learns and (blocks.is_sliced or is_late)
    parts = ceil_div(words, blocks.summed_words) if chunks > 1 else 1
    walks = (2 - 1 / parts if blocks.is_sliced else parts) + is_twice
    # How often all logits are made, and how often a loss reads or writes them. The walk for the
    # gradient begins with the block that the walk for the value has left.
    making = walks - is_twice / (count if is_late else pieces)
    touching = (2 * walks - (is_twice or not learns)) * (real if sizes.is_unrounded else item)

    time = (count * walks + blocks.is_sliced * chunks * tuning.SLICE_LAUNCHES) * LAUNCH_BYTES
    for layer in sizes.layers:
        hidden, weight = tokens * layer.width, words * layer.width
        products = making + layer.wants_hidden + layer.wants_weight
        time += products * 2 * tokens * weight / tuning.OPERATIONS_PER_BYTE[item]
        time += touching * tokens * words
        # Unless the weight itself comes in pieces, only its gradient does.
        is_cut = blocks.is_sliced or layer.copies_weight
        cut = products if is_cut else layer.wants_weight
        time += ((chunks - 1) * products + chunks * (pieces - 1) * cut) * LAUNCH_BYTES
        # Each further cut reads the other factor again, and adds to that factor's gradient.
        time += (chunks - 1) * weight * (products * item / 4 + layer.wants_weight * 2 * real)
        time += (pieces - 1) * hidden * (cut * item / 4 + is_cut * layer.wants_hidden * 2 * real)
        if summed_rows(sizes, blocks, layer) or (blocks.is_early and layer.wants_weight):
            time += weight * 2 * real
        if layer.copies_weight and pieces > 1:
            time += (chunks * (making + layer.wants_hidden) - 1) * weight * (item + real)
    return time


def _memory(sizes: Sizes, blocks: Blocks) -> tuple[int, int]:
    """Return all the bytes, and those of the scratch among them."""
    item, real, columns = sizes.item, sizes.real, blocks.words if blocks.is_sliced else sizes.words
    scratch, others = 0, sizes.spent + ceil_div(sizes.tokens, blocks.tokens) * tuning.CHUNK_BYTES
    for layer in sizes.layers:
        chunk, weight = blocks.tokens * layer.width, sizes.words * layer.width
        learns = layer.wants_hidden or layer.wants_weight or layer.wants_bias
        per_logit = real + learns * item if sizes.is_unrounded else item
        logits = blocks.tokens * round_up(columns, WORD_UNIT) * per_logit
        sums = summed_rows(sizes, blocks, layer) * layer.width
        scratch += logits + sums * real + 3 * ALIGNMENT
        if blocks.is_early:
            sums = layer.wants_weight * weight
            others += (sums + layer.wants_hidden * sizes.all_tokens * layer.width) * real
        if sums >= weight and (blocks.is_early or sizes.upstream is Upstream.NOW):
            # The weight's gradient is rounded from its sums once the logits have left its room.
            # In a backward pass they never do, as autograd holds them.
            others -= min(logits, weight * layer.room)
        others += layer.wants_bias * (sizes.words * real + blocks.tokens * item) * VECTOR_WORDS
        # The copy of one piece of the weight lives until that of the next has been made.
        others += layer.copies_weight * min(2 * blocks.words, columns) * layer.width * item
        others += chunk * layer.gathered_bytes
        scattered = real if blocks.is_early and layer.scattered_bytes else layer.scattered_bytes
        to_hidden = layer.wants_hidden * chunk * (real + scattered)
        # The weight's gradient takes a finite copy of the chunk.
        to_weight = (layer.wants_weight and not lends_room(sizes, blocks, layer)) * chunk * item
        others += to_hidden + to_weight if blocks.is_sliced else max(to_hidden, to_weight)

    tile = tuning.HOST_TILE if sizes.is_host else tuning.DEVICE_TILE
    width = max((layer.width for layer in sizes.layers), default=0)
    sides = (blocks.tokens, columns, width)
    tiles = sum(min(a, tile) * min(b, tile) for a, b in combinations(sides, 2))
    if sizes.is_host:
        maths = tuning.HOST_BLOCKS * min(blocks.tokens * columns, 2 * BLOCK_ELEMENTS)
        rounded = min(max(sizes.tokens, sizes.words) * width, 2 * BLOCK_ELEMENTS)
        is_scaled = blocks.is_early or item < real
        numbers = max(maths, 3 * tiles, 3 * is_scaled * rounded) + tuning.HOST_NUMBERS
    else:
        numbers, others = tiles * (item < real), others + tuning.KERNEL_BYTES
    numbers += 2 * sizes.words
    if not sizes.is_chained:
        numbers += sizes.all_tokens * tuning.TOKEN_VECTORS
        numbers += sizes.tokens * (tuning.COUNTED_VECTORS + sizes.ranks * tuning.RANK_VECTORS)
    if blocks.is_sliced:
        numbers += sizes.ids * (sizes.all_tokens + 2 * blocks.tokens) * tuning.ID_VECTORS
    return scratch + others + numbers * real, scratch

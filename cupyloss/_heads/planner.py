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
    """The same, and it is one number. So the forward pass may make gradients, to be scaled."""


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


class Sizes(NamedTuple):
    tokens: int
    """Those that count, or a bound on them."""
    all_tokens: int
    words: int
    layers: tuple[LayerSizes, ...]
    item: int
    """The bytes of a logit."""
    real: int
    """The bytes of a sum."""
    upstream: Upstream = Upstream.NOW
    may_slice: bool = True
    ranks: int = 0
    """How many processes share the vocabulary. If any do, it must be taken in slices."""
    is_host: bool = False
    spent: int = 0
    """The bytes that an adapter has taken for this call already."""


class Blocks(NamedTuple):
    """How a call is cut up."""

    tokens: int
    """Those of one chunk."""
    words: int
    """Those of one product."""
    summed_words: int
    """The rows of the weight's gradient that one walk over the chunks adds up."""
    is_sliced: bool = False
    """Whether a block has only the words of one product. All blocks are then made twice."""
    is_early: bool = False
    """Whether a forward pass makes the gradients."""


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
    if not layer.wants_weight or (layer.holds_sums and not blocks.is_early):
        return 0
    if blocks.is_early or blocks.tokens < sizes.tokens:
        return blocks.summed_words
    return 0 if layer.holds_product else blocks.words


def lends_room(sizes: Sizes, blocks: Blocks, layer: LayerSizes) -> bool:
    """Whether the gradient of `hidden`, until it is written, can hold the chunk's finite copy."""
    is_one_walk = blocks.is_sliced and blocks.summed_words >= sizes.words
    return is_one_walk and layer.wants_hidden and not layer.gathered_bytes


@lru_cache(maxsize=1024)
def choose(sizes: Sizes, max_memory: int | None) -> Blocks:
    """Of the blocks that fit and are about as quick as any, return those that need least memory."""
    whole = Blocks(sizes.tokens, sizes.words, sizes.words)
    starts = [whole._replace(is_sliced=True)] * sizes.may_slice + [whole] * (not sizes.ranks)
    limit = tuning.DEFAULT_MEMORY if max_memory is None else max_memory
    if cost(sizes, starts[-1]).nbytes > limit:
        least = min(_least_memory(sizes, start) for start in starts)
        if max_memory is None:
            limit = max(limit, least + tuning.LEAST_ROOM)
        elif limit < least:
            raise ValueError(
                f"max_memory of {limit} bytes is too small: the least for this call is {least}"
            )
    if sizes.upstream is Upstream.LATER_AND_SINGLE and not sizes.ranks:
        starts.append(whole._replace(is_early=True))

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


def _least_memory(sizes: Sizes, start: Blocks) -> int:
    counts, unit = [sizes.tokens], min(sizes.words, WORD_UNIT)
    while counts[-1] > 1:
        counts.append(_next_part(sizes.tokens, counts[-1], TOKEN_UNIT, 1))
    return min(_memory(sizes, Blocks(n, unit, unit, start.is_sliced))[0] for n in counts)


def _smaller(sizes: Sizes, blocks: Blocks) -> Iterator[Blocks]:
    """The next smaller blocks, along each side that memory depends on."""
    yield blocks._replace(tokens=_next_part(sizes.tokens, blocks.tokens, TOKEN_UNIT, 1))
    has_sums = any(summed_rows(sizes, blocks, layer) for layer in sizes.layers)
    has_copies = any(layer.copies_weight for layer in sizes.layers)
    if blocks.is_sliced or has_copies or (has_sums and blocks.tokens == sizes.tokens):
        yield blocks._replace(words=_next_part(sizes.words, blocks.words, WORD_UNIT, WORD_UNIT))
    if has_sums and blocks.tokens < sizes.tokens and not blocks.is_early:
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
    # How often all logits are made, and how often a loss reads or writes them.
    is_twice = blocks.is_sliced or (sizes.upstream is not Upstream.NOW and not blocks.is_early)
    parts = ceil_div(words, blocks.summed_words) if chunks > 1 else 1
    walks = (2 - 1 / parts if blocks.is_sliced else parts) + (learns and is_twice)
    making, touching = 1 if count == 1 else walks, 2 * walks - (is_twice or not learns)

    time = (count * walks + blocks.is_sliced * tuning.SLICE_LAUNCHES) * LAUNCH_BYTES
    for layer in sizes.layers:
        hidden, weight = tokens * layer.width, words * layer.width
        products = making + layer.wants_hidden + layer.wants_weight
        time += products * 2 * tokens * weight / tuning.OPERATIONS_PER_BYTE[item]
        time += touching * tokens * words * item
        # Unless the weight itself comes in pieces, only its gradient does.
        is_cut = blocks.is_sliced or layer.copies_weight
        cut = products if is_cut else layer.wants_weight
        time += ((chunks - 1) * products + chunks * (pieces - 1) * cut) * LAUNCH_BYTES
        # Each further cut reads the other factor again, and adds to that factor's gradient.
        time += (chunks - 1) * weight * (products * item / 4 + layer.wants_weight * 2 * real)
        time += (pieces - 1) * hidden * (cut * item / 4 + is_cut * layer.wants_hidden * 2 * real)
        if summed_rows(sizes, blocks, layer):
            time += weight * 2 * (real + blocks.is_early * item)
        if layer.copies_weight and pieces > 1:
            time += (chunks * (making + layer.wants_hidden) - 1) * weight * (item + real)
    return time


def _memory(sizes: Sizes, blocks: Blocks) -> tuple[int, int]:
    """Return all the bytes, and those of the scratch among them."""
    item, real, columns = sizes.item, sizes.real, blocks.words if blocks.is_sliced else sizes.words
    scratch, others = 0, sizes.spent + ceil_div(sizes.tokens, blocks.tokens) * tuning.CHUNK_BYTES
    for layer in sizes.layers:
        chunk = blocks.tokens * layer.width
        scratch += blocks.tokens * round_up(columns, WORD_UNIT) * item + 2 * ALIGNMENT
        scratch += summed_rows(sizes, blocks, layer) * layer.width * real
        others += layer.wants_bias * (sizes.words * real + blocks.tokens * item) * VECTOR_WORDS
        # The copy of one piece of the weight lives until that of the next has been made.
        others += layer.copies_weight * min(2 * blocks.words, columns) * layer.width * item
        others += chunk * layer.gathered_bytes
        summed = sizes.tokens * layer.width if blocks.is_early else chunk
        to_hidden = layer.wants_hidden * (summed * real + chunk * layer.scattered_bytes)
        # The weight's gradient takes a finite copy of the chunk.
        to_weight = (layer.wants_weight and not lends_room(sizes, blocks, layer)) * chunk * item
        is_at_once = blocks.is_sliced or blocks.is_early
        others += to_hidden + to_weight if is_at_once else max(to_hidden, to_weight)

    tile = tuning.HOST_TILE if sizes.is_host else tuning.DEVICE_TILE
    sides = (blocks.tokens, columns, max(layer.width for layer in sizes.layers))
    tiles = sum(min(a, tile) * min(b, tile) for a, b in combinations(sides, 2))
    if sizes.is_host:
        maths = tuning.HOST_BLOCKS * min(blocks.tokens * columns, 2 * BLOCK_ELEMENTS)
        numbers = max(maths, 3 * tiles) + tuning.HOST_NUMBERS
    else:
        numbers, others = tiles * (item < real), others + tuning.KERNEL_BYTES
    numbers += sizes.all_tokens * tuning.TOKEN_VECTORS + 2 * sizes.words
    numbers += sizes.tokens * (tuning.COUNTED_VECTORS + sizes.ranks * tuning.RANK_VECTORS)
    return scratch + others + numbers * real, scratch

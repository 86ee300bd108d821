"""Choose the blocks of logits that fit a head's memory. This sees sizes only."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from cupyloss._core.layout import DType, ceil_div, round_up
from cupyloss._core.workspace import ALIGNMENT
from cupyloss._heads.library import host_overhead

WORD_UNIT = 64
"""BLAS is several times as quick on rows of logits that are a multiple of this long."""
BIAS_COLUMNS = 8
"""The bias's gradient is a product with columns of ones, and one alone would be misaligned."""

# Times are in the bytes that memory would move meanwhile. Data-centre cards of both makers do about
# this many operations per byte, by the size of an element, and move this much during a launch.
_OPERATIONS_PER_BYTE = {2: 170, 4: 12, 8: 12}
_LAUNCH_BYTES = 20e6
# Between the two walks over slices, the array library does arithmetic on vectors.
_SLICE_LAUNCHES = 100
_AS_QUICK = 1.02
# Vectors of float32 or int64 that are alive at once, for each token; and a row loss's own scratch.
_TOKEN_BYTES, _KERNEL_BYTES = 160, 2**20
_TOKEN_UNIT = 128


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
    has_real_weight_gradient: bool
    """Whether it has the dtype of the sums, and so can hold them."""
    copied_token_bytes: int
    """For each token, those of the copies of `hidden` that BLAS needs."""
    copies_weight: bool


class Sizes(NamedTuple):
    tokens: int
    """Those that count."""
    all_tokens: int
    words: int
    layers: tuple[LayerSizes, ...]
    storage: DType
    real: DType
    upstream: Upstream
    may_slice: bool
    must_slice: bool
    is_host: bool

    @property
    def wants_gradient(self) -> bool:
        return any(x.wants_hidden or x.wants_weight or x.wants_bias for x in self.layers)


class Plan(NamedTuple):
    tokens: int
    words: int
    """These two are the sides of a block of logits."""
    is_sliced: bool
    """Whether the blocks are slices of the vocabulary, which are walked twice."""
    summed_words: int
    """For chunks of tokens: the rows of the weight's gradient that one walk over them adds up."""
    is_early: bool
    """Whether a forward pass makes the gradients."""
    scratch: int
    """The bytes of the logits and of the sums."""
    nbytes: int
    time: float


def sums_weight(sizes: Sizes, plan: Plan, layer: LayerSizes) -> bool:
    """Whether the gradient of the weight needs a buffer of sums beside itself."""
    is_chunked = not plan.is_sliced and plan.tokens < sizes.tokens
    return layer.wants_weight and (
        plan.is_early or (is_chunked and not layer.has_real_weight_gradient)
    )


@lru_cache(maxsize=256)
def choose(sizes: Sizes, max_memory: int) -> Plan:
    """Of the plans that fit and are about as quick as any, return the smallest."""
    plans = [_measured(sizes, plan) for plan in _candidates(sizes)]
    if not (fitting := [plan for plan in plans if plan.nbytes <= max_memory]):
        raise ValueError(
            f"max_memory of {max_memory} bytes is too small: the least for this call is "
            f"{min(plan.nbytes for plan in plans)}"
        )
    limit = _AS_QUICK * min(plan.time for plan in fitting)
    return min(
        (plan for plan in fitting if plan.time <= limit), key=lambda plan: (plan.nbytes, plan.time)
    )


def _candidates(sizes: Sizes) -> Iterator[Plan]:
    tokens, words = max(sizes.tokens, 1), max(sizes.words, 1)
    for size in _parts(words, WORD_UNIT, WORD_UNIT) if sizes.may_slice else ():
        yield Plan(tokens, size, True, words, False, 0, 0, 0)
    for size in () if sizes.must_slice else _parts(tokens, _TOKEN_UNIT, 1):
        yield Plan(size, words, False, words, False, 0, 0, 0)
        if sizes.upstream is Upstream.LATER_AND_SINGLE:
            yield Plan(size, words, False, words, True, 0, 0, 0)
        # A loss that cannot take slices walks the tokens once for each part of the weight.
        for summed in (
            _parts(words, WORD_UNIT, WORD_UNIT) if size < tokens and not sizes.may_slice else ()
        ):
            yield Plan(size, words, False, summed, False, 0, 0, 0)


def _parts(total: int, unit: int, least: int) -> list[int]:
    """Sizes that share `total` out evenly, from the whole to the `least`, about a fifth apart."""
    sizes, count = [total], 2
    while sizes[-1] > least:
        size = max(ceil_div(total, count), least)
        size = min(round_up(size, unit), total) if size >= unit else size
        sizes += [size] * (size < sizes[-1])
        count += count // 5 or 1
    return sizes


def _measured(sizes: Sizes, plan: Plan) -> Plan:
    tokens, words, item, real = (
        sizes.tokens,
        sizes.words,
        sizes.storage.itemsize,
        sizes.real.itemsize,
    )
    blocks = max(ceil_div(tokens, plan.tokens) * ceil_div(words, plan.words), 1)
    block = plan.tokens * round_up(plan.words, WORD_UNIT)
    # How often all logits are made, and how often a loss reads or writes them.
    is_second_pass = plan.is_sliced or (sizes.upstream is not Upstream.NOW and not plan.is_early)
    walks = ceil_div(max(words, 1), plan.summed_words) + (sizes.wants_gradient and is_second_pass)
    making, touching = (
        1 if blocks == 1 else walks,
        2 * walks - (is_second_pass or not sizes.wants_gradient),
    )

    scratch = others = at_ends = 0
    time = (blocks * walks + plan.is_sliced * _SLICE_LAUNCHES) * _LAUNCH_BYTES
    for layer in sizes.layers:
        hidden, weight = tokens * layer.width, words * layer.width
        products = making + layer.wants_hidden + layer.wants_weight
        time += (
            products * 2 * tokens * weight / _OPERATIONS_PER_BYTE[item]
            + touching * tokens * words * item
        )
        # Each further block reads one factor again, and adds to one gradient.
        shared, is_summed = (
            (hidden, layer.wants_hidden) if plan.is_sliced else (weight, layer.wants_weight)
        )
        time += (blocks - 1) * (
            products * (_LAUNCH_BYTES + shared * item / 4) + is_summed * 2 * shared * real
        )
        scratch += block * item + layer.wants_hidden * hidden * real + 3 * ALIGNMENT
        if sums_weight(sizes, plan, layer):
            scratch += plan.summed_words * layer.width * real
            time += weight * (2 * real)
        others += layer.wants_bias * (words * real + plan.tokens * item) * BIAS_COLUMNS
        others += layer.copies_weight * plan.words * layer.width * item
        others += bool(layer.copied_token_bytes) * hidden * item
        # Before and after the walk, rows of `hidden` or of its gradient are on their way.
        at_ends = max(at_ends, tokens * layer.copied_token_bytes - hidden * item)
    width = max(layer.width for layer in sizes.layers)
    own = host_overhead(plan.tokens, plan.words, width) * real if sizes.is_host else _KERNEL_BYTES
    others += own + sizes.all_tokens * _TOKEN_BYTES * real // 4 + words * real * 2
    return plan._replace(scratch=scratch, nbytes=scratch + others + at_ends, time=time)

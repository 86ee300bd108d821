"""The heads' planner, on the sizes of real models. No test here depends on a tuned number."""

from itertools import product

import pytest

from cupyloss._heads import planner
from cupyloss._heads.planner import Blocks, LayerSizes, Sizes, Upstream

PLAIN = LayerSizes(4096, True, True, False)
MASKED = PLAIN._replace(gathered_bytes=2, scattered_bytes=2)
AUTOCAST = MASKED._replace(holds_sums=True, copies_weight=True, gathered_bytes=6, scattered_bytes=4)
TEACHER = AUTOCAST._replace(width=5376, wants_hidden=False, wants_weight=False)


def sizes(tokens, *layers, words=128_256, upstream=Upstream.LATER_AND_SINGLE):
    return Sizes(tokens, tokens, words, layers, 2, 4, upstream, may_slice=len(layers) == 1)


def cost(own, limit):
    return planner.cost(own, planner.choose(own, limit))


@pytest.mark.parametrize(
    "own",
    [
        sizes(262_144, MASKED),
        sizes(131_072, AUTOCAST),
        sizes(2**20, MASKED._replace(width=16_384), words=262_144, upstream=Upstream.LATER),
        sizes(4096, AUTOCAST._replace(width=5376), TEACHER, words=262_144),
    ],
    ids=["ignored labels", "autocast", "wide", "distillation"],
)
def test_long_contexts_and_large_weights_fit_the_default_and_a_smaller_limit(own):
    assert cost(own, None).nbytes <= 2**32
    assert cost(own, 2**29).nbytes <= 2**29


def test_the_default_gives_way_where_the_same_number_would_raise():
    own = sizes(2**26, PLAIN._replace(width=64), words=1000)
    with pytest.raises(ValueError, match="max_memory of 4294967296 bytes is too small"):
        planner.choose(own, 2**32)
    assert planner.choose(own, None).tokens > 1000


@pytest.mark.parametrize("limit", [2**27, 2**30, 2**32])
def test_no_plain_cut_that_fits_is_much_quicker(limit):
    own = sizes(8192, PLAIN)
    halves = ([total >> n for n in range(7)] for total in (own.tokens, own.words, own.words))
    cuts = [Blocks(*x) for x in product(*halves, (False, True))]
    costs = [planner.cost(own, x) for x in cuts if x.words <= x.summed_words or not x.is_sliced]
    assert cost(own, limit).time <= 1.1 * min(x.time for x in costs if x.nbytes <= limit)


def test_the_room_of_a_gradient_that_is_rounded_last_holds_logits():
    own = sizes(32_768, PLAIN, upstream=Upstream.NOW)
    roomy, blocks = own._replace(layers=(PLAIN._replace(room=2),)), Blocks(4096, 128_256, 128_256)
    saved = planner.cost(own, blocks).nbytes - planner.cost(roomy, blocks).nbytes
    assert saved == 128_256 * 4096 * 2


def test_a_trained_policy_takes_about_the_memory_of_its_gradients_sums():
    own = sizes(24_576, PLAIN, upstream=Upstream.LATER)._replace(ids=1)
    assert cost(own, None).nbytes <= 1.1 * 4 * 4096 * (24_576 + 128_256)


def test_neighbouring_token_counts_share_a_plan():
    classes = {count: planner.size_class(count) for count in range(1, 5000)}
    assert all(count <= own <= 1.25 * count for count, own in classes.items())
    assert len({classes[count] for count in range(500, 4000)}) < 50

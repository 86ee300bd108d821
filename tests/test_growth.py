"""Workspace grows in proportion to the data and launches hardly do, up to the sort's limit."""

import numpy as np
import pytest

import cupyloss as cl
from cupyloss._plan.stages.fold import MAX_PARTS
from tests.arrays import BF16, F32
from tests.compilers.recorder import Recorder
from tests.compilers.targets import CARDS

pytestmark = pytest.mark.emulator


def focal(new, rows):
    return cl.sigmoid_focal_loss, [new((rows, 400), BF16)] * 2


def cross_entropy(new, rows):
    return cl.sparse_softmax_cross_entropy, [new((rows, 32_000), BF16), new((rows,), np.int64)]


def multi_margin(new, rows):
    return cl.multi_margin_loss, [new((30 * rows, 24), F32), new((30 * rows,), np.int64)]


def triplet(new, rows):
    return cl.triplet_margin_loss, [new((rows, 512), BF16)] * 3


def getitem(new, rows):
    return cl.getitem_backward, [new((30 * rows, 64), F32), (rows, 64), new((30 * rows,), np.int64)]


def cost(make, rows, card):
    recorder = Recorder(CARDS[card])
    with recorder.registered():
        function, arguments = make(recorder.array_type, rows)
        options = {} if function is cl.getitem_backward else {"reduction": "mean"}
        getattr(function, "value_and_grad", function)(*arguments, **options)
        return function.workspace_size(*arguments, **options), len(recorder.runtime.launched)


@pytest.mark.parametrize("card", ["gfx942", "sm_90"])
@pytest.mark.parametrize("make", [focal, cross_entropy, multi_margin, triplet, getitem])
def test_ten_times_the_size(make, card):
    (nbytes, launches), (more_bytes, more_launches) = (
        cost(make, rows, card) for rows in (65_536, 655_360)
    )
    # Longer keys may give the sort more digits to count.
    assert 0 < more_bytes <= (10.5 if make is getitem else 10.1) * nbytes
    # Longer keys may take the sort one more pass of three launches, and the sums one more level.
    assert 0 < more_launches <= launches + (4 if make is getitem else 0)


@pytest.mark.parametrize("card", ["gfx942", "sm_90"])
@pytest.mark.parametrize(
    ("positives", "negatives", "takes_states"),
    [((24, 1), (24, 1500), True), ((24, 1500), (1, 1500), False)],
    ids=["all-summed", "beside-a-fold"],
)
def test_few_long_groups_fit_the_workspace(card, positives, negatives, takes_states):
    """Their partial sums may take the place of the rows' states, unless a fold needs those."""
    recorder, loss = Recorder(CARDS[card]), cl.triplet_margin_loss
    with recorder.registered():
        inputs = [recorder.array_type((*x, 1024), F32) for x in ((24, 1), positives, negatives)]
        loss.value_and_grad(*inputs)
        nbytes = loss.workspace_size(*inputs)
    (plan,) = recorder.runtime.plans
    assert plan.workspace.caller_nbytes <= nbytes
    assert (plan.workspace.regions["partials"].nbytes > MAX_PARTS * F32.itemsize) == takes_states


@pytest.mark.parametrize("card", CARDS)
def test_more_indices_than_the_sort_takes_are_refused_before_any_launch(card):
    recorder = Recorder(CARDS[card])

    def call(count):
        rows, index = (recorder.array_type((count,), dtype) for dtype in (F32, np.int64))
        cl.getitem_backward(rows, (4_000_000,), index)

    with recorder.registered():
        with pytest.raises(ValueError, match=r"index has 4294967297 entries.*accumulate=True"):
            call(2**32 + 1)
        assert not recorder.runtime.launched
        call(2**32)
        assert recorder.runtime.launched

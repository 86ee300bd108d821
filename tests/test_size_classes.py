"""A size that is filled in from a recording launches just what a plan of its own would."""

import math
import random
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import cupyloss as cl
from cupyloss._call import classes
from cupyloss._call.cache import PLANS, SHORTCUTS
from cupyloss._call.classes import BySize
from cupyloss._core.layout import Layout, ceil_div, ceil_power_of_two, round_up
from cupyloss._gpu.runtime import RUNTIMES
from tests.arrays import BF16, F32
from tests.backends import forget_plans
from tests.cases import CASES
from tests.compilers.recorder import plans_of
from tests.compilers.targets import CARDS
from tests.emulator import EmulatedRuntime
from tests.emulator.driver import Driver

I64 = np.dtype(np.int64)


class Blank:
    """An array with an address and no memory."""

    def __init__(self, shape, dtype, memory=None, strides=None):
        self.shape, self.dtype, self.ndim = tuple(shape), np.dtype(dtype), len(shape)
        self.size, self.data = math.prod(shape), memory or SimpleNamespace(ptr=2**40, device_id=0)
        steps = [self.dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(self.ndim)]
        self.strides = strides or tuple(steps)

    def transpose(self, *order):
        shape, strides = (tuple(x[i] for i in order) for x in (self.shape, self.strides))
        return Blank(shape, self.dtype, self.data, strides)

    def at(self, address):
        return Blank(
            self.shape, self.dtype, SimpleNamespace(ptr=address, device_id=0), self.strides
        )


class Log(EmulatedRuntime):
    """It notes each launch, allocation and plan, and compiles nothing."""

    def __init__(self, device):
        super().__init__(Driver(device, reverse=False))
        self.array_type, self.events, self.plans = Blank, [], 0
        self._alloc = self.scratch = lambda nbytes: self._note(nbytes) or Blank((), F32).data
        self._launch = lambda *launch: self._note(launch) or self.current_stream()

    def _note(self, event):
        self.events.append(event)

    def _compile(self, kernel, device):
        return SimpleNamespace(ptr=kernel)

    def load(self, plan):
        self.plans += 1
        return super().load(plan)


@contextmanager
def logging(card):
    forget_plans()
    with patch.dict(RUNTIMES, {Blank: (log := Log(CARDS[card]))}):
        yield log
    forget_plans()


def tokens(n, classes=32_000, **options):
    loss, options = cl.sparse_softmax_cross_entropy, {"reduction": "mean", **options}
    return loss.value_and_grad(
        Blank((n, classes), BF16), Blank((n,), I64), ignore_index=-1, **options
    )


def images(loss, draw, *, last=False, **options):
    batch, height, width = draw(2, 8), draw(200, 600), draw(200, 600)
    logits = Blank((batch, 21, height, width), BF16)
    if last:
        logits = Blank((batch, height, width, 21), BF16).transpose(0, 3, 1, 2)
    labels = Blank((batch, height, width), I64)
    return loss.value_and_grad(logits, labels, axis=1, reduction="mean", **options)


def pair(loss, shape, dtype=F32, **options):
    return loss.value_and_grad(Blank(shape, dtype), Blank(shape, dtype), **options)


def speech(draw):
    frames, batch, longest = draw(200, 900), draw(8, 32), draw(20, 100)
    logits, lengths = Blank((frames, batch, 32), F32), [Blank((batch,), I64) for _ in range(2)]
    return cl.ctc_loss.value_and_grad(logits, Blank((batch, longest), I64), *lengths)


def transducer(draw):
    frames, batch, longest = draw(200, 900), draw(8, 32), draw(20, 100)
    logits, lengths = Blank((batch, frames, longest + 1, 1025), BF16), Blank((batch,), I64)
    return cl.rnnt_loss.value_and_grad(logits, Blank((batch, longest), I64), lengths, lengths)


def embedding(n, rows=50_000, width=768):
    rows, index, shape = Blank((n, width), F32), Blank((n,), I64), (rows, width)
    return cl.getitem_backward(rows, shape, index, check=False)


def window(draw):
    batch, time, n = draw(2, 40), draw(100, 900), draw(1, 90)
    index = np.s_[:, draw(0, 9) : -draw(1, 9), draw(0, 9)]
    cl.getitem_backward(Blank((), F32), (batch, time, 10), index)
    index = np.s_[:, Blank((n,), I64)]
    return cl.getitem_backward(Blank((batch, n, 64), F32), (batch, time, 64), index, check=False)


def in_place(n):
    logits, labels = Blank((n, 1000), F32), Blank((n,), I64).at(2**50)
    out, workspace = (None, logits), Blank((2**28,), np.uint8).at(2**45)
    return cl.sparse_softmax_cross_entropy.value_and_grad(
        logits, labels, out=out, workspace=workspace
    )


def negatives(batch, count):
    anchor, positive, negative = (Blank((batch, n, 256), BF16) for n in (1, 1, count))
    return cl.triplet_margin_loss.value_and_grad(anchor, positive, negative)


@cl.row_loss
def listwise(scores, relevances):
    return (relevances * (cl.logsumexp(scores) - scores)).sum()


JOBS = {
    "a formula of two sweeps": lambda d: pair(listwise, (d(100, 9000), d(20, 400))),
    "tokens": lambda draw: tokens(draw(1000, 8000)),
    "few tokens": lambda draw: tokens(draw(0, 300), 128_256),
    "a classifier": lambda draw: tokens(draw(1, 512), 10),
    "images": lambda draw: images(cl.sparse_softmax_cross_entropy, draw),
    "images, channels last": lambda draw: images(cl.sparse_softmax_cross_entropy, draw, last=True),
    "dice": lambda draw: images(cl.dice_loss, draw),
    "ssim": lambda draw: pair(
        cl.ssim_loss, (draw(1, 8), 3, draw(200, 1100), draw(200, 2000)), data_range=1
    ),
    "dice, channels last": lambda draw: images(cl.dice_loss, draw, last=True),
    "classes before time": lambda draw: cl.sparse_softmax_cross_entropy.value_and_grad(
        Blank((8, 32_000, time := draw(400, 600)), BF16), Blank((8, time), I64), axis=1
    ),
    "boxes": lambda draw: pair(cl.smooth_l1_loss, (draw(1, 5000), 4), reduction="sum"),
    "giou": lambda draw: pair(cl.generalized_box_iou_loss, (draw(100, 5000), 4), reduction="sum"),
    "anchors": lambda draw: pair(cl.sigmoid_focal_loss, (2, draw(9000, 90_000), 80), BF16),
    "distillation": lambda draw: pair(cl.softmax_js_div, (4, draw(100, 900), 50_257), BF16),
    "a broadcast": lambda draw: cl.mse_loss.value_and_grad(
        Blank((draw(100, 9000), 24), F32), Blank((24,), F32), wrt=("predictions", "targets")
    ),
    "negatives": lambda draw: negatives(draw(16, 512), 50),
    "speech": speech,
    "a transducer": transducer,
    "an embedding": lambda draw: embedding(draw(1000, 30_000)),
    "a graph": lambda draw: embedding(draw(500_000, 2_000_000), draw(50_000, 90_000), 3),
    "a histogram": lambda draw: embedding(draw(500_000, 2_000_000), 1000, 1),
    "a window": window,
    "in place": lambda draw: in_place(draw(500, 5000)),
}
STEPS = 150


def layouts(result):
    if isinstance(result, tuple):
        return list(map(layouts, result))
    return result.shape, result.strides, result.dtype


def run_steps(job, card, steps):
    draw = random.Random(0).randint
    with logging(card) as log:
        for _ in range(steps):
            log.events.append(layouts(JOBS[job](draw)))
    return log


@pytest.mark.parametrize("card", ["gfx942", "sm_90"])
@pytest.mark.parametrize("job", JOBS)
def test_a_recording_launches_what_a_plan_would(job, card):
    recorded = run_steps(job, card, 50)
    with patch.object(classes, "DIRECT_SIZES", math.inf):
        direct = run_steps(job, card, 50)
    assert recorded.events == direct.events
    assert recorded.plans < direct.plans


@pytest.mark.parametrize("job", JOBS)
def test_most_new_sizes_need_no_plan(job):
    assert run_steps(job, "sm_90", STEPS).plans < STEPS / 3


def stretched(sizes, arrays, draw):
    """Other lengths, with equal ones still equal, and each array dense in its old order."""
    new = {n: max(n + draw(-2, 2) * 2 ** draw(0, 4), 2) for part in sizes for n in part if n > 1}
    head, tail = sizes[: -2 * len(arrays)], sizes[-2 * len(arrays) :]
    sizes = [tuple(new.get(n, n) for n in part) for part in head]
    for (_, dtype, *_), shape, strides in zip(arrays, tail[::2], tail[1::2], strict=True):
        sizes += Layout.dense(tuple(new.get(n, n) for n in shape), dtype, strides)[:2]
    return tuple(sizes)


def outcome(prepare, sizes):
    try:
        call, *rest = prepare(sizes)
    except (ValueError, IndexError) as error:
        return str(error)
    return call.program.steps, call.workspace_nbytes, rest


@pytest.mark.emulator
@pytest.mark.parametrize("wave", [32, 64])
def test_every_strategy_can_be_recorded_with_all_its_numbers_changing(wave):
    draw = random.Random(wave).randint
    for case in (case for case in CASES if case.wave == wave):
        forget_plans()
        plans_of(case)
        for calls in [x for x in PLANS.values() if hasattr(x, "prepared") and x.prepared]:
            log, sizes = Log(calls.library.runtime.device(0)), next(iter(calls.prepared))
            library = calls.library._replace(runtime=log, allocation=log.allocation)
            fresh = type(calls)(calls.form, calls.kinds, library)
            fresh.prepared._varying.update(range(1000))
            with patch.object(classes, "DIRECT_SIZES", 0):
                for own in (sizes, *(stretched(sizes, calls.kinds, draw) for _ in range(2))):
                    replayed = outcome(fresh.prepared.__getitem__, own)
                    assert replayed == outcome(fresh._prepare, own), (case.id, own)


def test_numbers_that_change_need_no_plan_and_fill_no_cache():
    with logging("sm_90") as log:
        for step in range(1, 200):
            tokens(64, label_smoothing=0.1 / step, divisor=step, sample_weight=np.float32(step))
        assert log.plans == len(PLANS) == len(SHORTCUTS) == 1
        assert len({event[1] for event in log.events if isinstance(event, tuple)}) == 199


def test_a_number_that_changes_is_checked_and_may_choose_another_kernel(backend):
    logits, labels = backend.asarray(np.array([[0.0, 2.0]])), backend.asarray(np.array([0]))
    for temperature in (2.0, 1.0, 0.5, 1.0, 2.0):
        loss = cl.sparse_softmax_cross_entropy(logits, labels, temperature=temperature)
        assert backend.asnumpy(loss) == pytest.approx(np.logaddexp(0, 2 / temperature))
    with pytest.raises(ValueError, match="temperature must be above 0"):
        cl.sparse_softmax_cross_entropy(logits, labels, temperature=-1.0)


def test_sizes_that_change_give_the_bits_of_a_first_call(backend):
    generator = np.random.default_rng(0)
    logits, labels = generator.normal(size=(90, 24)).astype(F32), generator.integers(0, 24, 90)

    def results(n):
        x, y = backend.asarray(logits[:n]), backend.asarray(labels[:n])
        both = cl.sparse_softmax_cross_entropy.value_and_grad(
            x, y, reduction="mean", ignore_index=3
        )
        return [backend.asnumpy(z).tobytes() for z in (*both, cl.getitem_backward(x, (n, 24), y))]

    sizes = range(30, 90, 7)
    for n, after_others in zip(sizes, list(map(results, sizes)), strict=True):
        forget_plans()
        assert results(n) == after_others


def test_a_mistake_in_a_new_size_is_named_with_its_numbers():
    for n in range(1, 6):
        cl.mse_loss(np.ones((n, 3)), np.ones((n, 3)))
    with pytest.raises(ValueError, match=r"\(7, 3\).*\(6, 3\)"):
        cl.mse_loss(np.ones((7, 3)), np.ones((6, 3)))


def arithmetic(sizes):
    """All that a planner may do with a length."""
    ((a, b), (c,)) = sizes
    tasks = ceil_div(a * b - 3, 7) if a != c else abs(b - a) // max(c % 5, 1)
    return {
        "bits": (
            divmod(a, 4),
            divmod(90, b + 1),
            a >> 2,
            1000 >> c % 4,
            (b % 5) ** 2,
            2 ** (a % 3),
        ),
        "blocks": [min(tasks, 40), round_up(3 * c + 1, 4), ceil_power_of_two(a), (a & -a) | 2],
        "shares": (a / 3 + 0.1 < b * 0.7, 100 // (c + 1), (6 * b + 5) % 3, -a // -4, 8 % (b + 1)),
        "fixed": (len(range(c // 20)), f"{a // 25}", a.bit_count() > 2, (2 * a + 3) // 2 >= b << 1),
    }


def test_a_replay_follows_any_arithmetic():
    by_size, draw = BySize(arithmetic), random.Random(1).randint
    for _ in range(3000):
        sizes = ((draw(0, 60), draw(0, 60)), (draw(0, 60),))
        assert by_size[sizes] == arithmetic(sizes)


def test_a_symbol_that_escapes_is_an_error_and_no_stale_number():
    by_size = BySize(lambda sizes: (lambda: sizes[0][0] > 2,))
    *_, (escaped,) = (by_size[((n,),)] for n in range(3))
    with pytest.raises(RuntimeError, match="outlived"):
        escaped()

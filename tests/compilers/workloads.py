"""Calls of real size, which the table of cases is too small for. Their arrays have no memory."""

from functools import partial

import numpy as np

import cupyloss as cl
from cupyloss._core.layout import Layout
from cupyloss._core.scatter import FIRST_INDEX, SOURCE, ScatterProblem
from cupyloss._core.selection import ONE_ARRAY
from cupyloss._losses import head_steps, rnnt, two_sides, vocabulary_slice
from cupyloss._losses.dice import blockwise
from cupyloss._losses.rnnt.pairs import _blank_and_label
from cupyloss._plan.scatter import sparse
from tests.arrays import BF16, F16, F32
from tests.losses import LOSSES
from tests.operators import REPRESENTATIVES
from tests.optional import library
from tests.problems import FUSED

WORKLOADS = {}
"""By name, functions that make their calls on a backend."""


def _both_passes(loss, *inputs, **options):
    loss(*inputs, **options)
    loss.value_and_grad(*inputs, **options)


def _focal(shape, dtype, backend):
    new = backend.array_type
    _both_passes(cl.sigmoid_focal_loss, new(shape, dtype), new(shape, dtype), reduction="mean")


def _classes(loss, shape, dtype, backend):
    scores, labels = (
        backend.array_type(shape, dtype),
        backend.array_type(shape[:1] + shape[2:], np.int64),
    )
    _both_passes(loss, scores, labels, axis=1)


def _triplet(shape, dtype, backend):
    inputs = (backend.array_type(shape, dtype) for _ in range(3))
    _both_passes(cl.triplet_margin_loss, *inputs, axis=1)


def _distillation(shape, dtype, backend):
    cl.softmax_kl_div.value_and_grad(*(backend.array_type(shape, dtype) for _ in range(2)))


def _negatives(shape, dtype, backend):
    anchor, positive = (backend.array_type((shape[0], 1, shape[2]), dtype) for _ in range(2))
    _both_passes(cl.triplet_margin_loss, anchor, positive, backend.array_type(shape, dtype))


def _embedding(shape, dtype, backend):
    lookups, rows, width = shape
    new = backend.array_type
    cl.getitem_backward(new((lookups, width), dtype), (rows, width), new((lookups,), np.int64))


def sparse_plan(shape, dtype, device):
    lookups, rows, width = shape
    index = Layout.dense((lookups,), np.dtype(np.int64))
    given = {SOURCE: Layout.dense((lookups, width), dtype), FIRST_INDEX: index}
    return sparse.plan(ScatterProblem((rows, width), ONE_ARRAY, False, True, given), device)


def _sparse(shape, dtype, backend):
    """The call itself would read counts that no kernel has written."""
    backend.runtime.load(sparse_plan(shape, dtype, backend.device))(bytes(32))


def _last_axis(shape, dtype, backend):
    rows, lookups, length = shape
    new = backend.array_type
    index = (..., new((lookups,), np.int64))
    cl.getitem_backward(new((rows, lookups), dtype), (rows, length), index)


def _dice(shape, dtype, backend):
    axis = 1 if shape[1] < shape[-1] else -1
    labels = backend.array_type(tuple(map(int, np.delete(shape, axis))), np.int64)
    _both_passes(cl.dice_loss, backend.array_type(shape, dtype), labels, axis=axis)


def _ssim(shape, dtype, backend, **options):
    images, targets = backend.array_type(shape, dtype), backend.array_type(shape, np.uint8)
    cl.ssim_loss.value_and_grad(images, targets, data_range=255, **options)


def _ctc(shape, dtype, backend):
    labels, lengths = (backend.array_type(own, np.int64) for own in ((shape[1], 100), shape[1:2]))
    cl.ctc_loss.value_and_grad(backend.array_type(shape, dtype), labels, lengths, lengths)


def _packed_ctc(backend):
    logits, labels = backend.array_type((500, 32, 1024), F32), np.ones((32, 100), np.int64)
    lengths = np.array([100] + 31 * [5])
    cl.ctc_loss.value_and_grad(logits, labels, 5 * lengths, lengths)


def _rnnt(shape, dtype, backend):
    labels = backend.array_type((shape[0], shape[2] - 1), np.int32)
    lengths = backend.array_type(shape[:1], np.int32)
    cl.rnnt_loss.value_and_grad(backend.array_type(shape, dtype), labels, lengths, lengths)


def _paired_rnnt(backend):
    new = backend.array_type
    texts = new((8, 100), np.int32), new((8,), np.int32), new((8,), np.int32)
    pairs = new((8, 400, 101, 2), F32)
    rnnt._rnnt_of_pairs.value_and_grad(pairs, *texts, classes=500, blank=-1, reduction="none")
    logits, labels = new((50_000, 1024), F16), new((50_000,), np.int64)
    _blank_and_label.backward((1.0, 1.0), logits, labels, blank=0)


def _slices(backend):
    logits, vector = backend.array_type((8192, 4096), BF16), backend.array_type((8192,), F32)
    sums = vocabulary_slice._slice_sums(logits, *[vector] * 6, first=0, which=0)
    vocabulary_slice._slice_gradient.backward(1.0, logits, *sums, vector, vector, first=0, which=0)
    two_sides._two_sided_js_div.value_and_grad(logits, logits, softcap=30, teacher_scale=0.5)
    head_steps._highest(logits)


def _capped(backend):
    logits, labels = backend.array_type((64, 1000), BF16), backend.array_type((64,), np.int64)
    cl.sparse_softmax_cross_entropy.value_and_grad(logits, labels, softcap=30, z_loss=1e-4)


def _dice_ratio(backend):
    blockwise._dice_ratio.value_and_grad(
        *(backend.array_type((8, 19), F32) for _ in range(2)), 1.0, "mean"
    )


def _drop_in(backend):
    """The functors and domains that only the drop-in for PyTorch uses."""
    twins, x = library("cupyloss.torch._lenient"), backend.array_type((64, 4), BF16)
    twins.binary_cross_entropy.value_and_grad(x, x)
    twins.sigmoid_focal_loss[True].value_and_grad(x, x, gamma=3)
    twins.hinge_embedding_loss[False].value_and_grad(x, x)
    twins.cosine_embedding_loss[True].value_and_grad(x, x, backend.array_type((64,), BF16))
    twins.BOX_LOSSES["complete"].value_and_grad(x, x, box_format="cxcywh")


def _formulas(backend):
    """Between them they have every accumulator, and the functions that are written out."""
    x, labels = backend.array_type((512, 200), F32), backend.array_type((512,), np.int64)
    special = library("scipy.special")
    every = cl.elementwise_loss(
        lambda x, t: np.maximum(special.gammaln(x) / abs(t), special.log_ndtr(x**t))
    )
    every.grad_and_hessian(*(backend.array_type((1,), F32) for _ in range(2)))

    @cl.row_loss
    def sums(x, labels):
        return cl.logsumexp(x / x.max()) - (x - x.mean()).min() * x[labels]

    sums.value_and_grad(x, labels)


def _products(backend):
    x, labels = backend.array_type((64, 1000), BF16), backend.array_type((64,), np.int64)
    cl.sparse_softmax_cross_entropy.hvp(x, x, labels, softcap=30, z_loss=1e-4)
    cl.softmax_cross_entropy.hvp(x, x, x)


def _defaults(loss, backend):
    loss.draw((3, 32_768), BF16).on(backend).call(FUSED)


def _add(name, run, *problems):
    for shape, dtype in problems:
        WORKLOADS[f"{name}-{dtype}-{'x'.join(map(str, shape))}"] = partial(run, shape, dtype)


# The last of each has more than 2**32 elements, which a grid on AMD cannot have threads.
_add("focal", _focal, ((25_000_000,), BF16), ((25_000_000,), F32), ((2**35,), F16))
_add(
    "cross-entropy",
    partial(_classes, cl.sparse_softmax_cross_entropy),
    ((8192, 131_072), BF16),
    ((4096, 50_257), BF16),
    ((2048, 262_144), BF16),
    ((65_536, 1000), F32),
    ((16, 23, 512, 512), BF16),
    ((8, 150, 256, 256), F32),
    ((64, 1000, 777), BF16),
    ((200_000, 21, 25), BF16),
    ((1, 2**33), F16),
)
_add(
    "multi-margin",
    partial(_classes, cl.multi_margin_loss),
    ((2_000_000, 24), F32),
    ((4096, 32_768), F16),
    ((2**33, 2), F16),
)
_add(
    "triplet",
    _triplet,
    ((262_144, 128), F32),
    ((65_536, 768), BF16),
    ((2048, 32_768), BF16),
    ((2**25, 1024), F16),
)
_add("distillation", _distillation, ((65_536, 1001), BF16))
_add("negatives", _negatives, ((4096, 20, 768), BF16), ((4096, 20, 251), F32))
_add(
    "getitem",
    _embedding,
    ((65_536, 50_257, 768), BF16),
    ((1_000_000, 500_000, 64), BF16),
    ((1_000_000, 500_000, 33), F32),
    ((10_000_000, 1_000_000, 1), F32),
    ((10_000_000, 1_000_000, 4), F32),
    ((10_000_000, 1000, 1), F32),
    ((2**26, 2**26, 256), F16),
)
_add("sparse", _sparse, ((1_000_000, 500_000, 64), BF16))
_add("last-axis", _last_axis, ((1024, 65_536, 16_384), BF16))
_add("dice", _dice, ((8, 19, 512, 1024), BF16), ((8, 512, 1024, 19), F32))
_add("dice-defaults", _dice, ((8, 150, 256, 256), F32))
_add("ctc", _ctc, ((500, 32, 1024), F32))
_add("ssim", _ssim, ((3, 1080, 1920), F32))
_add("ssim-wide-defaults", partial(_ssim, window=31), ((3, 1080, 1920), BF16))
_add("rnnt", _rnnt, ((64, 400, 101, 1025), BF16))
WORKLOADS |= {"dice-ratio-defaults": _dice_ratio, "slices-defaults": _slices, "capped": _capped}
WORKLOADS["ctc-packed-defaults"] = _packed_ctc
WORKLOADS["rnnt-paired-defaults"] = _paired_rnnt
WORKLOADS |= {"formulas-defaults": _formulas, "products-defaults": _products}
WORKLOADS["drop-in-defaults"] = _drop_in
# The other losses are compiled once each, since the skeletons are the same.
for _name in sorted(LOSSES.keys() - REPRESENTATIVES.keys()):
    WORKLOADS[f"{_name}-defaults"] = partial(_defaults, LOSSES[_name])

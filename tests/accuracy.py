"""Measure the errors of the losses. As a script, print the tables for the docs.

python -m tests.accuracy [numpy | emulator | gpu]
"""

import sys
from functools import cache
from typing import NamedTuple

import ml_dtypes
import mpmath
import numpy as np

import cupyloss
from tests import oracles, test_ctc, test_dice, test_rnnt, test_ssim
from tests.arrays import BF16, F32, F64
from tests.backends import BACKENDS, GpuBackend
from tests.checks import half_ulp, norm
from tests.formulas import functional, torch
from tests.losses import LOSSES
from tests.operators import BINARY, CROSS_ENTROPY, FOCAL, MULTI_MARGIN, TRIPLET, draw_getitem
from tests.problems import FUSED, Problem

GAMMAS = (2.0, 0.0, 0.5, 5.0, None)
"""None stands for binary cross-entropy, which is the focal loss at gamma 0 by another kernel."""
ORDINARY = 20
ROW_LOSSES = (CROSS_ENTROPY, MULTI_MARGIN, TRIPLET)


class Error(NamedTuple):
    """Relative errors. For a 16-bit result, what is left after allowing for one rounding."""

    normwise: float
    """Over logits up to `ORDINARY` in size: the losses of larger ones would drown every error."""
    worst: float
    """Of any element whose true value is a normal number."""


def _error(actual, expected, ordinary=True):
    dtype = actual.dtype
    info = ml_dtypes.finfo(dtype)
    # A relative error near the ends of the range can cross them.
    inside = np.abs(expected) < 0.999 * float(info.max)
    actual, expected = actual[inside].astype(F64), expected[inside]
    ordinary = np.broadcast_to(ordinary, inside.shape)[inside]
    errors = np.abs(actual - expected)
    if dtype.itemsize == 2:
        errors = np.maximum(errors - half_ulp(expected, dtype), 0)
    normal = np.abs(expected) > 1.001 * float(info.smallest_normal)
    worst = np.max(errors[normal] / np.abs(expected[normal]))
    return Error(norm(errors[ordinary]) / norm(expected[ordinary]), worst)


def _logits(dtype):
    """Every 16-bit number; for wider types a grid, densest where the sigmoid is not yet flat."""
    if dtype.itemsize == 2:
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        return every[np.isfinite(every.astype(F32))]
    count, flat = (20_000, 110) if dtype == F32 else (40, 760)
    sizes = [
        np.linspace(0, 20, count),
        np.linspace(20, flat, count),
        np.geomspace(1e-30, 1e30, count),
    ]
    return np.concatenate([*sizes, *(-part for part in sizes)]).astype(dtype)


@cache
def _truth(dtype, gamma):
    """The loss and gradient for a target of 1."""
    logits = _logits(dtype)
    if dtype == F64:

        def formula(x):
            return mpmath.log1p(mpmath.exp(-x)) / (1 + mpmath.exp(x)) ** gamma

        return oracles.exact(formula, logits)
    # Past 300 all is 0 or a straight line, and autograd would meet 0 times infinity.
    near = np.clip(logits.astype(F64), -300, 300)
    inputs = {"logits": near, "targets": np.ones_like(near)}
    truth = oracles.loss_reference(Problem(FOCAL.name, inputs, {"alpha": None, "gamma": gamma}))
    return np.where(near == -300, -logits.astype(F64), truth["value"]), truth["logits"]


def elementwise_errors(backend, dtype, gamma, target_dtype=None):
    """Return the errors of the loss and of the gradient, with targets of 0 and 1."""
    logits = _logits(dtype)
    value, gradient = _truth(dtype, gamma or 0.0)
    # The loss of -x for a target of 0 is that of x for a target of 1.
    targets = np.repeat([1, 0], logits.size).astype(target_dtype or dtype)
    inputs = {"logits": np.concatenate([logits, -logits]), "targets": targets}
    if gamma is None:
        problem = Problem(BINARY.name, inputs, {"reduction": "none"})
    else:
        problem = Problem(FOCAL.name, inputs, {"alpha": None, "gamma": gamma})
    results = problem.results(backend, FUSED)
    expected = np.tile(value, 2), np.concatenate([gradient, -gradient])
    ordinary = np.abs(inputs["logits"].astype(F64)) <= ORDINARY
    return tuple(_error(*pair, ordinary) for pair in zip(results, expected, strict=True))


def row_errors(backend, dtype, loss):
    """Return the largest norm-wise errors of the loss and of the gradient, over input scales."""
    errors = []
    for length in (24, 2048):
        for scale in (0.01, 0.3, 3, 30):
            problem = loss.draw((64, length), F64, reduction="none")
            scaled = {name: (scale * problem.inputs[name]).astype(dtype) for name in loss.gradients}
            problem = problem.but(**scaled)
            truth = oracles.loss_reference(problem)
            results = problem.results(backend, FUSED)[:2]
            errors.append(
                [_error(*pair).normwise for pair in zip(results, truth.values(), strict=False)]
            )
    return tuple(np.max(errors, axis=0))


def _listed(names):
    """The losses of `tests.losses` that have these names, as a family."""

    def compared(backend, dtype):
        for name in names.split():
            loss = LOSSES[name]
            options = {"reduction": "none"} if loss.results == 1 else {"grad_output": (1.0, 1.0)}
            for shape in ((512, 24), (64, 2048)):
                problem = loss.draw(shape, dtype, **options)
                truth = list(oracles.loss_reference(problem).values())
                results = problem.results(backend, FUSED)
                yield (results[0], truth[0]), (results[loss.results], truth[loss.results])

    return compared


def _by_autograd(problem, backend, formula):
    x, *others = problem.inputs.values()
    x = torch().tensor(x.astype(F64), requires_grad=True)
    value = formula(x, *map(torch().tensor, others))
    value.sum().backward()
    truth = value.detach().numpy(), x.grad.numpy()
    return zip(problem.but(reduction="none").results(backend, FUSED), truth, strict=True)


def _dice(backend, dtype):
    yield _by_autograd(test_dice.draw((4, 19, 64, 64), dtype), backend, test_dice.by_formula)


def _ssim(backend, dtype):
    problem = test_ssim.draw((2, 3, 64, 64), dtype, reduction="none")
    yield zip(problem.results(backend, FUSED), test_ssim.expected_of(problem), strict=True)


def _speech(backend, dtype):
    def ctc(x, *others):
        return functional().ctc_loss(x.log_softmax(2), *others, reduction="none")

    yield _by_autograd(test_ctc.draw(500, 4, 32, 100, dtype), backend, ctc)
    problem = test_rnnt.draw(3, 100, 20, 32, dtype, reduction="none")
    yield zip(problem.results(backend, FUSED), test_rnnt.reference(problem), strict=True)


def _head(backend, dtype):
    rng = np.random.default_rng(0)
    hidden, weight = (rng.standard_normal((rows, 256)) for rows in (256, 4096))
    inputs = {
        "hidden": hidden.astype(dtype),
        "weight": (weight / 8).astype(dtype),
        "labels": rng.integers(0, 4096, 256),
    }
    hidden, weight = (inputs[name].astype(F64) for name in ("hidden", "weight"))
    logits = {"logits": hidden @ weight.T, "labels": inputs["labels"]}
    truth = oracles.loss_reference(Problem(CROSS_ENTROPY.name, logits))
    results = Problem("linear_cross_entropy", inputs, {"reduction": "none"}).results(backend, FUSED)
    yield (results[0], truth["value"]), (results[1], truth["logits"] @ weight)


@cupyloss.elementwise_loss
def _charbonnier(predictions, targets):
    return np.sqrt((predictions - targets) ** 2 + 1e-6)


def _formula(backend, dtype):
    inputs = np.random.default_rng(0).standard_normal((2, 64, 2048)).astype(dtype)
    residuals = inputs[0].astype(F64) - inputs[1].astype(F64)
    truth = np.hypot(residuals, 1e-3)
    results = _charbonnier.value_and_grad(*map(backend.asarray, inputs), reduction="none")
    yield zip(map(backend.asnumpy, results), (truth, residuals / truth), strict=True)


def _indexing(backend, dtype):
    for width in (4, 512):
        problem = draw_getitem((100, width), np.arange(5000) % 100, dtype)
        yield None, (*problem.results(backend), oracles.getitem_reference(problem)["value"])


FAMILIES = {
    "class labels": _listed(
        "sparse_softmax_cross_entropy softmax_cross_entropy softmax_focal_loss nll_loss "
        "multi_margin_loss multilabel_margin_loss log_prob_and_entropy"
    ),
    "binary targets": _listed(
        "binary_cross_entropy_with_logits binary_cross_entropy sigmoid_focal_loss "
        "sparse_sigmoid_focal_loss soft_margin_loss hinge_loss"
    ),
    "regression": _listed(
        "mse_loss l1_loss huber_loss smooth_l1_loss log_cosh_loss quantile_loss poisson_nll_loss "
        "tweedie_loss gaussian_nll_loss"
    ),
    "boxes": _listed(
        "box_iou_loss generalized_box_iou_loss distance_box_iou_loss complete_box_iou_loss"
    ),
    "embeddings and ranking": _listed(
        "triplet_margin_loss cosine_embedding_loss hinge_embedding_loss margin_ranking_loss"
    ),
    "distillation": _listed("softmax_kl_div softmax_js_div kl_div"),
    "Dice": _dice,
    "SSIM": _ssim,
    "CTC and RNN-T": _speech,
    "`linear_cross_entropy`": _head,
    "a formula, Charbonnier's": _formula,
    "`getitem_backward`": _indexing,
}
"""Each yields, for several problems, a (result, truth) for the value and one for the gradient."""


def family_errors(backend, dtype, family):
    """Return the largest norm-wise errors of the value and of the gradient. None means none."""
    problems = [tuple(pairs) for pairs in FAMILIES[family](backend, dtype)]
    return [
        max((_error(*pair).normwise for pair in pairs if pair), default=None)
        for pairs in zip(*problems, strict=True)
    ]


def tables(backend):
    yield "| family | float32 | float64 | bfloat16 |\n|---|---|---|---|"
    for family in FAMILIES:
        yield _row(family, [family_errors(backend, dtype, family) for dtype in (F32, F64, BF16)])
    yield "\n| worst element | float32 |\n|---|---|"
    for gamma in GAMMAS:
        name = "binary cross-entropy" if gamma is None else f"focal, gamma {gamma:g}"
        yield _row(name, [[error.worst for error in elementwise_errors(backend, F32, gamma)]])


def _row(name, cells):
    texts = (", ".join(f"{e:.0e}" if e else "0" for e in cell if e is not None) for cell in cells)
    return f"| {name} | {' | '.join(texts)} |"


def main(name="gpu"):
    backend = GpuBackend() if name == "gpu" else BACKENDS[name]()
    runtime = getattr(backend, "runtime", None)
    where = runtime.device(runtime.current_device()).name if runtime else "NumPy"
    print(
        f"Relative errors of the value and the gradient on {where}. For bfloat16 they are what is\n"
        "left after allowing for one rounding.\n"
    )
    for line in tables(backend):
        print(line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

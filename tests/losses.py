"""Every loss, as the tests know it. A new one needs an entry here, and one in `tests.formulas`."""

from dataclasses import replace

import numpy as np

from tests.operators import (
    FOCAL,
    REPRESENTATIVES,
    ROLES,
    Loss,
    Random,
    Role,
    embeddings,
    scores,
    weights,
)


def _labels_or_background(rng, shape, dtype, axis):
    return rng.integers(0, min(axis[1], 1 if dtype.kind == "b" else np.iinfo(dtype).max) + 1, shape)


def _boxes(rng, shape, dtype, axis):
    """About half of all pairs overlap."""
    low = rng.uniform(0, 8, (*shape[:-1], 2))
    return np.concatenate([low, low + rng.uniform(1, 8, low.shape)], -1)


def _counts(rng, shape, dtype, axis):
    return rng.poisson(3, shape) + 0.5


def _open_unit(rng, shape, dtype, axis):
    return rng.uniform(0.01, 0.99, shape)


def _distributions(rng, shape, dtype, axis):
    shares = rng.uniform(0.1, 1, shape)
    return shares / shares.sum(axis[0], keepdims=True)


def _logs(rng, shape, dtype, axis):
    return -rng.uniform(0.1, 6, shape)


def _lists(rng, shape, dtype, axis):
    """Some are empty, some repeat a class, and any class may follow the end."""
    labels = rng.integers(0, max(shape[-1], 1), shape)
    return np.where(np.arange(shape[-1]) == rng.integers(0, 6, (*shape[:-1], 1)), -1, labels)


def _elementwise(name, options=None, **roles):
    """`roles` gives the values of each input."""
    own = {name: Role("input", values) for name, values in roles.items()}
    return Loss(
        name, tuple(roles), tuple(roles), options or {}, "mean", has_hessian=True, roles=own
    )


def _labelled(name, first, options, reduction, **more):
    options = {"weight": (None, Random()), "ignore_index": (None, 0, -100)} | options
    return Loss(name, (first, "labels"), (first,), options, reduction, has_axis=True, **more)


_SIGNS, _TARGETS = ROLES["signs"].values, ROLES["targets"].values
_RESIDUALS = {"predictions": scores, "targets": scores}
_TRANSFORMS = {"temperature": (1.0, 0.7, 3.0, 1.0), "softcap": (None, None, 4.0, 30.0)}
_PAIR = dict.fromkeys(("first", "second"), Role("input", embeddings))
_TEACHER = {"teacher_logits": Role("input", scores)}

SPARSE_FOCAL = Loss(
    "sparse_sigmoid_focal_loss",
    inputs=("logits", "labels"),
    gradients=("logits",),
    options=FOCAL.options | {"ignore_index": (None, 0, -100)},
    reduction="none",
    has_axis=True,
    has_hessian=True,
    roles={"labels": Role("rows", _labels_or_background, np.int64)},
    keeps_axis=True,
)
COSINE = Loss(
    "cosine_embedding_loss",
    inputs=("first", "second", "signs"),
    gradients=("first", "second"),
    options={"margin": (0.0, -0.3, 0.2)},
    reduction="mean",
    has_axis=True,
    default_wrt=("first", "second"),
    roles=_PAIR,
)
JENSEN_SHANNON = Loss(
    "softmax_js_div",
    inputs=("logits", "teacher_logits"),
    gradients=("logits", "teacher_logits"),
    options={"temperature": (1.0, 4.0, 0.7), "beta": (0.5, 0.1, 0.8)},
    reduction="mean",
    has_axis=True,
    has_hessian=True,
    roles=_TEACHER,
)
SOFTMAX_KL = replace(
    JENSEN_SHANNON,
    name="softmax_kl_div",
    options={"temperature": (1.0, 4.0, 0.7), "reverse": (False, True)},
)
MSE = _elementwise("mse_loss", **_RESIDUALS)
QUANTILE = _elementwise("quantile_loss", {"quantile": (0.5, 0.9, Random())}, **_RESIDUALS)
QUANTILE.roles["quantile"] = Role("classes", _open_unit)
ELEMENTWISE = [
    MSE,
    QUANTILE,
    _elementwise("l1_loss", **_RESIDUALS),
    _elementwise("huber_loss", {"delta": (1.0, 3.5)}, **_RESIDUALS),
    _elementwise("smooth_l1_loss", {"beta": (1.0, 0.0, 3.5)}, **_RESIDUALS),
    _elementwise("log_cosh_loss", **_RESIDUALS),
    _elementwise(
        "poisson_nll_loss",
        {"log_input": (True, False), "full": (False, True), "eps": (1e-8, 0.1)},
        predictions=weights,
        targets=_counts,
    ),
    _elementwise(
        "tweedie_loss", {"power": (1.5, 1.0, 2.0, 1.2)}, log_predictions=_logs, targets=_counts
    ),
    _elementwise(
        "gaussian_nll_loss",
        {"full": (False, True), "eps": (1e-6, 0.5)},
        **_RESIDUALS,
        variance=weights,
    ),
    _elementwise("binary_cross_entropy", probabilities=_open_unit, targets=_TARGETS),
    _elementwise("soft_margin_loss", scores=scores, signs=_SIGNS),
    _elementwise("hinge_loss", scores=scores, signs=_SIGNS),
    _elementwise("hinge_embedding_loss", {"margin": (1.0, 2.5)}, distances=scores, signs=_SIGNS),
    replace(
        _elementwise(
            "margin_ranking_loss", {"margin": (0.0, 1.5)}, first=scores, second=scores, signs=_SIGNS
        ),
        default_wrt=("first", "second"),
    ),
]
KL = Loss(
    "kl_div",
    inputs=("log_probabilities", "targets"),
    gradients=("log_probabilities", "targets"),
    options={"log_target": (False, True)},
    reduction="mean",
    has_axis=True,
    has_hessian=True,
    roles={"log_probabilities": Role("input", _logs), "targets": Role("input", _distributions)},
)
SOFT_LABELS = Loss(
    "softmax_cross_entropy",
    inputs=("logits", "targets"),
    gradients=("logits", "targets"),
    options={"weight": (None, Random()), "label_smoothing": (0.0, 0.1)},
    reduction="none",
    has_axis=True,
    has_hessian=True,
)
NLL = _labelled(
    "nll_loss", "log_probabilities", {}, "mean", roles={"log_probabilities": Role("input", _logs)}
)
SOFTMAX_FOCAL = _labelled(
    "softmax_focal_loss", "logits", {"gamma": (2.0, 0.0, 0.5)}, "none", has_hessian=True
)
CAPPED_CROSS_ENTROPY = _labelled(
    "sparse_softmax_cross_entropy",
    "logits",
    {"label_smoothing": (0.0, 0.1), "z_loss": (0.0, 0.01, 0.0, 0.1), **_TRANSFORMS},
    "none",
    has_hessian=True,
)
LOG_PROB = Loss(
    "log_prob_and_entropy",
    inputs=("logits", "labels"),
    gradients=("logits",),
    options={"ignore_index": (None, 0), **_TRANSFORMS},
    reduction="none",
    has_axis=True,
    results=2,
)
MULTILABEL = Loss(
    "multilabel_margin_loss",
    inputs=("scores", "labels"),
    gradients=("scores",),
    options={},
    reduction="mean",
    has_axis=True,
    roles={"labels": Role("input", _lists, np.int64)},
    takes_axis=False,
)
BOXES = [
    Loss(
        f"{kind}box_iou_loss",
        inputs=("boxes", "targets"),
        gradients=("boxes", "targets"),
        options={"eps": (1e-7, 0.5)},
        reduction="none",
        has_axis=True,
        roles=dict.fromkeys(("boxes", "targets"), Role("input", _boxes)),
        length=4,
        takes_axis=False,
    )
    for kind in ("", "generalized_", "distance_", "complete_")
]
LOSSES = REPRESENTATIVES | {
    loss.name: loss
    for group in (
        (SPARSE_FOCAL, SOFT_LABELS, NLL, SOFTMAX_FOCAL, CAPPED_CROSS_ENTROPY, LOG_PROB, MULTILABEL),
        (COSINE, KL, SOFTMAX_KL, JENSEN_SHANNON),
        ELEMENTWISE,
        BOXES,
    )
    for loss in group
}
"""All but Dice, CTC and RNN-T, which have test files of their own."""

LABELLED_PROBE = Loss(
    "labelled_probe",
    inputs=("logits", "targets", "labels", "signs"),
    gradients=("logits", "targets"),
    options={"weight": (Random(), None), "ignore_index": (0, None)},
    reduction="none",
    has_axis=True,
)
PAIRED_PROBE = Loss(
    "paired_probe",
    inputs=("first", "second", "signs"),
    gradients=("first", "second"),
    options={},
    reduction="none",
    has_axis=True,
    default_wrt=("first", "second"),
    roles=_PAIR,
    results=2,
)
KNOWN = LOSSES | {probe.name: probe for probe in (LABELLED_PROBE, PAIRED_PROBE)}

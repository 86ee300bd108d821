"""Every loss, as the tests know it. A new one needs an entry here, and one in `tests.formulas`."""

import numpy as np

from tests.operators import FOCAL, REPRESENTATIVES, Loss, Random, Role, embeddings, scores


def _labels_or_background(rng, shape, dtype, axis):
    return rng.integers(0, min(axis[1], 1 if dtype.kind == "b" else np.iinfo(dtype).max) + 1, shape)


def _boxes(rng, shape, dtype, axis):
    """About half of all pairs overlap."""
    low = rng.uniform(0, 8, (*shape[:-1], 2))
    return np.concatenate([low, low + rng.uniform(1, 8, low.shape)], -1)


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
    roles=_TEACHER,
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
    )
    for kind in ("", "generalized_", "distance_", "complete_")
]
LOSSES = REPRESENTATIVES | {
    loss.name: loss for loss in (SPARSE_FOCAL, COSINE, JENSEN_SHANNON, *BOXES)
}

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

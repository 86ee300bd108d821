"""Point from a name that a module lacks, such as another library's, to the one that it has."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import NoReturn

# Case, underscores, "Liger" and "loss" are not compared, so a function's name covers its class's.
_ELSEWHERE = {
    "sparse_softmax_cross_entropy": (
        "cross_entropy softmax_cross_entropy_with_integer_labels sparse_categorical_crossentropy "
        "sparse_softmax_cross_entropy_with_logits log_loss"
    ),
    "softmax_cross_entropy": (
        "cross_entropy categorical_crossentropy softmax_cross_entropy_with_logits "
        "safe_softmax_cross_entropy"
    ),
    "binary_cross_entropy_with_logits": (
        "bce_with_logits sigmoid_binary_cross_entropy multilabel_soft_margin sigmoid_cross_entropy "
        "sigmoid_cross_entropy_with_logits weighted_cross_entropy_with_logits"
    ),
    "binary_cross_entropy": "bce log_loss",
    "sigmoid_focal_loss": "focal binary_focal_crossentropy",
    "softmax_focal_loss": "focal categorical_focal_crossentropy",
    "mse_loss": "squared_error mean_squared_error l2",
    "l1_loss": "mae absolute_error mean_absolute_error",
    "quantile_loss": "pinball mean_pinball",
    "poisson_nll_loss": "poisson",
    "tweedie_loss": "mean_tweedie_deviance mean_poisson_deviance mean_gamma_deviance",
    "box_iou_loss": "iou",
    "generalized_box_iou_loss": "giou",
    "distance_box_iou_loss": "diou",
    "complete_box_iou_loss": "ciou",
    "dice_loss": "tversky",
    "ssim_loss": "structural_similarity fused_ssim",
    "triplet_margin_loss": "triplet triplet_margin_with_distance",
    "cosine_embedding_loss": "cosine_distance cosine_similarity",
    "kl_div": "kld kl_divergence kl_divergence_with_log_targets",
    "softmax_js_div": "jsd js_div",
    "rnnt_loss": "transducer",
    "linear_cross_entropy": "fused_linear_cross_entropy",
    "linear_js_div": "fused_linear_jsd",
    "log_prob_and_entropy": "selective_log_softmax entropy_from_logits",
    "getitem_backward": "getitem add_at index_add scatter_add segment_sum unsorted_segment_sum",
    "getitem": "getitem_backward embedding",
}


def pointer_for(module: str) -> Callable[[str], NoReturn]:
    """Return a ``__getattr__`` for the package `module`."""

    def point(name: str) -> NoReturn:
        advice = _advice(module, name) if name.isidentifier() and name[0] != "_" else ""
        raise AttributeError(f"module {module!r} has no attribute {name!r}{advice}")

    return point


def _advice(module: str, name: str) -> str:
    if find_spec(f"{module}.{name}"):
        return f": import {module}.{name} first"
    ours = [
        f"{module}.{own}"
        for own in sys.modules[module].__all__
        if _bare(name) in map(_bare, [own, *_ELSEWHERE.get(own, "").split()])
    ]
    if not ours:
        return ""
    return f": use {' or '.join(ours)}. Arguments and defaults may differ, so see its help()"


def _bare(name: str) -> str:
    return re.sub("_|liger|loss", "", name.lower())

"""Fused loss functions and their gradients for CuPy, on AMD and NVIDIA GPUs.

CuPy arrays run on their GPU, and NumPy arrays on the CPU. Each loss is a function with the methods
``backward``, ``value_and_grad``, ``workspace_size`` and ``explain``. `elementwise_loss` and
`row_loss` make one of your own. For autograd, see ``cupyloss.torch`` and ``cupyloss.jax``.
"""

import typing as _typing

from cupyloss._api.getitem import getitem_backward
from cupyloss._api.loss import Loss
from cupyloss._api.names import pointer_for as _pointer_for
from cupyloss._formula.losses import elementwise_loss, logsumexp, row_loss, stop_gradient
from cupyloss._heads.given import log_prob_and_entropy
from cupyloss._heads.losses import (
    linear_cross_entropy,
    linear_js_div,
    linear_kl_div,
    linear_log_prob_and_entropy,
)
from cupyloss._heads.transducer import linear_rnnt_loss
from cupyloss._losses.binary_cross_entropy import binary_cross_entropy_with_logits
from cupyloss._losses.box_iou import (
    box_iou_loss,
    complete_box_iou_loss,
    distance_box_iou_loss,
    generalized_box_iou_loss,
)
from cupyloss._losses.cosine import cosine_embedding_loss
from cupyloss._losses.cross_entropy import sparse_softmax_cross_entropy
from cupyloss._losses.ctc import ctc_loss
from cupyloss._losses.dice import dice_loss
from cupyloss._losses.focal import sigmoid_focal_loss, sparse_sigmoid_focal_loss
from cupyloss._losses.jensen_shannon import softmax_js_div
from cupyloss._losses.likelihoods import gaussian_nll_loss, poisson_nll_loss, tweedie_loss
from cupyloss._losses.margins import (
    hinge_embedding_loss,
    hinge_loss,
    margin_ranking_loss,
    soft_margin_loss,
)
from cupyloss._losses.multi_margin import multi_margin_loss
from cupyloss._losses.multilabel_margin import multilabel_margin_loss
from cupyloss._losses.probabilities import binary_cross_entropy, kl_div, nll_loss
from cupyloss._losses.residuals import (
    huber_loss,
    l1_loss,
    log_cosh_loss,
    mse_loss,
    quantile_loss,
    smooth_l1_loss,
)
from cupyloss._losses.rnnt import rnnt_loss
from cupyloss._losses.soft_labels import softmax_cross_entropy
from cupyloss._losses.softmax_focal import softmax_focal_loss
from cupyloss._losses.softmax_kl import softmax_kl_div
from cupyloss._losses.ssim import ssim_loss
from cupyloss._losses.triplet import triplet_margin_loss

__version__ = "0.3.0"

__all__ = [
    "Loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "box_iou_loss",
    "complete_box_iou_loss",
    "cosine_embedding_loss",
    "ctc_loss",
    "dice_loss",
    "distance_box_iou_loss",
    "elementwise_loss",
    "gaussian_nll_loss",
    "generalized_box_iou_loss",
    "getitem_backward",
    "hinge_embedding_loss",
    "hinge_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "linear_cross_entropy",
    "linear_js_div",
    "linear_kl_div",
    "linear_log_prob_and_entropy",
    "linear_rnnt_loss",
    "log_cosh_loss",
    "log_prob_and_entropy",
    "logsumexp",
    "margin_ranking_loss",
    "mse_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "nll_loss",
    "poisson_nll_loss",
    "quantile_loss",
    "rnnt_loss",
    "row_loss",
    "sigmoid_focal_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
    "softmax_cross_entropy",
    "softmax_focal_loss",
    "softmax_js_div",
    "softmax_kl_div",
    "sparse_sigmoid_focal_loss",
    "sparse_softmax_cross_entropy",
    "ssim_loss",
    "stop_gradient",
    "triplet_margin_loss",
    "tweedie_loss",
]

# A type checker that saw this would accept every name.
if not _typing.TYPE_CHECKING:
    __getattr__ = _pointer_for(__name__)

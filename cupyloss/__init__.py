"""Fused loss functions and their gradients for CuPy, on AMD and NVIDIA GPUs.

CuPy arrays run on their GPU, and NumPy arrays on the CPU. Each loss is a function with the methods
``backward``, ``value_and_grad``, ``workspace_size`` and ``explain``.
"""

from cupyloss._api.getitem import getitem_backward
from cupyloss._losses.binary_cross_entropy import binary_cross_entropy_with_logits
from cupyloss._losses.box_iou import (
    box_iou_loss,
    complete_box_iou_loss,
    distance_box_iou_loss,
    generalized_box_iou_loss,
)
from cupyloss._losses.cosine import cosine_embedding_loss
from cupyloss._losses.cross_entropy import sparse_softmax_cross_entropy
from cupyloss._losses.focal import sigmoid_focal_loss, sparse_sigmoid_focal_loss
from cupyloss._losses.jensen_shannon import softmax_js_div
from cupyloss._losses.multi_margin import multi_margin_loss
from cupyloss._losses.triplet import triplet_margin_loss

__version__ = "0.2.0"

__all__ = [
    "binary_cross_entropy_with_logits",
    "box_iou_loss",
    "complete_box_iou_loss",
    "cosine_embedding_loss",
    "distance_box_iou_loss",
    "generalized_box_iou_loss",
    "getitem_backward",
    "multi_margin_loss",
    "sigmoid_focal_loss",
    "softmax_js_div",
    "sparse_sigmoid_focal_loss",
    "sparse_softmax_cross_entropy",
    "triplet_margin_loss",
]

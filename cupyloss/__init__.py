"""Fused loss functions and their gradients for CuPy, on AMD and NVIDIA GPUs.

CuPy arrays run on their GPU, and NumPy arrays on the CPU. Each loss is a function with the methods
``backward``, ``value_and_grad``, ``workspace_size`` and ``explain``.
"""

from cupyloss._ops.binary_cross_entropy_with_logits import binary_cross_entropy_with_logits
from cupyloss._ops.getitem_backward import getitem_backward
from cupyloss._ops.multi_margin_loss import multi_margin_loss
from cupyloss._ops.sigmoid_focal_loss import sigmoid_focal_loss
from cupyloss._ops.sparse_softmax_cross_entropy import sparse_softmax_cross_entropy
from cupyloss._ops.triplet_margin_loss import triplet_margin_loss

__version__ = "0.2.0"

__all__ = [
    "binary_cross_entropy_with_logits",
    "getitem_backward",
    "multi_margin_loss",
    "sigmoid_focal_loss",
    "sparse_softmax_cross_entropy",
    "triplet_margin_loss",
]

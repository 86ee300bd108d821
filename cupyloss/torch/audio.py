"""torchaudio's transducer loss, with its signatures and defaults. It needs no torchaudio."""

from __future__ import annotations

import torch
from torch import Tensor

from cupyloss._losses.rnnt import _rnnt_as_given
from cupyloss.torch._drop_in import result_dtype
from cupyloss.torch._losses import function_of

__all__ = ["RNNTLoss", "rnnt_loss"]

_rnnt_as_given._spec.title = "audio.rnnt_loss"
_run = function_of(_rnnt_as_given)


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> Tensor:
    """``torchaudio.functional.rnnt_loss``, on the kernels of `cupyloss.rnnt_loss`.

    Parameters
    ----------
    logits : Tensor of shape (batch, time, labels + 1, classes)
        The joiner's scores, of any float dtype and any strides.
    targets : Tensor of integers
        Of shape (batch, longest), with any padding.
    logit_lengths, target_lengths : Tensor of integers
        How many frames, and how many labels, each sample has.
    blank : int
        The class that ends a frame. By default it is the last one.
    clamp : float
        If it is above 0, each sample's gradient is clipped to that size, element by element, before
        the reduction and the upstream gradient scale it.
    reduction : {"mean", "sum", "none"}
        The mean is over the batch.
    fused_log_softmax : bool
        If false, `logits` are taken as log-probabilities, whether or not they are normalised.
    """
    loss: Tensor = _run(
        logits,
        targets,
        logit_lengths,
        target_lengths,
        blank=blank,
        clamp=-1 if clamp == torch.inf else clamp,
        fused_log_softmax=fused_log_softmax,
        reduction=reduction,
        dtype=result_dtype(logits) if torch.is_floating_point(logits) else None,
    )
    return loss


class RNNTLoss(torch.nn.Module):
    """``torchaudio.transforms.RNNTLoss``. `rnnt_loss` explains the arguments."""

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
    ) -> None:
        super().__init__()
        self.blank, self.clamp = blank, clamp
        self.reduction, self.fused_log_softmax = reduction, fused_log_softmax

    def forward(
        self, logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor
    ) -> Tensor:
        options = self.blank, self.clamp, self.reduction, self.fused_log_softmax
        return rnnt_loss(logits, targets, logit_lengths, target_lengths, *options)

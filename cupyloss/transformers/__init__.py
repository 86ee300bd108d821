"""Train a Hugging Face language model without making its logits.

No model's forward pass is copied. It runs as it is, but its output layer hands back a stand-in
(`_logits.py`) that notes how the model reshapes, scales and caps the logits, and that answers
`F.cross_entropy` with the fused head. Any other use of the stand-in is refused, so a loss that
comes out is the model's own.
"""

from __future__ import annotations

from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

import cupyloss.torch as ct
from cupyloss._core import options
from cupyloss.transformers import _model, _scores
from cupyloss.transformers._logits import Logits
from cupyloss.transformers._model import Forward020 as _Forward  # noqa: F401
from cupyloss.transformers._step import Settings

__all__ = ["causal_lm_loss", "fuse_loss", "token_log_probs", "unfuse_loss"]

_Model = TypeVar("_Model", bound=nn.Module)


def fuse_loss(
    model: _Model,
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    max_memory: int | None = None,
) -> _Model:
    """Make a causal, masked or encoder-decoder model compute its loss with `linear_cross_entropy`.

    A call with labels then makes no logits if the model is in training mode, if gradients are on,
    or if a `Trainer` evaluates the loss alone. The model is not run, and its `state_dict` does not
    change. A second call replaces the options of the first.

    Parameters
    ----------
    model : PreTrainedModel
        It is changed in place. It may be wrapped, as by PEFT, ``torch.compile`` or DDP.
    label_smoothing : float
        In [0, 1]. It takes the place of `Trainer`'s ``label_smoothing_factor``.
    z_loss : float
        Adds ``z_loss * logsumexp(logits)**2`` to each token that counts.
    max_memory : int, optional
        As in `linear_cross_entropy`.

    Returns
    -------
    PreTrainedModel
        The same model.

    Raises
    ------
    ValueError
        If the model's loss is not the cross-entropy of a linear layer's logits, which may be scaled
        and capped. Where only a forward pass can show that, the first one raises.
    """
    smoothing = options.number("label_smoothing", label_smoothing, 0, 1)
    settings = Settings(smoothing, options.number("z_loss", z_loss, 0), _bytes(max_memory))
    _model.fuse(_unwrapped(model), settings)
    return model


def unfuse_loss(model: _Model) -> _Model:
    """Undo `fuse_loss`. A model that is not fused is left as it is.

    Parameters
    ----------
    model : PreTrainedModel
        It is changed in place. It may be wrapped.

    Returns
    -------
    PreTrainedModel
        The same model.
    """
    _model.unfuse(model)
    return model


def token_log_probs(
    model: nn.Module,
    *,
    labels: Tensor,
    temperature: float = 1.0,
    max_memory: int | None = None,
    **model_inputs: Any,
) -> tuple[Tensor, Tensor]:
    """Run a model, and return each label's log-probability and each entropy, without any logits.

    It serves the models that `fuse_loss` serves, whether they are fused or not, with their own
    bias, scale and soft cap. The model is left as it was.

    Parameters
    ----------
    model : PreTrainedModel
        It may be wrapped, as by PEFT, ``torch.compile`` or DDP. Give the wrapper.
    labels : Tensor of shape (batch, length)
        As the model takes them for its loss. Those that are -100 cost no products.
    temperature : float
        The model's logits are divided by it.
    max_memory : int, optional
        As in `linear_cross_entropy`. The default is that given to `fuse_loss`, if any.
    **model_inputs
        The model's other arguments, such as ``input_ids`` and ``attention_mask``.

    Returns
    -------
    log_probs, entropy : Tensor
        In float32 or wider, with gradients, and 0 where the label is -100. A causal model scores
        each position against the next label, so their shape is (batch, length - 1). For a masked or
        an encoder-decoder model it is that of `labels`.

    Raises
    ------
    ValueError
        If the model's logits are not those of a linear layer, which may be scaled and capped.
    """
    inner = _unwrapped(model)
    request = _scores.Request(
        options.positive("temperature", temperature),
        _model.memory_limit(inner) if max_memory is None else _bytes(max_memory),
        _scores.count_scored(inner, labels, model_inputs),
    )
    with _model.borrowed(inner):
        log_probs, entropy = model(**model_inputs, labels=labels, **{_scores.KEYWORD: request})
    return log_probs, entropy


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """The stock loss of a causal language model, with no float32 copy of the logits.

    It can take the place of a model's `loss_function` where that is ``ForCausalLMLoss``. It shifts
    the labels, so it is not the loss of a masked or an encoder-decoder model.

    Parameters
    ----------
    logits : Tensor
        The model's, with the vocabulary last.
    labels : Tensor
        The tokens. Each position is scored against the next one.
    vocab_size : int
        The length of the last axis of `logits`.
    num_items_in_batch : Tensor or int, optional
        The divisor of the sum. By default it is the number of labels that are not ignored.
    ignore_index : int
        The label of positions that do not count.
    shift_labels : Tensor, optional
        Labels that are shifted already, to use in the place of `labels`.
    **kwargs
        The model's other keywords, which are ignored.

    Returns
    -------
    Tensor
        A 0-d float32.
    """
    if isinstance(logits, Logits):
        return ForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels
        )
    if logits.shape[-1] != vocab_size:
        raise ValueError(
            f"logits must have {vocab_size} words last, got shape {tuple(logits.shape)}"
        )
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.to(logits.device).reshape(logits.shape[:-1])
    return ct.sparse_softmax_cross_entropy(
        logits, targets, ignore_index=ignore_index, reduction="mean", divisor=num_items_in_batch
    )


def _bytes(limit: int | None) -> int | None:
    return None if limit is None else int(options.number("max_memory", limit, 0, hint=", in bytes"))


def _unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if len(found := _outermost(model)) != 1:
        raise ValueError(
            f"cupyloss cannot fuse the loss of {type(model).__name__}: it must be, or wrap, one "
            f"Hugging Face model, and it holds {len(found)}"
        )
    return found.pop()


def _outermost(module: nn.Module) -> set[nn.Module]:
    if isinstance(module, PreTrainedModel):
        return {module}
    return {model for child in module.children() for model in _outermost(child)}

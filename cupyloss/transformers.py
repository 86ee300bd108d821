"""Train a Hugging Face causal language model without making its logits.

No model's forward pass is copied. It runs as it is, but its output layer hands back a stand-in that
notes how the model scales and caps the logits. The model's loss function then runs the fused head.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

import cupyloss.torch as ct

__all__ = ["causal_lm_loss", "fuse_loss"]

_Model = TypeVar("_Model", bound=nn.Module)


def fuse_loss(model: _Model, *, max_memory: int = 2**32) -> _Model:
    """Make a causal language model compute its training loss with `linear_cross_entropy`.

    In training mode, a call with labels then returns no logits. Any other call is as it was, and
    so is the model's `state_dict`.

    Parameters
    ----------
    model : PreTrainedModel
        It is changed in place. It may be wrapped by PEFT.
    max_memory : int
        The most bytes that the head may use beyond its inputs and results.

    Returns
    -------
    PreTrainedModel
        The same model.

    Raises
    ------
    ValueError
        If the model's loss is not the usual cross-entropy of a linear layer's logits, which may be
        scaled and capped. For a model that cannot run yet, its first training step raises this.
    """
    inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    if isinstance(earlier := vars(inner).get("forward"), _Forward):
        earlier.max_memory = max_memory
        return model
    forward = _Forward(inner, earlier, max_memory)
    forward.check()
    inner.forward = forward
    return model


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

    Set ``model.loss_function = causal_lm_loss`` if you need the logits while training.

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
    if logits.shape[-1] != vocab_size:
        raise ValueError(
            f"logits must have {vocab_size} words last, got shape {tuple(logits.shape)}"
        )
    targets = _targets(logits, labels, ignore_index, shift_labels)
    loss: Tensor = ct.sparse_softmax_cross_entropy(
        logits, targets, ignore_index=ignore_index, reduction="mean", divisor=num_items_in_batch
    )
    return loss


def _targets(like: Tensor, labels: Tensor, ignore_index: int, shifted: Tensor | None) -> Tensor:
    if shifted is None:
        shifted = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return shifted.to(like.device).reshape(like.shape[:-1])


class _Refusal(ValueError):
    pass


class _Forward:
    """Takes the place of a model's `forward`. Unlike a closure, it can be copied and pickled."""

    def __init__(self, model: Any, earlier: Callable[..., Any] | None, max_memory: int) -> None:
        self.model, self.earlier, self.max_memory = model, earlier, max_memory

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`Trainer` and `generate` read the signature of this."""
        own: Callable[..., Any] = self.earlier or type(self.model).forward.__get__(self.model)
        return own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.model.training and kwargs.get("labels") is not None:
            return self._fused(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def check(self) -> None:
        """Refuse now what can be known now, by trying the model on two tokens."""
        model = self.model
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        if head is None or getattr(model.config, "is_encoder_decoder", False):
            self.refuse("it is no causal language model")
        if "labels" not in inspect.signature(self).parameters:
            self.refuse("it takes no labels")
        modes = {module: module.training for module in model.modules()}
        model.eval()
        try:
            if all(type(x) is nn.Parameter and not x.is_meta for x in model.parameters()):
                self._try(
                    torch.ones((1, 2), dtype=torch.long, device=next(model.parameters()).device)
                )
        finally:
            for module, is_training in modes.items():
                module.training = is_training

    def _try(self, tokens: Tensor) -> None:
        # A model may not run where it is now, as when its attention needs a GPU.
        with suppress(RuntimeError, ImportError), torch.no_grad():
            self._fused(input_ids=tokens, labels=tokens, use_cache=False)

    def refuse(self, reason: str) -> NoReturn:
        raise _Refusal(
            f"cupyloss cannot fuse the loss of {type(self.model).__name__}: {reason}. Train it as "
            f"it is, or if its loss is the usual one, set model.loss_function = causal_lm_loss"
        )

    @torch.compiler.disable(recursive=False)  # type: ignore[no-untyped-call, untyped-decorator]
    def _fused(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if model.loss_function not in (ForCausalLMLoss, causal_lm_loss):
            self.refuse("its loss function is not the usual cross-entropy")
        step, earlier = _Step(self), vars(model).get("_loss_function")
        hook = model.get_output_embeddings().register_forward_pre_hook(step.stand_in)
        model.loss_function = step.loss
        try:
            outputs = self.__wrapped__(*args, **kwargs)
        finally:
            hook.remove()
            model.loss_function = earlier
            if earlier is None:
                del model._loss_function
        if not step.is_done:
            self.refuse("it does not compute its loss with its loss_function")
        if isinstance(outputs, tuple):
            return tuple(None if isinstance(x, _Logits) else x for x in outputs)
        return dataclasses.replace(outputs, logits=None)


class _Step:
    """One call of the model."""

    def __init__(self, forward: _Forward) -> None:
        self.forward, self.is_done = forward, False
        self._finish: Callable[[Tensor, Tensor | None], Tensor] | None = None

    def stand_in(self, head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (_Logits(self, args[0]), *args[1:])

    def project(self, logits: _Logits, weight: Tensor, bias: Tensor | None) -> Any:
        if self._finish:
            return self._finish(weight, bias)
        if type(weight) not in (Tensor, nn.Parameter):
            self.forward.refuse(f"the weight of its output layer is a {type(weight).__name__}")
        return dataclasses.replace(logits, words=len(weight))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def loss(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if not isinstance(logits, _Logits) or logits.words != vocab_size:
            self.forward.refuse("its logits do not come straight from its output layer")
        softcap = logits.inner and 1 / logits.inner
        losses = []

        def finish(weight: Tensor, bias: Tensor | None) -> Tensor:
            losses.append(
                ct.linear_cross_entropy(
                    logits.hidden,
                    weight,
                    _targets(logits.hidden, labels, ignore_index, shift_labels),
                    linear_bias=bias,
                    ignore_index=ignore_index,
                    softcap=softcap,
                    temperature=(softcap or 1) / logits.outer,
                    divisor=num_items_in_batch,
                    max_memory=self.forward.max_memory,
                )
            )
            return losses[0]

        # Sharded or offloaded weights are whole only inside a call of their layer.
        self._finish = finish
        self.forward.model.get_output_embeddings()(logits.hidden)
        self._finish, self.is_done = None, True
        return losses[0]


@dataclasses.dataclass(frozen=True)
class _Logits:
    """Stands for ``outer * tanh(inner * x)``, or without `inner` for ``outer * x``.

    Here x is the output of the linear layer. Until that has been reached, `words` is None.
    """

    step: _Step
    hidden: Tensor
    words: int | None = None
    inner: float | None = None
    outer: float = 1.0

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        own = next(
            x
            for x in torch.utils._pytree.tree_leaves((args, kwargs), lambda x: isinstance(x, cls))
            if isinstance(x, cls)
        )
        if function is nn.functional.linear and own.words is None and not kwargs:
            return own.step.project(own, args[1], args[2] if args[2:] else None)
        return own.tanh() if function is torch.tanh else own._refuse(function.__name__)

    def __mul__(self, factor: Any) -> _Logits:
        if self.words is None or not isinstance(factor, int | float) or factor <= 0:
            self._refuse("a product that is not with a positive number")
        return dataclasses.replace(self, outer=self.outer * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> _Logits:
        return self * (1 / divisor)

    def tanh(self) -> _Logits:
        if self.words is None or self.inner:
            self._refuse("a second tanh")
        return dataclasses.replace(self, inner=self.outer, outer=1.0)

    def to(self, *args: Any, **kwargs: Any) -> _Logits:
        """The loss widens the logits in any case."""
        return (
            self
            if self.words
            else dataclasses.replace(self, hidden=self.hidden.to(*args, **kwargs))
        )

    def contiguous(self) -> _Logits:
        return self

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.words or self.hidden.shape[-1]))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def dtype(self) -> torch.dtype:
        return self.hidden.dtype

    def __getattr__(self, name: str) -> Any:
        if name == "float":
            return lambda: self.to(torch.float32)
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return self._refuse(name)

    def _refuse(self, what: str = "indexing or arithmetic") -> NoReturn:
        self.step.forward.refuse(f"it does more to its logits than scale and cap them ({what})")

    def _refuse_operator(self, *others: Any) -> NoReturn:
        self._refuse()

    __getitem__ = __setitem__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse_operator
    __neg__ = __pow__ = __matmul__ = __rtruediv__ = _refuse_operator

"""Two hooks that make an output layer return the stand-in. Outside a step they do nothing.

The hooks hold no state, so copies and replicas of a layer may share them. Pickles name them.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor, nn

from cupyloss.torch._shards import is_dtensor
from cupyloss.transformers import _private
from cupyloss.transformers._logits import Logits
from cupyloss.transformers._product import Product
from cupyloss.transformers._step import THREAD, Settings, Step, refuse

_HOOKING = threading.Lock()


def prepare(model: Any, settings: Settings, *, wants_loss: bool = True) -> Step:
    """Hook the model's present output layer: PEFT or a resize may have replaced the last one."""
    name = type(model).__name__
    if (head := output_layer(model)) is None or not (path := _path(model, head)):
        refuse(
            name, "it has no output layer that is as wide as its vocabulary", wants_loss=wants_loss
        )
    layers = list(head.modules())
    around = [*path[:-1], *layers]
    if any(map(_private.has_backward_hooks, around)):
        refuse(
            name,
            "a backward hook on its output layer needs the gradient of the logits",
            wants_loss=wants_loss,
        )
    with _HOOKING:
        for layer in layers:
            if layer is head or isinstance(layer, nn.Linear):
                _hook(layer)
    # FSDP frees a module's weights in a forward hook.
    is_hooked = any(
        hook is not after for x in around for hook in _private.forward_hooks(x)[1].values()
    )
    return Step(name, settings, layers, is_hooked, wants_loss)


def output_layer(model: Any) -> nn.Module | None:
    head = model.get_output_embeddings()
    if head is not None and not isinstance(head, nn.Embedding):
        return head
    # BLIP names no layer, and FSMT names its embedding. A wrong choice can only end in a refusal.
    words = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
    found = [x for x in model.modules() if isinstance(x, nn.Linear) and x.out_features == words]
    return found[-1] if found else None


def unhook(module: nn.Module) -> None:
    for hooks in _private.forward_hooks(module):
        for key in [key for key, hook in hooks.items() if hook is before or hook is after]:
            del hooks[key]


def _hook(layer: nn.Module) -> None:
    """Ours are the innermost hooks, so that others see the real input and then the stand-in."""
    earlier, later = ([*hooks.values()] for hooks in _private.forward_hooks(layer))
    if earlier[-1:] + later[:1] != [before, after]:
        unhook(layer)
        layer.register_forward_pre_hook(before)
        layer.register_forward_hook(after, prepend=True)


def _path(module: nn.Module, head: nn.Module) -> list[nn.Module]:
    """The modules from a child of `module` down to `head`."""
    if head in (children := list(module.children())):
        return [head]
    return next(([child, *path] for child in children if (path := _path(child, head))), [])


def before(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return None if THREAD.step is None else _enter(layer, args)


def after(layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return None if THREAD.step is None else _leave(layer, output)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    step = THREAD.step
    if not step or layer not in step.layers:
        return None
    step.was_called = step.is_in_layer = True
    if not args or not isinstance(args[0], Tensor) or is_dtensor(args[0]):
        step.refuse("its output layer is not given a plain tensor, by position")
    if isinstance(args[0], Logits):
        return None
    hidden = args[0].as_subclass(Tensor)
    if not _is_opaque(layer):
        return hidden.as_subclass(_Hidden), *args[1:]
    hooks = _private.forward_hooks(layer)[1].values()
    if not all(hook is after or _private.only_waits(hook) for hook in hooks):
        step.refuse("its output layer is sharded, and has a forward hook")
    step.hidden = hidden
    return _one_token(hidden), *args[1:]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave(layer: Any, output: Any) -> Logits | None:
    step = THREAD.step
    if not step or layer not in step.layers:
        return None
    step.is_in_layer = layer is not step.layers[0]
    if isinstance(output, _Hidden):
        step.refuse(f"its output layer, of type {type(layer).__name__}, does not call F.linear")
    if step.hidden is None:
        return None
    hidden, step.hidden = step.hidden, None
    if output.shape != (*_one_token(hidden).shape[:-1], layer.weight.shape[0]):
        step.refuse("its output layer does not return whole logits for the tokens that it is given")
    return Logits.of(Product(step, hidden, layer.weight, layer.bias))


def _one_token(hidden: Tensor) -> Tensor:
    return hidden.detach()[(slice(1),) * (hidden.dim() - 1)]


def _is_opaque(layer: nn.Module) -> bool:
    """Whether this is an `nn.Linear` whose call of `F.linear` cannot be caught.

    Tensor parallelism wraps that call in collectives, and ZeRO-3 replaces the function. Such a
    layer runs on one token, and the factors are taken from its attributes.
    """
    if type(layer).forward is not nn.Linear.forward:
        return False
    return is_dtensor(layer.weight) or (
        _private.has_zero_3_replaced_linear() and "forward" not in vars(layer)
    )


class _Hidden(Tensor):
    """The real input of an output layer, which catches the layer's call of `F.linear`."""

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if Logits in types:
            return NotImplemented
        if not (step := THREAD.step) or not step.is_in_layer:
            # A forward hook has kept the layer's input.
            return Tensor.__torch_function__(function, (), args, kwargs)  # type: ignore[no-untyped-call]
        if function.__name__ == "linear":
            return _linear(step, *args, **kwargs or {})
        return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]


# torch.compile must not take these for the tensors that they appear to be.
_private.hide_from_the_compiler(Logits, _Hidden)


def _linear(step: Step, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Logits:
    if is_dtensor(weight):
        step.refuse("its output layer is split over processes, and is no nn.Linear")
    return Logits.of(Product(step, input.as_subclass(Tensor), weight, bias))

"""A fused model is an instance of a subclass that has the same name, and owns `forward`.

A class, unlike a function that is stored on the model, holds on to no instance, so each copy and
replica runs itself. The options are an attribute of the instance, and are copied with it.
"""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, update_wrapper, wraps
from types import MethodType
from typing import Any

import torch
from torch import nn

from cupyloss.transformers import _layer, _private, _scores
from cupyloss.transformers._logits import Logits
from cupyloss.transformers._outputs import Deferred, Withheld, with_logits
from cupyloss.transformers._step import THREAD, Settings, Step, refuse

_SETTINGS, _WISHES = "_cupyloss_settings", "_cupyloss_wishes"
_Function = Callable[..., Any]
_BORROWERS: Counter[nn.Module] = Counter()
_BORROWING = threading.Lock()


def fuse(model: nn.Module, settings: Settings) -> None:
    _check_labels(model, wants_loss=True)
    _layer.prepare(model, settings)
    _mark(model, settings)


def unfuse(wrapper: nn.Module) -> None:
    for module in wrapper.modules():
        _layer.unhook(module)
        vars(module).pop(_SETTINGS, None)
        _restore_class(module)


def memory_limit(model: nn.Module) -> int | None:
    return vars(model)[_SETTINGS].max_memory if _SETTINGS in vars(model) else None


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Give a model that is not fused the subclass, until the last thread is done with it."""
    _check_labels(model, wants_loss=False)
    with _BORROWING:
        _subclass(model)
        _BORROWERS[model] += 1
    try:
        yield
    finally:
        with _BORROWING:
            _BORROWERS[model] -= 1
            if not _BORROWERS[model]:
                del _BORROWERS[model]
                if _SETTINGS not in vars(model):
                    _restore_class(model)
                    for module in model.modules():
                        _layer.unhook(module)


def _check_labels(model: nn.Module, *, wants_loss: bool) -> None:
    if "labels" not in inspect.signature(type(model).forward).parameters:
        refuse(type(model).__name__, "it takes no labels", wants_loss=wants_loss)


def _restore_class(module: nn.Module) -> None:
    # Beneath a later subclass, such as FSDP's, ours stays, and does nothing without options.
    if isinstance(vars(type(module)).get("forward"), _Fusing):
        module.__class__ = type(module).__bases__[0]


def _mark(model: Any, settings: Settings) -> None:
    vars(model)[_SETTINGS] = settings
    _subclass(model)


def _subclass(model: Any) -> None:
    if not isinstance(inspect.getattr_static(type(model), "forward"), _Fusing):
        model.__class__ = _fused_class(model.__class__)


def new(stock: Any) -> Any:
    """Pickles name this function, since they cannot name a class that is made at run time."""
    return object.__new__(_fused_class(stock))


@cache
def _fused_class(stock: Any) -> type[Any]:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        reduced = stock.__reduce_ex__(self, protocol)
        return (new, (stock,), *reduced[2:]) if type(self) is fused else reduced

    def set_state(self: Any, state: dict[str, Any]) -> None:
        stock.__setstate__(self, state)
        if isinstance(old := vars(self).get("forward"), Forward020):
            del self.forward
            if old.earlier:
                self.forward = old.earlier

    def replicate(self: Any) -> Any:
        # A replica runs in a thread of its own, whose stack does not show the Trainer.
        replica = getattr(stock, _private.REPLICATE)(self)
        vars(replica)[_WISHES] = _private.trainers_wishes()
        return replica

    @wraps(stock.forward)
    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # It is looked up at each call, since libraries patch the stock class.
        return stock.forward(self, *args, **kwargs)

    # transformers looks a model up by the name and the module of its class.
    fused = type(
        stock.__name__,
        (stock,),
        {
            "__module__": stock.__module__,
            "__qualname__": stock.__qualname__,
            "__doc__": stock.__doc__,
            "__reduce_ex__": reduce,
            "__setstate__": set_state,
            _private.REPLICATE: replicate,
            "forward": _Fusing(inherited),
        },
    )
    return fused


class _Fusing:
    """Fuses whatever the model's `forward` is at the moment.

    accelerate and others store a `forward` on the instance, and later put an earlier one back. A
    descriptor with `__set__` comes before the instance's attributes, so it outlasts all of that.
    """

    def __init__(self, stock: _Function) -> None:
        self._labels_at = list(inspect.signature(stock).parameters).index("labels") - 1
        self._stock, self._of_the_class = stock, self._fused(stock)

    def __get__(self, model: nn.Module | None, owner: type | None = None) -> _Function:
        if model is None:
            return self._of_the_class
        own = model.__dict__.get("forward")
        if torch.compiler.is_compiling():
            # The compiler can make neither a method nor a wrapper.
            return partial(_call, self._labels_at, model, own or partial(self._stock, model))
        if own is None:
            return MethodType(self._of_the_class, model)
        if self._is_fused(own):
            # TRL's distillation reads `forward` and stores it again at every step.
            return own
        if isinstance(own, MethodType) and isinstance(own.__self__, type(model)):
            # A deep copy binds a method to the copy, provided that the function names no instance.
            return MethodType(self._fused(own.__func__), own.__self__)
        return update_wrapper(partial(_call, self._labels_at, model, own), own)

    def __set__(self, model: nn.Module, forward: _Function) -> None:
        vars(model)["forward"] = forward

    def __delete__(self, model: nn.Module) -> None:
        if vars(model).pop("forward", None) is None:
            raise AttributeError("forward")

    def _is_fused(self, forward: _Function) -> bool:
        if isinstance(forward, MethodType):
            return getattr(forward.__func__, "__code__", None) is self._of_the_class.__code__
        return isinstance(forward, partial) and forward.func is _call

    def _fused(self, function: _Function) -> _Function:
        labels_at = self._labels_at

        @wraps(function)
        def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return _call(labels_at, self, partial(function, self), *args, **kwargs)

        return forward


def _call(labels_at: int, model: Any, forward: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """A call that is not fused must stay one graph under `torch.compile`."""
    if _scores.KEYWORD in kwargs:
        return _scores.run(model, forward, **kwargs)
    if (settings := model.__dict__.get(_SETTINGS)) is None:
        return forward(*args, **kwargs)
    if kwargs.get(_private.TRL_HEAD):
        if settings.label_smoothing or settings.z_loss:
            refuse(type(model).__name__, "TRL computes it, with no label_smoothing or z_loss")
        return forward(*args, **kwargs)
    if (args[labels_at] if len(args) > labels_at else kwargs.get("labels")) is None:
        _refuse_a_smoothing_factor(model)
    # An evaluation that wants the logits must still report the loss that training minimises.
    elif settings.label_smoothing or settings.z_loss or _wants_the_loss_alone(model):
        return _with_labels(model, forward, args, kwargs)
    return forward(*args, **kwargs)


def _wants_the_loss_alone(model: Any) -> bool:
    if model.training or torch.is_grad_enabled():
        return True
    wishes = model.__dict__.get(_WISHES)
    return wishes.loss_alone if wishes else _private.trainers_wish("loss_alone")


def _refuse_a_smoothing_factor(model: Any) -> None:
    wishes = model.__dict__.get(_WISHES)
    if factor := wishes.smoothing_factor if wishes else _private.trainers_wish("smoothing_factor"):
        raise ValueError(
            f"cupyloss cannot fuse the loss of {type(model).__name__}: Trainer computes it from "
            f"the logits if it has a label_smoothing_factor. Leave that argument out, and call "
            f"fuse_loss(model, label_smoothing={factor})"
        )


@torch.compiler.disable(recursive=False)  # type: ignore[no-untyped-call, untyped-decorator]
def _with_labels(model: Any, forward: _Function, args: Any, kwargs: Any) -> Any:
    if (step := _begin(model)) is None:
        return forward(*args, **kwargs)
    with step.running():
        outputs = forward(*args, **kwargs)
    return _end(model, step, outputs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin(model: Any) -> Step | None:
    # A wrapper of `forward` may hold an earlier fused one, and a fused model may hold another.
    if THREAD.step and _layer.output_layer(model) in THREAD.step.layers:
        return None
    return _layer.prepare(model, vars(model)[_SETTINGS])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _end(model: Any, step: Step, outputs: Any) -> Any:
    step.check_called()
    if not step.has_loss:
        step.refuse("it does not take the cross-entropy of the result of its output layer")
    if not _wants_the_loss_alone(model):
        return with_logits(outputs, Logits.make)
    return with_logits(outputs, (lambda _: Withheld()) if _WISHES in vars(model) else Deferred)


class Forward020:
    """What version 0.2.0 stored as a fused model's `forward`. Its pickles call it `_Forward`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.earlier = state["earlier"]
        _mark(state["model"], Settings(0.0, 0.0, state["max_memory"]))

"""The stand-in for the logits, and the operations that it can pass on to the fused head."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

import cupyloss.torch as ct
from cupyloss.torch._shards import is_dtensor
from cupyloss.transformers import _private
from cupyloss.transformers._product import Product


@dataclass(frozen=True, eq=False)
class Formula:
    """The logits ``outer * tanh(inner * x)``, or without `inner` ``outer * x``.

    Here x is ``hidden @ weight.T + bias``. Each method stands for the operation of its name.
    """

    product: Product
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    inner: float | None = None
    outer: float = 1.0
    writes: int = 0
    history: tuple[Callable[[Tensor], Tensor], ...] = ()
    """The model's own operations, which make these logits of the product if they are read."""

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.weight.shape[0]))

    def on_meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def refuse(self, what: str) -> NoReturn:
        self.product.step.refuse(
            f"the fused head cannot follow what the model, an adapter or a hook does to the result "
            f"of its output layer ({what})"
        )

    def check_writes(self) -> None:
        if self.writes != self.product.writes:
            self.refuse("a change in place, which another view of the logits may share")

    def mul(self, factor: Any) -> Formula:
        if not isinstance(factor, int | float) or not 0 < factor < math.inf:
            self.refuse("a factor that is not a positive number")
        return replace(self, outer=self.outer * factor)

    def div(self, divisor: Any) -> Formula:
        return self.mul(1 / divisor if isinstance(divisor, int | float) and divisor else None)

    def tanh(self) -> Formula:
        if self.inner:
            self.refuse("a second tanh")
        return replace(self, inner=self.outer, outer=1.0)

    def add(self, term: Any) -> Formula:
        words = self.shape[-1]
        is_bias = isinstance(term, Tensor) and term.shape[-1:] == (words,) == (term.numel(),)
        if self.inner or not is_bias or isinstance(term, Logits) or term.dim() > len(self.shape):
            self.refuse("a sum with something other than a bias")
        # The division also copies the bias, which a sharded layer frees when it returns.
        bias = term.reshape(words) / self.outer
        dtype = torch.promote_types(self.dtype, term.dtype)
        return replace(self, bias=bias if self.bias is None else self.bias + bias, dtype=dtype)

    def to(self, *args: Any, **kwargs: Any) -> Formula:
        """The head stays on its own device, and its result goes where the labels are."""
        empty = self.hidden.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        if not empty.is_floating_point():
            self.refuse(f"a cast to {empty.dtype}")
        return replace(self, dtype=empty.dtype)

    def float(self) -> Formula:
        return replace(self, dtype=torch.float32)

    def contiguous(self) -> Formula:
        return self

    def reshaped(self, method: str, *args: Any) -> Formula:
        like = getattr(self.on_meta(), method)(*args)
        if like.shape[-1:] != self.shape[-1:] or like.dtype != self.dtype:
            self.refuse("a reshape of the vocabulary")
        return replace(self, hidden=self.hidden.reshape(*like.shape[:-1], self.hidden.shape[-1]))

    def getitem(self, index: Any) -> Formula:
        *rest, last = parts = index if isinstance(index, tuple) and index else (index,)
        axes = sum(_axes_taken(part) for part in parts)
        if last is ... or (axes < len(self.shape) and not any(part is ... for part in rest)):
            rest, last = [*parts], slice(None)
        if not isinstance(last, slice) or sum(map(_axes_taken, rest)) >= len(self.shape):
            self.refuse("an index that picks words")
        picked = replace(self, hidden=self.hidden[*rest, :])
        if last == slice(None):
            return picked
        if is_dtensor(self.weight):
            self.refuse("a slice of a vocabulary that is split over processes")
        bias = None if self.bias is None else self.bias[last]
        return replace(picked, weight=self.weight[last], bias=bias)

    def through(
        self, head: Callable[..., Any], labels: Tensor, temperature: Any = 1, **options: Any
    ) -> Any:
        cap = self.inner and 1 / self.inner
        return self.product.through(
            head,
            self.hidden,
            self.weight,
            labels.to(self.hidden.device),
            linear_bias=self.bias,
            softcap=cap,
            temperature=temperature * (cap or 1) / self.outer,
            max_memory=self.product.step.settings.max_memory,
            **options,
        )

    def cross_entropy(
        self, target: Tensor, *, label_smoothing: Any, size_average: Any, reduce: Any, **rest: Any
    ) -> Tensor:
        step = self.product.step
        if not step.wants_loss:
            return self.hidden.new_zeros(target.shape if rest["reduction"] == "none" else ())
        if len(self.shape) != 2 or target.is_floating_point() or {size_average, reduce} != {None}:
            self.refuse("a cross-entropy that is not of rows of logits against one label each")
        if label_smoothing and step.settings.label_smoothing:
            step.refuse("it smooths its labels already, so label_smoothing must be 0")
        loss = self.through(
            ct.linear_cross_entropy,
            target,
            label_smoothing=label_smoothing or step.settings.label_smoothing,
            z_loss=step.settings.z_loss,
            **rest,
        )
        step.has_loss = True
        return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(self.dtype)


def _axes_taken(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.dim()
    return int(part is not None and part is not ...)


def _reshape(method: str) -> Callable[..., Formula]:
    return lambda formula, *args: formula.reshaped(method, *args)


_RESHAPES = ("reshape", "view", "flatten", "squeeze", "unsqueeze")
_RULES: dict[str, Callable[..., Formula]] = {
    **dict.fromkeys(("mul", "rmul", "imul"), Formula.mul),
    **dict.fromkeys(("div", "truediv", "itruediv"), Formula.div),
    **dict.fromkeys(("add", "radd", "iadd"), Formula.add),
    **{name: _reshape(name) for name in _RESHAPES},
    "getitem": Formula.getitem,
    "tanh": Formula.tanh,
    "to": Formula.to,
    "float": Formula.float,
    "contiguous": Formula.contiguous,
}
_OF_THE_SHAPE = ("shape", "size", "ndim", "dim", "numel", "len", "dtype", "base")
_OF_THE_THREAD = ("device", "is_cuda", "is_floating_point", "requires_grad", "grad_fn")


class Logits(Tensor):
    """To autograd this is the product's empty thread. To the model it has the logits' shape."""

    formula: Formula

    @classmethod
    def of(cls, product: Product) -> Logits:
        factors = product.hidden, product.weight, product.bias
        return cls._with(product.thread, Formula(product, *factors, product.dtype))

    @classmethod
    def _with(cls, thread: Tensor, formula: Formula) -> Logits:
        logits = thread.as_subclass(cls)
        logits.formula = formula
        return logits

    def make(self) -> Tensor:
        """Return the real logits."""
        self.formula.check_writes()
        logits = self.formula.product.logits(self.as_subclass(Tensor))
        for operation in self.formula.history:
            logits = operation(logits)
        return logits

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<cupyloss's stand-in for logits of shape {tuple(self.formula.shape)}>"

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, is_attribute = kwargs or {}, function.__name__ == "__get__"
        full_name = (function.__self__ if is_attribute else function).__name__
        name = full_name.strip("_")
        if name in ("add", "mul") and args[1:] and not isinstance(args[0], cls):
            function, args = getattr(Tensor, name), (args[1], args[0], *args[2:])
        own = next(_stand_ins((*args, *kwargs.values())))
        formula, rest = own.formula, args[1:]
        if not args or args[0] is not own:
            formula.refuse(name)
        if name in _OF_THE_SHAPE:
            return function(formula.on_meta(), *rest, **kwargs)
        # A user's hook would read or change a gradient that is never made.
        if name in _OF_THE_THREAD or (name == "register_hook" and _private.only_waits(*rest)):
            return Tensor.__torch_function__(function, (), args, kwargs)  # type: ignore[no-untyped-call]
        formula.check_writes()
        thread = own.as_subclass(Tensor)
        if function is torch.nn.functional.cross_entropy:
            loss = formula.cross_entropy(*rest, **kwargs)
            return (loss + thread.sum().to(loss.dtype)).to(rest[0].device)
        # ZeRO-3 hangs its hook on an output with an autograd function that detaches it.
        is_zero_3 = _private.is_under_zero_3(formula.product.step.layers[0])
        if name == "detach" and is_zero_3 and not torch.is_grad_enabled():
            return cls._with(thread.detach(), formula)
        if name not in _RULES or (kwargs and name != "to"):
            formula.refuse(name)
        if torch.is_grad_enabled() != formula.product.step.has_gradients:
            formula.refuse(f"{name} outside autograd")
        history = (*formula.history, lambda x: function(x, *rest, **kwargs))
        formula = replace(_RULES[name](formula, *rest, **kwargs), history=history)
        if full_name in (f"{name}_", "__imul__", "__itruediv__", "__iadd__"):
            formula.product.writes += 1
            own.formula = replace(formula, writes=formula.product.writes)
            return own
        return cls._with(thread, formula)


def _stand_ins(values: Any) -> Iterator[Logits]:
    for value in values:
        if isinstance(value, Logits):
            yield value
        elif isinstance(value, list | tuple):
            yield from _stand_ins(value)

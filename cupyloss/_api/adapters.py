"""What the adapters of all frameworks do alike to present a loss."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

from cupyloss._api.publish import publish
from cupyloss._core.spec import Spec


def publish_as(
    function: Callable[..., Any],
    loss: Callable[..., Any],
    array: str,
    module: str,
    *more: inspect.Parameter,
) -> None:
    """Give it the loss's name, signature and docstring, with the framework's name for an `array`.

    `out` and `workspace` are left out, since the framework allocates.
    """
    own = [
        p.replace(annotation=p.annotation.replace("Array", array))
        if isinstance(p.annotation, str)
        else p
        for p in inspect.signature(loss).parameters.values()
        if p.name not in ("out", "workspace")
    ]
    lines, is_dropped = [], False
    for line in (inspect.getdoc(loss) or "").partition("\nExamples\n")[0].splitlines():
        if not line.startswith(" "):
            is_dropped = line.startswith(("out :", "workspace :"))
        if not is_dropped:
            lines.append(array if line == "array" else line.replace(" : array", f" : {array}"))
    publish(function, loss.__name__, [*own, *more], array, module)
    function.__doc__ = "\n".join(lines)


def spec_of(loss: Any) -> Spec:
    if not hasattr(loss, "_spec"):
        raise TypeError(
            f"loss must be a loss of cupyloss, got {loss!r}: decorate a formula with "
            f"cupyloss.elementwise_loss or cupyloss.row_loss first"
        )
    return loss._spec


class Wrapped:
    """The `function` that a framework's `wrap` has made of a `loss`.

    Pickle would look for a plain function by its name, and there find the loss itself.
    """

    def __init__(self, loss: Any, function: Callable[..., Any], wrap: Callable[..., Any]) -> None:
        self._loss, self._function, self._wrap = loss, function, wrap
        update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._wrap, (self._loss,)

    def __repr__(self) -> str:
        return f"{self._wrap.__module__}.wrap({self._loss.__qualname__})"

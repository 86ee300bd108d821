"""Give a function the name and signature under which users meet it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any


def publish(
    function: Callable[..., Any],
    name: str,
    parameters: Sequence[Parameter],
    returns: str,
    module: str = "cupyloss",
) -> None:
    # Pickle stores this public name, so a pickle outlives any move of the private modules.
    function.__module__, function.__qualname__ = module, name
    function.__name__ = name.rpartition(".")[2]
    vars(function)["__signature__"] = Signature(parameters, return_annotation=returns)

"""The names, signatures and docstrings under which users meet a loss and its methods."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any

from cupyloss._api.docstrings import METHOD_DOCS, with_shared_parameters
from cupyloss._api.publish import publish
from cupyloss._core.spec import Call, Shared, Spec


def attach_methods(
    value: Callable[..., Any], spec: Spec, methods: Iterable[Callable[..., Any]]
) -> None:
    """Make `value` the loss that `spec` describes."""
    name, declare = spec.name, spec.declare
    declared = inspect.signature(declare).parameters
    own = [*(p for p in declared.values() if p.kind != p.VAR_KEYWORD), *_SHARED]
    unreduced = [parameter for parameter in own if parameter.name != "reduction"]
    first = Parameter("grad_output", Parameter.POSITIONAL_OR_KEYWORD, annotation="Array")
    wrt, upstream = _keyword("wrt", None, "Wrt"), _keyword("grad_output", None, "Array")
    positive = _keyword("positive", False, "bool")
    signatures = {
        "backward": ([first, *own, wrt], "Array | tuple[Array, ...]"),
        "value_and_grad": ([*own, upstream, wrt], "tuple[Array, Array | tuple[Array, ...]]"),
        "workspace_size": ([*own, wrt] if spec.size_takes_wrt else own, "int"),
        "explain": ([*own, _keyword("method", "value", "str"), upstream, wrt], "Explanation"),
        "grad_and_hessian": ([*unreduced, positive], "tuple[Array, Array]"),
        "hvp": ([first.replace(name="vector"), *own], "Array"),
    }
    publish(value, spec.qualname, own, "Array", spec.module)
    value.__doc__ = with_shared_parameters(inspect.getdoc(declare) or "", spec)
    for function in methods:
        method = function.__name__
        publish(function, f"{spec.qualname}.{method}", *signatures[method], spec.module)
        function.__doc__ = METHOD_DOCS[method].format(loss=name)
        setattr(value, method, function)


def _keyword(name: str, default: object, annotation: str) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_SHARED = [
    _keyword(name, Call._field_defaults[name], annotation.__forward_arg__)
    for name, annotation in Shared.__annotations__.items()
]

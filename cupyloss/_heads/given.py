"""`log_prob_and_entropy`, which takes several ids and gives the argmax as a head with no layer."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import numpy as np

from cupyloss._api import loss
from cupyloss._api.methods import Args, Engine, Keywords, with_methods
from cupyloss._call.arrays import is_dask
from cupyloss._core.request import Request, request_for
from cupyloss._heads import api
from cupyloss._heads.ids import LogProbSlices
from cupyloss._heads.spec import Objective
from cupyloss._losses.log_prob_and_entropy import log_prob_and_entropy as _plain


@api.head(_plain, _plain._spec.inputs, slices=LogProbSlices)
@wraps(_plain._spec.declare)
def as_head(*args: Any, **kwargs: Any) -> Objective:
    _plain._spec.declare(*args, **kwargs | {"return_argmax": False})
    return Objective(
        {"temperature": kwargs.get("temperature", 1), "softcap": kwargs.get("softcap")}
    )


def needs_head(args: Args, kwargs: Keywords) -> bool:
    """Whether a call asks for more than one log-probability and the entropy of each sample."""
    if kwargs.get("return_argmax", False) is not False:
        return True
    logits = args[0] if args else kwargs.get("logits")
    labels = args[1] if len(args) > 1 else kwargs.get("labels")
    return 0 < _rank(labels) == _rank(logits)


def _rank(x: Any) -> int:
    rank: int = x.ndim if hasattr(x, "ndim") else np.ndim(x) if isinstance(x, (list, tuple)) else 0
    return rank or len(getattr(x, "shape", ()))


def _either(plain: Any, head: Any) -> Callable[..., Any]:
    def run(request: Request, *call: Any) -> Any:
        args, kwargs = call[-2:]
        if not needs_head(args, kwargs):
            return plain(request, *call)
        if is_dask(args[0] if args else kwargs.get("logits")):
            raise TypeError(
                "on Dask arrays, log_prob_and_entropy takes one label for each sample, and no "
                "return_argmax: map it over blocks of samples"
            )
        return head(request_for(as_head._spec, request.method, request.wrt), *call)

    return run


log_prob_and_entropy = _plain
log_prob_and_entropy = cast(
    "Any", with_methods(_plain._spec, Engine(*map(_either, loss.ENGINE, api.ENGINE)))
)

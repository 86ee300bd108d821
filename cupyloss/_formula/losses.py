"""The decorators that make a loss of a formula, and the functions that only formulas need."""

from __future__ import annotations

import hashlib
import inspect
import re
import uuid
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from itertools import count
from typing import Any, Literal, TypeAlias, cast, overload

import numpy as np

from cupyloss._api.loss import ENGINE, Loss, WithoutHessian
from cupyloss._api.methods import with_methods
from cupyloss._core.functor import Settings
from cupyloss._core.links import Link
from cupyloss._core.operands import CLASS_LABELS, PREDICTIONS, TARGETS, Array
from cupyloss._core.rewrite import BOUNDS
from cupyloss._core.spec import Shared, Spec
from cupyloss._formula import tracing
from cupyloss._formula.formula import LABELS, UNKNOWN, Formula

Function: TypeAlias = Callable[..., Any]
LinkName: TypeAlias = Literal["identity", "log", "logit"]

_TAKEN = {*Shared.__annotations__, BOUNDS, "reduction", "grad_output", "wrt", "method", "shared"}
BY_KEY: dict[str, FormulaSpec] = {}
_BY_TOKEN: dict[str, FormulaSpec] = {}


@overload
def elementwise_loss(formula: Function, /, *, link: LinkName | None = None) -> Loss[...]: ...
@overload
def elementwise_loss(*, link: LinkName | None = None) -> Callable[[Function], Loss[...]]: ...
def elementwise_loss(formula: Function | None = None, /, *, link: LinkName | None = None) -> Any:
    """Make a loss of a NumPy formula for one element, with a fused kernel and its derivatives.

    Parameters
    ----------
    formula : function
        Its positional parameters are arrays: the predictions, and then any that broadcast to
        them. Its keyword-only parameters are options. A number may change without compiling, and
        a bool, a string or None is compiled in.
    link : {"identity", "log", "logit"}, optional
        Whether a prediction estimates the target itself, its logarithm or its logit. A loss of
        two arrays that says so can train boosted trees.

    Returns
    -------
    Loss
        It has all the methods and shared keywords, and `reduction` defaults to "mean".

    Examples
    --------
    >>> import cupyloss as cl, numpy as np
    >>> @cl.elementwise_loss
    ... def charbonnier(predictions, targets, *, eps=1e-3):
    ...     return np.sqrt((predictions - targets) ** 2 + eps**2)
    >>> charbonnier.value_and_grad([3.0], [0.0], eps=4.0)
    (array(5.), array([0.6]))
    """
    if link not in (None, "identity", "log", "logit"):
        raise ValueError(f'link must be "identity", "log", "logit" or None, got {link!r}')
    if formula is None:
        return partial(elementwise_loss, link=link)
    return _define(formula, False, link).function


def row_loss(formula: Function, /) -> WithoutHessian[...]:
    """Make a loss of a NumPy formula for one row, with a fused kernel and its gradients.

    Parameters
    ----------
    formula : function
        It takes arrays and options as for `elementwise_loss`, and returns one number. A row has
        ``sum``, ``mean``, ``max``, ``min`` and `logsumexp`, whose results may feed one further
        round of such sums. A parameter named ``labels`` is the row's class index.

    Returns
    -------
    Loss
        It gains the keyword ``axis=-1``, and with labels ``ignore_index=None``. `reduction`
        defaults to "mean", which leaves the ignored rows out.

    Examples
    --------
    >>> import cupyloss as cl, numpy as np
    >>> @cl.row_loss
    ... def poly(logits, labels, *, epsilon=2.0):
    ...     log_p = logits[labels] - cl.logsumexp(logits)
    ...     return epsilon * (1 - np.exp(log_p)) - log_p
    >>> poly.backward(1.0, [[0.0, 0.0]], [1])
    array([[ 1., -1.]])
    """
    return cast("WithoutHessian[...]", _define(formula, True, None).function)


def logsumexp(row: Array) -> Array:
    """Return ``log(sum(exp(row)))`` in the formula of a `row_loss`, without overflow.

    An entry of -inf is left out. The difference between an entry and the result keeps its digits,
    however confident the row is, and so does its gradient.

    Parameters
    ----------
    row : array
        A row, or an expression of rows. Outside a formula it may be any array, whose last axis
        is summed.

    Examples
    --------
    >>> import cupyloss as cl, numpy as np
    >>> cl.logsumexp(np.array([1000.0, 1000.0])).round(4)
    np.float64(1000.6931)
    """
    if isinstance(row, tracing.Traced):
        return row.logsumexp()
    row = row if hasattr(row, "ndim") else np.asarray(row)
    top = np.nan_to_num(row.max(-1, keepdims=True), posinf=0, neginf=0)
    with np.errstate(divide="ignore", over="ignore"):
        return top[..., 0] + np.log(np.exp(row - top).sum(-1))


def stop_gradient(x: Array) -> Array:
    """Return `x`, which the derivatives of a formula then treat as a constant.

    Parameters
    ----------
    x : array
        Any expression of a formula. Outside a formula, this function does nothing.

    Examples
    --------
    >>> import cupyloss as cl
    >>> weighted = cl.elementwise_loss(lambda x: cl.stop_gradient(x) * x)
    >>> weighted.value_and_grad([3.0])
    (array(9.), array([3.]))
    """
    return tracing.stop_gradient(x) if isinstance(x, tracing.Traced) else x


class FormulaSpec(Spec):
    def __init__(self, formula: Formula, link: LinkName | None, token: str) -> None:
        self._formula, self._link, self._token = formula, link, token
        inputs = dict.fromkeys(formula.arrays, TARGETS) | {formula.arrays[0]: PREDICTIONS}
        inputs |= {LABELS: CLASS_LABELS} if formula.has_labels else {}
        if link and len(inputs) != 2:
            raise formula.fault("with a link, its arrays must be the scores and the targets alone")
        super().__init__(
            _declaration(formula),
            formula.functor(),
            inputs,
            mean_by_weight=formula.has_labels,
            link=Link(link) if link else None,
        )
        self.module, self.qualname = formula.function.__module__, formula.function.__qualname__
        self.title = f"wrap({self.name})"
        self.stand_ins = dict.fromkeys(formula.defaults, UNKNOWN)
        # A program that runs again gets the same keys, and so finds its compiled graphs.
        digest = hashlib.sha256(self.functor.text.encode()).hexdigest()[:12]
        keys = (f"{self.name}-{digest}-{number}" for number in count())
        self.key = next(key for key in keys if BY_KEY.setdefault(key, self) is self)

    def __reduce__(self) -> tuple[Any, ...]:
        """For cloudpickle, which sends a notebook's functions whole, as Dask does to a cluster."""
        formula = self._formula
        return _define, (formula.function, formula.has_rows, self._link, self._token)


def _define(
    function: Function, has_rows: bool, link: LinkName | None, token: str | None = None
) -> FormulaSpec:
    """The `token` stands for one definition in every process, so a worker traces it only once."""
    if token not in _BY_TOKEN:
        token = token or uuid.uuid4().hex
        spec = FormulaSpec(Formula(function, has_rows=has_rows), link, token)
        with_methods(spec, ENGINE)
        _BY_TOKEN.setdefault(token, spec)
    return _BY_TOKEN[token]


def _declaration(formula: Formula) -> Callable[..., Settings]:
    """Return the function that the author of a built-in loss writes by hand."""
    function, added = formula.function, dict[str, Any]()
    if formula.has_rows:
        added = {"axis": -1, "ignore_index": None} if formula.has_labels else {"axis": -1}
    taken = _TAKEN.union(added if formula.has_rows else ("positive", "vector"))
    for name in taken.intersection([*formula.arrays, *formula.defaults]):
        raise formula.fault(f"the loss has a keyword {name} of its own. Rename the parameter")
    keywords = formula.defaults | added | {"reduction": "mean"}
    signature = inspect.Signature(
        [
            *(
                Parameter(x, Parameter.POSITIONAL_OR_KEYWORD, annotation="Array")
                for x in formula.arrays
            ),
            *(Parameter(name, Parameter.KEYWORD_ONLY, default=x) for name, x in keywords.items()),
            Parameter("shared", Parameter.VAR_KEYWORD),
        ]
    )

    def declare(*args: Any, **kwargs: Any) -> Settings:
        # Signature.bind is slow, so it only puts a mistake into words.
        named = [x for x in formula.arrays if x in kwargs]
        given = keywords | kwargs
        is_whole = not any(x is Parameter.empty for x in given.values())
        if not is_whole or len(args) > len(formula.arrays) or named != formula.arrays[len(args) :]:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{function.__name__}(): {error}") from None
        return formula.settings(given, **{name: given[name] for name in added})

    declare.__name__, declare.__doc__ = function.__name__, _docstring(formula)
    vars(declare)["__signature__"] = signature
    return declare


def _docstring(formula: Formula) -> str:
    """The shared keywords continue its list of parameters."""
    own = inspect.getdoc(formula.function) or "A loss that has been made of a formula."
    if "\nParameters\n" in own:
        return own
    listed = f"{', '.join(formula.arrays)} : array\n    The inputs of the formula."
    summary, *rest = re.split(r"(?=\n\n(?:Returns|Examples)\n)", own, maxsplit=1)
    return f"{summary}\n\nParameters\n----------\n{listed}{''.join(rest)}"

"""The stand-ins that a formula is called with. They record what it does, or refuse it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from cupyloss._core.options import plain
from cupyloss._formula import accumulators, functions, graph
from cupyloss._formula.evaluation import of_options
from cupyloss._formula.graph import Node, Scope
from cupyloss._formula.program import Leaves

_MOST_SWEEPS = 2
ALLOWED = (
    "A formula may use operators, np.where, np.clip, NumPy's usual ufuncs, cl.stop_gradient, and "
    "expit, log_expit, logit, xlogy, xlog1py, erf, erfc, ndtr, log_ndtr and gammaln of "
    "scipy.special. A row also has sum, mean, max, min and cl.logsumexp"
)


class Refusal(TypeError, AttributeError):
    """It says what is wrong and the way out. Whoever has called the formula adds the line."""


class UnknownPrecision(Exception):
    """A refusal that is no `TypeError`, since `np.finfo` swallows those."""


class _Precision:
    """The dtype of a traced array. One trace serves all dtypes, so it can only be passed on."""

    dtype, type, kind = np.dtype(float), float, "f"

    def _refuse(self, *args: Any) -> NoReturn:
        raise UnknownPrecision(
            "one formula serves every precision, so its dtype has no limits to look up, and cannot "
            "be compared. Write the number out, or make it an option, such as eps=1e-7"
        )

    __hash__ = __eq__ = _refuse


class Trace:
    """One call of a formula."""

    def __init__(self, leaves: Leaves, options: dict[Node, float]) -> None:
        self.leaves, self.options = leaves, options
        self.guards: dict[Node, Any] = {}
        """What Python has asked of the options, and the answers. Others need another trace."""

    def decide(self, node: Node) -> Any:
        return self.guards.setdefault(node, self.evaluate(node))

    def evaluate(self, node: Node) -> Any:
        return of_options([node], list(self.options))(*self.options.values())[0]


class Traced(NDArrayOperatorsMixin):
    """An array, a number for the whole row, or an option."""

    def __init__(self, trace: Trace, node: Node, is_array: bool) -> None:
        self._trace, self._node, self._is_array = trace, node, is_array

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Traced:
        name, (out,) = ufunc.__name__, kwargs.pop("out", (None,))
        if method != "__call__" or kwargs:
            what = f"the keyword {next(iter(kwargs))} of {name}" if kwargs else f"{name}.{method}"
            raise Refusal(f"{what} is not supported. {ALLOWED}")
        result = self._apply(name, args)
        if out is None or not _traced(out, self._trace)._is_array:
            return result
        # As for a real array, `+=` shows under all its names.
        out._node = result._node
        return out

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any) -> Traced:
        name = kernel.name.removeprefix("cupyx_scipy_").removeprefix("special_")
        name = name.removeprefix("cupy_")
        return _where(*args) if name == "where" else self._apply(name, args)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (own := _ARRAY_FUNCTIONS.get(function)) is None:
            raise Refusal(f"{function.__module__}.{function.__name__} is unknown. {ALLOWED}")
        try:
            inspect.signature(own).bind(*args, **kwargs)
        except TypeError as error:
            raise Refusal(f"{function.__name__} is known only in its plain form: {error}") from None
        return own(*args, **kwargs)

    def _apply(self, name: str, args: Sequence[Any]) -> Traced:
        name = _ALIASES.get(name, name)
        if name in ("equal", "not_equal") and any(x is None or type(x) is str for x in args):
            # An option that is a number now may be "auto" or None in another call.
            return Traced(self._trace, graph.constant(name != "equal"), self._is_array)
        if name == "matmul":
            return _dot(*args)
        if all(_traced(x, self._trace)._node.type == "bool" for x in args):
            name = _OF_TWO_TRUTHS.get(name, name)
        if name in functions.OF_TRUTHS:
            return _call(functions.OF_TRUTHS[name], args, _truth)
        if name in functions.OF_NUMBERS:
            return _call(functions.OF_NUMBERS[name], args)
        raise Refusal(f"the function {name} is unknown. {ALLOWED}")

    def clip(self, min: Any = None, max: Any = None, out: None = None) -> Traced:
        bounds = (-math.inf if min is None else min, math.inf if max is None else max)
        return _call(functions.CLIP, (self, *bounds))

    def astype(self, dtype: Any, copy: bool = True) -> Traced:
        """All arithmetic has the precision of the call, so only the kind of `dtype` counts."""
        if (kind := np.dtype(dtype).kind) == "b":
            return _call(lambda x: x, [self], _truth)
        return _call(functions.OF_NUMBERS["trunc" if kind in "iu" else "positive"], [self])

    def copy(self) -> Traced:
        return Traced(self._trace, self._node, self._is_array)

    @property
    def dtype(self) -> np.dtype[Any] | _Precision:
        return np.dtype(bool) if self._node.type == "bool" else _Precision()

    def sum(self, axis: int | None = None, keepdims: bool = False) -> Traced:
        return self._accumulated(accumulators.total, axis)

    def mean(self, axis: int | None = None, keepdims: bool = False) -> Traced:
        return self.sum(axis) / self.size

    def max(self, axis: int | None = None, keepdims: bool = False) -> Traced:
        return self._accumulated(accumulators.maximum, axis)

    def min(self, axis: int | None = None, keepdims: bool = False) -> Traced:
        return self._accumulated(lambda terms: -accumulators.maximum(-terms), axis)

    def logsumexp(self) -> Traced:
        return self._accumulated(accumulators.logsumexp, None)

    @property
    def size(self) -> Traced:
        """The length of the row."""
        self._require_row("a length")
        return Traced(self._trace, functions.RINT(1 / self._trace.leaves.per_class), False)

    def _accumulated(self, along: Callable[[Node], Node], axis: int | None) -> Traced:
        self._require_row("a sum, mean, maximum or minimum")
        if axis not in (None, 0, -1):
            raise Refusal(f"a row has one axis, so leave out axis={axis!r}")
        if self._node.sweeps >= _MOST_SWEEPS:
            raise Refusal(
                "this is a third round of sums, each of which needs the one before, and a row is "
                "read at most twice. Move what all columns share out of the sum, use "
                "cl.logsumexp in the place of a maximum and a sum, or compute the first round "
                "beforehand and pass it as an array"
            )
        return Traced(self._trace, along(_number(self._node)), False)

    def _require_row(self, what: str) -> None:
        if not self._trace.leaves.has_rows:
            raise Refusal(
                f"an elementwise loss sees one element, and cannot take {what}. The keyword "
                f"reduction sums the losses, and cl.row_loss makes a loss that sees a row"
            )
        if not self._is_array:
            raise Refusal(f"only a row can give {what}, and this is a single number already")

    def __getitem__(self, index: Any) -> Traced:
        if not isinstance(index, Labels):
            raise Refusal(
                "the only index is the parameter labels of a cl.row_loss. Select by a condition "
                "with np.where, or pass the columns as arrays of their own"
            )
        self._require_row("the label's entry")
        node = graph.substituted(self._node, self._trace.leaves.at_label)
        return Traced(self._trace, node, False)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise Refusal("an array cannot be assigned to. Use np.where(condition, new, old)")

    def _is_option(self) -> bool:
        return self._node.scope is Scope.OPTIONS and not self._is_array

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` then takes an option for the number that it is."""
        return type(self._trace.options.get(self._node, self))

    def __bool__(self) -> bool:
        if self._is_option():
            return bool(self._trace.decide(_truth(self._node)))
        raise Refusal(
            "Python's if, and, or, not, max and min need one answer for a whole array. Use "
            "np.where(condition, a, b), the operators &, | and ~, np.maximum and np.minimum"
        )

    def __index__(self) -> int:
        if not self._is_option() or (number := self._trace.decide(self._node)) % 1 != 0:
            self.__float__()
        return int(number)

    def __float__(self) -> NoReturn:
        raise Refusal(
            "this needs a Python number, but a formula's arrays and options have no values while "
            f"it is compiled. Use NumPy's functions, such as np.log for math.log. {ALLOWED}"
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Refusal(f"this function needs real arrays, which a formula does not have. {ALLOWED}")

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise Refusal(f"a formula is written in NumPy, even if it is for PyTorch. {ALLOWED}")

    def __iter__(self) -> NoReturn:
        raise Refusal("an array cannot be looped over. In a cl.row_loss, use its .sum() or .max()")

    def __len__(self) -> NoReturn:
        raise Refusal("a length is not known yet. In a cl.row_loss, use the row's .size or .mean()")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        size = " A row's length is its .size." * (name == "shape")
        raise Refusal(f"the attribute {name} is unknown.{size} {ALLOWED}")

    def __format__(self, spec: str) -> str:
        """A formula that checks an option can show its value in the message."""
        return format(self._trace.evaluate(self._node), spec) if self._is_option() else "<array>"

    def __repr__(self) -> str:
        return format(self)


class Labels(NDArrayOperatorsMixin):
    """The class index of a row. All that it can do is index."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Refusal(
            "labels can only index a row, as in logits[labels]. Pass weights by class as "
            "sample_weight=weights[labels], and a label that is a number under another name"
        )

    __array_ufunc__ = __array_function__ = __array__ = __index__ = __bool__ = _refuse


def result_of(returned: Any, trace: Trace) -> Node:
    """Return the loss that a formula has returned."""
    if not isinstance(returned, Traced) or returned._is_option():
        got = "an option" if isinstance(returned, Traced) else type(returned).__name__
        raise Refusal(f"it must return one loss that is computed from its arrays, got {got}")
    if trace.leaves.has_rows and returned._is_array:
        raise Refusal(
            "a row loss must return one number for the row. End with .sum() or .mean(), or use "
            "cl.elementwise_loss for a loss of each element"
        )
    return _number(_traced(returned, trace)._node)


def _traced(value: Any, trace: Trace) -> Traced:
    if isinstance(value, Labels):
        value._refuse()
    if isinstance(value, Traced) and value._trace is trace:
        return value
    if isinstance(number := plain(value), int | float):
        return Traced(trace, graph.constant(number), False)
    if value is None or isinstance(value, str | complex):
        raise Refusal(f"{value!r} is not a real number")
    raise Refusal(
        f"this {type(value).__name__} comes from outside the formula, and a kernel cannot hold "
        f"it. Make it a positional parameter, and pass it with each call"
    )


def _number(node: Node) -> Node:
    return graph.where(node, 1, 0) if node.type == "bool" else node


def _truth(node: Node) -> Node:
    return node if node.type == "bool" else functions.UNEQUAL(node, 0)


def _call(
    function: Callable[..., Node], args: Sequence[Any], read: Callable[[Node], Node] = _number
) -> Traced:
    trace = next(x._trace for x in args if isinstance(x, Traced))
    own = [_traced(x, trace) for x in args]
    return Traced(trace, function(*(read(x._node) for x in own)), any(x._is_array for x in own))


def _where(*args: Any) -> Traced:
    if len(args) != 3:
        raise Refusal("np.where must be given a condition and both values")
    return _call(lambda c, a, b: graph.where(_truth(c), _number(a), _number(b)), args, lambda x: x)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = (min if a_min is None else a_min, max if a_max is None else a_max)
    return Traced.clip(a, *bounds)


def _dot(a: Any, b: Any) -> Traced:
    return _call(functions.multiply, (a, b)).sum()


def _filled(like: Traced, fill_value: Any) -> Traced:
    return _call(lambda _, value: value, (like, fill_value))


def saturate(x: Traced, bound: Any) -> Traced:
    """Clip to [-bound, bound], with a slope of 0 at the bounds, as PyTorch's Huber loss has it."""
    return _call(functions.SATURATE, (x, bound))


def stop_gradient(x: Traced) -> Traced:
    return _call(functions.STOP_GRADIENT, [x])


_ALIASES = {"true_divide": "divide", "mod": "remainder"}
_OF_TWO_TRUTHS = {"add": "logical_or", "multiply": "logical_and"}
_ARRAY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    np.sum: Traced.sum,
    np.mean: Traced.mean,
    **dict.fromkeys((np.max, np.amax), Traced.max),
    **dict.fromkeys((np.min, np.amin), Traced.min),
    np.dot: _dot,
    np.linalg.norm: lambda x, *, axis=None, keepdims=False: np.sqrt((x * x).sum(axis)),
    np.zeros_like: lambda x: _filled(x, 0),
    np.ones_like: lambda x: _filled(x, 1),
    np.full_like: _filled,
}

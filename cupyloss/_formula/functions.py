"""The functions of an element that a formula may use: each in HIP, in NumPy, and its derivative.

In a rule, y is the result, and d the derivative of the argument. A rule is itself a formula, so
the second derivative follows from it. The longer HIP forms are in ``formula/functions.hip``.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from typing import Any

import numpy as np

from cupyloss._cpu.maths import Logistic
from cupyloss._formula.graph import (
    DIVIDE,
    EQUAL,
    MULTIPLY,
    NEGATE,
    ONE,
    UNLESS_NAN,
    ZERO,
    Node,
    Operation,
    Term,
    as_node,
    share,
    split,
    times,
    truth,
    where,
)

Rule = Callable[..., Node]
_LOG_2, _LOG_10, _ROOT_PI = math.log(2), math.log(10), math.sqrt(math.pi)
_MOST_FACTORS = 8
"""A whole power up to this one is a product."""


def _unary(hip: str, numpy: Callable[..., Any], rule: Rule | None, **more: Any) -> Operation:
    return Operation(f"rounded({hip}({{0}}))", numpy, rule, **more)


def _binary(hip: str, numpy: Callable[..., Any], rule: Rule, **more: Any) -> Operation:
    return Operation(f"rounded({hip}({{0}}, {{1}}))", numpy, rule, **more)


def _member(name: str, numpy: Callable[[Any], Any], rule: Rule) -> Operation:
    """It takes x, and the struct that has been made of x."""
    return Operation(
        f"rounded({{1}}.{name})", lambda _, own: numpy(own), lambda y, x, z, d, _: rule(x, z, d)
    )


def _scipy(name: str, *first: int) -> Callable[[Any], Any]:
    """Only a formula that has used SciPy gets here."""
    return lambda x: np.asarray(getattr(import_module("scipy.special"), name)(*first, x), x.dtype)


def _lead(a: Any, b: Any) -> Any:
    return np.add(a > b, a >= b, dtype=np.result_type(a, b)) / 2


def _gap(a: Any, b: Any) -> Any:
    return np.where(a == b, 0, a - b)


def _hazard(x: Any) -> Any:
    return math.sqrt(2 / math.pi) / _scipy("erfcx")(x * -math.sqrt(0.5))


def _hazard_excess(x: Any, hazard: Any) -> Any:
    fraction = reduce(lambda rest, k: k / (rest - x), range(32, 0, -1), 0 * x)
    return np.where(x < -4, fraction, x + hazard)


# fmt: off
# Kinks and steps. `LEAD` is 1 where its first argument is the greater, and 1/2 at a tie.
SIGN = Operation("sign_of({0})", np.sign, vanishes=lambda _: True)
ABS = Operation("magnitude({0})", np.abs, lambda y, x, d: d * SIGN(x))
LEAD = Operation("lead({0}, {1})", _lead, vanishes=lambda _: True, nan_from=slice(0))
MAXIMUM = Operation("greater_or_nan({0}, {1})", np.maximum,
                    lambda y, a, b, da, db: da * LEAD(a, b) + db * LEAD(b, a))
MINIMUM = Operation("lesser_or_nan({0}, {1})", np.minimum,
                    lambda y, a, b, da, db: da * LEAD(b, a) + db * LEAD(a, b))
CLIP = Operation("lesser_or_nan(greater_or_nan({0}, {1}), {2})", np.clip,
                 lambda y, x, a, b, d, da, db: where(EQUAL(y, x), d, where(y < b, da, db)))
SATURATE = Operation("lesser_or_nan(greater_or_nan({0}, -({1})), {1})",
                     lambda x, b: np.clip(x, -b, b),
                     lambda y, x, b, d, db: where(ABS(x) < b, d, db * SIGN(x)))
COPYSIGN = Operation("with_sign_of({1}, {0})", np.copysign,
                     lambda y, a, b, da, db: da * SIGN(a) * SIGN(y), nan_from=slice(1))
FLOOR = Operation("floor({0})", np.floor)
RINT = Operation("rint({0})", np.rint)
FMOD = Operation("fmod({0}, {1})", np.fmod, lambda y, a, b, da, db: da - db * RINT((a - y) / b))
STOP_GRADIENT = Operation("{0}", lambda x: x)

# Powers, exponentials and logarithms.
SQUARE = Operation("rounded_product({0}, {0})", np.square, lambda y, x, d: 2 * (d * x))
SQRT = _unary("square_root", np.sqrt, lambda y, x, d: share(d / 2, y), is_steep=True)
CBRT = _unary("cube_root", np.cbrt, lambda y, x, d: share(d / 3, y * y), is_steep=True)
OF_MINUS_ONE = Operation("power_of_minus_one({0})", lambda p: np.power(-1, p))
POWER = Operation("rounded(any_power({0}, {1}, {2}))", lambda x, p, _: np.power(x, p),
                  lambda y, x, p, _, d, dp, __: times(d, times(p, power(x, p - 1)))
                  + dp * times(y, LOG(x)),
                  is_steep=True, nan_from=slice(0))
HYPOT = _binary("hypot", np.hypot,
                lambda y, a, b, da, db: da * share(a, y) + db * share(b, y), nan_from=slice(0))
EXP = _unary("any_exponential", np.exp, lambda y, x, d: d * y)
EXP2 = _unary("exp2", np.exp2, lambda y, x, d: d * _LOG_2 * y)
EXPM1 = _unary("exp_minus_one", np.expm1, lambda y, x, d: d * EXP(x))
LOG: Operation = _unary("logarithm", np.log, lambda y, x, d: d / x)
LOG2 = _unary("log2", np.log2, lambda y, x, d: d / _LOG_2 / x)
LOG10 = _unary("log10", np.log10, lambda y, x, d: d / _LOG_10 / x)
LOG1P = _unary("log_one_plus", np.log1p, lambda y, x, d: d / (1 + x))

# Trigonometric and hyperbolic functions.
SIN = _unary("sin", np.sin, lambda y, x, d: d * COS(x))
COS: Operation = _unary("cos", np.cos, lambda y, x, d: -d * SIN(x))
TAN = _unary("tan", np.tan, lambda y, x, d: d * (1 + y * y))
ARCSIN = _unary("asin", np.arcsin, lambda y, x, d: share(d, SQRT((1 - x) * (1 + x))), is_steep=True)
ARCCOS = _unary("acos", np.arccos, lambda y, x, d: -share(d, SQRT((1 - x) * (1 + x))),
                is_steep=True)
ARCTAN = _unary("arc_tangent", np.arctan, lambda y, x, d: d / (1 + x * x))
ARCTAN2 = _binary("atan2", np.arctan2, lambda y, a, b, da, db: share(
    da * share(b, HYPOT(a, b)) - db * share(a, HYPOT(a, b)), HYPOT(a, b)))
SINH = _unary("sinh", np.sinh, lambda y, x, d: d * COSH(x))
COSH: Operation = _unary("cosh", np.cosh, lambda y, x, d: d * SINH(x))
TANH = Operation("Tangent<Real>({0}).value", np.tanh, lambda y, x, d: d * TANH_SLOPE(x))
TANH_SLOPE: Operation = Operation("rounded(Tangent<Real>({0}).slope)", lambda x: np.cosh(x) ** -2,
                                  lambda y, x, d: -2 * d * y * TANH(x))
ARCSINH = _unary("asinh", np.arcsinh, lambda y, x, d: d / HYPOT(x, 1))
ARCCOSH = _unary("acosh", np.arccosh, lambda y, x, d: share(d, SQRT(x - 1) * SQRT(x + 1)),
                 is_steep=True)
ARCTANH = _unary("atanh", np.arctanh, lambda y, x, d: d / ((1 - x) * (1 + x)))

# What softplus, the sigmoid and its slope have beyond a ramp, a step at 0, and nothing.
LOGISTIC = Operation("Logistic<Real>({0})", Logistic, type="auto")
TAIL = _member("tail", Logistic.tail, lambda x, z, d: times(LEAN(x, z), d))
LEAN: Operation = _member("unfold(-{1}.unlikely)", lambda z: -z.sign * z.unlikely,
                          lambda x, z, d: times(BEND(x, z), d))
BEND: Operation = _member("likely * {1}.unlikely", lambda z: z.likely * z.unlikely,
                          lambda x, z, d: -times(BEND(x, z) * TANH(x / 2), d))
GAP = Operation("select({0} == {1}, Real(0), {0} - {1})", _gap, lambda y, a, b, da, db: da - db)
RAMP = Operation("select({2} >= 0, {0}, {1})", lambda a, b, gap: np.maximum(a, b),
                 lambda y, a, b, gap, da, db, _: where(gap >= 0, da, db), nan_from=slice(0))

# The normal distribution. Its hazard is the density over `NDTR`, and tends to -x on the left.
ERF = _unary("erf", _scipy("erf"), lambda y, x, d: d * (2 / _ROOT_PI) * EXP(-SQUARE(x)))
ERFC = _unary("erfc", _scipy("erfc"), lambda y, x, d: d * (-2 / _ROOT_PI) * EXP(-SQUARE(x)))
NORMAL = Operation("Normal<Real>({0})", lambda x: x, type="auto")
LOG_NDTR = _member("log_share()", _scipy("log_ndtr"), lambda x, z, d: d * HAZARD(x, z))
HAZARD: Operation = _member("hazard()", _hazard, lambda x, z, d: -d * times(
    HAZARD(x, z), HAZARD_EXCESS(x, HAZARD(x, z))))
HAZARD_EXCESS: Operation = Operation("hazard_excess({0}, {1})", _hazard_excess)

GAMMALN = _unary("log_gamma", _scipy("gammaln"), lambda y, x, d: d * DIGAMMA(x))
DIGAMMA: Operation = _unary("digamma", _scipy("digamma"), lambda y, x, d: d * TRIGAMMA(x))
TRIGAMMA: Operation = _unary("trigamma", _scipy("polygamma", 1), None)
# fmt: on

NOT = truth("!{0}", np.logical_not)
AND = truth("{0} && {1}", np.logical_and)
OR = truth("{0} || {1}", np.logical_or)
UNEQUAL = truth("{0} != {1}", np.not_equal)


def multiply(a: Node, b: Node) -> Node:
    """A formula's own product, in which 0 times infinity is NaN."""
    a, b = (a, b) if b.value is None else (b, a)
    return b if a is ONE else SQUARE(a) if a is b else MULTIPLY(a, b)


def divide(a: Node, b: Node) -> Node:
    return DIVIDE(a, b) if a is ZERO or (a.may_vanish and not b.value) else a / b


def power(x: Node, term: Term) -> Node:
    p = (exponent := as_node(term)).value
    if p == 0.5:
        return SQRT(x)
    if p is None or not p.is_integer() or abs(p) > _MOST_FACTORS:
        return POWER(x, exponent, OF_MINUS_ONE(exponent))
    if p <= 0:
        return power(1 / x, -p) if p else ONE
    return x if p == 1 else multiply(x, power(x, p - 1)) if p % 2 else SQUARE(power(x, p / 2))


def logaddexp(a: Node, b: Node) -> Node:
    is_finite = any(x.value is not None and math.isfinite(x.value) for x in (a, b))
    gap = a - b if is_finite else GAP(a, b)
    if gap.op is NEGATE:
        # So that the functions of x and of -x share one exponential.
        a, b, gap = b, a, -gap
    return split(RAMP(a, b, gap), TAIL(gap, LOGISTIC(gap)))


def expit(x: Node) -> Node:
    return 1 - expit(-x) if x.op is NEGATE else split(where(x >= 0, 1, 0), LEAN(x, LOGISTIC(x)))


def logit(p: Node) -> Node:
    odds = p / (1 - p)
    return where(ABS(p - 0.5) < 0.25, LOG1P((2 * p - 1) / (1 - p)), LOG(odds))


def _weighted_log(shift: int) -> Operation:
    """``x * log(z + shift)``, which is 0 where x is, unless z is NaN."""
    # The third argument is the logarithm.
    return Operation(
        "select({0} == 0 && {1} == {1}, Real(0), rounded_product({0}, {2}))",
        lambda x, z, log_z: np.where((x == 0) & (z == z), 0, x * log_z),
        lambda y, x, z, log_z, d, dz, _: times(d, log_z) + times(share(x, z + shift), dz),
        nan_from=slice(2),
    )


XLOGY, XLOG1PY = _weighted_log(0), _weighted_log(1)


def _truncated(a: Node, b: Node) -> tuple[Node, Node]:
    """What a quotient that is rounded towards 0 leaves, and whether that was rounded up."""
    rest = FMOD(a, b)
    return rest, multiply(SIGN(rest), SIGN(b)) < 0


def remainder(a: Node, b: Node) -> Node:
    rest, is_above = _truncated(a, b)
    return where(is_above, rest + b, rest)


def floor_divide(a: Node, b: Node) -> Node:
    rest, is_above = _truncated(a, b)
    whole = RINT(divide(a - where(EQUAL(b, 0), 0, rest), b))
    return STOP_GRADIENT(where(is_above, whole - 1, whole))


def _unless_missing(op: Operation) -> Rule:
    return lambda a, b: where(UNEQUAL(a, a), b, where(UNEQUAL(b, b), a, op(a, b)))


OF_NUMBERS: dict[str, Rule] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": multiply,
    "divide": divide,
    "negative": lambda x: -x,
    "positive": lambda x: x,
    "reciprocal": lambda x: 1 / x,
    "power": power,
    "float_power": power,
    "remainder": remainder,
    "floor_divide": floor_divide,
    "fabs": ABS,
    "fmax": _unless_missing(MAXIMUM),
    "fmin": _unless_missing(MINIMUM),
    "heaviside": lambda x, at_0: UNLESS_NAN(x, where(EQUAL(x, 0), at_0, where(x > 0, 1, 0))),
    "ceil": lambda x: -FLOOR(-x),
    "trunc": lambda x: STOP_GRADIENT(COPYSIGN(FLOOR(ABS(x)), x)),
    "deg2rad": lambda x: x * (math.pi / 180),
    "radians": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "degrees": lambda x: x * (180 / math.pi),
    "logaddexp": logaddexp,
    "logaddexp2": lambda a, b: logaddexp(a * _LOG_2, b * _LOG_2) / _LOG_2,
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "equal": EQUAL,
    "not_equal": UNEQUAL,
    "isnan": lambda x: UNEQUAL(x, x),
    "isinf": lambda x: EQUAL(ABS(x), math.inf),
    "isfinite": lambda x: ABS(x) < math.inf,
    "signbit": lambda x: COPYSIGN(1, x) < 0,
    "expit": expit,
    "log_expit": lambda x: -logaddexp(ZERO, -x),
    "logit": logit,
    "xlogy": lambda x, z: XLOGY(x, z, LOG(z)),
    "xlog1py": lambda x, z: XLOG1PY(x, z, LOG1P(z)),
    "erf": ERF,
    "erfc": ERFC,
    "ndtr": lambda x: ERFC(x * -math.sqrt(0.5)) / 2,
    "log_ndtr": lambda x: LOG_NDTR(x, NORMAL(x)),
    "gammaln": GAMMALN,
    **{
        op.numpy.__name__: op
        for op in (
            *(SIGN, ABS, MAXIMUM, MINIMUM, COPYSIGN, FLOOR, RINT, FMOD, SQUARE, SQRT, CBRT, HYPOT),
            *(EXP, EXP2, EXPM1, LOG, LOG2, LOG10, LOG1P, SIN, COS, TAN, ARCSIN, ARCCOS, ARCTAN),
            *(ARCTAN2, SINH, COSH, TANH, ARCSINH, ARCCOSH, ARCTANH),
        )
    },
}
"""By the name of the ufunc in NumPy or `scipy.special`."""

OF_TRUTHS: dict[str, Rule] = {
    **dict.fromkeys(("logical_not", "invert"), NOT),
    **dict.fromkeys(("logical_and", "bitwise_and"), AND),
    **dict.fromkeys(("logical_or", "bitwise_or"), OR),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), UNEQUAL),
}

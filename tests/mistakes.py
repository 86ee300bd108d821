"""Calls that must be refused, each one small change away from a call that works."""

from typing import Any, NamedTuple

import numpy as np

from tests.arrays import F16, F32, F64, arrange
from tests.cases import indices
from tests.operators import (
    BINARY,
    CROSS_ENTROPY,
    FOCAL,
    MULTI_MARGIN,
    REPRESENTATIVES,
    TRIPLET,
    draw_getitem,
)
from tests.problems import FUSED, GETITEM, VALUE, OnHost

NAN, INF = float("nan"), float("inf")
N, C = 37, 24
EITHER = (TypeError, ValueError)


def valid(operator):
    """Return a problem that works, and its most complete method."""
    if operator == GETITEM:
        return draw_getitem((50, C), indices(50, N)), VALUE
    return REPRESENTATIVES[operator].draw((N, C)), FUSED


class Mistake(NamedTuple):
    operator: str
    id: str
    changes: dict[str, Any]
    error: Any
    words: tuple[str, ...]
    """What the message must hold: the argument's name, what it got, and what would be right."""

    def __str__(self):
        return f"{self.operator}-{self.id}"


MISTAKES = []


def mistake(operator, name, changes, error, *words):
    MISTAKES.append(Mistake(str(operator), name, changes, error, words))


def option(operator, name, value, error, *mend):
    mistake(operator, f"{name}={value!r}", {name: value}, error, name, repr(value), *mend)


def zeros(*shape, dtype=F32):
    return np.zeros(shape, dtype)


for loss in REPRESENTATIVES.values():
    first, second = loss.inputs[:2]
    option(loss, "reduction", "avg", ValueError, "mean")
    option(loss, "reduction", None, EITHER, "none")
    option(loss, "wrt", "weights", ValueError, first)
    option(loss, "wrt", 0, TypeError, "name")
    option(loss, "wrt", (), ValueError, first)
    option(loss, "check", "yes", TypeError, "True")
    for name, value, words in [
        ("complex", zeros(N, C, dtype=np.complex64), ("complex64", "float32")),
        ("masked", OnHost(np.ma.masked_all((N, C), F32)), ("masked", "filled")),
        ("text", "scores", ("float32",)),
        ("none", None, ("None", "array")),
        ("ragged", [[1.0, 2.0], [3.0]], ("array",)),
    ]:
        # Text and lists send the call to the CPU, so the second input must be there too.
        host = {name: OnHost(valid(loss.name)[0].inputs[name]) for name in loss.inputs[1:]}
        changes = {first: value} | ({} if isinstance(value, np.ndarray) else host)
        mistake(loss, f"{name}-input", changes, EITHER, first, *words)
    mistake(loss, "missing-input", {second: None}, TypeError, second, "None")
    mistake(
        loss,
        "sample-weights",
        {"sample_weight": zeros(5)},
        ValueError,
        "sample_weight",
        "(5,)",
        str(N),
    )
    mistake(loss, "divisors", {"divisor": zeros(N)}, ValueError, "divisor", f"({N},)", "0-d")
    mistake(
        loss,
        "upstream-of-a-sum",
        {"grad_output": zeros(N), "reduction": "sum"},
        ValueError,
        "grad_output",
        f"({N},)",
        "()",
    )
    mistake(loss, "out-unpaired", {"out": zeros(N, C)}, EITHER, "out", "tuple")
    for name, value, error, words in [
        ("shape", zeros(C, N), ValueError, (f"{C, N}", f"{N, C}")),
        ("dtype", zeros(N, C, dtype=F64), TypeError, ("float64", "float32")),
        ("list", [0.0], TypeError, ("list",)),
        ("broadcast", arrange(zeros(N, C), "repeated"), ValueError, ("overlaps itself",)),
    ]:
        mistake(loss, f"out-{name}", {"out": (None, value), "wrt": first}, error, "out", *words)
    if loss.has_axis:
        option(loss, "axis", 2, ValueError, "[-2, 1]")
        option(loss, "axis", -1.0, TypeError, "integer")
        mistake(loss, "no-axis", {first: zeros()}, ValueError, first, "0-d")
    else:
        mistake(
            loss, "targets-enlarge", {first: zeros(N, 1)}, ValueError, second, f"{N, C}", f"{N, 1}"
        )
        mistake(
            loss, "targets-as-classes", {second: zeros(N, dtype=int)}, ValueError, second, f"({N},)"
        )
        mistake(
            loss,
            "wrt-integers",
            {second: zeros(N, C, dtype=int), "wrt": second},
            EITHER,
            second,
            "float",
        )

for loss in (CROSS_ENTROPY, MULTI_MARGIN):
    first = loss.inputs[0]
    swapped = {first: zeros(N, dtype=int), "labels": zeros(N, C)}
    mistake(loss, "swapped", swapped, EITHER, "labels", f"({first}, labels)")
    mistake(
        loss,
        "one-hot",
        {"labels": zeros(N, C, dtype=int)},
        ValueError,
        "labels",
        "softmax_cross_entropy",
    )
    mistake(
        loss, "one-hot-floats", {"labels": zeros(N, C)}, EITHER, "labels", "softmax_cross_entropy"
    )
    mistake(loss, "float-labels", {"labels": zeros(N)}, TypeError, "labels", "float32", "astype")
    mistake(
        loss,
        "column",
        {"labels": zeros(N, 1, dtype=int)},
        ValueError,
        "labels",
        f"{N, 1}",
        "reshape",
    )
    mistake(
        loss, "few-labels", {"labels": zeros(1, dtype=int)}, ValueError, "labels", "(1,)", f"({N},)"
    )
    mistake(
        loss,
        "weight-per-sample",
        {"weight": zeros(N)},
        ValueError,
        "weight",
        f"({C},)",
        "sample_weight",
    )
    mistake(loss, "wrt-labels", {"wrt": "labels"}, ValueError, "wrt", first)
    labels = np.where(np.arange(N) == 5, 99, 0)
    mistake(
        loss, "label", {"labels": labels, "check": True}, IndexError, "labels[5]", "99", f"[0, {C})"
    )

option(FOCAL, "alpha", 1.5, ValueError, "[0, 1]")
option(FOCAL, "alpha", NAN, ValueError, "[0, 1]")
option(FOCAL, "alpha", [0.25, 0.75], TypeError, "number")
option(FOCAL, "gamma", -1.0, ValueError, "at least 0")
option(FOCAL, "gamma", NAN, ValueError, "at least 0")
option(FOCAL, "gamma", INF, ValueError, "finite")
option(FOCAL, "gamma", "2", TypeError, "number")
mistake(
    BINARY, "pos-weight", {"pos_weight": zeros(N)}, ValueError, "pos_weight", f"({N},)", f"{N, C}"
)
option(CROSS_ENTROPY, "label_smoothing", 1.5, ValueError, "[0, 1]")
option(CROSS_ENTROPY, "label_smoothing", NAN, ValueError, "[0, 1]")
option(CROSS_ENTROPY, "ignore_index", 1.0, TypeError, "integer")
option(MULTI_MARGIN, "p", 3, ValueError, "1 or 2")
option(MULTI_MARGIN, "margin", NAN, ValueError, "finite")
option(TRIPLET, "p", 0, ValueError, "above 0")
option(TRIPLET, "p", NAN, ValueError, "above 0")
option(TRIPLET, "p", -INF, ValueError, "above 0")
option(TRIPLET, "margin", -1.0, ValueError, "at least 0")
option(TRIPLET, "eps", NAN, ValueError, "finite")
option(TRIPLET, "swap", "no", TypeError, "False")
mistake(TRIPLET, "length", {"negative": zeros(N, 1)}, ValueError, "negative", f"{N, 1}", f"{N, C}")
mistake(TRIPLET, "rank", {"positive": zeros(C)}, ValueError, "positive", f"({C},)", "rank")
mistake(TRIPLET, "batch", {"negative": zeros(5, C)}, ValueError, "negative", f"{5, C}", "broadcast")

BAD_INDEX = (IndexError, TypeError, ValueError)
mistake(
    GETITEM,
    "gradient-shape",
    {"grad_output": zeros(N, 5)},
    ValueError,
    "grad_output",
    f"{N, 5}",
    f"{N, C}",
)
mistake(
    GETITEM,
    "complex",
    {"grad_output": zeros(N, C, dtype=np.complex64)},
    TypeError,
    "grad_output",
    "complex64",
)
mistake(GETITEM, "array-for-shape", {"shape": zeros(50, C)}, EITHER, "shape")
mistake(GETITEM, "float-shape", {"shape": (50.0, C)}, TypeError, "shape", "integer")
mistake(GETITEM, "negative-shape", {"shape": (-1, C)}, ValueError, "shape", "-1")
mistake(GETITEM, "float-index", {"index": zeros(N)}, BAD_INDEX, "index", "float32", "integer")
mistake(GETITEM, "float-slice", {"index": slice(0, float(N))}, BAD_INDEX, "index", "integer")
mistake(GETITEM, "zero-step", {"index": slice(0, N, 0)}, BAD_INDEX, "index", "step")
mistake(GETITEM, "too-many", {"index": (0, 0, 0)}, BAD_INDEX, "index", "3", "2")
mistake(GETITEM, "two-ellipses", {"index": (..., ...)}, BAD_INDEX, "index")
mistake(
    GETITEM,
    "arrays-disagree",
    {"index": (indices(50, N), indices(C, 5))},
    BAD_INDEX,
    "index",
    f"({N},)",
    "(5,)",
)
mistake(GETITEM, "mask-length", {"index": np.ones(N, bool)}, BAD_INDEX, "index", str(N), "50")
mistake(GETITEM, "integer", {"index": 50, "grad_output": zeros(C)}, IndexError, "index", "50")
mistake(
    GETITEM,
    "index",
    {"index": np.where(np.arange(N) == 5, -51, 0), "check": True},
    IndexError,
    "[5]",
    "-51",
    "50",
)
mistake(
    GETITEM,
    "accumulate-into-nothing",
    {"accumulate": True, "out": None},
    EITHER,
    "accumulate",
    "out",
)
mistake(GETITEM, "out-shape", {"out": zeros(N, C)}, ValueError, "out", f"{N, C}", f"{50, C}")
mistake(
    GETITEM, "out-dtype", {"out": zeros(50, C, dtype=F16)}, TypeError, "out", "float16", "float32"
)
mistake(
    GETITEM,
    "out-broadcast",
    {"out": arrange(zeros(50, C), "repeated")},
    ValueError,
    "out",
    "overlaps itself",
)
option(GETITEM, "deterministic", "no", TypeError, "False")

for operator in (*REPRESENTATIVES, GETITEM):
    mistake(
        operator,
        "workspace-dtype",
        {"workspace": zeros(2**16)},
        TypeError,
        "workspace",
        "float32",
        "uint8",
    )
    stepped = arrange(zeros(2**16, dtype=np.uint8), "stepped")
    mistake(
        operator, "workspace-strided", {"workspace": stepped}, ValueError, "workspace", "contiguous"
    )

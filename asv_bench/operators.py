"""A case of each size for every operator of cupyloss, under its public name."""

from __future__ import annotations

import inspect

from asv_bench.cases import OPERATORS, Case

SIZES = ("small", "medium", "large")
"""Bound by the cost of a call; beyond a CPU's nearest caches; beyond those of a GPU."""
SHORT_NAMES = dict(sorted((operator.function, op) for op, operator in OPERATORS.items()))

_ROWS = ("32x10", "500x1000", "32768x1000")
_BOXES = ("32x4", "100000x4", "2097152x4")
_HEADS = ("32x16 words=100", "256x64 words=2000", "4096x1024 words=32000")
# Each is a shape and any options. An operator that is not here takes rows.
_SHAPES = {
    **dict.fromkeys(("iou", "diou", "giou", "ciou"), _BOXES),
    **dict.fromkeys(("lince", "linkl", "linjs", "linlogprob"), _HEADS),
    "multilabel": tuple(f"{shape} labels=3" for shape in _ROWS),
    "dice": tuple(f"{shape} axis=1" for shape in ("2x3x8x8", "2x8x128x256", "8x19x512x512")),
    "ssim": tuple(
        f"{shape} data_range=1" for shape in ("1x1x16x16", "2x3x192x192", "16x3x512x512")
    ),
    "ctc": ("12x2x8 labels=3", "100x16x256 labels=20", "500x32x1024 labels=100"),
    "rnnt": ("2x6x4x8", "4x50x16x128", "16x200x51x512"),
    "linrnnt": ("2x6x4x8 words=8", "4x50x16x32 words=128", "16x200x51x256 words=512"),
    "getitem": ("32x10", "4000x128", "1000000x64"),
}


def case_of(function: str, size: str, dtype: str, pass_: str) -> Case | None:
    """Return None for the value of `getitem_backward`, which is only a gradient."""
    op = SHORT_NAMES[function]
    shape, _, options = _SHAPES.get(op, _ROWS)[SIZES.index(size)].partition(" ")
    if op != "getitem":
        return Case.parse(f"{op} {shape} {dtype} c mean {pass_} {options}")
    indices = 2 * int(shape.partition("x")[0])
    return None if pass_ == "fwd" else Case.parse(f"{op} {shape} {dtype} c {indices} bwd")


def exported() -> list[str]:
    """Return the operators of the cupyloss that is installed, which may be an earlier commit's."""
    import cupyloss

    functions = filter(inspect.isfunction, (getattr(cupyloss, name) for name in cupyloss.__all__))
    return sorted(x.__name__ for x in functions if hasattr(x, "explain"))

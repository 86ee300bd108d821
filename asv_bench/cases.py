"""One description of a benchmark case, and the arrays and memory traffic that follow from it."""

from __future__ import annotations

import ast
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

DTYPES: dict[str, np.dtype[Any]] = {
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "i64": np.dtype(np.int64),
    "bool": np.dtype(np.bool_),
}


class Operator(NamedTuple):
    function: str
    inputs: str
    """A word for each: one of `_VALUES`, or "labels", "lists" of them, "sign" for a row, or the
    weight of a "layer". The labels and lengths of a speech loss follow by themselves."""
    is_elementwise: bool = False
    differentiated: int = 1
    """How many of the leading inputs get a gradient."""


OPERATORS = {
    "focal": Operator("sigmoid_focal_loss", "normal binary", True),
    "bce": Operator("binary_cross_entropy_with_logits", "normal binary", True),
    "mse": Operator("mse_loss", "normal normal", True),
    "l1": Operator("l1_loss", "normal normal", True),
    "huber": Operator("huber_loss", "normal normal", True),
    "smoothl1": Operator("smooth_l1_loss", "normal normal", True),
    "logcosh": Operator("log_cosh_loss", "normal normal", True),
    "quantile": Operator("quantile_loss", "normal normal", True),
    "poisson": Operator("poisson_nll_loss", "normal positive", True),
    "tweedie": Operator("tweedie_loss", "normal positive", True),
    "gaussian": Operator("gaussian_nll_loss", "normal normal positive", True),
    "logloss": Operator("binary_cross_entropy", "open binary", True),
    "softmargin": Operator("soft_margin_loss", "normal signs", True),
    "hinge": Operator("hinge_loss", "normal signs", True),
    "embedding": Operator("hinge_embedding_loss", "positive signs", True),
    "ranking": Operator("margin_ranking_loss", "normal normal signs", True, 2),
    "sparsefocal": Operator("sparse_sigmoid_focal_loss", "normal labels", True),
    "ce": Operator("sparse_softmax_cross_entropy", "normal labels"),
    "softce": Operator("softmax_cross_entropy", "normal shares"),
    "softfocal": Operator("softmax_focal_loss", "normal labels"),
    "nll": Operator("nll_loss", "normal labels"),
    "kl": Operator("softmax_kl_div", "normal normal"),
    "kldiv": Operator("kl_div", "normal shares"),
    "js": Operator("softmax_js_div", "normal normal"),
    "logprob": Operator("log_prob_and_entropy", "normal labels"),
    "margin": Operator("multi_margin_loss", "normal labels"),
    "multilabel": Operator("multilabel_margin_loss", "normal lists"),
    "cosine": Operator("cosine_embedding_loss", "normal normal sign", differentiated=2),
    "triplet": Operator("triplet_margin_loss", "normal normal normal", differentiated=3),
    "iou": Operator("box_iou_loss", "boxes boxes"),
    "diou": Operator("distance_box_iou_loss", "boxes boxes"),
    "giou": Operator("generalized_box_iou_loss", "boxes boxes"),
    "ciou": Operator("complete_box_iou_loss", "boxes boxes"),
    "dice": Operator("dice_loss", "normal labels"),
    "ctc": Operator("ctc_loss", "normal"),
    "rnnt": Operator("rnnt_loss", "normal"),
    "ssim": Operator("ssim_loss", "open open"),
    "lince": Operator("linear_cross_entropy", "normal layer labels", differentiated=2),
    "linlogprob": Operator("linear_log_prob_and_entropy", "normal layer labels", differentiated=2),
    "linkl": Operator("linear_kl_div", "normal layer normal layer", differentiated=2),
    "linjs": Operator("linear_js_div", "normal layer normal layer", differentiated=2),
    "linrnnt": Operator("linear_rnnt_loss", "normal layer", differentiated=2),
    "getitem": Operator("getitem_backward", "normal"),
}
_VALUES: dict[str, dict[str, Any]] = {
    "normal": {},
    "binary": {"values": "binary"},
    "bool": {"values": "binary", "dtype": "bool"},
    "soft": {"values": "uniform"},
    "signs": {"values": "binary", "scale": 2, "shift": -1},
    "open": {"values": "uniform", "scale": 0.9, "shift": 0.05},
    "positive": {"values": "uniform", "scale": 4, "shift": 0.5},
    "shares": {"values": "uniform", "scale": 1e-4, "dtype": "f32"},
    "boxes": {"values": "boxes", "scale": 100},
}
_LOSS_AXES = {
    "dice": slice(2),
    "ssim": slice(-2),
    "ctc": slice(1, 2),
    "rnnt": slice(1),
    "linrnnt": slice(1),
}
YARDSTICK = "add"
"""Not ours: ``cupy.add``, whose call time is what one launch and one allocation cost."""
LAYOUTS = {
    "c": "contiguous",
    "t": "first and last axes swapped in memory",
    "m": "only the first input swapped",
    "s": "every second row",
    "o": "one element off alignment",
    "zipf": "contiguous, with skewed indices",
}
PASSES = ("fwd", "bwd", "both")
LARGE_US = 15.0
"""A case is large when its floor takes this long, so that memory rather than launching rules."""

_ZIPF_SKEW = 1.2
_CLASS_WEIGHTS = ("weight", "pos_weight")
# These options shape the inputs; all others go to the operator as they are.
_INPUT_OPTIONS = (
    *_CLASS_WEIGHTS,
    "sample_weight",
    "targets",
    "skew",
    "along",
    "start",
    "broadcast",
    "labels",
    "words",
)


@dataclass(frozen=True)
class Operand:
    """One input array: its geometry, and the distribution of its values."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: str = "c"
    values: str = "normal"
    """One of normal, uniform (0 to 1), binary, boxes, or index (below `bound`, as k^-skew)."""
    bound: int = 0
    skew: float = 0.0
    scale: float = 1.0
    shift: float = 0.0
    """These two apply to all values but normal ones."""
    listed: int = 0
    """If not 0, each row has so many labels, and is filled up with -1."""

    @property
    def nbytes(self) -> int:
        """Those that must be read: of a list, only as far as its first -1."""
        shape = (*self.shape[:-1], self.listed + 1) if self.listed else self.shape
        return math.prod(shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Case:
    """What to time. Its name, such as ``ce 8192x1000 bf16 c mean both axis=0``, says it all.

    For getitem, `shape` is that of the result and `reduction` the number of indices, which
    are on axis 0 unless the option ``along`` names another. With ``start`` they are a slice.
    A triplet's ``broadcast`` counts the leading inputs that have length 1 on the last axis but one.
    For CTC and the multi-label margin, ``labels`` is how many each sample has. A ``linear_``
    loss has the shape of its hidden states, and a layer of so many ``words``.
    """

    op: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    reduction: str
    pass_: str
    options: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def parse(cls, name: str) -> Case:
        words = name.split()
        if len(words) < 6:
            raise ValueError(f"{name!r} should read: operator shape dtype layout reduction pass")
        op, shape, dtype, layout, reduction, pass_, *options = words
        for word, known in (
            (op, [*OPERATORS, YARDSTICK]),
            (dtype, list(DTYPES)),
            (layout, list(LAYOUTS)),
            (pass_, list(PASSES)),
        ):
            if word not in known:
                raise ValueError(f"{name!r} has {word!r} in place of one of {', '.join(known)}")
        lengths = tuple(int(length) for length in shape.split("x"))
        return cls(op, lengths, dtype, layout, reduction, pass_, tuple(map(_parse_option, options)))

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        options = [key if value is True else f"{key}={value}" for key, value in self.options]
        words = [self.op, shape, self.dtype, self.layout, self.reduction, self.pass_, *options]
        return " ".join(words)

    def option(self, key: str, default: Any = None) -> Any:
        return dict(self.options).get(key, default)

    @property
    def function(self) -> str:
        return OPERATORS[self.op].function

    @property
    def is_loss(self) -> bool:
        return self.op in OPERATORS and self.op != "getitem"

    @property
    def is_elementwise(self) -> bool:
        return self.is_loss and OPERATORS[self.op].is_elementwise

    @property
    def keywords(self) -> dict[str, Any]:
        """The operator's keyword arguments, other than arrays."""
        keywords = {key: value for key, value in self.options if key not in _INPUT_OPTIONS}
        is_reducible = self.is_loss and self.op not in ("logprob", "linlogprob")
        return {**keywords, "reduction": self.reduction} if is_reducible else keywords

    @property
    def row_length(self) -> int:
        """Classes or features in a row; for getitem, elements behind one index."""
        if self.op == "getitem":
            return math.prod(self.shape) // self.shape[self.option("along", 0)]
        return self.shape[self.option("axis", -1)]

    @property
    def skew(self) -> float:
        return float(self.option("skew", _ZIPF_SKEW)) if self.layout == "zipf" else 0.0

    @property
    def loss_shape(self) -> tuple[int, ...]:
        """The shape of the unreduced loss."""
        if self.op in _LOSS_AXES:
            return self.shape[_LOSS_AXES[self.op]]
        return self.shape if self.is_elementwise else self._rows

    @property
    def _rows(self) -> tuple[int, ...]:
        axis = self.option("axis", -1) % len(self.shape)
        return self.shape[:axis] + self.shape[axis + 1 :]

    @property
    def positional(self) -> list[Operand]:
        first = Operand("x", self.shape, self.dtype, {"m": "t"}.get(self.layout, self.layout))
        other = replace(first, layout="c" if self.layout == "m" else self.layout)
        if self.op == "ctc":
            frames, batch, classes = self.shape
            return [first, *_transcripts(batch, frames, self.option("labels", 1), classes)]
        if self.op == "triplet":
            inputs = [first, replace(other, name="positive"), replace(other, name="negative")]
            shared, shape = self.option("broadcast", 0), (*self.shape[:-2], 1, self.shape[-1])
            return [replace(x, shape=shape) for x in inputs[:shared]] + inputs[shared:]
        if self.op == "getitem":
            count, axis = int(self.reduction), self.option("along", 0)
            index = Operand("index", (count,), "i64", "c", "index", self.shape[axis], self.skew)
            rows = replace(first, shape=(*self.shape[:axis], count, *self.shape[axis + 1 :]))
            return [rows, index] if self.option("start") is None else [rows]
        if self.op == YARDSTICK:
            return [first, replace(other, name="y")]
        own, *kinds = OPERATORS[self.op].inputs.split()
        classes, width = self.option("words", self.row_length), self.shape[-1]
        labels = Operand("labels", self._rows, "i64", "c", "index", classes)
        layer, bound = Operand("layer", (classes, width), self.dtype, "c", "uniform"), width**-0.5
        special = {
            "layer": replace(layer, scale=2 * bound, shift=-bound),
            "labels": labels,
            "lists": replace(labels, shape=self.shape, listed=self.option("labels", 1)),
            "sign": Operand("signs", self._rows, self.dtype, **_VALUES["signs"]),
        }
        operands = [replace(first, **_VALUES[own])]
        for name, usual in zip(("targets", "third", "fourth"), kinds, strict=False):
            kind = self.option(name, usual)
            operand = special.get(kind) or replace(other, name=name, **_VALUES[kind])
            operands.append(replace(operand, name=name) if kind == "layer" else operand)
        if self.op in ("rnnt", "linrnnt"):
            batch, frames, cells, _ = self.shape
            operands += _transcripts(batch, frames, cells - 1, classes)
        return operands

    @property
    def operands(self) -> list[Operand]:
        """The positional inputs, then the arrays that are passed by keyword."""
        operands = self.positional
        for name in filter(self.option, _CLASS_WEIGHTS):
            operands.append(Operand(name, (self.row_length,), self.dtype, "c", "uniform"))
        if self.option("sample_weight"):
            operands.append(Operand("sample_weight", self.loss_shape, self.dtype, "c", "uniform"))
        if self.is_loss and self.pass_ == "bwd" and self.reduction == "none":
            layout = "t" if self.is_elementwise and self.layout == "t" else "c"
            operands.append(Operand("grad_output", self.loss_shape, self.dtype, layout))
        return operands

    @property
    def differentiated(self) -> int:
        return OPERATORS[self.op].differentiated

    @property
    def input_bytes(self) -> int:
        return sum(operand.nbytes for operand in self.operands)

    @property
    def output_bytes(self) -> int:
        itemsize = DTYPES[self.dtype].itemsize
        whole = math.prod(self.shape) * itemsize
        if not self.is_loss:
            return whole
        loss = math.prod(self.loss_shape) * itemsize if self.reduction == "none" else 4
        if "reduction" not in self.keywords:  # The log-probabilities and the entropies.
            loss = 2 * math.prod(self.loss_shape) * itemsize
        gradients = sum(operand.nbytes for operand in self.positional[: self.differentiated])
        return {"fwd": loss, "bwd": gradients, "both": loss + gradients}[self.pass_]

    def floor_us(self, bandwidth: float) -> float:
        """The time to read each input and write each output once, at `bandwidth` bytes a second."""
        nbytes = self.input_bytes + self.output_bytes
        if self.op == "nll":  # It reads only the label's score.
            nbytes -= self.positional[0].nbytes // self.row_length * (self.row_length - 1)
        return nbytes / bandwidth * 1e6


def _transcripts(batch: int, frames: int, count: int, classes: int) -> list[Operand]:
    """The labels, of which none is the blank, and the lengths of the frames and of the labels."""
    labels = Operand("labels", (batch, count), "i64", "c", "index", classes - 1, shift=1)
    lengths = replace(labels, name="frames", shape=(batch,), bound=1, shift=frames)
    return [labels, lengths, replace(lengths, name="lengths", shift=count)]


def as_case(case: Case | str) -> Case:
    return case if isinstance(case, Case) else Case.parse(case)


def _parse_option(word: str) -> tuple[str, Any]:
    key, equals, text = word.partition("=")
    if not equals:
        return key, True
    try:
        return key, math.inf if text == "inf" else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return key, text

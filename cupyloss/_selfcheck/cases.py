"""The self-check's calls: a loss of each family, every dtype, and each kind of kernel."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import log
from typing import Any

import ml_dtypes
import numpy as np

import cupyloss
from cupyloss._core.blocks import NDArray
from cupyloss._core.operands import Array

F16, BF16, F32, F64 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))


@dataclass(frozen=True)
class Case:
    """A loss of a prediction and its targets. All inputs have their samples along axis 0."""

    operator: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return self.operator

    def inputs(self, rng: np.random.Generator) -> list[NDArray]:
        return [self._normal(rng), rng.random(self.shape).astype(self.dtype)]

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        loss = getattr(cupyloss, self.operator)
        value, gradients = loss.value_and_grad(*arrays, reduction="sum", **self.options)
        return (value, *gradients) if isinstance(gradients, tuple) else (value, gradients)

    def expected(self, arrays: Sequence[NDArray]) -> Sequence[NDArray]:
        """The NumPy path in float64, which shares no maths with the kernels."""
        return self.run([x if x.dtype.kind == "i" else x.astype(F64) for x in arrays])

    def _normal(self, rng: np.random.Generator) -> NDArray:
        return rng.standard_normal(self.shape).astype(self.dtype)


class Labelled(Case):
    def inputs(self, rng: np.random.Generator) -> list[NDArray]:
        samples = list(self.shape)
        classes = samples.pop(self.options.get("axis", -1))
        return [self._normal(rng), rng.integers(classes, size=samples)]


class Triplets(Case):
    def inputs(self, rng: np.random.Generator) -> list[NDArray]:
        return [self._normal(rng) for _ in range(3)]


class Logits(Case):
    def inputs(self, rng: np.random.Generator) -> list[NDArray]:
        return [self._normal(rng), self._normal(rng)]


class Boxes(Case):
    def inputs(self, rng: np.random.Generator) -> list[NDArray]:
        return [
            (rng.random(self.shape) + np.array([0, 0, 1, 1])).astype(self.dtype) for _ in range(2)
        ]


class Transducer(Case):
    """Each sample has two labels."""

    def inputs(self, rng: np.random.Generator) -> list[NDArray]:
        samples, frames, *_, classes = self.shape
        labels = rng.integers(1, classes, (samples, 2))
        return [self._normal(rng), labels, np.full(samples, frames), np.full(samples, 2)]


class Speech(Transducer):
    """CTC has time first, so its arrays are turned for the call."""

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        value, gradient = super().run([arrays[0].swapaxes(0, 1), *arrays[1:]])
        return value, gradient.swapaxes(0, 1)


class Lookup(Case):
    """The gradient of picking rows from a table, whose shape is the option."""

    def inputs(self, rng: np.random.Generator) -> list[NDArray]:
        return [self._normal(rng), rng.integers(self.options["shape"][0], size=self.shape[0])]

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return (cupyloss.getitem_backward(arrays[0], self.options["shape"], arrays[1]),)


@dataclass(frozen=True, kw_only=True)
class Known(Case):
    """One sample with an answer in closed form, which would show a fault that both paths share."""

    prediction: Sequence[float]
    target: int | Sequence[float]
    value: float
    gradient: Sequence[float]

    def inputs(self, rng: np.random.Generator) -> list[NDArray]:
        return [np.array([self.prediction], self.dtype), np.array([self.target])]

    def expected(self, arrays: Sequence[NDArray]) -> Sequence[NDArray]:
        return np.array(self.value), np.array([self.gradient])


class Tensors(Case):
    """PyTorch makes the inputs on a stream of its own, so each library meets the other's stream."""

    @property
    def title(self) -> str:
        return f"{self.operator} of PyTorch's tensors"

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        if isinstance(arrays[0], np.ndarray):
            return super().run(arrays)
        torch = importlib.import_module("torch")
        with torch.cuda.stream(torch.cuda.Stream()):
            return super().run([torch.from_dlpack(array).clone() for array in arrays])


ON_TENSORS = Tensors("mse_loss", F32, (6301, 80))
CASES: Sequence[Case] = (
    Case("sigmoid_focal_loss", F32, (6301, 80)),
    Case("sigmoid_focal_loss", BF16, (6301, 80), {"gamma": 1.5}),
    Case("binary_cross_entropy_with_logits", F64, (250_007,)),
    Labelled("sparse_softmax_cross_entropy", F32, (50_021, 10)),
    Labelled("sparse_softmax_cross_entropy", BF16, (509, 1000), {"label_smoothing": 0.1}),
    Labelled("sparse_softmax_cross_entropy", F16, (9, 50_257)),
    Labelled("sparse_softmax_cross_entropy", F32, (3, 19, 96, 96), {"axis": 1}),
    Labelled("multi_margin_loss", F32, (509, 1000), {"p": 2}),
    Labelled("multi_margin_loss", F16, (5003, 100)),
    Triplets("triplet_margin_loss", F32, (1021, 256)),
    Triplets("triplet_margin_loss", BF16, (331, 768)),
    Case("huber_loss", F16, (250_007,)),
    Case("poisson_nll_loss", F32, (6301, 80)),
    Logits("softmax_kl_div", BF16, (31, 8192)),
    Boxes("box_iou_loss", F32, (20_011, 4)),
    Labelled("dice_loss", F32, (2, 5, 96, 96), {"axis": 1}),
    Case("ssim_loss", F32, (3, 67, 601), {"data_range": 1, "padding": "same"}),
    Speech("ctc_loss", F32, (101, 5, 4)),
    Transducer("rnnt_loss", F32, (101, 5, 3, 29)),
    Lookup("getitem_backward", F32, (2039, 256), {"shape": (5000, 256)}),
    Lookup("getitem_backward", BF16, (8191, 64), {"shape": (10, 64)}),
    Lookup("getitem_backward", F32, (60_013,), {"shape": (1000,)}),
    Lookup("getitem_backward", F32, (60_013, 3), {"shape": (20_000, 3)}),
    Known(
        "sparse_softmax_cross_entropy",
        F64,
        (1, 3),
        prediction=(log(1), log(2), log(5)),
        target=2,
        value=log(8 / 5),
        gradient=(1 / 8, 2 / 8, -3 / 8),
    ),
    Known(
        "binary_cross_entropy_with_logits",
        F64,
        (1, 2),
        prediction=(0, log(3)),
        target=(1.0, 0.0),
        value=log(2) + log(4),
        gradient=(-1 / 2, 3 / 4),
    ),
    Known(
        "huber_loss",
        F64,
        (1, 2),
        prediction=(0.5, -3),
        target=(0.0, 0.0),
        value=1 / 8 + 5 / 2,
        gradient=(1 / 2, -1),
    ),
)

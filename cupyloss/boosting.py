"""Objectives for XGBoost and LightGBM, from any loss that has ``grad_and_hessian``."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from cupyloss._api.loss import Loss
from cupyloss._core import options as _options
from cupyloss._core.blocks import NDArray
from cupyloss._core.slots import LABELS
from cupyloss._gpu.runtime import require_gpu

__all__ = ["lightgbm_objective", "xgboost_objective"]

_RESERVED = ("axis", "reduction", "sample_weight", "positive", "out", "workspace", "check", "dtype")


def xgboost_objective(loss: Loss[...], *, gpu: bool = False, **options: Any) -> _Objective:
    """Return `loss` as the ``obj`` of `xgboost.train`, or the ``objective`` of an estimator.

    The Hessian takes its positive form, and the data set's weights apply. A multi-class Hessian is
    doubled, as XGBoost's own is, so that learning rates and penalties carry over.

    Parameters
    ----------
    loss : function
        A loss of `cupyloss` that has ``grad_and_hessian``.
    gpu : bool
        Copy each round's scores to the current GPU, compute there, and copy the results back.
    **options
        The options of `loss`, such as ``gamma`` or ``label_smoothing``.

    Returns
    -------
    callable
        It can be pickled.
    """
    return _XGBoostObjective(loss, gpu, options)


def lightgbm_objective(loss: Loss[...], *, gpu: bool = False, **options: Any) -> _Objective:
    """Return `loss` as the ``objective`` of `lightgbm.train`'s parameters, or of an estimator.

    The Hessian takes its positive form, and the data set's weights apply. With C classes it is
    multiplied by C / (C - 1), as LightGBM's own is, so that learning rates and penalties carry
    over.

    Parameters
    ----------
    loss : function
        A loss of `cupyloss` that has ``grad_and_hessian``.
    gpu : bool
        Copy each round's scores to the current GPU, compute there, and copy the results back.
    **options
        The options of `loss`, such as ``gamma`` or ``label_smoothing``.

    Returns
    -------
    callable
        It can be pickled.
    """
    return _LightGBMObjective(loss, gpu, options)


class _Objective:
    """Pickled models hold the names of the subclasses and of these attributes: keep them."""

    def __init__(self, loss: Loss[...], gpu: bool, options: dict[str, Any]) -> None:
        if not hasattr(loss, "grad_and_hessian"):
            raise TypeError(
                f"loss must be a loss of cupyloss that has grad_and_hessian, such as "
                f"cupyloss.sigmoid_focal_loss, got {getattr(loss, '__name__', loss)!r}"
            )
        self.loss, self.gpu, self.options = loss, _options.flag("gpu", gpu), options
        known = inspect.signature(loss).parameters.values()
        allowed = [p.name for p in known if p.kind is p.KEYWORD_ONLY and p.name not in _RESERVED]
        for name in options.keys() - allowed:
            raise TypeError(f"an objective of {loss.__name__} takes {allowed}, got {name!r}")
        # A bad option should fail here, and not once the data is loaded.
        numbers = {name: value for name, value in options.items() if name not in loss._spec.inputs}
        scores = np.empty((0, 2) if self._is_multiclass else 0)
        loss.workspace_size(scores, np.empty(0, int), **numbers)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"<objective {self.loss.__name__}{options}, gpu={self.gpu}>"

    def __call__(
        self, y_true: Any, y_pred: Any, sample_weight: Any = None
    ) -> tuple[NDArray, NDArray]:
        """Take an estimator's arguments, or the ``(scores, data set)`` that ``train`` passes."""
        # Both libraries read this signature: one counts the parameters, one looks for the last.
        if hasattr(y_pred, "get_label"):
            y_true, y_pred, sample_weight = y_pred.get_label(), y_true, y_pred.get_weight()
        scores = np.asarray(y_pred)
        check_labels = self._classes if self._is_multiclass else self._targets
        arrays = [scores, check_labels(np.asarray(y_true), scores), None]
        if sample_weight is not None and len(sample_weight):
            is_multilabel = scores.ndim == 2 and not self._is_multiclass
            arrays[2] = np.reshape(sample_weight, (-1, 1) if is_multilabel else -1)

        gradient, hessian = self._on_gpu(*arrays) if self.gpu else self._derivatives(*arrays)
        if self._is_multiclass:
            hessian *= self._damping(scores.shape[1])
        return gradient, hessian

    def _damping(self, classes: int) -> float:
        """How much the library overstates a diagonal Hessian, as all classes step at once."""
        raise NotImplementedError

    @property
    def _is_multiclass(self) -> bool:
        return LABELS in self.loss._spec.slots

    def _derivatives(self, scores: Any, labels: Any, weight: Any) -> tuple[Any, Any]:
        return self.loss.grad_and_hessian(
            scores, labels, sample_weight=weight, positive=True, **self.options
        )

    def _on_gpu(self, scores: Any, labels: Any, weight: Any) -> tuple[NDArray, NDArray]:
        runtime = require_gpu()

        def upload(array: NDArray) -> Any:
            # LightGBM's scores are in Fortran order, which is kept to spare the host a transpose.
            return runtime.upload(array.T).T if np.isfortran(array) else runtime.upload(array)

        # Classes stay on the host, where the loss checks them.
        labels = labels if self._is_multiclass else upload(labels)
        weight = None if weight is None else upload(weight)
        gradient, hessian = self._derivatives(upload(scores), labels, weight)
        return runtime.download(gradient), runtime.download(hessian)

    def _classes(self, labels: NDArray, scores: NDArray) -> NDArray:
        if scores.ndim != 2 or scores.shape[1] < 2:
            raise ValueError(
                f"{self.loss.__name__} needs a score per class, got shape {scores.shape}: set "
                f"num_class, or for two classes use a binary loss"
            )
        with np.errstate(invalid="ignore"):
            classes = labels.astype(np.int64)
        _require(classes == labels, labels, "whole numbers")
        return classes

    def _targets(self, labels: NDArray, scores: NDArray) -> NDArray:
        if labels.size != scores.size:
            raise ValueError(
                f"{self.loss.__name__} needs a label per score, got {labels.size} for shape "
                f"{scores.shape}: for several classes use sparse_softmax_cross_entropy"
            )
        # Only the targets of logits are probabilities.
        if "logits" in self.loss._spec.inputs:
            _require((labels >= 0) & (labels <= 1), labels, "in [0, 1]")
        return labels.reshape(scores.shape)


class _XGBoostObjective(_Objective):
    def _damping(self, classes: int) -> float:
        return 2.0


class _LightGBMObjective(_Objective):
    def _damping(self, classes: int) -> float:
        return classes / (classes - 1)


def _require(is_valid: NDArray, labels: NDArray, wanted: str) -> None:
    if not is_valid.all():
        position = int(is_valid.argmin())
        raise ValueError(f"labels must be {wanted}, got {labels.flat[position]} at {position}")

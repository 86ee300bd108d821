"""Objectives and metrics for ``xgboost.train`` and ``lightgbm.train``."""

from __future__ import annotations

from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from cupyloss._api.loss import Loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.options import flag
from cupyloss.boosting._lightgbm_settings import Settings
from cupyloss.boosting._newton import newton
from cupyloss.boosting._steps import Steps
from cupyloss.boosting._task import Task, row_weights


def xgboost_objective(loss: Loss[...], *, gpu: bool = False, **options: Any) -> _Objective:
    """Return `loss` as the ``obj`` of `xgboost.train`.

    The Hessian takes its positive form, and the data set's weights apply. A multi-class Hessian is
    doubled, as XGBoost's own is, so that learning rates and penalties carry over.

    Parameters
    ----------
    loss : function
        A loss of `cupyloss` that suits trees.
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
    """Return `loss` as the ``objective`` of `lightgbm.train`'s parameters.

    The Hessian takes its positive form, and the data set's weights apply. With C classes it is
    multiplied by C / (C - 1), as LightGBM's own is, so that learning rates and penalties carry
    over. Parameters that LightGBM applies to its own objectives alone, such as
    ``scale_pos_weight``, ``neg_bagging_fraction`` and ``sigmoid``, are refused.

    Parameters
    ----------
    loss : function
        A loss of `cupyloss` that suits trees.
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


def xgboost_metric(loss: Loss[...], **options: Any) -> _Metric:
    """Return the weighted mean of `loss` as the ``custom_metric`` of `xgboost.train`.

    It takes raw scores, which XGBoost passes when it has an ``obj``. XGBoost rounds a custom
    metric to six decimals.

    Parameters
    ----------
    loss : function
        A loss of `cupyloss` that suits trees. Its name is the metric's.
    **options
        The options of `loss`.

    Returns
    -------
    callable
        It can be pickled.
    """
    return _Metric(loss, options)


def lightgbm_metric(loss: Loss[...], **options: Any) -> _Metric:
    """Return the weighted mean of `loss` as the ``feval`` of `lightgbm.train`.

    It takes raw scores, which LightGBM passes when its objective is a custom one.

    Parameters
    ----------
    loss : function
        A loss of `cupyloss` that suits trees. Its name is the metric's.
    **options
        The options of `loss`.

    Returns
    -------
    callable
        It can be pickled.
    """
    return _LightGBMMetric(loss, options)


class _Objective:
    """Pickled models hold the names of the subclasses and of these attributes: keep them."""

    def __init__(self, loss: Loss[...], gpu: bool, options: dict[str, Any]) -> None:
        Task(loss, options)
        self.loss, self.gpu, self.options = loss, flag("gpu", gpu), options

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"<objective {self.loss.__name__}{options}, gpu={self.gpu}>"

    def __call__(
        self, y_true: Any, y_pred: Any, sample_weight: Any = None
    ) -> tuple[NDArray, NDArray]:
        """Take an estimator's arguments, or the ``(scores, data set)`` that ``train`` passes."""
        # Both libraries read this signature: one counts the parameters, one looks for the last.
        task = Task(self.loss, self.options)
        scores, labels, weights = _unpack(task, y_true, y_pred, sample_weight)
        if task.link == "softmax" and (scores.ndim != 2 or scores.shape[1] < 2):
            raise ValueError(
                f"{task.name} needs a score per class, got shape {scores.shape}: set "
                f"num_class, or for two classes use a binary loss"
            )
        steps = self._steps.setdefault(y_pred if hasattr(y_pred, "get_label") else self, Steps())
        settings = self._read(task, y_pred)
        return self.step(task, scores, labels, weights, gpu=self.gpu, steps=steps, **settings)

    @cached_property
    def _steps(self) -> WeakKeyDictionary[Any, Steps]:
        """One for each data set, as a cross-validation trains its folds by turns."""
        return WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_steps"}

    def _read(self, task: Task, data: Any) -> dict[str, float]:
        """Check the library's settings, if it shows them, and return those that `newton` takes."""
        return {}

    @classmethod
    def step(
        cls, task: Task, scores: NDArray, labels: NDArray, weights: NDArray | None, **where: Any
    ) -> tuple[NDArray, NDArray]:
        gradient, hessian = newton(task, scores, labels, weights, **where)
        if task.link == "softmax" and scores.ndim == 2:
            hessian *= cls._damping(scores.shape[1])
        return gradient, hessian

    @staticmethod
    def _damping(classes: int) -> float:
        """How much the library overstates a diagonal Hessian, as all classes step at once."""
        raise NotImplementedError


class _XGBoostObjective(_Objective):
    __module__ = "cupyloss.boosting"

    @staticmethod
    def _damping(classes: int) -> float:
        return 2.0


class _LightGBMObjective(_Objective):
    __module__ = "cupyloss.boosting"

    def _read(self, task: Task, data: Any) -> dict[str, float]:
        settings = Settings(getattr(data, "params", None) or {})
        settings.check_data_set(task)
        return {"least_leaf": settings.least_leaf}

    @staticmethod
    def _damping(classes: int) -> float:
        return classes / (classes - 1)


class _Metric:
    def __init__(self, loss: Loss[...], options: dict[str, Any]) -> None:
        self.loss, self.options, self.__name__ = loss, options, Task(loss, options).name

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """Take an estimator's arguments, or the ``(scores, data set)`` that ``train`` passes."""
        task = Task(self.loss, self.options)
        value = task.mean(*_unpack(task, y_true, y_pred, sample_weight))
        return self._report(value, hasattr(y_pred, "get_label"))

    def _report(self, value: float, to_train: bool) -> Any:
        return (self.__name__, value) if to_train else value


class _LightGBMMetric(_Metric):
    def _report(self, value: float, to_train: bool) -> Any:
        is_higher_better = False
        return self.__name__, value, is_higher_better


def _unpack(
    task: Task, y_true: Any, y_pred: Any, weights: Any
) -> tuple[NDArray, NDArray, NDArray | None]:
    if hasattr(y_pred, "get_label"):
        y_true, y_pred, weights = y_pred.get_label(), y_true, y_pred.get_weight()
    scores = np.asarray(y_pred)
    return scores, task.labels(y_true, scores), row_weights(weights)

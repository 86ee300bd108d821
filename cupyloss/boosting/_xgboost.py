"""XGBoost's estimators, with a loss of ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xgboost

from cupyloss._api.loss import Loss
from cupyloss._core.blocks import NDArray
from cupyloss.boosting import _estimator as shared
from cupyloss.boosting._callables import _XGBoostObjective
from cupyloss.boosting._task import Link, Task, row_weights

# A saved model names one of XGBoost's own objectives, which applies the link when it predicts.
_OBJECTIVES: dict[Link, str] = {
    "identity": "reg:squarederror",
    "exp": "count:poisson",
    "sigmoid": "binary:logistic",
    "softmax": "multi:softprob",
}
# These set each leaf to a quantile of its residuals, which no custom objective can.
_REFITTING = {"l1_loss": "reg:absoluteerror", "quantile_loss": "reg:quantileerror"}
_SETTINGS = {
    "quantile_alpha": ("quantile",),
    "huber_slope": ("delta",),
    "tweedie_variance_power": ("power",),
}
_COMPANIONS = {"sample_weight": "sample_weight_eval_set", "base_margin": "base_margin_eval_set"}


class _WithLoss(shared.WithLoss):
    _default_objective: str
    base_score: Any
    callbacks: Any
    eval_metric: Any
    max_delta_step: float | None
    scale_pos_weight: float | None

    def get_xgb_params(self) -> dict[str, Any]:
        """Return the parameters that go to the booster."""
        params = super().get_xgb_params()  # type: ignore[misc]
        # set_params sends these to a fitted booster, whose objective holds the link.
        hidden = (*shared.OWN_PARAMETERS, *(["objective"] if self.loss else []))
        return {name: value for name, value in params.items() if name not in hidden}

    def _fit_loss(self, task: Task, fit: Callable[..., Any], arguments: shared.Arguments) -> None:
        self._drop_ignored(arguments, _COMPANIONS)
        labels = shared.on_host(arguments["y"]).astype(np.float32)
        labels = labels.ravel() if labels.shape[1:] == (1,) else labels
        link = shared.link_of(task, labels)
        built_in = _REFITTING.get(task.name, _OBJECTIVES[link])
        # Loading a model sets the objective to its link.
        self._refuse_rivals(task, (None, self._default_objective, built_in), _SETTINGS)
        labels = task.labels(labels, labels)
        weights = shared.checked_weights(arguments["sample_weight"], labels)
        if link == "sigmoid" and self.scale_pos_weight not in (None, 1):
            weights = self._favoured(labels, weights)

        threads = self._threads("nthread")

        def objective(y_true: Any, scores: NDArray, sample_weight: Any = None) -> Any:
            return _XGBoostObjective.step(task, scores, labels, weights, threads=threads)

        params: dict[str, Any] = {"objective": built_in}
        if task.name == "quantile_loss":
            params["quantile_alpha"] = np.ravel(task.quantile).tolist()
        if link == "exp" and self.max_delta_step is None:
            # XGBoost bounds the leaves of its Poisson objective, but not of its Tweedie one.
            params["max_delta_step"] = 0.7 if task.options.get("power", 1) == 1 else 0
        is_started = self.base_score is not None or arguments.get("xgb_model") is not None
        if not is_started and task.name not in _REFITTING:
            params["base_score"] = _base_score(task, link, labels, weights)
        setup = _Setup(task, params, reports=self.eval_metric is None)
        with shared.replaced(
            self,
            objective=built_in if task.name in _REFITTING else objective,
            eval_metric=setup.metric if setup.reports else _of_scores(self.eval_metric, link),
            callbacks=[setup, *(self.callbacks or ())],
        ):
            fit(self, **arguments)

    def _favoured(self, labels: NDArray, weights: NDArray | None) -> NDArray | None:
        if labels.ndim == 2:
            raise ValueError(
                "with several labels for each row, give binary_cross_entropy_with_logits a "
                "pos_weight, or sigmoid_focal_loss an alpha, in place of scale_pos_weight"
            )
        return shared.favouring(float(self.scale_pos_weight or 0), labels, weights)


class _Setup(xgboost.callback.TrainingCallback):  # type: ignore[misc]
    """Sets what ``fit`` overrides under a custom objective, and reports the loss unrounded."""

    def __init__(self, task: Task, params: dict[str, Any], reports: bool) -> None:
        super().__init__()
        self.name, self.params, self.reports = task.name, params, reports
        self.values: list[float] = []

        def metric(y_true: NDArray, scores: NDArray, sample_weight: Any = None) -> float:
            labels = task.labels(y_true, scores)
            self.values.append(task.mean(scores, labels, row_weights(sample_weight)))
            return self.values[-1]

        metric.__name__ = task.name
        self.metric = metric

    def before_training(self, model: Any) -> Any:
        model.set_param(self.params | {"disable_default_eval_metric": self.reports})
        return model

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        # XGBoost keeps six decimals of a custom metric, and a small loss would never improve.
        for history, value in zip(evals_log.values(), self.values, strict=False):
            history[self.name][-1] = value
        self.values.clear()
        return False


def _base_score(task: Task, link: Link, labels: NDArray, weights: NDArray | None) -> str:
    """XGBoost takes a prediction, except for several classes, and a vector as a string."""
    score = shared.start(task, link, labels, weights)
    return str(np.ravel(score if link == "softmax" else shared.linked(link, score)).tolist())


def _of_scores(metrics: Any, link: Link) -> Any:
    if isinstance(metrics, list | tuple):
        return [_of_scores(metric, link) for metric in metrics]
    return shared.on_predictions(metrics, link) if callable(metrics) else metrics


class XGBClassifier(_WithLoss, xgboost.XGBClassifier):  # type: ignore[misc]
    __doc__ = shared.DOC.format(parent="xgboost.XGBClassifier", example="sigmoid_focal_loss")
    __module__ = "cupyloss.boosting"
    _default_objective = _OBJECTIVES["sigmoid"]

    def __init__(
        self,
        *,
        loss: Loss[...] | None = None,
        loss_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.loss, self.loss_options = loss, loss_options
        super().__init__(**kwargs)

    fit = shared.fit_with_loss(xgboost.XGBClassifier.fit)


class XGBRegressor(_WithLoss, xgboost.XGBRegressor):  # type: ignore[misc]
    __doc__ = shared.DOC.format(parent="xgboost.XGBRegressor", example="huber_loss")
    __module__ = "cupyloss.boosting"
    _default_objective = _OBJECTIVES["identity"]

    def __init__(
        self,
        *,
        loss: Loss[...] | None = None,
        loss_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.loss, self.loss_options = loss, loss_options
        super().__init__(**kwargs)

    fit = shared.fit_with_loss(xgboost.XGBRegressor.fit)

"""XGBoost's estimators, with a loss of ours."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xgboost

from cupyloss._api.loss import Loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.links import LinkName
from cupyloss.boosting import _estimator as shared
from cupyloss.boosting._callables import _XGBoostObjective
from cupyloss.boosting._newton import POISSON_STEP
from cupyloss.boosting._steps import Steps
from cupyloss.boosting._task import Task, row_weights

# A saved model names one of XGBoost's own objectives, which applies the link when it predicts.
_OBJECTIVES: dict[LinkName, str] = {
    "identity": "reg:squarederror",
    "log": "count:poisson",
    "logit": "binary:logistic",
    "softmax": "multi:softprob",
}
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
    monotone_constraints: Any
    objective: Any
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
        given = self.get_xgb_params()
        for name in _SETTINGS:
            if given.get(name) is not None:
                task.refuse_setting(name, given[name], _SETTINGS[name])
        refitting = _refitting(task)
        # Loading a model sets the objective to the one that it names.
        built_in = refitting.get("objective", _OBJECTIVES[link])
        if self.objective not in (None, self._default_objective, built_in):
            raise ValueError(f"give loss or objective, not both: got {self.objective!r}")
        if _constrains(self.monotone_constraints):
            # XGBoost sets the leaves to their quantiles with no regard to the constraints.
            refitting, labels = {}, _one_for_each_quantile(task, arguments, labels)
        labels = task.labels(labels, labels)
        weights = shared.checked_weights(arguments["sample_weight"], labels)
        # XGBoost's squared error obeys it too, for labels of exactly 1.
        if (link == "logit" or task.power == 0) and self.scale_pos_weight not in (None, 1):
            weights = self._favoured(labels, weights)

        threads = shared.threads(given.get("nthread"), given.get("n_jobs"))
        least_leaf, steps = float(given.get("min_child_weight") or 1), Steps()

        def objective(y_true: Any, scores: NDArray, sample_weight: Any = None) -> Any:
            gradient, curvature = _XGBoostObjective.step(
                task, scores, labels, weights, threads=threads, least_leaf=least_leaf, steps=steps
            )
            if task.power == 1 and self.max_delta_step is not None:
                # XGBoost's Poisson objective takes its damping from this setting too.
                curvature *= math.exp(self.max_delta_step - POISSON_STEP)
            return gradient, curvature

        params: dict[str, Any] = {"objective": _OBJECTIVES[link]} | refitting
        if link == "log" and self.max_delta_step is None:
            # XGBoost bounds the leaves of its Poisson objective, but not of its Tweedie one.
            params["max_delta_step"] = POISSON_STEP if task.power in (None, 1) else 0
        if self.base_score is None and arguments.get("xgb_model") is None and not refitting:
            params["base_score"] = _base_score(task, link, labels, weights)
        setup = _Setup(task, params, reports=self.eval_metric is None)
        with shared.replaced(
            self,
            objective=refitting.get("objective", objective),
            eval_metric=setup.metric if setup.reports else _of_scores(self.eval_metric, link),
            callbacks=[setup, *(self.callbacks or ())],
        ):
            fit(self, **arguments)

    def _favoured(self, labels: NDArray, weights: NDArray | None) -> NDArray | None:
        if labels.ndim == 2:
            raise ValueError(
                "with several labels for each row, give the loss's own weight of positives in "
                "loss_options, such as pos_weight or alpha, in place of scale_pos_weight"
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


def _refitting(task: Task) -> dict[str, Any]:
    """Choose an objective that sets each leaf to a quantile, as no custom objective can."""
    if task.quantile is None:
        return {}
    if task.facts.quantile == 0.5:
        return {"objective": "reg:absoluteerror"}
    return {"objective": "reg:quantileerror", "quantile_alpha": np.ravel(task.quantile).tolist()}


def _constrains(constraints: Any) -> bool:
    """XGBoost takes their signs in a sequence, a dictionary or a string."""
    signs = list(constraints.values()) if isinstance(constraints, Mapping) else constraints
    return "1" in signs if isinstance(signs, str) else bool(np.any(signs))


def _one_for_each_quantile(task: Task, arguments: shared.Arguments, labels: NDArray) -> NDArray:
    """Under a custom objective, XGBoost has as many outputs as the labels have columns."""
    count = np.size(task.quantile)
    if count == 1 or labels.ndim == 2:
        return labels

    def repeated(y: Any) -> NDArray:
        return np.repeat(shared.on_host(y).astype(np.float32).reshape(-1, 1), count, 1)

    arguments["eval_set"] = [(X, repeated(y)) for X, y in arguments.get("eval_set") or ()]
    arguments["y"] = repeated(labels)
    return arguments["y"]


def _base_score(task: Task, link: LinkName, labels: NDArray, weights: NDArray | None) -> str:
    """XGBoost takes a prediction, except for several classes, and a vector as a string."""
    score = shared.start(task, link, labels, weights)
    return str(np.ravel(score if link == "softmax" else shared.linked(link, score)).tolist())


def _of_scores(metrics: Any, link: LinkName) -> Any:
    if isinstance(metrics, list | tuple):
        return [_of_scores(metric, link) for metric in metrics]
    return shared.on_predictions(metrics, link) if callable(metrics) else metrics


class XGBClassifier(_WithLoss, xgboost.XGBClassifier):  # type: ignore[misc]
    __doc__ = shared.DOC.format(parent="xgboost.XGBClassifier", example="sigmoid_focal_loss")
    __module__ = "cupyloss.boosting"
    _default_objective = _OBJECTIVES["logit"]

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

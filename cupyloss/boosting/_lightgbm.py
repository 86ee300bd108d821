"""LightGBM's estimators, with a loss of ours."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import lightgbm
import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, column_or_1d

from cupyloss._api.loss import Loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.links import LinkName
from cupyloss.boosting import _estimator as shared
from cupyloss.boosting._callables import _LightGBMMetric, _LightGBMObjective
from cupyloss.boosting._lightgbm_private import Hooks, KeepConfiguration
from cupyloss.boosting._lightgbm_settings import Settings, as_list
from cupyloss.boosting._steps import Steps
from cupyloss.boosting._task import Task

# A saved model names one of LightGBM's own objectives, which applies the link when it predicts.
_OBJECTIVES: dict[LinkName, str] = {
    "identity": "regression",
    "log": "poisson",
    "logit": "binary",
    "softmax": "multiclass",
}
_METRIC_SETTINGS = (
    "alpha",
    "tweedie_variance_power",
    "fair_c",
    "multi_error_top_k",
    "auc_mu_weights",
)
_COMPANIONS = {"sample_weight": "eval_sample_weight", "init_score": "eval_init_score"}


class _WithLoss(shared.WithLoss, Hooks):
    class_weight: Any
    get_params: Callable[[], dict[str, Any]]

    @property
    def booster_(self) -> Any:
        """The fitted `lightgbm.Booster`."""
        booster = super().booster_  # type: ignore[misc]
        if self.loss is not None and booster.params.get("objective") in ("none", "custom"):
            booster.__class__, booster.params["objective"] = _Booster, _LostObjective("none")
        return booster

    def _fit_loss(self, task: Task, fit: Callable[..., Any], arguments: shared.Arguments) -> None:
        settings = Settings(self.get_params())
        for _, given in settings.given("objective"):
            raise ValueError(f"give loss or objective, not both: got {given!r}")
        named = [metric for metric in as_list(arguments.get("eval_metric")) if not callable(metric)]
        settings.refuse_rivals(task, named + settings.metrics)
        counts = self._drop_ignored_in_either_form(arguments)
        labels, weights = self._labels_and_weights(task, arguments)
        link = shared.link_of(task, labels)
        arguments["eval_metric"] = _metrics(task, link, settings, arguments.get("eval_metric"))
        labels = task.labels(labels, labels)
        if link == "logit":
            settings.refuse_bagging_by_class()
            weights = _favoured(settings, labels, weights)

        where = {
            "threads": shared.threads(settings.get("num_threads")),
            "least_leaf": settings.least_leaf,
            "steps": Steps(),
        }

        def objective(scores: NDArray, dataset: Any) -> Any:
            # LightGBM keeps gradients in float32, which takes half the time to compute.
            return _LightGBMObjective.step(task, scores.astype("f"), labels, weights, **where)

        refitting = _refitting(task, settings)
        if not refitting:
            if settings.forest:
                raise ValueError(
                    f"LightGBM grows the random forest of {settings.forest} with its own "
                    f"objectives alone: give objective in place of loss, or boost with {task.name}"
                )
            arguments["callbacks"] = [*(arguments.get("callbacks") or ()), KeepConfiguration()]
        start = None
        # LightGBM starts its own objectives well, but for weights: 2 should count as two rows.
        if _starts_anew(settings, arguments) and (not refitting or weights is not None):
            start = shared.start(task, link, labels, weights)
            offsets = shared.per_set(arguments.get("eval_init_score"), len(counts))
            arguments["init_score"] = _started(start, len(labels))
            arguments["eval_init_score"] = list(map(partial(_started, start), counts, offsets))
        params: dict[str, Any] = {"objective": objective, "metric": "None", **refitting}
        with shared.replaced(self, _training=params):
            fit(self, **arguments)
        self._finish(self.booster_, refitting.get("objective", _OBJECTIVES[link]), start)

    def _drop_ignored_in_either_form(self, arguments: shared.Arguments) -> list[int]:
        """Return how many rows each evaluation set keeps."""
        pairs, features, labels = (arguments.get(n) for n in ("eval_set", "eval_X", "eval_y"))
        is_apart = pairs is None and features is not None and labels is not None
        if is_apart:
            are_many = isinstance(features, tuple)
            pairs = list(zip(features, labels, strict=True)) if are_many else (features, labels)  # type: ignore[arg-type]
        arguments["eval_set"] = [pairs] if isinstance(pairs, tuple) else pairs
        self._drop_ignored(arguments, _COMPANIONS)
        pairs = arguments["eval_set"] or []
        if is_apart:
            features, labels = zip(*arguments.pop("eval_set"), strict=True)
            arguments.update(eval_X=features, eval_y=labels)
        return [len(labels) for _, labels in pairs]

    def _labels_and_weights(
        self, task: Task, arguments: shared.Arguments
    ) -> tuple[NDArray, NDArray | None]:
        """Work out what the library's ``fit`` is about to, as the start depends on it."""
        labels = column_or_1d(arguments["y"])
        assert_all_finite(labels, input_name="y")
        weights = shared.checked_weights(arguments["sample_weight"], labels)
        if self.class_weight is not None:
            by_class = compute_sample_weight(self.class_weight, labels).astype(np.float32)
            weights = by_class if weights is None else by_class * weights
        if is_classifier(self):
            check_classification_targets(labels)
            labels = np.unique(labels, return_inverse=True)[1]
        return labels.astype(np.float32), weights


class _Booster(lightgbm.Booster):  # type: ignore[misc]
    """A booster that was trained on a loss, which it does not keep."""

    def refit(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise ValueError."""
        raise ValueError(
            "LightGBM can refit with its own objectives alone, and this model was trained on a "
            "loss of cupyloss: fit the estimator again, or add trees with fit(init_model=...)"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled booster must open where there is only LightGBM.
        state: Any = self.__getstate__()
        state["params"] = self.params | {"objective": "none"}
        return object.__new__, (lightgbm.Booster,), state


class _LostObjective(str):
    """Reads as LightGBM's word for a custom objective, and says what to do if it is trained on."""

    def __call__(self, scores: NDArray, dataset: Any) -> NoReturn:
        raise ValueError(
            "the objective among a booster's params does not hold its loss: go on with the "
            "estimator's fit(init_model=booster), or set objective to lightgbm_objective(loss)"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: Any) -> _LostObjective:
        return self


def _refitting(task: Task, settings: Settings) -> dict[str, Any]:
    """Choose an objective that sets each leaf to a quantile, as no custom objective can."""
    if np.ndim(task.quantile):
        raise ValueError("LightGBM fits one quantile at a time: give a number")
    # LightGBM refuses those objectives with constraints, and the absolute error with linear trees.
    if task.quantile is None or len(settings.get("monotone_constraints", ())):
        return {}
    if task.facts.quantile == 0.5:
        return {} if settings.is_set("linear_tree") else {"objective": "regression_l1"}
    return {"objective": "quantile", "alpha": task.quantile}


def _starts_anew(settings: Settings, arguments: shared.Arguments) -> bool:
    # A random forest takes no starting scores.
    is_wanted = settings.is_set("boost_from_average", True) and not settings.forest
    return is_wanted and arguments["init_score"] is None and arguments.get("init_model") is None


def _started(start: Any, rows: int, offsets: Any = None) -> NDArray:
    """Return the scores of a data set before the first tree. Flat offsets go class by class."""
    scores = np.full((rows, *np.shape(start)), start)
    return scores if offsets is None else scores + np.reshape(offsets, scores.shape, order="F")


def _favoured(settings: Settings, labels: NDArray, weights: NDArray | None) -> NDArray | None:
    positives = float(settings.get("scale_pos_weight") or 1)
    if not settings.is_set("is_unbalance"):
        return shared.favouring(positives, labels, weights)
    if positives != 1:
        raise ValueError("give is_unbalance or scale_pos_weight, not both")
    counts = np.bincount(labels.astype(np.intp), minlength=2)
    is_rare = labels == counts.argmin()
    return shared.favouring(counts.max() / max(counts.min(), 1), is_rare, weights)


def _metrics(
    task: Task, link: LinkName, settings: Settings, given: Any
) -> list[Callable[..., Any]]:
    """Return all metrics as functions of raw scores, in the order that LightGBM gives them."""
    metrics = as_list(given)
    names = [metric for metric in metrics if not callable(metric)] + settings.metrics
    read = {name: value for name in _METRIC_SETTINGS for _, value in settings.given(name)}
    if isinstance(task.facts.quantile, str):
        read["alpha"] = task.quantile
    if isinstance(task.facts.power, str):
        read["tweedie_variance_power"] = task.power
    return [
        *([_BuiltInMetrics(names, link, read)] if names else []),
        *([] if settings.metrics else [_LightGBMMetric(task.loss, task.options)]),
        *(shared.on_predictions(metric, link) for metric in metrics if callable(metric)),
    ]


class _BuiltInMetrics:
    """Under a custom objective LightGBM's own metrics take raw scores for predictions.

    So they are worked out by a model with no trees, which has the link and starts at those scores.
    """

    def __init__(self, names: list[str], link: LinkName, settings: dict[str, Any]) -> None:
        prefix = {"logit": "binary_", "softmax": "multi_"}.get(link, "")
        names = [re.sub(r"^(binary_|multi_)?(?=logloss$|error$)", prefix, n) for n in names]
        self.params = settings | {"objective": _OBJECTIVES[link], "metric": names, "verbose": -1}

    def __call__(self, labels: NDArray, scores: NDArray, weights: NDArray | None) -> list[Any]:
        params = self.params | {"num_class": scores[0].size}
        features = np.zeros((len(labels), 1), np.float32)
        data = lightgbm.Dataset(features, labels, weight=weights, init_score=scores, params=params)
        return [result[1:4] for result in lightgbm.Booster(params, data).eval_train()]


class LGBMClassifier(_WithLoss, lightgbm.LGBMClassifier):  # type: ignore[misc]
    __doc__ = shared.DOC.format(parent="lightgbm.LGBMClassifier", example="sigmoid_focal_loss")
    __module__ = "cupyloss.boosting"
    _library_class = lightgbm.LGBMClassifier

    def __init__(
        self,
        *,
        loss: Loss[...] | None = None,
        loss_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.loss, self.loss_options = loss, loss_options
        super().__init__(**kwargs)

    fit = shared.fit_with_loss(lightgbm.LGBMClassifier.fit)


class LGBMRegressor(_WithLoss, lightgbm.LGBMRegressor):  # type: ignore[misc]
    __doc__ = shared.DOC.format(parent="lightgbm.LGBMRegressor", example="huber_loss")
    __module__ = "cupyloss.boosting"
    _library_class = lightgbm.LGBMRegressor

    def __init__(
        self,
        *,
        loss: Loss[...] | None = None,
        loss_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.loss, self.loss_options = loss, loss_options
        super().__init__(**kwargs)

    fit = shared.fit_with_loss(lightgbm.LGBMRegressor.fit)

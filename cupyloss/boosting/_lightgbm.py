"""LightGBM's estimators, with a loss of ours."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

import lightgbm
import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, column_or_1d

from cupyloss._api.loss import Loss
from cupyloss._core.blocks import NDArray
from cupyloss.boosting import _estimator as shared
from cupyloss.boosting._callables import UNBALANCE, _LightGBMMetric, _LightGBMObjective, is_set
from cupyloss.boosting._task import Link, Task

# A saved model names one of LightGBM's own objectives, which applies the link when it predicts.
_OBJECTIVES: dict[Link, str] = {
    "identity": "regression",
    "exp": "poisson",
    "sigmoid": "binary",
    "softmax": "multiclass",
}
# These set each leaf to a quantile of its residuals, which no custom objective can.
_REFITTING = {"l1_loss": "regression_l1", "quantile_loss": "quantile"}
_SETTINGS: dict[str, tuple[str, ...]] = {
    "alpha": ("quantile", "delta"),
    "tweedie_variance_power": ("power",),
    **dict.fromkeys(("sigmoid", "reg_sqrt", "fair_c", "poisson_max_delta_step"), ()),
    **dict.fromkeys(("objective_type", "app", "application"), ()),
}
_METRIC = ("metric", "metrics", "metric_types")
_METRIC_SETTINGS = ("alpha", "tweedie_variance_power", "multi_error_top_k", "auc_mu_weights")
_COMPANIONS = {"sample_weight": "eval_sample_weight", "init_score": "eval_init_score"}


class _WithLoss(shared.WithLoss):
    _library_class: type
    _other_params: dict[str, Any]
    _objective: Any
    booster_: Any
    class_weight: Any
    objective: Any
    _training: Mapping[str, Any] = {}
    """The parameters that take the place of the user's while ``fit`` runs."""

    def _process_params(self, stage: str) -> dict[str, Any]:
        # LightGBM would read "loss" as another name for its objective.
        plain = copy.copy(self)
        plain.__class__ = self._library_class
        own = shared.OWN_PARAMETERS
        plain._other_params = {k: v for k, v in self._other_params.items() if k not in own}
        if stage == "fit":
            # The link of an earlier fit must not become the objective of this one.
            plain._objective = self.objective
        params = plain._process_params(stage)
        self._objective = plain._objective
        return params | dict(self._training)

    def _fit_loss(self, task: Task, fit: Callable[..., Any], arguments: shared.Arguments) -> None:
        self._refuse_rivals(task, (None,), _SETTINGS)
        count = self._drop_ignored_in_either_form(arguments)
        labels, weights = self._labels_and_weights(task, arguments)
        link = shared.link_of(task, labels)
        labels = task.labels(labels, labels)
        if link == "sigmoid":
            weights = self._favoured(labels, weights)

        threads = self._threads("num_threads", "num_thread", "nthread", "nthreads")

        def objective(scores: NDArray, dataset: Any) -> Any:
            # LightGBM keeps gradients in float32, which takes half the time to compute.
            return _LightGBMObjective.step(
                task, scores.astype("f"), labels, weights, threads=threads
            )

        params: dict[str, Any] = {
            "objective": _REFITTING.get(task.name, objective),
            "metric": "None",
        }
        if task.name == "quantile_loss":
            if np.ndim(task.quantile):
                raise ValueError("LightGBM fits one quantile at a time: give a number")
            params["alpha"] = task.quantile
        arguments["eval_metric"] = self._metrics(task, link, arguments.get("eval_metric"))
        if task.name not in _REFITTING:
            arguments["callbacks"] = [*(arguments.get("callbacks") or ()), _KeepConfiguration()]
        start = None
        # LightGBM starts its own objectives well, but for weights: 2 should count as two rows.
        if self._starts_anew(arguments) and (task.name not in _REFITTING or weights is not None):
            start = shared.start(task, link, labels, weights)
            scores = [np.full((rows, *np.shape(start)), start) for rows in (len(labels), *count)]
            arguments.update(init_score=scores[0], eval_init_score=scores[1:])
        with shared.replaced(self, _training=params):
            fit(self, **arguments)
        self._objective = _REFITTING.get(task.name, _OBJECTIVES[link])
        text = _finished(self.booster_.model_to_string(-1), self._objective, start)
        self.booster_.model_from_string(text)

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

    def _favoured(self, labels: NDArray, weights: NDArray | None) -> NDArray | None:
        positives = float(self._other_params.get("scale_pos_weight") or 1)
        if not any(is_set(self._other_params.get(name)) for name in UNBALANCE):
            return shared.favouring(positives, labels, weights)
        if positives != 1:
            raise ValueError("give is_unbalance or scale_pos_weight, not both")
        counts = np.bincount(labels.astype(np.intp), minlength=2)
        is_rare = labels == counts.argmin()
        return shared.favouring(counts.max() / max(counts.min(), 1), is_rare, weights)

    def _metrics(self, task: Task, link: Link, given: Any) -> list[Callable[..., Any]]:
        """Return all metrics as functions of raw scores, in the order that LightGBM gives them."""
        metrics = _as_list(given)
        chosen = [name for key in _METRIC for name in _as_list(self._other_params.get(key))]
        names = [metric for metric in metrics if not callable(metric)] + chosen
        settings = {k: v for k, v in self._other_params.items() if k in _METRIC_SETTINGS}
        if task.name == "quantile_loss":
            settings["alpha"] = task.quantile
        return [
            *([_BuiltInMetrics(names, link, settings)] if names else []),
            *([] if chosen else [_LightGBMMetric(task.loss, task.options)]),
            *(shared.on_predictions(metric, link) for metric in metrics if callable(metric)),
        ]

    def _starts_anew(self, arguments: shared.Arguments) -> bool:
        is_wanted = is_set(self._other_params.get("boost_from_average", True))
        return is_wanted and arguments["init_score"] is None and arguments.get("init_model") is None


class _KeepConfiguration:
    """LightGBM clears its objective before a custom round, which fails if no feature can split.

    The objective is clear already, so tell it that.
    """

    before_iteration = True

    def __call__(self, env: Any) -> None:
        env.model._Booster__set_objective_to_none = True


class _BuiltInMetrics:
    """Under a custom objective LightGBM's own metrics take raw scores for predictions.

    So they are worked out by a model with no trees, which has the link and starts at those scores.
    """

    def __init__(self, names: list[str], link: Link, settings: dict[str, Any]) -> None:
        prefix = {"sigmoid": "binary_", "softmax": "multi_"}.get(link, "")
        names = [re.sub(r"^(binary_|multi_)?(?=logloss$|error$)", prefix, n) for n in names]
        self.params = settings | {"objective": _OBJECTIVES[link], "metric": names, "verbose": -1}

    def __call__(self, labels: NDArray, scores: NDArray, weights: NDArray | None) -> list[Any]:
        params = self.params | {"num_class": scores[0].size}
        features = np.zeros((len(labels), 1), np.float32)
        data = lightgbm.Dataset(features, labels, weight=weights, init_score=scores, params=params)
        return [result[1:4] for result in lightgbm.Booster(params, data).eval_train()]


def _as_list(metrics: Any) -> list[Any]:
    return list(metrics) if isinstance(metrics, list | tuple | set) else [metrics] * bool(metrics)


def _finished(model: str, objective: str, start: Any) -> str:
    """Return a model's text with its link named, and its start added to the first trees.

    That is how LightGBM saves a model of its own objectives.
    """
    header, *trees = re.split(r"^(?=Tree=|end of trees)", model, flags=re.MULTILINE)
    classes = re.findall(r"^num_class=(\d+)", header, re.MULTILINE)[0]
    details = {"binary": " sigmoid:1", "multiclass": f" num_class:{classes}"}.get(objective, "")
    # The sizes are an optional index, which the new numbers would put out of date.
    header = re.sub(r"^(objective|tree_sizes)=.*\n", "", header, flags=re.MULTILINE)
    header = header.replace("\nfeature_names=", f"\nobjective={objective}{details}\nfeature_names=")
    for index, score in enumerate([] if start is None else np.ravel(start)):
        trees[index] = "".join(_shifted(line, score) for line in trees[index].splitlines(True))
    return header + "".join(trees)


def _shifted(line: str, score: float) -> str:
    name, _, values = line.partition("=")
    if name not in ("leaf_value", "internal_value", "leaf_const"):
        return line
    return f"{name}={' '.join(repr(float(value) + float(score)) for value in values.split())}\n"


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

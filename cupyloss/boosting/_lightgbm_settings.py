"""LightGBM's parameters, as far as they bear on a loss of ours. This does not import LightGBM."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from cupyloss.boosting._task import Task

_ALIASES = {
    "bagging_freq": "subsample_freq",
    "boosting": "boosting_type boost",
    "is_unbalance": "unbalance unbalanced_sets",
    "metric": "metrics metric_types",
    "min_data_in_leaf": "min_data_per_leaf min_data min_samples_leaf min_child_samples",
    "monotone_constraints": "mc monotone_constraint monotonic_cst",
    "linear_tree": "linear_trees",
    "neg_bagging_fraction": "neg_sub_row neg_subsample neg_bagging",
    "num_threads": "num_thread nthread nthreads n_jobs",
    "objective": "objective_type app application",
    "pos_bagging_fraction": "pos_sub_row pos_subsample pos_bagging",
}
# These set up LightGBM's own objectives. Each has its default, the options of a loss that say the
# same, and the metrics that read it too.
_RIVALS: dict[str, tuple[Any, tuple[str, ...], tuple[str, ...]]] = {
    "alpha": (0.9, ("quantile", "delta"), ("quantile", "huber")),
    "tweedie_variance_power": (1.5, ("power",), ("tweedie",)),
    "fair_c": (1, (), ("fair",)),
    "poisson_max_delta_step": (0.7, (), ()),
    "reg_sqrt": (False, (), ()),
    "sigmoid": (1, (), ()),
}


class Settings:
    """Reads each parameter under all of its names."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        self.params = params

    def given(self, name: str) -> Iterator[tuple[str, Any]]:
        for alias in (name, *_ALIASES.get(name, "").split()):
            if self.params.get(alias) is not None:
                yield alias, self.params[alias]

    def get(self, name: str, default: Any = None) -> Any:
        return next((value for _, value in self.given(name)), default)

    def is_set(self, name: str, default: bool = False) -> bool:
        return str(self.get(name, default)).lower() in ("true", "+")

    @property
    def least_leaf(self) -> float:
        return float(self.get("min_data_in_leaf", 20))

    @property
    def metrics(self) -> list[str]:
        return [name for _, names in self.given("metric") for name in as_list(names)]

    @property
    def forest(self) -> str | None:
        """The setting that asks for a random forest, as the user wrote it."""
        name, value = next(self.given("boosting"), ("", ""))
        return f"{name}={value!r}" if value.lower() in ("rf", "random_forest") else None

    def refuse_rivals(self, task: Task, metrics: list[str]) -> None:
        """Refuse what sets up one of LightGBM's own objectives, unless the loss agrees."""
        # The parameters of a saved model list them all, so that a default there says nothing.
        lists_all = _RIVALS.keys() <= self.params.keys()
        read = ",".join(metrics).split(",")
        for name, (default, options, readers) in _RIVALS.items():
            value, has_option = self.get(name), not task.options.keys().isdisjoint(options)
            is_idle = value is None or (value == default and (lists_all or not has_option))
            if not is_idle and (has_option or set(readers).isdisjoint(read)):
                task.refuse_setting(name, value, options)

    def refuse_bagging_by_class(self) -> None:
        """LightGBM asks its own binary objective which rows are positive."""
        for name in ("pos_bagging_fraction", "neg_bagging_fraction"):
            for alias, fraction in self.given(name):
                if float(fraction) < 1 and int(self.get("bagging_freq", 0)) > 0:
                    raise ValueError(
                        f"LightGBM applies {alias} to its own binary objective alone. Use "
                        f"bagging_fraction, and weigh the classes instead"
                    )

    def check_data_set(self, task: Task) -> None:
        """A data set keeps the parameters of its first training, so none can be honoured."""
        names = [alias for alias, _ in self.given("is_unbalance") if self.is_set("is_unbalance")]
        names += ["scale_pos_weight"] * (float(self.get("scale_pos_weight") or 1) != 1)
        if names:
            raise ValueError(
                f"LightGBM applies {names[0]} to its own objectives alone. Leave it out and give a "
                f"new Dataset the weights, or use cupyloss.boosting.LGBMClassifier"
            )
        # Otherwise the parameters are left over from a training with a built-in objective.
        if self.get("objective") == "none":
            self.refuse_rivals(task, self.metrics)
            if task.link == "logit":
                self.refuse_bagging_by_class()


def as_list(metrics: Any) -> list[Any]:
    return list(metrics) if isinstance(metrics, list | tuple | set) else [metrics] * bool(metrics)

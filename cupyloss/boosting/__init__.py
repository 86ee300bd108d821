"""Gradient boosting with the losses of `cupyloss`, in XGBoost and LightGBM.

The estimators are the place to start. The objectives, the metrics and `initial_score` are for
``xgboost.train`` and ``lightgbm.train``. A library is imported when its estimator is first named.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Pickled models name the two classes as members of this module.
from cupyloss.boosting._callables import _LightGBMObjective as _LightGBMObjective
from cupyloss.boosting._callables import _XGBoostObjective as _XGBoostObjective
from cupyloss.boosting._callables import (
    lightgbm_metric,
    lightgbm_objective,
    xgboost_metric,
    xgboost_objective,
)
from cupyloss.boosting._start import initial_score

if TYPE_CHECKING:
    from cupyloss.boosting._lightgbm import LGBMClassifier as LGBMClassifier
    from cupyloss.boosting._lightgbm import LGBMRegressor as LGBMRegressor
    from cupyloss.boosting._xgboost import XGBClassifier as XGBClassifier
    from cupyloss.boosting._xgboost import XGBRegressor as XGBRegressor

# The estimators are left out, or a star import would need both libraries.
__all__ = [
    "initial_score",
    "lightgbm_metric",
    "lightgbm_objective",
    "xgboost_metric",
    "xgboost_objective",
]

_HOMES = {
    "LGBMClassifier": "_lightgbm",
    "LGBMRegressor": "_lightgbm",
    "XGBClassifier": "_xgboost",
    "XGBRegressor": "_xgboost",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

"""Time a round of boosting beside the library's own objective: ``python -m asv_bench.boosting``.

A round's time is the median over one ``fit``, so that binning the features does not count, and
the least over the repeats.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import lightgbm
import numpy as np
import xgboost

import cupyloss as cl
from asv_bench.tables import print_header, print_row
from cupyloss import boosting

# The labels, the loss, and the nearest of XGBoost's and LightGBM's own objectives.
JOBS = {
    "logistic": ("binary", cl.binary_cross_entropy_with_logits, "binary:logistic", "binary"),
    "focal": ("binary", cl.sigmoid_focal_loss, "binary:logistic", "binary"),
    "softmax": ("classes", cl.sparse_softmax_cross_entropy, "multi:softprob", "multiclass"),
    "softmax focal": ("classes", cl.softmax_focal_loss, "multi:softprob", "multiclass"),
    "squared": ("real", cl.mse_loss, "reg:squarederror", "regression"),
    "Huber": ("real", cl.huber_loss, "reg:pseudohubererror", "huber"),
    "log-cosh": ("real", cl.log_cosh_loss, "reg:pseudohubererror", "huber"),
    "Poisson": ("counts", cl.poisson_nll_loss, "count:poisson", "poisson"),
    "Tweedie": ("counts", cl.tweedie_loss, "reg:tweedie", "tweedie"),
}


class _Clock(xgboost.callback.TrainingCallback):
    """A callback of either library."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, env: Any = None) -> None:
        self.times.append(time.perf_counter())

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        self()
        return False


def table(rows: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, 50), np.float32)
    signal = x @ rng.normal(0, 0.1, 50) + x[:, 0] * x[:, 1] / 2
    real = signal + rng.normal(0, 0.5, rows)
    labels = {"real": real, "binary": real > 0.5, "classes": np.digitize(real, [-0.5, 0.5])}
    return x, labels | {"counts": rng.poisson(np.exp(signal / 2))}


def round_seconds(name: str, x: np.ndarray, y: np.ndarray, **parameters: Any) -> float:
    clock, estimator = _Clock(), getattr(boosting, name)
    if name.startswith("XGB"):
        estimator(callbacks=[clock], **parameters).fit(x, y)
    else:
        estimator(verbose=-1, **parameters).fit(x, y, callbacks=[clock])
    return float(np.median(np.diff(clock.times)))


def measure(
    jobs: Iterable[str], rows: int, rounds: int, repeats: int
) -> Iterator[tuple[str, str, float, float]]:
    """Yield the job, the library, and the seconds of a round with its objective and with ours."""
    x, labels = table(rows)
    for job in jobs:
        kind, loss, *objectives = JOBS[job]
        role = "Classifier" if kind in ("binary", "classes") else "Regressor"
        for library, objective in zip(("XGB", "LGBM"), objectives, strict=True):
            choices = [{"objective": objective}, {"loss": loss}] * repeats
            fit = partial(round_seconds, library + role, x, labels[kind], n_estimators=rounds)
            own, ours = np.reshape([fit(**choice) for choice in choices], (-1, 2)).min(0).tolist()
            yield job, library, own, ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    print(f"XGBoost {xgboost.__version__}, LightGBM {lightgbm.__version__}\n")
    print_header(["job", "library"], ["built in, ms", "cupyloss, ms", "ratio"])
    for job, library, own, ours in measure(args.jobs, args.rows, args.rounds, args.repeats):
        print_row(job, library, own * 1e3, ours * 1e3, f"{ours / own:.2f}")


if __name__ == "__main__":
    main()

"""A library's setting has its usual effect under a loss of ours, or is refused by name."""

import copy
import inspect
import json
import pickle

import numpy as np
import pytest

import cupyloss as cl
from cupyloss import boosting
from cupyloss._api.loss import loss as define
from cupyloss._core.functor import Functor, settings
from cupyloss._core.links import Link
from cupyloss._core.operands import PREDICTIONS, TARGETS
from tests.boosters import Library

LOGISTIC, SOFTMAX = cl.binary_cross_entropy_with_logits, cl.sparse_softmax_cross_entropy
pytestmark = pytest.mark.filterwarnings("ignore:.*eval_set.*deprecated")
RNG = np.random.default_rng(0)
X = RNG.random((400, 2))
REAL = 4 * X[:, 0] + np.sin(20 * X[:, 0]) + RNG.normal(size=len(X))
BINARY, CLASSES = (REAL > 3) * 1, np.digitize(REAL, [1, 3])


@pytest.fixture(params=["xgboost", "lightgbm"])
def lib(request):
    return Library(request.param)


@pytest.fixture
def lgb():
    return Library("lightgbm")


@pytest.mark.parametrize(
    ("loss", "options"), [(cl.l1_loss, {}), (cl.quantile_loss, {"quantile": 0.8})]
)
def test_quantiles_obey_monotone_constraints(lib, loss, options):
    constraints = {"monotone_constraints": "(1,0)" if lib.is_xgboost else [1, 0]}
    model = lib.make("Regressor", loss=loss, loss_options=options, n_estimators=80, **constraints)
    curve = model.fit(X, REAL).predict(np.c_[np.linspace(0, 1, 200), np.full(200, 0.5)])
    assert np.diff(curve).min() >= 0 and curve[-1] - curve[0] > 2
    assert np.mean(model.predict(X) >= REAL) == pytest.approx(options.get("quantile", 0.5), 0.08)


def test_several_quantiles_obey_monotone_constraints():
    lib, options = Library("xgboost"), {"quantile": [0.2, 0.8]}
    model = lib.make(
        "Regressor", loss=cl.quantile_loss, loss_options=options, monotone_constraints=(1, 0)
    )
    history = lib.watch(model.set_params(n_estimators=60), X, REAL, X, REAL)["quantile_loss"]
    bands = model.predict(X)
    assert history[-1] == pytest.approx(cl.quantile_loss(bands, REAL[:, None], **options), 1e-5)
    np.testing.assert_allclose(np.mean(REAL[:, None] <= bands, 0), [0.2, 0.8], atol=0.05)
    assert np.diff(model.predict(np.c_[np.sort(X[:, 0]), np.full(400, 0.5)]), axis=0).min() >= 0


@pytest.mark.parametrize(
    ("loss", "objective", "setting"),
    [
        (cl.mse_loss, "reg:squarederror", {"scale_pos_weight": 5}),
        (cl.poisson_nll_loss, "count:poisson", {"max_delta_step": 2}),
    ],
)
def test_settings_that_xgboosts_own_objectives_read_have_their_effect(loss, objective, setting):
    lib = Library("xgboost")
    own, ours = (
        lib.make("Regressor", base_score=0.5, **setting, **more).fit(X, BINARY).predict(X)
        for more in ({"objective": objective}, {"loss": loss})
    )
    np.testing.assert_allclose(ours, own, atol=1e-4)


@pytest.mark.parametrize(
    ("loss", "y", "offsets"),
    [
        (LOGISTIC, BINARY, [np.full(400, 3.0), None]),
        (LOGISTIC, BINARY, {1: 3 * X[:, 1]}),
        (SOFTMAX, CLASSES, [RNG.normal(size=(400, 3)), RNG.normal(size=1200)]),
    ],
)
def test_the_start_is_added_to_eval_init_score(lgb, loss, y, offsets):
    sets = [(X.copy(), y), (X.copy(), y)]
    own, ours = (
        lgb.make("Classifier", **more).fit(X, y, eval_set=sets, eval_init_score=offsets)
        for more in ({}, {"loss": loss})
    )
    for name, histories in own.evals_result_.items():
        np.testing.assert_allclose(*ours.evals_result_[name].values(), *histories.values(), 1e-3)


IGNORED = [
    {"neg_bagging_fraction": 0.1, "subsample_freq": 1},
    {"pos_subsample": 0.5, "subsample_freq": 2},
    {"sigmoid": 2},
    {"reg_sqrt": True},
    {"tweedie_variance_power": 1.2},
]


@pytest.mark.parametrize("setting", [*IGNORED, {"boosting_type": "rf", "colsample_bytree": 0.5}])
def test_the_estimator_refuses_what_lightgbm_would_ignore(lgb, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        lgb.make("Classifier", loss=LOGISTIC, **setting).fit(X, BINARY)


@pytest.mark.parametrize(
    ("loss", "setting"), [*((LOGISTIC, s) for s in IGNORED), (cl.quantile_loss, {"alpha": 0.9})]
)
def test_the_objective_refuses_what_lightgbm_would_ignore(lgb, loss, setting):
    parameters = {"objective": boosting.lightgbm_objective(loss), "verbose": -1, **setting}
    for train in (lgb.module.train, lgb.module.cv):
        with pytest.raises(ValueError, match=next(iter(setting))):
            train(parameters, lgb.module.Dataset(X, BINARY), 1)


def test_settings_of_a_metric_or_of_an_earlier_training_are_not_refused(lgb):
    module, quiet = lgb.module, {"verbose": -1, "num_threads": 1}
    ours = quiet | {"objective": boosting.lightgbm_objective(cl.huber_loss)}
    data = module.Dataset(X, REAL)
    first = module.train(quiet | {"objective": "quantile", "alpha": 0.3}, data, 1)
    expected = module.train(ours, data, 2).predict(X)
    saved = module.Booster(model_str=module.train(ours, data, 1).model_to_string()).params
    for parameters in (
        saved | ours | {"num_iterations": 2},
        ours | {"metric": "fair", "fair_c": 2},
    ):
        got = module.train(parameters, module.Dataset(X, REAL), 2).predict(X)
        np.testing.assert_array_equal(got, expected)
    assert not np.allclose(first.predict(X), expected)


def test_a_built_in_metric_takes_the_power_of_the_loss(lgb):
    y = np.maximum(REAL, 0)
    own = lgb.make("Regressor", objective="tweedie", tweedie_variance_power=1.2)
    ours = lgb.make("Regressor", loss=cl.tweedie_loss, loss_options={"power": 1.2})
    expected, got = (lgb.watch(m, X, y, X.copy(), y, metric="tweedie") for m in (own, ours))
    np.testing.assert_allclose(got["tweedie"], expected["tweedie"], 1e-4)


def test_a_random_forest_of_medians_takes_weights(lgb):
    forest = {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}
    own, ours = (
        lgb.make("Regressor", **forest, **more).fit(X, REAL, sample_weight=1 + X[:, 1]).predict(X)
        for more in ({"objective": "l1"}, {"loss": cl.l1_loss})
    )
    np.testing.assert_array_equal(ours, own)


def test_the_absolute_error_takes_linear_trees(lgb):
    model = lgb.make("Regressor", loss=cl.l1_loss, linear_tree=True).fit(X, REAL)
    assert cl.l1_loss(model.predict(X), REAL) < 0.7 * cl.l1_loss(REAL, np.median(REAL))


@pytest.mark.parametrize(
    "kept", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_booster_says_that_it_has_lost_its_loss(lgb, kept):
    booster = kept(lgb.make("Classifier", loss=LOGISTIC).fit(X, BINARY)).booster_
    with pytest.raises(ValueError, match="refit"):
        booster.refit(X, BINARY)
    with pytest.raises(ValueError, match=r"objective .*init_model"):
        lgb.module.train(booster.params, lgb.module.Dataset(X, BINARY), 1, init_model=booster)

    parameters = booster.params | {"objective": boosting.lightgbm_objective(LOGISTIC)}
    longer = lgb.module.train(parameters, lgb.module.Dataset(X, BINARY), init_model=booster)
    whole = lgb.make("Classifier", loss=LOGISTIC, n_estimators=40).fit(X, BINARY)
    np.testing.assert_allclose(longer.predict(X), lgb.raw(whole, X), atol=1e-4)


def test_a_booster_is_stored_as_lightgbms_own(lgb):
    booster = lgb.make("Classifier", loss=LOGISTIC).fit(X, BINARY).booster_
    stored = pickle.dumps((booster, booster.params))
    assert b"cupyloss" not in stored and json.dumps(booster.params)
    np.testing.assert_array_equal(pickle.loads(stored)[0].predict(X), booster.predict(X))


def test_the_private_names_of_lightgbm_are_still_there(lgb):
    """`cupyloss.boosting._lightgbm_private` relies on each of these."""
    model = lgb.make("Regressor", n_estimators=1).fit(X, REAL)
    for name in ("_process_params", "_other_params", "_objective"):
        assert hasattr(model, name), f"LGBMModel.{name} is gone"
    assert list(inspect.signature(model._process_params).parameters) == ["stage"]
    assert hasattr(model.booster_, "_Booster__set_objective_to_none")
    text = model.booster_.model_to_string()
    for line in (
        "num_class=",
        "objective=",
        "feature_names=",
        "Tree=",
        "leaf_value=",
        "end of trees",
    ):
        assert f"\n{line}" in text, f"a model's text has no line {line}"


class Expectile:
    """Squared error that costs four times as much below the target."""

    def __init__(self, x, t):
        self.r, self.cost = x - t, np.where(x < t, 4, 1).astype(x.dtype)

    def value(self):
        return self.cost * self.r**2

    def gradient(self, index):
        return 2 * self.cost * self.r

    def hessian(self, positive):
        return 2 * self.cost


class Relative:
    """The Gamma likelihood of the mean exp(x)."""

    def __init__(self, x, t):
        self.x, self.ratio = x, t * np.exp(-x)

    def value(self):
        return self.x + self.ratio

    def gradient(self, index):
        return 1 - self.ratio

    def hessian(self, positive):
        return self.ratio


class Exponential:
    """AdaBoost's loss, which is least where x is the logit."""

    def __init__(self, x, t):
        self.up, self.down = t * np.exp(-x / 2), (1 - t) * np.exp(x / 2)

    def value(self):
        return self.up + self.down

    def gradient(self, index):
        return (self.down - self.up) / 2

    def hessian(self, positive):
        return self.value() / 4


@pytest.mark.parametrize(
    ("maths", "link", "low", "high", "best"),
    [
        (Expectile, "identity", [0, 5], [100, 200], [4, 180]),
        (Relative, "log", [1, 3], [10, 30], [2, 20]),
        (Exponential, "logit", [0, 0, 0, 1], [0, 1, 1, 1], [0.25, 0.75]),
    ],
)
def test_a_link_is_all_that_a_new_loss_needs(lib, maths, link, low, high, best):
    @define(Functor("", "", maths), {"x": PREDICTIONS, "t": TARGETS}, link=Link(link))
    def novel(x, t, *, reduction="mean", **shared):
        return settings()

    x, y = np.repeat([[0], [1]], 200, 0), np.r_[np.resize(low, 200), np.resize(high, 200)]
    role = "Classifier" if link == "logit" else "Regressor"
    model = lib.make(role, loss=novel, n_estimators=60, learning_rate=0.3).fit(x, y)
    got = model.predict_proba([[0], [1]])[:, 1] if link == "logit" else model.predict([[0], [1]])
    np.testing.assert_allclose(got, best, 1e-2)

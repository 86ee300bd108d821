"""Losses with a bounded gradient must fit groups that lie far apart, and still ignore outliers."""

import pickle

import numpy as np
import pytest

import cupyloss as cl
from cupyloss import boosting
from tests.boosters import Library


@pytest.fixture(params=["xgboost", "lightgbm"])
def lib(request):
    return Library(request.param)


def table(share, rows=500):
    """Return features, of which the first marks `share` of the rows, and noise."""
    rng = np.random.default_rng(0)
    return np.c_[np.arange(rows) < share * rows, rng.random(rows)], rng.normal(size=rows)


def fitted(lib, x, y, loss=cl.huber_loss, weight=None, **parameters):
    parameters = {"n_estimators": 50, "learning_rate": 0.3} | parameters
    model = lib.make("Regressor", loss=loss, **parameters)
    return model.fit(x, y, sample_weight=weight).predict(x)


@pytest.mark.parametrize("loss", [cl.huber_loss, cl.smooth_l1_loss, cl.log_cosh_loss, cl.l1_loss])
@pytest.mark.parametrize(
    ("share", "gap", "unit"), [(0.2, 1000, 1), (0.05, -1e5, 1), (0.1, 10, 1e4), (0.1, 1000, 1e-6)]
)
def test_a_far_group_is_fitted(lib, loss, share, gap, unit):
    x, noise = table(share)
    got = fitted(lib, x[:, :1], unit * (gap * x[:, 0] + noise), loss) / unit
    np.testing.assert_allclose(got, gap * x[:, 0], atol=0.5)


def test_groups_at_several_distances_without_noise(lib):
    x = np.repeat([0, 1, 2, 3], [410, 30, 30, 30])[:, None]
    y = np.array([0, -300, 1e3, 1e5])[x[:, 0]]
    np.testing.assert_allclose(fitted(lib, x, y, n_estimators=80), y, 1e-3, 1e-2)


def test_a_small_group_is_found_among_other_effects(lib):
    x, noise = table(0.06, 1000)
    truth = 1000 * x[:, 0] + 20 * x[:, 1]
    errors = np.abs(fitted(lib, x, truth + noise, n_estimators=80) - truth)
    assert errors[x[:, 0] == 1].mean() < 3 and errors[x[:, 0] == 0].mean() < 0.5


def rare_group(rows, share):
    rng = np.random.default_rng(1)
    x = np.c_[np.arange(rows) < share * rows, rng.random((rows, 4))]
    truth = 1000 * x[:, 0] + 20 * x[:, 1]
    return x, truth + rng.normal(size=rows), truth


def assert_fitted(predictions, x, truth):
    errors = np.abs(predictions - truth)
    assert errors[x[:, 0] == 1].mean() < 15 and errors[x[:, 0] == 0].mean() < 0.8


@pytest.mark.parametrize(("rows", "share"), [(2000, 0.02), (10000, 0.004)])
def test_a_rare_group_is_found_with_default_settings(lib, rows, share):
    x, y, truth = rare_group(rows, share)
    estimator = boosting.XGBRegressor if lib.is_xgboost else boosting.LGBMRegressor
    model = estimator(loss=cl.huber_loss, n_jobs=1)
    assert_fitted(model.fit(x, y).predict(x), x, truth)


@pytest.mark.parametrize("has_margin", [False, True])
def test_an_objective_finds_a_rare_group_and_forgets_its_last_run(lib, has_margin):
    x, y, truth = rare_group(2000, 0.02)
    start = np.median(y) + has_margin * x[:, 2]
    if lib.is_xgboost:
        data = lib.module.DMatrix(x, y, base_margin=start)
        objective = boosting.xgboost_objective(cl.huber_loss)
    else:
        data = lib.module.Dataset(x, y, init_score=start)
        objective = boosting.lightgbm_objective(cl.huber_loss)
    stored = pickle.dumps(objective)

    def train():
        if lib.is_xgboost:
            return lib.module.train({"nthread": 1}, data, 100, obj=objective).predict(data)
        parameters = {"objective": objective, "verbose": -1, "num_threads": 1}
        return start + lib.module.train(parameters, data, 100).predict(x)

    assert_fitted(first := train(), x, truth)
    np.testing.assert_array_equal(train(), first)
    assert pickle.dumps(objective) == stored


def test_a_far_group_keeps_its_own_outliers_out(lib):
    x, noise = table(0.2)
    y = np.where(np.arange(len(x)) % 20 == 0, 1e6, 1000 * x[:, 0] + noise)
    np.testing.assert_allclose(fitted(lib, x[:, :1], y), 1000 * x[:, 0], atol=0.5)


def test_rows_of_no_weight_do_not_hide_a_group(lib):
    x, noise = table(0.2)
    is_kept = np.arange(len(x)) % 2
    got = fitted(lib, x[:, :1], 1000 * x[:, 0] * is_kept + noise, weight=3 * is_kept)
    np.testing.assert_allclose(got, 1000 * x[:, 0], atol=0.5)


def test_each_output_has_its_own_groups():
    x, noise = table(0.2)
    truth = np.c_[1000 * x[:, 0], np.zeros(len(x)), -1e4 * x[:, 0]]
    got = fitted(Library("xgboost"), x[:, :1], truth + noise[:, None])
    np.testing.assert_allclose(got, truth, atol=0.5)


def test_gamma_fits_a_group_far_below_the_mean(lib):
    x, noise = table(0.5)
    means = np.where(x[:, 0], 1, 1e5)
    y = means * np.exp(noise / 10)
    got = fitted(lib, x[:, :1], y, cl.tweedie_loss, loss_options={"power": 2}, n_estimators=80)
    np.testing.assert_allclose(got, means, 0.05)


@pytest.mark.parametrize(
    ("loss", "options"),
    [(cl.huber_loss, {}), (cl.l1_loss, {}), (cl.quantile_loss, {"quantile": 0.7})],
)
def test_the_objectives_for_train_fit_a_far_group(lib, loss, options):
    x, noise = table(0.2)
    x, y = x[:, :1], 1000 * x[:, 0] + noise
    start = boosting.initial_score(loss, y, **options)
    if lib.is_xgboost:
        data, objective = lib.module.DMatrix(x, y), boosting.xgboost_objective(loss, **options)
        parameters = {"base_score": start, "nthread": 1}
        got = lib.module.train(parameters, data, 60, obj=objective).predict(data)
    else:
        data = lib.module.Dataset(x, y, init_score=np.full(len(y), start))
        parameters = {"objective": boosting.lightgbm_objective(loss, **options), "verbose": -1}
        parameters |= {"learning_rate": 0.3, "num_threads": 1}
        got = start + lib.module.train(parameters, data, 60).predict(x)
    for rows in (slice(100), slice(100, None)):
        best = boosting.initial_score(loss, y[rows], **options)
        np.testing.assert_allclose(got[rows], best, atol=0.1)


@pytest.mark.parametrize(("noise", "share"), [(0.05, 0.15), (1, 0.15), (1, 0.07), (1, 0.02)])
def test_outliers_that_the_trees_memorise_are_no_group(lib, noise, share):
    rng = np.random.default_rng(0)
    x = rng.random((2000, 5))
    y = noise * rng.normal(size=1000) + 1e4 * (rng.random(1000) < share)
    deep = {"max_depth": 6} if lib.is_xgboost else {"num_leaves": 31}
    model = lib.make("Regressor", loss=cl.huber_loss, n_estimators=100, **deep).fit(x[:1000], y)
    assert np.abs(model.predict(x[1000:])).max() < 100

"""The estimators, beside the libraries' own with a built-in objective, on real tables."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import cupyloss as cl
from tests.boosters import Library
from tests.optional import library

LOGISTIC, SOFTMAX = cl.binary_cross_entropy_with_logits, cl.sparse_softmax_cross_entropy
pytestmark = pytest.mark.filterwarnings("ignore:.*eval_set.*deprecated")


@pytest.fixture(params=["xgboost", "lightgbm"])
def lib(request):
    return Library(request.param)


def split(name):
    x, y = getattr(library("sklearn.datasets"), f"load_{name}")(return_X_y=True)
    parts = library("sklearn.model_selection").train_test_split(x, y, random_state=0)
    return parts[0], parts[2], parts[1], parts[3]


def predictions(model, x):
    return getattr(model, "predict_proba", model.predict)(x)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("table", "loss", "options", "in_xgboost", "in_lightgbm"),
    [
        ("breast_cancer", LOGISTIC, {}, {}, {}),
        ("breast_cancer", SOFTMAX, {}, {}, {}),
        ("breast_cancer", cl.sigmoid_focal_loss, {"alpha": None, "gamma": 0}, {}, {}),
        ("wine", SOFTMAX, {}, {}, {}),
        ("wine", cl.softmax_focal_loss, {"gamma": 0}, {}, {}),
        ("diabetes", cl.mse_loss, {}, {}, {}),
        ("diabetes", cl.huber_loss, {"delta": 1e4}, {}, {}),
        ("diabetes", cl.l1_loss, {}, {"objective": "reg:absoluteerror"}, {"objective": "l1"}),
        (
            *("diabetes", cl.quantile_loss, {"quantile": 0.8}),
            {"objective": "reg:quantileerror", "quantile_alpha": 0.8},
            {"objective": "quantile", "alpha": 0.8},
        ),
        (
            *("diabetes", cl.poisson_nll_loss, {}),
            *({"objective": "count:poisson"}, {"objective": "poisson"}),
        ),
        (
            *("diabetes", cl.tweedie_loss, {"power": 1.3}),
            {"objective": "reg:tweedie", "tweedie_variance_power": 1.3},
            {"objective": "tweedie", "tweedie_variance_power": 1.3},
        ),
    ],
)
def test_predicts_as_the_built_in_objective_does_and_after_saving(
    lib, tmp_path, is_weighted, table, loss, options, in_xgboost, in_lightgbm
):
    x, y, new_x, new_y = split(table)
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y)) if is_weighted else None
    role = "Regressor" if table == "diabetes" else "Classifier"
    own = lib.make(role, **in_xgboost if lib.is_xgboost else in_lightgbm)
    ours = lib.make(role, loss=loss, loss_options=options)
    expected, got = (predictions(m.fit(x, y, sample_weight=weight), new_x) for m in (own, ours))
    assert got.shape == expected.shape
    if is_weighted and loss in (cl.l1_loss, cl.quantile_loss):
        # LightGBM has another weighted quantile to start from, after which the trees part ways.
        assert loss(got, new_y, **options) < 1.02 * loss(expected, new_y, **options)
    else:
        assert np.abs(got - expected).mean() < 0.01 * expected.std()

    saved = lib.reloaded(ours, tmp_path, new_x)
    np.testing.assert_allclose(saved, got[:, 1] if table == "breast_cancer" else got, 1e-6)
    unpickled = pickle.loads(pickle.dumps(ours)).set_params(n_jobs=2)
    np.testing.assert_array_equal(predictions(unpickled, new_x), got)


@pytest.mark.parametrize("loss", [cl.huber_loss, cl.log_cosh_loss, cl.smooth_l1_loss])
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_robust_losses_fit_targets_of_any_scale(lib, loss, unit):
    x, y, new_x, new_y = split("diabetes")
    median = {"objective": "reg:absoluteerror" if lib.is_xgboost else "l1"}
    best = np.abs(lib.make("Regressor", **median).fit(x, y).predict(new_x) - new_y).mean()
    got = lib.make("Regressor", loss=loss).fit(x, y * unit).predict(new_x) / unit
    assert np.abs(got - new_y).mean() < 1.06 * best


def test_a_robust_loss_shrugs_off_outliers(lib):
    x, y, new_x, new_y = split("diabetes")
    y = np.where(np.arange(len(y)) % 25 == 0, 1e5, y)
    got = lib.make("Regressor", loss=cl.huber_loss).fit(x, y).predict(new_x)
    assert np.median(np.abs(got - new_y)) < 50


@pytest.mark.parametrize("rounds", [1, 10])
def test_features_that_say_nothing_leave_the_base_rate(lib, rounds):
    x, y = np.zeros((200, 2)), np.arange(200) % 10 == 0
    model = lib.make("Classifier", loss=LOGISTIC, n_estimators=rounds).fit(x, y)
    np.testing.assert_allclose(model.predict_proba(x)[:, 1], 0.1, 1e-5)


@pytest.mark.parametrize(
    "setting",
    [{"scale_pos_weight": 25}, {"is_unbalance": True}, {"class_weight": {0: 7, 1: 1}}],
    ids=lambda setting: next(iter(setting)),
)
def test_class_balancing_has_the_built_in_effect(lib, setting):
    if lib.is_xgboost and "scale_pos_weight" not in setting:
        pytest.skip("LightGBM's alone")
    x, y, new_x, _ = split("breast_cancer")
    fixed = {"base_score": 0.5} if lib.is_xgboost else {"boost_from_average": False}
    plain, own, ours = (
        lib.make("Classifier", **fixed, **more).fit(x, y).predict_proba(new_x)
        for more in ({}, setting, {**setting, "loss": LOGISTIC})
    )
    np.testing.assert_allclose(ours, own, atol=1e-4)
    assert np.abs(plain - own).max() > 0.1


@pytest.mark.parametrize(("table", "loss"), [("breast_cancer", LOGISTIC), ("wine", SOFTMAX)])
def test_early_stopping_watches_the_loss(lib, table, loss):
    x, y, new_x, new_y = split(table)
    model = lib.make("Classifier", loss=loss, n_estimators=300, learning_rate=0.5)
    ((name, history),) = lib.watch(model, x, y, new_x, new_y, patience=4).items()
    assert name == loss.__name__ and len(history) == np.argmin(history) + 5 < 300
    log_loss = library("sklearn.metrics").log_loss(new_y, model.predict_proba(new_x))
    assert min(history) == pytest.approx(log_loss, 1e-4)


def test_early_stopping_follows_a_tiny_loss(lib):
    x, y, new_x, new_y = split("diabetes")
    model = lib.make("Regressor", loss=cl.huber_loss)
    history = lib.watch(model, x, y * 1e-6, new_x, new_y * 1e-6, patience=3)["huber_loss"]
    assert min(history) == pytest.approx(cl.huber_loss(model.predict(new_x), new_y * 1e-6), 1e-4, 0)
    assert min(history) < 0.9 * history[0]


def test_other_metrics_see_predictions_and_leave_the_trees_alone(lib):
    def brier(y_true, y_pred):
        value = np.mean((y_true - y_pred) ** 2)
        return value if lib.is_xgboost else ("brier", value, False)

    data, names = split("breast_cancer"), ["logloss", "error"]
    bagged = {"subsample": 0.7, "colsample_bytree": 0.5} | (
        {} if lib.is_xgboost else {"subsample_freq": 1}
    )
    own, ours, unwatched = (
        lib.make("Classifier", **bagged, **more) for more in ({}, *[{"loss": LOGISTIC}] * 2)
    )
    expected, got = (lib.watch(model, *data, metric=[*names, brier]) for model in (own, ours))
    assert len(expected) == 3
    for name, history in expected.items():
        np.testing.assert_allclose(got[name], history, atol=1e-4)
    unwatched.fit(*data[:2])
    np.testing.assert_array_equal(lib.raw(ours, data[2]), lib.raw(unwatched, data[2]))


@pytest.mark.parametrize("ignored", [-1, 7])
def test_ignored_rows_are_no_class(lib, ignored):
    x, y, new_x, new_y = split("wine")
    marked, new_marked = (np.where(np.arange(len(v)) % 4, v, ignored) for v in (y, new_y))
    kept, new_kept = marked != ignored, new_marked != ignored
    ours = lib.make("Classifier", loss=SOFTMAX, loss_options={"ignore_index": ignored})
    without = lib.make("Classifier", loss=SOFTMAX)
    history = lib.watch(ours, x, marked, new_x, new_marked)
    assert history == lib.watch(without, x[kept], y[kept], new_x[new_kept], new_y[new_kept])
    assert list(ours.classes_) == [0, 1, 2]
    assert ours.score(new_x, new_marked) == without.score(new_x[new_kept], new_y[new_kept])


def test_lightgbm_takes_string_labels_frames_and_linear_trees():
    lib, pandas = Library("lightgbm"), library("pandas")
    x, y, _, _ = split("wine")
    frame = pandas.DataFrame(x).add_prefix("x").assign(kind=pandas.Categorical(y % 2))
    names = pandas.Series(np.array(["red", "white", "amber"])[y])
    more = {"class_weight": {"red": 2, "white": 1, "amber": 3}, "linear_tree": True}
    own, ours = (
        lib.make("Classifier", **more, **m).fit(frame, names) for m in ({}, {"loss": SOFTMAX})
    )
    np.testing.assert_allclose(ours.predict_proba(frame), own.predict_proba(frame), atol=2e-3)
    assert list(ours.predict(frame)) == list(own.predict(frame))


def test_lightgbm_takes_evaluation_sets_in_two_arguments():
    lib = Library("lightgbm")
    x, y, new_x, new_y = split("diabetes")
    model = lib.make("Regressor", loss=cl.tweedie_loss)
    expected = lib.watch(model, x, y, new_x, new_y)
    assert model.fit(x, y, eval_X=new_x, eval_y=new_y).evals_result_ == {"valid_0": expected}


def test_xgboost_fits_several_outputs():
    lib = Library("xgboost")
    x, y, new_x, new_y = split("diabetes")
    bands = lib.make("Regressor", loss=cl.quantile_loss, loss_options={"quantile": [0.1, 0.9]})
    history = lib.watch(bands, x, y, new_x, new_y)["quantile_loss"]
    expected = cl.quantile_loss(bands.predict(new_x), new_y[:, None], quantile=[0.1, 0.9])
    assert history[-1] == pytest.approx(expected, 1e-5)

    pair = lib.make("Regressor", loss=cl.huber_loss).fit(x, np.c_[y, y * 1e4]).predict(new_x)
    assert np.abs(pair / [1, 1e4] - new_y[:, None]).mean(0).max() < 55

    x, y, new_x, _ = split("wine")
    own, ours = (lib.make("Classifier", **m).fit(x, np.eye(3)[y]) for m in ({}, {"loss": LOGISTIC}))
    np.testing.assert_allclose(ours.predict_proba(new_x), own.predict_proba(new_x), atol=1e-4)


def test_training_goes_on_from_a_model_or_from_given_scores(lib):
    x, y, new_x, _ = split("diabetes")
    half, whole = (lib.make("Regressor", loss=cl.tweedie_loss, n_estimators=n) for n in (10, 20))
    earlier = {"xgb_model" if lib.is_xgboost else "init_model": half.fit(x, y)}
    resumed = library("sklearn.base").clone(half).fit(x, y, **earlier)
    np.testing.assert_allclose(resumed.predict(new_x), whole.fit(x, y).predict(new_x), 1e-4)

    offsets = {
        "base_margin" if lib.is_xgboost else "init_score": np.log(np.linspace(50, 200, len(y)))
    }
    own = lib.make("Regressor", objective="reg:tweedie" if lib.is_xgboost else "tweedie")
    expected, got = (model.fit(x, y, **offsets).predict(new_x) for model in (own, whole))
    np.testing.assert_allclose(got, expected, 1e-3)


def test_a_second_fit_forgets_the_loss_of_the_first(lib):
    x, y, new_x, _ = split("diabetes")
    model = lib.make("Regressor", loss=cl.tweedie_loss).fit(x, y).set_params(loss=None).fit(x, y)
    expected = lib.make("Regressor").fit(x, y).predict(new_x)
    np.testing.assert_array_equal(model.predict(new_x), expected)


def test_xgboost_loads_a_model_and_trains_on(tmp_path):
    lib, (x, y, new_x, _) = Library("xgboost"), split("diabetes")
    first, second = (lib.make("Regressor", loss=cl.tweedie_loss) for _ in range(2))
    first.fit(x, y).save_model(tmp_path / "model.ubj")
    second.load_model(tmp_path / "model.ubj")
    np.testing.assert_array_equal(second.predict(new_x), first.predict(new_x))
    resumed = [model.fit(x, y, xgb_model=model).predict(new_x) for model in (first, second)]
    np.testing.assert_allclose(*resumed, 1e-5)


def test_a_search_varies_the_loss_and_its_options(lib):
    x, y, _, _ = split("breast_cancer")
    grid = {"loss": [cl.sigmoid_focal_loss, cl.softmax_focal_loss], "loss_options__gamma": [0, 2]}
    model = lib.make("Classifier", loss=None)
    search = library("sklearn.model_selection").GridSearchCV(
        model, grid, cv=2, scoring="neg_log_loss"
    )
    scores = search.fit(x, y).cv_results_["mean_test_score"]
    assert len(set(scores)) == 4 and scores.min() > -0.6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("role", "losses"),
    [
        ("Classifier", [cl.sigmoid_focal_loss, cl.softmax_focal_loss]),
        ("Regressor", [cl.huber_loss, cl.quantile_loss, cl.tweedie_loss]),
    ],
)
def test_passes_every_check_of_scikit_learn_that_the_parent_does(lib, role, losses):
    def failures(**parameters):
        check = library("sklearn.utils.estimator_checks").check_estimator
        results = check(lib.make(role, **parameters), on_fail=None)
        return {result["check_name"] for result in results if result["status"] == "failed"}

    allowed = failures()
    for loss in losses:
        assert failures(loss=loss) <= allowed, loss.__name__


@pytest.mark.parametrize(
    ("role", "parameters", "error", "words"),
    [
        ("Classifier", {"loss": cl.mse_loss}, TypeError, "for a regressor"),
        ("Regressor", {"loss": LOGISTIC}, TypeError, "for a classifier"),
        ("Classifier", {"loss": cl.hinge_loss}, TypeError, "no curvature"),
        ("Classifier", {"loss": "focal"}, TypeError, "not a loss of cupyloss"),
        ("Classifier", {"loss": LOGISTIC}, ValueError, "softmax_focal_loss"),
        ("Regressor", {"loss": None, "loss_options": {"delta": 2}}, ValueError, "needs a loss"),
        ("Regressor", {"loss": cl.mse_loss, "objective": "count:poisson"}, ValueError, "not both"),
        (
            *("Regressor", {"loss": cl.tweedie_loss, "tweedie_variance_power": 1.2}),
            *(ValueError, "loss_options"),
        ),
        (
            *("Classifier", {"loss": SOFTMAX, "loss_options": {"temperature": 2}}),
            *(TypeError, "what a score means"),
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(lib, role, parameters, error, words):
    x, y, _, _ = split("wine")
    with pytest.raises(error, match=words):
        lib.make(role, **parameters).fit(x, y)


def test_a_library_is_imported_only_when_it_is_used():
    library("lightgbm")
    program = (
        "import sys; from cupyloss.boosting import *\n"
        "assert not {'xgboost', 'lightgbm', 'sklearn', 'scipy'} & sys.modules.keys()\n"
        "from cupyloss.boosting import LGBMRegressor; assert 'xgboost' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

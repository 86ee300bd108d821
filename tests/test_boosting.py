"""The objectives, metrics and starting scores, in the real libraries and on real tables."""

import pickle

import numpy as np
import pytest

import cupyloss as cl
from cupyloss import boosting
from cupyloss.boosting import initial_score, lightgbm_objective, xgboost_objective
from tests.backends import EMULATOR, GPU, only
from tests.optional import library

FOCAL, SOFTMAX = cl.sigmoid_focal_loss, cl.sparse_softmax_cross_entropy
LOGISTIC = [(FOCAL, {"alpha": None, "gamma": 0}), (cl.binary_cross_entropy_with_logits, {})]
ROUNDS = 8


def table(name):
    x, y = getattr(library("sklearn.datasets"), f"load_{name}")(return_X_y=True)
    return x, y, np.random.default_rng(0).uniform(0.5, 2, len(y))


def train_xgboost(objective, x, y, weight, classes=1):
    xgb = library("xgboost")
    data = xgb.DMatrix(x, y, weight=weight, base_margin=np.zeros((len(y), classes)))
    parameters = {"nthread": 1, "max_depth": 3} | ({"num_class": classes} if y.max() > 1 else {})
    if isinstance(objective, str):
        parameters["objective"], objective = objective, None
    elif y.max() > 1:
        parameters["objective"] = "multi:softprob"
    return xgb.train(parameters, data, ROUNDS, obj=objective).predict(data, output_margin=True)


def train_lightgbm(objective, x, y, weight, classes=1):
    lgb = library("lightgbm")
    parameters = {"objective": objective, "num_class": classes, "boost_from_average": False}
    parameters |= {"num_threads": 1, "num_leaves": 4, "verbose": -1}
    return lgb.train(parameters, lgb.Dataset(x, y, weight=weight), ROUNDS).predict(
        x, raw_score=True
    )


def estimator(objective_of, objective):
    common = {"objective": objective, "n_estimators": ROUNDS, "n_jobs": 1}
    if objective_of is xgboost_objective:
        return library("xgboost").XGBClassifier(**common), {"output_margin": True}
    return library("lightgbm").LGBMClassifier(**common, verbose=-1), {"raw_score": True}


both_libraries = pytest.mark.parametrize(
    ("objective_of", "train", "builtin"),
    [
        pytest.param(xgboost_objective, train_xgboost, ("binary:logistic", "multi:softprob")),
        pytest.param(lightgbm_objective, train_lightgbm, ("binary", "multiclass")),
    ],
    ids=["xgboost", "lightgbm"],
)
weighted_or_not = pytest.mark.parametrize("is_weighted", [False, True])


@both_libraries
@weighted_or_not
@pytest.mark.parametrize(("loss", "options"), LOGISTIC)
def test_reproduces_the_logistic_objective(
    objective_of, train, builtin, is_weighted, loss, options
):
    x, y, weight = table("breast_cancer")
    data = (x, y, weight if is_weighted else None)
    expected = train(builtin[0], *data)
    np.testing.assert_allclose(train(objective_of(loss, **options), *data), expected, atol=1e-4)


@both_libraries
@weighted_or_not
def test_reproduces_the_softmax_objective(objective_of, train, builtin, is_weighted):
    x, y, weight = table("wine")
    data = (x, y, weight if is_weighted else None, 3)
    expected = train(builtin[1], *data)
    np.testing.assert_allclose(train(objective_of(SOFTMAX), *data), expected, atol=1e-4)


def test_xgboost_trains_on_several_labels_per_row():
    x, y, weight = table("wine")
    data = (x, np.eye(3)[y], weight, 3)
    scores = train_xgboost(xgboost_objective(cl.binary_cross_entropy_with_logits), *data)
    np.testing.assert_allclose(scores, train_xgboost("binary:logistic", *data), atol=1e-4)


@pytest.mark.parametrize("objective_of", [xgboost_objective, lightgbm_objective])
@pytest.mark.parametrize(
    ("name", "loss", "options"),
    [("breast_cancer", FOCAL, {"alpha": 0.5}), ("wine", SOFTMAX, {"label_smoothing": 0.1})],
)
def test_estimators_learn_use_weights_and_pickle(objective_of, name, loss, options):
    x, y, weight = table(name)
    model, raw = estimator(objective_of, objective_of(loss, **options))
    plain = library("sklearn.base").clone(model).fit(x, y).predict(x, **raw)
    model = pickle.loads(pickle.dumps(model)).fit(x, y, sample_weight=weight)
    scores = pickle.loads(pickle.dumps(model)).predict(x, **raw)
    assert np.mean((scores.argmax(axis=1) if scores.ndim == 2 else scores > 0) == y) > 0.95
    assert not np.allclose(scores, plain)


def test_the_hessian_is_positive_where_the_exact_one_is_not():
    scores, labels = np.array([-4.0]), np.array([1.0])
    assert FOCAL.grad_and_hessian(scores, labels)[1] < 0
    assert lightgbm_objective(FOCAL)(labels, scores)[1] > 0


@pytest.mark.parametrize(
    ("loss", "options", "error", "words"),
    [
        (cl.multi_margin_loss, {}, TypeError, "grad_and_hessian"),
        (cl.gaussian_nll_loss, {}, TypeError, "needs a variance"),
        (cl.poisson_nll_loss, {"log_input": False}, TypeError, "what a score means"),
        (FOCAL, {"gama": 1}, TypeError, "gama"),
        (FOCAL, {"reduction": "mean"}, TypeError, "reduction"),
        (FOCAL, {"gamma": -1}, ValueError, "gamma"),
        (FOCAL, {"gpu": "cuda"}, TypeError, "gpu"),
    ],
)
def test_bad_options_fail_before_training(loss, options, error, words):
    with pytest.raises(error, match=words):
        xgboost_objective(loss, **options)


@pytest.mark.parametrize(
    ("loss", "labels", "shape", "error", "words"),
    [
        (SOFTMAX, [0, 1.5], (2, 3), ValueError, "whole numbers, got 1.5 at 1"),
        (SOFTMAX, [np.nan, 1], (2, 3), ValueError, "whole numbers, got nan at 0"),
        (SOFTMAX, [0, 3], (2, 3), IndexError, "3 classes"),
        (SOFTMAX, [0, 1], (2,), ValueError, "num_class"),
        (FOCAL, [1, -1], (2,), ValueError, r"in \[0, 1\], got -1.0 at 1"),
        (FOCAL, [0, 1], (2, 2), ValueError, "a label per score"),
    ],
)
def test_bad_labels_are_refused(loss, labels, shape, error, words):
    with pytest.raises(error, match=words):
        lightgbm_objective(loss)(np.array(labels, np.float32), np.zeros(shape))


SUITED = [
    (FOCAL, {"alpha": 0.3}, "breast_cancer"),
    (cl.binary_cross_entropy_with_logits, {"pos_weight": 3}, "breast_cancer"),
    (SOFTMAX, {"label_smoothing": 0.2, "weight": [1, 5, 2], "ignore_index": 1}, "wine"),
    (cl.softmax_focal_loss, {"weight": [1, 50, 2]}, "wine"),
    (cl.mse_loss, {}, "diabetes"),
    (cl.l1_loss, {}, "diabetes"),
    (cl.huber_loss, {"delta": 20}, "diabetes"),
    (cl.smooth_l1_loss, {}, "diabetes"),
    (cl.log_cosh_loss, {}, "diabetes"),
    (cl.quantile_loss, {"quantile": 0.9}, "diabetes"),
    (cl.poisson_nll_loss, {}, "diabetes"),
    (cl.tweedie_loss, {"power": 2}, "diabetes"),
]


@pytest.mark.parametrize(("loss", "options", "name"), SUITED)
def test_no_constant_is_better_than_the_initial_score(loss, options, name):
    _, y, weight = table(name)

    def total(score):
        scores = np.full((len(y), *np.shape(score)), score)
        return loss(scores, y, sample_weight=weight, reduction="sum", **options)

    best = initial_score(loss, y, sample_weight=weight, **options)
    assert np.shape(best) == ((3,) if name == "wine" else ())
    for step in np.eye(np.size(best)).reshape(-1, *np.shape(best)) * 1e-3:
        assert total(best) < min(total(best - step), total(best + step))


@pytest.mark.parametrize(
    ("loss", "labels", "weight", "words"),
    [
        (cl.mse_loss, [], None, "no rows"),
        (cl.mse_loss, [1, 2], [0, 0], "weights are zero"),
        (cl.mse_loss, [1, 2], [1], "each row"),
        (cl.l1_loss, [1, np.nan], None, "finite"),
        (cl.poisson_nll_loss, [0, 0], None, "not all 0"),
        (SOFTMAX, [0, -1], None, "from 0 up"),
    ],
)
def test_labels_with_no_initial_score_are_refused(loss, labels, weight, words):
    with pytest.raises(ValueError, match=words):
        initial_score(loss, labels, sample_weight=weight)


def watched(name, loss, options, x, y, weight, rounds):
    """Train from the initial score, and return the last scores and the metric's history."""
    lib, history = library(name), {}
    start = initial_score(loss, y, sample_weight=weight, **options)
    scores, classes = np.full((len(y), *np.shape(start)), start), np.size(start)
    objective = getattr(boosting, f"{name}_objective")(loss, **options)
    metric = pickle.loads(pickle.dumps(getattr(boosting, f"{name}_metric")(loss, **options)))
    if name == "xgboost":
        data = lib.DMatrix(x, y, weight=weight, base_margin=scores)
        parameters = {"nthread": 1, "max_depth": 3}
        parameters |= {"objective": "multi:softprob", "num_class": classes} if classes > 1 else {}
        watch = {"evals": [(data, "training")], "evals_result": history, "verbose_eval": False}
        model = lib.train(parameters, data, rounds, obj=objective, custom_metric=metric, **watch)
        scores = model.predict(data, output_margin=True)
    else:
        data = lib.Dataset(x, y, weight=weight, init_score=scores)
        parameters = {"objective": objective, "num_class": classes, "num_threads": 1, "verbose": -1}
        record = [lib.record_evaluation(history)]
        model = lib.train(parameters, data, rounds, [data], feval=metric, callbacks=record)
        scores = scores + model.predict(x)
    return scores, history["training"][loss.__name__]


@pytest.mark.parametrize("library_name", ["xgboost", "lightgbm"])
@pytest.mark.parametrize(("loss", "options", "name"), SUITED)
def test_train_lowers_the_metric_which_is_the_weighted_mean(library_name, loss, options, name):
    x, y, weight = table(name)
    scores, history = watched(library_name, loss, options, x, y, weight, ROUNDS)
    shares = (
        weight
        * (y != options.get("ignore_index"))
        * np.take(options.get("weight", 1), y.astype(int), mode="clip")
    )
    expected = loss(scores, y, sample_weight=weight, reduction="sum", **options) / shares.sum()
    assert history[-1] == pytest.approx(expected, 1e-4, 1e-6)
    assert history[-1] < history[0]


@pytest.mark.parametrize("library_name", ["xgboost", "lightgbm"])
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_train_fits_a_quantile_of_any_scale(library_name, unit):
    x, y, _ = table("diabetes")
    scores, _ = watched(library_name, cl.quantile_loss, {"quantile": 0.9}, x, y * unit, None, 60)
    errors = [
        cl.quantile_loss(s, y, quantile=0.9) for s in (scores / unit, y * 0 + np.quantile(y, 0.9))
    ]
    assert errors[0] < 0.55 * errors[1] and 0.85 < np.mean(y * unit <= scores) < 0.95


@pytest.mark.parametrize("setting", [{"scale_pos_weight": 25}, {"is_unbalance": True}])
def test_lightgbm_train_refuses_a_setting_that_it_would_ignore(setting):
    lgb, (x, y, _) = library("lightgbm"), table("breast_cancer")
    parameters = {"objective": lightgbm_objective(FOCAL), "verbose": -1, **setting}
    with pytest.raises(ValueError, match=next(iter(setting))):
        lgb.train(parameters, lgb.Dataset(x, y), 1)


@pytest.mark.parametrize(("loss", "options", "name"), SUITED[::3])
def test_a_long_table_gives_the_same_in_blocks(monkeypatch, loss, options, name):
    _, y, weight = table(name)
    scores = np.random.default_rng(1).normal(size=(len(y), 3) if name == "wine" else len(y))
    objective = xgboost_objective(loss, **options)
    whole = objective(y, scores, weight)
    monkeypatch.setattr(boosting._newton, "BLOCK_ELEMENTS", 50)
    np.testing.assert_allclose(objective(y, scores, weight), whole, 1e-12)


def test_objectives_pickled_by_the_first_release_still_work():
    stored = (
        b"(lp0\nccopy_reg\n_reconstructor\np1\n(ccupyloss.boosting\n_XGBoostObjective\np2\n"
        b"c__builtin__\nobject\np3\nNtp4\nRp5\n(dp6\nVloss\np7\nccupyloss\nsigmoid_focal_loss\n"
        b"p8\nsVgpu\np9\nI00\nsVoptions\np10\n(dp11\nVgamma\np12\nF1.5\nssbag1\n"
        b"(ccupyloss.boosting\n_LightGBMObjective\np13\ng3\nNtp14\nRp15\n(dp16\ng7\nccupyloss\n"
        b"sparse_softmax_cross_entropy\np17\nsg9\nI00\nsg10\n(dp18\nVlabel_smoothing\np19\nF0.1\n"
        b"ssba."
    )
    focal, smooth = pickle.loads(stored)
    labels, scores = np.array([0, 1]), np.array([[0.5, -1.0], [2.0, 0.0]])
    expected = FOCAL.grad_and_hessian(scores[0], labels, gamma=1.5, positive=True)
    np.testing.assert_array_equal(focal(labels, scores[0]), expected)
    gradient, hessian = SOFTMAX.grad_and_hessian(scores, labels, label_smoothing=0.1)
    np.testing.assert_array_equal(smooth(labels, scores), (gradient, 2 * hessian))


@only(EMULATOR, GPU)
def test_the_gpu_gives_what_the_cpu_does(backend, monkeypatch):
    monkeypatch.setattr(boosting._newton, "require_gpu", lambda: backend.runtime)
    rng = np.random.default_rng(0)
    scores = np.asfortranarray(rng.normal(size=(50, 3)))
    labels, weight = rng.integers(3, size=50).astype(np.float32), rng.random(50, np.float32)
    on_cpu, on_gpu = (
        lightgbm_objective(SOFTMAX, gpu=gpu, weight=[1, 2, 0.5])(labels, scores, weight)
        for gpu in (False, True)
    )
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=1e-10)
    assert all(result.flags.f_contiguous for result in on_gpu)

    rows = (10 * scores[:, 0], scores[:, 1], weight)
    on_cpu, on_gpu = (lightgbm_objective(cl.huber_loss, gpu=gpu)(*rows) for gpu in (False, True))
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=1e-10)


@pytest.mark.gpu
@both_libraries
def test_training_on_the_gpu(gpu, objective_of, train, builtin):
    data = table("breast_cancer")
    scores = train(objective_of(FOCAL, gpu=True, alpha=None, gamma=0), *data)
    np.testing.assert_allclose(scores, train(builtin[0], *data), atol=1e-4)

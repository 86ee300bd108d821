"""The objectives, inside the real libraries and on tables that scikit-learn ships."""

import pickle

import numpy as np
import pytest

import cupyloss as cl
from cupyloss import boosting
from cupyloss.boosting import lightgbm_objective, xgboost_objective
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


@only(EMULATOR, GPU)
def test_the_gpu_gives_what_the_cpu_does(backend, monkeypatch):
    monkeypatch.setattr(boosting, "require_gpu", lambda: backend.runtime)
    rng = np.random.default_rng(0)
    scores = np.asfortranarray(rng.normal(size=(50, 3)))
    labels, weight = rng.integers(3, size=50).astype(np.float32), rng.random(50, np.float32)
    on_cpu, on_gpu = (
        lightgbm_objective(SOFTMAX, gpu=gpu, weight=[1, 2, 0.5])(labels, scores, weight)
        for gpu in (False, True)
    )
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=1e-10)
    assert all(result.flags.f_contiguous for result in on_gpu)


@pytest.mark.gpu
@both_libraries
def test_training_on_the_gpu(gpu, objective_of, train, builtin):
    data = table("breast_cancer")
    scores = train(objective_of(FOCAL, gpu=True, alpha=None, gamma=0), *data)
    np.testing.assert_allclose(scores, train(builtin[0], *data), atol=1e-4)

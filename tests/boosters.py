"""The estimators of XGBoost and LightGBM, behind one face."""

from cupyloss import boosting
from tests.optional import library


class Library:
    """Makes estimators of ours, or the library's own, and fits them alike."""

    def __init__(self, name):
        self.module, self.is_xgboost = library(name), name == "xgboost"

    def make(self, role, **parameters):
        home = boosting if "loss" in parameters else self.module
        quiet = {"max_depth": 3} if self.is_xgboost else {"verbose": -1, "num_leaves": 8}
        estimator = getattr(home, ("XGB" if self.is_xgboost else "LGBM") + role)
        return estimator(**{"n_estimators": 20, "n_jobs": 1} | quiet | parameters)

    def watch(self, model, x, y, *held_out, patience=None, metric=None):
        """Fit, and return the history of each metric on the held-out rows."""
        if self.is_xgboost:
            model.set_params(early_stopping_rounds=patience, eval_metric=metric)
            model.fit(x, y, eval_set=[held_out], verbose=False)
        else:
            stop = [self.module.early_stopping(patience, verbose=False)] if patience else []
            model.fit(x, y, eval_set=[held_out], eval_metric=metric, callbacks=stop)
        (histories,) = model.evals_result_.values()
        return histories

    def raw(self, model, x):
        return model.predict(x, **{"output_margin" if self.is_xgboost else "raw_score": True})

    def reloaded(self, model, folder, x):
        path = folder / "model.json"
        if self.is_xgboost:
            model.save_model(path)
            return self.module.Booster(model_file=path).predict(self.module.DMatrix(x))
        model.booster_.save_model(path)
        return self.module.Booster(model_file=path).predict(x)

"""Other libraries on a raw table, each with its defaults and the encoding that suits it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.raw_tables import TableSplit

# The mean pinball loss at these levels is half the continuous ranked probability score. The ends give the 95% interval.
LEVELS = np.linspace(0.025, 0.975, 20)


class Forecast(NamedTuple):
    """Means (m,), quantiles at `LEVELS` (m, 20) if there are any, and the error that the model expects of itself."""

    mean: np.ndarray
    quantiles: np.ndarray | None = None
    claimed_error: float | None = None


def _indicators(split: TableSplit) -> tuple[np.ndarray, np.ndarray]:
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    labels = OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=50, sparse_output=False)
    encoder = make_column_transformer((numbers, make_column_selector(dtype_include="number")), remainder=labels)
    return encoder.fit_transform(split.X), encoder.transform(split.X_test)


def _labelled(split: TableSplit) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    labels = list(split.X.select_dtypes(exclude="number"))
    X, X_test = (
        table.assign(**{name: table[name].astype(object).fillna("").map(str) for name in labels}) for table in split[:2]
    )
    return X, X_test, labels


def _normal(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return mean[:, None] + np.sqrt(variance).reshape(-1, 1) * ndtri(LEVELS)


def catboost(split: TableSplit) -> Forecast:
    from catboost import CatBoostRegressor

    X, X_test, labels = _labelled(split)
    options = {"cat_features": labels, "verbose": False, "allow_writing_files": False}
    return Forecast(CatBoostRegressor(**options).fit(X, split.y).predict(X_test))


def quantile_forest(split: TableSplit) -> Forecast:
    from quantile_forest import RandomForestQuantileRegressor

    X, X_test = _indicators(split)
    forest = RandomForestQuantileRegressor(300, max_features=1 / 3, max_samples_leaf=None, n_jobs=-1, random_state=0)
    forest.fit(X, split.y)
    return Forecast(forest.predict(X_test, quantiles="mean"), forest.predict(X_test, quantiles=list(LEVELS)))


def boosting(split: TableSplit) -> Forecast:
    X, X_test = _indicators(split)
    return Forecast(HistGradientBoostingRegressor(random_state=0).fit(X, split.y).predict(X_test))


def ridge(split: TableSplit) -> Forecast:
    X, X_test = _indicators(split)
    model = RidgeCV(np.logspace(-3, 5, 17)).fit(X, split.y)
    return Forecast(mean := model.predict(X_test), _normal(mean, -model.best_score_))


def logistic_probabilities(split: TableSplit) -> np.ndarray:
    X, X_test = _indicators(split)
    return LogisticRegressionCV(scoring="neg_log_loss", max_iter=2000).fit(X, split.y).predict_proba(X_test)


def boosting_probabilities(split: TableSplit) -> np.ndarray:
    X, X_test = _indicators(split)
    return HistGradientBoostingClassifier(early_stopping=True, random_state=0).fit(X, split.y).predict_proba(X_test)


def catboost_probabilities(split: TableSplit) -> np.ndarray:
    from catboost import CatBoostClassifier

    X, X_test, labels = _labelled(split)
    options = {"cat_features": labels, "verbose": False, "allow_writing_files": False}
    return CatBoostClassifier(**options).fit(X, split.y).predict_proba(X_test)


REGRESSORS: dict[str, Callable[[TableSplit], Forecast]] = {
    "catboost": catboost,
    "forest": quantile_forest,
    "boosting": boosting,
    "ridge": ridge,
}

CLASSIFIERS: dict[str, Callable[[TableSplit], np.ndarray]] = {
    "logistic": logistic_probabilities,
    "boosting": boosting_probabilities,
    "catboost": catboost_probabilities,
}

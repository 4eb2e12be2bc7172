"""scikit-learn's conventions for inputs. Its own checks take most of the time of predicting one row."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from kernax.checks import as_targets, column_names
from kernax.objectives import KFold


def require_fitted(estimator: Any, attribute: str) -> None:
    """Raise `NotFittedError` unless the attribute that `fit` sets last is there."""
    if not hasattr(estimator, attribute):
        check_is_fitted(estimator, attribute)


def check_columns(estimator: Any, X: Any, reset: bool) -> None:
    """Record the count and names of X's columns, or compare them with those recorded."""
    # Some versions of scikit-learn do not see the names of other libraries' tables.
    if (
        nw.dependencies.is_into_dataframe(X)
        and not nw.dependencies.is_pandas_dataframe(X)
        and (names := column_names(X))
    ):
        if reset:
            estimator.n_features_in_, estimator.feature_names_in_ = len(names), np.array(names, object)
            return
        if hasattr(estimator, "feature_names_in_"):
            if names != (expected := tuple(estimator.feature_names_in_)):
                raise ValueError(f"X must have the columns {list(expected)}, in the same order, but has {list(names)}.")
            return
    unnamed = isinstance(X, np.ndarray) and not hasattr(estimator, "feature_names_in_")
    if reset or not unnamed or X.shape[1] != estimator.n_features_in_:
        validate_data(estimator, X, "no_validation", reset=reset, skip_check_array=True)


def require_targets(estimator: Any, y: Any) -> None:
    """Refuse to fit without y, in scikit-learn's words."""
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")


def numeric_targets(estimator: Any, y: Any, rows: int, blanks: bool = False) -> np.ndarray:
    """y as float64, (n,) or (n, t). It is finite, but where `blanks` are allowed among several outputs."""
    require_targets(estimator, y)
    y = as_targets(y, rows, blanks=blanks)
    return np.asarray(as_targets(y, rows) if blanks and y.size == rows else y, np.float64)


def group_codes(groups: Any, rows: int) -> np.ndarray | None:
    """A whole number (n,) for each row's group; None if no two rows share one."""
    if groups is None:
        return None
    if len(labels := KFold(groups=groups).groups) != rows:
        raise ValueError(f"groups has {len(labels)} labels, but X has {rows} rows.")
    if (codes := np.unique(labels, return_inverse=True)[1]).max() == 0:
        raise ValueError("groups has only one label, so there is no other group to hold out.")
    return codes if codes.max() + 1 < rows else None

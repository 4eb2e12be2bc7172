"""Judging an estimator by forecasting the end of its own training data."""

import copy
from typing import Any, NamedTuple

import numpy as np

from kernax.estimators.rows import Rows, moments
from kernax.estimators.timeline import date
from kernax.estimators.trials import TRIAL_ROWS
from kernax.solvers.rows import Data
from kernax.structure.explorer import telling_rows

# The share of the distinct times that is forecast, and the fewest that must come before them.
_HELD_SHARE, _FEWEST_BEFORE = 0.15, 10


class Backtest(NamedTuple):
    """The whole fit made again on the rows before `start`, and judged on the later ones.

    Attributes:
        start: The first time that was forecast.
        rows: How many rows were forecast.
        error: As in `Summary`.
        baseline_error: That of the mean of the earlier rows, or of the latest of them if that is less.
        coverage: The share inside their 95% intervals. None for a classifier.
    """

    start: str
    rows: int
    error: Any
    baseline_error: Any
    coverage: Any


def backtest(estimator: Any) -> Backtest | None:
    """None if no column holds times, if they are too few, or if y has blanks. It is computed once."""
    known = vars(estimator).get("_backtest")
    if known is None or known[0] is not estimator.members_:
        estimator._backtest = known = estimator.members_, _run(estimator)
    return known[1]


def _run(estimator: Any) -> Backtest | None:
    if (column := estimator.time_column_) is None or estimator.tuning_ is None or hasattr(estimator, "blanks_"):
        return None
    table = estimator.sample_._replace(X=estimator.inputs_.decode(estimator.sample_.X, len(estimator.columns_)))
    times = np.unique(table.X[:, column])
    if (before := int((1 - _HELD_SHARE) * len(times))) < _FEWEST_BEFORE:
        return None
    is_later = table.X[:, column] >= times[before]
    earlier, later = (table.subset(np.flatnonzero(rows)) for rows in (~is_later, is_later))
    rng = np.random.default_rng(estimator.seed_)
    earlier = earlier.subset(telling_rows(Data(earlier.X[:, [column]], *earlier[1:3]), TRIAL_ROWS, rng))
    twin = copy.copy(estimator)
    twin._fit_rows(earlier._replace(weight=earlier.weight * estimator.mean_weight_), np.zeros(estimator.row_counts_[0]))
    # A time that is read back may fall just short of its date.
    start = date(estimator.columns_[column], times[before] + 1e-7, float(np.median(np.diff(times))))
    levels = [moments(rows.y, rows.weight)[0] for rows in (earlier, _latest(earlier, column))]
    return Backtest(start, len(later.X), *twin._judge_forecast(later, levels))


def _latest(rows: Rows, column: int) -> Rows:
    return rows.subset(np.flatnonzero(rows.X[:, column] == rows.X[:, column].max()))

"""An estimator's prediction along one column, with the others at typical values."""

from typing import Any, NamedTuple

import numpy as np

from kernax.estimators.table import Column

_POINTS, _MOST_LABELS = 200, 20


class Curve(NamedTuple):
    """Predictions (m, t) at the values x (m,) of a column, with a band or None. Categories have `labels`."""

    x: np.ndarray
    mean: np.ndarray
    band: np.ndarray | None
    labels: list[str] | None


def shown(column: Column, values: np.ndarray) -> np.ndarray:
    """Values that were read from a column, in the form that an axis takes."""
    if not column.kind.startswith("times"):
        return values
    return np.datetime64(column.origin, "us") + (values * 86_400e6).astype("timedelta64[us]")


def along(estimator: Any, index: int, level: float | None, noise: bool, grid: np.ndarray | None = None) -> Curve:
    """The curve over a `grid` of values as they are read, or else over the column's range in training."""
    columns, inputs = estimator.columns_, estimator.inputs_
    table = inputs.decode(estimator.sample_.X, len(columns))
    ranked = [_by_frequency(values) for values in table.T]
    typical = [
        own[0] if column.levels else np.median(values)
        for column, values, own in zip(columns, table.T, ranked, strict=True)
    ]
    column, labels = columns[index], None
    if grid is None and column.levels:
        grid = np.sort(ranked[index][:_MOST_LABELS])
        labels = ["(blank)" if code < 0 else str(column.levels[int(code)]) for code in grid]
    elif grid is None:
        grid = np.linspace(table[:, index].min(), table[:, index].max(), _POINTS)
    rows = np.tile(typical, (len(grid), 1))
    rows[:, index] = grid
    rows = estimator._with_group_column(rows)
    mean, band = estimator._with_band(rows, inputs.encode(rows), level, noise)
    return Curve(np.arange(len(grid)) if labels else shown(column, grid), mean, band, labels)


def _by_frequency(values: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(values.round(), return_counts=True)
    return distinct[np.argsort(-counts, kind="stable")]

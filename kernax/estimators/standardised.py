"""The default kernels' inputs: scaled numbers with their blanks filled, codes of categories, and flags for blanks."""

from typing import NamedTuple

import numpy as np

from kernax.estimators.rows import Rows, moments
from kernax.estimators.screening import own_lengthscales
from kernax.estimators.table import Column

# Past this many spreads from the centre, a column continues on a logarithmic scale, so one wild value does no harm.
_FAR = 30.0

# The distance between a normal's 5% and 95% points, in standard deviations.
_CENTRAL_WIDTH = 3.29

# What an input holds.
NUMBER, CODE, FLAG = range(3)

_BLANK_CODE = -2.0

# Fewer blanks than this say nothing of their own.
_FEWEST_FLAGGED = 3

# Up to this many columns, a blank is predicted from the row's other numbers, at this many spreads at most.
_MOST_REGRESSED, _MOST_SPREADS = 128, 3.0


class Standardised(NamedTuple):
    """The `source` columns, less their `centre`, in their `unit`.

    An infinite unit makes a blank column. Past `far` units, a column continues on a logarithmic scale.

    Attributes:
        kinds: NUMBER, CODE or FLAG, for each input.
        normal: The mean and the precision of the numbers, whose conditional mean fills a blank; or None for the centre.
    """

    source: np.ndarray
    centre: np.ndarray
    unit: np.ndarray
    far: np.ndarray | float
    kinds: np.ndarray
    normal: tuple[np.ndarray, np.ndarray] | None

    def encode(self, table: np.ndarray) -> np.ndarray:
        """Rows of the table (m, d) as the kernel sees them."""
        X = (table.take(self.source, axis=1) - self.centre) / self.unit
        far = np.abs(X) > self.far
        if far.any():
            limits = np.broadcast_to(self.far, X.shape)[far]
            X[far] = np.sign(X[far]) * limits * (1 + np.log(np.abs(X[far]) / limits))
        blank = np.isnan(X)
        if self.kinds.max() == FLAG or blank.any():
            X = self.filled(np.where(self.kinds == FLAG, blank, np.where(blank & (self.kinds == CODE), _BLANK_CODE, X)))
        return X

    def decode(self, X: np.ndarray, columns: int) -> np.ndarray:
        """The first `columns` columns of the table behind these inputs, with blanks filled. Unused ones are 0."""
        with np.errstate(all="ignore"):
            far = np.sign(X) * self.far * np.exp(np.abs(X) / self.far - 1)
        table, first = np.zeros((len(X), max(columns, self.source.max() + 1))), np.isfinite(self.measures())
        table[:, self.source[first]] = (
            np.where(np.abs(X) > self.far, far, X)[:, first] * self.unit[first] + self.centre[first]
        )
        return table[:, :columns]

    def filled(self, X: np.ndarray) -> np.ndarray:
        """Inputs with a likely number in place of each NaN."""
        numbers, result = np.flatnonzero(self.kinds == NUMBER), np.nan_to_num(X)
        rows = np.flatnonzero(np.isnan(X).any(axis=1))
        if self.normal is None or not len(rows):
            return result
        mean, precision = self.normal
        gaps = np.clip(X[np.ix_(rows, numbers)], -_MOST_SPREADS, _MOST_SPREADS) - mean
        patterns, which = np.unique(np.isnan(gaps), axis=0, return_inverse=True)
        members = np.split(np.argsort(which.ravel()), np.cumsum(np.bincount(which.ravel()))[:-1])
        for blank, alike in zip(patterns, members, strict=True):
            pull = np.linalg.solve(precision[np.ix_(blank, blank)], precision[blank] @ np.nan_to_num(gaps[alike]).T)
            result[np.ix_(rows[alike], numbers[blank])] = mean[blank] - pull.T
        return result

    def unmarked(self, seen: list[int]) -> np.ndarray:
        """Whether each input is a number with no flag for its blanks among the inputs that are `seen`."""
        return (self.kinds == NUMBER) & ~np.isin(self.source, self.source[seen][self.kinds[seen] == FLAG])

    def measures(self) -> np.ndarray:
        """Each input's unit, or NaN if it only adds to another input of its column."""
        return np.where(
            np.isin(range(len(self.source)), np.unique(self.source, return_index=True)[1]), self.unit, np.nan
        )


def standardise(rows: Rows, columns: tuple[Column, ...], seed: int) -> tuple[Standardised, np.ndarray]:
    """The inputs for these rows, and whether each gets a lengthscale of its own."""
    blank, kinds = np.isnan(rows.X), np.array([column.kind for column in columns])
    is_code = kinds == "categories"
    X = np.where(blank, np.where(is_code, _BLANK_CODE, medians(rows.X)), rows.X) if blank.any() else rows.X
    spread = moments(X)[1]
    varying = np.flatnonzero(spread)
    # The steps between ordered categories may be uneven, so they are also told apart as labels.
    ordered = [index for index in varying if kinds[index] == "ordered categories" and len(columns[index].levels) > 2]
    flagged = np.flatnonzero(~is_code & (blank.sum(axis=0) >= _FEWEST_FLAGGED) & ~blank.all(axis=0))
    source = np.concatenate([varying, ordered, flagged]).astype(int)
    if not len(source):
        # A kernel needs a column, even if none varies.
        zero = np.zeros(1, int)
        return Standardised(zero, np.zeros(1), np.full(1, np.inf), _FAR, zero, None), np.ones(1, bool)
    roles = np.concatenate([is_code[varying], [CODE] * len(ordered), [FLAG] * len(flagged)]).astype(int)
    X = np.where(roles == FLAG, blank[:, source], X[:, source])
    own = own_lengthscales(rows._replace(X=X), seed)
    # Cycles go on however far ahead.
    far = np.where(np.char.startswith(kinds[source], "times"), np.inf, _FAR)
    inputs = Standardised(source, *_scales(X, spread[source], own, roles != NUMBER), far, roles, None)
    if 1 < np.sum(roles == NUMBER) <= _MOST_REGRESSED:
        numbers = np.clip(
            inputs.encode(rows.X[:: -(-len(X) // 8192)])[:, roles == NUMBER], -_MOST_SPREADS, _MOST_SPREADS
        )
        centred = numbers - numbers.mean(axis=0)
        covariance = (centred.T @ centred + np.eye(len(centred.T)) * len(centred.T)) / len(centred)
        inputs = inputs._replace(normal=(numbers.mean(axis=0), np.linalg.inv(covariance)))
    return inputs, own


def medians(X: np.ndarray) -> np.ndarray:
    """Each column's median without its blanks, and 0 if it has nothing else."""
    return np.nanmedian(np.where(np.isnan(X).all(axis=0), 0, X), axis=0)


def _scales(X: np.ndarray, spread: np.ndarray, own: np.ndarray, is_code: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's centre and unit."""
    low, centre, high = np.quantile(X, [0.05, 0.5, 0.95], axis=0)
    central = (high - low) / _CENTRAL_WIDTH
    unit = np.where(central > 0, np.minimum(central, spread), spread)
    shared = ~own & ~is_code
    if shared.any():
        # By their spread, columns that seldom vary would dominate a shared lengthscale; by their range, none can.
        extent = np.ptp(X[:, shared], axis=0)
        unit[shared] = extent * np.sqrt(np.mean((spread[shared] / extent) ** 2))
    return np.where(is_code, 0.0, centre), np.where(is_code, 1.0, unit)

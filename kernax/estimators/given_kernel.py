"""Fitting a user's kernel to a table, in the table's own units."""

import functools
import operator
from typing import NamedTuple

import numpy as np

from kernax.estimators.rows import Rows
from kernax.estimators.standardised import medians
from kernax.estimators.table import Column
from kernax.kernels import Kernel

# Indicators for one categorical column, at most. Rarer categories count as unseen.
_MOST_LEVELS = 128


class Indicated(NamedTuple):
    """A given kernel's inputs: the `source` columns as they are, or where there is a `level`, whether they equal it.

    The first indicator of a categorical column takes its place and the others go last, so other columns do not move.
    A blank number becomes its `fill`.
    """

    source: np.ndarray
    level: np.ndarray
    fill: np.ndarray

    def measures(self) -> np.ndarray:
        """Each input in the units of its column."""
        return np.ones(len(self.source))

    def encode(self, table: np.ndarray) -> np.ndarray:
        """Rows of the table (m, d) as the kernel sees them."""
        X = table.take(self.source, axis=1)
        return self.filled(np.where(np.isnan(self.level), X, np.equal(X, self.level)))

    def decode(self, X: np.ndarray, columns: int) -> np.ndarray:
        """The table behind these inputs, with blanks filled."""
        return (X * np.where(np.isnan(self.level), 1, np.maximum(self.level, -1))) @ np.equal.outer(
            self.source, range(columns)
        )

    def filled(self, X: np.ndarray) -> np.ndarray:
        """Inputs with a likely number in place of each NaN."""
        return np.where(np.isnan(X), self.fill, X)

    def unmarked(self, seen: list[int]) -> np.ndarray:
        """Whether each input is a number whose blanks nothing marks."""
        return np.isnan(self.level)


def adapt(kernel: Kernel, rows: Rows, columns: tuple[Column, ...], variance: float) -> tuple[Indicated, Kernel]:
    """The inputs for these rows, and the kernel on them, with an amplitude of `variance` wherever it had none."""
    source, level = list(range(len(columns))), [np.nan] * len(columns)
    for index, column in enumerate(columns):
        if column.kind == "categories":
            codes, counts = np.unique(np.nan_to_num(rows.X[:, index], nan=-np.inf), return_counts=True)
            level[index], *others = codes[np.argsort(-counts, kind="stable")[:_MOST_LEVELS]]
            source, level = source + [index] * len(others), level + others
    inputs = Indicated(np.array(source), np.array(level), medians(rows.X)[source])
    kernel = kernel.with_column_names(tuple(column.name for column in columns))
    kernel = kernel.with_repeated_columns(inputs.source) if len(source) > len(columns) else kernel
    share = variance / len(kernel.additive_terms())
    terms = (term if term.has_amplitude() else term * share for term in kernel.additive_terms())
    return inputs, functools.reduce(operator.add, terms)

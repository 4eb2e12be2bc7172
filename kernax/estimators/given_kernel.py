"""Fitting a user's kernel to a table, in the table's own units."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from kernax.estimators.rows import Rows
from kernax.estimators.table import Column
from kernax.kernels import After, Constant, Kernel, OnColumns, Polynomial, Power, Product, Sum
from kernax.parameters import replace

# Indicators for one categorical column, at most. Rarer categories count as unseen.
_MOST_LEVELS = 128


class Indicated(NamedTuple):
    """A given kernel's inputs: the `source` columns as they are, or where there is a `level`, whether they equal it.

    The first indicator of a categorical column takes its place and the others go last, so other columns do not move.
    """

    source: np.ndarray
    level: np.ndarray

    @property
    def unit(self) -> np.ndarray:
        """Each input in the units of its column."""
        return np.ones(len(self.source))

    def encode(self, table: np.ndarray) -> np.ndarray:
        """Rows of the table (m, d) as the kernel sees them."""
        X = table.take(self.source, axis=1)
        return np.where(np.isnan(self.level), X, np.equal(X, self.level))


def adapt(kernel: Kernel, rows: Rows, columns: tuple[Column, ...], variance: float) -> tuple[Indicated, Kernel]:
    """The inputs for these rows, and the kernel on them, with an amplitude of `variance` wherever it had none."""
    source, level = list(range(len(columns))), [np.nan] * len(columns)
    for index, column in enumerate(columns):
        if column.kind == "categories":
            codes, counts = np.unique(rows.X[:, index], return_counts=True)
            level[index], *others = codes[np.argsort(-counts, kind="stable")[:_MOST_LEVELS]]
            source, level = source + [index] * len(others), level + others
    inputs = Indicated(np.array(source), np.array(level))
    return inputs, _with_amplitude(_widened(kernel, inputs.source), variance)


def _has_amplitude(kernel: Kernel) -> bool:
    if isinstance(kernel, OnColumns | After | Power):
        return _has_amplitude(kernel.kernel)
    if isinstance(kernel, Sum | Product):
        return any(map(_has_amplitude, kernel.terms if isinstance(kernel, Sum) else kernel.factors))
    return isinstance(kernel, Constant | Polynomial)


def _with_amplitude(kernel: Kernel, variance: float) -> Kernel:
    if isinstance(kernel, Sum):
        return Sum(tuple(_with_amplitude(term, variance / len(kernel.terms)) for term in kernel.terms))
    return kernel if _has_amplitude(kernel) else kernel * variance


def _widened(kernel: Kernel, source: np.ndarray) -> Kernel:
    """The kernel with its column positions and per-column parameters extended to a category's further indicators."""
    count = source.max() + 1
    if len(source) == count or isinstance(kernel, After):
        return kernel
    if isinstance(kernel, OnColumns):
        if not -count <= min(kernel.columns) <= max(kernel.columns) < count:
            raise ValueError(f"columns {list(kernel.columns)} are out of range: X has {count} columns.")
        chosen = [column % count for column in kernel.columns]
        further = [index for index in range(count, len(source)) if source[index] in chosen]
        inner = np.array([*range(len(chosen)), *(chosen.index(source[index]) for index in further)])
        return replace(kernel, kernel=_widened(kernel.kernel, inner), columns=tuple(map(int, chosen + further)))

    def widen(node: object) -> object:
        if isinstance(node, Kernel):
            return _widened(node, source)
        return np.take(node, source, axis=-1) if np.shape(node)[-1:] == (count,) else node  # type: ignore[call-overload]

    return jax.tree.map(widen, kernel, is_leaf=_is_part_of(kernel))


def _is_part_of(kernel: Kernel) -> Callable[[object], bool]:
    return lambda node: isinstance(node, Kernel) and node is not kernel

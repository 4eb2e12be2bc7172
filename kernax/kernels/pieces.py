"""Piecewise-linear functions of single columns."""

from typing import Any

import equinox as eqx
import numpy as np

from kernax.arrays import Array, xp
from kernax.parameters import Module


class Pieces(Module):
    """Intervals: piece j runs from low[j] to high[j] along column `columns[j]`. Each column's are in order."""

    low: Array = eqx.field(metadata={"domain": "data"})
    high: Array = eqx.field(metadata={"domain": "data"})
    columns: tuple[int, ...] = eqx.field(static=True)

    @staticmethod
    def between_quantiles(X: Array, columns: Any, count: int, margin: float = 0.0) -> Pieces:
        """`count` pieces for each of some columns of X, less a `margin` of the rows at each end. NaN is left out."""
        if not len(columns):
            return Pieces(np.empty(0), np.empty(0), ())
        knots = xp.nanquantile(X[:, np.asarray(columns, int)], xp.linspace(margin, 1 - margin, count + 1), axis=0).T
        return Pieces(knots[:, :-1].ravel(), knots[:, 1:].ravel(), tuple(np.repeat(columns, count).tolist()))

    def without_empty(self) -> Pieces:
        """Less those that ties have left with no length."""
        kept = np.flatnonzero(self.high > self.low)
        return Pieces(self.low[kept], self.high[kept], tuple(self.columns[index] for index in kept))

    def shares(self, X: Array, open_ends: bool = False) -> Array:
        """How far through each piece a row is, (n, pieces): 0 to 1, or with `open_ends` on past a column's ends."""
        columns, extent = np.array(self.columns, int), self.high - self.low
        if columns.max(initial=-1) >= X.shape[-1]:
            raise ValueError(f"The model was tuned on at least {columns.max() + 1} columns, but X has {X.shape[-1]}.")
        changes = np.diff(columns, prepend=-1, append=-1).astype(bool) & open_ends
        shares = (X[..., columns] - self.low) / xp.where(extent > 0, extent, np.inf)
        return xp.clip(shares, np.where(changes[:-1], -np.inf, 0), np.where(changes[1:], np.inf, 1))

"""What a model has left unexplained: the evidence that cycles, steps and bends would add, at every place at once.

With P = (K + λ / weight)⁻¹ and α = P y, adding the covariance s φφᵀ multiplies the likelihood by
exp(½ s (φᵀα)² / (1 + s φᵀPφ)) / √(1 + s φᵀPφ). So one inverse scores every φ, against noise of the model's own colour.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ive

from kernax.arrays import dot
from kernax.kernels.spectrum import Spectrum
from kernax.linalg import lapack
from kernax.model import Ridge
from kernax.solvers.rows import Data
from kernax.structure.bases import Axis

# A cycle's lengthscales that are tried, and the share of its variance in each harmonic at each.
_SHAPES = np.array([3.0, 1.0, 0.4])
_HARMONICS = np.arange(1, 7)
_WEIGHTS = 2 * ive(_HARMONICS, _SHAPES[:, None] ** -2) / (1 - ive(0, _SHAPES[:, None] ** -2))

# The variances that are tried, over the least that could be seen.
_SIZES = 4.0 ** np.arange(1, 9)

# A step or a bend has at least this many rows on each side, and a bend is tried at this many places.
_FEWEST_BESIDE, _BENDS = 3, 256


class Peak(NamedTuple):
    """The nats that a term of this variance would gain, at a period or a location."""

    gain: float
    place: float
    variance: float
    lengthscale: float = 1.0


class Scan:
    """The residuals of a model that has its own constant term."""

    def __init__(self, model: Ridge, data: Data):
        self.X, matrix = np.asarray(data.X), np.array(model.kernel.runnable().block(data.X, data.X, float))
        matrix[np.diag_indices(len(matrix))] += model.lam / data.weight
        self.precision = np.nan_to_num(lapack.inverse_from_root(lapack.upper_root(matrix)))
        self.alpha = np.asarray(
            dot(self.precision, (data.y - data.y.mean(axis=0) * (model.mean != "zero")) / np.sqrt(model.scale))
        )

    def _scores(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(φᵀα)², as a mean over the outputs, and φᵀPφ, for each column φ."""
        pulls = np.mean(dot(columns.T, self.alpha) ** 2, axis=1)
        return pulls, np.maximum(np.sum(columns * dot(self.precision, columns), axis=0), 0)

    def _gains(self, pulls: np.ndarray, information: np.ndarray, variances: np.ndarray) -> np.ndarray:
        spread = variances * information
        return self.alpha.shape[1] * (variances * pulls / (1 + spread) - np.log1p(spread)) / 2

    def likely_periods(self, axis: Axis) -> np.ndarray:
        """From the spectrum of the residuals."""
        return 1 / Spectrum(self.X[:, axis.column], self.alpha[:, np.argmax(self.alpha.var(axis=0))], 0).fundamentals

    def cycles(self, axis: Axis, periods: np.ndarray) -> list[Peak]:
        """For each of these periods. Harmonics are taken to be independent."""
        turns = np.exp(2j * np.pi * (self.X[:, [axis.column]] - axis.low) / periods)
        waves = np.cumprod(np.repeat(turns[..., None], len(_HARMONICS), axis=2), axis=2)
        pulls, information = (
            a.reshape(len(periods), 1, 1, -1, 2) for a in self._scores(waves.view(float).reshape(len(turns), -1))
        )
        # On a grid, a harmonic that is too fast only repeats a slower one.
        seen = (0.51 * periods[:, None] / axis.gap >= _HARMONICS) | (_HARMONICS == 1) | (not axis.is_grid)
        variances = _SIZES / np.maximum(information.max(axis=(1, 2, 3, 4)), np.finfo(float).tiny ** 0.5)[:, None]
        each = variances[:, :, None, None] * _WEIGHTS * seen[:, None, None]
        gains = self._gains(pulls, information, each[..., None]).sum(axis=(3, 4))
        best = (np.unravel_index(own.argmax(), own.shape) for own in gains)
        return [Peak(gains[k][at], periods[k], variances[k, at[0]], _SHAPES.item(at[1])) for k, at in enumerate(best)]

    def step(self, axis: Axis) -> Peak | None:
        """The likeliest step in y's level."""
        # From the end, so that each running sum covers the rows after a step.
        order = np.argsort(-(x := self.X[:, axis.column]))
        pulls = np.mean(self.alpha[order].cumsum(axis=0) ** 2, axis=1)
        information = self.precision[np.ix_(order, order)].cumsum(axis=0).cumsum(axis=1).diagonal()
        last = np.flatnonzero(np.diff(x := x[order]))
        last = last[(last + 1 >= _FEWEST_BESIDE) & (last + _FEWEST_BESIDE < len(x))]
        return self._best((x[last] + x[last + 1]) / 2, pulls[last], information[last])

    def bend(self, axis: Axis) -> Peak | None:
        """The likeliest change in y's slope."""
        x = self.X[:, axis.column]
        places = np.unique(np.quantile(x, np.linspace(0.05, 0.95, _BENDS)))
        return self._best(places, *self._scores(np.maximum(x[:, None] - places, 0)))

    def _best(self, places: np.ndarray, pulls: np.ndarray, information: np.ndarray) -> Peak | None:
        if not (usable := information > 0).any():
            return None
        places, pulls, information = places[usable], pulls[usable], information[usable]
        variances = np.maximum(pulls / information - 1, 1) / information
        best = np.argmax(gains := self._gains(pulls, information, variances))
        return Peak(gains[best], places[best], variances[best])

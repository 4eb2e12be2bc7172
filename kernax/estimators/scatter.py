"""How a model's held-out errors really scatter, in units of the standard deviations that it gave them."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtri

# With fewer rows than this, the errors say too little about their own 95% point.
_ROWS_TO_WIDEN = 40

# Normal scores at which a shape is kept.
SCORES = np.linspace(-4, 4, 41)

# A shape other than the normal needs this Jarque–Bera statistic, which chance passes once in a hundred.
_NOT_NORMAL = 9.2

# The quantiles of the prediction at which the errors' width may differ, the prior on the logarithm of each step in it,
# and the nats that this must gain.
_KNOTS, _STEP_SIGMA, _WORTHWHILE = (0.05, 0.35, 0.65, 0.95), 0.5, 3.0

_LEAST_SPREAD = 0.15


class Scatter(NamedTuple):
    """An error's quantile at the normal score u is √factor · width(prediction) · shape(u) standard deviations.

    Attributes:
        factor: (t,).
        knots, widths: The width, which is linear between these predictions.
        shape: At each of `SCORES`; None is the normal.
    """

    factor: np.ndarray
    knots: np.ndarray = np.zeros(1)
    widths: np.ndarray = np.ones(1)
    shape: np.ndarray | None = None

    def width(self, prediction: np.ndarray) -> np.ndarray:
        """What multiplies the standard deviation at predictions (m, t)."""
        return np.sqrt(self.factor) * np.interp(prediction, self.knots, self.widths)

    def quantile(self, scores: np.ndarray) -> np.ndarray:
        """The shape at these normal scores. It goes on as a normal's past those that are kept."""
        if self.shape is None:
            return scores
        return np.interp(scores, SCORES, self.shape) + scores - np.clip(scores, SCORES[0], SCORES[-1])


def normal_scatter(z: np.ndarray, is_whole: bool) -> Scatter:
    """For errors z (n, t). Outputs divide the model's variance among them as their errors do.

    If the errors are those of the whole fit, each is then widened, if need be, until its 95% intervals hold 95%.
    """
    squares = z**2
    factor = squares.mean(axis=0) / (squares.mean() or 1.0)
    if is_whole and len(z) >= _ROWS_TO_WIDEN:
        # The rank that a new error falls below with probability 0.95.
        rank = int(np.ceil(0.95 * (len(z) + 1))) - 1
        factor = np.maximum(factor, np.sort(squares, axis=0)[rank] / ndtri(0.975) ** 2)
    return Scatter(np.maximum(factor, np.finfo(float).eps ** 2))


def fitted_scatter(z: np.ndarray, prediction: np.ndarray, deviation: float, is_whole: bool) -> Scatter:
    """For errors z (n, 1), with a width that follows the prediction (n, 1) and a shape, where they show either.

    Predictions that hardly vary beside the typical `deviation` differ mainly by the row that each left out.
    """
    if len(z) < _ROWS_TO_WIDEN or not z.std() > 0:
        return normal_scatter(z, is_whole)
    knots, widths = _widths(z[:, 0], prediction[:, 0] * (prediction.std() > _LEAST_SPREAD * deviation))
    z = z / np.interp(prediction, knots, widths)
    unit = (z - z.mean()) / z.std()
    if len(z) / 6 * (np.mean(unit**3) ** 2 + (np.mean(unit**4) - 3) ** 2 / 4) < _NOT_NORMAL:
        return normal_scatter(z, is_whole)._replace(knots=knots, widths=widths)
    # A new error falls below the i-th of n with probability i / (n + 1).
    scores, ordered = ndtri(np.arange(1, len(z) + 1) / (len(z) + 1)), np.sort(z[:, 0])
    shape = np.interp(SCORES, scores, ordered) + (SCORES - np.clip(SCORES, scores[0], scores[-1])) * z.std()
    # A sample's errors give only the shape: the whole fit has set its own size.
    size = np.sqrt(np.mean(z**2))
    return Scatter(np.full(1, size**2 if is_whole else 1.0), knots, widths, shape / size)


def _widths(z: np.ndarray, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Knots and widths of mean square 1, by Laplace's likelihood of errors that are capped, so that none sways it."""
    sizes = np.minimum(np.abs(z), 3 * np.quantile(np.abs(z), 0.9) or np.inf)
    knots, sizes = np.unique(np.quantile(prediction, _KNOTS)), sizes / sizes.mean()
    hats = np.column_stack([np.interp(prediction, knots, row) for row in np.eye(len(knots))])
    steps = np.diff(np.eye(len(knots)), axis=0) / _STEP_SIGMA

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        ratios, pull = sizes * np.exp(-(fitted := hats @ logs)), steps.T @ (steps @ logs)
        return np.sum(fitted + ratios) + logs @ pull / 2, hats.T @ (1 - ratios) + pull

    best = minimize(loss, np.zeros(len(knots)), jac=True, method="L-BFGS-B", options={"ftol": 1e-12})
    if len(z) - best.fun < _WORTHWHILE:
        return np.zeros(1), np.ones(1)
    return knots, np.exp(best.x) / np.sqrt(np.mean((hats @ np.exp(best.x)) ** 2))

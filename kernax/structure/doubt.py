"""How much wider forecasts are for the doubt about their structure and its parameters."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kernax.arrays import Array
from kernax.model import Ridge
from kernax.solvers import SolverError
from kernax.structure.bases import Axis
from kernax.structure.trial import Trial

# Horizons, from one gap to two spans, and the nearby places over which each is averaged, for the phases of cycles.
_HORIZONS, _PHASES = 7, np.array([0.8, 0.93, 1.07, 1.24])

_DRAWS = 8


class Doubt(NamedTuple):
    """What multiplies f's variance at these `distances` outside [low, high] along one column.

    Steps that have been seen may come again, which adds the variance `drift` for each unit of distance.
    """

    column: int
    low: float
    high: float
    distances: np.ndarray
    factors: np.ndarray
    drift: float

    def widened(self, variance: Array, X: np.ndarray) -> Array:
        """f's variance (m, t) at the rows X, with the doubt."""
        x = X[:, [self.column]]
        distance = np.maximum(np.maximum(self.low - x, x - self.high), 0)
        factor = np.interp(distance, self.distances, self.factors)
        return variance * factor + self.drift * distance


def ahead(axis: Axis) -> np.ndarray:
    """The places (m,) at which doubt is measured."""
    return axis.high + np.outer(np.geomspace(axis.gap, 2 * axis.span, _HORIZONS), _PHASES).ravel()


def _forecast(trial: Trial, model: Ridge, axis: Axis) -> np.ndarray:
    """The first output's mean, its variance and the noise's, (3, m)."""
    fit = model.fit(*trial.setting.data)
    return np.array(np.broadcast_arrays(*fit._latent_at(ahead(axis), None)))[..., 0]


def _from_parameters(trial: Trial, axis: Axis, own: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The variance of a new observation over the parameters' posterior, as a multiple of that at its mode."""
    values, vectors = np.linalg.eigh(trial.covariance)
    steps = rng.normal(size=(_DRAWS // 2, len(values))) @ (vectors * np.sqrt(values.clip(0))) @ vectors.T
    variances, logs = [own[1] + own[2]], [0.0]
    for step in (*steps, *-steps):
        point = trial.evaluator(trial.point.vector + step, -np.inf)
        try:
            mean, variance, noise = _forecast(trial, point.model, axis)
        except SolverError:
            continue
        variances.append(variance + noise + (mean - own[0]) ** 2)
        # A normal overrates the large variances that the data rules out. Those draws count for less.
        logs.append(min(trial.point.value - point.value + step @ np.linalg.solve(trial.covariance, step) / 2, 0))
    return np.average(variances, axis=0, weights=np.exp(logs)) / variances[0]


def measure(
    trials: Sequence[Trial], shares: np.ndarray, links: Sequence[Callable], axis: Axis, rng: np.random.Generator
) -> tuple[Doubt, np.ndarray]:
    """For the average of trials on one column, the likeliest first, whose `links` take f to y. Also its forecast."""
    own = [_forecast(trial, trial.point.model, axis) for trial in trials]
    centres, sizes, signal = np.transpose([_on_y(link, *f) for link, f in zip(links, own, strict=True)], (1, 0, 2))
    centre, size = shares @ centres, shares @ sizes
    total = shares @ (sizes**2 * _from_parameters(trials[0], axis, own[0], rng) + (centres - centre) ** 2)
    excess, signal = (np.reshape(part, (_HORIZONS, -1)).mean(axis=1) for part in (total / size**2 - 1, shares @ signal))
    factors = 1 + np.nan_to_num(excess.clip(0) / signal, posinf=0)
    distances = np.append(0, np.geomspace(axis.gap, 2 * axis.span, _HORIZONS))
    steps = [sum(term.variance for term in trial.structure.terms if term.kind == "after") for trial in trials]
    return Doubt(
        axis.column, axis.low, axis.high, distances, np.append(1, factors), float(shares @ steps / axis.span)
    ), centre


def _on_y(link: Callable, mean: np.ndarray, variance: np.ndarray, noise: np.ndarray) -> list[np.ndarray]:
    """The centre and the standard deviation of y, and the share of its variance that is f's."""
    step = 1e-3 * np.sqrt(variance + noise)
    return [link(mean), 500 * (link(mean + step) - link(mean - step)), variance / (variance + noise)]

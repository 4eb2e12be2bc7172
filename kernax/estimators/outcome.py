"""What a regressor knows of y: its units, and the range and grain that are natural to it."""

from typing import NamedTuple

import numpy as np

from kernax.estimators.rows import Rows, moments
from kernax.likelihoods import Likelihood
from kernax.likelihoods.quadrature import Latent, by_chunks

# Fewer rows say nothing about a range.
_FEWEST_ROWS = 20

# An extreme is a bound if this share of the rows, and this many, sit on it.
_PILED_SHARE, _PILED_ROWS = 0.02, 5

# In time, it must also be reached this often.
_PILED_VISITS = 3

# Whole numbers are counts if a tenth of them are at most this.
_SMALL_COUNT = 10


class Outcome(NamedTuple):
    """A likelihood with a noise sees (y − centre) / unit, each (t,), and any other sees y itself.

    Attributes:
        low, high: The natural range.
        whole: Whether y holds counts.
        reach: The range past which a link that the estimator chose is not followed.
    """

    centre: np.ndarray
    unit: np.ndarray
    low: float = -np.inf
    high: float = np.inf
    whole: bool = False
    reach: tuple[float, float] = (-np.inf, np.inf)

    @staticmethod
    def of(rows: Rows) -> Outcome:
        """With units in which y has mean 0 and spread 1, and no range."""
        centre, spread = moments(rows.y, rows.weight)
        return Outcome(centre, np.where(spread > 0, spread, np.abs(centre) + (centre == 0)))

    def with_range(self, y: np.ndarray) -> Outcome:
        """With the range that these values (n,) suggest: one sign, a share, or an extreme on which many sit."""
        least, most = float(y.min()), float(y.max())
        if len(y) < _FEWEST_ROWS or least == most:
            return self
        piled = max(_PILED_SHARE * len(y), _PILED_ROWS)
        low = least if np.sum(y == least) >= piled else 0.0 if least >= 0 else -np.inf
        high = most if np.sum(y == most) >= piled else 0.0 if most <= 0 else np.inf
        high = min(high, 1.0) if least >= 0 and 0.5 < most <= 1 else high
        whole = least >= 0 and np.all(y == np.round(y)) and np.quantile(y, 0.1) <= _SMALL_COUNT
        return self._replace(
            low=low, high=high, whole=bool(whole), reach=(1.5 * least - most / 2, 1.5 * most - least / 2)
        )

    def reaching(self, ranges: float) -> Outcome:
        """With a reach that is wider by so many of its own widths on each side."""
        low, high = self.reach
        return self._replace(reach=(low - ranges * (high - low), high + ranges * (high - low)))

    def without_plateaus(self, y: np.ndarray) -> Outcome:
        """For values (n,) in order of time. An extreme is no bound just because the series once stayed there."""
        visited = y[np.append(True, np.diff(y) != 0)]
        low, high = (end != 0 and 0 < np.sum(visited == end) < _PILED_VISITS for end in (self.low, self.high))
        return self._replace(
            low=self.low if not low else 0.0 if self.low > 0 else -np.inf, high=np.inf if high else self.high
        )

    def allowing(self, forecast: np.ndarray, y: np.ndarray) -> Outcome:
        """Without a bound that a forecast crosses and no y has touched: the series may just not have got there yet."""
        low = -np.inf if forecast.min(initial=np.inf) < self.low < y.min() and not self.whole else self.low
        return self._replace(low=low, high=np.inf if forecast.max(initial=-np.inf) > self.high > y.max() else self.high)

    def encode(self, y: np.ndarray, likelihood: Likelihood) -> np.ndarray:
        """y as this likelihood sees it."""
        return (y - self.centre) / self.unit if likelihood.has_noise else y

    def decode(self, values: np.ndarray, likelihood: Likelihood) -> np.ndarray:
        """The inverse of `encode`."""
        return values * self.unit + self.centre if likelihood.has_noise else values

    def expected(self, likelihood: Likelihood, latent: Latent) -> np.ndarray:
        """The expected y (m, t), in its own units."""
        if likelihood.predicts_latent:
            return self.clip(self.decode(np.asarray(latent.mean), likelihood))
        means = by_chunks(lambda part: likelihood.moments(part)[0], likelihood.chunk_rows(), latent)
        return self.clip(np.clip(self.decode(np.asarray(means), likelihood), *self.reach))

    def clip(self, y: np.ndarray) -> np.ndarray:
        """Values moved into the natural range."""
        return np.minimum(np.maximum(y, self.low), self.high)

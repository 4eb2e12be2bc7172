"""One model's distribution of y at some rows, in y's own units."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from kernax.estimators.outcome import Outcome
from kernax.estimators.scatter import SCORES, Scatter
from kernax.likelihoods import Likelihood
from kernax.likelihoods.quadrature import Latent, by_chunks

_MASSES = np.exp(-(SCORES**2) / 2)[:, None, None] / np.exp(-(SCORES**2) / 2).sum()

# A quantile may lie this many times the width of the reach beyond it.
_FURTHER = 2.0


class Forecast(NamedTuple):
    """f and the noise, with the `scatter` of the model's errors. Without one, the likelihood is taken at its word."""

    likelihood: Likelihood
    latent: Latent
    outcome: Outcome
    scatter: Scatter | None = None

    def about(self, mean: np.ndarray) -> Forecast:
        """Centred on a better prediction (m, t), if its errors are normal on the scale of y."""
        if not (self.likelihood.predicts_latent and self.likelihood.core.is_conjugate):
            return self
        return self._replace(latent=self.latent._replace(mean=self.outcome.encode(mean, self.likelihood)))

    def errors(self, y: np.ndarray) -> np.ndarray:
        """How far observations (m, t) lie from f, in the standard deviations of a likelihood that has a noise."""
        mean, variance, noise = self.latent
        return np.asarray(
            (self.likelihood.targets(self.outcome.encode(y, self.likelihood)) - mean) / np.sqrt(variance + noise)
        )

    def quantiles(self, scores: np.ndarray, noise: bool = True) -> np.ndarray:
        """A new observation's quantiles, or the function's, at normal scores (L, 1, 1) or (L, m, t), as (L, m, t)."""
        (mean, variance, own_noise), likelihood = self.latent, self.likelihood
        with np.errstate(all="ignore"):
            if not noise:
                factor = 1.0 if self.scatter is None else self.scatter.factor
                values = likelihood.inverse_link(mean + np.sqrt(factor * variance) * scores)
            elif self.scatter is not None:
                size = self.scatter.width(np.asarray(mean)) * np.sqrt(variance + own_noise)
                values = likelihood.inverse_link(mean + size * self.scatter.quantile(scores))
            else:
                levels = np.broadcast_to(ndtr(scores), (len(scores), *mean.shape))

                def quantile(latent: Latent, *levels: np.ndarray) -> np.ndarray:
                    return np.swapaxes(likelihood.quantile(latent, np.stack(levels)), 0, 1)

                values = by_chunks(quantile, likelihood.chunk_rows(), self.latent, *levels).swapaxes(0, 1)
        values = self.outcome.decode(np.asarray(values), likelihood)
        return self.outcome.clip(values if likelihood.predicts_latent else np.clip(values, *self._limits()))

    def _limits(self) -> tuple[float, float]:
        """Far beyond all that was seen, an exponential link tells only of its own form."""
        low, high = self.outcome.reach
        return low - _FURTHER * (high - low), high + _FURTHER * (high - low)

    def deviation(self, noise: bool = True) -> np.ndarray:
        """The standard deviation (m, t) of a new observation, or of the function."""
        (mean, variance, own_noise), likelihood = self.latent, self.likelihood
        unit = self.outcome.unit if likelihood.has_noise else 1.0
        if likelihood.predicts_latent and self.scatter is not None:
            width = self.scatter.width(np.asarray(mean)) if noise else np.sqrt(self.scatter.factor)
            return unit * width * np.sqrt(variance + own_noise if noise else variance)
        if noise and self.scatter is None:
            variance = by_chunks(lambda part: likelihood.moments(part)[1], likelihood.chunk_rows(), self.latent)
            return np.minimum(unit * np.sqrt(variance), np.ptp(self._limits()) / 2)
        values = np.clip(self.quantiles(SCORES[:, None, None], noise), *self.outcome.reach) / self.outcome.unit
        return self.outcome.unit * np.sqrt(np.sum(_MASSES * (values - np.sum(_MASSES * values, axis=0)) ** 2, axis=0))

"""One of the models whose predictions an estimator averages."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from kernax.estimators.bent import Bend
from kernax.kernels.pieces import Pieces
from kernax.likelihoods.quadrature import Latent
from kernax.model import Fit, Ridge
from kernax.structure.doubt import Doubt
from kernax.tuning.local import LeftOut


def bent(bend: Bend | None, X: np.ndarray) -> np.ndarray:
    """An estimator's inputs as a model with this bend sees them."""
    return X if bend is None else bend(X)


def held_latent(model: Ridge, X: np.ndarray, weight: np.ndarray, left_out: LeftOut) -> Latent:
    """f and the noise at the model's own rows, as the other rows predict them."""
    return model.latent(X, weight, left_out.mean, left_out.variance)


def typical_held_latent(model: Ridge, X: np.ndarray, left_out: LeftOut) -> Latent:
    """The same at weight 1 and the median variance, from which expected values are taken."""
    return model.latent(X, np.ones(len(X)), left_out.mean, np.full(len(X), np.median(left_out.variance)))


@dataclass
class Member:
    """A fit to the estimator's inputs, after their `bend` if there is one.

    Attributes:
        words: What it is, for the summary.
        share, interval_share: Its weight in the predictions, and in the quantiles.
        left_out: f at each of the estimator's sampled rows, as the others predict it; None until it is needed.
        calibration: What turns f into quantiles or probabilities; None until it is needed.
        doubt: What widens forecasts, if a search found its terms.
    """

    words: str
    fit: Fit
    bend: Bend | None
    share: float
    left_out: LeftOut | None
    interval_share: float
    calibration: Any
    doubt: Doubt | None = None

    def mean(self, X: np.ndarray) -> np.ndarray:
        """The mean of f at inputs (m, d), as (m, t)."""
        return np.asarray(self.fit.latent(bent(self.bend, X)))

    def latent(self, X: np.ndarray, weight: np.ndarray, extra: np.ndarray | float = 0.0) -> Latent:
        """f and the noise of rows of this weight (m,), with an `extra` variance (m, t) in f."""
        latent = self.fit._latent_at(bent(self.bend, X), weight)
        variance = latent.variance if self.doubt is None else self.doubt.widened(latent.variance, X)
        return latent._replace(variance=variance + extra)

    def noise_inputs(self) -> list[int]:
        """Those on which a built-in noise depends."""
        parts = jax.tree.leaves(self.fit.model.likelihood, is_leaf=lambda part: isinstance(part, Pieces))
        return [column for part in parts for column in getattr(part, "columns", ())]

    def typical_latent(self, X: np.ndarray, variance: float) -> Latent:
        """f with one variance for every row, which spares a factorisation."""
        return self.fit.model.latent(bent(self.bend, X), np.ones(len(X)), self.mean(X), np.full(len(X), variance))

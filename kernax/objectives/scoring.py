"""Scoring predictions of rows that the fit has not seen."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from kernax.model import Ridge
from kernax.objectives.base import Loss
from kernax.parameters import Module
from kernax.precision import Array, concrete, full_precision
from kernax.solvers.problem import Data

Score = str | Callable[[Array, Array], Array]

SCORES = ("squared_error", "log_density")


def score_field() -> Any:
    """The `score` argument of a validation objective."""

    def checked(score: Score) -> Score:
        if not callable(score) and score not in SCORES:
            raise ValueError(f"score must be one of {SCORES} or a function (predictions, targets), got {score!r}.")
        return score

    return eqx.field(default="squared_error", static=True, converter=checked)


class Scorer(Module):
    """A score, with what a user's function needs to see arrays shaped like the user's y."""

    score: Score = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    weighted: bool = eqx.field(static=True)

    @staticmethod
    def of(score: Score, data: Data, output_shape: tuple[int, ...]) -> "Scorer":
        if not callable(score):
            # Leaving the row count out lets one compiled program serve every n of a padded size.
            return Scorer(score, (), False)
        equal = (weight := concrete(data.weight)) is not None and np.ptp(weight) == 0
        return Scorer(score, (len(data.y), *output_shape), not equal)

    def __call__(self, scored: Data, residual: Array, variance: Array) -> Array:
        weight = scored.weight.astype(residual.dtype)
        if not callable(self.score):
            squared = residual**2
            losses = (
                squared if self.score == "squared_error" else (squared / variance + jnp.log(2 * np.pi * variance)) / 2
            )
            return weighted_mean(losses, weight).mean()
        rows = self.shape[0]
        targets = scored.y[:rows].astype(residual.dtype)
        with full_precision():
            losses = jnp.asarray(
                self.score((targets - residual[:rows]).reshape(self.shape), targets.reshape(self.shape))
            )
        if losses.shape[:1] == (rows,):
            return weighted_mean(losses.reshape(rows, -1), weight[:rows]).mean()
        if losses.ndim or self.weighted:
            raise ValueError(
                f"score returned shape {losses.shape}. It must return a loss for each of the {rows} rows, "
                "or, if there are no sample weights, one number."
            )
        return losses


def weighted_mean(columns: Array, weight: Array) -> Array:
    """The mean of each column of (N, t), to which rows of weight zero add nothing."""
    return jnp.sum(jnp.where(weight[:, None] > 0, columns, 0) * weight[:, None], axis=0) / jnp.sum(weight)


class ValidationLoss(Loss):
    """The score of held-out residuals."""

    scorer: Scorer

    @property
    def scored(self) -> Data:
        """The rows that are scored."""
        return self.problem.data

    @abc.abstractmethod
    def residuals(self, model: Ridge, with_variance: bool) -> tuple[Array, Array]:
        """Target less prediction (N, t), and its variance at scale 1 (N,), noise included."""

    def __call__(self, model: Ridge) -> Array:
        residual, variance = self.residuals(model, self.scorer.score == "log_density")
        return self.scorer(
            self.scored, residual, variance[:, None] * jnp.atleast_2d(model.scale).astype(residual.dtype)
        )

    def calibrated_scale(self, model: Ridge) -> Array:
        residual, variance = self.residuals(model, True)
        return weighted_mean(residual**2 / variance[:, None], (self.scored.weight > 0).astype(residual.dtype))

    @property
    def has_natural_units(self) -> bool:
        return not callable(self.scorer.score)

    def in_nats(self, value: float, reference: float) -> tuple[float, float]:
        terms = float(np.count_nonzero(np.asarray(self.scored.weight)))
        if self.scorer.score == "log_density":
            return terms * value, terms
        if self.scorer.score == "squared_error":
            value = max(value, np.finfo(float).tiny ** 0.5)
            return terms / 2 * np.log(value), terms / 2 / value
        return super().in_nats(value, reference)

"""Scoring predictions of rows that the fit has not seen."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np

from kernax.arrays import Array, concrete, dot, xp
from kernax.engine import nearby
from kernax.likelihoods.laplace import observable
from kernax.likelihoods.quadrature import Latent, by_chunks
from kernax.model import Ridge
from kernax.objectives.base import Expansion, Loss
from kernax.parameters import Module, replace
from kernax.precision import full_precision, to_numpy, widest
from kernax.snapshots import Snapshot
from kernax.solvers.base import HeldOut
from kernax.solvers.dual.evidence import strongest
from kernax.solvers.dual.validation import Derivatives
from kernax.solvers.rows import Data

Score = str | Callable[[Array, Array], Array]

SCORES = ("squared_error", "log_density")


# In tuning, all but this many rows must hold this share of the score.
_FEW_ROWS, _LEAST_SHARE = 10, 0.1


def score_field() -> Any:
    """The `score` argument of a validation objective."""

    def checked(score: Score) -> Score:
        if not callable(score) and score not in SCORES:
            raise ValueError(f"score must be one of {SCORES} or a function (predictions, targets), got {score!r}.")
        return score

    return eqx.field(default="squared_error", static=True, converter=checked)


def stacked_score(score: Score) -> Score:
    """The score, if it suits rows in the solver's units."""
    if callable(score):
        raise ValueError(f"With gradients or Correlated outputs, score must be one of {SCORES}.")
    return score


class Scorer(Module):
    """A score, with what a user's function needs to see arrays shaped like the user's y."""

    score: Score = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    weighted: bool = eqx.field(static=True)
    snapshot: Snapshot | None = eqx.field(static=True, default=None)

    @staticmethod
    def of(score: Score, data: Data, output_shape: tuple[int, ...]) -> Scorer:
        if not callable(score):
            # Leaving the row count out lets one compiled program serve every n of a padded size.
            return Scorer(score, (), False)
        equal = (weight := concrete(data.weight)) is not None and np.ptp(weight) == 0
        blank = np.zeros((len(data.y), *output_shape), widest())
        return Scorer(score, blank.shape, not equal, Snapshot(score, score, blank, blank))

    @property
    def has_variance(self) -> bool:
        """Whether the score depends on the variances."""
        return self.score == "log_density"

    def __call__(self, scored: Data, residual: Array, variance: Array) -> Array:
        weight = scored.weight.astype(residual.dtype)
        if not callable(self.score):
            squared = residual**2
            losses = (squared / variance + xp.log(2 * np.pi * variance)) / 2 if self.has_variance else squared
            return weighted_mean(losses, weight).mean()
        rows = self.shape[0]
        targets = scored.y[:rows].astype(residual.dtype)
        with full_precision():
            losses = xp.asarray(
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


_with_slopes = nearby(jax.jit(jax.value_and_grad(Scorer.__call__, argnums=2)))


def weighted_mean(columns: Array, weight: Array) -> Array:
    """The mean of each column of (N, t), to which rows of weight zero add nothing."""
    return xp.sum(xp.where(weight[:, None] > 0, columns, 0) * weight[:, None], axis=0) / xp.sum(weight)


class ValidationLoss(Loss):
    """The score of held-out residuals."""

    scorer: Scorer
    most_weight: Array | None = eqx.field(default=None, kw_only=True)

    continuous_in_weights: ClassVar[bool] = True

    @property
    def scored(self) -> Data:
        """The rows that are scored."""
        data = self.problem.data
        return data if self.most_weight is None else data._replace(weight=xp.minimum(data.weight, self.most_weight))

    def for_tuning(self) -> Self:
        """A few rows that hold nearly all the weight would be the whole score, and any parameters can suit them."""
        weight = np.sort((weight := np.asarray(self.problem.data.weight))[weight > 0])[::-1]
        few = min(_FEW_ROWS, len(weight) // 10)
        if self.job != "held_out" or weight[few:].sum() > _LEAST_SHARE * weight.sum():
            return self
        return replace(self, most_weight=np.array(weight[few]))

    @property
    def expands(self) -> bool:
        return super().expands and self.is_plain

    @abc.abstractmethod
    def validated(self, model: Ridge, with_variance: bool) -> tuple[HeldOut, Data]:
        """The residuals of the scored rows, and those rows as Gaussian observations.

        Their variances may be left at 1 unless `with_variance`.
        """

    def held_out(self, model: Ridge) -> HeldOut:
        """The residuals with their variances."""
        return self.validated(model, True)[0]

    def latent(self, model: Ridge) -> Latent:
        """f at each scored row, without that row's site. Where sites depend on f, the others have seen the row."""
        (residual, variance, unexplained), (X, targets, weight) = self.validated(model, True)
        own = xp.maximum(variance - model.lam / xp.where(weight > 0, weight, 1), 0) + unexplained
        return model.latent(X, xp.where(weight > 0, self.scored.weight, 1), targets - residual, own)

    @abc.abstractmethod
    def linearised(self, model: Ridge) -> tuple[HeldOut, Derivatives]:
        """`held_out`, with its derivatives."""

    def _variances(self, model: Ridge, held_out: HeldOut) -> Array:
        scale = xp.atleast_2d(model.scale).astype(held_out.residual.dtype)
        return (held_out.variance + held_out.unexplained)[:, None] * scale

    def __call__(self, model: Ridge) -> Array:
        if self.is_plain:
            held_out = self.validated(model, self.scorer.has_variance)[0]
            return self.scorer(self.scored, held_out.residual, self._variances(model, held_out))
        likelihood, latent, y, weight = (
            model.likelihood,
            self.latent(model),
            observable(self.scored),
            self.scored.weight,
        )
        if self.scorer.has_variance:
            return -weighted_mean(
                by_chunks(likelihood.log_predictive, likelihood.chunk_rows(), latent, y), weight
            ).mean()
        expected = by_chunks(lambda latent: likelihood.moments(latent)[0], likelihood.chunk_rows(), latent)
        return self.scorer(self.scored, self.scored.y - expected, latent.variance)

    def expand(self, model: Ridge) -> Expansion:
        """The curvature is Gauss-Newton's, JᵀWJ, for the Jacobian J of the residuals and the score's weights W."""
        held_out, derivatives = self.linearised(model)
        residual, variance, weight = held_out.residual, self._variances(model, held_out), self.scored.weight
        share = (weight / weight.sum() / residual.shape[1]).astype(residual.dtype)[:, None] * xp.ones_like(residual)
        stiffness = share / variance if self.scorer.has_variance else 2 * share
        if self.has_natural_units:
            value, d_residual = self.scorer(self.scored, residual, variance), stiffness * residual
        else:
            # A user's score may have no curvature, and gets that of the parabola with its mean slope.
            value, d_residual = to_numpy(_with_slopes(self.scorer, self.scored, residual, variance))
            stiffness = share * xp.sum(xp.abs(d_residual * residual)) / xp.sum(share * residual**2)
        d_variance = xp.sum(share - stiffness * residual**2, axis=1) / (2 * held_out.variance)
        mixture = strongest(xp.sum(stiffness * residual**2, axis=0))
        gradient, J = derivatives(HeldOut(d_residual, d_variance * self.scorer.has_variance), mixture)
        # J misses the change of each row's variance, which moves its residual in proportion. On average that is the
        # part of J along the residuals, which is also the slope of the log variances.
        mixed, stiffness = dot(residual, mixture), stiffness[:, xp.argmax(mixture), None]
        along = xp.nan_to_num(dot(mixed, stiffness * J) / dot(mixed, stiffness[:, 0] * mixed))
        J = J - xp.outer(mixed, along)
        curvature = dot(J.T, stiffness * J) + xp.outer(along, along) * self.scorer.has_variance / 2
        bends = share.sum(axis=0) * self.scorer.has_variance / 2
        slopes = bends - xp.sum(share * residual**2 / variance, axis=0) / 2 if self.scorer.has_variance else bends
        return Expansion(value, gradient, curvature).with_scale(model.scale, slopes, bends, -along / 2)

    def calibrated_scale(self, model: Ridge) -> Array:
        residual, variance, unexplained = self.held_out(model)
        used = (self.scored.weight > 0).astype(residual.dtype)
        return weighted_mean(residual**2 / (variance + unexplained)[:, None], used)

    @property
    def has_natural_units(self) -> bool:
        return not callable(self.scorer.score)

    def in_nats(self, value: Any, reference: Any) -> tuple[Any, Any]:
        terms = xp.sum(xp.asarray(self.scored.weight) > 0).astype(float)
        if self.scorer.has_variance:
            return terms * value, terms
        if self.scorer.score == "squared_error":
            value = xp.maximum(value, np.finfo(float).tiny ** 0.5)
            return terms / 2 * xp.log(value), terms / 2 / value
        return super().in_nats(value, reference)

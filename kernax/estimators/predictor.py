"""From a regressor's members to expected values, quantiles and draws of y."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernax.estimators.forecast import Forecast
from kernax.estimators.member import Member, bent, held_latent, typical_held_latent
from kernax.estimators.rows import Rows
from kernax.estimators.scatter import Scatter, fitted_scatter, normal_scatter
from kernax.likelihoods.quadrature import Latent
from kernax.model import Ridge
from kernax.precision import entry_point

# Rows at which the cost of a blank is measured.
_BLANK_ROWS = 256

# The normal scores of the interval that an expected y is held to.
_CENTRAL = np.array([-1.8, 1.8])[:, None, None]

# Each member's weight in the quantiles, and its distribution of y.
Forecasts = list[tuple[float, Forecast]]


class Predictor:
    """A view of a `KernelRegressor`. Results are in the units of y. X holds encoded inputs, (m, d)."""

    def __init__(self, estimator: Any, sample: Rows | None = None):
        self.estimator, self.outcome, self.sample = estimator, estimator.outcome_, sample or estimator.sample_

    def held_forecast(self, model: Ridge, bend: Any, left_out: Any) -> Forecast:
        """A model's distributions of the sampled rows, each from the others."""
        latent = held_latent(model, bent(bend, self.sample.X), self.sample.weight, left_out)
        return Forecast(model.likelihood, latent, self.outcome)

    def scatter(self, held: Forecast, is_whole: bool) -> Scatter | None:
        """None where the likelihood is taken at its word: it has no noise, or it is the user's choice of shape."""
        chosen = self.estimator.likelihood == "auto"
        if not held.likelihood.has_noise or not (chosen or held.likelihood.core.is_conjugate):
            return None
        z, (mean, variance, noise) = held.errors(self.sample.y), held.latent
        if not (measured := self.estimator._measured(self.sample)).all():
            each = (normal_scatter(own[seen, None], is_whole) for own, seen in zip(z.T, measured.T, strict=True))
            return Scatter(np.concatenate([scatter.factor for scatter in each]))
        if chosen and z.shape[1] == 1:
            return fitted_scatter(z, np.asarray(mean), float(np.median(variance + noise)) ** 0.5, is_whole)
        return normal_scatter(z, is_whole)

    def calibration(self, member: Member) -> Scatter | None:
        """Computed when first needed, unless choosing among members needed it."""
        model = member.fit.model
        if member.calibration is None and model.likelihood.has_noise and model.likelihood.core.is_conjugate:
            if (left_out := self.estimator._left_out(member)) is None:
                member.calibration = Scatter(np.ones(len(self.outcome.unit)))
            else:
                is_whole = len(self.sample.X) == self.estimator.fitted_rows_
                member.calibration = self.scatter(self.held_forecast(model, member.bend, left_out), is_whole)
        return member.calibration

    def mean(self, X: np.ndarray) -> np.ndarray:
        """The expected y, (m, t)."""

        def latent(member: Member) -> Latent:
            if member.fit.model.likelihood.predicts_latent:
                return Latent(mean := member.mean(X), mean, mean)
            left_out = self.estimator._left_out(member)
            return member.typical_latent(X, 0.0 if left_out is None else float(np.median(left_out.variance)))

        return self._averaged(latent)

    def _averaged(self, latent: Callable[[Member], Latent]) -> np.ndarray:
        # What the members' shares leave goes to the mean of y.
        members = self.estimator.members_
        total, limits = round(1 - sum(member.share for member in members), 12) * self.outcome.centre, None
        for member in members:
            likelihood = member.fit.model.likelihood
            # Averaging for squared error serves the large values of a skewed y, and may miss the small ones by far.
            guards = (
                member.interval_share > 0.5
                and member.interval_share != member.share
                and len(members) > 1
                and likelihood.has_noise
                and not likelihood.predicts_latent
            )
            if member.share or guards:
                total = total + member.share * (own := self.outcome.expected(likelihood, f := latent(member)))
            if guards:
                low, high = Forecast(likelihood, f, self.outcome, member.calibration).quantiles(_CENTRAL)
                limits = np.minimum(low, own), np.maximum(high, own)
        return total if limits is None else np.clip(total, *limits)

    def _blank_variance(self, member: Member, table: np.ndarray) -> np.ndarray | float:
        """What each row's blanks add to the variance of f, where the noise has not learnt it: the error of filling."""
        inputs = self.estimator.inputs_
        if not (blank := np.isnan(table.take(inputs.source, axis=1))).any():
            return 0.0
        if not len(columns := np.flatnonzero(blank.any(axis=0) & inputs.unmarked(member.noise_inputs()))):
            return 0.0
        mean = member.mean(known := self.sample.sample(_BLANK_ROWS, self.estimator.seed_).X)
        filled = (inputs.filled(np.where(np.arange(known.shape[1]) == column, np.nan, known)) for column in columns)
        return blank[:, columns] @ np.array([np.mean((member.mean(X) - mean) ** 2, axis=0) for X in filled])

    def forecasts(self, table: np.ndarray, X: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, Forecasts]:
        """The expected y of new rows of these weights (m,), and the distributions that its quantiles average."""
        members, found = self.estimator.members_, []
        for member in filter(lambda member: member.interval_share, members):
            latent = member.latent(X, weight, self._blank_variance(member, table))
            found.append(
                (
                    member.interval_share,
                    Forecast(member.fit.model.likelihood, latent, self.outcome, self.calibration(member)),
                )
            )
        alone = len(members) == 1 and members[0].fit.model.likelihood.predicts_latent
        mean = self._averaged(lambda _: latent) if alone else self.mean(X)
        return mean, [(share, forecast.about(mean)) for share, forecast in found]

    def held_out(self) -> tuple[np.ndarray, Forecasts] | None:
        """The same for the sampled rows, each from the others; None if they cannot be had."""
        members, X, left_out = self.estimator.members_, self.sample.X, self.estimator._left_out
        if any(left_out(member) is None for member in members):
            return None
        mean = self._averaged(
            lambda member: typical_held_latent(member.fit.model, bent(member.bend, X), left_out(member))
        )
        found = []
        for member in filter(lambda member: member.interval_share, members):
            forecast = self.held_forecast(member.fit.model, member.bend, left_out(member))
            found.append((member.interval_share, forecast._replace(scatter=self.calibration(member)).about(mean)))
        return mean, found

    def quantiles(self, forecasts: Forecasts, scores: np.ndarray, noise: bool) -> np.ndarray:
        """The members' mean quantiles (L, m, t), at normal scores that broadcast to that."""
        values = sum(share * forecast.quantiles(scores, noise) for share, forecast in forecasts)
        return np.round(values) if noise and self.outcome.whole else np.asarray(values)

    def draws(
        self, table: np.ndarray, X: np.ndarray, count: int, rng: np.random.RandomState, noise: bool
    ) -> np.ndarray:
        """(count, m, t): the quantiles at normal scores that are correlated as one member's posterior has it."""
        lead, ones = max(self.estimator.members_, key=lambda member: member.interval_share), np.ones(len(X))
        likelihood, own = lead.fit.model.likelihood, bent(lead.bend, X)
        mean, _, own_noise = lead.latent(X, ones)
        shared = np.asarray(lead.fit.sample(int(rng.randint(2**31 - 1)), own, count)) - mean
        if not likelihood.has_noise:
            own_noise = 1 / entry_point(likelihood.slopes)(likelihood.inverse_link(mean), mean).weight
        # What the posterior's covariance leaves out is independent from row to row.
        apart = self._blank_variance(lead, table) + noise * own_noise
        size = np.sqrt(lead.fit.variance(own) + apart + np.finfo(float).tiny)
        scores = (shared + np.sqrt(apart) * rng.normal(size=shared.shape)) / size
        return self.quantiles(self.forecasts(table, X, ones)[1], scores, noise)

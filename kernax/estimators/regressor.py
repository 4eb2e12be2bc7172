"""Regression from a raw table."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
from scipy.special import ndtri
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state

from kernax.checks import as_levels, as_numbers, as_weights
from kernax.estimators import diagnosis, stacking
from kernax.estimators.base import TunedEstimator
from kernax.estimators.forecast import Forecast
from kernax.estimators.job import Chosen, Job
from kernax.estimators.member import Member, bent, held_latent
from kernax.estimators.outcome import Outcome
from kernax.estimators.regression_trials import RegressionTrials, typical_variance
from kernax.estimators.rows import merge_repeats, moments
from kernax.estimators.scatter import Scatter, fitted_scatter, normal_scatter
from kernax.estimators.summary import Summary
from kernax.estimators.trials import Candidate
from kernax.estimators.validation import group_codes, numeric_targets, require_fitted
from kernax.kernels import Kernel
from kernax.likelihoods import Gaussian, Likelihood
from kernax.linalg.sampling import require_room_for_draws
from kernax.objectives import KFold, LeaveOneOut, MarginalLikelihood, Objective
from kernax.parameters import parameters, replace
from kernax.solvers import Auto, Solver

# With fewer rows than this, held-out errors cannot choose among models.
_ROWS_TO_CHOOSE = 20

# The levels at whose quantiles the members are compared.
_COMPARED = np.array([0.04, 0.25, 0.5, 0.75, 0.96])[:, None, None]

# Rows at which the cost of a blank is measured, and rows whose quantiles are found at a time.
_BLANK_ROWS, _FORECAST_ROWS = 256, 4096


class KernelRegressor(MultiOutputMixin, RegressorMixin, TunedEstimator):
    """Gaussian-process regression from a raw table: it encodes, scales, chooses a likelihood and tunes kernels.

    X is an array or a pandas or Polars table of numbers, booleans, categories, text and times, with blanks. With no
    options it tunes a few models, and averages them by errors that their tuning has not flattered. Given a `kernel`,
    an `objective`, a `solver` or `frozen`, it tunes one.

    Args:
        kernel: A kernel that is read in your own units, gets an amplitude if it has none, and is tuned from its values.
        likelihood: "auto", or a kernax likelihood. Where one model is tuned, "auto" is `Gaussian()`.
        objective: What tuning minimises; by default `MarginalLikelihood()`.
        solver: A kernax solver. By default the fit is exact up to 50,000 distinct rows, and then Nyström's.
        frozen: Patterns of kernel parameters to leave alone, such as "*.period".
        progress: Whether long tuning shows a bar.
        random_state: Seeds the starts and the subsets.

    Attributes:
        members_: The models that are averaged, the largest share first.
        fit_: The first one's `Fit`, on its encoded inputs and the scaled y.
        tuning_: Its `TuneResult`, or None if y is constant.

    Example:
        >>> X = np.random.default_rng(0).uniform(0, 1000, (60, 2))
        >>> model = KernelRegressor().fit(X, 5000 + 20 * np.sin(X[:, 0] / 200))
        >>> model.predict([[100 * np.pi, 500.0]]).round(1)
        array([5020.])
        >>> model.summary().irrelevant
        ('x1',)
    """

    _max_rows = None

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        likelihood: Likelihood | str = "auto",
        objective: Objective | Callable | None = None,
        solver: Solver | None = None,
        frozen: str | Iterable[str] = (),
        progress: bool = True,
        random_state: int | np.random.RandomState | None = 0,
    ):
        options = {"objective": objective, "solver": solver, "frozen": frozen, "progress": progress}
        super().__init__(kernel, random_state=random_state, **options)  # type: ignore[arg-type]
        self.likelihood = likelihood

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, y_error: Any = None) -> Self:
        """Fit to X (n, d) and y (n,) or (n, t).

        Args:
            sample_weight: A row's noise variance is inversely proportional to its weight.
            groups: (n,) labels of rows that belong together, such as one patient's. Errors are then for new groups.
            y_error: The known standard deviation of each y: a number or (n,). The noise is then not tuned.
        """
        table = self._read_training_table(X, y=y, sample_weight=sample_weight, groups=groups, y_error=y_error)
        y = numeric_targets(self, y, len(table))
        if not (isinstance(self.likelihood, Likelihood) or self.likelihood == "auto"):
            raise ValueError(
                f'likelihood must be "auto" or a likelihood such as kernax.Poisson(), got {self.likelihood!r}.'
            )
        targets, weight = y.reshape(len(y), -1), np.asarray(as_weights(sample_weight, len(y)), float)
        if isinstance(self.likelihood, Likelihood) and self.likelihood.checked(targets).shape != targets.shape:
            raise ValueError("likelihood: for classes, use KernelClassifier.")
        weight = weight if y_error is None else weight / self._checked_errors(y_error, targets) ** 2
        table = self._without_row_index(table, targets[:, 0])
        rows = merge_repeats(table, targets, weight, group_codes(groups, len(y)))
        self.output_shape_, self.outcome_, self.known_errors_ = y.shape[1:], self._outcome(rows), y_error is not None
        # An output that varies by rounding alone is constant.
        rows = rows._replace(y=np.where(moments(rows.y)[1] > 0, rows.y, rows.y[:1]))
        # λ is the noise of an observation of this weight.
        typical = np.median(rows.weight) if self.known_errors_ else rows.weight.mean()
        self._fit(rows, y, float(typical), ("lam", "scale") * self.known_errors_)
        return self

    def _checked_errors(self, y_error: Any, y: np.ndarray) -> np.ndarray:
        if y.shape[1] > 1 or not (self.likelihood == "auto" or self.likelihood.is_plain):  # type: ignore[union-attr]
            raise ValueError("y_error states the normal noise of one output. Fit each by itself, with no likelihood.")
        errors = np.asarray(as_numbers(y_error, "y_error"), float).squeeze()
        if errors.shape not in ((), (len(y),)) or errors.min() < 0:
            raise ValueError(f"y_error must be a number or have shape ({len(y)},), with none negative.")
        # An exact value is one whose error is too small to matter.
        return np.maximum(errors, 1e-6 * (y.std() or 1.0) * (errors == 0))

    def _outcome(self, rows: Any) -> Outcome:
        outcome = Outcome.of(rows)
        if self.kernel is not None:
            # The kernel's amplitude is in the units of y, or of its widest output.
            outcome = outcome._replace(
                unit=outcome.unit / (moments(rows.y, rows.weight)[1].max() or outcome.unit.max())
            )
        if not isinstance(self.objective, Objective | None) or callable(getattr(self.objective, "score", None)):
            # A user's function, such as a percentage error, must see y as it is.
            outcome = outcome._replace(centre=0 * outcome.centre, unit=np.ones_like(outcome.unit))
        is_free = self.likelihood == "auto" and self.kernel is None and rows.y.shape[1] == 1
        return outcome.with_range(rows.y[:, 0]) if is_free else outcome

    def _model_targets(self, y: np.ndarray, likelihood: Likelihood) -> np.ndarray:
        return self.outcome_.encode(y, likelihood)

    def _encode_targets(self, y: np.ndarray, likelihood: Likelihood) -> np.ndarray:
        if y.shape[1] != len(self.outcome_.unit):
            raise ValueError(f"y_val has {y.shape[1]} outputs, but y has {len(self.outcome_.unit)}.")
        return self._model_targets(y, likelihood)

    def _choose(self, job: Job) -> list[Chosen]:
        likelihood, rows = self.likelihood if isinstance(self.likelihood, Likelihood) else Gaussian(), job.trials.rows
        lam = float(1 / self.mean_weight_ / self.outcome_.unit[0] ** 2) if self.known_errors_ else None
        units = len(rows.X if rows.groups is None else np.unique(rows.groups))
        if len(job.y) > 1 and likelihood.has_noise and not np.ptp(job.rows.y, axis=0).any():
            certain = Scatter(np.full(rows.y.shape[1], np.finfo(float).eps ** 2))
            return [Chosen(self._tune_one(job, likelihood, lam), calibration=certain)]
        if job.is_steered or rows.y.shape[1] > 1 or min(len(rows.X), 4 * units) < _ROWS_TO_CHOOSE or not np.ptp(rows.y):
            return [Chosen(self._tune_one(job, likelihood, lam))]
        search = RegressionTrials(job.trials, job.designer, self.outcome_, rows.y)
        if self.likelihood != "auto" or lam is not None:
            flexible = search.with_likelihood(likelihood, lam)
        else:
            flexible = search.for_more_rows() if job.is_large else search.automatic()
        if flexible is None:
            return [Chosen(self._tune_one(job, likelihood, lam))]
        if job.is_large:
            return [Chosen(job.tune_on_all(flexible))]
        errors = np.column_stack([search.errors(candidate) for candidate in job.trials.found])
        weight = stacking.tempered(errors, rows.weight)
        shares = stacking.by_squared_error(errors, weight) * (signal := search.chance_of_signal())
        mean, scatters, losses = signal * rows.y + (errors @ shares)[:, None] + self._rest(signal), [], []
        for candidate in job.trials.found:
            forecast = self._held_forecast(candidate.model, candidate.design.bend, candidate.left_out).about(mean)
            scatters.append(self._scatter(forecast, is_whole=True))
            gaps = rows.y - forecast._replace(scatter=scatters[-1]).quantiles(ndtri(_COMPARED))
            losses.append(np.sum(gaps * (_COMPARED - (gaps < 0)), axis=(0, 2)))
        chosen = map(
            Chosen,
            job.trials.found,
            shares.tolist(),
            stacking.by_loss(np.transpose(losses), weight, shares > 0).tolist(),
            scatters,
        )
        return [each for each in chosen if each.share or each.interval_share]

    def _tune_one(self, job: Job, likelihood: Likelihood, lam: float | None) -> Candidate:
        rows = job.trials.rows
        y = self._model_targets(rows.y, likelihood)
        spread = moments(
            np.asarray(likelihood.core.guess(self._model_targets(job.rows.y, likelihood))), job.rows.weight
        )[1]
        variance = float(np.mean(spread**2)) or 1.0
        start = Candidate.of(job.design(variance), likelihood, y, variance)
        start = start._replace(priors=start.priors if self.kernel is None else {})
        start = start if lam is None else start._replace(model=replace(start.model, lam=np.array(lam)))
        if not np.ptp(job.rows.y, axis=0).any():
            return start
        if self.kernel is None or self.objective is not None or not likelihood.is_plain:
            return job.tune_as_told(start, MarginalLikelihood())
        if rows.groups is not None:
            return job.tune_as_told(start, KFold())
        tuned = job.tune_as_told(start, MarginalLikelihood())
        # The likelihood is the steadier judge of a kernel that can match the data. One lengthscale for many columns
        # may not, and cannot overfit a validation error either.
        sizes = [np.size(leaf.value) for leaf in parameters(self.kernel) if leaf.role != "amplitude"]
        if sizes == [1] and rows.X.shape[1] > 1 and math.isinf(self.kernel.feature_count(job.table_rows.X.shape[1])):
            exact = tuned._replace(model=replace(tuned.model, solver=Auto()))
            if len(rows.X) >= _ROWS_TO_CHOOSE and job.trials.local(exact, objective=LeaveOneOut()).promises("*"):
                return job.tune_as_told(tuned, LeaveOneOut(), starts=0)
        return tuned

    def _held_forecast(self, model: Any, bend: Any, left_out: Any) -> Forecast:
        latent = held_latent(model, bent(bend, self.sample_.X), self.sample_.weight, left_out)
        return Forecast(model.likelihood, latent, self.outcome_)

    def _scatter(self, held: Forecast, is_whole: bool) -> Scatter | None:
        """None where the likelihood is taken at its word: it has no noise, or it is the user's choice of shape."""
        if not held.likelihood.has_noise or not (self.likelihood == "auto" or held.likelihood.core.is_conjugate):
            return None
        z = held.errors(self.sample_.y)
        if self.likelihood == "auto" and z.shape[1] == 1:
            return fitted_scatter(
                z,
                np.asarray(held.latent.mean),
                float(np.median(held.latent.variance + held.latent.noise)) ** 0.5,
                is_whole,
            )
        return normal_scatter(z, is_whole)

    def _calibration(self, member: Member) -> Scatter | None:
        """Computed when first needed, unless choosing among members needed it."""
        model = member.fit.model
        if member.calibration is None and model.likelihood.has_noise and model.likelihood.core.is_conjugate:
            if (left_out := self._left_out(member)) is None:
                member.calibration = Scatter(np.ones(len(self.outcome_.unit)))
            else:
                held = self._held_forecast(model, member.bend, left_out)
                member.calibration = self._scatter(held, len(self.sample_.X) == self.fitted_rows_)
        return member.calibration

    def _settle(self) -> None:
        for member in getattr(self, "members_", ()):
            self._calibration(member)

    def _typical_variance(self, member: Member) -> float:
        left_out = self._left_out(member)
        return 0.0 if left_out is None else typical_variance(left_out)

    def _rest(self, shares: float) -> np.ndarray:
        """What the members' shares leave goes to the mean of y."""
        return round(1 - shares, 12) * self.outcome_.centre

    def _mean(self, X: np.ndarray) -> np.ndarray:
        """The expected y (m, t) at encoded inputs."""
        total: Any = self._rest(sum(member.share for member in self.members_))
        for member in filter(lambda member: member.share, self.members_):
            if (likelihood := member.fit.model.likelihood).predicts_latent:
                total = total + member.share * self.outcome_.clip(self.outcome_.decode(member.mean(X), likelihood))
            else:
                total = total + member.share * self.outcome_.expected(
                    likelihood, member.typical_latent(X, self._typical_variance(member))
                )
        return np.asarray(total)

    def _response(self, X: np.ndarray) -> np.ndarray:
        """The same, with the outputs on one scale."""
        return self._mean(X) / self.outcome_.unit

    def _blank_variance(self, member: Member, table: np.ndarray) -> np.ndarray | float:
        """What each row's blanks add to the variance of f, where the noise has not learnt it: the error of filling."""
        blank = np.isnan(table.take(self.inputs_.source, axis=1))
        if not (blank := blank & self.inputs_.unmarked(member.noise_inputs())).any():
            return 0.0
        known, columns = self.sample_.sample(_BLANK_ROWS, self.seed_).X, np.flatnonzero(blank.any(axis=0))
        filled = (self.inputs_.filled(np.where(np.arange(known.shape[1]) == c, np.nan, known)) for c in columns)
        mean = member.mean(known)
        return blank[:, columns] @ np.array([np.mean((member.mean(X) - mean) ** 2, axis=0) for X in filled])

    def _forecasts(self, table: np.ndarray, X: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, list]:
        """The expected y, and each (share, forecast) that the quantiles average."""
        found = []
        for member in filter(lambda member: member.interval_share, self.members_):
            latent = member.latent(X, weight, self._blank_variance(member, table))
            forecast = Forecast(member.fit.model.likelihood, latent, self.outcome_, self._calibration(member))
            found.append((member.interval_share, forecast))
        alone = self.members_[0].share == 1 and len(self.members_) == 1 and forecast.likelihood.predicts_latent
        mean = self.outcome_.expected(forecast.likelihood, forecast.latent) if alone else self._mean(X)
        return mean, [(share, forecast.about(mean)) for share, forecast in found]

    def _quantiles(self, forecasts: list, scores: np.ndarray, noise: bool) -> np.ndarray:
        """The members' mean quantiles (L, m, t), at normal scores that broadcast to that."""
        values = sum(share * forecast.quantiles(scores, noise) for share, forecast in forecasts)
        return np.round(values) if noise and self.outcome_.whole else np.asarray(values)

    def _with_band(self, table: np.ndarray, X: np.ndarray, level: float | None, noise: bool) -> tuple[np.ndarray, Any]:
        if level is None:
            return self._mean(X), None
        mean, forecasts = self._forecasts(table, X, np.ones(len(X)))
        return mean, self._quantiles(forecasts, ndtri([[[(1 - level) / 2]], [[(1 + level) / 2]]]), noise)

    def _held_out_coverage(self, levels: np.ndarray) -> np.ndarray | None:
        """The share of held-out rows inside their central intervals of these levels (L,)."""
        if (held := self._held_out()) is None:
            return None
        low, high = (self._quantiles(held[1], ndtri((1 + sign * levels) / 2)[:, None, None], True) for sign in (-1, 1))
        return np.mean((low <= self.sample_.y) & (self.sample_.y <= high), axis=(1, 2))

    def _new_weights(self, sample_weight: Any, rows: int, noise: bool) -> np.ndarray:
        if sample_weight is not None and not noise:
            raise ValueError("sample_weight sets the noise of new observations, so it needs noise=True.")
        return (
            np.ones(rows) if sample_weight is None else np.asarray(as_weights(sample_weight, rows)) / self.mean_weight_
        )

    def predict(self, X: Any, return_std: bool = False, *, noise: bool = True, sample_weight: Any = None) -> Any:
        """The expected y at each row of X (m, d), as (m,) or (m, t), and with `return_std` its standard deviation too.

        Args:
            noise: True for a new observation's deviation, and False for the function's own.
            sample_weight: The new observations' weights; by default the mean weight of the training rows. After
                `y_error`, it is 1 / error², and by default the median.
        """
        table = self._read(X)
        if not return_std:
            return self._map_rows(lambda _, X: self._mean(X), table).reshape(len(table), *self.output_shape_)

        def both(*rows: np.ndarray) -> np.ndarray:
            mean, forecasts = self._forecasts(*rows)
            return np.stack([mean, sum(share * forecast.deviation(noise) for share, forecast in forecasts)], axis=1)

        found = self._map_rows(both, table, self._new_weights(sample_weight, len(table), noise), size=_FORECAST_ROWS)
        return tuple(part.reshape(len(table), *self.output_shape_) for part in found.swapaxes(0, 1))

    def predict_quantiles(self, X: Any, levels: Any, *, noise: bool = True, sample_weight: Any = None) -> np.ndarray:
        """The values that a new observation stays below with probabilities `levels` (L,), as (m, L) or (m, L, t).

        They follow y's skew and the local noise, and stay within y's natural range. The rest is as in `predict`.
        """
        table, levels = self._read(X), np.asarray(as_levels(levels), float)

        def quantiles(*rows: np.ndarray) -> np.ndarray:
            return self._quantiles(self._forecasts(*rows)[1], ndtri(levels).reshape(-1, 1, 1), noise).swapaxes(0, 1)

        found = self._map_rows(
            quantiles, table, self._new_weights(sample_weight, len(table), noise), size=_FORECAST_ROWS
        )
        return found.reshape(len(table), *levels.shape, *self.output_shape_)

    def predict_interval(
        self, X: Any, coverage: float = 0.95, *, noise: bool = True, sample_weight: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """(low, high): the quantiles that hold this share of new observations, with equal shares above and below."""
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must be between 0 and 1, such as 0.95, got {coverage!r}.")
        both = self.predict_quantiles(
            X, [(1 - coverage) / 2, (1 + coverage) / 2], noise=noise, sample_weight=sample_weight
        )
        return both[:, 0], both[:, 1]

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0, *, noise: bool = True) -> np.ndarray:
        """Joint draws of new observations, or of the function, at X (m, d), as (m, n_samples) or (m, t, n_samples).

        Each row has the quantiles of `predict_quantiles`, and rows are correlated as one member's posterior has it.
        """
        table, rng = self._read(X), check_random_state(random_state)
        require_room_for_draws((n_samples, *self.output_shape_), len(table))
        inputs, lead = self.inputs_.encode(table), max(self.members_, key=lambda member: member.interval_share)
        forecasts = self._forecasts(table, inputs, np.ones(len(table)))[1]
        latent, own = lead.latent(inputs, np.ones(len(table))), bent(lead.bend, inputs)
        shared = np.asarray(lead.fit.sample(int(rng.randint(2**31 - 1)), own, n_samples)) - latent.mean
        # What the posterior's covariance leaves out is independent from row to row.
        likelihood, typical = lead.fit.model.likelihood, lead.fit.model.likelihood.inverse_link(latent.mean)
        own_noise = latent.noise if likelihood.has_noise else 1 / likelihood.slopes(typical, latent.mean).weight
        apart = self._blank_variance(lead, table) + noise * own_noise
        scores = (shared + np.sqrt(apart) * rng.normal(size=shared.shape)) / np.sqrt(latent.variance + apart + 1e-300)
        return np.moveaxis(self._quantiles(forecasts, scores, noise), 0, -1).reshape(
            len(table), *self.output_shape_, -1
        )

    def _held_out(self) -> tuple[np.ndarray, list] | None:
        """`_forecasts` of the sampled rows, each from the others; None if they cannot be had."""
        if any(self._left_out(member) is None for member in self.members_):
            return None
        mean, forecasts = self._rest(sum(member.share for member in self.members_)), []
        for member in self.members_:
            model, left_out = member.fit.model, member.left_out
            assert left_out is not None
            typical = left_out._replace(variance=np.full(len(left_out.mean), typical_variance(left_out)))
            latent = held_latent(model, bent(member.bend, self.sample_.X), np.ones(len(typical.mean)), typical)
            mean = mean + member.share * self.outcome_.expected(model.likelihood, latent)
            if member.interval_share:
                forecast = self._held_forecast(model, member.bend, left_out)._replace(scatter=self._calibration(member))
                forecasts.append((member.interval_share, forecast))
        return np.asarray(mean), [(share, forecast.about(np.asarray(mean))) for share, forecast in forecasts]

    def summary(self) -> Summary:
        """What was learned and whether to trust it. Print it, or show it in a notebook."""
        require_fitted(self, "members_")
        return diagnosis.of_regressor(self)

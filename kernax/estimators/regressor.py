"""Regression from a raw table."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Self, cast

import numpy as np
from scipy.special import ndtri
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_random_state

from kernax.checks import as_levels, as_numbers, as_weights
from kernax.estimators import diagnosis, neighbours, series, shared_outputs, stacking
from kernax.estimators.base import TunedEstimator
from kernax.estimators.job import Chosen, Job
from kernax.estimators.outcome import Outcome
from kernax.estimators.predictor import Predictor
from kernax.estimators.regression_trials import RegressionTrials
from kernax.estimators.rows import Rows, merge_copies, moments
from kernax.estimators.scatter import Scatter
from kernax.estimators.summary import Summary
from kernax.estimators.trials import Candidate, Trials
from kernax.estimators.validation import group_codes, numeric_targets, require_fitted
from kernax.kernels import Kernel
from kernax.likelihoods import Categorical, Gaussian, Likelihood
from kernax.linalg.sampling import require_room_for_draws
from kernax.objectives import KFold, LeaveOneOut, MarginalLikelihood, Objective
from kernax.parameters import parameters, replace
from kernax.solvers import Auto, Solver

# With fewer rows than this, held-out errors cannot choose among models.
_ROWS_TO_CHOOSE = 20

# The levels at whose quantiles the members are compared.
_COMPARED = np.array([0.04, 0.25, 0.5, 0.75, 0.96])[:, None, None]

# How many times y's range a table's forecast may go beyond it.
_TABLE_REACH = 10.0

# Rows whose quantiles are found at a time.
_FORECAST_ROWS = 4096


class KernelRegressor(MultiOutputMixin, RegressorMixin, TunedEstimator):
    """Gaussian-process regression from a raw table: it encodes, scales, chooses a likelihood and tunes kernels.

    X is an array or a pandas or Polars table of numbers, booleans, categories, text and times, with blanks. With no
    options it tunes a few models, and averages them by errors that their tuning has not flattered. Given a `kernel`,
    an `objective`, a `solver` or `frozen`, it tunes one.

    Args:
        kernel: A kernel that is read in your own units, gets an amplitude if it has none, and is tuned from its values.
        likelihood: "auto", or a kernax likelihood. Where one model is tuned, "auto" is `Gaussian()`.
        objective: What tuning minimises; by default `MarginalLikelihood()`.
        solver: A kernax solver. By default the fit is exact, unless on a large table an approximation does as well.
        frozen: Patterns of kernel parameters to leave alone, such as "*.period".
        progress: Whether long tuning shows a bar.
        random_state: Seeds the starts and the subsets.

    Attributes:
        members_: The models that are averaged, the largest share first.
        fit_: The first one's `Fit`, on its encoded inputs and the scaled y.
        tuning_: Its `TuneResult`, or None if y is constant.

    Examples:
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
        """Fit to X (n, d) and y (n,) or (n, t). If some of several outputs have blanks, the outputs inform one another.

        Args:
            sample_weight: A row's noise variance is inversely proportional to its weight.
            groups: (n,) labels of rows that belong together, such as one patient's. Errors are then for new groups.
            y_error: The known standard deviation of each y: a number or (n,). The noise is then not tuned: its variance
                is y_error² / sample_weight.
        """
        table = self._read_training_table(X, y=y, sample_weight=sample_weight, groups=groups, y_error=y_error)
        y = numeric_targets(self, y, len(table), blanks=True)
        if not (isinstance(self.likelihood, Likelihood) or self.likelihood == "auto"):
            raise ValueError(
                f'likelihood must be "auto" or a likelihood such as kernax.Poisson(), got {self.likelihood!r}.'
            )
        targets, weight = y.reshape(len(y), -1), np.asarray(as_weights(sample_weight, len(y)), float)
        if (blanks := np.isnan(targets)).any():
            self.blanks_, (targets, weight) = blanks, shared_outputs.filled(targets, weight)
        if isinstance(self.likelihood, Categorical):
            raise ValueError("likelihood: for classes, use KernelClassifier.")
        if isinstance(self.likelihood, Likelihood):
            self.likelihood.checked(np.where(weight[:, None] > 0, targets, targets[weight.argmax()]))
        weight = weight if y_error is None else weight / self._checked_errors(y_error, targets) ** 2
        table = self._without_row_index(table, targets[:, 0])
        rows = merge_copies(table, targets, weight, group_codes(groups, len(y)))
        self.output_shape_, self.known_errors_ = y.shape[1:], y_error is not None
        self._fit_rows(rows, targets.reshape(y.shape))
        return self

    def _fit_rows(self, rows: Rows, y: np.ndarray) -> None:
        self.outcome_ = self._outcome(rows)
        # An output that varies by rounding alone is constant.
        rows = rows._replace(y=np.where(moments(rows.y)[1] > 0, rows.y, rows.y[:1]))
        # λ is the noise of an observation of this weight.
        typical = np.median(rows.weight) if self.known_errors_ else rows.weight.mean()
        self._fit(rows, y, float(typical), ("lam", "scale") * self.known_errors_)

    def _judge_forecast(self, later: Rows, levels: list[np.ndarray]) -> tuple[Any, Any, Any]:
        def forecast(table: np.ndarray, X: np.ndarray) -> np.ndarray:
            mean, band = self._with_band(table, X, 0.95, True)
            return np.stack([mean, *band], axis=1)

        mean, low, high = self._map_rows(forecast, self._with_group_column(later.X), size=_FORECAST_ROWS).swapaxes(0, 1)
        unit = self.outcome_.unit
        own, *simple = (unit * np.sqrt(later.mean(((later.y - guess) / unit) ** 2)) for guess in (mean, *levels))
        figures = own, np.min(simple, axis=0), np.mean((low <= later.y) & (later.y <= high), axis=0)
        return tuple(figure.reshape(self.output_shape_)[()] for figure in figures)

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
            self.__dict__.pop("blanks_", None)
            # A constant has no error, unless one was stated.
            scatter = Scatter(np.full(rows.y.shape[1], np.finfo(float).eps ** 2 if lam is None else 1.0))
            return [Chosen(self._tune_one(job, likelihood, lam), calibration=scatter)]
        is_free = not job.is_steered and rows.y.shape[1] == 1 and self.likelihood == "auto" and lam is None
        if is_free and job.timelines and rows.X.shape[1] == 1 and (chosen := series.choose(self, job)):
            return chosen
        job.find_terms()
        if job.doubt is not None:
            self.outcome_ = self.outcome_.reaching(_TABLE_REACH)
        if hasattr(self, "blanks_"):
            return shared_outputs.choose(job, likelihood)
        if job.is_steered or rows.y.shape[1] > 1 or min(len(rows.X), 4 * units) < _ROWS_TO_CHOOSE or not np.ptp(rows.y):
            return [Chosen(self._tune_one(job, likelihood, lam))]
        search = RegressionTrials(job.trials, job.designer, self.outcome_, rows.y)
        if self.likelihood != "auto" or lam is not None:
            flexible = search.with_likelihood(likelihood, lam)
        else:
            flexible = search.for_more_rows() if job.is_large else search.automatic()
        if flexible is None:
            return [Chosen(self._tune_one(job, likelihood, lam))]
        if not job.is_large:
            return self._weighed(search, search.chance_of_signal())
        return (
            self._by_neighbours(job, flexible)
            if neighbours.is_local(job, flexible)
            else [Chosen(job.tune_on_all(flexible))]
        )

    def _by_neighbours(self, job: Job, flexible: Candidate) -> list[Chosen]:
        """Warps and directions that suit the trial's few rows may hide finer detail, so the first model goes on too."""
        first = [each for each in job.trials.found[:1] if each is not flexible]
        trials = Trials(self.sample_, (), self.progress, self.seed_)
        search = RegressionTrials(trials, job.designer, self.outcome_, self.sample_.y)
        trials.found = neighbours.tuned(job, [flexible, *first], search)
        if trials.found[0].model.solver.is_sequential:
            return self._weighed(search, 1.0)
        return [Chosen(cast(Candidate, search.best(*trials.found))._replace(left_out=None))]

    def _weighed(self, search: RegressionTrials, signal: float) -> list[Chosen]:
        """The candidates that earn a share in the expected y, or in the quantiles, given the chance of any `signal`."""
        found, y, predictor = search.trials.found, search.y, Predictor(self)
        errors = np.column_stack([search.errors(each) for each in found])
        weight = stacking.tempered(errors, search.weight)
        shares = stacking.by_squared_error(errors, weight) * signal
        mean = signal * y + (errors @ shares)[:, None] * self.outcome_.unit + (1 - signal) * self.outcome_.centre
        scatters, losses = [], []
        for each in found:
            forecast = predictor.held_forecast(each.model, each.design.bend, each.left_out).about(mean)
            scatters.append(predictor.scatter(forecast, is_whole=True))
            gaps = (y - forecast._replace(scatter=scatters[-1]).quantiles(ndtri(_COMPARED))) / self.outcome_.unit
            losses.append(np.sum(gaps * (_COMPARED - (gaps < 0)), axis=(0, 2)))
        interval_shares = stacking.by_loss(np.transpose(losses), weight, shares > 0)
        chosen = map(Chosen, found, shares.tolist(), interval_shares.tolist(), scatters, strict=True)
        return [each for each in chosen if each.share or each.interval_share]

    def _tune_one(self, job: Job, likelihood: Likelihood, lam: float | None) -> Candidate:
        rows = job.trials.rows
        y = self._model_targets(rows.y, likelihood)
        spread = moments(
            np.asarray(likelihood.core.guess(self._model_targets(job.rows.y, likelihood))), job.rows.weight
        )[1]
        variance = float(np.mean(spread**2)) or 1.0
        start = Candidate.of(job.design(variance), likelihood, y, variance).with_lam(lam)
        start = start._replace(priors=start.priors if self.kernel is None else {})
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

    def _settle(self) -> None:
        for member in getattr(self, "members_", ()):
            Predictor(self).calibration(member)

    def _response(self, X: np.ndarray) -> np.ndarray:
        """The expected y at encoded inputs, with the outputs on one scale."""
        return Predictor(self).mean(X) / self.outcome_.unit

    def _with_band(self, table: np.ndarray, X: np.ndarray, level: float | None, noise: bool) -> tuple[np.ndarray, Any]:
        if level is None:
            return Predictor(self).mean(X), None
        mean, forecasts = (predictor := Predictor(self)).forecasts(table, X, np.ones(len(X)))
        return mean, predictor.quantiles(forecasts, ndtri([[[(1 - level) / 2]], [[(1 + level) / 2]]]), noise)

    def _held_out_coverage(self, levels: np.ndarray) -> np.ndarray | None:
        """The share of held-out rows inside their central intervals of these levels (L,)."""
        if (held := (predictor := Predictor(self)).held_out()) is None:
            return None
        low, high = (
            predictor.quantiles(held[1], ndtri((1 + sign * levels) / 2)[:, None, None], True) for sign in (-1, 1)
        )
        return np.mean(
            (low <= self.sample_.y) & (self.sample_.y <= high), axis=(1, 2), where=self._measured(self.sample_)
        )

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
            return self._map_rows(lambda _, X: Predictor(self).mean(X), table).reshape(len(table), *self.output_shape_)

        def both(*rows: np.ndarray) -> np.ndarray:
            mean, forecasts = Predictor(self).forecasts(*rows)
            return np.stack([mean, sum(share * forecast.deviation(noise) for share, forecast in forecasts)], axis=1)

        found = self._map_rows(both, table, self._new_weights(sample_weight, len(table), noise), size=_FORECAST_ROWS)
        return tuple(part.reshape(len(table), *self.output_shape_) for part in found.swapaxes(0, 1))

    def predict_quantiles(self, X: Any, levels: Any, *, noise: bool = True, sample_weight: Any = None) -> np.ndarray:
        """The values that a new observation stays below with probabilities `levels` (L,), as (m, L) or (m, L, t).

        They follow y's skew and the local noise, and stay within y's natural range. The rest is as in `predict`.
        """
        table, levels = self._read(X), np.asarray(as_levels(levels), float)

        def quantiles(*rows: np.ndarray) -> np.ndarray:
            return (
                Predictor(self)
                .quantiles(Predictor(self).forecasts(*rows)[1], ndtri(levels).reshape(-1, 1, 1), noise)
                .swapaxes(0, 1)
            )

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
        draws = Predictor(self).draws(table, self.inputs_.encode(table), n_samples, rng, noise)
        return np.moveaxis(draws, 0, -1).reshape(len(table), *self.output_shape_, -1)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² = 1 − Σ (y − prediction)² / Σ (y − mean)², averaged over the outputs, each without its blanks."""
        predicted = self.predict(X)
        y = numeric_targets(self, y, len(predicted), blanks=True)
        if not (blanks := np.isnan(y)).any():
            return float(r2_score(y, predicted, sample_weight=sample_weight))
        weights = np.asarray(as_weights(sample_weight, len(y))) * ~blanks.T
        outputs = zip(np.nan_to_num(y).T, predicted.T, weights, strict=True)
        return float(np.mean([r2_score(*pair, sample_weight=w) for *pair, w in outputs if np.count_nonzero(w) > 1]))

    def summary(self) -> Summary:
        """What was learned and whether to trust it. Print it, or show it in a notebook."""
        require_fitted(self, "members_")
        return diagnosis.of_regressor(self)

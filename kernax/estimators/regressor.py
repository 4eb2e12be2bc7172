"""Regression from a raw table."""

import math
from typing import Any, Self

import numpy as np
from scipy.special import ndtri
from sklearn.base import MultiOutputMixin, RegressorMixin

from kernax.checks import as_weights, require_finite_result
from kernax.estimators import diagnosis
from kernax.estimators.base import TunedEstimator
from kernax.estimators.rows import Rows, merge_repeats, moments
from kernax.estimators.summary import Summary
from kernax.estimators.validation import numeric_targets, require_fitted
from kernax.objectives import LeaveOneOut, MarginalLikelihood, Objective
from kernax.parameters import parameters
from kernax.progress import show_progress

# With fewer rows than this, the errors say too little about their own 95% point.
_ROWS_TO_WIDEN = 40

# With fewer rows than this, leave-one-out error is too noisy to tune on by default.
_ROWS_TO_CROSS_VALIDATE = 500


class KernelRegressor(MultiOutputMixin, RegressorMixin, TunedEstimator):
    """Gaussian-process regression from a raw table: it encodes, scales, fits an intercept and tunes a kernel.

    X is an array or a pandas or Polars table of numbers, booleans, categories, text and times. Identical rows are
    merged. Past 50,000 distinct rows the fit is Nyström's approximation, unless a `solver` is given.

    Args:
        kernel: By default, Matérn terms with a lengthscale per column. A kernel that you give is read in your own
            units, gets an amplitude if it has none, and is tuned from its values.
        objective: What tuning minimises; by default `MarginalLikelihood()`. For a kernel of yours with one lengthscale
            for several columns, it is `LeaveOneOut()` from 500 rows on.
        solver: A kernax solver.
        frozen: Patterns of kernel parameters to leave alone, such as "*.period".
        progress: Whether long tuning shows a bar.
        random_state: Seeds the starts and the subsets.

    Attributes:
        fit_: The core's `Fit`, on the encoded inputs and the scaled y.
        tuning_: The `TuneResult`, or None if y is constant.

    Example:
        >>> X = np.random.default_rng(0).uniform(0, 1000, (60, 2))
        >>> model = KernelRegressor().fit(X, 5000 + 20 * np.sin(X[:, 0] / 200))
        >>> model.predict([[100 * np.pi, 500.0]]).round(1)
        array([5020.])
        >>> model.summary().irrelevant
        ('x1',)
    """

    _frozen, _max_rows, _detail = (), None, True

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X (n, d) and y (n,) or (n, t). A row's noise variance is inversely proportional to its weight."""
        table = self._read_training_table(X)
        y = numeric_targets(self, y, len(table))
        rows = merge_repeats(table, y.reshape(len(y), -1), sample_weight)
        self.output_shape_ = y.shape[1:]
        self.y_centre_, spread = moments(rows.y, rows.weight)
        self.y_unit_ = np.where(spread > 0, spread, np.abs(self.y_centre_) + (self.y_centre_ == 0))
        if self.kernel is not None:
            # The kernel's amplitude is in the units of y, or of its widest output.
            self.y_unit_ = self.y_unit_ / (spread.max() or self.y_unit_.max())
        if not isinstance(self.objective, Objective | None) or callable(getattr(self.objective, "score", None)):
            # A user's function, such as a percentage error, must see y as it is.
            self.y_centre_, self.y_unit_ = np.zeros_like(spread), np.ones_like(spread)
        encoded = np.where(spread > 0, self._encode_targets(rows.y), self._encode_targets(rows.y[:1]))
        self.variance_factor_: np.ndarray | None = None
        self._fit(rows._replace(y=encoded), y)
        return self

    def _default_objective(self, rows: Rows) -> Objective:
        # The likelihood is the steadier judge of a kernel that can match the data. One lengthscale for many columns
        # seldom can, and cannot overfit a validation error either.
        sizes = [np.size(leaf.value) for leaf in parameters(self.kernel) if leaf.role != "amplitude"]
        rigid = sizes == [1] and rows.X.shape[1] > 1 and math.isinf(self.kernel.feature_count(rows.X.shape[1]))  # type: ignore[union-attr]
        return LeaveOneOut() if rigid and len(rows.X) >= _ROWS_TO_CROSS_VALIDATE else MarginalLikelihood()

    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        if y.shape[1] != len(self.y_unit_):
            raise ValueError(f"y_val has {y.shape[1]} outputs, but y has {len(self.y_unit_)}.")
        return (y - self.y_centre_) / self.y_unit_

    def predict(self, X: Any, return_std: bool = False, *, noise: bool = True, sample_weight: Any = None) -> Any:
        """The mean at each row of X (m, d), as (m,) or (m, t), and with `return_std` its standard deviation too.

        Args:
            noise: True for a new observation's deviation, and False for the function's own.
            sample_weight: The new observations' weights; by default the mean weight of the training rows.
        """
        if not return_std:
            mean = self._map_rows(lambda Z: self.fit_.predict(Z), X)
            return self._in_units(mean, self.y_centre_)
        if sample_weight is not None and not noise:
            raise ValueError("sample_weight sets the noise of new observations, so it needs noise=True.")
        with show_progress(self.progress):
            both = self._map_rows(lambda Z: self.fit_._moments(Z), X)
        mean, variance = np.hsplit(np.asarray(require_finite_result(both, "A prediction")), [-1])
        model = self.fit_.model
        if noise:
            weight = 1.0 if sample_weight is None else as_weights(sample_weight, len(mean))[:, None] / self.mean_weight_
            with np.errstate(divide="ignore"):
                variance = variance + model.lam / weight
        deviation = np.sqrt(variance * model.scale * self._variance_factor())
        return self._in_units(mean, self.y_centre_), self._in_units(deviation, 0.0)

    def _in_units(self, values: np.ndarray, centre: Any) -> np.ndarray:
        return (values * self.y_unit_ + centre).reshape(len(values), *self.output_shape_)

    def predict_interval(
        self, X: Any, coverage: float = 0.95, *, noise: bool = True, sample_weight: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """(low, high) = mean ∓ z · std, to hold this share of new observations. The rest is as in `predict`."""
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must be between 0 and 1, such as 0.95, got {coverage!r}.")
        mean, std = self.predict(X, True, noise=noise, sample_weight=sample_weight)
        half = ndtri((1 + coverage) / 2) * std
        return mean - half, mean + half

    def _settle(self) -> None:
        if hasattr(self, "fit_"):
            self._variance_factor()

    def _variance_factor(self) -> np.ndarray:
        if self.variance_factor_ is None:
            self.variance_factor_ = self._calibrated_factor()
        return self.variance_factor_

    def _calibrated_factor(self) -> np.ndarray:
        """What each output's variance is multiplied by, (t,).

        Outputs divide the model's variance among them as their leave-one-out errors do. Then each is widened, if need
        be, until its 95% intervals hold 95% of those errors.
        """
        count, outputs = self.sample_.y.shape
        widen = _ROWS_TO_WIDEN <= count == self.fitted_rows_
        left_out = self._leave_one_out() if widen or outputs > 1 else None
        if left_out is None:
            return np.ones(outputs)
        squares = left_out.residual**2 / (left_out.variance[:, None] * self.fit_.model.scale)
        factor = squares.mean(axis=0) / (squares.mean() or 1.0)
        if widen:
            # The rank that a new error falls below with probability 0.95.
            rank = int(np.ceil(0.95 * (count + 1))) - 1
            factor = np.maximum(factor, np.sort(squares, axis=0)[rank] / ndtri(0.975) ** 2)
        return np.maximum(factor, np.finfo(float).eps ** 2)

    def summary(self) -> Summary:
        """What was learned and whether to trust it. Print it, or show it in a notebook."""
        require_fitted(self, "fit_")
        return diagnosis.of_regressor(self, self._leave_one_out(), self._variance_factor())

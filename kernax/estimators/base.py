"""What the regressor and the classifier share: from a table to a tuned fit."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from kernax.arrays import Array
from kernax.checks import require_same_columns
from kernax.estimators import default_kernel, given_kernel
from kernax.estimators.nested import NestedKernelParameters
from kernax.estimators.rows import Rows, moments
from kernax.estimators.table import as_table, read_table
from kernax.estimators.validation import check_columns, require_fitted
from kernax.kernels import Kernel
from kernax.model import Ridge
from kernax.objectives import LeaveOneOut, Objective
from kernax.parameters import parameters, replace
from kernax.precision import entry_point
from kernax.progress import show_progress
from kernax.solvers import Auto, Solver, planner
from kernax.solvers.rows import Data
from kernax.tuning import TuneResult, TuningInterrupted, tune

# Rows kept for leave-one-out checks.
SAMPLE_ROWS = 8192

_BATCH_ROWS = 32_768


class LeftOut(NamedTuple):
    """Each sampled row's y less its prediction from the other sampled rows (n, t), and its variance at scale 1 (n,)."""

    residual: np.ndarray
    variance: np.ndarray


class TunedEstimator(NestedKernelParameters, BaseEstimator):
    """A kernel tuned and fitted on the rows of a table. Subclasses turn their targets into numbers and back."""

    # What `tune` is always to leave alone, its default `max_rows`, and whether the default kernel may have two terms.
    _frozen: ClassVar[tuple[str, ...]]
    _max_rows: ClassVar[int | None]
    _detail: ClassVar[bool]

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        objective: Objective | Callable | None = None,
        solver: Solver | None = None,
        frozen: str | Iterable[str] = (),
        progress: bool = True,
        random_state: int | np.random.RandomState | None = 0,
    ):
        self.kernel = kernel
        self.objective = objective
        self.solver = solver
        self.frozen = frozen
        self.progress = progress
        self.random_state = random_state

    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        """Targets (m, t) as the user gives them, as the model sees them."""
        raise NotImplementedError

    def _default_objective(self, rows: Rows) -> Objective:
        raise NotImplementedError

    def _calibrate(self) -> None:
        """Whatever must follow the fit."""

    def _read_training_table(self, X: Any) -> np.ndarray:
        # A failed fit must not leave the old model behind with the new columns.
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)
        if not isinstance(self.kernel, Kernel | None):
            raise ValueError(
                f"kernel must be None or a kernax kernel such as kernax.RBF(), got {self.kernel!r}. "
                "KernelRidge takes scikit-learn's kernels."
            )
        X = as_table(X)
        check_columns(self, X, reset=True)
        table, self.columns_ = read_table(X)
        return table

    def _map_rows(self, function: Callable[[np.ndarray], Array], X: Any) -> np.ndarray:
        """Read X, and apply a row-wise function to its encoded rows a batch at a time."""
        require_fitted(self, "fit_")
        X = as_table(X)
        check_columns(self, X, reset=False)
        table = read_table(X, self.columns_)[0]
        batches = (table[start : start + _BATCH_ROWS] for start in range(0, len(table), _BATCH_ROWS))
        return np.concatenate([function(self.inputs_.encode(batch)) for batch in batches])

    def _fit(self, rows: Rows, y: np.ndarray) -> None:
        """Tune and fit to merged rows of the table, whose y is encoded. `y` is the user's, for a splitter to see."""
        self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))
        self.row_counts_ = len(y), len(rows.X)
        # λ is then the noise of an observation of mean weight.
        self.mean_weight_ = float(rows.weight.mean())
        rows = rows._replace(weight=rows.weight / self.mean_weight_)
        spread = moments(rows.y, rows.weight)[1]
        model, priors = self._start(rows, float(np.mean(spread**2)) or 1.0)
        rows = rows._replace(X=self.inputs_.encode(rows.X))
        self.sample_ = rows.sample(SAMPLE_ROWS, self.seed_)
        if self.solver is not None:
            # Tuning would work on a subset, and only then find that the fit is too large.
            entry_point(model.plan)(Data.checked(rows.X, rows.y, rows.weight)[0], "fit")
        # `tune` takes subsets for its own objectives only.
        sampled = (
            self.solver is None
            and len(rows.X) > planner.MOST_EXACT_ROWS
            and not isinstance(self.objective, Objective | None)
        )
        self.tuning_: TuneResult | None = None
        self.left_out_: LeftOut | None = None
        try:
            if spread.any():
                self.tuning_ = self._tune(model, self.sample_ if sampled else rows, y, priors)
                model = self.tuning_.model
        except TuningInterrupted as interruption:
            # The sample takes no longer to fit than one more evaluation.
            self.tuning_ = interruption.result
            self._finish(interruption.result.model, self.sample_)
            raise
        self._finish(model, rows)

    def _start(self, rows: Rows, variance: float) -> tuple[Ridge, dict]:
        self.inputs_: default_kernel.Standardised | given_kernel.Indicated
        if self.kernel is None:
            self.inputs_, kernel, priors = default_kernel.design(
                rows, self.columns_, variance, self._detail, self.seed_
            )
        else:
            (self.inputs_, kernel), priors = given_kernel.adapt(self.kernel, rows, self.columns_, variance), {}
        solver = (
            planner.affordable(kernel, len(rows.X), len(self.inputs_.source)) if self.solver is None else self.solver
        )
        model = Ridge(kernel, 0.1 * variance, "constant", solver)
        return replace(model, solver=solver.map_points(partial(self._encode_argument, name="centers"))), priors

    def _encode_argument(self, X: Array, name: str) -> np.ndarray:
        if X.shape[1] != len(self.columns_):
            raise ValueError(f"{name} has {X.shape[1]} columns, but X has {len(self.columns_)}.")
        return self.inputs_.encode(read_table(X, self.columns_)[0])

    def _encode_validation(self, held: Data, names: tuple[str, ...] | None) -> Data:
        expected = getattr(self, "feature_names_in_", None)
        require_same_columns(None if expected is None else tuple(expected), names, "X_val")
        X, y = self._encode_argument(held.X, "X_val"), self._encode_targets(np.asarray(held.y))
        return Data(X, _flat(y), held.weight / held.weight.mean())

    def _tune(self, model: Ridge, rows: Rows, y: np.ndarray, priors: dict) -> TuneResult:
        objective = self._default_objective(rows) if self.objective is None else self.objective
        if isinstance(objective, Objective):
            objective = objective.map_validation(self._encode_validation).with_fixed_folds(y).subset(rows.position)
        else:
            rows = rows.subset(np.argsort(rows.position))
        frozen = [self.frozen] if isinstance(self.frozen, str) else self.frozen or ()
        # Tuned centres would drift off the codes of categories.
        frozen = [*frozen, *(leaf.path for leaf in parameters({"solver": model.solver}))]
        # A user's function need not take weights, and is given them only if they differ.
        weight = rows.weight if np.ptp(rows.weight) else None
        return tune(
            model, rows.X, _flat(rows.y), weight, objective=objective, frozen=[*frozen, *self._frozen], priors=priors,
            max_rows=self._max_rows if self.solver is None else None, progress=self.progress, seed=self.seed_,
        )  # fmt: skip

    def _finish(self, model: Ridge, rows: Rows) -> None:
        self.fitted_rows_ = len(rows.X)
        with show_progress(self.progress):
            self.fit_ = model.fit(rows.X, rows.y, rows.weight)
        self._calibrate()

    @entry_point
    def _leave_one_out(self) -> LeftOut | None:
        """Computed when first needed. None with one row, or if the system is singular."""
        if self.left_out_ is None:
            model, (X, y, weight, _) = self.fit_._pinned_model(), self.sample_
            if self.solver is None or model.solver.iterates:
                model = replace(model, solver=Auto())
            if len(X) == 1:
                return None
            loss = LeaveOneOut().bind(model, *Data.checked(X, y, weight))
            residual, variance, unexplained = map(np.asarray, loss.run(type(loss).held_out, model))
            self.left_out_ = LeftOut(residual[: len(X)], (variance + unexplained)[: len(X)])
        sound = np.isfinite(self.left_out_.residual).all() and np.all(self.left_out_.variance > 0)
        return self.left_out_ if sound else None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")


def _flat(y: np.ndarray) -> np.ndarray:
    return y[:, 0] if y.shape[1] == 1 else y

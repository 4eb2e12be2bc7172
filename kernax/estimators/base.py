"""What the regressor and the classifier share: from a table to tuned fits."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from kernax.arrays import Array
from kernax.checks import require_same_index
from kernax.estimators import curves, shared_outputs
from kernax.estimators.job import Chosen, Job
from kernax.estimators.member import Member, bent
from kernax.estimators.nested import NestedKernelParameters
from kernax.estimators.rows import Rows
from kernax.estimators.table import UNSEEN, as_table, read_table, without_row_index
from kernax.estimators.timeline import time_column
from kernax.estimators.validation import check_columns, require_fitted
from kernax.kernels import Kernel
from kernax.likelihoods import Likelihood
from kernax.model import Fit, Ridge
from kernax.objectives import Objective
from kernax.parameters import replace
from kernax.precision import entry_point
from kernax.progress import show_progress
from kernax.solvers import Auto, Solver, planner
from kernax.tuning import TuneResult
from kernax.tuning.local import LeftOut, leave_out

# Rows kept for held-out checks.
SAMPLE_ROWS = 8192

_BATCH_ROWS = 32_768

# The fits that Laplace's approximation typically takes.
_NEWTON_STEPS = 8


class TunedEstimator(NestedKernelParameters, BaseEstimator):
    """Models tuned and fitted on the rows of a table. Subclasses choose them, and turn f into predictions."""

    # `tune`'s default `max_rows`.
    _max_rows: ClassVar[int | None]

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

    @property
    def fit_(self) -> Fit:
        """The core's `Fit` of the member with the largest share."""
        return self.members_[0].fit

    def _encode_targets(self, y: np.ndarray, likelihood: Likelihood) -> np.ndarray:
        """Targets (m, t) as the user gives them, as a model with this likelihood sees them."""
        raise NotImplementedError

    def _with_band(self, table: np.ndarray, X: np.ndarray, level: float | None, noise: bool) -> tuple[np.ndarray, Any]:
        """The prediction (m, t) at rows of the table with these inputs, and a band (2, m, t) or None."""
        raise NotImplementedError

    def _curve(
        self, index: int, level: float | None, noise: bool = False, grid: np.ndarray | None = None
    ) -> curves.Curve:
        """For `kernax.plot`."""
        require_fitted(self, "members_")
        return curves.along(self, index, level, noise, grid)

    def _shown(self, index: int, values: np.ndarray) -> np.ndarray:
        return curves.shown(self.columns_[index], values)

    def _choose(self, job: Job) -> list[Chosen]:
        raise NotImplementedError

    def _fit_rows(self, rows: Rows, y: np.ndarray) -> None:
        """`_fit`, with this estimator's own settings."""
        raise NotImplementedError

    def _judge_forecast(self, later: Rows, levels: list[np.ndarray]) -> tuple[Any, Any, Any]:
        """The error at rows of the table, the least that any of some constant `levels` has, and the coverage."""
        raise NotImplementedError

    def _read_training_table(self, X: Any, **aligned: Any) -> np.ndarray:
        # A failed fit must not leave the old model behind with the new columns.
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)
        if not isinstance(self.kernel, Kernel | None):
            raise ValueError(
                f"kernel must be None or a kernax kernel such as kernax.RBF(), got {self.kernel!r}. "
                "KernelRidge takes scikit-learn's kernels."
            )
        require_same_index(X, **aligned)
        X = as_table(X, training=True)
        check_columns(self, X, reset=True)
        table, self.columns_ = read_table(X)
        self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))
        return table

    def _without_row_index(self, table: np.ndarray, y: np.ndarray) -> np.ndarray:
        if self.kernel is None:
            table, self.columns_ = without_row_index(table, self.columns_, y)
        return table

    def _read(self, X: Any, check_names: bool = True) -> np.ndarray:
        require_fitted(self, "members_")
        X = as_table(X)
        if check_names:
            check_columns(self, X, reset=False)
        return self._with_group_column(read_table(X, self.columns_)[0])

    def _with_group_column(self, table: np.ndarray) -> np.ndarray:
        """Where the groups of training are an input, new rows are of a new group."""
        hidden = self.inputs_.source.max() >= table.shape[1]
        return np.column_stack([table, np.full(len(table), UNSEEN)]) if hidden else table

    def _map_rows(
        self, function: Callable[..., Array], table: np.ndarray, *rows: np.ndarray, size: int = _BATCH_ROWS
    ) -> Any:
        """function(rows of the table, their inputs, *rows), a batch at a time."""
        spans = (slice(start, start + size) for start in range(0, len(table), size))
        with show_progress(self.progress):
            return np.concatenate(
                [
                    function(table[span], self.inputs_.encode(table[span]), *(part[span] for part in rows))
                    for span in spans
                ]
            )

    def _fit(self, rows: Rows, y: np.ndarray, mean_weight: float, held: Iterable[str] = ()) -> None:
        """Tune and fit to merged rows of the table. `y` is the user's, for a splitter to see."""
        self.row_counts_, self.mean_weight_ = (len(y), len(rows.X)), mean_weight
        self.tuning_: TuneResult | None = None
        job = Job(self, rows._replace(weight=rows.weight / mean_weight), y, list(held))
        self.inputs_, self.time_column_ = job.inputs, time_column(self.columns_, rows.X)
        self.sample_ = job.rows.sample(SAMPLE_ROWS, self.seed_)
        if hasattr(self, "blanks_"):
            self.sample_ = shared_outputs.sample(job.rows, self._measured(job.rows), SAMPLE_ROWS, self.seed_)
        try:
            chosen = self._choose(job)
        except KeyboardInterrupt:
            # The sample takes no longer to fit than one more evaluation.
            if job.trials.current is not None:
                self._finish([Chosen(job.best_so_far())], self.sample_)
            raise
        self._finish(chosen, job.rows)
        for member in self.members_:
            member.doubt = job.doubt

    def _finish(self, chosen: list[Chosen], rows: Rows) -> None:
        members, chosen = [], sorted(chosen, key=lambda each: -each.share)
        self.fitted_rows_, self.tuning_ = len(rows.X), chosen[0].candidate.tuning
        for tuned, share, interval_share, calibration in chosen:
            (design, model), left_out = tuned.with_fixed_bend()[:2], tuned.left_out
            if self.solver is None and not model.solver.is_sequential:
                fits = 1 if model.likelihood.core.is_conjugate else _NEWTON_STEPS
                model = replace(model, solver=self._affordable(model, rows, fits))
            with show_progress(self.progress):
                fit = model.fit(bent(design.bend, rows.X), self._training_targets(rows, model.likelihood), rows.weight)
            left_out = left_out if left_out is not None and len(left_out.mean) == len(self.sample_.X) else None
            members.append(Member(design.words, fit, design.bend, share, left_out, interval_share, calibration))
        self.members_ = tuple(members)

    def _model_targets(self, y: np.ndarray, likelihood: Likelihood) -> np.ndarray:
        """The y of merged rows, as a model with this likelihood sees it."""
        return y

    def _measured(self, rows: Rows) -> np.ndarray:
        """Which entries of their y were not blank."""
        return ~self.blanks_[rows.position] if hasattr(self, "blanks_") else np.ones(rows.y.shape, bool)

    def _training_targets(self, rows: Rows, likelihood: Likelihood) -> np.ndarray:
        """`_model_targets`, with any blanks."""
        y = self._model_targets(rows.y, likelihood)
        return np.where(self._measured(rows), y, np.nan) if hasattr(self, "blanks_") else y

    def _affordable(self, model: Ridge, rows: Rows, fits: int = 1) -> Solver:
        count = len(rows.X) if model.outputs is None else int(np.count_nonzero(self._measured(rows)))
        return planner.affordable(model.kernel, count, rows.X.shape[1] + (model.outputs is not None), fits)

    @entry_point
    def _left_out(self, member: Member) -> LeftOut | None:
        """Computed when first needed. None with one row or group, or if the system is singular."""
        X, y, weight, _, groups = self.sample_
        if member.left_out is None and member.fit.model.outputs is not None and len(X) > 1:
            member.left_out = shared_outputs.left_out(self, member.fit.model, member.bend)
        if member.left_out is None and len(X if groups is None else np.unique(groups)) > 1:
            model = member.fit._pinned_model()
            if self.solver is None or model.solver.iterates:
                model = replace(model, solver=Auto())
            observed = model.observing(bent(member.bend, X), self._model_targets(y, model.likelihood), weight)
            member.left_out = leave_out(*observed[:2], groups, None)
        return member.left_out if member.left_out is not None and member.left_out.is_finite else None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "members_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

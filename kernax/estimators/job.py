"""One call of an estimator's `fit`: its encoded rows, and the tuning of a model as the user's options say."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kernax.arrays import Array
from kernax.checks import require_same_columns
from kernax.estimators import given_kernel
from kernax.estimators.default_kernel import Design, Designer
from kernax.estimators.member import bent
from kernax.estimators.rows import Rows
from kernax.estimators.standardised import Standardised, standardise
from kernax.estimators.table import Column, read_table
from kernax.estimators.timeline import Timeline, add_found_terms
from kernax.estimators.trials import TRIAL_ROWS, Candidate, Trials
from kernax.likelihoods import Gaussian, Likelihood
from kernax.model import Ridge
from kernax.objectives import KFold, Objective
from kernax.parameters import parameters, replace
from kernax.precision import entry_point
from kernax.progress import progress_bar, show_progress
from kernax.solvers import Auto, Solver, planner
from kernax.solvers.rows import Data
from kernax.structure.doubt import Doubt
from kernax.structure.explorer import telling_rows
from kernax.tuning import TuningInterrupted, tune

# Rows for a user's own objective, on a table too large to fit exactly.
_OWN_OBJECTIVE_ROWS = 8192

# From a trial's optimum, a step on thousands of rows is worth its seconds only while it gains several nats.
_FURTHER_TOL = 0.03


class Chosen(NamedTuple):
    """A tuned candidate, with its `Member`'s shares and calibration."""

    candidate: Candidate
    share: float = 1.0
    interval_share: float = 1.0
    calibration: Any = None


class Job:
    """The `rows` as kernels see them, and `trials` on some of them.

    Args:
        y: The user's targets, for a splitter to see.
        held: Parameters that the estimator itself freezes.
    """

    def __init__(self, estimator: Any, rows: Rows, y: np.ndarray, held: list[str]):
        self.estimator, self.y, self.table_rows, columns = estimator, y, rows, estimator.columns_
        self.inputs: Standardised | given_kernel.Indicated
        if estimator.kernel is None:
            if rows.groups is not None:
                # As one more column, the groups explain what their rows have in common, and a new one's doubt.
                rows, columns = (
                    rows._replace(X=np.column_stack([rows.X, rows.groups])),
                    (*columns, Column("", "categories")),
                )
            self.inputs = (standardised := standardise(rows, columns, estimator.seed_))[0]
        else:
            self.inputs = given_kernel.adapt(estimator.kernel, rows, columns, 1.0)[0]
        self.rows = rows._replace(X=self.inputs.encode(rows.X))
        frozen = [estimator.frozen] if isinstance(estimator.frozen, str) else list(estimator.frozen or ())
        self.is_steered = bool(frozen) or any(
            getattr(estimator, name) is not None for name in ("kernel", "objective", "solver")
        )
        self.timelines = (
            [] if estimator.kernel is not None else Timeline.all_of(standardised[0], estimator.columns_, self.rows.X)
        )
        self.is_large, tried = len(self.rows.X) > TRIAL_ROWS, self.rows.sample(TRIAL_ROWS, estimator.seed_)
        if self.timelines and self.rows.X.shape[1] == 1:
            rng = np.random.default_rng(estimator.seed_)
            tried = self.rows.subset(telling_rows(Data(*self.rows[:3]), TRIAL_ROWS, rng))
        self.trials = Trials(tried, frozen + held, estimator.progress, estimator.seed_)
        self.doubt: Doubt | None = None
        if estimator.kernel is None:
            self.designer = Designer(*standardised, tried.X, [timeline.input for timeline in self.timelines])

    def use(self, rows: Rows) -> None:
        """Go on with other targets and weights for the same rows, in the trials too."""
        self.rows, self.trials.rows = (
            rows,
            rows.subset(np.flatnonzero(np.isin(rows.position, self.trials.rows.position))),
        )

    def find_terms(self) -> None:
        """Look for trends and cycles along the timelines, for every design to have."""
        if self.timelines:
            with self.searching():
                self.doubt = add_found_terms(self.designer, self.timelines, self.rows, self.trials)

    @contextlib.contextmanager
    def searching(self) -> Iterator[None]:
        """Show a search's progress."""
        with show_progress(self.estimator.progress), progress_bar("Searching", unit=" evaluations") as bar:
            self.trials.tick = bar.update
            yield

    def design(self, variance: float, detail: bool = True) -> Design:
        """The user's kernel, or else the default one that is tuned by itself."""
        if self.estimator.kernel is None:
            return self.designer.free(variance, detail)
        return Design(
            "", given_kernel.adapt(self.estimator.kernel, self.table_rows, self.estimator.columns_, variance)[1], {}
        )

    def best_so_far(self) -> Candidate:
        """After Ctrl-C: the model that was being tuned, or the first that was finished, with the interrupted result."""
        assert self.trials.current is not None
        return (*self.trials.found, self.trials.current)[0]._replace(tuning=self.trials.current.tuning, left_out=None)

    def tune_as_told(self, start: Candidate, objective: Objective, **options: Any) -> Candidate:
        """Tune on all the rows with the user's solver, and with the user's objective if there is one."""
        estimator, model, rows = self.estimator, start.model, self.rows
        rows = rows._replace(X=bent(start.design.bend, rows.X), y=estimator._training_targets(rows, model.likelihood))
        solver = estimator._affordable(model, rows) if estimator.solver is None else estimator.solver
        model = type(model)(
            model.kernel, model.lam, model.mean, solver, likelihood=model.likelihood, outputs=model.outputs
        )
        model = replace(model, solver=solver.map_points(partial(self._encode_argument, name="centers")))
        if estimator.solver is not None and model.outputs is None:
            # Tuning would work on a subset, and only then find that the fit is too large.
            entry_point(lambda: (seen := model.observing(*rows[:3]))[0].plan(seen[1], "fit"))()
        objective = objective if estimator.objective is None else estimator.objective
        if isinstance(objective, Objective):
            objective = objective.map_validation(partial(self._encode_validation, model.likelihood))
            if rows.groups is not None and isinstance(objective, KFold) and objective.groups is None:
                objective = KFold(objective.k, rows.groups, objective.score)
            else:
                objective = objective.with_fixed_folds(self.y).subset(rows.position)
        else:
            # `tune` takes subsets for its own objectives only.
            if estimator.solver is None and len(rows.X) > planner.MOST_EXACT_ROWS:
                rows = rows.sample(_OWN_OBJECTIVE_ROWS, estimator.seed_)
            rows = rows.subset(np.argsort(rows.position))
        # Tuned centres would drift off the codes of categories.
        options["frozen"] = [
            *self.trials.frozen,
            *options.get("frozen", ()),
            *(p.path for p in parameters({"solver": model.solver})),
        ]
        tuned = self._tune(start._replace(model=model), rows, objective=objective, **options)
        if (
            self.is_large
            or model.outputs is not None
            or len(rows.X if rows.groups is None else np.unique(rows.groups)) < 2
        ):
            return tuned
        exact = replace(tuned.model, solver=Auto()) if solver.iterates else tuned.model
        return tuned._replace(left_out=self.trials.judged(tuned._replace(model=exact)).left_out)

    def on_all(self, candidate: Candidate) -> tuple[Ridge, Data]:
        """A Gaussian model and all the rows, as a candidate with a fixed bend has them."""
        model, X = candidate.model, bent(candidate.design.bend, self.rows.X)
        data = model.working(Data(X, self.estimator._model_targets(self.rows.y, model.likelihood), self.rows.weight))
        return replace(model, likelihood=Gaussian()), Data(*map(np.asarray, data))

    def tune_on_all(
        self, candidate: Candidate, solver: Solver | None = None, tol: float = _FURTHER_TOL, most: int | None = None
    ) -> Candidate:
        """Go on from a trial with all of a large table, or `most` rows. Its bend and likelihood stay as they are."""
        model = (candidate := candidate.with_fixed_bend()).model
        if not model.likelihood.core.is_conjugate:
            return candidate
        plain, data = self.on_all(candidate)
        X, y, weight = map(np.asarray, data)
        plain = replace(plain, solver=solver or planner.affordable(model.kernel, *X.shape))
        start = candidate._replace(model=plain, priors={"lam": candidate.priors["lam"]})
        try:
            self._tune(
                start,
                self.rows._replace(X=X, y=y, weight=weight).sample(most or len(X), self.trials.seed),
                starts=0,
                tol=tol,
            )
        finally:
            latest = self.trials.current or candidate
            self.trials.current = latest._replace(model=replace(latest.model, likelihood=model.likelihood))
        return self.trials.current

    def _tune(self, start: Candidate, rows: Rows, **options: Any) -> Candidate:
        estimator = self.estimator
        options = {"frozen": self.trials.frozen, "progress": estimator.progress} | options
        # A user's function need not take weights, and is given them only if they differ.
        weight, most = rows.weight if np.ptp(rows.weight) else None, None if estimator.solver else estimator._max_rows
        try:
            result = tune(
                start.model,
                rows.X,
                _flat(rows.y),
                weight,
                max_rows=most,
                seed=estimator.seed_,
                **start.options(options),
            )
        except TuningInterrupted as interruption:
            self.trials.found, self.trials.current = [], start.tuned(interruption.result)
            raise
        self.trials.current = start.tuned(result)
        return self.trials.current

    def _encode_argument(self, X: Array, name: str) -> np.ndarray:
        estimator = self.estimator
        if X.shape[1] != len(estimator.columns_):
            raise ValueError(f"{name} has {X.shape[1]} columns, but X has {len(estimator.columns_)}.")
        return self.inputs.encode(estimator._with_group_column(read_table(X, estimator.columns_)[0]))

    def _encode_validation(self, likelihood: Likelihood, held: Data, names: tuple[str, ...] | None) -> Data:
        expected = getattr(self.estimator, "feature_names_in_", None)
        require_same_columns(None if expected is None else tuple(expected), names, "X_val")
        X, y = self._encode_argument(held.X, "X_val"), self.estimator._encode_targets(np.asarray(held.y), likelihood)
        return Data(X, _flat(y), held.weight / held.weight.mean())


def _flat(y: np.ndarray) -> np.ndarray:
    return y[:, 0] if y.shape[1] == 1 else y

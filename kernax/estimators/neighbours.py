"""Whether a large table is served by each row's neighbours, by centres or by an exact fit, from held-out errors."""

from itertools import compress

import numpy as np

from kernax.estimators.job import Job
from kernax.estimators.regression_trials import RegressionTrials
from kernax.estimators.stacking import tempered
from kernax.estimators.trials import Candidate
from kernax.model import Ridge
from kernax.parameters import replace
from kernax.precision import entry_point
from kernax.solvers import Nystrom, Solver, SolverError, Vecchia, planner
from kernax.solvers.rows import Data
from kernax.tuning.local import LeftOut

# Past the second, a few passes over every row take many times as long as a subset and centres do.
_MOST_TUNED_EXACTLY, _MOST_ROWS = 8192, 1_000_000

# Models are first tuned on these many random rows, where that is at most half. One whose error is then this many times
# the best one's goes no further.
_STAGES, _BEHIND = (16_384, 65_536, 262_144), 1.05

# Tuning goes on until a step would gain a thousandth of a nat for each row.
_TOL = 4.0

# The solver that tunes, and one that may predict better at eight times the cost.
_FEW, _MANY = Vecchia(20), Vecchia(60)

# The shares by which three times the neighbours must cut the error: to be used, and to call for an exact fit.
_WORTH_MORE, _WORTH_ALL = 0.005, 0.05

# Errors are compared at these rows. Centres are tried on these many others, which is plenty for so few of them.
_JUDGED_ROWS, _CENTERS, _CENTERS_ROWS = 3000, 1024, 40_000


@entry_point
def _left_out(model: Ridge, data: Data, rows: np.ndarray, solver: Vecchia) -> LeftOut:
    """f at some rows, each from its nearest others."""
    problem = replace(model, solver=solver).plan(data, "fit")[1]
    mean, variance, _, y, weight = map(np.asarray, (*solver.left_out(problem, rows), *problem.data.subset(rows)))
    return LeftOut(mean, variance, mean + (y - mean) * (variance / (variance + model.lam / weight))[:, None])


def _judged(data: Data, seed: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.random.default_rng(seed).permutation(len(data.X))
    return order[: (count := min(_JUDGED_ROWS, len(order) // 4))], order[count:]


def _error_ratio(held: Data, first: np.ndarray, second: np.ndarray, power: int = 2) -> float:
    errors = np.column_stack([np.linalg.norm(mean - held.y, axis=1) for mean in (first, second)])
    sums = tempered(errors, np.asarray(held.weight)) @ errors**power
    return float((sums[0] / sums[1]) ** (1 / power))


def is_local(job: Job, candidate: Candidate) -> bool:
    """Whether the table is too large to tune exactly, and neighbours predict its rows better than centres do."""
    if not _MOST_TUNED_EXACTLY < len(job.rows.X) <= _MOST_ROWS or job.rows.groups is not None:
        return False
    if not candidate.model.likelihood.core.is_conjugate:
        return False
    model, data = job.on_all(candidate.with_fixed_bend())
    rows, others = _judged(data, job.trials.seed)
    try:
        fit = replace(model, solver=Nystrom(_CENTERS, variances=False)).fit(*data.subset(others[:_CENTERS_ROWS]))
    except SolverError:
        return True
    held = data.subset(rows)
    return _error_ratio(held, _left_out(model, data, rows, _MANY).mean, np.asarray(fit.predict(held.X))) < 1


def _solver_for(model: Ridge, data: Data, seed: int) -> Solver:
    """For a Gaussian model. If more neighbours still gain much, all the rows would gain more."""
    rows = _judged(data, seed)[0]
    held, (many, few) = data.subset(rows), [_left_out(model, data, rows, each).mean for each in (_MANY, _FEW)]
    # A few stray rows can sway a squared error, and are not worth an exact fit.
    if _error_ratio(held, many, few, 1) < 1 - _WORTH_ALL and len(data.X) <= planner.MOST_EXACT_ROWS:
        return planner.Auto()
    return _MANY if _error_ratio(held, many, few) < 1 - _WORTH_MORE else _FEW


def tuned(job: Job, candidates: list[Candidate], search: RegressionTrials) -> list[Candidate]:
    """Those worth it, tuned on all the rows by their neighbours, each with the solver for its fit.

    They are judged at the rows of `search`, each from all the others.
    """
    sample = search.trials.rows
    rows = np.flatnonzero(np.isin(job.rows.position, sample.position))

    def judged(candidate: Candidate, solver: Vecchia) -> Candidate:
        y = job.estimator._model_targets(sample.y, candidate.model.likelihood)
        return candidate._replace(y=y, left_out=_left_out(*job.on_all(candidate), rows, solver))

    for count in (count for count in _STAGES if 2 * count <= len(job.rows.X)):
        candidates = [job.tune_on_all(each, _FEW, _TOL, count) for each in candidates]
        if len(candidates) > 1:
            errors = np.column_stack([search.errors(judged(each, _FEW)) for each in candidates])
            squares = tempered(errors, sample.weight) @ errors**2
            candidates = list(compress(candidates, ~(squares > _BEHIND**2 * squares.min())))
    ends = [job.tune_on_all(each, _FEW, _TOL) for each in candidates]
    solver = _solver_for(*job.on_all(ends[0]), job.trials.seed)
    ends = [judged(each, _MANY if solver is _MANY else _FEW) for each in ends]
    return [each._replace(model=replace(each.model, solver=solver)) for each in ends]

"""Adjusting λ on all the rows, where only fits can be afforded."""

import numpy as np

from kernax.model import Fit, Ridge
from kernax.objectives import Holdout, Objective
from kernax.parameters import replace
from kernax.solvers import Solver, SolverError
from kernax.solvers.problem import Data
from kernax.tuning.search import Search

# Rows held out to judge λ: a tenth, and at most this many.
_MOST_HELD_OUT = 20_000

# λ moves by this factor at a time, at most this many times, and only while that changes the error by this share.
_LAM_FACTOR, _MOST_LAM_STEPS, _WORTHWHILE = 4.0, 4, 0.01

# Noise below this share of the squared error is not worth adjusting.
_NEGLIGIBLE_NOISE = 0.01


def retune_lam(
    search: Search, objective: Objective, data: Data, subset: np.ndarray, subset_solver: Solver | None
) -> None:
    """Adjust the best model's λ by squared error on held-out rows, fitting to all the others.

    More rows resolve more of the function, so a subset's λ is usually too large. `scale` is then set to its most
    likely value at full size. Nothing changes if the noise is negligible beside the error of a fit to `subset`.
    """
    space, record = search.space, search.record
    if space.lam_limits is None:
        return
    model, (low, high) = record.model, space.lam_limits
    validation, weight = _hold_out(objective, data, search.rng)
    rows = int(np.count_nonzero(weight))
    name = f"mean squared error on {np.count_nonzero(validation.weight):,} held-out rows"

    def squared_error(fit: Fit) -> float:
        residual = validation.y - fit.predict(validation.X)
        return float(np.average(np.mean(residual**2, axis=1), weights=validation.weight))

    # Fits at a negligible λ are the slowest, and all predict alike.
    sample = data.subset(subset[weight[subset] > 0])
    on_subset = replace(model, solver=subset_solver or model.solver)
    noise = model.lam * np.mean(model.scale) / np.mean(sample.weight)
    if noise < _NEGLIGIBLE_NOISE * squared_error(on_subset.fit(sample.X, sample.y, sample.weight)):
        return

    def error(lam: float) -> tuple[float, Ridge]:
        candidate = replace(model, lam=np.array(lam))
        try:
            fit = candidate.fit(data.X, data.y, weight)
        except SolverError:
            return np.inf, candidate
        record.tick()
        scale = fit.posterior.quadratic(data.y) / rows
        return squared_error(fit), space.with_scale(candidate, scale)

    lowest, best = error(float(model.lam))
    factor = 1 / _LAM_FACTOR if np.isfinite(lowest) else _LAM_FACTOR
    for step in range(_MOST_LAM_STEPS + 1):
        if np.isfinite(lowest):
            record.best(best, lowest, name, rows)
        lam = float(np.clip(best.lam * factor, low, high))
        if step == _MOST_LAM_STEPS or lam == best.lam:
            return
        value, candidate = error(lam)
        # Smaller differences are within the noise of the held-out rows, and the subset's λ suits the error bars better.
        if value < (1 - _WORTHWHILE) * lowest or not np.isfinite(lowest):
            lowest, best = value, candidate
        elif step == 0 and value > (1 + _WORTHWHILE) * lowest:
            factor = _LAM_FACTOR
        else:
            return


def _hold_out(objective: Objective, data: Data, rng: np.random.Generator) -> tuple[Data, np.ndarray]:
    """Validation rows, and training weights that are zero at them, which takes them out without copying X."""
    if isinstance(objective, Holdout):
        return objective.validation, data.weight
    index = objective.rows_to_hold_out(data, min(len(data.X) // 10, _MOST_HELD_OUT), rng)
    weight = np.array(data.weight, np.float32 if data.weight.strides == (0,) else float)
    weight[index] = 0
    return data.subset(index), weight

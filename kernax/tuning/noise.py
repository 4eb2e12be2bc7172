"""Adjusting λ on all the rows, where only fits can be afforded."""

from typing import NamedTuple

import numpy as np

from kernax.model import Fit, Ridge
from kernax.objectives import Objective
from kernax.parameters import parameters, replace
from kernax.solvers import Solver, SolverError
from kernax.solvers.rows import Data
from kernax.tuning.search import Search
from kernax.tuning.space import Space

# Rows held out to judge λ: a tenth, and at most this many.
_MOST_HELD_OUT = 20_000

# λ moves by this factor at a time, at most this many times, and only while that changes the error by this share.
_LAM_FACTOR, _MOST_LAM_STEPS, _WORTHWHILE = 4.0, 4, 0.01

# Noise below this share of the squared error is not worth adjusting.
_NEGLIGIBLE_NOISE = 0.01


class _Trial(NamedTuple):
    """A fit at one λ. `cost` is the logarithm of its error, with the priors; both are infinite if it failed."""

    model: Ridge
    error: float = np.inf
    cost: float = np.inf


def retune_lam(search: Search, objective: Objective, data: Data, subset: np.ndarray, subset_solver: Solver) -> None:
    """Adjust the best model's λ by squared error on held-out rows, fitting to all the others.

    More rows resolve more of the function, so a subset's λ is usually too large. `scale` is then set to its most
    likely value at full size. Nothing changes if the noise is negligible beside the error of a fit to `subset`.
    """
    space, record, model = search.space, search.record, search.record.model
    if space.lam_limits is None or search.max_steps == 0:
        return
    held, weight = objective.hold_out(data, min(int(np.count_nonzero(data.weight)) // 10, _MOST_HELD_OUT), search.rng)
    validation = held.subset(held.weight > 0)
    if len(validation.X) == 0:
        return
    rows, name = int(np.count_nonzero(weight)), f"mean squared error on {len(validation.X):,} held-out rows"

    def squared_error(fit: Fit) -> float:
        residual = validation.y - fit.predict(validation.X)
        return float(np.average(np.mean(residual**2, axis=1), weights=validation.weight))

    # Fits at a negligible λ are the slowest, and all predict alike.
    if len((sample := data.subset(subset[weight[subset] > 0])).X):
        on_subset = replace(model, solver=subset_solver).fit(sample.X, sample.y, sample.weight)
        if model.lam * np.mean(model.scale) / np.mean(sample.weight) < _NEGLIGIBLE_NOISE * squared_error(on_subset):
            return

    def attempt(lam: float) -> _Trial:
        candidate = replace(model, lam=np.array(np.clip(lam, *space.lam_limits)))
        try:
            fit = candidate.fit(data.X, data.y, weight)
        except SolverError:
            return _Trial(candidate)
        record.tick()
        error, candidate = squared_error(fit), space.with_scale(candidate, fit.posterior.quadratic(data.y) / rows)
        ratio = float(np.mean(candidate.scale / model.scale)) if objective.judges_scale else 1.0
        penalty = _penalty(space, candidate, ratio) - _penalty(space, model, 1.0)
        # Moving `scale` by this ratio raises the log likelihood by nt(ratio − 1 − log ratio)/2. Reject the trial if
        # the log prior falls by more.
        if objective.judges_scale and penalty > rows * data.y.shape[1] * (ratio - 1 - np.log(ratio)) / 2 + 1:
            return _Trial(candidate, error)
        return _Trial(candidate, error, np.log(max(error, np.finfo(float).tiny)) + 2 * penalty / len(validation.X))

    best = attempt(float(model.lam))
    if np.isfinite(best.error) and not np.isfinite(best.cost):
        return
    factor = 1 / _LAM_FACTOR if np.isfinite(best.cost) else _LAM_FACTOR
    steps = min(search.max_steps or _MOST_LAM_STEPS, _MOST_LAM_STEPS)
    for step in range(steps + 1):
        if np.isfinite(best.cost):
            record.best(best.model, best.error, name, rows)
        if step == steps or np.clip(best.model.lam * factor, *space.lam_limits) == best.model.lam:
            return
        trial = attempt(best.model.lam * factor)
        # Smaller differences are within the noise of the held-out rows, and the subset's λ suits the error bars better.
        if trial.cost < best.cost - _WORTHWHILE or not np.isfinite(best.error):
            best = trial
        elif step == 0 and trial.cost > best.cost + _WORTHWHILE:
            factor = _LAM_FACTOR
        else:
            return


def _penalty(space: Space, model: Ridge, ratio: float) -> float:
    """−log prior with λ and the amplitudes multiplied by `ratio`, as a new `scale` in effect does.

    It is infinite if that would move a frozen amplitude or cross a bound.
    """
    vector = space.vector(model)
    for leaf in parameters(model):
        if ratio != 1 and (leaf.path == "lam" or leaf.role == "amplitude") and np.any(leaf.value):
            if (slot := space.slot(leaf.path)) is None:
                return np.inf
            vector[slot.span] += np.log(ratio)
    inside = np.all((space.lower <= vector) & (vector <= space.upper))
    return (float(space.penalty(vector)) if any(space.priors) else 0.0) if inside else np.inf

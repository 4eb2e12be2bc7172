"""Tuning past the size at which a whole search can run on every row."""

from itertools import chain, islice

import numpy as np

from kernax.device import TooLargeError
from kernax.model import Ridge
from kernax.objectives import Objective
from kernax.solvers.rows import Data
from kernax.tuning.newton import descend
from kernax.tuning.noise import retune_lam
from kernax.tuning.patches import rows_at_every_scale
from kernax.tuning.search import Search

# A subset's optimum only stands in for the whole's, so its tolerance is wider: the likelihood's, and the others'.
_LIKELIHOOD_TOL_FACTOR, _SUBSET_TOL_FACTOR = 100, 30

# The likelihood is refined on up to this many times the subset's rows, where an evaluation costs eight of its.
_MOST_REFINED = 2

# Steps on all rows: at most this many, and only while one should gain this many nats for each target.
_MOST_REFINING_STEPS, _WORTHWHILE_NATS = 3, 0.003

# In linear time, a last stage has this many times the rows of the one before.
_GROWTH = 12

# Neighbours are found again if the columns' shares in the distances have moved by this much in all.
_NEW_NEIGHBOURS, _MOST_ROUNDS = 0.3, 3


def search_in_stages(
    search: Search, objective: Objective, data: Data, output_shape: tuple[int, ...], limit: int
) -> tuple[bool, str]:
    """Search on `limit` random rows, then use all the rows: for every parameter if that is affordable, or for λ."""
    model, likelihood = search.space.template, objective.is_likelihood
    objective = objective.with_fixed_folds(np.reshape(data.y, (len(data.y), *output_shape)))
    index = rows_at_every_scale(model.kernel, data, limit, search.rng)
    solver = model.solver.on_subset(limit)
    search.tol *= _LIKELIHOOD_TOL_FACTOR if likelihood else _SUBSET_TOL_FACTOR
    name = f"{objective.name} on a random {limit:,} rows"
    outcome = search.run(objective.subset(index), name, data.subset(index), output_shape, solver)
    rows = int(np.count_nonzero(data.weight))
    refined = likelihood and rows <= _MOST_REFINED * limit and _refine(search, objective, data, output_shape)
    if not refined and model.likelihood.is_plain:
        retune_lam(search, objective, data, index, solver)
    return outcome


def search_in_sequence(
    search: Search, objective: Objective, data: Data, output_shape: tuple[int, ...], limit: int
) -> tuple[bool, str]:
    """For a solver of linear time: search on `limit` rows, and go on with every parameter on more, and then on all."""
    model, rows, tol = search.space.template, int(np.count_nonzero(data.weight)), search.tol
    objective = objective.with_fixed_folds(np.reshape(data.y, (len(data.y), *output_shape)))
    search.tol *= _LIKELIHOOD_TOL_FACTOR if objective.is_likelihood else _SUBSET_TOL_FACTOR

    def on(count: int) -> tuple[Objective, str, Data, tuple[int, ...]]:
        index = rows_at_every_scale(model.kernel, data, count, search.rng)
        return objective.subset(index), f"{objective.name} on {len(index):,} rows", data.subset(index), output_shape

    if search.starts != 0:
        search.run(*on(limit), model.solver.on_subset(limit))
        if rows >= _GROWTH**2 * limit / 2:
            search.go_on(*on(rows // _GROWTH))
    search.tol = tol
    for _ in range(_MOST_ROUNDS):
        before = _metric(search.record.model, data)
        outcome = search.go_on(objective, objective.name, data, output_shape)
        if np.abs(_metric(search.record.model, data) - before).sum() <= _NEW_NEIGHBOURS:
            break
    return outcome


def _metric(model: Ridge, data: Data) -> np.ndarray:
    """Each column's share in the distances between rows."""
    shares = model.kernel.metric(data.X.shape[1]) * np.var(data.sample(4096).X, axis=0)
    return shares / (shares.sum() or 1)


def _refine(search: Search, objective: Objective, data: Data, output_shape: tuple[int, ...]) -> bool:
    """Take a few Newton steps on all the rows. False if they would not fit, or have no curvature to make them few."""
    if data.weight.min() == 0:
        data = data.subset(np.flatnonzero(data.weight))
    try:
        evaluator = search.evaluator(objective, data, output_shape)
    except TooLargeError:
        return False
    if not evaluator.curved or not search.space.slots:
        return False
    start = evaluator(search.space.vector(search.record.model))
    if not np.isfinite(start.value):
        return False
    steps = _MOST_REFINING_STEPS if search.max_steps is None else min(search.max_steps, _MOST_REFINING_STEPS)
    for point in chain([start], islice(descend(evaluator, start, _WORTHWHILE_NATS * data.y.size), steps)):
        search.record.best(point.model, point.loss, objective.name, len(data.X))
    return True

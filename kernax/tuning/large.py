"""Tuning past the size at which a whole search can run on every row."""

from itertools import chain, islice

import numpy as np

from kernax.device import TooLargeError, free_memory, on_cpu
from kernax.model import Ridge
from kernax.objectives import MarginalLikelihood, Objective
from kernax.objectives.base import random_rows
from kernax.solvers import Cholesky, Nystrom
from kernax.solvers.problem import Data
from kernax.tuning.newton import descend
from kernax.tuning.noise import retune_lam
from kernax.tuning.search import Search

# A subset's optimum only stands in for the whole's, so its tolerance is wider: the likelihood's, and the others'.
_LIKELIHOOD_TOL_FACTOR, _SUBSET_TOL_FACTOR = 100, 30

# The likelihood is refined on up to this many times the subset's rows, where an evaluation costs eight of its.
_MOST_REFINED = 2

# Steps on all rows: at most this many, and only while one should gain this many nats for each target.
_MOST_REFINING_STEPS, _WORTHWHILE_NATS = 3, 0.003


def default_max_rows(model: Ridge, columns: int) -> float:
    """The rows at which one evaluation takes a few seconds."""
    budget = 8192 if on_cpu() else 32768
    basis = model.solver.basis_size(model.kernel, columns)
    if _cheaper_than_exact(basis, budget):
        return budget**3 / (8 * basis**2)
    return min(budget, int(np.sqrt(free_memory() / (8 * model.dtype.itemsize))))


def _cheaper_than_exact(basis: float, rows: int) -> bool:
    """A pass over m basis functions costs about 8nm² with its gradient, against n³."""
    return 8 * basis**2 < rows**2


def search_in_stages(
    search: Search, objective: Objective, data: Data, output_shape: tuple[int, ...], limit: int
) -> tuple[bool, str]:
    """Search on `limit` random rows, then use all the rows: for every parameter if that is affordable, or for λ."""
    model, likelihood = search.space.template, isinstance(objective, MarginalLikelihood)
    index = np.sort(random_rows(data, limit, search.rng))
    drawn_centers = model.solver.count if isinstance(model.solver, Nystrom) else None
    solver = Cholesky() if drawn_centers and not _cheaper_than_exact(drawn_centers, limit) else None
    search.tol *= _LIKELIHOOD_TOL_FACTOR if likelihood else _SUBSET_TOL_FACTOR
    name = f"{objective.name} on a random {limit:,} rows"
    outcome = search.run(objective.subset(index), name, data.subset(index), output_shape, solver)
    rows = int(np.count_nonzero(data.weight))
    if not (likelihood and rows <= _MOST_REFINED * limit and _refine(search, objective, data, output_shape)):
        retune_lam(search, objective, data, index, solver)
    return outcome


def _refine(search: Search, objective: Objective, data: Data, output_shape: tuple[int, ...]) -> bool:
    """Take a few Newton steps on all the rows. False if they would not fit, or have no curvature to make them few."""
    if data.weight.min() == 0:
        data = data.subset(np.flatnonzero(data.weight))
    try:
        landscape = search.landscape(objective, data, output_shape)
    except TooLargeError:
        return False
    if not landscape.curved or not search.space.slots:
        return False
    start = landscape(search.space.vector(search.record.model))
    if not np.isfinite(start.value):
        return False
    steps = _MOST_REFINING_STEPS if search.max_steps is None else min(search.max_steps, _MOST_REFINING_STEPS)
    for point in chain([start], islice(descend(landscape, start, _WORTHWHILE_NATS * data.y.size), steps)):
        search.record.best(landscape.model(point), point.loss, objective.name, len(data.X))
    return True

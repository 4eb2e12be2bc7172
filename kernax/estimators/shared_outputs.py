"""A y with blanks. Its outputs inform one another, through one tuned kernel and `Correlated`.

The estimator's rows hold each output's mean in place of a blank, and its `blanks_` says where.
"""

from typing import Any

import numpy as np

from kernax.estimators.job import Chosen, Job
from kernax.estimators.member import bent
from kernax.estimators.rows import Rows
from kernax.estimators.trials import Candidate
from kernax.kernels import Correlated
from kernax.likelihoods import Likelihood
from kernax.model.stacked import Stack
from kernax.objectives import MarginalLikelihood
from kernax.parameters import replace
from kernax.precision import entry_point
from kernax.solvers import Auto
from kernax.tuning import LogNormal
from kernax.tuning.local import LeftOut, leave_out

# The most functions that outputs share.
_MOST_RANK = 3

# Without these, an output with few values would be fitted exactly, and given no doubt.
_PRIORS = {"outputs.own": LogNormal(0.1, 2.0), "outputs.noise": LogNormal(1.0, 2.0)}


def filled(y: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """y (n, t) with its blanks filled, and the weights (n,) with 0 for each row of nothing but blanks."""
    shares = weight[:, None] * ~np.isnan(y)
    if not (totals := shares.sum(axis=0)).all():
        raise ValueError(f"y has no value in column {totals.argmin()}, so nothing relates that output to the others.")
    means = np.sum(shares * np.nan_to_num(y), axis=0) / totals
    return np.where(np.isnan(y), means, y), shares.max(axis=1)


def sample(rows: Rows, measured: np.ndarray, most: int, seed: int) -> Rows:
    """Rows with at most so many measurements, and some of every output."""
    if np.count_nonzero(measured) <= most:
        return rows
    rng, each = np.random.default_rng(seed), max(most // measured.shape[1] ** 2, 2)
    return rows.subset(np.unique(np.concatenate([rng.permutation(np.flatnonzero(own))[:each] for own in measured.T])))


def choose(job: Job, likelihood: Likelihood) -> list[Chosen]:
    """One model, tuned as the user's options say."""
    outputs = Correlated(min(job.rows.y.shape[1] - 1, _MOST_RANK))
    start = Candidate.of(job.design(1.0), likelihood, job.trials.rows.y, 1.0, _PRIORS)
    start = start._replace(model=replace(start.model, outputs=outputs))
    return [Chosen(job.tune_as_told(start, MarginalLikelihood()))]


@entry_point
def left_out(estimator: Any, model: Any, bend: Any) -> LeftOut:
    """Each sampled row as a new one, with none of its outputs known. A blank is predicted as its filling."""
    y = estimator._training_targets(rows := estimator.sample_, model.likelihood)
    stack: Any = Stack.of(replace(model, solver=Auto()), bent(bend, rows.X), y, rows.weight, None)
    model, groups = replace(stack.model, solver=Auto()), np.arange(len(y)) if rows.groups is None else rows.groups
    found = leave_out(model, stack.data, groups[stack.points], None)
    channels, measured = model.likelihood.channels, ~np.isnan(y)
    tables = np.zeros((3, *y.shape))
    tables[:, measured] = [part.ravel() for part in found]
    mean, fitted = np.where(
        measured, tables[::2] * channels.unit + channels.level, estimator._model_targets(rows.y, model.likelihood)
    )
    return LeftOut(mean, tables[1] * channels.unit**2, fitted)

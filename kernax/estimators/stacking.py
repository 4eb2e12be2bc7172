"""Weights for averaging models, from their held-out errors.

Each is the mean of the best weights over Bayesian bootstraps of the rows, so a narrow win earns only a larger share.
"""

import numpy as np
from scipy.optimize import nnls

_BOOTSTRAPS = 40

# A row that every model misses by this many typical errors counts for no more than one that they miss by that much.
_WILD = 5.0

# A model is dropped if the average then moves by less than this share of its error.
_NEEDLESS = 0.06

# The least share in the quantiles or the probabilities that is worth a model's time.
_LEAST_SHARE = 0.1

_NEARLY_SURE = 0.9

# The nats of log loss by which a model must harm the average to be dropped from it.
_HARMFUL = 1.0


def _bootstraps(weight: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).exponential(size=(_BOOTSTRAPS, len(weight))) * weight


def tempered(errors: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The rows' weights (n,), lowered where all the errors (n, k) are wild: which is least there is mere luck."""
    least, most = np.min(errors**2, axis=1), np.inf
    for _ in range(8):
        most = _WILD**2 * np.average(np.minimum(least, most), weights=weight)
    return weight * np.divide(most, least, out=np.ones(len(least)), where=least > most)


def by_squared_error(errors: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Shares (k,) that make the average of the errors (n, k) small."""
    errors = errors / (np.sqrt(np.min(weight @ errors**2)) or 1)
    # With a row of ones, non-negative least squares gives the minimum over the simplex, up to a factor.
    target, ones = np.append(np.zeros(len(errors)), 1), np.ones(errors.shape[1])
    draws = [
        nnls(np.vstack([errors * np.sqrt(w)[:, None], ones]), target, maxiter=1000)[0] for w in _bootstraps(weight)
    ]
    shares = np.mean([draw / draw.sum() for draw in draws], axis=0)
    average = errors @ shares
    for index in np.argsort(shares)[:-1]:
        fewer = _without(shares, index)
        if weight @ (errors @ fewer - average) ** 2 <= _NEEDLESS**2 * (weight @ average**2):
            shares = fewer
    return shares


def by_loss(losses: np.ndarray, weight: np.ndarray, in_use: np.ndarray) -> np.ndarray:
    """Shares (k,): each model's chance of having the least of these losses (n, k).

    Only those already `in_use` take part, unless it is nearly sure that another is better.
    """
    totals = _bootstraps(weight) @ losses
    if np.mean(in_use[totals.argmin(axis=1)]) > 1 - _NEARLY_SURE:
        totals = np.where(in_use, totals, np.inf)
    return _pruned(np.bincount(totals.argmin(axis=1), minlength=losses.shape[1]))


def by_log_loss(chances: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Shares (k,) that make the average of the chances (n, k) that were given to the true classes large, by EM."""
    weights, shares = _bootstraps(weight), np.ones((_BOOTSTRAPS, chances.shape[1]))
    chances = np.maximum(chances, np.finfo(float).eps)
    for _ in range(100):
        shares *= (weights / (shares @ chances.T)) @ chances / weights.sum(axis=1, keepdims=True)
    # EM is slow to take a share to 0.
    average = _pruned(shares.sum(axis=0))
    for index in np.argsort(average)[:-1]:
        fewer = _without(average, index)
        average = fewer if weight @ np.log(chances @ fewer / (chances @ average)) > _HARMFUL else average
    return average


def _without(shares: np.ndarray, index: int) -> np.ndarray:
    return np.where(np.arange(len(shares)) == index, 0, shares) / (1 - shares[index])


def _pruned(shares: np.ndarray) -> np.ndarray:
    kept = np.where(shares >= min(_LEAST_SHARE * shares.sum(), shares.max()), shares, 0)
    return kept / kept.sum()

"""Turning class scores into calibrated probabilities."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

# Weak normal priors, which keep few or separable rows from giving certainty: the sharpness's median, the width on its
# logarithm, and the width on each offset.
_TYPICAL_SHARPNESS, _SHARPNESS_SIGMA, _OFFSET_SIGMA = 4.0, 1.0, 1.0


def fit_softmax(scores: np.ndarray, counts: np.ndarray) -> tuple[float, np.ndarray]:
    """The sharpness a > 0 and offsets b (k,) for which softmax(a · scores + b) best predicts the classes.

    Args:
        scores: (n, k), each row's from a fit that did not see it.
        counts: (n, k), the weight of each class at each row.
    """
    totals = counts.sum(axis=1, keepdims=True)
    centre = np.append(np.log(_TYPICAL_SHARPNESS), np.zeros(scores.shape[1]))
    precision = np.append(_SHARPNESS_SIGMA, np.full(scores.shape[1], _OFFSET_SIGMA)) ** -2

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        sharpened = np.exp(vector[0]) * scores
        log_p = log_softmax(sharpened + vector[1:], axis=1)
        slope, pull = totals * np.exp(log_p) - counts, precision * (vector - centre)
        value = pull @ (vector - centre) / 2 - np.sum(counts * log_p)
        return value, np.append(np.sum(slope * sharpened), slope.sum(axis=0)) + pull

    bounds = [(-20, 20)] + [(None, None)] * scores.shape[1]
    best = minimize(loss, centre, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-12}).x
    return float(np.exp(best[0])), best[1:]

"""Turning class scores into calibrated probabilities."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

# Weak normal priors keep few or separable rows from giving certainty: their widths on the sharpness's logarithm, and on
# each offset.
_SHARPNESS_SIGMA, _OFFSET_SIGMA = 1.0, 1.0


class Softmax(NamedTuple):
    """p = softmax(sharpness · scores + offsets)."""

    sharpness: float
    offsets: np.ndarray

    def logits(self, scores: np.ndarray) -> np.ndarray:
        """(m, k), from scores (m, k)."""
        return self.sharpness * scores + self.offsets

    def log_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Likewise."""
        return log_softmax(self.logits(scores), axis=1)


def fit_softmax(scores: np.ndarray, counts: np.ndarray, typical: float, trust: float = 1.0) -> Softmax:
    """The calibration that best predicts the classes, under priors about a `typical` sharpness that `trust` tightens.

    Args:
        scores: (n, k), each row's from a fit that did not see it.
        counts: (n, k), the weight of each class at each row.
    """
    totals = counts.sum(axis=1, keepdims=True)
    centre = np.append(np.log(typical), np.zeros(scores.shape[1]))
    precision = trust * np.append(_SHARPNESS_SIGMA, np.full(scores.shape[1], _OFFSET_SIGMA)) ** -2

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        sharpened = np.exp(vector[0]) * scores
        log_p = log_softmax(sharpened + vector[1:], axis=1)
        slope, pull = totals * np.exp(log_p) - counts, precision * (vector - centre)
        value = pull @ (vector - centre) / 2 - np.sum(counts * log_p)
        return value, np.append(np.sum(slope * sharpened), slope.sum(axis=0)) + pull

    bounds = [(-20, 20)] + [(None, None)] * scores.shape[1]
    best = minimize(loss, centre, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-12}).x
    return Softmax(float(np.exp(best[0])), best[1:])

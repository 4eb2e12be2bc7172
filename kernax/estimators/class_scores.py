"""Each class's score under a model, at new rows and at rows that are held out. A row's y is its classes' shares."""

import numpy as np

from kernax.estimators.rows import Rows
from kernax.likelihoods import Likelihood
from kernax.likelihoods.quadrature import Latent, by_chunks
from kernax.model import Ridge
from kernax.tuning.local import LeftOut


def per_class(outputs: np.ndarray, classes: int) -> np.ndarray:
    """(m, k), where two classes have the second's alone."""
    return np.hstack([1 - outputs, outputs]) if classes == 2 else outputs


def scores(likelihood: Likelihood, latent: Latent, classes: int) -> np.ndarray:
    """(m, k): the fitted indicators under least squares, and otherwise the log probabilities."""
    if likelihood.is_plain:
        return per_class(np.asarray(latent.mean), classes)
    chances = per_class(
        np.asarray(by_chunks(lambda f: likelihood.moments(f)[0], likelihood.chunk_rows(), latent)), classes
    )
    return np.log(np.maximum(chances, 1e-15))


def held_out_scores(
    model: Ridge, rows: Rows, left_out: LeftOut | None, classes: int, one: float, separate: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Scores (h, k) for observations that were left out, and each one's weight under its class (h, k).

    An observation has the weight `one`. Classes that differ at one x are separate observations, so one leaves and the
    others stay. Rows that agree leave together, unless they are known to be `separate` too.
    """
    shares, likelihood = per_class(rows.y, classes), model.likelihood
    if left_out is None:
        return shares[:0], shares[:0]
    row, label = np.nonzero(shares > 1e-12)
    own, share, weight = np.eye(classes)[label], shares[row, label], rows.weight[row]
    one_by_one = ((share < 1 - 1e-12) | separate) & (rows.groups is None)
    leaving = np.where(one_by_one, np.minimum(share * weight, one), weight)
    mean, variance, fitted = (part[row] for part in left_out)
    # The fit, less the site of the observation that leaves.
    observed = own[:, int(classes == 2) :]
    gradient, curvature = (observed - fitted, 1.0) if likelihood.is_plain else likelihood.slopes(observed, fitted)[:2]
    variance = variance[:, None] / (1 + variance[:, None] * (weight - leaving)[:, None] * curvature / model.lam)
    partly = (leaving < weight * (1 - 1e-9))[:, None]
    mean = np.where(partly, fitted - variance * leaving[:, None] * gradient / model.lam, mean)
    latent = model.latent(rows.X[row], np.ones(len(row)), mean, variance[:, 0])
    return scores(likelihood, latent, classes), own * (share * weight)[:, None]

"""Matching the model's size to y's: when `scale` is tuned, and when no size can be resolved."""

import numpy as np

from kernax.model import Ridge
from kernax.objectives import Objective
from kernax.objectives.base import random_rows
from kernax.solvers.problem import least_noise
from kernax.solvers.rows import Data

# Where rounding holds the noise's variance above this share of y's, the model is not to be trusted.
_MOST_ROUNDING = 1e-4

# If y's level is the cause, it is an error from the first share on. From the second, tuning may settle on pure noise
# without ever reaching λ's floor.
_REFUSED_ROUNDING, _HOPELESS_ROUNDING = 1e-3, 0.1


def _has_amplitude(model: Ridge, data: Data) -> bool:
    return model.kernel.has_amplitude(np.asarray(data.sample(16).X, float))


def idle_parameters(model: Ridge, data: Data) -> list[str]:
    """Without a noise, `scale` has no part, and λ only does what an amplitude would."""
    return [] if model.likelihood.has_noise else ["scale", *["lam"] * _has_amplitude(model, data)]


def frees_scale(model: Ridge, objective: Objective, data: Data, lam_is_free: bool) -> tuple[bool, bool]:
    """Whether `scale` is a parameter under the objective, and in the races on the likelihood."""
    needed = model.scale.size > 1 or not _has_amplitude(model, data)
    # A user's function may or may not look at `scale`. If it does not, nothing moves it.
    if objective.takes_subsets and not objective.judges_scale:
        return False, needed
    # A frozen λ states the noise, which `scale` would multiply.
    free = needed and bool(lam_is_free or model.lam == 0)
    return free, free


def rounding_hides_noise(model: Ridge, data: Data, floored: bool) -> bool:
    """Whether a tuned model's λ is at a floor that is far from negligible. It raises if y's level is the cause."""
    _, y, weight = model.working(data.subset(random_rows(data, 4096, np.random.default_rng(0))))
    variance, level = (y.astype(float) - y[0]).var(axis=0).mean(), np.mean(y.mean(axis=0, dtype=float) ** 2)
    allowed = (_REFUSED_ROUNDING if floored else _HOPELESS_ROUNDING) * variance
    has_features = np.isfinite(model.kernel.feature_count(data.X.shape[1]))
    if model.trend == "zero" and (floored or not has_features) and 0 < allowed < least_noise(np.dtype(float)) * level:
        raise ValueError(
            f"y lies {np.sqrt(level / variance):.2g} standard deviations from 0, and a kernel that large hides the "
            'noise in its rounding. Use Ridge(..., mean="constant").'
        )
    return floored and bool(0 < _MOST_ROUNDING * variance < model.lam * model.scale.mean() / np.median(weight))

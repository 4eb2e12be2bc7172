"""The objectives at many λ, from one eigendecomposition."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax.arrays import Array, dot, transforming
from kernax.checks import as_numbers
from kernax.model import Ridge
from kernax.objectives.cross_validation import generalise
from kernax.objectives.likelihood import negative_log_likelihood
from kernax.objectives.scoring import weighted_mean
from kernax.parameters import replace
from kernax.precision import entry_point, to_numpy
from kernax.solvers import Eigen, SolverError
from kernax.solvers.base import NOT_FINITE, HeldOut
from kernax.solvers.dual.detrending import detrend, scaled
from kernax.solvers.eigen import EigenFactor
from kernax.solvers.folds import fold_covariances
from kernax.solvers.problem import Problem

_DEFAULT_COUNT = 64

# Columns per product with the eigenvectors: enough to run at full speed, and few enough to bound the memory.
_BATCH_COLUMNS = 512


class LamPath(NamedTuple):
    """The losses along a path of λ. Each is (L,) for y (n,), and (L, t) for y (n, t).

    A loss is infinite where it is undefined, as where K + λI is singular to working precision.

    Attributes:
        lams: (L,), in the order given.
        leave_one_out: The mean squared error of `LeaveOneOut`, which is its mean over the outputs.
        gcv: The same for `GCV`.
        likelihood: The loss −log p(y) of `MarginalLikelihood`, which is its sum over the outputs.
        degrees_of_freedom: (L,), the trace of the matrix that maps y to its fit. A fitted mean counts.
    """

    lams: np.ndarray
    leave_one_out: np.ndarray
    gcv: np.ndarray
    likelihood: np.ndarray
    degrees_of_freedom: np.ndarray

    @property
    def best_lam(self) -> Any:
        """The λ of least leave-one-out error: a number for y (n,), and (t,) for y (n, t)."""
        return self.lams[np.argmin(self.leave_one_out, axis=0)]


@entry_point
def lam_path(model: Ridge, X: Any, y: Any, lams: Any = None, sample_weight: Any = None) -> LamPath:
    """Leave-one-out error, GCV, likelihood and degrees of freedom at every λ, for the price of one `Eigen` fit.

    With K = V diag(e) Vᵀ, (K + λI)⁻¹ = V diag(1 / (e + λ)) Vᵀ, so each further λ costs O(n²) per output.

    Args:
        model: Gives the kernel, mean, scale and dtype. Its `lam` and `solver` are not used: the path is exact.
        X: (n, d).
        y: (n,) or (n, t).
        lams: (L,), each at least 0. By default, 64 values from near K's rounding to ten times its largest eigenvalue.
        sample_weight: A number or (n,).

    Examples:
        >>> import kernax as kx
        >>> path = kx.lam_path(kx.Ridge(kx.RBF()), [0.0, 0.0], [2.0, 2.0], lams=[1.0, 3.0])
        >>> path.leave_one_out.round(6), float(path.best_lam)
        (array([1.  , 2.25]), 1.0)
    """
    if transforming():
        raise ValueError("lam_path takes concrete arrays. Under jit, grad or vmap, call the objectives themselves.")
    if not model.likelihood.is_plain:
        raise ValueError(f"lam_path is for Gaussian noise. Under {type(model.likelihood).__name__}, use tune.")
    lams = None if lams is None else _as_lams(lams)
    model, data, output_shape = model.observing(X, y, sample_weight)
    problem = Eigen().lay_out(replace(model, solver=Eigen()).plan(data, "held_out")[1], "held_out", host=False)
    factor, Y, H = _decompose(problem)
    values = np.asarray(factor.values)
    if not np.isfinite(values).all():
        raise SolverError(NOT_FINITE)
    lams = _default_lams(values) if lams is None else lams
    batch = max(1, _BATCH_COLUMNS // (Y.shape[1] + 2 * H.shape[1]))
    *losses, freedom = to_numpy(_along(factor, Y, H, problem.data.weight, model.scale, lams, batch))
    losses = [np.where(np.isfinite(loss), loss, np.inf).reshape(len(lams), *output_shape) for loss in losses]
    if np.isinf(losses[0]).all(axis=0).any():
        raise SolverError(
            "The leave-one-out error is undefined at every λ: K + λI is singular to working precision, or there are "
            "too few rows to fit the mean. Give larger lams."
        )
    return LamPath(lams, losses[0], losses[1], losses[2], np.array(freedom))


def _as_lams(lams: Any) -> np.ndarray:
    values = np.array(as_numbers(lams, "lams"), np.float64, ndmin=1)
    if values.ndim != 1 or values.size == 0 or values.min() < 0:
        raise ValueError(f"lams must be one or more numbers, each at least 0, got {values}.")
    return values


def _default_lams(values: np.ndarray) -> np.ndarray:
    largest, eps = float(np.abs(values).max()) or 1.0, float(np.finfo(values.dtype).eps)
    return largest * np.geomspace(max(10 * len(values) * eps, eps**0.7), 10, _DEFAULT_COUNT)


@jax.jit
def _decompose(problem: Problem) -> tuple[EigenFactor, Array, Array]:
    system, Y, H = scaled(problem)
    return Eigen().factorise(system), Y, H


@partial(jax.jit, static_argnums=6)
def _along(factor: EigenFactor, Y: Array, H: Array, weight: Array, scale: Array, lams: Array, batch: int) -> tuple:
    # Batching over λ turns each product of the eigenvectors with a vector into one with a matrix.
    squares = factor.vectors**2

    def at(lam: Array) -> tuple:
        return _losses(replace(factor, lam=lam), squares, Y, H, weight.astype(Y.dtype), scale)

    return lax.map(at, lams.astype(Y.dtype), batch_size=batch)


def _losses(factor: EigenFactor, squares: Array, Y: Array, H: Array, weight: Array, scale: Array) -> tuple:
    active, unexplained = weight > 0, factor.unexplained(H)
    used = jnp.where(active, weight, 1)
    fitted = detrend(Y, H, factor.solve(jnp.hstack([Y, H])), unexplained)
    basis, left = fitted.solved_basis, dot(fitted.solved_basis, fitted.inverse_gram)
    variance = fold_covariances(None, dot(squares, factor.inverse_values), left, basis, active)
    held_out = HeldOut(fitted.alpha * (variance / jnp.sqrt(used))[:, None], variance / used)
    quadratic = jnp.sum((Y - dot(H, fitted.beta)) * fitted.alpha, axis=0)
    losses = (
        weighted_mean(held_out.residual**2, weight),
        weighted_mean(generalise(held_out, weight).residual ** 2, weight),
        negative_log_likelihood(quadratic, factor.logdet() - jnp.sum(jnp.log(used)), jnp.sum(active), scale),
    )
    # The fit is K B⁺ y, plus the trend's fit to what that leaves: (I − K B⁺) H G⁻¹ (B⁺H)ᵀ y.
    left_over = factor.lam * basis + factor.cutoff * unexplained
    freedom = jnp.sum(factor.values * factor.inverse_values, where=factor.counted)
    freedom += jnp.sum(dot(left_over, fitted.inverse_gram) * (basis + unexplained))
    return *(jnp.where(factor.invertible(), loss, jnp.inf) for loss in losses), freedom

"""Cross-validation of a fit in feature space, with no refits.

If UUᵀ maps y to its fit, the residuals of fold f under a fit to the other folds are (I − U[f] U[f]ᵀ)⁻¹ r[f].
"""

import jax
import jax.numpy as jnp

from kernax.device import require_memory
from kernax.precision import Array, dot, full_precision
from kernax.solvers.base import Folds
from kernax.solvers.folds import gather, scatter


def fold_memory(folds: tuple[Array, ...], width: int) -> None:
    """Refuse folds whose rows of U, with their derivatives, would not fit."""
    rows = sum(index.size for index in folds)
    remedy = "Use LeaveOneOut or Holdout, which stream the rows."
    require_memory(6 * 8 * rows * width, f"KFold on {rows:,} rows and {width:,} features", remedy)


def leave_folds_out(folds: Folds, influence: Array, residual: Array) -> tuple[Array, Array]:
    """The held-out residuals (N, t), and the diagonal (N,) of each (I − U[f] U[f]ᵀ)⁻¹.

    `influence` is U (N, M), or for leave-one-out only the diagonal of UUᵀ.
    """
    if folds is None:
        return residual / (1 - influence)[:, None], 1 / (1 - influence)
    held_out, inflation = jnp.zeros_like(residual), jnp.ones_like(residual[:, 0])
    for index in folds:
        values, diagonal = jax.vmap(_leave_out)(gather(influence, index), gather(residual, index))
        held_out, inflation = scatter(held_out, index, values), scatter(inflation, index, diagonal)
    return held_out, inflation


def _leave_out(U: Array, residual: Array) -> tuple[Array, Array]:
    # (I − UUᵀ)⁻¹ = I + (I − UUᵀ)⁻¹UUᵀ = I + U (I − UᵀU)⁻¹Uᵀ, so only the smaller of the two is inverted.
    def solve(short: Array) -> Array:
        with full_precision():
            return jnp.linalg.solve(jnp.eye(len(short), dtype=U.dtype) - dot(short, short.T), short)

    gain = solve(U) if len(U) <= U.shape[1] else solve(U.T).T
    return residual + dot(gain, dot(U.T, residual)), 1 + jnp.sum(gain * U, axis=1)

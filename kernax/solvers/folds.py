"""Cross-validation with no refits.

From the n × n system: with P = B⁻¹ less the trend's share and α = Py, the residuals of fold f under a fit to the other
folds are P[f, f]⁻¹ α[f], and P[f, f]⁻¹ is their covariance.

From features: if UUᵀ maps y to its fit, those residuals are (I − U[f] U[f]ᵀ)⁻¹ r[f].
"""

from typing import Any

import jax
import jax.numpy as jnp

from kernax.device import require_memory
from kernax.precision import Array, dot, full_precision
from kernax.solvers.base import Folds


def gather(array: Array, index: Array) -> Array:
    """array[index], with zeros where the index is -1."""
    return array.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def scatter(array: Array, index: Array, values: Array) -> Array:
    """array[index] = values, skipping where the index is -1."""
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)


def fold_blocks(folds: Folds, matrix: Array) -> Any:
    """matrix[f, f] for every fold; the diagonal for leave-one-out."""
    if folds is None:
        return jnp.diagonal(matrix)
    return tuple(gather(matrix, (index[:, :, None], index[:, None, :])) for index in folds)


def times_blocks(folds: Folds, symmetric: Array, blocks: Any) -> Array:
    """symmetric · D, where D is the symmetric part of the block-diagonal matrix of `blocks`."""
    if folds is None:
        return symmetric * blocks
    product = jnp.zeros_like(symmetric)
    for index, block in zip(folds, blocks, strict=True):
        product = scatter(product, index, dot((block + block.mT) / 2, gather(symmetric, index)))
    return product.T


def solve_folds(
    folds: Folds, blocks: Any, left: Array, right: Array, alpha: Array, active: Array
) -> tuple[Array, Array]:
    """Residuals (N, t) and variances (N,), where P[f, f] = blocks[f] − left[f] · right[f]ᵀ."""
    # Where a fold alone determines part of the trend, P[f, f] cancels to rounding, and the result is NaN.
    rounding = jnp.finfo(alpha.dtype).eps ** 0.6 if left.shape[1] else 0
    if folds is None:
        precision = blocks - jnp.sum(left * right, axis=1)
        precision = jnp.where(jnp.abs(precision) > rounding * jnp.abs(blocks), precision, jnp.nan)
        variance = 1 / jnp.where(active, precision, 1)
        return alpha * variance[:, None], variance
    residual, variance = jnp.zeros_like(alpha), jnp.ones_like(alpha[:, 0])
    for index, block in zip(folds, blocks, strict=True):
        used = gather(active, index)
        before = jnp.where(used, jnp.diagonal(block, axis1=1, axis2=2), 0)
        block = block - dot(gather(left, index), gather(right, index).mT)
        block = jnp.where(used[:, :, None] & used[:, None, :], block, jnp.eye(index.shape[1], dtype=block.dtype))
        with full_precision():
            covariance = jnp.linalg.inv(block)
        cancelled = rounding * jnp.abs(jnp.diagonal(covariance, axis1=1, axis2=2) * before) > 1
        covariance = jnp.where(cancelled[:, :, None], jnp.nan, covariance)
        residual = scatter(residual, index, dot(covariance, gather(alpha, index)))
        variance = scatter(variance, index, jnp.diagonal(covariance, axis1=1, axis2=2))
    return residual, variance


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

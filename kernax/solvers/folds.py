"""Block-diagonal matrices over the folds of cross-validation, which give held-out residuals with no refits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, dot, inverse, is_jax, xp
from kernax.device import require_memory
from kernax.precision import full_precision
from kernax.solvers.base import Folds


def gather(array: Array, index: Any) -> Array:
    """array[index], with zeros where the index is -1."""
    if is_jax(array):
        return jnp.asarray(array).at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    values = array[index]
    values[(index[0] < 0) | (index[1] < 0) if isinstance(index, tuple) else index < 0] = 0
    return values


def scatter(array: Array, index: Array, values: Array) -> Array:
    """array[index] = values, skipping where the index is -1."""
    if is_jax(array):
        return jnp.asarray(array).at[index].set(values, mode="drop", wrap_negative_indices=False)
    array[index[index >= 0]] = values[index >= 0]
    return array


def fold_blocks(folds: Folds, matrix: Array) -> Any:
    """matrix[f, f] for every fold; the diagonal for leave-one-out."""
    if folds is None:
        return xp.diagonal(matrix)
    return tuple(gather(matrix, (index[:, :, None], index[:, None, :])) for index in folds)


def times_blocks(folds: Folds, blocks: Any, columns: Array, symmetric: bool = False) -> Array:
    """D · columns, for the block-diagonal D of `blocks`. For a `symmetric` matrix of columns, its transpose."""
    if folds is None:
        return columns * (blocks if symmetric else blocks[:, None])
    product: Array = xp.zeros_like(columns)
    for index, block in zip(folds, blocks, strict=True):
        product = scatter(product, index, dot(block, gather(columns, index)))
    return product.T.copy() if symmetric else product


def block_diagonal(folds: Folds, blocks: Any, rows: int) -> Array:
    """The diagonal of that D, and 1 in rows of no fold."""
    if folds is None:
        return blocks
    diagonal: Array = xp.ones(rows, blocks[0].dtype)
    for index, block in zip(folds, blocks, strict=True):
        diagonal = scatter(diagonal, index, xp.diagonal(block, axis1=1, axis2=2))
    return diagonal


def fold_covariances(folds: Folds, blocks: Any, left: Array, right: Array, active: Array) -> Any:
    """Each P[f, f]⁻¹, where P[f, f] = blocks[f] − left[f] · right[f]ᵀ."""
    # Where a fold alone determines part of the trend, P[f, f] cancels to rounding, and the result is NaN.
    rounding = xp.finfo(left.dtype).eps ** 0.6 if left.shape[1] else 0
    if folds is None:
        precision = blocks - xp.sum(left * right, axis=1)
        return 1 / xp.where(active, xp.where(xp.abs(precision) > rounding * xp.abs(blocks), precision, np.nan), 1)

    def invert(index: Array, block: Array) -> Array:
        used = gather(active, index)
        before = xp.where(used, xp.diagonal(block, axis1=1, axis2=2), 0)
        block = block - dot(gather(left, index), gather(right, index).mT)
        covariance = inverse(
            xp.where(used[:, :, None] & used[:, None, :], block, xp.eye(len(index.T), dtype=left.dtype))
        )
        cancelled = rounding * xp.abs(xp.diagonal(covariance, axis1=1, axis2=2) * before) > 1
        return xp.where(cancelled[:, :, None], np.nan, covariance)

    return tuple(map(invert, folds, blocks, strict=True))


def block_cotangents(folds: Folds, covariances: Any, residual: Array, d_alpha: Array, d_variance: Array) -> Any:
    """The cotangent of each P[f, f] = C⁻¹: −(ᾱrᵀ + rᾱᵀ)/2 − C diag(v̄) C, given those of α and of the variances."""
    if folds is None:
        return -xp.sum(d_alpha * residual, axis=1) - covariances**2 * d_variance

    def cotangent(index: Array, covariance: Array) -> Array:
        cross = dot(gather(d_alpha, index), gather(residual, index).mT)
        return -(cross + cross.mT) / 2 - dot(covariance * gather(d_variance, index)[:, None], covariance)

    return tuple(map(cotangent, folds, covariances, strict=True))


def fold_memory(folds: tuple[Array, ...], width: int, besides: float) -> None:
    """Refuse folds whose rows of U, with their derivatives, would not fit `besides` so many bytes."""
    rows = sum(index.size for index in folds)
    remedy = "Use LeaveOneOut or Holdout, which stream the rows."
    require_memory(besides + 6 * 8 * rows * width, f"KFold on {rows:,} rows and {width:,} features", remedy)


def leave_folds_out(folds: Folds, influence: Array, residual: Array) -> tuple[Array, Array]:
    """The held-out residuals (N, t), and the diagonal (N,) of each (I − U[f] U[f]ᵀ)⁻¹.

    UUᵀ maps y to its fit, so the residuals are (I − U[f] U[f]ᵀ)⁻¹ r[f]. `influence` is U (N, M),
    or for leave-one-out only the diagonal of UUᵀ.
    """
    if folds is None:
        return residual / (1 - influence)[:, None], 1 / (1 - influence)
    held_out: Array = jnp.zeros_like(residual)
    inflation: Array = jnp.ones_like(residual[:, 0])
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

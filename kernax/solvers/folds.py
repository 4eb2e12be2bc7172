"""Cross-validation from the diagonal blocks of an inverse, with no refits.

With P = B⁻¹ less the trend's share and α = Py, the residuals of fold f under a fit to the other folds are
P[f, f]⁻¹ α[f], and P[f, f]⁻¹ is their covariance.
"""

from typing import Any

import jax.numpy as jnp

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

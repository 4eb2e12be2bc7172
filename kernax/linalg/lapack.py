"""Factoring a matrix that is stored whole: by SciPy on concrete arrays, and by JAX on traced ones.

A factor is the upper triangle of U, where the matrix is UᵀU. The other triangle holds anything.
"""

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from kernax.arrays import THREADED_PRODUCT, Array, Index, dot, is_jax, xp
from kernax.linalg.tiles import HOST_TILE, lower_pairs, tiles_of
from kernax.threads import one_thread

# A factorisation waits for its threads many times, and gains from them only past this many rows.
_THREADED_ROWS = 768

# From this many columns, OpenBLAS divides their transpose from the right up to twice as fast.
_MANY_COLUMNS = 128


def least_pivot(rows: Index, dtype: np.dtype) -> Array | float:
    """A squared pivot below this share of its diagonal entry is rounding, not signal."""
    return 16 * float(np.finfo(dtype).eps) * rows**0.5


def upper_root(matrix: Array) -> Array:
    """U, which takes over a concrete matrix's memory. Its diagonal is NaN unless the matrix is positive definite."""
    if is_jax(matrix):
        return lax.linalg.cholesky(jnp.asarray(matrix), symmetrize_input=False).T
    with one_thread.lifted(len(matrix) > _THREADED_ROWS):
        lower, failed = get_lapack_funcs("potrf", (matrix,))(matrix.T, lower=True, overwrite_a=True, clean=False)
    if failed:
        np.fill_diagonal(lower, np.nan)
    return lower.T


def divide(upper: Array, columns: Array, transpose: bool) -> Array:
    """U⁻¹ · columns, or U⁻ᵀ · columns."""
    if is_jax(upper):
        return lax.linalg.triangular_solve(upper, columns, left_side=True, transpose_a=transpose)
    if columns.shape[1] == 1:
        return get_blas_funcs("trsv", (upper,))(upper.T, columns[:, 0], lower=True, trans=not transpose)[:, None]
    trsm = get_blas_funcs("trsm", (upper,))
    with one_thread.lifted(len(upper) * columns.size >= 2 * THREADED_PRODUCT):
        if columns.shape[1] < _MANY_COLUMNS:
            return trsm(1.0, upper.T, columns, lower=True, trans_a=not transpose)
        return trsm(1.0, upper.T, columns.T, side=1, lower=True, trans_a=transpose).T


def invert_root(upper: Array) -> Array:
    """U⁻¹ of a concrete factor."""
    with one_thread.lifted(len(upper) > _THREADED_ROWS):
        return np.triu(get_lapack_funcs("trtri", (upper,))(upper.T, lower=True, overwrite_c=True)[0].T)


def inverse_from_root(upper: Array) -> Array:
    """(UᵀU)⁻¹, which takes over a concrete factor's memory."""
    if is_jax(upper):
        half = divide(upper, jnp.eye(len(upper), dtype=upper.dtype), False)
        return dot(half, half.T)
    with one_thread.lifted(len(upper) > _THREADED_ROWS):
        matrix = get_lapack_funcs("potri", (upper,))(upper.T, lower=True, overwrite_c=True)[0].T
    tile = tiles_of(matrix, HOST_TILE)
    for i, j in lower_pairs(-(-len(matrix) // HOST_TILE)):
        np.copyto(np.asarray(tile(i, j)), tile(j, i).T, where=i != j or np.tri(len(tile(i, i)), dtype=bool))
    return matrix


def eigh(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of a symmetric matrix; NaN if it is not finite."""
    if is_jax(matrix):
        return jnp.linalg.eigh(matrix, symmetrize_input=False)
    if not xp.isfinite(matrix).all():
        return matrix[0] * np.nan, matrix * np.nan
    with one_thread.lifted(len(matrix) > _THREADED_ROWS):
        return scipy.linalg.eigh(matrix.T, overwrite_a=True, check_finite=False, driver="evd")

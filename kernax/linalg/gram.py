"""Gram matrices of wide blocks, and the triangular matrices that whiten them. Products skip the half that is known."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, dot, safe_sqrt, xp
from kernax.engine import on_host
from kernax.linalg import cholesky
from kernax.linalg.lapack import divide, upper_root
from kernax.linalg.tiles import padded_size, tile_size, tiles_of
from kernax.precision import broadcasting, full_precision

# Strips are unrolled, so there are few. With s of them a product does (s + 1) / 2s of the full work.
_STRIP_HEIGHT = 256
_MOST_STRIPS = 8


def _strips(size: int) -> list[tuple[int, int]]:
    count = min(max(size // _STRIP_HEIGHT, 1), _MOST_STRIPS)
    return list(itertools.pairwise([*(size * i // count // 16 * 16 for i in range(count)), size]))


def as_strips(rows: Array) -> list[Array]:
    """A matrix (m, n), cut into strips of whole rows."""
    return [rows[start:stop] for start, stop in _strips(len(rows))]


def whiten(lower: Array, block: Array) -> list[Array]:
    """The strips of lower · blockᵀ, for a lower triangular (m, m) matrix and a block (n, m)."""
    return [dot(lower[start:stop, :stop], block[:, :stop].T) for start, stop in _strips(len(lower))]


def gram_blocks(strips: list[Array]) -> list[list[Array]]:
    """The lower blocks of rows · rowsᵀ, from the strips of `rows`."""
    return [[dot(left, right.T) for right in strips[: i + 1]] for i, left in enumerate(strips)]


def assemble(blocks: list[list[Array]]) -> Array:
    """A symmetric matrix, from its lower blocks."""
    return xp.vstack([xp.hstack(row + [below[i].T for below in blocks[i + 1 :]]) for i, row in enumerate(blocks)])


def inverse_root(matrix: Array) -> Array:
    """L⁻¹, lower triangular, where matrix = LLᵀ. It holds NaN unless the matrix is positive definite."""
    if on_host():
        return divide(upper_root(matrix.copy()), np.eye(len(matrix), dtype=matrix.dtype), True)
    return _inverse_root(matrix)


@jax.custom_jvp
@jax.jit
def _inverse_root(matrix: Array) -> Array:
    rows, whole = len(matrix), padded_size(len(matrix))
    size = tile_size(whole)
    count = whole // size
    padded = jnp.eye(whole, dtype=matrix.dtype).at[:rows, :rows].set(matrix)
    factor, _ = cholesky.factorise(tiles_of(padded, size), count, count, size, matrix.dtype)
    return jnp.tril(cholesky.solve_lower(factor, count, jnp.eye(whole, dtype=matrix.dtype)))[:rows, :rows]


@_inverse_root.defjvp
@broadcasting
def _inverse_root_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # d(L⁻¹) = −X L⁻¹, where X is lower triangular and X + Xᵀ = L⁻¹ dA L⁻ᵀ.
    inverse = _inverse_root(*primals)
    change = dot(dot(inverse, (tangents[0] + tangents[0].T) / 2), inverse.T)
    return inverse, -dot(jnp.tril(change) - jnp.diag(jnp.diagonal(change)) / 2, inverse)


def weighted_triangle(columns: Array, weight: Array) -> Array:
    """R (m, m), where RᵀR is the weighted Gram matrix of (n, m) columns, whose condition number it does not square."""
    short = max(columns.shape[1] - len(columns), 0)
    return join_triangles(columns * safe_sqrt(weight)[:, None], xp.zeros((short, columns.shape[1]), columns.dtype))


def join_triangles(upper: Array, lower: Array) -> Array:
    """The R of two blocks, one above the other."""
    with full_precision():
        return xp.linalg.qr(xp.vstack([upper, lower]), mode="r")

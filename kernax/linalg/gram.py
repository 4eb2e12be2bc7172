"""Gram matrices of wide blocks, and the triangular matrices that whiten them. Products skip the half that is known."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from kernax.linalg import cholesky
from kernax.linalg.tiles import padded_size, tile_size
from kernax.precision import Array, dot

# Strips are unrolled, so there are few. With s of them a product does (s + 1) / 2s of the full work.
_STRIP_HEIGHT = 256
_MOST_STRIPS = 8


def _strips(size: int) -> list[tuple[int, int]]:
    count = min(max(size // _STRIP_HEIGHT, 1), _MOST_STRIPS)
    return list(itertools.pairwise([*(size * i // count // 16 * 16 for i in range(count)), size]))


def whiten(lower: Array, block: Array) -> Array:
    """lower · blockᵀ, (m, n), for a lower triangular (m, m) matrix and a block (n, m)."""
    return jnp.vstack([dot(lower[start:stop, :stop], block[:, :stop].T) for start, stop in _strips(len(lower))])


@jax.custom_jvp
def gram(rows: Array) -> Array:
    """rows · rowsᵀ, (m, m), for rows (m, n)."""
    size = len(rows)
    strips = [dot(rows[start:stop], rows[:stop].T) for start, stop in _strips(size)]
    if len(strips) == 1:
        return strips[0]
    lower = jnp.vstack([jnp.pad(strip, ((0, 0), (0, size - strip.shape[1]))) for strip in strips])
    return jnp.where(jnp.tri(size, dtype=bool), lower, lower.T)


@gram.defjvp
def _gram_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    half = dot(tangents[0], primals[0].T)
    return gram(*primals), half + half.T


@jax.custom_jvp
@jax.jit
def inverse_root(matrix: Array) -> Array:
    """L⁻¹, lower triangular, where matrix = LLᵀ. It holds NaN unless the matrix is positive definite."""
    rows, whole = len(matrix), padded_size(len(matrix))
    size = tile_size(whole)
    count = whole // size
    padded = jnp.eye(whole, dtype=matrix.dtype).at[:rows, :rows].set(matrix)

    def tile(i: Array, j: Array) -> Array:
        return lax.dynamic_slice(padded, (i * size, j * size), (size, size), allow_negative_indices=False)

    tiles, _ = cholesky.factorise(tile, count, count, size, matrix.dtype)
    if count == 1:
        return jnp.tril(tiles[0].T)[:rows, :rows]
    return jnp.tril(cholesky.solve_lower(tiles, count, jnp.eye(whole, dtype=matrix.dtype)))[:rows, :rows]


@inverse_root.defjvp
def _inverse_root_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # d(L⁻¹) = −X L⁻¹, where X is lower triangular and X + Xᵀ = L⁻¹ dA L⁻ᵀ.
    inverse = inverse_root(*primals)
    change = dot(dot(inverse, (tangents[0] + tangents[0].T) / 2), inverse.T)
    return inverse, -dot(jnp.tril(change) - jnp.diag(jnp.diagonal(change)) / 2, inverse)

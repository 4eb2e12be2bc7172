"""Cholesky factorisation, solves and inversion on packed lower tiles.

A factor holds L[i, j] below the diagonal and L[i, i]⁻ᵀ on it, so that all the work is matrix products. Only the
first `count` tile rows are touched; `count` may be traced, so one compiled program serves any subset of the rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from kernax.arrays import Array, Index, dot
from kernax.linalg.tiles import TileFunction, as_columns, as_row_tiles, fold_lower, put, slot, take, transposed

# Multiplying by L[j, j]⁻ᵀ errs by eps · cond(L[j, j]). Past eps^(-1/5), one refinement restores a stable solve.
_REFINE_EXPONENT = -0.2


class Triangular(NamedTuple):
    """A Cholesky factor.

    Attributes:
        tiles: (slots, size, size): L[i, j] below the diagonal, and L[i, i]⁻ᵀ on it.
        roots: (capacity, size, size): each L[i, i]ᵀ, to refine against.
        refinements: 1 if the factor is ill-conditioned, otherwise 0.
    """

    tiles: Array
    roots: Array
    refinements: Array

    def divide(self, rows: Array, inverse: Array, i: Array, transpose: bool = False) -> Array:
        """rows · L[i, i]⁻ᵀ, given that `inverse`; with `transpose`, rows · L[i, i]⁻¹."""

        def times(rows: Array, upper: Array) -> Array:
            return dot(rows, upper.T if transpose else upper)

        def refine(_: Array, solved: Array) -> Array:
            return solved + times(rows - times(solved, take(self.roots, i)), inverse)

        return lax.fori_loop(0, self.refinements, refine, times(rows, inverse))


def factorise(tile: TileFunction, capacity: int, count: Index, size: int, dtype: jnp.dtype) -> tuple[Triangular, Array]:
    """Factor the matrix whose tiles `tile` computes, with room for `capacity` tile rows.

    Returns:
        The factor, and the pivots diag(L) as (capacity · size,). They are NaN if the matrix is not positive definite,
        and 1 past `count` tiles.
    """

    def column(j: Array, state: tuple[Triangular, Array]) -> tuple[Triangular, Array]:
        def reduce(i: Array, tiles: Array) -> Array:
            def subtract(k: Array, block: Array) -> Array:
                return block - dot(take(tiles, slot(i, k)), take(tiles, slot(j, k)).T)

            return put(tiles, slot(i, j), lax.fori_loop(0, j, subtract, tile(i, j)))

        tiles = lax.fori_loop(j, count, reduce, state[0].tiles)
        root, inverse = _root_and_inverse(take(tiles, slot(j, j)))
        pivots = put(state[1], j, jnp.diagonal(root))
        # Errors here reach the tiles to come, so the whole factor's conditioning counts, not this tile's alone.
        ill = jnp.abs(inverse).max() * pivots[0].max() > jnp.finfo(dtype).eps ** _REFINE_EXPONENT
        factor = Triangular(tiles[:0], put(state[0].roots, j, root), jnp.where(ill, 1, state[0].refinements))

        def divide(i: Array, tiles: Array) -> Array:
            return put(tiles, slot(i, j), factor.divide(take(tiles, slot(i, j)), inverse, j))

        return factor._replace(tiles=lax.fori_loop(j + 1, count, divide, put(tiles, slot(j, j), inverse))), pivots

    tiles, roots = (jnp.zeros((slots, size, size), dtype) for slots in (capacity * (capacity + 1) // 2, capacity))
    empty = Triangular(tiles, roots, jnp.zeros((), int)), jnp.ones((capacity, size), dtype)
    factor, pivots = lax.fori_loop(0, count, column, empty)
    return factor, pivots.ravel()


def _root_and_inverse(block: Array) -> tuple[Array, Array]:
    """(Lᵀ, L⁻ᵀ) of one tile."""
    identity = jnp.eye(len(block), dtype=block.dtype)

    def by_library(block: Array) -> tuple[Array, Array]:
        root = lax.linalg.cholesky(jnp.asarray(block))
        return root.T, lax.linalg.triangular_solve(root, identity, left_side=True, lower=True).T

    def by_elimination(block: Array) -> tuple[Array, Array]:
        # After a LAPACK call OpenBLAS's idle threads spin, which slows XLA's products by half on two cores.
        rows = _eliminate(jnp.hstack([block, identity]), 0, (8, 1))
        return jnp.triu(rows[:, : len(block)]), rows[:, len(block) :].T

    return lax.platform_dependent(block, cpu=by_elimination, default=by_library)


def _eliminate(rows: Array, first: Index, heights: tuple[int, ...]) -> Array:
    """Turn rows of [A | I], whose diagonal starts at column `first`, into rows of [Lᵀ | L⁻¹], in nested panels."""
    if not heights:
        return rows / jnp.sqrt(lax.dynamic_slice_in_dim(rows, first, 1, 1, allow_negative_indices=False))
    height = heights[0]

    def panel(index: Array, done: Array) -> Array:
        start = index * height
        above = lax.dynamic_slice_in_dim(done, first + start, height, 1, allow_negative_indices=False)
        pending = lax.dynamic_slice_in_dim(rows, start, height, allow_negative_indices=False)
        finished = _eliminate(pending - dot(transposed(above), done), first + start, heights[1:])
        return lax.dynamic_update_slice_in_dim(done, finished, start, 0, allow_negative_indices=False)

    return lax.fori_loop(0, len(rows) // height, panel, jnp.zeros_like(rows))


def solve_lower(factor: Triangular, count: Index, columns: Array) -> Array:
    """L⁻¹ · columns, for columns of shape (rows, t)."""
    tiles = factor.tiles

    def row(i: Array, solved: Array) -> Array:
        def subtract(k: Array, rest: Array) -> Array:
            return rest - dot(take(solved, k), take(tiles, slot(i, k)).T)

        rest = lax.fori_loop(0, i, subtract, take(solved, i))
        return put(solved, i, factor.divide(rest, take(tiles, slot(i, i)), i))

    return as_columns(lax.fori_loop(0, count, row, as_row_tiles(columns, tiles.shape[1])))


def solve_upper(factor: Triangular, count: Index, columns: Array) -> Array:
    """L⁻ᵀ · columns, for columns of shape (rows, t)."""
    tiles = factor.tiles

    def row(step: Array, solved: Array) -> Array:
        i = count - 1 - step

        def subtract(k: Array, rest: Array) -> Array:
            return rest - dot(take(solved, k), take(tiles, slot(k, i)))

        rest = lax.fori_loop(i + 1, count, subtract, take(solved, i))
        return put(solved, i, factor.divide(rest, take(tiles, slot(i, i)), i, transpose=True))

    return as_columns(lax.fori_loop(0, count, row, as_row_tiles(columns, tiles.shape[1])))


def invert(factor: Triangular, count: Index) -> tuple[TileFunction, Callable[[Array], Array]]:
    """Tiles of (LLᵀ)⁻¹, each computed when asked for, and R ↦ L⁻¹R. Under `jit`, L⁻¹ takes over the factor's memory."""

    def sum_products(tiles: Array, start: Index, stop: Index, left: Callable, right: Callable) -> Array:
        def add(k: Array, total: Array) -> Array:
            return total + dot(take(tiles, left(k)), take(tiles, right(k)).T)

        return lax.fori_loop(start, stop, add, jnp.zeros(tiles.shape[1:], tiles.dtype))

    def invert_tile(row: Array, j: Array, tiles: Array) -> Array:
        # Slot (i, j) turns from L[i, j] into L⁻¹[i, j]ᵀ.
        i = row + 1
        total = sum_products(tiles, j, i, lambda k: slot(k, j), lambda k: slot(i, k))
        return put(tiles, slot(i, j), -dot(total, take(tiles, slot(i, i))))

    inverted = fold_lower(count - 1, invert_tile, factor.tiles)

    def whiten(columns: Array) -> Array:
        parts = as_row_tiles(columns, inverted.shape[1])

        def add(i: Array, j: Array, total: Array) -> Array:
            return put(total, i, take(total, i) + dot(take(parts, j), take(inverted, slot(i, j))))

        return as_columns(fold_lower(count, add, jnp.zeros_like(parts)))

    return lambda i, j: sum_products(inverted, i, count, lambda k: slot(k, i), lambda k: slot(k, j)), whiten

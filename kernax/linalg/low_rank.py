"""A low-rank part of S K S, by randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, arXiv:2207.06503)."""

import jax
import jax.numpy as jnp
from jax import lax

from kernax.arrays import Array, Index, dot
from kernax.linalg import cholesky
from kernax.linalg.system import System
from kernax.linalg.tiles import row_tile, split_rows


def panel_width(rank: int) -> int:
    """How many pivots are drawn at a time. A rank must be a multiple of its width."""
    return 256 if rank >= 1024 else 64


def column_panel(matrix: Array, k: Array, width: int, first_row: Index = 0, height: int | None = None) -> Array:
    """Columns k·width to (k + 1)·width, of all rows or of `height` of them."""
    return lax.dynamic_slice(
        matrix, (first_row, k * width), (height or len(matrix), width), allow_negative_indices=False
    )


def pivoted_cholesky(system: System, rank: int, jitter: Array) -> Array:
    """L of shape (N, rank) with LLᵀ ⪯ S K S. Pivots are drawn in proportion to the variance still unexplained.

    `jitter` is added to the pivots' own matrix, so that repeated rows and kernels of low rank do no harm.
    """
    size, width, dtype = system.size, panel_width(rank), system.dtype
    diagonal = system.root_weight**2 * system.kernel.diagonal(system.X, dtype)
    spread = jax.random.uniform(jax.random.key(0), (rank // width,), dtype)

    def add_panel(panel: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Evenly spaced points on the cumulative variance: a weighted draw that repeats a row only if it must.
        running = jnp.cumsum(jnp.maximum(state[1].ravel(), 0))
        points = (jnp.arange(width, dtype=dtype) + spread[panel]) * (running[-1] / width)
        pivots = jnp.minimum(jnp.searchsorted(running, points), len(running) - 1)
        X_pivot, root_pivot, L_pivot = system.X[pivots], system.root_weight[pivots], state[0][pivots]

        def unexplained(X: Array, root: Array, L: Array, first_row: Index) -> Array:
            def subtract(k: Array, block: Array) -> Array:
                return block - dot(column_panel(L, k, width, first_row, len(X)), column_panel(L_pivot, k, width).T)

            block = root[:, None] * system.kernel.block(X, X_pivot, dtype) * root_pivot
            return lax.fori_loop(0, panel, subtract, block)

        core = unexplained(X_pivot, root_pivot, L_pivot, 0) + jitter * jnp.eye(width, dtype=dtype)
        inverse_root = cholesky.factorise(lambda i, j: core, 1, 1, width, dtype)[0].tiles[0]
        # A panel that rounding made indefinite is left out.
        inverse_root = jnp.where(jnp.all(jnp.isfinite(inverse_root)), inverse_root, 0)

        def extend(i: Array, state: tuple[Array, jax.Array]) -> tuple[Array, Array]:
            L, variance = state
            X, root = row_tile(system.X, i, size), row_tile(system.root_weight, i, size)
            new = dot(unexplained(X, root, L, i * size), inverse_root)
            L = lax.dynamic_update_slice(L, new, (i * size, panel * width), allow_negative_indices=False)
            return L, variance.at[i].add(-jnp.sum(new**2, axis=1))

        return lax.fori_loop(0, system.count.astype(int), extend, state)

    empty = jnp.zeros((len(system.X), rank), dtype), split_rows(diagonal, size)
    return lax.fori_loop(0, rank // width, add_panel, empty)[0]

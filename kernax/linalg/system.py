"""The matrix that every dual solver inverts, computed a tile at a time."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax.arrays import Array, dot, stop_gradient, xp
from kernax.linalg import tiles
from kernax.linalg.slopes import Blocks, row_gradients
from kernax.linalg.tiles import TileFunction, put, row_tile, split_rows, take
from kernax.parameters import Struct, declared, replace


class System(Struct):
    """B = S K S + λI with S = diag(√weight), so that (K + λ / weight)⁻¹ = S B⁻¹ S.

    A row of weight zero, padding included, is a row of the identity and affects nothing.

    Attributes:
        X: (N, d). For XLA it is padded to whole tiles, or is one tile.
        root_weight: (N,). Its dtype is the system's.
    """

    kernel: Blocks
    lam: Array
    X: Array
    root_weight: Array

    @property
    def dtype(self) -> Any:
        return self.root_weight.dtype

    @property
    def size(self) -> int:
        """The side of a tile."""
        return tiles.tile_side(len(self.X))

    @property
    def count(self) -> Array:
        """The tile rows up to the last with any weight. Saying that there can only be 1 lets XLA drop its loops."""
        if len(self.X) == self.size:
            return np.ones((), int)
        return jnp.max(jnp.arange(len(self.X)) * self.active) // self.size + 1

    @property
    def active(self) -> Array:
        return self.root_weight > 0

    @property
    def noise(self) -> Array:
        """The diagonal added to S K S."""
        return xp.where(self.active, self.lam.astype(self.dtype), 1)

    def diagonal(self) -> Array:
        """diag(B)."""
        return self.root_weight**2 * self.kernel.diagonal(self.X, self.dtype) + self.noise

    def kernel_tile(self, i: Array, j: Array) -> Array:
        """Tile (i, j) of S K S."""
        X_i, X_j, root_i, root_j = (row_tile(a, k, self.size) for a in (self.X, self.root_weight) for k in (i, j))
        return root_i[:, None] * self.kernel.block(X_i, X_j, self.dtype) * root_j

    def tile(self, i: Array, j: Array) -> Array:
        """Tile (i, j) of B."""
        on_diagonal = jnp.eye(self.size, dtype=bool) & (i == j)
        return self.kernel_tile(i, j) + jnp.where(on_diagonal, row_tile(self.noise, i, self.size)[:, None], 0)

    def matrix(self) -> Array:
        """B, whole."""
        return tiles.dense(self.tile, len(self.X), self.size, self.dtype)

    def stored(self) -> System:
        """The system as a fit factors it. A rebuilt factor starts here too, so that it is the same to the last bit."""
        system, pairs = stop_gradient(self), tiles.lower_pairs(len(self.X) // self.size)
        if not stores_tiles(self.X):
            return system
        return _StoredSystem(**vars(system), kept=lax.map(lambda pair: system.kernel_tile(*pair), pairs))

    def for_derivatives(self) -> System:
        """This system, told that `derivatives` will follow its factorisation."""
        return self

    def matvec(self, V: Array) -> Array:
        """B · V for V of shape (N, t), from the lower tiles."""
        parts, pairs = tiles.as_row_tiles(V, self.size), tiles.lower_pairs(len(V) // self.size)
        total = add_tile_products(jnp.zeros_like(parts), lambda _, pair: self.kernel_tile(*pair), pairs, parts)
        return tiles.as_columns(total) + self.noise[:, None] * V

    def pull_back(self, cotangent: TileFunction, wanted: System) -> System:
        """The gradient of ⟨C, B⟩ for the symmetric C whose lower tiles `cotangent` gives.

        `wanted` holds True at the leaves to differentiate; the result holds None at the others.
        """
        varied, fixed = eqx.partition(self, wanted)

        def add(i: Array, j: Array, state: tuple) -> tuple:
            block = cotangent(i, j)
            (part,) = jax.vjp(lambda varied: eqx.combine(varied, fixed).kernel_tile(i, j), varied)[1](block)
            total = jax.tree.map(lambda total, part: total + jnp.where(i == j, 1, 2) * part, state[0], part)
            # Tile (i, i) is the last of its row, so its diagonal is the one that stays.
            return total, put(state[1], i, jnp.diagonal(block))

        empty = jax.tree.map(jnp.zeros_like, varied), split_rows(jnp.zeros_like(self.root_weight), self.size)
        total, diagonal = tiles.fold_lower(self.count, add, empty)
        (part,) = jax.vjp(lambda varied: eqx.combine(varied, fixed).noise, varied)[1](diagonal.ravel())
        return jax.tree.map(jnp.add, total, part)

    def derivatives(self, cotangent: TileFunction, v: Array) -> tuple[Array, Array]:
        """∂⟨C, B⟩/∂θ (p,) for C as in `pull_back`, and (∂B/∂θ) · v (N, p). θ: the kernel's declared leaves, then λ."""
        wanted = replace(self, kernel=declared(self.kernel), lam=True, X=False, root_weight=False)
        gradient = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(self.pull_back(cotangent, wanted))])
        X, weighted = (split_rows(array, self.size) for array in (self.X, self.root_weight * v))

        def add(index: Array, total: Array) -> Array:
            i, j = jnp.divmod(index, self.count)
            return put(total, i, take(total, i) + row_gradients(self.kernel, take(X, i), take(X, j), take(weighted, j)))

        total = lax.fori_loop(0, self.count**2, add, jnp.zeros((*weighted.shape, len(gradient) - 1), self.dtype))
        return gradient, jnp.column_stack([self.root_weight[:, None] * lax.collapse(total, 0, 2), self.active * v])


class _StoredSystem(System):
    """A system whose tiles of S K S were computed once, for passes that are not differentiated."""

    kept: Array

    def kernel_tile(self, i: Array, j: Array) -> Array:
        return take(self.kept, tiles.slot(i, j))


def stores_tiles(X: Array) -> bool:
    """Whether a fit keeps K for its residual, where computing it again, in n²d operations, would rival n³/3."""
    return len(X) <= min(2048 + 32 * X.shape[1], 8192)


def add_tile_products(total: Array, tile: Callable[[Array, Array], Array], pairs: Array, parts: Array) -> Array:
    """Add to `total` the products with `parts`, both row tiles, of the lower tiles at `pairs` and of their mirrors.

    `tile(index, pairs[index])` gives each one. Derivatives recompute it instead of storing it.
    """

    @jax.checkpoint
    def add(total: jax.Array, item: tuple[Array, Array]) -> tuple[jax.Array, None]:
        block, (i, j) = tile(*item), item[1]
        # The barrier keeps XLA from transposing the tile instead of the thin results, which takes four times as long.
        down, across = lax.optimization_barrier((dot(block, take(parts, j).T), dot(take(parts, i), block)))
        # One scatter updates in place, where two slice updates make XLA copy the whole total.
        shares = jnp.stack([down.T, jnp.where(i == j, 0, across)]).astype(total.dtype)
        return total.at[item[1]].add(shares, mode="promise_in_bounds", wrap_negative_indices=False), None

    return lax.scan(add, total, (jnp.arange(len(pairs)), pairs))[0] if len(pairs) else total


def outer_tiles(left: Array, right: Array, size: int) -> TileFunction:
    """Tiles of left · rightᵀ, for operands of shape (N, k)."""

    def tile(i: Array, j: Array) -> Array:
        rows, columns = row_tile(left, i, size), row_tile(right, j, size)
        # An outer product written elementwise fuses with its neighbours.
        return rows * columns.T if left.shape[1] == 1 else dot(rows, columns.T)

    return tile

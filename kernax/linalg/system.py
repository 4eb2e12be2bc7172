"""The matrix that every dual solver inverts, computed a tile at a time and never stored whole."""

from collections.abc import Callable
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax.linalg import tiles
from kernax.linalg.tiles import TileFunction, put, row_tile, split_rows, take
from kernax.parameters import DECLARED, Module, parameters
from kernax.precision import Array, dot


class Blocks(Protocol):
    """All that linear algebra needs of a kernel."""

    def block(self, X: Array, Z: Array, dtype: Any) -> Array: ...

    def diagonal(self, X: Array, dtype: Any) -> Array: ...


def _strip_width(Z: Array, X: Array) -> int:
    """Rows of X per block: several tiles if Z has few rows, or so many columns that preparing it for each is costly."""
    size = tiles.tile_size(len(X))
    most = max(size, size * size // len(Z), min(4 * X.shape[1], 2048))
    return max(width for width in range(size, min(most, len(X)) + 1, size) if len(X) % width == 0)


def multiply(kernel: Blocks, Z: Array, X: Array, V: Array, dtype: Any = None) -> Array:
    """k(Z, X) · V for one chunk of rows Z, with X and V padded to whole tiles.

    Tiles are computed in `dtype`, by default V's, and summed in V's.
    """
    size, dtype = _strip_width(Z, X), dtype or V.dtype

    @jax.checkpoint
    def add(total: Array, part: tuple[Array, Array]) -> tuple[Array, None]:
        block, vectors = kernel.block(Z, part[0], dtype), part[1].astype(dtype)
        # For one vector, a sum of products fuses with the kernel's last pass.
        product = jnp.sum(block * vectors.T, axis=1, keepdims=True) if V.shape[1] == 1 else dot(block, vectors)
        return total + product.astype(V.dtype), None

    return lax.scan(add, jnp.zeros((len(Z), V.shape[1]), V.dtype), (split_rows(X, size), split_rows(V, size)))[0]


def cross_strips(kernel: Blocks, Z: Array, X: Array, factors: Array) -> Array:
    """k(Z, X) · diag(factors) as (strips, len(Z), width), for one chunk of rows Z and X padded to whole tiles."""
    width = _strip_width(Z, X)
    strip = jax.checkpoint(lambda part: kernel.block(Z, part[0], factors.dtype) * part[1])
    return lax.map(strip, (split_rows(X, width), split_rows(factors, width)))


def cross_matrix(kernel: Blocks, Z: Array, X: Array, dtype: Any) -> Array:
    """k(Z, X) for one chunk of rows Z, with X padded to whole tiles."""
    return tiles.as_columns(cross_strips(kernel, Z, X, jnp.ones(len(X), dtype))).T


class System(Module):
    """B = S K S + λI with S = diag(√weight), so that (K + λ / weight)⁻¹ = S B⁻¹ S.

    A row of weight zero, padding included, is a row of the identity and affects nothing.

    Attributes:
        X: (N, d), padded to whole tiles.
        root_weight: (N,). Its dtype is the system's.
        rows: Rows from this one on have weight zero, so their tiles may be skipped.
    """

    kernel: Blocks
    lam: Array
    X: Array
    root_weight: Array
    rows: Array

    @property
    def dtype(self) -> Any:
        return self.root_weight.dtype

    @property
    def size(self) -> int:
        """The side of a tile."""
        return tiles.tile_size(len(self.X))

    @property
    def count(self) -> Array:
        """How many tile rows are in use. Where that can only be 1, saying so lets XLA drop the loops over tiles."""
        return np.ones((), int) if len(self.X) == self.size else (self.rows + self.size - 1) // self.size

    @property
    def active(self) -> Array:
        return self.root_weight > 0

    @property
    def noise(self) -> Array:
        """The diagonal added to S K S."""
        return jnp.where(self.active, self.lam.astype(self.dtype), 1)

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

    def matvec(self, V: Array) -> Array:
        """B · V for V of shape (N, t), from the lower tiles."""
        parts, pairs = tiles.as_row_tiles(V, self.size), tiles.lower_pairs(len(V) // self.size)
        total = add_tile_products(jnp.zeros_like(parts), lambda _, pair: self.kernel_tile(*pair), pairs, parts)
        return tiles.as_columns(total) + self.noise[:, None] * V

    def pull_back(self, cotangent: TileFunction, wanted: "System") -> "System":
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

    def sensitivities(self, v: Array) -> tuple[Any, Array]:
        """(∂B/∂θ) · v for each declared leaf θ of the kernel, with a leading axis of N, and for λ."""
        declared = [leaf.domain in DECLARED for leaf in parameters(self.kernel)]
        varied, fixed = eqx.partition(self.kernel, jax.tree.unflatten(jax.tree.structure(self.kernel), declared))
        X, roots, weighted = (split_rows(a, self.size) for a in (self.X, self.root_weight, self.root_weight * v))

        def entry(varied: Blocks, x: Array, root: Array, j: Array) -> Array:
            return (
                jnp.sum(eqx.combine(varied, fixed).block(x[None], take(X, j), self.dtype)[0] * take(weighted, j)) * root
            )

        def add(index: Array, total: Any) -> Any:
            i, j = jnp.divmod(index, self.count)
            rows = jax.vmap(jax.grad(entry), (None, 0, 0, None))(varied, take(X, i), take(roots, i), j)
            return jax.tree.map(lambda total, rows: put(total, i, take(total, i) + rows), total, rows)

        empty = jax.tree.map(lambda leaf: jnp.zeros(roots.shape + leaf.shape, leaf.dtype), varied)
        total = lax.fori_loop(0, self.count**2, add, empty)
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), total), jnp.where(self.active, v, 0)


class StoredSystem(System):
    """A system whose tiles of S K S were computed once, for passes that are not differentiated."""

    stored: Array

    @staticmethod
    def of(system: System) -> "StoredSystem":
        pairs = tiles.lower_pairs(len(system.X) // system.size)
        return StoredSystem(**vars(system), stored=lax.map(lambda pair: system.kernel_tile(*pair), pairs))

    def kernel_tile(self, i: Array, j: Array) -> Array:
        return take(self.stored, tiles.slot(i, j))


def stores_tiles(X: Array) -> bool:
    """Whether a fit keeps K for its residual, where computing it again, in n²d operations, would rival n³/3."""
    return len(X) <= min(2048 + 32 * X.shape[1], 8192)


def to_factor(system: System) -> System:
    """The system as a fit factors it. A rebuilt factor starts here too, so that it is the same to the last bit."""
    system = lax.stop_gradient(system)
    return StoredSystem.of(system) if stores_tiles(system.X) else system


def add_tile_products(total: Array, tile: Callable[[Array, Array], Array], pairs: Array, parts: Array) -> Array:
    """Add to `total` the products with `parts`, both row tiles, of the lower tiles at `pairs` and of their mirrors.

    `tile(index, pairs[index])` gives each one. Derivatives recompute it instead of storing it.
    """

    @jax.checkpoint
    def add(total: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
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

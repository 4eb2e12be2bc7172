"""The kernel between a chunk of new rows Z and the training rows X, which for XLA are padded to whole tiles."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax.arrays import Array, cond, dot, xp
from kernax.device import card_memory, on_cpu
from kernax.engine import on_host
from kernax.linalg.slopes import Blocks
from kernax.linalg.tiles import HOST_TILE, as_columns, dense, pad_rows, row_tile, split_rows, tile_side

# To save launches, a block on a card has one kernel value for so many bytes of its memory. This is an estimate.
_BYTES_PER_VALUE = 128


def _strip_width(Z: Array, X: Array) -> int:
    """Rows of X per block: several tiles if Z has few rows, or so many columns that preparing it for each is costly."""
    size = tile_side(len(X))
    most = max(size, size * size // len(Z), min(4 * X.shape[1], 2048))
    return max(width for width in range(size, min(most, len(X)) + 1, size) if len(X) % width == 0)


def _card_width(Z: Array, X: Array) -> int:
    """The same for a product on a card. It need not divide X's rows."""
    strips = -(-len(Z) * len(X) * _BYTES_PER_VALUE // card_memory())
    return min(-(-len(X) // (256 * strips)) * 256, len(X))


def multiply(kernel: Blocks, Z: Array, X: Array, V: Array, dtype: Any = None) -> Array:
    """k(Z, X) · V. Tiles are computed in `dtype`, by default V's, and summed in V's."""
    dtype = dtype or V.dtype
    if on_host():
        return dot(cross_matrix(kernel, Z, X, dtype), V)
    size = (_strip_width if on_cpu() else _card_width)(Z, X)
    rows = len(X) + -len(X) % size
    X, V = pad_rows(X, rows, "edge"), pad_rows(V, rows)

    @jax.checkpoint
    def add(total: Array, part: tuple[Array, Array]) -> tuple[Array, None]:
        block, vectors = kernel.block(Z, part[0], dtype), part[1].astype(dtype)
        # For one vector, a sum of products fuses with the kernel's last pass.
        product = jnp.sum(block * vectors.T, axis=1, keepdims=True) if V.shape[1] == 1 else dot(block, vectors)
        return total + product.astype(V.dtype), None

    return lax.scan(add, jnp.zeros((len(Z), V.shape[1]), V.dtype), (split_rows(X, size), split_rows(V, size)))[0]


def cross_strips(kernel: Blocks, Z: Array, X: Array, factors: Array) -> Array:
    """k(Z, X) · diag(factors) as (strips, len(Z), width)."""
    if on_host():
        matrix = cross_matrix(kernel, Z, X, factors.dtype)[None]
        return matrix if (factors == 1).all() else matrix * factors
    width = _strip_width(Z, X)
    strip = jax.checkpoint(lambda part: kernel.block(Z, part[0], factors.dtype) * part[1])
    return lax.map(strip, (split_rows(X, width), split_rows(factors, width)))


def cross_matrix(kernel: Blocks, Z: Array, X: Array, dtype: Any) -> Array:
    """k(Z, X)."""
    if not on_host():
        return as_columns(cross_strips(kernel, Z, X, jnp.ones(len(X), dtype))).T
    # Each tile prepares its rows anew, so many columns call for larger ones.
    kernel, side = kernel.runnable(), max(HOST_TILE, min(2 * X.shape[1], 1024))
    if len(Z) * len(X) <= side**2:
        return kernel.block(Z, X, dtype)
    height = min(len(Z), max(side, side**2 // len(X)))
    width, matrix = max(side, side**2 // height), np.empty((len(Z), len(X)), dtype)
    for i, j in itertools.product(range(0, len(Z), height), range(0, len(X), width)):
        matrix[i : i + height, j : j + width] = kernel.block(Z[i : i + height], X[j : j + width], dtype)
    return matrix


def symmetric_matrix(kernel: Blocks, X: Array, dtype: Any) -> Array:
    """k(X, X) from its lower tiles, exactly symmetric and with the exact diagonal."""
    kernel, size = kernel.runnable(), tile_side(len(X))

    def tile(i: Array, j: Array) -> Array:
        rows = row_tile(X, i, size)
        block = kernel.block(rows, row_tile(X, j, size), dtype)

        def mirrored() -> Array:
            return xp.where(xp.eye(len(rows), dtype=bool), kernel.diagonal(rows, dtype)[:, None], (block + block.T) / 2)

        return cond(i == j, mirrored, lambda: block)

    return dense(tile, len(X), size, dtype)

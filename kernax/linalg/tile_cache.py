"""Products with B from its lower tiles, which are dealt out to the devices and either kept or recomputed."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from kernax.arrays import Array
from kernax.device import on_cpu
from kernax.linalg.mesh import device_count, keep_on_devices, sum_over_devices
from kernax.linalg.system import System, add_tile_products
from kernax.linalg.tiles import as_columns, as_row_tiles, lower_pairs, padded_size, row_tile, take, tile_size
from kernax.parameters import Module

# (fewest rows, side). On the CPU a product with a thin matrix is a quarter faster from these tiles than from a
# factorisation's. A card's are an estimate, meant to save launches.
_CPU_TILE, _CARD_TILE = (8192, 1024), (131_072, 8192)


def product_tile_size(rows: int) -> int:
    """The side of the tiles that products use."""
    fewest, side = _CPU_TILE if on_cpu() else _CARD_TILE
    return side if rows > fewest else tile_size(rows)


def product_rows(rows: int) -> int:
    """`rows` rounded up to whole tiles of both sizes."""
    return padded_size(rows + -rows % product_tile_size(rows))


def deal_tiles(rows: int, mesh: Mesh | None) -> np.ndarray:
    """Each device's pairs (i, j), as (devices, share, 2). Shares are evened out with a pair past the last tile row."""
    count, devices = rows // product_tile_size(rows), device_count(mesh)
    pairs = lower_pairs(count)
    return np.pad(pairs, ((0, -len(pairs) % devices), (0, 0)), constant_values=count).reshape(devices, -1, 2)


def _tile(system: System, pair: Array, dtype: Any) -> Array:
    size = product_tile_size(len(system.X))
    return system.kernel.block(row_tile(system.X, pair[0], size), row_tile(system.X, pair[1], size), dtype)


class TileCache(Module):
    """B, with the first few of each device's tiles of K kept in memory. All tiles have the dtype of those."""

    system: System
    tiles: Array
    mesh: Mesh | None = eqx.field(static=True)

    def matvec(self, V: Array) -> Array:
        """B · V for V of shape (N, t), summed in V's dtype. Derivatives recompute each tile instead of storing it."""
        system, mesh = self.system, self.mesh
        # Columns of size one cannot leave the range of narrow tiles.
        size = lax.stop_gradient(jnp.max(jnp.abs(V), axis=0)) if self.tiles.dtype != V.dtype else jnp.ones((), V.dtype)
        weighted = system.root_weight[:, None] * (V / jnp.where(size > 0, size, 1))
        parts = as_row_tiles(weighted.astype(self.tiles.dtype), product_tile_size(len(V)))
        total = sum_over_devices(_share_of_product, mesh, (system, parts), (self.tiles, deal_tiles(len(V), mesh)))
        return system.root_weight[:, None] * as_columns(total) * size + system.noise[:, None] * V


def _share_of_product(shared: tuple[System, Array], piece: tuple[Array, Array]) -> Array:
    (system, parts), (kept, (pairs,)) = shared, piece
    # The extra tile row takes the pairs that only even out the shares.
    total: Array = jnp.zeros((len(parts) + 1, *parts.shape[1:]), system.dtype)
    total = add_tile_products(total, lambda index, _: take(kept, index), pairs[: len(kept)], parts)
    return add_tile_products(total, lambda _, pair: _tile(system, pair, parts.dtype), pairs[len(kept) :], parts)[:-1]


def uncached(system: System, mesh: Mesh | None, dtype: Any = None) -> TileCache:
    """B with no tile kept."""
    return TileCache(system, np.zeros((0, 0, 0), dtype or system.dtype), mesh)


def cached(system: System, mesh: Mesh | None, dtype: Any, memory: float) -> TileCache:
    """B with as many tiles kept on each device as fit in `memory` bytes."""
    rows = len(system.X)
    kept = int(max(memory, 0) // (product_tile_size(rows) ** 2 * np.dtype(dtype).itemsize))
    if kept == 0:
        return uncached(system, mesh, dtype)
    return TileCache(system, _fill(system, deal_tiles(rows, mesh)[:, :kept], mesh, np.dtype(dtype)), mesh)


@partial(jax.jit, static_argnums=(2, 3))
def _fill(system: System, pairs: Array, mesh: Mesh | None, dtype: np.dtype) -> Array:
    return keep_on_devices(
        lambda system, pairs: lax.map(lambda pair: _tile(system, pair, dtype), pairs[0]), mesh, system, pairs
    )

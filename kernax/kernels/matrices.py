"""Whole kernel matrices and products with them, from what users pass."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from kernax.checks import as_inputs, as_targets, column_names, require_finite_result, require_same_columns
from kernax.device import require_memory
from kernax.linalg import system, tiles
from kernax.linalg.system import Blocks
from kernax.precision import Array, deliver, entry_point, transforming, widest

_cross_matrix = jax.jit(system.cross_matrix, static_argnums=3)
_multiply = jax.jit(system.multiply, static_argnums=4)
tile_diagonal = jax.jit(lambda kernel, X: kernel.diagonal(X, X.dtype))


def _dtype(*inputs: Array) -> Any:
    """float64 on concrete arrays; under a transform, a bare kernel follows its inputs."""
    return jnp.result_type(float, *inputs) if transforming() else widest()


def padded(X: Array, dtype: Any) -> Array:
    """Inputs on the device, padded to whole tiles."""
    return jax.device_put(tiles.pad_rows(X.astype(dtype), tiles.padded_size(len(X)), "edge"))


@partial(jax.jit, static_argnums=2)
def symmetric_matrix(kernel: Blocks, X: Array, dtype: Any) -> Array:
    """k(X, X) from its lower tiles, exactly symmetric and with the exact diagonal, for X padded to whole tiles."""
    size = tiles.tile_size(len(X))

    def tile(i: Array, j: Array) -> Array:
        rows = tiles.row_tile(X, i, size)
        block = kernel.block(rows, tiles.row_tile(X, j, size), dtype)

        def mirrored() -> Array:
            return jnp.where(jnp.eye(size, dtype=bool), kernel.diagonal(rows, dtype)[:, None], (block + block.T) / 2)

        return jax.lax.cond(i == j, mirrored, lambda: block)

    return tiles.dense(tile, len(X), size, dtype)


@entry_point
def matrix(kernel: Blocks, X: Any, Z: Any) -> Array:
    """k(X, Z), or k(X, X) if Z is None."""
    require_same_columns(column_names(X), column_names(Z), "Z")
    X = as_inputs(X)
    other = X if Z is None else as_inputs(Z, "Z", X.shape[1])
    dtype = _dtype(X, other)
    job = f"A {len(X):,} × {len(other):,} kernel matrix"
    require_memory(2 * len(X) * len(other) * dtype.itemsize, job, "Use kernel.matvec, which never stores it.")
    columns = padded(other, dtype)
    if Z is None:
        result = deliver(symmetric_matrix(kernel, columns, dtype))
    else:
        result = deliver(tiles.map_rows(lambda rows: _cross_matrix(kernel, rows, columns, dtype), X, dtype))
    return require_finite_result(result[: len(X), : len(other)], "The kernel matrix")


@entry_point
def diagonal(kernel: Blocks, X: Any) -> Array:
    """k(x, x) for each row."""
    X = as_inputs(X)
    return deliver(require_finite_result(tiles.map_rows(partial(tile_diagonal, kernel), X, _dtype(X)), "The diagonal"))


@entry_point
def matvec(kernel: Blocks, X: Any, Z: Any, V: Any, tile_dtype: Any) -> Array:
    """k(X, Z) · V."""
    require_same_columns(column_names(X), column_names(Z), "Z")
    X = as_inputs(X)
    Z = as_inputs(Z, "Z", X.shape[1])
    V = as_targets(V, len(Z), "V", "Z")
    dtype = _dtype(X, Z, V)
    columns = padded(Z, dtype)
    vectors = jax.device_put(tiles.pad_rows(V.reshape(len(V), -1).astype(dtype), len(columns)))
    tile_dtype = jnp.dtype(tile_dtype or dtype)
    result = tiles.map_rows(lambda rows: _multiply(kernel, rows, columns, vectors, tile_dtype), X, dtype, light=True)
    return deliver(require_finite_result(result, "The product").reshape(len(X), *V.shape[1:]))

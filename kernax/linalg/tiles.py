"""Tile sizes, padding, and the packed storage of a symmetric matrix's lower tiles."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax.arrays import Array, Index, materialised, namespace, transforming
from kernax.device import on_cpu
from kernax.engine import on_host
from kernax.precision import keeping_on_device

# Tile (i, j) of a symmetric matrix, for j ≤ i.
TileFunction = Callable[[Array, Array], Array]

# (most rows, tile sizes to choose from). Small tiles waste less on the diagonal; large ones multiply faster.
_CPU_TILES = ((64, (64,)), (1024, (128,)), (3072, (192, 256)), (np.inf, (384, 448, 512)))
_ACCELERATOR_TILES = (
    (1024, (256, 512, 1024)),
    (8192, (1024, 1280)),
    (32768, (1536, 1792, 2048)),
    (np.inf, (3584, 3840, 4096)),
)

# The few arrays of this side that a kernel's formula makes stay in the processor's cache.
HOST_TILE = 208


def tile_size(rows: int) -> int:
    """The tile size that pads `rows` least. Padded sizes are few, so that compiled programs are reused."""
    sizes = next(sizes for most, sizes in (_CPU_TILES if on_cpu() else _ACCELERATOR_TILES) if rows <= most)
    return min(sizes, key=lambda size: (-rows % size, -size))


def tile_side(rows: int) -> int:
    """The side of the tiles of a matrix with this many rows. On the host, the last tile may be cut short."""
    if on_host():
        return -(-rows // -(-rows // HOST_TILE))
    return rows if rows % tile_size(rows) else tile_size(rows)


def padded_size(rows: int) -> int:
    """`rows` rounded up to whole tiles."""
    return rows + -rows % tile_size(rows)


def pad_rows(array: Array, rows: int, mode: str = "constant") -> Array:
    """Extend to `rows` rows with zeros, or with mode "edge" with copies of the last row, where any kernel is finite."""
    missing = rows - len(array)
    if missing == 0:
        return array
    library = namespace(array)
    filler = array[-1:] if mode == "edge" else library.zeros((), array.dtype)
    return library.concatenate([array, library.broadcast_to(filler, (missing, *array.shape[1:]))])


def split_rows(array: Array, size: int) -> Array:
    """(tiles · size, ...) as (tiles, size, ...)."""
    return array.reshape(len(array) // size, size, *array.shape[1:])


def as_row_tiles(columns: Array, size: int) -> Array:
    """(N, t) as (tiles, t, size), the layout in which products with a tile are fastest."""
    return split_rows(columns, size).swapaxes(1, 2)


def as_columns(row_tiles: Array) -> Array:
    """The inverse of `as_row_tiles`."""
    return row_tiles.swapaxes(1, 2).reshape(len(row_tiles) * row_tiles.shape[2], row_tiles.shape[1])


def take(stack: Array, index: Index) -> Array:
    """stack[index], without the cost of negative indices."""
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def put(stack: Array, index: Index, value: Array) -> Array:
    """stack[index] = value, in place under `jit`."""
    return lax.dynamic_update_index_in_dim(stack, value, index, 0, allow_negative_indices=False)


def overwritten(array: Array, block: Array, *starts: Index) -> Array:
    """A copy of `array` with `block` in it from these positions on, or from 0 along further axes."""
    starts += (0,) * (array.ndim - len(starts))
    if transforming():
        return lax.dynamic_update_slice(array, block.astype(array.dtype), [jnp.asarray(at, int) for at in starts])
    copy = np.array(array)
    copy[tuple(slice(int(at), int(at) + size) for at, size in zip(starts, block.shape, strict=True))] = block
    return copy


def row_tile(array: Array, index: Index, size: int) -> Array:
    """Rows index·size to (index + 1)·size."""
    if on_host():
        return array[index * size : (index + 1) * size]
    return lax.dynamic_slice_in_dim(array, index * size, size, allow_negative_indices=False)


def tiles_of(matrix: Array, size: int) -> TileFunction:
    """The tiles of a matrix that is stored whole."""
    if on_host():
        return lambda i, j: matrix[i * size : (i + 1) * size, j * size : (j + 1) * size]
    return lambda i, j: lax.dynamic_slice(matrix, (i * size, j * size), (size, size), allow_negative_indices=False)


def slot(i: Index, j: Index) -> Index:
    """Where tile (i, j), j ≤ i, lies in packed storage."""
    return (i * (i + 1) >> 1) + j


def transposed(matrix: Array) -> Array:
    """A transpose that is really made: on the CPU, XLA multiplies by a transposed left operand at half speed."""
    return materialised(matrix.T)


def fold_lower(count: Index, step: Callable[[Array, Array, Any], Any], initial: Any) -> Any:
    """state = step(i, j, state) over j ≤ i < count, row by row. One rolled loop: compile time does not grow with n."""

    def advance(carry: tuple) -> tuple:
        i, j, state = carry
        return jnp.where(j == i, i + 1, i), jnp.where(j == i, 0, j + 1), step(i, j, state)

    zero = jnp.zeros((), int)
    return lax.while_loop(lambda carry: carry[0] < count, advance, (zero, zero, initial))[2]


def dense(tile: TileFunction, rows: int, size: int, dtype: Any) -> Array:
    """The whole symmetric (rows, rows) matrix from its lower tiles."""
    if on_host():
        whole = tiles_of(matrix := np.empty((rows, rows), dtype), size)
        for i, j in lower_pairs(-(-rows // size)):
            whole(i, j)[:] = block = tile(i, j)
            if i != j:
                whole(j, i)[:] = block.T
        return matrix

    def place(matrix: Array, pair: Array) -> tuple[Array, None]:
        i, j = pair
        block = tile(i, j)
        matrix = lax.dynamic_update_slice(matrix, block, (i * size, j * size), allow_negative_indices=False)
        return lax.dynamic_update_slice(matrix, block.T, (j * size, i * size), allow_negative_indices=False), None

    return lax.scan(jax.checkpoint(place), jnp.zeros((rows, rows), dtype), lower_pairs(rows // size))[0]


def lower_pairs(count: int) -> np.ndarray:
    """Every (i, j) with j ≤ i < count, in packed order."""
    return np.array([(i, j) for i in range(count) for j in range(i + 1)], int).reshape(-1, 2)


def chunk_size(rows: int, light: bool = False, fits: Callable[[int], bool] = bool) -> int:
    """How many of `rows` rows to handle at a time: one of a few sizes, larger for work that is `light` on memory.

    It is halved until it `fits` in memory.
    """
    sizes = (1, 16, 128, 512) if on_cpu() else (16, 128, 512, 2048, 8192)
    if on_host():
        size = min(rows, 1024)
    elif rows > 4 * sizes[-1] and (light or on_cpu()):
        size = (4 if light and rows > 16 * sizes[-1] else 2) * sizes[-1]
    else:
        size = next((size for size in sizes if rows <= size), sizes[-1])
    while size > 1 and not fits(size):
        size //= 2
    return size


def map_rows(
    function: Callable[[Array], Array],
    inputs: Array,
    dtype: Any,
    light: bool = False,
    fits: Callable[[int], bool] = bool,
) -> Array:
    """Apply a row-wise `function` a chunk at a time, so that working memory does not grow with the rows."""
    rows, size = len(inputs), chunk_size(len(inputs), light, fits)
    if transforming():
        chunks = split_rows(pad_rows(jnp.asarray(inputs, dtype), rows + -rows % size, "edge"), size)
        return lax.collapse(lax.map(jax.checkpoint(lambda chunk: function(chunk)), chunks), 0, 2)[:rows]

    def launch(start: int) -> Array:
        chunk = inputs[start : start + size].astype(dtype, copy=False)
        return function(chunk if on_host() else pad_rows(chunk, size, "edge"))

    if keeping_on_device() and not on_host():
        return jnp.concatenate([launch(start) for start in range(0, rows, size)])[:rows]
    running: Any = launch(0)
    if rows == size:
        return np.asarray(running)
    result = np.empty((rows, *running.shape[1:]), running.dtype)
    for start in range(0, rows, size):
        # The device works on the next chunk while this one is copied.
        finished, running = running, launch(start + size) if start + size < rows else None
        result[start : start + size] = np.asarray(finished)[: rows - start]
    return result

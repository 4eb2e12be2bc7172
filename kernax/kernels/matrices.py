"""Whole kernel matrices and products with them, from what users pass."""

from functools import partial
from typing import Any

import jax.numpy as jnp

from kernax.arrays import Array, transforming
from kernax.checks import as_inputs, as_targets, column_names, require_finite_result, require_same_columns
from kernax.device import require_memory
from kernax.engine import engine, host_available, host_computes, on_host, program, resident
from kernax.linalg.cross import cross_matrix, multiply, symmetric_matrix
from kernax.linalg.slopes import Blocks
from kernax.linalg.tiles import map_rows, pad_rows, padded_size
from kernax.precision import deliver, entry_point, widest

_cross_matrix = program(cross_matrix, static_argnums=3)
_symmetric_matrix = program(symmetric_matrix, static_argnums=2)
_multiply = program(multiply, static_argnums=4)
_diagonal = program(lambda kernel, X: kernel.runnable().diagonal(X, X.dtype))


def _dtype(*inputs: Array) -> Any:
    """float64 on concrete arrays; under a transform, a bare kernel follows its inputs."""
    return jnp.result_type(float, *inputs) if transforming() else widest()


def _named(kernel: Any, X: Any) -> Any:
    return kernel.with_column_names(names) if (names := column_names(X)) else kernel


def laid_out(X: Array, dtype: Any) -> Array:
    """Inputs for the present engine: for XLA, on the device and padded to whole tiles."""
    return resident(pad_rows(X.astype(dtype), len(X) if on_host() else padded_size(len(X)), "edge"))


@entry_point
def matrix(kernel: Blocks, X: Any, Z: Any) -> Array:
    """k(X, Z), or k(X, X) if Z is None."""
    require_same_columns(column_names(X), column_names(Z), "Z")
    kernel, X = _named(kernel, X), as_inputs(X)
    other = X if Z is None else as_inputs(Z, "Z", X.shape[1])
    dtype = _dtype(X, other)
    kernel = kernel.pinned(X.shape[1], (dtype,))
    job = f"A {len(X):,} × {len(other):,} kernel matrix"
    require_memory(2 * len(X) * len(other) * dtype.itemsize, job, "Use kernel.matvec, which never stores it.")
    with engine(host_computes(kernel, len(X), other)):
        columns = laid_out(other, dtype)
        if Z is None:
            result = deliver(_symmetric_matrix(kernel, columns, dtype))
        else:
            result = deliver(map_rows(lambda rows: _cross_matrix(kernel, rows, columns, dtype), X, dtype))
    return require_finite_result(result[: len(X), : len(other)], "The kernel matrix")


@entry_point
def diagonal(kernel: Blocks, X: Any) -> Array:
    """k(x, x) for each row."""
    kernel, X = _named(kernel, X), as_inputs(X)
    kernel = kernel.pinned(X.shape[1], (_dtype(X),))
    with engine(host_available()):
        return deliver(require_finite_result(map_rows(partial(_diagonal, kernel), X, _dtype(X)), "The diagonal"))


@entry_point
def matvec(kernel: Blocks, X: Any, Z: Any, V: Any, tile_dtype: Any) -> Array:
    """k(X, Z) · V."""
    require_same_columns(column_names(X), column_names(Z), "Z")
    kernel, X = _named(kernel, X), as_inputs(X)
    Z = as_inputs(Z, "Z", X.shape[1])
    V = as_targets(V, len(Z), "V", "Z")
    dtype = _dtype(X, Z, V)
    kernel, tile_dtype = kernel.pinned(X.shape[1], (dtype,)), jnp.dtype(tile_dtype or dtype)
    with engine(host_computes(kernel, len(X), Z)):
        columns = laid_out(Z, dtype)
        vectors = resident(pad_rows(V.reshape(len(V), -1).astype(dtype), len(columns)))
        result = map_rows(lambda rows: _multiply(kernel, rows, columns, vectors, tile_dtype), X, dtype, light=True)
    return deliver(require_finite_result(result, "The product").reshape(len(X), *V.shape[1:]))

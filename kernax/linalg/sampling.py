"""Drawing from a normal distribution whose covariance may be singular."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, dot
from kernax.device import require_memory
from kernax.precision import broadcasting

# Arrays of the size of the result that are alive at once.
_COPIES = 5


def require_room_for_draws(shape: tuple[int, ...], rows: int) -> None:
    """Refuse draws of shape (*shape, rows) that make no sense or would not fit."""
    if not all(isinstance(size, int | np.integer) and size > 0 for size in shape):
        raise ValueError(f"count must be a positive integer, got {shape[0]!r}.")
    needed = _COPIES * 8 * math.prod(map(float, shape)) * rows
    require_memory(needed, f"Drawing {shape[0]:,} functions at {rows:,} rows", "Draw fewer at a time.")


def draw_normal(key: Any, covariance: Array, shape: tuple[int, ...]) -> Array:
    """Draws of shape (*shape, m) with mean 0 and the given (m, m) covariance. `key` is a JAX key or an integer."""
    require_room_for_draws(shape, len(covariance))
    return _draw(as_key(key), covariance, shape)


def as_key(key: Any) -> Array:
    """A JAX key, from one or from an integer."""
    return jax.random.key(key) if isinstance(key, int | np.integer) else key


@partial(jax.jit, static_argnums=2)
def _draw(key: Array, covariance: Array, shape: tuple[int, ...]) -> Array:
    return _times_root(jax.random.normal(key, (*shape, len(covariance)), covariance.dtype), covariance)


def _spectrum(covariance: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(covariance)
    return jnp.sqrt(jnp.maximum(values, 0)), vectors


@jax.custom_jvp
def _times_root(noise: Array, covariance: Array) -> Array:
    """noise · C^½ with the symmetric root, which needs no jitter and is smooth where eigenvalues repeat."""
    roots, vectors = _spectrum(covariance)
    return dot(dot(noise, vectors) * roots, vectors.T)


@_times_root.defjvp
@broadcasting
def _times_root_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # In the eigenbasis, d(C^½)[i, j] = dC[i, j] / (√λᵢ + √λⱼ).
    (noise, covariance), (d_noise, d_covariance) = primals, tangents
    roots, vectors = _spectrum(covariance)
    sums = roots[:, None] + roots
    d_root = dot(dot(vectors.T, d_covariance), vectors) * jnp.where(sums > 0, 1 / sums, 0)
    rotated = dot(dot(d_noise, vectors), jnp.diag(roots)) + dot(dot(noise, vectors), d_root)
    return _times_root(noise, covariance), dot(rotated, vectors.T)

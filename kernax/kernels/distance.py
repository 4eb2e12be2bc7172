"""Weighted distances between the rows of two tiles."""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from kernax.arrays import Array, dot, materialised, stop_gradient, transforming, xp
from kernax.device import on_cpu
from kernax.linalg.slopes import Sums
from kernax.precision import broadcasting

# Columns whose differences are fused into one pass over the tile.
_FUSED_COLUMNS = 16

# Up to this many columns, or on the host this many rows, differences are as fast as a matrix product.
_FEW_COLUMNS = _FEW_ROWS = 2

# Past this many columns, copying the rows costs more than a pass over the tile.
_MANY_COLUMNS = 128

# |x|² + |z|² − 2x·z errs by eps·|z|². These bounds on |z|², in lengthscales, keep that near 1e-13 and 1e-5.
_LARGEST_NORM = {8: 512.0, 4: 64.0}


_many_small_tiles = contextvars.ContextVar("many_small_tiles", default=False)


@contextlib.contextmanager
def small_tiles() -> Iterator[None]:
    """Take true differences. Under `vmap`, a choice between them and a product would compute both."""
    token = _many_small_tiles.set(True)
    try:
        yield
    finally:
        _many_small_tiles.reset(token)


def differs(gap: Array) -> Array:
    """|gap|⁰, which is 0 at 0."""
    return gap != 0


def column_sum(power: int, X: Array, Z: Array, weights: Array, dtype: Any, fused: int = _FUSED_COLUMNS) -> Array:
    """Σ_c weights[c] · |x_c − z_c|^power for every pair of rows, from true differences, in O(nm) memory.

    The power is 0, 1 or 2. Each pass over the tile takes `fused` columns. More run faster, and fewer compile faster.
    """
    term = (differs, xp.abs, xp.square)[power]

    def one_pass(x: tuple[Array, ...], z: tuple[Array, ...], weights: Array) -> Array:
        def gap(c: int) -> Array:
            return functools.reduce(operator.add, (a[c][:, None] - b[c] for a, b in zip(x, z, strict=True)))

        return functools.reduce(operator.add, (weights[c] * term(gap(c)) for c in range(len(weights))))

    columns, parts = X.shape[1], ((X.T.copy(),), (Z.T.copy(),), weights)
    if _on_card() and X.dtype != dtype:
        parts = _narrowed(power, X, Z, weights, dtype)
    if columns <= fused or not transforming():
        return xp.asarray(one_pass(*materialised(parts[:2]), parts[2]), dtype)

    def grouped(array: Array) -> Array:
        padding = [(0, -columns % fused)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, fused, *array.shape[1:])

    def add(total: jax.Array, group: tuple) -> tuple[jax.Array, None]:
        return total + jax.checkpoint(one_pass)(*group), None

    zeros = jnp.zeros((len(X), len(Z)), parts[0][0].dtype)
    return lax.scan(add, zeros, jax.tree.map(grouped, parts))[0].astype(dtype)


def _on_card() -> bool:
    return transforming() and not on_cpu()


def _narrowed(power: int, X: Array, Z: Array, weights: Array, dtype: Any) -> tuple:
    """Each column as the sum of two narrow floats, and weights to suit. Most cards are 64 times slower in float64."""
    # In lengthscales, so that no choice of units can overflow.
    fixed = lax.stop_gradient(jnp.where((weights > 0) & (power > 0), weights, 1))
    x, z = (array * fixed ** (1 / max(power, 1)) for array in _centred(X, Z))

    def halves(array: Array) -> tuple[Array, Array]:
        # XLA may skip a conversion there and back, but not this rounding.
        high = lax.reduce_precision(lax.stop_gradient(array), jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
        return high.astype(dtype), (array - high).astype(dtype)

    return halves(x.T), halves(z.T), (weights / fixed).astype(dtype)


def weighted(distance: Callable[[Array], Array], weights: Array, columns: int) -> Array:
    """distance(weights), which is linear in them. One shared weight is differentiated as a plain factor."""
    if weights.size > 1 or not transforming():
        return distance(weights if weights.size == columns and weights.ndim else xp.full(columns, weights))
    # The weight of an enormous lengthscale underflows to 0.
    weight = jnp.maximum(weights.reshape(()), jnp.finfo(weights.dtype).tiny)
    fixed = lax.stop_gradient(weight)
    result = distance(jnp.full(columns, fixed))
    return result * (weight / fixed).astype(result.dtype)


def squared_distance(X: Array, Z: Array, weights: Array, dtype: Any, smooth: bool = True) -> Array:
    """Σ_c weights[c] · (x_c − z_c)². A kernel that is not `smooth` in it at 0 always gets true differences."""
    if len(X) <= _FEW_ROWS and not transforming():
        return (np.square(X[:, None] - Z) @ np.broadcast_to(weights, X.shape[1:])).astype(dtype)
    if X.shape[1] <= _FEW_COLUMNS or _many_small_tiles.get():
        return weighted(lambda weights: column_sum(2, X, Z, weights, dtype), weights, X.shape[1])
    distance = _differentiable if transforming() else _squared_distance
    return weighted(lambda weights: distance(X, Z, weights, np.dtype(dtype), smooth), weights, X.shape[1])


def _centred(X: Array, Z: Array) -> tuple[Array, Array]:
    # On the training rows alone, so that a prediction does not depend on the rows beside it.
    centre = stop_gradient(Z.mean(axis=0))
    return X - centre, Z - centre


def _expanded(x: Array, z: Array, x_term: Array, z_term: Array, dtype: Any) -> Array:
    """x_term + z_term − 2 x·z for every pair of rows."""
    if x.shape[1] > _MANY_COLUMNS:
        return (x_term[:, None] + z_term).astype(dtype) - 2 * dot(x.astype(dtype), z.astype(dtype).T)
    # As one matrix product, this saves a pass over the tile.
    left = xp.column_stack([-2 * x, x_term, xp.ones_like(x_term)])
    right = xp.column_stack([z, xp.ones_like(z_term), z_term])
    return dot(left.astype(dtype), right.astype(dtype).T)


def _squared_distance(X: Array, Z: Array, weights: Array, dtype: Any, smooth: bool) -> Array:
    def by_differences() -> Array:
        return column_sum(2, X, Z, weights, dtype)

    # A card fuses differences with all that follows. A choice would have it store the tile, and wait for the host.
    if not smooth or (_on_card() and X.shape[1] <= _FUSED_COLUMNS):
        return by_differences()
    x, z = (array * xp.sqrt(weights) for array in _centred(X, Z))
    z_norms = xp.sum(z * z, axis=1)
    # A far x needs no check: its distances are large too, so they keep their relative accuracy.
    compact = z_norms.max() <= _LARGEST_NORM[dtype.itemsize]

    def by_product() -> Array:
        return _expanded(x, z, xp.sum(x * x, axis=1), z_norms, dtype)

    if transforming():
        return jnp.maximum(lax.cond(compact, by_product, by_differences), 0)
    distances = np.abs(by_product())
    if compact:
        return distances
    # The host takes true differences for just those pairs that are near beside their norms.
    i, j = np.nonzero(~((distances * _LARGEST_NORM[dtype.itemsize] >= z_norms) & (distances < np.inf)))
    if 8 * len(i) > distances.size:
        return by_differences()
    distances[i, j] = np.square(X[i] - Z[j]) @ weights
    return distances


def _compact_for_slopes(z: Array, weights: Array, dtype: np.dtype) -> Array:
    """Whether each column's gaps may come from products. A gradient needs about half the digits that a value does."""
    return xp.max(z * z, axis=0) * weights <= _LARGEST_NORM[dtype.itemsize] ** (dtype.itemsize / 4)


def difference_sums(term: Callable[[Array], Array], X: Array, Z: Array) -> Sums:
    """The sums for φ_c = term(x_c − z_c), where `term` is even."""

    def sums(matrix: Array, v: Array, mirrored: bool) -> Array:
        pairs = zip(*((Z.T, X.T) if mirrored else (X.T, Z.T)), strict=True)
        return np.column_stack([(matrix * term(x[:, None] - z)) @ v for x, z in pairs])

    return sums


def square_sums(X: Array, Z: Array, weights: Array) -> Sums:
    """The sums for φ_c = (x_c − z_c)², which is x_c² − 2 x_c z_c + z_c², where that does not cancel."""
    x, z = _centred(X, Z)
    powers, columns = [np.hstack([a, a * a, np.ones((len(a), 1))]) for a in (x, z)], X.shape[1]

    def sums(matrix: Array, v: Array, mirrored: bool) -> Array:
        own, other = powers[mirrored], dot(matrix, (powers[not mirrored] * v[:, None]).astype(matrix.dtype))
        result = own[:, columns:-1] * other[:, -1:] - 2 * own[:, :columns] * other[:, :columns] + other[:, columns:-1]
        if len(wide := np.flatnonzero(~_compact_for_slopes(z, weights, matrix.dtype))):
            result[:, wide] = difference_sums(np.square, X[:, wide], Z[:, wide])(matrix, v, mirrored)
        return result

    return sums


_differentiable = jax.custom_jvp(_squared_distance, nondiff_argnums=(3, 4))


@partial(_differentiable.defjvp, symbolic_zeros=True)
@broadcasting
def _squared_distance_jvp(dtype: Any, smooth: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Written as matrix products, whose transposes pull a cotangent back without an (n, m, d) intermediate.
    X, Z, weights = primals
    dX, dZ, dweights = tangents
    x, z = _centred(X, Z)

    def product(left: list[Array], right: list[Array]) -> Array:
        return dot(jnp.column_stack(left).astype(dtype), jnp.column_stack(right).astype(dtype).T)

    def by_product() -> Array:
        left = [jnp.sum(x * x * dweights, axis=1), -2 * x * dweights, jnp.broadcast_to(dweights, x.shape)]
        return product(left, [jnp.ones_like(z[:, 0]), z, z * z])

    def by_differences() -> Array:
        distance = partial(column_sum, 2, X, Z, dtype=dtype, fused=1)
        return jax.jvp(distance, (weights,), (dweights,))[1]

    def moving(moved: Array, step: Array, other: Array) -> tuple[list[Array], list[Array]]:
        step = 2 * weights * step
        return [-step, jnp.sum(step * moved, axis=1)], [other, jnp.ones_like(other[:, 0])]

    terms = []
    if not isinstance(dweights, SymbolicZero):
        terms.append(lax.cond(_compact_for_slopes(z, weights, dtype).all(), by_product, by_differences))
    if not isinstance(dX, SymbolicZero):
        terms.append(product(*moving(x, dX, z)))
    if not isinstance(dZ, SymbolicZero):
        terms.append(product(*moving(z, dZ, x)[::-1]))
    return _differentiable(X, Z, weights, dtype, smooth), sum(terms[1:], terms[0])

"""The regression problem that solvers are given."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax.checks import as_inputs, as_targets, as_weights
from kernax.device import on_cpu
from kernax.kernels import Kernel
from kernax.linalg.tiles import pad_rows, padded_size, split_rows
from kernax.precision import Array, dot, safe_sqrt, transforming, widest

MEANS = ("zero", "constant", "linear")


class Data(eqx.Module):
    """Rows to fit: X (n, d), y (n, t) and weight (n,). Padding has weight zero, and starts at row `rows`."""

    X: Array
    y: Array
    weight: Array
    rows: Array

    @staticmethod
    def checked(X: Any, y: Any, sample_weight: Any, suffix: str = "") -> tuple["Data", tuple[int, ...]]:
        """The user's arrays, checked but not copied, and the shape of one row of y: () or (t,)."""
        X = as_inputs(X, "X" + suffix)
        y = as_targets(y, len(X), "y" + suffix, "X" + suffix)
        return Data(X, y.reshape(len(y), -1), as_weights(sample_weight, len(X)), np.array(len(X))), y.shape[1:]

    def padded(self, rows: int | None = None) -> "Data":
        """In the widest float type, and extended to `rows` rows, by default whole tiles."""
        rows = padded_size(len(self.X)) if rows is None else rows
        X, y, weight = (array.astype(widest()) for array in (self.X, self.y, self.weight))
        return Data(pad_rows(X, rows, "edge"), pad_rows(y, rows), pad_rows(weight, rows), self.rows)

    def subset(self, index: slice | np.ndarray) -> "Data":
        """Some of the rows."""
        X = self.X[index]
        return Data(X, self.y[index], self.weight[index], np.array(len(X)))

    def chunks(self, size: int) -> Iterator["Data"]:
        """Padded pieces of `size` rows, read one at a time."""
        return (self.subset(slice(start, start + size)).padded(size) for start in range(0, len(self.X), size))

    def total(self, summand: Callable[[Any, "Data"], Any], shared: Any, size: int) -> Any:
        """Σ summand(shared, chunk) over chunks of `size` rows, in memory that does not grow with the rows.

        Concrete data, such as a memory map, is fed from the host. `summand` must be the same object on each call.
        """
        if transforming():
            count = -(-len(self.X) // size)
            whole = self.padded(count * size)
            stacked = Data(*(split_rows(a, size) for a in (whole.X, whole.y, whole.weight)), np.full(count, size))
            step = jax.checkpoint(lambda running, chunk: (_add(summand, shared, running, chunk), None))
            shapes = jax.eval_shape(summand, shared, jax.tree.map(lambda leaf: leaf[0], stacked))
            return lax.scan(step, jax.tree.map(jnp.zeros_like, shapes), stacked)[0]
        shared, running = jax.device_put(shared), None
        for chunk in self.chunks(size):
            if running is None:
                shapes = _summand.eval_shape(summand, shared, chunk)
                running = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
            # Waiting for the last chunk only now lets reading overlap computing, and keeps the queue short.
            running = _add_in_place(summand, shared, jax.block_until_ready(running), chunk)
        return running


def _add(summand: Callable, shared: Any, running: Any, chunk: Data) -> Any:
    return jax.tree.map(jnp.add, running, summand(shared, chunk))


_add_in_place = jax.jit(_add, static_argnums=0, donate_argnums=2)
_summand = jax.jit(lambda summand, shared, chunk: summand(shared, chunk), static_argnums=0)


class Trend(eqx.Module):
    """The unpenalised part of the mean, offset + H(x) · β, where solvers estimate β by generalised least squares.

    Attributes:
        kind: "zero", "constant" or "linear": H has 0, 1 or 1 + d columns.
        offset: (t,), taken off y first so that a large level costs no precision.
        centre, whitening: For "linear", (d,) and (d, d): they make H's columns orthonormal over the training rows.
            A constant or collinear direction gets a column of zeros.
    """

    kind: str = eqx.field(static=True)
    offset: Array
    centre: Array = None
    whitening: Array = None

    @staticmethod
    def of(kind: str, data: Data) -> "Trend":
        """The basis for these rows. Fits do not depend on its choice, so it carries no derivative."""
        if kind == "zero":
            return Trend(kind, np.zeros(data.y.shape[1], widest()))
        if transforming():
            data = lax.stop_gradient(data)
        heaviest = data.weight.argmax() if transforming() or data.weight.strides != (0,) else 0
        offset = data.y[heaviest].astype(widest())
        if kind == "constant":
            return Trend(kind, offset)
        centre = data.X[heaviest].astype(widest())
        moments = data.total(_moments, centre, min(padded_size(len(data.X)), 4096 if on_cpu() else 65536))
        return Trend(kind, offset, *_whiten(centre, moments))

    def basis(self, X: Array, dtype: Any) -> Array:
        """H(X), of shape (n, q)."""
        constant = jnp.ones((len(X), int(self.kind != "zero")), dtype)
        if self.kind != "linear":
            return constant
        return jnp.hstack([constant, dot(X - self.centre, self.whitening).astype(dtype)])


def _moments(origin: Array, chunk: Data) -> Array:
    columns = jnp.column_stack([jnp.ones_like(chunk.weight), chunk.X - origin])
    return dot(columns.T * chunk.weight, columns)


@jax.jit
def _whiten(origin: Array, moments: Array) -> tuple[Array, Array]:
    shift = moments[0, 1:] / moments[0, 0]
    covariance = moments[1:, 1:] / moments[0, 0] - jnp.outer(shift, shift)
    spread = safe_sqrt(jnp.diagonal(covariance))
    inverse_spread = jnp.where(spread > 0, 1 / spread, 0)
    values, vectors = jnp.linalg.eigh(covariance * jnp.outer(inverse_spread, inverse_spread))
    independent = values > jnp.finfo(values.dtype).eps ** 0.75 * values.max()
    return origin + shift, inverse_spread[:, None] * vectors * jnp.where(independent, lax.rsqrt(values), 0)


class Problem(eqx.Module):
    """Fit y ≈ trend + f, where f has covariance `kernel` and row i has noise variance lam / weight[i].

    `dtype` is that of the large arrays. Inputs and parameters stay as wide as JAX allows, so centring loses nothing.
    """

    kernel: Kernel
    lam: Array
    trend: Trend
    data: Data
    dtype: np.dtype = eqx.field(static=True)

"""The regression problem that solvers are given."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax.checks import as_inputs, as_targets, as_weights
from kernax.device import on_cpu
from kernax.kernels import Kernel
from kernax.linalg.tiles import padded_size
from kernax.parameters import Module
from kernax.precision import Array, dot, safe_sqrt, transforming, widest
from kernax.solvers.rows import Pass, Rows

MEANS = ("zero", "constant", "linear")


class Data(Module):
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
        # A fit may keep these arrays, so they are never the caller's own.
        return Data(*Rows(*(array.astype(widest()) for array in self.arrays)).padded(rows), self.rows)

    def subset(self, index: slice | np.ndarray) -> "Data":
        """Some of the rows."""
        X = self.X[index]
        return Data(X, self.y[index], self.weight[index], np.array(len(X)))

    @property
    def arrays(self) -> Rows:
        """The rows, for a `Pass` over them."""
        return Rows(self.X, self.y, self.weight)


class Trend(Module):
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
        # NumPy's argmax would expand one broadcast weight to every row.
        uniform = not transforming() and isinstance(data.weight, np.ndarray) and data.weight.strides == (0,)
        heaviest = 0 if uniform else data.weight.argmax()
        offset = data.y[heaviest].astype(widest())
        if kind == "constant":
            return Trend(kind, offset)
        centre = data.X[heaviest].astype(widest())
        size = min(padded_size(len(data.X)), 4096 if on_cpu() else 65536)
        moments = Pass(_moments, size).over(data.arrays, centre)[0]
        return Trend(kind, offset, *_whiten(centre, moments))

    def basis(self, X: Array, dtype: Any) -> Array:
        """H(X), of shape (n, q)."""
        constant = jnp.ones((len(X), int(self.kind != "zero")), dtype)
        if self.kind != "linear":
            return constant
        return jnp.hstack([constant, dot(X - self.centre, self.whitening).astype(dtype)])


def _moments(origin: Array, chunk: Rows) -> tuple[Array, None]:
    columns = jnp.column_stack([jnp.ones_like(chunk.weight), chunk.X - origin])
    return dot(columns.T * chunk.weight, columns), None


@jax.jit
def _whiten(origin: Array, moments: Array) -> tuple[Array, Array]:
    shift = moments[0, 1:] / moments[0, 0]
    covariance = moments[1:, 1:] / moments[0, 0] - jnp.outer(shift, shift)
    spread = safe_sqrt(jnp.diagonal(covariance))
    inverse_spread = jnp.where(spread > 0, 1 / spread, 0)
    values, vectors = jnp.linalg.eigh(covariance * jnp.outer(inverse_spread, inverse_spread))
    independent = values > jnp.finfo(values.dtype).eps ** 0.75 * values.max()
    return origin + shift, inverse_spread[:, None] * vectors * jnp.where(independent, lax.rsqrt(values), 0)


class Problem(Module):
    """Fit y ≈ trend + f, where f has covariance `kernel` and row i has noise variance lam / weight[i].

    `dtype` is that of the large arrays. Inputs and parameters stay as wide as JAX allows, so centring loses nothing.
    """

    kernel: Kernel
    lam: Array
    trend: Trend
    data: Data
    dtype: np.dtype = eqx.field(static=True)

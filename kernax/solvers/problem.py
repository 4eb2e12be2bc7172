"""The regression problem that solvers are given."""

from typing import Any

import equinox as eqx
import numpy as np

from kernax.arrays import Array, dot, safe_sqrt, stop_gradient, transforming, xp
from kernax.device import on_cpu
from kernax.engine import engine, host_available, program
from kernax.kernels import Kernel
from kernax.linalg.lapack import eigh
from kernax.linalg.tiles import padded_size
from kernax.parameters import Struct
from kernax.precision import widest
from kernax.solvers.rows import Data, Pass

MEANS = ("zero", "constant", "linear")


class Trend(Struct):
    """The unpenalised part of the mean, offset + H(x) · β, where solvers estimate β by generalised least squares.

    Attributes:
        kind: "zero", "constant" or "linear": H has 0, 1 or 1 + d columns.
        offset: (t,), taken off y first so that a large level costs no precision.
        centre, whitening: For "linear", (d,) and (d, d): they make H's columns orthonormal over the training rows.
            A constant or collinear direction gets a column of zeros.
    """

    kind: str = eqx.field(static=True)
    offset: Array
    centre: Array | None = None
    whitening: Array | None = None

    @staticmethod
    def of(kind: str, data: Data) -> "Trend":
        """The basis for these rows. Fits do not depend on its choice, so it carries no derivative."""
        if kind == "zero":
            return Trend(kind, np.zeros(data.y.shape[1], widest()))
        data = stop_gradient(data)
        # NumPy's argmax would expand one broadcast weight to every row.
        uniform = not transforming() and isinstance(data.weight, np.ndarray) and data.weight.strides == (0,)
        heaviest = 0 if uniform else data.weight.argmax()
        offset = data.y[heaviest].astype(widest())
        if kind == "constant":
            return Trend(kind, offset)
        centre = data.X[heaviest].astype(widest())
        size = min(padded_size(len(data.X)), 4096 if on_cpu() else 65536)
        with engine(host_available()):
            return Trend(kind, offset, *_whiten(centre, Pass(_moments, size).over(data, centre)[0]))

    def basis(self, X: Array, dtype: Any) -> Array:
        """H(X), of shape (n, q)."""
        constant = xp.ones((len(X), int(self.kind != "zero")), dtype)
        if self.centre is None or self.whitening is None:
            return constant
        return xp.hstack([constant, dot(X - self.centre, self.whitening).astype(dtype)])


def _moments(origin: Array, chunk: Data) -> tuple[Array, None]:
    columns = xp.column_stack([xp.ones_like(chunk.weight), chunk.X - origin])
    return dot(columns.T * chunk.weight, columns), None


@program
def _whiten(origin: Array, moments: Array) -> tuple[Array, Array]:
    shift = moments[0, 1:] / moments[0, 0]
    covariance = moments[1:, 1:] / moments[0, 0] - shift[:, None] * shift
    spread = safe_sqrt(xp.diagonal(covariance))
    inverse_spread = xp.where(spread > 0, 1 / spread, 0)
    values, vectors = eigh(covariance * xp.outer(inverse_spread, inverse_spread))
    independent = values > xp.finfo(values.dtype).eps ** 0.75 * values.max()
    return origin + shift, inverse_spread[:, None] * vectors * xp.where(independent, values**-0.5, 0)


class Problem(Struct):
    """Fit y ≈ trend + f, where f has covariance `kernel` and row i has noise variance lam / weight[i].

    `dtype` is that of the large arrays. Inputs and parameters stay as wide as JAX allows, so centring loses nothing.
    `on_host` says which engine the data is laid out for.
    """

    kernel: Kernel
    lam: Array
    trend: Trend
    data: Data
    dtype: np.dtype = eqx.field(static=True)
    on_host: bool = eqx.field(static=True, default=False)

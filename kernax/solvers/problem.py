"""The regression problem that solvers are given."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from kernax.arrays import Array, concrete, dot, namespace, safe_sqrt, stop_gradient, transforming, xp
from kernax.device import make_room_to_compile, on_cpu
from kernax.engine import engine, host_available, program
from kernax.kernels import Kernel
from kernax.kernels.channels import Channels
from kernax.linalg.gram import join_triangles, weighted_triangle
from kernax.linalg.tiles import map_rows, padded_size
from kernax.parameters import Struct, replace
from kernax.precision import full_precision, widest
from kernax.solvers.rows import Data, Pass

MEANS = ("zero", "constant", "linear")

# A direction of X is real if it varies by this many times the rounding of its columns.
_RANK_MARGIN = 4

# It is faint below this share of the strongest, and then needs so many standard errors of effect on an output.
_FAINT, _SIGNIFICANT, _MOST_TESTED_OUTPUTS = 2e-6, 4, 64


class Trend(Struct):
    """The unpenalised part of the mean, offset + H(x) · β, where solvers estimate β by generalised least squares.

    Attributes:
        kind: "zero", "constant" or "linear": H has 0, 1 or 1 + d columns.
        offset: (t,), taken off y first so that a large level costs no precision.
        centre, whitening: For "linear", (d,) and (d, d): they make H's columns orthonormal over the training rows.
            A constant or collinear direction gets a column of zeros.
        channels: If the rows are stacked, what turns the basis at their points into theirs.
    """

    kind: str = eqx.field(static=True)
    offset: Array
    centre: Array | None = None
    whitening: Array | None = None
    channels: Channels | None = None

    @staticmethod
    def of(kind: str, data: Data, channels: Channels | None = None) -> Trend:
        """The basis for these rows. Fits do not depend on its choice, so it carries no derivative."""
        if kind == "zero":
            return Trend(kind, np.zeros(data.y.shape[1], widest()))
        if channels is not None:
            # Each channel's level is already off y, and its weight is in units of its own.
            trend = Trend.of(kind, Data(data.X[:, :-1], data.y, (data.weight > 0).astype(widest())))
            return replace(trend, offset=np.zeros(1, widest()), channels=channels.seen_in(data.X, data.weight))
        data = stop_gradient(data)
        # NumPy's argmax would expand one broadcast weight to every row.
        uniform = not transforming() and isinstance(data.weight, np.ndarray) and data.weight.strides == (0,)
        heaviest = 0 if uniform else data.weight.argmax()
        offset = data.y[heaviest].astype(widest())
        if kind == "constant":
            return Trend(kind, offset)
        origin = data.X[heaviest].astype(widest())
        size = min(padded_size(len(data.X)), 4096 if on_cpu() else 65536)
        with engine(host_available()):
            root = Pass(_triangle, size, join_triangles).over(data, (origin, offset))[0]
            return Trend(kind, offset, *_whiten(origin, root, xp.count_nonzero(data.weight)))

    def basis(self, X: Array, dtype: Any) -> Array:
        """H(X), of shape (n, q)."""
        return self.point_basis(X, dtype) if self.channels is None else self.channels.basis(self, X, dtype)

    def point_basis(self, X: Array, dtype: Any) -> Array:
        """H at points."""
        constant = xp.ones((len(X), int(self.kind != "zero")), dtype)
        if self.centre is None or self.whitening is None:
            return constant
        return xp.hstack([constant, dot(X - self.centre, self.whitening).astype(dtype)])

    def basis_slopes(self, directions: Array, dtype: Any) -> Array:
        """Its slopes along some directions (n, d)."""
        flat = xp.zeros((len(directions), int(self.kind != "zero")), dtype)
        return flat if self.whitening is None else xp.hstack([flat, dot(directions, self.whitening).astype(dtype)])

    def used_columns(self) -> Array:
        """(q,): whether each column of H is other than zeros."""
        used: Any = np.ones(int(self.kind != "zero"), bool)
        used = used if self.whitening is None else namespace(self.whitening).append(used, self.whitening.any(axis=0))
        return used if self.channels is None else self.channels.used_columns(used)

    def why_incomplete(self) -> str:
        """Why new rows could call for another basis, if they could and the values are known."""
        is_whole = (used := concrete(self.used_columns())) is None or used.all()
        return "" if is_whole else "its rows do not yet fix every part of the mean. Use a simpler mean, or more rows."

    def for_draws(self, count: int) -> Trend:
        """For so many outputs, with nothing taken off them."""
        return replace(self, offset=np.zeros(count, widest()))


def _triangle(origins: tuple[Array, Array], chunk: Data) -> tuple[Array, None]:
    columns = xp.ones_like(chunk.weight), chunk.X - origins[0], (chunk.y - origins[1])[:, :_MOST_TESTED_OUTPUTS]
    return weighted_triangle(xp.column_stack(columns), chunk.weight), None


@program
def _whiten(origin: Array, root: Array, rows: Array) -> tuple[Array, Array]:
    """The centre and the whitening, from the R of [1, X − origin, y]. Unlike a covariance, it keeps every digit."""
    inputs, outputs, root = slice(1, len(origin) + 1), slice(len(origin) + 1, None), root / root[0, 0]
    centre, deviations = origin + root[0, inputs], root[inputs, inputs]
    spread = xp.linalg.norm(deviations, axis=0)
    # A column's entries are rounded in proportion to their size, however little they vary.
    rounding = _RANK_MARGIN * xp.finfo(root.dtype).eps * (xp.abs(centre) + len(origin) * spread)
    inverse_spread = xp.where(spread > rounding, 1 / spread, 0)
    with full_precision():
        images, values, directions = xp.linalg.svd(deviations * inverse_spread)
    directions = inverse_spread[:, None] * directions.T
    floor = xp.linalg.norm(rounding[:, None] * directions, axis=0)
    # A faint direction may be no more than the rounding of columns that were stored in float32, or to a few places.
    # It is kept if y follows it.
    explained, left = xp.abs(dot(images.T, root[inputs, outputs])), xp.linalg.norm(root[outputs, outputs], axis=0)
    followed = xp.any(explained * safe_sqrt(rows - len(origin) - 1.0) > _SIGNIFICANT * left, axis=1)
    real = (values > floor) & (floor > 0) & (followed | (values > _FAINT * values[0]))
    return centre, directions * xp.where(real, 1 / values, 0)


class Problem(Struct):
    """Fit y ≈ trend + f, where f has covariance `kernel` and row i has noise variance lam / weight[i].

    `dtype` is that of the large arrays. Inputs and parameters stay as wide as JAX allows, so centring loses nothing.
    `on_host` says which engine the data is laid out for. `heavy` is the weight past which `capped` applies, if any.
    `layout` is what a solver has worked out from the rows once and for all, such as their order.
    """

    kernel: Kernel
    lam: Array
    trend: Trend
    data: Data
    dtype: np.dtype = eqx.field(static=True)
    on_host: bool = eqx.field(static=True, default=False)
    heavy: Array | None = None
    layout: Any = None

    def for_xla(self, data: Data) -> Problem:
        """The problem with its rows laid out for XLA."""
        problem = replace(self, data=data, on_host=False)
        make_room_to_compile((jax.tree.structure(problem), data.X.shape, data.y.shape))
        return problem

    def capped(self) -> Problem:
        """The problem with no heavy row's noise below rounding, 1e-11 of its k(x, x).

        The other rows could not be resolved beside it, and λ would have to rise for them all.
        """
        if self.heavy is None:
            return self
        with engine(host_available()):
            size = map_rows(lambda X: self.kernel.runnable().diagonal(X, X.dtype), self.data.X, widest())
            most = self.lam / (least_noise(self.dtype) * xp.where(size > 0, size, 1))
            capped = xp.minimum(self.data.weight, xp.maximum(most, self.heavy))
        return replace(self, data=self.data._replace(weight=xp.where(self.lam > 0, capped, self.data.weight)))


def least_noise(dtype: np.dtype) -> float:
    """The least noise, as a share of k(x, x), that a solve of this precision resolves."""
    return float(np.finfo(dtype).eps) ** 0.7

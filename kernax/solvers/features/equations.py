"""The normal equations of m features, whichever they are.

With A = [features, H], the fit minimises ‖S(y − offset − Aθ)‖² + λ · penalty(θ), which leaves the trend free. It works
in a basis θ = Pu chosen to be well conditioned, where the normal equations are (G + λΠ) u = b.
"""

import abc
from typing import Any, NamedTuple

import jax

from kernax.arrays import Array, dot, materialised, safe_sqrt, stop_gradient, xp
from kernax.engine import program
from kernax.kernels import Kernel
from kernax.linalg.gram import assemble, gram_blocks, inverse_root
from kernax.parameters import Module
from kernax.solvers.base import residual_limit
from kernax.solvers.problem import Trend
from kernax.solvers.rows import Data


class Columns(NamedTuple):
    """A = [features, H] at some rows, (n, M). Its products do not copy it."""

    features: Array
    trend: Array

    def times(self, theta: Array) -> Array:
        """Aθ, in θ's dtype."""
        weights, beta = xp.split(theta, [self.features.shape[1]])
        return dot(self.features, weights.astype(self.features.dtype)).astype(theta.dtype) + dot(self.trend, beta)

    def sums(self, R: Array) -> Array:
        """AᵀR, in R's dtype."""
        return xp.hstack([dot(R.T.astype(part.dtype), part).astype(R.dtype) for part in self]).T


class Design(Module):
    """The M columns A(x): m features, then the trend's q."""

    kernel: Kernel
    trend: Trend

    @abc.abstractmethod
    def features(self, X: Array) -> Array:
        """(n, m). Its dtype is that of every array with an entry per row and feature."""

    def columns(self, X: Array) -> Columns:
        """A(X)."""
        return Columns(self.features(X), self.trend.basis(X, X.dtype))

    def unpenalised(self, dtype: Any) -> Array:
        """(q,): 1 for each column of H, but 0 for a column of zeros, which the penalty then holds at 0."""
        return xp.asarray(self.trend.used_columns(), dtype)


class Basis(Module):
    """A design in the coordinates u, with the λ to solve at."""

    design: Design
    lam: Array

    @abc.abstractmethod
    def strips(self, X: Array) -> tuple[list[Array], Array]:
        """Strips of (A(X) P)ᵀ, (M, n), at training rows, and the prior variance (n,) that the features leave out."""

    @abc.abstractmethod
    def penalty(self) -> Array:
        """Π, (M, M)."""

    @abc.abstractmethod
    def expand(self, u: Array) -> Array:
        """Pu."""

    @abc.abstractmethod
    def reduce(self, sums: Array) -> Array:
        """Pᵀ · sums, where sums = A(X)ᵀ R at training rows."""

    def descent(self, u: Array, slope: Array) -> Array:
        """b − (G + λΠ) u, from the `Misfit`'s slope at u."""
        return self.reduce(slope) - self.lam * dot(self.penalty(), u)

    def log_volume(self) -> Array | float:
        """log |det P|, from coordinates in which the penalty of the features is the identity."""
        return 0.0


class Normal(NamedTuple):
    """The solved normal equations, in the basis's coordinates.

    Attributes:
        u: (M, t).
        root: R, lower triangular, with (G + λΠ)⁻¹ = RᵀR.
        condition: An estimate of the condition number of G + λΠ, scaled to a unit diagonal.
        left_out: The weighted sum of the prior variance that the features leave out.
    """

    u: Array
    root: Array
    condition: Array
    left_out: Array


class Misfit(NamedTuple):
    """Sums over the rows, for r = y − offset − Aθ: AᵀS²r (M, t), ‖Sr‖² (t,) and ‖S(y − offset)‖² (t,)."""

    slope: Array
    squares: Array
    total: Array


def moments(basis: Basis, chunk: Data) -> tuple[tuple, None]:
    """A chunk's share of G, b and `left_out`."""
    strips, left_out = basis.strips(chunk.X)
    # Without the barrier, XLA takes the root again for every feature.
    root, dtype = materialised(safe_sqrt(chunk.weight)), strips[0].dtype
    strips = [strip * root.astype(dtype) for strip in strips]
    Y = ((chunk.y - basis.design.trend.offset) * root[:, None]).astype(dtype)
    sums = gram_blocks(strips), xp.vstack([dot(strip, Y) for strip in strips]), xp.sum(chunk.weight * left_out)
    return jax.tree.map(lambda part: part.astype(root.dtype), sums), None


@program
def solve_normal(basis: Basis, sums: tuple) -> Normal:
    """Solve, given the sums of `moments`."""
    matrix = assemble(sums[0]) + basis.lam * basis.penalty()
    root = inverse_root(matrix)
    condition = stop_gradient(xp.max(xp.diagonal(matrix) * xp.sum(root**2, axis=0)))
    return Normal(dot(dot(root, sums[1]).T, root).T, root, condition, sums[2])


def residuals(design: Design, columns: Columns, theta: Array, chunk: Data) -> tuple[Misfit, Array]:
    """A chunk's share of the `Misfit`, and its S²r."""
    Y, weight = chunk.y - design.trend.offset, chunk.weight[:, None]
    residual = Y - columns.times(theta)
    weighted = weight * residual
    slope = columns.sums(weighted)
    return Misfit(slope, xp.sum(weighted * residual, axis=0), xp.sum(weight * Y**2, axis=0)), weighted


def misfit(shared: tuple[Design, Array], chunk: Data) -> tuple[Misfit, None]:
    """A chunk's share of the `Misfit` of (design, θ)."""
    design, theta = shared
    return residuals(design, design.columns(chunk.X), theta, chunk)[0], None


def excess(basis: Basis, normal: Normal, sums: Misfit) -> Array:
    """How far the minimised sum of squares lies above its true minimum, (t,)."""
    slope = basis.descent(normal.u, sums.slope)
    return stop_gradient(xp.sum(dot(normal.root, slope) ** 2, axis=0))


def relative_error(basis: Basis, normal: Normal, sums: Misfit) -> Array:
    """The true residual of the normal equations, in the norm that bounds ‖fit − exact fit‖ / ‖y‖ at the rows."""
    total = stop_gradient(sums.total)
    return xp.sqrt(xp.max(excess(basis, normal, sums) / xp.where(total > 0, total, 1)))


def least_quadratic(basis: Basis, u: Array, sums: Misfit) -> Array:
    """The minimised sum over λ, (t,). It equals rᵀ(K + λ / weight)⁻¹r, for r = y less its fitted trend."""
    return sums.squares / basis.lam + xp.sum(u * dot(basis.penalty(), u), axis=0)


def spread(basis: Basis, normal: Normal) -> Array:
    """C, (M, M), such that θ has covariance CCᵀ."""
    return basis.expand(xp.sqrt(basis.lam) * normal.root.T)


def well_conditioned(normal: Normal, dtype: Any) -> Array:
    """Whether rounding in G leaves the solution, and its covariance, meaningful."""
    return normal.condition * xp.finfo(dtype).eps <= residual_limit(dtype)

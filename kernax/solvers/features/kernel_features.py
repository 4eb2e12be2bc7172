"""A kernel's own features, and a basis for them that survives any scaling and exact dependence."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import qr, solve_triangular

from kernax.arrays import Array, dot, stop_gradient, xp
from kernax.engine import program
from kernax.linalg.gram import as_strips, join_triangles, weighted_triangle
from kernax.solvers.features.equations import Basis, Design
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data

# A column counts as a combination of others if they reproduce it to this many times √M·eps of its length.
_RANK_MARGIN = 8


def vanishing(dtype: jnp.dtype) -> float:
    """A stand-in for 0 whose square is still a normal number: 1e-123 in float64."""
    return float(jnp.finfo(dtype).tiny) ** 0.4


class KernelFeatures(Design):
    """Ψ = Φ√v, so that K = ΨΨᵀ.

    Attributes:
        floor: Added to v. It changes no value, and gives a feature of variance 0 its true derivative.
    """

    floor: Array

    def features(self, X: Array) -> Array:
        features, variances = self.kernel.features(X)
        return features * xp.sqrt(variances + self.floor)


class PlainBasis(Basis):
    """P = I, which serves features that are far from dependent.

    Attributes:
        present: (m,), False for features of variance 0.
    """

    present: Array

    def strips(self, X: Array) -> tuple[list[Array], Array]:
        return as_strips(xp.hstack(self.design.columns(X)).T), xp.zeros(len(X), X.dtype)

    def penalised(self) -> Array:
        """The penalty's diagonal before any change of basis, (M,)."""
        return xp.append(xp.ones(len(self.present), self.lam.dtype), 1 - self.design.unpenalised(self.lam.dtype))

    def penalty(self) -> Array:
        return xp.diag(self.penalised())

    def expand(self, u: Array) -> Array:
        return u

    def reduce(self, sums: Array) -> Array:
        return sums

    def dependent(self) -> Array:
        """How many columns are combinations of the others at the training rows."""
        return xp.zeros((), int)


class WhiteBasis(PlainBasis):
    """P such that G + λΠ = I. No result depends on P, so it carries no derivative.

    Attributes:
        null: (M,), True where A(X) P is only rounding, and is taken as 0. Left in, it would be fitted to the noise.
        null_slope: 1 if those columns keep their derivative. At λ = 0 leaving the null space is a jump, and it is 0.
    """

    matrix: Array
    volume: Array
    null: Array
    null_slope: Array

    def strips(self, X: Array) -> tuple[list[Array], Array]:
        rows = dot(self.matrix.T, xp.hstack(self.design.columns(X)).T)
        zero = self.null_slope * (rows - stop_gradient(rows))
        return as_strips(xp.where(self.null[:, None], zero, rows)), xp.zeros(len(X), X.dtype)

    def penalty(self) -> Array:
        return dot(self.matrix.T * self.penalised(), self.matrix)

    def expand(self, u: Array) -> Array:
        return dot(self.matrix, u)

    def reduce(self, sums: Array) -> Array:
        return xp.where(self.null[:, None], 0, dot(self.matrix.T, sums))

    def log_volume(self) -> Array:
        return self.volume

    def dependent(self) -> Array:
        return self.null.sum()


@program
def plain_basis(problem: Problem, row: Array) -> PlainBasis:
    """The features of the problem's kernel as they are. λ = 0 is solved as the limit of small λ."""
    small = vanishing(row.dtype)
    lam = problem.lam.astype(row.dtype) + small
    design = KernelFeatures(problem.kernel, problem.trend, stop_gradient(lam) * small)
    return PlainBasis(design, lam, problem.kernel.features(row)[1] > 0)


def triangle(design: Design, chunk: Data) -> tuple[Array, None]:
    """R, (M, M), with RᵀR = AᵀS²A over a chunk."""
    return weighted_triangle(jnp.hstack(design.columns(chunk.X)), chunk.weight), None


@jax.jit
def white_basis(plain: PlainBasis, data_root: Array) -> WhiteBasis:
    """Whiten `plain`, given the `triangle` of all the rows."""
    lam, penalised, eps = lax.stop_gradient(plain.lam), plain.penalised(), jnp.finfo(data_root.dtype).eps
    length = jnp.linalg.norm(data_root, axis=0)
    # Columns that the penalty dwarfs need no whitening. Kept unmixed, they also keep their relative accuracy.
    faint = length**2 <= eps * lam * penalised
    length = jnp.where(faint, 1, length)
    unit = jnp.where(faint, 0, data_root / length)

    directions, null = _null_directions(unit, faint)
    # With null directions first, making the basis triangular leaves them null.
    order = jnp.argsort(~null, stable=True)
    directions, null = directions[:, order], null[order]
    seen, directions = jnp.where(null, 0, dot(unit, directions)), directions / length[:, None]
    root = join_triangles(seen, jnp.sqrt(lam * penalised)[:, None] * directions)
    alone = faint[order]
    root = jnp.where((alone[:, None] | alone) & ~jnp.eye(len(root), dtype=bool), 0, root)
    matrix = solve_triangular(root, directions.T, trans="T").T
    volume = -jnp.sum(jnp.log(length)) - jnp.sum(jnp.log(jnp.abs(jnp.diagonal(root))))
    null_slope = (lam > 2 * vanishing(lam.dtype)).astype(lam.dtype)
    return WhiteBasis(plain.design, plain.lam, plain.present, matrix, volume, null, null_slope)


def _null_directions(unit: Array, faint: Array) -> tuple[Array, Array]:
    """The identity, with the column of each dependent feature replaced by a null vector, and which those are."""
    size = len(unit)
    cutoff, identity = _RANK_MARGIN * size**0.5 * jnp.finfo(unit.dtype).eps, jnp.eye(size, dtype=unit.dtype)
    root, pivots = qr(unit, mode="r", pivoting=True)
    kept = jnp.abs(jnp.diagonal(root)) > cutoff
    independent, dependent = jnp.where(kept[:, None] & kept, root, identity), jnp.where(kept[:, None] & ~kept, root, 0)
    mixture = solve_triangular(independent, dependent)
    # A trace of rounding from a column of small scale would be magnified into a real part of the null vector. It is
    # the larger, the nearer that column is to the others.
    real = jnp.abs(mixture) > cutoff * jnp.linalg.norm(solve_triangular(independent, identity), axis=1, keepdims=True)
    cleaned = jnp.where(real, mixture, 0)
    # The entries that remain take up what the trace had explained, by a step of steepest descent.
    step = jnp.where(real, dot(independent.T, dependent - dot(independent, cleaned)), 0)
    moved = jnp.sum(dot(independent, step) ** 2, axis=0)
    cleaned += step * jnp.sum(step**2, axis=0) / jnp.where(moved > 0, moved, 1)
    still_null = jnp.linalg.norm(dependent - dot(independent, cleaned), axis=0) <= cutoff
    mixture = jnp.where(still_null, cleaned, jnp.where(jnp.abs(mixture) > cutoff, mixture, 0))
    back = jnp.argsort(pivots)
    return (identity - mixture)[back][:, back], ~kept[back] & ~faint

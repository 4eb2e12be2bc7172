"""The eigendecomposition solver, for singular and indefinite systems."""

import equinox as eqx
import jax.numpy as jnp

from kernax.linalg.system import System, outer_tiles
from kernax.linalg.tiles import TileFunction, dense, padded_size
from kernax.parameters import replace
from kernax.precision import Array, dot, full_precision, transforming
from kernax.solvers.base import NOT_FINITE, Job, Report, Solution, SolverError
from kernax.solvers.dual.factor import Factor, true_residual
from kernax.solvers.dual.solver import DualSolver
from kernax.solvers.problem import Problem


class EigenFactor(Factor):
    """S K S = V diag(values) Vᵀ, which serves every λ.

    Attributes:
        counted: False for as many of the eigenvalues nearest 0 as there are rows of weight zero.
    """

    vectors: Array
    values: Array
    counted: Array
    lam: Array
    size: int = eqx.field(static=True)

    @property
    def cutoff(self) -> Array:
        return (
            self.counted.sum().astype(self.values.dtype) * jnp.finfo(self.values.dtype).eps * jnp.abs(self.values).max()
        )

    @property
    def kept(self) -> Array:
        return jnp.abs(self.values + self.lam) > self.cutoff

    @property
    def inverse_values(self) -> Array:
        return jnp.where(self.kept, 1 / jnp.where(self.kept, self.values + self.lam, 1), 0)

    def solve(self, R: Array) -> Array:
        return dot(self.vectors, self.inverse_values[:, None] * dot(R.T, self.vectors).T)

    def quadratic(self, R: Array) -> Array:
        return dot(dot(R.T, self.vectors) ** 2, self.inverse_values)

    def logdet(self) -> Array:
        return jnp.sum(jnp.log(jnp.where(self.counted, self.values + self.lam, 1)))

    def inverse_tiles(self) -> TileFunction:
        return outer_tiles(self.vectors * self.inverse_values, self.vectors, self.size)

    def sound(self) -> Array:
        return jnp.all(jnp.isfinite(self.values))

    def invertible(self) -> Array:
        return jnp.all(self.kept | ~self.counted)

    def report(self, system: System, alpha: Array, target: Array, Y: Array) -> Report:
        # A least-squares solution need not have a small residual.
        residual = true_residual(system, alpha, target, Y)
        return Report("Eigen", self.sound() & jnp.isfinite(residual), residual, jnp.sum(self.kept & self.counted))

    def unexplained(self, H: Array) -> Array:
        # As λ → 0 the trend must first explain what K cannot: the null space counts with a huge weight.
        if H.shape[1] == 0:
            return H
        outside = dot(self.vectors, jnp.where(self.kept[:, None], 0, dot(H.T, self.vectors).T))
        with full_precision():
            real = jnp.linalg.norm(outside, axis=0) > jnp.finfo(H.dtype).eps ** 0.4 * jnp.linalg.norm(H, axis=0)
        return jnp.where(real, outside / jnp.where(self.cutoff > 0, self.cutoff, 1), 0)


class Eigen(DualSolver):
    """Solve by eigendecomposition: α = (K + λI)⁺y. About twenty times Cholesky's cost, but it takes any symmetric K.

    Eigenvalues of magnitude below n·eps·max are cut and negative ones are kept. At λ = 0 the fit therefore
    interpolates where K is invertible, and is the least-squares fit of least norm where it is not.

    Example:
        >>> import kernax as kx
        >>> kx.Ridge(kx.RBF(), lam=0.0, solver=kx.Eigen()).fit([0.0, 0.0], [1.0, 3.0]).predict([0.0]).round(6)
        array([2.])
    """

    def factorise(self, system: System) -> EigenFactor:
        rows = len(system.X)
        values, vectors = jnp.linalg.eigh(
            dense(system.kernel_tile, rows, system.size, system.dtype), symmetrize_input=False
        )
        counted = jnp.argsort(jnp.argsort(-jnp.abs(values))) < system.active.sum()
        # Rows of weight zero are exactly zero in every solution.
        vectors = jnp.where(system.active[:, None], vectors, 0)
        return EigenFactor(vectors, values, counted, system.lam.astype(system.dtype), system.size)

    def memory_needed(self, problem: Problem, job: Job) -> float:
        return 5 * padded_size(len(problem.data.X)) ** 2 * problem.dtype.itemsize

    def fit(self, problem: Problem) -> Solution:
        posterior, factor, report = super().fit(problem)
        if transforming():
            return posterior, factor, report
        if not report.ok:
            raise SolverError(NOT_FINITE)
        cut = int((problem.data.weight > 0).sum()) - int(report.rank)
        note = f"K + λI is singular to working precision: {cut} of its eigenvalues were cut." if cut else ""
        return posterior, factor, replace(report, note=note)

"""The eigendecomposition solver, for singular and indefinite systems."""

from typing import ClassVar

import numpy as np

from kernax.arrays import Array, dot, transforming, xp
from kernax.linalg.lapack import eigh
from kernax.linalg.system import System
from kernax.linalg.tiles import dense, padded_size
from kernax.parameters import replace
from kernax.precision import full_precision
from kernax.solvers.base import Job, Report, Solution
from kernax.solvers.dual.factor import Factor, true_residual
from kernax.solvers.dual.solver import DirectSolver
from kernax.solvers.problem import Problem

# Past this many rows a decomposition takes minutes, and a singular system gets jitter instead.
MOST_DECOMPOSED = 10_000


class EigenFactor(Factor):
    """S K S = V diag(values) Vᵀ, which serves every λ.

    Attributes:
        counted: False for as many of the eigenvalues nearest 0 as there are rows of weight zero.
    """

    vectors: Array
    values: Array
    counted: Array
    lam: Array

    is_whole: ClassVar[bool] = True

    @property
    def rows(self) -> int:
        return len(self.values)

    @property
    def cutoff(self) -> Array:
        return (
            self.counted.sum().astype(self.values.dtype) * xp.finfo(self.values.dtype).eps * xp.abs(self.values).max()
        )

    @property
    def kept(self) -> Array:
        return xp.abs(self.values + self.lam) > self.cutoff

    @property
    def inverse_values(self) -> Array:
        return xp.where(self.kept, 1 / xp.where(self.kept, self.values + self.lam, 1), 0)

    def solve(self, R: Array) -> Array:
        return dot(self.vectors, self.inverse_values[:, None] * dot(R.T, self.vectors).T)

    def quadratic(self, R: Array) -> Array:
        return dot(dot(R.T, self.vectors) ** 2, self.inverse_values)

    def logdet(self) -> Array:
        return xp.sum(xp.log(xp.where(self.counted, self.values + self.lam, 1)))

    def whole_inverse(self, ok: Array) -> Array:
        return dot(self.vectors * self.inverse_values, self.vectors.T)

    def sound(self) -> Array:
        return xp.all(xp.isfinite(self.values))

    def invertible(self) -> Array:
        return xp.all(self.kept | ~self.counted)

    def report(self, system: System, alpha: Array, target: Array, Y: Array) -> Report:
        # A least-squares solution need not have a small residual.
        residual = true_residual(system, alpha, target, Y)
        return Report("Eigen", self.sound() & xp.isfinite(residual), residual, xp.sum(self.kept & self.counted))

    def unexplained(self, H: Array) -> Array:
        # As λ → 0 the trend must first explain what K cannot: the null space counts with a huge weight.
        if H.shape[1] == 0:
            return H
        outside = dot(self.vectors, xp.where(self.kept[:, None], 0, dot(H.T, self.vectors).T))
        with full_precision():
            real = xp.linalg.norm(outside, axis=0) > xp.finfo(H.dtype).eps ** 0.4 * xp.linalg.norm(H, axis=0)
        return xp.where(real, outside / xp.where(self.cutoff > 0, self.cutoff, 1), 0)


class Eigen(DirectSolver):
    """Solve by eigendecomposition: α = (K + λI)⁺y. About twenty times Cholesky's cost, but it takes any symmetric K.

    Eigenvalues of magnitude below n·eps·max are cut and negative ones are kept. At λ = 0 the fit therefore
    interpolates where K is invertible, and is the least-squares fit of least norm where it is not.

    Examples:
        >>> import kernax as kx
        >>> kx.Ridge(kx.RBF(), lam=0.0, solver=kx.Eigen()).fit([0.0, 0.0], [1.0, 3.0]).predict([0.0]).round(6)
        array([2.])
    """

    def factorise(self, system: System) -> EigenFactor:
        values, vectors = eigh(dense(system.kernel_tile, len(system.X), system.size, system.dtype))
        counted = xp.argsort(xp.argsort(-xp.abs(values))) < system.active.sum()
        # Rows of weight zero are exactly zero in every solution.
        vectors = xp.where(system.active[:, None], vectors, 0)
        return EigenFactor(vectors, values, counted, system.lam.astype(system.dtype))

    def resolves_singular(self, problem: Problem) -> bool:
        return len(problem.data.X) <= MOST_DECOMPOSED

    def memory_needed(self, problem: Problem, job: Job) -> float:
        return 5 * padded_size(len(problem.data.X)) ** 2 * problem.dtype.itemsize

    def fit(self, problem: Problem) -> Solution:
        solution = super().fit(problem)
        cut = 0 if transforming() else np.count_nonzero(problem.data.weight) - int(solution.report.rank)
        note = f"K + λI is singular to working precision: {cut} of its eigenvalues were cut." if cut else ""
        return solution._replace(report=replace(solution.report, note=note))

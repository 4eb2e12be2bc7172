"""Correlated outputs that are all measured at every point, for the price of decomposing one output's kernel matrix.

The system is then K ⊗ M + λI, for the points' scaled kernel matrix K and the outputs' scaled mixing M. With
K = U diag(s) Uᵀ and M = Q diag(e) Qᵀ, its eigenvectors are U ⊗ Q and its eigenvalues s ⊗ e + λ.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, concrete, dot, stop_gradient, transforming, xp
from kernax.engine import host_available, host_factors, program, with_reverse_rule
from kernax.kernels.base import Kernel
from kernax.kernels.channels import indicators
from kernax.linalg.cross import cross_matrix, multiply
from kernax.linalg.host_system import system_of
from kernax.linalg.lapack import eigh
from kernax.linalg.system import System
from kernax.linalg.tiles import dense, tiles_of
from kernax.parameters import replace
from kernax.solvers.base import Evidence, Job, Posterior, Report, Solution, Solver, nan_unless, residual_limit
from kernax.solvers.cholesky import Cholesky
from kernax.solvers.dual.detrending import Detrended, detrend, scaled
from kernax.solvers.dual.evidence import unweighted
from kernax.solvers.dual.factor import Factor, Factoriser, relative_norm
from kernax.solvers.dual.posterior import DualPosterior
from kernax.solvers.planner import Auto
from kernax.solvers.problem import Problem

# Up to this many stacked rows, or for two outputs, factoring them all is as quick.
_FEW_ROWS = 512


class _Parts(NamedTuple):
    """The points' system, whose own λ is not used; M; and λ."""

    points: System
    mixing: Array
    lam: Array

    @staticmethod
    def of(system: Any) -> _Parts:
        kernel = system.kernel
        root = system.root_weight.reshape(-1, len(kernel.own))
        points = system_of(kernel.kernel, stop_gradient(system.lam), system.X[:: root.shape[1], :-1], root[:, 0])
        sizes = root[0] / root[0, 0]
        return _Parts(points, sizes[:, None] * kernel.mixing.astype(root.dtype) * sizes, system.lam.astype(root.dtype))

    def matrix(self) -> Array:
        """K."""
        return dense(self.points.kernel_tile, len(self.points.X), self.points.size, self.points.dtype)


def _times(left: Array, right: Array, R: Array) -> Array:
    """(left ⊗ right) R."""
    table = dot(left, R.reshape(len(left), -1)).reshape(len(left), len(right), -1)
    return xp.einsum("jk,ikc->ijc", right, table, optimize=True).reshape(R.shape)


class KroneckerFactor(Factor):
    """s and U, e and Q, and λ."""

    values: Array
    vectors: Array
    output_values: Array
    output_vectors: Array
    lam: Array

    is_whole = True

    @staticmethod
    def of(parts: _Parts) -> KroneckerFactor:
        return KroneckerFactor(*eigh(parts.matrix()), *eigh(parts.mixing.copy()), parts.lam)

    @property
    def rows(self) -> int:
        return len(self.values) * len(self.output_values)

    @property
    def spectrum(self) -> Array:
        """The eigenvalues, (n, t)."""
        return self.values[:, None] * self.output_values + self.lam

    def solve(self, R: Array) -> Array:
        rotated = _times(self.vectors.T, self.output_vectors.T, R) / self.spectrum.reshape(-1, 1)
        return _times(self.vectors, self.output_vectors, rotated)

    def sound(self) -> Array:
        return self.spectrum.min() > 16 * xp.finfo(self.values.dtype).eps * self.spectrum.max()


class KroneckerPosterior(DualPosterior):
    """Takes the kernel between points, not between stacked rows."""

    kernel: Any

    def _products(self, Z: Array, V: Array) -> Array:
        """k(Z, X) · V."""
        count = len(self.kernel.own)
        sums = multiply(self.kernel.kernel, Z[:, :-1], self.X[::count, :-1], V.reshape(len(V) // count, -1))
        mixing = dot(indicators(Z, count), self.kernel.mixing).astype(V.dtype)
        return xp.sum(mixing[:, :, None] * sums.reshape(len(Z), count, -1), axis=1)

    def mean(self, Z: Array) -> Array:
        return self._with_trend(Z, self._products(Z, self.coefficients()))

    def moments(self, cache: Any, Z: Array) -> Array:
        parts, (alpha, _, solved_basis, inverse_gram), dtype = _Parts.of(self.system), self.solution, cache.values.dtype
        sums = self._products(Z, self.root_weight[:, None] * xp.hstack([alpha, solved_basis]))
        gap = self.trend.basis(Z, dtype) - sums[:, alpha.shape[1] :]
        cross = cross_matrix(self.kernel.kernel, Z[:, :-1], parts.points.X, dtype) * parts.points.root_weight
        sizes = self.root_weight[: len(parts.mixing)] / self.root_weight[0]
        outputs = dot(dot(indicators(Z, len(sizes)), self.kernel.mixing).astype(dtype) * sizes, cache.output_vectors)
        explained = xp.sum(dot(dot(cross, cache.vectors) ** 2, 1 / cache.spectrum) * outputs**2, axis=1)
        variance = self.kernel.runnable().diagonal(Z, dtype) - explained + xp.sum(dot(gap, inverse_gram) * gap, axis=1)
        return xp.column_stack([self._with_trend(Z, sums[:, : alpha.shape[1]]), xp.maximum(variance, 0)])

    def with_capacity(self, cache: Any, capacity: int) -> tuple[Posterior, Any]:
        return replace(DualPosterior(**vars(self)), solver=Cholesky()).with_capacity(cache, capacity)


class Kronecker(Factoriser):
    """Solves a model of stacked outputs at so many points. Any other rows go to `Auto`."""

    points: int = eqx.field(static=True)

    def _suits(self, problem: Problem, job: Job) -> bool:
        (X, _, weight), count = problem.data, len(problem.kernel.own)  # type: ignore[attr-defined]
        # Its fit has no derivative. Tuning may have set weights to zero, or taken some of the rows.
        is_whole = len(X) == self.points * count and (concrete(weight) is None or bool(np.all(concrete(weight))))
        has_job = job == "evidence" or (job == "fit" and not transforming())
        return is_whole and has_job and count > 2 and len(X) > _FEW_ROWS and problem.heavy is None

    def plan(self, problem: Problem, job: Job) -> tuple[Solver, ...]:
        if not self._suits(problem, job):
            return Auto().plan(problem, job)
        return super().plan(problem, job)

    def basis_size(self, kernel: Kernel, columns: int) -> float:
        return self.points

    def on_subset(self, rows: int) -> Solver:
        return Auto()

    def memory_needed(self, problem: Problem, job: Job) -> float:
        return 6 * self.points**2 * problem.dtype.itemsize

    def suits_host(self, kernel: Any, X: Array) -> bool:
        return host_available() and host_factors(kernel.kernel, X[: self.points, :-1])

    def padded_rows(self, rows: int) -> int:
        return rows

    def factorise(self, system: System) -> KroneckerFactor:
        return KroneckerFactor.of(_Parts.of(system))

    def fit(self, problem: Problem) -> Solution:
        return _fit(self, problem)

    def jitters(self, problem: Problem) -> Any:
        return (self.points * jitter for jitter in Cholesky().jitters(problem))

    def failure(self, problem: Problem) -> str:
        return Cholesky().failure(problem)

    def evidence(self, problem: Problem) -> Evidence:
        system, Y, H = scaled(problem)
        return unweighted(_evidence((_Parts.of(system), Y, H)), problem)


@program
def _fit(solver: Kronecker, problem: Problem) -> Solution:
    system, Y, H = scaled(problem)
    factor = KroneckerFactor.of(parts := _Parts.of(system))
    fitted = detrend(Y, H, factor.solve(xp.hstack([Y, H])))
    product = _times(parts.matrix(), parts.mixing, fitted.alpha) + parts.lam * fitted.alpha
    residual = relative_norm(product + dot(H, fitted.beta) - Y, Y)
    report = Report("Kronecker", factor.sound() & (residual <= residual_limit(Y.dtype)), residual, system.active.sum())
    return Solution(KroneckerPosterior(**vars(DualPosterior.of(solver, problem, system, fitted))), factor, report)


def _forward(inputs: tuple[_Parts, Array, Array]) -> tuple[Evidence, tuple[KroneckerFactor, Detrended]]:
    (_, Y, H), factor = inputs, KroneckerFactor.of(inputs[0])
    fitted = detrend(Y, H, factor.solve(xp.hstack([Y, H])))
    terms = Evidence(xp.sum((Y - dot(H, fitted.beta)) * fitted.alpha, axis=0), xp.sum(xp.log(factor.spectrum)))
    return nan_unless(factor.sound(), terms), (factor, fitted)


def _backward(saved: tuple[KroneckerFactor, Detrended], slopes: Evidence, wanted: tuple, inputs: tuple) -> tuple:
    """The cotangent of B is logdet · B⁻¹ − quadratic · ααᵀ, and those of K and M are its partial traces."""
    (factor, fitted), parts, quadratic = saved, inputs[0], slopes.quadratic[0]
    U, Q, inverse = factor.vectors, factor.output_vectors, slopes.logdet / factor.spectrum
    rotated = dot(U.T, alpha := fitted.alpha.reshape(inverse.shape))
    d_K = dot(U * dot(inverse, factor.output_values), U.T) - quadratic * dot(dot(alpha, parts.mixing), alpha.T)
    d_M = dot(Q * dot(factor.values, inverse), Q.T) - quadratic * dot(rotated.T * factor.values, rotated)
    d_points = parts.points.pull_back(tiles_of(d_K, parts.points.size), replace(wanted[0].points, lam=False))
    d_parts, d_Y = _Parts(d_points, d_M, inverse.sum() - quadratic * jnp.sum(alpha**2)), 2 * quadratic * fitted.alpha
    return nan_unless(factor.sound(), (d_parts, d_Y, -dot(d_Y, fitted.beta.T)))


_evidence = with_reverse_rule(_forward, _backward)

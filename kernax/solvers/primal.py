"""Ridge regression on a kernel's own features."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax.device import on_cpu
from kernax.kernels import Kernel
from kernax.parameters import replace
from kernax.precision import Array, concrete, dot, to_numpy, transforming, widest
from kernax.solvers.base import Job, Report, Solution, Solver, SolverError, nan_unless, residual_limit
from kernax.solvers.features.equations import (
    Design,
    Misfit,
    Normal,
    least_quadratic,
    relative_error,
    residuals,
    solve_normal,
    spread,
    well_conditioned,
)
from kernax.solvers.features.kernel_features import (
    PlainBasis,
    join_triangles,
    plain_basis,
    triangle,
    vanishing,
    white_basis,
)
from kernax.solvers.features.linear import linear_misfit, linear_moments, suits_host
from kernax.solvers.features.posterior import FeaturePosterior
from kernax.solvers.features.solver import FeatureSolver
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Rows

# Up to this condition number, the normal equations of the plain features keep about ten digits.
_PLAIN_CONDITION = 1e5


class PrimalPosterior(FeaturePosterior):
    """Adds the dual coefficients α, and which features have any variance."""

    alpha: Array
    present: Array

    def coefficients(self, rows: int) -> Array:
        return self.alpha[:rows].astype(self.dtype)

    def weights(self) -> Array:
        weights, present = self.theta[: len(self.present)].astype(self.dtype), concrete(self.present)
        return weights if present is None else weights[present]


class Primal(FeatureSolver):
    """Solve exactly in the space of a kernel's m features Ψ, where K = ΨΨᵀ: w = (ΨᵀΨ + λI)⁻¹Ψᵀy.

    It takes nm² operations and streams the rows. `Linear`, `Polynomial` and `Constant` have finite features, and so do
    their sums, products, powers, `.on` and `.after`. Features may have any scale, and may be linearly dependent.
    At λ = 0 the fit is the least-squares fit of least ‖w‖.

    `fit.weights` is w. It leaves out features that the kernel scales by exactly 0, such as the constant of
    `Linear(offset=0)`, except under `jit` or `vmap`, where shapes cannot depend on values.

    Example:
        >>> import kernax as kx
        >>> kx.Ridge(kx.Linear(), lam=0.0, solver=kx.Primal()).fit([1.0, 2.0], [3.0, 6.0]).weights.round(6)
        array([3.])
    """

    def select(self, problem: Problem, job: Job) -> Solver:
        if math.isinf(problem.kernel.feature_count(problem.data.X.shape[1])):
            raise ValueError(
                f"Primal needs a kernel with finitely many features, such as Linear, got {problem.kernel}. "
                "Use solver=Auto(), or solver=Nystrom(centers) to approximate it."
            )
        return super().select(problem, job)

    def basis_size(self, kernel: Kernel, columns: int) -> float:
        return kernel.feature_count(columns)

    def chunk_rows(self, problem: Problem) -> int:
        return (2048 if self.width(problem) > 16 else 8192) if on_cpu() else 32768

    def memory_needed(self, problem: Problem, job: Job) -> float:
        return super().memory_needed(problem, job) + 8 * problem.data.y.size

    def remedy(self) -> str:
        return "The kernel has too many features: use solver=Auto(), or solver=Nystrom(centers) to approximate it."

    def basis(self, problem: Problem) -> PlainBasis:
        plain = _plain(problem)
        design, fixed = lax.stop_gradient((plain.design, problem)) if transforming() else (plain.design, problem)
        return white_basis(plain, self.sweep(triangle, design, fixed, merge=join_triangles)[0])

    def attempt(self, problem: Problem) -> Solution | None:
        """The fit, or None if it is concrete and failed."""
        basis, normal = self._normal_equations(problem)
        design, theta, factor, _ = shared = _coefficients(basis, normal)
        if not transforming() and suits_host(problem) and (factor := to_numpy(factor)) > 0:
            sums, alpha = linear_misfit(design, theta, problem)
            alpha *= factor
        else:
            sums, alpha = self.sweep(_dual_coefficients, shared, problem)
        (theta, root, quadratic), report = _finish(basis, normal, sums, problem.dtype)
        if transforming():
            alpha = nan_unless(report.ok, alpha)
        elif not report.ok:
            return None
        else:
            report = replace(report, note=_note(basis))
        posterior = PrimalPosterior(basis.design, theta, root, quadratic, problem.dtype.name, alpha, basis.present)
        return posterior, root, report

    def fit(self, problem: Problem) -> Solution:
        if solution := self.attempt(problem):
            return solution
        raise SolverError(
            f"The features of {problem.kernel} are not finite at X, or differ in scale by more than working precision "
            "allows. Scale the columns of X, or raise lam."
        )

    def _normal_equations(self, problem: Problem) -> tuple[PlainBasis, Normal]:
        """Whitening takes two more passes, so a concrete fit first sees whether the plain features will do."""
        if not transforming():
            basis = _plain(problem)
            linear = suits_host(problem)
            normal = solve_normal(basis, linear_moments(basis, problem)) if linear else self.normal(basis, problem)
            if to_numpy(normal.condition) <= _PLAIN_CONDITION:
                return basis, normal
        basis = self.basis(problem)
        return basis, self.normal(basis, problem)


def _plain(problem: Problem) -> PlainBasis:
    return plain_basis(replace(problem, data=None), problem.data.X[:1].astype(widest()))


def _note(basis: PlainBasis) -> str:
    dependent = int(np.sum(to_numpy(getattr(basis, "null", 0))))
    if not dependent:
        return ""
    return f"{dependent} of the features are combinations of other features or of the mean, to working precision."


@jax.jit
def _coefficients(basis: PlainBasis, normal: Normal) -> tuple[Design, Array, Array, Array]:
    """θ, and a and c such that α = S²(a·r + Ac)."""
    # At λ = 0, α is not r / λ but the shortest solution of Ψᵀα = w.
    zero = basis.lam < 2 * vanishing(basis.lam.dtype)
    theta = basis.expand(normal.u)
    slope = basis.reduce(jnp.pad(basis.present, (0, len(theta) - len(basis.present)))[:, None] * theta)
    shortest = basis.expand(dot(dot(normal.root, slope).T, normal.root).T)
    return basis.design, theta, jnp.where(zero, 0, 1 / jnp.where(zero, 1, basis.lam)), jnp.where(zero, shortest, 0)


def _dual_coefficients(shared: tuple[Design, Array, Array, Array], chunk: Rows) -> tuple[Misfit, Array]:
    design, theta, factor, shortest = shared
    columns = design.columns(chunk.X)
    sums, weighted = residuals(design, columns, theta, chunk)
    return sums, factor * weighted + chunk.weight[:, None] * columns.times(shortest)


@partial(jax.jit, static_argnums=3)
def _finish(basis: PlainBasis, normal: Normal, sums: Misfit, dtype: Any) -> tuple[tuple, Report]:
    error = relative_error(basis, normal, sums)
    ok = well_conditioned(normal, normal.u.dtype) & (error <= residual_limit(dtype))
    rank = basis.present.sum() + basis.design.unpenalised(int).sum() - basis.dependent()
    solution = basis.expand(normal.u), spread(basis, normal), least_quadratic(basis, normal.u, sums)
    return nan_unless(ok, solution), Report("Primal", ok, error, rank)

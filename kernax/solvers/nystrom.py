"""The Nyström approximation."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from kernax.checks import as_inputs
from kernax.device import on_cpu
from kernax.kernels import Kernel
from kernax.kernels.matrices import symmetric_matrix
from kernax.linalg.mesh import device_count, mesh_field
from kernax.linalg.tiles import padded_size
from kernax.parameters import replace, show
from kernax.precision import Array, concrete, dot, namespace, to_numpy, transforming, widest
from kernax.solvers.base import Job, Report, Solution, Solver, SolverError, nan_unless, residual_limit
from kernax.solvers.features.centers import (
    CenterBasis,
    CenterFeatures,
    center_basis,
    draw_rows,
    expand,
    prior_variance,
    whitening,
)
from kernax.solvers.features.equations import (
    Misfit,
    Normal,
    least_quadratic,
    misfit,
    moments,
    relative_error,
    solve_normal,
    spread,
)
from kernax.solvers.features.iteration import iterate
from kernax.solvers.features.posterior import FeaturePosterior
from kernax.solvers.features.solver import FeatureSolver
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Pass

# Multiples of the least λ that rounding allows, to try in turn.
_JITTER_FACTORS = (1, 1e2, 1e4)

# A fit may keep its rows in place of the Gram matrix if they are at most this many times its size.
_MOST_KEPT = 4


class NystromPosterior(FeaturePosterior):
    """Adds the prior variance k − Q that the centres leave out. The cache is the spread and their whitening.

    Attributes:
        deferred: After iterating there is no `spread`, and this holds the solver and the problem that give it.
    """

    design: CenterFeatures
    deferred: tuple["Nystrom", Problem] | None = None

    def variance(self, cache: tuple[Array, Array], Z: Array) -> Array:
        return super().variance(cache[0], Z) + self.design.whitened(cache[1], Z)[1]

    def covariance(self, cache: tuple[Array, Array], Z: Array) -> Array:
        prior = symmetric_matrix(self.design.kernel, Z, np.dtype(self.dtype))
        whitened = jnp.vstack(self.design.whitened(cache[1], Z)[0])
        return super().covariance(cache[0], Z) + prior - dot(whitened.T, whitened)

    def build_cache(self) -> tuple[Array, Array]:
        if self.deferred is not None:
            solver, problem = self.deferred
            return solver.solve_directly(solver.basis(problem), problem)[1]
        if self.spread is None:
            raise ValueError(
                "This fit has no variances: it was made with Nystrom(variances=False). Fit again without it."
            )
        return super().build_cache(), whitening(self.design)

    def coefficients(self, rows: int) -> Array:
        return self.theta[: len(self.design.centers)].astype(self.dtype)


class Nystrom(FeatureSolver):
    """Approximate K by Q = k(X, C) k(C, C)⁻¹ k(C, X) for m centres C: nm² operations, in memory that is flat in n.

    Rows are streamed, so X and y may be memory maps. `fit.coef` has one entry per centre. Variances include the part
    k − Q that the centres miss. `MarginalLikelihood` gives a bound: it adds tr(K − Q) / 2λ (Titsias, 2009). With the
    training rows as centres, every result is the exact one.

    Variances need an m × m Gram matrix, which is most of the work. A large fit whose data is at most 4m² numbers keeps
    a copy of it, iterates at nm operations a step, and builds the matrix when a variance is first asked for.

    Args:
        centers: A count, drawn from the rows of positive weight in a fixed way, or the points (m, d). Points may
            repeat, and `tune` moves them, at the path `solver.centers`.
        mesh: A `jax.sharding.Mesh` whose devices share the rows.
        variances: With False, the fit gives no variances, covariances or samples, and may iterate on data of any size.

    Example:
        >>> import kernax as kx
        >>> kx.Ridge(kx.RBF(), lam=2.0, solver=kx.Nystrom([0.0])).fit([0.0, 0.0], [3.0, 5.0]).predict([0.0]).round(6)
        array([2.])
    """

    centers: Array = eqx.field(metadata={"domain": "real"})
    count: int | None = eqx.field(static=True)
    variances: bool = eqx.field(static=True)
    mesh: Mesh | None = mesh_field()

    def __init__(self, centers: Any, mesh: Mesh | None = None, *, variances: bool = True):
        self.mesh, self.variances = mesh, bool(variances)
        if not np.isscalar(centers) and getattr(centers, "ndim", None) != 0:
            points = as_inputs(centers, "centers")
            self.centers, self.count = points if concrete(points) is None else np.array(points, np.float64), None
        elif np.asarray(concrete(centers)).dtype.kind in "iu" and centers >= 1:
            self.centers, self.count = None, int(centers)
        else:
            raise ValueError(f"centers must be a positive integer or an array of points, got {centers!r}.")

    def select(self, problem: Problem, job: Job) -> Solver:
        columns = problem.data.X.shape[1]
        if self.centers is not None and self.centers.shape[1] != columns:
            raise ValueError(f"centers has {self.centers.shape[1]} columns, but X has {columns}.")
        super().select(problem, job)
        if self.count is None:
            return self
        index = draw_rows(problem.data, self.count)
        return replace(
            self, centers=namespace(index, problem.data.X).asarray(problem.data.X)[index].astype(widest()), count=None
        )

    def basis_size(self, kernel: Kernel, columns: int) -> float:
        return self.count or len(self.centers)

    def width(self, problem: Problem) -> int:
        return min(self.count, len(problem.data.X)) if self.count else super().width(problem)

    def chunk_rows(self, problem: Problem) -> int:
        return 1024 if on_cpu() else 16384

    def remedy(self) -> str:
        return "Use fewer centres: memory grows as their square."

    def total(self, visit: Any, shared: Any, problem: Problem) -> Any:
        # Passes that only multiply by vectors are quickest on blocks that stay in the processor's cache.
        most = self.chunk_rows(problem) // (2 if visit is not moments and on_cpu() else 1)
        size = min(padded_size(-(-len(problem.data.X) // device_count(self.mesh))), most)
        return Pass(visit, size, mesh=self.mesh).over(problem.data.arrays, shared)[0]

    def basis(self, problem: Problem) -> CenterBasis:
        design = CenterFeatures(problem.kernel, problem.trend, self.centers.astype(widest()), problem.dtype.name)
        return center_basis(design, whitening(design), problem.lam, self.total(prior_variance, design, problem))

    def fit(self, problem: Problem) -> Solution:
        basis, data = self.basis(problem), problem.data
        keepable = data.X.size + data.y.size + data.weight.size <= _MOST_KEPT * len(self.centers) ** 2
        if transforming() or (self.variances and not keepable) or not (found := iterate(self, basis, problem)):
            return self.solve_directly(basis, problem)
        normal, sums, passes = found
        posterior, _, report = _conclude(basis, normal, sums, problem, np.inf, variances=False)
        if self.variances:
            posterior = replace(posterior, deferred=(self, replace(problem, data=data.padded(len(data.X)))))
        return posterior, None, replace(report, iterations=passes)

    def solve_directly(self, basis: CenterBasis, problem: Problem) -> Solution:
        """The fit from the Gram matrix."""
        equations = self.total(moments, basis, problem)
        for factor in _JITTER_FACTORS:
            basis = basis.raised(factor)
            normal = solve_normal(basis, equations)
            sums = self.total(misfit, (basis.design, expand(basis, normal.u)), problem)
            solution = _conclude(basis, normal, sums, problem, residual_limit(problem.dtype), self.variances)
            if transforming() or solution[2].ok:
                return solution
        raise SolverError(
            f"Nystrom failed at lam={problem.lam}: the kernel is not finite at X or at the centres, or is not positive "
            "semi-definite. Raise lam, or check the kernel with kernax.testing.check_kernel."
        )

    def __repr__(self) -> str:
        options = ("" if self.mesh is None else f", mesh={self.mesh}") + ("" if self.variances else ", variances=False")
        return f"Nystrom({self.count or show(self.centers)}{options})"


def _conclude(
    basis: CenterBasis, normal: Normal, sums: Misfit, problem: Problem, limit: float, variances: bool
) -> Solution:
    posterior, report = _finish(basis, normal, sums, problem.lam, limit, variances)
    if not transforming() and (report := to_numpy(report)).jitter > 0:
        note = f"The system is singular to working precision, so {report.jitter:.2g} was added to λ."
        report = replace(report, note=note)
    return posterior, (posterior.spread, basis.whitening) if variances else None, report


@partial(jax.jit, static_argnums=5)
def _finish(
    basis: CenterBasis, normal: Normal, sums: Misfit, lam: Array, limit: float, variances: bool
) -> tuple[NystromPosterior, Report]:
    error = relative_error(basis, normal, sums)
    ok = error <= limit
    solution = (
        basis.expand(normal.u),
        spread(basis, normal) if variances else None,
        least_quadratic(basis, normal.u, sums),
    )
    report = Report("Nystrom", ok, error, basis.rank, jax.lax.stop_gradient(basis.lam - lam))
    theta, deviations, quadratic = nan_unless(ok, solution)
    return NystromPosterior(basis.design, theta, deviations, quadratic, basis.design.dtype), report

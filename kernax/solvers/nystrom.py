"""The Nyström approximation."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from kernax.arrays import Array, concrete, dot, namespace, transforming
from kernax.checks import as_inputs
from kernax.device import on_cpu
from kernax.engine import host_computes
from kernax.kernels import Kernel
from kernax.linalg.cross import symmetric_matrix
from kernax.linalg.mesh import device_count, mesh_field, without_mesh
from kernax.linalg.tiles import pad_rows, padded_size
from kernax.parameters import Declared, replace, show
from kernax.precision import to_numpy, widest
from kernax.solvers.base import (
    Job,
    Posterior,
    Report,
    Solution,
    Solver,
    cheaper_than_exact,
    nan_unless,
    residual_limit,
)
from kernax.solvers.cholesky import Cholesky
from kernax.solvers.fallback import solve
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
    spread,
)
from kernax.solvers.features.iteration import iterate
from kernax.solvers.features.posterior import FeaturePosterior
from kernax.solvers.features.solver import FeatureSolver
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data, Pass

# Multiples of the least λ that rounding allows, to try as jitter.
_JITTER_FACTORS = (1e2, 1e4)

# A fit may keep its rows in place of the Gram matrix if they are at most this many times its size.
_MOST_KEPT = 4


class NystromPosterior(FeaturePosterior):
    """Adds the prior variance k − Q that the centres leave out. The cache is the spread and their whitening.

    Attributes:
        lam, observations, mesh: After iterating there is no `spread`, and these give it.
    """

    design: CenterFeatures
    lam: Array | None = None
    observations: Data | None = None
    mesh: Mesh | None = mesh_field()

    __getstate__ = without_mesh

    def host_predicts(self, rows: int) -> bool:
        return host_computes(self.design.kernel, rows, self.design.centers)

    def variance(self, cache: tuple[Array, Array], Z: Array) -> Array:
        return super().variance(cache[0], Z) + self.design.whitened(cache[1], Z)[1]

    def covariance(self, cache: tuple[Array, Array], Z: Array) -> Array:
        prior = symmetric_matrix(self.design.kernel, Z, np.dtype(self.dtype))
        whitened = jnp.vstack(self.design.whitened(cache[1], Z)[0])
        return super().covariance(cache[0], Z) + prior - dot(whitened.T, whitened)

    def build_cache(self) -> tuple[Array, Array]:
        if self.observations is not None and self.lam is not None:
            problem = Problem(self.design.kernel, self.lam, self.design.trend, self.observations, np.dtype(self.dtype))
            return solve(_DirectNystrom(self.design.centers, self.mesh).plan(problem, "fit"), problem).cache
        if self.spread is None:
            raise ValueError(
                "This fit has no variances: it was made with Nystrom(variances=False). Fit again without it."
            )
        return super().build_cache(), whitening(self.design)

    @property
    def points(self) -> Array:
        return self.design.centers

    def of_prior_draws(self, cache: tuple[Array, Array], prior: Any, normal: Callable[[int], Array]) -> Posterior:
        # What the centres explain of each draw gives way to a draw of their weights.
        spread, whitening = to_numpy(cache)
        explained = dot(whitening.T, dot(whitening, prior(self.points)))
        return self._with_weights(pad_rows(explained, self.size) + dot(spread, normal(spread.shape[1])))

    def trimmed(self, rows: int) -> NystromPosterior:
        return self if self.observations is None else replace(self, observations=self.observations.subset(slice(rows)))

    def coefficients(self) -> Array:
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

    Examples:
        >>> import kernax as kx
        >>> kx.Ridge(kx.RBF(), lam=2.0, solver=kx.Nystrom([0.0])).fit([0.0, 0.0], [3.0, 5.0]).predict([0.0]).round(6)
        array([2.])
    """

    centers: Declared = eqx.field(metadata={"domain": "real"})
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

    def plan(self, problem: Problem, job: Job) -> tuple[Solver, ...]:
        columns = problem.data.X.shape[1]
        if self.centers is not None and self.centers.shape[1] != columns:
            raise ValueError(f"centers has {self.centers.shape[1]} columns, but X has {columns}.")
        super().plan(problem, job)
        if self.count is None:
            return (self,)
        index = draw_rows(problem.data, self.count)
        centers = namespace(index, problem.data.X).asarray(problem.data.X)[index].astype(widest())
        return (replace(self, centers=centers, count=None),)

    def on_subset(self, rows: int) -> Solver:
        return Cholesky() if self.count and not cheaper_than_exact(self.count, rows) else self

    def map_points(self, function: Callable[[Array], Array]) -> Solver:
        return self if self.centers is None else replace(self, centers=function(self.centers))

    def with_variances(self) -> Nystrom:
        return replace(self, variances=True)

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
        return Pass(visit, size, mesh=self.mesh).over(problem.data, shared)[0]

    def basis(self, problem: Problem) -> CenterBasis:
        design = CenterFeatures.of(problem, self.centers)
        return center_basis(design, whitening(design), problem.lam, self.total(prior_variance, design, problem))

    def may_iterate(self, data: Data) -> bool:
        """Whether a fit can do without the Gram matrix: it needs no variances, or can keep the rows that give them."""
        return not self.variances or sum(array.size for array in data) <= _MOST_KEPT * len(self.centers) ** 2

    def fit(self, problem: Problem) -> Solution:
        basis, data = self.basis(problem), problem.data
        if not transforming() and self.may_iterate(data) and (found := iterate(self, basis, problem)):
            posterior, report = _finish(basis, *found[:2], problem.lam, np.inf, False)
            if self.variances:
                posterior = replace(posterior, lam=problem.lam, observations=data.padded(len(data.X)), mesh=self.mesh)
            return Solution(posterior, None, replace(report, iterations=found[2]))
        normal = self.normal(basis, problem)
        sums = self.total(misfit, (basis.design, expand(basis, normal.u)), problem)
        posterior, report = _finish(basis, normal, sums, problem.lam, residual_limit(problem.dtype), self.variances)
        return Solution(posterior, (posterior.spread, basis.whitening) if self.variances else None, report)

    def jitters(self, problem: Problem) -> Iterable[float]:
        least = float(self.basis(problem).least_lam)
        return (factor * least for factor in _JITTER_FACTORS if factor * least > problem.lam)

    def failure(self, problem: Problem) -> str:
        return (
            f"Nystrom failed at lam={problem.lam}: the kernel is not finite at X or at the centres, or is not positive "
            "semi-definite. Raise lam, or check the kernel with kernax.testing.check_kernel."
        )

    def __repr__(self) -> str:
        options = ("" if self.mesh is None else f", mesh={self.mesh}") + ("" if self.variances else ", variances=False")
        return f"Nystrom({self.count or show(self.centers)}{options})"


class _DirectNystrom(Nystrom):
    def __init__(self, centers: Array, mesh: Mesh | None):
        super().__init__(centers, mesh)

    def may_iterate(self, data: Data) -> bool:
        return False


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

"""Ridge regression on a kernel's own features."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from kernax.arrays import Array, concrete, dot, safe_sqrt, stop_gradient, transforming, xp
from kernax.device import on_cpu
from kernax.engine import engine, host_available, program
from kernax.kernels import Kernel
from kernax.linalg.gram import join_triangles
from kernax.linalg.lapack import divide, upper_root
from kernax.parameters import replace
from kernax.precision import to_numpy, widest
from kernax.solvers.base import Job, Posterior, Report, Solution, Solver, nan_unless, residual_limit
from kernax.solvers.eigen import MOST_DECOMPOSED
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
from kernax.solvers.features.kernel_features import PlainBasis, plain_basis, triangle, vanishing, white_basis
from kernax.solvers.features.linear import is_linear, linear_misfit, linear_moments
from kernax.solvers.features.posterior import FeaturePosterior
from kernax.solvers.features.solver import FeatureSolver
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data

# Up to this condition number, the normal equations of the plain features keep about ten digits.
_PLAIN_CONDITION = 1e5

# Up to this many features, Primal is quick whatever the rows, and keeps digits that forming K would lose.
_FEW_FEATURES = 256

# The most feature values that the host computes for a fit and for predictions, unless they are the columns of X.
_MOST_HOST_VALUES, _MOST_HOST_PREDICTED = 1 << 19, 1 << 23

# The new rows that an update takes at a time.
_UPDATE_ROWS = 256


class PrimalPosterior(FeaturePosterior):
    """Adds the dual coefficients α, and which features have any variance."""

    alpha: Array | None
    present: Array

    has_own_features: ClassVar[bool] = True

    def coefficients(self) -> Array:
        if self.alpha is None:
            raise AttributeError("A fit by Primal keeps no rows, so after an update it has `weights` and no `coef`.")
        return self.alpha.astype(self.dtype)

    @property
    def points(self) -> Array:
        raise AttributeError("A fit by Primal keeps no rows.")

    def of_prior_draws(self, cache: Any, prior: Any, normal: Callable[[int], Array]) -> Posterior:
        return self._with_weights(dot(self.spread, normal(self.spread.shape[1])))

    def why_not_appendable(self) -> str:
        return self.design.trend.why_incomplete()

    def with_capacity(self, cache: Any, capacity: int) -> tuple[Posterior, Any]:
        return replace(self, alpha=None), self.spread

    def appended(self, cache: Any, rows: Array, new: Data, lam: Array) -> tuple[Posterior, Any, Array]:
        if concrete(lam) == 0:
            raise ValueError("A fit by Primal at lam=0 keeps nothing to weigh new rows against. Fit again.")
        posterior = self
        with engine(self.host_predicts(min(len(new.X), _UPDATE_ROWS))):
            for start in range(0, len(new.X), _UPDATE_ROWS):
                posterior = to_numpy(_conditioned(posterior, new.subset(slice(start, start + _UPDATE_ROWS)), lam))
        ok = xp.isfinite(posterior.theta).all() & self.design.trend.used_columns().all()
        return replace(posterior, theta=nan_unless(ok, posterior.theta)), posterior.spread, ok

    def host_predicts(self, rows: int) -> bool:
        kernel = self.design.kernel
        return _has_host_features(kernel) and (kernel.feature_degree() <= 1 or rows * self.size <= _MOST_HOST_PREDICTED)

    def host_gives_variances(self, cache: Any, rows: int) -> bool:
        return self.host_predicts(rows)

    def trimmed(self, rows: int) -> PrimalPosterior:
        return self if self.alpha is None else replace(self, alpha=self.alpha[:rows])

    def weights(self) -> Array:
        weights, present = self.theta[: len(self.present)].astype(self.dtype), concrete(self.present)
        return weights if present is None else weights[present]


@program
def _conditioned(posterior: PrimalPosterior, new: Data, lam: Array) -> PrimalPosterior:
    """Kalman's update in Andrews's square-root form, with G = S A spread / √λ and I + GGᵀ = UᵀU."""
    root, spread, columns = safe_sqrt(new.weight / lam)[:, None], posterior.spread, posterior.design.columns(new.X)
    G, identity = root * columns.times(spread), xp.eye(len(root))
    U = xp.triu(upper_root(identity + dot(G, G.T)))
    errors = divide(U, root * (new.y - posterior.design.trend.offset - columns.times(posterior.theta)), True)
    gain = dot(spread, divide(U, G, True).T)
    changes = dot(gain, errors), -dot(gain, divide(U + identity, G, True)), xp.sum(errors**2, axis=0)
    old = {name: getattr(posterior, name) for name in ("theta", "spread", "least_quadratic")}
    return replace(
        posterior,
        **{name: (old[name] + change).astype(old[name].dtype) for name, change in zip(old, changes, strict=True)},
    )


class Primal(FeatureSolver):
    """Solve exactly in the space of a kernel's m features Ψ, where K = ΨΨᵀ: w = (ΨᵀΨ + λI)⁻¹Ψᵀy.

    It takes nm² operations and streams the rows. `Linear`, `Polynomial` and `Constant` have finite features, and so do
    their sums, products, powers, `.on` and `.after`. Features may have any scale, and may be linearly dependent.
    At λ = 0 the fit is the least-squares fit of least ‖w‖.

    `fit.weights` is w. It leaves out features that the kernel scales by exactly 0, such as the constant of
    `Linear(offset=0)`, except under `jit` or `vmap`, where shapes cannot depend on values.

    Examples:
        >>> import kernax as kx
        >>> kx.Ridge(kx.Linear(), lam=0.0, solver=kx.Primal()).fit([1.0, 2.0], [3.0, 6.0]).weights.round(6)
        array([3.])
    """

    rounds_to_dtype: ClassVar[bool] = False

    def plan(self, problem: Problem, job: Job) -> tuple[Solver, ...]:
        if math.isinf(problem.kernel.feature_count(problem.data.X.shape[1])):
            raise ValueError(
                f"Primal needs a kernel with finitely many features, such as Linear, got {problem.kernel}. "
                "Use solver=Auto(), or solver=Nystrom(centers) to approximate it."
            )
        return super().plan(problem, job)

    def cost(self, problem: Problem, job: Job) -> float:
        rows, features = len(problem.data.X), self.basis_size(problem.kernel, problem.data.X.shape[1])
        # With no more rows than features, an objective's residuals cancel at small λ.
        if job != "fit" and features >= rows:
            return math.inf
        return 0 if features <= _FEW_FEATURES else features**2 * (2 * rows + 4 * features)

    def resolves_singular(self, problem: Problem) -> bool:
        most = max(_FEW_FEATURES, min(2 * len(problem.data.X), MOST_DECOMPOSED))
        return self.basis_size(problem.kernel, problem.data.X.shape[1]) <= most

    def lay_out(self, problem: Problem, job: Job, host: bool = True) -> Problem:
        hosted = replace(problem, on_host=host and job == "fit" and _has_host_features(problem.kernel))
        if hosted.on_host and (is_linear(hosted) or len(problem.data.X) * self.width(problem) <= _MOST_HOST_VALUES):
            return hosted
        return super().lay_out(problem, job)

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
        with engine(host=False):
            root = self.sweep(triangle, *stop_gradient((plain.design, problem)), merge=join_triangles)[0]
        return to_numpy(white_basis(plain, root))

    def fit(self, problem: Problem) -> Solution:
        basis, normal = self._normal_equations(problem)
        design, theta, factor, _ = shared = _coefficients(basis, normal)
        if is_linear(problem) and factor > 0:
            sums, alpha = linear_misfit(design, theta, problem)
            alpha *= factor
        else:
            sums, alpha = self.sweep(_dual_coefficients, shared, problem)
        (theta, root, quadratic), report = _finish(basis, normal, sums, problem.dtype)
        alpha = nan_unless(report.ok, alpha)
        posterior = PrimalPosterior(basis.design, theta, root, quadratic, problem.dtype.name, alpha, basis.present)
        return Solution(posterior, root, report if transforming() else replace(report, note=_note(basis)))

    def failure(self, problem: Problem) -> str:
        return (
            f"The features of {problem.kernel} are not finite at X, or differ in scale by more than working precision "
            "allows. Scale the columns of X, or raise lam."
        )

    def _normal_equations(self, problem: Problem) -> tuple[PlainBasis, Normal]:
        """Whitening takes two more passes, so a concrete fit first sees whether the plain features will do."""
        if not transforming():
            basis = _plain(problem)
            linear = is_linear(problem)
            normal = solve_normal(basis, linear_moments(basis, problem)) if linear else self.normal(basis, problem)
            if to_numpy(normal.condition) <= _PLAIN_CONDITION:
                return basis, normal
        basis = self.basis(problem)
        return basis, self.normal(basis, problem)


def _has_host_features(kernel: Kernel) -> bool:
    return host_available() and kernel.is_closed()


def _plain(problem: Problem) -> PlainBasis:
    return plain_basis(replace(problem, data=None), problem.data.X[:1].astype(widest()))


def _note(basis: PlainBasis) -> str:
    if not (dependent := int(basis.dependent())):
        return ""
    return f"{dependent} of the features are combinations of other features or of the mean, to working precision."


@program
def _coefficients(basis: PlainBasis, normal: Normal) -> tuple[Design, Array, Array, Array]:
    """θ, and a and c such that α = S²(a·r + Ac)."""
    # At λ = 0, α is not r / λ but the shortest solution of Ψᵀα = w.
    zero = basis.lam < 2 * vanishing(basis.lam.dtype)
    theta = basis.expand(normal.u)
    slope = basis.reduce(xp.pad(basis.present, (0, len(theta) - len(basis.present)))[:, None] * theta)
    shortest = basis.expand(dot(dot(normal.root, slope).T, normal.root).T)
    return basis.design, theta, xp.where(zero, 0, 1 / xp.where(zero, 1, basis.lam)), xp.where(zero, shortest, 0)


def _dual_coefficients(shared: tuple[Design, Array, Array, Array], chunk: Data) -> tuple[Misfit, Array]:
    design, theta, factor, shortest = shared
    columns = design.columns(chunk.X)
    sums, weighted = residuals(design, columns, theta, chunk)
    return sums, factor * weighted + chunk.weight[:, None] * columns.times(shortest)


@partial(program, static_argnums=3)
def _finish(basis: PlainBasis, normal: Normal, sums: Misfit, dtype: Any) -> tuple[tuple, Report]:
    error = relative_error(basis, normal, sums)
    ok = well_conditioned(normal, normal.u.dtype) & (error <= residual_limit(dtype))
    rank = basis.present.sum() + basis.design.unpenalised(int).sum() - basis.dependent()
    solution = basis.expand(normal.u), spread(basis, normal), least_quadratic(basis, normal.u, sums)
    return nan_unless(ok, solution), Report("Primal", ok, error, rank)

"""Predicting from α, and variances from a factor."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kernax.arrays import Array, dot, safe_sqrt, stop_gradient, transforming, xp
from kernax.device import require_memory
from kernax.engine import engine, host_available, host_computes, on_host, program
from kernax.kernels.base import Kernel
from kernax.linalg.cross import cross_matrix, cross_strips, multiply, symmetric_matrix
from kernax.linalg.host_system import system_of
from kernax.linalg.system import System
from kernax.linalg.tiles import as_columns, overwritten, pad_rows, split_rows
from kernax.parameters import replace
from kernax.precision import to_numpy
from kernax.solvers.base import VARIANCE_BYTES, Posterior, nan_unless
from kernax.solvers.dual.bordered import Bordered
from kernax.solvers.dual.detrending import Detrended, detrend, scaled
from kernax.solvers.dual.factor import Factor, Factoriser, solve
from kernax.solvers.problem import Problem, Trend
from kernax.solvers.rows import Data

# Up to this capacity, which doubles from the least, the factor is one triangle that each update copies.
_LEAST_CAPACITY, _MOST_WHOLE = 64, 1024

# Past it, updates copy a border of this share of the rows, and all are factored again when that is full.
_ROWS_PER_SPARE = 32


class DualPosterior(Posterior):
    """f(z) = offset + H(z)β + k(z, X) S α, where S = diag(root_weight)."""

    solver: Factoriser
    kernel: Kernel
    lam: Array
    X: Array
    root_weight: Array
    trend: Trend
    solution: Detrended

    @staticmethod
    def of(solver: Factoriser, problem: Problem, system: System, solution: Detrended) -> DualPosterior:
        """The posterior of a solved problem."""
        return DualPosterior(solver, problem.kernel, problem.lam, system.X, system.root_weight, problem.trend, solution)

    @property
    def size(self) -> int:
        return len(self.X)

    @property
    def iterates(self) -> bool:
        return self.solver.iterates

    @property
    def system(self) -> System:
        return system_of(self.kernel, self.lam, self.X, self.root_weight)

    def host_predicts(self, rows: int) -> bool:
        return host_computes(self.kernel, rows, self.X)

    def host_gives_variances(self, cache: Factor | None, rows: int) -> bool:
        usable = cache is None or (cache.is_whole and cache.rows == self.size)
        return usable and self.solver.suits_host(self.kernel, self.X[: cache and cache.factored_rows])

    def has_room(self, cache: Factor, rows: int) -> bool:
        return VARIANCE_BYTES * rows * self.size <= cache.spare_memory and super().has_room(cache, rows)

    def laid_out(self, cache: Factor | None = None) -> DualPosterior:
        rows = self.size if on_host() else self.solver.padded_rows(self.size) if cache is None else cache.rows
        return self if rows == self.size else self._with_rows(lambda array, mode: pad_rows(array, rows, mode))

    def trimmed(self, rows: int) -> DualPosterior:
        return self._with_rows(lambda array, _: array[:rows])

    def _with_rows(self, resize: Callable[[Array, str], Array]) -> DualPosterior:
        alpha, beta, solved_basis, inverse_gram = self.solution
        solution = Detrended(resize(alpha, "constant"), beta, resize(solved_basis, "constant"), inverse_gram)
        root_weight = resize(self.root_weight, "constant")
        return replace(self, X=resize(self.X, "edge"), root_weight=root_weight, solution=solution)

    def mean(self, Z: Array) -> Array:
        return self._with_trend(Z, multiply(self.kernel, Z, self.X, self.coefficients()))

    def _with_trend(self, Z: Array, signal: Array) -> Array:
        dtype = signal.dtype
        return signal + dot(self.trend.basis(Z, dtype), self.solution.beta) + self.trend.offset.astype(dtype)

    def moments(self, cache: Factor, Z: Array) -> Array:
        return self.part_moments(cache, self, Z)

    def part_moments(self, cache: Factor, part: Posterior, Z: Array) -> Array:
        mean, R, prior, from_trend = _terms(part, Z, False)
        return _moments(cache.sound(), mean, prior, cache.explained_variance(self.system, R, prior), from_trend)

    def covariance(self, cache: Factor, Z: Array) -> Array:
        _, R, prior, from_trend = _terms(self, Z, True)
        return _covariance(
            cache.sound(), prior, cache.explained_covariance(self.system, R, prior.diagonal()), from_trend
        )

    def build_cache(self) -> Factor:
        # Planning refuses a factor that would not fit.
        data = Data(self.X, self.solution.alpha, self.root_weight)
        self.solver.plan(Problem(self.kernel, self.lam, self.trend, data, self.root_weight.dtype), "fit")
        return self.solver.factorise(self.system) if self.iterates else _factorise(self)

    def coefficients(self) -> Array:
        return self.root_weight[:, None] * self.solution.alpha

    @property
    def outputs(self) -> int:
        return self.solution.alpha.shape[1]

    @property
    def points(self) -> Array:
        return self.X

    def scaled_basis(self) -> Array:
        """S H(X)."""
        return self.root_weight[:, None] * self.trend.basis(self.X, self.root_weight.dtype)

    def of_prior_draws(self, cache: Factor, prior: Any, normal: Callable[[int], Array]) -> DualPosterior:
        fit = _fitted_to if self.iterates else _fitted_by_program
        return replace(
            self,
            trend=self.trend.for_draws((noise := normal(self.size)).shape[1]),
            solution=fit(self, cache, prior(self.X), noise),
        )

    def observed(self) -> Data:
        with engine(host_available()):
            root, (alpha, beta, *_) = self.root_weight[:, None], self.solution
            fitted = self.kernel.matvec(self.X, self.X, self.coefficients()) + dot(
                self.trend.basis(self.X, beta.dtype), beta
            )
            y = self.trend.offset + fitted + self.lam * alpha / xp.where(root > 0, root, 1)
        return Data(self.X, y, self.root_weight**2)

    def why_not_appendable(self) -> str:
        return super().why_not_appendable() if self.iterates else self.trend.why_incomplete()

    @property
    def capacity(self) -> float:
        return self.size

    def next_capacity(self, rows: int, more: int) -> int:
        if rows + more <= _MOST_WHOLE:
            return max(1 << (rows + more - 1).bit_length(), _LEAST_CAPACITY)
        return rows + max(more, _LEAST_CAPACITY, rows // _ROWS_PER_SPARE)

    def with_capacity(self, cache: Factor, capacity: int) -> tuple[Posterior, Any]:
        spare, dtype = capacity - self.size, self.root_weight.dtype
        require_memory(3 * spare * capacity * dtype.itemsize, f"Room for {capacity:,} rows", "Ask for fewer.")
        with engine(host_available()):
            whole = Bordered.of(stop_gradient(self.system).matrix(), capacity) if capacity <= _MOST_WHOLE else None
            if whole is None or not (transforming() or whole.ok):
                whole = Bordered.around(to_numpy(cache) if cache.is_whole else cache, self.size, capacity, dtype)
        return to_numpy(self)._with_rows(lambda array, mode: pad_rows(array, capacity, mode)), whole

    def appended(self, cache: Bordered, rows: Array, new: Data, lam: Array) -> tuple[Posterior, Any, Array]:
        with engine(host_available() and cache.is_whole):
            changed, factor = to_numpy(_appended(*(to_numpy((self, cache)) if on_host() else (self, cache)), rows, new))
        return replace(self, **changed), replace(factor, base=cache.base), factor.ok


def _fitted_to(posterior: DualPosterior, factor: Factor, values: Array, noise: Array) -> Detrended:
    system, H = posterior.system, posterior.scaled_basis()
    Y = (system.root_weight[:, None] * values + safe_sqrt(system.lam) * system.active[:, None] * noise).astype(H.dtype)
    return detrend(Y, H, xp.hstack([solve(system, factor, Y), posterior.solution.solved_basis]), factor.unexplained(H))


_fitted_by_program = program(_fitted_to)


@program
def _appended(posterior: DualPosterior, factor: Bordered, rows: Array, new: Data) -> tuple[dict, Bordered]:
    """The old solutions, with zeros for the new rows, miss only those rows' equations. One more solve mends that."""
    (alpha, beta, solved_basis, _), kernel = posterior.solution, posterior.kernel.runnable()
    _, Y, H = added = scaled(Problem(posterior.kernel, posterior.lam, posterior.trend, new, alpha.dtype))
    root = added.system.root_weight
    columns = (root[:, None] * cross_matrix(kernel, new.X, posterior.X, root.dtype) * posterior.root_weight).T
    factor = factor.extended(*stop_gradient((columns, added.system.matrix())), rows)
    factor = replace(factor, ok=factor.ok & posterior.trend.used_columns().all())
    changed = {
        "X": overwritten(posterior.X, new.X, rows),
        "root_weight": overwritten(posterior.root_weight, root, rows),
    }
    posterior, solved = replace(posterior, **changed), xp.hstack([alpha, solved_basis])
    missed = overwritten(xp.zeros_like(solved), xp.hstack([Y - dot(H, beta), H]) - dot(columns.T, solved), rows)
    solved = solved + (solve(posterior.system, factor, missed) if transforming() else factor.solve_border(missed))
    fitted = detrend(alpha, posterior.scaled_basis(), solved)
    solution = nan_unless(factor.ok, fitted._replace(beta=beta + fitted.beta))
    return changed | {"solution": solution}, replace(factor, base=None)


@partial(program, static_argnums=2)
def _terms(posterior: DualPosterior, Z: Array, joint: bool) -> tuple[Array, Array, Array, Array]:
    """The mean, R = S k(X, Z), and the prior's and the trend's variances at Z, or their covariances if `joint`."""
    kernel, solution, dtype = posterior.kernel.runnable(), posterior.solution, posterior.root_weight.dtype
    # Strips are the layout that the tiled solve takes, so XLA need not transpose them.
    strips = cross_strips(kernel, Z, posterior.X, posterior.root_weight)
    alpha, solved_basis = (split_rows(part, strips.shape[2]) for part in (solution.alpha, solution.solved_basis))
    mean, R = posterior._with_trend(Z, dot(strips, alpha).sum(axis=0)), as_columns(strips)
    # The part of H(Z) that R does not account for.
    gap = posterior.trend.basis(Z, dtype) - dot(strips, solved_basis).sum(axis=0)
    weighted = dot(gap, solution.inverse_gram)
    if joint:
        return mean, R, symmetric_matrix(kernel, Z, dtype), dot(weighted, gap.T)
    return mean, R, kernel.diagonal(Z, dtype), xp.sum(weighted * gap, axis=1)


@program
def _moments(sound: Array, mean: Array, prior: Array, explained: Array, from_trend: Array) -> Array:
    return xp.column_stack([mean, nan_unless(sound, xp.maximum(prior - explained + from_trend, 0))])


@program
def _covariance(sound: Array, prior: Array, explained: Array, from_trend: Array) -> Array:
    result = prior - explained + from_trend
    return nan_unless(sound, (result + result.T) / 2)


@program
def _factorise(posterior: DualPosterior) -> Factor:
    return posterior.solver.factorise(posterior.system.stored())

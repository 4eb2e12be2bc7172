"""What follows from predicting each row from the rows before it.

With A = K + λ / weight, those errors are uncorrelated, so log det A = Σ log variance and RᵀA⁻¹R = Σ errors² / variance.
"""

import abc
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import numpy as np

from kernax.arrays import Array, dot, inverse, safe_sqrt, scan, stop_gradient, transforming, xp
from kernax.engine import engine, host_available
from kernax.kernels import Kernel
from kernax.linalg.lapack import least_pivot
from kernax.parameters import Struct, replace
from kernax.precision import widest
from kernax.solvers.base import (
    Evidence,
    Folds,
    HeldOut,
    Posterior,
    Report,
    Solution,
    Solver,
    nan_unless,
    residual_limit,
)
from kernax.solvers.cholesky import jitter_ladder
from kernax.solvers.problem import Problem, Trend
from kernax.solvers.rows import Data


class Innovations(NamedTuple):
    """Each row's errors (n, r), their precision (n,), which is 0 at weight 0, and its prior variance (n,).

    The rows may be in an order of the solver's own, and there may be more of them, of weight 0.
    """

    errors: Array
    precision: Array
    prior: Array


class Chain(Struct):
    """A solver's pass over the rows, for the columns R = [y − offset, the trend's basis]."""

    def smoothed(self) -> Chain:
        """The chain with all that predictions need."""
        return self

    @abc.abstractmethod
    def solved(self) -> tuple[Array, Array]:
        """A⁻¹R (n, r) and diag(A⁻¹), in the rows' own order."""

    @abc.abstractmethod
    def regress(self, Z: Array, part: Kernel | None = None) -> tuple[Array, Array]:
        """Each column's prediction at Z (m, r) with no trend, and the variance (m,); of one `part` of f, if given."""

    @abc.abstractmethod
    def covariance(self, Z: Array) -> Array:
        """The covariance (m, m) of the errors of `regress`."""


class Detrended(NamedTuple):
    """The trend by generalised least squares, and what it leaves of the innovations of y (n, t)."""

    beta: Array
    inverse_gram: Array
    errors: Array
    precision: Array
    rounding: Array
    ok: Array

    @staticmethod
    def of(found: Innovations, outputs: int) -> Detrended:
        errors, precision, prior = found
        basis = errors[:, outputs:]
        gram = dot((weighted := basis.T * precision), basis)
        # A column of zeros gets the coefficient 0.
        inverse_gram = inverse(gram + xp.diag((gram.diagonal() == 0).astype(gram.dtype)))
        beta = dot(inverse_gram, dot(weighted, errors[:, :outputs]))
        # A variance is k(x, x) less what the earlier rows explain, so it keeps only so many digits.
        worst, dtype = stop_gradient(xp.max(precision * prior)), errors.dtype
        rounding = xp.finfo(dtype).eps * worst
        ok = (precision.min() >= 0) & (worst * least_pivot(len(prior), dtype) < 1) & (rounding <= residual_limit(dtype))
        left = errors[:, :outputs] - dot(basis, beta) if len(beta) else errors
        return Detrended(beta, inverse_gram, left, precision, rounding, ok)

    def log_variances(self) -> Array:
        """(n,), and 0 at weight 0."""
        return -xp.log(xp.where(self.precision > 0, self.precision, 1))

    def evidence(self) -> Evidence:
        return nan_unless(self.ok, Evidence(dot(self.precision, self.errors**2), self.log_variances().sum()))

    def mixture(self) -> Array:
        """What takes the columns R to y less its trend, (r, t)."""
        return xp.vstack([xp.eye(self.beta.shape[1], dtype=self.beta.dtype), -self.beta])


def columns(problem: Problem) -> Array:
    """R, (n, r)."""
    (X, y, _), trend = problem.data, problem.trend
    return xp.hstack([y - trend.offset, trend.basis(X, widest())]).astype(widest(), copy=False)


class SequentialSolver(Solver):
    """A solver that predicts each row from earlier ones, in time that is linear in the rows.

    On concrete arrays it runs on the host, and compiles only its work on one block of rows.
    """

    is_sequential: ClassVar[bool] = True
    rounds_to_dtype: ClassVar[bool] = False

    @abc.abstractmethod
    def innovations(self, problem: Problem) -> tuple[Chain, Innovations]:
        """One pass over the rows."""

    def reach(self, rows: int) -> int:
        """The kernel values that the joint covariance of new points holds for each, after a fit to so many rows."""
        return rows

    def sampled(self, problem: Problem, count: int) -> Problem | None:
        """A problem whose innovations are about `count` of this one's, if some can be had without the rest."""
        return None

    def detrended(self, problem: Problem) -> tuple[Chain, Detrended]:
        chain, found = self.innovations(problem)
        return chain, Detrended.of(found, problem.data.y.shape[1])

    def fit(self, problem: Problem) -> Solution:
        (chain, fitted), (X, y, weight) = self.detrended(problem), problem.data
        report = Report(type(self).__name__, fitted.ok, fitted.rounding, xp.count_nonzero(weight))
        beta, inverse_gram, quadratic = nan_unless(fitted.ok, (*fitted[:2], fitted.evidence().quadratic))
        # A fit must not share arrays with its caller.
        data = problem.data if transforming() else Data(X.copy(), y.copy(), weight.copy())
        given = self, problem.kernel, problem.lam, problem.trend, data, beta, inverse_gram, quadratic
        return Solution(SequentialPosterior(*given, problem.dtype.name, chain.smoothed()), None, report)

    def evidence(self, problem: Problem) -> Evidence:
        return Evidence(*(term.astype(problem.dtype) for term in self.detrended(problem)[1].evidence()))

    def _solved(self, problem: Problem) -> tuple[Array, Array, Array]:
        """α, diag(A⁻¹), and what estimating the trend takes off that."""
        chain, fitted = self.detrended(problem)
        solved, diagonal = chain.solved()
        basis = solved[:, problem.data.y.shape[1] :]
        from_trend = xp.sum(dot(basis, fitted.inverse_gram) * basis, axis=1)
        return nan_unless(fitted.ok, (dot(solved, fitted.mixture()), diagonal, from_trend))

    def held_out(self, problem: Problem, folds: Folds) -> HeldOut:
        (X, y, weight), dtype = problem.data, problem.dtype
        used, noise = weight > 0, problem.lam / xp.where(weight > 0, weight, 1)
        if folds is None:
            alpha, diagonal, from_trend = self._solved(problem)
            precision = xp.where(used, diagonal - from_trend, 1)
            # A row that alone fixes a part of the trend cannot be predicted.
            sound = xp.all(precision > xp.finfo(diagonal.dtype).eps ** 0.8 * diagonal)
            return nan_unless(sound, HeldOut((alpha / precision[:, None]).astype(dtype), (1 / precision).astype(dtype)))

        def refit(_: None, fold: Array) -> tuple[None, Array]:
            rest = problem.data._replace(weight=xp.where(xp.isin(xp.arange(len(X)), fold), 0, weight))
            return None, self.refitted(replace(problem, data=rest)).moments(None, xp.asarray(X)[fold])

        found = xp.concatenate([scan(refit, None, stack)[1].reshape(stack.size, -1) for stack in folds])
        places = xp.concatenate([stack.ravel() for stack in folds])
        moments = found[xp.argsort(xp.where(places < 0, len(X), places))[: len(X)]]
        residual = xp.where(used[:, None], y - moments[:, :-1], 0)
        return HeldOut(residual.astype(dtype), xp.where(used, moments[:, -1] + noise, 1).astype(dtype))

    def refitted(self, problem: Problem) -> Posterior:
        """The fit to a problem of which some rows have lost their weight since it was laid out."""
        return self.fit(problem).posterior

    def fitted(self, problem: Problem) -> Array:
        _, y, weight = problem.data
        problem = replace(problem, trend=replace(problem.trend, offset=xp.zeros_like(problem.trend.offset)))
        return xp.where(weight[:, None] > 0, y - self._residuals(problem, self._solved(problem)[0]), 0)

    def _residuals(self, problem: Problem, alpha: Array) -> Array:
        return problem.lam * alpha / xp.where(problem.data.weight > 0, problem.data.weight, 1)[:, None]

    def influence(self, problem: Problem) -> tuple[Array, Array]:
        alpha, diagonal, _ = self._solved(problem)
        return self._residuals(problem, alpha), 1 - self._residuals(problem, diagonal[:, None])[:, 0]

    def jitters(self, problem: Problem) -> Iterable[float]:
        return jitter_ladder(float(np.mean(problem.kernel.diag(problem.data.sample(1024).X))), widest())

    def failure(self, problem: Problem) -> str:
        return (
            f"{type(self).__name__} failed at lam={problem.lam}, even with jitter: K + λI is not positive definite to "
            "working precision. Raise lam, centre X, or check the kernel with kernax.testing.check_kernel."
        )


class SequentialPosterior(Posterior):
    """f(z) = offset + H(z)β, plus the `chain`'s prediction of y less that trend. The chain is not saved."""

    solver: SequentialSolver
    kernel: Kernel
    lam: Array
    trend: Trend
    observations: Data
    beta: Array
    inverse_gram: Array
    least_quadratic: Array
    dtype: str = eqx.field(static=True)
    chain: Any = None

    @property
    def X(self) -> Array:
        return self.observations.X

    @property
    def size(self) -> int:
        return self.solver.reach(len(self.X))

    @property
    def is_complete(self) -> bool:
        return self.chain is not None

    def completed(self) -> SequentialPosterior:
        if self.is_complete:
            return self
        problem = Problem(self.kernel, self.lam, self.trend, self.observations, np.dtype(self.dtype))
        with engine(host_available()):
            return replace(self, chain=self.solver.innovations(self.solver.lay_out(problem, "fit"))[0].smoothed())

    def portable(self) -> SequentialPosterior:
        return replace(self, chain=None)

    def host_predicts(self, rows: int) -> bool:
        return host_available()

    def host_gives_variances(self, cache: Any, rows: int) -> bool:
        return host_available()

    def map_rows(self, function: Callable[[Array], Array], Z: Array, cache: Any = None) -> Array:
        return function(Z.astype(widest(), copy=False))

    def build_cache(self) -> tuple:
        return ()

    def mean(self, Z: Array) -> Array:
        return self.moments(None, Z)[:, :-1]

    def moments(self, cache: Any, Z: Array) -> Array:
        return self._with_trend(self.trend, Z, *self.chain.regress(Z))

    def part_moments(self, cache: Any, part: Any, Z: Array) -> Array:
        return self._with_trend(part.trend, Z, *self.chain.regress(Z, part.kernel))

    def _gap(self, trend: Trend, Z: Array, predicted: Array) -> Array:
        """The part of H(Z) that the rows do not predict."""
        return trend.basis(Z, predicted.dtype) - predicted[:, self.beta.shape[1] :]

    def _with_trend(self, trend: Trend, Z: Array, predicted: Array, variance: Array) -> Array:
        gap = self._gap(trend, Z, predicted)
        mean = predicted[:, : self.beta.shape[1]] + dot(gap, self.beta) + trend.offset
        variance = xp.maximum(variance + xp.sum(dot(gap, self.inverse_gram) * gap, axis=1), 0)
        return nan_unless(xp.isfinite(self.least_quadratic).all(), xp.column_stack([mean, variance]).astype(self.dtype))

    def covariance(self, cache: Any, Z: Array) -> Array:
        gap = self._gap(self.trend, Z, self.chain.regress(Z)[0])
        result = self.chain.covariance(Z) + dot(dot(gap, self.inverse_gram), gap.T)
        return nan_unless(xp.isfinite(self.least_quadratic).all(), ((result + result.T) / 2).astype(self.dtype))

    def coefficients(self) -> Array:
        with engine(host_available()):
            solved, outputs = self.chain.solved()[0], self.beta.shape[1]
            return (solved[:, :outputs] - dot(solved[:, outputs:], self.beta)).astype(self.dtype)

    def quadratic(self, y: Array) -> Array:
        return self.least_quadratic

    @property
    def outputs(self) -> int:
        return self.beta.shape[1]

    @property
    def points(self) -> Array:
        return self.X

    def observed(self) -> Data:
        return self.observations

    def of_prior_draws(self, cache: Any, prior: Any, normal: Callable[[int], Array]) -> Posterior:
        X, _, weight = self.observations
        y = prior(X) + safe_sqrt(self.lam / xp.where(weight > 0, weight, np.inf))[:, None] * normal(len(X))
        problem = Problem(
            self.kernel, self.lam, self.trend.for_draws(y.shape[1]), Data(X, y, weight), np.dtype(self.dtype)
        )
        return self.solver.fit(self.solver.lay_out(problem, "fit")).posterior

"""Noise with heavy tails."""

from functools import partial
from typing import Any, ClassVar

import jax
import numpy as np

from kernax.arrays import Array, repeat, special, stop_gradient, transforming, xp
from kernax.engine import with_reverse_rule
from kernax.likelihoods.gaussian import Noise
from kernax.likelihoods.laplace import Sites
from kernax.likelihoods.quadrature import Latent, invert, log_integral
from kernax.parameters import Declared, positive, replace
from kernax.solvers.base import Job, Solver
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data

# Steps of EM: for an answer, and from the weights of an earlier evaluation. The bound holds wherever they stop.
_MOST_STEPS, _MOST_FURTHER_STEPS = 300, 12

# The squared change of the log weights at which to stop: for an answer, and for one of the tuner's evaluations.
_SETTLED, _NEARLY_SETTLED = 1e-12, 1e-2


class StudentT(Noise):
    """y = f(x) + √(scale · λ / weight) · t, where t has `df` degrees of freedom. Wild rows then count for little.

    A fit is variational EM: each row's weight is multiplied by (df + 1) / (df + E[t²]) until that settles. The marginal
    likelihood is the lower bound that this maximises. It needs leverages, which `ConjugateGradient` does not give.

    Examples:
        >>> import kernax as kx
        >>> model = kx.Ridge(kx.RBF(9.0), lam=0.01, likelihood=kx.StudentT())
        >>> model.fit([0, 1, 2, 3, 4], [1.0, 1.0, 50.0, 1.0, 1.0]).predict([2.0]).round(1)
        array([1.])
    """

    df: Declared = positive(4.0)

    closed_form: ClassVar[bool] = True
    job: ClassVar[Job] = "held_out"

    def words(self) -> str:
        return f"heavy-tailed noise, with {self.df:.2g} degrees of freedom"

    def priors(self) -> dict[str, tuple[float, float]]:
        return {"df": (4.0, 1.5)}

    def _log_t(self, squares: Array) -> Array:
        df = self.df
        constant = special.gammaln((df + 1) / 2) - special.gammaln(df / 2) - xp.log(np.pi * df) / 2
        return constant - (df + 1) / 2 * xp.log1p(squares / df)

    def settle(self, solver: Solver, problem: Problem, scale: Array, start: Array | None, for_evidence: bool) -> Array:
        """The logarithm of what each weight is multiplied by, (N,)."""
        fixed = stop_gradient((self, solver, problem, scale))
        tolerance = _SETTLED if start is None and problem.dtype == np.float64 else _NEARLY_SETTLED
        most = _MOST_STEPS if start is None else _MOST_FURTHER_STEPS

        def step(state: tuple) -> tuple:
            logs = _reweigh(*fixed, state[1])
            return state[0] + 1, logs, xp.sum((logs - state[1]) ** 2)

        logs = _reweigh(*fixed, xp.zeros(len(problem.data.X)), left_out=True) if start is None else start
        state = xp.zeros((), int), logs, xp.full((), np.inf, logs.dtype)
        logs = repeat(lambda state: (state[2] > tolerance) & (state[0] < most), step, state)[1]
        # The bound is at its maximum in the weights, so their movement does not change it.
        if for_evidence or not transforming():
            return logs
        moved = _reweigh(self, solver, problem, scale, logs)
        return logs + _amplified(moved - stop_gradient(moved), fixed, logs)

    def sites(self, data: Data, state: Any, dtype: Any) -> Sites:
        # A normal density of precision τ touches the t's from below where t² = (df + 1) / τ − df.
        squares = (self.df + 1) * xp.exp(-state) - self.df
        normal = (state - xp.exp(state) * squares - np.log(2 * np.pi)) / 2
        remainder = xp.where(data.weight > 0, normal - self._log_t(squares), 0)
        return Sites(data._replace(weight=data.weight * xp.exp(state)), remainder)

    def moments(self, latent: Latent) -> tuple[Array, Array]:
        return latent.mean, latent.variance + latent.noise * xp.where(self.df > 2, self.df / (self.df - 2), np.inf)

    def cdf(self, latent: Latent, y: Array) -> Array:
        # t is a normal whose precision τ has a gamma distribution.
        u = np.linspace(-4, 3, 57).astype(y.dtype).reshape(-1, *[1] * y.ndim)
        logs = np.sinh(u) * xp.sqrt(2 / self.df)
        weight = xp.exp(self.df / 2 * (logs - xp.expm1(logs))) * np.cosh(u)
        z = (y - latent.mean) / xp.sqrt(latent.variance + latent.noise * xp.exp(-logs))
        return xp.sum(weight * special.ndtr(z), axis=0) / weight.sum()

    def quantile(self, latent: Latent, levels: Array) -> Array:
        fixed, given = stop_gradient((self, latent))
        size = xp.sqrt(given.variance + given.noise)
        u = invert(lambda u: fixed.cdf(given, given.mean + size * xp.sinh(u)), levels, -40 + 0 * size, 40 + 0 * size)
        y = given.mean + size * xp.sinh(u)
        if not transforming():
            return y
        # The implicit derivative.
        reached = self.cdf(latent, y)
        return y - (reached - stop_gradient(reached)) / xp.exp(fixed.log_predictive(given, y))

    def log_predictive(self, latent: Latent, y: Array) -> Array:
        size = xp.sqrt(latent.noise)
        return log_integral(lambda f: self._log_t(((y - f) / size) ** 2) - xp.log(size), latent, y, size)


def _reweigh(
    likelihood: StudentT, solver: Solver, problem: Problem, scale: Array, logs: Array, left_out: bool = False
) -> Array:
    """One step of EM. Errors that are `left_out` give a start at which no wild row has pulled the fit to itself."""
    data, factor = problem.data, xp.exp(logs)
    residual, leverage = solver.influence(replace(problem, data=data._replace(weight=data.weight * factor)))
    squares = data.weight * residual[:, 0] ** 2 / (scale.reshape(()) * problem.lam)
    squares = squares / xp.maximum(1 - leverage, 1e-12) if left_out else squares + leverage / factor
    return xp.where(data.weight > 0, xp.log((likelihood.df + 1) / (likelihood.df + squares)), 0)


def _through_fixed_point(_: None, cotangent: Array, wanted: Any, change: Array, fixed: tuple, logs: Array) -> Array:
    pull_back = jax.vjp(partial(_reweigh, *fixed), logs)[1]

    def step(state: tuple) -> tuple:
        return state[0] + 1, (term := pull_back(state[1])[0]), state[2] + term

    def going(state: tuple) -> Array:
        return (state[0] < _MOST_STEPS) & (xp.sum(state[1] ** 2) > _SETTLED * xp.sum(cotangent**2))

    return repeat(going, step, (0, cotangent, cotangent))[2]


# The change of a fixed point is (I − J)⁻¹ times that of one step, a geometric series.
_amplified = with_reverse_rule(lambda change, *_: (change, None), _through_fixed_point)

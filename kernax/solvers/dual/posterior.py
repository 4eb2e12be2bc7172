"""Predicting from α, and variances from a factor."""

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from kernax.kernels.matrices import symmetric_matrix
from kernax.linalg.system import System, cross_strips, multiply, to_factor
from kernax.linalg.tiles import as_columns, split_rows
from kernax.parameters import replace
from kernax.precision import Array, dot
from kernax.solvers.base import Posterior, nan_unless
from kernax.solvers.dual.detrending import Detrended
from kernax.solvers.dual.factor import Factor
from kernax.solvers.problem import Data, Trend

if TYPE_CHECKING:
    from kernax.solvers.dual.solver import DualSolver


class DualPosterior(Posterior):
    """f(z) = offset + H(z)β + k(z, X) S α."""

    solver: "DualSolver"
    system: System
    trend: Trend
    solution: Detrended

    @property
    def size(self) -> int:
        return len(self.system.X)

    @property
    def iterates(self) -> bool:
        return self.solver.iterates

    def mean(self, Z: Array) -> Array:
        system = self.system
        return self._with_trend(
            Z, multiply(system.kernel, Z, system.X, system.root_weight[:, None] * self.solution.alpha)
        )

    def _with_trend(self, Z: Array, signal: Array) -> Array:
        dtype = self.system.dtype
        return signal + dot(self.trend.basis(Z, dtype), self.solution.beta) + self.trend.offset.astype(dtype)

    def variance(self, cache: Factor, Z: Array) -> Array:
        return self._moments(cache, Z)[1]

    def moments(self, cache: Factor, Z: Array) -> Array:
        return jnp.column_stack(self._moments(cache, Z))

    def _moments(self, cache: Factor, Z: Array) -> tuple[Array, Array]:
        mean, R, prior, from_trend = _terms(self, Z, False)
        return mean, _variance(cache.sound(), prior, cache.explained_variance(self.system, R, prior), from_trend)

    def covariance(self, cache: Factor, Z: Array) -> Array:
        _, R, prior, from_trend = _terms(self, Z, True)
        explained = cache.explained_covariance(self.system, R, jnp.diagonal(prior))
        return _covariance(cache.sound(), prior, explained, from_trend)

    def build_cache(self) -> Factor:
        return self.solver.factorise(self.system) if self.iterates else _factorise(self.solver, self.system)

    def coefficients(self, rows: int) -> Array:
        return (self.system.root_weight[:, None] * self.solution.alpha)[:rows]

    def retiled(self) -> "DualPosterior":
        """Padded to whole tiles here, for a posterior that was made on another device or by another version."""
        system, axis = self.system, self.system.X.ndim - 2
        rows = np.zeros(system.X.shape[axis])
        missing = len(self.solver.lay_out(Data(rows, rows, rows, system.rows)).X) - len(rows)
        if missing == 0:
            return self

        def pad(array: Array, mode: Any = "constant") -> Array:
            return np.pad(array, [(0, missing * (index == axis)) for index in range(array.ndim)], mode)

        solution = self.solution._replace(alpha=pad(self.solution.alpha), solved_basis=pad(self.solution.solved_basis))
        system = replace(system, X=pad(system.X, "edge"), root_weight=pad(system.root_weight))
        return replace(self, system=system, solution=solution)

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state)
        vars(self).update(vars(self.retiled()))


@partial(jax.jit, static_argnums=2)
def _terms(posterior: DualPosterior, Z: Array, joint: bool) -> tuple[Array, Array, Array, Array]:
    """The mean, R = S k(X, Z), and the prior's and the trend's variances at Z, or their covariances if `joint`."""
    system, solution = posterior.system, posterior.solution
    # Strips are the layout that the tiled solve takes, so XLA need not transpose them.
    strips = cross_strips(system.kernel, Z, system.X, system.root_weight)
    alpha, solved_basis = (split_rows(part, strips.shape[2]) for part in (solution.alpha, solution.solved_basis))
    mean, R = posterior._with_trend(Z, dot(strips, alpha).sum(axis=0)), as_columns(strips)
    # The part of H(Z) that R does not account for.
    gap = posterior.trend.basis(Z, system.dtype) - dot(strips, solved_basis).sum(axis=0)
    weighted = dot(gap, solution.inverse_gram)
    if joint:
        return mean, R, symmetric_matrix(system.kernel, Z, system.dtype), dot(weighted, gap.T)
    return mean, R, system.kernel.diagonal(Z, system.dtype), jnp.sum(weighted * gap, axis=1)


@jax.jit
def _variance(sound: Array, prior: Array, explained: Array, from_trend: Array) -> Array:
    return nan_unless(sound, jnp.maximum(prior - explained + from_trend, 0))


@jax.jit
def _covariance(sound: Array, prior: Array, explained: Array, from_trend: Array) -> Array:
    result = prior - explained + from_trend
    return nan_unless(sound, (result + result.T) / 2)


@jax.jit
def _factorise(solver: "DualSolver", system: System) -> Factor:
    return solver.factorise(to_factor(system))

"""Predicting from a fit in feature space."""

from typing import Any

import equinox as eqx

from kernax.arrays import Array, dot, xp
from kernax.engine import resident
from kernax.parameters import replace
from kernax.solvers.base import Posterior
from kernax.solvers.features.equations import Design


class FeaturePosterior(Posterior):
    """f(z) = offset + A(z) θ, where θ has covariance spread · spreadᵀ. The cache is `spread` on the device."""

    design: Design
    theta: Array
    spread: Array
    least_quadratic: Array
    dtype: str = eqx.field(static=True)

    @property
    def size(self) -> int:
        return len(self.theta)

    def mean(self, Z: Array) -> Array:
        signal = self.design.columns(Z).times(self.theta)
        return (signal + self.design.trend.offset.astype(signal.dtype)).astype(self.dtype)

    def quadratic(self, y: Array) -> Array:
        return self.least_quadratic

    @property
    def outputs(self) -> int:
        return self.theta.shape[1]

    def _with_weights(self, theta: Array) -> Posterior:
        return replace(
            self, design=replace(self.design, trend=self.design.trend.for_draws(theta.shape[1])), theta=theta
        )

    def build_cache(self) -> Any:
        return resident(self.spread)

    def moments(self, cache: Any, Z: Array) -> Array:
        return xp.column_stack([self.mean(Z), self.variance(cache, Z)])

    def variance(self, cache: Any, Z: Array) -> Array:
        """The function's variance, (m,)."""
        return xp.sum(self._deviations(cache, Z) ** 2, axis=1)

    def covariance(self, cache: Any, Z: Array) -> Array:
        deviations = self._deviations(cache, Z)
        return dot(deviations, deviations.T)

    def _deviations(self, spread: Array, Z: Array) -> Array:
        return self.design.columns(Z).times(spread).astype(self.dtype)

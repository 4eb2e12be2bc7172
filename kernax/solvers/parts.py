"""One part of a fitted function: a term of the kernel, the trend, or the slope along a column.

A part's mean and variance follow the whole's formulas, with the other parts set to 0 at the new rows alone.
"""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
from jax.typing import DTypeLike

from kernax.arrays import Array, xp
from kernax.kernels import Constant, Kernel, Sum
from kernax.kernels.base import Features, is_kernel
from kernax.kernels.derivatives import Along
from kernax.parameters import replace
from kernax.solvers.base import Posterior
from kernax.solvers.problem import Trend


class _LessAverage(Kernel):
    """The covariance of f(x) − mean f(about) with f(z), and with itself on the diagonal."""

    kernel: Kernel
    about: Array

    closed_form: ClassVar[bool] = True

    def child_kernels(self) -> tuple[Kernel, ...]:
        return (self.kernel,)

    def _average(self, Z: Array, dtype: DTypeLike) -> Array:
        return self.kernel.block(self.about.astype(Z.dtype), Z, dtype).mean(axis=0)

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return self.kernel.block(X, Z, dtype) - self._average(Z, dtype)

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return self.kernel.diagonal(X, dtype) - 2 * self._average(X, dtype) + self._average(self.about, dtype).mean()

    def feature_count(self, columns: int) -> float:
        return self.kernel.feature_count(columns)

    def features(self, X: Array) -> Features:
        features, variances = self.kernel.features(X)
        return features - self.kernel.features(self.about.astype(X.dtype))[0].mean(axis=0), variances


class _TrendPart(Trend):
    """gain · (H(x) − shift)."""

    gain: Any = 1.0
    shift: Any = 0.0

    def basis(self, X: Array, dtype: Any) -> Array:
        return (self.gain * (super().basis(X, dtype) - self.shift)).astype(dtype)


class _TrendSlope(Trend):
    """The slope of H along a direction."""

    direction: Any = None

    def point_basis(self, X: Array, dtype: Any) -> Array:
        return self.basis_slopes(xp.broadcast_to(self.direction[: X.shape[1]], X.shape), dtype)


def _opened(posterior: Posterior) -> tuple[Kernel, Trend, Callable[[Kernel, Trend], Posterior]]:
    """Its kernel and its trend, and a function that gives it with others."""
    nodes, structure = jax.tree.flatten(posterior, is_leaf=lambda node: is_kernel(node) or isinstance(node, Trend))
    kernel, trend = next(filter(is_kernel, nodes)), next(node for node in nodes if isinstance(node, Trend))

    def closed(own: Kernel, part: Trend) -> Posterior:
        return jax.tree.unflatten(structure, [own if n is kernel else part if n is trend else n for n in nodes])

    return kernel, trend, closed


def slope(posterior: Posterior, direction: Array) -> Posterior:
    """The slope along a direction (d,)."""
    kernel, trend, closed = _opened(posterior)
    return closed(
        Along(kernel, direction), _TrendSlope(**vars(trend.for_draws(len(trend.offset))), direction=direction)
    )


def parts(posterior: Posterior, about: Array | None) -> Iterator[Posterior]:
    """One for each term of the kernel, and then one for any trend; less their averages over the rows `about`."""
    kernel, trend, closed = _opened(posterior)
    terms, shift = kernel.additive_terms(), 0.0 if about is None else trend.basis(about, about.dtype).mean(axis=0)
    for index in range(len(terms) + (trend.kind != "zero")):
        is_trend = float(index == len(terms))
        own: Kernel = Constant(0.0) if is_trend else terms[index]
        if posterior.has_own_features:
            # Each feature must keep its place.
            own = Sum(tuple(float(position == index) * term for position, term in enumerate(terms)))
        own = own if about is None else _LessAverage(own, about)
        part = replace(_TrendPart(**vars(trend)), offset=trend.offset * is_trend * (about is None))
        part = replace(part, gain=xp.asarray(is_trend), shift=xp.asarray(shift))
        yield closed(own, part)

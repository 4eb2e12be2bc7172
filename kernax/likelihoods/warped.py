"""Normal noise on a learned scale of y."""

import itertools
from typing import ClassVar, Self

import equinox as eqx
import numpy as np

from kernax.arrays import Array, stop_gradient, xp
from kernax.likelihoods.base import Likelihood
from kernax.likelihoods.gaussian import Gaussian, Layered
from kernax.likelihoods.quadrature import Latent, normal_nodes
from kernax.parameters import Declared, positive, real, replace
from kernax.solvers.rows import Data


class Warped(Layered):
    """g(y) = f(x) + ε for a learned monotone g, whose Jacobian is part of the likelihood. For skewed y.

    With u = y in units where its 10% and 90% points are ∓1, g is sinh(power · asinh((u − centre) / width)), shifted and
    scaled to keep those two points. A power of 1 is the identity. Far from the centre g grows as u^power, and as the
    power falls to 0 it becomes a logarithm.

    Attributes:
        base: `Gaussian()` or `Heteroscedastic()`. Heavier tails would have no expected y.
        anchors: The two points, and a least width in the units of y, which keeps g from making a spike of tied values.
            By default they come from the data, and `tune` and `fit` fill them in.

    Examples:
        >>> import kernax as kx
        >>> x = np.linspace(0, 6, 80)
        >>> y = np.exp(2 * np.sin(x) + 0.3 * np.random.default_rng(0).normal(size=80))
        >>> model = kx.tune(kx.Ridge(1.0 * kx.RBF(), mean="constant", likelihood=kx.Warped()), x, y).model
        >>> bool(model.likelihood.power < 0.3)
        True
    """

    power: Declared = positive(1.0)
    centre: Declared = real(0.0)
    width: Declared = positive(1.0)
    base: Likelihood = Gaussian()
    anchors: Declared = eqx.field(
        default=None, converter=lambda a: a if a is None else xp.asarray(a, float), metadata={"domain": "data"}
    )

    closed_form: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if not (self.base.predicts_latent and self.core.is_conjugate):
            raise ValueError(f"Warped: base must be Gaussian() or Heteroscedastic() about it, got {self.base}.")

    def checked(self, y: Array) -> Array:
        return Likelihood.checked(self, y)

    def adapted(self, data: Data) -> Self:
        if self.anchors is not None:
            return super().adapted(data)
        y = stop_gradient(xp.where(data.weight > 0, data.y[:, 0], np.nan)).astype(float)
        deciles = xp.nanquantile(y, xp.linspace(0.1, 0.9, 9))
        low, high = deciles[0], xp.where(deciles[-1] > deciles[0], deciles[-1], deciles[0] + 2 * xp.nanstd(y))
        high, gaps = xp.where(high > low, high, low + 1 + xp.abs(low)), xp.diff(deciles)
        least = xp.min(xp.where(gaps > 0, gaps, high - low)) / 2
        return replace(super().adapted(data), anchors=xp.stack([low, high, least]))

    def misfit(self, y: Array, about: Array | None = None) -> float:
        """−log p(y), less a constant, if g(y) is normal about g(about), or else about its mean."""
        gaps = self.targets(y) - (0 if about is None else self.targets(about))
        return float(len(y) * np.log(gaps.std() or 1) - self.log_jacobian(y).sum())

    def start(self, y: Array, about: Array | None = None) -> Self:
        values = itertools.product((0.1, 0.5), (-2.0, -1.1, 0.0, 1.1, 2.0), (0.1, 1.0))
        warps = (replace(self, power=np.array(p), centre=np.array(c), width=np.array(w)) for p, c, w in values)
        return min(warps, key=lambda warp: warp.misfit(y, about))

    def words(self) -> str:
        if self.power < 0.01:
            return f"{self.base.words()}, on a logarithmic scale"
        return f"{self.base.words()}, after a warp of y with the power {self.power:.2g}"

    def priors(self) -> dict[str, tuple[float, float]]:
        return super().priors() | {"power": (1.0, 2.0), "width": (0.5, 1.5)}

    def _shape(self) -> tuple[Array, Array, Array, Array]:
        """c, s, a and b, in g(y) = a + b · sinh(power · asinh((y − c) / s))."""
        low, high, least = self.anchors
        centre, width = (low + high + self.centre * (high - low)) / 2, self.width * (high - low) / 2 + least
        ends = xp.sinh(self.power * xp.arcsinh((self.anchors[:2] - centre) / width))
        factor = (high - low) / (ends[1] - ends[0])
        return centre, width, low - factor * ends[0], factor

    def targets(self, y: Array) -> Array:
        centre, width, offset, factor = self._shape()
        return offset + factor * xp.sinh(self.power * xp.arcsinh((y - centre) / width))

    def log_jacobian(self, y: Array) -> Array:
        centre, width, _, factor = self._shape()
        bent = xp.cosh(self.power * xp.arcsinh((y - centre) / width))
        return xp.log(factor * self.power * bent / xp.hypot(width, y - centre))

    def inverse_link(self, f: Array) -> Array:
        centre, width, offset, factor = self._shape()
        return centre + width * xp.sinh(xp.arcsinh((f - offset) / factor) / self.power)

    def moments(self, latent: Latent) -> tuple[Array, Array]:
        nodes, weight = normal_nodes(latent._replace(variance=latent.variance + latent.noise))
        mean = xp.sum(weight * (y := self.inverse_link(nodes)), axis=0)
        return mean, xp.sum(weight * (y - mean) ** 2, axis=0)

    def quantile(self, latent: Latent, levels: Array) -> Array:
        return self.inverse_link(self.base.quantile(latent, levels))

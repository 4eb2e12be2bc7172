"""Counts, whose mean is eᶠ."""

import abc
from typing import ClassVar

from kernax.arrays import Array, special, stop_gradient, xp
from kernax.likelihoods.base import MOST_LOG_VARIANCE, Likelihood
from kernax.likelihoods.laplace import Slopes
from kernax.likelihoods.quadrature import Latent, invert, log_integral
from kernax.parameters import Declared, positive


class Counts(Likelihood):
    """A count of mean μ = eᶠ and variance μ + excess · μ²."""

    support: ClassVar[str] = "counts"
    has_exact_sites: ClassVar[bool] = True
    most_variance: ClassVar[float] = MOST_LOG_VARIANCE

    @property
    @abc.abstractmethod
    def excess(self) -> Array | float: ...

    @abc.abstractmethod
    def at_most(self, y: Array, f: Array) -> Array:
        """P(a count ≤ y | f), for whole y ≥ 0."""

    def slopes(self, y: Array, f: Array) -> Slopes:
        damping = 1 + self.excess * (mean := xp.exp(f))
        weight = mean / damping * (1 + self.excess * y) / damping
        return Slopes((y - mean) / damping, weight, lambda v: weight * v)

    def guess(self, y: Array) -> Array:
        return xp.log(y + 0.5)

    def moments(self, latent: Latent) -> tuple[Array, Array]:
        mean = xp.exp(latent.mean + latent.variance / 2)
        return mean, mean + mean**2 * (self.excess * xp.exp(latent.variance) + xp.expm1(latent.variance))

    def cdf(self, latent: Latent, y: Array) -> Array:
        whole, tiny = xp.floor(xp.maximum(y, 0)), xp.finfo(latent.mean.dtype).tiny
        step = self.guess(whole), xp.sqrt(1 / (whole + 1) + self.excess)
        return (y >= 0) * xp.exp(log_integral(lambda f: xp.log(self.at_most(whole, f) + tiny), latent, *step))

    def quantile(self, latent: Latent, levels: Array) -> Array:
        fixed, latent = stop_gradient((self, latent))
        mean, variance = fixed.moments(latent)
        # Cantelli's inequality.
        high = xp.minimum(xp.ceil(mean + xp.sqrt(variance * levels / (1 - levels))), 1 / xp.finfo(mean.dtype).eps)
        return invert(lambda y: fixed.cdf(latent, y), levels, -1 + 0 * high, high, whole=True)


class Poisson(Counts):
    """y is a Poisson count of mean eᶠ, where f has covariance K / λ.

    Examples:
        >>> import kernax as kx
        >>> fit = kx.Ridge(kx.RBF(), mean="constant", likelihood=kx.Poisson()).fit([0.0] * 50, [2, 4] * 25)
        >>> fit.quantile([0.0], [0.1, 0.5, 0.9])
        array([[1., 3., 5.]])
    """

    closed_form: ClassVar[bool] = True

    @property
    def excess(self) -> float:
        return 0.0

    def log_density(self, y: Array, f: Array) -> Array:
        return y * f - xp.exp(f) - special.gammaln(y + 1)

    def at_most(self, y: Array, f: Array) -> Array:
        return special.gammaincc(y + 1, xp.exp(f))


class NegativeBinomial(Counts):
    """y is a count of mean μ = eᶠ and variance μ + dispersion · μ², where f has covariance K / λ.

    Examples:
        >>> import kernax as kx
        >>> model = kx.Ridge(kx.RBF(), mean="constant", likelihood=kx.NegativeBinomial(0.5))
        >>> model.fit([0.0] * 500, [2, 4] * 250).variance([0.0], noise=True).round(1)
        array([7.5])
    """

    dispersion: Declared = positive(0.5)

    closed_form: ClassVar[bool] = True

    @property
    def excess(self) -> Array:
        return self.dispersion

    def words(self) -> str:
        return f"negative binomial counts, with the dispersion {self.dispersion:.2g}"

    def priors(self) -> dict[str, tuple[float, float]]:
        return {"dispersion": (0.5, 3.0)}

    def log_density(self, y: Array, f: Array) -> Array:
        size, odds = 1 / self.dispersion, f + xp.log(self.dispersion)
        ways = special.gammaln(y + size) - special.gammaln(size) - special.gammaln(y + 1)
        return ways - y * xp.logaddexp(0, -odds) - size * xp.logaddexp(0, odds)

    def at_most(self, y: Array, f: Array) -> Array:
        return special.betainc(1 / self.dispersion, y + 1, special.expit(-f - xp.log(self.dispersion)))

"""Two classes."""

from typing import ClassVar

from kernax.arrays import Array, special, xp
from kernax.likelihoods.base import MOST_LOG_VARIANCE, Likelihood
from kernax.likelihoods.laplace import Slopes
from kernax.likelihoods.quadrature import Latent, log_integral


class Bernoulli(Likelihood):
    """y is 1 with probability 1 / (1 + e⁻ᶠ), and otherwise 0. A share in between stands for `weight` such rows.

    f has covariance K / λ, so with `Linear()` the fit is logistic regression. `predict` gives the probability of 1,
    averaged over the doubt about f.

    Examples:
        >>> import kernax as kx
        >>> kx.Ridge(9.0 * kx.RBF(), likelihood=kx.Bernoulli()).fit([0.0, 4.0], [0, 1]).predict([2.0, 4.0]).round(2)
        array([0.5 , 0.72])
    """

    support: ClassVar[str] = "binary"
    closed_form: ClassVar[bool] = True
    has_exact_sites: ClassVar[bool] = True
    most_variance: ClassVar[float] = MOST_LOG_VARIANCE

    def words(self) -> str:
        return "logistic"

    def log_density(self, y: Array, f: Array) -> Array:
        return -y * xp.logaddexp(0, -f) - (1 - y) * xp.logaddexp(0, f)

    def slopes(self, y: Array, f: Array) -> Slopes:
        weight = (chance := special.expit(f)) * (against := special.expit(-f))
        return Slopes(y * against - (1 - y) * chance, weight, lambda v: weight * v)

    def guess(self, y: Array) -> Array:
        return 4 * y - 2

    def inverse_link(self, f: Array) -> Array:
        return special.expit(f)

    def moments(self, latent: Latent) -> tuple[Array, Array]:
        chance = xp.minimum(xp.exp(self.log_predictive(latent, xp.ones_like(latent.mean))), 1)
        return chance, chance * (1 - chance)

    def quantile(self, latent: Latent, levels: Array) -> Array:
        return (levels > 1 - self.moments(latent)[0]).astype(levels.dtype)

    def log_predictive(self, latent: Latent, y: Array) -> Array:
        # The logistic curve turns near 0, which matters only if the doubt about f reaches that far.
        reach = 4 * xp.sqrt(latent.variance)
        turn = xp.clip(0, latent.mean - reach, latent.mean + reach)
        return log_integral(lambda f: self.log_density(y, f), latent, turn, 2 + 0 * turn)

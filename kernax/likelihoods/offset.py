"""A known term beside f, under a likelihood with no noise to take it off y."""

from kernax.arrays import Array
from kernax.likelihoods.base import Likelihood
from kernax.likelihoods.laplace import Slopes


class Offset(Likelihood):
    """p(y | f + shift) at the rows of a fit, where `shift` is (N, 1) or (N, t)."""

    base: Likelihood
    shift: Array

    @property
    def has_exact_sites(self) -> bool:  # type: ignore[override]
        return self.base.has_exact_sites

    def log_density(self, y: Array, f: Array) -> Array:
        return self.base.log_density(y, f + self.shift)

    def slopes(self, y: Array, f: Array) -> Slopes:
        return self.base.slopes(y, f + self.shift)

    def weight_slopes(self, y: Array, f: Array) -> Array:
        return self.base.weight_slopes(y, f + self.shift)

    def guess(self, y: Array) -> Array:
        return self.base.guess(y) - self.shift

    def rank(self, outputs: int) -> int:
        return self.base.rank(outputs)

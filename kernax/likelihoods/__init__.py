"""How an observation scatters about the function, one way to a file."""

from kernax.likelihoods.base import Likelihood
from kernax.likelihoods.bernoulli import Bernoulli
from kernax.likelihoods.categorical import Categorical
from kernax.likelihoods.counts import NegativeBinomial, Poisson
from kernax.likelihoods.gaussian import Gaussian
from kernax.likelihoods.heteroscedastic import Heteroscedastic
from kernax.likelihoods.student_t import StudentT
from kernax.likelihoods.warped import Warped

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "NegativeBinomial",
    "Poisson",
    "StudentT",
    "Warped",
]

"""A likelihood's parameters reach the solvers and the tuner like any others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from kernax.likelihoods import Likelihood
from tests import oracles, problems


class Growing(Likelihood):
    """Noise of variance λ · exp(rate · x₀)."""

    rate: jax.Array = kx.real(0.0)

    def targets(self, y):
        return y

    def weights(self, X, weight):
        return weight * jnp.exp(-self.rate * X[:, 0])


@pytest.mark.parametrize("solver", [kx.Cholesky(), kx.Primal(), kx.ConjugateGradient(1e-10)], ids=str)
def test_solvers_get_the_working_weights(solver):
    (X, y, weight), Z = problems.table(), problems.table(9, seed=1)[0]
    model = kx.Ridge(kx.Polynomial(2), 0.1, solver=solver, likelihood=Growing(0.7))
    fit, expected = model.fit(X, y, weight), oracles.posterior(model, X, y, Z, weight * np.exp(-0.7 * X[:, 0]))
    assert_allclose(fit.predict(Z), expected.mean, rtol=1e-6)
    noisy = np.diag(expected.covariance) + 0.1 * np.exp(0.7 * Z[:, 0])
    assert_allclose(fit.variance(Z, noise=True)[:, 0], noisy, rtol=1e-6)


def test_tune_finds_and_freezes_its_parameter():
    x, clean = problems.curve(120, noise=0)
    y = clean + 0.1 * np.exp(x / 2) * np.random.default_rng(1).normal(size=120)
    model = kx.Ridge(1.0 * kx.RBF(), likelihood=Growing())
    result, frozen = kx.tune(model, x, y), kx.tune(model, x, y, frozen="likelihood")
    assert result.converged and abs(result.model.likelihood.rate - 1) < 0.2
    assert frozen.model.likelihood.rate == 0 and result.loss < frozen.loss - 20


def test_anything_else_is_refused():
    with pytest.raises(ValueError, match="likelihood must be a kernax likelihood"):
        kx.Ridge(kx.RBF(), likelihood="gaussian")

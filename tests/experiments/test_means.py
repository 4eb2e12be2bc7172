import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import gammaln

import kernax as kx
from tests.experiments.dense import rbf

rng = np.random.default_rng(0)
X, Z = rng.uniform(0, 4, (40, 1)), rng.uniform(0, 4, (5, 1))
Y = 3 * np.exp(-0.7 * X[:, 0]) + 0.02 * rng.normal(size=40)


class Decay(eqx.Module):
    size: jax.Array = kx.real(1.0)
    rate: jax.Array = kx.positive(1.0)

    def __call__(self, x):
        return self.size * jnp.exp(-self.rate * x[0])


def square(x):
    return x[0] ** 2


@pytest.mark.parametrize("solver", [kx.Cholesky(), kx.StateSpace(), kx.Nystrom(8)], ids=repr)
def test_a_mean_function_is_the_same_as_taking_it_off_y(solver):
    ours, plain = (kx.Ridge(kx.Matern(), 0.1, mean, solver) for mean in (square, "zero"))
    fit, other, shift = ours.fit(X, Y), plain.fit(X, Y - X[:, 0] ** 2), Z[:, 0] ** 2
    assert_allclose(fit.predict(Z), other.predict(Z) + shift)
    assert_allclose(fit.quantile(Z, 0.9), other.quantile(Z, 0.9) + shift)
    assert_allclose(fit.paths(0)(Z), other.paths(0)(Z) + shift)
    assert_allclose(fit.components(Z)[-1].mean, shift)
    for objective in (kx.MarginalLikelihood(), kx.LeaveOneOut()):
        assert_allclose(objective(ours, X, Y), objective(plain, X, Y - X[:, 0] ** 2))
    assert_allclose(kx.Holdout(Z, Y[:5])(ours, X, Y), np.mean((fit.predict(Z) - Y[:5]) ** 2))


def test_a_mean_is_an_offset_to_the_log_rate_of_counts(either_engine):
    counts, offset = rng.poisson(np.exp(X[:, 0] ** 2 / 4)), X[:, 0] ** 2 / 4
    root = np.linalg.cholesky(rbf(X, X, 0.3) + 1e-12 * np.eye(40))

    def cost(u):
        f = offset + root @ u
        return np.sum(np.exp(f) - counts * f + gammaln(counts + 1)) + u @ u / 2, root.T @ (np.exp(f) - counts) + u

    found = minimize(cost, np.zeros(40), jac=True, tol=1e-10)
    model, mode = kx.Ridge(kx.RBF(0.3), 1.0, lambda x: x[0] ** 2 / 4, likelihood=kx.Poisson()), offset + root @ found.x
    assert_allclose(model.fit(X, counts).latent(X), mode, atol=1e-5)
    volume = np.linalg.slogdet(np.eye(40) + root.T * np.exp(mode) @ root)[1]
    assert_allclose(kx.MarginalLikelihood()(model, X, counts), found.fun + volume / 2, rtol=1e-6)


def test_a_modules_parameters_are_tuned_by_path_and_saved(tmp_path):
    model = kx.Ridge(1e-6 * kx.RBF(), mean=Decay())
    tuned = kx.tune(model, X, Y, frozen="kernel", bounds={"mean.rate": (0.1, 5)}).model
    assert_allclose([tuned.mean.size, tuned.mean.rate], [3, 0.7], rtol=0.03)
    kx.save(fit := tuned.fit(X, Y), tmp_path / "fit")
    assert np.array_equal(kx.load(tmp_path / "fit", custom=[Decay]).predict(Z), fit.predict(Z))


def test_a_network_passes_through_plain_jit_and_grad(x64):
    model = kx.Ridge(kx.RBF(), mean=eqx.nn.MLP(1, "scalar", 4, 1, key=jax.random.key(0)))
    slopes = jax.jit(jax.grad(kx.MarginalLikelihood()))(model, X, Y)
    assert_allclose(slopes.mean.function.layers[-1].bias, -model.fit(X, Y).coef.sum())


def test_a_mean_that_changes_or_is_wrong_is_named():
    level = [1.0]
    fit = kx.Ridge(kx.RBF(), mean=lambda x: level[0] + x[0]).fit(X, Y).update(Z, Y[:5])
    level[0] = 2.0
    for call, message in [
        (lambda: fit.predict(Z), "mean reads a value that has changed"),
        (lambda: kx.Ridge(kx.RBF(), mean=lambda x: jnp.tile(x, 2)).fit(X, Y), "returns 2 numbers"),
        (lambda: kx.Ridge(kx.RBF(), mean=lambda x: jnp.log(x - 2)).fit(X, Y), "mean is not finite"),
        (lambda: kx.Ridge(kx.RBF(), mean=Decay), "mean must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

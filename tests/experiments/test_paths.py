import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from kernax.kernels import Cycle, Growth, Shifted
from kernax.kernels.waves import Frequencies

rng = np.random.default_rng(0)
X, Z = rng.uniform(0, 4, (30, 2)), rng.uniform(-1, 5, (8, 2))
Y = np.sin(X[:, 0]) * X[:, 1] + 5

KERNELS = [
    kx.RBF([1.0, 2.0]),
    *(kx.Matern(1.5, nu) for nu in (0.5, 1.5, 2.5)),
    kx.RationalQuadratic(alpha=0.5),
    kx.Laplacian([2.0, 4.0]),
    kx.Periodic(1.5, [2.0, 3.0]),
    kx.SpectralMixture(weight=[1.0, 0.5], frequency=[0.3, 1.0], lengthscale=[2.0, 1.0]),
    kx.RandomWalk(-1.0),
    kx.RandomWalk(-1.0).on(0),
    (Cycle(0.7, 1.5) * Growth(2.0, (0.0, 4.0)) * kx.Matern(5.0)).on(1),
    2.0 * kx.RBF().on(0) * kx.Periodic().on(1) + Shifted(kx.Linear(1.0), 2.0) * kx.Matern() + 1.0,
    (kx.RBF(2.0) + 0.5) ** 2,
    kx.Changepoint(kx.RBF(), 2.0 * kx.Matern(), 2.0, 0.3),
    kx.RBF().after(jnp.sin),
    kx.Polynomial(2),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_the_waves_add_up_to_the_kernel(kernel, x64, broadcasting):
    features = np.asarray(Frequencies(4096).matrix(kernel, X, X[:8]))
    assert_allclose(features @ features.T, kernel(X), atol=0.06 * kernel.diag(X).max())


@pytest.mark.parametrize(
    ("kernel", "solver"),
    [
        (kx.Matern(), kx.Cholesky()),
        (kx.Matern(), kx.ConjugateGradient(1e-8)),
        (kx.Matern(), kx.Nystrom(6)),
        (kx.Matern(), kx.StateSpace()),
        (kx.Matern(), kx.Vecchia(8)),
        (kx.Polynomial(3), kx.Primal()),
    ],
    ids=str,
)
def test_draws_have_the_posteriors_mean_and_covariance(kernel, solver):
    fit = kx.Ridge(kernel, 0.1, "constant", solver, scale=4.0).fit(X[:, 0], Y, rng.uniform(0.2, 3, 30))
    sizes = np.sqrt(fit.variance(Z[:, 0]))
    errors = (fit.paths(1, 2000)(Z[:, 0]) - fit.predict(Z[:, 0])) / sizes
    assert np.abs(errors.mean(axis=0)).max() < 0.1
    assert_allclose(errors.T @ errors / 2000, fit.covariance(Z[:, 0]) / np.outer(sizes, sizes), atol=0.15)


@pytest.mark.parametrize("kernel", [kx.Matern(nu=0.5), kx.Matern(nu=2.5)], ids=str)
def test_the_doubt_between_dense_exact_rows_is_kept(kernel):
    x = np.linspace(0, 4, 200)
    fit, between = kx.Ridge(kernel, 1e-12).fit(x, np.sin(x)), x[:-1] + 0.01
    assert_allclose(fit.paths(0, 200)(between).var(axis=0).mean(), fit.variance(between).mean(), rtol=0.3)


def test_draws_follow_measured_slopes():
    fit = kx.Ridge(kx.RBF(), 1e-3).fit(X[:6], Y[:6], gradients=X[:6])
    errors = (fit.paths(0, 2000)(Z) - fit.predict(Z)) / np.sqrt(fit.variance(Z))
    assert_allclose(np.mean(errors**2, axis=0), 1, atol=0.25)


def test_a_draw_is_one_smooth_function_in_any_batch_and_engine(x64):
    fit = kx.Ridge(kx.RationalQuadratic() + kx.Linear(), 0.1, "constant").fit(X, np.column_stack([Y, -Y]))
    draws = fit.paths(jax.random.key(3), 4)
    values = draws(Z)
    assert values.shape == (4, 8, 2) and not np.allclose(values, fit.paths(4, 4)(Z))
    assert_allclose(draws(Z[5:6]), values[:, 5:6], atol=1e-10)
    assert_allclose(draws(np.tile(Z, (3000, 1)))[:, -8:], values, atol=1e-10)
    assert_allclose(jax.jit(lambda fit, key: fit.paths(key, 4)(Z))(fit, jax.random.key(3)), values, atol=1e-10)
    slopes = jax.jit(jax.grad(lambda Z, draws: draws(Z)[0, :, 0].sum()))(Z, draws)
    expected = [(draws(Z + step) - draws(Z - step))[0, :, 0] / 2e-5 for step in 1e-5 * np.eye(2)]
    assert_allclose(slopes, np.transpose(expected), atol=1e-6)


class Stretched(kx.RBF):
    def profile(self, r2):
        return super().profile(r2 / 4)


def test_a_kernel_that_cannot_be_drawn_from_is_named():
    with pytest.raises(ValueError, match="cannot be drawn from Stretched"):
        kx.Ridge(kx.Linear() + 2.0 * Stretched()).fit(X, Y).paths(0)
    with pytest.raises(ValueError, match="count must be a positive integer"):
        kx.Ridge(kx.RBF()).fit(X, Y).paths(0, 0)


def test_many_features_are_drawn_from():
    wide = np.tile(X, 15) / 20
    for kernel in (kx.Polynomial(3), 1.0 * (kx.RBF() + kx.Polynomial(2))):
        fit = kx.Ridge(kernel, 1e-9).fit(wide[:4], Y[:4])
        assert_allclose(fit.paths(0)(wide[:4])[0], Y[:4], atol=1e-3)

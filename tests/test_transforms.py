import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from tests import oracles, problems

pytestmark = pytest.mark.usefixtures("x64")

x, y = problems.curve()
z = np.linspace(-3.5, 3.5, 9)
PLAIN = kx.Ridge(kx.RBF(), lam=0.1)


def test_gradients_of_means_variances_and_covariances_reach_everything():
    X, Y, weight = problems.table(150)
    point = problems.table_model(), X, Y, weight, problems.table(9, seed=1)[0]
    mix = np.random.default_rng(0).normal(size=(9, 9))

    def ours(point):
        fit, Z = point[0].fit(*point[1:4]), point[4]
        return (fit.predict(Z) ** 2 + fit.variance(Z)).sum() + (fit.covariance(Z)[..., 1] * mix).sum()

    def dense(point):
        model, X, Y, weight, Z = point
        mean, covariance, _ = oracles.posterior(model, X, Y, Z, weight)
        return (mean**2).sum() + np.trace(covariance) * model.scale.sum() + model.scale[1] * (covariance * mix).sum()

    value, gradient = jax.jit(jax.value_and_grad(ours))(point)
    assert_allclose(value, dense(point), rtol=1e-11)
    oracles.assert_gradient(gradient, dense, point)


def test_forward_mode_and_second_derivatives_in_the_inputs():
    X, Y, _ = problems.table()
    model, point, direction = problems.table_model(), np.array([0.3, -0.2, 0.5]), np.array([1.0, 2.0, -1.0])
    fit = model.fit(X, Y)

    def ours(point):
        return fit.predict(point[None])[0, 0] + 10 * fit.variance(point[None])[0, 0]

    def dense(point):
        mean, covariance, _ = oracles.posterior(model, X, Y, point[None])
        return mean[0, 0] + 10 * model.scale[0] * covariance[0, 0]

    def dense_slope(point):
        return oracles.slope(dense, point, direction, 1e-4)

    slope, curvature = jax.jit(lambda p: jax.jvp(jax.value_and_grad(ours), (p,), (direction,))[1])(point)
    assert_allclose(slope, dense_slope(point), rtol=1e-6)
    assert_allclose(np.dot(curvature, direction), oracles.slope(dense_slope, point, direction, 1e-4), rtol=1e-5)


def test_grad_without_jit():
    fit = PLAIN.fit(x, y)
    expected = oracles.slope(lambda a: oracles.posterior(PLAIN, x, y, [a]).mean.item(), 0.5, 1.0)
    assert_allclose(jax.grad(lambda a: fit.predict([a])[0])(0.5), expected, rtol=1e-7)


def test_vmap_over_data_sets_and_models_marks_only_the_failed_fit():
    xs, ys = map(np.stack, zip(*(problems.curve(seed=seed) for seed in range(3)), strict=True))
    lams = np.array([0.1, 0.0, 0.01])
    fits = jax.jit(jax.vmap(lambda lam, x, y: kx.Ridge(kx.RBF(), lam).fit(x, y)))(lams, xs, ys)
    means, variances = np.asarray(jax.jit(jax.vmap(lambda fit: (fit.predict(z), fit.variance(z))))(fits))
    assert fits.report.ok.tolist() == [True, False, True]
    assert np.isnan(means[1]).all() and np.isnan(variances[1]).all()
    for i in (0, 2):
        expected = oracles.posterior(kx.Ridge(kx.RBF(), lams[i]), xs[i], ys[i], z)
        assert_allclose(means[i], expected.mean[:, 0], atol=1e-11)
        assert_allclose(variances[i], np.diag(expected.covariance), atol=1e-11)


def test_a_fit_made_under_jit_is_used_outside_it():
    fit = jax.jit(kx.Ridge.fit)(PLAIN, x, y)
    with jax.enable_x64(False):
        assert_allclose(fit.predict(z), PLAIN.fit(x, y).predict(z), atol=1e-13)
        assert_allclose(fit.variance(z, noise=True), PLAIN.fit(x, y).variance(z, noise=True), atol=1e-13)
        assert_allclose(fit.sample(0, z, 2), PLAIN.fit(x, y).sample(0, z, 2), atol=1e-10)


def test_jit_takes_kernels_objectives_and_methods_directly():
    calls = [(PLAIN.kernel, x), (PLAIN.fit, x, y), (PLAIN.fit(x, y).predict, z), (kx.Holdout(z, z), PLAIN, x, y)]
    shapes = [jax.jit(function).eval_shape(*arguments) for function, *arguments in calls]
    assert [shapes[0].shape, shapes[1].input_shape, shapes[2].shape, shapes[3].shape] == [(40, 40), (40, 1), (9,), ()]


def test_samples_are_differentiable():
    total = jax.jit(jax.value_and_grad(lambda model: (model.fit(x, y).sample(jax.random.key(0), z, 2) ** 2).sum()))
    oracles.assert_gradient(total(PLAIN)[1], lambda model: float(total(model)[0]), PLAIN)

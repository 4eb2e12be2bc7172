import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from tests.experiments.dense import condition, trend_basis

rng = np.random.default_rng(0)
X, Z = rng.uniform(0, 3, (12, 3)), rng.uniform(0, 3, (5, 3))
SCALE = np.array([1.0, 2.0, 1.5])


def truth(X):
    return np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 3, np.column_stack([np.cos(X[:, 0]), X[:, 2] / 3, X[:, 1] / 3])


Y, G = truth(X)
BLANK_Y, BLANK_G = np.where(rng.random(12) < 0.3, np.nan, Y), np.where(rng.random(G.shape) < 0.3, np.nan, G)


class Cauchy(kx.Kernel):
    width: jax.Array = kx.positive(2.0)

    def evaluate(self, x, z):
        return 1 / (1 + jnp.sum((x - z) ** 2) / self.width**2)


class Wrapping(kx.Kernel):
    base: kx.Kernel

    def block(self, X, Z, dtype):
        return self.base.block(X, Z, dtype)


def profiles(name, r2):
    """k and its first two derivatives in r²."""
    if name == "cauchy":
        return 1 / (1 + r2), -((1 + r2) ** -2), 2 * (1 + r2) ** -3
    s = np.sqrt(5 * r2)
    return (1 + s + s**2 / 3) * np.exp(-s), -5 / 6 * (1 + s) * np.exp(-s), 25 / 12 * np.exp(-s)


def joint(name, points, scale):
    """The covariance of each point's value and slopes, in turn."""
    pull = 2 * (gaps := points[:, None] - points) / scale**2
    k, first, second = (part[..., None] for part in profiles(name, (gaps * pull).sum(axis=2) / 2))
    both = -second[..., None] * pull[..., None] * pull[..., None, :] - 2 * first[..., None] * np.diag(scale**-2.0)
    blocks = np.block([[k[..., None], -(first * pull)[..., None, :]], [(first * pull)[..., None], both]])
    return blocks.swapaxes(1, 2).reshape(blocks.shape[0] * blocks.shape[2], -1)


def oracle(name, scale, mean, y, G, noise=(0.01, 0.03, 0.03, 0.03)):
    # Slopes alone leave the level open, and a linear mean is then 0 at the centre of the measurements.
    points, centre = np.vstack([X, Z]), np.average(X, axis=0, weights=np.isfinite(np.c_[y, G]).sum(axis=1))
    slopes = np.eye(4)[1:, : trend_basis(mean, X).shape[1]]
    basis = np.vstack([np.vstack([row, slopes]) for row in trend_basis(mean, points - centre)])
    mean, covariance, loss = condition(joint(name, points, scale), basis, np.c_[y, G].ravel(), np.tile(noise, len(X)))
    return mean.reshape(-1, 4), covariance.diagonal().reshape(-1, 4), loss


def assert_matches(fit, expected):
    assert_allclose(np.c_[fit.predict(Z), fit.gradient(Z).mean], expected[0], atol=1e-8)
    assert_allclose(np.c_[fit.variance(Z), fit.gradient(Z).variance], expected[1], atol=1e-8)
    assert_allclose(fit.gradient(Z, variances=False).mean, expected[0][:, 1:], atol=1e-8)


@pytest.mark.parametrize("mean", ["zero", "constant", "linear"])
@pytest.mark.parametrize("y", [BLANK_Y, None], ids=["values", "no values"])
def test_slopes_with_blanks_condition_as_the_dense_formulas_do(mean, y):
    model = kx.Ridge(kx.Matern(SCALE), 0.01, mean, gradient_noise=3.0)
    expected = oracle("matern", SCALE, mean, Y * np.nan if y is None else y, BLANK_G)
    assert_matches(model.fit(X, y, gradients=BLANK_G), expected)
    assert_allclose(kx.MarginalLikelihood()(model, X, y, gradients=BLANK_G), expected[2], rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "kernel", "scale"),
    [
        ("cauchy", Cauchy(), np.full(3, 2.0)),
        ("matern", kx.Matern().after(lambda x: x / SCALE), SCALE),
        ("matern", Wrapping(kx.Matern(SCALE)), SCALE),
    ],
)
def test_a_users_kernel_and_input_map_are_differentiated(name, kernel, scale):
    fit = kx.Ridge(kernel, 0.01, gradient_noise=3.0).fit(X, Y, gradients=G)
    assert_matches(fit, oracle(name, scale, "zero", Y, G))


@pytest.mark.parametrize("solver", [kx.Cholesky(), kx.Vecchia(12), kx.Nystrom(X)], ids=repr)
def test_a_fit_to_values_alone_has_slopes(solver):
    fit = kx.Ridge(kx.Matern(SCALE), 0.01, "linear", solver).fit(X, Y)
    assert_matches(fit, oracle("matern", SCALE, "linear", Y, G * np.nan))


@pytest.mark.parametrize(("kernel", "solver"), [(kx.Polynomial(2), kx.Primal()), (kx.Matern(), kx.StateSpace())])
def test_the_other_solvers_give_choleskys_slopes(kernel, solver):
    ours, exact = (
        kx.Ridge(kernel, 0.1, "constant", s).fit(X[:, 0], Y).gradient(Z[:, 0]) for s in (solver, kx.Cholesky())
    )
    assert_allclose(ours, exact, atol=1e-8)


def test_a_mean_function_is_differentiated():
    def mean(x):
        return jnp.sin(x[0]) + x[1] * x[2] / 3

    for gradients in (G, None):
        fit = kx.Ridge(kx.RBF(), 0.1, mean).fit(X, Y, gradients=gradients)
        assert_allclose(np.c_[fit.predict(Z), fit.gradient(Z).mean], np.column_stack(truth(Z)), atol=1e-10)


def test_the_traced_gradient_matches_differences_of_the_dense_loss(x64):
    def loss(logs, y, G):
        model = kx.Ridge(kx.Matern(jnp.exp(logs[:3])), 0.01, "constant", gradient_noise=jnp.exp(logs[3]))
        return kx.MarginalLikelihood()(model, X, y, gradients=G)

    def dense(logs):
        noise = 0.01 * np.exp([0, *[logs[3]] * 3])
        return oracle("matern", np.exp(logs[:3]), "constant", BLANK_Y, BLANK_G, noise)[2]

    logs = np.log([*SCALE, 3.0])
    expected = [(dense(logs + step) - dense(logs - step)) / 2e-5 for step in 1e-5 * np.eye(4)]
    assert_allclose(jax.jit(jax.grad(loss))(logs, BLANK_Y, BLANK_G), expected, rtol=1e-5)


def test_cross_validation_holds_out_whole_points():
    model, weight = kx.Ridge(kx.Matern(SCALE), 0.01), 1 - np.eye(12)
    fits = [model.fit(X, Y, row, gradients=G) for row in weight]
    errors = [np.r_[f.predict(X)[i] - Y[i], (f.gradient(X).mean[i] - G[i]) * X.std(axis=0)] for i, f in enumerate(fits)]
    assert_allclose(kx.LeaveOneOut()(model, X, Y, gradients=G), np.mean(np.square(errors)), rtol=1e-7)
    errors = (model.fit(X, Y, gradients=G).gradient(Z).mean - truth(Z)[1]) * X.std(axis=0)
    assert_allclose(kx.Holdout(Z, gradients=truth(Z)[1])(model, X, Y, gradients=G), np.mean(errors**2), rtol=1e-7)


def test_tuning_finds_each_noise_in_any_units():
    points = rng.uniform(0, 3, (40, 3))
    y, slopes = truth(points)
    y, slopes = 1e4 + y + 0.2 * rng.normal(size=40), slopes + 0.01 * rng.normal(size=slopes.shape)
    model = kx.Ridge(1.0 * kx.RBF(np.ones(3)), mean="constant")
    result = kx.tune(model, 1e3 * points, y, gradients=slopes / 1e3)
    assert result.converged and "gradient_noise" in result.trajectory
    assert_allclose(np.sqrt(result.model.lam * [1, result.model.gradient_noise]), [0.2, 1e-5], rtol=0.3)
    assert_allclose(kx.MarginalLikelihood()(result.model, 1e3 * points, y, gradients=slopes / 1e3), result.loss)


def test_updates_and_files_keep_the_fit(tmp_path):
    model, expected = kx.Ridge(kx.Matern(SCALE), 0.01, "constant", gradient_noise=3.0), None
    fit = model.fit(X[:8], BLANK_Y[:8], gradients=BLANK_G[:8]).update(X[8:], BLANK_Y[8:], gradients=BLANK_G[8:])
    kx.save(fit, tmp_path / "fit")
    expected = oracle("matern", SCALE, "constant", BLANK_Y, BLANK_G)
    for each in (fit, kx.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        assert each.rows == 12
        assert_matches(each, expected)


class Rooted(kx.Kernel):
    guard: jax.Array = kx.nonnegative(0.0)

    def evaluate(self, x, z):
        s = jnp.sqrt(3 * jnp.sum((x - z) ** 2) + self.guard)
        return (1 + s) * jnp.exp(-s)


def test_a_root_that_hides_the_slopes_is_refused_and_the_advice_works():
    for guard in (0.0, 1e-40):
        with pytest.raises(ValueError, match="not twice differentiable"):
            kx.Ridge(Rooted(guard)).fit(X, Y, gradients=G)
    own, built_in = (kx.Ridge(k).fit(X, Y, gradients=G).predict(Z) for k in (Rooted(1e-12), kx.Matern(nu=1.5)))
    assert_allclose(own, built_in, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "gradients", "message"),
    [
        ({"kernel": kx.RBF() + kx.Matern(nu=0.5)}, G, r"nu=0.5\) have no slopes"),
        ({"kernel": kx.Laplacian().on(0)}, G, "have no slopes"),
        ({}, G.T, "must have X's shape"),
        ({}, G * np.inf, "infinity"),
        ({"gradient_noise": [1.0, 2.0]}, G, "gradient_noise has shape"),
        ({"likelihood": kx.StudentT()}, G, "normal noise"),
        ({"solver": kx.Vecchia()}, G, "cannot be solved by Vecchia"),
        ({"outputs": kx.Correlated()}, G, "do not go with Correlated"),
    ],
)
def test_bad_input_is_named(options, gradients, message):
    with pytest.raises(ValueError, match=message):
        kx.Ridge(**{"kernel": kx.RBF()} | options).fit(X, Y, gradients=gradients)


def test_a_series_has_its_slopes_at_its_own_rows():
    x = X[:, 0]
    ours, exact = (kx.Ridge(kx.Matern(), 0.1, solver=solver).fit(x, Y) for solver in (kx.StateSpace(), kx.Cholesky()))
    assert_allclose(ours.gradient(x, variances=False).mean, exact.gradient(x).mean, atol=1e-8)


def test_a_frozen_noise_keeps_its_default():
    result = kx.tune(
        kx.Ridge(1.0 * kx.RBF()), X / 100, Y, gradients=G * 100, frozen="gradient_noise", max_steps=0, starts=0
    )
    assert result.model.gradient_noise == 1

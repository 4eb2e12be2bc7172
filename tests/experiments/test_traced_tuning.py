import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal
from numpy.testing import assert_allclose

import kernax as kx

pytestmark = pytest.mark.usefixtures("x64")

rng = np.random.default_rng(0)
X = rng.uniform(0, 5, (6, 20, 2))
Y = np.sin(X[..., 0]) + 0.3 * X[..., 1] + 0.1 * rng.normal(size=(6, 20))
UNITS = np.array([1, 1e3, 1e-3, 1, 1e5, 1])[:, None]


@pytest.mark.parametrize("objective", [kx.MarginalLikelihood(), kx.LeaveOneOut()], ids=type)
def test_a_batch_reaches_what_the_ordinary_loop_does_in_any_units(objective):
    model, inputs, targets = kx.Ridge(1.0 * kx.RBF(), mean="constant"), X * UNITS[..., None], Y / UNITS
    batch = jax.jit(jax.vmap(lambda X, y: kx.tune(model, X, y, objective=objective)))(inputs, targets)
    losses = [kx.tune(model, *data, objective=objective).loss for data in zip(inputs, targets, strict=True)]
    assert batch.converged.all() and batch.trajectory["lam"].shape == (6, 2)
    assert_allclose(batch.loss, losses, rtol=0.01, atol=0.02 * objective.is_likelihood)
    assert_allclose(jax.vmap(objective)(batch.model, inputs, targets), batch.loss, rtol=1e-6)


def test_the_hosts_guesses_find_a_period_far_from_the_origin():
    x, model = 1e9 + np.sort(rng.uniform(0, 60, 50)), kx.Ridge(1.0 * kx.Periodic())
    y = np.sin(2 * np.pi * x / np.array([[7.0], [11.0]])) + 0.05 * rng.normal(size=(2, 50))
    periods = jax.jit(jax.vmap(lambda y: kx.tune(model, x, y, starts=3).model.kernel.factors[1].period))(y)
    assert_allclose(periods, [7, 11], rtol=0.01)


def test_a_traced_model_keeps_its_zeros_bounds_priors_and_frozen_values():
    model = kx.Ridge(2.0 * kx.Matern([1.0, 1.0]) + kx.Linear(0.0), 0.5)
    options = {"frozen": "*.value", "bounds": {"lam": (0.1, 1)}, "priors": {"*.lengthscale": kx.LogNormal(2.0, 0.5)}}
    traced = jax.jit(lambda model, y: kx.tune(model, X[0], y, starts=0, tol=1e-4, **options).model)(model, Y[0])
    plain = kx.tune(model, X[0], Y[0], starts=0, tol=1e-4, **options).model
    assert_allclose(*(np.hstack(jax.tree.leaves(each)) for each in (traced, plain)), rtol=0.01)


def test_a_users_objective_is_followed_without_a_curvature():
    def loss(model, X, y):
        return kx.MarginalLikelihood()(model, X, y) + 100

    model = kx.Ridge(1.0 * kx.RBF())
    found = jax.jit(lambda y: kx.tune(model, X[0], y, objective=loss, tol=1e-4).loss)(Y[0])
    assert_allclose(found - 100, kx.tune(model, X[0], Y[0]).loss, atol=0.05)


def test_one_bad_table_spoils_only_its_own_result():
    y = np.where(np.arange(2)[:, None], Y[:2], np.nan)
    batch = jax.vmap(lambda X, y: kx.tune(kx.Ridge(1.0 * kx.RBF()), X, y))(X[:2], y)
    assert batch.converged.tolist() == np.isfinite(batch.loss).tolist() == [False, True]


@pytest.mark.parametrize("rows", [20, 150])
def test_the_likelihood_has_forward_mode_and_second_derivatives(rows):
    x, y = np.linspace(0, 9, 3 * rows).reshape(rows, 3) % 2, np.resize(Y, rows)

    def ours(v):
        return kx.MarginalLikelihood()(kx.Ridge(v[0] * kx.RBF(v[1:4]), v[4], scale=v[5]), x, y * v[6])

    def dense(v):
        with jax.numpy_rank_promotion("allow"):
            K = v[0] * jnp.exp(-jnp.sum(((x[:, None] - x) / v[1:4]) ** 2, axis=2) / 2)
            return -multivariate_normal.logpdf(y * v[6], 0 * y, v[5] * (K + v[4] * jnp.eye(rows)))

    v = np.array([1.5, 1.0, 2.0, 0.7, 0.2, 1.3, 0.9])
    for derivative in (jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.grad(f))):
        assert_allclose(jax.jit(derivative(ours))(v), jax.jit(derivative(dense))(v), rtol=1e-7, atol=1e-9)


def test_slopes_get_guesses_too():
    x = np.sort(np.random.default_rng(1).uniform(0, 30, 20))
    y, slopes, model = (
        np.sin(2 * np.pi * x / 7),
        np.cos(2 * np.pi * x / 7) * 2 * np.pi / 7,
        kx.Ridge(1.0 * kx.Periodic()),
    )
    tuned = jax.jit(lambda y: kx.tune(model, x, y, gradients=slopes, starts=16, bounds={"lam": (1e-4, 1)}).model)(y)
    assert_allclose(tuned.kernel.factors[1].period, 7, rtol=0.01)


def test_a_position_moves_in_the_units_of_traced_inputs():
    x, model = np.linspace(0, 1e5, 40), kx.Ridge(kx.Changepoint(1.0, 4.0, location=3.5e4, width=5e3))
    y = 3.0 * (x > 4.3e4) + 0.1 * np.random.default_rng(1).normal(size=40)
    assert_allclose(jax.jit(lambda x: kx.tune(model, x, y, starts=0).model.kernel.location)(x), 4.3e4, atol=2.6e3)

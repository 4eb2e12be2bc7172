"""Primal against dense oracles, and against exact rational arithmetic where floats would fail."""

from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import kernax as kx
from kernax.parameters import replace
from tests import oracles, problems

pytestmark = pytest.mark.usefixtures("either_engine")

X, Y, WEIGHT = problems.table()
Z = problems.table(9, seed=1)[0]
MODEL = kx.Ridge(kx.Polynomial(2, 0.5, 0.7), lam=0.05, mean="constant", solver=kx.Primal(), scale=[0.7, 1.9])


def linear(lam, offset=0.0, mean="zero", **settings):
    return kx.Ridge(kx.Linear(offset), lam, mean, kx.Primal(), **settings)


def exact_ridge(features, y, lam):
    """(ΨᵀΨ + λI)⁻¹Ψᵀy by elimination on fractions."""
    features, y = (np.frompyfunc(Fraction, 1, 1)(array) for array in (features, y))
    system = np.hstack([features.T @ features + Fraction(lam) * np.eye(features.shape[1], dtype=int), features.T @ y])
    for i in range(len(system)):
        pivot = system[i] / system[i, i]
        system -= np.outer(system[:, i], pivot)
        system[i] = pivot
    return system[:, len(system) :].astype(float)


@pytest.mark.parametrize(
    "model",
    [MODEL, *(linear(0.05, 0.6, mean, scale=[0.7, 1.9]) for mean in ("constant", "linear"))],
    ids=["plain", "on_host", "dependent"],
)
def test_fit_is_the_dual_fit(model):
    fit, expected = model.fit(X, Y, WEIGHT), oracles.posterior(model, X, Y, Z, WEIGHT)
    assert_allclose(fit.predict(Z), expected.mean, atol=1e-10)
    assert_allclose(fit.variance(Z), np.diag(expected.covariance)[:, None] * model.scale, rtol=1e-9)
    assert_allclose(fit.covariance(Z), expected.covariance[..., None] * model.scale, atol=1e-11)
    assert_allclose(fit.coef[WEIGHT > 0], expected.coef, atol=1e-9)
    assert not fit.coef[WEIGHT == 0].any()
    assert_allclose(fit.posterior.quadratic(Y), np.sum(expected.coef * Y[WEIGHT > 0], axis=0), rtol=1e-9)


@given(st.lists(st.floats(-4, 6), min_size=3, max_size=3), st.floats(-10, 2), st.booleans(), st.booleans())
@example([2.5, -1.0, 0.0], 0.0, True, True)
@example([5.1, -3.6, 4.2], -5.0, True, True)
def test_weights_are_ridge_regressions_at_any_scale(powers, log_lam, shifted, repeated):
    inputs = (X + 1e4 * shifted) * 10.0 ** np.array(powers)
    inputs[:, 2] = 2 * inputs[:, 0] if repeated else inputs[:, 2]
    weights = linear(10.0**log_lam).fit(inputs, Y).weights
    assert_allclose(weights, exact_ridge(inputs, Y, 10.0**log_lam), rtol=1e-6)


def test_timestamps_keep_their_precision():
    inputs = X * [1e-4, 300, 1000] + [0, 0, 1.7e9]
    weights = linear(1e-14, offset=1.0).fit(inputs, Y).weights
    assert_allclose(weights, exact_ridge(np.column_stack([inputs, np.ones(len(X))]), Y, 1e-14), rtol=1e-6)


@pytest.mark.parametrize("rows", [2, 40])
def test_lam_zero_gives_the_pseudoinverse(rows):
    inputs, y = (X @ [[1, 0, 1], [0, 1, 1], [0, 0, 0]])[:rows], Y[:rows]
    fit, inverse = linear(0.0).fit(inputs, y), np.linalg.pinv(inputs, rcond=1e-12)
    assert_allclose(fit.weights, inverse @ y, atol=1e-12)
    assert_allclose(fit.coef, inverse.T @ inverse @ y, atol=1e-12)
    assert_allclose(fit.variance(Z)[:, 0], np.sum((Z - Z @ inverse @ inputs) ** 2, axis=1), atol=1e-12)
    assert fit.report.rank == 2
    assert "1 of the features" in fit.report.note


@pytest.mark.parametrize("kernel", [kx.Linear(), kx.Polynomial(1, offset=0.0)], ids=["on_host", "on_device"])
def test_streamed_rows_give_the_same_fit(kernel):
    inputs, y, weight = problems.table(20_000)
    weight[-9000:] = 0
    fit = kx.Ridge(kernel, 0.1).fit(inputs.astype(np.float32), y, weight)
    inputs = inputs.astype(np.float32).astype(float)
    expected = np.linalg.solve(inputs.T * weight @ inputs + 0.1 * np.eye(3), inputs.T * weight @ y)
    assert_allclose(fit.weights, expected, rtol=1e-10)
    assert_allclose(fit.coef, weight[:, None] * (y - inputs @ expected) / 0.1, atol=1e-9)


# Folds both larger and smaller than the number of features.
GROUPS = np.maximum(np.arange(40) // 4, 4)


@pytest.mark.parametrize(
    ("objective", "oracle"),
    [
        (kx.MarginalLikelihood(), lambda model: oracles.likelihood(model, X, Y, WEIGHT)),
        (
            kx.KFold(groups=GROUPS, score="log_density"),
            lambda model: oracles.score("log_density", model, *oracles.refits(model, X, Y, WEIGHT, GROUPS)),
        ),
    ],
    ids=["likelihood", "folds"],
)
def test_objectives_and_their_gradients_even_at_offset_zero(x64, objective, oracle):
    evaluate = jax.jit(jax.value_and_grad(lambda model: objective(model, X, Y, WEIGHT)))
    value, gradient = evaluate(MODEL)
    assert_allclose(value, oracle(MODEL), rtol=1e-10)
    oracles.assert_gradient(gradient, oracle, MODEL)

    def at(offset):
        return replace(MODEL, kernel=replace(MODEL.kernel, offset=np.array(offset)))

    value, gradient = evaluate(at(0.0))
    assert_allclose(value, oracle(at(0.0)), rtol=1e-10)
    assert_allclose(gradient.kernel.offset, (oracle(at(1e-7)) - oracle(at(-1e-7))) / 2e-7, rtol=1e-4)
    assert np.isnan(evaluate(replace(MODEL, lam=np.array(0.0)))[0])


def test_gradient_of_a_fit_with_more_features_than_rows(x64):
    def predicted(inputs):
        return linear(0.05).fit(inputs, Y[:2]).predict(Z).sum()

    def oracle(inputs):
        return oracles.posterior(linear(0.05), inputs, Y[:2], Z).mean.sum()

    oracles.assert_gradient(jax.jit(jax.grad(predicted))(X[:2]), oracle, X[:2])


def test_float32_under_vmap():
    models = [linear(lam, dtype=np.float32) for lam in (0.0, 3.0)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    means = jax.jit(jax.vmap(lambda model: model.fit(X, Y).predict(Z)))(stacked)
    assert means.dtype == np.float32
    assert_allclose(means, [Z @ exact_ridge(X, Y, lam) for lam in (0.0, 3.0)], atol=1e-5)


def test_refusals():
    with pytest.raises(ValueError, match="finitely many features"):
        kx.Ridge(kx.RBF(), solver=kx.Primal()).fit(X, Y)
    with pytest.raises(kx.TooLargeError, match="too many features"):
        kx.Ridge(kx.Polynomial(5), solver=kx.Primal()).fit(np.ones((5, 100)), np.ones(5))
    with pytest.raises(kx.SolverError, match="not finite"):
        linear(1.0).fit(X * 1e200, Y)

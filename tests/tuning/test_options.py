import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import kernax as kx
from kernax.tuning.result import Record
from tests import oracles, problems

x, y = problems.curve()
x_val, y_val = problems.curve(30, seed=1)
WEIGHT = problems.table()[2]
MODEL = kx.Ridge(1.0 * kx.RBF(), lam=0.1)


def lengthscale(result):
    return result.model.kernel.factors[1].lengthscale


def least(loss, bounds=None):
    """The minimum of `loss(model)` that SciPy finds, over the logarithms of amplitude, lengthscale and λ."""

    def at(logs):
        amplitude, lengthscale, lam = np.exp(logs)
        return loss(kx.Ridge(amplitude * kx.RBF(lengthscale), lam))

    return minimize(at, [0.0, 0.0, -3.0], bounds=bounds or [(-9, 9)] * 3).fun


def likelihood(model):
    return oracles.likelihood(model, x, y)


def test_the_result_describes_the_run():
    result = kx.tune(MODEL, x, y, WEIGHT, starts=0)
    assert result.converged and result.rows == np.count_nonzero(WEIGHT) and result.loss_name == "MarginalLikelihood"
    assert result.loss < least(lambda model: oracles.likelihood(model, x, y, WEIGHT)) + 0.01
    expected = [oracles.likelihood(model, x, y, WEIGHT) for model in (MODEL, result.model)]
    assert_allclose(result.history[[0, -1]], expected, rtol=1e-8)
    assert result.loss == result.history[-1] and np.all(np.diff(result.history) < 0)
    assert_allclose(result.trajectory["lam"][[0, -1]], [0.1, result.model.lam])
    assert jax.tree.structure(result.model) == jax.tree.structure(MODEL) and result.model.scale == 1
    assert all(type(leaf) is np.ndarray and leaf.dtype == np.float64 for leaf in jax.tree.leaves(result.model))


def test_runs_repeat_exactly_and_reuse_their_programs(compilations):
    first = kx.tune(MODEL, x, y)
    compilations.clear()
    assert eqx.tree_equal(kx.tune(MODEL, x, y).model, first.model)
    kx.tune(kx.Ridge(3.0 * kx.RBF(2.0)), x[1:], y[1:], bounds={"*.value": (0.1, 9)})
    assert compilations == []


def test_running_out_of_steps_is_not_convergence():
    result = kx.tune(MODEL, x, y, starts=0, max_steps=1)
    assert not result.converged and "max_steps" in result.message and len(result.history) == 2


@pytest.mark.parametrize("optimizer", [None, optax.adamw(0.05, weight_decay=0.1)], ids=["default", "adamw"])
def test_frozen_values_keep_every_bit(optimizer):
    model = kx.Ridge(1.0 * kx.RBF(0.7), lam=0.1)
    result = kx.tune(model, x, y, frozen=["*.lengthscale"], optimizer=optimizer, max_steps=50)
    assert lengthscale(result) == 0.7 and result.model.lam < 0.05


def test_everything_frozen():
    result = kx.tune(MODEL, x, y, frozen="*")
    assert result.converged and eqx.tree_equal(result.model, MODEL)
    assert_allclose(result.loss, likelihood(MODEL))


def test_exact_zeros_stay_zero():
    result = kx.tune(kx.Ridge(kx.Matern(nu=0.5) + kx.Linear(0.0), lam=0.0), x, y)
    assert result.converged and result.model.lam == 0 and result.model.kernel.terms[1].offset == 0


@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()], ids=["default", "lbfgs"])
def test_bounds_hold_even_if_the_start_is_outside_them(optimizer):
    result = kx.tune(MODEL, x, y, bounds={"lam": (0.3, 2), "*.lengthscale": (None, 0.7)}, optimizer=optimizer)
    assert np.all(result.trajectory["lam"] >= 0.3)
    assert_allclose([result.model.lam, lengthscale(result)], [0.3, 0.7], rtol=1e-14)
    assert result.converged
    assert result.loss < least(likelihood, [(-9, 9), (-9, np.log(0.7)), np.log([0.3, 2])]) + 0.02


def test_priors_give_the_posterior_mode():
    def posterior(model):
        return likelihood(model) + np.log(model.kernel.factors[1].lengthscale / 0.5) ** 2 / 0.02 + 300 * model.lam

    result = kx.tune(MODEL, x, y, priors={"*.lengthscale": kx.LogNormal(0.5, 0.1), "lam": lambda lam: -300 * lam})
    assert posterior(result.model) < least(posterior) + 0.01
    assert_allclose(result.loss, likelihood(result.model))


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_optax_optimizers_reach_the_minimum(optimizer):
    result = kx.tune(MODEL, x, y, optimizer=optimizer, starts=0)
    assert result.converged and result.loss < least(likelihood) + 0.05


@pytest.mark.parametrize("rate", [1e-7, 1e-4, 1e3])
def test_a_useless_learning_rate_is_not_convergence(rate):
    optimizer = optax.chain(optax.scale_by_adam(), optax.scale(-rate))
    result = kx.tune(MODEL, x, y, optimizer=optimizer, starts=0, max_steps=100)
    assert not result.converged or result.loss < least(likelihood) + 0.5
    assert result.loss <= likelihood(MODEL) + 1e-6


def test_an_upper_bound_on_lam_does_not_stop_noise_free_data_converging():
    assert kx.tune(MODEL, x, np.sin(x), bounds={"lam": (None, 1)}).converged


def test_a_start_that_cannot_be_factored():
    assert kx.tune(kx.Ridge(1.0 * kx.RBF(50.0), lam=1e-30), x, y).loss < least(likelihood) + 0.01


def test_failed_factorisations_are_rejected_steps():
    result = kx.tune(MODEL, x, np.sin(x), bounds={"lam": (1e-30, 1)})
    assert np.all(np.isfinite(result.history))
    assert_allclose(result.model.fit(x, np.sin(x)).predict(x), np.sin(x), atol=1e-5)


@pytest.mark.parametrize(
    ("objective", "held_out"),
    [
        (kx.Holdout(x_val, y_val), lambda model: oracles.held_out(model, x, y, None, x_val, y_val, None)),
        (kx.KFold(groups=np.arange(40) % 4), lambda model: oracles.refits(model, x, y, None, np.arange(40) % 4)),
    ],
    ids=["holdout", "k-fold"],
)
def test_squared_error_is_minimised_and_then_error_bars_are_calibrated(objective, held_out):
    def loss(model):
        return oracles.score("squared_error", model, *held_out(model))

    result = kx.tune(MODEL, x, y, objective=objective)
    assert result.converged and np.log(result.loss) < least(lambda model: np.log(loss(model))) + 0.02
    assert_allclose(result.loss, loss(result.model), rtol=1e-6)
    residual, variance, _ = held_out(result.model)
    assert_allclose(np.mean(residual[:, 0] ** 2 / (result.model.scale * variance)), 1, rtol=1e-5)
    assert kx.tune(MODEL, x, y, objective=objective, frozen="scale").model.scale == 1


def test_each_outputs_error_bars_follow_its_size():
    result = kx.tune(kx.Ridge(kx.RBF(), scale=[1.0, 1.0]), x, np.outer(y, [1, 1e6]), objective=kx.GCV())
    assert_allclose(np.sqrt(result.model.scale * result.model.lam), [0.1, 1e5], rtol=0.3)


def test_a_function_is_an_objective_and_gets_weights_only_if_given():
    def error(model, inputs, targets):
        assert inputs.shape == targets.shape == (40,)
        return jnp.mean((model.fit(inputs, targets).predict(x_val) - y_val) ** 2)

    def distance(model, inputs, targets, sample_weight):
        return jnp.log(model.lam / sample_weight.sum()) ** 2 - 5

    result = kx.tune(MODEL, x, y, objective=error)
    assert result.loss_name == "error"
    assert result.loss < 1.02 * kx.tune(MODEL, x, y, objective=kx.Holdout(x_val, y_val)).loss
    assert_allclose(kx.tune(MODEL, x, y, WEIGHT, objective=distance).model.lam, WEIGHT.sum(), rtol=0.02)


def test_a_network_under_the_kernel_is_trained():
    network = eqx.nn.MLP(1, 1, 8, 1, jnp.tanh, key=jax.random.key(0))
    model, step = kx.Ridge(1.0 * kx.RBF().after(network)), np.sign(x) + y - np.sin(x)
    result = kx.tune(model, x, step, max_steps=60)
    assert result.loss < kx.tune(MODEL, x, step).loss - 10
    assert_allclose(kx.MarginalLikelihood()(result.model, x, step), result.loss, rtol=1e-8)
    assert result.model.kernel.factors[1].function.layers[0].weight.dtype == network.layers[0].weight.dtype


def test_a_users_kernel_in_float32():
    result = kx.tune(kx.Ridge(1.0 * problems.Cauchy(), dtype=np.float32), x, y)
    assert result.converged and result.loss < least(likelihood) + 3
    assert_allclose(result.loss, likelihood(result.model), atol=0.05)


def test_past_max_rows_the_loss_says_what_it_covers():
    inputs, targets = problems.curve(250)
    result = kx.tune(MODEL, inputs, targets, max_rows=60)
    assert result.rows == 225 and "held-out" in result.loss_name
    fit = result.model.fit(inputs, targets)
    assert_allclose(fit.predict(x), np.sin(x), atol=0.08)
    assert_allclose(np.sqrt(fit.variance(x, noise=True)), 0.1, rtol=0.25)


@pytest.mark.parametrize(("starts", "evaluations"), [(0, 1), (0, 4), (None, 20)])
def test_ctrl_c_stops_at_once_with_the_best_model_so_far(monkeypatch, starts, evaluations):
    def tick(record, tick=Record.tick):
        tick(record)
        if record.evaluations == evaluations:
            raise KeyboardInterrupt

    monkeypatch.setattr(Record, "tick", tick)
    with pytest.raises(kx.TuningInterrupted) as caught:
        kx.tune(MODEL, x, y, starts=starts)
    result = caught.value.result
    assert not result.converged and result.evaluations == evaluations and not jax.config.jax_enable_x64
    if evaluations > 1:
        assert likelihood(result.model) < likelihood(MODEL)
    else:
        assert_array_equal(jax.tree.leaves(result.model), jax.tree.leaves(MODEL))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": ["*.period"]}, r"frozen: '\*.period' matches no parameter.*kernel.factors.1.lengthscale"),
        ({"bounds": {"noise": (0, 1)}}, "bounds: 'noise' matches no parameter"),
        ({"bounds": {"lam": (2, 1)}}, "bounds for lam"),
        ({"bounds": {"lam": (np.nan, 1)}}, "bounds for lam"),
        ({"bounds": {"lam": 1}}, "bounds for lam"),
        ({"bounds": (0, 1)}, "bounds"),
        ({"model": kx.Ridge(kx.RBF(), lam=0.0), "bounds": {"lam": (0.01, 1)}}, "bounds"),
        ({"priors": {"lam": 1.0}}, "priors"),
        ({"objective": kx.LeaveOneOut}, "objective"),
        ({"objective": "loo"}, "objective"),
        ({"objective": lambda model, X, y: y, "starts": 0}, "objective must return a scalar"),
        ({"optimizer": optax.adam}, "optimizer"),
        ({"max_steps": -1}, "max_steps"),
        ({"tol": 0}, "tol"),
        ({"model": kx.RBF()}, "model must be a Ridge"),
        ({"model": kx.Ridge(kx.RBF([1.0, 2.0]))}, "lengthscale has shape"),
        ({"y": y * np.nan}, "y contains NaN at row 0"),
    ],
)
def test_misuse_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        kx.tune(**{"model": MODEL, "X": x, "y": y} | options)

"""A user's function may read values that change. Each job uses those of its own time."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from kernax import snapshots
from kernax.estimators import KernelRegressor
from tests import problems

x, y = problems.curve()
SETTING = {"factor": 1.0}


@pytest.fixture(autouse=True)
def restored():
    SETTING["factor"] = 1.0


def stretch(point):
    return point * SETTING["factor"]


class Stretch:
    """Holds a number and an array, which is changed in place."""

    def __init__(self):
        self.number, self.array = 1.0, np.ones(1)

    def __call__(self, point):
        return point * self.number * self.array


class Stretched(kx.Radial):
    half: float = 0.5

    def profile(self, r2):
        return jnp.exp(-self.half * r2 * SETTING["factor"] ** 2)


def fit(kernel, **settings):
    return kx.Ridge(kernel, 0.1, **settings).fit(x, y)


def assert_stretched_by(found, factor, rows=(1, 40, 600)):
    for z in (np.linspace(-3, 3, count) for count in rows):
        assert_allclose(found.predict(z), fit(kx.RBF(1 / factor)).predict(z), atol=1e-10)
        assert_allclose(found.variance(z), fit(kx.RBF(1 / factor)).variance(z), atol=1e-10)


@pytest.mark.parametrize("holder", ["global", "number", "array"])
def test_a_new_fit_uses_the_new_function_and_an_old_one_the_old(either_engine, holder):
    function = stretch if holder == "global" else Stretch()
    kernel = kx.RBF().after(function)
    old = fit(kernel)
    assert_allclose(kernel(x), kx.RBF()(x), atol=1e-12)
    if holder == "global":
        SETTING["factor"] = 3.0
    elif holder == "number":
        function.number = 3.0
    else:
        function.array[:] = 3.0
    assert_stretched_by(fit(kernel), 3)
    assert_stretched_by(old, 1)
    for duplicate in (copy.copy, copy.deepcopy):
        assert_stretched_by(duplicate(old), 1, [40])
    assert_allclose(kernel(x), kx.RBF(1 / 3)(x), atol=1e-12)


def test_objectives_and_tuning_use_the_new_function():
    model = kx.Ridge(1.0 * kx.RBF().after(stretch), 0.1)
    before = kx.tune(model, x, y).model.kernel.factors[1].kernel.lengthscale
    SETTING["factor"] = 3.0
    assert_allclose(kx.LeaveOneOut()(model, x, y), kx.LeaveOneOut()(kx.Ridge(kx.RBF(1 / 3), 0.1), x, y))
    assert_allclose(kx.tune(model, x, y).model.kernel.factors[1].kernel.lengthscale, 3 * before, rtol=0.02)


def test_an_estimators_error_bars_keep_the_old_function():
    first, second = (KernelRegressor(kx.RBF().after(stretch)).fit(x[:, None], y) for _ in range(2))
    expected, SETTING["factor"] = first.summary().error, 30.0
    assert_allclose(second.summary().error, expected)


def test_a_pickled_fit_is_held_to_the_function_that_it_first_finds():
    loaded = pickle.loads(pickle.dumps(fit(kx.RBF().after(stretch))))
    loaded.predict(x)
    SETTING["factor"] = 3.0
    assert_stretched_by(loaded, 1)


def test_a_float32_fit_is_traced_with_the_flag_off():
    old = fit(kx.RBF().after(stretch), dtype=np.float32)
    SETTING["factor"] = 3.0
    assert_allclose(jax.jit(old.predict)(x), fit(kx.RBF()).predict(x), atol=1e-4)


def test_a_function_may_read_a_traced_value(x64):
    def total(factor):
        return kx.RBF().after(lambda point: factor * point)(x).sum()

    assert_allclose(jax.grad(total)(2.0), jax.grad(lambda factor: kx.RBF(1 / factor)(x).sum())(2.0))


def test_a_kernels_own_formula_is_never_stale():
    old = fit(Stretched())
    SETTING["factor"] = 3.0
    assert_stretched_by(fit(Stretched()), 3)
    with pytest.raises(ValueError, match="Stretched reads a value that has changed"):
        old.predict(x[:1])


@pytest.mark.parametrize(
    "options",
    [
        {"priors": {"lam": lambda lam: -1e6 * jnp.log(lam / SETTING["factor"]) ** 2}},
        {"objective": lambda model, X, y: 1 + jnp.log(model.lam / SETTING["factor"]) ** 2},
    ],
    ids=["prior", "objective"],
)
def test_tune_uses_the_new_prior_or_objective(options):
    for factor in (1.0, 3.0):
        SETTING["factor"] = factor
        assert_allclose(kx.tune(kx.Ridge(1.0 * kx.RBF()), x, y, **options).model.lam, factor, rtol=0.03)


def test_a_score_is_never_stale(either_engine):
    loss, model = kx.LeaveOneOut(lambda guess, truth: SETTING["factor"] * (guess - truth) ** 2), kx.Ridge(kx.RBF())
    before = loss(model, x, y)
    SETTING["factor"] = 3.0
    assert_allclose(loss(model, x, y), 3 * before)


def test_fresh_functions_that_compute_the_same_share_their_programs(compilations):
    fit(kx.RBF().after(lambda point: jnp.tanh(point)))
    compilations.clear()
    for _ in range(20):
        fit(kx.RBF().after(lambda point: jnp.tanh(point)))
    assert compilations == []


def test_programs_of_different_functions_do_not_pile_up(monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(len(snapshots._remembered)))
    monkeypatch.setattr(snapshots, "_remembered", set())
    for factor in range(100):
        kx.RBF().after(lambda point, factor=factor: factor * point).pinned(1, (np.dtype(np.float32),))
    assert cleared == [snapshots._MOST_REMEMBERED] * 3


def test_a_pickle_holds_the_values_that_were_fitted():
    old = fit(kernel := kx.RBF([1.0]))
    kernel.lengthscale[:] = 5.0
    assert_stretched_by(pickle.loads(pickle.dumps(old)), 1, [40])


def test_a_fit_is_not_loaded_with_another_function_of_the_same_name(tmp_path):
    def stretched(factor):
        return lambda x: factor * x

    x = np.linspace(0, 3, 9)
    kx.save(fit := kx.Ridge(kx.RBF().after(stretched(2.0))).fit(x, np.sin(x)), tmp_path / "fit")
    assert np.array_equal(kx.load(tmp_path / "fit", custom=stretched(2.0)).predict(x), fit.predict(x))
    with pytest.raises(ValueError, match="made with other code"):
        kx.load(tmp_path / "fit", custom=stretched(2.1))

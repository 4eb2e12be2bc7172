import copy
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernax as kx
from tests import oracles, problems

x, y = problems.curve()
z = np.linspace(-3.5, 3.5, 9)
MODEL = kx.Ridge(kx.RBF(), lam=1e-6)
SINGLE = kx.Ridge(kx.RBF(), lam=0.1, dtype=jnp.float32)


def results(model):
    fit = model.fit(x, y)
    return [fit.coef, fit.predict(z), fit.variance(z, noise=True), fit.covariance(z), fit.sample(0, z, 2)]


def test_import_is_light_and_changes_no_setting():
    script = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import kernax
assert (dict(jax.config.values), dict(os.environ)) == before
assert not {"sklearn", "matplotlib", "pandas"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # Raises if a back end has started.
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_concrete_calls_give_float64_numpy_whatever_the_flag():
    def everything():
        return [*results(MODEL), MODEL.kernel(x), MODEL.kernel.diag(x), kx.MarginalLikelihood()(MODEL, x, y)]

    settings = dict(jax.config.values)
    off = everything()
    assert dict(jax.config.values) == settings
    with jax.enable_x64(True):
        on = everything()
    for result, same in zip(off, on, strict=True):
        assert isinstance(result, np.ndarray | np.float64) and result.dtype == np.float64
        assert result.ndim == 0 or result.flags.writeable
        assert_array_equal(result, same)
    assert_allclose(off[1], oracles.posterior(MODEL, x, y, z).mean[:, 0], atol=1e-6)


def test_jax_arrays_of_either_width_are_taken_at_their_value():
    with jax.enable_x64(True):
        wide = jnp.asarray(x)
    assert_array_equal(MODEL.fit(wide, y).predict(wide), MODEL.fit(x, y).predict(x))
    assert_array_equal(MODEL.fit(jnp.asarray(x), y).predict(z), MODEL.fit(x.astype(np.float32), y).predict(z))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda fit: pickle.loads(pickle.dumps(fit))])
def test_a_copied_fit_keeps_every_bit(duplicate):
    fit = MODEL.fit(x, y)
    assert_array_equal(duplicate(fit).predict(z), fit.predict(z))
    assert_allclose(duplicate(fit).variance(z), fit.variance(z), rtol=0, atol=1e-14)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: lambda a: jax.vmap(f)(a[None])])
@pytest.mark.parametrize(
    "call",
    [
        lambda a: MODEL.fit(x, a).coef.sum(),
        lambda a: kx.MarginalLikelihood()(MODEL, x, a),
        lambda a: kx.Holdout(x, a)(MODEL, x, y),
    ],
)
def test_a_float64_model_refuses_to_be_traced_in_float32(transform, call):
    with pytest.raises(ValueError, match=r"enable_x64.*float32"):
        transform(call)(y)


@pytest.mark.parametrize("method", ["predict", "variance", "covariance"])
def test_a_float64_fit_refuses_to_be_traced_in_float32(method):
    fit = MODEL.fit(x, y)
    with pytest.raises(ValueError, match=r"enable_x64.*float32"):
        jax.jit(getattr(fit, method))(z)


def test_coefficients_refuse_to_be_traced_in_float32():
    with pytest.raises(ValueError, match=r"enable_x64.*float32"):
        jax.jit(lambda fit: fit.coef)(MODEL.fit(x, y))


def test_a_float32_model_stays_float32():
    outputs = results(SINGLE)
    assert [output.dtype for output in outputs] == [np.float32] * len(outputs)
    assert_allclose(outputs[1], oracles.posterior(SINGLE, x, y, z).mean[:, 0], atol=1e-4)


def test_a_float32_model_is_traced_with_the_flag_off():
    fit = SINGLE.fit(x, y)
    assert_allclose(jax.jit(fit.predict)(z), fit.predict(z), atol=1e-5)
    value, gradient = jax.jit(jax.value_and_grad(kx.MarginalLikelihood()))(SINGLE, x, y)
    assert value.dtype == np.float32
    assert_allclose(value, oracles.likelihood(SINGLE, x, y), rtol=1e-4)
    oracles.assert_gradient(gradient, lambda model: oracles.likelihood(model, x, y), SINGLE, rtol=1e-3)


@pytest.mark.parametrize(("flag", "dtype"), [(False, np.float32), (True, np.float32), (True, np.float64)])
def test_a_traced_kernel_follows_its_inputs(flag, dtype):
    kernel = problems.composed_kernel()
    with jax.enable_x64(flag):
        shapes = jax.eval_shape(lambda X: (kernel(X), kernel(X, X), kernel.diag(X)), np.ones((5, 3), dtype))
    assert [shape.dtype for shape in shapes] == [dtype] * 3


@pytest.mark.parametrize("model", [kx.Ridge(kx.RBF(), 0.1), SINGLE], ids=["float64", "float32"])
@pytest.mark.parametrize(("offset", "dtype"), [(1.7e9, np.float64), (500, np.float32)])
def test_an_offset_in_the_inputs_changes_nothing(model, offset, dtype):
    shifted = (x + offset).astype(dtype)
    centred = shifted.astype(float) - offset
    assert_allclose(model.fit(shifted, y).predict(shifted[:9]), model.fit(centred, y).predict(centred[:9]), atol=1e-12)


def test_results_can_stay_on_the_device():
    expected = results(MODEL)
    with kx.on_device():
        for kept, result in zip(results(MODEL), expected, strict=True):
            assert isinstance(kept, jax.Array) and kept.dtype == np.float64
            assert_allclose(kept, result, rtol=1e-12)
    assert isinstance(MODEL.fit(x, y).predict(z), np.ndarray)


def test_traced_float32_variances_are_nan_where_rounding_would_be_most_of_them():
    x = np.linspace(0, 3, 20, dtype=np.float32)
    variance = jax.jit(lambda lam: kx.Ridge(kx.Matern(), lam, dtype=np.float32).fit(x, x).variance(x))
    assert np.isnan(variance(1e-6)).all()
    np.testing.assert_allclose(variance(1e-3), kx.Ridge(kx.Matern(), 1e-3).fit(x, x).variance(x), rtol=0.01)

import dataclasses

import equinox as eqx
import jax
import numpy as np
import pytest

import kernax as kx
from kernax.parameters import parameters
from tests import problems


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: kx.RBF(0.0), "RBF: lengthscale must be finite and positive"),
        (lambda: kx.RBF([1.0, -1.0]), "lengthscale"),
        (lambda: kx.RBF(np.nan), "lengthscale"),
        (lambda: kx.RBF([]), "lengthscale"),
        (lambda: kx.RBF(None), "lengthscale"),
        (lambda: kx.Periodic(period=np.inf), "period"),
        (lambda: kx.RationalQuadratic(alpha=0), "alpha"),
        (lambda: kx.Matern(nu=2), "nu must be"),
        (lambda: kx.Linear(-1), "offset must be finite and non-negative"),
        (lambda: kx.Polynomial(2.5), "degree must be a positive integer"),
        (lambda: -1 * kx.RBF(), "non-negative"),
        (lambda: kx.RBF() ** 0, "positive integer"),
        (lambda: kx.RBF() ** 0.5, "positive integer"),
        (lambda: kx.RBF().on([]), "columns"),
        (lambda: kx.RBF().on([0.5]), "columns"),
        (lambda: kx.RBF().after(3), "callable"),
        (lambda: problems.Cauchy(-1), "Cauchy: width"),
        (lambda: kx.Ridge(kx.RBF(), lam=-0.1), "lam"),
        (lambda: kx.Ridge(kx.RBF(), lam=[0.1, 1]), "lam must be one number"),
        (lambda: kx.Ridge(kx.RBF(), scale=0), "scale"),
        (lambda: kx.Ridge(kx.RBF(), mean="quadratic"), "mean must be one of"),
        (lambda: kx.Ridge(kx.RBF(), dtype=np.float16), "dtype"),
        (lambda: kx.Ridge(kx.RBF(), solver="cholesky"), "solver must be"),
        (lambda: kx.Ridge("rbf"), "kernel must be"),
        (lambda: kx.Ridge(kx.RBF), "kernel must be"),
    ],
)
def test_bad_values_raise_on_construction(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_paths_and_domains():
    model = kx.Ridge(2 * kx.RBF([1, 3]) + kx.Linear().on(0).after(problems.Layer(np.ones((2, 2)))), lam=0)
    assert [(parameter.path, parameter.domain) for parameter in parameters(model)] == [
        ("kernel.terms.0.factors.0.value", "non-negative"),
        ("kernel.terms.0.factors.1.lengthscale", "positive"),
        ("kernel.terms.1.kernel.kernel.offset", "non-negative"),
        ("kernel.terms.1.fn.weight", None),
        ("lam", "non-negative"),
        ("scale", "positive"),
    ]


def test_every_leaf_is_a_float64_array():
    leaves = jax.tree.leaves(kx.Ridge(problems.composed_kernel() + kx.RBF(1) * np.float32(2), lam=1))
    assert all(isinstance(leaf, np.ndarray) and leaf.dtype == np.float64 for leaf in leaves)


def test_a_kernel_is_immutable_and_owns_its_values():
    lengthscale = np.ones(2)
    kernel = kx.RBF(lengthscale)
    lengthscale[:] = 5
    assert kernel.lengthscale.tolist() == [1, 1]
    with pytest.raises(dataclasses.FrozenInstanceError):
        kernel.lengthscale = lengthscale


def test_gradients_and_batches_of_models_construct():
    assert jax.tree.map(np.negative, kx.Ridge(kx.RBF(2.0))).kernel.lengthscale == -2
    batch = jax.vmap(lambda value: kx.Ridge(value * kx.RBF([value, 1.0]), lam=value))(np.array([1.0, 2.0, 3.0]))
    assert batch.lam.shape == (3,)
    assert "RBF(lengthscale=[[1, 1], [2, 1], [3, 1]])" in repr(batch)


def test_new_values_do_not_retrace():
    traces = []
    read = eqx.filter_jit(lambda model: traces.append(1) or model.lam)
    for value in (1, 2.0, np.float32(3)):
        assert read(kx.Ridge(value * kx.Matern(value).after(problems.Layer(np.ones((2, 2)))), lam=value)) == value
    assert len(traces) == 1

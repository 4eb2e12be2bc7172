"""What is compiled, and what is not."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import kernax as kx
from kernax import device
from kernax.engine import engine, nearby
from kernax.estimators import KernelClassifier, KernelRegressor, KernelRidge
from tests import oracles, problems

X, Y, WEIGHT = problems.table(150)
Z = problems.table(9, seed=1)[0]


def whole_job(kernel, rows=150, **options):
    X, y, _ = problems.table(rows)
    fit = kx.tune(kx.Ridge(kernel, mean="linear"), X, y[:, 0], starts=1, max_steps=3, **options).model.fit(X, y[:, 0])
    return fit.predict(Z), fit.variance(Z), fit.covariance(Z)


@pytest.mark.parametrize("objective", [kx.MarginalLikelihood(), kx.GCV(), kx.KFold(3), kx.Holdout(Z, Z[:, 0])])
def test_built_in_kernels_compile_nothing(compilations, objective):
    kernel = 1.0 * kx.Matern(np.ones(3)) * kx.Periodic().on([0]) + kx.Laplacian() ** 2 + kx.Linear(1.0)
    whole_job(kernel, 173, objective=objective, priors={"lam": kx.LogNormal()})
    assert compilations == []


def test_the_estimators_compile_nothing(compilations, tmp_path):
    kx.save(KernelRegressor().fit(X[:77], Y[:77]), tmp_path / "model")
    kx.load(tmp_path / "model").predict(Z, return_std=True)
    KernelClassifier().fit(X[:77], Y[:77, 1] > 0).summary()
    for kernel in ("linear", "poly", "rbf", "cosine"):
        KernelRidge(kernel=kernel).fit(X[:77], Y[:77]).predict(Z)
    assert compilations == []


def test_a_kernel_without_a_closed_form_is_compiled_once_for_all_rows_and_compositions(compilations):
    whole_job(problems.Cauchy() + kx.SpectralMixture(1))
    assert compilations != []
    compilations.clear()
    whole_job(2.0 * kx.SpectralMixture(1) * kx.RBF() + 1.0 * problems.Cauchy() ** 2, 290)
    assert compilations == []


def test_a_subclass_does_not_inherit_its_parents_slopes():
    class Wider(kx.RBF):
        def profile(self, r2):
            return jnp.exp(-r2 / 8)

    own, plain = (kx.tune(kx.Ridge(1.0 * kernel), X, Y[:, 1], tol=1e-5) for kernel in (Wider(), kx.RBF()))
    assert_allclose(own.loss, plain.loss, atol=1e-4)
    assert_allclose(2 * own.model.kernel.factors[1].lengthscale, plain.model.kernel.factors[1].lengthscale, rtol=1e-2)


@pytest.mark.parametrize("rows", [128, 150, 417])
def test_a_fit_from_the_host_serves_xla_and_transforms(x64, monkeypatch, rows):
    model, (X, y, weight) = problems.table_model(), problems.table(rows)
    fit, expected = model.fit(X, y, weight), oracles.posterior(model, X, y, Z, weight)
    variance = np.diag(expected.covariance)[:, None] * model.scale
    assert_allclose(jax.jit(kx.Fit.variance)(fit, Z), variance, rtol=1e-8)
    problems.without_host(monkeypatch)
    assert_allclose(fit.predict(Z), expected.mean, rtol=1e-9)
    assert_allclose(fit.variance(Z), variance, rtol=1e-8)


@pytest.mark.parametrize(
    "kernel", [2.0 * kx.Linear(0.5), kx.Linear().on([2, 0]) + 0.3, kx.Linear() * 0.5 + kx.Linear(2.0).on([1])], ids=str
)
@pytest.mark.parametrize("mean", ["zero", "constant"])
def test_any_linear_kernel_is_fitted_from_the_columns_themselves(monkeypatch, kernel, mean):
    monkeypatch.setattr(kx.Primal, "sweep", None)
    model = kx.Ridge(kernel, 0.7, mean)
    fit, expected = model.fit(X, Y, WEIGHT), oracles.posterior(model, X, Y, Z, WEIGHT)
    assert_allclose(fit.predict(Z), expected.mean, rtol=1e-9)
    assert_allclose(fit.coef[WEIGHT > 0], expected.coef, rtol=1e-7)


def test_blas_gets_its_threads_back_after_overlapping_jobs_and_errors():
    def job(rows):
        with pytest.raises(ValueError, match="not finite"):
            kx.Linear()(np.full((3, 1), 1e200))
        return kx.Ridge(kx.RBF()).fit(*problems.table(rows)).report.ok

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(3) as pool:
        assert all(pool.map(job, [50, 900, 300] * 3))
        assert {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"} == {2}


@pytest.mark.parametrize("spread", [255.0, 1e200])
def test_near_rows_among_many_wide_columns_keep_their_digits(spread):
    rng = np.random.default_rng(0)
    wide = np.repeat(rng.uniform(0, spread, (20, 800)), 2, axis=0) + 0.03 * rng.normal(size=(40, 800))
    with np.errstate(over="ignore"):
        assert_allclose(kx.RBF()(wide, wide), oracles.gram(kx.RBF(), wide), atol=1e-13)


def test_a_fit_shares_no_array_with_its_caller():
    matrix, rows = X @ X.T + np.eye(150), np.arange(150)
    fit = kx.Ridge(kx.Precomputed(matrix)).fit(rows, Y)
    before = fit.predict(rows)
    matrix *= 2
    np.testing.assert_array_equal(fit.predict(rows), before)


def test_a_users_fields_and_plain_numbers_are_left_alone():
    class Sharp(kx.Kernel):
        parts: tuple
        sharpness: jax.Array = kx.positive(1.0)

        def evaluate(self, x, z):
            return self.parts[0].evaluate(self.sharpness * x, self.sharpness * z)

    summary = KernelRegressor(Sharp((kx.RBF(),))).fit(X[:60], Y[:60, 0]).summary()
    assert summary.error < summary.baseline_error / 3
    plain, model = eqx.tree_at(lambda model: model.lam, kx.Ridge(kx.RBF()), 0.5), kx.Ridge(kx.RBF(), 0.5)
    np.testing.assert_array_equal(plain.fit(X, Y).coef, model.fit(X, Y).coef)
    assert kx.MarginalLikelihood()(plain, X, Y) == kx.MarginalLikelihood()(model, X, Y)


def test_gradients_work_with_jit_disabled(x64):
    model, gradient = kx.Ridge(kx.RBF(), 0.3), jax.grad(kx.MarginalLikelihood())
    with jax.disable_jit():
        found = gradient(model, X[:10], Y[:10])
    assert_allclose(jax.tree.leaves(found), jax.tree.leaves(gradient(model, X[:10], Y[:10])), rtol=1e-10)


def test_small_jobs_beside_a_card_compile_nothing_for_it(monkeypatch, compilations):
    def card_unless_told():
        return jax.config.jax_default_device or SimpleNamespace(platform="gpu", memory_stats=lambda: None)

    monkeypatch.setattr(device, "default_device", card_unless_told)
    X, y = problems.curve()
    kx.tune(kx.Ridge(1.0 * kx.Matern()), X, y).model.fit(X, y).variance(X)
    assert compilations == []
    with engine(host=True):
        assert nearby(device.on_cpu)() and not device.on_cpu()

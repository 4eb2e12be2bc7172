"""What can be checked of the GPU path without a GPU.

NVIDIA cards round float32 products to TF32 unless told otherwise, and a host callback stalls the device. No result on
a CPU shows either, so these tests read the programs themselves.
"""

import re

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from kernax.estimators import KernelRegressor
from kernax.estimators.default_kernel import TableMatern
from tests import oracles, problems

X, Y, WEIGHT = problems.table(300)
Z = problems.table(20, seed=1)[0]
LAYER = problems.Layer(np.eye(3) + 0.1)
KERNEL = kx.RBF([1.0, 2.0, 3.0]).after(LAYER)
FINITE = kx.Polynomial(2).after(LAYER)


pytestmark = pytest.mark.usefixtures("as_on_a_card")


def faults(program):
    """The lines of a StableHLO program that multiply float32 at default precision, or call the host."""
    product = r"stablehlo\.(dot_general|dot|convolution)\b(?!.*HIGHEST.*HIGHEST).*f32"
    callback = r"custom_call @\S*callback|stablehlo\.(send|outfeed)"
    return [line for line in program.splitlines() if re.search(f"{product}|{callback}", line)]


def assert_clean_for_cuda(function, *arguments):
    program = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" in program and "f32" in program
    assert faults(program) == []


def test_the_check_finds_both_faults():
    def lowered(function):
        return jax.jit(function).lower(np.ones((2, 2), np.float32)).as_text()

    assert faults(lowered(lambda a: jax.lax.fori_loop(0, 2, lambda _, b: a @ b, a)))
    assert faults(lowered(lambda a: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(a.shape, a.dtype), a)))
    assert not faults(lowered(lambda a: jax.numpy.matmul(a, a, precision="highest")))


def test_kernels():
    def total(kernel, X):
        return kernel(X).sum() + kernel(Z, X).sum() + kernel.diag(X).sum() + kernel.matvec(Z, X, Y).sum()

    kernel = problems.composed_kernel() + kx.SpectralMixture(2).on([0]) + TableMatern(np.ones(3), 2.5, (0, 1, 2), (1,))
    assert_clean_for_cuda(jax.value_and_grad(total, (0, 1)), kernel, X)


MODELS = {
    type(solver).__name__: kx.Ridge(FINITE if isinstance(solver, kx.Primal) else KERNEL, 0.1, "linear", solver, 1, "f4")
    for solver in (kx.Cholesky(), kx.Eigen(), kx.Primal(), kx.ConjugateGradient(), kx.Nystrom(X[:30]))
}


@pytest.mark.parametrize("solver", MODELS)
def test_fits(solver):
    def total(model, Z):
        fit = model.fit(X, Y, WEIGHT)
        return fit.coef.sum() + fit.variance(Z).sum() + fit.sample(jax.random.key(0), Z).sum()

    assert_clean_for_cuda(jax.value_and_grad(total, (0, 1)), MODELS[solver], Z)


@pytest.mark.parametrize("solver", MODELS)
def test_objectives(x64, solver):
    objectives = [kx.MarginalLikelihood(), kx.Holdout(Z, Y[:20], score=lambda a, b: ((a - b).T @ (a - b)).trace())]
    if solver != "ConjugateGradient":
        objectives += [kx.GCV(), kx.KFold(3)]

    def total(model):
        return sum(objective(model, X, Y, WEIGHT) for objective in objectives)

    assert_clean_for_cuda(jax.value_and_grad(total), MODELS[solver])


def test_entry_points_that_cannot_be_traced(tmp_path):
    model = kx.Ridge(1.0 * problems.Cauchy(), 0.1, "constant", dtype=np.float32)
    inputs, targets, weight = (jax.numpy.asarray(array[:40]) for array in (X, Y, WEIGHT))
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        kx.tune(model, inputs, targets, optimizer=optax.lbfgs(), starts=1, max_steps=1)
        kx.lam_path(model, inputs, targets, [0.1, 1.0], weight)
        KernelRegressor(objective=kx.Holdout(inputs + 1, targets)).fit(inputs, targets, weight).predict(inputs, True)
    finally:
        jax.config.update("jax_dump_ir_to", "")
    programs = "\n".join(path.read_text() for path in tmp_path.glob("*.mlir"))
    assert "dot_general" in programs and "f32" in programs
    assert faults(programs) == []


def test_equal_weights_on_the_device_count_as_none():
    objective = kx.LeaveOneOut(lambda predictions, targets: ((predictions - targets) ** 2).mean())
    model, inputs, targets = problems.table_model(mean="zero"), X[:40], Y[:40]
    residual = oracles.refits(model, inputs, targets, np.ones(40), np.arange(40))[0]
    assert_allclose(objective(model, inputs, targets, jax.numpy.ones(40)), np.mean(residual**2), rtol=1e-9)


def test_the_accelerators_tiles_give_the_same_answers():
    model, (X, Y, weight) = problems.table_model(mean="constant"), problems.table(1100)
    inputs = jax.numpy.asarray(X, np.float32)
    fit, expected = model.fit(inputs, Y, weight), oracles.posterior(model, np.asarray(inputs), Y, Z, weight)
    assert_allclose(fit.predict(Z), expected.mean, atol=1e-9)
    with pytest.raises(ValueError, match="X contains NaN at row 0, column 0"):
        model.fit(inputs * np.nan, Y)


@pytest.mark.parametrize("columns", [1, 5, 20])
@pytest.mark.parametrize("unit", [1e-25, 1.0, 1e25])
def test_float32_distances_keep_their_digits_across_a_million_lengthscales(x64, columns, unit):
    rng = np.random.default_rng(0)
    inputs = unit * (1.7e9 + 1e6 * rng.normal(size=(8, 1, columns)) + rng.normal(size=(8, 6, columns))).reshape(48, -1)
    scales = unit * rng.uniform(1, 2, columns) * columns
    for kernel in (kx.RBF(scales), kx.Matern(scales, nu=0.5), kx.Laplacian(scales)):

        def total(kernel, dtype):
            return (block := kernel.block(inputs, inputs, np.dtype(dtype))).sum(), block

        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            gradient, block = jax.jit(jax.grad(total, has_aux=True), static_argnums=1)(kernel, np.float32)
        assert_allclose(block, oracles.gram(kernel, inputs), atol=1e-6)
        if unit == 1:
            slope = oracles.slope(lambda kernel: oracles.gram(kernel, inputs).sum(), kernel, kernel)
            assert gradient.lengthscale @ scales == pytest.approx(slope, rel=1e-4)


def test_a_product_takes_strips_that_do_not_divide_the_rows(monkeypatch):
    monkeypatch.setattr("kernax.linalg.cross.card_memory", lambda: 1 << 24)
    inputs, targets, _ = problems.table(1100)
    expected = oracles.gram(kx.RBF(2.0), X, inputs) @ targets
    assert_allclose(kx.RBF(2.0).matvec(X, inputs, targets), expected, atol=1e-10)

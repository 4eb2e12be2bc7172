"""What each program asks of an H100, read from XLA's compiler: `make check-gpu`."""

import jax
import numpy as np
import pytest

import kernax as kx
from kernax.estimators.default_kernel import TableMatern
from kernax.linalg.cross import multiply
from kernax.linalg.system import System
from kernax.linalg.tile_cache import uncached
from kernax.parameters import replace
from tests.card.compiler import Program

pytestmark = pytest.mark.usefixtures("as_on_a_card", "x64", "broadcasting")

ROWS, COLUMNS = 20_000, 4
KERNEL = 2.0 * kx.Matern(np.ones(COLUMNS))

# No tile has fewer entries than this, and no array of rows by columns has as many.
TILE = 1 << 20

SOLVERS = {
    "Cholesky": kx.Ridge(KERNEL, 0.1, "constant", kx.Cholesky()),
    "Eigen": kx.Ridge(KERNEL, 0.1, "constant", kx.Eigen()),
    "Primal": kx.Ridge(kx.Polynomial(8), 0.1, "constant", kx.Primal()),
    "Nystrom": kx.Ridge(KERNEL, 0.1, "constant", kx.Nystrom(np.zeros((512, COLUMNS)))),
    "ConjugateGradient": kx.Ridge(KERNEL, 0.1, "constant", kx.ConjugateGradient(memory=4e9)),
}
OBJECTIVES = [
    kx.MarginalLikelihood(),
    kx.Holdout(np.zeros((500, COLUMNS)), np.zeros(500)),
    kx.LeaveOneOut(),
    kx.KFold(5),
    kx.GCV(),
]
LIKELIHOODS = [
    kx.StudentT(),
    kx.Heteroscedastic(),
    kx.Warped(),
    kx.Bernoulli(),
    kx.Categorical(3),
    kx.Poisson(),
    kx.NegativeBinomial(),
]


def table(rows=ROWS):
    return np.random.default_rng(0).normal(size=(rows, COLUMNS)), np.arange(rows) % 2.0


@pytest.fixture
def planned(monkeypatch):
    """A function that gives the most bytes that kernax has required to be free, or else the model's own budget."""
    required = []
    monkeypatch.setattr("kernax.device.fits_in_memory", lambda needed: required.append(needed) or True)
    return lambda model: model.solver.memory if model.solver.iterates else max(required)


def fitted(model):
    return Program(lambda model, X, y: model.fit(X, y), model, *table())


def differentiated(objective, model):
    return Program(jax.value_and_grad(objective), model.observing(*table(), None)[0], *table())


def named(part):
    return part if isinstance(part, str) else type(part).__name__


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_fit_keeps_to_its_plan(solver, planned):
    assert fitted(SOLVERS[solver]).bytes <= planned(SOLVERS[solver])


@pytest.mark.parametrize(
    ("solver", "objective"),
    [(name, each) for name, model in SOLVERS.items() for each in OBJECTIVES[: 2 if model.solver.iterates else None]],
    ids=named,
)
def test_a_gradient_keeps_to_its_plan(solver, objective, planned):
    assert differentiated(objective, SOLVERS[solver]).bytes <= planned(SOLVERS[solver])


@pytest.mark.parametrize("likelihood", LIKELIHOODS, ids=named)
def test_a_likelihood_keeps_to_its_plan_in_float32_tiles(likelihood, planned):
    model = kx.Ridge(KERNEL, 0.1, solver=kx.Cholesky(), dtype=np.float32, likelihood=likelihood)
    program = differentiated(kx.MarginalLikelihood(), model)
    assert program.largest_float64() < TILE
    assert program.bytes <= planned(model)


@pytest.mark.parametrize("solver", ["Cholesky", "Eigen", "Nystrom"])
def test_a_float32_fit_has_no_float64_tile(solver):
    model = kx.Ridge(KERNEL, 0.1, "constant", SOLVERS[solver].solver, dtype=np.float32)
    assert fitted(model).largest_float64() < TILE <= fitted(SOLVERS[solver]).largest_float64()


@pytest.mark.parametrize("columns", [2, 8, 40])
def test_no_float32_kernel_takes_float64_distances(columns):
    scales = np.ones(columns)
    kernel = kx.RBF(scales) + kx.Matern(scales, nu=0.5) + kx.Laplacian(scales) + kx.Periodic() + kx.Linear()
    kernel += kx.RationalQuadratic() + TableMatern(scales, 2.5, tuple(range(columns)), (1,))
    gradient = jax.value_and_grad(lambda kernel, X: kernel.block(X, X, np.dtype(np.float32)).sum())
    assert Program(gradient, kernel, np.zeros((2048, columns))).largest_float64() < TILE


def test_a_product_neither_stores_its_tiles_nor_waits_for_the_host():
    Z, X, V = np.zeros((32_768, 8)), np.zeros((1 << 20, 8)), np.zeros((1 << 20, 1))
    program = Program(lambda *arrays: multiply(*arrays, np.float32), 2.0 * kx.Matern(np.ones(8)), Z, X, V)
    assert program.bytes < 3e8 and " conditional(" not in program.text


def test_variances_after_a_million_rows_keep_to_the_budget():
    model = kx.Ridge(KERNEL, 0.1, solver=kx.ConjugateGradient(memory=40e9))
    program = Program(lambda model, X, y, Z: model.fit(X, y).variance(Z), model, *table(10**6), table(513)[0])
    assert program.bytes <= model.solver.memory


def test_the_steps_of_conjugate_gradients_have_no_float64_tile():
    system = System(KERNEL, np.array(0.1), np.zeros((20_480, COLUMNS)), np.ones(20_480))
    product = Program(lambda system, V: uncached(system, None, np.float32).matvec(V), system, np.zeros((20_480, 2)))
    assert product.largest_float64() < TILE


@pytest.mark.parametrize(("solver", "columns"), [(kx.StateSpace(), 1), (kx.Vecchia(20), COLUMNS)], ids=str)
def test_a_sequential_gradient_keeps_to_its_plan(solver, columns, planned):
    model, (X, y) = kx.Ridge(2.0 * kx.Matern(), 0.1, "constant", solver), table(200_000)
    # With X and the lengthscale concrete, neighbours are found before the program is made.
    gradient = jax.value_and_grad(lambda lam, y: kx.MarginalLikelihood()(replace(model, lam=lam), X[:, :columns], y))
    assert Program(gradient, model.lam, y).bytes <= planned(model)


def test_a_gradient_with_slopes_keeps_to_its_plan(planned):
    (X, y), model = table(ROWS // (1 + COLUMNS)), SOLVERS["Cholesky"]
    gradient = jax.value_and_grad(lambda model, X, y: kx.MarginalLikelihood()(model, X, y, gradients=X))
    assert Program(gradient, model, X, y).bytes <= planned(model)

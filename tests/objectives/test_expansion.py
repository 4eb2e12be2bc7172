"""The closed-form gradients and curvatures that the tuner steps by, against brute force."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import kernax as kx
from kernax.estimators.default_kernel import TableMatern
from kernax.objectives.base import expanded_parameters
from kernax.parameters import parameters, replace
from kernax.solvers.rows import Data
from kernax.tuning.evaluator import Evaluator
from kernax.tuning.space import Space
from tests import oracles, problems

pytestmark = pytest.mark.usefixtures("x64", "broadcasting")

X, Y, WEIGHT = problems.table(220)
X_VAL, Y_VAL, WEIGHT_VAL = problems.table(30, seed=1)
LABELS = np.random.default_rng(0).integers(4, size=len(X))


def expansion(objective, model, X=X, y=Y, weight=WEIGHT):
    loss = objective.bind(model, *Data.checked(X, y, weight))
    return loss.run(type(loss).expand, model)


def differences(function, model, step=1e-6):
    """Central differences of `function` in each entry that an expansion covers, along a last axis."""
    paths, columns = [leaf.path for leaf in parameters(model)], []
    for leaf in expanded_parameters(model):
        for index in np.ndindex(leaf.value.shape):
            leaves, structure = jax.tree.flatten(jax.tree.map(np.zeros_like, model))
            leaves[paths.index(leaf.path)][index] = size = leaf.value[index] or 1.0
            columns.append(oracles.slope(function, model, jax.tree.unflatten(structure, leaves), step) / size)
    return np.stack(columns, axis=-1)


def likelihood(model, X, y):
    matrix = model.scale * (oracles.gram(model.kernel, X) + model.lam * np.eye(len(X)))
    return (y @ np.linalg.solve(matrix, y) + np.linalg.slogdet(matrix)[1] + len(X) * np.log(2 * np.pi)) / 2


SCALES = st.floats(0.5, 3) | st.lists(st.floats(0.5, 3), min_size=3, max_size=3)
LEAVES = st.one_of(
    st.builds(kx.RBF, SCALES),
    st.builds(kx.Matern, SCALES, st.sampled_from([0.5, 1.5, 2.5])),
    st.builds(kx.RationalQuadratic, SCALES, st.floats(0.5, 3)),
    st.builds(kx.Laplacian, SCALES),
    st.builds(kx.Periodic, SCALES, SCALES),
    st.builds(kx.Linear, st.floats(0.1, 1)),
    st.builds(kx.Polynomial, st.integers(1, 2), st.just(0.2), st.floats(0.1, 1)),
    st.builds(kx.Constant, st.floats(0.5, 2)),
    st.builds(problems.Cauchy, st.floats(1, 3)),
)
KERNELS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.builds(lambda a, b: a + b, inner, inner),
        st.builds(lambda a, b: a * b, inner, inner),
        LEAVES.map(lambda kernel: kernel**2),
        inner.map(lambda kernel: kernel.on([2, 0, 1])),
    ),
    max_leaves=3,
)


def assert_likelihoods_gradient(kernel, X=X):
    model, y = kx.Ridge(kernel, 0.3, solver=kx.Cholesky()), Y[:, 1]
    found = expansion(kx.MarginalLikelihood(), model, X, y, None)
    assert_allclose(found.value, likelihood(model, X, y), rtol=1e-9)
    assert_allclose(found.gradient, differences(lambda model: likelihood(model, X, y), model), rtol=1e-5, atol=1e-4)


@given(KERNELS)
def test_any_composition_has_the_likelihoods_gradient(kernel):
    assert_likelihoods_gradient(kernel)


@pytest.mark.parametrize(
    "kernel",
    [
        *(kx.Matern(scale, nu) for scale in (1.3, [1.0, 2.0, 3.0]) for nu in (0.5, 1.5, 2.5)),
        *(cls(scale) for scale in (1.3, [1.0, 2.0, 3.0]) for cls in (kx.RBF, kx.RationalQuadratic, kx.Laplacian)),
        *(kx.Periodic(scale, period) for scale in (1.3, [1.0, 2.0, 3.0]) for period in (2.1, [2.0, 3.0, 5.0])),
        kx.Constant(2.0) ** 2 * 0.5 + kx.Polynomial(3, 0.2, 0.5),
        problems.composed_kernel(),
    ],
    ids=str,
)
def test_each_kernel_has_the_likelihoods_gradient(kernel):
    assert_likelihoods_gradient(kernel)


def test_slopes_survive_a_column_of_a_million_lengthscales():
    assert_likelihoods_gradient(kx.Matern([1.0, 2.0, 3.0]), X + np.c_[1e6 * (LABELS > 1), np.zeros((len(X), 2))])


@pytest.mark.parametrize(("groups", "categorical"), [((0, 1, 2), (1,)), ((0, 1, 1), ()), ((0, 0, 0), (0, 1, 2))])
def test_a_tables_kernel_has_jaxs_gradient(groups, categorical):
    model = kx.Ridge(TableMatern(np.linspace(1, 2, max(groups) + 1), 1.5, groups, categorical), 0.2)
    inputs, objective = np.round(X[:40]), kx.MarginalLikelihood()
    expected = jax.jit(jax.grad(objective))(model, inputs, Y[:40])
    found = expansion(objective, model, inputs, Y[:40], None).gradient
    assert_allclose(found, np.r_[expected.kernel.lengthscale, expected.lam, expected.scale], rtol=1e-8)


OBJECTIVES = {
    "likelihood": kx.MarginalLikelihood(),
    "leave-one-out": kx.LeaveOneOut(),
    "leave-one-out density": kx.LeaveOneOut("log_density"),
    "folds": kx.KFold(groups=LABELS),
    "folds density": kx.KFold(groups=LABELS, score="log_density"),
    "gcv": kx.GCV(),
    "gcv density": kx.GCV("log_density"),
    "holdout": kx.Holdout(X_VAL, Y_VAL, WEIGHT_VAL),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_objective_expands_to_its_own_differences(either_engine, name):
    # The objectives' values are checked against refits elsewhere.
    objective, model = OBJECTIVES[name], problems.table_model()
    found = expansion(objective, model)
    assert_allclose(found.value, objective(model, X, Y, WEIGHT), rtol=1e-11)
    expected = differences(lambda model: objective(model, X, Y, WEIGHT), model, 1e-5)
    assert_allclose(found.gradient, expected, rtol=1e-5, atol=1e-9)
    assert np.linalg.eigvalsh(found.curvature)[0] > -1e-9 * found.curvature.max()


def test_the_likelihoods_curvature_is_the_average_information(either_engine):
    model, y = problems.table_model(mean="zero", scale=2.0), Y[:, 0]

    def matrix(model):
        return model.scale * (oracles.gram(model.kernel, X) + model.lam * np.eye(len(X)))

    alpha = np.linalg.solve(matrix(model), y)
    U = differences(lambda model: matrix(model) @ alpha, model)
    expected = U.T @ np.linalg.solve(matrix(model), U) / 2
    assert_allclose(expansion(kx.MarginalLikelihood(), model, X, y, None).curvature, expected, rtol=1e-5)


def test_a_holdouts_curvature_is_gauss_newtons_across_the_residuals(either_engine):
    model, y, y_val = problems.table_model(scale=1.0), Y[:, 0], Y_VAL[:, 0]

    def residuals(model):
        return oracles.held_out(model, X, y, WEIGHT, X_VAL, y_val, None)[0][:, 0]

    r, J = residuals(model), differences(residuals, model, 1e-5)
    J -= np.outer(r, r @ J / (r @ r))
    found = expansion(kx.Holdout(X_VAL, y_val), model, X, y).curvature
    assert_allclose(found, 2 * J.T @ J / len(r), rtol=1e-4, atol=1e-10)


def test_curvature_takes_leave_one_out_to_its_minimum_in_few_steps():
    model, (inputs, y, _) = problems.table_model(scale=1.0), problems.table(300)
    result = kx.tune(model, inputs, y[:, 1], objective=kx.LeaveOneOut(), starts=0)
    settled = kx.tune(result.model, inputs, y[:, 1], objective=kx.LeaveOneOut(), starts=0, tol=1e-5)
    assert result.converged and result.evaluations <= 15 and result.loss < 1.002 * settled.loss


@pytest.mark.parametrize(
    "prior", [kx.LogNormal(2.0, 0.5), kx.LogNormal([[1.0], [2.0]], [1.0, 2.0, 3.0]), lambda value: -(value**2)]
)
def test_the_floor_on_lam_and_the_priors_are_differentiated(prior):
    model = replace(problems.table_model(), lam=np.array(1e-4))
    space = Space.of(model, None, (), {}, {"*.lengthscale": prior}, scale=True)
    loss = kx.MarginalLikelihood().bind(model, *Data.checked(X, Y, WEIGHT))
    evaluator, vector = Evaluator(space, loss, lambda: None, least_floor=1e-3), space.vector(model)
    expected = [oracles.slope(lambda v: evaluator(v).value, vector, unit, 1e-4) for unit in np.eye(len(vector))]
    assert evaluator.curved and evaluator(vector).model.lam > 1e-3
    assert_allclose(evaluator(vector).gradient, expected, rtol=1e-5)

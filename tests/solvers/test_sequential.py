"""`StateSpace`, and `Vecchia` with every earlier row as a neighbour, against dense algebra and Cholesky's gradients."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from kernax.solvers import state_space
from tests import oracles, problems

ROWS = 37
Z = np.array([-3.0, 0.0, 2.5, 2.5, 7.1, 10.0, 14.0, 4.0])

both = pytest.mark.parametrize("solver", [kx.StateSpace(), kx.Vecchia(ROWS - 1)], ids=["states", "neighbours"])


def series(rows=ROWS, seed=0):
    """Unsorted and uneven, with repeated times, two outputs, and weights of which some are 0."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, rows)
    x[[3, 11, 12]] = 2.5
    y = np.column_stack([np.sin(x), 5 + 0.3 * x]) + 0.2 * rng.normal(size=(rows, 2))
    return x, y, rng.uniform(0.5, 2, rows) * (np.arange(rows) % 9 != 4)


def model(solver, **settings):
    kernel = 1.5 * kx.Matern(3.0, 2.5) + 0.3 * kx.Matern(1.0, 0.5)
    return kx.Ridge(**{"kernel": kernel, "lam": 0.1, "mean": "linear", "solver": solver} | settings)


def assert_same(first, second, tolerance=1e-8):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=tolerance, atol=tolerance), first, second)


@both
@pytest.mark.parametrize("mean", ["zero", "constant", "linear"])
def test_a_fit_is_the_dense_one(solver, mean):
    (x, y, weight), ridge = series(), model(solver, mean=mean, scale=[1.0, 3.0])
    fit, expected = ridge.fit(x, y, weight), oracles.posterior(ridge, x, y, Z, weight)
    assert fit.report.solver == type(solver).__name__
    assert_same(fit.predict(Z), expected.mean)
    assert_same(fit.variance(Z), np.outer(expected.covariance.diagonal(), [1, 3]))
    assert_same(fit.covariance(Z)[..., 0], expected.covariance)
    assert_same(fit.coef[weight > 0], expected.coef)
    assert_same(kx.MarginalLikelihood()(ridge, x, y, weight), oracles.likelihood(ridge, x, y, weight))


@both
def test_components_and_draws_are_choleskys(solver):
    x, y, weight = series()
    own, dense = (model(each).fit(x, y[:, 0], weight) for each in (solver, kx.Cholesky()))
    for about in (None, x):
        assert_same(*([part[1:] for part in fit.components(Z, about)] for fit in (own, dense)))
    assert_same(own.sample(0, Z[:3], 4), dense.sample(0, Z[:3], 4), 1e-6)


@both
def test_cross_validation_is_refitting(solver):
    (x, y, weight), ridge = series(), model(solver)
    groups = np.minimum(np.arange(ROWS) % 7, 3)
    for objective, labels in (
        (kx.LeaveOneOut("log_density"), range(ROWS)),
        (kx.KFold(None, groups, "log_density"), groups),
    ):
        expected = oracles.score("log_density", ridge, *oracles.refits(ridge, x, y, weight, labels))
        assert_same(objective(ridge, x, y, weight), expected)


@both
@pytest.mark.parametrize(
    "objective", [kx.MarginalLikelihood(), kx.LeaveOneOut(), kx.Holdout(Z, np.ones((8, 2)))], ids=type
)
def test_gradients_in_the_model_and_the_data_are_choleskys(solver, objective, x64):
    x, y, weight = series()
    # Matérn-½ has no slope where times repeat.
    x = x + 1e-3 * np.arange(ROWS)
    found = [
        jax.tree.leaves(jax.jit(jax.value_and_grad(objective, (0, 1, 2, 3)))(model(each), x, y, weight + 0.1))
        for each in (solver, kx.Cholesky())
    ]
    assert_same(*found, 1e-7)


@both
@pytest.mark.parametrize("likelihood", [kx.StudentT(), kx.Poisson(), kx.Warped()], ids=type)
def test_other_likelihoods_are_choleskys(solver, likelihood):
    x, y, weight = series()
    y = np.round(np.exp(y[:, 0] + 1))
    own, dense = (model(each, likelihood=likelihood, mean="constant") for each in (solver, kx.Cholesky()))
    assert_same(*(kx.MarginalLikelihood()(each, x, y, weight) for each in (own, dense)), 1e-5)
    assert_same(*(each.fit(x, y, weight).predict(Z) for each in (own, dense)), 1e-4)


@both
@pytest.mark.parametrize("likelihood", [kx.Gaussian(), kx.StudentT(), kx.Heteroscedastic()], ids=type)
def test_tuning_ends_where_choleskys_does(solver, likelihood):
    x, y, weight = series()
    start = {"kernel": 1.0 * kx.Matern(nu=1.5), "mean": "constant", "likelihood": likelihood}
    own, dense = (kx.tune(model(each, **start), x, y[:, 0], weight) for each in (solver, kx.Cholesky()))
    assert own.converged and own.loss == pytest.approx(dense.loss, abs=0.05)


@both
def test_a_fit_is_saved_and_keeps_its_own_copy_of_the_rows(solver, tmp_path):
    x, y, weight = series()
    fit = model(solver).fit(x, y, weight)
    expected = fit.predict(Z), fit.variance(Z), fit.coef
    x[:], y[:], weight[:] = 0, 0, 0
    kx.save(fit, tmp_path / "fit")
    for each in fit, kx.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit)):
        assert_same((each.predict(Z), each.variance(Z), each.coef), expected, 1e-12)


@both
def test_fits_can_be_compiled_and_batched(solver, x64):
    x, y, weight = series()
    fit = jax.jit(lambda ridge, x: ridge.fit(x, y, weight))(model(solver), x)
    assert_same(fit.predict(Z), oracles.posterior(model(solver), x, y, Z, weight).mean)
    means = jax.jit(jax.vmap(lambda lam: model(solver, lam=lam).fit(x, y, weight).predict(Z)))(np.array([0.1, 2.0]))
    assert_same(means[1], oracles.posterior(model(solver, lam=2.0), x, y, Z, weight).mean)


@both
def test_repeated_times_without_noise_get_jitter_and_their_mean(solver):
    fit = kx.Ridge(kx.Matern(nu=1.5), 0.0, solver=solver).fit([0.0, 1.0, 1.0, 2.0], [0.0, 1.0, 3.0, 0.0])
    assert fit.report.jitter > 0 and fit.predict([1.0]) == pytest.approx(2, abs=1e-3)


KERNELS = [
    kx.Matern(0.7, 1.5) * kx.Matern(2.0, 2.5) + kx.Laplacian(2.0),
    0.5 * kx.RandomWalk(4.0) + 2.0 + kx.Linear(0.5) * kx.Matern(5.0, 0.5),
    kx.Periodic(0.8, 3.1) * kx.Matern(9.0, 1.5) + kx.Polynomial(2, 0.01),
    kx.kernels.Cycle(1.5, 2.0) * kx.kernels.Growth(3.0, [0, 10]) + kx.kernels.Shifted(kx.Linear(), 5.0),
    kx.Changepoint(kx.Matern(1.0, 0.5), 2.0 + kx.Matern(2.0, 1.5) ** 2, 5.0, 0.5).on(0),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=["matern", "walk", "periodic", "cycle", "change"])
def test_each_kernels_states_give_its_values_and_gradients(kernel, x64):
    x, y, weight = series(150)
    own, dense = (model(each, kernel=kernel, mean="constant") for each in (kx.StateSpace(), kx.Cholesky()))
    assert_same(*((fit.predict(Z), fit.variance(Z)) for fit in (own.fit(x, y, weight), dense.fit(x, y, weight))))
    gradient = jax.jit(jax.grad(lambda ridge: kx.MarginalLikelihood()(ridge, x, y, weight)))
    for found, expected in zip(*(kx.parameters.parameters(gradient(each)) for each in (own, dense)), strict=True):
        if found.domain != "data":
            assert_allclose(found.value, expected.value, rtol=1e-6, atol=1e-8, err_msg=found.path)


@pytest.mark.parametrize("seed", range(12))
def test_any_scales_keep_the_digits_that_cholesky_does(seed):
    rng = np.random.default_rng(seed)
    unit, lam = 10 ** rng.uniform(-9, 9), 10 ** rng.uniform(-7, 1)
    x = unit * (10 ** rng.uniform(0, 6) + np.cumsum(rng.exponential(size=600) ** 3))
    kernel = sum(
        10 ** rng.uniform(-2, 0) * kx.Matern(unit * 10 ** rng.uniform(-1, 5), rng.choice([1.5, 2.5])) for _ in "ab"
    )
    y = np.linalg.cholesky(kernel(x) + lam * np.eye(600)) @ rng.normal(size=600)
    own, dense = (kx.Ridge(kernel, lam, "constant", each) for each in (kx.StateSpace(), kx.Cholesky()))
    assert kx.MarginalLikelihood()(own, x, y) == pytest.approx(kx.MarginalLikelihood()(dense, x, y), abs=1e-4)
    own, dense, points = own.fit(x, y), dense.fit(x, y), x[::20] + unit / 3
    assert_allclose(own.predict(points), dense.predict(points), atol=1e-5 * lam**0.5)
    assert_allclose(own.variance(points), dense.variance(points), rtol=1e-4)


@pytest.mark.parametrize(("rows", "kernel"), [(20_000, KERNELS[0]), (700, KERNELS[3])], ids=["lockstep", "one lane"])
def test_compiled_blocks_agree_with_the_host(rows, kernel, monkeypatch):
    (x, y, weight), ridge = series(rows), model(kx.StateSpace(), kernel=kernel)
    host = ridge.fit(x, y, weight)
    monkeypatch.setattr(state_space, "_COMPILED_FIT", 0)
    compiled = ridge.fit(x, y, weight)
    assert_same(*((fit.predict(x), fit.variance(x), fit.coef) for fit in (host, compiled)), 1e-7)


def test_auto_tunes_every_parameter_on_all_the_rows_of_a_long_series():
    rng = np.random.default_rng(0)
    x = np.arange(30_000.0)
    y = np.cumsum(0.1 * rng.normal(size=len(x))) + 0.5 * rng.normal(size=len(x))
    result = kx.tune(kx.Ridge(1.0 * kx.RandomWalk(), mean="constant"), x, y)
    assert result.converged and result.rows == len(x) and result.model.fit(x, y).report.solver == "StateSpace"
    assert_allclose([result.model.kernel.factors[0].value, result.model.lam], [0.01, 0.25], rtol=0.1)


@pytest.mark.parametrize(
    ("kernel", "X", "message"),
    [
        (kx.Matern() + 2.0 * kx.RBF(), Z, r"RBF\(lengthscale=1\) has no state-space form"),
        (problems.Cauchy(), Z, "Cauchy.* has no state-space form"),
        (kx.Periodic(0.01), Z, "needs more than 64 harmonics"),
        (kx.Periodic() ** 3, Z, "more than 512 states"),
        (kx.Matern(), np.eye(8), "one input column, but X has 8"),
    ],
)
def test_what_has_no_states_is_named(kernel, X, message):
    with pytest.raises(ValueError, match=message):
        kx.Ridge(kernel, solver=kx.StateSpace()).fit(X, Z)


def test_auto_keeps_a_short_series_dense_for_losses_that_jax_would_have_to_compile():
    x, y, _ = series(1500)

    def solver(objective, likelihood):
        ridge = kx.Ridge(kx.Matern(nu=0.5), likelihood=likelihood)
        with jax.enable_x64(True):
            return objective.bind(*ridge.observing(x, y[:, 1].round(), None)).solver

    assert solver(kx.MarginalLikelihood(), kx.Gaussian()) == kx.StateSpace()
    assert solver(kx.MarginalLikelihood(), kx.Poisson()) == solver(kx.Holdout(Z, Z), kx.Gaussian()) == kx.Cholesky()


def test_too_few_harmonics_under_jit_give_nan(x64):
    loss = jax.jit(lambda size: kx.MarginalLikelihood()(model(kx.StateSpace(), kernel=kx.Periodic(size)), Z, Z**2))
    assert np.isfinite(loss(1.0)) and np.isnan(loss(0.1))


def test_vecchia_takes_any_kernel():
    X, y = problems.table(ROWS)[:2]
    ridge = kx.Ridge(problems.composed_kernel(), 0.1, "constant", kx.Vecchia(ROWS))
    assert_same(kx.MarginalLikelihood()(ridge, X, y), oracles.likelihood(ridge, X, y))


def test_few_neighbours_come_close_on_a_map_whose_columns_differ_in_scale():
    rng = np.random.default_rng(0)
    X, kernel = rng.uniform(size=(1700, 2)) * [1, 1000], 1.0 * kx.Matern([0.3, 300], 0.5)
    y = np.linalg.cholesky(kernel(X) + 0.01 * np.eye(1700)) @ rng.normal(size=1700)
    start = kx.Ridge(1.0 * kx.Matern([1.0, 1.0], 0.5), solver=kx.Vecchia(15))
    result = kx.tune(start, X[:1500], y[:1500])
    own = result.model.fit(X[:1500], y[:1500])
    dense = kx.Ridge(result.model.kernel, result.model.lam)
    assert result.rows == 1500 and result.loss == pytest.approx(
        kx.MarginalLikelihood()(dense, X[:1500], y[:1500]), abs=8
    )
    dense = dense.fit(X[:1500], y[:1500])
    assert np.std(own.predict(X[1500:]) - dense.predict(X[1500:])) < 0.1 * np.std(y[1500:] - dense.predict(X[1500:]))
    assert_allclose(own.variance(X[1500:]), dense.variance(X[1500:]), rtol=0.05)


def test_many_parameters_take_their_curvature_from_a_sample_and_reach_the_same_optimum(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 3))
    y = np.sin(2 * X[:, 0]) * X[:, 1] + 0.1 * rng.normal(size=900)
    start = kx.Ridge(1.0 * kx.Matern(np.ones(3)), solver=kx.Vecchia(8))
    expected = kx.tune(start, X, y)
    monkeypatch.setattr("kernax.tuning.differences._FEW_PARAMETERS", 0)
    monkeypatch.setattr("kernax.tuning.differences._SAMPLED_ROWS", 200)
    assert kx.tune(start, X, y).loss == pytest.approx(expected.loss, abs=1)


def test_a_gap_is_filled_from_both_its_sides():
    x = np.append(np.linspace(0, 1, 2000), np.linspace(2, 3, 2000))
    model = kx.Ridge(kx.Matern(5.0, 0.5), 1e-4, solver=kx.Vecchia(20))
    assert model.fit(x, x > 1.5).predict([1.45]) == pytest.approx(0.45, abs=0.03)

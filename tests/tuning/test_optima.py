"""From default values, `tune` reaches the optimum, and says that it has converged only where it has."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from sklearn.model_selection import PredefinedSplit

import kernax as kx
from benchmarks import known_optima
from kernax.solvers import planner
from kernax.solvers.rows import Data
from tests import oracles, problems

rng = np.random.default_rng(0)
x = rng.uniform(-3, 3, 120)
truth, noise = np.sin(2 * x), 0.1 * rng.normal(size=120)
y = truth + noise
MODEL = kx.Ridge(1.0 * kx.RBF())


def error(model, targets, truth, weight=None, inputs=x):
    return np.sqrt(np.mean((model.fit(inputs, targets, weight).predict(inputs) - truth) ** 2))


BEST = error(kx.tune(MODEL, x, y).model, y, truth)


# The last is a product whose optimum is missed from the default values, though on a subset they reach it.
@pytest.mark.parametrize(("seed", "most_rows"), [*((seed, 200) for seed in range(1000, 1016)), (50501, 1000)])
def test_drawn_problems_end_where_a_descent_from_the_truth_does(seed, most_rows):
    problem = known_optima.draw(seed, most_rows)
    result = kx.tune(problem.default, problem.X, problem.y, problem.weight)
    assert result.loss < known_optima.reference_loss(problem) + 1, problem.description


@pytest.mark.parametrize(
    ("times", "period"),
    [
        (np.arange(3650.0), 7),
        (np.arange(900.0), 2.3),
        (1.7e9 + rng.uniform(0, 1e6, 500), 1357.0),
        (np.r_[0, 1e7 + np.arange(300)], 7),
        ((431 * np.arange(10)[:, None] ** 2 + np.arange(40.0)).ravel(), 7),
    ],
    ids=["weeks", "near the limit", "more cycles than rows", "a stray row", "bursts"],
)
def test_a_period_is_found_however_many_cycles_there_are(times, period):
    targets = np.sin(2 * np.pi * times / period) + 0.2 * np.random.default_rng(1).normal(size=len(times))
    # On a subset, to be quick. Its rows are then far more than a period apart.
    result = kx.tune(kx.Ridge(1.0 * kx.Periodic(), mean="constant"), times, targets, max_rows=900)
    assert_allclose(result.model.kernel.factors[1].period, period, rtol=1e-3)


class Loud(kx.Radial):
    """A user's kernel with an amplitude that declares no role."""

    deviation: jax.Array = kx.positive(1.0)

    def profile(self, r2):
        return self.deviation**2 * jnp.exp(-r2 / 2)


@pytest.mark.parametrize(
    ("kernel", "unit", "level", "objective"),
    [
        *((kx.RBF(), *shift, kx.MarginalLikelihood()) for shift in ((1, 30), (1, 300), (12, 0), (1e-6, 0))),
        (kx.RBF() + 1.0 * kx.Linear(), 1000, 0, kx.MarginalLikelihood()),
        (kx.RBF(), 1, 300, kx.LeaveOneOut()),
        (kx.RBF(), 1000, 0, kx.LeaveOneOut("log_density")),
        (kx.RBF(), 1000, 0, lambda model, X, y: kx.MarginalLikelihood()(model, X, y)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_scale_stands_in_for_a_missing_amplitude(kernel, unit, level, objective):
    result = kx.tune(kx.Ridge(kernel), x, unit * y + level, objective=objective)
    assert result.converged and error(result.model, unit * y + level, unit * truth + level) < 1.1 * unit * BEST
    assert_allclose(np.sqrt(result.model.lam * result.model.scale), unit * noise.std(), rtol=0.1)


def test_scale_is_left_alone_if_frozen_or_if_the_kernel_has_an_amplitude():
    assert kx.tune(kx.Ridge(kx.RBF()), x, 12 * y, frozen="scale").model.scale == 1
    assert kx.tune(kx.Ridge(kx.RBF(), 0.01), x, y, frozen="lam").model.scale == 1
    assert kx.tune(kx.Ridge(Loud()), x, 12 * y).model.scale == 1


def test_a_scale_for_each_output_is_tuned():
    model = kx.tune(kx.Ridge(1.0 * kx.RBF(), scale=[1.0, 1.0]), x, np.outer(y, [1, 1e6])).model
    assert_allclose(np.sqrt(model.lam * model.scale), noise.std() * np.array([1, 1e6]), rtol=0.1)


def test_a_level_that_rounding_cannot_resolve_asks_for_a_constant_mean():
    assert error(kx.tune(MODEL, x, y + 1e4).model, y + 1e4, truth + 1e4) < 0.04
    for level, objective in itertools.product((1e5, 1e6, 1e12), (kx.MarginalLikelihood(), kx.LeaveOneOut())):
        with pytest.raises(ValueError, match='mean="constant"'):
            kx.tune(MODEL, x, y + level, objective=objective)


def two_scales(rows):
    t = np.arange(float(rows))
    return t, 2 * np.sin(t / 100) + np.sin(t / 1.5) * np.cos(t / 7) + 0.1 * np.random.default_rng(0).normal(size=rows)


@pytest.mark.parametrize("unit", [1, 1e4])
def test_screening_sees_scales_that_a_random_subset_hides(unit):
    t, targets = two_scales(1000)
    assert kx.tune(MODEL, unit * t, targets).loss < kx.tune(MODEL, t, targets, starts=0).loss + 0.1


def many_scales(seed):
    """Waves, beats and steps that no kernel matches, and a model whose values suit one of them."""
    rng = np.random.default_rng(seed)
    rows, columns = int(rng.integers(400, 800)), int(rng.choice([1, 1, 2, 3, 6]))
    X = rng.random((rows, columns)) if columns > 1 or rng.random() < 0.5 else np.linspace(0, 1, rows)[:, None]
    scales, targets = np.exp(rng.uniform(-np.log(rows) / min(columns, 2), 0, 3)), np.zeros(rows)
    for scale in scales[: rng.integers(2, 4)]:
        used = rng.choice(columns, rng.integers(1, min(columns, 2) + 1), replace=False)
        z = X[:, used] @ rng.normal(size=len(used)) / scale
        shapes = np.sin(z), np.sin(z) * np.cos(z / 5), np.sign(np.sin(z)), np.sin(z) * (X[:, 0] > 0.7)
        targets += np.exp(rng.normal()) * shapes[rng.integers(4)]
    targets += np.exp(rng.uniform(-4, -1)) * rng.normal(size=rows)
    guess = scales[rng.integers(2)] * np.exp(0.7 * rng.normal()) * (np.ones(columns) if rng.random() < 0.7 else 1)
    rbf = 1.0 * kx.RBF(guess)
    kernels = rbf, 1.0 * kx.Matern(guess), rbf + 1.0 * kx.RBF(scales[2]), 1.0 * kx.RationalQuadratic(guess)
    return kx.Ridge(kernels[rng.integers(4)], np.exp(rng.uniform(-6, 0))), X, targets


# In each, a race on 256 rows leads the user's values to a worse optimum than all the rows do.
@pytest.mark.parametrize(
    ("seed", "objective"),
    [(30089, kx.MarginalLikelihood()), (40064, kx.MarginalLikelihood()), (30074, kx.LeaveOneOut())],
)
def test_screening_never_ends_worse_than_none(seed, objective):
    screened, plain = (kx.tune(*many_scales(seed), objective=objective, starts=starts).loss for starts in (None, 0))
    assert screened <= plain + 1e-4 * abs(plain)


@pytest.mark.parametrize(
    ("seed", "rows", "solver", "optimizer"),
    [(382, 400, kx.Nystrom(40), None), (182, 100, kx.Cholesky(), optax.adam(0.1))],
    ids=["no curvature", "optax"],
)
def test_nor_does_it_by_first_order_steps(seed, rows, solver, optimizer):
    model, X, targets = many_scales(seed)
    job = kx.Ridge(model.kernel, model.lam, solver=solver), X[:rows], targets[:rows]
    screened, plain = (kx.tune(*job, optimizer=optimizer, starts=starts).loss for starts in (None, 0))
    assert screened <= plain + 1e-4 * abs(plain)


def test_columns_that_the_fine_term_ignores_do_not_blur_it():
    t, targets = two_scales(800)
    X, model = (
        np.column_stack([t, rng.normal(size=(800, 3))]),
        kx.Ridge(1.0 * kx.RBF().on(0) + 1.0 * kx.Linear().on([1, 2, 3])),
    )
    assert kx.tune(model, X, targets).loss < kx.tune(model, X, targets, starts=0).loss + 0.1


def test_optax_does_not_begin_at_poor_values_that_won_by_a_tie():
    result = kx.tune(MODEL, x, 1000 * y, optimizer=optax.adam(0.05))
    assert result.loss < kx.tune(MODEL, x, 1000 * y).loss + 0.1


def test_the_subset_of_a_large_problem_keeps_fine_scales():
    result = kx.tune(MODEL, *two_scales(3000), max_rows=300)
    assert result.model.kernel.factors[1].lengthscale < 5 and result.model.lam < 0.02


def test_one_fine_column_is_found_among_idle_ones():
    X = rng.random((500, 6))
    fine = np.sin(150 * X[:, 3])
    targets = fine + 0.1 * rng.normal(size=500)
    assert error(kx.tune(kx.Ridge(1.0 * kx.RBF(np.ones(6))), X, targets).model, targets, fine, inputs=X) < 0.06


@pytest.mark.parametrize("degree", [2, 3])
def test_a_polynomial_in_calendar_years(degree):
    years = np.arange(1990.0, 2021)
    targets = 50 + 0.2 * (years - 2005) ** 2 + np.random.default_rng(0).normal(size=31)
    fit = kx.tune(kx.Ridge(kx.Polynomial(degree)), years, targets).model.fit(years, targets)
    assert_allclose(fit.predict([2005, 2025]), [50, 130], atol=3)


@pytest.mark.parametrize("heavy", [1, 60])
@pytest.mark.parametrize("ratio", [1e5, 1e12, 1e30])
def test_heavy_rows_do_not_blur_the_others(heavy, ratio):
    weight = np.where(np.arange(120) < heavy, ratio, 1)
    targets = truth + noise / np.sqrt(weight)
    result = kx.tune(MODEL, x, targets, weight)
    assert result.converged and error(result.model, targets, truth, weight) < 1.1 * BEST
    assert_allclose(np.sqrt(result.model.lam), noise.std(), rtol=0.2)


@pytest.mark.parametrize("seed", range(10))
def test_leave_one_out_converges_where_l_bfgs_gains_no_more(x64, seed):
    X, targets, _ = problems.table(100, seed)
    model, objective = kx.Ridge(1.0 * kx.Matern([1.0, 1.0, 1.0]), mean="constant"), kx.LeaveOneOut()
    result = kx.tune(model, X, targets[:, seed % 2], objective=objective)

    def nats(logs):
        candidate = kx.Ridge(kx.Matern(np.exp(logs[:3])), np.exp(logs[3]), "constant")
        return 50 * np.log(objective(candidate, X, targets[:, seed % 2]))

    amplitude, shape = result.model.kernel.factors
    start = np.log([*shape.lengthscale, result.model.lam / amplitude.value])
    bounds = [(-10, 50)] * 3 + [(min(start[3], np.log(1e-9)), 10)]
    assert result.converged and minimize(nats, start, method="L-BFGS-B", bounds=bounds).fun > nats(start) - 0.2


def test_a_holdout_has_one_floor_by_either_solver():
    objective = kx.Holdout(x[90:], truth[90:])
    models = (kx.Ridge(1.0 * kx.RBF(), solver=solver) for solver in (kx.Auto(), kx.Cholesky()))
    default, direct = (kx.tune(model, x[:90], truth[:90], objective=objective) for model in models)
    assert default.converged and default.model.lam == direct.model.lam > 1e-11 * default.model.kernel.diag([0.0])


def test_a_holdout_is_exact_where_a_fit_would_iterate(x64, monkeypatch):
    monkeypatch.setattr(kx.ConjugateGradient, "within", lambda *_: kx.ConjugateGradient(max_iterations=1))
    assert planner.Auto().plan(MODEL.plan(Data.checked(x, y, None)[0], "fit")[1], "fit")[0].iterates
    residual = oracles.held_out(MODEL, x[:90], y[:90], None, x[90:], y[90:], None)[0]
    assert_allclose(kx.Holdout(x[90:], y[90:])(MODEL, x[:90], y[:90]), np.mean(residual**2), rtol=1e-12)


def test_a_holdout_keeps_its_own_rows():
    held = x[90:].copy()
    objective = kx.Holdout(held, y[90:])
    before, held[:] = objective(MODEL, x[:90], y[:90]), 0
    assert objective(MODEL, x[:90], y[:90]) == before


@pytest.mark.parametrize("options", [{"frozen": "*.weight"}, {"bounds": {"*.weight": (0.01, 0.01)}}], ids=str)
def test_a_mixtures_weight_is_held_past_max_rows(options):
    model = kx.tune(kx.Ridge(kx.SpectralMixture(weight=[0.01])), x, y, max_rows=40, **options).model
    assert_allclose(model.kernel.weight * model.scale, 0.01)


def test_a_splitter_of_all_the_rows_works_past_max_rows():
    result = kx.tune(MODEL, x, y, objective=kx.KFold(PredefinedSplit(np.arange(120) % 6)), max_rows=50)
    assert error(result.model, y, truth) < 1.5 * BEST


@pytest.mark.parametrize("objective", [kx.MarginalLikelihood(), kx.LeaveOneOut(), kx.KFold()], ids=str)
def test_copied_rows_do_not_drive_the_noise_to_zero(objective):
    rows = np.r_[:120, :60]
    result = kx.tune(kx.Ridge(1.0 * kx.Matern(nu=1.5)), x[rows], y[rows], objective=objective)
    assert "merged" in result.loss_name and error(result.model, y[rows], truth[rows], inputs=x[rows]) < 1.3 * BEST
    assert 0.08 < np.sqrt(result.model.lam * result.model.scale) < 0.15


def test_ties_of_a_rounded_y_are_not_copies():
    result = kx.tune(MODEL, np.round(x), np.round(np.sin(np.round(x)) + 5 * noise))
    assert result.loss_name == "MarginalLikelihood" and 0.45 < np.sqrt(result.model.lam) < 0.7


def test_ties_of_a_binary_y_are_not_copies():
    inputs = rng.integers(200, size=300)
    result = kx.tune(kx.Ridge(1.0 * kx.RBF(), mean="constant"), inputs, rng.random(300) < 0.1 + 0.8 * (inputs > 100))
    assert result.loss_name == "MarginalLikelihood" and 0.06 < result.model.lam < 0.13


def test_float32_finds_noise_below_its_own_rounding():
    model = kx.tune(kx.Ridge(1.0 * kx.RBF(), dtype=np.float32), x, truth + noise / 100).model
    assert model.dtype == np.float32
    assert_allclose(np.sqrt(model.lam), noise.std() / 100, rtol=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_one_heavy_row_is_not_the_whole_validation_score(seed):
    rng = np.random.default_rng(seed)
    x, grid = rng.uniform(-3, 3, 120), np.linspace(-2.5, 2.5, 100)
    y, weight = np.sin(2 * x) + 0.1 * rng.normal(size=120) * (np.arange(120) > 0), np.r_[1e12, np.ones(119)]
    model = kx.tune(kx.Ridge(1.0 * kx.RBF()), x, y, weight, objective=kx.LeaveOneOut()).model
    assert np.std(model.fit(x, y, weight).predict(grid) - np.sin(2 * grid)) < 0.045

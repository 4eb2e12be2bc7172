"""Nystrom against the exact model, and against dense algebra on Q."""

import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernax as kx
from kernax.linalg.tiles import padded_size
from kernax.parameters import replace
from kernax.solvers.features import iteration
from kernax.solvers.features.centers import draw_rows
from kernax.solvers.rows import Data
from tests import oracles, problems

X, Y, WEIGHT = problems.table()
Z, Y_Z, _ = problems.table(9, seed=1)
CENTERS = problems.table(12, seed=2)[0]
MODEL = problems.table_model(solver=kx.Nystrom(CENTERS), mean="constant")


class Projected:
    """The kernel Q, for the oracles."""

    def __init__(self, model):
        self.kernel, self.centers = model.kernel, model.solver.centers

    def oracle(self, X, Z):
        left, right, middle = (oracles.gram(self.kernel, rows, self.centers) for rows in (X, Z, self.centers))
        return left @ np.linalg.solve(middle, right.T)


def projected(model):
    return replace(model, kernel=Projected(model))


def left_out(model, rows):
    return oracles.gram(model.kernel, rows) - Projected(model).oracle(rows, rows)


def bound(model):
    trace = WEIGHT @ np.diag(left_out(model, X))
    return oracles.likelihood(projected(model), X, Y, WEIGHT) + Y.shape[1] * trace / 2 / model.lam


def leave_one_out(model):
    residual, variance, weight = oracles.refits(projected(model), X, Y, WEIGHT, np.arange(len(X)))
    return oracles.score("log_density", model, residual, variance + np.diag(left_out(model, X[WEIGHT > 0])), weight)


def holdout(model):
    residual, variance, weight = oracles.held_out(projected(model), X, Y, WEIGHT, Z, Y_Z, None)
    return oracles.score("log_density", model, residual, variance + np.diag(left_out(model, Z)), weight)


def test_fit_is_that_of_q_with_the_variance_it_leaves_out():
    fit, expected = MODEL.fit(X, Y, WEIGHT), oracles.posterior(projected(MODEL), X, Y, Z, WEIGHT)
    covariance = expected.covariance + left_out(MODEL, Z)
    assert_allclose(fit.predict(Z), expected.mean, atol=1e-8)
    assert_allclose(fit.covariance(Z), covariance[..., None] * MODEL.scale, atol=1e-8)
    assert_allclose(fit.variance(Z), np.diag(covariance)[:, None] * MODEL.scale, rtol=1e-7)
    assert_array_equal(replace(fit, cache=None).variance(Z), fit.variance(Z))
    assert np.ptp(fit.predict(Z) - oracles.gram(MODEL.kernel, Z, CENTERS) @ fit.coef, axis=0).max() < 1e-10
    assert fit.report.residual < 1e-10


def test_more_centres_than_rows_give_the_exact_model():
    model = replace(MODEL, solver=kx.Nystrom(100))
    fit, expected = model.fit(X[:12], Y[:12]), oracles.posterior(model, X[:12], Y[:12], Z)
    assert_allclose(fit.predict(Z), expected.mean, atol=1e-8)
    assert_allclose(fit.variance(Z), np.diag(expected.covariance)[:, None] * MODEL.scale, rtol=1e-7)
    assert_allclose(fit.coef, expected.coef, atol=1e-7)


def test_hundreds_of_crowded_centres_give_the_exact_model():
    (x, y), z = problems.curve(520, noise=1e-3), np.linspace(-3, 3, 9)
    model = kx.Ridge(kx.RBF(), lam=1e-6, solver=kx.Nystrom(x))
    assert_allclose(model.fit(x, y).predict(z), oracles.posterior(model, x, y, z).mean[:, 0], atol=1e-6)


@pytest.mark.parametrize("lam", [0.05, 0.0])
def test_repeated_centres_change_nothing(lam):
    fit = replace(MODEL, lam=np.array(lam), solver=kx.Nystrom(np.tile(CENTERS[:4], (3, 1)))).fit(X, Y, WEIGHT)
    distinct = projected(replace(MODEL, lam=max(lam, 1e-7), solver=kx.Nystrom(CENTERS[:4])))
    assert_allclose(fit.predict(Z), oracles.posterior(distinct, X, Y, Z, WEIGHT).mean, atol=1e-5)
    assert fit.report.rank == 4 + 1
    assert (fit.report.jitter > 0) == ("added to λ" in fit.report.note) == (lam == 0)


@pytest.mark.parametrize(
    ("objective", "oracle"),
    [
        (kx.MarginalLikelihood(), bound),
        (kx.LeaveOneOut("log_density"), leave_one_out),
        (kx.Holdout(Z, Y_Z, score="log_density"), holdout),
    ],
    ids=["bound", "leave_one_out", "holdout"],
)
def test_objectives_and_their_gradients_to_the_centres(x64, objective, oracle):
    value, gradient = jax.jit(jax.value_and_grad(lambda model: objective(model, X, Y, WEIGHT)))(MODEL)
    assert_allclose(value, oracle(MODEL), rtol=1e-8)
    assert gradient.solver.centers.shape == CENTERS.shape
    oracles.assert_gradient(gradient, oracle, MODEL, rtol=1e-5)


def test_gcv_counts_only_leverage():
    assert_allclose(kx.GCV()(MODEL, X, Y, WEIGHT), oracles.gcv(projected(MODEL), X, Y, WEIGHT), rtol=1e-8)


def test_drawn_centres_ignore_rows_of_weight_zero():
    weight = np.random.default_rng(0).random(200_000).round()
    used, rows = np.flatnonzero(weight), np.zeros((len(weight), 1))
    index = draw_rows(Data.checked(rows, rows, weight)[0], 50)
    assert len(set(index)) == 50
    assert_array_equal(index, used[draw_rows(Data.checked(rows[used], rows[used], None)[0], 50)])
    assert_array_equal(index, jax.jit(lambda weight: draw_rows(Data.checked(rows, rows, weight)[0], 50))(weight))


def test_float32_with_x64_off():
    model = replace(MODEL, dtype=np.dtype(np.float32))
    means = jax.jit(lambda model: model.fit(X, Y, WEIGHT).predict(Z))(model)
    assert means.dtype == np.float32
    assert_allclose(means, MODEL.fit(X, Y, WEIGHT).predict(Z), atol=5e-3)


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    """600,000 rows in read-only memory maps."""
    folder = tmp_path_factory.mktemp("rows")
    for name, array in zip("Xy", problems.table(600_000), strict=False):
        np.save(folder / f"{name}.npy", array)
    return tuple(np.load(folder / f"{name}.npy", mmap_mode="r") for name in "Xy")


def test_memory_maps_are_neither_copied_nor_kept(mapped):
    inputs, y = mapped
    MODEL.fit(inputs[:20_000], y[:20_000])
    tracemalloc.start()
    fit = MODEL.fit(inputs, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < inputs.nbytes / 2
    assert sum(np.size(leaf) for leaf in jax.tree.leaves(fit)) < 1000

    design = np.column_stack([oracles.gram(MODEL.kernel, inputs, CENTERS), np.ones(len(y))])
    penalty = np.pad(MODEL.lam * oracles.gram(MODEL.kernel, CENTERS), (0, 1))
    assert_allclose(fit.coef, np.linalg.solve(design.T @ design + penalty, design.T @ y)[:-1], rtol=1e-7)


@pytest.mark.parametrize("passes", [100, 16])
def test_without_variances_it_iterates_or_falls_back(mapped, monkeypatch, passes):
    inputs, y = (array[:20_000] for array in mapped)
    monkeypatch.setattr(iteration, "_affordable_passes", lambda *_: passes)
    if passes == 16:
        monkeypatch.setattr(iteration, "_TOLERANCE", 0.0)
    fit = replace(MODEL, solver=kx.Nystrom(CENTERS, variances=False)).fit(inputs, y)
    exact = MODEL.fit(inputs, y).predict(inputs)
    error = np.linalg.norm(fit.predict(inputs) - exact, axis=0) / np.linalg.norm(y - exact, axis=0)
    assert (fit.report.iterations > 0) == (passes == 100)
    assert error.max() < (5e-3 if passes == 100 else 1e-9)
    with pytest.raises(ValueError, match="variances=False"):
        fit.variance(Z)


def test_a_fit_that_keeps_its_rows_builds_its_variances_on_demand(monkeypatch, tmp_path):
    model, (inputs, y, weight) = MODEL, problems.table(60)
    expected = model.fit(inputs, y, weight)
    monkeypatch.setattr(iteration, "_affordable_passes", lambda *_: 100)
    # Padding counts among the rows that a fit would keep.
    monkeypatch.setattr("kernax.solvers.nystrom._MOST_KEPT", padded_size(60) / 16)
    assert model.fit(*problems.table(3 * padded_size(60))).report.iterations == 0
    fit = model.fit(inputs, y, weight)
    assert fit.report.iterations > 0 and fit.cache is None
    kx.save(fit, tmp_path / "fit")
    inputs[:], weight[:] = 0, 1
    assert_allclose(fit.predict(Z), expected.predict(Z), atol=1e-3)
    with jax.enable_x64(True):
        assert_allclose(jax.jit(kx.Fit.variance)(fit, Z), expected.variance(Z), rtol=1e-9)
    for kept in (fit, kx.load(tmp_path / "fit")):
        assert_allclose(kept.covariance(Z), expected.covariance(Z), atol=1e-12)


def test_refusals():
    for centers in (0, -3, 2.5, True, None, "ten"):
        with pytest.raises(ValueError, match="centers"):
            kx.Nystrom(centers)
    with pytest.raises(ValueError, match="centers contains NaN at row 1"):
        kx.Nystrom([0.0, np.nan])
    with pytest.raises(ValueError, match="centers has 3 columns, but X has 2"):
        kx.Ridge(kx.RBF(), solver=MODEL.solver).fit(X[:, :2], Y)
    with pytest.raises(kx.TooLargeError, match="fewer centres"):
        kx.Ridge(kx.RBF(), solver=kx.Nystrom(10**6)).fit(np.zeros(10**6), np.zeros(10**6))

"""The kernels of drift, cycles, growth and change, against their formulas."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import kernax as kx
from kernax.kernels import Cycle, Growth, Shifted
from kernax.kernels.lags import Lags
from kernax.linalg.slopes import row_gradients
from kernax.testing import check_kernel

X, Z = np.random.default_rng(0).uniform(0, 6, (2, 25, 1))

KERNELS = [
    2.0 * kx.RandomWalk(1.0),
    kx.Changepoint(2.0 * kx.RBF(0.7), kx.Periodic(1.0, 2.0), 2.5, 0.4),
    kx.Changepoint(0.5, kx.Changepoint(1.0, 3.0, 4.0, 0.2), 1.0, 1.0),
    Cycle(0.6, 1.7),
    Cycle(800.0, 1.7) * Growth(2.5, (1.0, 5.0)),
    Shifted(kx.Linear(0.5), 3.0),
]


@pytest.mark.usefixtures("either_engine")
def test_the_values_are_the_formulas():
    assert_allclose(kx.RandomWalk(-1.0)(X, Z), np.minimum(X, Z.T) + 1)
    assert_allclose(kx.RandomWalk(3.0)([1.0, 2.0, 5.0]), [[2, 1, 0], [1, 1, 0], [0, 0, 2]])
    x, z = expit((X - 2.5) / 0.4), expit((Z.T - 2.5) / 0.4)
    expected = (1 - x) * (1 - z) * np.exp(-((X - Z.T) ** 2) / 2) + x * z * X * Z.T
    assert_allclose(kx.Changepoint(kx.RBF(), kx.Linear(), 2.5, 0.4)(X, Z), expected)
    level = kx.Periodic(0.6, 1.7)([0.0], np.arange(500) * 1.7 / 500).mean()
    assert_allclose(Cycle(0.6, 1.7)(X, Z), (kx.Periodic(0.6, 1.7)(X, Z) - level) / (1 - level), atol=1e-12)
    assert_allclose(Cycle(1e7, 1.7)(X, Z), np.cos(2 * np.pi * (X - Z.T) / 1.7), atol=1e-12)
    assert_allclose(Growth(3.0, (0.0, 4.0))(X, Z), (0.5 + X / 4) * (0.5 + Z.T / 4))


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_each_is_a_kernel_whose_closed_form_slopes_are_jaxs(kernel, x64, broadcasting):
    check_kernel(kernel, X)
    matrix, v = np.random.default_rng(1).normal(size=(25, 25)), np.linspace(1, 2, 25)
    tile = kernel.linearised(X, Z, float)
    assert_allclose(tile.values, kernel(X, Z), atol=1e-12)
    found = np.hstack([slope.sums(slope.weight * matrix, v, False) for slope in tile.slopes])
    assert_allclose(found, jax.jit(row_gradients)(kernel, X, Z, matrix * v), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("origin", "unit"), [(0.0, 1.0), (1.7e9, 3600.0), (0.0, 1e-7)])
@pytest.mark.parametrize("seed", range(2))
def test_tune_finds_a_change_in_any_units(origin, unit, seed):
    rng, t = np.random.default_rng(seed), np.arange(150.0)
    y = np.where(t > 95.5, 2 * np.sin(t / 2), np.sin(t / 20)) + 0.1 * rng.normal(size=150)
    kernel = kx.Changepoint(1.0 * kx.RBF(), 1.0 * kx.RBF(), column=1)
    table = np.column_stack([np.zeros(150), origin + unit * t])
    tuned = kx.tune(kx.Ridge(kernel), table, y).model
    assert abs((tuned.kernel.location - origin) / unit - 95.5) < 4 and 0.07 < tuned.lam**0.5 < 0.14


def test_a_random_walk_learns_its_step_and_forecasts_its_last_level():
    y = 100 + np.cumsum(0.5 * np.random.default_rng(0).normal(size=300))
    years = 1700.0 + np.arange(300)
    fit = kx.tune(kx.Ridge(1.0 * kx.RandomWalk(), mean="constant"), years, y).model.fit(years, y)
    assert_allclose(fit.predict([2099.0]), y[-1], atol=0.1)
    assert_allclose(fit.variance([2099.0]), 0.25 * 100, rtol=0.2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Cycle()(np.zeros((2, 2))), "takes one column"),
        (lambda: kx.Changepoint(1, 1, column=2)(np.zeros((2, 2))), "column 2 is out of range"),
        (lambda: kx.Changepoint(1, 1, column="date"), "must be a position"),
        (lambda: kx.Changepoint(1, 1, width=0.0), "width must be finite and positive"),
        (lambda: kx.RandomWalk(np.nan), "origin must be finite"),
        (lambda: Growth(span=(1.0, 1.0)), "span must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_sum_on_a_grid_is_computed_from_its_lags_to_the_same_result(mirrored, monkeypatch):
    rng = np.random.default_rng(0)
    x, z = (50 + rng.integers(start, start + 300, (rows, 1)) / 12 for start, rows in ((0, 110), (200, 90)))
    kernel = (
        2.0 * kx.RBF(3.0)
        + KERNELS[1]
        + 0.5
        + 3.0 * Cycle(0.7, 1.1) * kx.Matern(9.0, 0.5)
        + kx.RandomWalk()
        + kx.Periodic()
    )
    matrix, v = rng.normal(size=(90, 110) if mirrored else (110, 90)), rng.normal(size=110 if mirrored else 90)

    def computed():
        tile = kernel.linearised(x, z, float)
        sums = [own(matrix * (weight.T if mirrored else weight), v, mirrored) for weight, own in tile.slopes]
        return tile.values, kernel.block(x, z, float), np.hstack(sums)

    assert Lags.of(x, z) and not Lags.of(x + 1e-8 * rng.normal(size=x.shape), z)
    quick = computed()
    monkeypatch.setattr(Lags, "of", lambda X, Z: None)
    for found, expected in zip(quick, computed(), strict=True):
        assert_allclose(found, expected, rtol=1e-8, atol=1e-8)

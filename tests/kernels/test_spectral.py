"""SpectralMixture against its formula, and its starts against known spectra."""

import numpy as np
import pytest

import kernax as kx
from kernax.kernels.guess import Guess


@pytest.mark.parametrize("shape", [(2,), (2, 6)])
def test_matches_the_formula_far_from_the_origin(shape):
    rng = np.random.default_rng(0)
    weight, frequency, lengthscale = [0.5, 2.0], rng.uniform(0, 1, shape), rng.uniform(1, 3, shape)
    X, Z = 1.7e9 + rng.normal(size=(2, 9, 6))
    tau = (X[:, None] - Z)[:, :, None]
    waves = np.exp(-0.5 * (tau / lengthscale.reshape(2, -1)) ** 2) * np.cos(2 * np.pi * frequency.reshape(2, -1) * tau)
    kernel = kx.SpectralMixture(weight=weight, frequency=frequency, lengthscale=lengthscale)
    np.testing.assert_allclose(kernel(X, Z), waves.prod(axis=3) @ weight, atol=1e-12)


def test_starts_from_the_trend_and_the_peaks_not_their_side_lobes():
    x = np.random.default_rng(0).uniform(0, 5000, 400)
    y = 3 * np.sin(2 * np.pi * x / 310) + 0.3 * np.cos(2 * np.pi * x / 73) + x / 1000
    kernel, size = kx.SpectralMixture(3).start(Guess(x[:, None], y - y.mean(), y.var(), None))
    np.testing.assert_allclose(kernel.frequency, [1 / 310, 0, 1 / 73], atol=0.2 / 5000)
    np.testing.assert_allclose(kernel.weight, [4.5, 25 / 12, 0.045], rtol=0.3)
    assert size == pytest.approx(kernel.weight.sum())


def test_starts_each_wave_along_its_own_column_and_leaves_a_zero_frequency():
    X = np.random.default_rng(0).uniform(0, 10, (500, 2))
    y = 2 * np.sin(2 * np.pi * 0.7 * X[:, 1]) + np.sin(2 * np.pi * 1.5 * X[:, 0])
    kernel, _ = kx.SpectralMixture(frequency=[[0, 1], [1, 1]]).start(Guess(X, y, y.var(), None))
    np.testing.assert_allclose(kernel.frequency, [[0, 0.7], [1.5, 0]], atol=0.02)
    assert kernel.frequency[0, 0] == 0 < kernel.frequency[1, 1]


def test_starts_from_a_product_of_waves_that_no_single_column_shows():
    X = np.random.default_rng(0).uniform(0, 10, (500, 3))
    y = np.sin(2 * np.pi * 0.4 * X[:, 0]) * np.cos(2 * np.pi * 0.9 * X[:, 2])
    kernel, _ = kx.SpectralMixture(1, columns=3).start(Guess(X, y, y.var(), None))
    np.testing.assert_allclose(kernel.frequency, [[0.4, 0, 0.9]], atol=0.02)


@pytest.mark.parametrize("rows", [1, 3, 30])
def test_starts_from_constant_data(rows):
    kernel, _ = kx.SpectralMixture(2, columns=2).start(Guess(np.ones((rows, 2)), np.zeros(rows), 1.0, None))
    assert all(np.all(value > 0) for value in (kernel.weight, kernel.frequency, kernel.lengthscale))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"components": 0}, "components must be a positive integer"),
        ({"weight": [1.0], "frequency": [1.0, 2.0]}, "with 1 components"),
        ({"frequency": [-1.0]}, "frequency must be finite and non-negative"),
        ({"columns": 3}, "its inputs have 2 columns"),
    ],
)
def test_refuses_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        kx.SpectralMixture(**arguments)(np.zeros((2, 2)))

import jax
import numpy as np
import pytest
import scipy.linalg

import kernax as kx
from kernax.linalg.conjugate_gradient import log_quadrature
from kernax.linalg.neighbours import nearest_earlier
from kernax.linalg.preconditioner import precondition
from kernax.linalg.system import System
from kernax.linalg.tile_cache import cached, deal_tiles, product_rows, product_tile_size
from kernax.linalg.tiles import tile_size
from tests import oracles, problems

pytestmark = pytest.mark.usefixtures("broadcasting")

X, _, weight = problems.table(256)
system = System(kx.Matern(0.7), np.array(0.05), X, np.sqrt(weight))
B = oracles.gram(system.kernel, X) * np.sqrt(np.outer(weight, weight)) + np.diag(np.where(weight > 0, 0.05, 1))


@pytest.mark.parametrize(
    ("kept", "dtype", "error"), [(0, "float64", 1e-12), (2, "float32", 1e-4), (3, "float64", 1e-12)]
)
def test_products_agree_however_many_tiles_are_kept(x64, kept, dtype, error):
    kept, size = min(kept, deal_tiles(256, None).shape[1]), product_tile_size(256)
    matrix, V = cached(system, None, dtype, kept * size**2 * np.dtype(dtype).itemsize), X * [1e-60, 1, 1e60]
    assert len(matrix.tiles) == kept
    product = jax.jit(lambda matrix: matrix.matvec(V))(matrix)
    np.testing.assert_allclose(np.asarray(product) / [1e-60, 1, 1e60], B @ X, atol=error)


def test_padding_suits_every_tile_loop():
    for rows in np.random.default_rng(0).integers(1, 20_000, 2000):
        padded = product_rows(rows)
        assert padded >= rows and padded == product_rows(padded)
        assert padded % tile_size(padded) == padded % product_tile_size(padded) == 0


def test_neighbours_are_earlier_distinct_and_start_with_the_best(x64):
    members = np.asarray(jax.jit(nearest_earlier)(system))
    correlation = np.tril(B / np.sqrt(np.diag(B)), -1)
    for row in np.flatnonzero(correlation.any(axis=1)):
        others = members[row][members[row] != row]
        assert members[row, -1] == row and others.max() < row and len(set(others)) == len(others)
        assert correlation[row, others[0]] == pytest.approx(correlation[row].max(), rel=1e-4)


def test_the_preconditioner_its_determinant_and_its_probes_describe_one_matrix(x64):
    @jax.jit
    def parts(system):
        preconditioner = precondition(system, 64)
        return (
            preconditioner.solve(jax.numpy.eye(256)),
            preconditioner.logdet(),
            preconditioner.probes(system.active, 4000),
        )

    inverse, logdet, probes = map(np.asarray, parts(system))
    assert logdet == pytest.approx(-np.linalg.slogdet(inverse)[1])
    whitened = np.linalg.cholesky(inverse).T @ probes
    np.testing.assert_allclose(whitened @ whitened.T / 4000, np.diag(weight > 0), atol=0.1)
    assert np.linalg.cond(inverse @ B) < np.linalg.cond(B) / 3


def test_quadrature_gives_the_matrix_logarithm(x64):
    residual = X[:, 0] / np.linalg.norm(X[:, 0])
    expected, direction, coefficients = residual @ scipy.linalg.logm(B) @ residual, 0, np.zeros((100, 2, 1))
    previous = np.inf
    for step in range(80):
        energy = residual @ residual
        direction = residual + energy / previous * direction
        length = energy / (direction @ B @ direction)
        coefficients[step, :, 0] = length, energy / previous
        residual, previous = residual - length * B @ direction, energy
    assert jax.jit(log_quadrature)(coefficients)[0] == pytest.approx(expected, abs=1e-6)

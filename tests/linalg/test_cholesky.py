from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import kernax as kx
from kernax.linalg import cholesky, tiles
from tests import oracles

pytestmark = pytest.mark.usefixtures("x64")


@partial(jax.jit, static_argnums=(3, 4))
def factor_and_use(matrix, columns, count, size, branch):
    """The pivots, the solution and the inverse, with the diagonal tiles factored as on the platform `branch`."""

    def tile(i, j):
        return lax.dynamic_slice(matrix, (i * size, j * size), (size, size))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lax, "platform_dependent", lambda *operands, **branches: branches[branch](*operands))
        factor, pivots = cholesky.factorise(tile, len(matrix) // size, count, size, matrix.dtype)
    solved = cholesky.solve_upper(factor, count, cholesky.solve_lower(factor, count, columns))
    return pivots, solved, tiles.dense(cholesky.invert(factor, count)[0], len(matrix), size, matrix.dtype)


def system(rows, lam):
    x = np.linspace(0, 10, rows)
    return oracles.gram(kx.RBF(), x) + lam * np.eye(rows), np.column_stack([np.sin(x), np.cos(x)])


@pytest.fixture(params=[(64, "cpu"), (192, "cpu"), (64, "default")], ids=str)
def layout(request):
    return request.param


@pytest.mark.parametrize("count", [1, 3, 4])
def test_the_first_tiles_match_numpy(layout, count):
    matrix, columns = system(4 * layout[0], 0.1)
    pivots, solved, inverse = map(np.asarray, factor_and_use(matrix, columns, count, *layout))
    used = slice(count * layout[0])
    assert_allclose(pivots[used], np.diag(np.linalg.cholesky(matrix))[used], rtol=1e-12)
    assert np.all(pivots[used.stop :] == 1)
    assert_allclose(solved[used], np.linalg.solve(matrix[used, used], columns[used]), atol=1e-11)
    assert_allclose(inverse[used, used], np.linalg.inv(matrix[used, used]), atol=1e-11)


@pytest.mark.parametrize("lam", [1e-6, 1e-10, 1e-12])
def test_an_ill_conditioned_solve_is_about_as_good_as_lapacks(layout, lam):
    matrix, columns = system(4 * layout[0], lam)
    solved = np.asarray(factor_and_use(matrix, columns, 4, *layout)[1])
    backward_error = np.linalg.norm(matrix @ solved - columns) / (np.linalg.norm(matrix) * np.linalg.norm(solved))
    assert backward_error < 1e-13


def test_an_indefinite_matrix_gives_nan_pivots(layout):
    matrix, columns = system(4 * layout[0], 0.1)
    matrix[100, 100] = -1
    assert jnp.isnan(factor_and_use(matrix, columns, 4, *layout)[0][-1])

"""The Laplacian kernel on a table of numbers and categories."""

from typing import ClassVar

import equinox as eqx
import numpy as np
from jax.typing import DTypeLike
from scipy.spatial.distance import cdist

from kernax.arrays import Array, transforming, xp
from kernax.estimators.codes import mismatches
from kernax.kernels import Kernel
from kernax.kernels.distance import column_sum
from kernax.linalg.slopes import Slope, Tile
from kernax.parameters import Declared, fixed, positive

# Two categories lie about as far apart as two standardised numbers do.
_CATEGORY_GAP = 1.5

# The host's time for the gaps along one column, where an RBF's is 1.
_COLUMN_COST = 0.1


class TableLaplacian(Kernel):
    """exp(−Σ_c weights[c] · |x_c − z_c| / lengthscale): the chance that a random tree leaves two rows in one leaf.

    Like a forest, it follows steps along single columns, and stays within the values that it has seen.

    Attributes:
        categorical: The positions of the columns that hold codes.
    """

    categorical: tuple[int, ...] = eqx.field(static=True)
    weights: Declared = fixed(1.0)
    lengthscale: Declared = positive(1.0)

    closed_form: ClassVar[bool] = True

    def _distance(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        codes, weights = np.array(self.categorical, int), (self.weights / self.lengthscale).astype(X.dtype)
        total = mismatches(X[:, codes], Z[:, codes], _CATEGORY_GAP * weights[codes], dtype) if len(codes) else 0
        if not len(numbers := np.delete(np.arange(len(weights)), codes)):
            return xp.asarray(total)
        x, z, weights = X[:, numbers], Z[:, numbers], weights[numbers]
        if transforming():
            return total + column_sum(1, x, z, weights, dtype)
        return total + cdist(x * weights, z * weights, "cityblock").astype(dtype, copy=False)

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return xp.exp(-self._distance(X, Z, dtype))

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return xp.ones(len(X), dtype)

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        values = np.exp(-(distance := self._distance(X, Z, dtype)))
        return Tile(values, [Slope(values * distance / self.lengthscale.item())])

    def host_cost(self, columns: int) -> float:
        return 1 + min(columns, 100) * _COLUMN_COST

    def column_sharpness(self, columns: int) -> tuple[float, np.ndarray]:
        return 1.0, np.asarray(self.weights / self.lengthscale) ** 2

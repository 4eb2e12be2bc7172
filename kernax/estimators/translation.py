"""scikit-learn's kernels as kernax's, where the formula is identical."""

from typing import Any

import numpy as np
from sklearn.gaussian_process import kernels as gp

from kernax.kernels import RBF, Constant, Kernel, Laplacian, Linear, Matern, Periodic, Polynomial, RationalQuadratic


def translate_name(name: str, gamma: float, degree: float, coef0: float) -> Kernel | None:
    """The kernel that `pairwise_kernels` computes under this name, or None."""
    if name == "linear":
        return Linear()
    if not 0 < gamma < np.inf:
        return None
    if name == "rbf":
        return RBF((2 * gamma) ** -0.5)
    if name == "laplacian":
        return Laplacian(1 / gamma)
    if name in ("poly", "polynomial") and _positive_integer(degree) and coef0 >= 0:
        return Polynomial(int(degree), gamma, coef0)
    return None


def translate_object(kernel: Any, columns: int) -> Kernel | None:
    """A `sklearn.gaussian_process.kernels` object on inputs with this many columns, or None."""
    # A subclass may compute anything, so types are compared exactly.
    kind = type(kernel)
    if kind in (gp.Sum, gp.Product):
        left, right = translate_object(kernel.k1, columns), translate_object(kernel.k2, columns)
        if left is None or right is None:
            return None
        return left + right if kind is gp.Sum else left * right
    if kind is gp.Exponentiation and _positive_integer(kernel.exponent):
        base = translate_object(kernel.kernel, columns)
        return None if base is None else base ** int(kernel.exponent)
    if kind is gp.ConstantKernel and kernel.constant_value >= 0:
        return Constant(kernel.constant_value)
    if kind is gp.DotProduct:
        return Linear(kernel.sigma_0**2)
    if kind is gp.RBF or (kind is gp.Matern and kernel.nu == np.inf):
        return RBF(np.squeeze(kernel.length_scale))
    if kind is gp.Matern and kernel.nu in (0.5, 1.5, 2.5):
        return Matern(np.squeeze(kernel.length_scale), kernel.nu)
    if kind is gp.RationalQuadratic and np.ndim(kernel.length_scale) == 0:
        return RationalQuadratic(kernel.length_scale, kernel.alpha)
    # With more columns, scikit-learn takes the sine of the Euclidean distance.
    if kind is gp.ExpSineSquared and columns == 1:
        return Periodic(kernel.length_scale, kernel.periodicity)
    return None


def _positive_integer(value: float) -> bool:
    return value >= 1 and float(value).is_integer()

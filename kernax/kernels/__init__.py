"""Kernels: k(x, z), and a fast block of it."""

from kernax.kernels.algebra import Constant, Power, Product, Sum
from kernax.kernels.base import Kernel
from kernax.kernels.compiled import Compiled
from kernax.kernels.correlated import Correlated
from kernax.kernels.dot_product import Linear, Polynomial
from kernax.kernels.input_maps import After, OnColumns
from kernax.kernels.pinned import PinnedAfter, PinnedOwn
from kernax.kernels.precomputed import Precomputed
from kernax.kernels.series import Changepoint, Cycle, Growth, RandomWalk, Shifted
from kernax.kernels.spectral import SpectralMixture
from kernax.kernels.stationary import RBF, Laplacian, Matern, Periodic, Radial, RationalQuadratic

__all__ = [
    "RBF",
    "After",
    "Changepoint",
    "Compiled",
    "Constant",
    "Correlated",
    "Cycle",
    "Growth",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "OnColumns",
    "Periodic",
    "PinnedAfter",
    "PinnedOwn",
    "Polynomial",
    "Power",
    "Precomputed",
    "Product",
    "Radial",
    "RandomWalk",
    "RationalQuadratic",
    "Shifted",
    "SpectralMixture",
    "Sum",
]

"""The distribution of a new observation from its log density alone, as weighted points."""

from collections.abc import Callable

import numpy as np

from kernax.arrays import Array, concrete, special, stop_gradient, xp
from kernax.likelihoods.quadrature import Latent, normal_nodes

Density = Callable[[Array, Array], Array]

_LIMITS = {"real": (-np.inf, np.inf), "positive": (0, np.inf), "counts": (0, np.inf), "unit": (0, 1), "binary": (0, 1)}

# Nodes in f, cells in y, and the rounds in which so many points close in on the density's peak.
_NODES, _CELLS, _ROUNDS, _POINTS = 65, 256, 7, 33


def require_inside(support: str, y: np.ndarray, name: str) -> None:
    """Refuse observations that the likelihood cannot give."""
    if support not in _LIMITS:
        raise ValueError(f"{name}: support must be one of {list(_LIMITS)}, got {support!r}.")
    (low, high), is_open = _LIMITS[support], support in ("positive", "unit")
    if (outside := (y < low) | (y > high) | (is_open & ((y == low) | (y == high)))).any():
        limits = f"({low}, {high})" if is_open else f"[{low}, {high}]"
        raise ValueError(f"{name} needs y in {limits}, but row {outside.argmax()} is {y[outside.argmax()]}.")


def _on_support(support: str, u: Array) -> tuple[Array, Array | float]:
    """The y for each real u, and log dy/du."""
    if support == "positive":
        return xp.exp(u), u
    if support == "unit":
        return special.expit(u), -xp.logaddexp(0, u) - xp.logaddexp(0, -u)
    return (xp.maximum(u, 0) if support == "counts" else u), 0.0


def _cells(density: Density, support: str, f: Array) -> tuple[Array, Array]:
    """Points y, and the mass of each given f (K, m, t), along a new first axis."""

    def along(values: np.ndarray) -> Array:
        return values.astype(f.dtype).reshape(-1, 1, 1, 1)

    def height(u: Array, f: Array = stop_gradient(f)) -> Array:
        y, stretch = _on_support(support, u)
        return xp.nan_to_num(xp.asarray(density(y, f)) + stretch, nan=-np.inf, neginf=-np.inf)

    if support == "binary":
        return (y := along(np.arange(2)) + 0 * f), xp.exp(height(y, f))
    peak, reach = xp.zeros_like(f), 6.0 if support in ("positive", "unit") else 40.0
    for _ in range(_ROUNDS):
        points = peak + along(np.linspace(-reach, reach, _POINTS))
        best = stop_gradient(height(xp.sinh(points)) - (support == "counts") * 1e9 * (points < 0)).argmax(axis=0)
        peak, reach = xp.take_along_axis(points, best[None], axis=0)[0], 2 * reach / (_POINTS - 1)
    peak = xp.sinh(peak)
    ladder = (1 + xp.abs(peak)) * along(4.0 ** np.arange(-12, 21))
    near = stop_gradient(xp.maximum(height(peak + ladder), height(peak - ladder) if support == "real" else -np.inf))
    width = xp.max(xp.where(near > stop_gradient(height(peak)) - 1, ladder, ladder[0]), axis=0)
    grid = peak + width * along(np.sinh(np.linspace(-8, 8, 2 * _CELLS + 1)))
    edges, u = grid[::2], grid[1::2]
    if support == "counts":
        edges = xp.maximum(xp.floor(edges), -1) + 0.5
        u = xp.floor((edges[1:] + edges[:-1]) / 2 + 0.25)
    mass = xp.exp(height(u, f)) * (edges[1:] - edges[:-1])
    return xp.where(mass > 0, _on_support(support, u)[0], 0), mass


def _points(density: Density, support: str, latent: Latent) -> tuple[Array, Array]:
    f, weight = normal_nodes(latent, _NODES)
    y, mass = _cells(density, support, f)
    total = xp.sum(mass * weight, axis=(0, 1))
    if (found := concrete(total)) is not None and not np.allclose(found, 1, atol=0.02):
        raise ValueError(
            f"The likelihood's density has a total of {found.flat[np.abs(found - 1).argmax()]:.3g}, not 1, over the "
            f"support {support!r}. Normalise it in y, or set the class's `support` to one of {list(_LIMITS)}."
        )
    return y, mass * weight / xp.where(xp.abs(total - 1) <= 0.02, total, np.nan)


def moments(density: Density, support: str, latent: Latent) -> tuple[Array, Array]:
    """The mean and the variance."""
    y, mass = _points(density, support, latent)
    mean = xp.sum(mass * y, axis=(0, 1))
    return mean, xp.sum((mass * (y - mean)) * (y - mean), axis=(0, 1))


def quantile(density: Density, support: str, latent: Latent, levels: Array) -> Array:
    """The quantiles (L, m, t) at `levels` (L, 1, 1)."""
    y, mass = (array.reshape(-1, *latent.mean.shape) for array in _points(density, support, latent))
    order = xp.argsort(y, axis=0)
    below = xp.cumsum(xp.take_along_axis(mass, order, axis=0), axis=0)
    index = xp.minimum(xp.sum(below < levels[:, None], axis=1), len(y) - 1)
    return xp.take_along_axis(xp.take_along_axis(y, order, axis=0), index, axis=0) + 0 * below[-1]

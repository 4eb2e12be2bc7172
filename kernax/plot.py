"""Pictures of kernels, fits, tuning runs and estimators.

Each function draws on `ax`, or on a new figure, and returns the axes. The `plot` extra installs matplotlib for them.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.stats import norm

from kernax.checks import as_inputs, as_targets
from kernax.kernels import Kernel
from kernax.linalg.sampling import draw_normal
from kernax.model import Fit
from kernax.objectives.path import LamPath
from kernax.precision import entry_point

__all__ = ["calibration", "fit", "history", "lam_path", "relevance", "samples"]

_CURVES = {
    "leave_one_out": "leave-one-out error",
    "gcv": "generalised cross-validation",
    "likelihood": "−log p(y)",
    "degrees_of_freedom": "degrees of freedom",
}

# Users' text is drawn as it is: a `$` starts no formula.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(figsize=(6.4, 3.6), layout="constrained")[1] if ax is None else ax


def _one_column(values: Any, name: str) -> np.ndarray:
    array = np.asarray(as_inputs(values, name), np.float64)
    if array.shape[1] != 1:
        raise ValueError(f"{name} must have one column to be plotted, but it has {array.shape[1]}.")
    return array[:, 0]


def _output(columns: Any, output: int) -> np.ndarray:
    columns = np.reshape(columns, (len(columns), -1))
    if not 0 <= output < columns.shape[1]:
        raise ValueError(f"output is {output}, but y has {columns.shape[1]} outputs.")
    return columns[:, output]


def fit(
    fitted: Fit,
    X: Any = None,
    y: Any = None,
    *,
    grid: Any = None,
    level: float | None = 0.95,
    noise: bool = False,
    output: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """A fit to one input column: its mean, its band and, if X (n,) and y are given, the data.

    Args:
        fitted: What `Ridge.fit` returned.
        grid: (m,), where to predict. By default, X's range and a tenth more on each side.
        level: The probability that the band covers. None draws no band.
        noise: Whether the band is for a new observation, rather than for the function.
        output: Which column of y to show.

    Example:
        >>> import kernax as kx
        >>> x, y = [0.0, 1.0, 2.0], [1.0, 3.0, 2.0]
        >>> ax = fit(kx.Ridge(kx.RBF(), lam=0.01).fit(x, y), x, y)
    """
    if not isinstance(fitted, Fit) or fitted.input_shape[1] != 1:
        raise ValueError("fitted must be the result of Ridge.fit on one input column.")
    if level is not None and not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, got {level}.")
    if X is None and (grid is None or y is not None):
        raise ValueError("Pass the data as X and y, or pass only grid, the points at which to predict.")
    x = np.empty(0) if X is None else _one_column(X, "X")
    targets = None if y is None else _output(as_targets(y, len(x)), output)
    if grid is None:
        margin = 0.1 * np.ptp(x) or 1.0
        grid = np.linspace(x.min() - margin, x.max() + margin, 500)
    grid = np.sort(_one_column(grid, "grid"))
    mean = _output(fitted.predict(grid), output)
    ax = _axes(ax)
    (line,) = ax.plot(grid, mean, label="fit")
    if level is not None:
        half = norm.ppf((1 + level) / 2) * np.sqrt(_output(fitted.variance(grid, noise=noise), output))
        label = f"{100 * level:g}% band"
        ax.fill_between(grid, mean - half, mean + half, color=line.get_color(), alpha=0.2, linewidth=0, label=label)
    if targets is not None:
        ax.scatter(x, targets, s=np.clip(800 / len(x), 2, 12), color="0.15", linewidths=0, zorder=3, label="data")
    ax.set(xlabel="x", ylabel="y")
    ax.legend()
    return ax


def lam_path(path: LamPath, curve: str = "leave_one_out", *, ax: Axes | None = None) -> Axes:
    """One of a path's curves against λ, with a line for each output and a dot at its least loss. λ = 0 is left out.

    `curve` is "leave_one_out", "gcv", "likelihood" or "degrees_of_freedom".

    Example:
        >>> import kernax as kx
        >>> ax = lam_path(kx.lam_path(kx.Ridge(kx.RBF()), [0.0, 1.0, 2.0], [1.0, 3.0, 2.0]))
    """
    if curve not in _CURVES:
        raise ValueError(f"curve must be one of {list(_CURVES)}, got {curve!r}.")
    order = np.argsort(path.lams)
    order = order[path.lams[order] > 0]
    if not len(order):
        raise ValueError("The path has no positive λ to plot.")
    lams, columns = path.lams[order], getattr(path, curve)[order].reshape(len(order), -1)
    ax = _axes(ax)
    for output, values in enumerate(columns.T):
        (line,) = ax.plot(lams, values, label=f"output {output}" if columns.shape[1] > 1 else _CURVES[curve])
        if curve != "degrees_of_freedom":
            ax.scatter(lams[values.argmin()], values.min(), color=line.get_color(), zorder=3)
    ax.set(xscale="log", xlabel="λ", ylabel=_CURVES[curve])
    if curve != "degrees_of_freedom":
        _scale_for_losses(ax, columns)
    if 1 < columns.shape[1] <= 10:
        ax.legend()
    return ax


def _scale_for_losses(ax: Axes, losses: np.ndarray) -> None:
    """Keep the low end readable where poor losses are orders of magnitude above it."""
    losses = losses[np.isfinite(losses)]
    if losses.size and np.ptp(losses) > 10 * abs(losses.min()):
        if losses.min() > 0:
            ax.set_yscale("log")
        else:
            ax.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(max(-losses.min(), 1))))


def history(result: Any, *, ax: Axes | None = None) -> Axes:
    """The loss after each accepted step of the `tune` that returned `result`."""
    ax = _axes(ax)
    ax.plot(result.history, marker="." if len(result.history) <= 50 else None)
    _scale_for_losses(ax, np.asarray(result.history))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_xlabel("step")
    ax.set_ylabel(f"loss: {result.loss_name}", **_PLAIN)
    return ax


@entry_point
def samples(kernel: Kernel, grid: Any = None, count: int = 3, *, key: Any = 0, ax: Axes | None = None) -> Axes:
    """`count` functions drawn from a kernel's prior on `grid` (m,), by default [−3, 3]. `key` is a JAX key or a seed.

    Example:
        >>> import kernax as kx
        >>> ax = samples(kx.Matern(nu=1.5) * kx.Periodic())
    """
    grid = np.linspace(-3, 3, 256) if grid is None else np.sort(_one_column(grid, "grid"))
    draws = np.asarray(draw_normal(key, kernel(grid), (count,)))
    ax = _axes(ax)
    ax.plot(grid, draws.T, linewidth=1.2)
    ax.set(xlabel="x", ylabel="f(x)")
    return ax


def relevance(estimator: Any, *, most: int = 20, ax: Axes | None = None) -> Axes:
    """How much each column matters to a fitted estimator, as its `summary()` says, for the `most` that matter most."""
    summary = estimator.summary()
    values = np.asarray(summary.relevance, np.float64)
    order = np.argsort(-values, kind="stable")[:most]
    ax = _axes(ax)
    ax.barh(np.arange(len(order)), values[order])
    ax.set_yticks(np.arange(len(order)), [str(summary.columns[index]) for index in order], **_PLAIN)
    ax.set_ylim(len(order) - 0.4, -0.6)
    ax.set_xlabel(
        "relevance" if len(order) == len(values) else f"relevance (top {len(order)} of {len(values)} columns)"
    )
    return ax


def calibration(estimator: Any, *, ax: Axes | None = None) -> Axes:
    """The share of leave-one-out errors inside a fitted regressor's intervals, against the share that they promise.

    On the diagonal, the error bars are right. Below it they are too narrow, and above it too wide.
    """
    residuals = estimator.summary().standardized_residuals
    if residuals is None:
        raise ValueError(f"This {type(estimator).__name__} has no leave-one-out intervals to check.")
    sizes = np.sort(np.abs(residuals), axis=None)
    promised = np.linspace(0, 1, 101)
    observed = np.searchsorted(sizes, norm.ppf((1 + promised) / 2), side="right") / len(sizes)
    ax = _axes(ax)
    ax.plot(promised, observed, label="leave-one-out")
    ax.plot([0, 1], [0, 1], color="0.5", linestyle="--", linewidth=1, label="calibrated")
    ax.set(xlabel="promised coverage", ylabel="observed coverage", xlim=(0, 1), ylim=(0, 1))
    ax.legend()
    return ax

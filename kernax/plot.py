"""Pictures of kernels, fits, tuning runs and estimators.

Each function draws on `ax`, or on a new figure, and returns the axes. The `plot` extra installs matplotlib for them.
"""

import textwrap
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

__all__ = [
    "calibration",
    "components",
    "coverage",
    "effects",
    "fit",
    "history",
    "lam_path",
    "relevance",
    "residuals",
    "samples",
]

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
    fitted: Any,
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
        fitted: What `Ridge.fit` returned, or a fitted `KernelRegressor` or `KernelClassifier`.
        grid: (m,), where to predict. By default, X's range and a tenth more on each side.
        level: The probability that the band covers. None draws no band.
        noise: Whether the band is for a new observation, rather than for the function.
        output: Which column of y to show.

    Examples:
        >>> import kernax as kx
        >>> x, y = [0.0, 1.0, 2.0], [1.0, 3.0, 2.0]
        >>> ax = fit(kx.Ridge(kx.RBF(), lam=0.01).fit(x, y), x, y)
    """
    is_core = isinstance(fitted, Fit)
    if (fitted.input_shape[1] if is_core else len(getattr(fitted, "columns_", ()))) != 1:
        raise ValueError("fitted must be the result of Ridge.fit, or a fitted estimator, on one input column.")
    _check_level(level)
    if X is None and (grid is None or y is not None):
        raise ValueError("Pass the data as X and y, or pass only grid, the points at which to predict.")

    def read(values: Any, name: str) -> np.ndarray:
        if is_core:
            return _one_column(values, name)
        return fitted._read(values if np.ndim(values) == 2 else np.asarray(values)[:, None], check_names=False)[:, 0]

    x = np.empty(0) if X is None else read(X, "X")
    classes = getattr(fitted, "classes_", None)
    y = y if y is None or classes is None else np.asarray(y).ravel() == classes[output + (len(classes) == 2)]
    targets = None if y is None else _output(as_targets(y, len(x), blanks=True), output * (classes is None))
    grid = _around(x) if grid is None else np.sort(read(grid, "grid"))
    if is_core:
        mean, band = fitted.predict(grid), None if level is None else _core_band(fitted, grid, level, noise)
    else:
        (grid, mean, band, _), x = fitted._curve(0, level, noise, grid), fitted._shown(0, x)
    ax = _axes(ax)
    _draw_curve(
        ax, grid, _output(mean, output), None if band is None else [_output(end, output) for end in band], level
    )
    if targets is not None:
        _draw_points(ax, x, targets, label="data")
    ax.set_xlabel("x" if is_core else fitted.columns_[0].name, **_PLAIN)
    ax.set_ylabel("y")
    ax.legend()
    return ax


def components(
    fitted: Fit, X: Any, *, grid: Any = None, names: Any = None, level: float | None = 0.95, output: int = 0
) -> np.ndarray:
    """Each additive term of a fit to one column, less its average over X (n,), with its band.

    It draws a new figure, and returns its axes. A linear mean is drawn as a last term.

    Args:
        grid, level, output: As in `fit`.
        names: A title for each term, such as a search's `candidates[0].terms()`. By default, its formula.

    Examples:
        >>> import kernax as kx
        >>> x, y = [0.0, 1.0, 2.0], [1.0, 3.0, 2.0]
        >>> len(components(kx.Ridge(kx.RBF() + kx.Linear()).fit(x, y), x))
        2
    """
    if not isinstance(fitted, Fit) or fitted.input_shape[1] != 1:
        raise ValueError("fitted must be the result of Ridge.fit on one input column.")
    _check_level(level)
    x = _one_column(X, "X")
    grid = _around(x) if grid is None else np.sort(_one_column(grid, "grid"))
    parts = fitted.components(grid, about=x)[: -1 if fitted.model.mean == "constant" else None]
    titles = [] if names is None else list(map(str, names))
    titles += [part.name for part in parts[len(titles) :]]
    figure = plt.figure(figsize=(6.4, 0.6 + 1.5 * len(parts)), layout="constrained")
    axes = figure.subplots(len(parts), sharex=True, squeeze=False)[:, 0]
    for ax, part, title in zip(axes, parts, titles, strict=False):
        mean, half = (
            _output(part.mean, output),
            norm.ppf((1 + (level or 0)) / 2) * _output(part.variance, output) ** 0.5,
        )
        _draw_curve(ax, grid, mean, (mean - half, mean + half), level)
        ax.axvspan(x.min(), x.max(), color="0.95", zorder=0)
        ax.set_title(textwrap.fill(title, 90), loc="left", fontsize="small", **_PLAIN)
    axes[-1].set_xlabel("x")
    return axes


def _around(x: np.ndarray) -> np.ndarray:
    margin = 0.1 * (np.nanmax(x) - np.nanmin(x)) or 1.0
    return np.linspace(np.nanmin(x) - margin, np.nanmax(x) + margin, 500)


def _check_level(level: float | None) -> None:
    if level is not None and not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, got {level}.")


@entry_point
def _core_band(fitted: Fit, grid: np.ndarray, level: float, noise: bool) -> Any:
    levels = np.array([1 - level, 1 + level]) / 2
    if noise:
        return np.swapaxes(fitted.quantile(grid, levels), 0, 1)
    mean, variance, _ = fitted._latent_at(grid, None)
    return fitted.model.likelihood.inverse_link(mean + np.sqrt(variance) * norm.ppf(levels)[:, None, None])


def _draw_curve(ax: Axes, x: np.ndarray, mean: np.ndarray, band: Any, level: float | None) -> None:
    (line,) = ax.plot(x, mean, label="fit")
    if level is not None:
        ax.fill_between(
            x, band[0], band[1], color=line.get_color(), alpha=0.2, linewidth=0, label=f"{100 * level:g}% band"
        )


def _draw_points(ax: Axes, x: np.ndarray, y: np.ndarray, **style: Any) -> None:
    ax.scatter(
        x, y, **{"s": np.clip(800 / max(len(x), 1), 3, 12), "color": "0.15", "linewidths": 0, "zorder": 3} | style
    )


def lam_path(path: LamPath, curve: str = "leave_one_out", *, ax: Axes | None = None) -> Axes:
    """One of a path's curves against λ, with a line for each output and a dot at its least loss. λ = 0 is left out.

    `curve` is "leave_one_out", "gcv", "likelihood" or "degrees_of_freedom".

    Examples:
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

    Examples:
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


def effects(estimator: Any, columns: Any = None, *, level: float | None = 0.95, output: int = 0) -> np.ndarray:
    """A fitted estimator's prediction along each column, with the others at their medians or most common categories.

    It draws a new figure, and returns its axes. The band is for the function, or for a class's probability.

    Args:
        columns: Names or positions; by default the six that matter most.
        output: Which column of y, or which of three or more classes.

    Examples:
        >>> from kernax.estimators import KernelRegressor
        >>> X = np.random.default_rng(0).normal(size=(30, 2))
        >>> len(effects(KernelRegressor().fit(X, X[:, 0] ** 2 + X[:, 1])))
        2
    """
    _check_level(level)
    chosen = np.argsort(-estimator.summary().relevance, kind="stable")[:6] if columns is None else columns
    names, chosen = [column.name for column in estimator.columns_], [chosen] if np.isscalar(chosen) else list(chosen)
    if unknown := [column for column in chosen if column not in (*names, *range(len(names)))]:
        raise ValueError(f"columns: {unknown} are not among {names}.")
    across = min(len(chosen), 3)
    down = -(-len(chosen) // across)
    axes = plt.subplots(
        down, across, figsize=(3.2 * across, 2.6 * down), layout="constrained", sharey=True, squeeze=False
    )[1]
    for ax in axes.flat[len(chosen) :]:
        ax.remove()
    for ax, column in zip(axes.flat, chosen, strict=False):
        x, mean, band, labels = estimator._curve(
            index := names.index(column) if column in names else int(column), level
        )
        mean, band = _output(mean, output), None if band is None else [_output(end, output) for end in band]
        if labels is None:
            _draw_curve(ax, x, mean, band, level)
        else:
            ax.vlines(x, *(band or (mean, mean)), alpha=0.3, linewidth=5)
            ax.plot(x, mean, "o")
            ax.set_xticks(x, labels, **_PLAIN)
            ax.set_xlim(-0.5, len(x) - 0.5)
        if x.dtype.kind == "M" or sum(map(len, labels or ())) > 30:
            plt.setp(ax.get_xticklabels(), rotation=35, ha="right")
        ax.set_xlabel(names[index], **_PLAIN)
    for ax in axes[:, 0]:
        ax.set_ylabel("probability" if hasattr(estimator, "classes_") else "prediction")
    return axes.ravel()[: len(chosen)]


def _held_out(estimator: Any, output: int) -> list[np.ndarray]:
    summary = estimator.summary()
    if summary.residuals is None:
        raise ValueError(f"This {type(estimator).__name__} has no held-out intervals to check.")
    columns = [_output(values, output) for values in (summary.predictions, summary.residuals, summary.covered)]
    return [column[~np.isnan(columns[1])] for column in columns]


def residuals(estimator: Any, *, output: int = 0, ax: Axes | None = None) -> Axes:
    """A fitted regressor's held-out errors against its predictions. Rows outside their 95% intervals are marked."""
    (predictions, errors, covered), ax = _held_out(estimator, output), _axes(ax)
    ax.axhline(0, color="0.5", linewidth=1)
    _draw_points(ax, predictions[covered], errors[covered], label="inside the 95% interval")
    _draw_points(ax, predictions[~covered], errors[~covered], label="outside", color="C3")
    ax.set(xlabel="held-out prediction", ylabel="y − prediction")
    ax.legend()
    return ax


def coverage(estimator: Any, *, parts: int = 5, output: int = 0, ax: Axes | None = None) -> Axes:
    """The share of held-out rows inside their 95% intervals, in each of so many `parts` by predicted value.

    The bars span two standard errors each way.
    """
    (predictions, _, covered), ax = _held_out(estimator, output), _axes(ax)
    groups = np.array_split(np.argsort(predictions, kind="stable"), min(parts, len(predictions)))
    centres, shares, errors = np.transpose(
        [(np.median(predictions[rows]), covered[rows].mean(), 2 * np.sqrt(0.95 * 0.05 / len(rows))) for rows in groups]
    )
    ax.errorbar(centres, shares, errors, fmt="o", label="held out")
    ax.axhline(0.95, color="0.5", linestyle="--", linewidth=1, label="promised")
    ax.set(xlabel="held-out prediction", ylabel="coverage")
    ax.legend()
    return ax


def calibration(estimator: Any, *, ax: Axes | None = None) -> Axes:
    """The share of held-out rows inside a fitted regressor's intervals, against the share that they promise.

    On the diagonal, the error bars are right. Below it they are too narrow, and above it too wide. Intervals of counts
    hold more than they promise, since they end on whole numbers.
    """
    _held_out(estimator, 0)
    promised, ax = np.append(np.linspace(0.1, 0.9, 9), [0.95, 0.99]), _axes(ax)
    ax.plot(promised, estimator._held_out_coverage(promised), marker=".", label="held out")
    ax.plot([0, 1], [0, 1], color="0.5", linestyle="--", linewidth=1, label="calibrated")
    ax.set(xlabel="promised coverage", ylabel="observed coverage", xlim=(0, 1), ylim=(0, 1))
    ax.legend()
    return ax

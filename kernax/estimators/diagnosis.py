"""Judging a fitted estimator, and putting the verdict into words."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import ndtri, xlogy

from kernax.estimators.base import LeftOut
from kernax.estimators.relevance import lengthscales, relevance
from kernax.estimators.rows import moments
from kernax.estimators.summary import Summary
from kernax.parameters import parameters
from kernax.solvers import planner

_FEW_ROWS = 20

# An error above this share of the baseline's is no real gain, and one below the second always is.
_NO_GAIN, _SURE_GAIN = 0.97, 0.8

# Standard deviations beyond which a leave-one-out error is named, and a widening of the error bars that is.
_OUTLIER, _MUCH_WIDER = 6.0, 1.5

# An error is material past this share of y's spread, and dominant past this share of all the squared error.
_MATERIAL, _DOMINANT = 0.1, 0.4

# A column does not matter below these shares of the top column's relevance and of the error, or far below the first.
_OF_TOP, _OF_ERROR, _NEGLIGIBLE = 0.1, 0.25, 0.002

_SHOWN_OUTPUTS = 6


def of_regressor(estimator: Any, left_out: LeftOut | None, variance_factor: np.ndarray) -> Summary:
    """The summary of a `KernelRegressor`, whose variances are multiplied by `variance_factor`."""
    model, sample, unit = estimator.fit_.model, estimator.sample_, estimator.y_unit_
    scale = model.scale * variance_factor
    figures = {"noise": np.sqrt(model.lam * scale) * unit}
    facts, trouble, relative_error, z = [("noise", f"{_listed(figures['noise'])} (standard deviation)")], [], 0.0, None
    if left_out is not None:
        mean, spread = moments(sample.y, sample.weight)
        # The mean is left out too, which lengthens each row's distance from it.
        from_mean = (sample.y - mean) / (1 - sample.weight / sample.weight.sum())[:, None]
        error, baseline = (np.sqrt(sample.mean(errors**2)) for errors in (left_out.residual, from_mean))
        z = left_out.residual / np.sqrt(left_out.variance[:, None] * scale)
        coverage = np.mean(np.abs(z) <= ndtri(0.975) * (1 + 1e-9), axis=0)
        figures |= {"error": error * unit, "baseline_error": baseline * unit, "coverage": coverage}
        facts += [
            ("leave-one-out RMSE", f"{_listed(error * unit)}, against {_listed(baseline * unit)} for the mean"),
            ("95% intervals cover", f"{_listed(coverage, '.1%')} of leave-one-out errors"),
        ]
        widening = np.sqrt(variance_factor.mean())
        if widening >= 1.01:
            facts[-1] = facts[-1][0], f"{facts[-1][1]}, after widening by {widening - 1:.0%}"
        relative_error = float(np.linalg.norm(error) / (np.linalg.norm(spread) or 1))
        relative = left_out.residual / np.where(spread > 0, spread, np.inf)
        # Each tuned parameter flatters the errors by about one row's share.
        tuned = sum(np.size(leaf.value) for leaf in parameters(model.kernel)) + 1
        useless = (spread > 0) & (error > np.clip(1 - tuned / len(z), _SURE_GAIN, _NO_GAIN) * baseline)
        trouble = list(_regression_trouble(relative, z, sample.position, useless, widening))
        z = z[np.argsort(sample.position)].reshape(len(z), *estimator.output_shape_)
    shaped = {name: value.reshape(estimator.output_shape_)[()] for name, value in figures.items()}
    return _summary(estimator, facts, trouble, relative_error, standardized_residuals=z, **shaped)


def _regression_trouble(
    relative: np.ndarray, z: np.ndarray, position: np.ndarray, useless: np.ndarray, widening: float
) -> Iterator[str]:
    """`relative` and `z` are the errors (n, t) over y's standard deviation and over their own."""
    if useless.any():
        which = f" for outputs {_listed(np.flatnonzero(useless), 'd')}" if len(useless) > 1 else ""
        yield f"The model predicts no better than the mean{which}: the columns say little, or the rows are too few."
    material = np.abs(relative) > _MATERIAL
    # In a small table a wild row inflates the error bars by which it is judged, but it still dominates the error.
    dominant = relative**2 > _DOMINANT * np.sum(relative**2, axis=0)
    sizes = np.max(np.abs(z) * (material & (np.abs(z) > np.where(dominant, _OUTLIER / 2, _OUTLIER))), axis=1)
    if sizes.any():
        yield (
            f"Rows far from their predictions: {np.count_nonzero(sizes):,}, the worst being row "
            f"{position[sizes.argmax()]} at {sizes.max():.0f} standard deviations. Check them for mistakes. If y's "
            "noise grows with its size, fit its logarithm."
        )
    if widening > _MUCH_WIDER and material.any():
        yield "The errors are far from normal with one noise level, so intervals hold on average but not at every row."


def of_classifier(estimator: Any, log_p: np.ndarray, counts: np.ndarray) -> Summary:
    """The summary of a `KernelClassifier`, from held-out log probabilities and true classes' weights, both (h, k)."""
    facts = [("classes", f"{len(estimator.classes_):,}")]
    if len(counts) == 0:
        return _summary(estimator, facts, [], 0.0)
    counts = counts / counts.sum()
    shares = counts.sum(axis=0)
    error = float(np.sum(counts, where=np.arange(len(shares)) != log_p.argmax(axis=1)[:, None]))
    baseline, loss, baseline_loss = 1 - shares.max(), -np.sum(counts * log_p), -xlogy(shares, shares).sum()
    facts += [
        ("leave-one-out error", f"{error:.1%} of labels, against {baseline:.1%} for the most common class"),
        ("leave-one-out log loss", f"{abs(loss):.3g}, against {abs(baseline_loss):.3g} for the classes' shares"),
    ]
    trouble = []
    if loss > _NO_GAIN * baseline_loss > 0:
        trouble.append("The model predicts no better than the classes' shares: these columns say little about y.")
    relative_error = float(np.sqrt(abs(loss) / (baseline_loss or 1)))
    return _summary(estimator, facts, trouble, relative_error, error=error, baseline_error=float(baseline))


def _summary(estimator: Any, facts: list, trouble: list[str], relative_error: float, **figures: Any) -> Summary:
    fit, sample, inputs, columns = estimator.fit_, estimator.sample_, estimator.inputs_, estimator.columns_
    given, distinct = estimator.row_counts_
    effects = relevance(fit, sample, inputs.source, len(columns), estimator.seed_)
    scales = lengthscales(fit.model.kernel, inputs.source, inputs.unit, len(columns))
    idle = effects <= max(min(_OF_TOP * effects.max(), _OF_ERROR * relative_error), _NEGLIGIBLE * effects.max())
    merged = f" ({distinct:,} after merging repeats and dropping zero weights)" if distinct < given else ""
    if len(sample.X) < estimator.fitted_rows_:
        facts.append(("checked on", f"{len(sample.X):,} random rows, fitted alone; all the rows should predict better"))
    tuning = estimator.tuning_
    outcome = "not needed" if tuning is None else "converged" if tuning.converged else "did not converge"
    facts += [
        ("kernel", _kernel_words(estimator)),
        ("solver", _solver_words(estimator)),
        ("tuning", outcome if tuning is None else f"{outcome}: {tuning.evaluations} evaluations, {tuning.loss_name}"),
    ]
    return Summary(
        title=f"{type(estimator).__name__} on {given:,} rows{merged} and {len(columns):,} columns",
        facts=tuple(facts),
        columns=tuple(column.name for column in columns),
        relevance=effects,
        lengthscales=scales,
        column_notes=tuple(map(_column_note, columns, scales, idle)),
        irrelevant=tuple(column.name for column, unused in zip(columns, idle, strict=True) if unused),
        solver=fit.report.solver,
        converged=tuning is None or tuning.converged,
        trouble=(*_general_trouble(estimator, "error" in figures), *trouble),
        rows=np.sort(sample.position),
        **figures,
    )


def _general_trouble(estimator: Any, checked: bool) -> Iterator[str]:
    tuning, distinct = estimator.tuning_, estimator.row_counts_[1]
    if tuning is None:
        yield "y is the same in every row, so there was nothing to learn."
    elif not tuning.converged:
        yield f"Tuning did not converge, so a better model may exist. {tuning.message}"
    if estimator.fitted_rows_ < distinct:
        yield f"The fit was interrupted, and uses only {estimator.fitted_rows_:,} of the rows."
    if distinct < _FEW_ROWS:
        yield f"There are too few distinct rows ({distinct}) to trust the lengthscales or the error estimates."
    elif not checked:
        yield "The fit is too close to singular for leave-one-out errors to be computed."
    for column in estimator.columns_:
        if len(column.levels) > max(_FEW_ROWS, distinct / 2):
            yield f"Column {column.name!r} has {len(column.levels):,} categories, like an identifier."


def _column_note(column: Any, lengthscale: float, idle: bool) -> str:
    if np.isinf(lengthscale):
        return "constant"
    kind = {"numbers": "", "categories": f"{len(column.levels):,} categories"}.get(column.kind, "in days")
    return "; ".join(filter(None, (kind, "does not matter" if idle else "")))


def _kernel_words(estimator: Any) -> str:
    kernel = estimator.fit_.model.kernel
    if estimator.kernel is not None:
        scale = estimator.fit_.model.scale
        return str(kernel) if scale == 1 else f"{scale:.4g} * ({kernel})"
    shapes = [term.factors[1] for term in kernel.additive_terms()]
    words = " + ".join(f"Matérn-{2 * shape.nu:.0f}/2" for shape in shapes)
    sharing = np.bincount(shapes[0].groups).max()
    return f"{words}, with one lengthscale " + (f"shared by {sharing:,} columns" if sharing > 1 else "per column")


def _solver_words(estimator: Any) -> str:
    fit = estimator.fit_
    words = f"{fit.report.solver}, exact"
    if fit.report.solver == "Nystrom":
        why = f" because there are more than {planner.MOST_EXACT_ROWS:,} rows" if estimator.solver is None else ""
        words = f"Nyström with {len(fit.coef):,} centres, an approximation{why}"
    return f"{words}. {fit.report.note}" if fit.report.note else words


def _listed(values: np.ndarray, form: str = ".4g") -> str:
    shown = ", ".join(format(value, form) for value in values[:_SHOWN_OUTPUTS])
    return shown if len(values) == 1 else f"[{shown}{', …' * (len(values) > _SHOWN_OUTPUTS)}]"

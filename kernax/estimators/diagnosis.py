"""Judging a fitted estimator, and putting the verdict into words."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import ndtri, xlogy

from kernax.estimators.backtest import Backtest, backtest
from kernax.estimators.forecast import Forecast
from kernax.estimators.member import Member
from kernax.estimators.outcome import Outcome
from kernax.estimators.predictor import Predictor
from kernax.estimators.relevance import lengthscales, relevance
from kernax.estimators.rows import Rows, moments
from kernax.estimators.stacking import tempered
from kernax.estimators.summary import Summary
from kernax.likelihoods import Gaussian

_FEW_ROWS = 20

# An error above this share of the baseline's is no real gain.
_NO_GAIN = 0.97

# Standard deviations beyond which a held-out error is named, how many are, and a widening of the error bars that is.
_OUTLIER, _MOST_NAMED, _MUCH_WIDER = 6.0, 5, 1.5

# An error is material past this share of y's spread, and dominant past this share of all the squared error.
_MATERIAL, _DOMINANT = 0.1, 0.4

# A column does not matter below these shares of the top column's relevance and of the error, or far below the first.
_OF_TOP, _OF_ERROR, _NEGLIGIBLE = 0.1, 0.25, 0.002

# A forecast's errors run together, so its intervals often miss a few rows at once.
_POOR_COVERAGE = 0.6

_SHOWN_OUTPUTS, _NOISE_ROWS = 6, 512


@np.errstate(divide="ignore", invalid="ignore")
def of_regressor(estimator: Any) -> Summary:
    """The summary of a `KernelRegressor`."""
    sample, outcome, held = estimator.sample_, estimator.outcome_, (predictor := Predictor(estimator)).held_out()
    figures = {"noise": _noise(estimator)}
    facts, trouble, relative_error = [("noise", f"{_listed(figures['noise'])} (standard deviation)")], [], 0.0
    if words := _range_words(outcome):
        facts.append(("range of y", words))
    if (rest := 1 - sum(member.share for member in estimator.members_)) > 0.005:
        facts.append((f"{rest:.0%} of the prediction", "the mean of y, since the columns may say nothing"))
    per_row: dict[str, np.ndarray] = {}
    if held is not None:
        (predictions, forecasts), spread = held, moments(sample.y, sample.weight)[1]
        measured = estimator._measured(sample)
        residuals, share = (sample.y - predictions) * measured, sample.mean(measured)
        error, baseline = (
            outcome.unit * np.sqrt(sample.mean((e / outcome.unit) ** 2) / share)
            for e in (residuals, _from_mean(sample))
        )
        low, high = predictor.quantiles(forecasts, ndtri([[[0.025]], [[0.975]]]) * (1 + 1e-9), True)
        covered = (low <= sample.y) & (sample.y <= high)
        z = residuals / sum(share * forecast.deviation() for share, forecast in forecasts)
        figures |= {"error": error, "baseline_error": baseline, "coverage": covered.mean(axis=0, where=measured)}
        facts += [
            (f"{_held_words(sample)} RMSE", f"{_listed(error)}, against {_listed(baseline)} for the mean"),
            ("95% intervals cover", f"{_listed(figures['coverage'], '.1%')} of {_held_words(sample)} errors"),
        ]
        lead = max(forecasts, key=lambda pair: pair[0])[1]
        widening = np.sqrt(lead.scatter.factor.mean()) if lead.scatter and lead.scatter.shape is None else 1.0
        if widening >= 1.01:
            facts[-1] = facts[-1][0], f"{facts[-1][1]}, after widening by {widening - 1:.0%}"
        relative_error = float(np.linalg.norm(error / outcome.unit) / (np.linalg.norm(spread / outcome.unit) or 1))
        relative = residuals / np.where(spread > 0, spread, np.inf)
        sizes = np.max([np.abs(f.errors(sample.y) if f.likelihood.has_noise else z) for _, f in forecasts], axis=0)
        # Wild rows are missed by the model and by the mean alike, and say nothing of which is better.
        weights = [
            tempered(np.column_stack(pair), sample.weight)
            for pair in zip(relative.T, (_from_mean(sample) / np.where(spread > 0, spread, np.inf)).T, strict=True)
        ]
        own, by_mean = (
            np.sum(np.transpose(weights) * (e / outcome.unit) ** 2, axis=0) for e in (residuals, _from_mean(sample))
        )
        useless = (spread > 0) & ((own > _NO_GAIN**2 * by_mean) | (rest > 0.5))
        trouble = list(_regression_trouble(relative, sizes / widening, sample.position, useless, widening))
        per_row = {"standardized_residuals": z, "predictions": predictions, "residuals": residuals}
        per_row = {name: np.where(measured, value, np.nan) for name, value in per_row.items()} | {"covered": covered}
    shaped = {name: value.reshape(estimator.output_shape_)[()] for name, value in figures.items()}
    order = np.argsort(sample.position)
    shaped |= {name: value[order].reshape(len(order), *estimator.output_shape_) for name, value in per_row.items()}
    return _summary(estimator, facts, trouble, relative_error, **shaped)


def _held_words(sample: Rows) -> str:
    return "leave-one-out" if sample.groups is None else "new-group"


def _from_mean(sample: Rows) -> np.ndarray:
    """Each y less the mean of the rows that are not held out with it."""
    units = np.arange(len(sample.y)) if sample.groups is None else sample.groups
    gaps, weight = sample.y - moments(sample.y, sample.weight)[0], sample.weight
    np.add.at(sums := np.zeros((units.max() + 1, gaps.shape[1])), units, weight[:, None] * gaps)
    return gaps + sums[units] / (weight.sum() - np.bincount(units, weight)[units])[:, None]


def _noise(estimator: Any) -> np.ndarray:
    """The root mean square over the rows of what an observation would scatter by if f were known, (t,)."""
    X, total = estimator.sample_.sample(_NOISE_ROWS, estimator.seed_).X, 0.0
    for member in (members := [member for member in estimator.members_ if member.share]):
        latent, unit = member.typical_latent(X, 0.0), estimator.outcome_.unit
        forecast = Forecast(
            member.fit.model.likelihood, latent, estimator.outcome_, Predictor(estimator).calibration(member)
        )
        total += member.share * unit * np.sqrt(np.mean((forecast.deviation() / unit) ** 2, axis=0))
    return np.asarray(total) / sum(member.share for member in members)


def _range_words(outcome: Outcome) -> str:
    ends = [
        f"{words} {end:.6g}"
        for words, end in (("at least", outcome.low), ("at most", outcome.high))
        if np.isfinite(end)
    ]
    return ", ".join(["whole numbers"] * outcome.whole + ends)


def _regression_trouble(
    relative: np.ndarray, z: np.ndarray, position: np.ndarray, useless: np.ndarray, widening: float
) -> Iterator[str]:
    """`relative` and `z` are the errors (n, t) over y's standard deviation, and their sizes over their own."""
    if useless.any():
        which = f" for outputs {_listed(np.flatnonzero(useless), 'd')}" if len(useless) > 1 else ""
        yield f"The model predicts no better than the mean{which}: the columns say little, or the rows are too few."
    material = np.abs(relative) > _MATERIAL
    # In a small table a wild row inflates the error bars by which it is judged, but it still dominates the error.
    dominant = relative**2 > _DOMINANT * np.sum(relative**2, axis=0)
    sizes = np.max(z * (material & (z > np.where(dominant, _OUTLIER / 2, _OUTLIER))), axis=1)
    if count := int(np.count_nonzero(sizes)):
        named = ", ".join(f"row {position[row]}" for row in np.argsort(-sizes)[: min(count, _MOST_NAMED)])
        yield (
            f"Rows far from their predictions, by up to {sizes.max():.0f} standard deviations: {named}"
            f"{f' and {count - _MOST_NAMED:,} more' * (count > _MOST_NAMED)}. Check them for mistakes."
        )
    if widening > _MUCH_WIDER and material.any():
        yield "The errors are far from normal with one noise level, so intervals hold on average but not at every row."


@np.errstate(divide="ignore", invalid="ignore")
def of_classifier(estimator: Any, log_p: np.ndarray, counts: np.ndarray) -> Summary:
    """The summary of a `KernelClassifier`, from held-out log probabilities and true classes' weights, both (h, k)."""
    facts = [("classes", f"{len(estimator.classes_):,}")]
    if len(counts) == 0:
        return _summary(estimator, facts, [], 0.0)
    counts, held = counts / counts.sum(), _held_words(estimator.sample_)
    shares = counts.sum(axis=0)
    error = float(np.sum(counts, where=np.arange(len(shares)) != log_p.argmax(axis=1)[:, None]))
    baseline, loss, baseline_loss = 1 - shares.max(), -np.sum(counts * log_p), -xlogy(shares, shares).sum()
    facts += [
        (f"{held} error", f"{error:.1%} of labels, against {baseline:.1%} for the most common class"),
        (f"{held} log loss", f"{abs(loss):.3g}, against {abs(baseline_loss):.3g} for the classes' shares"),
    ]
    trouble = []
    if loss > _NO_GAIN * baseline_loss > 0:
        trouble.append("The model predicts no better than the classes' shares: these columns say little about y.")
    relative_error = float(np.sqrt(abs(loss) / (baseline_loss or 1)))
    return _summary(estimator, facts, trouble, relative_error, error=error, baseline_error=float(baseline))


def _summary(estimator: Any, facts: list, trouble: list[str], relative_error: float, **figures: Any) -> Summary:
    fit, sample, inputs, columns = estimator.fit_, estimator.sample_, estimator.inputs_, estimator.columns_
    given, distinct = estimator.row_counts_
    # The groups of training may be one more column.
    count, size = len(columns) + 1, sum(member.fit._basis_size for member in estimator.members_)
    scaled = sample._replace(y=estimator._model_targets(sample.y, Gaussian()))
    effects = relevance(estimator._response, size, scaled, inputs.source, len(columns), estimator.seed_)
    scales = _lengthscales(estimator, count)[:-1]
    idle = effects <= max(min(_OF_TOP * effects.max(), _OF_ERROR * relative_error), _NEGLIGIBLE * effects.max())
    merged = f" ({distinct:,} after merging repeats and dropping zero weights)" if distinct < given else ""
    if len(sample.X) < estimator.fitted_rows_:
        alone = fit.report.solver != "Vecchia" or estimator.solver is not None
        how = "fitted alone; all the rows should predict better" if alone else "each from all the others"
        facts.append(("checked on", f"{len(sample.X):,} random rows, {how}"))
    if tested := backtest(estimator):
        facts.append(("backtest", _backtest_words(tested)))
        trouble += _backtest_trouble(tested)
    tuning = estimator.tuning_
    outcome = "not needed" if tuning is None else "converged" if tuning.converged else "did not converge"
    facts += [
        *(_member_fact(estimator, member) for member in estimator.members_),
        ("solver", _solver_words(estimator)),
        ("tuning", outcome if tuning is None else f"{outcome}: {tuning.evaluations} evaluations, {tuning.loss_name}"),
    ]
    return Summary(
        title=f"{type(estimator).__name__} on {given:,} rows{merged} and {len(columns):,} columns",
        facts=tuple(facts),
        columns=tuple(column.name for column in columns),
        relevance=effects,
        lengthscales=scales,
        column_notes=tuple(map(_column_note, columns, scales, idle, strict=True)),
        irrelevant=tuple(column.name for column, unused in zip(columns, idle, strict=True) if unused),
        solver=fit.report.solver,
        converged=tuning is None or tuning.converged,
        trouble=(*_general_trouble(estimator, "error" in figures), *trouble),
        rows=np.sort(sample.position),
        backtest=tested,
        **figures,
    )


def _backtest_words(tested: Backtest) -> str:
    name, form = ("error", ".1%") if tested.coverage is None else ("RMSE", ".4g")
    own, simple = (_listed(np.ravel(error), form) for error in (tested.error, tested.baseline_error))
    words = f"{name} {own}, against {simple} for a constant, on the {tested.rows:,} rows from {tested.start}"
    return (
        words
        if tested.coverage is None
        else f"{words}; 95% intervals cover {_listed(np.ravel(tested.coverage), '.0%')}"
    )


def _backtest_trouble(tested: Backtest) -> Iterator[str]:
    if tested.coverage is not None and np.min(tested.coverage) < _POOR_COVERAGE:
        yield f"In the backtest, the rows from {tested.start} often fell outside their intervals. Forecasts may too."
    elif np.any(tested.error > _MUCH_WIDER * tested.baseline_error):
        yield f"In the backtest, a constant forecast the rows from {tested.start} much better than the model did."


def _lengthscales(estimator: Any, columns: int) -> np.ndarray:
    """Those of the first member that has any. Under a bend they are typical ones."""
    inputs, X = estimator.inputs_, estimator.sample_.X
    for member in estimator.members_:
        stretch = (
            1.0
            if member.bend is None
            else np.nan_to_num(member.bend(X).std(axis=0) / np.where(X.std(axis=0), X.std(axis=0), np.nan), nan=1)
        )
        found = lengthscales(member.fit.model.kernel, inputs.source, inputs.measures() / stretch, columns)
        if np.isfinite(found).any():
            break
    return found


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
        return "a row index, left out" if column.kind == "row index" else "constant"
    kind = (
        f"{len(column.levels):,} {column.kind}"
        if "categories" in column.kind
        else "in days" * (column.kind != "numbers")
    )
    return "; ".join(filter(None, (kind, "does not matter" if idle else "")))


def _member_fact(estimator: Any, member: Member) -> tuple[str, str]:
    model, words = member.fit.model, member.words
    if estimator.kernel is not None:
        words = str(model.kernel) if model.scale == 1 else f"{model.scale:.4g} * ({model.kernel})"
    is_classifier = hasattr(estimator, "classes_")
    how = "least squares on the classes" if is_classifier and model.likelihood.is_plain else model.likelihood.words()
    how += "" if model.outputs is None else ", with outputs that inform one another"
    if len(estimator.members_) == 1 and member.share == 1:
        return "model", f"{words}; {how}"
    intervals = "" if is_classifier else f", {member.interval_share:.0%} of the intervals"
    return f"{member.share:.0%} of the prediction{intervals}", f"{words}; {how}"


def _solver_words(estimator: Any) -> str:
    fit = estimator.fit_
    words = f"{fit.report.solver}, exact"
    why = " because the exact fit would take too long" if estimator.solver is None else ""
    if fit.report.solver == "Vecchia":
        words = f"Vecchia with {fit.model.solver.neighbours} neighbours, an approximation{why}"
    if fit.report.solver == "Nystrom":
        words = f"Nyström with {len(fit.coef):,} centres, an approximation{why}"
    return f"{words}. {fit.report.note}" if fit.report.note else words


def _listed(values: np.ndarray, form: str = ".4g") -> str:
    shown = ", ".join(format(value, form) for value in values[:_SHOWN_OUTPUTS])
    return shown if len(values) == 1 else f"[{shown}{', …' * (len(values) > _SHOWN_OUTPUTS)}]"

"""The columns along which an estimator looks for trends and cycles, and what it finds beside the other columns."""

from typing import NamedTuple

import numpy as np

from kernax.engine import engine
from kernax.estimators.curves import shown
from kernax.estimators.default_kernel import Designer
from kernax.estimators.member import bent
from kernax.estimators.rows import Rows, moments
from kernax.estimators.standardised import NUMBER, Standardised
from kernax.estimators.table import Column
from kernax.estimators.trials import Candidate, Trials
from kernax.likelihoods import Gaussian
from kernax.precision import entry_point
from kernax.solvers.rows import Data
from kernax.structure import doubt
from kernax.structure.bases import Axis
from kernax.structure.built_in import BuiltIn
from kernax.structure.explorer import Explorer, telling_rows
from kernax.structure.finder import SEARCH_ROWS
from kernax.structure.terms import Structure
from kernax.structure.trial import Setting
from kernax.structure.words import Measure, number, phrase

_YEAR = 365.2425

_CALENDAR = 1.0, 7.0, _YEAR

# In days, the longest first.
_UNITS = {"years": _YEAR, "days": 1.0, "hours": 1 / 24, "minutes": 1 / 1440, "seconds": 1 / 86_400}

_FEWEST_VALUES, _MOST_COLUMNS = 8, 3


def _duration(days: float) -> str:
    unit = next((unit for unit, length in _UNITS.items() if days >= 0.95 * length), "seconds")
    return f"{number(days / _UNITS[unit])} {unit}"


def date(column: Column, days: float, gap: float) -> str:
    """A time that was read as so many days, to the precision that suits values a `gap` apart."""
    return np.datetime_as_string(shown(column, np.array(days)), "D" if gap > 0.9 else "s").item()


def time_column(columns: tuple[Column, ...], table: np.ndarray) -> int | None:
    """The position of the column of times that has the most values, if there is one."""
    times = (index for index, column in enumerate(columns) if column.kind.startswith("times"))
    return max(times, key=lambda index: len(np.unique(table[:, index])), default=None)


class Timeline(NamedTuple):
    """One of the estimator's inputs, with its `axis` as a table of its own, and how to speak of it."""

    input: int
    axis: Axis
    measure: Measure

    @staticmethod
    def all_of(inputs: Standardised, columns: tuple[Column, ...], X: np.ndarray) -> list[Timeline]:
        """The columns of times, or else the only column, from the inputs X. Those with most values come first."""
        own = np.flatnonzero(inputs.source < len(columns))
        alone = len(set(inputs.source[own])) == 1
        kinds = ("times", "times with a zone", *("numbers", "durations") * alone)
        counts = {i: len(np.unique(X[:, i])) for i in own.tolist() if columns[inputs.source[i]].kind in kinds}
        chosen = [i for i, count in counts.items() if inputs.kinds[i] == NUMBER and count >= _FEWEST_VALUES]
        chosen = sorted(chosen, key=lambda index: -counts[index])[:_MOST_COLUMNS]
        return [Timeline._of(index, inputs, columns[inputs.source[index]], X) for index in chosen]

    @staticmethod
    def _of(index: int, inputs: Standardised, column: Column, X: np.ndarray) -> Timeline:
        centre, unit, is_time = inputs.centre[index], inputs.unit[index], column.kind.startswith("times")
        axis = Axis.of(X[:, [index]], 0, np.divide(_CALENDAR, unit) if is_time else ())
        plain = Measure.of(column.name, axis.span * unit, None)
        length = plain.length if column.kind == "numbers" else _duration
        place = (lambda days: date(column, days, axis.gap * unit)) if is_time else plain.place
        name = "time" if is_time else plain.name
        return Timeline(
            index, axis, Measure(name, axis.span, lambda v: length(v * unit), lambda v: place(v * unit + centre))
        )

    def words(self, structure: Structure) -> str:
        """The terms, for the summary."""
        return " + ".join(phrase(term, [self.measure]) for term in structure.terms) or "a constant"

    def explorer(self, whole: Data, trials: Trials) -> Explorer:
        """For rows that hold this column alone."""
        rows = whole.subset(telling_rows(whole, SEARCH_ROWS, np.random.default_rng(trials.seed)))
        return Explorer(BuiltIn(Setting(rows, trials.tick), [self.axis], whole))


def _on(structure: Structure, column: int) -> Structure:
    """A structure of one column, for a table in which that has this position."""
    return structure.keeping(
        term._replace(factors=tuple(f.on(column) for f in term.factors)) for term in structure.terms
    )


@entry_point
def add_found_terms(designer: Designer, timelines: list[Timeline], rows: Rows, trials: Trials) -> doubt.Doubt | None:
    """Give the designer the terms found along each timeline, in what the other columns' effects leave of y.

    Returns the doubt along the first that has any.
    """
    centre, spread = moments(rows.y, rows.weight)
    if not spread.any():
        return None
    left, tried = (((y - centre)[:, spread > 0] / spread[spread > 0]) for y in (rows.y, trials.rows.y))
    if rows.X.shape[1] > 1:
        left = left - _effects(designer, timelines, rows, trials, tried)
    doubts = []
    for timeline in timelines:
        times, which = np.unique(rows.X[:, timeline.input], return_inverse=True)
        weight = np.bincount(which, rows.weight)
        means = np.column_stack([np.bincount(which, rows.weight * output) for output in left.T]) / weight[:, None]
        with engine(host=True):
            (explorer := timeline.explorer(Data(times[:, None], means, weight), trials)).explore(wide=False)
        if (ranked := explorer.ranked()) and (found := ranked[0].structure).terms:
            designer.add(_on(found, timeline.input), timeline.words(found))
            rng = np.random.default_rng(trials.seed)
            measured = doubt.measure(ranked[:1], np.ones(1), [lambda f: f], timeline.axis, rng)[0]
            doubts.append(measured._replace(column=timeline.input))
    return next(iter(doubts), None)


def _effects(designer: Designer, timelines: list[Timeline], rows: Rows, trials: Trials, y: np.ndarray) -> np.ndarray:
    """The other columns' additive effects at the `rows`, tuned beside the terms from which a search starts."""
    design = designer.additive(1.0)
    for timeline in timelines:
        sample = Data(trials.rows.X[:, [timeline.input]], y, trials.rows.weight)
        (start,) = timeline.explorer(sample, trials).moves.starts()
        design = design.plus(_on(start, timeline.input), "")
    apart = Trials(trials.rows, (), trials.progress, trials.seed)
    if (tuned := apart.run(Candidate.of(design, Gaussian(), y, 1.0), tol=1.0)) is None:
        return np.zeros((len(rows.y), 1))
    (model, data), effects = apart.observed(tuned), tuned.model.kernel
    for _ in timelines:
        effects = effects.additive_terms()[0]
    X = np.where(
        np.isin(range(rows.X.shape[1]), [timeline.input for timeline in timelines]), 0, bent(design.bend, rows.X)
    )
    return np.asarray(effects.matvec(X, data.X, model.fit(*data).coef))

"""A fitted estimator's summary, as text and as HTML."""

import textwrap
from dataclasses import dataclass
from html import escape

import numpy as np

from kernax.estimators.backtest import Backtest

# Columns shown, the most relevant first.
_SHOWN_COLUMNS = 25

_HEADER = ("column", "relevance", "lengthscale", "")


@dataclass(frozen=True, repr=False)
class Summary:
    """What an estimator learned, and whether to trust it. Figures per output have the shape of one row of y.

    Attributes:
        columns: The names of X's columns, d of them.
        relevance: (d,), the root mean square of the part of the prediction that depends on each column, interactions
            included, as a share of y's standard deviation.
        lengthscales: (d,), in each column's own units, and in days for times. It is infinite for a column that is
            constant, and NaN where the kernel has none. In a sum, it is that of the term that varies most there.
        irrelevant: The names of the columns that make no real difference.
        noise: The standard deviation of an observation of mean weight. None for a classifier.
        error: The held-out root mean squared error, or for a classifier the share of wrong labels.
        baseline_error: The same for always predicting the mean, or the most common class.
        coverage: The share of held-out rows inside their 95% intervals. None for a classifier, as are the next three.
        predictions, residuals: Each held-out prediction and its error, (n,) or (n, t).
        standardized_residuals: Each error over its standard deviation.
        covered: Whether each row is inside its 95% interval.
        rows: (n,), the position in X of the row behind each residual. Repeats count once, and a large table is sampled.
        backtest: Where a column holds times, how well the latest of them are forecast from the others.
        solver: The solver that made the fit.
        converged: Whether tuning reached a minimum.
        trouble: Reasons to distrust the model, in plain words.
        title, facts, column_notes: The text that is shown: a heading, (label, value) pairs, and a remark per column.
    """

    title: str
    facts: tuple[tuple[str, str], ...]
    columns: tuple[str, ...]
    relevance: np.ndarray
    lengthscales: np.ndarray
    column_notes: tuple[str, ...]
    irrelevant: tuple[str, ...]
    solver: str
    converged: bool
    trouble: tuple[str, ...]
    rows: np.ndarray
    error: np.ndarray | float | None = None
    baseline_error: np.ndarray | float | None = None
    noise: np.ndarray | float | None = None
    coverage: np.ndarray | float | None = None
    standardized_residuals: np.ndarray | None = None
    predictions: np.ndarray | None = None
    residuals: np.ndarray | None = None
    covered: np.ndarray | None = None
    backtest: Backtest | None = None

    def _column_rows(self) -> list[tuple[str, ...]]:
        order = np.argsort(-self.relevance, kind="stable")
        rows: list[tuple[str, ...]] = []
        for index in order[:_SHOWN_COLUMNS]:
            lengthscale = f"{self.lengthscales[index]:.4g}" if np.isfinite(self.lengthscales[index]) else "-"
            rows.append((self.columns[index], f"{self.relevance[index]:.3f}", lengthscale, self.column_notes[index]))
        if len(order) > _SHOWN_COLUMNS:
            most = self.relevance[order[_SHOWN_COLUMNS]]
            rows.append((f"{len(order) - _SHOWN_COLUMNS:,} more", f"≤ {most:.3f}", "", ""))
        return rows

    def __repr__(self) -> str:
        label_width = max(len(label) for label, _ in self.facts)
        lines = [self.title, "", *(f"{label:<{label_width}}  {_printable(value)}" for label, value in self.facts), ""]
        table = [[_printable(cell) for cell in row] for row in (_HEADER, *self._column_rows())]
        widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
        for name, relevance, lengthscale, note in table:
            lines.append(f"{name:<{widths[0]}}  {relevance:>{widths[1]}}  {lengthscale:>{widths[2]}}  {note}".rstrip())
        lines += ["", "Trouble:" if self.trouble else "No trouble found."]
        lines += [textwrap.fill(f"- {_printable(text)}", 100, subsequent_indent="  ") for text in self.trouble]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str = "td") -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(c)}</{tag}>' for c in cells) + "</tr>"

        trouble = "".join(f"<li>{escape(text)}</li>" for text in self.trouble)
        # The classes keep a notebook from reading dollar signs in a name as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self.title)}</b></p>'
            f"<table>{''.join(map(row, self.facts))}</table>"
            f"<table>{row(_HEADER, 'th')}{''.join(map(row, self._column_rows()))}</table>"
            + (f"<p><b>Trouble</b></p><ul>{trouble}</ul>" if trouble else "<p>No trouble found.</p>")
            + "</div>"
        )


def _printable(text: str) -> str:
    """Text with line breaks and terminal controls spelled out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)

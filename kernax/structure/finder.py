"""`search`: from data to a tuned model whose kernel was found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernax.arrays import transforming
from kernax.checks import column_names, require_at_most
from kernax.engine import engine
from kernax.kernels import Constant, Kernel, Sum
from kernax.model import Ridge
from kernax.objectives import Objective
from kernax.parameters import replace
from kernax.precision import entry_point, to_numpy
from kernax.progress import progress_bar, show_progress
from kernax.solvers import Auto, SolverError
from kernax.solvers.rows import Data
from kernax.structure.bases import Axis
from kernax.structure.built_in import BuiltIn
from kernax.structure.explorer import Explorer, telling_rows
from kernax.structure.moves import Given
from kernax.structure.terms import Structure
from kernax.structure.trial import Setting, held_and_priors
from kernax.structure.words import Measure, number, phrase
from kernax.tuning import TuningInterrupted, tune
from kernax.tuning.repeats import merge_copies
from kernax.tuning.tune import require_objective

SEARCH_ROWS = 1024

_MOST_COLUMNS, _MOST_BASES, _FEWEST_ROWS = 8, 16, 4

# How many candidates are returned, and how many of them are tuned on a user's objective.
_RANKED, _FINALISTS = 10, 5


@dataclass(frozen=True)
class Candidate:
    """One tuned structure.

    Attributes:
        model: An ordinary `Ridge`.
        loss: What it was ranked by; lower is better. By default −log p(y, structure), in nats.
    """

    model: Ridge
    loss: float
    _structure: Structure = field(repr=False)
    _columns: tuple[tuple[str, float], ...] = field(repr=False)
    _sizes: tuple[float, ...] = field(repr=False)
    _noise: float = field(repr=False)

    def terms(self, unit: str | None = None) -> list[str]:
        """Each additive term of the model's kernel in words, in the kernel's order. `unit` is that of X."""
        measures = [Measure.of(name, span, unit) for name, span in self._columns]
        return [phrase(term, measures) for term in self._structure.terms]

    def describe(self, unit: str | None = None) -> str:
        """The model in plain words, with each term's standard deviation over the data. `unit` is that of X."""
        noise, level = number(self._noise, 2), "0" if self.model.mean == "zero" else "a constant"
        if not self._sizes:
            return f"No structure was found: y is noise of standard deviation {noise} about {level}."
        lines = [f"- {words} (±{number(size, 2)})" for words, size in zip(self.terms(unit), self._sizes, strict=True)]
        return "\n".join(
            ["y is the sum of:" if level == "0" else "y is the sum of a constant and:", *lines, f"- noise (±{noise})"]
        )


@dataclass(frozen=True)
class SearchResult:
    """The outcome of `search`.

    Attributes:
        candidates: The best structures, the best first.
        evaluations: How many losses were computed.
    """

    candidates: tuple[Candidate, ...] = field(repr=False)
    evaluations: int

    @property
    def model(self) -> Ridge:
        """The best candidate's."""
        return self.candidates[0].model

    def describe(self, unit: str | None = None) -> str:
        """The best model in plain words. `unit` is that of X, such as "years"; a column called "year" needs none."""
        return self.candidates[0].describe(unit)

    def __str__(self) -> str:
        return self.describe()


@entry_point
def search(
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    base_kernels: Sequence[Kernel] | None = None,
    objective: Objective | Callable | None = None,
    mean: str = "constant",
    progress: bool = True,
    seed: int = 0,
) -> SearchResult:
    """Find a kernel for y among sums, products and changepoints of base kernels, and tune it.

    It moves to the most probable structure that lies one change away, until there is none. A structure's probability
    is p(y | structure) p(structure), with its parameters integrated out, so a needless part lowers it.

    Args:
        X: (n,), or (n, d) with at most 8 columns.
        y: (n,) or (n, t). Outputs share the kernel.
        sample_weight: A number or (n,).
        base_kernels: By default smooth, rough, random-walk, linear and periodic ones on each column.
        objective: As in `tune`. The five most probable structures are tuned on it, and ranked by it.
        mean: The model's: "constant" or "zero".
        progress: Whether to show a bar on runs of more than a few seconds.
        seed: Seeds the choice of 1,024 rows on which a larger set is searched.

    Raises:
        TuningInterrupted: On Ctrl-C, with a `SearchResult` of the best structures so far.

    Examples:
        >>> import kernax as kx
        >>> t = np.arange(100.0)
        >>> y = 0.1 * t + np.sin(2 * np.pi * t / 7) + 0.1 * np.random.default_rng(0).normal(size=100)
        >>> kx.search(t, y).candidates[0].terms("days")
        ['a linear trend', 'a cycle of 7.0 days']
    """
    if transforming():
        raise ValueError("search runs a Python loop, so it cannot be traced.")
    if mean not in ("constant", "zero"):
        raise ValueError(f'mean must be "constant" or "zero", got {mean!r}. A trend is found as a term.')
    if objective is not None:
        require_objective(objective)
    whole, axes, kernels = _checked(X, y, sample_weight, base_kernels)
    names = column_names(X) or (["x"] if whole.X.shape[1] == 1 else [f"x{c}" for c in range(whole.X.shape[1])])
    names = [name] if isinstance(name := getattr(X, "name", None), str) and np.ndim(X) == 1 else names
    columns = tuple(zip(names, np.ptp(whole.X, axis=0).tolist(), strict=True))
    with show_progress(progress), progress_bar("Searching", unit=" evaluations") as bar:
        rows = whole.subset(telling_rows(whole, SEARCH_ROWS, np.random.default_rng(seed)))
        setting = Setting(rows, bar.update, mean)
        moves = BuiltIn(setting, axes, whole) if kernels is None else Given(setting, axes, kernels)
        explorer = Explorer(
            moves, lambda trial: bar.set_postfix_str(f"{len(trial.start.terms)} terms, loss {trial.score:.6g}", False)
        )

        def result(ranked: list[tuple[Structure, float]]) -> SearchResult:
            found = (_candidate(setting, structure, loss, columns) for structure, loss in ranked)
            # Different starts may have ended alike.
            distinct = {tuple(each.terms()): each for each in reversed(list(found))}
            return SearchResult(tuple(sorted(distinct.values(), key=lambda each: each.loss)), setting.evaluations)

        def explored() -> list[tuple[Structure, float]]:
            return [(trial.structure, trial.score) for trial in explorer.ranked()[:_RANKED]]

        def tuned(structure: Structure) -> tuple[Structure, float]:
            model, priors = setting.model(structure)
            held, priors = held_and_priors(priors)
            options: dict = {"priors": priors} if objective is None else {"objective": objective}
            # The scans have chosen among the optima of the built-in kernels, but not of a user's.
            options["starts"] = 0 if kernels is None or objective is None else None
            end = tune(replace(model, solver=Auto()), X, y, sample_weight, frozen=held, seed=seed, **options)
            return structure.tuned(end.model.kernel.additive_terms()[1:], end.model.lam), end.loss

        try:
            with engine(host=True):
                explorer.explore(wide=True)
            if not (ranked := explored()):
                raise SolverError(
                    "No kernel gives a finite likelihood. Check base_kernels with kernax.testing.check_kernel."
                )
            if objective is not None:
                ranked = sorted((tuned(structure) for structure, _ in ranked[:_FINALISTS]), key=lambda pair: pair[1])
            elif len(rows.X) < len(whole.X):
                ranked[0] = tuned(ranked[0][0])[0], ranked[0][1]
        except KeyboardInterrupt:
            raise TuningInterrupted(result(explored() or [(moves.empty(), np.nan)])) from None
    return result(ranked)


def _checked(X: Any, y: Any, sample_weight: Any, base_kernels: Any) -> tuple[Data, list[Axis], list[Kernel] | None]:
    data = merge_copies(Data(*(np.asarray(array, float) for array in to_numpy(Data.checked(X, y, sample_weight)[0]))))
    data = data.subset(np.flatnonzero(data.weight))
    require_at_most(
        data.X.shape[1], _MOST_COLUMNS, "The number of columns that search takes (KernelRegressor takes more)"
    )
    axes = [Axis.of(data.X, column) for column in np.flatnonzero(np.ptp(data.X, axis=0)).tolist()]
    if len(data.X) < _FEWEST_ROWS or not axes:
        raise ValueError(f"search needs at least {_FEWEST_ROWS} rows of positive weight, and an X that varies.")
    if base_kernels is None:
        return data, axes, None
    kernels = [base_kernels] if isinstance(base_kernels, Kernel) else list(base_kernels)
    if not kernels or not all(isinstance(kernel, Kernel) for kernel in kernels):
        raise ValueError(
            f"base_kernels must be kernels such as [RBF(), Periodic()], with their brackets, got {kernels}."
        )
    require_at_most(len(kernels), _MOST_BASES, "The number of base kernels")
    kernels = [
        kernel.with_column_names(names) if (names := column_names(X)) else kernel for kernel in to_numpy(kernels)
    ]
    for kernel in kernels:
        Ridge(kernel).check_against(data)
    return data, axes, kernels


def _candidate(setting: Setting, structure: Structure, loss: float, columns: tuple) -> Candidate:
    """With the largest term first. The constant term is left out, since the fitted mean does the same."""
    model, (X, y, weight) = setting.model(structure)[0], setting.data
    alpha = model.fit(X, y, weight).coef
    sizes = [float(np.sqrt(np.mean(np.var(term.kernel.matvec(X, X, alpha), axis=0)))) for term in structure.terms]
    order = np.argsort(sizes)[::-1]
    structure = structure.keeping(structure.terms[index] for index in order)
    terms = tuple(term.kernel for term in structure.terms) or (Constant(setting.variance * (setting.mean != "zero")),)
    model = replace(model, kernel=Sum(terms) if len(terms) > 1 else terms[0], solver=Auto())
    noise = float(np.sqrt(structure.lam / np.median(weight)))
    return Candidate(model, float(loss), structure, columns, tuple(sizes[index] for index in order), noise)

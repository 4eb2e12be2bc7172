"""The structures that lie one change away."""

import abc
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from kernax.kernels import Kernel
from kernax.kernels.guess import Guess
from kernax.structure import bases
from kernax.structure.bases import Axis
from kernax.structure.scans import Scan
from kernax.structure.terms import Factor, Structure, Term
from kernax.structure.trial import Setting, Trial

_MOST_TERMS, _MOST_FACTORS = 10, 4

# A term may be needless if the logarithm of its variance is this uncertain.
_DOUBTFUL = 0.7

# The shares of the rows at which a term's change is first placed.
_CHANGES = (0.2, 0.5, 0.8)


class Moves(abc.ABC):
    """A grammar: where a search starts, and what it may try next."""

    def __init__(self, setting: Setting, axes: Sequence[Axis]):
        self.setting, self.axes = setting, {axis.column: axis for axis in axes}

    def empty(self) -> Structure:
        """Noise alone."""
        return Structure((), self.setting.variance * float(np.median(self.setting.data.weight)))

    @abc.abstractmethod
    def starts(self) -> list[Structure]:
        """The first structures."""

    @abc.abstractmethod
    def called_for(self, trial: Trial) -> Iterator[Structure]:
        """The few additions to which the residuals point."""

    @abc.abstractmethod
    def others(self, trial: Trial) -> Iterator[Structure]:
        """Every other addition or exchange."""

    def simpler(self, trial: Trial) -> Iterator[Structure]:
        """Without one term that the data does not hold firmly, and without all of them."""
        structure = trial.structure
        doubtful = [index for index in range(len(structure.terms)) if trial.doubt(index) > _DOUBTFUL]
        yield structure.keeping(term for index, term in enumerate(structure.terms) if index not in doubtful)
        yield from map(structure.swapping, doubtful)

    def allows(self, structure: Structure) -> bool:
        """Whether it is within the limits on size."""
        return len(structure.terms) <= _MOST_TERMS and all(len(t.factors) <= _MOST_FACTORS for t in structure.terms)

    def _term(self, *factors: Factor, start: float | None = None) -> Term:
        return bases.term(self.setting.variance, self.setting.roughness, *factors, start=start)

    def _fewer_factors(self, structure: Structure) -> Iterator[Structure]:
        for index, term in enumerate(structure.terms):
            for gone in term.factors[1:]:
                kept = (factor for factor in term.factors if factor is not gone)
                yield structure.swapping(index, self._term(*kept, start=term.variance * gone.size))

    def _changes(self, structure: Structure) -> Iterator[Structure]:
        """A term that ends, begins, or goes on with other values."""
        for (index, term), axis in itertools.product(enumerate(structure.terms), self.axes.values()):
            if (
                term.factor("before", "after")
                or term.kind == "trend"
                or term.factors[0].column not in (None, axis.column)
            ):
                continue
            for place in np.quantile(self.setting.data.X[:, axis.column], _CHANGES):
                before, after = (term.times(axis.gate(place, side, axis.span / 20)) for side in (False, True))
                yield from (structure.swapping(index, *terms) for terms in ([before], [after], [before, after]))

    def _steps(self, structure: Structure, scan: Scan, slack: float) -> Iterator[Structure]:
        for axis in self.axes.values():
            if (peak := scan.step(axis)) and peak.gain + slack > (gate := axis.gate(peak.place, True)).cost:
                yield structure.plus(self._term(gate, start=peak.variance))


class Given(Moves):
    """A user's base kernels, each on the columns that it chooses."""

    def __init__(self, setting: Setting, axes: Sequence[Axis], kernels: Sequence[Kernel]):
        super().__init__(setting, axes)
        self.kernels, (X, y, _) = kernels, map(np.asarray, setting.data)
        self.guess = Guess(X, (y - y.mean(axis=0))[:, setting.output], 1.0, None, len(X), {})

    def _factors(self, guess: Guess) -> Iterator[tuple[Factor, float]]:
        """Each kernel at a few starts, with its typical size."""
        for index, kernel in enumerate(self.kernels):
            typical, used = kernel.start(self.guess)[0], list[float]()
            guesses = [guess._replace(used=used), guess._replace(used=used, fine=True)]
            guesses += [guess._replace(used=[], cycles=cycles) for cycles in (0.5, 1.0) if kernel.multimodal]
            for started, size in map(kernel.start, guesses):
                yield bases.given(index, started, typical, len(guess.X), size), size

    def starts(self) -> list[Structure]:
        noise = Structure((), float(self.setting.noise.median))
        return [noise.plus(self._term(factor)) for factor, _ in self._factors(self.guess)]

    def called_for(self, trial: Trial) -> Iterator[Structure]:
        structure, scan = trial.structure, Scan(trial.point.model, self.setting.data)
        for factor, size in self._factors(self.guess._replace(y=scan.alpha[:, self.setting.output])):
            yield structure.plus(self._term(factor, start=structure.lam / size))
        for (factor, size), (index, term) in itertools.product(self._factors(self.guess), enumerate(structure.terms)):
            yield structure.swapping(index, self._term(*term.factors, factor, start=term.variance / size))

    def others(self, trial: Trial) -> Iterator[Structure]:
        structure = trial.structure
        yield from self._fewer_factors(structure)
        yield from self._changes(structure)
        for (factor, _), (index, term) in itertools.product(self._factors(self.guess), enumerate(structure.terms)):
            yield structure.swapping(index, self._term(factor, *term.factors[1:]))

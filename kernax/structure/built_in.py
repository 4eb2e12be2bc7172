"""The search's own grammar: smooth, rough, random-walk, linear and periodic kernels on each column."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernax.kernels.guess import Guess
from kernax.kernels.spectrum import Spectrum
from kernax.solvers.rows import Data
from kernax.structure import bases
from kernax.structure.bases import COST, Axis
from kernax.structure.moves import Moves
from kernax.structure.scans import Peak, Scan
from kernax.structure.terms import Factor, Structure, Term
from kernax.structure.trial import Setting, Trial

# The kinds of term that can follow anything slow enough.
_WANDERING = ("walk", "smooth", "very smooth", "rough")

# The periods that are scanned, from the spectrum of y and from that of the residuals, and how many are then tried.
_FROM_Y, _FROM_RESIDUALS, _TRIED = 8, 12, 3

# A wave counts from this share of its cycle's variance, and starts as a cycle of this lengthscale.
_LEAST_WAVE, _NEARLY_SINE = 0.03, 4.0


class _Option(NamedTuple):
    """A new cycle, with the nats that it should gain beyond its cost."""

    net: float
    peak: Peak
    exact: bool


class BuiltIn(Moves):
    """`whole` holds all the rows, whose spectrum resolves periods that a sample cannot."""

    def __init__(self, setting: Setting, axes: Sequence[Axis], whole: Data):
        super().__init__(setting, axes)
        X, y = np.asarray(whole.X), np.asarray(whole.y - whole.y[0])[:, setting.output]
        self.periods = {axis.column: 1 / Spectrum(X[:, axis.column], y, len(y)).fundamentals for axis in axes}

    def starts(self) -> list[Structure]:
        noise = Structure((), float(self.setting.noise.median))
        if len(self.axes) > 1:
            additive = (self._term(axis.very_smooth()) for axis in self.axes.values())
            return [noise.plus(self._term(bases.joint(self.setting.data.X))), noise.plus(*additive)]
        (axis,) = self.axes.values()
        slow = map(self._term, (axis.trend(), axis.walk(), axis.smooth(), axis.rough()))
        calendar = (self._cycle(axis, Peak(0, period, 0, bases.SHAPE), True) for period in axis.calendar)
        return [noise.plus(*slow, *calendar)]

    def called_for(self, trial: Trial) -> Iterator[Structure]:
        structure, scan = trial.structure, Scan(trial.point.model, self.setting.data)
        for axis in self.axes.values():
            yield from (structure.plus(term) for net, term in self._cycles(structure, scan, axis, 2) if net > 0)
            yield from self._bends(structure, scan, axis, 0.0)
        yield from self._steps(structure, scan, 0.0)
        cycles = [(index, term) for index, term in enumerate(structure.terms) if term.kind == "cycle"]
        for index, term in cycles:
            if not term.factor("growth") and trial.doubt(index) < 1:
                yield structure.swapping(index, term.times(self._axis(term).growth()))
            if _period(term) not in self._axis(term).calendar:
                yield from (structure.swapping(index, *waves) for waves in self._waves(term, scan))
        # A short cycle's shape may depend on the place in a long one, as a day's does on the week.
        for (_, first), (_, second) in itertools.combinations(cycles, 2):
            if all(_is_exact(term.factors[0]) for term in (first, second)):
                both = (term.factors[0]._replace(cost=COST) for term in (first, second))
                yield structure.plus(self._term(*both, start=min(first.variance, second.variance) / 4))

    def simpler(self, trial: Trial) -> Iterator[Structure]:
        yield from super().simpler(trial)
        # One term in place of all those that share the slow changes.
        kept = (structure := trial.structure).keeping(t for t in structure.terms if t.kind in ("cycle", "after"))
        for axis in self.axes.values() if len(self.axes) == 1 else ():
            lengths = (float(term.factors[0].bare.lengthscale) for term in structure.terms if term.kind == "smooth")
            yield kept.plus(self._term(axis.very_smooth(min([axis.span, *lengths]) / 3)))

    def others(self, trial: Trial) -> Iterator[Structure]:
        structure, scan = trial.structure, Scan(trial.point.model, self.setting.data)
        yield from self._fewer_factors(structure)
        yield from self._steps(structure, scan, np.inf)
        yield from self._changes(structure)
        for axis in self.axes.values():
            yield from self._additions(structure, scan, axis)
            if any(term.kind in _WANDERING for term in structure.terms):
                yield from self._without_wandering(structure, axis)
        for index, term in enumerate(structure.terms):
            yield from (structure.swapping(index, other) for other in self._like(term))

    def _additions(self, structure: Structure, scan: Scan, axis: Axis) -> Iterator[Structure]:
        yield from self._bends(structure, scan, axis)
        cycles = [term for _, term in self._cycles(structure, scan, axis, 1)]
        yield from map(structure.plus, [*cycles, *self._halves(cycles[:1], axis)])
        present = [[(factor.kind, factor.column) for factor in term.factors] for term in structure.terms]
        alone = axis.trend(), axis.walk(), axis.smooth(), axis.very_smooth(), axis.rough()
        # A new term starts small enough to leave the fit as it is.
        share = min(1, 10 * structure.lam / self.setting.variance)
        for new in (*map(self._term, alone), self._term(axis.trend(), axis.trend()._replace(cost=COST))):
            if [(factor.kind, factor.column) for factor in new.factors] not in present:
                yield structure.plus(new._replace(variance=share * new.variance))

    def _without_wandering(self, structure: Structure, axis: Axis) -> Iterator[Structure]:
        """A wandering term may have taken the place of a cycle or a bend, which its residuals then cannot show."""
        lasting = structure.keeping(term for term in structure.terms if term.kind not in _WANDERING)
        yield from (lasting.plus(self._term(factor)) for factor in (axis.walk(), axis.smooth(), axis.rough()))
        has_trend = any(term.kind == "trend" and term.factors[0].column == axis.column for term in lasting.terms)
        straight = lasting if has_trend else lasting.plus(self._term(axis.trend()))
        scan = Scan(self.setting.model(straight._replace(lam=self.empty().lam / 3))[0], self.setting.data)
        yield from self._bends(straight, scan, axis)
        cycles = [term for _, term in self._cycles(lasting, scan, axis, 0.5)]
        for term in cycles:
            yield from (lasting.plus(term), lasting.plus(term, self._term(axis.smooth())), structure.plus(term))
        yield from map(structure.plus, self._halves(cycles[:1], axis))

    def _bends(self, structure: Structure, scan: Scan, axis: Axis, slack: float = np.inf) -> Iterator[Structure]:
        if (peak := scan.bend(axis)) and peak.gain + slack > axis.bend(peak.place)[1].cost:
            yield structure.plus(self._term(*axis.bend(peak.place), start=peak.variance))

    def _halves(self, terms: list[Term], axis: Axis) -> Iterator[Term]:
        middle = float(np.median(self.setting.data.X[:, axis.column]))
        return (term.times(axis.gate(middle, after, axis.span / 20)) for term in terms for after in (False, True))

    def _like(self, term: Term) -> Iterator[Term]:
        """The term with one factor exchanged or added."""
        (first, *rest), own = term.factors, self._axis(term)
        if first.kind in _WANDERING:
            length = own.span if first.kind == "walk" else float(first.bare.lengthscale)
            for other in (own.walk(), own.smooth(length), own.very_smooth(length / 2), own.rough(2 * length)):
                yield self._term(other, *rest, start=term.variance * first.size / other.size)
        if first.kind == "cycle":
            period, shape = _period(term), float(first.bare.lengthscale)
            steady = [factor for factor in rest if "drift" not in factor.kind]
            for smoothly in (False, True):
                yield self._term(first, own.drift(period, smoothly, own.span / 2), *steady, start=term.variance)
            for multiple in filter(lambda multiple: multiple * period < own.span / 2, (2, 3)):
                longer = own.cycle(multiple * period, shape / multiple, _is_exact(first))
                yield self._term(longer, *rest, start=term.variance)
        for axis in self.axes.values() if first.kind != "after" else ():
            others = [axis.trend()] + [axis.growth()] * (first.kind != "trend" and not term.factor("growth"))
            others += [axis.very_smooth(axis.span)] * (first.column not in (None, axis.column))
            for other in others:
                yield self._term(*term.factors, other._replace(cost=COST), start=term.variance / other.size)

    def _axis(self, term: Term) -> Axis:
        """That of its first factor, or any if that has all the columns."""
        return self.axes.get(term.factors[0].column or 0) or next(iter(self.axes.values()))

    def _cycle(self, axis: Axis, peak: Peak, exact: bool) -> Term:
        cycle = axis.cycle(peak.place, peak.lengthscale, exact)
        return self._term(cycle, axis.drift(peak.place), start=peak.variance)

    def _cycles(self, structure: Structure, scan: Scan, axis: Axis, fewest: float) -> list[tuple[float, Term]]:
        """New cycles that repeat at least `fewest` times, each with its gain less its cost, the best first."""
        free = np.append(self.periods[axis.column][:_FROM_Y], scan.likely_periods(axis)[:_FROM_RESIDUALS])
        periods = np.append(free, np.unique(axis.whole_periods(free)))
        taken = [_period(t) for t in structure.terms if t.kind == "cycle" and t.factors[0].column == axis.column]
        new = np.all(axis.cycles_apart(periods[:, None], np.array([*taken, *axis.calendar])) > 0.5, axis=1)
        if not len(kept := np.flatnonzero(new & (fewest * periods <= axis.span))):
            return []
        options, best = [], list[_Option]()
        for peak, exact in zip(scan.cycles(axis, periods[kept]), (kept >= len(free)).tolist(), strict=True):
            # The data pins a free period down, which costs about the logarithm of the number of cycles.
            cost = axis.cycle_cost(peak.place, exact) + (not exact) * np.log(2 * axis.span / peak.place)
            options.append(_Option(peak.gain - cost, peak, exact))
        for option in sorted(options, key=lambda option: -option.net):
            alike = (other.peak.place for other in best if other.exact == option.exact)
            best += [option] * all(axis.cycles_apart(option.peak.place, period) > 0.7 for period in alike)
        return [(option.net, self._cycle(axis, option.peak, option.exact)) for option in best[:_TRIED]]

    def _waves(self, term: Term, scan: Scan) -> Iterator[list[Term]]:
        """The strongest waves of a cycle as cycles of their own. It may have taken unrelated ones as harmonics."""
        axis, X = self._axis(term), scan.X
        part = np.asarray(term.kernel.matvec(X, X, scan.alpha[:, self.setting.output]))
        frequencies, shares = Guess(X[:, [axis.column]], part - part.mean(), 1.0, None).waves(_TRIED)
        strong = (shares > _LEAST_WAVE) & (frequencies[:, 0] * axis.span > 1)
        periods, variances = 1 / frequencies[strong, 0], shares[strong] * part.var()
        if not len(periods) or (len(periods) == 1 and axis.cycles_apart(periods[0], _period(term)) < 0.5):
            return
        for rounds in (False, True)[: 1 + bool(len(axis.whole_periods(periods)))]:
            waves = []
            for period, variance in zip(periods, variances, strict=True):
                whole = axis.whole_periods(np.array([period]))[: int(rounds)]
                waves.append(self._cycle(axis, Peak(0, [*whole, period][0], variance, _NEARLY_SINE), bool(len(whole))))
            yield waves


def _period(term: Term) -> float:
    return float(term.factors[0].bare.period)


def _is_exact(cycle: Factor) -> bool:
    return None in cycle.priors.values()

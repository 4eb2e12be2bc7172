"""The base kernels along one column, with priors in terms of its span and of y's variance."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernax.arrays import Array
from kernax.kernels import RBF, Changepoint, Cycle, Growth, Kernel, Linear, Matern, RandomWalk, Shifted
from kernax.parameters import parameters
from kernax.structure.terms import Factor, Term
from kernax.tuning.priors import LogNormal

# The prior median of each kind of term's variance, as a share of y's, and the power of y's roughness that scales it.
# They are near the mean of what tuning finds on the series of the M1 and tourism competitions, and on those of M3 that
# the benchmark leaves out.
_SHARES = {"trend": (2.0, -0.2), "walk": (0.2, 0.4), "smooth": (0.2, 0.0), "rough": (0.05, 0.4), "cycle": (0.07, 0.6)}
_OTHER_SHARE, _TYPICAL_ROUGHNESS, _LEAST_ROUGHNESS = 0.3, 0.1, 0.003

# The width of a prior on a logarithm, and that where little is known.
SIGMA, _WIDE_SIGMA = 1.5, 2.0

# The nats that a factor costs beyond what its parameters do: most kinds, the four that a search starts with, and a
# gate, which would otherwise serve to fence off a few wild rows.
COST, _COMMON_COST, _GATE_COST = 2.0, 0.2, 4.0

# A cycle's typical lengthscale, and the periods over which its shape typically drifts.
SHAPE, _DRIFT_PERIODS = 0.8, 30

# How closely a free period is held to the peak from which it came.
_PERIOD_SIGMA = 0.3

# Gaps within this share of one another are a grid's, as those of months are.
_SAME_GAP = 0.15


def term(variance: float, roughness: float, *factors: Factor, start: float | None = None) -> Term:
    """A term for a y of this variance and roughness, which begins at its prior's median or at `start`."""
    share, power = _SHARES.get(kind := factors[0].kind, (_OTHER_SHARE, 0.0))
    share *= (max(roughness, _LEAST_ROUGHNESS) / _TYPICAL_ROUGHNESS) ** power
    median = variance * share / math.prod(factor.size for factor in factors)
    return Term(start or median, LogNormal(median, SIGMA if kind in _SHARES else _WIDE_SIGMA), factors)


class Axis(NamedTuple):
    """One column of X.

    Attributes:
        alone: Whether X has no other.
        gap: The typical one between neighbouring values.
        is_grid: Whether most gaps are the same.
        calendar: Periods that are likely before any data is seen.
    """

    column: int
    alone: bool
    low: float
    high: float
    gap: float
    is_grid: bool
    calendar: tuple[float, ...] = ()

    @staticmethod
    def of(X: Array, column: int, calendar: Sequence[float] = ()) -> Axis:
        """For a column that varies. Of the `calendar`, it keeps the periods that the rows can show."""
        values = np.unique(X[:, column])
        median = np.quantile(gaps := np.diff(values), 0.5, method="lower")
        gap, span = gaps[alike := np.abs(gaps - median) <= _SAME_GAP * median].mean(), values[-1] - values[0]
        shown = tuple(period for period in calendar if 1.9 * gap <= period <= span / 1.25)
        return Axis(column, X.shape[1] == 1, values[0], values[-1], gap, bool(alike.mean() > 0.6), shown)

    @property
    def span(self) -> float:
        return self.high - self.low

    def whole_periods(self, periods: np.ndarray) -> np.ndarray:
        """On a grid, the whole numbers of gaps that the data could not tell from these periods."""
        whole = np.maximum(np.round(periods / self.gap), 2) * self.gap
        return whole[(self.cycles_apart(whole, periods) < 1 / 3) & self.is_grid]

    def cycles_apart(self, first: Any, second: Any) -> Any:
        """By how many cycles two periods differ across the data."""
        return np.abs(1 / first - 1 / second) * self.span

    def _factor(self, kind: str, kernel: Kernel, priors: dict, cost: float = COST, variant: Any = "") -> Factor:
        cost = _COMMON_COST + (not self.alone) if kind in _SHARES and kind != "cycle" else cost
        factor = Factor(kind, self.column, kernel, priors, cost, variant)
        return factor if self.alone else factor.on(self.column)

    def _radial(self, kind: str, kernel: Any, median: float, start: float | None) -> Factor:
        return self._factor(kind, kernel(start or median), {"lengthscale": LogNormal(median, SIGMA)})

    def trend(self, origin: float | None = None) -> Factor:
        """A straight line through 0 at the origin, or the middle."""
        origin = (self.low + self.high) / 2 if origin is None else origin
        return self._factor("trend", Shifted(Linear(), origin), {})._replace(size=self.span**2)

    def walk(self) -> Factor:
        return self._factor("walk", RandomWalk(self.low - self.span), {})._replace(size=self.span)

    def smooth(self, start: float | None = None) -> Factor:
        return self._radial("smooth", lambda length: Matern(length, 1.5), 0.35 * self.span, start)

    def very_smooth(self, start: float | None = None) -> Factor:
        return self._radial("very smooth", RBF, 0.2 * self.span, start)

    def rough(self, start: float | None = None) -> Factor:
        # Half way, in logarithms, from one gap to the whole span.
        median = np.sqrt(self.gap * self.span)
        return self._radial("rough", lambda length: Matern(length, 0.5), median, start)

    def drift(self, period: float, smoothly: bool = False, start: float | None = None) -> Factor:
        """Lets a cycle's shape change, over tens of periods."""
        if smoothly:
            return self._radial("smooth drift", RBF, 10 * period, start)
        return self._radial("drift", lambda length: Matern(length, 0.5), _DRIFT_PERIODS * period, start)._replace(
            cost=0.0
        )

    def growth(self) -> Factor:
        return self._factor("growth", Growth(1.0, (self.low, self.high)), {"ratio": LogNormal(1.0, 1.0)})

    def cycle(self, period: float, lengthscale: float = SHAPE, exact: bool = False) -> Factor:
        """With its period free near this one, or `exact` if that is the calendar's or a whole number of gaps."""
        priors = {"lengthscale": LogNormal(SHAPE, 1.0), "period": None if exact else LogNormal(period, _PERIOD_SIGMA)}
        variant = round(2 * self.span / period), exact
        return self._factor("cycle", Cycle(lengthscale, period), priors, self.cycle_cost(period, exact), variant)

    def cycle_cost(self, period: float, exact: bool) -> float:
        if period in self.calendar:
            return _COMMON_COST
        if exact:
            return 1 + 1.5 * np.log(period / self.gap)
        # The true prior is half even in the frequency and half in its logarithm.
        density = (min(2 * self.gap / period, 1) + 1 / np.log(max(self.span / self.gap, 3))) / 2
        return 1 + self.is_grid * np.log(2) - np.log(density * _PERIOD_SIGMA * np.sqrt(2 * np.pi))

    def gate(self, location: float, after: bool, width: float | None = None) -> Factor:
        """Switches a term on or off: at once, or with a `width` from which that and the location are tuned."""
        kernel = Changepoint(float(not after), float(after), location, width or self.gap / 50)
        priors: dict = {"first.value": None, "second.value": None}
        priors |= {"width": LogNormal(self.span / 100, SIGMA)} if width else {"width": None, "location": None}
        cost = _GATE_COST + np.log(np.clip(self.span / self.gap, 2, 100 if width else None))
        variant = round((location - self.low) / (width or self.gap)), bool(width)
        return self._factor("after" if after else "before", kernel, priors, cost, variant)

    def bend(self, location: float) -> tuple[Factor, Factor]:
        """A change of slope. It has a part of the span in which to move y, and a vaguer place than a step."""
        line, gate = self.trend(location), self.gate(location, True)
        return line._replace(size=line.size / 9), gate._replace(cost=COST + np.log(self.span / self.gap) / 1.5)


def joint(X: Array) -> Factor:
    """A smooth function of all the columns together."""
    typical = np.where((spread := (X - X[0]).std(axis=0)) > 0, spread, 1.0) * np.sqrt(X.shape[1])
    return Factor("joint", None, Matern(typical), {"lengthscale": LogNormal(typical, SIGMA)}, COST)


def given(index: int, kernel: Kernel, typical: Kernel, rows: int, size: float) -> Factor:
    """A user's base kernel at these values, under priors about `typical` ones."""
    priors, cost, variant = {}, COST, [index]
    for leaf, usual in zip(parameters(kernel), parameters(typical), strict=True):
        if leaf.role == "period":
            priors[leaf.path], cost = LogNormal(leaf.value, _PERIOD_SIGMA), cost + np.log(rows) / 2
            variant.append(np.round(20 * np.log(leaf.value)).tolist())
        elif leaf.domain in ("positive", "non-negative") and np.all(usual.value > 0):
            priors[leaf.path] = LogNormal(usual.value, _WIDE_SIGMA)
    return Factor("given", None, kernel, priors, cost, variant, size)

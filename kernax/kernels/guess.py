"""What a kernel is told about the data when `tune` asks it for starting values."""

from typing import Any, NamedTuple

import numpy as np

from kernax.arrays import xp
from kernax.kernels.spectrum import Spectrum

# Standard errors by which neighbours along a column must be correlated for it to count.
_SIGNIFICANT = 4


class Guess(NamedTuple):
    """A sample of the data, and a source of variety. The plain best guess of a kernel with no cycles is traceable.

    Attributes:
        X: (n, d), the inputs as this kernel sees them.
        y: (n,), one output with its mean removed.
        variance: The share of y's variance that this kernel should explain.
        rng: None for the single best guess; otherwise each call should draw different values.
        rows: How many rows these are a sample of.
        spectra: Those computed so far, if they are to be kept.
        used: The frequencies that other parts of the kernel have taken.
        fine: Whether the best guess should be for the finest or faintest structure that the data shows.
        beats: Whether waves multiply, so that peaks lie at the sums and differences of their frequencies.
        cycles: If not 0, how many cycles the first period is to have across the data.
    """

    X: Any
    y: Any
    variance: float
    rng: np.random.Generator | None
    rows: int = 0
    spectra: dict | None = None
    used: list | None = None
    fine: bool = False
    beats: bool = False
    cycles: float = 0.0

    def factor(self, low: float, high: float) -> float:
        """1 for the best guess; otherwise a log-uniform draw from [low, high]."""
        return 1.0 if self.rng is None else float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def spread(self, shape: tuple[int, ...]) -> Any:
        """Each column's standard deviation (1 if constant), or for shape () or (1,) their root mean square."""
        spread = (self.X - self.X[0]).std(axis=0)
        if shape != spread.shape:
            spread = xp.full(shape, xp.sqrt(xp.mean(spread**2)))
        return xp.where(spread > 0, spread, 1.0)

    def lengthscale(self, typical: np.ndarray) -> np.ndarray:
        """A lengthscale near `typical`, which is one number or one per column. It varies down to the rows' spacing."""
        columns = self.X.shape[1]
        if not self.fine:
            return typical * self.factor(min(0.3, 3 * len(self.X) ** (-1 / columns)), 4)
        found = np.array([self._correlation_length(column) for column in range(columns)])
        return np.minimum(typical, found if np.shape(typical) == found.shape else found.min())

    def _correlation_length(self, column: int) -> float:
        """The distance along a column at which y's correlation halves, or infinity if it shows none."""
        order = np.argsort(self.X[:, column])
        x, y = self.X[order, column], self.y[order]
        if (nearest := y[1:] @ y[:-1]) > _SIGNIFICANT * np.linalg.norm(y[1:] * y[:-1]):
            for lag in 2 ** np.arange(1, len(y).bit_length() - 2):
                if y[lag:] @ y[:-lag] < nearest / 2:
                    return float(np.median(x[lag:] - x[:-lag])) or np.inf
        return np.inf

    def subset(self, rows: np.ndarray) -> Guess:
        """For the rows of a mask alone."""
        return self._replace(X=self.X[rows], y=self.y[rows] - self.y[rows].mean(), rows=int(self.rows * rows.mean()))

    def break_point(self, column: int) -> float:
        """The place along a column that best parts y's level, or the size of its steps."""
        order = np.argsort(self.X[:, column])
        x, y = self.X[order, column], self.y[order]
        if len(x) < 4:
            return float(x.mean())
        values = np.array([y, np.abs(np.gradient(y))])
        values, before = values - values.mean(axis=1, keepdims=True), np.arange(1, len(x))
        spread = np.where(values.any(axis=1), values.var(axis=1), 1)[:, None]
        last = np.argmax(np.max(values.cumsum(axis=1)[:, :-1] ** 2 / spread, axis=0) / (before * before[::-1]))
        return float(x[last : last + 2].mean())

    def spectrum(self, column: int) -> Spectrum:
        """The spectrum of y along one column."""
        known = {} if self.spectra is None else self.spectra
        if (key := hash((self.X[:, column].tobytes(), self.y.tobytes()))) not in known:
            known[key] = Spectrum(self.X[:, column], self.y, max(self.rows, len(self.y)))
        return known[key]

    def period(self, column: int) -> float:
        """The likeliest period that no other part has taken; otherwise a drawn one, or one beyond the data."""
        span = float(np.ptp(self.X[:, column])) or 1.0
        if self.cycles and not self.used:
            return 1 / self._one_of(np.array([self.cycles / span]))
        if self.rng is not None and self.rng.random() < 0.2:
            return self.factor(0.5, 4) * span
        frequency = self._one_of(self.spectrum(column).fundamentals)
        return (1 if self.rng is None else self.rng.choice([1, 1, 1, 1, 2, 3])) / frequency

    def _one_of(self, frequencies: np.ndarray) -> float:
        used = [] if self.used is None else self.used
        free = [frequency for frequency in frequencies if frequency not in used] or frequencies
        if self.rng is None:
            used.append(free[0])
        elif not self.beats:
            used.append(free[(self.rng.geometric(0.25) - 1) % len(free)])
        else:
            a, b = frequencies[(self.rng.geometric(0.3, 2) - 1) % len(frequencies)]
            related = [abs(a - other) for other in used] or [(a + b) / 2, abs(a - b) / 2, abs(a - b)]
            used.append(self.rng.choice([a, *related]) or a)
        return float(used[-1])

    def waves(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Frequencies (count, d) and shares of y's variance (count,) of waves, each the strongest in what is left.

        A trend counts as a wave of frequency 0. Taking each wave out keeps its side lobes from passing for peaks.
        """
        rest, taken = self.y - self.y.mean(), np.ones((len(self.y), 1))
        total = float(rest @ rest) or 1.0
        frequencies, shares = np.zeros((count, self.X.shape[1])), np.zeros(count)
        for index in range(count):
            candidates = self._replace(y=rest)._likely_waves()
            bases = [self._wave_basis(candidate) for candidate in candidates]
            explained = [np.sum((basis @ np.linalg.lstsq(basis, rest)[0]) ** 2) for basis in bases]
            # A factor of a product need explain nothing alone.
            best = int(np.argmax(explained[self.beats :])) + self.beats
            frequencies[index], shares[index] = candidates[best], explained[best] / total
            taken = np.hstack([taken, bases[best]])
            rest = rest - taken @ np.linalg.lstsq(taken, rest)[0]
        return frequencies, shares

    def _likely_waves(self) -> list[np.ndarray]:
        """Frequencies (d,) of a trend, of a wave along each column, and of products of waves along two or three."""
        columns = range(self.X.shape[1])
        waves = [np.zeros(len(columns)), *np.diag([self._one_of(self.spectrum(column).tones) for column in columns])]
        if len(columns) > 1:
            # A product of waves averages out along any one column, but its square shows each at twice its frequency.
            squared = self._replace(y=self.y**2)
            halves = np.array([squared._one_of(squared.spectrum(column).tones) / 2 for column in columns])
            rank = np.argsort(np.argsort([-squared.spectrum(column).power.max() for column in columns]))
            waves += [np.where(rank < count, halves, 0) for count in (2, 3)]
        return waves

    def _wave_basis(self, frequencies: np.ndarray) -> np.ndarray:
        """Columns that span a wave of any phase."""
        centred = self.X - self.X.mean(axis=0)
        ramps = centred / self.spread(self.X.shape[1:])
        waving, basis = np.flatnonzero(frequencies), np.ones((len(centred), 1))
        for angle in 2 * np.pi * (centred * frequencies).T[waving, :, None]:
            basis = np.hstack([basis * np.cos(angle), basis * np.sin(angle)])
        # The ramps take up a drifting amplitude, and a frequency between those that the spectrum tried.
        return np.hstack([basis, *(basis * ramps[:, [column]] for column in waving)]) if len(waving) else ramps

"""What a kernel is told about the data when `tune` asks it for starting values."""

from typing import NamedTuple

import numpy as np

# Frequencies tried per column, at most.
_MOST_FREQUENCIES = 2048


class Guess(NamedTuple):
    """A sample of the data, and a source of variety.

    Attributes:
        X: (n, d), the inputs as this kernel sees them.
        y: (n,), one output with its mean removed.
        variance: The share of y's variance that this kernel should explain.
        rng: None for the single best guess; otherwise each call should draw different values.
    """

    X: np.ndarray
    y: np.ndarray
    variance: float
    rng: np.random.Generator | None

    def factor(self, low: float, high: float) -> float:
        """1 for the best guess; otherwise a log-uniform draw from [low, high]."""
        return 1.0 if self.rng is None else float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def spread(self, shape: tuple[int, ...]) -> np.ndarray:
        """Each column's standard deviation (1 if constant), or for shape () or (1,) their root mean square."""
        spread = (self.X - self.X[0]).std(axis=0)
        if shape != spread.shape:
            spread = np.full(shape, np.sqrt(np.mean(spread**2)))
        return np.where(spread > 0, spread, 1.0)

    def spectrum(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Frequencies in cycles per unit, and the power of the detrended y at each, along one column."""
        x = self.X[:, column] - self.X[:, column].mean()
        distinct = np.unique(x)
        if len(distinct) < 4:
            return 1 / (4 * self.spread(self.X.shape[1:])[[column]]), np.ones(1)
        span = np.ptp(x)
        # Four frequencies per resolvable step, up to the Nyquist frequency of the typical gap.
        count = int(np.clip(2 * span / np.median(np.diff(distinct)), 8, _MOST_FREQUENCIES))
        detrended = self.y - np.polynomial.Polynomial.fit(x, self.y, 1)(x)
        bins = 32 * count
        binned = np.bincount(np.rint((x - x.min()) / (4 * span) * bins).astype(int), detrended, bins)
        return np.arange(2, count) / (4 * span), np.abs(np.fft.rfft(binned)[2:count]) ** 2

    def period(self, column: int) -> float:
        """The period of the strongest peak of the spectrum; otherwise of a drawn peak, or one beyond the data."""
        frequencies, power = self.spectrum(column)
        if self.rng is not None and self.rng.random() < 0.25:
            return self.factor(0.25, 2) / frequencies[0]
        bordered = np.pad(power, 1)
        peaks = np.flatnonzero((power >= bordered[:-2]) & (power >= bordered[2:]))
        peaks = peaks[np.argsort(-power[peaks])]
        rank = 0 if self.rng is None else min(self.rng.geometric(0.4), len(peaks)) - 1
        return float(1 / frequencies[peaks[rank]])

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
            best = int(np.argmax(explained))
            frequencies[index], shares[index] = candidates[best], explained[best] / total
            taken = np.hstack([taken, bases[best]])
            rest = rest - taken @ np.linalg.lstsq(taken, rest)[0]
        return frequencies, shares

    def _likely_waves(self) -> list[np.ndarray]:
        """Frequencies (d,) of a trend, of a wave along each column, and of products of waves along two or three."""
        columns = range(self.X.shape[1])
        waves = [np.zeros(len(columns)), *np.diag([1 / self.period(column) for column in columns])]
        if len(columns) > 1:
            # A product of waves averages out along any one column, but its square shows each at twice its frequency.
            squared = self._replace(y=self.y**2)
            halves = np.array([0.5 / squared.period(column) for column in columns])
            rank = np.argsort(np.argsort([-squared.spectrum(column)[1].max() for column in columns]))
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

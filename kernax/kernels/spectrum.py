"""Likely periods, from the spectrum of y along one column of any spacing."""

import itertools
from collections.abc import Callable

import numpy as np
from scipy.fft import next_fast_len, rfft
from scipy.ndimage import uniform_filter1d

# Frequencies for each cycle across the data, and the most cycles that are looked for.
_OVERSAMPLING, _MOST_CYCLES = 8, 1 << 16

# Rows are binned this finely, in bins for each cycle of the highest frequency.
_BINS_PER_CYCLE = 16

# What a period's harmonics add to its score. They fall, so that half a wave's frequency does not tie with it.
_HARMONICS = (1.0, 0.7, 0.5, 0.35)

# Peaks that are kept from each view of the spectrum.
_PEAKS = 8


class Spectrum:
    """The power of y (n,), less its trend, along x (n,). These may be a sample of `rows` rows.

    Attributes:
        frequencies: In cycles per unit, up to what the smallest gap resolves, and to two cycles for each row
            or, if more, one for each typical gap.
        power: At each frequency.
        tones: The frequencies of the likeliest single waves, the best first.
        fundamentals: The same for cycles of any shape.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, rows: int):
        distinct = np.unique(x)
        if len(distinct) < 4:
            self.frequencies = self.tones = self.fundamentals = np.array([0.5 / (np.ptp(x) or 1.0)])
            self.power = np.ones(1)
            return
        gaps = np.diff(distinct)
        highest = min(0.5 / gaps.min(), max(2 * rows / np.ptp(distinct), 1 / np.median(gaps)))
        # Rows that lie far from the rest must not use up the cycles.
        ends = np.searchsorted(distinct, distinct + _MOST_CYCLES * np.median(gaps) * 2, side="right")
        first = np.argmax(ends - np.arange(len(ends)))
        inside = (distinct[first] <= x) & (x <= distinct[ends[first] - 1])
        span = np.ptp(x[inside])
        position, y = (x[inside] - distinct[first]) / span, y[inside]
        count = int(_OVERSAMPLING * np.clip(highest * span, 2, _MOST_CYCLES)) + 1
        bins = next_fast_len(_BINS_PER_CYCLE * count, real=True)
        detrended = y - np.polynomial.Polynomial.fit(position, y, 1)(position)
        binned = np.bincount(np.rint(position * bins / _OVERSAMPLING).astype(int), detrended, bins)
        power = np.abs(rfft(binned)[: len(_HARMONICS) * count]) ** 2
        self.frequencies, self.power = np.arange(count) / (_OVERSAMPLING * span), power[:count]

        # Another term may have most of the power, so peaks are also judged against their surroundings.
        relative = power / _smoothed(power, 1 / 2, np.median)
        # A cycle that drifts makes a broad hump.
        humps = [_smoothed(power[:count], width, np.mean) for width in (1 / 32, 1 / 6)]
        humps = [humps[0] / _smoothed(power[:count], 1, np.mean), humps[1] * np.sqrt(np.arange(count))]
        self.tones = self._peaks([power[:count], humps[1], relative[:count], humps[0]])
        combs = [sum(w * view[::k][:count] for k, w in enumerate(_HARMONICS, 1)) for view in (power, relative)]
        self.fundamentals = self._peaks([*combs, *humps])

    def _peaks(self, views: list) -> np.ndarray:
        """The frequencies of the highest peaks, taken from each view in turn."""
        found: list[int] = []
        for index in itertools.chain(*itertools.zip_longest(*map(_highest, views))):
            if index is not None and all(abs(index - other) > _OVERSAMPLING / 2 for other in found):
                found.append(index)
        return self.frequencies[found]


def _highest(view: np.ndarray) -> np.ndarray:
    """Where the highest peaks are, from half a cycle across the data up."""
    first = _OVERSAMPLING // 2
    bordered = np.pad(view[first:], 1, constant_values=-1)
    peaks = first + np.flatnonzero(~(bordered[1:-1] < np.maximum(bordered[:-2], bordered[2:])))
    return peaks[np.argsort(-view[peaks], kind="stable")[:_PEAKS]]


def _smoothed(power: np.ndarray, width: float, average: Callable) -> np.ndarray:
    """The average over bands of `width` times their frequency, and of no less than a few independent frequencies."""
    edges = [0]
    while edges[-1] < len(power):
        edges.append(edges[-1] + max(int(width * edges[-1] / 2), _OVERSAMPLING * (1 + int(4 * width))))
    centres = [(low + min(high, len(power))) / 2 for low, high in itertools.pairwise(edges)]
    levels = uniform_filter1d([average(band) for band in np.split(power, edges[1:-1])], 3, mode="nearest")
    return np.maximum(np.interp(np.arange(len(power)), centres, levels), np.finfo(float).tiny ** 0.5)

"""Values to start from: guesses from the data, and variations on an optimum that may be only local."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernax.arrays import Array, nonzero_or, xp
from kernax.kernels.guess import Guess
from kernax.parameters import parameters, replace
from kernax.solvers.rows import Data
from kernax.tuning.space import Slot, Space

# Rows that values are read from.
_GUESS_ROWS = 4096

# A cycle can lock on to one of its harmonics, or to a multiple of its period.
_PERIOD_RATIOS = (2, 3, 1 / 2, 1 / 3, 4, 5, 1 / 4, 1 / 5, 3 / 2, 2 / 3)

_FEW_CYCLES = np.geomspace(1.05, 2.5, 12)


def wave_count(space: Space) -> int:
    """How many parts give the likelihood many optima. A frozen period does not."""
    parts = [part for part in space.template.kernel.nested_kernels() if part.multimodal]
    return len(_periods(space)) + sum("period" not in {leaf.role for leaf in parameters(part)} for part in parts)


def has_rival_optima(space: Space) -> bool:
    """Whether good optima are usually several: with waves, or with parts to which no priors give their roles."""
    parts = max(len(space.template.kernel.additive_terms()), sum(slot.field == "lengthscale" for slot in space.slots))
    return wave_count(space) > 0 or (parts > 1 and not any(space.priors))


def default_starts(space: Space) -> int:
    """More starts for kernels whose likelihood has more optima: sums, and above all free periods."""
    terms = sum(len(part.additive_terms()) - 1 for part in space.template.kernel.nested_kernels())
    return min(4 + 4 * terms, 12) + (0, 12, 48)[min(wave_count(space), 2)]


def _periods(space: Space) -> list[Slot]:
    slots = (space.slot(leaf.path) for leaf in parameters(space.template) if leaf.role == "period")
    return [slot for slot in slots if slot is not None]


class Guesser:
    """Makes vectors in `space` from `data`, which is a sample of `rows` rows."""

    def __init__(self, space: Space, data: Data, rows: int, rng: np.random.Generator):
        self.space, self.rng, model = space, rng, space.template
        data = Data(*(xp.asarray(array[:_GUESS_ROWS], float) for array in data))
        if not model.likelihood.is_plain:
            model = space.model(space.vector(replace(model, likelihood=model.likelihood.start(data.y))))
        self.model, (X, targets, weight) = model, map(xp.asarray, model.working(data))
        y = xp.asarray(model.likelihood.core.guess(targets))
        self.scale = model.scale
        if model.scale.size > 1 and space.slot("scale"):
            self.scale = nonzero_or(xp.mean((y - (model.trend != "zero") * y.mean(axis=0)) ** 2, axis=0), model.scale)
        y = y / xp.sqrt(self.scale)
        centred = y - y.mean(axis=0)
        self.signal = nonzero_or(xp.mean((y if model.trend == "zero" else centred) ** 2), 1.0)
        self.noise = 0.1 * nonzero_or(xp.mean(centred**2), self.signal) * (typical := xp.median(weight))
        self.output: Any = xp.argmax(centred.var(axis=0))
        # Noisy rows would fill the spectrum.
        trust = xp.minimum(weight / typical, 1)
        self.guess = Guess(X, trust * centred[:, self.output], self.signal, None, rows, {})

    def vector(self, guess: Guess) -> np.ndarray:
        """The kernel's own start. A free `scale`, or without a noise a free λ, stands in for a missing amplitude."""
        model, has_noise = self.model, self.model.likelihood.has_noise
        free = self.space.slot("scale" if has_noise else "lam") is not None
        used = [] if guess.used is None else guess.used
        penalty = 1.0 if has_noise else model.lam[()]
        kernel, size = model.kernel.start(guess._replace(variance=1.0 if free else self.signal * penalty, used=used))
        rescale = self.signal / size if free else 1.0
        lam = xp.array((self.noise * guess.factor(1e-3, 3) if has_noise else 1) / rescale)
        return self.space.vector(replace(model, kernel=kernel, lam=lam, scale=xp.asarray(self.scale * rescale)))

    def guesses(self, count: int) -> list[np.ndarray]:
        """The best guess, one at the data's finest scale if that differs, and varied ones."""
        best, fine = self.vector(self.guess), self.vector(self.guess._replace(fine=True))
        varied = (self.vector(self.guess._replace(rng=self.rng)) for _ in range(count))
        return [*itertools.islice(itertools.chain([best], [fine] * bool(np.abs(fine - best).max() > 1), varied), count)]

    def variations(self, vector: np.ndarray, X: Array, residual: np.ndarray, wide: bool) -> Iterator[np.ndarray]:
        """`vector` with one part guessed anew from its `residual` at the rows X, or if `wide`, from y and by chance."""
        left = self.guess._replace(X=np.asarray(X[:_GUESS_ROWS], float), y=residual[:_GUESS_ROWS, self.output])
        # Each guess that shares a list of `used` frequencies takes the next on the spectrum.
        guesses = [left._replace(fine=True, used=[])] * (4 if wide else 3)
        if wide:
            guesses += [self.guess._replace(used=[])] * 2 + [
                guess._replace(rng=self.rng) for guess in (left, self.guess)
            ]
        for fresh in map(self.vector, guesses):
            for part, weights in self._parts(waves_only=not wide):
                # A factor outside a mixture may have drifted, so a new component is sized beside the others.
                shift = vector[weights].max() - fresh[weights].max() - 1 if weights.any() else 0
                yield np.where(part, fresh + shift * weights, vector)
        for slot in _periods(self.space):
            shape = self.space.slot(slot.path.rpartition(".")[0] + ".lengthscale")
            for entry, ratio in itertools.product(range(len(vector))[slot.span], _PERIOD_RATIOS[: None if wide else 4]):
                changed = vector + np.log(ratio) * (np.arange(len(vector)) == entry)
                # The lengthscale is a share of the period, and keeps its own length.
                if shape is not None and shape.shape == slot.shape:
                    changed[shape.start + entry - slot.start] -= np.log(ratio)
                yield changed

    def long_cycles(self) -> list[np.ndarray]:
        """Best guesses with one or two cycles across the data, which the spectrum cannot tell from a trend."""
        return [self.vector(self.guess._replace(cycles=cycles)) for cycles in _FEW_CYCLES if _periods(self.space)]

    def exchanges(self, vector: np.ndarray) -> Iterator[np.ndarray]:
        """`vector` with two terms' like parameters exchanged, since each may have taken the other's role."""
        terms = [[slot for slot in self.space.slots if slot.path.startswith(path)] for path in self._term_paths()]
        for first, second in itertools.combinations(terms, 2):
            changed, others = vector.copy(), {(slot.field, slot.shape): slot for slot in second}
            for slot in first:
                if other := others.pop((slot.field, slot.shape), None):
                    changed[slot.span], changed[other.span] = vector[other.span], vector[slot.span]
            if len(others) < len(second) - 1:
                yield changed

    def _term_paths(self) -> list[str]:
        count = len(self.space.template.kernel.additive_terms())
        return [f"kernel.terms.{index}." for index in range(count)] if count > 1 else []

    def _parts(self, waves_only: bool) -> list[tuple[np.ndarray, np.ndarray]]:
        """Masks on the vector: each term, each kernel's shape, and each mixture's components, with all its weights."""
        roles = {leaf.path: leaf.role for leaf in parameters(self.space.template)}
        slots = [slot for slot in self.space.slots for _ in np.ndindex(slot.shape)]
        owners = np.array([slot.path.rpartition(".")[0] + "." for slot in slots])
        components = np.array([(*index, 0)[0] for slot in self.space.slots for index in np.ndindex(slot.shape)])
        amplitudes = np.array([roles[slot.path] == "amplitude" for slot in slots])
        waves = np.array([roles[slot.path] == "period" or slot.field == "frequency" for slot in slots])
        none = np.zeros(len(slots), bool)
        parts = [(np.char.startswith(owners, term), none) for term in self._term_paths()]
        for own in (owners == owner for owner in dict.fromkeys(owners.tolist()) if owner != "."):
            if (weights := own & amplitudes).sum() > 1:
                parts += [(own & (components == index), weights) for index in range(weights.sum())]
            else:
                parts.append((own & ~amplitudes, none))
        return [part for part in parts if (part[0] & (waves | (not waves_only))).any()]

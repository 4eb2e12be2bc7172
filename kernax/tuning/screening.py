"""Finding a good start: race several on a few rows, then carry the winner up through larger subsets.

The race is always on the likelihood, whose Newton steps are few and cheap. Its winner is only a proposal: the real
objective decides between it and the user's values.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernax.device import on_cpu
from kernax.kernels.guess import Guess
from kernax.model import Ridge
from kernax.objectives.likelihood import LikelihoodLoss
from kernax.parameters import parameters, replace
from kernax.solvers import Cholesky
from kernax.solvers.rows import Data
from kernax.tuning.evaluator import Evaluator, Point
from kernax.tuning.newton import descend
from kernax.tuning.result import Record
from kernax.tuning.space import Space

# Rows in the race. Finding a period takes more of them.
_RACE_ROWS, _MULTIMODAL_RACE_ROWS = 256, 640

# Rows that data-driven values are read from.
_GUESS_ROWS = 2048

# Up to this many rows, subsets run in the program compiled for all of them.
_SHARED_PROGRAM_ROWS = 1024

# Each round of the race: (steps, share of the runners that go on).
_ROUNDS = ((0, 1 / 2), (4, 1 / 3), (8, 1 / 3), (40, 0))

# On so few rows that steps cost next to nothing, every start runs its course.
_CHEAP_ROWS, _CHEAP_ROUNDS = 128, ((12, 1 / 2), (40, 0))

# On a subset: the nats left at which to stop, and the width of the pull on logarithms towards the data-driven values.
_SUBSET_TOL, _ANCHOR_SIGMA = 0.3, 3.0


# A subset may look free of noise where the whole is not, so its λ stays above this share of the kernel's size.
_SUBSET_FLOOR = 1e-6


class Proposal(NamedTuple):
    """The winner: where it started, where it ended, and the likelihood's curvature there per row."""

    origin: Ridge
    model: Ridge
    curvature: np.ndarray | None


@dataclass
class _Runner:
    origin: np.ndarray
    point: Point
    evaluator: Evaluator

    def __post_init__(self) -> None:
        self.descent = descend(self.evaluator, self.point, _SUBSET_TOL if self.evaluator.anchor else _SUBSET_TOL / 10)

    def advance(self, steps: int) -> None:
        for point in itertools.islice(self.descent, steps):
            self.point = point


def default_starts(space: Space) -> int:
    """More starts for kernels whose likelihood has more optima: sums, and above all free periods."""
    parts = list(space.template.kernel.nested_kernels())
    terms = sum(len(part.additive_terms()) - 1 for part in parts)
    # Frozen periods leave one optimum, unless a kernel has other reasons for many.
    unexplained = any(part.multimodal and "period" not in {leaf.role for leaf in parameters(part)} for part in parts)
    free_period = any(leaf.role == "period" and space.slot(leaf.path) for leaf in parameters(space.template))
    return min(4 + 4 * terms, 12) + (28 if unexplained or free_period else 0)


def _guesses(model: Ridge, data: Data, count: int, rng: np.random.Generator, free_scale: bool) -> list[Ridge]:
    """The best guess from the data, then varied ones. With `free_scale`, `scale` stands in for a missing amplitude."""
    X, y = (np.asarray(array[:_GUESS_ROWS], float) for array in (data.X, data.y))
    y = y / np.sqrt(model.scale)
    centred = y - y.mean(axis=0)
    signal = float(np.mean((y if model.mean == "zero" else centred) ** 2)) or 1.0
    noise = 0.1 * (float(np.mean(centred**2)) or signal) * float(np.median(data.weight[:_GUESS_ROWS]))
    strongest = centred[:, np.argmax(centred.var(axis=0))]
    models, rescale = [], 1.0
    for index in range(count):
        guess = Guess(X, strongest, signal, rng if index else None)
        kernel, size = model.kernel.start(guess)
        if free_scale and index == 0:
            rescale = signal / size
        lam = np.array(noise / rescale * guess.factor(1e-3, 3))
        models.append(replace(model, kernel=kernel, lam=lam, scale=np.asarray(model.scale * rescale)))
    return models


def propose(
    space: Space, data: Data, starts: int, rng: np.random.Generator, record: Record, free_scale: bool
) -> Proposal | None:
    """Race the user's values against `starts` data-driven ones, on `data`, whose rows are in random order.

    Returns None if no start can be evaluated.
    """
    rows = len(data.X)
    guesses = _guesses(space.template, data, starts, rng, free_scale)
    given = space.template
    racing = replace(space, template=replace(given, scale=guesses[0].scale))
    centre = space.vector(guesses[0])

    def on_first(count: int, capacity: int) -> Evaluator:
        """The likelihood of the first `count` rows. If it is compiled, it shares the program of `capacity` rows."""
        loss = LikelihoodLoss.of(replace(given, solver=Cholesky()), data.subset(slice(count)))
        evaluator = Evaluator(racing, loss, record.tick, least_floor=_SUBSET_FLOOR * (count < rows), capacity=capacity)
        evaluator.anchor = (centre, _ANCHOR_SIGMA) if count < rows else None
        return evaluator

    def note(runner: _Runner, count: int) -> None:
        model = replace(runner.point.model, scale=given.scale)
        record.best(model, runner.point.loss, f"MarginalLikelihood on {count:,} rows", count)

    count = min(
        rows,
        _MULTIMODAL_RACE_ROWS
        if any(part.multimodal for part in given.kernel.nested_kernels()) or not on_cpu()
        else _RACE_ROWS,
    )
    evaluator = on_first(count, rows if rows <= _SHARED_PROGRAM_ROWS else count)
    runners = [_Runner(v, evaluator(v), evaluator) for v in map(space.vector, [given, *guesses])]
    # The user's values and the best guess are not judged before they have moved.
    favoured, runners = runners[:2], [runner for runner in runners if np.isfinite(runner.point.value)]
    if not runners:
        return None
    lowest = np.inf
    for steps, share in _CHEAP_ROUNDS if rows <= _CHEAP_ROWS else _ROUNDS:
        for runner in runners:
            runner.advance(steps)
            if runner.point.value < lowest:
                lowest = runner.point.value
                note(runner, count)
        # Near ties go to the user's values, whose terms mean what the user meant.
        runners.sort(key=lambda runner: runner.point.value - (runner is favoured[0]) * 2 * _SUBSET_TOL)
        kept = int(np.ceil(share * len(runners))) or 1
        runners = runners[:kept] + [r for r in runners[kept:] if steps == 0 and any(r is f for f in favoured)]
    winner = runners[0]
    for size in (rows // 16, rows // 4, rows // 2):
        if size >= 2 * count:
            evaluator = on_first(size, rows)
            point = evaluator(winner.point.vector)
            if np.isfinite(point.value):
                winner, count = _Runner(winner.origin, point, evaluator), size
                winner.advance(10)
                note(winner, count)
    curvature = None if winner.point.curvature is None else winner.point.curvature / count
    return Proposal(space.model(winner.origin), winner.point.model, curvature)

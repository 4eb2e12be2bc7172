"""Racing starts on the likelihood of some of the rows, and varying and refining the winner."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple, cast

import numpy as np

from kernax.model import Ridge
from kernax.objectives.likelihood import LikelihoodLoss
from kernax.parameters import replace
from kernax.solvers import Cholesky
from kernax.solvers.rows import Data
from kernax.tuning.evaluator import Evaluator, Point
from kernax.tuning.newton import descend, same_optimum
from kernax.tuning.result import Record
from kernax.tuning.space import Space
from kernax.tuning.starts import Guesser, has_rival_optima, wave_count

# Rows in the race on a random subset, and in that on a patch. Finding a period takes more of them.
RACE_ROWS = 256, 128
MULTIMODAL_RACE_ROWS = 384, 256

# Up to this many rows, subsets run in the program compiled for all of them.
_SHARED_PROGRAM_ROWS = 1024

# Each round of a race: (steps, share of the runners that go on).
_ROUNDS = ((4, 1 / 3), (8, 1 / 3), (40, 0))

# On so few rows that steps cost next to nothing, every start runs its course.
CHEAP_ROWS = 128
_CHEAP_ROUNDS = ((12, 1 / 2), (40, 0))

# On a subset: the nats left at which to stop, and the width of the pull on logarithms towards the data-driven values.
SUBSET_TOL = 0.3
_ANCHOR_SIGMA = 3.0

# A subset may look free of noise where the whole is not, so its λ stays above this share of the kernel's size.
_SUBSET_FLOOR = 1e-6

# A subset cannot rank runners that are within this many nats.
CLOSE_NATS = 3.0

# A winner is varied for at most this many rounds, with so many runners in each.
_MOST_VARIED_ROUNDS, _VARIED_RUNNERS = 4, 6


class Proposal(NamedTuple):
    """A winner: where it started, where it ended, and the likelihood's curvature there per row.

    It `is_spare` if the user's values led to it too, and will be followed on all the rows in its place.
    """

    origin: Ridge
    model: Ridge
    curvature: np.ndarray | None
    is_spare: bool = False


class Runner:
    def __init__(
        self, evaluator: Evaluator, vector: np.ndarray, origin: np.ndarray | None = None, rival: Point | None = None
    ):
        self.origin, self.point = vector if origin is None else origin, evaluator(vector)
        self.descent = descend(evaluator, self.point, SUBSET_TOL if evaluator.anchor else SUBSET_TOL / 10, rival=rival)

    @property
    def value(self) -> float:
        return self.point.value

    def advance(self, steps: int, others: Iterable[Runner] = ()) -> bool:
        """Take some steps. False if they lead to where one of the `others` is already."""
        for point in itertools.islice(self.descent, steps):
            self.point = point
            if any(other.value <= self.value and same_optimum(self.point, other.point) for other in others):
                return False
        return True


class Course:
    """The likelihood of the first `count` rows of `data`, on which starts are raced. Random rows are `typical`."""

    def __init__(self, space: Space, data: Data, count: int, centre: np.ndarray, record: Record, typical: bool = True):
        self.typical, self.lowest = typical, np.inf
        self.space, self.data, self.count, self.centre, self.record = space, data, count, centre, record
        rows = len(data.X)
        loss = LikelihoodLoss.of(replace(space.template, solver=Cholesky()), data.subset(slice(count)))
        # If it is compiled, it shares the program of all the rows where they are few, or where it is a late stage.
        capacity = rows if rows <= _SHARED_PROGRAM_ROWS or count > MULTIMODAL_RACE_ROWS[0] else count
        floor = _SUBSET_FLOOR * (count < rows)
        self.evaluator = Evaluator(space, loss, record.tick, least_floor=floor, capacity=capacity)
        self.evaluator.anchor = (centre, _ANCHOR_SIGMA) if count < rows else None

    def best_of(self, vectors: Iterable[np.ndarray], count: int, known: Point | None = None) -> list[np.ndarray]:
        """Those with the least loss as they stand, less any that is only the `known` optimum again."""
        distinct = {vector.tobytes(): np.clip(vector, self.space.lower, self.space.upper) for vector in vectors}
        if len(distinct) <= count:
            return list(distinct.values())
        points = sorted(
            (self.evaluator(vector, -np.inf) for vector in distinct.values()), key=lambda point: point.value
        )
        if known is not None:
            points = [point for point in points if not same_optimum(point._replace(curvature=known.curvature), known)]
        return [point.vector for point in points[:count]]

    def residual(self, model: Ridge) -> np.ndarray:
        """What a model leaves of y, (count, t), in proportion to each row's precision."""
        loss = cast(LikelihoodLoss, self.evaluator.loss)
        return np.nan_to_num(loss.run(LikelihoodLoss.coefficients, model)[: self.count])

    def race(self, vectors: Iterable[np.ndarray], kept: list[Runner], rival: Point | None = None) -> list[Runner]:
        """The runners that finish, the best first. Those that are `kept` drop out only by meeting a better one."""
        runners = [*(Runner(self.evaluator, vector, rival=rival) for vector in vectors), *kept]
        runners = sorted((runner for runner in runners if np.isfinite(runner.value)), key=lambda runner: runner.value)
        close = CLOSE_NATS * (self.count < len(self.data.X) and has_rival_optima(self.space))
        for steps, share in _CHEAP_ROUNDS if len(self.data.X) <= CHEAP_ROWS else _ROUNDS:
            going, moved = int(np.ceil(share * len(runners))) or 1, list[Runner]()
            for runner in runners:
                moved += [runner] * runner.advance(steps, moved)
                self.note(runner)
            moved.sort(key=lambda runner: runner.value)
            runners = [
                runner
                for place, runner in enumerate(moved)
                if place < going or runner in kept or runner.value < moved[0].value + close
            ]
        return runners

    def vary(self, finishers: list[Runner], guesser: Guesser, wide: bool = True) -> list[Runner]:
        """The finishers, the best first, with those that changing one part of the winner at a time leads to."""
        multimodal = wave_count(self.space) > 0
        for _ in range(_MOST_VARIED_ROUNDS * has_rival_optima(self.space)):
            winner = finishers[0].point
            vectors = list(guesser.exchanges(winner.vector)) if wide else []
            if multimodal:
                varied = guesser.variations(winner.vector, self.data.X[: self.count], self.residual(winner.model), wide)
                vectors += self.best_of(varied, _VARIED_RUNNERS if wide else 1, winner)
            finishers = self.race(vectors, finishers, None if wide else winner)
            if finishers[0].value > winner.value - 1 or not multimodal:
                break
        return finishers

    def carry_up(self, winner: Runner, guesser: Guesser | None = None) -> Proposal:
        """Refine on more and more of the rows. With a `guesser`, end by looking in them all for fainter waves."""
        course, rows = self, len(self.data.X)
        for size in (rows // 16, rows // 4, rows // 2, *[rows] * (guesser is not None)):
            if size >= 2 * course.count or size == rows > course.count:
                larger = Course(self.space, self.data, size, self.centre, self.record, self.typical)
                if np.isfinite((runner := Runner(larger.evaluator, winner.point.vector, winner.origin)).value):
                    runner.advance(10)
                    (course := larger).note(winner := runner)
        if guesser is not None and course is not self:
            winner = course.vary([winner], guesser, wide=False)[0]
        curvature = None if winner.point.curvature is None else winner.point.curvature / course.count
        return Proposal(self.space.model(winner.origin), winner.point.model, curvature)

    def note(self, runner: Runner) -> None:
        """Keep the best so far in the record, in case tuning is interrupted."""
        if self.typical and runner.value < self.lowest:
            self.lowest, name = runner.value, f"MarginalLikelihood on {self.count:,} rows"
            self.record.best(runner.point.model, runner.point.loss, name, self.count)

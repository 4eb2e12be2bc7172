"""Screening and then descent, on rows that fit in one evaluation."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kernax.model import Ridge
from kernax.objectives import Objective
from kernax.objectives.base import random_rows
from kernax.parameters import replace
from kernax.solvers import Cholesky, Solver, SolverError
from kernax.solvers.rows import Data
from kernax.tuning import screening
from kernax.tuning.evaluator import Evaluator, Point
from kernax.tuning.newton import Descent, descend, same_optimum
from kernax.tuning.race import RACE_ROWS, Proposal
from kernax.tuning.result import Record
from kernax.tuning.space import Space
from kernax.tuning.starts import Guesser, default_starts

# Newton's method holds a dense matrix over the parameters. Past this many, and for networks, L-BFGS takes over.
_MOST_NEWTON_PARAMETERS = 1024

_MAX_NEWTON_STEPS, _MAX_OPTAX_STEPS = 200, 1000

# Rows to screen on where the objective is not the exact likelihood, and so needs only a start from it.
_START_ROWS = 4096

# A further start is followed if it is within this many nats of the best optimum, and this many more for each row.
_RIVAL_NATS, _RIVAL_SHARE = 10.0, 0.02

# Up to this many rows, a further descent costs so little that no proposal is spared one.
_FEW_ROWS = 384

# The share of λ from which its floor counts as having held it up.
_FLOORED_SHARE = 0.1


class _Path:
    """Keeps the lowest point so far in the record, with the steps to it from the `given` values.

    The `leader` is the lowest of the starts.
    """

    def __init__(self, record: Record, name: str, rows: int, given: Point, leader: Point):
        self.record, self.name, self.rows = record, name, rows
        self.given, self.leader, self.lowest = given, leader, np.inf
        self.offer(leader, [*self.before(leader), (leader.model, leader.loss)])

    def before(self, start: Point) -> list[tuple[Ridge, float]]:
        return [(self.given.model, self.given.loss)] * bool(np.isfinite(self.given.value) and start is not self.given)

    def offer(self, point: Point, steps: list[tuple[Ridge, float]]) -> None:
        if point.value <= self.lowest:
            self.lowest, self.record.steps = point.value, steps
            self.record.best(point.model, point.loss, self.name, self.rows)


@dataclass
class Search:
    """The options of `tune`.

    Attributes:
        racing: The space for screening: without a network's weights or a solver's centres.
        rows: All the rows there are.
        floored: Set by `run`: whether rounding, and not the data, kept λ from falling further.
    """

    space: Space
    racing: Space
    rows: int
    optimizer: Any
    starts: int | None
    max_steps: int | None
    tol: float
    rng: np.random.Generator
    record: Record
    floored: bool = False

    @property
    def newton(self) -> bool:
        declared = all(self.racing.slot(slot.path) for slot in self.space.slots)
        return self.optimizer is None and declared and len(self.space.lower) <= _MOST_NEWTON_PARAMETERS

    def evaluator(
        self, objective: Objective, data: Data, output_shape: tuple[int, ...], solver: Solver | None = None
    ) -> Evaluator:
        """The objective on these rows, by `solver` or else the model's own, laid out for the best model so far."""
        model = self.space.model(self.space.vector(self.record.model)) if self.record.steps else self.space.template
        # An iterative solver's model is Cholesky's, whose losses are exact.
        solver = solver or model.solver
        loss = objective.bind(replace(model, solver=Cholesky() if solver.iterates else solver), data, output_shape)
        return Evaluator(self.space, loss.for_tuning(), self.record.tick, curved=self.newton)

    def run(
        self, objective: Objective, name: str, data: Data, output_shape: tuple[int, ...], solver: Solver | None = None
    ) -> tuple[bool, str]:
        """Leave the best model in `record`, and return whether it converged, with the reason."""
        record, model = self.record, self.space.template
        rows = int(np.count_nonzero(data.weight))
        evaluator = self.evaluator(objective, data, output_shape, solver)
        proposals = self._screen(objective, data, solver or model.solver, evaluator.curved and rows > _FEW_ROWS)
        candidates = [proposal.model if self.optimizer is None else proposal.origin for proposal in proposals]
        given, *proposed = points = _points(evaluator, [model, *candidates], name)
        spare = proposed[0] if proposals and proposals[0].is_spare else None
        leader, *_ = starts = sorted((p for p in points if np.isfinite(p.value)), key=lambda point: point.value)
        # A subset can lead the user's values astray where all the rows would not, so they go first and to their end.
        # That is done already if the race had this objective, these steps and all the rows.
        if not (objective.is_likelihood and evaluator.curved and rows <= RACE_ROWS[0]):
            starts.sort(key=lambda start: start is not given)
        path = _Path(record, name, rows, given, leader)
        follow = partial(self._follow, evaluator, path, self._curvature(proposals, rows))
        best, outcome = follow(starts[0])
        for start in starts[1:]:
            reach = np.inf if start is leader else _RIVAL_NATS + _RIVAL_SHARE * rows if self.newton else 0
            may_overtake = start is not spare and start.value < best.value + reach and not same_optimum(start, best)
            if start.value < best.value or may_overtake:
                best, outcome = min((best, outcome), follow(start, best), key=lambda end: end[0].value)
        self._finish(objective, evaluator, best)
        return outcome

    def go_on(self, objective: Objective, name: str, data: Data, output_shape: tuple[int, ...]) -> tuple[bool, str]:
        """`run` from the best model so far alone, by the model's own solver."""
        evaluator = self.evaluator(objective, data, output_shape)
        (start,) = _points(evaluator, [self.record.model], name)
        path = _Path(self.record, name, int(np.count_nonzero(data.weight)), start, start)
        best, outcome = self._follow(evaluator, path, None, start)
        self._finish(objective, evaluator, best)
        return outcome

    def _finish(self, objective: Objective, evaluator: Evaluator, best: Point) -> None:
        space, record = self.space, self.record
        self.floored = evaluator.floor_share(best.vector, best.model) > _FLOORED_SHARE
        if not objective.judges_scale and np.any(space.scale_limits[0] < space.scale_limits[1]):
            scale = evaluator.loss.run(type(evaluator.loss).calibrated_scale, record.model)
            record.model = space.with_scale(record.model, scale)

    def _follow(
        self, evaluator: Evaluator, path: _Path, curvature: np.ndarray | None, start: Point, rival: Point | None = None
    ) -> tuple[Point, tuple[bool, str]]:
        """Descend from `start`, until it meets any `rival` or, unless it is the leader, has no hope of beating it."""
        best = start if start.gradient.any() else evaluator(start.vector)
        curvature = None if start is path.given else curvature
        descent = self._descent(evaluator, best, curvature, None if start is path.leader else rival)
        steps = path.before(start)
        most = (_MAX_NEWTON_STEPS if self.newton else _MAX_OPTAX_STEPS) if self.max_steps is None else self.max_steps
        try:
            for step in range(most + 1):
                point = next(descent) if step else best
                steps.append((point.model, point.loss))
                best = point if point.value < best.value else best
                path.offer(best, steps)
                if rival is not None and rival.value < best.value and _has_met(evaluator, point, rival):
                    return best, (False, "Another start leads further.")
        except StopIteration as stop:
            return best, stop.value
        return best, (False, f"Stopped at max_steps={most}.")

    def _curvature(self, proposals: list[Proposal], rows: int) -> np.ndarray | None:
        """The likelihood's at the first proposal, for a loss that has none of its own."""
        if not proposals or proposals[0].curvature is None:
            return None
        free = [bool(self.space.slot(slot.path)) for slot in self.racing.slots for _ in np.ndindex(slot.shape)]
        return rows * proposals[0].curvature[np.ix_(free, free)]

    def _descent(
        self, evaluator: Evaluator, point: Point, curvature: np.ndarray | None, rival: Point | None
    ) -> Descent:
        if not self.space.slots:
            return True, "No parameter is free."
        tol = self.tol * evaluator.loss.tolerance_factor()
        if self.newton:
            return (yield from descend(evaluator, point, tol, curvature, rival))
        # Optax takes a quarter of a second to import, and the default path does not need it.
        from kernax.tuning import first_order

        return (yield from first_order.follow(evaluator, point, tol, self.optimizer or first_order.DEFAULT))

    def _screen(self, objective: Objective, data: Data, solver: Solver, follows_own: bool) -> list[Proposal]:
        space, model = self.racing, self.space.template
        starts = default_starts(space) if self.starts is None else self.starts
        if starts == 0 or not self.space.slots or not 0 < len(space.lower) <= _MOST_NEWTON_PARAMETERS:
            return []
        dual = solver.basis_size(model.kernel, data.X.shape[1]) >= len(data.X)
        rows = len(data.X) if dual and objective.is_likelihood else _START_ROWS
        sample = data.subset(random_rows(data, rows, self.rng))
        proposals = screening.propose(space, sample, self.rows, starts, self.rng, self.record, follows_own)
        if dual or not np.isfinite(model.kernel.feature_count(data.X.shape[1])):
            return proposals
        # Features resolve what the races cannot: a kernel that is larger than the noise by more than rounding allows.
        guesser = Guesser(space, sample, self.rows, self.rng)
        fine = space.model(guesser.vector(guesser.guess._replace(fine=True)))
        return [*proposals, Proposal(fine, fine, None)]


def _has_met(evaluator: Evaluator, point: Point, rival: Point) -> bool:
    """Whether a descent has reached a rival's optimum. Along a validation loss's valleys, curvature cannot tell."""
    return evaluator.loss.has_sure_curvature and point.curvature is not None and same_optimum(point, rival)


def _points(evaluator: Evaluator, candidates: list[Ridge], name: str) -> list[Point]:
    """The points at the user's values and at the proposals, all on the scale that the best of them sets."""
    points: list[Point] = []
    # The first proposal is the likeliest to win, and a loser needs no derivatives yet.
    for candidate in (*candidates[1:], candidates[0]):
        points.append(evaluator(evaluator.space.vector(candidate), min((p.value for p in points), default=np.inf)))
    if not (finite := [point for point in points if np.isfinite(point.value)]):
        raise SolverError(
            f"{name} or its gradient is not finite at any start. Raise lam or leave it free, and check a kernel of "
            "your own with kernax.testing.check_kernel."
        )
    if not evaluator.loss.has_natural_units:
        evaluator.reference = abs(min(point.loss for point in finite)) or 1.0
        points = [evaluator(point.vector) for point in points]
    return [points[-1], *points[:-1]]

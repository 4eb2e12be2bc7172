"""Screening and then descent, on rows that fit in one evaluation."""

from dataclasses import dataclass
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
from kernax.tuning.newton import Descent, descend
from kernax.tuning.result import Record
from kernax.tuning.space import Space

# Newton's method holds a dense matrix over the parameters. Past this many, and for networks, L-BFGS takes over.
_MOST_NEWTON_PARAMETERS = 1024

_MAX_NEWTON_STEPS, _MAX_OPTAX_STEPS = 200, 1000

# Rows to screen on where the objective is not the exact likelihood, and so needs only a start from it.
_START_ROWS = 4096


@dataclass
class Search:
    """The options of `tune`. `declared` is `space` without a network's weights or a solver's centres."""

    space: Space
    declared: Space
    optimizer: Any
    starts: int | None
    max_steps: int | None
    tol: float
    rng: np.random.Generator
    record: Record

    @property
    def newton(self) -> bool:
        return self.optimizer is None and len(self.space.lower) == len(self.declared.lower) <= _MOST_NEWTON_PARAMETERS

    def evaluator(
        self, objective: Objective, data: Data, output_shape: tuple[int, ...], solver: Solver | None = None
    ) -> Evaluator:
        """The objective on these rows, by `solver` or else the model's own."""
        model = self.space.template
        # An iterative solver's model is Cholesky's, whose losses are exact.
        solver = solver or model.solver
        loss = objective.bind(replace(model, solver=Cholesky() if solver.iterates else solver), data, output_shape)
        return Evaluator(self.space, loss, self.record.tick, curved=self.newton)

    def run(
        self, objective: Objective, name: str, data: Data, output_shape: tuple[int, ...], solver: Solver | None = None
    ) -> tuple[bool, str]:
        """Leave the best model in `record`, and return whether it converged, with the reason."""
        space, record, model = self.space, self.record, self.space.template
        rows = int(np.count_nonzero(data.weight))
        evaluator = self.evaluator(objective, data, output_shape, solver)
        proposal = self._screen(objective, data, solver or model.solver)
        candidates = [model]
        if proposal is not None:
            candidates.append(proposal.model if self.optimizer is None else proposal.origin)
        points = _finite_points(evaluator, candidates, name)
        best = min(points, key=lambda point: point.value)
        record.steps = [(point.model, point.loss) for point in points[: 1 + (best is not points[0])]]
        record.best(*record.steps[-1], name, rows)

        curvature = None if proposal is None or proposal.curvature is None else proposal.curvature * rows
        descent = self._descent(evaluator, best, curvature)
        steps = (_MAX_NEWTON_STEPS if self.newton else _MAX_OPTAX_STEPS) if self.max_steps is None else self.max_steps
        outcome = False, f"Stopped at max_steps={steps}."
        try:
            for _ in range(steps):
                point = next(descent)
                record.steps.append((point.model, point.loss))
                if point.value < best.value:
                    best = point
                    record.best(*record.steps[-1], name, rows)
        except StopIteration as stop:
            outcome = stop.value
        if not objective.judges_scale and np.any(space.scale_limits[0] < space.scale_limits[1]):
            record.model = space.with_scale(
                record.model, evaluator.loss.run(type(evaluator.loss).calibrated_scale, record.model)
            )
        return outcome

    def _descent(self, evaluator: Evaluator, point: Point, curvature: np.ndarray | None) -> Descent:
        if not self.space.slots:
            return True, "No parameter is free."
        tol = self.tol * evaluator.loss.tolerance_factor()
        if self.newton:
            return (yield from descend(evaluator, point, tol, curvature))
        # Optax takes a quarter of a second to import, and the default path does not need it.
        from kernax.tuning import first_order

        return (yield from first_order.follow(evaluator, point, tol, self.optimizer or first_order.DEFAULT))

    def _screen(self, objective: Objective, data: Data, solver: Solver) -> screening.Proposal | None:
        space, model = self.declared, self.space.template
        starts = screening.default_starts(space) if self.starts is None else self.starts
        if starts == 0 or not 0 < len(space.lower) <= _MOST_NEWTON_PARAMETERS:
            return None
        dual = solver.basis_size(model.kernel, data.X.shape[1]) >= len(data.X)
        rows = len(data.X) if dual and objective.is_likelihood else _START_ROWS
        sample = data.subset(random_rows(data, rows, self.rng))
        return screening.propose(space, sample, starts, self.rng, self.record, not objective.judges_scale)


def _finite_points(evaluator: Evaluator, candidates: list[Ridge], name: str) -> list[Point]:
    """The candidates at which the loss is finite, all on the scale that the best of them sets."""
    points: list[Point] = []
    # The last is the likeliest to win, and a loser needs no derivatives.
    for candidate in reversed(candidates):
        points.insert(0, evaluator(evaluator.space.vector(candidate), min((p.value for p in points), default=np.inf)))
    points = [point for point in points if np.isfinite(point.value)]
    if not points:
        raise SolverError(
            f"{name} or its gradient is not finite at any start. Raise lam or leave it free, and check a kernel of "
            "your own with kernax.testing.check_kernel."
        )
    if not evaluator.loss.has_natural_units:
        evaluator.reference = abs(min(point.loss for point in points)) or 1.0
        points = [evaluator(point.vector) for point in points]
    return points
